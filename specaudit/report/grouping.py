"""Findings gathered for a reader: one block a cause, and repeats folded into a count."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from specaudit.auditor import Finding
from specaudit.report.wording import severity

_PER_RULE_IN_BLOCK = 3
_EXAMPLES = 3  # blocks shown for one kind of fault
_KINDS = 12  # kinds of fault shown for one set of rules


class Section(NamedTuple):
    """Blocks that break the same rules, worst first, and the findings that were left out."""

    blocks: list[list[Finding]]
    folded: list[Finding]


def sections(findings: Iterable[Finding]) -> list[Section]:
    """Every finding, either in a block or folded. The worst section comes first."""
    blocks: dict[tuple[str, int], list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=severity):
        blocks[finding.history, finding.cause].append(finding)
    by_rules: dict[frozenset[str], list[list[Finding]]] = defaultdict(list)
    for block in blocks.values():
        by_rules[frozenset([finding.rule for finding in block])].append(block)
    return [_fold(alike) for alike in by_rules.values()]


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
        for finding in block:
            shown[finding.rule, finding.effect] += 1
            fits = (
                shown[finding.rule, finding.effect] <= _PER_RULE_IN_BLOCK and len(shown) <= _KINDS
            )
            (section.blocks[-1] if fits else section.folded).append(finding)
    return section
