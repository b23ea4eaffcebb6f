"""What a trace can be about, and which steps belong to each story."""

from abc import ABC, abstractmethod
from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any

import msgspec

from specaudit.errors import UsageError, unknown
from specaudit.graph.listings import fold_dots, listed_writes, while_unsettled
from specaudit.graph.model import (
    NEVER,
    Attempt,
    Branch,
    Call,
    Fork,
    Graph,
    Listing,
    Merge,
    Read,
    Resource,
    Result,
    Rollback,
    Step,
    Undo,
    Write,
)
from specaudit.inputs import LoadedHistory
from specaudit.journal import events
from specaudit.journal.history import FilteredHistory, History
from specaudit.text import clip


class Subject(ABC):
    """Asked of each history in turn. It remembers the names that it met, to suggest one."""

    title: str

    def __init__(self) -> None:
        self._known: dict[str, None] = {}

    def watch(self, history: History) -> History:
        """The history to read, for a subject that needs more than the graph keeps."""
        return history

    @abstractmethod
    def steps(self, loaded: LoadedHistory) -> list[Step]:
        """The steps that the story is about, in any order."""

    @abstractmethod
    def not_found(self) -> UsageError: ...


class KeySubject(Subject):
    """The calls and undos under a key, with the rest of their intents."""

    def __init__(self, key: str) -> None:
        super().__init__()
        self._key, self.title = key, f"the key {clip(key)}"

    def steps(self, loaded: LoadedHistory) -> list[Step]:
        graph = loaded.graph
        sent = graph.sent
        matches = [step for step in sent if step.key == self._key]
        if not matches:
            self._known.update({step.key: None for step in sent if step.key is not None})
        rows = [row for row in graph.rows if row.key == self._key]
        return [*_thread(graph, [step.call for step in matches]), *rows]

    def not_found(self) -> UsageError:
        return unknown("key", self._key, self._known)


class EffectSubject(Subject):
    """The calls of an effect, or of any, that have these args. A compensator's are its undos."""

    def __init__(self, effect: str | None, args: Sequence[tuple[str, str]]) -> None:
        super().__init__()
        self._effect, self._args = effect, args
        self._arg_names: dict[str, None] = {}
        self._matches: set[int] = set()
        self.title = " with ".join(
            filter(None, [clip(effect or "calls"), ", ".join(clip("=".join(arg)) for arg in args)])
        )

    def watch(self, history: History) -> History:
        # The graph keeps neither the args of pure calls nor those in `ignore_args`.
        self._matches = set()
        return _Watched(history, self._look_at) if self._args else history

    def steps(self, loaded: LoadedHistory) -> list[Step]:
        calls = [step for step in loaded.graph.steps if isinstance(step, Call)]
        undos = [undo for undo in loaded.graph.undos if undo.compensator is not None]
        self._known.update({call.declaration.name: None for call in calls})
        self._known.update({undo.compensator.name: None for undo in undos if undo.compensator})
        named: list[Call] = [c for c in calls if self._effect in (None, c.declaration.name)]
        named += [u.attempt for u in undos if u.compensator and u.compensator.name == self._effect]
        if self._args:
            named = [call for call in named if call.position in self._matches]
        rows = [row for row in loaded.graph.rows if row.effect == self._effect and not self._args]
        return [*_thread(loaded.graph, named), *rows]

    def not_found(self) -> UsageError:
        if self._effect is not None and self._effect not in self._known:
            return unknown("effect", self._effect, self._known)
        for name, _ in self._args:
            if name not in self._arg_names and name.partition(".")[0] not in self._arg_names:
                return unknown("arg", name, self._arg_names)
        # The values that do occur may be private, so none is suggested.
        return UsageError(f"there are no {'calls of ' if self._effect else ''}{self.title}")

    def _look_at(self, position: int, line: events.Effect | events.Defer) -> None:
        if isinstance(line.args, dict):
            self._arg_names.update(dict.fromkeys(line.args))
            if all(_has_arg(line.args, name, value) for name, value in self._args):
                self._matches.add(position)


class ResourceSubject(Subject):
    """All that wrote, read, listed or restored a resource, or everything under a folder."""

    def __init__(self, name: str) -> None:
        super().__init__()
        self._name, self.title = fold_dots(name), f"the resource {clip(name)}"

    def steps(self, loaded: LoadedHistory) -> list[Step]:
        graph, name = loaded.graph, self._name
        if name.endswith("/"):
            resources = [r for r in graph.resources.values() if r.name.startswith(name)]
            listings = [x for x in graph.listings if x.name.startswith(name)]
        else:
            resources, listings = [graph.resources[name]] if name in graph.resources else [], []
        if not resources and not listings:
            self._known.update(dict.fromkeys([*graph.resources, *(x.name for x in graph.listings)]))
            return []
        listings += [x for x in graph.listings if name.startswith(x.name)]
        return [*listings, *(step for resource in resources for step in _life_of(resource))]

    def not_found(self) -> UsageError:
        folder = f"{self._name}/"
        inside = any(name.startswith(folder) for name in self._known)
        return unknown("resource", self._name, [folder] if inside else self._known)


class BranchSubject(Subject):
    """What the branches of a name, or of a unit, did; and who saw or undid it."""

    def __init__(self, unit: str | None, branch: str | None) -> None:
        super().__init__()
        self._unit, self._branch = unit, branch
        self._units: dict[str, None] = {}
        named = (("the branch", branch), ("the unit", unit))
        self.title = " of ".join(f"{kind} {clip(name)}" for kind, name in named if name is not None)

    def steps(self, loaded: LoadedHistory) -> list[Step]:
        graph = loaded.graph
        forks = [fork for fork in graph.forks if self._unit in (None, fork.unit.name)]
        branches = {b for f in forks for b in f.branches if self._branch in (None, b.name)}
        if not branches and (self._unit, self._branch) == (None, graph.trunk.name):
            branches = {graph.trunk}
        if not branches:
            self._units.update(dict.fromkeys(graph.units))
            self._known.update({branch.name: None for fork in forks for branch in fork.branches})
            return []
        # A flush names the unit alone.
        unit = graph.units[self._unit] if self._branch is None and self._unit is not None else None
        own = [
            step
            for step in graph.steps
            if step.branch in branches or (unit and isinstance(step, Call) and step.unit is unit)
        ]
        calls = [step for step in own if isinstance(step, Call)]
        return [*own, *_lifecycle(branches), *_thread(graph, calls), *_exchanges(graph, own)]

    def not_found(self) -> UsageError:
        if self._unit is not None and (self._unit not in self._units or self._branch is None):
            return unknown("unit", self._unit, self._units.keys() - {self._unit})
        where = "" if self._unit is None else f" in the unit {clip(self._unit)!r}"
        return unknown("branch", self._branch or "", self._known, where)


class LineSubject(Subject):
    """One line, what it rests on, and what it led to."""

    def __init__(self, file: str, line: int) -> None:
        super().__init__()
        self._file, self._line, self.title = file, line, f"{file}:{line}"
        self._nearest: int | None = None

    def steps(self, loaded: LoadedHistory) -> list[Step]:
        graph = loaded.graph
        own = list(self._find(*loaded))  # one line of another tool's record may hold many steps
        calls = [step.call for step in own if step.call]
        units = {step.unit for step in own if isinstance(step, Fork | Merge)}
        branches = (b for fork in graph.forks if fork.unit in units for b in fork.branches)
        if rollbacks := {step for step in own if isinstance(step, Rollback)}:
            changes = (c for resource in graph.resources.values() for c in resource.changes or ())
            own += [change.write for change in changes if change.rollback in rollbacks]
        return [*own, *_thread(graph, calls), *_lifecycle(branches), *_exchanges(graph, own)]

    def not_found(self) -> UsageError:
        hint = "" if self._nearest is None else f" (did you mean line {self._nearest}?)"
        return UsageError(f"nothing happens at {self.title}{hint}")

    def _find(self, history: History, graph: Graph) -> Iterator[Step]:
        distance = NEVER
        for step in graph.steps:
            file, line = history.locate(step.position)
            if file == self._file and abs(line - self._line) <= distance:
                distance, self._nearest = abs(line - self._line), line
                if line == self._line:
                    yield step


class _Watched(FilteredHistory):
    """A history that shows each call to a watcher as it goes by."""

    def __init__(self, history: History, watcher: Callable[[int, Any], None]) -> None:
        super().__init__(history)
        self._watcher = watcher

    def __iter__(self) -> Iterator[tuple[int, events.Event]]:
        for entry in self.inner:
            if type(entry[1]) in (events.Effect, events.Defer):
                self._watcher(*entry)
            yield entry


def _has_arg(args: object, name: str, wanted: str) -> bool:
    """A name with dots goes into nested objects. A list has each of its items."""
    if isinstance(args, list):
        return any(_has_arg(item, name, wanted) for item in args)
    if not isinstance(args, dict):
        return False
    if name in args:
        value = args[name]
        values = [value, *value] if isinstance(value, list) else [value]
        return any(wanted == (v if isinstance(v, str) else _encode(v).decode()) for v in values)
    head, dot, rest = name.partition(".")
    return bool(dot) and _has_arg(args.get(head), rest, wanted)


_encode = msgspec.json.encode


def _thread(graph: Graph, calls: Iterable[Call]) -> list[Step]:
    """These calls, those that share their intent or application, and their undos and results."""
    thread = set(calls)
    if not thread:
        return []
    for application in {call.application for call in thread if isinstance(call, Attempt)}:
        thread.update(application.attempts if application else ())
    for intent in {call.intent for call in thread}:
        thread.update(intent.calls)
    consequences = (step for step in graph.steps if type(step) in (Undo, Result))
    return [*thread, *(s for s in consequences if s.call in thread)]


def _life_of(resource: Resource) -> Iterator[Step]:
    yield from resource.writes
    yield from resource.reads
    yield from (change.rollback for change in resource.changes or ())


def _lifecycle(branches: Iterable[Branch]) -> Iterator[Step]:
    for branch in branches:
        yield from filter(None, (branch.fork, branch.won, branch.lost_at, branch.rollback))


def _exchanges(graph: Graph, steps: Iterable[Step]) -> Iterator[Step]:
    """The writes that these steps saw, and whatever saw or took back their own writes."""
    own = {step for step in steps if isinstance(step, Write | Read | Listing)}
    yield from (step.source for step in own if isinstance(step, Read) and step.source)
    for resource in {step.resource for step in own if isinstance(step, Write)}:
        yield from (read for read in resource.reads if read.source in own)
        yield from (change.rollback for change in resource.changes or () if change.write in own)
    yield from _listed(graph, own)


def _listed(graph: Graph, own: Collection[Step]) -> Iterator[Step]:
    """The same through listings, for writes that were in doubt or lost when they were listed."""
    reached: dict[int, int] = {}  # how far into each folder's listings
    own_indexes: dict[int, list[int]] = {}
    listed = (
        sorted(listed_writes(graph, while_unsettled, by_losers_too=True), key=lambda s: s.low)
        if own
        else []
    )
    for write, readers, low, high in listed:
        folder = id(readers)
        if folder not in own_indexes:
            own_indexes[folder] = [index for index, reader in enumerate(readers) if reader in own]
        if bisect_left(own_indexes[folder], low) < bisect_left(own_indexes[folder], high):
            yield write
        if write in own:
            yield from readers[max(low, reached.get(folder, 0)) : high]
            reached[folder] = max(high, reached.get(folder, 0))
