"""The result of an audit."""

from dataclasses import dataclass, field
from datetime import date
from functools import cached_property
from typing import TYPE_CHECKING, Literal, NamedTuple

from specaudit.auditor.findings import Finding
from specaudit.auditor.summary import Summary
from specaudit.config import FailOn
from specaudit.errors import Problem
from specaudit.inputs import Audited

if TYPE_CHECKING:
    import networkx as nx

Verdict = Literal["pass", "fail", "error"]


class Hidden(NamedTuple):
    """The findings that the baseline, or one [[ignore]] entry, keeps out of the reports."""

    by: Literal["baseline", "ignore"]
    file: str
    entry: str | None  # the [[ignore]] entry, in words
    findings: list[Finding]


class Stale(NamedTuple):
    """An entry of the baseline, or an [[ignore]] entry, that hides nothing any more."""

    by: Literal["baseline", "ignore"]
    file: str
    entry: str
    expired: date | None = None  # else no finding matched it


class Trial(NamedTuple):
    """One fault that `provoke` tried, or left out, and what came of it."""

    effect: str
    at: str | None
    kind: str  # timeout, reset, 503, 504, slow, crash, retry or resume
    fault: str  # its name, for --fault
    outcome: Literal["survived", "gave up", "harm", "not tried"]
    why: str | None = None


@dataclass
class Audit:
    """What was found, what could not be audited, and what there was to go on."""

    findings: list[Finding] = field(default_factory=list)  # by history, then in journal order
    errors: list[Problem] = field(default_factory=list)
    summary: Summary = field(default_factory=Summary)
    rules: list[str] = field(default_factory=list)  # that were run
    files: list[str] = field(default_factory=list)
    audited: list[Audited] = field(default_factory=list, repr=False)  # only where graphs are kept
    hidden: list[Hidden] = field(default_factory=list)  # not among `findings`
    stale: list[Stale] = field(default_factory=list)
    fail_on: FailOn = "hazard"
    skipped: list[str] = field(default_factory=list)  # files in a folder that are no known source
    notes: list[str] = field(default_factory=list)  # on how the audit was made
    trials: list[Trial] = field(default_factory=list)

    @property
    def verdict(self) -> Verdict:
        """`error` if anything could not be audited, else `fail` if any finding fails the gate."""
        if self.errors:
            return "error"
        return "fail" if any(map(self.fails, self.findings)) else "pass"

    def fails(self, finding: Finding) -> bool:
        return finding.kind == "harm" or self.fail_on == "hazard"

    @property
    def hidden_count(self) -> int:
        return sum(len(hidden.findings) for hidden in self.hidden)

    @property
    def ok(self) -> bool:
        return self.verdict == "pass"

    def __bool__(self) -> bool:
        # Otherwise `assert audit(path)` would pass on any journal.
        return self.ok

    @cached_property
    def graph(self) -> "nx.MultiDiGraph[str]":
        """The speculation graph. With several histories, a node's id starts with its file."""
        from specaudit.graph.export import to_networkx

        if len(self.audited) == 1:
            return to_networkx({"": self.audited[0].graph})
        return to_networkx({f"{history.name}:": graph for history, graph in self.audited})

    def add(self, other: "Audit") -> None:
        self.findings += other.findings
        self.errors += other.errors
        self.files += other.files
        self.audited += other.audited
        self.skipped += other.skipped
        self.notes += other.notes
        self.trials += other.trials
        self.summary.add(other.summary)
