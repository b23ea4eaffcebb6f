"""Options that several commands share, alone or as a group."""

from collections.abc import Callable, Collection
from dataclasses import fields, is_dataclass
from functools import wraps
from inspect import Parameter, Signature, signature
from pathlib import Path
from typing import Annotated, Any

import typer

from specaudit import adapters
from specaudit.cli.output import Color
from specaudit.errors import UsageError, did_you_mean


def option(name: str, metavar: str, help: str, choices: Collection[str] = ()) -> Any:
    """An option that takes a value. The shell completes it from `choices`."""
    complete = (lambda: list(choices)) if choices else None
    return typer.Option(name, metavar=metavar, help=help, autocompletion=complete)


def flag(name: str, help: str) -> Any:
    """An option that takes no value."""
    return typer.Option(name, help=help)


def format_named(name: str, formats: Collection[str]) -> str:
    """The format that the user means, in any letter case."""
    if name.lower() not in formats:
        hint = did_you_mean(name, formats)
        raise UsageError(f"unknown format {name!r}{hint}; use {', '.join(formats)}")
    return name.lower()


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """The command as typer needs it. A parameter that is a dataclass stands for all its fields."""
    own = signature(command).parameters.values()
    groups: dict[str, Any] = {p.name: p.annotation for p in own if is_dataclass(p.annotation)}

    @wraps(command, assigned=("__name__", "__doc__"))
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    flat: list[Parameter] = []
    for each in own:
        flat += signature(each.annotation).parameters.values() if each.name in groups else [each]
    vars(run)["__signature__"] = Signature([p.replace(kind=Parameter.KEYWORD_ONLY) for p in flat])
    return run


_SOURCES = ["journal", *adapters.ALIASES, *adapters.FORMATS]
_FROM_HELP = f"Read only this source: {', '.join(_SOURCES)}. [default: told from the content]"

From = Annotated[str | None, option("--from", "SOURCE", _FROM_HELP, _SOURCES)]
ConfigFile = Annotated[
    Path | None,
    option("--config", "FILE", "Use this configuration, not the nearest specaudit.toml."),
]
Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="FILE", help="Write here, not to standard output."),
]
TextOrJson = Annotated[str, option("--format", "FORMAT", "text, json.")]
ShowArgs = Annotated[bool, flag("--show-args", "Show the values of args, which may be private.")]
ColorOption = Annotated[
    Color,
    typer.Option(
        "--color", case_sensitive=False, help="auto colours a terminal, unless NO_COLOR is set."
    ),
]
