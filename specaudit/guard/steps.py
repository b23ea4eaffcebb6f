"""One copy of the logic for threads and asyncio.

Whatever may block is a generator that yields what it waits for. `run` and `run_async` do the
waiting, and send back the result or throw in the error.
"""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct

from specaudit.guard.errors import NotAppliedError, SpeculationError, SpeculationInvariantError

Value = TypeVar("Value")


class Invoke(Struct):
    """Call the user's function, which may be plain or async."""

    function: Callable[[Any], Any]
    argument: Any
    late: Callable[[Any], object] | None = None  # takes a result that came after a cancellation


class Sleep(Struct):
    seconds: float


class Wait(Struct):
    """Wait for what another thread or task is doing."""

    done: Future[None]
    owner: object  # the whereabouts of whoever is doing it


Steps = Generator[Invoke | Sleep | Wait, Any, Value]


class NeedsAwaitError(NotAppliedError, TypeError):
    """An async function was reached through a blocking method, inside an event loop."""


_USE_ASYNC = "inside an event loop, await the guard's *_async methods and use `async with`"


def run(steps: Steps[Value]) -> Value:
    """Take the steps in this thread."""
    try:
        step = next(steps)
        while True:
            try:
                outcome = _perform(step)
            except Exception as error:
                step = steps.throw(error)
            else:
                step = steps.send(outcome)
    except StopIteration as stop:
        value: Value = stop.value
        return value
    finally:
        steps.close()


async def run_async(steps: Steps[Value]) -> Value:
    """Take the steps in this task. A plain function gets a thread, so it never blocks the loop."""
    workers: list[_Worker] = []
    try:
        step = next(steps)
        while True:
            try:
                outcome = await _perform_async(step, workers)
            except Exception as error:
                workers.clear()
                step = steps.throw(error)
            else:
                workers.clear()
                step = steps.send(outcome)
    except StopIteration as stop:
        value: Value = stop.value
        return value
    finally:
        if workers:
            workers[0].close_afterwards(steps)
        else:
            steps.close()


def whereabouts() -> object:
    """The thread and its event loop, if any. To block on a call made from the same is to hang."""
    return threading.get_ident(), asyncio._get_running_loop()


def pending_future() -> Future[Any]:
    """A future that no waiter's cancellation can cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


class _Worker:
    """A plain function, running in a thread of its own."""

    def __init__(self, step: Invoke) -> None:
        self._step = step
        self.done = pending_future()  # gives (result, error): a future cannot raise StopIteration
        threading.Thread(target=contextvars.copy_context().run, args=(self._work,)).start()

    def _work(self) -> None:
        try:
            self.done.set_result((self._step.function(self._step.argument), None))
        except BaseException as error:
            self.done.set_result((None, error))

    def close_afterwards(self, steps: Steps[Any]) -> None:
        """A thread cannot be cancelled, so its call counts as in flight until it really ends."""

        def close(done: Future[Any]) -> None:
            result, error = done.result()
            if inspect.iscoroutine(result):
                result.close()
            elif error is None and self._step.late and not inspect.isawaitable(result):
                with suppress(SpeculationError):  # the guard was closed: the outcome stays unknown
                    self._step.late(result)
            steps.close()

        self.done.add_done_callback(close)


def _perform(step: Invoke | Sleep | Wait) -> Any:
    if isinstance(step, Invoke):
        result = step.function(step.argument)
        return _block_on(result) if hasattr(result, "__await__") else result
    if isinstance(step, Sleep):
        return time.sleep(step.seconds)
    if step.owner == whereabouts() and not step.done.done():
        raise SpeculationInvariantError(
            f"this thread is itself making the call that it would wait for; {_USE_ASYNC}"
        )
    return step.done.result()


async def _perform_async(step: Invoke | Sleep | Wait, workers: list[_Worker]) -> Any:
    if isinstance(step, Sleep):
        return await asyncio.sleep(step.seconds)
    if isinstance(step, Wait):
        return await asyncio.wrap_future(step.done)
    if inspect.iscoroutinefunction(step.function):
        return await step.function(step.argument)
    workers.append(_Worker(step))
    result, error = await asyncio.wrap_future(workers[0].done)
    workers.clear()
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result


def _block_on(awaitable: Awaitable[Any]) -> Any:
    async def wait() -> Any:
        return await awaitable

    if asyncio._get_running_loop() is None:
        return asyncio.run(wait())
    complaint = f"an async function was called without await; {_USE_ASYNC}"
    if not inspect.iscoroutine(awaitable):
        raise TypeError(complaint)  # a task or future may be running already
    awaitable.close()
    raise NeedsAwaitError(complaint)
