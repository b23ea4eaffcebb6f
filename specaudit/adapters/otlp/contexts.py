"""What is known at a span: its session, its agent's run, its LangGraph task and its actor."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch, Call
from specaudit.adapters.otlp.attempts import Attempt
from specaudit.adapters.otlp.graphs import Node, Step, Steps
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.traces import Run, Tree


@dataclass(eq=False)
class Session:
    """A conversation, or the traces of one job."""

    branch: Branch
    steps: Steps = field(default_factory=lambda: Steps(Memory()))  # it holds the session's memory
    subgraphs: dict[str, Steps] = field(default_factory=dict)
    tasks: dict[str, "Task"] = field(default_factory=dict)  # each one's latest try
    failure: tuple[int, str] | None = None  # when work last failed, and its name
    restarts: int = 0  # how often work that had made calls was begun again
    doubts: Counter[str] = field(default_factory=Counter)  # unknown outcomes, by effect


@dataclass(eq=False)
class Task:
    """One try of a LangGraph task."""

    node: Node
    context: "Context"
    outer: "Task | None"
    graph: Steps | None = None  # where its results go; a `@task` has none
    step: Step | None = None
    saved: list[Memory] = field(default_factory=list)  # of its `@task`s that never ran again

    def outwards(self) -> Iterator["Task"]:
        """This try, and those around it."""
        task: Task | None = self
        while task:
            yield task
            task = task.outer


class Context(Struct, eq=False):
    """A span, as the place where calls are made."""

    span: Span
    order: int  # of its start, among all starts and ends
    parent: "Context | None"
    session: Session
    tree: Tree
    run: Run
    memory: Memory
    actor: Branch
    task: Task | None = None  # the innermost one around it
    node: Node | None = None  # if it is that task's own span
    fan_out: FanOut | None = None  # if it is a candidate
    made: "Made | None" = None  # if it is a call
    has_calls: bool = False  # that matter, inside it


class Made(Struct, eq=False):
    """A call, and the setting in which it was made."""

    call: Call
    attempt: Attempt
    context: Context
    turn: Span | None  # the request to a model that came last before it
    restarts: int  # of its session, so far
    numbered: Call | None = None  # what stands for it in a `Memory`
