"""Follows the program into its threads, pools, tasks and queues.

Only the recorder's own variables are carried over, never the rest of the context.
"""

from collections import deque
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from specaudit.recorder import actors, seam
from specaudit.recorder.actors import Errand, LiveActor
from specaudit.recorder.facts import ActorKind
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches


def _spawn(kind: ActorKind) -> LiveActor:
    # A client's helpers come and go with its connections, and must not shift the others' names.
    return actors.current() if seam.in_client.get() else actors.spawn(kind)


def tap_threads(patches: Patches, threading: ModuleType) -> None:
    """A thread is in the frame and branch that started it, for as long as those last."""

    def start(original: Any, thread: Any) -> Any:
        target = getattr(thread, "_target", None)
        # A pool starts workers as it needs them; its jobs are the actors.
        if getattr(target, "__module__", None) != "concurrent.futures.thread":
            actors.running[thread] = _spawn("thread")
            for blocks in (actors.frames, actors.branches):
                blocks.of_threads[thread] = blocks.get()
        return original(thread)

    patches.around(threading.Thread, "start", start)


def tap_thread_pools(patches: Patches, module: ModuleType) -> None:
    """Each job runs for the code that submitted it."""

    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, actors.as_job(function, _spawn("job")), *args, **kwargs)

    patches.around(module.ThreadPoolExecutor, "submit", submit)


def tap_anyio(patches: Patches, to_thread: ModuleType) -> None:
    """A task waits for what it hands to anyio's workers, so that is the task's own work."""

    def run_sync(original: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
        return original(actors.as_job(func, actors.current()), *args, **kwargs)

    patches.around(to_thread, "run_sync", run_sync)


def _create_task(original: Any, loop: Any, *args: Any, **kwargs: Any) -> Any:
    who = _spawn("task")
    task = original(loop, *args, **kwargs)
    actors.running.setdefault(task, who)  # an eager task may have acted already
    return task


def tap_asyncio(patches: Patches, base_events: ModuleType) -> None:
    """Name each task as it is made. It has its frame and branch from the context."""
    patches.around(base_events.BaseEventLoop, "create_task", _create_task)


def tap_uvloop(patches: Patches, uvloop: ModuleType) -> None:
    """The same, for uvloop."""
    patches.around(uvloop.Loop, "create_task", _create_task)


def tap_queues(patches: Patches, module: ModuleType) -> None:
    """Follow a node's work through a `Queue`, to a worker that was started outside the graph."""

    def put(original: Any, queue: Any, item: Any) -> None:
        original(queue, item)
        if actors.graph_loop() is None:
            return
        sender = actors.current()
        if sender.queue != id(queue):  # or it gives back what it borrowed from a pool
            errand = Errand(id(item), sender, actors.frames.get_id(), log.attached)
            errands.setdefault(queue, deque()).append(errand)

    def get(original: Any, queue: Any) -> Any:
        item, taker = original(queue), actors.current()
        taker.queue, taker.errand = id(queue), None
        if (waiting := errands.get(queue)) and waiting[0].item == id(item):
            errand = waiting.popleft()
            # Whoever started the graph is collecting its results, and is no worker.
            taker.errand = None if errand.sender.descends_from(taker) else errand
        return item

    errands: WeakKeyDictionary[Any, deque[Errand]] = WeakKeyDictionary()
    patches.around(module.Queue, "_put", put)
    patches.around(module.Queue, "_get", get)
