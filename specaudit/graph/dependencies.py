"""Who depends on whom, as a networkx graph: who must be run again, in what order, and why.

A branch that read a lost write is rolled back and run again. Its rollback takes back all that it
and its descendants wrote, also before the bad read and after the merge, so whoever read any of
that must be run again too. `check`, `plan`, the guard and the pictures all ask this module.

The graph is grown outward from the aborted reads. Most journals have none, and never pay for it.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from heapq import heappop, heappush
from itertools import count
from typing import TYPE_CHECKING

from msgspec import Struct

from specaudit.graph.ancestry import depth
from specaudit.graph.listings import listed_writes, whenever_held
from specaudit.graph.model import Branch, Fork, Graph, Listing, Merge, Read, Write, position_of
from specaudit.graph.state import aborted_reads
from specaudit.journal.events import Time, elapsed

if TYPE_CHECKING:
    import networkx as nx


class Dependency(Struct, frozen=True, gc=False):
    """The read for which its branch must be run again."""

    read: Read | Listing
    via: Write | None  # the write that a rollback will take away; None for an aborted read
    after: Branch | None = None  # the reader whose rollback does that: the writer, or an ancestor


class Listings(Struct, frozen=True):
    """A run of one folder's listings, as one node.

    Every listing may see every write, so an edge for each pair would be the square of a wide fork.
    A writer points to a few runs, and a run points to its parts.
    """

    folder: str
    revived: bool  # which of the folder's two lists it is in
    low: int
    high: int


Node = Branch | Listings
_Folders = dict[str, list[Listing]]


class ReaderIndex:
    """By branch: its children, and who saw its writes."""

    def __init__(self, graph: Graph) -> None:
        self.children: dict[Branch, list[Branch]] = defaultdict(list)
        for fork in graph.forks:
            self.children[fork.branch] += fork.branches
        self.reads: dict[Branch, list[Read]] = defaultdict(list)
        for read in graph.foreign_reads:
            if read.source is not None:
                self.reads[read.source.branch].append(read)
        # For each folder, the first and the last listing that saw the write, by position.
        self.listed: dict[Branch, list[tuple[str, int, int, Write]]] = defaultdict(list)
        for write, listings, low, high in listed_writes(graph, whenever_held, by_losers_too=True):
            first, last = listings[low], listings[high - 1]
            self.listed[write.branch].append((first.name, first.position, last.position, write))
        self.kept_listings = _by_folder(x for x in graph.listings if not x.branch.lost)
        self.own_listings: dict[tuple[Branch, str], list[int]] = defaultdict(list)
        for listing in graph.listings:
            self.own_listings[listing.branch, listing.name].append(listing.position)


class Dependencies:
    """What follows from some aborted reads. An edge leads from a branch to one that depends on it.

    `restarted` are branches that are run again for some other reason. `revived` are the listings
    of branches that were lost when the index was made, and are now supposed to be kept.
    """

    def __init__(
        self,
        index: ReaderIndex,
        bad_reads: Iterable[Read | Listing],
        *,
        restarted: Iterable[Branch] = (),
        revived: Iterable[Listing] = (),
    ) -> None:
        self.reasons: dict[Branch, Dependency] = {}  # each reader's first
        self._index = index
        self._folders = {False: index.kept_listings, True: _by_folder(revived)}
        self._met: dict[Node, int] = {}  # in the order of the journal
        self._edges: dict[tuple[Node, Node], Read | Listing | Write | None] = {}
        self._ties = count()
        self._pending: list[tuple[int, int, Dependency]] = []  # a heap, by the read's position
        for branch in restarted:
            self._roll_back(branch)
        # The aborted reads stay out of the heap, which keeps it small.
        for read in sorted(bad_reads, key=position_of):
            while self._pending and self._pending[0][0] < read.position:
                self._follow(heappop(self._pending)[2])
            self._follow(Dependency(read, None))
        while self._pending:
            self._follow(heappop(self._pending)[2])

    @cached_property
    def network(self) -> "nx.DiGraph[Node]":
        """An edge's `step` is the read, or for a run of listings the write. A child's is None."""
        import networkx as nx  # slow to load, and a clean audit never gets here

        network: nx.DiGraph[Node] = nx.DiGraph()
        network.add_nodes_from(self._met)
        network.add_edges_from((*pair, {"step": step}) for pair, step in self._edges.items())
        return network

    @cached_property
    def readers(self) -> list[Dependency]:
        """Who must be run again: writers before their readers, and else in the journal's order."""
        return [self.reasons[branch] for branch in sorted(self.reasons, key=self.rank.__getitem__)]

    @cached_property
    def discarded(self) -> dict[Branch, Branch]:
        """Each branch that the rollbacks discard, and the outermost such that it lies under."""
        outermost: dict[Branch, Branch] = {}
        for branch in sorted((n for n in self._met if isinstance(n, Branch) and n.fork), key=depth):
            outermost[branch] = outermost.get(branch.parent or branch, branch)
        return outermost

    @cached_property
    def rank(self) -> dict[Node, int]:
        """Each node's place in the order of running."""
        if self._components is None:
            return self._met
        return {node: n for n, node in enumerate(x for part in self._components for x in part)}

    @cached_property
    def groups(self) -> dict[Branch, int]:
        """A number, from 1, for each set of readers that read each other and must run together."""
        readers = (
            [node for node in part if isinstance(node, Branch) and node in self.reasons]
            for part in self._components or ()
        )
        cycles = (members for members in readers if len(members) > 1)
        return {branch: number for number, members in enumerate(cycles, 1) for branch in members}

    def caused_by(self, read: Read | Listing, effort: int) -> tuple[list[Dependency], bool]:
        """The part of `readers` that one aborted read accounts for, and whether that is all of it.

        No more than `effort` edges are followed, since every finding may reach every branch.
        """
        if not (effort and read.branch in self._tails):
            return [Dependency(read, None)], read.branch not in self._tails
        rank, successors = self.rank, self.network.adj
        reasons = {read.branch: Dependency(read, None)}
        # How each node was reached: the last reader on the way, and the last write.
        seen: dict[Node, tuple[Branch, Write | None]] = {read.branch: (read.branch, None)}
        queue: list[tuple[int, Node]] = [(0, read.branch)]
        while queue and effort >= 0:
            node = heappop(queue)[1]
            after, write = seen[node]
            for head, edge in successors[node].items():
                step = edge["step"]
                if (effort := effort - 1) < 0:
                    break
                reader = after
                if isinstance(step, Read | Listing):
                    reader, via = step.branch, step.source if isinstance(step, Read) else write
                    reasons.setdefault(reader, Dependency(step, via, after))
                if head not in seen:
                    seen[head] = reader, step if isinstance(step, Write) else write
                    heappush(queue, (rank[head], head))
        return [reasons[branch] for branch in sorted(reasons, key=rank.__getitem__)], effort >= 0

    @cached_property
    def _tails(self) -> set[Node]:
        return {tail for tail, _ in self._edges}

    @cached_property
    def _components(self) -> list[list[Node]] | None:
        """The sets of nodes that depend on each other, in order; None where `_met` is in order."""
        met = self._met
        if all(met[tail] < met[head] for tail, head in self._edges):
            return None
        import networkx as nx

        condensed = nx.condensation(self.network)
        members = {n: sorted(condensed.nodes[n]["members"], key=met.__getitem__) for n in condensed}
        order = nx.lexicographical_topological_sort(condensed, key=lambda n: met[members[n][0]])
        return [members[number] for number in order]

    def _follow(self, dependency: Dependency) -> None:
        reader = dependency.read.branch
        if reader not in self.reasons:
            self.reasons[reader] = dependency
            self._roll_back(reader)

    def _roll_back(self, root: Branch) -> None:
        """Add a branch with its descendants, and queue whoever saw their writes."""
        index, pending = self._index, [root]
        while pending:
            branch = pending.pop()
            if branch in self._met:
                continue
            self._met[branch] = len(self._met)
            if branch.fork is None:
                continue  # the trunk cannot be rolled back, so nothing of it is taken away
            for read in index.reads.get(branch, ()):
                if not read.branch.lost and (branch, read.branch) not in self._edges:
                    self._add_reader(branch, read, read.source)
            if branch in index.listed:
                for run, write in self._runs_that_saw(branch):
                    self._add_run(branch, run, write)
            for child in reversed(index.children.get(branch, ())):
                if not child.lost:
                    self._edges.setdefault((branch, child), None)
                    pending.append(child)

    def _add_reader(self, tail: Node, read: Read | Listing, via: Write | None) -> None:
        self._edges[tail, read.branch] = read
        heappush(self._pending, (read.position, next(self._ties), Dependency(read, via)))

    def _add_run(self, writer: Branch, run: Listings, write: Write) -> None:
        self._edges[writer, run] = write
        listings, pending = self._folders[run.revived][run.folder], [run]
        while pending:
            run = pending.pop()
            if run in self._met:
                continue
            self._met[run] = len(self._met)
            # Most writes stay to the end, so a run that ends there is a link in one shared chain.
            if run.high == len(listings) or run.high - run.low == 1:
                self._add_reader(run, listings[run.low], write)
                parts = [(run.low + 1, run.high)] if run.high - run.low > 1 else []
            else:
                middle = (run.low + run.high) // 2
                parts = [(middle, run.high), (run.low, middle)]
            for low, high in parts:
                pending.append(Listings(run.folder, run.revived, low, high))
                self._edges[run, pending[-1]] = None

    def _runs_that_saw(self, writer: Branch) -> Iterator[tuple[Listings, Write]]:
        for folder, first, last, write in self._spans_of_others(writer):
            for revived, folders in self._folders.items():
                listings = folders.get(folder, [])
                low = bisect_left(listings, first, key=position_of)
                high = bisect_right(listings, last, key=position_of)
                for block in _blocks(low, high, len(listings)):
                    yield Listings(folder, revived, *block), write

    def _spans_of_others(self, writer: Branch) -> Iterator[tuple[str, int, int, Write]]:
        """Where its writes were listed, with no overlap and without its own listings."""
        covered: dict[str, int] = {}
        for folder, first, last, write in sorted(self._index.listed[writer], key=lambda s: s[:3]):
            first = max(first, covered.get(folder, 0) + 1)
            covered[folder] = max(last, first - 1)
            own = self._index.own_listings.get((writer, folder), [])
            for position in own[bisect_left(own, first) : bisect_right(own, last)]:
                yield folder, first, position - 1, write
                first = position + 1
            yield folder, first, last, write


def dependencies(graph: Graph) -> Dependencies | None:
    """What follows from all the aborted reads, if there are any. Ask with `graph.ask`."""
    bad_reads = [aborted.read for aborted in graph.ask(aborted_reads)]
    return Dependencies(ReaderIndex(graph), bad_reads) if bad_reads else None


def _blocks(low: int, high: int, length: int) -> Iterator[tuple[int, int]]:
    """A range as the few runs that other ranges share: a tail, or aligned powers of two."""
    if low < high == length:
        yield low, high
        return
    while low < high:
        size = 1 << ((high - low).bit_length() - 1)
        size = min(size, low & -low or size)
        yield low, low + size
        low += size


def _by_folder(listings: Iterable[Listing]) -> _Folders:
    grouped: _Folders = defaultdict(list)
    for listing in listings:
        grouped[listing.name].append(listing)
    return grouped


class Work(Struct, gc=False):
    """What a branch did since its fork, and so what running it again throws away."""

    lines: int = 0
    seconds: float | None = None
    cost: float | None = None


_NO_WORK = {Fork, Merge}


def work_done(graph: Graph, branches: Iterable[Branch]) -> dict[Branch, Work]:
    """Each of these branches' own lines, the seconds from its fork to its last, and their cost."""
    work = {branch: Work() for branch in branches}
    started: dict[Branch, Time | None] = {b: b.fork.ts if b.fork else None for b in work}
    for step in [step for step in graph.steps if step.branch in work] if work else ():
        if type(step) in _NO_WORK:
            continue
        done, metadata = work[step.branch], step.metadata
        done.lines += 1
        ts, cost = metadata.ts, metadata.cost
        if cost is not None:
            done.cost = (done.cost or 0) + cost
        if ts is not None:
            if started[step.branch] is None:
                started[step.branch] = ts
            done.seconds = elapsed(started[step.branch], ts)
    return work
