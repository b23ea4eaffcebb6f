"""Records runs, checkpoints and tries, from inside LangGraph's loop.

The loop is tapped, and not the checkpointer, because a checkpointer hears of a step late, in the
background, and under `durability="exit"` never.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from langchain_core.runnables import RunnableWithFallbacks
from langgraph.constants import END, START
from langgraph.pregel._loop import PregelLoop
from langgraph.pregel._retry import _should_retry_on
from langgraph.types import Command, Send

from specaudit.recorder import actors, seam
from specaudit.recorder.actors import LiveFrame
from specaudit.recorder.facts import Checkpoint, Run, Spawn, Try, Update
from specaudit.recorder.langgraph.sketch import sketch
from specaudit.recorder.log import kept, log
from specaudit.recorder.patches import Patches
from specaudit.recorder.source import defined_at
from specaudit.recorder.taps import after, around, on_import
from specaudit.recorder.taps.retries import WatchedRunnable
from specaudit.redact import comparable, encodable, fields_of, keyed_digest

_SEND = "__pregel_send"  # in a node's config: the function that writes to the state
_FRESH_STEP = -2  # the step of the empty checkpoint that a new thread starts from


@dataclass
class _Run:
    id: str
    tries: dict[str, str] = field(default_factory=dict)  # the latest of each task of this step


_runs: WeakKeyDictionary[PregelLoop, _Run] = WeakKeyDictionary()


@on_import("langgraph.pregel")
def _forget_runs(patches: Patches, _: ModuleType) -> None:
    """A graph that runs on into the next recording is announced there again."""
    patches.callback(_runs.clear)


@around("langgraph.pregel:_loop.PregelLoop.tick")
def _tick(original: Any, loop: PregelLoop, *args: Any, **kwargs: Any) -> Any:
    before = list(getattr(loop, "tasks", {}).values())
    goes_on = original(loop, *args, **kwargs)
    with log.guard("a step of a graph"):
        _run(loop).tries.clear()
        writers = _writers(before)
        for task in loop.tasks.values() if goes_on else ():
            leading = (writers.get(name, ()) for name in (*task.triggers, task.name))
            _watch(loop, task, task.input, after=tuple(sorted(set().union(*leading))))
    return goes_on


@after("langgraph.pregel:_loop.PregelLoop.accept_push")
@log.guard("a call of a @task")
def _spawned(task: Any, loop: PregelLoop, caller: Any, _: int, call: Any = None) -> None:
    if task is not None:
        log.write(Spawn(frame=_run(loop).tries[caller.id], task=task.id, reused=bool(task.writes)))
        _watch(loop, task, _bound_arguments(call), call.func)


@after("langgraph.pregel:_loop.SyncPregelLoop.schedule_error_handler", optional=True)
@after("langgraph.pregel:_loop.AsyncPregelLoop.aschedule_error_handler", optional=True)
@log.guard("a node's error handler")
def _scheduled_handler(task: Any, loop: PregelLoop, /, *_: Any, **__: Any) -> None:
    if task is not None:
        _watch(loop, task, None)


@around("langgraph.pregel:_loop.PregelLoop._put_checkpoint")
def _put_checkpoint(original: Any, loop: PregelLoop, metadata: Any) -> None:
    with log.guard("the start of a run"):
        _run(loop)
    before = loop.checkpoint["id"]
    original(loop, metadata)
    with log.guard("a checkpoint"):
        if (reached := loop.checkpoint["id"]) != before:
            source = metadata["source"]
            state = _changes(loop) if source == "loop" else None
            log.write(Checkpoint(run=_run(loop).id, id=reached, source=source, state=state))


@around("langgraph.pregel:_loop.PregelLoop._suppress_interrupt")
def _leave(original: Any, loop: PregelLoop, kind: Any, error: Any, trace: Any) -> Any:
    try:
        return original(loop, kind, error, trace)
    finally:
        with log.guard("the end of a run"):
            end = actors.ending(_run(loop).id, error)
            if error is None and loop.status != "done":
                end.how = "interrupted"
            log.write(end)


@after("langgraph.pregel:Pregel.bulk_update_state", "langgraph.pregel:Pregel.abulk_update_state")
@log.guard("an update_state")
def _updated(reached: Any, _: Any, /, config: Any, supersteps: Any, **__: Any) -> None:
    given = [fields_of(update[0]) or {} for step in supersteps for update in step]
    where = reached["configurable"]
    update = Update(
        thread=kept(where["thread_id"]),
        id=where["checkpoint_id"],
        parent=config.get("configurable", {}).get("checkpoint_id"),
        nested=bool(where.get("checkpoint_ns")),
        state=sketch({name: value for one in given for name, value in one.items()}),
    )
    log.write(update)


def _run(loop: PregelLoop) -> _Run:
    """The loop's run, which is announced when it is first seen."""
    if loop not in _runs:
        run = _runs[loop] = _Run(log.new_id())
        given = loop.config.get("configurable", {})
        is_fresh = loop.checkpoint_metadata.get("step") == _FRESH_STEP
        announcement = Run(
            id=run.id,
            thread=None if given.get("thread_id") is None else kept(given["thread_id"]),
            start=None if is_fresh else loop.checkpoint["id"],
            saver=type(loop.checkpointer).__name__ if loop.checkpointer else None,
            addressed=bool(given.get("checkpoint_id") or given.get("checkpoint_map")),
            graph=keyed_digest(" ".join(loop.nodes))[-8:],
            input=None if loop.is_nested else _input_digest(loop.input),
        )
        log.write(actors.stamp(announcement))
    return _runs[loop]


def _watch(
    loop: PregelLoop, task: Any, given: Any, function: Any = None, after: tuple[str, ...] = ()
) -> None:
    """Have each try of a task recorded. LangGraph invokes its runnable once for each."""
    if isinstance(task.proc, WatchedRunnable):
        return
    run = _run(loop)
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
    object.__setattr__(task, "proc", WatchedRunnable(task.proc, partial(_try, loop, run, fact)))


@contextmanager
def _try(loop: PregelLoop, run: _Run, fact: Try) -> Iterator[None]:
    frame = LiveFrame(log.new_id(), loop=loop)
    fact.id = run.tries[fact.task] = frame.id
    log.write(fact)
    with actors.in_frame(frame):
        try:
            yield
        finally:
            if fault := seam.offer(fact):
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
