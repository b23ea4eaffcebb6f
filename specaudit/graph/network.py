"""The speculation graph as a networkx graph, for callers' own questions and for pictures."""

from collections import Counter
from collections.abc import Iterator, Mapping

import networkx as nx

from specaudit.graph.model import Branch, Graph, Listing, Read, Write
from specaudit.graph.state import listed_writes


def to_networkx(graphs: Mapping[str, Graph]) -> "nx.MultiDiGraph[str]":
    """Units and branches as nodes; `fork`, `branch` and `read-from` edges, keyed by their kind.

    Each graph is given under the prefix of its nodes' ids.
    """
    network: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    for prefix, graph in graphs.items():
        _add(network, graph, prefix)
    return network


def _add(network: "nx.MultiDiGraph[str]", graph: Graph, prefix: str) -> None:
    ids = {graph.trunk: f"{prefix}trunk"}
    network.add_node(ids[graph.trunk], kind="trunk", name="trunk", fate="survivor")
    forked: Counter[str] = Counter()
    for fork in graph.forks:
        unit = f"{prefix}unit:{fork.unit.name}"
        network.add_node(unit, kind="unit", name=fork.unit.name, scope=fork.unit.scope)
        network.add_edge(ids[fork.branch], unit, "fork", kind="fork")
        for branch in fork.branches:
            node = f"{prefix}branch:{fork.unit.name}/{branch.name}"
            forked[node] += 1
            ids[branch] = node if forked[node] == 1 else f"{node}#{forked[node]}"
            network.add_node(
                ids[branch],
                kind="branch",
                name=branch.name,
                unit=fork.unit.name,
                fate=fate_of(branch),
                speculative=fork.speculative,
            )
            network.add_edge(unit, ids[branch], "branch", kind="branch")
    seen: dict[tuple[Branch, Branch], dict[str, None]] = {}
    for write, read in _reads_from(graph):
        if write.branch is not read.branch:
            seen.setdefault((write.branch, read.branch), {})[write.resource.name] = None
    for (writer, reader), resources in seen.items():
        network.add_edge(
            ids[writer], ids[reader], "read-from", kind="read-from", resources=list(resources)
        )


def fate_of(branch: Branch) -> str:
    return "lost" if branch.lost else "survivor" if branch.survivor else "undecided"


def _reads_from(graph: Graph) -> Iterator[tuple[Write, Read | Listing]]:
    for read in graph.reads:
        if read.source is not None:
            yield read.source, read

    # Every listing sees every settled write under it: edges that would say nothing, by the million.
    def while_unsettled(write: Write, start: int, end: int) -> list[tuple[int, int]]:
        return [(start, end if write.branch.lost else min(end, write.branch.settled_at))]

    for write, readers, low, high in listed_writes(graph, while_unsettled):
        for reader in readers[low:high]:
            yield write, reader
