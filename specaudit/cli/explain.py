"""`specaudit explain`."""

from typing import Annotated

import typer

from specaudit.cli import options
from specaudit.cli.output import Color, layout_of, write_output
from specaudit.report import manual
from specaudit.rules import FAMILIES, RULES, rules_named


def explain(
    rule: Annotated[
        str | None,
        typer.Argument(help="A rule or a family.", autocompletion=lambda: [*RULES, *FAMILIES]),
    ] = None,
    markdown: Annotated[
        bool, typer.Option("--markdown", help="Write whole manuals as Markdown.")
    ] = False,
    color: options.ColorOption = Color.AUTO,
) -> None:
    """List the rules, or explain one, with a failing and a fixed journal.

    \b
    Example:
      specaudit explain aborted-read
    """
    rules = list(RULES.values()) if rule is None else rules_named(rule)
    layout = layout_of(None, color)
    if markdown:
        write_output(manual.markdown(rules))
    elif len(rules) == 1:
        write_output(manual.page(rules[0], layout))
    else:
        write_output(manual.overview(dict.fromkeys(FAMILIES[r.family] for r in rules), layout))
