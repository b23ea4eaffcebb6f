"""What each candidate of a unit would cost.

A plan for each would be the square of a wide fork. So this starts from the graph in which none
wins, revives one candidate at a time, and looks again only at what that candidate touched.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import chain, islice
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from specaudit.graph.dependencies import Dependencies, ReaderIndex, Work, work_done
from specaudit.graph.lineage import settle_fates
from specaudit.graph.listings import listing_sources
from specaudit.graph.model import (
    NEVER,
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


class _Side(Struct, eq=False):
    """What one candidate did, with its descendants."""

    forks: list[Fork] = []
    calls: list[Call] = []  # that it made, undid or settled
    writes: dict[Resource, list[Write]] = {}
    listings: list[Listing] = []
    suspect_reads: list[Read] = []  # of what is lost when none wins


def compare(graph: Graph, unit: Unit, candidates: Iterable[Branch | None]) -> list[Cost]:
    """The cost of each, or of no winner for None. The graph ends with a merge that keeps none."""
    sides = _sides(graph, unit)
    effects, readers = _Effects(graph, sides), _Readers(graph, sides)
    counts = []
    for candidate in candidates:
        side = (candidate and sides.get(candidate)) or _Side()
        with _revived(graph, unit, candidate, side):
            counts.append((effects.count(side), readers.spoiled(side)))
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


def _sides(graph: Graph, unit: Unit) -> dict[Branch, _Side]:
    """The side of each branch that the unit's merge could still keep."""
    sides: dict[Branch, _Side] = {}
    for fork in graph.forks:
        if fork.unit is unit:
            for branch in fork.branches:
                if branch.own_loss is unit.last_merge and not fork.branch.lost:
                    sides[branch] = _Side([replace(fork, branches=[branch])])
        elif side := sides.get(fork.branch):
            side.forks.append(fork)
            sides.update((branch, side) for branch in fork.branches if branch.own_loss is None)
    for step in [step for step in graph.steps if step.branch in sides]:
        side = sides[step.branch]
        if isinstance(step, Write):
            side.writes.setdefault(step.resource, []).append(step)
        elif isinstance(step, Listing):
            side.listings.append(step)
        elif step.call is not None:
            side.calls.append(step.call)
    return sides


@contextmanager
def _revived(graph: Graph, unit: Unit, candidate: Branch | None, side: _Side) -> Iterator[None]:
    """Changes the graph, for a while, to what it would be if the merge had kept this candidate."""
    with ExitStack() as undo:

        def change(node: object, field: str, value: object) -> None:
            undo.callback(setattr, node, field, getattr(node, field))
            setattr(node, field, value)

        if side.forks:
            subtree = replace(graph, forks=side.forks)
            undo.callback(settle_fates, subtree)
            change(candidate, "won", unit.last_merge)
            change(candidate, "own_loss", None)
            settle_fates(subtree)
        for call in side.calls:
            if isinstance(call, Attempt) and call.outcome != "failed" and not call.branch.lost:
                held = call.application
                if held is not None and not (held.keeper and held.keeper.branch.survivor):
                    change(held, "keeper", call)
        yield


class _Effects:
    """Counts the unwanted applications, by whether they can be undone."""

    def __init__(self, graph: Graph, sides: dict[Branch, _Side]) -> None:
        self._unwanted = unwanted(graph, Unwanted(graph))
        self._counts = _by_undo(self._unwanted)
        touched = {_intent_of(call) for side in set(sides.values()) for call in side.calls}
        # A key that an earlier round took is free again only for as long as its unit keeps none.
        units = {branch.unit for branch in sides}
        for application in graph.applications:
            loser = application.first.branch.first_lost_ancestor
            if loser is not None and loser.unit in units:
                touched.add(application.first.intent)
        self._held = {i: {a for a in i.applications or () if a.keeper} for i in touched}
        # Any winner may change whether a key was taken by another call, or a flush was a loser's.
        clashes = [
            a for a in graph.attempts if (i := _intent_of(a)) is not a.intent and i in touched
        ]
        flushed = {
            intent: [a for a in intent.applications or () if not a.first.speculative]
            for intent in touched.intersection(deferral.intent for deferral in graph.deferrals)
        }
        deferrals = [deferral for deferral in graph.deferrals if flushed.get(deferral.intent)]
        self._disputed = replace(graph, attempts=clashes, deferrals=deferrals)
        self._always: list[Call] = [*clashes, *(a.first for each in flushed.values() for a in each)]

    def count(self, side: _Side) -> Counter[bool]:
        groups: dict[Intent, set[Application]] = {}
        for call in (*side.calls, *self._always):
            intent = _intent_of(call)
            if intent not in groups:
                groups[intent] = self._held[intent].copy()
            if isinstance(call, Attempt) and call.application is not None:
                groups[intent].add(call.application)
        counts, judge = self._counts.copy(), Unwanted(self._disputed)
        for group in groups.values():
            in_order = sorted(group, key=lambda application: application.first.position)
            counts.subtract(_by_undo(a for a in group if a in self._unwanted))
            counts.update(_by_undo(application for application, _ in judge.among(in_order)))
        return counts


def _intent_of(call: Call) -> Intent:
    """That of the application which it joined, since a key or equal args may join another's."""
    joined = call.application if isinstance(call, Attempt) else None
    return joined.first.intent if joined else call.intent


def _by_undo(applications: Iterable[Application]) -> Counter[bool]:
    return Counter(application.first.declaration.safely_undone for application in applications)


class _Readers:
    """Finds who must be run again."""

    def __init__(self, graph: Graph, sides: dict[Branch, _Side]) -> None:
        self._graph = graph
        self._rightful = RightfulState()
        # The reads of those who are kept whoever wins: by reader, and then by the writer's side.
        self._aborted: dict[Branch, dict[_Side | None, list[Read]]] = defaultdict(dict)
        self._harmless: dict[Resource, list[Read]] = defaultdict(list)  # when none wins
        judging = graph.ask(Judging)
        for read, source in _reads_of_the_lost(graph, sides):
            if judging.excuses(read, source):
                continue
            # These two must be worked out while none wins.
            self._rightful.write(read.resource)
            graph.ask(ReaderIndex)
            if read.branch in sides:
                sides[read.branch].suspect_reads.append(read)
            elif read.branch.lost:
                continue
            elif any(aborted_among(graph, [read], self._rightful)):
                self._aborted[read.branch].setdefault(sides.get(source.branch), []).append(read)
            else:
                self._harmless[read.resource].append(read)

    def spoiled(self, side: _Side) -> list[Branch]:
        rightful = _RightfulWith(self._rightful, side)
        harmless = (self._harmless.get(resource, ()) for resource in side.writes)
        bad = list(aborted_among(self._graph, chain(side.suspect_reads, *harmless), rightful))
        for by_side in self._aborted.values():
            reads = (read for other, each in by_side.items() if other is not side for read in each)
            bad += islice(aborted_among(self._graph, reads, rightful), 1)  # one is enough
        if not bad:
            return []
        bad_reads = [aborted.read for aborted in bad]
        return list(
            Dependencies(self._graph.ask(ReaderIndex), bad_reads, revived=side.listings).reasons
        )


class _RightfulWith(RightfulState):
    """What belongs in each resource once one side's writes count too."""

    def __init__(self, without: RightfulState, side: _Side) -> None:
        self._without, self._kept = without, defaultdict(list, side.writes)

    def write(self, resource: Resource, before: int = NEVER) -> Write | None:
        latest = super().write(resource, before), self._without.write(resource, before)
        return max(filter(None, latest), key=position_of, default=None)


def _reads_of_the_lost(graph: Graph, sides: dict[Branch, _Side]) -> Iterator[tuple[Read, Write]]:
    """A listing counts as an unversioned read of a few of the writes that it saw."""
    yield from ((r, r.source) for r in graph.foreign_reads if r.source and r.source.branch.lost)
    rightful = RightfulState()

    def if_lost(harmless: bool, write: Write, start: int, end: int) -> list[tuple[int, int]]:
        is_wanted = write.branch.lost and rightful.agrees_with(write, start) == harmless
        return [(start, end)] if is_wanted else []

    def side_of(write: Write) -> object:
        return sides.get(write.branch, write.branch)

    for harmless in (False, True):  # apart, or the harmless writes could crowd out the others
        for listing, writes in listing_sources(graph, partial(if_lost, harmless), side_of):
            for write in islice(writes, _WITNESSES):
                yield Read(listing.position, listing.branch, write.resource, None, write), write
