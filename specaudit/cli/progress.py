"""A progress bar for long work, on a terminal only."""

import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from specaudit.files import OnProgress
from specaudit.inputs import Source

_QUIET_SECONDS = 0.5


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
