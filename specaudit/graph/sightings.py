"""Whose writes each listing saw, whatever became of the branch that made the listing."""

from collections import OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from operator import attrgetter

from msgspec.structs import replace

from specaudit.graph.model import Graph, Listing, Write, position_of
from specaudit.graph.state import Sighting, listed_writes

Spans = Callable[[Write, int, int], list[tuple[int, int]]]


def whenever_held(write: Write, start: int, end: int) -> list[tuple[int, int]]:
    return [(start, end)]


def while_unsettled(write: Write, start: int, end: int) -> list[tuple[int, int]]:
    """Every listing sees every settled write under it, which says nothing."""
    return [(start, end if write.branch.lost else min(end, write.branch.settled_at))]


def all_sightings(graph: Graph, spans: Spans) -> Iterator[Sighting]:
    """As `listed_writes`, but with the listings of lost branches too."""
    real = dict(zip(map(position_of, graph.listings), graph.listings, strict=True))
    as_if_kept = [replace(listing, branch=graph.trunk) for listing in graph.listings]
    folders: dict[int, list[Listing]] = {}
    for write, readers, low, high in listed_writes(replace(graph, listings=as_if_kept), spans):
        if id(readers) not in folders:
            folders[id(readers)] = [real[reader.position] for reader in readers]
        yield Sighting(write, folders[id(readers)], low, high)


def listing_sources(
    graph: Graph,
    spans: Spans,
    side: Callable[[Write], object] = attrgetter("branch"),
) -> Iterator[tuple[Listing, Iterator[Write]]]:
    """Listings, each with one write that it saw from each side, the latest side first.

    All the pairs would be the square of a wide fork: take what you need, before the next listing.
    """
    by_folder: dict[int, list[Sighting]] = defaultdict(list)
    for sighting in all_sightings(graph, spans):
        by_folder[id(sighting.readers)].append(sighting)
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
            if in_view and isinstance(listing, Listing):
                yield listing, (next(reversed(writes)) for writes in reversed(in_view.values()))
