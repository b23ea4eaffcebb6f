"""Where a call was made.

Every call has a `Frame`, and frames nest: a request in a tool's call, in a try of a node. The
outermost belongs to a `Root`, which is a run of the program, a test or a request that it served.

The rest is LangGraph's. A `Thread` is a tree of checkpoints (`Point`). A `Superstep` leads from one
checkpoint to the next, and runs `Task`s, each of which may take several tries.
"""

from collections.abc import Iterator

from msgspec import Struct

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.transcript import Branch, Call, Unit
from specaudit.recorder import facts
from specaudit.recorder.meaning import Exchange

# The ways in which a thread leaves one timeline for another, in the words of a report.
REPLAY = "time travel (a replay from an earlier checkpoint)"
FORK = "time travel (update_state on an earlier checkpoint)"
NEW_INPUT = "time travel (new input on an earlier checkpoint)"
UNSAVED = "a restart from the last saved checkpoint (a crash, or two runs of the thread at once)"


class Root(Struct, eq=False):
    """A run of the program, a test or a served request. It has nothing to do with the next."""

    branch: Branch  # a run that follows a crash has that of the run that crashed
    world: str  # the test or run, within which a service is taken to remember its keys


class Job(Struct, eq=False):
    """What a graph does with one input, through all its resumes."""

    thread: "Thread"
    input: object  # equal for equal input to one graph, or None if that is not known
    previous: "Job | None"  # on the same thread
    redoes: "Job | None" = None  # the first failed job that this one is a retry of
    is_redone: bool = False
    can_resume: bool = False  # its checkpoints outlive the process
    end: facts.End | None = None  # of its latest run
    failed: str | None = None  # the latest node that raised

    @property
    def is_paused(self) -> bool:
        """Whether it waits for a resume."""
        return self.end is not None and self.end.how == "interrupted"


class Thread(Struct, eq=False):
    """A thread, or a run that has no checkpointer."""

    id: str | None
    unit: Unit
    head: "Point | None" = None
    unfinished: int = 0  # runs that have not ended
    job: Job | None = None  # its latest
    retries: "Thread | None" = None  # the thread whose failed job this one was started to retry


class Point(Struct, eq=False):
    """A checkpoint."""

    id: str | None
    thread: Thread
    memory: Memory
    parent: "Point | None" = None
    step: "Superstep | None" = None  # the work that led here
    source: str = "input"
    rewind: str | None = None  # the latest time travel on the way here
    awaiting: tuple[FanOut, ...] = ()  # the fan-outs whose winner a later state may name
    open_step: "Superstep | None" = None  # work from here that has reached no checkpoint
    has_child: bool = False


class Superstep(Struct, eq=False):
    """One step from a checkpoint, with all its retries and resumes."""

    start: Point
    timeline: Branch
    rewind: str | None
    tasks: dict[str, "Task"] = {}
    fan_outs: dict[FanOut, None] = {}
    turns: dict[Branch | None, Turn] = {}
    nested: list["Invocation"] = []  # the runs of subgraphs inside it
    spawned: dict[str, tuple["Frame", Memory]] = {}  # each `@task`'s caller, and what that knew
    sent: dict[str, None] = {}  # the nodes that were sent work
    failed: str | None = None  # the latest node that raised
    handoff: str | None = None  # the tool that passed control to the parent graph

    def finished(self) -> list["Frame"]:
        """The last try of each of the step's own tasks, where it returned."""
        return [
            task.latest
            for task in self.tasks.values()
            if not task.is_spawned and task.latest and task.latest.succeeded
        ]


class Invocation(Struct, eq=False):
    """One run of a graph or a subgraph."""

    point: Point
    caller: "Frame | None"
    rewind: str | None
    fact: facts.Run
    root: Root
    job: Job | None = None  # a subgraph's is that of the graph around it
    step: Superstep | None = None
    steps: list[Superstep] = []


class Task(Struct, eq=False):
    """A node or a `@task` in one step."""

    id: str
    node: str
    step: Superstep
    candidate: Branch | None  # the innermost speculative candidate that it is, or runs inside
    fan_out: FanOut | None = None  # if it is itself a candidate
    is_spawned: bool = False
    after: tuple[str, ...] = ()  # the nodes of the step before that led to it, if that is known
    latest: "Frame | None" = None
    tries: int = 0

    @property
    def origin(self) -> str:
        """Where it ran, in LangGraph's words."""
        start = self.step.start
        return f"{start.thread.unit.name}, checkpoint {start.id}, node {self.node}"


class Frame(Struct, eq=False):
    """A try of a task, a call of a tool, a request, or an attempt of a retry loop."""

    fact: facts.Try | facts.AnyCall | facts.RetryAttempt | None  # None for the frame of a root
    parent: "Frame | None"
    memory: Memory
    root: Root
    run: Invocation | None = None
    task: Task | None = None
    job: Job | None = None
    depth: int = 0
    is_try: bool = False
    is_rejected: bool = False  # a person refused this call, or one around it
    is_unwound: bool = False  # the function that made this call went on to raise
    is_unanswered: bool = False  # it is a request that may have been applied, or its last was
    call: Call | None = None
    exchange: Exchange | None = None  # a request's
    client: str | None = None  # the package that sent it, or its latest request
    asked: tuple[str | None, str | None] = (None, None)  # the model's message, and its call id
    end: facts.End | None = None
    culprit: "Frame | None" = None  # the latest call inside it that did not return
    error: tuple[int, str] = (0, "")  # the place and name of the last failure before it
    model_calls: int = 0  # how many requests to a model came before it
    awaiting: tuple[FanOut, ...] = ()  # fan-outs inside it whose winner is still to be named
    # Calls and tasks that overlap in time inside one frame are a wave, and count as parallel.
    running: int = 0  # how many are running inside this frame
    waves: int = 0  # how many waves have begun inside it
    wave: int = 0  # the number of its own wave, inside its parent

    def inner(self, fact: facts.AnyCall | facts.RetryAttempt) -> "Frame":
        """A call or an attempt inside this frame. What it learns is lost unless it returns."""
        memory, depth = self.memory.copy(), self.depth + 1
        frame = Frame(fact, self, memory, self.root, self.run, self.task, self.job, depth)
        frame.is_rejected = self.is_rejected
        return frame

    def begin_among_siblings(self) -> None:
        """Join the wave of those that are running, or begin a new one."""
        if (parent := self.parent) is not None:
            parent.waves += not parent.running
            parent.running += 1
            self.wave = parent.waves

    def outward(self) -> list["Frame"]:
        """This frame and those around it."""
        frames = [frame := self]
        while frame.parent is not None:
            frames.append(frame := frame.parent)
        return frames

    def in_its_try(self) -> Iterator["Frame"]:
        """This frame and those around it, as far as the nearest try of a task."""
        for frame in self.outward():
            yield frame
            if frame.is_try:
                return

    @property
    def actor(self) -> Branch | None:
        """The candidate or the timeline that it works for, if it is part of a graph."""
        return (self.task.candidate or self.task.step.timeline) if self.task else None

    @property
    def origin(self) -> str:
        """Where it ran, for a report."""
        return self.task.origin if self.task else self.root.branch.name

    @property
    def scope(self) -> object:
        """Equal calls are related only if they have this in common."""
        if self.task is None:
            return self.root.branch
        thread = self.task.step.start.thread
        return thread.retries or thread

    @property
    def tool_call(self) -> Call | None:
        """The innermost call of a tool that it is, or is part of."""
        return next((f.call for f in self.outward() if f.call and not f.is_try), None)

    @property
    def succeeded(self) -> bool:
        """Whether it has returned."""
        if self.exchange is not None:
            receipt = self.exchange.receipt
            return self.exchange.outcome == "ok" and not (receipt and receipt.broken)
        return self.end is not None and self.end.how == "returned"


def lineage(branch: Branch | None) -> Iterator[Branch]:
    """A branch and those that it is part of, from the inside out."""
    while branch is not None:
        yield branch
        branch = branch.unit.parent
