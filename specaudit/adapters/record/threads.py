"""Follows a record's facts, and lays the transcript of calls that they amount to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.tools import NO_RESULT, Ending, by_position
from specaudit.adapters.common.transcript import MAX_NESTING, TOO_DEEP, Place, Transcript
from specaudit.adapters.record.causes import explain
from specaudit.adapters.record.model import Frame, Invocation, Task
from specaudit.adapters.record.store import Operation, accesses
from specaudit.adapters.record.timelines import Timelines
from specaudit.adapters.record.winners import Winners
from specaudit.recorder.facts import (
    Attempt,
    Checkpoint,
    End,
    Fact,
    Run,
    Spawn,
    StoreAccess,
    ToolCall,
    Try,
    Update,
)


class _DanglingError(LookupError):
    """A fact speaks of a run or a frame that no earlier fact made."""


class _TooDeepError(ValueError):
    """Graphs, tasks and tools are nested past the limit."""


class Threads:
    """Every thread of one history."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._timelines = Timelines(transcript)
        self._winners = Winners(transcript)
        self._store: list[Operation] = []
        self._runs: dict[str, Invocation] = {}
        self._frames: dict[str, Frame] = {}
        self._calls: list[Frame] = []
        self._outside = Frame(None, Memory(), None, None)  # the app, outside any graph
        self._turns: defaultdict[object, Turn] = defaultdict(lambda: Turn(exact=True))
        self._nodes: set[str] = set()
        self._wrappers: set[tuple[str, str | None]] = set()
        self._here = Place("", 0, None, "")

    def follow(self, file: str, facts: Sequence[tuple[int, Fact]]) -> None:
        """Take in one file's facts."""
        self._wrappers.update(_wrappers((fact for _, fact in facts), self._transcript))
        handlers: dict[type, Callable[[Any], None]] = {
            Run: self._run,
            Checkpoint: self._checkpoint,
            Update: self._update,
            Spawn: self._spawn,
            Try: self._try,
            ToolCall: self._tool_call,
            Attempt: self._attempt,
            End: self._end,
            StoreAccess: self._store_access,
        }
        for line, fact in facts:
            self._here = Place(file, line, fact.ts, "", order=self._here.order + 1)
            try:
                handlers.get(type(fact), id)(fact)
            except _DanglingError:
                self._transcript.complain(
                    self._here,
                    "this belongs to a run whose start is not in the record: lines were lost, "
                    "or recording began inside a running graph",
                )
            except _TooDeepError:
                self._transcript.complain(self._here, TOO_DEEP)
                return

    def finish(self) -> None:
        """Now that each thread's newest checkpoint is known, settle who won and what repeats."""
        kept = self._timelines.finish()
        self._winners.decide(kept)
        self._transcript.acts += accesses(self._store)
        called = {frame.call.tool.name for frame in self._calls if frame.call}
        for node in sorted(self._nodes.intersection(self._transcript.policy.effects) - called):
            self._transcript.add_blind_spot(
                f"the node {node}, whose [effects] table lacks node = true"
            )
        explain(self._calls)

    def _run(self, fact: Run) -> None:
        caller = self._frame(fact.frame) if fact.frame else None
        self._runs[fact.id] = self._timelines.begin(fact, caller)

    def _checkpoint(self, fact: Checkpoint) -> None:
        point = self._timelines.advance(self._invocation(fact.run), fact.id, fact.source)
        origin = f"{point.thread.unit.name}, checkpoint {fact.id}"
        self._winners.reached(point, fact.state, self._here._replace(origin=origin))

    def _update(self, fact: Update) -> None:
        point = self._timelines.update(fact)
        origin = f"{point.thread.unit.name}, update_state, checkpoint {fact.id}"
        self._winners.reached(point, fact.state, self._here._replace(origin=origin))

    def _spawn(self, fact: Spawn) -> None:
        spawner = self._frame(fact.frame)
        if spawner.task is None:
            raise _DanglingError
        edge = spawner.task.edge
        if not fact.reused:
            edge.spawned[fact.task] = spawner, spawner.memory.copy()
        elif (task := edge.tasks.get(fact.task)) and task.latest and task.latest.succeeded:
            spawner.memory.absorb(task.latest.memory)

    def _try(self, fact: Try) -> None:
        run = self._invocation(fact.run)
        edge = self._timelines.edge(run)
        spawner, memory = edge.spawned.get(fact.task, (None, run.point.memory))
        parent = spawner or run.caller
        task = edge.tasks.get(fact.task)
        if task is None:
            candidate = parent.task.candidate if parent and parent.task else None
            task = Task(fact.task, fact.node, edge, candidate, is_spawned=spawner is not None)
            edge.tasks[fact.task] = task
            self._nodes.add(fact.node)
            self._winners.add_candidate(task, fact, self._place(task, fact.at), spawner)
        elif task.latest is not None:
            task.latest.memory.discard()
            if fact.at is not None:
                self._transcript.survey.rerun_nodes[fact.node] = fact.at
        frame = Frame(parent, memory.copy(), run, task, is_try=True)
        self._frames[fact.id] = task.latest = frame
        if self._transcript.tool(fact.node).entry.node:
            args = {} if fact.input is None else by_position([fact.input])
            own_id = fact.task if fact.index is not None else None
            self._call(frame, frame, fact.node, args, fact.at, (None, own_id))

    def _tool_call(self, fact: ToolCall) -> None:
        parent = self._frame(fact.frame) if fact.frame else self._outside
        frame = self._frames[fact.id] = parent.inner()
        asked = (fact.message, fact.call_id) if fact.call_id else parent.asked
        if caller := parent.tool_call:
            self._transcript.survey.callers.add(caller.tool.name)
        if (fact.tool, fact.at) in self._wrappers:
            frame.asked = asked
            return
        self._call(frame, parent, fact.tool, fact.args, fact.at, asked)
        if fact.adrift and not self._transcript.tool(fact.tool).is_pure:
            self._transcript.complain(
                self._here,
                f"{fact.tool!r} ran on a worker thread that belongs to no task, so its repeats "
                "cannot be judged; hand the worker contextvars.copy_context().run with each job",
            )

    def _attempt(self, fact: Attempt) -> None:
        parent = self._frame(fact.frame)
        frame = self._frames[fact.id] = parent.inner()
        frame.asked = parent.asked

    def _call(
        self,
        frame: Frame,
        caller: Frame,
        name: str,
        args: dict[str, Any],
        at: str | None,
        asked: tuple[str | None, str | None],
    ) -> None:
        message, call_id = asked
        task = frame.task
        ids = {"call_id": call_id}
        if task is not None:
            thread, checkpoint = task.edge.start.thread.id, task.edge.start.id
            ids |= {"thread_id": thread, "checkpoint_id": checkpoint}
            ids |= {"task_id": task.id, "node": task.node}
        call = frame.call = self._transcript.call(
            self._place(task, at), frame.actor, name, args, ids
        )
        caller.memory.number(call, self._turn(frame, message) if call_id else None, call_id)
        if frame is not caller:
            frame.memory = caller.memory.inside(call)
        self._transcript.acts.append(call)
        self._calls.append(frame)

    def _turn(self, frame: Frame, message: str | None) -> Turn | None:
        task, run = frame.task, frame.run
        if task is None or run is None:
            return None
        if message is not None:
            graph = run.caller and run.caller.task
            return self._turns[task.edge.start.thread, graph, message]
        return task.edge.turns.setdefault(task.candidate, Turn())

    def _end(self, fact: End) -> None:
        if fact.of in self._runs:
            self._end_run(self._runs[fact.of], fact)
            return
        frame = self._frame(fact.of)
        result = NO_RESULT if frame.is_try else fact.result
        frame.ending = Ending(fact.how, result, fact.errors, fact.unsent)
        holder = frame.parent if not frame.is_try and frame.parent else frame
        if frame.call is not None:
            place = self._place(frame.task, frame.call.place.at)
            self._transcript.end(frame.call, place, frame.ending)
            holder.memory.settle(frame.call)
        if frame.succeeded:
            self._hand_back(frame)
            return
        frame.memory.discard()
        if not frame.is_try:
            holder.culprit = frame if frame.call else frame.culprit
        elif frame.task and fact.how == "raised":
            frame.task.edge.failed = frame.task.node

    def _hand_back(self, frame: Frame) -> None:
        """A result reaches its caller. A node's instead waits for the next checkpoint."""
        task = frame.task
        if frame.is_try and task and task.fan_out and task.candidate:
            task.fan_out.completed(self._place(task, None), task.candidate)
        if frame.parent and (not frame.is_try or (task and task.is_spawned)):
            frame.parent.memory.absorb(frame.memory)
            frame.parent.awaiting += frame.awaiting

    def _end_run(self, run: Invocation, fact: End) -> None:
        caller, point = run.caller, run.point
        if caller is None or caller.run is None:
            point.thread.unfinished -= 1
            if fact.how == "returned":
                self._winners.ended(run, self._here._replace(origin=point.thread.unit.name))
        if caller is None or fact.how != "returned":
            return
        caller.awaiting += self._winners.undecided(point)
        for frame in run.edge.finished() if run.edge else ():  # it left by Command.PARENT
            caller.memory.absorb(frame.memory)
        while point.parent is not None and point.source != "input":
            caller.memory.absorb(point.memory)
            point = point.parent

    def _store_access(self, fact: StoreAccess) -> None:
        frame = self._frame(fact.frame) if fact.frame else self._outside
        self._store.append((fact, self._place(frame.task, fact.at), frame.actor))

    def _place(self, task: Task | None, at: str | None) -> Place:
        if task is None:
            return self._here._replace(origin="outside any graph", at=at)
        start = task.edge.start
        origin = f"{start.thread.unit.name}, checkpoint {start.id}, node {task.node}"
        return self._here._replace(origin=origin, at=at)

    def _frame(self, id: str) -> Frame:
        if id not in self._frames:
            raise _DanglingError
        if self._frames[id].depth > MAX_NESTING:
            raise _TooDeepError
        return self._frames[id]

    def _invocation(self, id: str) -> Invocation:
        if id not in self._runs:
            raise _DanglingError
        return self._runs[id]


def _wrappers(facts: Iterable[Fact], transcript: Transcript) -> Iterator[tuple[str, str | None]]:
    """The name and source line of each tool that only hands on to one of the same effect."""
    calls: dict[str | None, ToolCall] = {}  # by the id of the call, or of an attempt inside it
    for fact in facts:
        if isinstance(fact, Attempt) and fact.frame in calls:
            calls[fact.id] = calls[fact.frame]
        elif isinstance(fact, ToolCall):
            calls[fact.id], outer = fact, calls.get(fact.frame)
            if outer is None or (outer.tool, outer.at) == (fact.tool, fact.at):
                continue
            if transcript.tool(outer.tool).effect == transcript.tool(fact.tool).effect:
                yield outer.tool, outer.at
