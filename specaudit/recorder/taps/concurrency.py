"""Follows the program into its threads, pools, tasks and queues, its tests and what it serves.

Only the recorder's own variables are carried over, never the rest of the context.
"""

from collections import deque
from contextlib import AbstractContextManager
from functools import partial, wraps
from types import ModuleType
from typing import Any

from specaudit.recorder import actors, seam
from specaudit.recorder.actors import Errand, LiveActor
from specaudit.recorder.facts import ActorKind
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches
from specaudit.recorder.taps import after, around, before, inside, on_import

_ERRANDS = "_specaudit_errands"  # kept on a queue that a node has put an item in


def _spawn(kind: ActorKind) -> LiveActor:
    # A client's helpers come and go with its connections, and must not shift the others' names.
    return actors.current() if seam.in_client.get() else actors.spawn(kind)


@before("threading:Thread.start")
def _start_thread(thread: Any) -> None:
    """A thread is in the frame and branch that started it, for as long as those last."""
    target = getattr(thread, "_target", None)
    # A pool starts workers as it needs them; its jobs are the actors.
    if getattr(target, "__module__", None) != "concurrent.futures.thread":
        actors.running[thread] = _spawn("thread")
        for blocks in (actors.frames, actors.branches):
            blocks.of_threads[thread] = blocks.get()


@around("concurrent.futures.thread:ThreadPoolExecutor.submit")
def _submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each job runs for the code that submitted it."""
    who = _spawn("job")
    job = actors.as_job(function, who)

    def run(*args: Any, **kwargs: Any) -> Any:
        try:
            return job(*args, **kwargs)
        except Exception:
            who.raised()
            raise

    return original(pool, job if seam.in_client.get() else run, *args, **kwargs)


@around("anyio.to_thread:run_sync")
def _run_sync(original: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    """A task waits for what it hands to anyio's workers, so that is the task's own work."""
    return original(actors.as_job(func, actors.current()), *args, **kwargs)


@around("asyncio.base_events:BaseEventLoop.create_task", "uvloop:Loop.create_task")
def _create_task(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Name each task as it is made. It has its frame and branch from the context."""
    who = _spawn("task")
    task = original(*args, **kwargs)
    actors.running.setdefault(task, who)  # an eager task may have acted already
    if not seam.in_client.get():
        task.add_done_callback(partial(_end_task, who))
    return task


def _end_task(who: LiveActor, task: Any) -> None:
    # To ask for `exception()` would silence asyncio's warning that nobody had.
    if getattr(task, "_exception", None) is not None:
        who.raised()


@after("queue:Queue._put", "asyncio.queues:Queue._put")
def _put(_: None, queue: Any, item: Any) -> None:
    """Follow a node's work through a queue, to a worker that was started outside the graph."""
    if actors.graph_loop() is None:
        return
    sender = actors.current()
    if sender.queue != id(queue):  # or it gives back what it borrowed from a pool
        errand = Errand(id(item), sender, actors.frames.get_id(), log.attached)
        vars(queue).setdefault(_ERRANDS, deque()).append(errand)


@after("queue:Queue._get", "asyncio.queues:Queue._get")
def _get(item: Any, queue: Any) -> None:
    taker = actors.current()
    taker.queue, taker.errand = id(queue), None
    if (waiting := vars(queue).get(_ERRANDS)) and waiting[0].item == id(item):
        errand = waiting.popleft()
        # Whoever started the graph is collecting its results, and is no worker.
        taker.errand = None if errand.sender.descends_from(taker) else errand


@inside("unittest.case:TestCase.run")
def _test(case: Any, /, *_: Any, **__: Any) -> AbstractContextManager[None]:
    """Each test is an actor, so none repeats another's calls. The pytest plugin does the same."""
    return actors.acting_as("test", case.id())


@inside(
    "http.server:BaseHTTPRequestHandler.handle_one_request",
    "flask.app:Flask.wsgi_app",
    "django.core.handlers.base:BaseHandler.get_response",
    "django.core.handlers.base:BaseHandler.get_response_async",
    "aiohttp.web_app:Application._handle",
)
def _serve(*_: Any, **__: Any) -> AbstractContextManager[None]:
    """So is each request that the program serves."""
    return actors.acting_as("request")


@on_import("starlette.applications")
def _tap_starlette(patches: Patches, module: ModuleType) -> None:
    """Starlette and FastAPI."""
    original = module.Starlette.__call__

    # With its true signature: uvicorn tells an app from a factory by calling it with nothing.
    @wraps(original)
    async def call(app: Any, scope: Any, receive: Any, send: Any) -> Any:
        if not patches.active or scope.get("type") == "lifespan":
            return await original(app, scope, receive, send)
        with _serve():
            return await original(app, scope, receive, send)

    patches.put(module.Starlette, "__call__", call)
