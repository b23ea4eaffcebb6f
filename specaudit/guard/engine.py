"""The guard's parts, put together, and what concerns them all: opening, recovering, closing."""

import logging
import os
from collections.abc import Iterable, MutableMapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from specaudit.guard.admit import Admission
from specaudit.guard.errors import (
    Debt,
    JournalError,
    SpeculationInvariantError,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.journal import Journal
from specaudit.guard.merge import Decisions, UnitRef
from specaudit.guard.scope import TRUNK, ScopeState, scope_of_trunk_call
from specaudit.guard.send import CallLog, Sender
from specaudit.guard.settle import Settlement, raise_debts
from specaudit.guard.state import SharedState
from specaudit.guard.state.stores import DirectoryStore, MappingStore, Store
from specaudit.guard.steps import Steps
from specaudit.guard.storage import Storage
from specaudit.guard.storage.local import LocalStorage
from specaudit.guard.values import UnnamedClassError, Untrusted, thaw

logger = logging.getLogger(__name__)
State = str | os.PathLike[str] | MutableMapping[str, Any] | None


class Engine:
    """Builds the guard's parts, and does what involves all of them: recovering and closing."""

    def __init__(
        self, storage: Storage, state: State, attempts: int, backoff: float, classes: Iterable[type]
    ) -> None:
        with ExitStack() as cleanup:
            cleanup.callback(storage.close)
            journal = self.journal = Journal(storage, classes)
            cleanup.pop_all()
            cleanup.callback(journal.close)
            self.state = self._open_state(state, cleanup)
            storage.commit()
            self._cleanup = cleanup.pop_all()
        call_log = CallLog(journal)
        sender = Sender(journal, call_log, attempts, backoff)
        self.settlement = Settlement(journal, self.state, call_log, sender)
        self.admission = Admission(journal, call_log, sender, self.settlement)
        self.decisions = Decisions(journal, self.state, self.settlement)
        journal.after_claim = self.settlement.review

    def recover(self) -> Steps[list[str]]:
        abandoned, scopes = self.journal.atomically(self._take_over)
        yield from self._pay_all(scopes)
        return abandoned

    def owed(self) -> list[Debt]:
        journal = self.journal
        journal.require_recovered()
        scopes = [each for each in map(journal.peek, journal.unfinished()) if not each.undecided]
        idle = set(journal.unattended())  # asked last, so every call that was read has ended
        debts = []
        for scope in scopes:
            busy = bool(scope.users) if scope.owned else scope.name not in idle
            debts += [replace(debt, in_progress=busy) for debt in self.settlement.debts(scope)]
        return debts

    def suspended(self) -> list[str]:
        journal = self.journal
        journal.require_recovered()
        held = [
            s.name for s in journal.scopes.values() if s.suspended and s.owned and not s.running
        ]
        return sorted([*journal.vault.unfinished(suspended=True), *held])

    def resolve(self, debt: Debt, happened: bool, result: Any) -> None:
        self.journal.require_recovered()
        if debt.in_progress and not happened:
            raise UnitBusyError(
                "a worker was still at work on this when it was listed, so it may have happened "
                f"since; list it again with guard.owed(), then ask the service again: {debt}"
            )
        name = debt.scope
        if name == TRUNK:
            name = scope_of_trunk_call(str(debt.effect), str(debt.intent))
        if not self.settlement.resolve(self.journal.find(name), debt, happened, result):
            raise SpeculationInvariantError(
                f"this is not owed now, or its unit is still undecided: {debt}"
            )

    def close(self) -> Steps[None]:
        journal = self.journal
        try:
            if not (journal.stopped or journal.unrecovered):
                yield from self._pay_all(journal.atomically(self._abandon_open_units))
        finally:
            self.release()

    def release(self) -> None:
        """Let go of the storage and the state, as the end of the process would."""
        self._cleanup.close()

    def _pay_all(self, scopes: Iterable[ScopeState]) -> Steps[None]:
        debts: list[Debt] = []
        for scope in scopes:
            with suppress(TakenOverError):
                debts += yield from self.settlement.try_to_pay(scope)
        raise_debts(debts)

    def _abandon_open_units(self) -> list[ScopeState]:
        scopes = list(self.journal.scopes.values())
        for scope in scopes:
            if scope.suspended:
                self.decisions.put_aside(scope)
            elif scope.top and scope.undecided and scope.running:
                logger.warning("the guard is closing, so the open unit %s is aborted", scope.name)
                with suppress(TakenOverError):
                    self.decisions.conclude(UnitRef(scope, scope.top), [])
                scope.reported = False
        return [scope for scope in scopes if not (scope.reported or scope.undecided)]

    def _take_over(self) -> tuple[list[str], list[ScopeState]]:
        """Claim what no living worker has. Returns the units aborted, and the scopes to pay."""
        journal, claimed = self.journal, []
        for scope in map(journal.find, journal.unattended()):
            with suppress(UnitBusyError):
                if not scope.owned:
                    journal.own(scope)
                    claimed.append(scope)
        abandoned = self.decisions.take_over(claimed)
        journal.unrecovered = []
        return abandoned, [s for s in journal.scopes.values() if s.owned and not s.undecided]

    def _open_state(self, state: State, cleanup: ExitStack) -> SharedState:
        journal, storage, vault = self.journal, self.journal.storage, self.journal.vault
        if not isinstance(storage, LocalStorage):
            return SharedState(journal, None, {})
        if (holder := vault.fact("state holder")) and storage.is_alive(holder):
            if state is None:
                return SharedState(journal, None, {})
            raise JournalError(
                f"another guard is using {storage.name} with shared state. Only one worker can "
                "have that, since the writes to take back are tracked in its memory; open the "
                "others without `state`"
            )
        store, places = self._open_store(state, storage)
        if store is not None:
            cleanup.callback(store.close)
        facts = dict(zip(("state", "state from journal"), map(os.fsencode, places), strict=True))
        inherited = vault.drafts()
        if inherited and all(vault.fact(name) != facts[name] for name in facts):
            raise JournalError(
                f"{storage.name} has writes to take back in {os.fsdecode(vault.fact('state'))}; "
                f"open it with that state, not {places[0]}"
            )
        try:
            for value in filter(
                None, inherited.values() if isinstance(store, MappingStore) else ()
            ):
                thaw(Untrusted(value), journal.classes)
        except UnnamedClassError as error:
            raise JournalError(f"{storage.name} has writes to take back, but {error}") from None
        if store is not None:
            journal.has_state = True
            for name, fact in *facts.items(), ("state holder", storage.worker):
                vault.set_fact(name, fact)
        return SharedState(journal, store, inherited)

    def _open_store(self, state: State, storage: LocalStorage) -> tuple[Store | None, list[str]]:
        """The store, and two names for its place, so that a journal can move with it or without."""
        if isinstance(state, str | os.PathLike):
            store = DirectoryStore(
                Path(state), storage.path, self.journal.vault, sync=storage.syncs
            )
            return store, [str(store.root), os.path.relpath(store.root, storage.path.parent)]
        if state is None:
            return None, ["no state"] * 2
        if hasattr(state, "__setitem__") and hasattr(state, "keys"):
            return MappingStore(state), ["a mapping"] * 2
        kind = type(state).__name__
        raise TypeError(f"state must be a directory or a mutable mapping, not {kind}")
