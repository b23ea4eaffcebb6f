"""The speculation graph: branches and their fates, applications and their holders, who read whom.

`GraphBuilder.add` takes events in one pass. `close` then works out what depends on last
outcomes and final fates, and returns the `Graph` that rules and plans ask their questions of.
"""

from specaudit.graph.builder import GraphBuilder, build_graph
from specaudit.graph.model import Graph

__all__ = ["Graph", "GraphBuilder", "build_graph"]
