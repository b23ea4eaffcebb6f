"""The guard's view of its storage: one step at a time, on scopes that this worker owns.

A worker owns a scope while it is working on it, and only the owner may add lines to it. When the
owner is done, it gives the scope up. If the owner dies or lets its lease run out, another worker
may take the scope over. The first then cannot write the line that must come before any call.
"""

import itertools
import os
import random
import threading
import time
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from typing import Any, TypeVarTuple

from specaudit.errors import BadLineError
from specaudit.files import working_folder
from specaudit.graph.model import NEVER, Step
from specaudit.guard.effects import EffectSpec, Registry
from specaudit.guard.errors import (
    JournalError,
    SpeculationInvariantError,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.scope import ScopeState, scope_of_unit
from specaudit.guard.steps import Sleep, Steps, Value, origin, run_async
from specaudit.guard.storage import FenceError, Storage, UnreachableError
from specaudit.guard.storage.vault import NOBODY, Entry, Vault
from specaudit.guard.values import Untrusted, thaw
from specaudit.journal import events
from specaudit.journal.writer import caller
from specaudit.text import series

Arguments = TypeVarTuple("Arguments")
_USES_DECLARATIONS = (events.Effect, events.Defer, events.Fork)


class Journal:
    """Writes a scope's lines and values, and keeps its `ScopeState` in step with them.

    Everything but `when_free`, `run_async` and `close` must be called inside `atomically`.
    """

    def __init__(self, storage: Storage, classes: Iterable[type]) -> None:
        self.storage, self.vault = storage, Vault(storage)
        self.classes = tuple(classes)  # that the storage may name in a pickle
        self.lock = threading.RLock()
        self.registry = Registry()
        # Those that this worker owns, and those that it gave up with a debt. No other is in memory.
        self.scopes: dict[str, ScopeState] = {}
        self.stopped: str | None = None  # why nothing more can be done
        self.after_claim: Callable[[ScopeState], None] = lambda scope: None
        self.has_state = False
        self.salt: bytes = self.vault.fact("salt")
        self.unrecovered = list(self.unattended())  # found at the start, so `recover` is required
        self._claimed: list[ScopeState] = []  # in this step
        self._ids = itertools.count(1)
        self._home, self._pid = working_folder(), os.getpid()
        self._thread = ThreadPoolExecutor(1, "specaudit guard")
        self._closed = threading.Event()
        lease = (weakref.ref(storage), self._closed, min(storage.lease / 4, 2))
        threading.Thread(
            target=_keep_alive, args=lease, name="specaudit lease", daemon=True
        ).start()

    def atomically(self, change: Callable[[*Arguments], Value], *arguments: *Arguments) -> Value:
        """Make a change that nobody sees half done. If it is cut short, the guard stops."""
        if self._pid != os.getpid():
            raise _forked()
        with self.lock:
            if self.stopped:
                raise JournalError(self.stopped)
            try:
                try:
                    value = change(*arguments)
                except Exception as error:
                    if not isinstance(error, JournalError):
                        self._end_step()
                    raise
                self._end_step()
            except BaseException as error:
                if isinstance(error, JournalError) or not isinstance(error, Exception):
                    self._abandon_step(error)
                raise
            return value

    def when_free(self, change: Callable[[], Value], wait: float) -> Steps[Value]:
        """As `atomically`, tried again for `wait` seconds while another has what it needs."""
        deadline, pause = time.monotonic() + wait, 0.002
        while True:
            try:
                return self.atomically(change)
            except UnitBusyError:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            yield Sleep(min(pause, left))
            pause = min(pause * 2, 0.2)

    async def run_async(self, steps: Steps[Value]) -> Value:
        if self._pid != os.getpid():
            raise _forked()
        return await run_async(steps, self._thread)

    def close(self) -> None:
        if self._pid == os.getpid():
            with self.lock:
                if not self._closed.is_set():
                    self._closed.set()
                    self.stopped = "this guard is closed"
                    self.storage.close()

    def caller(self) -> str:
        """The `path:line` of the user's code."""
        asked = origin.get()
        return caller(self._home, asked and asked.line)

    def fresh_id(self, prefix: str) -> str:
        return f"{prefix}{self.storage.worker}-{next(self._ids)}"

    def require_recovered(self) -> None:
        if self.unrecovered:
            names = series(dict.fromkeys(map(scope_of_unit, self.unrecovered)))
            raise SpeculationInvariantError(
                f"{self.storage.name} has unfinished work from an earlier run ({names}); "
                "register the effects, then call guard.recover() before anything else"
            )

    def register(self, spec: EffectSpec) -> None:
        self.registry.register(spec)
        self._read_declarations()
        self._declare()

    def append(self, event: events.Event, scope: str | None = None, *, sync: bool = True) -> int:
        """Write a line, and return its position. A scope's lines go through `record`."""
        if event.ts is None:
            event.ts = time.time()
        return self.storage.append(event, scope, sync=sync)

    def record(self, scope: ScopeState, event: events.Event, *, sync: bool = True) -> Step:
        """Write a line of a scope, together with the values that were kept for it."""
        self.require_owned(scope)
        storage, registry = self.storage, self.registry
        while True:
            if registry.undeclared and isinstance(event, _USES_DECLARATIONS):
                self._declare()
            try:
                storage.require(scope.name, registry.changed_at)
                return scope.add(self.append(event, scope.name, sync=sync), event)
            except FenceError:
                self._catch_up_with_others(scope)

    def keep(self, scope: ScopeState, name: bytes, value: bytes, *, now: bool = True) -> None:
        """Keep a value while the scope is unfinished: in the vault now, or else from `save` on."""
        self.require_owned(scope)
        if scope.payloads.get(name) != value:
            scope.unsaved.add(name)
        scope.payloads[name] = value
        if now and name in scope.unsaved:
            scope.unsaved.remove(name)
            self.storage.keep(scope.name, {name: value})

    def save(self, scope: ScopeState) -> None:
        if scope.unsaved:
            self.storage.keep(scope.name, {name: scope.payloads[name] for name in scope.unsaved})
            scope.unsaved.clear()

    def kept(self, scope: ScopeState, name: bytes) -> Any:
        """A copy of a value that was kept."""
        return thaw(scope.payloads[name], self.classes)

    def find(self, name: str) -> ScopeState:
        """The scope of that name. It is up to date only once it is owned."""
        return self.scopes.get(name) or ScopeState(name, self.registry)

    def peek(self, name: str) -> ScopeState:
        """The scope of that name as it is now, to look at, whoever owns it."""
        if not (scope := self.find(name)).owned:
            entry = self.vault.entry(name)
            if entry.owner:  # who may hold values back, so what is read now must not be kept
                scope = ScopeState(name, self.registry)
            self._read_back(scope, entry, given_up=not entry.owner)
        return scope

    def winners(self, name: str) -> list[str]:
        entry = self.vault.entry(name)
        return self.peek(name).winners if entry.owner else entry.winners

    def unfinished(self) -> dict[str, str]:
        """The owner of each unfinished scope that is not suspended."""
        owners = self.vault.unfinished()
        for scope in [*self.scopes.values()]:
            if not (scope.owned or scope.name in owners):  # another worker has paid its debts
                scope.may_owe = False
                del self.scopes[scope.name]
        return owners

    def unattended(self) -> list[str]:
        """The unfinished scopes that no living worker owns."""
        owners = self.unfinished()
        alive = set(filter(self.storage.is_alive, {*owners.values()} - {NOBODY}))
        return [name for name, owner in owners.items() if owner not in alive]

    def own(self, scope: ScopeState) -> None:
        """Become the scope's owner and bring it up to date, or raise `UnitBusyError`.

        If the step does not go on to use the scope, `after_claim` gives it up again.
        """
        if scope.taken_over:
            raise TakenOverError(scope.title)
        if scope.owned:
            return
        name, storage, previous = scope.name, self.storage, NOBODY
        if self.find(name).owned:
            raise UnitBusyError(f"{scope.title} is in use")
        # Synced, or a power cut could take away the place that the vault points at.
        self.vault.claim(name, storage.worker, previous=NOBODY, start=storage.sync())
        if (entry := self.vault.entry(name)).owner != storage.worker:
            previous = str(entry.owner)
            self._take_from_dead(scope, previous)
        scope.owned, self.scopes[name] = True, scope
        self._claimed.append(scope)
        self._read_back(scope, entry, given_up=previous == NOBODY)

    def require_owned(self, scope: ScopeState) -> None:
        if scope.taken_over:
            raise TakenOverError(scope.title)
        if not (scope.owned and (scope.running or not scope.undecided)):
            raise SpeculationInvariantError(
                f"{scope.title} was suspended; open it with guard.resume({scope.title!r})"
            )

    def release(self, scope: ScopeState, *, finished: bool) -> None:
        """Give a scope up. A finished one is forgotten, with the values that were kept for it."""
        storage, vault, name = self.storage, self.vault, scope.name
        scope.owned = scope.running = False
        if finished or scope.undecided:
            del self.scopes[name]
            scope.payloads.clear()
            scope.unsaved.clear()
        try:
            if not finished:
                storage.hand_over()
            length = storage.sync()  # the vault must not get ahead of the journal
            storage.require(name, NEVER)
            if scope.stop:
                vault.index(name, scope.stop, scope.winners)
            if finished:
                vault.finish(name)
            else:
                vault.release(name, suspended=scope.suspended)
            if length:
                vault.set_fact("length", length)
            storage.commit()
        except FenceError:  # it is another's already
            storage.rollback()

    def _take_from_dead(self, scope: ScopeState, owner: str) -> None:
        storage, name = self.storage, scope.name
        if storage.is_alive(owner):
            raise UnitBusyError(f"another worker is running {scope.title}")
        if storage.has_state and not self.has_state and name in self.vault.scopes_with_drafts():
            raise UnitBusyError(f"only a guard with the shared state can take over {scope.title}")
        self.vault.claim(name, storage.worker, previous=owner, start=storage.sync())
        if self.vault.entry(name).owner != storage.worker:
            raise UnitBusyError(f"another worker is taking over {scope.title}")
        # `check` goes by these words to tell that two journals ran one unit.
        note = f"worker {storage.worker} takes over {name} from worker {owner}"
        self.append(events.Note(text=note), sync=False)

    def _read_back(self, scope: ScopeState, entry: Entry, *, given_up: bool) -> None:
        """Add the lines and values that other workers, or earlier runs, have written."""
        if given_up and entry.stop == scope.stop:
            return
        lines = list(self.storage.lines(scope.name, entry.spans))
        self._read_declarations()
        for position, event in lines:
            try:
                if position >= scope.stop:
                    scope.add(position, event)
            except (BadLineError, KeyError) as error:
                cause = f"no guard would have written it ({error})"
                raise self.storage.damage(position, cause) from None
        for name, value in self.vault.payloads(scope.name).items():
            if scope.payloads.get(name) != value:
                scope.payloads[name] = Untrusted(value)
        scope.may_owe = True

    def _read_declarations(self) -> None:
        for position, line in self.vault.declarations(after=self.registry.changed_at):
            self.registry.remember(position, line)

    def _declare(self) -> None:
        """Make the journal say of each effect what this worker does. Another's may be older."""
        for line in [*self.registry.undeclared.values()]:
            self.append(copy(line))
        self._read_declarations()

    def _catch_up_with_others(self, scope: ScopeState) -> None:
        """Learn why a fence did not hold: the scope was taken over, or an effect was declared."""
        if self.vault.entry(scope.name).owner != self.storage.worker:
            self.storage.rollback()
            self._lose(scope)
            raise TakenOverError(scope.title) from None
        self._read_declarations()
        if self.registry.undeclared:
            time.sleep(
                random.SystemRandom().random() / 500
            )  # or two versions could answer each other for ever

    def _lose(self, scope: ScopeState) -> None:
        scope.owned, scope.taken_over = False, True
        del self.scopes[scope.name]

    def _end_step(self) -> None:
        while self._claimed:
            self.after_claim(self._claimed.pop())
        self.storage.commit()

    def _abandon_step(self, error: BaseException) -> None:
        self._claimed.clear()
        with suppress(JournalError):
            self.storage.rollback()
        if isinstance(error, UnreachableError):
            # What the storage has is unknown, so carry on as a new worker after a crash would.
            for scope in [*self.scopes.values()]:
                self._lose(scope)
            self.storage.new_worker()
        else:
            self.close()  # so that other workers need not wait for this one
            self.stopped = (
                f"this guard was stopped in mid-step by {type(error).__name__}; "
                "close it, open a new one on the same journal and call recover()"
            )


def _keep_alive(storage: "weakref.ref[Storage]", closed: threading.Event, period: float) -> None:
    """Renew the lease until the guard is closed, or dropped."""
    while not closed.wait(period) and (living := storage()):
        living.renew()
        del living


def _forked() -> JournalError:
    return JournalError("a guard serves the process that made it; make one in each")
