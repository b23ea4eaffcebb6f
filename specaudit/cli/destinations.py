"""Which reports `check` writes, and where each goes."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from specaudit.cli.output import STDOUT
from specaudit.errors import UsageError, did_you_mean
from specaudit.report import FORMATS


class Destination(NamedTuple):
    format: str
    output: Path


def destinations(formats: Sequence[str], output: Path | None) -> list[Destination]:
    """`NAME=FILE` goes to that file. The one plain `NAME`, by default text, goes to `output`."""
    plain, named = [], []
    for each in formats:
        name, has_file, file = each.partition("=")
        if (name := name.lower()) not in FORMATS:
            hint = did_you_mean(name, FORMATS)
            raise UsageError(f"unknown format {name!r}{hint}; use {', '.join(FORMATS)}")
        if has_file and not file:
            raise UsageError(f"--format {name}= needs a file after the =")
        if has_file:
            named.append(Destination(name, Path(os.path.expanduser(file))))
        else:
            plain.append(Destination(name, output or STDOUT))
    if not plain and (output or all(each.output != STDOUT for each in named)):
        plain.append(Destination("text", output or STDOUT))
    taken: dict[str, str] = {}
    for name, path in plain + named:
        where = "standard output" if path == STDOUT else os.path.realpath(path)
        if where in taken:
            raise UsageError(
                f"{taken[where]} and {name} would both go to {where}; "
                f"give one a file of its own, as in --format {name}=FILE"
            )
        taken[where] = name
    return named + plain
