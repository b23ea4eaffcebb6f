"""The record that the recorder writes: one raw fact a line, decided on only when it is read.

A run is one invocation of a graph or subgraph. It makes checkpoints and tries of tasks. Tries,
calls and attempts are frames: whatever happens inside one names it as its `frame`.
"""

from typing import Any, Literal

from msgspec import Struct

RECORD_VERSION = 1
ABSENT = "absent"  # the version of a Store item that is not there

How = Literal["returned", "raised", "interrupted", "cancelled"]


class Line(Struct, tag_field="fact", kw_only=True, omit_defaults=True, gc=False):
    """What every fact has."""

    ts: float | None = None


class Opened(Line, tag="opened", kw_only=True):
    """A recording began. A file may hold several, one after another or side by side."""

    version: int
    id: str
    langgraph: str | None = None


class Closed(Line, tag="closed", kw_only=True):
    """A recording ended in good order."""

    of: str


class Gap(Line, tag="gap", kw_only=True):
    """The recorder missed something."""

    what: str


class Run(Line, tag="run", kw_only=True):
    """A graph was invoked, and loaded the checkpoint `start` or began afresh."""

    id: str
    frame: str | None = None
    thread: str | None = None
    start: str | None = None
    saver: str | None = None  # the checkpointer's class
    addressed: bool = False  # the caller named the checkpoint


class Checkpoint(Line, tag="checkpoint", kw_only=True):
    """A run reached a new state, whether or not a checkpointer saves it."""

    run: str
    id: str
    source: str  # input, loop, update or fork
    state: dict[str, Any] | None = None  # the small values that the step wrote


class Update(Line, tag="update", kw_only=True):
    """`update_state` made a checkpoint from `parent`, or else from the thread's newest."""

    thread: str
    id: str
    parent: str | None = None
    nested: bool = False  # it is a subgraph's
    state: dict[str, Any] | None = None


class Spawn(Line, tag="spawn", kw_only=True):
    """A frame called a `@task`. If it is `reused`, its saved result came back and nothing ran."""

    frame: str
    task: str
    reused: bool = False


class Try(Line, tag="try", kw_only=True):
    """A node or a `@task` began to run, from its run's latest checkpoint."""

    id: str
    run: str
    task: str
    node: str
    index: int | None = None  # its place among the `Send`s or `@task` calls
    input: Any = None  # small values of what it was sent
    at: str | None = None


class ToolCall(Line, tag="call", kw_only=True):
    """A tool is about to run."""

    id: str
    tool: str
    args: dict[str, Any]
    frame: str | None = None
    call_id: str | None = None
    message: str | None = None  # the id of the model's message that asked for it
    at: str | None = None
    adrift: bool = False  # a graph was running, and the call's thread belongs to none of its tasks


class Attempt(Line, tag="attempt", kw_only=True):
    """A retry loop inside a frame began to run its body."""

    id: str
    frame: str


class End(Line, tag="end", kw_only=True):
    """A frame or a run ended."""

    of: str
    how: How = "returned"
    result: Any = None
    errors: tuple[str, ...] = ()
    unsent: bool = False


class StoreAccess(Line, tag="store", kw_only=True):
    """Items of the Store are about to be written, or were read."""

    items: list[tuple[list[str], str, str]]  # namespace, key, and a digest of the value
    write: bool = False
    listed: list[str] | None = None  # a namespace under which these are all the items
    store: str | None = None  # tells in-memory stores apart
    frame: str | None = None
    at: str | None = None


Fact = (
    Opened
    | Closed
    | Gap
    | Run
    | Checkpoint
    | Update
    | Spawn
    | Try
    | ToolCall
    | Attempt
    | End
    | StoreAccess
)
