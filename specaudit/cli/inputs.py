"""The options that say what a command reads, and what it does about bad input."""

import gc
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Annotated, Any

import typer

from specaudit.cli import options
from specaudit.cli.options import flag, option
from specaudit.cli.output import STDOUT, complain, complain_of, progress_bar, refuse_to_overwrite
from specaudit.errors import UsageError
from specaudit.inputs import Inputs, find_inputs
from specaudit.text import series

_QUIET_SECONDS = 0.5


@dataclass
class Files:
    """Each field, here and in the subclasses, is an argument of `find_inputs`."""

    paths: Annotated[
        list[str],
        typer.Argument(
            metavar="PATH",
            help="Files (also .gz and .zst), folders, URLs, or - for standard input.",
            show_default=False,
        ),
    ]
    config: options.ConfigFile = None
    source_format: options.From = None

    def find(self, **overrides: Any) -> Inputs:
        return find_inputs(**vars(self) | overrides)

    @contextmanager
    def open(self, output: Path | None, **overrides: Any) -> Iterator[Inputs]:
        """The input of a command whose output has no place for what was skipped or joined."""
        inputs = self.find(**overrides)
        if inputs.skipped:
            complain(f"{series(inputs.skipped)}: no journal or record", "skipped")
        for note in filter(None, (source.note for source in inputs.sources)):
            complain(note, "note")
        refuse_to_overwrite(output, inputs.files)
        try:
            with reading(inputs) as inputs:
                yield inputs
        except UsageError:
            complain_of(inputs.errors)  # they may well be why a name is unknown
            raise
        if output not in (None, STDOUT):
            complain_of(inputs.errors)


@dataclass
class Histories(Files):
    together: Annotated[
        bool, flag("--together", "Read the files as one history, interleaved by time.")
    ] = False


@dataclass
class HistoriesWithEvidence(Histories):
    live: Annotated[
        str | None,
        option(
            "--live",
            "DURATION",
            "The log was cut from a running system. Give the longest time that any work goes "
            "without a line, such as 5m.",
        ),
    ] = None
    ledgers: Annotated[
        list[str] | None,
        option(
            "--ledger",
            "EFFECT=FILE",
            "Compare an effect with the service's CSV or JSON export, whose columns you name under "
            "[effects.EFFECT.ledger] in specaudit.toml. May be repeated.",
        ),
    ] = None


@contextmanager
def reading(inputs: Inputs) -> Iterator[Inputs]:
    """The inputs, with a bar on a terminal if reading them takes a while."""
    gc.disable()  # for good: the process ends before a collection could pay off
    due, done = time.monotonic() + _QUIET_SECONDS, 0

    @cache
    def bar() -> Callable[[int], None]:
        from rich.progress import DownloadColumn

        total = sum(source.size for source in inputs.sources) or None
        update = stack.enter_context(progress_bar("auditing", DownloadColumn()))
        return lambda done: update(completed=done, total=total)

    def advance(count: int) -> None:
        nonlocal done
        done += count
        if time.monotonic() >= due:
            bar()(done)

    with ExitStack() as stack:
        yield inputs._replace(progress=advance if sys.stderr.isatty() else None)
