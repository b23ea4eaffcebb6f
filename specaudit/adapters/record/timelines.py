"""Grows each thread's tree of checkpoints, and tells which timelines were abandoned."""

from collections import Counter

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch, Transcript
from specaudit.adapters.record.model import (
    FORK,
    NEW_INPUT,
    REPLAY,
    UNSAVED,
    Frame,
    Invocation,
    Job,
    Point,
    Superstep,
    Thread,
)
from specaudit.recorder.facts import End, RetryAttempt, Run, Update


class Timelines:
    """The checkpoints of every thread in a history."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._threads: list[Thread] = []
        self._by_id: dict[str | None, Thread] = {}
        self._points: dict[tuple[str | None, str], Point] = {}
        self._failed: dict[object, Job] = {}  # by input
        self._attempted: dict[str, tuple[Frame, Job]] = {}  # the latest under each retry loop
        self._attempts: dict[Invocation, Frame] = {}  # the attempt of a retry loop around a run
        self._steps: list[Superstep] = []

    def begin(self, fact: Run, around: Frame) -> Invocation:
        """A run starts from the checkpoint that it loaded."""
        # Around a whole graph, a retry loop remembers nothing: the graph's thread does.
        caller = around if around.task or around.tool_call else None
        point = self._points.get((fact.thread, fact.start or ""))
        if point is None:
            point = self._first_point(fact, caller)
        rewind = None
        if not _is_nested(caller):
            point.thread.unfinished += 1
            if point.has_child or point.thread.head not in (None, point):
                rewind = REPLAY if fact.addressed else UNSAVED
        run = Invocation(point, caller, rewind, fact, around.root, around.job or point.thread.job)
        if around.task:
            around.task.step.nested.append(run)
        if caller is None and isinstance(around.fact, RetryAttempt):
            self._attempts[run] = around
        return run

    def end(self, run: Invocation, fact: End) -> None:
        """A whole graph's run ends."""
        run.point.thread.unfinished -= 1
        if (job := run.job) is not None:
            job.end = fact
            if fact.how in ("raised", "cancelled") and job.input is not None:
                self._failed[job.input] = job
            elif self._failed.get(job.input) is job:
                del self._failed[job.input]

    def _begin_job(self, run: Invocation) -> None:
        """New input begins a job. It redoes one that had the same input and failed."""
        fact, thread = run.fact, run.point.thread
        given = fact.input and (run.root.world, fact.graph, fact.input)
        job = run.job = thread.job = Job(thread, given, thread.job)
        job.can_resume = fact.saver is not None and "Memory" not in fact.saver
        failed = self._failed.pop(given, None)
        if job.previous and job.previous.end is None and job.previous.input == given is not None:
            failed = job.previous  # its process was killed
        if (attempt := self._attempts.get(run)) and isinstance(attempt.fact, RetryAttempt):
            loop = attempt.fact.loop or attempt.fact.id
            earlier_attempt, earlier = self._attempted.get(loop, (attempt, None))
            self._attempted[loop] = attempt, job
            if earlier_attempt is not attempt and not earlier_attempt.succeeded:
                failed = failed or earlier
        if failed is not None:
            job.redoes, failed.is_redone = failed.redoes or failed, True
            if job.previous is None:
                thread.retries = failed.thread.retries or failed.thread

    def step(self, run: Invocation) -> Superstep:
        """The step that a run is on. A resume joins the step that was left unfinished."""
        if run.step is None:
            point = run.point
            if point.open_step is None:
                point.open_step = Superstep(
                    point, Branch.kept(point.thread.unit), run.rewind or point.rewind
                )
                self._steps.append(point.open_step)
            run.step = point.open_step
            run.steps.append(run.step)
            if not _is_nested(run.caller):
                point.thread.head = point
                if run.job is None:  # it began before the record
                    self._begin_job(run)
                elif run.job.end is not None:
                    run.job.end = run.job.failed = None
        return run.step

    def advance(self, run: Invocation, checkpoint: str, source: str) -> Point:
        """A run reaches a checkpoint."""
        if run.rewind == REPLAY:
            run.rewind = {"input": NEW_INPUT, "update": FORK}.get(source, REPLAY)
        point = _child(run.point, checkpoint, source, run.step, run.rewind)
        if source == "input" and run.caller is not None:
            point.memory, point.awaiting = run.caller.memory.copy(), ()
            if run.caller.run is not None:
                point.thread = run.caller.run.point.thread
        if not _is_nested(run.caller):
            point.thread.head = point
            if source == "input":
                self._begin_job(run)
        self._points[run.fact.thread, checkpoint] = run.point = point
        run.step = None
        return point

    def update(self, fact: Update) -> Point:
        """`update_state` makes a checkpoint."""
        thread = self._by_id.get(fact.thread) or self._new_thread(fact.thread)
        parent = self._points.get((fact.thread, fact.parent or ""))
        if parent is None and fact.parent is None and not fact.nested:
            parent = thread.head
        parent = parent or Point(fact.parent, thread, Memory())
        rewind = FORK if parent.has_child else None
        point = self._points[fact.thread, fact.id] = _child(parent, fact.id, "update", None, rewind)
        if not fact.nested:
            thread.head = point
        return point

    def finish(self) -> set[Point]:
        """Name the abandoned timelines. Returns the checkpoints that the newest ones stem from."""
        points, steps = self._past_of_heads()
        names: dict[Point, str] = {}  # of the timeline that leads to a lost checkpoint
        reached = {point.step: point for point in self._points.values() if point not in points}
        counts: Counter[Thread] = Counter()
        for step in self._steps:
            if step in steps:
                continue
            if not step.timeline.lost:
                start, thread = step.start, step.start.thread
                while start.step is None and start.parent and start not in points:
                    start = start.parent
                if start not in names:
                    counts[thread] += 1
                step.timeline.name = names.pop(start, f"abandoned timeline {counts[thread]}")
            if step in reached:
                names[reached[step]] = step.timeline.name
            for inner in (inner for run in step.nested for inner in run.steps):
                if inner not in steps:
                    inner.timeline.name = step.timeline.name
        return points

    def _past_of_heads(self) -> tuple[set[Point], set[Superstep]]:
        """Work is kept if it led to the newest checkpoint, also through a subgraph's."""
        points: set[Point] = set()
        steps: set[Superstep] = set()
        heads = [thread.head for thread in self._threads if thread.head]
        waiting: list[Point | Superstep | None] = [*heads, *(head.open_step for head in heads)]
        while waiting:
            item = waiting.pop()
            if isinstance(item, Point) and item not in points:
                points.add(item)
                waiting += (item.parent, item.step)
            elif isinstance(item, Superstep) and item not in steps:
                steps.add(item)
                waiting.append(item.start)
                for run in item.nested:
                    waiting += (run.point, *run.steps)
        return points, steps

    def _first_point(self, fact: Run, caller: Frame | None) -> Point:
        """Where a run starts that loaded no checkpoint, or one from before the record."""
        thread = self._by_id.get(fact.thread) if fact.saver else None
        if caller and caller.run:
            thread = caller.run.point.thread
        elif thread is None or (fact.start is None and not _lost_its_checkpoints(thread, fact)):
            thread = self._new_thread(fact.thread)
        point = Point(fact.start, thread, caller.memory.copy() if caller else Memory())
        if fact.start is not None:
            self._points[fact.thread, fact.start] = point
            self._transcript.add_blind_spot(
                f"what {thread.unit.name} did before it was recorded, which a resume may repeat"
            )
        return point

    def _new_thread(self, name: str | None) -> Thread:
        unit = self._transcript.unit("a run with no thread" if name is None else f"thread {name}")
        self._threads.append(Thread(name, unit))
        self._by_id[name] = self._threads[-1]
        return self._threads[-1]


def _is_nested(caller: Frame | None) -> bool:
    return caller is not None and caller.run is not None


def _lost_its_checkpoints(thread: Thread, fact: Run) -> bool:
    """An empty thread under a known id is a new thread, unless a crash kept it from being saved."""
    return thread.unfinished > 0 and "Memory" not in (fact.saver or "")


def _child(
    parent: Point, id: str, source: str, step: Superstep | None, rewind: str | None
) -> Point:
    """The next checkpoint. It remembers the tasks that it is made of, and only in a `loop`."""
    step = step or parent.open_step
    point = Point(id, parent.thread, parent.memory.copy(), parent, step, source)
    point.rewind, point.awaiting = rewind or parent.rewind, parent.awaiting
    if step is not None and source == "loop":
        newer = list(step.fan_outs)
        for frame in step.finished():
            point.memory.absorb(frame.memory)
            newer += frame.awaiting
        if newer:
            # From here on, that part of the state speaks of the newer fan-out.
            taken = {fan_out.entry.winner for fan_out in newer}
            point.awaiting = (*(f for f in parent.awaiting if f.entry.winner not in taken), *newer)
    if parent.open_step is step:
        parent.open_step = None
    parent.has_child = True
    return point
