"""Records the attempts that tenacity makes inside a node or a tool, as `.with_retry()` does."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from inspect import iscoroutinefunction
from typing import Any

from tenacity import AsyncRetrying, AttemptManager, Retrying

from specaudit.recorder.facts import Attempt
from specaudit.recorder.langgraph import frames
from specaudit.recorder.langgraph.frames import Frame
from specaudit.recorder.log import Log
from specaudit.recorder.patches import Patches


def tap(patches: Patches, log: Log) -> None:
    """Tap both of its forms: `with attempt:` and the decorator."""
    entered: dict[AttemptManager, AbstractContextManager[None]] = {}

    def enter(original: Any, manager: AttemptManager) -> Any:
        entered[manager] = _attempt(log)
        entered[manager].__enter__()
        return original(manager)

    def leave(original: Any, manager: AttemptManager, *failure: Any) -> Any:
        if attempt := entered.pop(manager, None):
            attempt.__exit__(*failure)
        return original(manager, *failure)

    def call(original: Any, retrying: Any, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
        def once(*args: Any, **kwargs: Any) -> Any:
            with _attempt(log):
                return fn(*args, **kwargs)

        return original(retrying, wraps(fn)(once), *args, **kwargs)

    def acall(original: Any, retrying: Any, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
        async def once(*args: Any, **kwargs: Any) -> Any:
            with _attempt(log):
                return await fn(*args, **kwargs)

        watched = wraps(fn)(once) if iscoroutinefunction(fn) else fn
        return original(retrying, watched, *args, **kwargs)

    patches.around(AttemptManager, "__enter__", enter)
    patches.around(AttemptManager, "__exit__", leave)
    patches.around(Retrying, "__call__", call)
    patches.around(AsyncRetrying, "__call__", acall)


@contextmanager
def _attempt(log: Log) -> Iterator[None]:
    outer = frames.current()
    if outer is None:  # around a whole graph, its thread says what is remembered
        yield
        return
    frame = Frame(log.new_id(), outer.loop)
    with log.guard("an attempt of a retry"):
        log.write(Attempt(id=frame.id, frame=outer.id))
    with frames.inside(frame, log, partial(frames.ending, frame.id)):
        yield
