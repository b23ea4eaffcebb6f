"""Reads and writes of shared state, and the actors that answer for them.

A thread is one actor, with two exceptions. Work that writes side by side is an actor each, so that
a lost update shows. A try that was thrown away is a lost branch, so that an aborted read shows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

from specaudit.adapters.common.templates import UnresolvedError
from specaudit.adapters.common.transcript import Branch, Cause, Place, Transcript, Unit
from specaudit.adapters.record.model import Frame, RecordedCall
from specaudit.recorder.facts import ABSENT, StoreAccess
from specaudit.redact import as_text


class _Use(NamedTuple):
    """A read or a write of one resource, by the Store or by a tool."""

    frame: Frame
    place: Place
    actor: Branch | None
    resource: str
    version: str | None
    is_write: bool
    is_search: bool = False
    call: RecordedCall | None = None  # the tool's


class Store:
    """The uses of every Store in a history. `finish` adds them, once it is known who lost."""

    def __init__(self) -> None:
        self._operations: list[tuple[StoreAccess, Place, Frame, Branch | None]] = []

    def add(self, fact: StoreAccess, place: Place, frame: Frame, actor: Branch | None) -> None:
        """Note a use of a Store."""
        self._operations.append((fact, place, frame, actor))

    def finish(self, tools: list[RecordedCall], transcript: Transcript) -> None:
        """Add the Store's reads and writes, and say who answers for those of tools."""
        tools = [call for call in tools if call.tool.entry.reads or call.tool.entry.writes]
        writers = {frame for fact, _, frame, _ in self._operations if fact.write}
        lanes = _Lanes(
            writers | {call.frame for call in tools if call.tool.entry.writes}, transcript
        )
        for call in tools:
            call.accessor = lanes.actor(call.frame, call.actor)
        uses = [*(use for call in tools for use in _declared_uses(call)), *self._uses()]
        lost = _discarded_writes(sorted(uses, key=lambda use: use.place.order))
        branches: dict[Frame, Branch] = {}
        for use in uses:
            run, discarded = _rerun_around(use.frame)[1], None
            if use.actor and run and (run, use.resource) in lost:
                if run not in branches:
                    name = f"discarded try {len(branches) + 1}"
                    name += f" of {run.task.node}" if run.task else ""
                    branches[run] = transcript.discarded(use.actor, name, Cause("it was run again"))
                discarded = branches[run]
            if use.call:
                use.call.accessor = discarded or use.call.accessor
            else:
                actor = discarded or (use.actor and lanes.actor(use.frame, use.actor))
                transcript.add_access(use.place, actor, use.resource, use.version, use.is_write)

    def _uses(self) -> Iterator[_Use]:
        """A search reads the items that it returned, and not those that its filter passed over."""
        names: dict[str | None, str] = {}
        # Under each prefix, the items that a loser deleted and whose absence nobody has seen yet.
        deleted: defaultdict[str, dict[str, None]] = defaultdict(dict)
        for fact, place, frame, actor in self._operations:
            is_search = fact.listed is not None
            store = names.setdefault(fact.store, f"store-{len(names) + 1}" if names else "store")
            is_lost = actor is not None and actor.lost
            for namespace, key, version in fact.items:
                resource = _resource(store, *namespace, key)
                yield _Use(frame, place, actor, resource, version, fact.write, is_search)
                for depth in range(len(namespace) + 1) if fact.write else ():
                    under = deleted[_resource(store, *namespace[:depth])]
                    if version == ABSENT and is_lost:
                        under[resource] = None
                    else:
                        under.pop(resource, None)
            if fact.listed is not None and not is_lost:
                for resource in deleted.pop(_resource(store, *fact.listed), ()):
                    yield _Use(frame, place, actor, resource, ABSENT, False, is_search)


def _declared_uses(call: RecordedCall) -> Iterator[_Use]:
    """What a tool's `reads` and `writes` name. Equal calls are taken to write the same."""
    frame, entry = call.frame, call.tool.entry
    if call.outcome == "failed" or (frame.end and frame.end.in_state):
        return  # a write to the graph's state is thrown away with its try
    for template, is_write in ((entry.reads, False), (entry.writes, True)):
        with suppress(UnresolvedError):  # which is reported when the journal is written
            if template is not None:
                resource = as_text(call.fill(template))
                yield _Use(
                    frame, call.place, call.actor, resource, call.identity, is_write, call=call
                )


def _resource(*parts: str) -> str:
    # A slash in a key must not make it another item's name, nor a folder's.
    return "/".join(part.replace("%", "%25").replace("/", "%2F") or "%" for part in parts)


def _rerun_around(frame: Frame) -> tuple[Hashable, Frame | None]:
    """The task or retry loop that a frame is in, and this run of it."""
    for outer in frame.in_its_try():
        if work := outer.try_of or outer.loop:
            return work, outer
    return None, None


def _discarded_writes(uses: list[_Use]) -> set[tuple[Frame, str]]:
    """Each resource that a try wrote before it was run again, unless a later try adopted it.

    A later try adopts a write by using the item, as it does a marker that says "already sent". It
    does not if the same line then changes the item, or adds another beside it after a search: that
    is the same work done twice.
    """
    runs = [_rerun_around(use.frame) for use in uses]
    writing_lines = {
        (run, use.place.at) for (_, run), use in zip(runs, uses, strict=True) if use.is_write
    }
    # For each step and resource: the last run that wrote it, and what each of its lines wrote.
    written: dict[Hashable, tuple[Frame, dict[str | None, str | None]]] = {}
    lost: set[tuple[Frame, str]] = set()
    for (step, run), use in zip(runs, uses, strict=True):
        if run is None:
            continue
        resource, line = use.resource, use.place.at
        earlier, versions = written.get((step, resource), (run, {}))
        if earlier is not run:
            is_redone = versions.get(line, use.version) != use.version and use.is_write
            if use.is_search:
                is_redone = any((run, line) in writing_lines for line in versions)
            (lost.add if is_redone else lost.discard)((earlier, resource))
        if use.is_write:
            own = versions if earlier is run else {}
            written[step, resource] = run, own | {line: use.version}
            if run.try_of and run.try_of.latest is not run:
                lost.add((run, resource))
    return lost


class _Lanes:
    """Gives a branch of its own to each of several tasks or tools that write side by side."""

    def __init__(self, writers: set[Frame], transcript: Transcript) -> None:
        self._transcript = transcript
        self._writers: defaultdict[Hashable, set[Hashable]] = defaultdict(set)
        self._units: dict[Hashable, Unit] = {}
        self._branches: dict[Hashable, Branch] = {}
        for frame in writers:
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
        if (unit, member) not in self._branches:
            taken = unit.winners or []
            name = f"{name} #{len(taken) + 1}" if name in taken else name
            self._branches[unit, member] = unit.add_kept(name)
        return self._branches[unit, member]


def _groups(frame: Frame) -> Iterator[tuple[Hashable, Hashable, str]]:
    """From the inside out: each group of parallel work around a frame, its member, and a name."""
    tool = None
    for outer in frame.outward():
        if task := outer.try_of:
            group = (outer.parent, outer.wave) if task.is_spawned else task.step
            yield group, task, tool if tool and task.node == "tools" else task.node
        elif outer.call is not None and outer.task is not None:
            tool = f"the call of {outer.call.tool.name}"
            yield (outer.parent, outer.wave), outer, tool
