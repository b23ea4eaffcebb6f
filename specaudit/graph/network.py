from specaudit.graph.export import to_networkx as to_networkx
from specaudit.graph.model import Branch


def fate_of(branch: Branch) -> str:
    return branch.fate
