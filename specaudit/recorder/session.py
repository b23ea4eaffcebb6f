"""Starts and ends recordings, and installs the taps."""

import atexit
import os
import sys
import threading
from contextlib import suppress
from functools import partial
from importlib import import_module
from types import ModuleType
from typing import Any

from specaudit.errors import UsageError
from specaudit.recorder import actors, children, source
from specaudit.recorder.log import RecordFile, log
from specaudit.recorder.patches import Patches

FAREWELL = "SPECAUDIT_FAREWELL"  # what the first Python process prints as it exits

# The module to wait for, and the function that taps it.
_TAPS = (
    ("threading", "taps.concurrency:tap_threads"),
    ("concurrent.futures.thread", "taps.concurrency:tap_thread_pools"),
    ("asyncio.base_events", "taps.concurrency:tap_asyncio"),
    ("uvloop", "taps.concurrency:tap_uvloop"),
    ("anyio.to_thread", "taps.concurrency:tap_anyio"),
    ("queue", "taps.concurrency:tap_queues"),
    ("asyncio.queues", "taps.concurrency:tap_queues"),
    ("os", "taps.processes:tap_os"),
    ("subprocess", "taps.processes:tap_subprocess"),
    ("uvloop", "taps.processes:tap_uvloop"),
    ("multiprocessing.process", "taps.processes:tap_processes"),
    ("multiprocessing.pool", "taps.processes:tap_pools"),
    ("concurrent.futures.process", "taps.processes:tap_process_pools"),
    ("socket", "taps.sockets:tap"),
    ("uvloop", "taps.sockets:tap_uvloop"),
    ("psycopg", "taps.sockets:tap_psycopg"),
    ("psycopg2", "taps.sockets:tap_psycopg2"),
    ("grpc", "taps.sockets:tap_grpc"),
    ("http.client", "taps.http_client:tap"),
    ("urllib3.connection", "taps.http_client:tap_urllib3"),
    ("httpx", "taps.httpx:tap"),
    ("httpx2", "taps.httpx:tap"),
    ("aiohttp", "taps.aiohttp:tap"),
    ("smtplib", "taps.smtplib:tap"),
    ("responses", "taps.mocks:tap_responses"),
    ("requests_mock", "taps.mocks:tap_requests_mock"),
    ("moto.core.botocore_stubber", "taps.mocks:tap_moto"),
    ("http.server", "taps.entry_points:tap_http_server"),
    ("flask.app", "taps.entry_points:tap_flask"),
    ("django.core.handlers.base", "taps.entry_points:tap_django"),
    ("starlette.applications", "taps.entry_points:tap_starlette"),
    ("aiohttp.web_app", "taps.entry_points:tap_aiohttp_server"),
    ("unittest.case", "taps.entry_points:tap_unittest"),
    ("backoff._decorator", "taps.retries:tap_backoff"),
    ("tenacity", "taps.retries:tap_tenacity"),
    ("langchain_core.tools.base", "langgraph.tools:tap"),
    ("langchain_core.runnables.fallbacks", "taps.retries:tap_fallbacks"),
    ("langgraph.pregel", "langgraph.graphs:tap"),
    ("langgraph.store.base", "langgraph.stores:tap"),
)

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
            _install(log.patches)
        children.publish()
    return file


def stop(file: RecordFile) -> None:
    """End a recording. After the last, every patch is gone."""
    with _lock:
        log.prepare_to_close()
        log.detach(file)
        children.publish()
        if not log.files:
            log.patches.close()


def join() -> None:
    """Record this process from its start to its exit, as its environment asks."""
    paths, home, origin = children.inheritance()
    if farewell := os.environ.pop(FAREWELL, None):
        atexit.register(_say, farewell, os.getpid())
    files = []
    for path in paths:
        with suppress(UsageError):  # the parent's record then shows a child that did not record
            files.append(start(path, origin, home))
    if not files:
        return
    children.settle_in(origin)
    if os.environ.get("SPECAUDIT_PROVOKE"):
        import_module("specaudit.recorder.faults").install()

    def leave(original: Any, status: object = None, /) -> None:
        for file in files if threading.current_thread() is threading.main_thread() else ():
            file.failed = bool(status)
        original(status)

    log.patches.around(sys, "exit", leave)  # an exit handler is not told the status
    # Registered first, so run last: the program's own exit handlers may still act.
    atexit.register(_finish, files)


def _finish(files: list[RecordFile]) -> None:
    for file in files:
        file.failed |= hasattr(sys, "last_value")
        stop(file)


def _say(text: str, process: int) -> None:
    if os.getpid() == process:
        with suppress(OSError, ValueError, AttributeError):
            sys.stdout.flush()
        with suppress(OSError):
            os.write(2, os.fsencode(text + "\n"))


def _install(patches: Patches) -> None:
    for library, tap in _TAPS:
        patches.when_imported(library, partial(_tap, patches, tap))


def _tap(patches: Patches, tap: str, library: ModuleType) -> None:
    # A release that moved what we tap must show as a gap, never as a quiet record.
    with log.guard(f"all of {library.__name__}, because this release could not be tapped"):
        module, _, function = tap.partition(":")
        getattr(import_module(f"specaudit.recorder.{module}"), function)(patches, library)
