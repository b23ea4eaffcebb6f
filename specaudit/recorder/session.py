"""Starts and ends recordings, and installs the taps."""

import atexit
import gc
import os
import sys
import threading
from contextlib import suppress
from importlib import import_module
from types import ModuleType
from typing import Any

from specaudit.errors import UsageError
from specaudit.recorder import actors, children, files, source, taps
from specaudit.recorder.log import RecordFile, log
from specaudit.recorder.taps import concurrency, processes, retries, sockets  # noqa: F401

FAREWELL = "SPECAUDIT_FAREWELL"  # what the first Python process prints as it exits

# These taps are slow to load, so each waits for the libraries that it names.
_ON_DEMAND = {
    "http.client": "taps.http_client",
    "httpx": "taps.httpx",
    "httpx2": "taps.httpx",
    "aiohttp": "taps.aiohttp",
    "smtplib": "taps.smtplib",
    "urllib3.connection": "taps.http_client",
    "pytest_httpx": "taps.httpx",
    "responses": "taps.mocks",
    "requests_mock": "taps.mocks",
    "moto.core.botocore_stubber": "taps.mocks",
    "langchain_core.tools.base": "langgraph.tools",
    "langgraph.pregel": "langgraph.graphs",
    "langgraph.store.base": "langgraph.stores",
}

_lock = threading.RLock()


def start(path: str, origin: actors.Origin | None = None, home: str | None = None) -> RecordFile:
    """Begin a recording. In a child, `origin` and `home` are what its parent handed over."""
    file = RecordFile(path)
    origin = origin or actors.Origin()
    with _lock:
        is_first = not log.files
        log.attach(file, child=origin.child, inherited=bool(origin.parent))
        if is_first:
            source.set_home(home)
            actors.become(origin)
            for library in {**taps.installers, **_ON_DEMAND}:
                log.patches.when_imported(library, _install)
        children.publish()
    return file


def stop(file: RecordFile) -> None:
    """End a recording. After the last, every patch is gone."""
    with _lock:
        files.look_again()
        log.detach(file)
        children.publish()


def _install(library: ModuleType) -> None:
    name = library.__name__
    try:
        if name in _ON_DEMAND:
            import_module(f"specaudit.recorder.{_ON_DEMAND[name]}")
        for install in taps.installers[name]:
            install(log.patches, library)
    except Exception as error:
        # A release that moved what we tap must show as a gap, never as a quiet record. The
        # program's own `queue.py` or `responses.py` is no such release.
        if "." in name or not source.is_own(getattr(library, "__file__", None) or "<none>"):
            log.gap(f"all of {name}, because this release could not be tapped", error)


def join() -> None:
    """Record this process from its start to its exit, as its environment asks."""
    paths, home, origin = children.inheritance()
    if farewell := os.environ.pop(FAREWELL, None):
        atexit.register(_say, farewell, os.getpid())
    records = []
    for path in paths:
        with suppress(UsageError):  # the parent's record then shows a child that did not record
            records.append(start(path, origin, home))
    if not records:
        return
    # What this process starts unseen is known to be its child, though not which.
    unseen = actors.Origin(f"{origin.name}/process", actors.current().id())
    os.environ[children.ORIGIN] = unseen.as_text()
    files.watch_for(origin)
    if os.environ.get("SPECAUDIT_PROVOKE"):
        import_module("specaudit.recorder.faults").install()

    _watch_the_exit(records)
    # Registered first, so run last: the program's own exit handlers may still act.
    atexit.register(_finish, records)


def _watch_the_exit(records: list[RecordFile]) -> None:
    """Learn the program's exit status, which Python tells no exit handler.

    A `raise SystemExit(1)` calls nothing that could be tapped. But the interpreter reads the
    `code` of the exception that ends the program, and that alone is read with no frame running.
    """
    attributes = gc.get_referents(vars(SystemExit))[0]  # a built-in class refuses `setattr`
    original = attributes["code"]

    def code(leaving: SystemExit) -> object:
        status = original.__get__(leaving)
        if sys._getframe().f_back is None:
            for file in records:
                file.failed = status not in (None, 0)
        return status

    attributes["code"] = property(code, original.__set__, original.__delete__)
    log.patches.around(sys, "exit", _exit_by_an_exception)


def _exit_by_an_exception(original: Any, *args: Any, **kwargs: Any) -> None:
    try:
        original(*args, **kwargs)
    except SystemExit:  # Python 3.11 makes no exception object until one is caught
        raise


def _finish(records: list[RecordFile]) -> None:
    for file in records:
        file.failed |= hasattr(sys, "last_value")
        stop(file)


def _say(text: str, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with suppress(OSError):
            os.write(2, os.fsencode(text + "\n"))
