"""The state that the walk keeps for each session, LangGraph task, span and call."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from msgspec import Struct

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch, Call
from specaudit.adapters.otlp.attempts import Attempt
from specaudit.adapters.otlp.langgraph import Node, Step, Steps
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import Run, Tree


@dataclass(eq=False)
class Session:
    """A conversation, or the traces of one job."""

    branch: Branch
    # The outermost graph. Its memory is the session's, whether or not there is a graph.
    steps: Steps = field(default_factory=lambda: Steps(Memory()))
    subgraphs: dict[str, Steps] = field(default_factory=dict)  # by namespace
    tasks: dict[str, "Task"] = field(default_factory=dict)  # the latest try, by task id
    failure: tuple[int, str] | None = None  # the order and the name of the span that failed last
    restarts: int = 0  # how often work that had made calls was begun again
    unknown_outcomes: Counter[str] = field(default_factory=Counter)  # how many, by effect


@dataclass(eq=False)
class Task:
    """One try of a LangGraph task."""

    node: Node
    context: "Context"
    outer: "Task | None"
    graph: Steps | None = None  # where its results go; a `@task` has none
    step: Step | None = None
    saved: list[Memory] = field(default_factory=list)  # of its `@task`s, which a retry skips

    def outwards(self) -> Iterator["Task"]:
        """This try, and those around it."""
        task: Task | None = self
        while task:
            yield task
            task = task.outer


class Context(Struct, eq=False):
    """A span, with all that a call made in it needs to know of its surroundings."""

    span: Span
    order: int  # of its start, among all starts and ends
    parent: "Context | None"
    session: Session
    tree: Tree
    run: Run
    memory: Memory  # the successes that its work knows of
    actor: Branch
    task: Task | None = None  # the innermost one around it
    node: Node | None = None  # if it is that task's own span
    fan_out: FanOut | None = None  # if it is a candidate
    traced: "TracedCall | None" = None  # if it is a call
    has_calls: bool = False  # whether an effect was called inside it


class TracedCall(Struct, eq=False):
    """A call in the transcript, and where in the trace it was made."""

    call: Call
    attempt: Attempt
    context: Context
    turn: Span | None  # the request to a model that came last before it
    restarts: int  # `Session.restarts` at that time
    numbered: Call | None = None  # the call that a `Memory` knows it as
