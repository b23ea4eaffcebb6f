"""Questions about shared state that both the rules and the plan ask."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator
from heapq import heappop, heappush

from msgspec import Struct

from specaudit.graph.ancestry import child_toward, depth, descends
from specaudit.graph.listings import ListedWrite, listed_writes
from specaudit.graph.model import (
    NEVER,
    Branch,
    Change,
    Graph,
    Listing,
    Read,
    Resource,
    Step,
    Unit,
    Write,
    position_of,
    same,
)


class AbortedRead(Struct, gc=False):
    read: Read | Listing
    source: Write
    others: int = 0  # further lost writes that a listing saw


class RightfulState:
    """What belongs in each resource: what it would hold had the lost branches never run."""

    def __init__(self) -> None:
        self._kept: dict[Resource, list[Write]] = {}

    def write(self, resource: Resource, before: int = NEVER) -> Write | None:
        """The latest kept write before a line."""
        if resource not in self._kept:
            self._kept[resource] = resource.kept_writes()
        kept = self._kept[resource]
        index = bisect_left(kept, before, key=position_of)
        return kept[index - 1] if index else None

    def version(self, resource: Resource, before: int = NEVER) -> str | None:
        write = self.write(resource, before)
        return resource.initial if write is None else write.version

    def agrees_with(self, write: Write, before: int = NEVER) -> bool:
        """Whether a lost branch's write only said what belongs there anyway."""
        return same(write.version, self.version(write.resource, before))


def leaked_writes(graph: Graph) -> Iterator[Write]:
    """Lost branches' writes that resources hold at the end."""
    rightful = RightfulState()
    for resource in graph.resources.values():
        held = resource.held
        if held is not None and held.branch.lost and not rightful.agrees_with(held):
            yield held


def lost_writes(graph: Graph) -> Iterator[tuple[Write, Change]]:
    """Kept writes that a rollback wiped, or may have, each with what the rollback did."""
    for resource in graph.resources.values():
        changes = resource.changes
        if changes is None:
            continue
        last = resource.writes[-1]
        for change in changes:
            if not change.write.branch.lost or (
                change.rollback.restored is None and change.write is not last
            ):
                yield from _lost_writes_of(resource, changes)
                break


def _lost_writes_of(resource: Resource, changes: list[Change]) -> Iterator[tuple[Write, Change]]:
    kept = resource.kept_writes()
    wiped: dict[int, Change | None] = {}  # by index in `kept`, as of the next kept write
    unspared: dict[int, Change] = {}
    for change in changes:
        index = bisect_left(kept, change.position, key=position_of) - 1
        if index < 0:
            continue
        if change.write is kept[index]:
            wiped[index] = change if change.vanished else None
        elif change.rollback.restored is None and change.write.position < kept[index].position:
            unspared.setdefault(index, change)
    if not (wiped or unspared):
        return
    last_of = {write.version: index for index, write in enumerate(kept)}
    for index in sorted(wiped.keys() | unspared.keys()):
        write, is_last = kept[index], index == len(kept) - 1
        if not is_last and (
            write.version is None or max(last_of[write.version], last_of.get(None, 0)) > index
        ):
            continue  # replayed
        held = resource.held_before(NEVER if is_last else kept[index + 1].position)
        as_good = same(write.version, resource.initial if held is None else held.version)
        if cause := (None if as_good else wiped.get(index)) or unspared.get(index):
            yield write, cause


def aborted_reads(graph: Graph) -> list[AbortedRead]:
    """Kept branches' reads of what lost branches wrote. Ask with `graph.ask`."""
    rightful = RightfulState()
    found = list(aborted_among(graph, graph.foreign_reads, rightful))

    def harmful_spans(write: Write, start: int, end: int) -> list[tuple[int, int]]:
        if not write.branch.lost or rightful.agrees_with(write, start):
            return []
        safe_from, safe_until = _trusted_span(write)
        if safe_from >= safe_until:
            return [(start, end)]
        return [(start, min(end, safe_from)), (max(start, safe_until), end)]

    by_folder: dict[int, list[ListedWrite]] = defaultdict(list)
    for seen in listed_writes(graph, harmful_spans):
        by_folder[id(seen.readers)].append(seen)
    for listed in by_folder.values():
        found += _one_per_listing(listed, graph.ask(Judging))
    return found


def aborted_among(
    graph: Graph, reads: Iterable[Read], rightful: RightfulState
) -> Iterator[AbortedRead]:
    """The aborted reads among these reads by name."""
    for read in reads:
        source = read.source
        if source is not None and source.branch.lost and not read.branch.lost:
            safe_from, safe_until = _trusted_span(source)
            if safe_from < read.position < safe_until:
                continue
            if rightful.agrees_with(source, read.position):
                continue
            # Only an ancestor can be a judge, and few readers are one.
            if depth(read.branch) >= depth(source.branch) or not graph.ask(Judging).excuses(
                read, source
            ):
                yield AbortedRead(read, source)


def _trusted_span(write: Write) -> tuple[int, int]:
    """When the writer and all its ancestors had won, and none was yet rolled back."""
    writer = write.branch
    return writer.settled_at, NEVER if writer.lost_at is None else writer.lost_at.position


def _one_per_listing(listed: list[ListedWrite], judging: "Judging") -> Iterator[AbortedRead]:
    listed.sort(key=lambda seen: seen.low, reverse=True)
    current: list[tuple[int, int, Write]] = []
    for index, listing in enumerate(listed[0].readers):
        while listed and listed[-1].low <= index:
            write, _, _, high = listed.pop()
            heappush(current, (high, len(listed), write))
        while current and current[0][0] <= index:
            heappop(current)
        unexcused = (write for _, _, write in current if not judging.excuses(listing, write))
        if (source := next(unexcused, None)) is not None:
            yield AbortedRead(listing, source, len(current) - 1)


def is_stale(base: Read, earlier: Write) -> bool:
    """Whether a branch's last look at a resource missed another's write to it."""
    return (
        (base.position < earlier.position or _saw_past(base, earlier))
        and not same(base.version, earlier.version)
        and not descends(earlier.branch, base.branch)
    )


def _saw_past(read: Read, write: Write) -> bool:
    """Whether a later read, from a snapshot or a cache, saw what the write had replaced."""
    resource = write.resource
    held = resource.held_before(read.position)
    if held is None or held.position < write.position:
        return False  # the write was wiped, which is lost-write's to report
    if read.source is None:
        return same(read.version, resource.initial)
    return read.source.position < write.position


class Judging:
    """Tells a judge's reading of the candidates' drafts from a read that relies on one of them.

    A draft is a resource that only one candidate of a unit wrote. Whoever forked the unit is its
    judge if it reads the drafts of several candidates before they are decided, as it must in order
    to choose. None of this depends on who won. Ask for it with `graph.ask`.
    """

    def __init__(self, graph: Graph) -> None:
        self._authors: dict[tuple[Resource, Branch], dict[Unit | None, Branch | None]] = {}
        judged: dict[tuple[Branch, Unit | None], set[Branch]] = defaultdict(set)
        for read in graph.foreign_reads:
            if read.source is not None and (author := self._author(read, read.source)):
                judged[read.branch, author.unit].add(author)
        self._judges = {judge for judge, authors in judged.items() if len(authors) > 1}

    def excuses(self, read: Step, write: Write) -> bool:
        """Whether a judge saw this write in order to choose."""
        author = self._author(read, write) if self._judges else None
        return author is not None and (read.branch, author.unit) in self._judges

    def _author(self, read: Step, write: Write) -> Branch | None:
        """The undecided candidate, forked by the reader, whose draft this write is."""
        reader = read.branch
        if write.branch is reader:
            return None
        candidate = child_toward(reader, write.branch)
        if candidate is None or candidate.decided_at < read.position:
            return None
        if not (candidate.fork and candidate.fork.speculative):
            return None
        return self._sole_writers(write.resource, reader)[candidate.unit]

    def _sole_writers(self, resource: Resource, judge: Branch) -> dict[Unit | None, Branch | None]:
        """For each unit that the judge forked, the candidate that wrote there; None if several."""
        if (resource, judge) not in self._authors:
            writers = self._authors[resource, judge] = {}
            for write in resource.writes:
                candidate = child_toward(judge, write.branch)
                if candidate and writers.setdefault(candidate.unit, candidate) is not candidate:
                    writers[candidate.unit] = None
        return self._authors[resource, judge]
