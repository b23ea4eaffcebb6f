"""Reads and writes of shared state, and the actors that answer for them.

A thread is one actor, with two exceptions. Work that writes side by side is an actor each, so that
a lost update shows. A try that was thrown away is a lost branch, so that an aborted read shows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from specaudit.adapters.common.transcript import Access, Branch, Cause, Place, Transcript, Unit
from specaudit.adapters.record.model import Frame
from specaudit.recorder.facts import ABSENT, Attempt, StoreAccess


class Operation(NamedTuple):
    """A use of the Store."""

    fact: StoreAccess
    place: Place
    frame: Frame
    actor: Branch | None


def add_accesses(operations: list[Operation], calls: list[Frame], transcript: Transcript) -> None:
    """Add the Store's reads and writes, and say who answers for those of tools."""
    calls = [f for f in calls if f.call and (f.call.tool.entry.reads or f.call.tool.entry.writes)]
    writers = [operation.frame for operation in operations if operation.fact.write]
    writers += [frame for frame in calls if frame.call and frame.call.tool.entry.writes]
    lanes = _Lanes(writers, transcript)
    for frame in calls:
        if frame.call and frame.call.actor:
            frame.call.accessor = lanes.actor(frame, frame.call.actor)
    found = list(_accesses(operations))
    lost = _discarded_writes(found)
    branches: dict[Frame, Branch] = {}
    for (_, _, frame, _), access in found:
        actor, rerun = access.actor, _rerun_around(frame)[1] if lost else None
        if actor and rerun and (rerun, access.resource) in lost:
            if rerun not in branches:
                name = f"discarded try {len(branches) + 1}"
                name += f" of {rerun.task.node}" if rerun.task else ""
                branches[rerun] = transcript.discarded(actor, name, Cause("it was run again"))
            actor = branches[rerun]
        elif actor:
            actor = lanes.actor(frame, actor)
        transcript.acts.append(access._replace(actor=actor))


def _accesses(operations: list[Operation]) -> Iterator[tuple[Operation, Access]]:
    """A search reads the items that it returned, and not those that its filter passed over."""
    names: dict[str | None, str] = {}
    # Under each prefix, the items that a loser deleted and whose absence nobody has seen yet.
    deleted: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for operation in operations:
        fact, place, _, actor = operation
        store = names.setdefault(fact.store, f"store-{len(names) + 1}" if names else "store")
        is_lost = actor is not None and actor.lost
        for namespace, key, version in fact.items:
            resource = _resource(store, *namespace, key)
            yield operation, Access(place, actor, fact.write, resource, version)
            for depth in range(len(namespace) + 1) if fact.write else ():
                under = deleted[_resource(store, *namespace[:depth])]
                if version == ABSENT and is_lost:
                    under[resource] = None
                else:
                    under.pop(resource, None)
        if fact.listed is not None and not is_lost:
            for resource in deleted.pop(_resource(store, *fact.listed), ()):
                yield operation, Access(place, actor, False, resource, ABSENT)


def _resource(*parts: str) -> str:
    # A slash in a key must not make it another item's name, nor a folder's.
    return "/".join(part.replace("%", "%25").replace("/", "%2F") or "%" for part in parts)


def _rerun_around(frame: Frame) -> tuple[Hashable, Frame | None]:
    """The task or retry loop that a frame is in, and this run of it."""
    for outer in frame.in_its_try():
        if outer.is_try:
            return outer.task, outer
        if isinstance(outer.fact, Attempt) and outer.fact.loop:
            return outer.fact.loop, outer
    return None, None


def _discarded_writes(accesses: list[tuple[Operation, Access]]) -> set[tuple[Frame, str]]:
    """Each resource that a try wrote before it was run again, unless a later try adopted it.

    A later try adopts a write by using the item, as it does a marker that says "already sent". It
    does not if the same line then changes the item, or adds another beside it after a search: that
    is the same work done twice.
    """
    runs = [_rerun_around(operation.frame) for operation, _ in accesses]
    writing_lines = {
        (run, a.place.at) for (_, run), (_, a) in zip(runs, accesses, strict=True) if a.is_write
    }
    # For each step and resource: the last run that wrote it, and what each of its lines wrote.
    written: dict[Hashable, tuple[Frame, dict[str | None, str | None]]] = {}
    lost: set[tuple[Frame, str]] = set()
    for (step, run), (operation, access) in zip(runs, accesses, strict=True):
        if run is None:
            continue
        resource, line = access.resource, access.place.at
        earlier, versions = written.get((step, resource), (run, {}))
        if earlier is not run:
            is_redone = versions.get(line, access.version) != access.version and access.is_write
            if operation.fact.listed is not None:
                is_redone = any((run, line) in writing_lines for line in versions)
            (lost.add if is_redone else lost.discard)((earlier, resource))
        if access.is_write:
            written[step, resource] = (
                run,
                (versions if earlier is run else {}) | {line: access.version},
            )
            if run.is_try and run.task and run.task.latest is not run:
                lost.add((run, resource))
    return lost


class _Lanes:
    """Gives a branch of its own to each of several tasks or tools that write side by side."""

    def __init__(self, writers: list[Frame], transcript: Transcript) -> None:
        self._transcript = transcript
        self._writers: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._units: dict[Hashable, Unit] = {}
        self._branches: dict[Hashable, Branch] = {}
        for frame in set(writers):
            for group, member, _ in _groups(frame):
                self._writers[group].add(member)

    def actor(self, frame: Frame, actor: Branch) -> Branch:
        if actor.unit.speculative or actor.heir:
            return actor.heir or actor
        for group, member, name in reversed(list(_groups(frame))):
            if len(self._writers.get(group, ())) > 1:
                actor = self._branch((group, actor.unit, actor.name), member, name, actor)
        return actor

    def _branch(self, group: Hashable, member: Hashable, name: str, parent: Branch) -> Branch:
        if group not in self._units:
            self._units[group] = self._transcript.side_by_side("parallel work", parent)
        unit = self._units[group]
        if (unit, member) not in self._branches and unit.winners is not None:
            name = f"{name} #{len(unit.winners) + 1}" if name in unit.winners else name
            unit.winners.append(name)
            self._branches[unit, member] = Branch(unit, name)
        return self._branches[unit, member]


def _groups(frame: Frame) -> Iterator[tuple[Hashable, Hashable, str]]:
    """From the inside out: each group of parallel work around a frame, its member, and a name."""
    tool = None
    for outer in frame.outward():
        if outer.is_try and (task := outer.task):
            group = (outer.parent, outer.wave) if task.is_spawned else task.edge
            yield group, task, tool if tool and task.node == "tools" else task.node
        elif outer.call is not None and outer.task is not None:
            tool = f"the call of {outer.call.tool.name}"
            yield (outer.parent, outer.wave), outer, tool
