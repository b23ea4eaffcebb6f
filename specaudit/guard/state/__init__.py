"""Shared state: reads, writes, and taking a loser's writes back. All of it runs under the lock.

A write goes to the vault, then to the store, then to the journal, so whatever a crash leaves in
the store can be recognised and put right.
"""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, MutableMapping
from operator import attrgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from specaudit.graph.model import Branch, Write
from specaudit.graph.state import leaked_writes
from specaudit.guard.errors import JournalError, SpeculationInvariantError
from specaudit.guard.scope import Actor, Scope, ancestry, anchor, in_doubt, outermost, signature
from specaudit.guard.state.stores import DirectoryStore, MappingStore, Store, Stored
from specaudit.guard.storage.drafts import Draft, StateTables, Version
from specaudit.guard.storage.local import LocalStorage
from specaudit.guard.values import UnnamedClassError, Untrusted, freeze, thaw
from specaudit.journal import events

if TYPE_CHECKING:
    from specaudit.guard.worker import Worker

State = str | os.PathLike[str] | MutableMapping[str, Any] | None
DELETE: Any = object()
_SMALL = 512  # bytes of a replaced draft that are not worth dropping before its unit ends
_TOUCHES = b"touches"  # the name of the value that `suspend` keeps
position_of = attrgetter("position")


class Layer(Struct, eq=False):
    """One write."""

    version: str
    value: Stored
    position: int
    turn: int = 0  # the resource's, when it was written
    shared: bool = False  # a sibling wrote the same value, so their versions are the same
    vanished: bool = False

    @property
    def alias(self) -> str:
        """A version that names no write.

        A read's source is the latest write of its version. Where a loser shares the version, and
        other scopes write in between, the auditor would blame the reader for that loser's copy.
        """
        return f"{self.version} (kept)" if self.shared else self.version


class Resource(Struct, eq=False):
    name: str
    base: Layer  # the latest write that no rollback can take back
    shown: Layer  # what the store holds
    stacks: dict[Scope, list[Layer]] = {}  # of each scope that uses it
    strays: list[Stored] = []  # values of ours that the store may hold
    unsure: bool = False  # a write was cut short, and the store may hold it in any form
    in_vault: bool = False
    obsolete: list[Draft] = []  # in the vault, and never needed again
    epoch: int = 0  # how often a write has become final
    informed_at: int = 0  # the position of the last such write by somebody who had read it
    read_by_trunk: bool = False
    writer: Scope | None = None
    turn: int = 0  # how often the scope that writes to it has changed

    def seen_by(self, scope: Scope | None) -> Layer:
        """A scope sees its own branches' writes at once, and another's only after the merge."""
        stack = self.stacks.get(scope) if scope else None
        while stack and stack[-1].vanished:
            stack.pop()
        return stack[-1] if stack and stack[-1].position > self.base.position else self.base

    def top(self) -> Layer:
        """What the store should hold."""
        return max(map(self.seen_by, [None, *self.stacks]), key=position_of)

    def confirm(self) -> None:
        """The store is known to hold `shown`."""
        self.strays.clear()
        self.unsure = False

    def pass_turn(self, writer: Scope | None) -> None:
        self.turn += writer is not self.writer
        self.writer = writer

    def make_final(self, layer: Layer, *, informed: bool) -> None:
        self.epoch += 1
        if informed:
            self.informed_at = max(self.informed_at, layer.position)
        self.base = max(self.base, layer, key=position_of)


class Touch(Struct, eq=False):
    """What one branch, with its nested winners, has done to one resource."""

    layers: list[Layer] = []
    last: Layer | None = None
    read_in: int | None = None  # the epoch that its writes rest on
    untraceable: bool = False  # it read a value that the journal cannot pin on one writer

    def add(self, layer: Layer) -> None:
        """Its writes stay or vanish together, so only the value of the last is ever needed."""
        self.layers.append(layer)
        if self.last is not None:
            earlier, layer = sorted((self.last, layer), key=position_of)
            earlier.value = None
        self.last = layer

    def absorb(self, other: Touch) -> None:
        for layer in other.layers:
            self.add(layer)
        epochs = [epoch for epoch in (self.read_in, other.read_in) if epoch is not None]
        self.read_in = min(epochs, default=None)
        self.untraceable |= other.untraceable

    def is_overtaken(self, resource: Resource) -> bool:
        """Whether a write from outside its scope became final, and one of the two missed the other.

        Two writes by sides that never read the resource do not clash: the later one stands.
        """
        if not self.layers:
            return self.untraceable
        stale = self.read_in not in (None, resource.epoch)
        unseen = min(map(position_of, self.layers)) < resource.informed_at
        return stale or unseen or self.untraceable


class Leak(Struct):
    """A resource that could not be put back."""

    writer: Branch | None
    error: Exception | None  # None: the guard no longer has what belongs there

    @property
    def reason(self) -> str:
        if self.error is None:
            return "what belongs there is not in the vault"
        return f"the store raised {type(self.error).__name__}"


class SharedState:
    """Tracks who read and wrote each resource, so that a rollback removes only a loser's writes.

    Each resource has a base value, and above it a stack of writes for each undecided scope. The
    store holds the newest write. A rollback marks writes as vanished and puts back what is left
    on top, and a merge makes the winner's last write the new base.
    """

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._vault = StateTables(worker.storage)
        self._store: Store | None = None
        self._inherited: dict[Draft, Stored] = {}  # from an earlier guard, until it is recovered
        self._resources: dict[str, Resource] = {}  # that an unfinished scope uses
        self._footprints: dict[Branch, dict[Resource, Touch]] = defaultdict(dict)

    def open(self, state: State) -> None:
        """Become the one worker that has the state, if this guard was given one."""
        if not isinstance(storage := self._worker.storage, LocalStorage):
            return
        if (holder := storage.fact("state holder")) and storage.is_alive(holder):
            if state is None:
                return
            raise JournalError(
                f"another guard is using {storage.name} with shared state. Only one worker can "
                "have that, since the writes to take back are tracked in its memory; open the "
                "others without `state`"
            )
        # A place has two names, so that a journal can move with its state or without.
        place = relative = "no state" if state is None else "a mapping"
        if isinstance(state, str | os.PathLike):
            store = self._store = DirectoryStore(Path(state), storage)
            place, relative = str(store.root), os.path.relpath(store.root, storage.path.parent)
        elif state is not None:
            self._store = MappingStore(state)
        facts = {"state": os.fsencode(place), "state from journal": os.fsencode(relative)}
        self._inherited = self._vault.drafts()
        if self._inherited and all(storage.fact(name) != facts[name] for name in facts):
            raise JournalError(
                f"{storage.name} has writes to take back in {os.fsdecode(storage.fact('state'))}; "
                f"open it with that state, not {place}"
            )
        pickles = self._inherited.values() if isinstance(self._store, MappingStore) else ()
        try:
            for value in filter(None, pickles):
                thaw(Untrusted(value), self._worker.classes)
        except UnnamedClassError as error:
            raise JournalError(f"{storage.name} has writes to take back, but {error}") from None
        if state is not None:
            for name, fact in *facts.items(), ("state holder", storage.worker):
                storage.set_fact(name, fact)

    def close(self) -> None:
        if self._store is not None:
            self._store.close()

    def is_beyond_reach(self, scope: str) -> bool:
        """Whether a scope has writes to take back, in a state that this worker does not have."""
        local = isinstance(self._worker.storage, LocalStorage)
        return local and self._store is None and scope in self._vault.scopes_with_drafts()

    @property
    def store(self) -> Store:
        if self._store is None:
            raise SpeculationInvariantError(
                "this guard has no shared state; make it with state=a directory or a mapping"
            )
        return self._store

    def read(self, actor: Actor, name: object) -> tuple[str, Stored]:
        actor = self._in_doubt(actor)
        resource = self._use(actor, self.store.resource(name))
        if actor is None:
            resource.read_by_trunk, layer = True, resource.base
            line = events.Read(
                resource=resource.name, version=layer.alias, at=self._worker.caller()
            )
            self._worker.append(line, sync=False)
            return resource.name, layer.value
        layer = resource.seen_by(actor[0])
        self._log_read(*actor, resource, layer)
        return resource.name, layer.value

    def list(self, actor: Actor, folder: object) -> list[str]:
        """A listing depends on the writes that made a name come or go, and is logged as those."""
        actor = self._in_doubt(actor)
        prefix = self.store.prefix(folder)
        names = set(self.store.names(prefix))
        for name, resource in self._resources.items():
            if not (resource.in_vault and name.startswith(prefix)):
                continue
            if (name in names) != (resource.shown.value is not None):
                self._observe(resource)
            layer = resource.seen_by(actor and actor[0])
            (names.discard if layer.value is None else names.add)(name)
            absent = layer.value is None
            if actor and absent != (self._own_layer(actor[1], resource).value is None):
                self._log_read(*actor, resource, layer)
        return sorted(names)

    def write(self, actor: Actor, name: object, content: Any) -> None:
        actor, store = self._in_doubt(actor), self.store
        if content is DELETE:
            store.require_deletable(name)
        resource = self._use(actor, store.resource(name))
        replacing = resource.seen_by(actor and actor[0]).value
        value = None if content is DELETE else store.pack(content, replacing)
        if actor is None:
            stored = store.put(resource.name, value)
            self._overwrite(
                resource, stored, informed=resource.read_by_trunk, at=self._worker.caller()
            )
        else:
            self._draft(*actor, resource, value)

    def overtaken(self, branch: Branch) -> Iterator[str]:
        """The resources over which an outermost branch clashes with what is outside its scope."""
        for resource, touch in self._footprints.get(branch, {}).items():
            if touch.layers:
                self._observe(resource)
            if touch.is_overtaken(resource):
                yield resource.name

    def roll_back(self, scope: Scope, branch: Branch) -> None:
        """Take back the writes of a branch and of all under it, and no other."""
        scope.require_owned()
        written: dict[Resource, None] = {}
        pending = [branch]
        while pending:
            each = pending.pop()
            pending += [b for unit in scope.open_under(each) for b in unit.branches.values()]
            for resource, touch in self._footprints.pop(each, {}).items():
                for layer in touch.layers:
                    layer.vanished, written[resource] = True, None
        # Deletions go first: a file cannot come back while a folder has its name.
        ordered = sorted(written, key=lambda resource: resource.top().value is not None)
        restored = [each for each in ordered if self._show_top(scope, each, branch)]
        self._log_rollback(scope, branch, restored)

    def keep(self, scope: Scope, winners: Iterable[Branch], parent: Branch) -> None:
        """Pass the winners' writes to their parent or, if that is the trunk, make them final."""
        merged = {} if parent is scope.trunk else self._footprints[anchor(parent)]
        for winner in winners:
            for resource, touch in self._footprints.pop(winner, {}).items():
                merged.setdefault(resource, Touch()).absorb(touch)
        if parent is scope.trunk:
            for resource in [*scope.resources.values()]:
                if not resource.strays or self._show_top(scope, resource, None):
                    self._release(scope, resource)
            for resource, touch in merged.items():
                if touch.last is not None:
                    self._make_final(resource, touch.last, informed=touch.read_in is not None)

    def mend(self, scope: Scope, *, by_hand: str | None = None) -> None:
        """Try again to put back what a rollback could not, or take a person's word for one."""
        for name, leak in [*scope.leaks.items()]:
            resource = self._resources.get(name) or self._load(name, None)
            if name == by_hand:
                if name in self._resources:
                    self._overwrite(resource, self.store.get(name), origin="put right by hand")
            elif leak.error is None or not self._show_top(scope, resource, leak.writer):
                continue
            del scope.leaks[name]
            if leak.writer is not None and scope.is_latest(leak.writer):
                self._log_rollback(scope, leak.writer, [resource])
            if not scope.undecided and scope in resource.stacks:
                self._release(scope, resource)

    def suspend(self, scope: Scope, branches: Iterable[Branch]) -> None:
        """Keep what the journal does not say: which final version each branch's work rests on."""
        touches = []
        for branch in branches:
            for resource, touch in self._footprints.get(branch, {}).items():
                read = None if touch.read_in is None else touch.read_in == resource.epoch
                overtaken = touch.is_overtaken(resource)
                touches.append((branch.name, resource.name, resource.base.version, read, overtaken))
        scope.keep(_TOUCHES, freeze(touches, "what the branches read"))

    def resume(self, scope: Scope) -> None:
        """Complete `adopt` for a suspended scope, with what `suspend` kept."""
        if self._store is None or scope.top is None or _TOUCHES not in scope.values:
            return
        for branch, name, version, read_latest, overtaken in scope.kept(_TOUCHES):
            resource = self._enlist(scope, self._resources.get(name) or self._use(None, name))
            touch = self._touch(scope.top.branches[branch], resource)
            changed = version != resource.base.version
            if read_latest is not None:
                touch.read_in = resource.epoch if read_latest and not changed else -1
            touch.untraceable = overtaken or (changed and bool(touch.layers))
        for resource in [*scope.resources.values()]:
            self._show_top(scope, resource, None)

    def adopt(self, scope: Scope) -> None:
        """Pick up a scope's writes where an earlier guard left them."""
        drafts = {
            draft: value for draft, value in self._inherited.items() if draft.scope == scope.name
        }
        writes = [step for step in scope.builder.close().steps if isinstance(step, Write)]
        uses = Counter(write.version for write in writes)
        for (name, _, version), value in drafts.items():
            if name not in self._resources:
                original = self._inherited[Draft(name)]
                resource = self._resources[name] = self._load(name, original)
                resource.in_vault = True
                resource.strays.append(original)
            self._enlist(scope, self._resources[name]).strays.append(value)
            self._resources[name].unsure |= not (uses[version] or self.store.exact)
        for write in writes:
            name, version, shared = write.resource.name, str(write.version), uses[write.version] > 1
            if (draft := Draft(name, scope.name, version)) not in drafts:
                if write.branch.survivor:
                    self._vault.set_version(name, Version(version, write.position, shared))
            elif not any(branch.rollback for branch in ancestry(write.branch)):
                layer = Layer(version, drafts[draft], write.position, turn=-1, shared=shared)
                self._resources[name].stacks[scope].append(layer)
                self._touch(outermost(write.branch), self._resources[name]).add(layer)

    def confirm_restored(self, scopes: Iterable[Scope]) -> None:
        """End a takeover: account for the writes that the journal still shows as leaked."""
        for scope in scopes:
            for write in [*leaked_writes(scope.builder.close())]:
                name = write.resource.name
                if leak := scope.leaks.get(name):
                    leak.writer = write.branch
                elif Draft(name) not in self._inherited:
                    scope.leaks[name] = Leak(write.branch, None)
                elif scope.is_latest(write.branch):
                    self._log_rollback(scope, write.branch, [self._load(name, None)])
        self._inherited = {}

    def _in_doubt(self, actor: Actor) -> Actor:
        """A branch that has won for good reads and writes as the trunk."""
        self._worker.require_recovered()
        if actor := in_doubt(actor):
            actor[0].require_owned()
        return actor

    def _use(self, actor: Actor, name: str) -> Resource:
        if resource := self._resources.get(name):
            self._observe(resource)
        else:
            resource = self._load(name, self.store.get(name))
        return resource if actor is None else self._enlist(actor[0], resource)

    def _load(self, name: str, value: Stored) -> Resource:
        version, position, shared = self._vault.version(name)
        base = Layer(version, value, position, shared=shared)
        return Resource(name, base, base)

    def _enlist(self, scope: Scope, resource: Resource) -> Resource:
        self._resources[resource.name] = scope.resources[resource.name] = resource
        resource.stacks.setdefault(scope, [])
        return resource

    def _release(self, scope: Scope, resource: Resource) -> None:
        if resource.name in scope.leaks:
            return
        del resource.stacks[scope], scope.resources[resource.name]
        if resource.in_vault:
            resource.in_vault = bool(resource.stacks)
            self._vault.drop_drafts(resource.name, scope.name if resource.stacks else None)
        if not resource.stacks:
            del self._resources[resource.name]

    def _touch(self, branch: Branch, resource: Resource) -> Touch:
        footprint = self._footprints[branch]
        return footprint.get(resource) or footprint.setdefault(resource, Touch())

    def _own_layer(self, branch: Branch, resource: Resource) -> Layer:
        """What the branch would see if it had no siblings."""
        own = resource.base
        for each in ancestry(branch):
            touch = self._footprints.get(each, {}).get(resource)
            if touch and touch.last and touch.last.position > own.position:
                own = touch.last
        return own

    def _log_read(self, scope: Scope, branch: Branch, resource: Resource, layer: Layer) -> None:
        touch = self._touch(anchor(branch), resource)
        if touch.read_in is None or not touch.layers:
            touch.read_in = resource.epoch
        own, version = self._own_layer(branch, resource), layer.version
        # A sibling's write that changes nothing for the reader is nothing that it depends on.
        if self.store.same(own.value, layer.value):
            undisturbed = own is not resource.base and own.turn == resource.turn
            version = own.version if undisturbed else own.alias
        elif layer.shared and layer.turn != resource.turn:
            touch.untraceable = True
        scope.record_by(branch, events.Read(resource=resource.name, version=version), sync=False)

    def _log_rollback(self, scope: Scope, branch: Branch, restored: Iterable[Resource]) -> None:
        versions: dict[str, str | None] = {each.name: each.top().version for each in restored}
        line = events.Rollback(restored=versions, **signature(branch))
        scope.record(line, sync=bool(versions))  # the vault may now drop its copies

    def _draft(self, scope: Scope, branch: Branch, resource: Resource, value: Stored) -> None:
        store, vault, name, below = self.store, self._vault, resource.name, resource.seen_by(scope)
        touch = self._touch(anchor(branch), resource)
        # Equal values that nobody derived from an earlier one are one version, and do not clash.
        repeats = (
            touch.read_in is None
            and below is resource.shown
            and below not in (resource.base, touch.last)
            and below.turn == resource.turn
            and store.same(below.value, value)
        )
        draft = Draft(name, scope.name, below.version if repeats else self._worker.fresh_id("v"))
        if not resource.in_vault:
            resource.in_vault = True
            vault.add_draft(Draft(name), resource.base.value)
        while resource.obsolete:
            vault.drop_draft(resource.obsolete.pop())
        (vault.replace_draft if repeats else vault.add_draft)(draft, value)
        vault.commit()
        resource.strays.append(value)  # if the store raises, it may still have taken it
        resource.unsure = not store.exact
        stored = store.put(name, value)
        resource.confirm()
        if not store.same(stored, value):
            vault.replace_draft(draft, stored)
        write = scope.record_by(branch, events.Write(resource=name, version=draft.version))
        resource.pass_turn(scope)
        below.shared |= repeats
        resource.shown = Layer(draft.version, stored, write.position, resource.turn, repeats)
        resource.stacks[scope].append(resource.shown)
        if (last := touch.last) and not last.shared and len(last.value or b"") > _SMALL:
            resource.obsolete.append(Draft(name, scope.name, last.version))
        touch.add(resource.shown)

    def _overwrite(
        self, resource: Resource, value: Stored, *, informed: bool = False, **stamp: Any
    ) -> None:
        """Record a write that is final at once, and is already in the store."""
        version = self._worker.fresh_id("v")
        line = events.Write(resource=resource.name, version=version, **stamp)
        resource.shown = Layer(version, value, self._worker.append(line))
        resource.confirm()
        resource.pass_turn(None)
        resource.read_by_trunk = False
        self._make_final(resource, resource.shown, informed=informed)

    def _make_final(self, resource: Resource, layer: Layer, *, informed: bool) -> None:
        resource.make_final(layer, informed=informed)
        if resource.base is layer:
            self._vault.set_version(
                resource.name, Version(layer.version, layer.position, layer.shared)
            )
            if resource.in_vault:
                self._vault.replace_draft(Draft(resource.name), layer.value)

    def _observe(self, resource: Resource) -> None:
        """Look at the store. A value that the guard did not put there is somebody's to keep."""
        store = self.store
        value = store.get(resource.name)
        if store.same(value, resource.shown.value):
            return
        if resource.unsure or any(store.same(value, stray) for stray in resource.strays):
            resource.shown = Layer("", value, 0, vanished=True)
        else:
            self._overwrite(resource, value, origin="found in the store")

    def _show_top(self, scope: Scope, resource: Resource, writer: Branch | None) -> bool:
        """Put what belongs there into the store. If that fails it is owed."""
        try:
            if resource.strays:
                self.store.tidy(resource.name)
            self._observe(resource)
            if (top := resource.top()) is not resource.shown:
                resource.strays += [resource.shown.value, top.value]
                top.value = self.store.put(resource.name, top.value)
                resource.shown = top
        except JournalError:
            raise
        except Exception as error:
            resource.strays += [] if resource.strays else [resource.top().value]
            earlier = scope.leaks.get(resource.name)
            scope.leaks[resource.name] = Leak((earlier and earlier.writer) or writer, error)
            return False
        resource.confirm()
        return True
