"""Records runs, checkpoints and tries, from inside LangGraph's loop.

The loop is tapped, and not the checkpointer, because a checkpointer hears of a step late, in the
background, and under `durability="exit"` never.
"""

import inspect
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableWithFallbacks
from langgraph.constants import END, START
from langgraph.pregel import Pregel
from langgraph.pregel._loop import AsyncPregelLoop, PregelLoop, SyncPregelLoop
from langgraph.pregel._retry import _should_retry_on
from langgraph.types import Command, Send

from specaudit.recorder import actors, seam
from specaudit.recorder.actors import LiveFrame
from specaudit.recorder.facts import Checkpoint, Run, Spawn, Try, Update
from specaudit.recorder.langgraph.sketch import sketch
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches
from specaudit.recorder.source import defined_at
from specaudit.redact import comparable, encodable, fields_of, keyed_digest

_SEND = "__pregel_send"  # in a node's config: the function that writes to the state
_FRESH_STEP = -2  # the step of the empty checkpoint that a new thread starts from


@dataclass
class _Run:
    id: str
    tries: dict[str, str] = field(default_factory=dict)  # the latest of each task of this step


def tap(patches: Patches, _: ModuleType) -> None:
    """Tap every graph."""
    taps = _LoopTaps()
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
    def __init__(self) -> None:
        self._runs: WeakKeyDictionary[PregelLoop, _Run] = WeakKeyDictionary()

    def tick(self, original: Any, loop: PregelLoop, *args: Any, **kwargs: Any) -> Any:
        before = list(getattr(loop, "tasks", {}).values())
        goes_on = original(loop, *args, **kwargs)
        with log.guard("a step of a graph"):
            self._run(loop).tries.clear()
            writers = _writers(before)
            for task in loop.tasks.values() if goes_on else ():
                leading = (writers.get(name, ()) for name in (*task.triggers, task.name))
                self._watch(loop, task, task.input, after=tuple(sorted(set().union(*leading))))
        return goes_on

    def accept_push(
        self, original: Any, loop: PregelLoop, caller: Any, index: int, call: Any = None
    ) -> Any:
        task = original(loop, caller, index, call)
        with log.guard("a call of a @task"):
            if task is not None:
                frame = self._run(loop).tries[caller.id]
                log.write(Spawn(frame=frame, task=task.id, reused=bool(task.writes)))
                self._watch(loop, task, _bound_arguments(call), call.func)
        return task

    def handle_error(self, original: Any, loop: PregelLoop, *args: Any, **kwargs: Any) -> Any:
        return self._watch_handler(loop, original(loop, *args, **kwargs))

    async def ahandle_error(self, original: Any, loop: PregelLoop, *args: Any, **kw: Any) -> Any:
        return self._watch_handler(loop, await original(loop, *args, **kw))

    def put_checkpoint(self, original: Any, loop: PregelLoop, metadata: Any) -> None:
        with log.guard("the start of a run"):
            self._run(loop)
        before = loop.checkpoint["id"]
        original(loop, metadata)
        with log.guard("a checkpoint"):
            if (reached := loop.checkpoint["id"]) != before:
                source = metadata["source"]
                state = _changes(loop) if source == "loop" else None
                log.write(
                    Checkpoint(run=self._run(loop).id, id=reached, source=source, state=state)
                )

    def leave(self, original: Any, loop: PregelLoop, kind: Any, error: Any, trace: Any) -> Any:
        try:
            return original(loop, kind, error, trace)
        finally:
            with log.guard("the end of a run"):
                end = actors.ending(self._run(loop).id, error)
                if error is None and loop.status != "done":
                    end.how = "interrupted"
                log.write(end)

    def update(self, original: Any, graph: Any, config: Any, supersteps: Any, **kw: Any) -> Any:
        return self._updated(config, supersteps, original(graph, config, supersteps, **kw))

    async def aupdate(
        self, original: Any, graph: Any, config: Any, supersteps: Any, **kw: Any
    ) -> Any:
        return self._updated(config, supersteps, await original(graph, config, supersteps, **kw))

    def _updated(self, config: Any, supersteps: Any, reached: Any) -> Any:
        with log.guard("an update_state"):
            given = [fields_of(update[0]) or {} for step in supersteps for update in step]
            where = reached["configurable"]
            update = Update(
                thread=encodable(str(where["thread_id"])),
                id=where["checkpoint_id"],
                parent=config.get("configurable", {}).get("checkpoint_id"),
                nested=bool(where.get("checkpoint_ns")),
                state=sketch({name: value for one in given for name, value in one.items()}),
            )
            log.write(update)
        return reached

    def _run(self, loop: PregelLoop) -> _Run:
        """The loop's run, which is announced when it is first seen."""
        if loop not in self._runs:
            run = self._runs[loop] = _Run(log.new_id())
            given = loop.config.get("configurable", {})
            is_fresh = loop.checkpoint_metadata.get("step") == _FRESH_STEP
            announcement = Run(
                id=run.id,
                thread=None
                if given.get("thread_id") is None
                else encodable(str(given["thread_id"])),
                start=None if is_fresh else loop.checkpoint["id"],
                saver=type(loop.checkpointer).__name__ if loop.checkpointer else None,
                addressed=bool(given.get("checkpoint_id") or given.get("checkpoint_map")),
                graph=log.digest(" ".join(loop.nodes))[-8:],
                input=None if loop.is_nested else _input_digest(loop.input),
            )
            log.write(actors.stamp(announcement))
        return self._runs[loop]

    def _watch_handler(self, loop: PregelLoop, task: Any) -> Any:
        with log.guard("a node's error handler"):
            if task is not None:
                self._watch(loop, task, None)
        return task

    def _watch(
        self,
        loop: PregelLoop,
        task: Any,
        given: Any,
        function: Any = None,
        after: tuple[str, ...] = (),
    ) -> None:
        if isinstance(task.proc, _Watched):
            return
        run = self._run(loop)
        node = getattr(loop.nodes.get(task.name), "bound", None)
        while isinstance(node, RunnableWithFallbacks):
            node = node.runnable
        # Not `getattr`: a runnable that wraps another may do anything in its `__getattr__`.
        parts = getattr(node, "__dict__", {})
        function = function or parts.get("func") or parts.get("afunc")
        fact = Try(id="", run=run.id, task=task.id, node=encodable(task.name), after=after)
        fact.retries = _retries(task.retry_policy or loop.retry_policy)
        # A ToolNode's parallel calls are no fan-out of the app's, and its input is the whole state.
        if inspect.getattr_static(node, "tools_by_name", None) is None and task.name != START:
            fact.at = defined_at(function)
            fact.index = next((part for part in task.path[1:3] if type(part) is int), None)
            fact.input = None if fact.index is None else sketch(given)
        given_to_node = task.config["configurable"]
        given_to_node[_SEND] = partial(_send, given_to_node[_SEND])
        # The task is frozen, and the runner already holds on to it.
        object.__setattr__(task, "proc", _Watched(task.proc, loop, run, fact))


class _Watched:
    """A task's runnable. LangGraph invokes it once for each try."""

    def __init__(self, runnable: Any, loop: PregelLoop, run: _Run, fact: Try) -> None:
        self._runnable = runnable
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
        frame = LiveFrame(log.new_id(), loop=self._loop)
        with log.guard("a try of a node"):
            self._fact.id = self._run.tries[self._fact.task] = frame.id
            log.write(self._fact)
        with actors.in_frame(frame):
            try:
                yield
            finally:
                if fault := seam.offer(self._fact):
                    fault.strike(seam.PLAIN_ERRORS)


def _send(original: Any, writes: Any) -> Any:
    if isinstance(frame := actors.frames.get(), LiveFrame):
        frame.wrote_state = True
    return original(writes)


def _writers(tasks: list[Any]) -> dict[str, set[str]]:
    """The nodes that wrote to each channel that triggers a node, or sent to each node."""
    writers: dict[str, set[str]] = {}
    for task in tasks:
        for channel, value in task.writes:
            if isinstance(value, Send) or channel.startswith(("branch:", "join:")):
                name = value.node if isinstance(value, Send) else channel
                writers.setdefault(name, set()).add(encodable(task.name))
    return writers


def _retries(policies: Any) -> bool:
    # A policy's `retry_on` is the program's code, which only `provoke` may call.
    if policies and seam.injector:
        return any(_should_retry_on(policy, ConnectionResetError()) for policy in policies)
    return bool(policies)


def _input_digest(given: Any) -> str | None:
    if given is None or (isinstance(given, Command) and given.resume is not None):
        return None
    with suppress(Exception):  # any object can be an input
        return keyed_digest(comparable(given))
    return None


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
