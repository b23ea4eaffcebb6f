"""From findings to a verdict: what is hidden, what fails, and what must have been recorded."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import NamedTuple, get_args

from specaudit import adapters
from specaudit.auditor.baseline import Baseline, Entry
from specaudit.auditor.findings import Finding
from specaudit.auditor.ignores import IgnoreMatcher
from specaudit.auditor.outcome import Audit, Hidden, Stale
from specaudit.config import CONFIG_NAME, Config, FailOn
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.files import display_name
from specaudit.rules import RULES, choose_rules


class BaselineChange(NamedTuple):
    """What an update did to a baseline."""

    name: str
    added: list[Entry]
    removed: list[Entry]
    size: int


class Gate:
    """The configuration's gate, with the caller's overrides. Requirements add up.

    `partial` says that the audit covers only some of the project's journals. Such a run cannot
    show that an entry is stale, or that a configured requirement is unmet.
    """

    def __init__(
        self,
        config: Config,
        *,
        baseline: Baseline | None = None,
        fail_on: FailOn | None = None,
        require_effects: Iterable[str] = (),
        require_fork: bool = False,
        partial: bool = False,
    ) -> None:
        if fail_on not in (None, *get_args(FailOn)):
            raise UsageError(f"fail_on is 'hazard' or 'harm', not {fail_on!r}")
        if isinstance(require_effects, str):
            require_effects = [require_effects]
        self._baseline = baseline
        self._fail_on = fail_on or config.fail_on
        self._effects = dict.fromkeys(
            [*(() if partial else config.require_effects), *require_effects]
        )
        self._fork = require_fork or (config.require_fork and not partial)
        self._partial = partial
        self._file = display_name(config.path or CONFIG_NAME)
        self._ignores = [
            IgnoreMatcher(entry, f"{self._file}: [[ignore]] {number}")
            for number, entry in enumerate(config.ignore_entries, 1)
        ]
        self._usual_rules = {r.name for r in choose_rules(config.select, config.ignored_rules)}

    def apply(self, found: Audit) -> Audit:
        """The audit as it is reported."""
        errors = found.errors + self._unmet(found)
        audit = replace(found, errors=errors, hidden=[], stale=[], fail_on=self._fail_on)
        # What was not looked for, or could not be read, may still be there.
        settled = set() if self._partial or errors else set(audit.rules)
        self._apply_ignores(audit, settled)
        if self._baseline is not None:
            _apply_baseline(audit, self._baseline, settled)
        return audit

    def update_baseline(self, found: Audit) -> BaselineChange:
        """Accept each finding that no ignore hides. Raises `UsageError` after any error."""
        old = self._baseline
        assert old is not None
        if errors := found.errors + self._unmet(found):
            cause = f"the audit is incomplete: {errors[0]}"
            raise UsageError(f"{old.name} was not updated, because {cause}")
        # An ignored finding stays out, or the baseline would outlive the entry's expiry.
        audit = replace(found, hidden=[], stale=[])
        self._apply_ignores(audit, set())
        retired = {fault.rule for fault in old.entries} - RULES.keys()
        new = old.updated(audit.findings, () if self._partial else {*audit.rules, *retired})
        new.save()
        self._baseline = new
        added = [entry for f, entry in sorted(new.entries.items()) if old.entries.get(f) != entry]
        removed = [entry for fault, entry in old.entries.items() if fault not in new.entries]
        return BaselineChange(new.name, added, removed, len(new.entries))

    def _apply_ignores(self, audit: Audit, settled: set[str]) -> None:
        findings = audit.findings
        for ignore in self._ignores:
            entry = ignore.entry
            if ignore.expired:
                audit.stale.append(Stale("ignore", self._file, str(entry), entry.expires))
                continue
            hidden = list(filter(ignore.matches, audit.findings))
            looked_for = ignore.rules & (self._usual_rules | settled)
            if hidden:
                audit.hidden.append(Hidden("ignore", self._file, str(entry), hidden))
                audit.findings = [f for f in audit.findings if not ignore.matches(f)]
            elif looked_for and looked_for <= settled and not any(map(ignore.matches, findings)):
                audit.stale.append(Stale("ignore", self._file, str(entry)))

    def _unmet(self, found: Audit) -> list[Problem]:
        if found.errors and not found.summary.events:
            return []
        file = found.files[0] if found.files else self._file
        scope = f" in any of the {len(found.files):,} files" if len(found.files) > 1 else ""
        return [
            Problem(file, None, f"{lack}{scope}{hint}; did the recorder stop recording?")
            for lack, hint in self._lacks(found)
        ]

    def _lacks(self, found: Audit) -> Iterator[tuple[str, str]]:
        summary = found.summary
        for name in self._effects:
            if not any(call == name or fnmatchcase(call, name) for call in summary.calls):
                hint = did_you_mean(name, summary.calls)
                yield f"the required effect {name!r} is never called", hint
        # An adapter wraps every run in a unit of one branch, which shows no forking.
        adapted = any(source in adapters.FORMATS for source in summary.sources)
        if self._fork and summary.branches <= (summary.units if adapted else 0):
            yield "a fork is required, but there is none", ""


def _apply_baseline(audit: Audit, baseline: Baseline, settled: set[str]) -> None:
    new: list[Finding] = []
    known: list[Finding] = []
    unseen = dict(baseline.entries)
    for finding in audit.findings:
        fault = baseline.fault_of(finding)
        entry = baseline.entries.get(fault)
        unseen.pop(fault, None)
        (known if entry and entry.covers(finding) else new).append(finding)
    audit.findings = new
    if known:
        audit.hidden.append(Hidden("baseline", baseline.name, None, known))
    audit.stale += [
        Stale("baseline", baseline.name, str(entry))
        for entry in unseen.values()
        if entry.rule in settled or (settled and entry.rule not in RULES)
    ]
