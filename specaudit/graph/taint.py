"""How far a bad read spread, and how much work it spoiled."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from msgspec import Struct

from specaudit.graph.listings import ListedWrite, listed_writes, while_unsettled
from specaudit.graph.model import Branch, Fork, Graph, Listing, Merge, Read, Write
from specaudit.journal.events import Time, elapsed


class Tainted(NamedTuple):
    """A kept branch's first read of something tainted."""

    read: Read | Listing
    via: Write | None  # the tainted survivor's write that it saw; None for the bad read itself


class Work(Struct):
    """What a branch did since its fork."""

    lines: int = 0
    seconds: float | None = None
    cost: float | None = None


class Taint:
    """Follows reads of writes that were still undecided from one kept branch to the next."""

    def __init__(self, graph: Graph) -> None:
        # By branch and in order: its writes that others saw, and its children that have some.
        self._outlets: dict[Branch, list[tuple[int, ListedWrite | Branch]]] = defaultdict(list)
        for seen in _undecided_sightings(graph):
            self._add_outlet(seen.write.branch, seen.write.position, seen)
        for outlets in self._outlets.values():
            outlets.sort(key=lambda outlet: outlet[0])

    def _add_outlet(self, branch: Branch, position: int, outlet: ListedWrite | Branch) -> None:
        # The trunk has none: what it writes is never undecided.
        while (fork := branch.fork) is not None:
            known = branch in self._outlets
            self._outlets[branch].append((position, outlet))
            if known:
                return
            branch, position, outlet = fork.branch, fork.position, branch

    def spread(self, read: Read | Listing, effort: int) -> tuple[list[Tainted], bool]:
        """The branches that this read tainted, earliest first, and whether that is all of them.

        `effort` bounds how many reads and writes are looked at.
        """
        tainted: dict[Branch, Tainted] = {}
        for spent, found in enumerate(self._walk(read)):
            if spent == effort:
                return list(tainted.values()), False
            if found is not None:
                tainted.setdefault(found.read.branch, found)
        return list(tainted.values()), True

    def _walk(self, bad: Read | Listing) -> Iterator[Tainted | None]:
        """Yields once for each piece of work, in the order of the journal."""
        order = count()
        queue: list[tuple[int, int, Tainted | ListedWrite | Branch]]
        queue = [(bad.position, next(order), Tainted(bad, None))]
        opened: set[Branch] = set()
        visited: dict[int, int] = {}  # how far into each list of readers
        while queue:
            position, _, item = heappop(queue)
            if isinstance(item, ListedWrite):
                low = max(item.low, visited.get(id(item.readers), 0))
                visited[id(item.readers)] = max(low, item.high)
                for index in range(low, item.high):
                    read = item.readers[index]
                    heappush(queue, (read.position, next(order), Tainted(read, item.write)))
                    yield None
                continue
            yield item if isinstance(item, Tainted) else None
            branch = item.read.branch if isinstance(item, Tainted) else item
            if branch in self._outlets and branch not in opened:
                opened.add(branch)
                outlets = self._outlets[branch]
                for index in range(bisect_left(outlets, (position,)), len(outlets)):
                    start, outlet = outlets[index]
                    if isinstance(outlet, ListedWrite):
                        start = outlet.readers[outlet.low].position
                    heappush(queue, (start, next(order), outlet))
                    yield None


def _undecided_sightings(graph: Graph) -> Iterator[ListedWrite]:
    for read in graph.reads:
        source = read.source
        if (
            source is not None
            and source.branch is not read.branch
            and source.branch.settled_at > read.position
            and not (source.branch.lost or read.branch.lost)
        ):
            yield ListedWrite(source, [read], 0, 1)

    def while_undecided(write: Write, start: int, end: int) -> list[tuple[int, int]]:
        return [] if write.branch.lost else while_unsettled(write, start, end)

    yield from listed_writes(graph, while_undecided)


def work_done(graph: Graph, branches: Iterable[Branch]) -> dict[Branch, Work]:
    """Each of these branches' own lines, the seconds from its fork to its last, and their cost."""
    work = {branch: Work() for branch in branches}
    started: dict[Branch, Time | None] = {b: b.fork.ts if b.fork else None for b in work}
    for step in [step for step in graph.steps if step.branch in work] if work else ():
        if isinstance(step, (Fork, Merge)):
            continue
        done = work[step.branch]
        done.lines += 1
        ts, _, _, cost = step.metadata
        if cost is not None:
            done.cost = (done.cost or 0) + cost
        if ts is not None:
            if started[step.branch] is None:
                started[step.branch] = ts
            done.seconds = elapsed(started[step.branch], ts)
    return work
