"""Where a command's output goes: standard output, or a file that is never left half written."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from enum import StrEnum
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from specaudit.errors import Problem, UsageError
from specaudit.files import replacing
from specaudit.report.layout import Layout
from specaudit.text import printable

STDOUT = Path("-")
COULD_NOT_AUDIT = 2  # the exit status
_MOST_ERRORS = 20


class Color(StrEnum):
    AUTO = "auto"
    ALWAYS = "always"
    NEVER = "never"


def layout_of(output: Path | None, color: Color = Color.AUTO) -> Layout:
    """What the destination can show. `auto` follows NO_COLOR and FORCE_COLOR."""
    to_stdout = output in (None, STDOUT)
    terminal = to_stdout and sys.stdout.isatty()
    forced = to_stdout and os.getenv("FORCE_COLOR", "") not in ("", "0")
    capable = forced or (terminal and os.getenv("TERM") != "dumb")
    by_default = capable and not os.getenv("NO_COLOR")
    width = os.get_terminal_size(sys.stdout.fileno()).columns if terminal else None
    return Layout(by_default if color is Color.AUTO else color is Color.ALWAYS, width or None)


def write_output(pieces: Iterable[str], output: Path | None = None) -> None:
    """Write as UTF-8. A closed pipe is no error: the exit status must still be the verdict."""
    try:
        if output is None or output == STDOUT:
            _write_stdout(pieces)
        else:
            with output.open("ab") if _is_shared(output) else replacing(output) as stream:
                _write(pieces, stream)
    except BrokenPipeError:
        pass
    except OSError as error:
        raise UsageError(f"cannot write {output or 'the output'}: {error.strerror}") from None


def refuse_to_overwrite(output: Path | None, inputs: Iterable[str]) -> None:
    """A mistyped command must not destroy the only record of an incident."""
    if output is None or output == STDOUT:
        return
    for file in inputs:
        if _same_file(output, file):
            raise UsageError(f"{output} is one of the inputs; write the output somewhere else")


def complain(message: str, label: str = "error") -> None:
    """One line on standard error."""
    with suppress(OSError):
        print(f"{label}: {printable(message)}", file=sys.stderr, flush=True)


def complain_of(errors: list[Problem]) -> None:
    for error in errors[:_MOST_ERRORS]:
        complain(str(error))
    if len(errors) > _MOST_ERRORS:
        complain(f"{len(errors):,} errors in all; `specaudit check --format concise` lists them")


@contextmanager
def progress_bar(title: str, amount: Any) -> Iterator[Callable[..., None]]:
    """Gives what takes `completed`, `total` and `description`. `amount` is a column of rich's."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

    description = TextColumn("{task.description}", markup=False)
    columns = (title, BarColumn(20), amount, TimeElapsedColumn(), description)
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        yield partial(progress.update, progress.add_task("", total=None))


def _same_file(output: Path, file: str) -> bool:
    if os.path.exists(output) and os.path.exists(file):
        return output.is_file() and output.samefile(file)
    return os.path.abspath(output) == os.path.abspath(file)


def _is_shared(output: Path) -> bool:
    """Whether others write there too: a device, a pipe, an open descriptor or a job's summary."""
    if output.exists() and not output.is_file():
        return True
    descriptor = str(output.parent) in ("/dev", "/dev/fd", "/proc/self/fd") and output.exists()
    return descriptor or str(output) == os.getenv("GITHUB_STEP_SUMMARY")


def _write_stdout(pieces: Iterable[str]) -> None:
    try:
        _write(pieces, sys.stdout.buffer)
    except OSError:
        # Or the interpreter's last flush would fail too, and change the exit status.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        raise


def _write(pieces: Iterable[str], stream: BinaryIO) -> None:
    pieces = iter(pieces)
    while batch := list(islice(pieces, 512)):
        stream.write("".join(batch).encode(errors="backslashreplace"))
    stream.flush()
