"""What an audit had to go on."""

from collections import Counter
from operator import attrgetter, countOf

from msgspec import Struct

from specaudit.graph.effects import attempts_by_declaration
from specaudit.graph.model import Graph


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
        events=len(graph.steps) + graph.preamble,
        units=len(graph.units),
        branches=sum(map(len, map(attrgetter("branches"), graph.forks))),
        forks=len(graph.forks),
        forks_without_reach=countOf([f.reach for f in graph.forks if f.speculative], None),
        calls=dict(calls),
        deferrals=len(graph.deferrals),
        compensations=len(graph.undos),
        writes=sum(map(len, map(attrgetter("writes"), graph.resources.values()))),
        reads=len(graph.reads) + len(graph.listings),
        sources=list(graph.sources),
        blind_spots=list(graph.blind_spots),
    )
