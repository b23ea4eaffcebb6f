"""Whose writes each listing saw."""

from bisect import bisect_left
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from operator import attrgetter
from typing import Generic, NamedTuple, TypeVar

from specaudit.graph.model import NEVER, Change, Graph, Listing, Resource, Write, position_of

Item = TypeVar("Item")


def fold_dots(name: str) -> str:
    """A name without its `./` and `dir/../`. Unlike `normpath`, it keeps `//` and a last `/`."""
    if "./" not in name:
        return name
    *folders, last = name.split("/")
    parts: list[str] = []
    for part in folders:
        if part == ".." and parts and parts[-1] not in ("", ".."):
            parts.pop()
        elif part != ".":
            parts.append(part)
    return "/".join([*parts, last]) or "./"


def folder_of(name: str) -> str:
    return name[: name.rfind("/") + 1]


class Folders(Generic[Item]):
    """A list of items for each folder."""

    __slots__ = ("_children", "items")

    def __init__(self) -> None:
        self._children: dict[str, Folders[Item]] = {}
        self.items: list[Item] = []

    def at(self, folder: str) -> "Folders[Item]":
        """The node of a name that ends in `/`."""
        *_, node = self.above(folder, create=True)
        return node

    def above(self, name: str, *, create: bool = False) -> "Iterator[Folders[Item]]":
        """The nodes of the folders that a name lies under, outermost first."""
        node = self
        if not name.startswith(("/", "../")):
            yield node  # the root stands for `./`
        for part in name.removeprefix("./").split("/")[:-1]:
            if part not in node._children:
                if not create:
                    return
                node._children[part] = Folders()
            node = node._children[part]
            yield node


Spans = Callable[[Write, int, int], list[tuple[int, int]]]


class ListedWrite(NamedTuple):
    """`readers[low:high]` saw this write."""

    write: Write
    readers: Sequence[Listing]
    low: int
    high: int


def whenever_held(write: Write, start: int, end: int) -> list[tuple[int, int]]:
    return [(start, end)]


def while_unsettled(write: Write, start: int, end: int) -> list[tuple[int, int]]:
    """Every listing sees every settled write under it, which says nothing."""
    return [(start, end if write.branch.lost else min(end, write.branch.settled_at))]


def listed_writes(
    graph: Graph, spans: Spans, *, by_losers_too: bool = False
) -> Iterator[ListedWrite]:
    """The writes that kept branches' listings saw.

    `spans` takes a write and the stretch of lines over which its resource held it, and gives the
    parts of that stretch that matter. Listings come as ranges, since every one may see every write.
    """
    if not graph.listings:
        return
    folders: Folders[Listing] = Folders()
    for listing in graph.listings:
        if by_losers_too or not listing.branch.lost:
            folders.at(listing.name).items.append(listing)

    @cache
    def listings_above(folder: str) -> list[list[Listing]]:
        return [each.items for each in folders.above(folder) if each.items]

    for name, resource in graph.resources.items():
        listed = listings_above(folder_of(name))
        for holding in _holdings(resource) if listed else ():
            for start, end in spans(*holding):
                for listings in listed:
                    low = bisect_left(listings, start, key=position_of)
                    if low < len(listings) and listings[low].position < end:
                        high = bisect_left(listings, end, low, key=position_of)
                        yield ListedWrite(holding[0], listings, low, high)


def _holdings(resource: Resource) -> Iterator[tuple[Write, int, int]]:
    """Each write that the resource held, from which line and until which."""
    held: Write | None = None
    since = 0
    events: list[Write | Change] = [*resource.writes, *(resource.changes or ())]
    for item in sorted(events, key=position_of):
        now = item if isinstance(item, Write) else item.held
        if now is not held:
            if held is not None:
                yield held, since, item.position
            held, since = now, item.position
    if held is not None:
        yield held, since, NEVER


def listing_sources(
    graph: Graph,
    spans: Spans,
    side: Callable[[Write], object] = attrgetter("branch"),
) -> Iterator[tuple[Listing, Iterator[Write]]]:
    """Listings, each with one write that it saw from each side, the latest side first.

    All the pairs would be the square of a wide fork: take what you need, before the next listing.
    """
    by_folder: dict[int, list[ListedWrite]] = defaultdict(list)
    for seen in listed_writes(graph, spans, by_losers_too=True):
        by_folder[id(seen.readers)].append(seen)
    for sightings in by_folder.values():
        arrivals: dict[int, list[Write]] = defaultdict(list)
        departures: dict[int, list[Write]] = defaultdict(list)
        for write, _, low, high in sorted(sightings, key=lambda s: s.write.position):
            arrivals[low].append(write)
            departures[high].append(write)
        in_view: OrderedDict[object, OrderedDict[Write, None]] = OrderedDict()
        for index, listing in enumerate(sightings[0].readers):
            for write in departures.get(index, ()):
                del in_view[side(write)][write]
                if not in_view[side(write)]:
                    del in_view[side(write)]
            for write in arrivals.get(index, ()):
                in_view.setdefault(side(write), OrderedDict())[write] = None
            if in_view:
                yield listing, (next(reversed(writes)) for writes in reversed(in_view.values()))
