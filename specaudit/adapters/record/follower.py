"""Follows a record's facts in order, and fills in the transcript that they amount to."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from specaudit.adapters.common.repeats import Turn
from specaudit.adapters.common.tools import NO_RESULT, Ending, by_position
from specaudit.adapters.common.transcript import (
    MAX_NESTING,
    TOO_DEEP,
    Branch,
    Call,
    Place,
    Return,
    Transcript,
    Verbatim,
)
from specaudit.adapters.record import fates
from specaudit.adapters.record.forks import Forks
from specaudit.adapters.record.model import Frame, Invocation, Task
from specaudit.adapters.record.processes import Processes
from specaudit.adapters.record.state import Operation, add_accesses
from specaudit.adapters.record.timelines import Timelines
from specaudit.adapters.record.verdicts import Verdicts
from specaudit.adapters.record.winners import Winners
from specaudit.adapters.record.wire import Wire
from specaudit.journal.events import Note
from specaudit.recorder import facts
from specaudit.recorder.facts import End, Fact, RetryAttempt, ToolCall, Try
from specaudit.recorder.meaning import exchanges, kind_of

Facts = list[tuple[int, Fact]]  # each with its line


class _DanglingError(LookupError):
    """A fact speaks of a run or a frame that no earlier fact made."""


class _TooDeepError(ValueError):
    """Graphs, tasks and tools are nested past the limit."""


class Follower:
    """Reads the files of one history."""

    def __init__(self, transcript: Transcript, files: list[tuple[str, Facts]]) -> None:
        self.processes = Processes(transcript)
        self._transcript = transcript
        self._files = files
        self._timelines = Timelines(transcript)
        self._winners = Winners(transcript)
        self._forks = Forks(transcript)
        self._wire = Wire(transcript)
        every_fact = [fact for _, found in files for _, fact in found]
        self._exchanges = exchanges(every_fact)
        self._wrappers = set(_wrappers(every_fact, transcript))
        self._runs: dict[str, Invocation] = {}
        self._frames: dict[str, Frame] = {}
        self._calls: list[Frame] = []  # of tools, nodes with `node = true`, and requests
        self._calls_by_actor: defaultdict[str | None, list[Frame]] = defaultdict(list)
        self._hosts: set[Frame] = set()  # the calls that ran a graph
        self._attempts: list[RetryAttempt] = []
        self._store: list[Operation] = []
        self._turns: defaultdict[object, Turn] = defaultdict(lambda: Turn(exact=True))
        # In each scope, the calls that failed and that no successful equal call has followed.
        self._errors: defaultdict[object, dict[object, tuple[int, str]]] = defaultdict(dict)
        self._model_calls = self._running_tries = 0
        self._nodes: set[str] = set()
        self._file, self._line, self._order = "", 0, 0

    def follow(self) -> None:
        """Take in every fact, and then settle who won and what repeats."""
        processes = self.processes
        handlers: dict[type, Callable[[Any], object]] = {
            facts.Opened: lambda fact: processes.opened(fact, self._place(fact)),
            facts.Closed: processes.closed,
            facts.Gap: lambda fact: processes.gap(fact, self._place(fact)),
            facts.Actor: processes.actor,
            facts.Listener: processes.listener,
            facts.Child: self._reach_out,
            facts.Connection: self._reach_out,
            facts.Request: self._request,
            facts.Reply: self._reply,
            facts.Receipt: self._wire.note_receipt,
            facts.Run: self._run,
            facts.Checkpoint: self._checkpoint,
            facts.Update: self._update,
            facts.Spawn: self._spawn,
            facts.StoreAccess: self._store_access,
            Try: self._try,
            ToolCall: self._tool_call,
            RetryAttempt: self._attempt,
            facts.Raised: self._raised,
            End: self._end,
        }
        for file, found in self._files:
            self._file = file
            for self._line, fact in found:
                self._order += 1
                try:
                    handlers.get(type(fact), self._fork_fact)(fact)
                except _DanglingError:
                    self._transcript.complain(
                        self._place(fact),
                        "this belongs to a run whose start is not in the record: lines were lost, "
                        "or recording began inside a running graph",
                    )
                except _TooDeepError:
                    self._transcript.complain(self._place(fact), TOO_DEEP)
                    break
        self._finish()

    def _finish(self) -> None:
        transcript, calls = self._transcript, self._calls
        self._winners.decide(self._timelines.finish())
        self._forks.finish()
        tools = [frame for frame in calls if frame.exchange is None]
        out_of_sight = {f for _, frame in self.processes.unseen() for f in frame.in_its_try()}
        out_of_sight = {frame for frame in out_of_sight if frame.call}
        self._wire.excuse_tools(tools, out_of_sight, self._hosts)
        self._wire.class_tools(tools, every_one=self.processes.formats == {2})
        Verdicts(self.processes, calls, self._attempts).judge_all()
        fates.discard_lost_work(calls, transcript)
        self._wire.finish(tools, out_of_sight)
        fates.mark_resumable(calls)
        self._wire.draft_policy_lines(tools)
        add_accesses(self._store, tools, transcript)
        for line in self.processes.blind_spots():
            transcript.add_blind_spot(line)
        called = {frame.call.tool.name for frame in tools if frame.call}
        for node in sorted(self._nodes.intersection(transcript.policy.effects) - called):
            transcript.add_blind_spot(f"the node {node}, whose [effects] table lacks node = true")

    def note_that_it_ran(self) -> bool:
        """Add a line for a run that called nothing, if its record would have shown a call."""
        if 2 not in self.processes.formats or not (self._runs or self._frames):
            return False
        place = Place(self._file, 1, None, "the program")
        self._transcript.acts.append(
            Verbatim(place, None, Note(text="it ran, and changed nothing"))
        )
        return True

    def _run(self, fact: facts.Run) -> None:
        around = self._around(fact)
        self._hosts.update(around.in_its_try() if around.call else ())
        self._runs[fact.id] = self._timelines.begin(fact, around)

    def _checkpoint(self, fact: facts.Checkpoint) -> None:
        point = self._timelines.advance(self._invocation(fact.run), fact.id, fact.source)
        if point.awaiting or (point.step and point.step.fan_outs):
            origin = f"{point.thread.unit.name}, checkpoint {fact.id}"
            self._winners.reached(point, fact.state, self._place(fact, origin))

    def _update(self, fact: facts.Update) -> None:
        point = self._timelines.update(fact)
        origin = f"{point.thread.unit.name}, update_state, checkpoint {fact.id}"
        self._winners.reached(point, fact.state, self._place(fact, origin))

    def _spawn(self, fact: facts.Spawn) -> None:
        spawner = self._frame(fact.frame)
        if spawner.task is None:
            raise _DanglingError
        step = spawner.task.step
        if not fact.reused:
            step.spawned[fact.task] = spawner, spawner.memory.copy()
        elif (task := step.tasks.get(fact.task)) and task.latest and task.latest.succeeded:
            spawner.memory.absorb(task.latest.memory)

    def _try(self, fact: Try) -> None:
        run = self._invocation(fact.run)
        step = self._timelines.step(run)
        spawner, memory = step.spawned.get(fact.task, (None, run.point.memory))
        parent = spawner or run.caller
        task = step.tasks.get(fact.task)
        if task is None:
            candidate = parent.task.candidate if parent and parent.task else None
            task = Task(fact.task, fact.node, step, candidate, None, bool(spawner), fact.after)
            step.tasks[fact.task] = task
            self._nodes.add(fact.node)
            if fact.index is not None or self._transcript.policy.speculation:
                place = self._place(fact, task.origin, fact.at)
                self._winners.add_candidate(task, fact, place, spawner)
        elif task.latest is not None:
            task.latest.memory.discard()
            if fact.at is not None:
                self._transcript.survey.rerun_nodes[fact.node] = fact.at
        depth = parent.depth + 1 if parent else 0
        frame = Frame(fact, parent, memory.copy(), run.root, run, task, run.job, depth, is_try=True)
        self._frames[fact.id] = task.latest = frame
        task.tries += 1
        self._running_tries += 1
        if spawner:
            frame.begin_among_siblings()
        if self._transcript.tool(fact.node).entry.node:
            args = {} if fact.input is None else by_position([fact.input])
            frame.asked = None, fact.task if fact.index is not None else None
            self._call(frame, frame, fact, fact.node, args, frame.actor)

    def _tool_call(self, fact: ToolCall) -> None:
        parent = self._around(fact)
        frame = self._frames[fact.id] = parent.inner(fact)
        frame.begin_among_siblings()
        frame.is_rejected |= fact.rejected
        if fact.call_id:
            frame.asked = fact.message, fact.call_id
        elif parent.call is None:
            frame.asked = parent.asked
        if not parent.is_try and (caller := parent.tool_call):
            self._transcript.survey.callers.add(caller.tool.name)
        if (fact.tool, fact.at) in self._wrappers:
            return
        self._call(frame, parent, fact, fact.tool, fact.args, self._actor(fact, frame))
        if fact.adrift and not self._transcript.tool(fact.tool).is_pure:
            self._transcript.complain(
                self._place(fact),
                f"{fact.tool!r} ran on a worker thread that belongs to no task, so its repeats "
                "cannot be judged; hand the worker contextvars.copy_context().run with each job",
            )

    def _attempt(self, fact: RetryAttempt) -> None:
        parent = self._around(fact)
        frame = self._frames[fact.id] = parent.inner(fact)
        if parent.call is None:
            frame.asked = parent.asked
        self._attempts.append(fact)

    def _call(
        self,
        frame: Frame,
        caller: Frame,
        fact: Try | ToolCall,
        name: str,
        args: dict[str, Any],
        actor: Branch | None,
    ) -> None:
        message, call_id = frame.asked
        ids = {"call_id": call_id}
        if (task := frame.task) is not None:
            start = task.step.start
            ids["thread_id"], ids["checkpoint_id"] = start.thread.id, start.id
            ids["task_id"], ids["node"] = task.id, task.node
        place = self._place(fact, frame.origin, fact.at)
        call = frame.call = self._transcript.call(place, actor, name, args, ids)
        caller.memory.number(call, self._turn(frame, message) if call_id else None, call_id)
        if frame is not caller:
            frame.memory = caller.memory.inside(call)
        self._transcript.acts.append(call)
        self._begin_call(frame)

    def _begin_call(self, frame: Frame) -> None:
        self._calls.append(frame)
        if isinstance(frame.fact, facts.AnyCall):
            self._calls_by_actor[frame.fact.actor].append(frame)
        frame.model_calls = self._model_calls
        if self._errors and (errors := self._errors.get(frame.scope)):
            frame.error = next(reversed(errors.values()))

    def _end_call(self, frame: Frame, call: Call, name: object, *, has_failed: bool) -> None:
        if has_failed:
            self._errors[frame.scope].pop(name, None)
            self._errors[frame.scope][name] = self._order, call.tool.name
        elif self._errors and (errors := self._errors.get(frame.scope)):
            errors.pop(name, None)

    def _turn(self, frame: Frame, message: str | None) -> Turn | None:
        """The calls that a model asked for together with this one."""
        task, run = frame.task, frame.run
        if task is None or run is None:
            return None
        if message is not None:
            graph = run.caller and run.caller.task
            return self._turns[task.step.start.thread, graph, message]
        return task.step.turns.setdefault(task.candidate, Turn())

    def _request(self, fact: facts.Request) -> None:
        parent = self._around(fact)
        frame = self._frames[fact.id] = parent.inner(fact)
        exchange = frame.exchange = self._exchanges[fact.id]
        origin = frame.origin
        if parent.fact and (tool := parent.tool_call):
            origin += f", tool {tool.tool.name}"
        place = self._place(fact, origin, fact.at)
        call = frame.call = self._wire.request(frame, exchange, place, self._actor(fact, frame))
        if call.tool.matters:
            parent.memory.number(call)
            if self._running_tries and not frame.task and self.processes.is_thread(fact.actor):
                self._transcript.add_blind_spot(
                    f"which node, if any, sent {call.tool.name}: its thread belongs to none"
                )
            self._begin_call(frame)
        elif fact.method == "POST" and kind_of(fact) == "model":
            self._model_calls += 1

    def _reply(self, fact: facts.Reply) -> None:
        frame = self._frame(fact.of)
        if not (frame.exchange and frame.parent and (call := frame.call)):
            raise _DanglingError
        if call.tool.matters and frame.succeeded and not fact.hidden:
            frame.parent.memory.settle(call)
        if self._wire.is_shown(call):
            self._transcript.acts.append(Return(self._place(fact, call.place.origin), call))
        request = frame.exchange.request
        has_failed = fact.status is None or fact.status == 429 or fact.status >= 500
        name = request.effect, request.url, request.masked
        self._end_call(frame, call, name, has_failed=has_failed)

    def _raised(self, fact: facts.Raised) -> None:
        """Mark the calls that a function had made before it raised."""
        first = self._frames.get(fact.since)
        if first is None or not isinstance(first.fact, facts.AnyCall):
            return
        calls, since = self._calls_by_actor[first.fact.actor], first.fact.ts or 0
        while calls and calls[-1].fact and (calls[-1].fact.ts or 0) >= since:
            calls.pop().is_unwound = True

    def _reach_out(self, fact: facts.Child | facts.Connection) -> None:
        self.processes.reached_out(fact, self._around(fact))

    def _end(self, fact: End) -> None:
        if fact.of not in self._frames:
            if fact.of in self._runs:
                self._end_run(self._runs[fact.of], fact)
            elif not self._forks.take(fact, self._place(fact, "the program"), None):
                raise _DanglingError
            return
        frame = self._frame(fact.of)
        frame.end = fact
        self._running_tries -= frame.is_try
        holder = frame.parent if not frame.is_try and frame.parent else frame
        if frame.wave and frame.parent:
            frame.parent.running -= 1
        if (call := frame.call) is not None:
            result = NO_RESULT if frame.is_try else fact.result
            place = self._place(fact, call.place.origin, call.place.at)
            self._transcript.end(call, place, Ending(fact.how, result, fact.errors, fact.unsent))
            self._wire.tool_ended(frame, call)
            holder.memory.settle(call)
            if self._errors or fact.how == "raised":
                self._end_call(frame, call, call.call_key, has_failed=fact.how == "raised")
            if fact.handoff and frame.task:
                frame.task.step.handoff = call.tool.name
        if fact.how == "returned":
            self._hand_back(frame, fact)
            return
        frame.memory.discard()
        if not frame.is_try:
            holder.culprit = frame if frame.call else frame.culprit
        elif frame.task and fact.how == "raised":
            frame.task.step.failed = frame.task.node
            if frame.job and (frame.parent is None or frame.job.failed is None):
                frame.job.failed = frame.task.node

    def _hand_back(self, frame: Frame, fact: End) -> None:
        """A result reaches its caller. A node's instead waits for the next checkpoint."""
        task = frame.task
        if frame.is_try and task and task.fan_out and task.candidate:
            task.fan_out.completed(self._place(fact, task.origin), task.candidate)
        if frame.parent and (not frame.is_try or (task and task.is_spawned)):
            frame.parent.memory.absorb(frame.memory)
            frame.parent.awaiting += frame.awaiting

    def _end_run(self, run: Invocation, fact: End) -> None:
        caller, point = run.caller, run.point
        if caller is None or caller.run is None:
            self._timelines.end(run, fact)
            if fact.how == "returned":
                self._winners.ended(run, self._place(fact, point.thread.unit.name))
        if caller is None or fact.how != "returned":
            return
        caller.awaiting += self._winners.undecided(point)
        for frame in run.step.finished() if run.step else ():  # it left by Command.PARENT
            caller.memory.absorb(frame.memory)
        while point.parent is not None and point.source != "input":
            caller.memory.absorb(point.memory)
            point = point.parent

    def _store_access(self, fact: facts.StoreAccess) -> None:
        frame = self._around(fact)
        place = self._place(fact, frame.origin, fact.at)
        self._store.append(Operation(fact, place, frame, self._forks.actor(fact, frame.actor)))

    def _fork_fact(
        self, fact: facts.ForkBlock | facts.BranchBlock | facts.Keep | facts.FileAccess
    ) -> None:
        frame = self._around(fact)
        self._forks.take(fact, self._place(fact, frame.origin, fact.at), frame.actor)

    def _actor(self, fact: facts.Act, frame: Frame) -> Branch:
        return self._forks.actor(fact, frame.actor) or frame.root.branch

    def _place(self, fact: facts.Line, origin: str = "", at: str | None = None) -> Place:
        return Place(self._file, self._line, fact.ts, origin, at, self._order)

    def _around(self, fact: facts.Act) -> Frame:
        """The frame that an act lies in.

        A test or a served request is a fresh start, even if a retry loop is open around it.
        """
        frame = self._frame(fact.frame) if fact.frame else None
        if frame is not None and frame.task is not None:
            return frame
        root = self.processes.root_of(fact.actor)
        return frame if frame is not None and frame.root is root.root else root

    def _frame(self, id: str) -> Frame:
        if (frame := self._frames.get(id)) is None:
            raise _DanglingError
        if frame.depth > MAX_NESTING:
            raise _TooDeepError
        return frame

    def _invocation(self, id: str) -> Invocation:
        if id not in self._runs:
            raise _DanglingError
        return self._runs[id]


def _wrappers(found: Iterable[Fact], transcript: Transcript) -> Iterator[tuple[str, str | None]]:
    """The name and source line of each tool that only hands on to one of the same effect."""
    calls: dict[str | None, ToolCall] = {}  # by the id of the call, or of an attempt inside it
    for fact in found:
        if type(fact) is ToolCall:
            calls[fact.id], outer = fact, calls.get(fact.frame)
            if outer is None or (outer.tool, outer.at) == (fact.tool, fact.at):
                continue
            if transcript.tool(outer.tool).effect == transcript.tool(fact.tool).effect:
                yield outer.tool, outer.at
        elif type(fact) is RetryAttempt and fact.frame in calls:
            calls[fact.id] = calls[fact.frame]
