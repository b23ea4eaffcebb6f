"""What the commands share in opening their input: progress, and what bad input does."""

import gc
import sys
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from specaudit.cli.output import STDOUT, complain, complain_of, refuse_to_overwrite
from specaudit.errors import UsageError, did_you_mean
from specaudit.files import OnProgress
from specaudit.inputs import Inputs, Source, find_inputs
from specaudit.text import series

_QUIET_SECONDS = 0.5


def require_format(name: str, formats: Collection[str]) -> None:
    if name not in formats:
        hint = did_you_mean(name, formats)
        raise UsageError(f"unknown format {name!r}{hint}; use {', '.join(formats)}")


def announce(inputs: Inputs) -> None:
    """Say what was skipped or joined, for a command whose output has no place for that."""
    if inputs.skipped:
        complain(f"{series(inputs.skipped)}: no journal or record", "skipped")
    for note in filter(None, (source.note for source in inputs.sources)):
        complain(note, "note")


@contextmanager
def open_inputs(
    paths: list[str],
    source_format: str | None,
    together: bool,
    config_file: Path | None,
    output: Path | None,
    live: str | None = None,
    ledgers: list[str] | None = None,
) -> Iterator[Inputs]:
    """The input of `plan`, `trace` or `graph`. Its errors are told where the output hides them."""
    inputs = find_inputs(
        paths,
        config=config_file,
        source_format=source_format,
        together=together,
        live=live,
        ledgers=ledgers or (),
    )
    announce(inputs)
    refuse_to_overwrite(output, inputs.files)
    gc.disable()  # for good: the process ends before a collection could pay off
    try:
        with progress_bar(inputs.sources) as progress:
            yield inputs._replace(progress=progress)
    except UsageError:
        complain_of(inputs.errors)  # they may well be why a name is unknown
        raise
    if output not in (None, STDOUT):
        complain_of(inputs.errors)


@contextmanager
def progress_bar(sources: Sequence[Source]) -> Iterator[OnProgress | None]:
    """Gives what to call as bytes are read. The bar appears only if the work takes a while."""
    if not sys.stderr.isatty():
        yield None
        return
    due = time.monotonic() + _QUIET_SECONDS
    done = 0
    show: OnProgress | None = None

    def advance(count: int) -> None:
        nonlocal done, show
        done += count
        if show is None and time.monotonic() >= due:
            show = stack.enter_context(_bar(sum(source.size for source in sources) or None))
        if show is not None:
            show(done)

    with ExitStack() as stack:
        yield advance


@contextmanager
def _bar(total: int | None) -> Iterator[OnProgress]:
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    columns = ("auditing", BarColumn(), DownloadColumn(), TimeElapsedColumn())
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=total)
        yield lambda done: progress.update(task, completed=done)
