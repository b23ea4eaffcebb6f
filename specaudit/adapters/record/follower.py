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
    Place,
    Return,
    Transcript,
)
from specaudit.adapters.record import classes, fates, state, verdicts
from specaudit.adapters.record.forks import Forks
from specaudit.adapters.record.graphs import Graphs
from specaudit.adapters.record.model import DanglingError, Facts, Frame, RecordedCall
from specaudit.adapters.record.processes import Processes
from specaudit.adapters.record.wire import Wire
from specaudit.recorder import facts
from specaudit.recorder.facts import AnyCall, End, Fact, RetryAttempt, ToolCall, Try
from specaudit.recorder.meaning import exchanges, kind_of

_DANGLING = (
    "this belongs to a run whose start is not in the record: lines were lost, "
    "or recording began inside a running graph"
)


class _TooDeepError(ValueError):
    """Graphs, tasks and tools are nested past the limit."""


class Follower:
    """Reads the files of one history. Each fact's handler is given the fact and its place."""

    def __init__(self, transcript: Transcript, files: list[tuple[str, Facts]]) -> None:
        self._transcript = transcript
        self._files = files
        self._processes = Processes(transcript)
        self._graphs = Graphs(transcript)
        self._forks = Forks(transcript)
        self._wire = Wire(transcript)
        self._store = state.Store()
        every_fact = [fact for _, found in files for _, fact in found]
        self._exchanges = exchanges(every_fact)
        self._wrappers = set(_wrappers(every_fact, transcript))
        self._frames: dict[str, Frame] = {}
        self._calls: dict[str, RecordedCall] = {}  # by id, in the order in which they began
        self._by_actor: defaultdict[str | None, list[RecordedCall]] = defaultdict(list)
        self._turns: defaultdict[object, Turn] = defaultdict(lambda: Turn(exact=True))
        # In each scope, the calls that failed and that no successful equal call has followed.
        self._errors: defaultdict[object, dict[object, tuple[int, str]]] = defaultdict(dict)
        self._model_calls = self._running_tries = 0

    @property
    def would_show_a_call(self) -> bool:
        """Whether the program ran a graph, a tool or a request, under a recorder that sees all."""
        return 2 in self._processes.formats and bool(
            self._graphs.runs or self._frames or self._calls
        )

    def follow(self) -> None:
        """Take in every fact, and then settle who won and what repeats."""
        handlers: dict[type, Callable[[Any, Place], object]] = {
            facts.Opened: self._processes.opened,
            facts.Closed: self._processes.closed,
            facts.Gap: self._processes.gap,
            facts.Actor: self._processes.actor,
            facts.Listener: self._processes.listener,
            facts.Child: self._reach_out,
            facts.Connection: self._reach_out,
            facts.Request: self._request,
            facts.Reply: self._reply,
            facts.Receipt: self._wire.receipt,
            facts.Run: lambda fact, _: self._graphs.begin(fact, self._around(fact)),
            facts.Checkpoint: self._graphs.checkpoint,
            facts.Update: self._graphs.update,
            facts.Spawn: lambda fact, _: self._graphs.spawn(fact, self._frame(fact.frame)),
            facts.StoreAccess: self._store_access,
            Try: self._try,
            ToolCall: self._tool_call,
            RetryAttempt: self._attempt,
            facts.Raised: self._raised,
            End: self._end,
        }
        order = 0
        for file, found in self._files:
            for line, fact in found:
                order += 1
                place = Place(file, line, fact.ts, "", None, order)
                try:
                    handlers.get(type(fact), self._fork_fact)(fact, place)
                except DanglingError:
                    self._transcript.complain(place, _DANGLING)
                except _TooDeepError:
                    self._transcript.complain(place, TOO_DEEP)
                    break
        self._finish()

    def _finish(self) -> None:
        transcript, processes, calls = self._transcript, self._processes, self._calls.values()
        tools = [call for call in calls if call.exchange is None]
        self._graphs.finish()
        self._forks.finish()
        processes.mark_out_of_sight()
        classes.excuse_tools(tools)
        classes.assume_for_tools(tools, transcript, shows_requests=processes.formats == {2})
        effects = [call for call in calls if call.tool.matters]
        classes.assume_for_setters(effects, transcript)
        verdicts.judge_all(effects, self._exchanges.values(), processes)
        fates.discard_lost_work(calls, transcript)
        self._wire.finish(tools)
        classes.refine_for_requests(self._wire.writes, transcript)
        fates.mark_resumable(effects)
        classes.draft_policy_lines(effects)
        self._store.finish(tools, transcript)
        processes.add_blind_spots()
        uncalled = self._graphs.nodes - {call.tool.name for call in tools}
        for node in sorted(uncalled.intersection(transcript.policy.effects)):
            transcript.add_blind_spot(f"the node {node}, whose [effects] table lacks node = true")

    def _try(self, fact: Try, place: Place) -> None:
        frame = self._frames[fact.id] = self._graphs.begin_try(fact, place)
        self._running_tries += 1
        if self._transcript.tool(fact.node).entry.node:
            args = {} if fact.input is None else by_position([fact.input])
            frame.asked = None, fact.task if fact.index is not None else None
            as_call = AnyCall(id=fact.id, ts=fact.ts, at=fact.at, stack=fact.id)
            self._call(as_call, place, frame, frame, fact.node, args)

    def _tool_call(self, fact: ToolCall, place: Place) -> None:
        parent = self._around(fact)
        frame = self._frames[fact.id] = parent.inner(fact)
        frame.begin_among_siblings()
        frame.is_rejected |= fact.rejected
        if fact.call_id:
            frame.asked = fact.message, fact.call_id
        if not parent.try_of and (caller := parent.tool_name):
            self._transcript.survey.callers.add(caller)
        if (fact.tool, fact.at) in self._wrappers:
            return
        call = self._call(fact, place, frame, parent, fact.tool, fact.args)
        frame.memory.enter(call)
        if fact.adrift and not call.tool.is_pure:
            self._transcript.complain(
                place,
                f"{fact.tool!r} ran on a worker thread that belongs to no task, so its repeats "
                "cannot be judged; hand the worker contextvars.copy_context().run with each job",
            )

    def _attempt(self, fact: RetryAttempt, _: Place) -> None:
        self._frames[fact.id] = self._around(fact).inner(fact)

    def _call(
        self, fact: AnyCall, place: Place, frame: Frame, caller: Frame, name: str, args: Any
    ) -> RecordedCall:
        """Add the call of a tool or a node, whose own frame is `frame`."""
        tool, call_id = self._transcript.tool(name), frame.asked[1]
        ids = {"call_id": call_id}
        if tool.has_templates and (task := frame.task):
            start = task.step.start
            ids |= {"thread_id": start.thread.id, "checkpoint_id": start.id}
            ids |= {"task_id": task.id, "node": task.node}
        place, args = frame.locate(place, fact.at), tool.name_args(args)
        call = frame.call = RecordedCall(
            place=place,
            actor=self._actor(fact, frame),
            tool=tool,
            args=args,
            ids=ids,
            identity=self._transcript.identify(place, tool, args),
            fact=fact,
            frame=frame,
            memory=frame.memory,
        )
        caller.memory.number(call, self._turn(frame) if call_id else None, call_id)
        self._transcript.acts.append(call)
        self._begin_call(call)
        return call

    def _turn(self, frame: Frame) -> Turn | None:
        """The calls that a model asked for together with this one."""
        task, run, message = frame.task, frame.run, frame.asked[0]
        if task is None or run is None:
            return None
        if message is not None:
            graph = run.caller and run.caller.task
            return self._turns[task.step.start.thread, graph, message]
        return task.step.turns.setdefault(task.candidate, Turn())

    def _request(self, fact: facts.Request, place: Place) -> None:
        frame = self._around(fact)
        place = frame.locate(place, fact.at)
        if frame.fact and (tool := frame.tool_name):
            place = place.noting(f", tool {tool}")
        call = self._wire.request(self._exchanges[fact.id], place, frame, self._actor(fact, frame))
        self._begin_call(call)
        if call.tool.matters:
            call.memory = frame.memory.copy()
            frame.memory.number(call)
            if self._running_tries and not frame.task and self._processes.is_thread(fact.actor):
                self._transcript.add_blind_spot(
                    f"which node, if any, sent {call.tool.name}: its thread belongs to none"
                )
        elif fact.method == "POST" and kind_of(fact) == "model":
            self._model_calls += 1

    def _reply(self, fact: facts.Reply, place: Place) -> None:
        call = self._calls.get(fact.of)
        if call is None or (request := call.request) is None:
            raise DanglingError
        if call.tool.matters and call.succeeded and not fact.hidden:
            call.frame.memory.settle(call)
        if not (call.owner or call.tool.is_pure):
            self._transcript.acts.append(Return(place.noting(call.place.origin), call))
        has_failed = fact.status is None or fact.status == 429 or fact.status >= 500
        self._note_error(call, (request.effect, request.url, request.masked), place, has_failed)

    def _begin_call(self, call: RecordedCall) -> None:
        self._calls[call.fact.id] = call
        self._by_actor[call.fact.actor].append(call)
        call.model_calls = self._model_calls
        if self._errors and (errors := self._errors.get(call.frame.scope)):
            call.error = next(reversed(errors.values()))

    def _note_error(self, call: RecordedCall, name: object, place: Place, has_failed: bool) -> None:
        """A call has ended. `name` is the same for equal calls, whose success clears a failure."""
        if has_failed or self._errors:
            errors = self._errors[call.frame.scope]
            errors.pop(name, None)
            if has_failed:
                errors[name] = place.order, call.tool.name

    def _raised(self, fact: facts.Raised, place: Place) -> None:
        """Mark the calls that the program had made before it raised."""
        if first := self._calls.get(fact.since):
            calls = self._by_actor[first.fact.actor]
            while calls and calls[-1].place.order >= first.place.order:
                calls.pop().raised_at = place.order

    def _end(self, fact: End, place: Place) -> None:
        if fact.of in self._frames:
            self._end_frame(self._frame(fact.of), fact, place)
        elif fact.of in self._graphs.runs:
            self._graphs.end(fact, place)
        else:
            self._forks.take(fact, place.noting("the program"), None)

    def _end_frame(self, frame: Frame, fact: End, place: Place) -> None:
        frame.end = fact
        if frame.wave and frame.parent:
            frame.parent.running -= 1
        caller = frame if frame.try_of else frame.parent or frame
        if call := frame.call:
            self._end_call(call, fact, place)
            caller.memory.settle(call)
        if fact.how != "returned":
            frame.memory.discard()
            if caller is not frame:
                caller.culprit = call or frame.culprit
        elif frame.parent and (frame.try_of is None or frame.try_of.is_spawned):
            # A result reaches its caller. A node's instead waits for the next checkpoint.
            frame.parent.memory.absorb(frame.memory)
            frame.parent.awaiting += frame.awaiting
        if frame.try_of:
            self._running_tries -= 1
            self._graphs.end_try(frame, frame.try_of, fact, place)

    def _end_call(self, call: RecordedCall, fact: End, place: Place) -> None:
        frame = call.frame
        result = NO_RESULT if frame.try_of else fact.result
        call.end(Ending(fact.how, result, fact.errors, fact.unsent))
        if call.tool.needs_end_time:
            self._transcript.acts.append(Return(frame.locate(place, call.place.at), call))
        # The wire overrules a tool if none of its requests succeeded, or its last is in doubt.
        if call.requests:
            last = call.requests[-1].outcome
            if last == "unknown" or all(request.outcome != "ok" for request in call.requests):
                call.outcome = last
        self._note_error(call, call.call_key, place, fact.how == "raised")
        call.is_explained |= fact.handoff
        if fact.handoff and frame.task:
            frame.task.step.handoff = call.tool.name

    def _reach_out(self, fact: facts.Child | facts.Connection, _: Place) -> None:
        self._processes.reached_out(fact, self._around(fact))

    def _store_access(self, fact: facts.StoreAccess, place: Place) -> None:
        frame = self._around(fact)
        actor = self._forks.actor(fact, frame.actor)
        self._store.add(fact, frame.locate(place, fact.at), frame, actor)

    def _fork_fact(
        self,
        fact: facts.ForkBlock | facts.BranchBlock | facts.Keep | facts.FileAccess,
        place: Place,
    ) -> None:
        frame = self._around(fact)
        self._forks.take(fact, frame.locate(place, fact.at), frame.actor)

    def _actor(self, fact: facts.Act, frame: Frame) -> Branch:
        return self._forks.actor(fact, frame.actor) or frame.root.branch

    def _around(self, fact: facts.Act) -> Frame:
        """The frame that an act lies in.

        A test or a served request is a fresh start, even if a retry loop is open around it.
        """
        frame = self._frame(fact.frame) if fact.frame else None
        if frame is not None and frame.task is not None:
            return frame
        root = self._processes.root_of(fact.actor)
        return frame if frame is not None and frame.root is root.root else root

    def _frame(self, id: str) -> Frame:
        if (frame := self._frames.get(id)) is None:
            raise DanglingError
        if frame.depth > MAX_NESTING:
            raise _TooDeepError
        return frame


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
