"""What each step of a traced LangGraph remembers, worked out from its tasks' step numbers."""

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.otlp.conventions import Node, given
from specaudit.adapters.otlp.spans import Span

_FIRST_STEP = 1  # of a thread's first node


class Steps:
    """One graph of one thread."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.was_rewound = False
        self._steps: list[tuple[int, set[str], Memory]] = []  # number, nodes, memory before it
        self._before: dict[str, Memory] = {}  # each task
        self._traces: set[str] = set()

    def before(self, node: Node, span: Span) -> Memory:
        """What a task knows at its start: the same at each try, and the same as its siblings."""
        if span.trace not in self._traces and self._steps and not node.graph:
            self._go_back(node, span)
        self._traces.add(span.trace)
        if node.task not in self._before:
            if not self._steps or self._steps[-1][0] != node.step:
                self._steps.append((node.step, set(), self.memory.copy()))
            self._steps[-1][1].add(span.name)
            self._before[node.task] = self._steps[-1][2]
        return self._before[node.task]

    def _go_back(self, node: Node, span: Span) -> None:
        """A run that begins at a step that was already taken has gone back in time."""
        if not node.is_addressed and node.step == self._steps[-1][0] and node.task in self._before:
            return  # a resume
        if not node.is_addressed and node.step <= _FIRST_STEP:
            self._steps.clear()  # the thread's id was used afresh
            return
        first = self._first_forgotten(node, span)
        while self._steps and self._steps[-1][0] >= first:
            self.memory, self.was_rewound = self._steps.pop()[2].copy(), True

    def _first_forgotten(self, node: Node, span: Span) -> int:
        """The step that followed the checkpoint which this run started from."""
        if node.is_addressed and span.parent and isinstance(given(span.parent), dict):
            return node.step - (1 if span.name == "__start__" else 2)  # new input takes two steps
        # A replay or an update may add a checkpoint, so the node comes one step later than it did.
        if node.is_addressed or node.step <= self._steps[-1][0]:
            for number, nodes, _ in reversed(self._steps):
                if number < node.step - 1:
                    break
                if number <= node.step and span.name in nodes:
                    return number
        return node.step
