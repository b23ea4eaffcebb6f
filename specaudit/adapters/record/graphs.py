"""Follows LangGraph's runs, checkpoints and tasks, and tells which timelines were abandoned."""

from collections import Counter

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch, Place, Transcript
from specaudit.adapters.record.model import (
    DanglingError,
    Frame,
    Invocation,
    Job,
    Point,
    Superstep,
    Task,
    Thread,
)
from specaudit.adapters.record.winners import Winners
from specaudit.recorder.facts import Checkpoint, End, Run, Spawn, Try, Update

# The ways in which a thread leaves one timeline for another, in the words of a report.
_REPLAY = "time travel (a replay from an earlier checkpoint)"
_FORK = "time travel (update_state on an earlier checkpoint)"
_NEW_INPUT = "time travel (new input on an earlier checkpoint)"
_UNSAVED = "a restart from the last saved checkpoint (a crash, or two runs of the thread at once)"


class Graphs:
    """The runs and threads of every graph in a history."""

    def __init__(self, transcript: Transcript) -> None:
        self.runs: dict[str, Invocation] = {}
        self.nodes: set[str] = set()  # the names of those that ran
        self._transcript = transcript
        self._winners = Winners(transcript)
        self._threads: list[Thread] = []
        self._by_id: dict[str | None, Thread] = {}
        self._points: dict[tuple[str | None, str | None], Point] = {}
        self._steps: list[Superstep] = []
        self._failed: dict[object, Job] = {}  # by input
        self._attempted: dict[str | None, tuple[Frame, Job]] = {}  # the latest under each retry

    def begin(self, fact: Run, around: Frame) -> None:
        """A run starts from the checkpoint that it loaded."""
        # Around a whole graph, a retry loop remembers nothing: the graph's thread does.
        caller = around if around.task or around.tool_name else None
        point = self._points.get((fact.thread, fact.start)) or self._first_point(fact, caller)
        job = around.job or point.thread.job
        run = self.runs[fact.id] = Invocation(point, caller, None, fact, around.root, job)
        if not run.is_nested:
            point.thread.unfinished += 1
            if point.has_child or point.thread.head not in (None, point):
                run.rewind = _REPLAY if fact.addressed else _UNSAVED
        if around.task:
            around.task.step.nested.append(run)
        if caller is None and around.loop:
            run.attempt = around
        for call in around.callers() if around.call else ():
            call.is_explained = True

    def checkpoint(self, fact: Checkpoint, place: Place) -> None:
        """A run reaches a checkpoint."""
        run = self._run(fact.run)
        if run.rewind == _REPLAY:
            run.rewind = {"input": _NEW_INPUT, "update": _FORK}.get(fact.source, _REPLAY)
        point = _child(run.point, fact.id, fact.source, run.step, run.rewind)
        if fact.source == "input" and run.caller is not None:
            point.memory, point.awaiting = run.caller.memory.copy(), ()
            if run.caller.run is not None:
                point.thread = run.caller.run.point.thread
        if not run.is_nested:
            point.thread.head = point
            if fact.source == "input":
                self._begin_job(run)
        self._points[run.fact.thread, fact.id] = run.point = point
        run.step = None
        if point.awaiting or (point.step and point.step.fan_outs):
            origin = f"{point.thread.unit.name}, checkpoint {fact.id}"
            self._winners.reached(point, fact.state, place.noting(origin))

    def update(self, fact: Update, place: Place) -> None:
        """`update_state` makes a checkpoint."""
        thread = self._by_id.get(fact.thread) or self._new_thread(fact.thread)
        parent = self._points.get((fact.thread, fact.parent))
        if fact.parent is None and not fact.nested:
            parent = thread.head
        parent = parent or Point(fact.parent, thread, Memory())
        rewind = _FORK if parent.has_child else None
        point = self._points[fact.thread, fact.id] = _child(parent, fact.id, "update", None, rewind)
        if not fact.nested:
            thread.head = point
        origin = f"{point.thread.unit.name}, update_state, checkpoint {fact.id}"
        self._winners.reached(point, fact.state, place.noting(origin))

    def spawn(self, fact: Spawn, spawner: Frame) -> None:
        """A frame calls a `@task`, which runs or gives back its saved result."""
        if spawner.task is None:
            raise DanglingError
        step = spawner.task.step
        if not fact.reused:
            step.spawned[fact.task] = spawner, spawner.memory.copy()
        elif (task := step.tasks.get(fact.task)) and task.latest and task.latest.succeeded:
            spawner.memory.absorb(task.latest.memory)

    def begin_try(self, fact: Try, place: Place) -> Frame:
        """A node or a `@task` begins to run. It knows only what its checkpoint or caller did."""
        run = self._run(fact.run)
        step = run.step or self._begin_step(run)
        spawner, memory = step.spawned.get(fact.task, (None, run.point.memory))
        parent = spawner or run.caller
        if (task := step.tasks.get(fact.task)) is None:
            candidate = parent.task.candidate if parent and parent.task else None
            task = Task(fact.task, fact.node, step, candidate, None, bool(spawner), fact.after)
            step.tasks[fact.task] = task
        depth = parent.depth + 1 if parent else 0
        frame = Frame(fact, parent, memory.copy(), run.root, run, task, run.job, depth, try_of=task)
        if task.latest is None:
            self.nodes.add(fact.node)
            if fact.index is not None or self._transcript.policy.speculation:
                self._winners.add_candidate(task, fact, frame.locate(place, fact.at), spawner)
        else:
            task.latest.memory.discard()
            if fact.at is not None:
                self._transcript.survey.rerun_nodes[fact.node] = fact.at
        task.latest = frame
        task.tries += 1
        if spawner:
            frame.begin_among_siblings()
        return frame

    def end_try(self, frame: Frame, task: Task, fact: End, place: Place) -> None:
        """A try of a task ends."""
        if fact.how == "returned" and task.fan_out and task.candidate:
            task.fan_out.completed(frame.locate(place, None), task.candidate)
        elif fact.how == "raised":
            task.step.failed = task.node
            if frame.job and (frame.parent is None or frame.job.failed is None):
                frame.job.failed = task.node

    def end(self, fact: End, place: Place) -> None:
        """A run ends. If it returned, its caller learns what it did."""
        run = self.runs[fact.of]
        caller, point = run.caller, run.point
        if not run.is_nested:
            self._end_job(run, fact, place)
        if caller is None or fact.how != "returned":
            return
        caller.awaiting += self._winners.undecided(point)
        for frame in run.step.finished() if run.step else ():  # it left by Command.PARENT
            caller.memory.absorb(frame.memory)
        while point.parent is not None and point.source != "input":
            caller.memory.absorb(point.memory)
            point = point.parent

    def finish(self) -> None:
        """Name the abandoned timelines, and decide the fan-outs."""
        points, steps = _past_of([thread.head for thread in self._threads if thread.head])
        reached = {point.step: point for point in self._points.values() if point not in points}
        names: dict[Point, str] = {}  # of the timeline that leads to a lost checkpoint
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
        self._winners.decide(points)

    def _run(self, id: str) -> Invocation:
        if id not in self.runs:
            raise DanglingError
        return self.runs[id]

    def _begin_step(self, run: Invocation) -> Superstep:
        """A resume joins the step that was left unfinished."""
        point = run.point
        if point.open_step is None:
            timeline = Branch.kept(point.thread.unit)
            point.open_step = Superstep(point, timeline, run.rewind or point.rewind)
            self._steps.append(point.open_step)
        step = run.step = point.open_step
        run.steps.append(step)
        if not run.is_nested:
            point.thread.head = point
            if run.job is None:  # it began before the record
                self._begin_job(run)
            elif run.job.end is not None:
                run.job.end = run.job.failed = None
        return step

    def _begin_job(self, run: Invocation) -> None:
        """New input begins a job. It redoes one that had the same input and failed."""
        fact, thread, previous = run.fact, run.point.thread, run.point.thread.job
        given = fact.input and (run.root.world, fact.graph, fact.input)
        job = run.job = thread.job = Job(thread, given)
        job.can_resume = fact.saver is not None and "Memory" not in fact.saver
        failed = self._failed.pop(given, None)
        if given and previous and previous.end is None and previous.input == given:
            failed = previous  # its process was killed
        if attempt := run.attempt:
            earlier_attempt, earlier = self._attempted.get(attempt.loop, (attempt, None))
            self._attempted[attempt.loop] = attempt, job
            if earlier_attempt is not attempt and not earlier_attempt.succeeded:
                failed = failed or earlier
        if failed is not None:
            job.redoes, failed.is_redone = failed.redoes or failed, True
            if previous is None:
                thread.retries = failed.thread.retries or failed.thread

    def _end_job(self, run: Invocation, fact: End, place: Place) -> None:
        """The run of a whole graph ends. If it returned, its fan-outs must have been decided."""
        run.point.thread.unfinished -= 1
        if (job := run.job) is not None:
            job.end = fact
            if fact.how in ("raised", "cancelled") and job.input is not None:
                self._failed[job.input] = job
            elif self._failed.get(job.input) is job:
                del self._failed[job.input]
        for fan_out in run.point.awaiting if fact.how == "returned" else ():
            fan_out.end = place.noting(run.point.thread.unit.name)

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


def _past_of(heads: list[Point]) -> tuple[set[Point], set[Superstep]]:
    """The work that led to these checkpoints, also through a subgraph's."""
    points: set[Point] = set()
    steps: set[Superstep] = set()
    waiting: list[Point | Superstep | None] = [*heads, *(head.open_step for head in heads)]
    while waiting:
        item = waiting.pop()
        if type(item) is Point and item not in points:
            points.add(item)
            waiting += (item.parent, item.step)
        elif type(item) is Superstep and item not in steps:
            steps.add(item)
            waiting.append(item.start)
            for run in item.nested:
                waiting += (run.point, *run.steps)
    return points, steps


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
