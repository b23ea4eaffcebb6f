"""The whole speculation graph under readable ids, for `Audit.graph` and `specaudit graph`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from itertools import chain, islice
from typing import TYPE_CHECKING, Any, NamedTuple

from specaudit.graph.dependencies import dependencies
from specaudit.graph.listings import listing_sources, while_unsettled
from specaudit.graph.model import Branch, Fork, Graph, Unit, Write
from specaudit.graph.state import aborted_reads

if TYPE_CHECKING:
    import networkx as nx

# Writers that get an edge to one listing. All of them would be the square of a wide fork.
MOST_LISTED = 8


class Network(NamedTuple):
    """Units and branches as nodes; `fork`, `branch` and `read-from` edges. Each has its `kind`."""

    nodes: dict[str, dict[str, Any]]
    edges: list[tuple[str, str, dict[str, Any]]]


def to_networkx(graphs: Mapping[str, Graph]) -> "nx.MultiDiGraph[str]":
    """Each graph is given under the prefix of its nodes' ids. An edge's key is its kind."""
    import networkx as nx

    whole: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    for prefix, graph in graphs.items():
        nodes, edges = network_of(graph, prefix)
        whole.add_nodes_from(nodes.items())
        for tail, head, data in edges:
            whole.add_edge(tail, head, data["kind"], **data)
    return whole


def network_of(graph: Graph, prefix: str = "", unit: Unit | None = None) -> Network:
    """All of it, or one unit with its parent, all under it, and whom it shared state with."""
    drawing = _Drawing(graph, prefix)
    inside: set[Branch] = set()
    if unit is None:
        drawing.node(graph.trunk)
    for fork in graph.forks:
        if unit is None or fork.unit is unit or fork.branch in inside:
            inside.update(fork.branches)
            drawing.fork(fork)
    for (writer, reader), data in _reads_from(graph).items():
        if writer in inside or reader in inside:
            drawing.network.edges.append((drawing.node(writer), drawing.node(reader), data))
    return drawing.network


_FORK, _BRANCH = {"kind": "fork"}, {"kind": "branch"}


class _Drawing:
    def __init__(self, graph: Graph, prefix: str) -> None:
        self.network = Network({}, [])
        self._prefix = prefix
        self._ids: dict[Branch, str] = {}
        self._namesakes: dict[str, int] = {}
        self._forked: set[tuple[str, str]] = set()
        spoiled = graph.ask(dependencies)
        self._rederive = {
            d.read.branch: n for n, d in enumerate(spoiled.readers if spoiled else (), 1)
        }
        self._groups = spoiled.groups if spoiled else {}
        self._effects: dict[Branch, dict[str, None]] = defaultdict(dict)
        for attempt in graph.attempts:
            self._effects[attempt.branch][attempt.declaration.name] = None

    def fork(self, fork: Fork) -> None:
        nodes, edges = self.network
        parent, unit = self.node(fork.branch), f"{self._prefix}unit:{fork.unit.name}"
        nodes[unit] = {"kind": "unit", "name": fork.unit.name, "scope": fork.unit.scope}
        if (parent, unit) not in self._forked:
            self._forked.add((parent, unit))
            edges.append((parent, unit, _FORK))
        for branch in fork.branches:
            edges.append((unit, self.node(branch), _BRANCH))

    def node(self, branch: Branch) -> str:
        if branch in self._ids:
            return self._ids[branch]
        fork = branch.fork
        data: dict[str, Any] = {
            "kind": "branch",
            "name": branch.name,
            "fate": branch.fate,
            "effects": list(self._effects.get(branch, ())),
        }
        for name, numbers in (("rederive", self._rederive), ("group", self._groups)):
            if branch in numbers:
                data[name] = numbers[branch]
        if fork is None:
            node = f"{self._prefix}trunk"
            data["kind"] = "trunk"
        else:
            node = name = f"{self._prefix}branch:{fork.unit.name}/{branch.name}"
            while node in self.network.nodes:  # a replay
                self._namesakes[name] = self._namesakes.get(name, 1) + 1
                node = f"{name}#{self._namesakes[name]}"
            data["unit"], data["speculative"] = fork.unit.name, fork.speculative
        self._ids[branch] = node
        self.network.nodes[node] = data
        return node


def _reads_from(graph: Graph) -> dict[tuple[Branch, Branch], dict[str, Any]]:
    """By writer and reader: the resources, and whether any of the reads is an aborted one."""
    aborted = [(each.source, each.read.branch) for each in graph.ask(aborted_reads)]
    seen: dict[tuple[Branch, Branch], dict[str, None]] = defaultdict(dict)
    for write, reader in chain(_sources(graph), aborted):
        if write.branch is not reader:
            seen[write.branch, reader][write.resource.name] = None
    harmful = {(write.branch, reader) for write, reader in aborted}
    return {
        pair: {"kind": "read-from", "resources": list(names), "aborted": pair in harmful}
        for pair, names in seen.items()
    }


def _sources(graph: Graph) -> Iterator[tuple[Write, Branch]]:
    yield from ((read.source, read.branch) for read in graph.foreign_reads if read.source)
    for listing, writes in listing_sources(graph, while_unsettled):
        yield from ((write, listing.branch) for write in islice(writes, MOST_LISTED))
    # However many a listing saw, the write for which it is run again has its edge.
    if spoiled := graph.ask(dependencies):
        yield from ((d.via, d.read.branch) for d in spoiled.readers if d.via is not None)
