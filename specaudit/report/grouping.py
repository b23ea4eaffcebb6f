"""Findings in a reader's order: worst first, one block a cause, and repeats folded."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

from specaudit.auditor import Finding
from specaudit.auditor.fingerprint import Fingerprint, fingerprint_of
from specaudit.rules import Kind

_PER_RULE_IN_BLOCK = 3
_EXAMPLES = 3  # blocks shown for one kind of fault
_KINDS = 12  # kinds of fault shown for one set of rules


Thing = TypeVar("Thing")


class Section(NamedTuple):
    """Blocks that break the same rules, worst first, and the findings that were left out."""

    blocks: list[list[Finding]]
    folded: list[Finding]


def sections(findings: Iterable[Finding]) -> list[Section]:
    """Every finding, either in a block or folded. The worst section comes first."""
    by_rules: dict[frozenset[str], list[list[Finding]]] = defaultdict(list)
    for block in _gathered(worst_first(findings), attrgetter("history", "cause")):
        by_rules[frozenset(map(attrgetter("rule"), block))].append(block)
    return [_fold(same_rules) for same_rules in by_rules.values()]


def repeats(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings that say the same about one cause, such as the retries of one call, together."""
    return _gathered(findings, attrgetter("history", "cause", "kind", "rule", "message", "fix"))


def _fold(blocks: list[list[Finding]]) -> Section:
    section = Section([], [])
    examples: Counter[str] = Counter()
    for block in blocks:
        kind = block[0].fingerprint
        if examples[kind] >= _EXAMPLES or (kind not in examples and len(examples) >= _KINDS):
            section.folded.extend(block)
            continue
        examples[kind] += 1
        section.blocks.append([])
        shown: Counter[tuple[str, str | None]] = Counter()
        for same in repeats(block):
            topic = same[0].rule, same[0].effect
            shown[topic] += 1
            fits = shown[topic] <= _PER_RULE_IN_BLOCK and len(shown) <= _KINDS
            (section.blocks[-1] if fits else section.folded).extend(same)
    return section


class Ranked(NamedTuple):
    finding: Finding
    fault: Fingerprint
    number: int  # 1 for the worst finding of its fault, 2 for the next

    @property
    def identity(self) -> str:
        """Unique in a report, and the same in a fresh recording."""
        return f"{self.fault.digest}:{self.number}"


def by_fault(findings: Iterable[Finding]) -> dict[tuple[Kind, Fingerprint], list[Finding]]:
    """The findings of each kind of fault, worst first."""
    faults: dict[tuple[Kind, Fingerprint], list[Finding]] = defaultdict(list)
    for same in _gathered(worst_first(findings), attrgetter("kind", "rule", "effect")):
        if same[0].effect is not None:  # which is then all that the fingerprint is made of
            faults[same[0].kind, fingerprint_of(same[0])] += same
            continue
        for finding in same:
            faults[finding.kind, fingerprint_of(finding)].append(finding)
    return faults


def ranked(findings: Iterable[Finding]) -> Iterator[Ranked]:
    """Harm before hazards. Within each, every kind of fault comes once before any comes again."""
    faults = by_fault(findings)
    for kind in ("harm", "hazard"):
        yield from in_turns(
            _numbered(same, fault, len(faults.get(("harm", fault), ())) if kind == "hazard" else 0)
            for (of_kind, fault), same in faults.items()
            if of_kind == kind
        )


def _numbered(findings: list[Finding], fault: Fingerprint, taken: int) -> Iterator[Ranked]:
    return (Ranked(finding, fault, number) for number, finding in enumerate(findings, taken + 1))


def in_turns(groups: Iterable[Iterable[Thing]]) -> Iterator[Thing]:
    """The first of each group, then the second of each, and so on."""
    waiting = deque(map(iter, groups))
    while waiting:
        group = waiting.popleft()
        for thing in group:
            yield thing
            waiting.append(group)
            break


def severity(finding: Finding) -> tuple[bool, bool]:
    """Sorts certain harm first, then possible harm, then hazards."""
    return finding.kind != "harm", not finding.certain


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    """As `severity` sorts them. "harm" comes before "hazard" in the alphabet too."""
    return sorted(sorted(findings, key=attrgetter("certain"), reverse=True), key=attrgetter("kind"))


def _gathered(findings: Iterable[Finding], key: Callable[[Finding], object]) -> list[list[Finding]]:
    """Findings by key. A flood comes in long runs, which cost no Python step for each finding."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for name, run in groupby(findings, key):
        groups[name] += run
    return list(groups.values())
