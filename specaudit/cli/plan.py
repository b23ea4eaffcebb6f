"""`specaudit plan`."""

from typing import Annotated

import typer

from specaudit.cli import options
from specaudit.cli.inputs import HistoriesWithEvidence
from specaudit.cli.options import flag, format_named, option
from specaudit.cli.output import COULD_NOT_AUDIT, Color, layout_of, write_output
from specaudit.errors import UsageError
from specaudit.plan.api import compare_candidates, plan_of
from specaudit.plan.what_if import Choice
from specaudit.report.plan import comparison_json, comparison_text, plan_json, plan_text


def plan(
    given: HistoriesWithEvidence,
    units: Annotated[
        list[str] | None,
        option(
            "--unit",
            "UNIT",
            "Ask what if this unit were decided anew. Alone, it compares every candidate.",
        ),
    ] = None,
    winners: Annotated[
        list[str] | None, option("--winner", "BRANCH", "Suppose that it wins. May be repeated.")
    ] = None,
    no_winner: Annotated[
        bool, flag("--no-winner", "Suppose that no branch of the unit wins.")
    ] = False,
    report_format: options.TextOrJson = "text",
    output: options.Output = None,
    show_args: options.ShowArgs = False,
    color: options.ColorOption = Color.AUTO,
) -> None:
    """List the repairs that a run needs. Exits 0 if there are none, 1 if any, 2 on bad input.

    \b
    Examples:
      specaudit plan run.jsonl
      specaudit plan run.jsonl --unit plan-1
      specaudit plan run.jsonl --unit plan-1 --winner B --format json
    """
    as_json = format_named(report_format, ("text", "json")) == "json"
    layout = layout_of(output, color)
    choice = _choice(units or [], winners or [], no_winner)
    with given.open(output) as inputs:
        errors, owes = inputs.errors, False
        if choice and not (winners or no_winner):
            table = compare_candidates(inputs, *choice)
            report = (
                comparison_json(table, errors)
                if as_json
                else comparison_text(table, errors, layout)
            )
        else:
            owed = plan_of(inputs, choice, show_args=show_args)
            owes = not owed
            report = plan_json(owed) if as_json else plan_text(owed, layout)
    write_output(report, output)
    raise typer.Exit(COULD_NOT_AUDIT if errors else int(owes))


def _choice(units: list[str], winners: list[str], no_winner: bool) -> Choice:
    if winners and no_winner:
        raise UsageError("give --winner or --no-winner, not both")
    if not units and (winners or no_winner):
        raise UsageError("say which unit to decide anew, with --unit")
    if len(units) == 1 or no_winner:
        return dict.fromkeys(units, tuple(dict.fromkeys(winners)))
    if len(units) != len(winners):
        raise UsageError("with several units, give each --unit one --winner, in the same order")
    choice: dict[str, list[str]] = {}
    for unit, winner in dict.fromkeys(zip(units, winners, strict=True)):
        choice.setdefault(unit, []).append(winner)
    return choice
