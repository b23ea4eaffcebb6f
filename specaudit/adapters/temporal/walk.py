"""Goes through one run's events, and adds its activities' attempts to the transcript."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from specaudit.adapters.common import repeat_causes
from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.transcript import Branch, Call, Cause, Place, Transcript, Unit
from specaudit.adapters.temporal.activities import MAX_ATTEMPTS, Activity, Attempt, local_activity
from specaudit.adapters.temporal.histories import (
    ACTIVITY_CLOSINGS,
    CHILD_CLOSINGS,
    Event,
    Run,
    value_in,
)
from specaudit.config.policy import FIRST_COMPLETED


class Setting(NamedTuple):
    """Where a run stands in its root workflow."""

    actor: Branch
    root: Unit
    seen: dict[object, Call]  # the latest call of each intent under the root
    cause: str | None = None  # why the parent may be repeating itself


class Family(Protocol):
    """Whoever can find a run's children."""

    def child(self, started: Event, parent: Run, setting: Setting, memory: Memory) -> Memory | None:
        """Walk the child workflow that this event started. Returns what it learned."""


@dataclass
class _Work:
    """An activity or a child workflow that has not closed."""

    name: str
    actor: Branch
    fan_out: FanOut | None
    memory: Memory | None = None  # a child's
    activity: Activity | None = None
    call: Call | None = None  # stands for each of an activity's attempts


class Walk:
    """One run. The prefix that a reset copied is remembered, and not counted again."""

    def __init__(
        self,
        transcript: Transcript,
        family: Family,
        run: Run,
        setting: Setting,
        start: Memory,
        kept: float,
    ) -> None:
        self.start = start
        self.memory = start.copy()
        self.cause: str | None = None
        self._transcript = transcript
        self._family = family
        self._run = run
        self._setting = setting
        self._kept = kept  # the id of the first event that a reset threw away
        self._own = run.reset.id if run.reset else 0
        self._turn = Turn()
        self._races = Races(transcript)
        self._rivals: defaultdict[str, list[_Work]] = defaultdict(list)  # each table's last round
        self._open: dict[int, _Work] = {}
        self._running: Counter[str] = Counter()
        self._local_attempts: dict[str, int] = {}
        self._has_started = False  # a child has started since the last workflow task
        self._follows_start = False  # this workflow task was woken by such a start

    def follow(self, cause: str | None) -> None:
        """Lay the run's acts. `cause` says why it may repeat an earlier run's."""
        self.cause = cause or self._setting.cause
        for event in self._run.events:
            self._event(event)
        for work in self._open.values():
            if work.activity is not None:
                self._attempted(work, work.activity.attempts(None), None)
        last, closing = self._run.events[-1], self._run.closing
        if closing is None:
            self._transcript.add_blind_spot(
                "the attempts so far of activities in runs that are still open"
            )
        returned = {"Completed": last.attributes.result, "ContinuedAsNew": last.attributes.input}
        result = {"result": value_in(returned[closing])} if closing in returned else None
        self._races.conclude(self._place(last) if closing else None, result)

    def _event(self, event: Event) -> None:
        given = event.attributes
        work = self._open.get(given.scheduled_event_id or given.initiated_event_id)
        if event.kind == "activityTaskScheduled":
            self._open[event.id] = self._schedule(event, Activity.scheduled_by(event))
        elif event.kind == "markerRecorded":
            if local := local_activity(event, self._local_attempts):
                self._close(self._schedule(event, local[0]), event, local[1])
        elif event.kind == "startChildWorkflowExecutionInitiated":
            ids = {"id": given.workflow_id, "workflow_id": given.workflow_id}
            work = self._open[event.id] = self._begin(event, given.workflow_type.name, ids)
            work.memory = self.memory.copy()
        elif event.kind == "nexusOperationScheduled":
            self._transcript.add_blind_spot("Nexus operations")
        elif event is self._run.reset:
            if any(self._transcript.policy.fan_out(work.name) for work in self._open.values()):
                self._transcript.add_blind_spot("the new winner of a race that a reset cut in two")
        elif event.kind == "workflowTaskStarted":
            self._follows_start, self._has_started = self._has_started, False
        elif work is not None:
            self._progress(work, event)

    def _progress(self, work: _Work, event: Event) -> None:
        given = event.attributes
        if work.activity is not None and event.kind == "activityTaskStarted":
            work.activity.started = event
        elif work.activity is not None and event.kind in ACTIVITY_CLOSINGS:
            del self._open[given.scheduled_event_id]
            self._close(work, event, work.activity.attempts(event))
        elif work.memory is not None and event.kind == "childWorkflowExecutionStarted":
            self._has_started = True
            setting = self._setting._replace(actor=work.actor, cause=self.cause)
            work.memory = self._family.child(event, self._run, setting, work.memory)
        elif work.activity is None and event.kind in CHILD_CLOSINGS:
            del self._open[given.initiated_event_id]
            completed = event.kind.endswith("Completed")
            if completed and work.memory is not None:
                self.memory.absorb(work.memory)
            self._leave(work, event, completed)

    def _begin(self, event: Event, name: str, ids: dict[str, Any]) -> _Work:
        """Start an activity or a child, as a candidate if the policy says that it is one."""
        work, place = _Work(name, self._actor(event), None), self._place(event)
        table = self._transcript.policy.fan_out(name)
        if table is not None or self._running[name]:
            given = value_in(event.attributes.input)
            self._transcript.survey.saw_fan_out(name, given)
        self._running[name] += 1
        if table is None:
            self._races.move_on(place)
        elif event.id > self._own:
            known = {**ids, "input": given, "type": name}
            work.fan_out, work.actor = self._races.enter(
                table, work.actor, place, known, follows_on=self._follows_start
            )
            self._join(self._rivals[table], work)
        return work

    def _join(self, rivals: list[_Work], work: _Work) -> None:
        """A new round is a new request: it does not repeat what the last one's losers did."""
        while rivals and rivals[-1].fan_out is not work.fan_out:
            rival = rivals.pop()
            if rival.call is not None:
                self.memory.assume(rival.call)
            elif rival.memory is not None:
                self.memory.absorb(rival.memory)
        rivals.append(work)

    def _schedule(self, event: Event, activity: Activity) -> _Work:
        work = self._begin(event, activity.name, {"id": activity.id, "activity_id": activity.id})
        ids = {
            "workflow_id": self._run.workflow_id,
            "run_id": self._run.id,
            "activity_id": activity.id,
        }
        is_local = event.kind == "markerRecorded"
        stand_in = f"local, in {self._run.workflow_id}" if is_local else None
        place = self._place(event)
        call = self._transcript.call(place, work.actor, activity.name, activity.args, ids, stand_in)
        # Rivals that make the same call mean one call. Any other two were both asked for.
        self.memory.number(call, None if work.fan_out else self._turn, str(event.id))
        work.activity, work.call = activity, call
        return work

    def _close(self, work: _Work, closed: Event, attempts: list[Attempt]) -> None:
        if closed.id > self._own:
            self._attempted(work, attempts, closed)
        ending = attempts[-1].ending
        if work.call is not None:
            work.call.ending = ending
            self.memory.settle(work.call)
        self._leave(work, closed, ending is not None and ending.how == "returned")

    def _leave(self, work: _Work, closed: Event, completed: bool) -> None:
        self._running[work.name] -= 1
        if work.fan_out is not None:
            self._races.leave(work.fan_out, work.actor, self._place(closed), completed=completed)

    def _attempted(self, work: _Work, attempts: list[Attempt], closed: Event | None) -> None:
        if (model := work.call) is None:
            return
        last = attempts[-1].number
        if last > MAX_ATTEMPTS:
            self._transcript.add_blind_spot(
                f"all but the last {MAX_ATTEMPTS:,} attempts of {work.name}"
            )
        if (closed or self._run.closing) and model.tool.matters and _is_uncounted(attempts[-1]):
            self._transcript.add_blind_spot(
                f"how often {work.name} was tried: it was given up, and no attempt is recorded"
            )
        for number, event, ending in attempts:
            place = self._place(event, f", attempt {number} of {last}" if last > 1 else "")
            call = replace(model, place=place, ids={**model.ids, "attempt": number}, ending=ending)
            call.cause = self._remark(call, number)
            self._transcript.acts.append(call)
        if closed is not None and call.ending is not None:
            self._transcript.end(call, self._place(closed), call.ending)

    def _remark(self, call: Call, attempt: int) -> Cause | None:
        seen = self._setting.seen
        earlier, seen[call.call_key, call.nth] = seen.get((call.call_key, call.nth)), call
        if not call.tool.matters or earlier is None:
            return None
        return repeat_causes.of_repeat(earlier, _cause(earlier, call, attempt, self.cause))

    def _actor(self, event: Event) -> Branch:
        if event.id < self._kept:
            return self._setting.actor
        return Branch(self._setting.root, f"abandoned run {self._run.id[-12:]}")

    def _place(self, event: Event, detail: str = "") -> Place:
        run = self._run
        origin = f"workflow {run.workflow_id}, run {run.id}, event {event.id}{detail}"
        # What a reset left unfinished is attempted after it, not when it was first scheduled.
        ts = max(event.ts, run.began)
        return Place(run.file, event.line, ts, origin, order=round(ts * 1e6))


def _is_uncounted(last: Attempt) -> bool:
    """Only a started event has the count, and it is written only when an attempt closes."""
    return last.event.kind == "activityTaskScheduled" and not (last.ending and last.ending.unsent)


def _cause(earlier: Call, later: Call, attempt: int, begun_by: str | None) -> Cause:
    is_same_run = earlier.ids["run_id"] == later.ids["run_id"]
    if attempt > 1:
        again = f", in a run begun by {begun_by}" if begun_by else ""
        remedy = repeat_causes.STABLE_KEY if begun_by else repeat_causes.ONE_ATTEMPT
        return Cause(f"a retry of the activity{again}", remedy)
    if not is_same_run and begun_by is not None:
        return Cause(f"run again by {begun_by}", repeat_causes.STABLE_KEY)
    if earlier.actor is not later.actor and later.actor and later.actor.unit.parent:
        return Cause("a rival candidate made the same call", repeat_causes.AFTER_THE_CHOICE)
    if is_same_run:
        return Cause("a retry: the workflow scheduled it again", repeat_causes.STABLE_KEY)
    other = earlier.ids["workflow_id"]
    why = f"workflow {other} made the same call, at the same time or before it failed"
    return Cause(why, repeat_causes.STABLE_KEY)


class Races:
    """The speculative fan-outs of one run. A history does not say where a round ends."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._all: list[FanOut] = []
        self._current: dict[str, FanOut] = {}
        self._has_finisher: set[FanOut] = set()
        self._running: dict[FanOut, int] = {}
        self._ends: dict[FanOut, Place] = {}

    def enter(
        self, table: str, parent: Branch, place: Place, known: dict[str, Any], *, follows_on: bool
    ) -> tuple[FanOut, Branch]:
        """A candidate starts. It `follows_on` if the run was only waiting for a rival to start."""
        fan_out = self._current.get(table)
        if fan_out is not None and fan_out in self._has_finisher:
            is_decided = fan_out.entry.winner == FIRST_COMPLETED and not follows_on
            if is_decided or fan_out.name_for(place, known, known["id"]) in fan_out.candidates:
                self._ends[fan_out], fan_out = place, None
        if fan_out is None:
            fan_out = self._current[table] = FanOut(self._transcript, table, parent, place)
            self._all.append(fan_out)
        name = fan_out.name_for(place, known, known["id"])
        if name in fan_out.candidates and not self._running[fan_out]:
            return self._set_running(fan_out, name)
        start = fan_out.enter(place, name)
        self._transcript.acts.append(start)
        return self._set_running(fan_out, start.branch.name)

    def _set_running(self, fan_out: FanOut, name: str) -> tuple[FanOut, Branch]:
        self._running[fan_out] = self._running.get(fan_out, 0) + 1
        return fan_out, fan_out.candidates[name]

    def leave(self, fan_out: FanOut, candidate: Branch, place: Place, *, completed: bool) -> None:
        """A candidate ends."""
        self._running[fan_out] -= 1
        if completed:
            self._has_finisher.add(fan_out)
            fan_out.completed(place, candidate)

    def move_on(self, place: Place) -> None:
        """The run does something else, so a round that has a finisher takes no more candidates."""
        for table, fan_out in list(self._current.items()):
            if fan_out in self._has_finisher:
                self._ends[self._current.pop(table)] = place

    def conclude(self, end: Place | None, result: dict[str, Any] | None) -> None:
        """Decide every round. `end` is where the run closed; `result`, what it completed with."""
        for fan_out in self._all:
            if end is not None and not fan_out.by_completion:
                winners = [] if result is None else fan_out.winners_in(result)
                fan_out.offer(self._ends.get(fan_out, end), winners)
            if decision := fan_out.conclude(end):
                self._transcript.acts.append(decision)
