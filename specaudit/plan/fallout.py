"""Which branches must be run again, once those that made a bad read are rolled back."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush
from itertools import count
from typing import NamedTuple

from specaudit.graph.listings import ListedWrite, listed_writes, whenever_held
from specaudit.graph.model import Branch, Graph, Listing, Read, Write, position_of
from specaudit.graph.taint import Tainted


class Rederivation(NamedTuple):
    readers: list[Tainted]  # each after the branch that it read from
    # Every branch that their rollbacks discard, and the outermost of them that it lies under.
    discarded: dict[Branch, Branch]


class Fallout:
    """Goes further than a finding does, because the repair does.

    A rollback takes back all that a branch and its descendants wrote, also before the bad read
    and after the merge, so whoever read any of it is left with a value that no longer exists.
    """

    def __init__(self, graph: Graph) -> None:
        self._children: dict[Branch, list[Branch]] = defaultdict(list)
        for fork in graph.forks:
            self._children[fork.branch] += fork.branches
        self._reads_of: dict[Branch, list[Read]] = defaultdict(list)
        for read in graph.reads:
            if read.source is not None and read.source.branch is not read.branch:
                self._reads_of[read.source.branch].append(read)
        self._sightings_of: dict[Branch, list[ListedWrite]] = defaultdict(list)
        for seen in listed_writes(graph, whenever_held, by_losers_too=True):
            self._sightings_of[seen.write.branch].append(seen)
        self._kept_listings = _by_folder(x for x in graph.listings if not x.branch.lost)

    def of(
        self, bad_reads: Iterable[Read | Listing], revived: Iterable[Listing] = ()
    ) -> Rederivation:
        """`revived` are the listings of branches that were lost when this index was made."""
        order = count()
        queue = sorted((read.position, next(order), Tainted(read, None)) for read in bad_reads)
        readers: dict[Branch, Tainted] = {}
        discarded: dict[Branch, None] = {}
        unvisited = _Listings(self._kept_listings, _by_folder(revived))
        while queue:
            tainted = heappop(queue)[2]
            if readers.setdefault(tainted.read.branch, tainted) is not tainted:
                continue
            # The trunk cannot be rolled back, so nothing of it is taken back.
            pending = [tainted.read.branch] if tainted.read.branch.fork else []
            while pending:
                branch = pending.pop()
                if branch.lost or branch in discarded:
                    continue
                discarded[branch] = None
                pending += self._children.get(branch, ())
                for read, write in self._readers_of(branch, unvisited):
                    heappush(queue, (read.position, next(order), Tainted(read, write)))
        return Rederivation(list(readers.values()), _outermost(discarded))

    def _readers_of(
        self, writer: Branch, unvisited: "_Listings"
    ) -> Iterator[tuple[Read | Listing, Write | None]]:
        for read in self._reads_of.get(writer, ()):
            if not read.branch.lost:
                yield read, read.source
        for seen in self._sightings_of.get(writer, ()):
            for listing in unvisited.take(seen):
                if listing.branch is not writer:
                    yield listing, seen.write


class _Listings:
    """Hands out each listing once, however many writes it saw."""

    def __init__(self, *indexes: dict[str, list[Listing]]) -> None:
        self._indexes = indexes
        self._left: dict[str, list[Listing]] = {}

    def take(self, seen: ListedWrite) -> list[Listing]:
        first, last = seen.readers[seen.low], seen.readers[seen.high - 1]
        assert isinstance(first, Listing)
        if first.name not in self._left:
            listings = (x for index in self._indexes for x in index.get(first.name, ()))
            self._left[first.name] = sorted(listings, key=position_of)
        left = self._left[first.name]
        low = bisect_left(left, first.position, key=position_of)
        high = bisect_left(left, last.position + 1, key=position_of)
        taken = left[low:high]
        del left[low:high]
        return taken


def _by_folder(listings: Iterable[Listing]) -> dict[str, list[Listing]]:
    grouped: dict[str, list[Listing]] = defaultdict(list)
    for listing in listings:
        grouped[listing.name].append(listing)
    return grouped


def _outermost(branches: Iterable[Branch]) -> dict[Branch, Branch]:
    outermost: dict[Branch, Branch] = {}
    for branch in sorted(branches, key=lambda branch: branch.fork.depth if branch.fork else 0):
        outermost[branch] = outermost.get(branch.parent or branch, branch)
    return outermost
