"""Reading histories for a question other than the audit: a plan, a trace or a graph."""

import gc
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from specaudit.auditor.outcome import Audited
from specaudit.auditor.sources import Source
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.graph import build_graph
from specaudit.journal.files import OnProgress
from specaudit.journal.history import History

Answer = TypeVar("Answer")


class Inquiry(NamedTuple):
    """The histories to ask. `errors` gathers what could not be read."""

    sources: Sequence[Source]
    policy: Policy
    errors: list[Problem]
    progress: OnProgress | None = None

    def ask(self, question: Callable[[Source, History], Answer]) -> Iterator[Answer]:
        """An answer must not hold on to the graph, so that only one is in memory at a time."""
        for index, source in enumerate(self.sources):
            if index:
                gc.collect(0)  # the last graph, where the collector is paused
            yield question(source, source.open(self.policy, self.progress))

    def read(self, source: Source, history: History) -> Audited:
        graph = build_graph(history, self.policy)
        self.errors.extend(source.problems(history, graph))
        return Audited(history, graph)
