"""`specaudit graph`."""

from typing import Annotated

import typer

from specaudit.cli.inputs import Histories
from specaudit.cli.options import Output, format_named, option
from specaudit.cli.output import COULD_NOT_AUDIT, STDOUT, complain, complain_of, write_output
from specaudit.errors import unknown
from specaudit.graph.export import Network, network_of
from specaudit.inputs import Inputs, Source
from specaudit.journal.history import History
from specaudit.report.diagram import FORMATS, MERMAID_CHARACTERS, MERMAID_EDGES

_BY_SUFFIX = {".dot": "dot", ".gv": "dot", ".graphml": "graphml"}
_FORMAT_HELP = f"{', '.join(FORMATS)}. [default: by the ending of -o, else mermaid]"


def graph(
    given: Histories,
    unit: Annotated[
        str | None, option("--unit", "UNIT", "Only this unit, and what lies under it.")
    ] = None,
    graph_format: Annotated[str | None, option("--format", "FORMAT", _FORMAT_HELP, FORMATS)] = None,
    output: Output = None,
) -> None:
    """Export the graph of branches: their units, their fates, and who read from whom.

    \b
    Examples:
      specaudit graph run.jsonl --unit plan-1
      specaudit graph run.jsonl --format dot | dot -Tsvg -o run.svg
    """
    by_suffix = _BY_SUFFIX.get((output or STDOUT).suffix.lower(), "mermaid")
    graph_format = format_named(graph_format or by_suffix, FORMATS)
    with given.open(output) as inputs:
        network = _network(inputs, unit)
    pieces = list(FORMATS[graph_format](network))
    if len(network.nodes) > len(inputs.sources) or not inputs.errors:
        write_output(pieces, output)
    if output in (None, STDOUT):
        complain_of(inputs.errors)
    too_large = len(network.edges) > MERMAID_EDGES or sum(map(len, pieces)) > MERMAID_CHARACTERS
    if graph_format == "mermaid" and too_large:
        complain("this is more than Mermaid draws by default; try --unit, or --format dot", "note")
    raise typer.Exit(COULD_NOT_AUDIT if inputs.errors else 0)


def _network(inputs: Inputs, unit: str | None) -> Network:
    known: dict[str, None] = {}
    several = len(inputs.sources) > 1

    def network_in(source: Source, history: History) -> Network:
        speculation = inputs.read(source, history).graph
        if unit is not None and unit not in speculation.units:
            known.update(dict.fromkeys(speculation.units))
            return Network({}, [])
        prefix = f"{history.name}:" if several else ""
        network = network_of(speculation, prefix, None if unit is None else speculation.units[unit])
        if several and (trunk := network.nodes.get(f"{prefix}trunk")):
            trunk["name"] = f"trunk of {history.name}"
        return network

    whole = Network({}, [])
    for nodes, edges in inputs.ask(network_in):
        whole.nodes.update(nodes)
        whole.edges.extend(edges)
    if unit is not None and not whole.nodes:
        raise unknown("unit", unit, known)
    return whole
