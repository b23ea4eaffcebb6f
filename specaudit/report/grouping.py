"""Findings in a reader's order: worst first, those of one subject in a block, repeats folded."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from typing import NamedTuple, TypeVar

from specaudit.auditor import Finding
from specaudit.auditor.fingerprint import Fingerprint, fingerprint_of
from specaudit.rules import Kind

_FINDINGS_PER_TOPIC = 3
_BLOCKS_PER_FINGERPRINT = 3
_MOST_FINGERPRINTS = 12  # in one section
_MOST_TOPICS = 12  # pairs of a rule and an effect, in one block

Item = TypeVar("Item")
Block = list[list[Finding]]  # about one subject, worst first, with the repeats of each together
LEVELS = {"harm": "error", "hazard": "warning"}  # as code hosts call them


class Section(NamedTuple):
    """Blocks that break the same rules, worst first, and the findings that were left out."""

    blocks: list[Block]
    folded: list[Finding]


def sections(findings: Iterable[Finding]) -> list[Section]:
    """Every finding, either in a block or folded. The worst section comes first."""
    by_rules: dict[frozenset[str], list[list[Finding]]] = defaultdict(list)
    for block in gathered(worst_first(findings), attrgetter("history", "block")):
        by_rules[frozenset(map(attrgetter("rule"), block))].append(block)
    return [_fold(same_rules) for same_rules in by_rules.values()]


def repeats(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings that say the same in one block, such as the retries of one call, together."""
    return gathered(findings, attrgetter("history", "block", "kind", "rule", "message", "fix"))


def _fold(blocks: list[list[Finding]]) -> Section:
    """A few examples of each kind of fault, and a few findings of each example."""
    section = Section([], [])
    examples: Counter[str] = Counter()
    for block in blocks:
        fingerprint = block[0].fingerprint
        is_one_too_many = fingerprint not in examples and len(examples) >= _MOST_FINGERPRINTS
        if is_one_too_many or examples[fingerprint] >= _BLOCKS_PER_FINGERPRINT:
            section.folded.extend(block)
            continue
        examples[fingerprint] += 1
        section.blocks.append([])
        topics: dict[tuple[str, str | None], int] = defaultdict(int)
        for same in repeats(block):
            topic = same[0].rule, same[0].effect
            topics[topic] += 1
            if topics[topic] <= _FINDINGS_PER_TOPIC and len(topics) <= _MOST_TOPICS:
                section.blocks[-1].append(same)
            else:
                section.folded.extend(same)
    return section


class Ranked(NamedTuple):
    """A finding, and its place among those with the same fingerprint."""

    finding: Finding
    fingerprint: Fingerprint
    number: int  # 1 for the worst of them, 2 for the next

    @property
    def identity(self) -> str:
        """Unique in a report, and the same in a fresh recording."""
        return f"{self.fingerprint.digest}:{self.number}"


def by_fingerprint(findings: Iterable[Finding]) -> dict[tuple[Kind, Fingerprint], list[Finding]]:
    """The findings of each kind of fault, worst first."""
    groups: dict[tuple[Kind, Fingerprint], list[Finding]] = defaultdict(list)
    for same in gathered(worst_first(findings), attrgetter("kind", "rule", "effect")):
        if same[0].effect is not None:  # then they all have one fingerprint
            groups[same[0].kind, fingerprint_of(same[0])] += same
            continue
        for finding in same:
            groups[finding.kind, fingerprint_of(finding)].append(finding)
    return groups


def ranked(findings: Iterable[Finding]) -> Iterator[Ranked]:
    """Harm before hazards. Within each, every kind of fault comes once before any comes again."""
    groups = by_fingerprint(findings)

    def numbered(kind: Kind, fingerprint: Fingerprint) -> Iterator[Ranked]:
        # Hazards are numbered after the harms of their fingerprint.
        harms = groups.get(("harm", fingerprint), ()) if kind == "hazard" else ()
        for number, finding in enumerate(groups[kind, fingerprint], len(harms) + 1):
            yield Ranked(finding, fingerprint, number)

    for wanted in ("harm", "hazard"):
        yield from in_turns(numbered(kind, each) for kind, each in groups if kind == wanted)


def in_turns(groups: Iterable[Iterable[Item]]) -> Iterator[Item]:
    """The first of each group, then the second of each, and so on."""
    waiting = deque(map(iter, groups))
    while waiting:
        group = waiting.popleft()
        for item in group:
            yield item
            waiting.append(group)
            break


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=attrgetter("severity"), reverse=True)


def gathered(items: Iterable[Item], key: Callable[[Item], object]) -> list[list[Item]]:
    """Items by key. `groupby` takes a long run of equal keys without a loop in Python."""
    groups: dict[object, list[Item]] = defaultdict(list)
    for name, run in groupby(items, key):
        groups[name] += run
    return list(groups.values())


def within(budget: int, items: Iterable[Item], text: Callable[[Item], str]) -> Iterator[Item]:
    """The first items, for as long as their texts fit in this many bytes."""
    for item in items:
        budget -= len(text(item).encode())
        if budget < 0:
            return
        yield item
