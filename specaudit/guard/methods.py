"""The forms of a public method. Each is written once, and has a twin to await."""

from collections.abc import Callable, Coroutine
from functools import partial, wraps
from typing import Any, Concatenate, ParamSpec, Protocol, TypeVar

from specaudit.guard.steps import Steps, Value, run
from specaudit.guard.worker import Worker


class Handle(Protocol):
    _worker: Worker


Owner = TypeVar("Owner", bound=Handle)
Params = ParamSpec("Params")
Method = Callable[Concatenate[Owner, Params], Value]


def atomic(method: Method[Owner, Params, Value]) -> Method[Owner, Params, Value]:
    """Make the whole method one step."""

    @wraps(method)
    def atomic_method(self: Owner, /, *args: Params.args, **options: Params.kwargs) -> Value:
        return self._worker.atomically(partial(method, self, *args, **options))

    return atomic_method


def blocking(method: Method[Owner, Params, Steps[Value]]) -> Method[Owner, Params, Value]:
    """Turn a method that is written as steps into one that takes them in the calling thread."""

    @wraps(method)
    def blocking_method(self: Owner, /, *args: Params.args, **options: Params.kwargs) -> Value:
        return run(method(self, *args, **options))

    vars(blocking_method)["steps"] = method
    return blocking_method


def async_twin(
    method: Method[Owner, Params, Value],
) -> Method[Owner, Params, Coroutine[Any, Any, Value]]:
    """The method to await in place of a `blocking` one, or of one that waits only for storage."""

    def one_step(self: Owner, /, *args: Params.args, **options: Params.kwargs) -> Steps[Value]:
        yield from ()
        return method(self, *args, **options)

    @wraps(method)
    async def twin(self: Owner, /, *args: Params.args, **options: Params.kwargs) -> Value:
        steps = getattr(method, "steps", one_step)
        return await self._worker.run_async(steps(self, *args, **options))

    twin.__name__ += "_async"  # for tracebacks, and the warning that it was never awaited
    twin.__qualname__ += "_async"
    twin.__doc__ = f"As `{method.__name__}`, without blocking the event loop."
    return twin
