"""LangGraph as its traces show it: which spans are tasks, and what each step remembers.

A graph runs in steps, with a checkpoint between them. A step runs one task for each node that is
due, and a task has one span for each time that it is tried.
"""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Call
from specaudit.adapters.otlp.attributes import input_of, metadata
from specaudit.adapters.otlp.spans import Span

_FIRST_STEP = 1  # of a thread's first node


class Step(NamedTuple):
    """The tasks that ran side by side from one checkpoint."""

    number: int
    memory: Memory  # as it was before them
    nodes: set[str]
    calls: list[Call]


class Task(Struct, eq=False):
    """One try of a task."""

    span: Span
    node: str
    graph: str  # the namespace of its graph, which is empty for the outermost
    id: str
    step_number: int
    position: int | None  # its place among the `Send`s
    has_checkpoint_id: bool  # the run was given a checkpoint to start from
    is_functional: bool  # it is a `@task`
    is_tried_again: bool = False  # the task has another try, before or after this one
    step: Step | None = None  # a `@task` inside another task has none
    saved: list[Memory] = []  # of its own `@task`s, which a retry skips

    @property
    def namespace(self) -> str:
        """The namespace that a subgraph inside this task would have."""
        return f"{self.graph}|{self.id}".lstrip("|")

    def outwards(self) -> Iterator["Task"]:
        """This try, and those around it."""
        return filter(None, (span.own_task for span in (self.span, *self.span.ancestors())))


def task_of(span: Span) -> Task | None:
    """The task that this span is a try of."""
    fields = {} if span.tool else metadata(span)
    match fields:
        case {
            "langgraph_node": str(node),
            "langgraph_checkpoint_ns": str(namespace),
            "langgraph_step": step,
            "langgraph_path": [*path],
        } if node == span.name.removeprefix("execute_task ") and str(step).isdecimal():
            if span.parent and metadata(span.parent).get("langgraph_checkpoint_ns") == namespace:
                return None  # something inside the node that has its name
            graph, _, id = namespace.rpartition("|")
            parts = list(map(str, path))  # OpenLLMetry writes them all as text
            index = next((int(part) for part in parts[1:3] if part.isdecimal()), None)
            is_functional = len(parts) > 3 and parts[-1] == "True"
            has_checkpoint_id = bool(fields.get("checkpoint_id"))
            return Task(span, node, graph, id, int(step), index, has_checkpoint_id, is_functional)
    return None


class Thread(Struct, eq=False):
    """The steps that a session's graphs have taken, less those that time travel undid.

    Both maps are by a graph's namespace. Under "" is the memory of the session as a whole.
    """

    memories: dict[str, Memory]
    steps: dict[str, list[Step]] = {}
    latest: dict[str, Task] = {}  # the latest try, by task id
    traces: set[str] = set()
    was_rewound: bool = False

    def begin(self, task: Task) -> list[Call]:
        """Give a try its step and its memory. Returns the calls that it shows to be abandoned."""
        span, abandoned = task.span, []
        earlier, outer = self.latest.get(task.id), span.parent and span.parent.task
        if task.is_functional and outer:
            if not task.is_tried_again:
                outer.saved.append(span.memory)
        else:
            self.memories.setdefault(task.graph, span.memory)
            steps = self.steps.setdefault(task.graph, [])
            if not task.graph and span.trace not in self.traces:
                self.traces.add(span.trace)
                abandoned = self._go_back(task, steps) if steps else []
            # A step's memory is the same at each try of a task, and the same for its siblings.
            task.step = (earlier and earlier.step) or self._join_step(task, steps)
            span.memory = task.step.memory.copy()
        if earlier:
            task.saved = earlier.saved
            for memory in task.saved:
                span.memory.absorb(memory)
        self.latest[task.id] = task
        return abandoned

    def finish(self, task: Task) -> None:
        """Hand what a try learned to its graph."""
        if (subgraph := self.memories.get(task.namespace)) is not None:
            task.span.memory.absorb(subgraph)  # the steps that an earlier try had finished
        if task.step:
            self.memories[task.graph].absorb(task.span.memory)

    def _join_step(self, task: Task, steps: list[Step]) -> Step:
        if not steps or steps[-1].number != task.step_number:
            steps.append(Step(task.step_number, self.memories[task.graph].copy(), set(), []))
        steps[-1].nodes.add(task.node)
        return steps[-1]

    def _go_back(self, task: Task, steps: list[Step]) -> list[Call]:
        """A run that begins at a step that was already taken has gone back in time."""
        if not task.has_checkpoint_id:
            if task.step_number == steps[-1].number and task.id in self.latest:
                return []  # a resume
            if task.step_number <= _FIRST_STEP:
                steps.clear()  # the thread's id was used afresh
                return []
        first, abandoned = _first_forgotten(task, steps), []
        while steps and steps[-1].number >= first:
            step = steps.pop()
            self.memories[""], self.was_rewound = step.memory.copy(), True
            abandoned += step.calls
        return abandoned


def _first_forgotten(task: Task, steps: list[Step]) -> int:
    """The step that followed the checkpoint which this task's run started from."""
    number, graph = task.step_number, task.span.parent
    if task.has_checkpoint_id and graph and isinstance(input_of(graph), dict):
        return number - (1 if task.node == "__start__" else 2)  # new input takes two steps
    # A replay or an update may add a checkpoint, so the node comes one step later than it did.
    if task.has_checkpoint_id or number <= steps[-1].number:
        for step in reversed(steps):
            if step.number < number - 1:
                break
            if step.number <= number and task.node in step.nodes:
                return step.number
    return number
