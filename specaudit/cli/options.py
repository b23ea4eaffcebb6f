"""Options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from specaudit.cli.output import Color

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
        metavar="langgraph|temporal|otlp",
        help="Read another tool's record instead of a journal.",
        autocompletion=lambda: ["langgraph", "temporal", "otlp"],
    ),
]
Together = Annotated[
    bool, typer.Option("--together", help="Take the files for one history, interleaved by time.")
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
