"""`specaudit trace`."""

import os
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from specaudit.cli import options
from specaudit.cli.inputs import open_inputs, require_format
from specaudit.cli.output import COULD_NOT_AUDIT, Color, layout_of, write_output
from specaudit.errors import UsageError, unknown
from specaudit.files import display_name
from specaudit.inputs import Source
from specaudit.report.trace import trace_json, trace_text
from specaudit.trace.story import tell
from specaudit.trace.subjects import (
    BranchSubject,
    EffectSubject,
    KeySubject,
    LineSubject,
    ResourceSubject,
    Subject,
)


def _option(name: str, metavar: str, help: str) -> Any:
    return typer.Option(name, metavar=metavar, help=help)


def trace(
    paths: options.Paths,
    line: Annotated[str | None, _option("--line", "[FILE:]N", "One line.")] = None,
    key: Annotated[str | None, _option("--key", "KEY", "An idempotency key.")] = None,
    resource: Annotated[
        str | None, _option("--resource", "NAME", "A resource, or a folder if it ends in /.")
    ] = None,
    branch: Annotated[
        str | None, _option("--branch", "NAME", "The branches of this name; narrow with --unit.")
    ] = None,
    unit: Annotated[str | None, _option("--unit", "UNIT", "A unit and its branches.")] = None,
    effect: Annotated[str | None, _option("--effect", "NAME", "The calls of an effect.")] = None,
    args: Annotated[
        list[str] | None,
        _option("--arg", "NAME=VALUE", "Only calls with this arg. May be repeated."),
    ] = None,
    source_format: options.From = None,
    together: options.Together = False,
    report_format: Annotated[str, _option("--format", "FORMAT", "text, json.")] = "text",
    output: options.Output = None,
    config_file: options.ConfigFile = None,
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
    require_format(report_format, ("text", "json"))
    subjects: list[Subject] = []
    if key is not None:
        subjects.append(KeySubject(key))
    if resource is not None:
        subjects.append(ResourceSubject(resource))
    if branch is not None or unit is not None:
        subjects.append(BranchSubject(unit, branch))
    if effect is not None or args:
        subjects.append(EffectSubject(effect, [_arg(arg) for arg in args or ()]))
    if len(subjects) + (line is not None) != 1:
        raise UsageError("give one of --line, --key, --resource, --branch, --unit and --effect")
    with open_inputs(paths, source_format, together, config_file, output) as inputs:
        subject = subjects[0] if line is None else _line(line, inputs.sources)
        beats = tell(inputs, subject, show_args=show_args)
    if report_format == "json":
        write_output(trace_json(subject.title, beats, inputs.errors), output)
    else:
        layout = layout_of(output, color)
        write_output(trace_text(subject.title, beats, inputs.errors, layout), output)
    raise typer.Exit(COULD_NOT_AUDIT if inputs.errors else 0)


def _arg(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise UsageError(f"--arg takes NAME=VALUE, such as order=o1, not {text!r}")
    return name, value


def _line(text: str, sources: Sequence[Source]) -> LineSubject:
    name, _, number = text.rpartition(":")
    if not (number.isascii() and number.isdigit() and len(number) < 19):
        raise UsageError(f"--line takes a line number, or FILE:N, not {text!r}")
    files = [display_name(file) for source in sources for file in source.files]
    meant = [file for file in files if not name or os.path.abspath(file) == os.path.abspath(name)]
    meant = meant or [file for file in files if file.endswith(os.sep + name)]
    if not meant:
        raise unknown("file", name, files, " among the paths")
    if len(meant) > 1:
        raise UsageError(f"say which file's line, as in --line {meant[0]}:{number}")
    return LineSubject(meant[0], int(number))
