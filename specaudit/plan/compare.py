"""What each candidate of a unit would cost.

A plan for each would be the square of a wide fork. So this starts from the graph in which none
wins, revives one candidate at a time, and looks again only at what that candidate touched.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from specaudit.graph.dependencies import Dependencies, ReaderIndex, Work, work_done
from specaudit.graph.lineage import settle_fates
from specaudit.graph.listings import listing_sources
from specaudit.graph.model import (
    Application,
    Attempt,
    Branch,
    Call,
    Fork,
    Graph,
    Intent,
    Listing,
    Read,
    Resource,
    Undo,
    Unit,
    Write,
    position_of,
)
from specaudit.graph.state import Judging, RightfulState, aborted_among
from specaudit.plan.owed import unwanted
from specaudit.plan.unwanted import Unwanted

# A reader of three sides has read a loser, whichever of them wins.
_WITNESSES = 3


class Cost(NamedTuple):
    """The lengths of a plan's lists, and the work that its `rederive` throws away."""

    compensate: int
    cannot_undo: int
    rederive: int
    work: Work


class _Side(Struct):
    """What one candidate did, with its descendants."""

    forks: list[Fork] = []
    calls: list[Call] = []
    undos: list[Undo] = []
    writes: list[Write] = []
    listings: list[Listing] = []
    suspect_reads: list[Read] = []  # of what is lost when none wins


def compare(graph: Graph, unit: Unit, candidates: Iterable[Branch | None]) -> list[Cost]:
    """The cost of each, or of no winner for None. The graph ends with a merge that keeps none."""
    comparison = _Comparison(graph, unit)
    counts = [comparison.count(candidate) for candidate in candidates]
    work = work_done(graph, {branch for _, branches in counts for branch in branches})
    return [
        Cost(undo[True], undo[False], len(branches), total(work[b] for b in branches))
        for undo, branches in counts
    ]


def total(works: Iterable[Work]) -> Work:
    whole = Work()
    for work in works:
        whole.lines += work.lines
        if work.seconds is not None:
            whole.seconds = round((whole.seconds or 0) + work.seconds, 6)
        if work.cost is not None:
            whole.cost = round((whole.cost or 0) + work.cost, 9)
    return whole


class _Comparison:
    def __init__(self, graph: Graph, unit: Unit) -> None:
        self._graph = graph
        self._merge = unit.last_merge
        self._side_of: dict[Branch, Branch] = {}
        self._sides: dict[Branch, _Side] = defaultdict(_Side)
        self._sort_into_sides(unit)
        self._outside_reads = self._sort_suspect_reads()
        self._surplus = Unwanted(graph)
        self._unwanted = unwanted(graph, self._surplus)
        self._undoable = Counter(a.first.declaration.safely_undone for a in self._unwanted)
        self._held: dict[Intent, list[Application]] = {}
        self._kept_writes: dict[Resource, list[Write]] = {}
        self._index = ReaderIndex(graph) if self._anybody_is_suspect() else None

    def count(self, candidate: Branch | None) -> tuple[Counter[bool], list[Branch]]:
        """The unwanted applications, by whether they can be undone, and who must be re-derived."""
        side = _Side() if candidate is None else self._sides[candidate]
        applications = self._applications_of(side)
        reads = self._outside_reads + side.suspect_reads
        with self._narrowed(reads, side), self._revived(candidate, side):
            undoable = self._undoable.copy()
            for group in applications:
                before = [a for a in group if a in self._unwanted]
                after = [a for a, _ in self._surplus.among(group)]
                undoable.subtract(a.first.declaration.safely_undone for a in before)
                undoable.update(a.first.declaration.safely_undone for a in after)
            if self._index is None or not reads:
                return undoable, []
            bad_reads = [aborted.read for aborted in aborted_among(self._graph, reads)]
            if not bad_reads:
                return undoable, []
            spoiled = Dependencies(self._index, bad_reads, revived=side.listings)
        return undoable, list(spoiled.reasons)

    def _anybody_is_suspect(self) -> bool:
        return bool(self._outside_reads) or any(s.suspect_reads for s in self._sides.values())

    def _sort_into_sides(self, unit: Unit) -> None:
        side_of, sides = self._side_of, self._sides
        for fork in self._graph.forks:
            if fork.unit is unit:
                for branch in fork.branches:
                    side_of[branch] = branch
                    sides[branch].forks.append(replace(fork, branches=[branch]))
            elif fork.branch in side_of:
                side_of.update(dict.fromkeys(fork.branches, side_of[fork.branch]))
                sides[side_of[fork.branch]].forks.append(fork)
        for step in [step for step in self._graph.steps if step.branch in side_of]:
            side = sides[side_of[step.branch]]
            if isinstance(step, Call):
                side.calls.append(step)
            elif isinstance(step, Undo):
                side.undos.append(step)
            elif isinstance(step, Write):
                side.writes.append(step)
            elif isinstance(step, Listing):
                side.listings.append(step)

    def _sort_suspect_reads(self) -> list[Read]:
        """Gives each side its own, and returns enough of the others' to convict each reader."""
        outside: list[Read] = []
        judging = self._graph.ask(Judging)
        for read in self._reads_of_the_lost():
            if read.source is not None and judging.excuses(read, read.source):
                continue
            if not read.branch.lost:
                outside.append(read)
            elif read.branch in self._side_of:
                self._sides[self._side_of[read.branch]].suspect_reads.append(read)
        witnesses: dict[Branch, dict[Branch, Read]] = defaultdict(dict)
        for bad, source, _ in aborted_among(self._graph, outside):
            if isinstance(bad, Read) and len(witnesses[bad.branch]) < _WITNESSES:
                witnesses[bad.branch].setdefault(self._side(source), bad)
        return [read for reads in witnesses.values() for read in reads.values()]

    def _reads_of_the_lost(self) -> Iterator[Read]:
        """A listing counts as an unversioned read of a few of the writes that it saw."""
        yield from (r for r in self._graph.reads if r.source and r.source.branch.lost)
        rightful = RightfulState()

        def if_lost(write: Write, start: int, end: int) -> list[tuple[int, int]]:
            return (
                [(start, end)]
                if write.branch.lost and not rightful.agrees_with(write, start)
                else []
            )

        for listing, writes in listing_sources(self._graph, if_lost, self._side):
            for write in islice(writes, _WITNESSES):
                yield Read(listing.position, listing.branch, write.resource, None, write)

    def _side(self, write: Write) -> Branch:
        return self._side_of.get(write.branch, write.branch)

    def _applications_of(self, side: _Side) -> list[list[Application]]:
        """By intent: those that the side holds or undid, and those that are held whoever wins."""
        groups: dict[Intent, set[Application]] = defaultdict(set)
        for call in (*side.calls, *(undo.attempt for undo in side.undos)):
            if isinstance(call, Attempt) and call.application is not None:
                groups[call.application.first.intent].add(call.application)
            elif call.intent.applications:
                groups.setdefault(call.intent, set())
        for intent, group in groups.items():
            if intent not in self._held:
                self._held[intent] = [a for a in intent.applications or () if a.keeper]
            group.update(self._held[intent])
        return [sorted(group, key=lambda a: a.first.position) for group in groups.values()]

    @contextmanager
    def _narrowed(self, reads: list[Read], side: _Side) -> Iterator[None]:
        """Hides the rivals' writes to what was read: none of them can be what belongs there."""
        every_write = {read.resource: read.resource.writes for read in reads}
        for resource in every_write:
            if resource not in self._kept_writes:
                self._kept_writes[resource] = resource.kept_writes()
            resource.writes = self._kept_writes[resource].copy()
        for write in side.writes:
            if write.resource in every_write:
                write.resource.writes.append(write)
        for resource in every_write:
            resource.writes.sort(key=position_of)
        try:
            yield
        finally:
            for resource, writes in every_write.items():
                resource.writes = writes

    @contextmanager
    def _revived(self, candidate: Branch | None, side: _Side) -> Iterator[None]:
        with ExitStack() as undo:
            if candidate is not None and candidate.own_loss is self._merge:
                subtree = replace(self._graph, forks=side.forks)
                undo.callback(settle_fates, subtree)
                _set(undo, candidate, "won", self._merge)
                _set(undo, candidate, "own_loss", None)
                settle_fates(subtree)
            for call in side.calls:
                if isinstance(call, Attempt) and call.outcome != "failed" and not call.branch.lost:
                    held = call.application
                    if held is not None and not (held.keeper and held.keeper.branch.survivor):
                        _set(undo, held, "keeper", call)
            yield


def _set(undo: ExitStack, node: object, field: str, value: object) -> None:
    undo.callback(setattr, node, field, getattr(node, field))
    setattr(node, field, value)
