"""`specaudit init`."""

import os
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

import typer

from specaudit import adapters
from specaudit.adapters.draft import draft
from specaudit.adapters.inventory import Inventory
from specaudit.adapters.recognition import JOURNAL, TOOL_LIST, kind_of
from specaudit.cli import options
from specaudit.cli.output import STDOUT, complain, write_output
from specaudit.config import CONFIG_NAME
from specaudit.errors import UsageError
from specaudit.files import folder_contents
from specaudit.text import counted

_MOST_WARNINGS = 20


def init(
    paths: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="PATH", help="Records, journals or MCP tools/list replies, or folders."
        ),
    ] = None,
    source_format: options.From = None,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="A new file, or - to print.")
    ] = Path(CONFIG_NAME),
) -> None:
    """Draft a specaudit.toml that lists each tool and fan-out. It never overwrites a file.

    \b
    Examples:
      specaudit init run.jsonl
      specaudit init histories/ -o -
    """
    if output != STDOUT:
        _refuse_to_replace(output)
    inventory = _take_stock(paths or [], source_format and source_format.lower())
    found = inventory.tools or any(
        survey.rerun_nodes for surveys in inventory.surveys.values() for survey in surveys
    )
    for problem in inventory.problems[:_MOST_WARNINGS]:
        complain(str(problem), "warning" if found else "error")
    if paths and not found:
        raise UsageError("no tool was found, so nothing was drafted")
    if output == STDOUT:
        write_output(draft(inventory))
        return
    try:
        with output.open("x", encoding="utf-8") as file:
            file.writelines(draft(inventory))
    except OSError as error:
        raise UsageError(f"cannot write {output}: {error.strerror}") from None
    listed = counted(sum(seen.needs_table for seen in inventory.tools.values()), "tool")
    complain(
        f"{output}, with {listed}; now set the class of each that is not irreversible", "wrote"
    )


def _refuse_to_replace(output: Path) -> None:
    if os.path.lexists(output):
        raise UsageError(f"{output} exists, and is left as it is; -o - prints the draft")
    project = output.with_name("pyproject.toml")
    if output.name == CONFIG_NAME and _has_settings(project):
        raise UsageError(f"{output} would hide the settings in {project}; -o - prints the draft")


def _has_settings(project: Path) -> bool:
    return project.is_file() and b"tool.specaudit" in project.read_bytes()


def _take_stock(paths: list[str], source_format: str | None) -> Inventory:
    inventory = Inventory()
    if source_format and source_format not in (JOURNAL, TOOL_LIST):
        source_format = adapters.format_named(source_format)
    records = defaultdict(list)
    for file, actual in _files(paths, inventory):
        if source_format and actual not in (None, source_format):
            raise UsageError(f"{file}: this is {actual} data; give --from {actual}, or none")
        kind = source_format or actual
        if kind == TOOL_LIST:
            inventory.add_tool_list(file)
        elif kind in (None, JOURNAL):
            inventory.add_journal(file)
        else:
            records[kind].append(file)
    for kind, files in records.items():
        inventory.add_record(kind, files)
    return inventory


def _files(paths: list[str], inventory: Inventory) -> Iterator[tuple[str, str | None]]:
    """Each file, with its format. Those of a folder that have none are passed over."""
    for path in paths:
        inside = folder_contents(path, inventory.problems.append)
        if inside is None:
            yield path, kind_of(path)
        else:
            yield from ((file, kind) for file in inside if (kind := kind_of(file)))
