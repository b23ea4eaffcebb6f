"""LangGraph as its traces show it: which spans are tasks, and what each step remembers.

A graph runs in steps, with a checkpoint between them. A step runs one task for each node that is
due, and a task has one span for each time that it is tried.
"""

from typing import NamedTuple

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Call
from specaudit.adapters.otlp.attributes import input_of, metadata
from specaudit.adapters.otlp.spans import Span

_FIRST_STEP = 1  # of a thread's first node


class Node(NamedTuple):
    """A LangGraph task, as its span shows it."""

    name: str
    graph: str  # the namespace of its graph
    task: str
    step: int
    position: int | None  # its place among the `Send`s
    has_checkpoint_id: bool  # the run was given a checkpoint to start from
    is_functional: bool  # it is a `@task`

    @property
    def namespace(self) -> str:
        """The namespace that a subgraph inside this task would have."""
        return f"{self.graph}|{self.task}".lstrip("|")


def node_of(span: Span) -> Node | None:
    """The task that this span is a try of."""
    fields = {} if span.tool else metadata(span)
    match fields:
        case {
            "langgraph_node": str(name),
            "langgraph_checkpoint_ns": str(namespace),
            "langgraph_step": step,
            "langgraph_path": [*path],
        } if name == span.name.removeprefix("execute_task ") and str(step).isdecimal():
            if span.parent and metadata(span.parent).get("langgraph_checkpoint_ns") == namespace:
                return None  # something inside the node that has its name
            graph, _, task = namespace.rpartition("|")
            parts = list(map(str, path))  # OpenLLMetry writes them all as text
            index = next((int(part) for part in parts[1:3] if part.isdecimal()), None)
            is_functional = len(parts) > 3 and parts[-1] == "True"
            has_checkpoint_id = bool(fields.get("checkpoint_id"))
            return Node(name, graph, task, int(step), index, has_checkpoint_id, is_functional)
    return None


class Step(NamedTuple):
    """The tasks that ran side by side from one checkpoint."""

    number: int
    memory: Memory  # as it was before them
    nodes: set[str]
    calls: list[Call]


class Steps:
    """The steps that one graph has taken in one thread, less those that time travel undid."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.was_rewound = False
        self.abandoned: list[Call] = []  # of steps that were rewound
        self._steps: list[Step] = []
        self._by_task: dict[str, Step] = {}
        self._traces: set[str] = set()

    def step_of(self, node: Node, span: Span) -> Step:
        """A task's step. Its memory is the same at each try, and the same for its siblings."""
        if span.trace not in self._traces and self._steps and not node.graph:
            self._go_back(node, span)
        self._traces.add(span.trace)
        if node.task not in self._by_task:
            if not self._steps or self._steps[-1].number != node.step:
                self._steps.append(Step(node.step, self.memory.copy(), set(), []))
            self._steps[-1].nodes.add(node.name)
            self._by_task[node.task] = self._steps[-1]
        return self._by_task[node.task]

    def _go_back(self, node: Node, span: Span) -> None:
        """A run that begins at a step that was already taken has gone back in time."""
        is_last_step = node.step == self._steps[-1].number
        if not node.has_checkpoint_id and is_last_step and node.task in self._by_task:
            return  # a resume
        if not node.has_checkpoint_id and node.step <= _FIRST_STEP:
            self._steps.clear()  # the thread's id was used afresh
            return
        first = self._first_forgotten(node, span)
        while self._steps and self._steps[-1].number >= first:
            step = self._steps.pop()
            self.memory, self.was_rewound = step.memory.copy(), True
            self.abandoned += step.calls

    def _first_forgotten(self, node: Node, span: Span) -> int:
        """The step that followed the checkpoint which this run started from."""
        if node.has_checkpoint_id and span.parent and isinstance(input_of(span.parent), dict):
            return node.step - (1 if node.name == "__start__" else 2)  # new input takes two steps
        # A replay or an update may add a checkpoint, so the node comes one step later than it did.
        if node.has_checkpoint_id or node.step <= self._steps[-1].number:
            for step in reversed(self._steps):
                if step.number < node.step - 1:
                    break
                if step.number <= node.step and node.name in step.nodes:
                    return step.number
        return node.step
