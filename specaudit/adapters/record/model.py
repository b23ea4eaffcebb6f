"""The shape of a thread: a tree of checkpoints, with the work that was done on each edge."""

from dataclasses import dataclass, field

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.tools import Ending
from specaudit.adapters.common.transcript import Branch, Call, Unit

# What parts a timeline from the one that it replaced.
REPLAY = "time travel (a replay from an earlier checkpoint)"
FORK = "time travel (update_state on an earlier checkpoint)"
NEW_INPUT = "time travel (new input on an earlier checkpoint)"
UNSAVED = "a restart from the last saved checkpoint (a crash, or two runs of the thread at once)"


@dataclass(eq=False, slots=True)
class Thread:
    """A thread, or a run that has no checkpointer."""

    id: str | None
    unit: Unit
    head: "Point | None" = None
    unfinished: int = 0  # runs that have not ended


@dataclass(eq=False, slots=True)
class Point:
    """A checkpoint."""

    id: str | None
    thread: Thread
    memory: Memory
    parent: "Point | None" = None
    edge: "Edge | None" = None  # the work that led here
    source: str = "input"
    rewind: str | None = None  # the latest time travel on the way here
    awaiting: tuple[FanOut, ...] = ()  # the fan-outs whose winner a later state may name
    open_edge: "Edge | None" = None  # work from here that has reached no checkpoint
    has_child: bool = False


@dataclass(eq=False, slots=True)
class Edge:
    """One step from a checkpoint, with all its retries and resumes."""

    start: Point
    timeline: Branch
    rewind: str | None
    tasks: dict[str, "Task"] = field(default_factory=dict)
    fan_outs: dict[FanOut, None] = field(default_factory=dict)
    turns: dict[Branch | None, Turn] = field(default_factory=dict)
    nested: list["Invocation"] = field(default_factory=list)
    spawned: dict[str, tuple["Frame", Memory]] = field(default_factory=dict)
    sent: set[str] = field(default_factory=set)  # the nodes that were sent work
    failed: str | None = None  # the latest node that raised

    def finished(self) -> list["Frame"]:
        """The last try of each of the step's own tasks, where it returned."""
        tries = (task.latest for task in self.tasks.values() if not task.is_spawned)
        return [frame for frame in tries if frame and frame.succeeded]


@dataclass(eq=False, slots=True)
class Invocation:
    """One run of a graph or a subgraph."""

    point: Point
    caller: "Frame | None"
    rewind: str | None
    edge: Edge | None = None
    edges: list[Edge] = field(default_factory=list)


@dataclass(eq=False, slots=True)
class Task:
    """A node or a `@task` in one step."""

    id: str
    node: str
    edge: Edge
    candidate: Branch | None  # the innermost that it is, or is part of
    fan_out: FanOut | None = None  # if it is itself a candidate
    is_spawned: bool = False
    latest: "Frame | None" = None


@dataclass(eq=False, slots=True)
class Frame:
    """A try of a task, a call of a tool, or an attempt of a retry loop."""

    parent: "Frame | None"
    memory: Memory
    run: Invocation | None
    task: Task | None
    is_try: bool = False
    call: Call | None = None
    asked: tuple[str | None, str | None] = (None, None)  # for a wrapper: its message and call id
    ending: Ending | None = None
    culprit: "Frame | None" = None  # the latest call inside it that did not return
    awaiting: tuple[FanOut, ...] = ()
    depth: int = 0

    def __post_init__(self) -> None:
        self.depth = self.parent.depth + 1 if self.parent else 0

    def inner(self) -> "Frame":
        """A call or an attempt inside this frame. What it learns is lost unless it returns."""
        return Frame(self, self.memory.copy(), self.run, self.task)

    @property
    def actor(self) -> Branch | None:
        """The candidate or the timeline that it works for."""
        return (self.task.candidate or self.task.edge.timeline) if self.task else None

    @property
    def tool_call(self) -> Call | None:
        """The innermost call of a tool that it is, or is part of."""
        frame: Frame | None = self
        while frame and (frame.is_try or frame.call is None):
            frame = frame.parent
        return frame.call if frame else None

    @property
    def succeeded(self) -> bool:
        """Whether it has returned."""
        return self.ending is not None and self.ending.how == "returned"
