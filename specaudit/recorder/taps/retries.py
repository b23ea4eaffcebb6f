"""Records the attempts of the libraries that retry, so that a repeat is known to be a retry."""

import sys
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractContextManager, aclosing, contextmanager
from functools import partial, wraps
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any

from specaudit.recorder import actors
from specaudit.recorder.actors import LiveFrame
from specaudit.recorder.facts import RetryAttempt
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches, Proxy, run_inside
from specaudit.recorder.taps import around, before, on_import

_LOOP = "_specaudit_loop"  # kept on tenacity's state of one retry
_ATTEMPT = "_specaudit_attempt"  # kept on the object of its `with` statement


@contextmanager
def _attempt(loop: str, by: str, /, *_: Any, **__: Any) -> Iterator[None]:
    """Run code as one attempt of the retry that is named `loop`."""
    frame = LiveFrame(log.new_id(), loop=actors.graph_loop())
    with log.guard("an attempt of a retry"):
        log.write(actors.stamp(RetryAttempt(id=frame.id, loop=loop, by=by)))
    with actors.in_frame(frame):
        yield


def _attempts_of(function: Any, by: str) -> Any:
    """The function, with each of its calls an attempt of one retry."""
    return run_inside(partial(_attempt, log.new_id(), by), function)


@before("tenacity:AttemptManager.__enter__")
def _enter(manager: Any) -> None:
    """tenacity's `with attempt:`, on which stamina is built too."""
    loop = vars(manager.retry_state).setdefault(_LOOP, log.new_id())
    attempt = vars(manager)[_ATTEMPT] = _attempt(loop, "tenacity")
    attempt.__enter__()


@before("tenacity:AttemptManager.__exit__")
def _leave(manager: Any, *failure: Any) -> None:
    if attempt := vars(manager).pop(_ATTEMPT, None):
        attempt.__exit__(*failure)


@around("tenacity:Retrying.__call__", "tenacity:AsyncRetrying.__call__")
def _retry(original: Any, retrying: Any, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
    """tenacity's decorator."""
    # A plain function that an async retry calls may only return the work, to be awaited later.
    if iscoroutinefunction(fn) or not iscoroutinefunction(original):
        fn = _attempts_of(fn, "tenacity")
    return original(retrying, fn, *args, **kwargs)


@around("backoff._decorator:_sync.retry_exception", "backoff._decorator:_async.retry_exception")
def _decorate(original: Any, target: Any, /, *settings: Any, **options: Any) -> Any:
    """backoff's decorator, on the functions that it is put on from now on."""

    def retry(*args: Any, **kwargs: Any) -> Any:
        return original(_attempts_of(target, "backoff"), *settings, **options)(*args, **kwargs)

    async def async_retry(*args: Any, **kwargs: Any) -> Any:
        return await retry(*args, **kwargs)

    return wraps(target)(async_retry if iscoroutinefunction(target) else retry)


@on_import("langchain_core.runnables.fallbacks")
def _tap_fallbacks(patches: Patches, module: ModuleType) -> None:
    """LangChain's `with_fallbacks` is a retry with another runnable each time."""
    runnables = module.RunnableWithFallbacks.runnables.fget

    def watched(fallbacks: Any) -> Any:
        if sys._getframe(1).f_code.co_name not in ("invoke", "ainvoke"):
            return runnables(fallbacks)
        attempt = partial(_attempt, log.new_id(), "with_fallbacks")
        return (WatchedRunnable(runnable, attempt) for runnable in runnables(fallbacks))

    patches.put(module.RunnableWithFallbacks, "runnables", property(watched))


class WatchedRunnable(Proxy[Callable[[], AbstractContextManager[None]]]):
    """A LangChain runnable that runs inside a new block each time that it is tried."""

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._watcher():
            return self._original.invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._watcher():
            return await self._original.ainvoke(*args, **kwargs)

    async def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with self._watcher():
            async with aclosing(self._original.astream(*args, **kwargs)) as chunks:
                async for chunk in chunks:
                    yield chunk
