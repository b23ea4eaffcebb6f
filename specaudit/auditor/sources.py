"""Which histories a set of paths amounts to, and how each is opened."""

import os
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from specaudit import adapters
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.graph import Graph
from specaudit.journal.files import (
    JOURNAL_SUFFIXES,
    STDIN,
    OnProblem,
    OnProgress,
    display_name,
    find_files,
)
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

    def problems(self, history: History, graph: Graph) -> list[Problem]:
        """The history's errors or, for files of another format, one message that names it."""
        problems = history.problems
        if graph.steps:
            return problems
        for file in filter(os.path.isfile, self.files):
            actual = adapters.recognise(file)
            if actual not in (None, self.format):
                name = display_name(file)
                if actual == JOURNAL:
                    advice = f"this is a journal, not {self.format} data; leave out --from"
                else:
                    advice = f"this is {actual} data; give --from {actual}"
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
    files = find_files(paths, suffixes, report)
    groups = [files] if one_history and files else [[file] for file in files]
    return [Source(group, source_format) for group in groups]
