"""The journal, the vault and the unfinished scopes, changed together under one lock."""

import os
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from typing import TypeVar, TypeVarTuple

from specaudit.errors import BadLineError
from specaudit.files import working_folder
from specaudit.graph.model import Step
from specaudit.guard.effects import Registry
from specaudit.guard.errors import JournalError, SpeculationInvariantError
from specaudit.guard.scope import TRUNK, ScopeState, scope_of_trunk_call, scope_of_unit
from specaudit.guard.storage import Vault
from specaudit.guard.storage.local import Log, require_own_journal
from specaudit.journal import events
from specaudit.journal.writer import caller
from specaudit.text import series

Value = TypeVar("Value")
Arguments = TypeVarTuple("Arguments")


class Journal:
    def __init__(self, path: Path, *, sync: bool) -> None:
        self.lock = threading.RLock()
        self.scopes: dict[str, ScopeState] = {}  # that may owe something; no other is in memory
        self.inherited: list[ScopeState] = []  # left by an earlier guard, and not yet recovered
        self.unindexed: list[tuple[int, events.Write]] = []  # the trunk's, from before a crash
        self.stopped: str | None = None  # why nothing more can be done
        self.caller = partial(caller, working_folder())
        self._pid = os.getpid()
        with ExitStack() as cleanup:
            try:
                require_own_journal(path)
                path.parent.mkdir(parents=True, exist_ok=True)
                self.vault = Vault(path, sync=sync)  # first, since it locks others out
                cleanup.callback(self.vault.close)
                self.log = Log(path, sync=sync)
                cleanup.callback(self.log.close)
            except OSError as error:
                raise JournalError(f"cannot open {path}: {error.strerror}") from error
            self._read_back()
            cleanup.pop_all()

    def atomically(self, change: Callable[[*Arguments], Value], *arguments: *Arguments) -> Value:
        """Make a change that nobody sees half done. If it is cut short, so is this guard."""
        if self._pid != os.getpid():
            raise JournalError("a guard serves the process that made it; make one in each")
        with self.lock:
            if self.stopped:
                raise JournalError(self.stopped)
            try:
                try:
                    value = change(*arguments)
                except Exception as error:
                    if not isinstance(error, JournalError):
                        self.vault.commit()
                    raise
                self.vault.commit()
            except BaseException as error:
                if isinstance(error, JournalError) or not isinstance(error, Exception):
                    self.stopped = (
                        f"this guard was stopped in mid-step by {type(error).__name__}; "
                        "close it, open a new one on the same journal and call recover()"
                    )
                raise
            return value

    def close(self) -> None:
        if self._pid == os.getpid():
            with self.lock:
                stopped, self.stopped = self.stopped, "this guard is closed"
                with closing(self.vault), closing(self.log):
                    if not stopped:
                        self.log.sync()

    def require_recovered(self) -> None:
        if self.inherited:
            names = series({scope.title: None for scope in self.inherited})
            raise SpeculationInvariantError(
                f"{self.log.path} has unfinished work from an earlier run ({names}); "
                "register the effects, then call guard.recover() before anything else"
            )

    def fresh_id(self, prefix: str) -> str:
        """A name for the line that is written next."""
        return f"{prefix}{self.log.end}"

    def record(self, scope: ScopeState, event: events.Event, *, sync: bool = True) -> Step:
        """Write a line of a scope, after all that it rests on is in the vault."""
        self.keep_open(scope)
        self.vault.commit()
        return scope.add(self.log.append(event, sync=sync), event)

    def keep(self, scope: ScopeState, name: bytes, value: bytes, *, now: bool = True) -> None:
        """Keep a value while the scope is unfinished: in the vault now, or else from `save` on."""
        self.keep_open(scope)
        if scope.payloads.get(name) != value:
            scope.payloads[name] = value
            scope.unsaved.add(name)
        if now and name in scope.unsaved:
            scope.unsaved.remove(name)
            self.vault.keep_payload(scope.name, name, value)

    def save(self, scope: ScopeState) -> None:
        while scope.unsaved:
            name = scope.unsaved.pop()
            self.vault.keep_payload(scope.name, name, scope.payloads[name])

    def find(self, name: str) -> ScopeState:
        """The scope of that name, with whatever the journal already says of it."""
        if name in self.scopes:
            return self.scopes[name]
        scope = ScopeState(name, self.registry)
        if span := self.vault.span(name):
            for owner, position, event in self._lines(span.start, span.stop, name.__eq__):
                if owner is not None:
                    self._replay(scope, position, event)
            scope.may_owe = False
        return scope

    def winners(self, name: str) -> list[str]:
        if name in self.scopes:
            return self.scopes[name].winners
        span = self.vault.span(name)
        return span.winners if span else []

    def retire(self, scope: ScopeState) -> None:
        """Forget a scope that owes nothing, and the values that were kept for it."""
        if self.scopes.get(scope.name) is scope:
            del self.scopes[scope.name]
            scope.payloads.clear()
            scope.unsaved.clear()
            self.log.sync()  # the vault must not get ahead of the journal
            self.vault.finish_scope(scope.name, scope.stop, scope.winners)

    def keep_open(self, scope: ScopeState) -> None:
        if scope.name not in self.scopes:
            self.scopes[scope.name] = scope
            self.log.sync()  # or a power cut could take away the place that the vault points at
            self.vault.begin_scope(scope.name, self.log.end)

    def _read_back(self) -> None:
        vault, log = self.vault, self.log
        known = vault.fact("journal") == log.identity
        # A journal that is shorter than the vault remembers was cut, or put back from a copy.
        indexed = known and max([vault.fact("length"), *vault.unfinished().values()]) <= log.end
        if not indexed:
            vault.forget(index_only=known)
            vault.set_fact("journal", log.identity)
            vault.set_fact("length", 0)
            vault.set_fact("salt", vault.fact("salt") or os.urandom(16))
        self.salt: bytes = vault.fact("salt")
        self.registry = Registry(log, vault)
        unfinished = vault.unfinished()
        for name in unfinished:
            self.scopes[name] = ScopeState(name, self.registry)
        # A crash can have kept only the last line out of the index.
        start = min([log.last_line(), *unfinished.values()]) if indexed else 0
        wanted = unfinished.__contains__ if indexed else bool
        for owner, position, event in self._lines(start, None, wanted):
            if owner is not None:
                if owner not in self.scopes:
                    self.scopes[owner] = ScopeState(owner, self.registry)
                    vault.begin_scope(owner, position)
                self._replay(self.scopes[owner], position, event)
            elif isinstance(event, events.Register):
                self.registry.remember(position, event)
            elif (
                isinstance(event, events.Write)
                and vault.version(event.resource).position < position
            ):
                self.unindexed.append((position, event))
        for scope in self.scopes.values():
            scope.payloads = vault.payloads(scope.name)
            scope.may_owe = True
            self.inherited.append(scope)

    def _replay(self, scope: ScopeState, position: int, event: events.Event) -> None:
        try:
            scope.add(position, event)
        except (BadLineError, KeyError) as error:
            raise self.log.damage(position, f"no guard would have written it ({error})") from None

    def _lines(
        self, start: int, stop: int | None, wanted: Callable[[str], bool]
    ) -> Iterator[tuple[str | None, int, events.Event]]:
        """The lines of the wanted scopes, each with its scope's name, and the lines of none."""
        owners: dict[str | None, str] = {}  # by id
        for position, event in self.log.scan(start, stop):
            if event.unit is not None:
                owner: str | None = scope_of_unit(event.unit)
            elif isinstance(event, events.Effect) and event.scope == TRUNK:
                owner = scope_of_trunk_call(event.effect, str(event.intent))
            else:
                is_reply = isinstance(event, events.Result | events.Compensate)
                owner = owners.get(getattr(event, "of", None)) if is_reply else None
            if owner is None or wanted(owner):
                if owner and isinstance(event, events.Effect | events.Compensate):
                    owners[event.id] = owner
                yield owner, position, event
