"""The guard's parts, put together, and what concerns them all: opening, recovering, closing."""

import logging
import os
from collections.abc import MutableMapping
from pathlib import Path
from typing import Any

from specaudit.graph.state import leaked_writes
from specaudit.guard.admit import Admission
from specaudit.guard.errors import Debt, JournalError, SpeculationInvariantError
from specaudit.guard.journal import Journal
from specaudit.guard.merge import Decisions, UnitRef
from specaudit.guard.scope import ScopeState
from specaudit.guard.send import CallLog, Sender
from specaudit.guard.settle import Settlement
from specaudit.guard.state import SharedState
from specaudit.guard.state.stores import DirectoryStore, MappingStore, Store
from specaudit.guard.steps import Steps
from specaudit.guard.storage import Version

logger = logging.getLogger(__name__)
State = str | os.PathLike[str] | MutableMapping[str, Any] | None


class Engine:
    """Builds the guard's parts, and does what involves all of them: recovering and closing."""

    def __init__(
        self, path: Path, state: State, attempts: int, backoff: float, *, sync: bool
    ) -> None:
        journal = self.journal = Journal(path, sync=sync)
        try:
            store = self._open_store(state, sync)
            self.state = SharedState(journal, store)
            self._catch_up(store)
        except BaseException:
            journal.close()
            raise
        call_log = CallLog(journal)
        sender = Sender(journal, call_log, attempts, backoff)
        self.settlement = Settlement(journal, self.state, call_log, sender)
        self.admission = Admission(journal, call_log, sender, self.settlement)
        self.decisions = Decisions(journal, self.state, self.settlement)

    def recover(self) -> Steps[list[str]]:
        journal = self.journal
        abandoned = journal.atomically(self._take_over)
        yield from self.settlement.pay(journal.atomically(self._decided))
        return abandoned

    def owed(self) -> list[Debt]:
        self.journal.require_recovered()
        return [debt for scope in self._decided() for debt in self.settlement.debts(scope)]

    def resolve(self, debt: Debt, happened: bool, result: Any) -> None:
        self.journal.require_recovered()
        scopes = [scope for scope in self.journal.scopes.values() if scope.title == debt.scope]
        if not any(self.settlement.resolve(scope, debt, happened, result) for scope in scopes):
            raise SpeculationInvariantError(
                f"this is not owed now, or its unit is still undecided: {debt}"
            )

    def close(self) -> Steps[None]:
        journal = self.journal
        try:
            if not (journal.stopped or journal.inherited):
                yield from self.settlement.pay(journal.atomically(self._abandon_open_units))
        finally:
            journal.close()

    def _decided(self) -> list[ScopeState]:
        return [scope for scope in self.journal.scopes.values() if not scope.undecided]

    def _abandon_open_units(self) -> list[ScopeState]:
        scopes = list(self.journal.scopes.values())
        for scope in scopes:
            if scope.top and scope.undecided:
                logger.warning("the guard is closing, so the open unit %s is aborted", scope.name)
                self.decisions.conclude(UnitRef(scope, scope.top), [])
                scope.reported = False
        return [scope for scope in scopes if not scope.reported]

    def _take_over(self) -> list[str]:
        """Put the shared state right. Whoever was running an undecided unit is gone: it loses."""
        journal, scopes = self.journal, self.journal.inherited
        originals = journal.vault.originals() if scopes else {}
        for scope in scopes:
            self.state.resume(scope, originals)
        abandoned = [scope.name for scope in scopes if scope.undecided]
        for scope in scopes:
            if scope.top and scope.undecided:
                self.decisions.conclude(UnitRef(scope, scope.top), [])
            elif scope.top:
                self.decisions.clear_up(UnitRef(scope, scope.top))
        for scope in scopes:
            for write in [*leaked_writes(scope.builder.close())]:
                self.state.confirm_restored(scope, write, known=write.resource.name in originals)
        journal.inherited = []
        return abandoned

    def _open_store(self, state: State, sync: bool) -> Store | None:
        journal, vault = self.journal.log.path, self.journal.vault
        store: Store | None
        if isinstance(state, str | os.PathLike):
            store = DirectoryStore(Path(state), journal, vault, sync=sync)
            # Either will do, so that a journal can move with its directory or without it.
            places = [str(store.root), os.path.relpath(store.root, journal.parent)]
        elif state is None:
            store, places = None, ["no state"] * 2
        elif hasattr(state, "__setitem__") and hasattr(state, "keys"):
            store, places = MappingStore(state), ["a mapping"] * 2
        else:
            kind = type(state).__name__
            raise TypeError(f"state must be a directory or a mutable mapping, not {kind}")
        facts = dict(zip(("state", "state from journal"), map(os.fsencode, places), strict=True))
        if vault.originals() and all(vault.fact(name) != facts[name] for name in facts):
            raise JournalError(
                f"{journal} has writes to take back in {os.fsdecode(vault.fact('state'))}; "
                f"open it with that state, not {places[0]}"
            )
        for name, place in facts.items():
            vault.set_fact(name, place)
        return store

    def _catch_up(self, store: Store | None) -> None:
        """Index the trunk's writes that the journal has and the vault has not."""
        journal = self.journal
        originals = journal.vault.originals()
        for position, line in journal.unindexed:
            self.state.index(line.resource, Version(str(line.version), position))
            if store and line.resource in originals and position == journal.log.last_line():
                journal.vault.keep_original(line.resource, store.get(line.resource))
        journal.unindexed.clear()
        journal.vault.commit()
