"""A span in its setting: its conversation, its task, and whose work it is."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.transcript import Branch, Call
from specaudit.adapters.otlp.conventions import Node
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.steps import Steps


@dataclass(eq=False)
class Session:
    """A conversation, or a trace that belongs to none."""

    id: str
    branch: Branch
    root: Steps = field(default_factory=lambda: Steps(Memory()))
    graphs: dict[str, Steps] = field(default_factory=dict)
    tries: dict[str, "Context"] = field(default_factory=dict)  # each task's latest
    asked: dict[str, tuple[Turn, Any]] = field(default_factory=dict)  # by call id
    turns: defaultdict[Branch, Turn] = field(default_factory=lambda: defaultdict(Turn))
    seen: dict[object, "Context"] = field(default_factory=dict)  # each intent's latest call


@dataclass(eq=False)
class Context:
    """A span, as the place where calls are made."""

    span: Span
    session: Session
    parent: "Context | None"
    memory: Memory
    actor: Branch
    depth: int = 0
    node: Node | None = None
    task: "Context | None" = None  # the innermost try of a LangGraph task around it
    graph: Steps | None = None  # where a task's results go
    fan_out: FanOut | None = None  # if it is a candidate
    call: Call | None = None
    secrets: list[str] = field(default_factory=list)
    saved: list["Context"] = field(default_factory=list)  # its `@task`s that never ran again
    running: dict[str, int] = field(default_factory=dict)  # its open children, by name
    fan_outs: dict[tuple[str, int | None], FanOut] = field(default_factory=dict)  # by table, step
