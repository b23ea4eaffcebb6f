"""From a run to findings: the harms that a comparison shows, and those that `check` finds."""

import re
from collections import Counter
from dataclasses import replace
from pathlib import Path

import msgspec
from msgspec import structs

from specaudit.auditor import Audit, Finding
from specaudit.auditor.api import find
from specaudit.auditor.fingerprint import digest
from specaudit.auditor.run import AuditOptions
from specaudit.config import Policy
from specaudit.errors import UsageError
from specaudit.files import replacing
from specaudit.provoke.applications import Application
from specaudit.provoke.compare import Cause, CleanRuns, Comparison, Harm
from specaudit.provoke.explain import condition, explain
from specaudit.provoke.proof import journal
from specaudit.provoke.runs import Run
from specaudit.recorder.faults.orders import name_of

_PROOFS = Path(".specaudit", "provoke")


def is_direct(harm: Harm | Finding) -> bool:
    """Whether chance cannot explain it: the very call that a fault struck was made again."""
    if isinstance(harm, Finding) or not isinstance(harm.subject, Application):
        return False
    return harm.is_exact and harm.subject.call.is_unheard


class Judge:
    """Judges the runs of one program. It needs two clean runs, and learns from any more."""

    def __init__(self, program: str, options: AuditOptions) -> None:
        self.clean: list[Run] = []
        self._program, self._options = program, options._replace(any_winner=False)
        self._undoable: set[str] = set()  # the effects that a faulted run has undone
        self._faultless: set[tuple[str, str]] = set()  # the harms that need no fault
        self._usual: CleanRuns | None = None
        self._comparisons: dict[Run, Comparison] = {}
        self._checked: dict[Run, list[Finding]] = {}

    def add(self, run: Run) -> None:
        if run.scenario:
            self._undoable |= {each.call.effect for each in self.made(run) if each.sure_undos}
        else:
            self.clean.append(run)
            self._usual, self._comparisons = None, {}

    def made(self, run: Run) -> list[Application]:
        return self._compare(run).made

    def harms(self, run: Run) -> dict[Cause, Harm | Finding]:
        found: dict[Cause, Harm | Finding] = {
            (each.rule, each.effect or "", each.at): each for each in self._fork_harms(run)
        }
        # `check` names the loser, so its finding stands for a comparison's about the same thing.
        covered = {effect for _, effect, _ in found}
        for harm in self._compare(run).harms(self._undoable):
            if harm.cause[1] not in covered:
                found.setdefault(harm.cause, harm)
        return {
            cause: harm
            for cause, harm in found.items()
            if cause[0] in self._options.rules and cause[:2] not in self._faultless
        }

    def audit_clean_run(self) -> Audit:
        """What was done for certain with no fault at all. A hazard is what the faults will test."""
        run = self.clean[0]
        audit = self._check(run.record)
        if audit.findings:
            audit = self._check(self._keep(run, Path(run.record).read_bytes()))
        findings = [each for each in audit.findings if not self._is_meant(each)]
        audit = replace(
            audit, findings=findings, files=audit.files if findings else [self._program]
        )
        self._faultless = {(finding.rule, finding.effect or "") for finding in findings}
        for cause, harm in self.harms(run).items():
            if harm.rule == "key-collision":
                audit.add(self.prove(run, harm, None))
                self._faultless.add(cause[:2])
        return audit

    def prove(self, run: Run, harm: Harm | Finding, replay: str | None) -> Audit:
        """The one finding for a harm, with its proof in a file that outlives the sweep."""
        if isinstance(harm, Finding):
            audit = self._check(self._keep(run, Path(run.record).read_bytes()))
            finding = next(f for f in audit.findings if (f.rule, f.line) == (harm.rule, harm.line))
        else:
            said = explain(run, harm)
            lines = msgspec.json.Encoder().encode_lines(journal(self.made(run), harm, said))
            # The comparison has applied the policy, and the journal's lines say what came of it.
            options = self._options._replace(policy=Policy(), rules=[harm.rule])
            audit = find(self._keep(run, lines, *harm.cause), options)
            message = f"{said.consequence}: {said.why}"
            finding = structs.replace(
                audit.findings[0], message=message, fix=said.fix, certain=said.is_certain
            )
        message, fault = f"{condition(run)}, {finding.message}", name_of(run.scenario) or None
        finding = structs.replace(finding, message=message, fault=fault, replay=replay)
        return Audit(findings=[finding], files=audit.files, audited=audit.audited)

    def _compare(self, run: Run) -> Comparison:
        if run not in self._comparisons:
            self._usual = self._usual or CleanRuns(self.clean)
            self._comparisons[run] = Comparison(run, self._usual)
        return self._comparisons[run]

    def _is_meant(self, finding: Finding) -> bool:
        """Equal calls with a key each, the same in every run, are acts of their own."""
        if finding.rule != "duplicate-effect" or self._speculates(self.clean[0]):
            return False
        first, second = (
            Counter(call.key for call in run.effects if call.effect == finding.effect)
            for run in self.clean[:2]
        )
        return first == second and None not in first and set(first.values()) == {1}

    def _speculates(self, run: Run) -> bool:
        return run.has_forks or bool(self._options.policy.speculation)

    def _fork_harms(self, run: Run) -> list[Finding]:
        """Where the program says who lost, `check` knows more than a comparison can."""
        if run not in self._checked and self._speculates(run) and not run.gave_up:
            found = self._check(run.record).findings
            self._checked[run] = [each for each in found if each.family != "key-scope"]
        return self._checked.get(run, [])

    def _check(self, record: str) -> Audit:
        audit = find(record, self._options)
        harms = [each for each in audit.findings if each.kind == "harm" and each.certain]
        return replace(audit, findings=harms, errors=[])

    def _keep(self, run: Run, proof: bytes, *cause: str | None) -> str:
        """Write a proof, under a name that is the same in each sweep. Returns its path."""
        fault = name_of(run.scenario)
        name = re.sub(r"[^A-Za-z0-9]+", "-", fault.replace("127.0.0.1", ""))[:50].strip("-")
        unique = digest(self._program, fault, *map(str, cause))[:6]
        path = _PROOFS / f"{name or 'clean'}-{unique}.jsonl"
        try:
            _PROOFS.mkdir(parents=True, exist_ok=True)
            (_PROOFS / ".gitignore").write_text("*\n")
            with replacing(path) as stream:
                stream.write(proof)
        except OSError as error:
            raise UsageError(f"cannot write the proof {path}: {error.strerror}") from None
        return str(path)
