"""Records what a LangGraph program does, for `specaudit check --from langgraph`."""

import os
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import metadata

from specaudit.errors import UsageError
from specaudit.recorder.log import Log, RecordFile
from specaudit.recorder.patches import Patches

__all__ = ["record"]

_lock = threading.Lock()
_log = Log()
_hooks = ExitStack()


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator[RecordFile]:
    """Append to the record at `path` all that LangGraph does in this process, until the exit."""
    version = _langgraph_version()
    with _lock:
        file = RecordFile(os.fspath(path))
        is_first = not _log.files
        _log.attach(file, version)
        if is_first:
            _install(_hooks.enter_context(Patches()))
    try:
        yield file
    finally:
        with _lock:
            _log.detach(file)
            if not _log.files:
                _hooks.close()


def _langgraph_version() -> str:
    try:
        return metadata.version("langgraph")
    except metadata.PackageNotFoundError:
        raise UsageError(
            "recording needs LangGraph: install specaudit in the environment that runs your app"
        ) from None


def _install(patches: Patches) -> None:
    # A release of LangGraph that moved what we tap must show as a gap, never as a quiet record.
    with _log.guard("everything, because this release of LangGraph could not be tapped"):
        from specaudit.recorder.langgraph import frames, graphs, retries, stores, tools

        for tap in (tools.tap, graphs.tap, stores.tap, retries.tap, frames.tap):
            tap(patches, _log)
