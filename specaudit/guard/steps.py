"""One copy of the logic for threads and asyncio.

Whatever may wait is a generator that yields what it waits for. `run` and `run_async` do the
waiting, and send back the result or throw in the error. The code between two yields uses the
storage, so `run_async` has another thread run it.
"""

import asyncio
import contextvars
import inspect
import threading
import time
from collections.abc import Awaitable, Callable, Generator
from concurrent.futures import Executor, Future
from contextlib import closing, suppress
from functools import partial
from typing import Any, NamedTuple, Self, TypeVar

from msgspec import Struct

from specaudit.guard.errors import NotAppliedError, SpeculationError, SpeculationInvariantError
from specaudit.journal.writer import calling_line

Value = TypeVar("Value")


class Invoke(Struct):
    """Call the user's function, which may be plain or async."""

    function: Callable[[Any], Any]
    argument: Any
    late: Callable[[Any], object] | None = None  # takes a result that came after a cancellation


class Sleep(Struct):
    seconds: float


class Flight(Struct):
    """One try of a call. Another thread or task yields it, to wait until it has ended."""

    owner: object = None  # the whereabouts of whoever is making it, while they are
    ended: Future[Any] | None = None  # made by the first to wait, since most have nobody waiting

    def begun(self) -> Self:
        self.owner = _whereabouts()
        return self

    def joined(self) -> Self:
        self.ended = self.ended or _pending_future()
        return self

    def end(self) -> None:
        self.owner = None
        if self.ended:
            self.ended.set_result(None)


Step = Invoke | Sleep | Flight
Steps = Generator[Step, Any, Value]


class NeedsAwaitError(NotAppliedError, TypeError):
    """An async function was reached through a blocking method, inside an event loop."""


class NotStarted(BaseException):
    """Thrown in where a task was cancelled before the step that was yielded could begin."""


class Origin(NamedTuple):
    """The task on whose behalf a thread is taking steps."""

    whereabouts: object
    line: tuple[str, int]


origin: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)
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


async def run_async(steps: Steps[Value], thread: Executor) -> Value:
    """Wait in this task, and leave all that could block the event loop to other threads."""
    context = contextvars.copy_context()
    context.run(origin.set, Origin(_whereabouts(), calling_line()))
    resume = partial(steps.send, None)
    while True:
        step, error, cancelled = await _see_through(thread, context, resume)
        if cancelled:
            if error is None:
                await _see_through(thread, context, partial(steps.throw, NotStarted()))
            raise cancelled
        if isinstance(error, StopIteration):
            value: Value = error.value
            return value
        if error is not None:
            raise error
        running: list[Future[Any]] = []
        try:
            resume = partial(steps.send, await _perform_async(step, running))
        except Exception as failure:
            resume = partial(steps.throw, failure)
        except GeneratorExit:  # the task was dropped, and can await nothing more
            steps.close()
            raise
        except BaseException:
            if running:  # a thread cannot be cancelled, so its call is in flight until it ends
                threading.Thread(target=_close_after, args=(running[0], step, steps)).start()
            else:
                await _see_through(thread, context, steps.close)
            raise


def _perform(step: Step) -> Any:
    if isinstance(step, Invoke):
        result = step.function(step.argument)
        return _block_on(result) if hasattr(result, "__await__") else result
    if isinstance(step, Sleep):
        return time.sleep(step.seconds)
    if step.owner == _whereabouts():
        raise SpeculationInvariantError(
            f"this thread is itself making the call that it would wait for; {_USE_ASYNC}"
        )
    return step.ended and step.ended.result()


async def _perform_async(step: Step, running: list[Future[Any]]) -> Any:
    """A plain function gets a thread of its own, whose future is in `running` meanwhile."""
    if isinstance(step, Sleep):
        return await asyncio.sleep(step.seconds)
    if isinstance(step, Flight):
        return step.ended and await asyncio.wrap_future(step.ended)
    if inspect.iscoroutinefunction(step.function):
        return await step.function(step.argument)
    running.append(done := _pending_future())
    work = (_fill, done, partial(step.function, step.argument))
    threading.Thread(target=contextvars.copy_context().run, args=work).start()
    result, error = await asyncio.wrap_future(done)
    running.clear()
    if error is not None:
        raise error
    return await result if inspect.isawaitable(result) else result


def _close_after(done: Future[Any], step: Invoke, steps: Steps[Any]) -> None:
    result, error = done.result()
    with suppress(SpeculationError), closing(steps):  # a closed guard leaves the outcome unknown
        if inspect.iscoroutine(result):
            result.close()
        elif error is None and step.late and not inspect.isawaitable(result):
            step.late(result)


async def _see_through(
    thread: Executor, context: contextvars.Context, function: Callable[[], Any]
) -> tuple[Any, BaseException | None, asyncio.CancelledError | None]:
    """A function's result or error, and any cancellation, which is held back until it has ended."""
    done, cancelled = _pending_future(), None
    thread.submit(context.run, _fill, done, function)
    while not done.done():
        try:
            await asyncio.wrap_future(done)
        except asyncio.CancelledError as error:
            cancelled = error
    result, failure = done.result()
    return result, failure, cancelled


def _fill(done: Future[Any], function: Callable[[], Any]) -> None:
    """Give a future (result, error), since it cannot itself raise StopIteration."""
    try:
        done.set_result((function(), None))
    except BaseException as error:
        done.set_result((None, error))


def _whereabouts() -> object:
    """The thread and its event loop, if any. To block on a call made from the same is to hang."""
    asked = origin.get()
    return asked.whereabouts if asked else (threading.get_ident(), asyncio._get_running_loop())


def _pending_future() -> Future[Any]:
    """A future that no waiter's cancellation can cancel."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()
    return future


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
