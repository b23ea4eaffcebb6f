"""From findings to a verdict: what is hidden, what fails, and what must have been recorded."""

import glob
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from functools import cache, reduce
from operator import or_
from typing import NamedTuple, get_args

from specaudit import adapters
from specaudit.auditor.baseline import Baseline
from specaudit.auditor.findings import Finding
from specaudit.auditor.fingerprint import TOPICS
from specaudit.auditor.outcome import Audit, Hidden, Stale
from specaudit.config import CONFIG_NAME, Config, FailOn, Ignore
from specaudit.config.globs import GlobIndex
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.files import display_name
from specaudit.rules import RULES, choose_rules, rules_named


class BaselineChange(NamedTuple):
    """What an update did to a baseline."""

    name: str
    added: list[str]  # entries, in words
    removed: list[str]
    size: int


class _Ignore(NamedTuple):
    """An `[[ignore]]` entry that has been checked."""

    entry: Ignore
    globs: dict[str, set[str]]  # by a finding's field; those of `rule` are the rules' own names
    is_expired: bool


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
            _checked(entry, f"{self._config_file}: [[ignore]] {number}")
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
        rule, effect, resource, unit = (_matcher(self._ignores, f) for f in ("rule", *TOPICS))
        hidden: list[list[Finding]] = [[] for _ in self._ignores]
        findings, audit.findings, used = audit.findings, [], 0
        for f in findings:
            matching = rule(f.rule) & effect(f.effect) & resource(f.resource) & unit(f.unit)
            first = (matching & -matching).bit_length() - 1  # the lowest bit
            (hidden[first] if matching else audit.findings).append(f)
            used |= matching
        for number, (entry, globs, is_expired) in enumerate(self._ignores):
            looked_for = globs["rule"] & (self._configured_rules | fully_checked)
            if is_expired:
                audit.stale.append(Stale("ignore", self._config_file, str(entry), entry.expires))
            elif hidden[number]:
                audit.hidden.append(Hidden("ignore", self._config_file, str(entry), hidden[number]))
            elif looked_for and looked_for <= fully_checked and not used >> number & 1:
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
        return [
            Problem(spot.removeprefix(adapters.EMPTY_RECORDING), None, message)
            for spot in found.summary.blind_spots
            if spot.startswith(adapters.EMPTY_RECORDING)
        ]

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


def _apply_baseline(audit: Audit, baseline: Baseline, fully_checked: set[str]) -> None:
    audit.findings, known, unseen = baseline.compare(audit.findings)
    if known:
        audit.hidden.append(Hidden("baseline", baseline.name, None, known))
    audit.stale += [
        Stale("baseline", baseline.name, baseline.label(entry))
        for entry in unseen
        if entry.rule in fully_checked or (fully_checked and entry.rule not in RULES)
    ]


def _checked(entry: Ignore, where: str) -> _Ignore:
    """Raises `UsageError` unless the entry names real rules, and leaves something to find."""
    given = entry.globs
    try:
        rules = {rule for each in given.pop("rule", ["*"]) for rule in _rules_like(each)}
    except UsageError as error:
        raise UsageError(f"{where}: {error}") from None
    narrowed = any(all(one.strip("*?") for one in each) for each in given.values())
    if not narrowed and len(rules) == len(RULES):
        raise UsageError(f"{where}: it is too wide; name a rule, effect, resource or unit")
    # A name such as `items[0]` also stands for itself.
    globs = {
        field: {*each, *(glob.escape(one) for one in each if "[" in one)}
        for field, each in given.items()
    }
    is_expired = entry.expires is not None and entry.expires < datetime.now(UTC).date()
    return _Ignore(entry, globs | {"rule": rules}, is_expired)


def _matcher(ignores: Sequence[_Ignore], field: str) -> Callable[[str | None], int]:
    """A function from a finding's value of one field to the entries that it satisfies.

    Entry N is bit N of the result, so that a thousand entries are intersected in one step.
    """
    satisfied_by: defaultdict[str, int] = defaultdict(int)
    always = 0
    for number, (_, globs, is_expired) in enumerate(ignores):
        bit = 0 if is_expired else 1 << number
        always |= 0 if field in globs else bit
        for one in globs.get(field, ()):
            satisfied_by[one] |= bit
    index = GlobIndex(satisfied_by.items())
    return cache(lambda name: always if name is None else reduce(or_, index.matching(name), always))


@cache
def _rules_like(pattern: str) -> list[str]:
    rules = [
        rule.name
        for rule in RULES.values()
        if fnmatchcase(rule.name, pattern) or fnmatchcase(rule.family, pattern)
    ]
    return rules or [rule.name for rule in rules_named(pattern)]
