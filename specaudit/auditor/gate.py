"""From findings to a verdict: what is hidden, what fails, and what must have been recorded."""

import glob
import re
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache
from typing import NamedTuple, get_args

from specaudit import adapters
from specaudit.auditor.baseline import Baseline
from specaudit.auditor.findings import Finding
from specaudit.auditor.fingerprint import TOPICS
from specaudit.auditor.outcome import Audit, Hidden, Stale
from specaudit.config import CONFIG_NAME, Config, FailOn, Ignore
from specaudit.config.globs import GlobIndex
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.files import display_name, is_stream, read_lines
from specaudit.rules import RULES, choose_rules, rules_named

# The lines of a record that start a recording, that act or resume, and that run a node.
_RECORD_LINE = (
    r'"fact": ?"(?:(opened".*)|(call"|request"|fork"|run".*"start")|try".*"node": ?"([^"]*))'
)


class BaselineChange(NamedTuple):
    """What an update did to a baseline."""

    name: str
    added: list[str]  # entries, in words
    removed: list[str]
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
        self._required_effects = dict.fromkeys(
            [*(() if partial else config.require_effects), *require_effects]
        )
        self._requires_fork = require_fork or (config.require_fork and not partial)
        self._partial = partial
        self._config_file = display_name(config.path or CONFIG_NAME)
        self._ignores = [
            _Ignore(entry, f"{self._config_file}: [[ignore]] {number}")
            for number, entry in enumerate(config.ignore_entries, 1)
        ]
        self._configured_rules = {r.name for r in choose_rules(config.select, config.ignored_rules)}

    def apply(self, found: Audit) -> Audit:
        """The audit as it is reported."""
        errors = found.errors + self._unmet_requirements(found)
        audit = replace(found, errors=errors, hidden=[], stale=[], fail_on=self._fail_on)
        # Only for these rules does the lack of a finding show that an entry is stale.
        fully_checked = set() if self._partial or errors else set(audit.rules)
        self._apply_ignores(audit, fully_checked)
        if self._baseline is not None:
            _apply_baseline(audit, self._baseline, fully_checked)
        return audit

    def update_baseline(self, found: Audit) -> BaselineChange:
        """Accept each finding that no ignore hides. Raises `UsageError` after any error."""
        old = self._baseline
        assert old is not None
        if errors := found.errors + self._unmet_requirements(found):
            reason = f"the audit is incomplete: {errors[0]}"
            raise UsageError(f"{old.name} was not updated, because {reason}")
        # An ignored finding stays out, or the baseline would outlive the entry's expiry.
        audit = replace(found, hidden=[], stale=[])
        self._apply_ignores(audit, set())
        retired = {entry.rule for entry in old.entries} - RULES.keys()
        new = old.updated(audit.findings, () if self._partial else {*audit.rules, *retired})
        new.save()
        self._baseline = new
        before, after = set(old.entries), {(e.fingerprint, e.file) for e in new.entries}
        added = [new.label(entry) for entry in new.entries if entry not in before]
        # An entry that only gained a file is not gone.
        after |= {(fingerprint, None) for fingerprint, _ in after}
        removed = [old.label(e) for e in old.entries if (e.fingerprint, e.file) not in after]
        return BaselineChange(new.name, added, removed, len(new.entries))

    def _apply_ignores(self, audit: Audit, fully_checked: set[str]) -> None:
        if not self._ignores:
            return
        matching = _index([ignore for ignore in self._ignores if not ignore.expired])
        hidden: dict[_Ignore, list[Finding]] = {}  # for each entry that matches anything
        findings, audit.findings = audit.findings, []
        for finding in findings:
            ignores = matching(finding.rule, finding.effect, finding.resource, finding.unit)
            for ignore in ignores:
                hidden.setdefault(ignore, [])
            (hidden[ignores[0]] if ignores else audit.findings).append(finding)
        for ignore in self._ignores:
            entry = ignore.entry
            looked_for = ignore.rules & (self._configured_rules | fully_checked)
            if ignore.expired:
                audit.stale.append(Stale("ignore", self._config_file, str(entry), entry.expires))
            elif hidden.get(ignore):
                audit.hidden.append(Hidden("ignore", self._config_file, str(entry), hidden[ignore]))
            elif looked_for and looked_for <= fully_checked and ignore not in hidden:
                audit.stale.append(Stale("ignore", self._config_file, str(entry)))

    def _unmet_requirements(self, found: Audit) -> list[Problem]:
        """An error for each requirement that the audited files do not meet."""
        if found.errors and not found.summary.events:
            return []
        file = found.files[0] if found.files else self._config_file
        scope = f" in any of the {len(found.files):,} files" if len(found.files) > 1 else ""
        unmet = [
            Problem(file, None, f"{lack}{scope}{hint}; did the recorder stop recording?")
            for lack, hint in self._missing(found)
        ]
        if unmet or not (self._required_effects or self._requires_fork):
            return unmet
        message = (
            "the newest recording in this file holds no call, and older ones cannot meet its "
            "requirements for it; did the recorder stop recording?"
        )
        files = found.files if set(found.summary.sources) & adapters.FORMATS.keys() else ()
        empty = [file for file in files if _ends_in_an_empty_recording(file, found.summary.calls)]
        return [Problem(file, None, message) for file in empty]

    def _missing(self, found: Audit) -> Iterator[tuple[str, str]]:
        """Each thing that is required and missing, with any hint."""
        summary = found.summary
        for name in self._required_effects:
            if not any(call == name or fnmatchcase(call, name) for call in summary.calls):
                hint = did_you_mean(name, summary.calls)
                yield f"the required effect {name!r} is never called", hint
        # An adapter wraps every run in a unit of one branch, which shows no forking.
        adapted = any(source in adapters.FORMATS for source in summary.sources)
        if self._requires_fork and summary.branches <= (summary.units if adapted else 0):
            yield "a fork is required, but there is none", ""


def _ends_in_an_empty_recording(file: str, effects: Container[str]) -> bool:
    """Whether a record was appended to by a program that called nothing, and resumed nothing.

    A node counts as a call if it is one of `effects`.
    """
    if is_stream(file):
        return False
    recordings, is_empty = 0, False
    for _, lines in read_lines(file, lambda _: None):
        if not recordings and not any('"fact"' in line for line in lines[:1]):
            break
        for opened, act, node in re.findall(_RECORD_LINE, "\n".join(lines)):
            if act or node in effects:
                is_empty = False
            elif opened and '"inherited"' not in opened:  # as a recorded program's child is
                recordings, is_empty = recordings + 1, True
    return is_empty and recordings > 1


def _apply_baseline(audit: Audit, baseline: Baseline, fully_checked: set[str]) -> None:
    audit.findings, known, unseen = baseline.compare(audit.findings)
    if known:
        audit.hidden.append(Hidden("baseline", baseline.name, None, known))
    audit.stale += [
        Stale("baseline", baseline.name, baseline.label(entry))
        for entry in unseen
        if entry.rule in fully_checked or (fully_checked and entry.rule not in RULES)
    ]


class _Ignore:
    """An `[[ignore]]` entry that has been checked: it names real rules, and does not hide all."""

    def __init__(self, entry: Ignore, where: str) -> None:
        self.entry = entry
        globs = entry.globs
        try:
            self.rules = {rule for each in globs.pop("rule", ["*"]) for rule in _rules_like(each)}
        except UsageError as error:
            raise UsageError(f"{where}: {error}") from None
        narrowed = any(all(one.strip("*?") for one in each) for each in globs.values())
        if not narrowed and len(self.rules) == len(RULES):
            raise UsageError(f"{where}: it is too wide; name a rule, effect, resource or unit")
        self.expired = entry.expires is not None and entry.expires < datetime.now(UTC).date()
        # A name such as `items[0]` also stands for itself.
        self.globs = {
            field: {*each, *(glob.escape(one) for one in each if "[" in one)}
            for field, each in globs.items()
        }

    def matches(self, rule: str, names: dict[str, str]) -> bool:
        return rule in self.rules and all(
            field in names and any(fnmatchcase(names[field], one) for one in globs)
            for field, globs in self.globs.items()
        )


def _index(ignores: Sequence[_Ignore]) -> Callable[..., list[_Ignore]]:
    """A function from a rule, an effect, a resource and a unit to the entries that match them.

    To try every entry would be quadratic, so each is filed under its least common glob.
    """
    uses = Counter((f, one) for ignore in ignores for f in ignore.globs for one in ignore.globs[f])
    filed: dict[str, list[tuple[str, int]]] = {field: [] for field in TOPICS}
    everywhere = []
    for number, ignore in enumerate(ignores):
        shared = {f: max(uses[f, one] for one in globs) for f, globs in ignore.globs.items()}
        if shared:
            rarest = min(shared, key=shared.__getitem__)
            filed[rarest] += [(one, number) for one in ignore.globs[rarest]]
        else:
            everywhere.append(number)
    indexes = {field: GlobIndex(globs) for field, globs in filed.items() if globs}

    @cache
    def matching(rule: str, *given: str | None) -> list[_Ignore]:
        names = {f: name for f, name in zip(TOPICS, given, strict=True) if name is not None}
        likely = {n for f in indexes if f in names for n in indexes[f].matching(names[f])}
        tried = map(ignores.__getitem__, sorted(likely.union(everywhere)))
        return [ignore for ignore in tried if ignore.matches(rule, names)]

    return matching


@cache
def _rules_like(pattern: str) -> list[str]:
    rules = [
        rule.name
        for rule in RULES.values()
        if fnmatchcase(rule.name, pattern) or fnmatchcase(rule.family, pattern)
    ]
    return rules or [rule.name for rule in rules_named(pattern)]
