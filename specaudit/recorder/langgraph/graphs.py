"""Records runs, checkpoints and tries, from inside LangGraph's loop.

The loop is tapped, and not the checkpointer, because a checkpointer hears of a step late, in the
background, and under `durability="exit"` never.
"""

import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

from langgraph.constants import END, START
from langgraph.pregel import Pregel
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop, SyncPregelLoop

from specaudit.recorder.facts import Checkpoint, Run, Spawn, Try, Update
from specaudit.recorder.langgraph import frames
from specaudit.recorder.langgraph.frames import Frame
from specaudit.recorder.langgraph.sketch import sketch
from specaudit.recorder.log import Log
from specaudit.recorder.patches import Patches
from specaudit.recorder.source import defined_at
from specaudit.redact import fields_of, valid

_FRESH_STEP = -2  # the step of the empty checkpoint that a new thread starts from


@dataclass
class _Run:
    id: str
    tries: dict[str, str] = field(default_factory=dict)  # the latest of each task of this step


def tap(patches: Patches, log: Log) -> None:
    """Tap every graph."""
    taps = _LoopTaps(log)
    patches.around(PregelLoop, "tick", taps.tick)
    patches.around(PregelLoop, "accept_push", taps.accept_push)
    patches.around(PregelLoop, "_put_checkpoint", taps.put_checkpoint)
    patches.around(PregelLoop, "_suppress_interrupt", taps.leave)
    patches.around(Pregel, "bulk_update_state", taps.update)
    patches.around(Pregel, "abulk_update_state", taps.aupdate)
    if hasattr(SyncPregelLoop, "schedule_error_handler"):
        patches.around(SyncPregelLoop, "schedule_error_handler", taps.handle_error)
        patches.around(AsyncPregelLoop, "aschedule_error_handler", taps.ahandle_error)


class _LoopTaps:
    def __init__(self, log: Log) -> None:
        self._log = log
        self._runs: WeakKeyDictionary[PregelLoop, _Run] = WeakKeyDictionary()

    def tick(self, original: Any, loop: PregelLoop, *args: Any, **kwargs: Any) -> Any:
        goes_on = original(loop, *args, **kwargs)
        with self._log.guard("a step of a graph"):
            self._run(loop).tries.clear()
            for task in loop.tasks.values() if goes_on else ():
                self._watch(loop, task, task.input)
        return goes_on

    def accept_push(
        self, original: Any, loop: PregelLoop, caller: Any, index: int, call: Any = None
    ) -> Any:
        task = original(loop, caller, index, call)
        with self._log.guard("a call of a @task"):
            if task is not None:
                frame = self._run(loop).tries[caller.id]
                self._log.write(Spawn(frame=frame, task=task.id, reused=bool(task.writes)))
                self._watch(loop, task, _bound_arguments(call), call.func)
        return task

    def handle_error(self, original: Any, loop: PregelLoop, *args: Any, **kwargs: Any) -> Any:
        return self._watch_handler(loop, original(loop, *args, **kwargs))

    async def ahandle_error(self, original: Any, loop: PregelLoop, *args: Any, **kw: Any) -> Any:
        return self._watch_handler(loop, await original(loop, *args, **kw))

    def put_checkpoint(self, original: Any, loop: PregelLoop, metadata: Any) -> None:
        with self._log.guard("the start of a run"):
            self._run(loop)
        before = loop.checkpoint["id"]
        original(loop, metadata)
        with self._log.guard("a checkpoint"):
            if (reached := loop.checkpoint["id"]) != before:
                source = metadata["source"]
                state = _changes(loop) if source == "loop" else None
                self._log.write(
                    Checkpoint(run=self._run(loop).id, id=reached, source=source, state=state)
                )

    def leave(self, original: Any, loop: PregelLoop, kind: Any, error: Any, trace: Any) -> Any:
        try:
            return original(loop, kind, error, trace)
        finally:
            with self._log.guard("the end of a run"):
                end = frames.ending(self._run(loop).id, error)
                if error is None and loop.status != "done":
                    end.how = "interrupted"
                self._log.write(end)

    def update(self, original: Any, graph: Any, config: Any, supersteps: Any, **kw: Any) -> Any:
        return self._updated(config, supersteps, original(graph, config, supersteps, **kw))

    async def aupdate(
        self, original: Any, graph: Any, config: Any, supersteps: Any, **kw: Any
    ) -> Any:
        return self._updated(config, supersteps, await original(graph, config, supersteps, **kw))

    def _updated(self, config: Any, supersteps: Any, reached: Any) -> Any:
        with self._log.guard("an update_state"):
            given = [fields_of(update[0]) or {} for step in supersteps for update in step]
            where = reached["configurable"]
            update = Update(
                thread=valid(str(where["thread_id"])),
                id=where["checkpoint_id"],
                parent=config.get("configurable", {}).get("checkpoint_id"),
                nested=bool(where.get("checkpoint_ns")),
                state=sketch({name: value for one in given for name, value in one.items()}),
            )
            self._log.write(update)
        return reached

    def _run(self, loop: PregelLoop) -> _Run:
        """The loop's run, which is announced when it is first seen."""
        if loop not in self._runs:
            run = self._runs[loop] = _Run(self._log.new_id())
            given, frame = loop.config.get("configurable", {}), frames.current()
            is_fresh = loop.checkpoint_metadata.get("step") == _FRESH_STEP
            announcement = Run(
                id=run.id,
                frame=frame.id if frame else None,
                thread=None if given.get("thread_id") is None else valid(str(given["thread_id"])),
                start=None if is_fresh else loop.checkpoint["id"],
                saver=type(loop.checkpointer).__name__ if loop.checkpointer else None,
                addressed=bool(given.get("checkpoint_id") or given.get("checkpoint_map")),
            )
            self._log.write(announcement)
        return self._runs[loop]

    def _watch_handler(self, loop: PregelLoop, task: Any) -> Any:
        with self._log.guard("a node's error handler"):
            if task is not None:
                self._watch(loop, task, None)
        return task

    def _watch(self, loop: PregelLoop, task: Any, given: Any, function: Any = None) -> None:
        if isinstance(task.proc, _Watched):
            return
        run = self._run(loop)
        node = getattr(loop.nodes.get(task.name), "bound", None)
        function = function or getattr(node, "func", None) or getattr(node, "afunc", None)
        fact = Try(id="", run=run.id, task=task.id, node=valid(task.name))
        # A ToolNode's parallel calls are no fan-out of the app's, and its input is the whole state.
        if not hasattr(node, "tools_by_name") and task.name != START:
            fact.at = defined_at(function)
            fact.index = next((part for part in task.path[1:3] if type(part) is int), None)
            fact.input = None if fact.index is None else sketch(given)
        # The task is frozen, and the runner already holds on to it.
        object.__setattr__(task, "proc", _Watched(task.proc, self._log, loop, run, fact))


class _Watched:
    """A task's runnable. LangGraph invokes it once for each try."""

    def __init__(self, runnable: Any, log: Log, loop: PregelLoop, run: _Run, fact: Try) -> None:
        self._runnable = runnable
        self._log = log
        self._loop = loop
        self._run = run
        self._fact = fact

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runnable, name)

    def invoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._try():
            return self._runnable.invoke(*args, **kwargs)

    async def ainvoke(self, *args: Any, **kwargs: Any) -> Any:
        with self._try():
            return await self._runnable.ainvoke(*args, **kwargs)

    async def astream(self, *args: Any, **kwargs: Any) -> AsyncIterator[Any]:
        with self._try():
            async with aclosing(self._runnable.astream(*args, **kwargs)) as chunks:
                async for chunk in chunks:
                    yield chunk

    @contextmanager
    def _try(self) -> Iterator[None]:
        frame = Frame(self._log.new_id(), self._loop)
        with self._log.guard("a try of a node"):
            self._fact.id = self._run.tries[self._fact.task] = frame.id
            self._log.write(self._fact)
        with frames.inside(frame, self._log, partial(frames.ending, frame.id)):
            yield


def _bound_arguments(call: Any) -> dict[str, Any]:
    args, kwargs = call.input
    with suppress(TypeError, ValueError):
        return dict(inspect.signature(call.func).bind_partial(*args, **kwargs).arguments)
    return {**{str(position): value for position, value in enumerate(args)}, **kwargs}


def _changes(loop: PregelLoop) -> dict[str, Any] | None:
    """The small values that this step wrote: a policy may find a winner's name among them."""
    written = {
        name: loop.channels[name].get()
        for name in loop.updated_channels or ()
        if (name == END or not name.startswith(("__", "branch:", "join:")))
        and loop.channels[name].is_available()
    }
    written.update(fields_of(written.pop(END, None)) or {})  # what an @entrypoint returned
    return sketch(written) or None
