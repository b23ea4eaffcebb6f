"""From a run to findings: the comparer's harms and `check`'s own, each proved by the rules."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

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
from specaudit.provoke.calls import Run
from specaudit.provoke.compare import Comparer, Harm
from specaudit.provoke.explain import condition, explain, presumption
from specaudit.provoke.proof import journal
from specaudit.recorder.faults.orders import name_of

PROOFS = Path(".specaudit", "provoke")

Cause = tuple[str, str, str | None]  # a rule, and the effect and line that break it


class Evidence(NamedTuple):
    """A harm that the comparer saw among these applications, or else a finding of `check`."""

    harm: Harm | Finding
    made: list[Application]

    @property
    def is_direct(self) -> bool:
        """Whether chance cannot explain it: the very call that a fault struck was made again."""
        harm = self.harm
        if isinstance(harm, Finding) or not isinstance(harm.subject, Application):
            return False
        return harm.is_exact and harm.subject.call.is_unheard


class Judge:
    """Judges faulted runs against `clean`, a list that may grow."""

    def __init__(self, options: AuditOptions, clean: list[Run]) -> None:
        self._options = options
        self._clean = clean
        self._faulted: list[Run] = []
        self._known: set[tuple[str, str | None]] = set()  # the harms that need no fault
        self._checked: dict[Run, list[Finding]] = {}
        self._comparer: tuple[tuple[int, int], Comparer] | None = None

    def learn_from(self, run: Run) -> None:
        if self.rolled_back(run):
            self._faulted.append(run)

    def rolled_back(self, run: Run) -> bool:
        return any(each.undos for each in self._compare().applications(run))

    def harms(self, run: Run) -> dict[Cause, Evidence]:
        comparer = self._compare()
        made = comparer.applications(run)
        checked = self._fork_harms(run)
        found = {(f.rule, f.effect or "", f.at): Evidence(f, made) for f in checked}
        # `check` names the loser, so its finding stands for the comparer's about the same thing.
        covered = {effect for _, effect, _ in found}
        for harm in comparer.harms(run, made):
            if harm.cause[1] not in covered:
                found.setdefault(harm.cause, Evidence(harm, made))
        return {
            cause: evidence
            for cause, evidence in found.items()
            if cause[0] in self._options.rules and (cause[0], cause[1]) not in self._known
        }

    def presumptions(self, run: Run) -> Iterator[str]:
        """Each repeat that passes only on a presumption, in words."""
        made = self._compare().applications(run)
        return (presumption(each) for each in made if each.ground != "known" and each.stands)

    def audit_clean_run(self, program: str) -> Audit:
        """What was done for certain with no fault at all. A hazard is what the faults will test."""
        run = self._clean[0]
        audit = self._check(run.record)
        if audit.findings:
            audit = self._check(_kept(program, "", Path(run.record).read_bytes()))
        findings = [each for each in audit.findings if not self._is_meant(each)]
        audit = replace(audit, findings=findings, files=audit.files if findings else [program])
        self._known = {(finding.rule, finding.effect or "") for finding in findings}
        for (rule, effect, _), evidence in self.harms(run).items():
            if rule == "key-collision":
                audit.add(self.prove(run, evidence, program, None))
                self._known.add((rule, effect))
        return audit

    def _is_meant(self, finding: Finding) -> bool:
        """Equal calls with a key each, the same in every run, are acts of their own."""
        if finding.rule != "duplicate-effect" or self._speculates(self._clean[0]):
            return False
        first, second = (
            Counter(call.key for call in run.effects if call.effect == finding.effect)
            for run in self._clean[:2]
        )
        return first == second and None not in first and set(first.values()) == {1}

    def _speculates(self, run: Run) -> bool:
        return run.has_forks or bool(self._options.policy.speculation)

    def prove(self, run: Run, evidence: Evidence, program: str, replay: str | None) -> Audit:
        """The one finding for a harm, with its proof in a file that outlives the sweep."""
        harm, fault = evidence.harm, name_of(run.scenario)
        if isinstance(harm, Finding):
            audit = self._check(_kept(program, fault, Path(run.record).read_bytes()))
            finding = next(f for f in audit.findings if (f.rule, f.line) == (harm.rule, harm.line))
            message = finding.message
        else:
            explained = explain(run, harm)
            lines = msgspec.json.Encoder().encode_lines(journal(evidence.made, harm, explained))
            # The comparer has applied the policy, and the journal's own lines say what came of it.
            options = self._options._replace(policy=Policy(), rules=[harm.rule], any_winner=False)
            audit = find(_kept(program, fault, lines, *harm.cause), options)
            finding = structs.replace(
                audit.findings[0], fix=explained.fix, certain=explained.is_certain
            )
            message = f"{explained.consequence}: {explained.why}"
        message = f"{condition(run)}, {message}"
        finding = structs.replace(finding, message=message, fault=fault or None, replay=replay)
        return Audit(findings=[finding], files=audit.files, audited=audit.audited)

    def _compare(self) -> Comparer:
        sizes = len(self._clean), len(self._faulted)
        if self._comparer is None or self._comparer[0] != sizes:
            self._comparer = sizes, Comparer(self._clean, self._faulted)
        return self._comparer[1]

    def _fork_harms(self, run: Run) -> list[Finding]:
        """Where the program says who lost, `check` knows more than a comparison can."""
        if run.gave_up or not self._speculates(run):
            return []
        if run not in self._checked:
            found = self._check(run.record).findings
            self._checked[run] = [each for each in found if each.family != "key-scope"]
        return self._checked[run]

    def _check(self, record: str) -> Audit:
        audit = find(record, self._options._replace(any_winner=False))
        harms = [each for each in audit.findings if each.kind == "harm" and each.certain]
        return replace(audit, findings=harms, errors=[])


def _kept(program: str, fault: str, content: bytes, *cause: str | None) -> str:
    name = re.sub(r"[^A-Za-z0-9]+", "-", fault.replace("127.0.0.1", ""))[:50].strip("-") or "clean"
    path = PROOFS / f"{name}-{digest(program, fault, *map(str, cause))[:6]}.jsonl"
    try:
        PROOFS.mkdir(parents=True, exist_ok=True)
        (PROOFS / ".gitignore").write_text("*\n")
        with replacing(path) as stream:
            stream.write(content)
    except OSError as error:
        raise UsageError(f"cannot write the proof {path}: {error.strerror}") from None
    return str(path)
