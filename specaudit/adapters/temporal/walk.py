"""Goes through one run's events, and adds its activities' attempts to the transcript."""

from collections import Counter, defaultdict
from collections.abc import Callable
from typing import Any

from msgspec.structs import replace

from specaudit.adapters.common.fan_outs import FanOut, FanOuts
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args
from specaudit.adapters.common.transcript import Branch, Call, Place, Transcript
from specaudit.adapters.temporal import activities
from specaudit.adapters.temporal.activities import LOCAL_MARKERS, MAX_ATTEMPTS, Attempt
from specaudit.adapters.temporal.histories import ACTIVITY_CLOSINGS, CHILD_CLOSINGS, Event
from specaudit.adapters.temporal.payloads import arguments_in, value_in
from specaudit.adapters.temporal.repeats import Lineage, Work
from specaudit.config.policy import FIRST_COMPLETED
from specaudit.journal.events import seconds

# Walks the child workflow that an event started, and returns what it learned.
WalkChild = Callable[[Event, Work, Memory], Memory | None]

_TASK_FAILURES = ("workflowTaskFailed", "workflowTaskTimedOut")
_HIDDEN_MARKER = (
    "a codec hides which local activity this was, and how often it was tried; export the history "
    "with `temporal workflow show --codec-endpoint URL -o json`"
)


class Walk:
    """One run. The events that a reset copied into it are remembered, and not counted again."""

    def __init__(
        self,
        transcript: Transcript,
        child: WalkChild,
        lineage: Lineage,
        start: Memory,
        actor: Branch,
    ) -> None:
        self.lineage = lineage
        self.start = start  # what the run knew when it began, as a retry of it will
        self.memory = start.copy()
        self.activities: list[Work] = []  # those that were attempted, and are not pure
        self._transcript = transcript
        self._walk_child = child
        self._run = run = lineage.run
        self._actor = actor
        self._began = run.began
        self._last_copied = run.reset.id if run.reset else 0  # of the events that a reset copied
        self._turn = Turn()
        self._races = Races(transcript, self.memory)
        self._open: dict[int, Work] = {}  # by the id of the event that began it
        self._running: defaultdict[str, int] = defaultdict(int)  # by type
        self._ordinals: defaultdict[str, int] = defaultdict(int)  # how many of each have begun
        # The local activities that will be tried again, each with its number of attempts so far.
        self._backing_off: defaultdict[object, dict[Work, int]] = defaultdict(dict)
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
            if work.call and self._run.events[work.opened - 1].kind != "markerRecorded":
                self._add_attempts(work, work.call, self._attempts(work, None), None)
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
        ts = max(seconds(event.time), self._began)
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
            secrets: list[str] = []
            args = arguments_in(given.input, secrets)
            self._schedule(
                event, given.activity_type.name, given.activity_id, args
            ).secrets = secrets
        elif kind == "markerRecorded" and given.marker_name in LOCAL_MARKERS:
            self._marker(event)
        elif kind == "startChildWorkflowExecutionInitiated":
            child = self._begin(event, given.workflow_type.name, given.workflow_id, "workflow_id")
            child.memory = self.memory.copy()
        elif kind == "nexusOperationScheduled":
            self._transcript.add_blind_spot("what the Nexus operations did")
        elif event is self._run.reset and any(
            self._transcript.policy.fan_out(work.name) for work in self._open.values()
        ):
            self._transcript.add_blind_spot("the new winner of a race that a reset cut in two")

    def _progress(self, work: Work, event: Event) -> None:
        if work.call and event.kind == "activityTaskStarted":
            work.started = event
        elif work.call and event.kind in ACTIVITY_CLOSINGS:
            self._add_attempts(work, work.call, self._attempts(work, event), event)
            self._close(work, event)
        elif work.memory and event.kind == "childWorkflowExecutionStarted":
            self._has_started = True
            work.memory = self._walk_child(event, work, work.memory)
        elif not work.call and event.kind in CHILD_CLOSINGS:
            self._close(work, event)

    def _attempts(self, work: Work, closed: Event | None) -> list[Attempt]:
        scheduled, started = self._run.events[work.opened - 1], work.started
        ending = activities.ending_of(closed, work.secrets, started) if closed else None
        last = Attempt(started.attributes.attempt if started else 1, started or scheduled, ending)
        return activities.attempts_up_to(last, 1, scheduled)

    def _marker(self, event: Event) -> None:
        if (marker := activities.read_marker(event)) is None:
            self._transcript.complain(self.place(event), _HIDDEN_MARKER)
            return
        waiting, last = self._backing_off[marker.key], marker.last
        work = next((work for work, so_far in waiting.items() if so_far < last.number), None)
        work = work or self._schedule(event, marker.name, marker.id, marker.args)
        attempts = activities.attempts_up_to(last, waiting.pop(work, 0) + 1, event)
        if (failed := self._redone_task) is not None and failed.id > self._last_copied:
            # A local activity runs inside its workflow task, and leaves no marker if that fails.
            attempts.insert(0, Attempt(attempts[0].number, failed, None))
            work.why_retried = "a workflow task failed, which runs local activities again"
        assert work.call is not None
        self._add_attempts(work, work.call, attempts, event)
        if marker.goes_on:
            waiting[work] = last.number
        else:
            self._close(work, event)

    def _begin(self, event: Event, name: str, id: str, id_name: str) -> Work:
        """Start an activity or a child, as a candidate if the policy says that it is one."""
        self._ordinals[name] += 1
        work = Work(self.lineage, name, self._ordinals[name], self._actor, event.id)
        self._open[event.id] = work
        table = self._transcript.policy.fan_out(name)
        if table is not None or self._running[name]:
            given = value_in(event.attributes.input)
            self._transcript.survey.saw_fan_out(name, given)
        self._running[name] += 1
        if table is None:
            if self._races.current:
                self._races.move_on(self.place(event))
        elif event.id > self._last_copied:
            known = {"id": id, id_name: id, "input": given, "type": name}
            self._races.enter(table, work, self.place(event), known, follows_on=self._follows_start)
        return work

    def _schedule(self, event: Event, name: str, id: str, args: Args) -> Work:
        work, run = self._begin(event, name, id, "activity_id"), self._run
        ids = {"workflow_id": run.workflow_id, "run_id": run.id, "activity_id": id}
        # With no args, only the same place in another run of the same work is the same call.
        stand_in = f"call {self.lineage.step}.{work.ordinal}" if type(args) is Unreadable else None
        place = Place(run.file, event.line)  # each attempt gets a fuller one
        call = work.call = self._transcript.call(place, work.actor, name, args, ids, stand_in)
        if call.tool.matters:
            # Rivals that make the same call mean one call. Any other two were both asked for.
            self.memory.number(call, None if work.fan_out else self._turn, str(event.id))
        return work

    def _close(self, work: Work, closed: Event) -> None:
        del self._open[work.opened]
        work.closed = work.closed or closed.id
        self._running[work.name] -= 1
        if call := work.call:
            completed = call.ending is not None and call.ending.how == "returned"
            if call.tool.matters:
                self.memory.settle(call)
        elif (completed := closed.kind.endswith("Completed")) and work.memory:
            self.memory.absorb(work.memory)
        if work.fan_out:
            self._races.leave(work.fan_out, work.actor, self.place(closed), completed=completed)
        elif not (completed or closed.kind.endswith("Canceled")):
            self.lineage.errors.append((closed.id, work.name))

    def _add_attempts(
        self, work: Work, pattern: Call, attempts: list[Attempt], closed: Event | None
    ) -> None:
        """Add a copy of an activity's call for each of these attempts."""
        last, tool = attempts[-1], pattern.tool
        pattern.end(last.ending)
        if closed and closed.id <= self._last_copied:
            return
        if tool.matters:
            self._note_unseen_attempts(work.name, last, closed)
            if not work.attempts:
                self.activities.append(work)
        if work.actor.heir and tool.entry.compensator and _was_turned_down(attempts):
            # A saga owes no undo for the step that was turned down, only for those before it.
            for attempt in attempts:
                attempt.ending = attempt.ending and replace(attempt.ending, unsent=True)
        for attempt in attempts:
            detail = f", attempt {attempt.number} of {last.number}" if last.number > 1 else ""
            call = pattern.again(self.place(attempt.event, detail), attempt.ending)
            if tool.has_templates:
                call.ids = {**call.ids, "attempt": attempt.number}
            work.attempts.append(call)
            self._transcript.acts.append(call)
        if closed and last.ending and tool.needs_end_time:
            self._transcript.end(call, self.place(closed), last.ending)

    def _note_unseen_attempts(self, name: str, last: Attempt, closed: Event | None) -> None:
        if last.number > MAX_ATTEMPTS:
            self._transcript.add_blind_spot(f"all but the last {MAX_ATTEMPTS:,} attempts of {name}")
        # Only a started event has the count, and it is written only beside an attempt's own end.
        is_given_up = last.event.kind == "activityTaskScheduled" and (closed or self._run.closing)
        if is_given_up and not (last.ending and last.ending.unsent):
            self._transcript.add_blind_spot(
                f"how often {name} was tried: it was given up, and no attempt is recorded"
            )


def _was_turned_down(attempts: list[Attempt]) -> bool:
    """Whether the activity raised its own errors. A history shows only the last two."""
    return all(activities.was_declined(attempt.ending) for attempt in attempts[-2:])


class Races:
    """The speculative fan-outs of one run. A history does not say where a round ends."""

    def __init__(self, transcript: Transcript, memory: Memory) -> None:
        self.current: dict[str, FanOut] = {}  # by table: the round that still takes candidates
        self._transcript = transcript
        self._memory = memory
        self._rounds = FanOuts(transcript)
        self._rivals: defaultdict[str, list[Work]] = defaultdict(list)  # each table's last round
        self._has_finisher: set[FanOut] = set()
        self._running: Counter[FanOut] = Counter()
        self._ends: dict[FanOut, Place] = {}  # where each round stopped taking candidates

    def enter(
        self, table: str, work: Work, place: Place, known: dict[str, Any], *, follows_on: bool
    ) -> None:
        """A candidate starts, in the current round or a new one.

        It `follows_on` if the run had only been waiting for a rival child to start. It then belongs
        to the current round, even if that round already has a finisher.
        """
        fan_out = self.current.get(table)
        if fan_out is not None and fan_out in self._has_finisher:
            is_decided = fan_out.entry.winner == FIRST_COMPLETED and not follows_on
            if is_decided or fan_out.name_for(place, known, known["id"]) in fan_out.candidates:
                self._ends[fan_out], fan_out = place, None
        if fan_out is None:
            fan_out = self.current[table] = self._rounds.get(table, place, work.actor, place)
            self._leave_behind(self._rivals.pop(table, []), work.opened)
        name = fan_out.name_for(place, known, known["id"])
        is_retry = name in fan_out.candidates and not self._running[fan_out]
        if not is_retry:
            start = fan_out.enter(place, name)
            self._transcript.acts.append(start)
            name = start.branch.name
        self._running[fan_out] += 1
        self._rivals[table].append(work)
        work.fan_out, work.actor = fan_out, fan_out.candidates[name]

    def _leave_behind(self, rivals: list[Work], event_id: int) -> None:
        """A new round is a new request, so the calls of the last round's losers count as known.

        Otherwise an equal call in the new round would look like a repeat of one of them.
        """
        for rival in rivals:
            if rival.call:
                self._memory.assume(rival.call)
            elif rival.memory:
                self._memory.absorb(rival.memory)
            rival.closed = rival.closed or event_id

    def leave(self, fan_out: FanOut, candidate: Branch, place: Place, *, completed: bool) -> None:
        """A candidate ends."""
        self._running[fan_out] -= 1
        if completed:
            self._has_finisher.add(fan_out)
            fan_out.completed(place, candidate)

    def move_on(self, place: Place) -> None:
        """The run does something else, so a round that has a finisher takes no more candidates."""
        for table, fan_out in list(self.current.items()):
            if fan_out in self._has_finisher:
                self._ends[self.current.pop(table)] = place

    def conclude(self, end: Place | None, result: dict[str, Any] | None) -> None:
        """Decide every round. `end` is where the run closed; `result`, what it completed with."""
        for fan_out in self._rounds:
            fan_out.end = end
            if end is not None and not fan_out.by_completion:
                winners = [] if result is None else fan_out.winners_in(result)
                fan_out.offer(self._ends.get(fan_out, end), winners)
        self._rounds.conclude()
