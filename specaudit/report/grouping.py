"""Findings in a reader's order: worst first, one block a cause, and repeats folded."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from operator import attrgetter
from typing import NamedTuple

from specaudit.auditor import Finding
from specaudit.auditor.fingerprint import Fingerprint, fingerprint_of

_PER_RULE_IN_BLOCK = 3
_EXAMPLES = 3  # blocks shown for one kind of fault
_KINDS = 12  # kinds of fault shown for one set of rules

_rule_of = attrgetter("rule")
_statement_of = attrgetter("history", "cause", "kind", "rule", "message", "fix")


class Section(NamedTuple):
    """Blocks that break the same rules, worst first, and the findings that were left out."""

    blocks: list[list[Finding]]
    folded: list[Finding]


def sections(findings: Iterable[Finding]) -> list[Section]:
    """Every finding, either in a block or folded. The worst section comes first."""
    blocks: dict[tuple[str, int], list[Finding]] = defaultdict(list)
    for finding in worst_first(findings):
        blocks[finding.history, finding.cause].append(finding)
    by_rules: dict[frozenset[str], list[list[Finding]]] = defaultdict(list)
    for block in blocks.values():
        by_rules[frozenset(map(_rule_of, block))].append(block)
    return [_fold(same_rules) for same_rules in by_rules.values()]


def repeats(findings: Iterable[Finding]) -> list[list[Finding]]:
    """Findings that say the same about one cause, such as the retries of one call, together."""
    groups: dict[object, list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[_statement_of(finding)].append(finding)
    return list(groups.values())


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
        return f"{self.fault.fingerprint}:{self.number}"


def ranked(findings: Iterable[Finding]) -> list[Ranked]:
    """Harm before hazards. Within each, every kind of fault comes once before any comes again."""
    seen: Counter[Fingerprint] = Counter()
    numbered = []
    for finding in worst_first(findings):
        fault = fingerprint_of(finding)
        seen[fault] += 1
        numbered.append(Ranked(finding, fault, seen[fault]))
    return sorted(numbered, key=lambda each: (each.finding.kind != "harm", each.number))


def severity(finding: Finding) -> tuple[bool, bool]:
    """Sorts certain harm first, then possible harm, then hazards."""
    return finding.kind != "harm", not finding.certain


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=severity)
