"""Goes through one run's events, and adds its activities' attempts to the transcript."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any, Protocol

from msgspec.structs import replace

from specaudit.adapters.common.fan_outs import FanOut, FanOuts
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.transcript import Branch, Call, Place, Transcript
from specaudit.adapters.temporal.activities import (
    LOCAL_MARKERS,
    MAX_ATTEMPTS,
    Activity,
    Attempt,
    LocalActivities,
    was_declined,
)
from specaudit.adapters.temporal.histories import ACTIVITY_CLOSINGS, CHILD_CLOSINGS, Event, value_in
from specaudit.adapters.temporal.repeats import Lineage, Scheduled
from specaudit.config.policy import FIRST_COMPLETED

_TASK_FAILURES = ("workflowTaskFailed", "workflowTaskTimedOut")
_HIDDEN_MARKER = (
    "a codec hides which local activity this was, and how often it was tried; export the history "
    "with `temporal workflow show --codec-endpoint URL -o json`"
)


class Family(Protocol):
    """The runs that were given, among which a run finds its children."""

    def child(self, started: Event, of: Scheduled, actor: Branch, memory: Memory) -> Memory | None:
        """Walk the child workflow that this event started. Returns what it learned."""


@dataclass(slots=True)
class _Work:
    """An activity or a child workflow that has not closed."""

    scheduled: Scheduled
    actor: Branch
    fan_out: FanOut | None = None
    memory: Memory | None = None  # a child's
    activity: Activity | None = None
    call: Call | None = None  # stands for each of an activity's attempts


class Walk:
    """One run. The events that a reset copied into it are remembered, and not counted again."""

    def __init__(
        self, transcript: Transcript, family: Family, lineage: Lineage, start: Memory, actor: Branch
    ) -> None:
        self.lineage = lineage
        self.start = start  # what the run knew when it began, as a retry of it will
        self.memory = start.copy()
        self.activities: list[Scheduled] = []  # those that were attempted, and are not pure
        self._transcript = transcript
        self._family = family
        self._run = run = lineage.run
        self._actor = actor
        self._began = run.began
        self._last_copied = run.reset.id if run.reset else 0  # of the events that a reset copied
        self._turn = Turn()
        self._races = Races(transcript)
        self._rivals: defaultdict[str, list[_Work]] = defaultdict(list)  # each table's last round
        self._open: dict[int, _Work] = {}  # by the id of the event that began it
        self._running: Counter[str] = Counter()  # by type
        self._ordinals: Counter[str] = Counter()  # how many of each type have begun
        self._local = LocalActivities()
        self._has_started = False  # a child has started since the last workflow task
        self._follows_start = False  # this workflow task was woken by such a start
        self._failed_task: Event | None = None  # a workflow task that ran, and recorded nothing
        self._redone_task: Event | None = None  # the same, if the current task took its place

    def follow(self, reset_at: float, after_reset: Branch) -> None:
        """Add the run's acts. From the event `reset_at` on, they are those of `after_reset`."""
        for event in self._run.events:
            if event.id >= reset_at:
                self._actor = after_reset
            self._event(event)
        for work in self._open.values():
            if work.activity is not None and work.activity.scheduled.kind != "markerRecorded":
                self._add_attempts(work, work.activity.attempts(None), None)
        last, closing = self._run.events[-1], self._run.closing
        if closing is None:
            self._transcript.add_blind_spot(
                "the attempts so far of activities in runs that are still open"
            )
        returned = {"Completed": last.attributes.result, "ContinuedAsNew": last.attributes.input}
        result = {"result": value_in(returned[closing])} if closing in returned else None
        self._races.conclude(self.place(last) if closing else None, result)

    def place(self, event: Event, detail: str = "") -> Place:
        """Where an event of this run is."""
        run = self._run
        origin = f"workflow {run.workflow_id}, run {run.id}, event {event.id}{detail}"
        # What a reset left unfinished is attempted after it, not when it was first scheduled.
        ts = max(event.ts, self._began)
        return Place(run.file, event.line, ts, origin, None, round(ts * 1e6))

    def _event(self, event: Event) -> None:
        given, kind = event.attributes, event.kind
        if work := self._open.get(given.scheduled_event_id or given.initiated_event_id):
            self._progress(work, event)
        elif kind == "workflowTaskStarted":
            self._follows_start, self._has_started = self._has_started, False
        elif kind == "workflowTaskCompleted":
            self._redone_task, self._failed_task = self._failed_task, None
        elif kind in _TASK_FAILURES and event is not self._run.reset:
            if self._run.events[event.id - 2].kind == "workflowTaskStarted":
                self._failed_task = event
        elif kind == "activityTaskScheduled":
            self._schedule(Activity.scheduled_by(event))
        elif kind == "markerRecorded" and given.marker_name in LOCAL_MARKERS:
            self._marker(event)
        elif kind == "startChildWorkflowExecutionInitiated":
            ids = {"id": given.workflow_id, "workflow_id": given.workflow_id}
            self._begin(event, given.workflow_type.name, ids).memory = self.memory.copy()
        elif kind == "nexusOperationScheduled":
            self._transcript.add_blind_spot("what the Nexus operations did")
        elif event is self._run.reset and any(
            self._transcript.policy.fan_out(work.scheduled.name) for work in self._open.values()
        ):
            self._transcript.add_blind_spot("the new winner of a race that a reset cut in two")

    def _progress(self, work: _Work, event: Event) -> None:
        if work.activity is not None and event.kind == "activityTaskStarted":
            work.activity.started = event
        elif work.activity is not None and event.kind in ACTIVITY_CLOSINGS:
            self._add_attempts(work, work.activity.attempts(event), event)
            self._close(work, event)
        elif work.memory is not None and event.kind == "childWorkflowExecutionStarted":
            self._has_started = True
            work.memory = self._family.child(event, work.scheduled, work.actor, work.memory)
        elif work.activity is None and event.kind in CHILD_CLOSINGS:
            self._close(work, event)

    def _marker(self, event: Event) -> None:
        if (marker := self._local.read(event)) is None:
            self._transcript.complain(self.place(event), _HIDDEN_MARKER)
            return
        work = self._open.get(marker.activity.scheduled.id) or self._schedule(marker.activity)
        attempts = marker.attempts
        if (failed := self._redone_task) is not None and failed.id > self._last_copied:
            # A local activity runs inside its workflow task, and leaves no marker if that fails.
            attempts = [Attempt(attempts[0].number, failed, None), *attempts]
            work.scheduled.why_retried = "a workflow task failed, which runs local activities again"
        self._add_attempts(work, attempts, event)
        if marker.is_last:
            self._close(work, event)

    def _begin(self, event: Event, name: str, ids: dict[str, Any]) -> _Work:
        """Start an activity or a child, as a candidate if the policy says that it is one."""
        self._ordinals[name] += 1
        scheduled = Scheduled(self.lineage, name, self._ordinals[name], event.id)
        work = self._open[event.id] = _Work(scheduled, self._actor)
        table = self._transcript.policy.fan_out(name)
        if table is not None or self._running[name]:
            given = value_in(event.attributes.input)
            self._transcript.survey.saw_fan_out(name, given)
        self._running[name] += 1
        if table is None:
            if self._rivals:
                self._races.move_on(self.place(event))
        elif event.id > self._last_copied:
            known = {**ids, "input": given, "type": name}
            work.fan_out, work.actor = self._races.enter(
                table, work.actor, self.place(event), known, follows_on=self._follows_start
            )
            self._join_round(self._rivals[table], work)
        return work

    def _join_round(self, rivals: list[_Work], work: _Work) -> None:
        """Add a candidate to its round.

        A new round is a new request, so the calls of the last round's losers now count as known.
        Otherwise an equal call in this round would look like a repeat of one of them.
        """
        while rivals and rivals[-1].fan_out is not work.fan_out:
            rival = rivals.pop()
            if rival.call is not None:
                self.memory.assume(rival.call)
            elif rival.memory is not None:
                self.memory.absorb(rival.memory)
            rival.scheduled.closed = rival.scheduled.closed or work.scheduled.opened
        rivals.append(work)

    def _schedule(self, activity: Activity) -> _Work:
        event, run = activity.scheduled, self._run
        work = self._begin(event, activity.name, {"id": activity.id, "activity_id": activity.id})
        ids = {"workflow_id": run.workflow_id, "run_id": run.id, "activity_id": activity.id}
        stand_in = None
        if isinstance(activity.args, Unreadable):
            # Only the same place in another run of the same work stands for the same call.
            stand_in = f"call {self.lineage.step}.{work.scheduled.ordinal}"
        call = self._transcript.call(
            self.place(event), work.actor, activity.name, activity.args, ids, stand_in
        )
        if call.tool.matters:
            # Rivals that make the same call mean one call. Any other two were both asked for.
            self.memory.number(call, None if work.fan_out else self._turn, str(event.id))
        work.activity, work.call = activity, call
        return work

    def _close(self, work: _Work, closed: Event) -> None:
        scheduled = work.scheduled
        del self._open[scheduled.opened]
        scheduled.closed = scheduled.closed or closed.id
        self._running[scheduled.name] -= 1
        completed = closed.kind.endswith("Completed")
        if work.call is not None:
            completed = work.call.ending is not None and work.call.ending.how == "returned"
            if work.call.tool.matters:
                self.memory.settle(work.call)
        elif completed and work.memory is not None:
            self.memory.absorb(work.memory)
        if work.fan_out is not None:
            self._races.leave(work.fan_out, work.actor, self.place(closed), completed=completed)
        elif not (completed or closed.kind.endswith("Canceled")):
            self.lineage.errors.append((closed.id, scheduled.name))

    def _add_attempts(self, work: _Work, attempts: list[Attempt], closed: Event | None) -> None:
        """Add a call for each attempt of an activity. `work.call` is the pattern for them."""
        pattern, scheduled = work.call, work.scheduled
        assert pattern is not None
        last = attempts[-1].number
        pattern.end(attempts[-1].ending)
        if closed is not None and closed.id <= self._last_copied:
            return
        if pattern.tool.matters:
            self._note_unseen_attempts(scheduled.name, attempts[-1], closed)
            if not scheduled.attempts:
                self.activities.append(scheduled)
        if work.actor.heir and pattern.tool.entry.compensator and _was_turned_down(attempts):
            # A saga owes no undo for the step that was turned down, only for those before it.
            attempts = [
                a._replace(ending=a.ending and replace(a.ending, unsent=True)) for a in attempts
            ]
        for number, event, ending in attempts:
            place = self.place(event, f", attempt {number} of {last}" if last > 1 else "")
            ids = {**pattern.ids, "attempt": number}
            call = Call(
                place, pattern.actor, pattern.tool, pattern.args, ids, pattern.identity, pattern.nth
            )
            call.end(ending)
            scheduled.attempts.append(call)
            self._transcript.acts.append(call)
        if closed is not None and call.ending is not None:
            self._transcript.end(call, self.place(closed), call.ending)

    def _note_unseen_attempts(self, name: str, last: Attempt, closed: Event | None) -> None:
        if last.number > MAX_ATTEMPTS:
            self._transcript.add_blind_spot(f"all but the last {MAX_ATTEMPTS:,} attempts of {name}")
        # Only a started event has the count, and it is written only beside an attempt's own end.
        is_uncounted = last.event.kind == "activityTaskScheduled"
        if (
            is_uncounted
            and (closed or self._run.closing)
            and not (last.ending and last.ending.unsent)
        ):
            self._transcript.add_blind_spot(
                f"how often {name} was tried: it was given up, and no attempt is recorded"
            )


def _was_turned_down(attempts: list[Attempt]) -> bool:
    """Whether the activity raised its own errors. A history shows only the last two."""
    return all(was_declined(attempt.ending) for attempt in attempts[-2:])


class Races:
    """The speculative fan-outs of one run. A history does not say where a round ends."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._rounds = FanOuts(transcript)
        self._current: dict[str, FanOut] = {}  # by table: the round that still takes candidates
        self._has_finisher: set[FanOut] = set()
        self._running: Counter[FanOut] = Counter()
        self._ends: dict[FanOut, Place] = {}  # where each round stopped taking candidates

    def enter(
        self, table: str, parent: Branch, place: Place, known: dict[str, Any], *, follows_on: bool
    ) -> tuple[FanOut, Branch]:
        """A candidate starts, in the current round or a new one.

        It `follows_on` if the run had only been waiting for a rival child to start. It then belongs
        to the current round, even if that round already has a finisher.
        """
        fan_out = self._current.get(table)
        if fan_out is not None and fan_out in self._has_finisher:
            is_decided = fan_out.entry.winner == FIRST_COMPLETED and not follows_on
            if is_decided or fan_out.name_for(place, known, known["id"]) in fan_out.candidates:
                self._ends[fan_out], fan_out = place, None
        if fan_out is None:
            fan_out = self._current[table] = self._rounds.get(table, place, parent, place)
        name = fan_out.name_for(place, known, known["id"])
        is_retry = name in fan_out.candidates and not self._running[fan_out]
        if not is_retry:
            start = fan_out.enter(place, name)
            self._transcript.acts.append(start)
            name = start.branch.name
        self._running[fan_out] += 1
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
        for fan_out in self._rounds:
            fan_out.end = end
            if end is not None and not fan_out.by_completion:
                winners = [] if result is None else fan_out.winners_in(result)
                fan_out.offer(self._ends.get(fan_out, end), winners)
        self._rounds.conclude()
