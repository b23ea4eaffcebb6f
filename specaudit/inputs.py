"""Which histories a set of paths amounts to, and how each is opened."""

import gc
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from specaudit import adapters
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import (
    JOURNAL_SUFFIXES,
    STDIN,
    OnProblem,
    OnProgress,
    display_name,
    find_files,
)
from specaudit.graph import Graph, build_graph
from specaudit.journal.history import EntryHistory, History
from specaudit.journal.reader import Journal, together

JOURNAL = "journal"


class Source(NamedTuple):
    """The files of one history, and their format."""

    files: Sequence[str]
    format: str = JOURNAL

    @property
    def size(self) -> int:
        """In bytes, as far as that is known."""
        return sum(os.path.getsize(file) for file in self.files if os.path.isfile(file))

    @property
    def is_stream(self) -> bool:
        """Whether any of it is standard input or a pipe, which can be read only once."""
        return any(f == STDIN or (os.path.exists(f) and not os.path.isfile(f)) for f in self.files)

    def open(self, policy: Policy, progress: OnProgress | None = None) -> History:
        if self.format != JOURNAL:
            entries = adapters.load(self.format).read(self.files, policy)
            return EntryHistory(display_name(self.files[0]), entries)
        journals = [Journal.from_file(file, progress) for file in self.files]
        return journals[0] if len(journals) == 1 else together(journals)

    def problems(self, history: History, graph: Graph | None = None) -> list[Problem]:
        """The history's errors or, for files of another format, one message that names it."""
        problems = history.problems
        if graph is not None and graph.steps and self.format == JOURNAL:
            return problems
        for file in self.files if problems or (graph is not None and not graph.steps) else ():
            if advice := _advice(adapters.recognise(file), self.format):
                name = display_name(file)
                problems = [p for p in problems if p.file != name] + [Problem(name, None, advice)]
        return problems


def find_sources(
    paths: Iterable[str], report: OnProblem, source_format: str | None, *, one_history: bool
) -> list[Source]:
    """The histories under these files and folders."""
    source_format = (source_format or JOURNAL).lower()
    suffixes: tuple[str, ...] = JOURNAL_SUFFIXES
    if source_format != JOURNAL:
        adapter = adapters.load(source_format)
        suffixes, one_history = adapter.SUFFIXES, one_history or adapter.ONE_HISTORY

    def advise(problem: Problem) -> None:
        advice = _advice(adapters.recognise_folder(problem.file), source_format)
        report(Problem(problem.file, None, advice) if advice else problem)

    files = find_files(paths, suffixes, advise)
    groups = [files] if one_history and files else [[file] for file in files]
    return [Source(group, source_format) for group in groups]


def _advice(actual: str | None, given: str) -> str | None:
    if actual in (None, given):
        return None
    if actual == JOURNAL:
        return f"this is a journal, not {given} data; leave out --from"
    return f"this is {actual} data; give --from {actual}"


class Audited(NamedTuple):
    """A history that has been read, and its graph."""

    history: History
    graph: Graph


Answer = TypeVar("Answer")


class Inputs(NamedTuple):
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
