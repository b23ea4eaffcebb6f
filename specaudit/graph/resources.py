"""Shared state as the journal goes by: what each resource holds, and what a rollback takes back."""

from bisect import bisect_left
from functools import cache

from specaudit.errors import BadLineError
from specaudit.graph.listings import Folders, fold_dots, folder_of
from specaudit.graph.model import (
    Branch,
    Change,
    Graph,
    Listing,
    Note,
    Read,
    Resource,
    Rollback,
    Write,
    position_of,
)
from specaudit.journal import events

_NOTHING: dict[str, str | None] = {}  # what most rollbacks restore; never changed
_SHORT = 8  # writes that are quicker to scan than to index


class Resources:
    """Records writes, reads and what rollbacks do to them."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._resources = graph.resources
        self._versions: dict[Resource, tuple[int, dict[str | None, Write]]] = {}
        # Everything that changed a resource, sorted into folders only once one is restored.
        self._unsorted: list[Write | Change] = []
        folders: Folders[Write | Change] = Folders()
        self._folders_above = cache(lambda folder: list(folders.above(folder, create=True)))
        self._last_reset: dict[Folders[Write | Change], tuple[int, int]] = {}

    def write(self, position: int, line: events.Write, actor: Branch) -> Write | Note:
        if line.outcome == "failed":
            return Note(position, actor, f"a write to {line.resource} failed")
        resource = self._resources.get(line.resource) or self._create(line.resource)
        write = resource.held = Write(
            position,
            actor,
            resource,
            line.version,
            resource.held,
        )
        resource.writes.append(write)
        self._unsorted.append(write)
        _owe(actor, write)
        return write

    def read(self, position: int, line: events.Read, actor: Branch) -> Read | Listing:
        name, version = line.resource, line.version
        if name[-1:] == "/":
            listing = Listing(position, actor, fold_dots(name))
            self._graph.listings.append(listing)
            return listing
        resource = self._resources.get(name) or self._create(name)
        source = resource.held
        if version is not None:
            if version == resource.initial:
                version = resource.initial
            if not resource.writes:
                resource.initial = version
            elif source is None or source.version is not None:
                source = resource.writes[-1]
                if source.version != version:
                    source = self._latest_of(resource, version)
                if source is not None:
                    version = source.version  # equal, and one copy serves both
        read = Read(position, actor, resource, version, source)
        resource.reads.append(read)
        if source is not None and source.branch is not actor:
            self._graph.foreign_reads.append(read)
        return read

    def roll_back(self, position: int, line: events.Rollback, branch: Branch) -> Rollback:
        restored = line.restored
        if restored and "./" in "".join(restored):
            restored = {fold_dots(name): version for name, version in restored.items()}
        rollback = Rollback(position, branch, _NOTHING if restored == {} else restored)
        if restored:
            self._restore_listed(rollback, restored)
        elif restored is None and branch.to_undo is not None:
            self._undo_writes(rollback)
        if branch.rollback is None:
            branch.rollback = rollback
            if branch.own_loss is None:
                branch.own_loss = rollback
        self._graph.rollbacks.append(rollback)
        return rollback

    def _restore_listed(self, rollback: Rollback, restored: dict[str, str | None]) -> None:
        forked_at = rollback.branch.fork.position if rollback.branch.fork else 0
        folders = [name for name in restored if name.endswith("/")]
        for name in folders:
            if restored[name] is not None:
                raise BadLineError(f"'restored' gives the folder {name!r} a version; it takes null")
        for name in folders:
            self._reset_folder(rollback, name, forked_at)
        for name, version in restored.items():
            if (resource := self._resources.get(name)) is None:
                continue
            if version is None:
                self._restore(rollback, resource, resource.held_before(forked_at))
            else:
                self._restore(rollback, resource, self._latest_of(resource, version))

    def _create(self, name: str) -> Resource:
        if "./" in name and (name := fold_dots(name)) in self._resources:
            return self._resources[name]
        resource = self._resources[name] = Resource(name, [], [])
        return resource

    def _latest_of(self, resource: Resource, version: str) -> Write | None:
        writes = resource.writes
        if len(writes) <= _SHORT:
            for write in reversed(writes):
                if write.version == version:
                    return write
            return None
        indexed, latest = self._versions.get(resource) or (0, {})
        for write in writes[indexed:]:
            latest[write.version] = write
        self._versions[resource] = len(writes), latest
        return latest.get(version)

    def _undo_writes(self, rollback: Rollback) -> None:
        pending: list[Write | Branch] = [rollback.branch]
        while pending:
            item = pending.pop()
            if isinstance(item, Branch):
                pending += item.to_undo or ()
                item.to_undo = None
            elif not item.vanished:
                self._change(rollback, item, vanished=True)

    def _restore(self, rollback: Rollback, resource: Resource, named: Write | None) -> None:
        while (held := resource.held) and (named is None or held.position > named.position):
            self._change(rollback, held, vanished=True)
        if named is not None and named.vanished:
            named.below, resource.held = resource.held, named
            self._change(rollback, named, vanished=False)
            _owe(named.branch, named)

    def _change(self, rollback: Rollback, write: Write, *, vanished: bool) -> None:
        write.vanished = vanished
        resource = write.resource
        held = resource.held
        while held is not None and held.vanished:
            held = held.below
        resource.held = held
        change = Change(rollback.position, rollback, write, vanished, held)
        if resource.changes is None:
            resource.changes = [change]
        else:
            resource.changes.append(change)
        self._unsorted.append(change)

    def _reset_folder(self, rollback: Rollback, name: str, forked_at: int) -> None:
        folder = self._folders_above(name)[-1]
        self._sort_into_folders()
        log = folder.items
        start = bisect_left(log, forked_at, key=position_of)
        spans = [(start, len(log))]
        if folder in self._last_reset:
            # A reset made the folder as it was at `then`, so all that can differ is what changed
            # between the two forks, or since. Without this, each of a wide fork's resets would
            # go over everything that the ones before it did.
            then, done = self._last_reset[folder]
            if abs(start - then) < done - start:
                spans = [(min(start, then), max(start, then)), (done, len(log))]
        touched = {_resource_of(item): None for low, high in spans for item in log[low:high]}
        named = rollback.restored or {}  # a resource's own entry outranks its folder's
        for resource in touched:
            if named.get(resource.name) is None:
                self._restore(rollback, resource, resource.held_before(forked_at))
        self._sort_into_folders()
        if all(named.get(resource.name) is None for resource in touched):
            self._last_reset[folder] = start, len(log)

    def _sort_into_folders(self) -> None:
        for item in self._unsorted:
            for folder in self._folders_above(folder_of(_resource_of(item).name)):
                folder.items.append(item)
        self._unsorted.clear()


def _resource_of(item: Write | Change) -> Resource:
    return item.resource if isinstance(item, Write) else item.write.resource


def _owe(branch: Branch, item: Write | Branch) -> None:
    """Note what a rollback of this branch, or of any ancestor, must take back."""
    while branch.parent is not None:
        if branch.to_undo is not None:
            branch.to_undo.append(item)
            return
        branch.to_undo = [item]
        branch, item = branch.parent, branch
