"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from specaudit import adapters, report
from specaudit.cli.output import Color
from specaudit.rules import FAMILIES, RULES

_SOURCES = ["journal", *adapters.ALIASES, *adapters.FORMATS]


class Threshold(StrEnum):
    HAZARD = "hazard"
    HARM = "harm"


def _rules_option(help: str) -> Any:
    return typer.Option(metavar="RULE,...", help=help, autocompletion=lambda: [*RULES, *FAMILIES])


Paths = Annotated[
    list[str],
    typer.Argument(
        metavar="PATH",
        help="Files (also .gz and .zst), folders, URLs, or - for standard input.",
        show_default=False,
    ),
]
From = Annotated[
    str | None,
    typer.Option(
        "--from",
        metavar="SOURCE",
        help=f"Read only this source: {', '.join(_SOURCES)}. [default: each file tells its own]",
        autocompletion=lambda: _SOURCES,
    ),
]
Together = Annotated[
    bool, typer.Option("--together", help="Take the files for one history, interleaved by time.")
]
Live = Annotated[
    str | None,
    typer.Option(
        "--live",
        metavar="DURATION",
        help="This is a slice of a running system, in which no work pauses for longer, as in 5m.",
    ),
]
Ledgers = Annotated[
    list[str] | None,
    typer.Option(
        "--ledger",
        metavar="EFFECT=FILE",
        help="Check an effect against the service's CSV or JSON export. May be repeated.",
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config", metavar="FILE", help="Use this configuration, not the nearest specaudit.toml."
    ),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]
ShowArgs = Annotated[
    bool, typer.Option("--show-args", help="Show the values of args, which may be private.")
]
ColorOption = Annotated[
    Color,
    typer.Option(
        "--color", case_sensitive=False, help="auto colours a terminal, unless NO_COLOR is set."
    ),
]
Formats = Annotated[
    list[str] | None,
    typer.Option(
        "--format",
        metavar="NAME[=FILE]",
        help=f"{', '.join(report.FORMATS)}. Repeat it to write several. [default: text]",
        autocompletion=lambda: list(report.FORMATS),
    ),
]
Select = Annotated[list[str] | None, _rules_option("Run only these rules or families.")]
Ignore = Annotated[list[str] | None, _rules_option("Leave out these rules or families.")]
BaselineFile = Annotated[
    Path | None,
    typer.Option("--baseline", metavar="FILE", help="Let the faults that it lists pass."),
]
UpdateBaseline = Annotated[
    bool, typer.Option("--update-baseline", help="Write this run's faults to the baseline.")
]
NoBaseline = Annotated[
    bool, typer.Option("--no-baseline", help="Show what the baseline would hide.")
]
FailOn = Annotated[
    Threshold | None,
    typer.Option(case_sensitive=False, help="The least that fails. [default: hazard]"),
]
