"""Knows which try or call the running code is inside, even on a thread that the app started."""

import asyncio
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.errors import GraphBubbleUp, ParentCommand

from specaudit.recorder.facts import End
from specaudit.recorder.failures import errors_of
from specaudit.recorder.log import Log
from specaudit.recorder.patches import Patches


@dataclass(eq=False, slots=True)
class Frame:
    """A try of a task, a call of a tool, or an attempt of a retry loop."""

    id: str
    loop: Any  # LangGraph's loop around it, if any
    error: BaseException | None = None  # also one that a tool turned into its result


_UNSET = Frame("", None)
_frame: ContextVar[Frame | None] = ContextVar("specaudit_frame", default=_UNSET)
_started_in: WeakKeyDictionary[threading.Thread, Frame] = WeakKeyDictionary()
_open: set[Frame] = set()


def current() -> Frame | None:
    """The innermost frame around the running code."""
    if (frame := _frame.get()) is not _UNSET:
        return frame
    # A worker that outlives the task that started it may be working for another by now.
    starter = _started_in.get(threading.current_thread())
    return starter if starter in _open else None


def is_adrift() -> bool:
    """Whether code with no frame may be working for a task, on a thread that we cannot follow."""
    return (
        _frame.get() is _UNSET
        and threading.current_thread() is not threading.main_thread()
        and any(frame.loop is not None for frame in list(_open))
    )


@contextmanager
def inside(frame: Frame, log: Log, end: Callable[[BaseException | None], End]) -> Iterator[None]:
    """Run a block inside a frame, and record its end."""
    outer = _frame.get()
    _frame.set(frame)
    _open.add(frame)
    try:
        yield
    except BaseException as error:
        frame.error = error
        raise
    finally:
        _open.discard(frame)
        _frame.set(outer)  # not `reset`: a generator may be closed from another context
        with log.guard("the end of a call or a try"):
            log.write(end(frame.error))
        frame.error = None


def ending(of: str, error: BaseException | None) -> End:
    """How something ended. An error's message is left out, since it may quote a secret."""
    if error is None or isinstance(error, ParentCommand):
        return End(of=of)
    if isinstance(error, GraphBubbleUp):
        return End(of=of, how="interrupted")
    if isinstance(error, asyncio.CancelledError | CancelledError | GeneratorExit):
        return End(of=of, how="cancelled")
    return End(of=of, how="raised", errors=errors_of(error))


def tap(patches: Patches, _: Log) -> None:
    """Carry the frame, and nothing else of the context, into the app's own threads."""

    def start(original: Callable[..., None], thread: threading.Thread) -> None:
        if (frame := current()) is not None:
            _started_in[thread] = frame
        original(thread)

    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, _run_in, current(), function, *args, **kwargs)

    patches.around(threading.Thread, "start", start)
    patches.around(ThreadPoolExecutor, "submit", submit)


def _run_in(frame: Frame | None, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    token = _frame.set(frame)
    try:
        return function(*args, **kwargs)
    finally:
        _frame.reset(token)
