"""The files of one history, and how they are opened."""

import gc
import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from itertools import count
from typing import NamedTuple, TypeVar

from specaudit import adapters
from specaudit.adapters.recognition import JOURNAL
from specaudit.config import Config, Policy
from specaudit.errors import Problem
from specaudit.files import OnProgress, display_name, is_stream
from specaudit.graph import Graph, model
from specaudit.graph.model import Branch, Note
from specaudit.inputs.evidence import Evidence
from specaudit.journal.events import EVENT_TYPES, Event, Header, Rollback
from specaudit.journal.history import EntryHistory, FilteredHistory, History, OwnValue
from specaudit.journal.reader import Journal, together
from specaudit.redact import DIGEST
from specaudit.text import clip, series

_FORKS_AND_DECISIONS = (model.Fork, model.Merge, model.Rollback)
_NAME_FIELDS = ("intent", "key", "receipt", "resource", "version")
_NAME_FIELDS_OF = {
    kind: [
        field for field in _NAME_FIELDS if field in kind.__struct_fields__ and kind is not Header
    ]
    for kind in EVENT_TYPES.values()
}


class Source(NamedTuple):
    """The files of one history, and their format."""

    files: Sequence[str]
    format: str = JOURNAL
    has_digests: bool = False  # an adapter made it, and named values by their digests
    shared_units: frozenset[str] = frozenset()  # whose fork several of its journals hold
    is_joined: bool = False  # the files showed that they are parts of one history

    @property
    def size(self) -> int:
        """In bytes, as far as that is known."""
        return sum(os.path.getsize(file) for file in self.files if os.path.isfile(file))

    @property
    def is_stream(self) -> bool:
        """Whether any of it is standard input or a pipe, which can be read only once."""
        return any(map(is_stream, self.files))

    @property
    def note(self) -> str | None:
        """What a report must say of how these files were read."""
        if not self.is_joined:
            return None
        names = series([display_name(file) for file in self.files])
        return f"{names} are parts of one history, and were read as if with --together"

    def open(
        self,
        policy: Policy,
        progress: OnProgress | None = None,
        rename: Callable[[str], str] | None = None,
    ) -> History:
        """The history. Each digest in a name becomes a number, or else what `rename` gives."""
        history: History
        if self.format != JOURNAL:
            entries = adapters.read(self.format, self.files, policy)
            history = EntryHistory(display_name(self.files[0]), entries)
        else:
            journals = [Journal.from_file(file, progress) for file in self.files]
            history = journals[0] if len(journals) == 1 else together(journals, self.shared_units)
        return _WithoutDigests(history, rename) if self.has_digests else history


class _WithoutDigests(FilteredHistory):
    """Numbers the digests in a history's names, so that its first args are `args #1`.

    Reports show those names, and a short value can be guessed from its digest.
    """

    def __init__(self, history: History, rename: Callable[[str], str] | None) -> None:
        super().__init__(history)
        numbered: dict[str, str] = defaultdict(map("#{}".format, count(1)).__next__)
        self._new_name = cache(rename) if rename else numbered.__getitem__

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        for position, event in self.inner:
            for field in _NAME_FIELDS_OF[type(event)]:
                if (name := getattr(event, field)) and (":" in name or "args " in name):
                    setattr(event, field, self._renamed(name))
            if isinstance(event, Rollback) and event.restored:
                event.restored = {
                    self._renamed(name): old and self._renamed(old)
                    for name, old in event.restored.items()
                }
            yield position, event

    def _renamed(self, name: str) -> str:
        parts = DIGEST.split(name)  # the digests are at the odd places
        parts[1::2] = map(self._new_name, parts[1::2])
        return "".join(parts)


def problems_of(history: History, graph: Graph) -> list[Problem]:
    """What could not be audited: the history's bad lines, and what only its graph shows."""
    problems = [*history.problems, *_misnamed_branches(history, graph)]
    is_adapted = not adapters.FORMATS.keys().isdisjoint(graph.sources)
    is_whole = graph.live is None and not (problems or is_adapted)
    if is_whole and graph.steps and all(type(step) is Note for step in graph.steps):
        return [Problem(history.name, None, "there is nothing to audit: every event is a note")]
    return problems


def _misnamed_branches(history: History, graph: Graph) -> Iterator[Problem]:
    """Where no branch of a unit ever acts, and a field of the writer's own holds their names."""
    if not history.own_values:
        return
    names = {branch.name for fork in graph.forks for branch in fork.branches}
    suspects: defaultdict[tuple[str, int], list[OwnValue]] = defaultdict(list)
    for own in history.own_values:
        if own.value in names:
            suspects[own.place].append(own)
    if not suspects:
        return
    acts = [step for step in graph.steps if not isinstance(step, _FORKS_AND_DECISIONS)]
    busy = {step.branch.unit for step in acts} | {fork.branch.unit for fork in graph.forks}
    idle: defaultdict[str, list[Branch]] = defaultdict(list)
    for fork in graph.forks:
        for branch in fork.branches if fork.unit not in busy else ():
            idle[branch.name].append(branch)
    for step in acts if idle else ():
        for place, field, name in suspects.get(history.locate(step.position), ()):
            if type(step) is not Note and any(_is_running(b, step.position) for b in idle[name]):
                message = (
                    f"no branch of the fork ever acts, and the field {field!r} names its branch "
                    f"{clip(name)!r}; it should be named 'branch'"
                )
                yield Problem(*place, message)
                return


def _is_running(branch: Branch, position: int) -> bool:
    return branch.fork is not None and branch.fork.position < position < branch.decided_at


class LoadedHistory(NamedTuple):
    """A history that has been read, and its graph."""

    history: History
    graph: Graph


Answer = TypeVar("Answer")


class Inputs(NamedTuple):
    """The histories to ask. `errors` gathers what could not be read."""

    sources: Sequence[Source]
    policy: Policy
    evidence: Evidence
    errors: list[Problem]
    skipped: Sequence[str] = ()  # files in a folder that are no known source
    progress: OnProgress | None = None

    @property
    def files(self) -> list[str]:
        """Every file that is read: the histories, the ledgers and the configuration."""
        files = [file for source in self.sources for file in source.files]
        config = self.policy.path if isinstance(self.policy, Config) else None
        return [*files, *self.evidence.files.values(), *filter(None, [config])]

    def ask(self, question: Callable[[Source, History], Answer]) -> Iterator[Answer]:
        """Each history's answer. None may keep the graph, so that only one is in memory."""
        for index, source in enumerate(self.sources):
            if index:
                gc.collect(0)  # the last graph, where the collector is paused
            yield question(source, source.open(self.policy, self.progress))

    def read(self, source: Source, history: History) -> LoadedHistory:
        """Build a history's graph, and add what is wrong with it to `errors`."""
        history, graph = self.evidence.read(history, self.policy)
        self.errors.extend(problems_of(history, graph))
        return LoadedHistory(history, graph)
