"""Where a call was made.

Every call lies in a `Frame`, and frames nest: a retry loop in a tool's call, in a try of a node.
The outermost belongs to a `Root`: a run of the program, a test, or a request that it served.

The rest is LangGraph's. A `Thread` is a tree of checkpoints (`Point`). A `Superstep` leads from one
checkpoint to the next, and runs `Task`s, each of which may take several tries.
"""

import math
from collections.abc import Iterator

from msgspec import Struct, field, structs

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.transcript import Branch, Call, Place, Unit
from specaudit.recorder import facts
from specaudit.recorder.meaning import Exchange

Facts = list[tuple[int, facts.Fact]]  # each with its line


class DanglingError(LookupError):
    """A fact speaks of a run or a frame that no earlier fact made."""


class Root(Struct, eq=False):
    """A run of the program, a test or a served request. It has nothing to do with the next."""

    branch: Branch  # a run that follows a crash has that of the run that crashed
    world: str  # the test or run, within which a service is taken to remember its keys


class Job(Struct, eq=False):
    """What a graph does with one input, through all its resumes."""

    thread: "Thread"
    input: object  # equal for equal input to one graph, or None if that is not known
    redoes: "Job | None" = None  # the first failed job that this one is a retry of
    is_redone: bool = False
    can_resume: bool = False  # its checkpoints outlive the process
    end: facts.End | None = None  # of its latest run
    failed: str | None = None  # the latest node that raised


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
    attempt: "Frame | None" = None  # of a retry loop around the whole graph

    @property
    def is_nested(self) -> bool:
        """Whether it is a subgraph's run."""
        return self.caller is not None and self.caller.run is not None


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


class Frame(Struct, eq=False):
    """A try of a task, a call of a tool, or an attempt of a retry loop."""

    fact: facts.Try | facts.ToolCall | facts.RetryAttempt | None  # None for the frame of a root
    parent: "Frame | None"
    memory: Memory
    root: Root
    run: Invocation | None = None
    task: Task | None = None  # the innermost that it is part of
    job: Job | None = None
    depth: int = 0
    is_rejected: bool = False  # a person refused this call, or one around it
    try_of: Task | None = None  # if it is itself a try
    call: "RecordedCall | None" = None  # a tool's, or that of a node with `node = true`
    asked: tuple[str | None, str | None] = (None, None)  # the model's message, and its call id
    end: facts.End | None = None
    culprit: "RecordedCall | None" = None  # the latest call inside it that did not return
    awaiting: tuple[FanOut, ...] = ()  # fan-outs inside it whose winner is still to be named
    # Calls and tasks that overlap in time inside one frame are a wave, and count as parallel.
    running: int = 0  # how many are running inside this frame
    waves: int = 0  # how many waves have begun inside it
    wave: int = 0  # the number of its own wave, inside its parent

    def inner(self, fact: facts.ToolCall | facts.RetryAttempt) -> "Frame":
        """A call or an attempt inside this frame. What it learns is lost unless it returns."""
        memory, depth = self.memory.copy(), self.depth + 1
        frame = Frame(fact, self, memory, self.root, self.run, self.task, self.job, depth)
        frame.is_rejected = self.is_rejected
        if self.call is None:
            frame.asked = self.asked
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

    def in_its_try(self) -> list["Frame"]:
        """This frame and those around it, as far as the nearest try of a task."""
        frames = [frame := self]
        while frame.parent is not None and frame.try_of is None:
            frames.append(frame := frame.parent)
        return frames

    def callers(self) -> list["RecordedCall"]:
        """The calls that answer for what is done in this frame, from the inside out."""
        return [frame.call for frame in self.in_its_try() if frame.call]

    def locate(self, place: Place, at: str | None) -> Place:
        """The place of a fact in this frame, with where that is in the framework's words."""
        if (task := self.task) is None:
            origin = self.root.branch.name
        else:
            start = task.step.start
            origin = f"{start.thread.unit.name}, checkpoint {start.id}, node {task.node}"
        return structs.replace(place, origin=origin, at=at)

    @property
    def actor(self) -> Branch | None:
        """The candidate or the timeline that it works for, if it is part of a graph."""
        return (self.task.candidate or self.task.step.timeline) if self.task else None

    @property
    def scope(self) -> object:
        """Equal calls are related only if they have this in common."""
        if self.task is None:
            return self.root.branch
        thread = self.task.step.start.thread
        return thread.retries or thread

    @property
    def loop(self) -> str | None:
        """The retry loop that it is an attempt of."""
        return self.fact.loop if isinstance(self.fact, facts.RetryAttempt) else None

    @property
    def tool_name(self) -> str | None:
        """The innermost tool whose call it is, or is part of."""
        return next((f.call.tool.name for f in self.outward() if f.call and not f.try_of), None)

    @property
    def succeeded(self) -> bool:
        """Whether it has returned."""
        return self.end is not None and self.end.how == "returned"


class RecordedCall(Call, kw_only=True):
    """A call of a tool, a try of a node with `node = true`, or a request."""

    actor: Branch
    fact: facts.AnyCall
    frame: Frame  # its own; a request has none, so this is the one around it
    memory: Memory  # what its caller knew
    earlier: "RecordedCall | None" = None
    error: tuple[int, str] = (0, "")  # the place and name of the last failure before it
    model_calls: int = 0  # how many requests to a model came before it
    raised_at: float = math.inf  # the place where the code that made it went on to raise
    # For a request:
    exchange: Exchange | None = None
    owner: "RecordedCall | None" = None  # the call of a declared tool, which stands for it
    # For a tool or a node:
    requests: list["RecordedCall"] = field(default_factory=list)  # that it sent, but no reads
    is_explained: bool = False  # it sent a read, handed off, or ran a graph
    is_out_of_sight: bool = False  # it started a program, or opened a connection, that no tap sees

    @property
    def request(self) -> facts.Request | None:
        """Its fact, if it is a request."""
        return self.exchange.request if self.exchange else None

    @property
    def last_sent(self) -> "RecordedCall":
        """A tool's latest request, or else the call itself."""
        return self.requests[-1] if self.requests else self

    @property
    def succeeded(self) -> bool:
        """Whether its caller got a result, and no error."""
        if self.exchange is None:
            return self.frame.succeeded
        receipt = self.exchange.receipt
        return self.exchange.outcome == "ok" and not (receipt and receipt.broken)

    @property
    def ended(self) -> float:
        """When it ended. One that never did is taken to be still running."""
        end = self.exchange.reply if self.exchange else self.frame.end
        return (end and end.ts) or math.inf

    @property
    def may_lose(self) -> bool:
        """Whether it was speculated, or its branch was thrown away."""
        return any(branch.unit.speculative or branch.lost for branch in lineage(self.actor))

    def raised_before(self, later: "RecordedCall") -> bool:
        """Whether the code that made it raised before the later call, and was not cleaning up."""
        return self.raised_at < later.place.order and not self.fact.handling

    def applied_before(self) -> "RecordedCall | None":
        """The latest call that this one repeats, not on purpose, and that may have been applied."""
        call = self
        while call.earlier is not None and call.verdict != "meant":
            call = call.earlier
            if call.outcome != "failed":
                return call
        return None

    @property
    def duplicates(self) -> "RecordedCall | None":
        """The same, but only if this one may have been applied too."""
        return None if self.outcome == "failed" else self.applied_before()


def lineage(branch: Branch | None) -> Iterator[Branch]:
    """A branch and those that it is part of, from the inside out."""
    while branch is not None:
        yield branch
        branch = branch.unit.parent
