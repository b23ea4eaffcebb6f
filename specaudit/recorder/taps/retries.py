"""Records the attempts of the libraries that retry, so that a repeat is known to be a retry."""

import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial, wraps
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any

from specaudit.recorder import actors
from specaudit.recorder.actors import LiveFrame
from specaudit.recorder.facts import RetryAttempt
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches, inside

_LOOP = "_specaudit_loop"  # kept on tenacity's state of one retry


@contextmanager
def attempt(loop: str, by: str) -> Iterator[None]:
    """Run code as one attempt of the retry that is named `loop`."""
    frame = LiveFrame(log.new_id(), loop=actors.graph_loop())
    with log.guard("an attempt of a retry"):
        log.write(actors.stamp(RetryAttempt(id=frame.id, loop=loop, by=by)))
    with actors.in_frame(frame):
        yield


def _attempts_of(function: Any, by: str) -> Any:
    """The function, with each of its calls an attempt of one retry."""
    return inside(partial(attempt, log.new_id(), by), function)


def tap_tenacity(patches: Patches, tenacity: ModuleType) -> None:
    """Tap both of its forms: `with attempt:` and the decorator. stamina is built on the first."""
    entered: dict[Any, AbstractContextManager[None]] = {}

    def enter(original: Any, manager: Any) -> Any:
        loop = vars(manager.retry_state).setdefault(_LOOP, log.new_id())
        entered[manager] = attempt(loop, "tenacity")
        entered[manager].__enter__()
        return original(manager)

    def leave(original: Any, manager: Any, *failure: Any) -> Any:
        if block := entered.pop(manager, None):
            block.__exit__(*failure)
        return original(manager, *failure)

    def call(original: Any, retrying: Any, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
        return original(retrying, _attempts_of(fn, "tenacity"), *args, **kwargs)

    def acall(original: Any, retrying: Any, /, fn: Any, *args: Any, **kwargs: Any) -> Any:
        watched = _attempts_of(fn, "tenacity") if iscoroutinefunction(fn) else fn
        return original(retrying, watched, *args, **kwargs)

    patches.around(tenacity.AttemptManager, "__enter__", enter)
    patches.around(tenacity.AttemptManager, "__exit__", leave)
    patches.around(tenacity.Retrying, "__call__", call)
    patches.around(tenacity.AsyncRetrying, "__call__", acall)


def tap_backoff(patches: Patches, module: ModuleType) -> None:
    """Tap the functions that are decorated from now on."""

    def decorate(original: Any, target: Any, /, *settings: Any, **options: Any) -> Any:
        def retry(*args: Any, **kwargs: Any) -> Any:
            return original(_attempts_of(target, "backoff"), *settings, **options)(*args, **kwargs)

        async def async_retry(*args: Any, **kwargs: Any) -> Any:
            return await retry(*args, **kwargs)

        return wraps(target)(async_retry if iscoroutinefunction(target) else retry)

    patches.around(module._sync, "retry_exception", decorate)
    patches.around(module._async, "retry_exception", decorate)


def tap_fallbacks(patches: Patches, module: ModuleType) -> None:
    """LangChain's `with_fallbacks` is a retry with another runnable each time."""
    runnables = module.RunnableWithFallbacks.runnables.fget

    def watched(fallbacks: Any) -> Any:
        if sys._getframe(1).f_code.co_name not in ("invoke", "ainvoke"):
            return runnables(fallbacks)
        return map(partial(_Fallback, log.new_id()), runnables(fallbacks))

    patches.put(module.RunnableWithFallbacks, "runnables", property(watched))


class _Fallback:
    def __init__(self, loop: str, runnable: Any) -> None:
        self._loop = loop
        self._runnable = runnable

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runnable, name)

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with attempt(self._loop, "with_fallbacks"):
            return self._runnable.invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        with attempt(self._loop, "with_fallbacks"):
            return await self._runnable.ainvoke(*args, **kwargs)
