"""The speculation graph as Mermaid, DOT or GraphML. Users' names stay text in each."""

import io
import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

import orjson

from specaudit.graph.export import Network
from specaudit.redact import mask, masked
from specaudit.text import clip, printable, series

# Past these, Mermaid refuses to draw unless its `maxEdges` and `maxTextSize` are raised.
MERMAID_EDGES = 500
MERMAID_CHARACTERS = 50_000

# Fill and outline. A fate is also spelled out, and has its own outline.
_COLORS = {
    "unit": ("#e8eefc", "#3558b8"),
    "survivor": ("#e2f4e6", "#1c7236"),
    "lost": ("#f1f1f1", "#6b6b6b"),
    "undecided": ("#fdf2d5", "#8a6100"),
}
_HARM = "#c62828"
_cached = lru_cache(maxsize=1 << 12)  # most branches share their names with many others


def _label(node: dict[str, Any]) -> tuple[str, ...]:
    if node["kind"] == "unit":
        return (node["name"],)
    title = node["name"] if node["kind"] == "trunk" else f"{clip(node['name'])} ({node['fate']})"
    return (title, _calls(*node["effects"])) if node["effects"] else (title,)


@_cached
def _calls(*effects: str) -> str:
    return f"called {series(effects)}"


def _edge_label(edge: dict[str, Any]) -> str:
    names = edge["resources"]
    return ("aborted read of " if edge["aborted"] else "read ") + (
        names[0] if len(names) == 1 else series(names, 2)
    )


def _numbered(network: Network) -> dict[str, str]:
    """Ids that no language can take for anything else."""
    return {node: f"n{number}" for number, node in enumerate(network.nodes)}


def mermaid(network: Network) -> Iterator[str]:
    ids = _numbered(network)
    yield "flowchart LR\n"
    for node, data in network.nodes.items():
        text = "<br>".join(map(_mermaid_text, _label(data)))
        if data["kind"] == "unit":
            yield f'  {ids[node]}{{{{"{text}"}}}}:::unit\n'
        else:
            yield f'  {ids[node]}("{text}"):::{data["fate"]}\n'
    aborted = []
    for number, (tail, head, data) in enumerate(network.edges):
        arrow = "-->"
        if data["kind"] == "read-from":
            arrow = f'{"==>" if data["aborted"] else "-.->"}|"{_mermaid_text(_edge_label(data))}"|'
            if data["aborted"]:
                aborted.append(str(number))
        yield f"  {ids[tail]} {arrow} {ids[head]}\n"
    for name, (fill, line) in _COLORS.items():
        dashes = ",stroke-dasharray:4 3" if name == "lost" else ""
        yield f"  classDef {name} fill:{fill},stroke:{line},color:#111{dashes}\n"
    if aborted:
        yield f"  linkStyle {','.join(aborted)} stroke:{_HARM}\n"


# Mermaid reads Markdown, HTML, maths, icons (`fa:fa-car`) and directives inside its labels.
_MERMAID_SYNTAX = re.compile(r"[^\w ,./()=-]|(?<![^\W_])_|_(?![^\W_])|^[-\d]")


@_cached
def _mermaid_text(text: str) -> str:
    return _MERMAID_SYNTAX.sub(lambda m: f"#{ord(m[0])};", _one_line(text)) or "#32;"


def dot(network: Network) -> Iterator[str]:
    ids = _numbered(network)
    looks = {name: f'fillcolor="{fill}", color="{line}"' for name, (fill, line) in _COLORS.items()}
    looks["unit"] += ", shape=hexagon, style=filled"
    looks["lost"] += ', style="rounded,filled,dashed"'
    yield "digraph speculation {\n  rankdir=LR;\n"
    yield '  node [shape=box, style="rounded,filled", fontname="Helvetica"];\n'
    yield '  edge [fontname="Helvetica", fontsize=11];\n'
    for node, data in network.nodes.items():
        text = "\\n".join(map(_dot_text, _label(data)))
        yield f'  {ids[node]} [label="{text}", {looks[data.get("fate", "unit")]}];\n'
    for tail, head, data in network.edges:
        details = ""
        if data["kind"] == "read-from":
            layout = f'color="{_HARM}", penwidth=2.5' if data["aborted"] else "style=dotted"
            details = f' [label="{_dot_text(_edge_label(data))}", {layout}]'
        yield f"  {ids[tail]} -> {ids[head]}{details};\n"
    yield "}\n"


@_cached
def _dot_text(text: str) -> str:
    # Graphviz reads `\N` and `&lt;` inside a quoted label.
    return _one_line(text).replace("&", "&amp;").replace("\\", "\\\\").replace('"', '\\"')


def _one_line(text: str) -> str:
    return printable(clip(text))


def graphml(network: Network) -> Iterator[str]:
    """With the ids and attributes of the networkx graph. A list is written as JSON."""
    import networkx as nx

    graph: nx.MultiDiGraph[str] = nx.MultiDiGraph()
    # Two names may differ only in a secret.
    ids = {id: id if mask(id) == id else f"{mask(id)} {n}" for n, id in enumerate(network.nodes)}
    for node, data in network.nodes.items():
        graph.add_node(_xml_text(ids[node]), **_graphml_data(data))
    for number, (tail, head, data) in enumerate(network.edges):
        ends = _xml_text(ids[tail]), _xml_text(ids[head])
        graph.add_edge(*ends, f"e{number}", **_graphml_data(data))
    stream = io.BytesIO()
    nx.write_graphml_xml(graph, stream)
    # As references, which mean the same in XML, no character can drive a terminal or a CI log.
    yield _UNSAFE.sub(lambda found: f"&#{ord(found[0])};", stream.getvalue().decode())


def _graphml_data(data: dict[str, Any]) -> dict[str, Any]:
    texts = {n: orjson.dumps(v).decode() if type(v) is list else v for n, v in masked(data).items()}
    return {name: _xml_text(v) if type(v) is str else v for name, v in texts.items()}


_UNSAFE = re.compile(r"#(?=#)|:(?=:)|[^\w\n\x20-\x7e]")
# XML has no way to write these, not even as references.
_NOT_XML = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f\ud800-\udfff\ufffe\uffff]")


def _xml_text(text: str) -> str:
    return _NOT_XML.sub(lambda found: printable(found[0]), text)


FORMATS: dict[str, Callable[[Network], Iterator[str]]] = {
    "mermaid": mermaid,
    "dot": dot,
    "graphml": graphml,
}
