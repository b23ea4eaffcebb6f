"""`specaudit trace`."""

from typing import Annotated

import typer

from specaudit.cli import options
from specaudit.cli.inputs import HistoriesWithEvidence
from specaudit.cli.options import format_named, option
from specaudit.cli.output import COULD_NOT_AUDIT, Color, layout_of, write_output
from specaudit.errors import UsageError
from specaudit.report.trace import trace_json, trace_text
from specaudit.trace.api import Question, trace_of


def trace(
    given: HistoriesWithEvidence,
    line: Annotated[str | None, option("--line", "[FILE:]N", "One line.")] = None,
    key: Annotated[str | None, option("--key", "KEY", "An idempotency key.")] = None,
    resource: Annotated[
        str | None, option("--resource", "NAME", "A resource, or a folder if it ends in /.")
    ] = None,
    branch: Annotated[
        str | None, option("--branch", "NAME", "The branches of this name; narrow with --unit.")
    ] = None,
    unit: Annotated[str | None, option("--unit", "UNIT", "A unit and its branches.")] = None,
    effect: Annotated[str | None, option("--effect", "NAME", "The calls of an effect.")] = None,
    args: Annotated[
        list[str] | None,
        option("--arg", "NAME=VALUE", "Only calls with this arg. May be repeated."),
    ] = None,
    report_format: options.TextOrJson = "text",
    output: options.Output = None,
    show_args: options.ShowArgs = False,
    color: options.ColorOption = Color.AUTO,
) -> None:
    """Tell the story of one line, key, resource, branch or effect. Exits 0, or 2 on bad input.

    \b
    Examples:
      specaudit trace run.jsonl --line 4
      specaudit trace run.jsonl --branch B --unit plan-1
      specaudit trace runs/ --effect charge --arg order=o1
    """
    as_json = format_named(report_format, ("text", "json")) == "json"
    question = Question(line, key, resource, branch, unit, effect, list(map(_arg, args or ())))
    with given.open(output) as inputs:
        story = trace_of(inputs, question, show_args=show_args)
    layout = layout_of(output, color)
    write_output(trace_json(*story) if as_json else trace_text(*story, layout), output)
    raise typer.Exit(COULD_NOT_AUDIT if story.errors else 0)


def _arg(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--arg takes NAME=VALUE, such as order=o1, not {text!r}")
    return name, value
