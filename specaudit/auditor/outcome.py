"""The result of an audit, and what it had to go on."""

from collections import Counter
from dataclasses import dataclass, field, fields, replace
from datetime import date
from functools import cached_property
from operator import attrgetter, countOf
from typing import TYPE_CHECKING, Literal, NamedTuple

from msgspec import Struct

from specaudit.auditor.findings import Finding
from specaudit.config import FailOn
from specaudit.errors import Problem
from specaudit.graph.effects import attempts_by_declaration
from specaudit.graph.model import Graph
from specaudit.inputs import LoadedHistory
from specaudit.redact import masked

if TYPE_CHECKING:
    import networkx as nx


class Summary(Struct, kw_only=True):
    """Counts over all the histories of an audit."""

    files: int = 0
    histories: int = 0
    events: int = 0
    units: int = 0
    branches: int = 0
    forks: int = 0
    forks_without_reach: int = 0  # of the speculative ones
    calls: dict[str, int] = {}  # attempts, by effect
    unjudged_calls: int = 0  # in a slice, the attempts of effects whose class is not known
    deferrals: int = 0
    compensations: int = 0
    writes: int = 0
    reads: int = 0
    sources: list[str] = []
    blind_spots: list[str] = []

    def add(self, other: "Summary") -> None:
        for name in self.__struct_fields__:
            mine, theirs = getattr(self, name), getattr(other, name)
            if isinstance(mine, dict):
                mine.update({key: mine.get(key, 0) + count for key, count in theirs.items()})
            elif isinstance(mine, list):
                mine += [item for item in theirs if item not in mine]
            else:
                setattr(self, name, mine + theirs)


def summarise(graph: Graph, files: int) -> Summary:
    calls = Counter(map(attrgetter("declaration.name"), graph.pure_calls))
    for declaration, attempts in graph.ask(attempts_by_declaration).items():
        calls[declaration.name] += len(attempts)
    return Summary(
        files=files,
        histories=1,
        events=len(graph.steps) - len(graph.rows) + graph.preamble,
        units=len(graph.units),
        branches=sum(map(len, map(attrgetter("branches"), graph.forks))),
        forks=len(graph.forks),
        forks_without_reach=countOf([f.reach for f in graph.forks if f.speculative], None),
        calls=dict(calls),
        unjudged_calls=0 if graph.live is None else _unclassed_calls(graph),
        deferrals=len(graph.deferrals),
        compensations=len(graph.undos),
        writes=sum(map(len, map(attrgetter("writes"), graph.resources.values()))),
        reads=sum(map(len, map(attrgetter("reads"), graph.resources.values())))
        + len(graph.listings),
        sources=list(graph.sources),
        blind_spots=list(graph.blind_spots),
    )


def _unclassed_calls(graph: Graph) -> int:
    return sum(not call.declaration.is_known for call in graph.pure_calls)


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
    kind: str  # timeout, reset, 402, 409, 503, 504, slow, crash, retry or resume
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
    audited: list[LoadedHistory] = field(default_factory=list, repr=False)  # if graphs are kept
    hidden: list[Hidden] = field(default_factory=list)  # not among `findings`
    stale: list[Stale] = field(default_factory=list)
    fail_on: FailOn = "hazard"
    skipped: list[str] = field(default_factory=list)  # files in a folder that are no known source
    notes: list[str] = field(default_factory=list)  # on how the audit was made
    trials: list[Trial] = field(default_factory=list)

    @property
    def verdict(self) -> Literal["pass", "fail", "error"]:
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

    def masked(self) -> "Audit":
        """A copy with no secret in any text. Reports need none: they mask what they show."""
        names = [each.name for each in fields(self) if each.name != "audited"]
        return replace(self, **{name: masked(getattr(self, name)) for name in names})

    def add(self, other: "Audit") -> None:
        self.findings += other.findings
        self.errors += other.errors
        self.files += other.files
        self.audited += other.audited
        self.skipped += other.skipped
        self.notes += other.notes
        self.trials += other.trials
        self.summary.add(other.summary)
