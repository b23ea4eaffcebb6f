"""Findings in the order that suits a reader who may see only the first few."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from specaudit.auditor import Finding
from specaudit.auditor.fingerprint import Fault, fault_of
from specaudit.report.wording import worst_first


class Ranked(NamedTuple):
    finding: Finding
    fault: Fault
    number: int  # 1 for the worst finding of its fault, 2 for the next

    @property
    def identity(self) -> str:
        """Unique in a report, and the same in a fresh recording."""
        return f"{self.fault.fingerprint}:{self.number}"


def ranked(findings: Iterable[Finding]) -> list[Ranked]:
    """Harm before hazards. Within each, every kind of fault comes once before any comes again."""
    seen: Counter[Fault] = Counter()
    numbered = []
    for finding in worst_first(findings):
        fault = fault_of(finding)
        seen[fault] += 1
        numbered.append(Ranked(finding, fault, seen[fault]))
    return sorted(numbered, key=lambda each: (each.finding.kind != "harm", each.number))
