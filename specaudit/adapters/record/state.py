"""Reads and writes of shared state, and the actors that answer for them.

A thread is one actor, with two exceptions. Work that writes side by side is an actor each, so that
a lost update shows. A try that was thrown away is a lost branch, so that an aborted read shows.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator
from contextlib import suppress
from typing import NamedTuple

from specaudit.adapters.common.templates import UnresolvedError, fill
from specaudit.adapters.common.transcript import Access, Branch, Cause, Place, Transcript, Unit
from specaudit.adapters.record.model import Frame
from specaudit.recorder.facts import ABSENT, RetryAttempt, StoreAccess
from specaudit.redact import as_text


class Operation(NamedTuple):
    """A use of the Store."""

    fact: StoreAccess
    place: Place
    frame: Frame
    actor: Branch | None


class _Use(NamedTuple):
    """A read or a write of one resource, by the Store or by a tool."""

    frame: Frame
    access: Access
    is_search: bool = False


def add_accesses(operations: list[Operation], calls: list[Frame], transcript: Transcript) -> None:
    """Add the Store's reads and writes, and say who answers for those of tools."""
    calls = [f for f in calls if f.call and (f.call.tool.entry.reads or f.call.tool.entry.writes)]
    writers = [operation.frame for operation in operations if operation.fact.write]
    writers += [frame for frame in calls if frame.call and frame.call.tool.entry.writes]
    lanes = _Lanes(writers, transcript)
    of_store = list(_accesses(operations))
    of_tools = [use for frame in calls for use in _declared_accesses(frame)]
    lost = _discarded_writes(sorted(of_store + of_tools, key=lambda use: use.access.place.order))
    branches: dict[Frame, Branch] = {}

    def discarded(use: _Use) -> Branch | None:
        """The lost branch that answers for a use, if its try was thrown away."""
        rerun = _rerun_around(use.frame)[1] if lost else None
        if not (use.access.actor and rerun and (rerun, use.access.resource) in lost):
            return None
        if rerun not in branches:
            name = f"discarded try {len(branches) + 1}"
            name += f" of {rerun.task.node}" if rerun.task else ""
            cause = Cause("it was run again")
            branches[rerun] = transcript.discarded(use.access.actor, name, cause)
        return branches[rerun]

    for frame in calls:
        if frame.call and frame.call.actor:
            frame.call.accessor = lanes.actor(frame, frame.call.actor)
    for use in of_tools:
        if use.frame.call and (branch := discarded(use)):
            use.frame.call.accessor = branch
    for use in of_store:
        actor = use.access.actor and (discarded(use) or lanes.actor(use.frame, use.access.actor))
        transcript.acts.append(use.access._replace(actor=actor))


def _declared_accesses(frame: Frame) -> Iterator[_Use]:
    """What a tool's `reads` and `writes` name. Equal calls are taken to write the same."""
    call = frame.call
    if call is None or call.outcome == "failed" or (frame.end and frame.end.in_state):
        return  # a write to the graph's state is thrown away with its try
    known = {**call.ids, "args": call.args, "result": call.ending and call.ending.result}
    for template, is_write in ((call.tool.entry.reads, False), (call.tool.entry.writes, True)):
        with suppress(UnresolvedError):  # which is reported when the journal is written
            if template is not None:
                resource = as_text(fill(template, known))
                yield _Use(frame, Access(call.place, call.actor, is_write, resource, call.identity))


def _accesses(operations: list[Operation]) -> Iterator[_Use]:
    """A search reads the items that it returned, and not those that its filter passed over."""
    names: dict[str | None, str] = {}
    # Under each prefix, the items that a loser deleted and whose absence nobody has seen yet.
    deleted: defaultdict[str, dict[str, None]] = defaultdict(dict)
    for fact, place, frame, actor in operations:
        is_search = fact.listed is not None
        store = names.setdefault(fact.store, f"store-{len(names) + 1}" if names else "store")
        is_lost = actor is not None and actor.lost
        for namespace, key, version in fact.items:
            resource = _resource(store, *namespace, key)
            yield _Use(frame, Access(place, actor, fact.write, resource, version), is_search)
            for depth in range(len(namespace) + 1) if fact.write else ():
                under = deleted[_resource(store, *namespace[:depth])]
                if version == ABSENT and is_lost:
                    under[resource] = None
                else:
                    under.pop(resource, None)
        if fact.listed is not None and not is_lost:
            for resource in deleted.pop(_resource(store, *fact.listed), ()):
                yield _Use(frame, Access(place, actor, False, resource, ABSENT), is_search)


def _resource(*parts: str) -> str:
    # A slash in a key must not make it another item's name, nor a folder's.
    return "/".join(part.replace("%", "%25").replace("/", "%2F") or "%" for part in parts)


def _rerun_around(frame: Frame) -> tuple[Hashable, Frame | None]:
    """The task or retry loop that a frame is in, and this run of it."""
    for outer in frame.in_its_try():
        if outer.is_try:
            return outer.task, outer
        if isinstance(outer.fact, RetryAttempt) and outer.fact.loop:
            return outer.fact.loop, outer
    return None, None


def _discarded_writes(uses: list[_Use]) -> set[tuple[Frame, str]]:
    """Each resource that a try wrote before it was run again, unless a later try adopted it.

    A later try adopts a write by using the item, as it does a marker that says "already sent". It
    does not if the same line then changes the item, or adds another beside it after a search: that
    is the same work done twice.
    """
    runs = [_rerun_around(use.frame) for use in uses]
    writing_lines = {
        (run, use.access.place.at)
        for (_, run), use in zip(runs, uses, strict=True)
        if use.access.is_write
    }
    # For each step and resource: the last run that wrote it, and what each of its lines wrote.
    written: dict[Hashable, tuple[Frame, dict[str | None, str | None]]] = {}
    lost: set[tuple[Frame, str]] = set()
    for (step, run), (_, access, is_search) in zip(runs, uses, strict=True):
        if run is None:
            continue
        resource, line = access.resource, access.place.at
        earlier, versions = written.get((step, resource), (run, {}))
        if earlier is not run:
            is_redone = versions.get(line, access.version) != access.version and access.is_write
            if is_search:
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
            group = (outer.parent, outer.wave) if task.is_spawned else task.step
            yield group, task, tool if tool and task.node == "tools" else task.node
        elif outer.call is not None and outer.task is not None:
            tool = f"the call of {outer.call.tool.name}"
            yield (outer.parent, outer.wave), outer, tool
