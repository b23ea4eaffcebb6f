"""`SpeculationGuard`."""

import logging
import math
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from specaudit.guard import merge, settle
from specaudit.guard.admit import Ticket, admit, place
from specaudit.guard.effects import EffectSpec
from specaudit.guard.errors import (
    Debt,
    JournalError,
    SpeculationInvariantError,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.handles import Agent, Branch, Unit, Work, clean_up_after
from specaudit.guard.methods import async_twin, atomic, blocking
from specaudit.guard.scope import Actor, Scope
from specaudit.guard.state import State
from specaudit.guard.steps import Steps
from specaudit.guard.storage import Storage
from specaudit.guard.storage.local import LocalStorage
from specaudit.guard.storage.postgres import PostgresStorage
from specaudit.guard.values import TRUNK, name_of, scope_of_trunk_call, unit_or_branch
from specaudit.guard.worker import Worker
from specaudit.journal.writer import journal_file
from specaudit.postgres import is_postgres_url

logger = logging.getLogger(__name__)
_MAX_LEASE = 24 * 3600


class SpeculationGuard(Agent):
    """Refuses at run time what the auditor would report afterwards, and journals as it goes.

    `journal` is a path or a `postgresql://` URL, which any number of workers may share. The
    guard's own `call`, `read`, `write` and `fork` act for the trunk. `state` is the directory or
    mapping that branches share.

    A call that is safe to repeat gets `attempts` tries, the first `backoff` seconds apart and each
    later one twice as long. Without `sync`, a journal file outlives the process but not a power
    cut. A worker that gives no sign of life for `lease` seconds is taken for dead. `classes` are
    those, beyond plain types, that stored args and results may be rebuilt from.
    """

    def __init__(
        self,
        journal: str | os.PathLike[str],
        state: State = None,
        *,
        attempts: int = 3,
        backoff: float = 0.1,
        sync: bool = True,
        lease: float = 30,
        classes: Iterable[type] = (),
    ) -> None:
        if not isinstance(attempts, int) or attempts < 1:
            raise ValueError("attempts must be a whole number, at least 1")
        if not 0 <= backoff < math.inf:
            raise ValueError("backoff must be a number of seconds, at least 0")
        if not 0 < lease <= _MAX_LEASE:
            raise ValueError("lease must be a number of seconds, above 0 and at most a day")
        classes = tuple(classes)
        if not all(isinstance(each, type) for each in classes):
            raise TypeError("classes must be a list of classes, not of names or objects")
        self.path: Path | str  # a URL has no password here
        storage: Storage
        if is_postgres_url(location := os.fspath(journal)):
            if state is not None:
                raise JournalError(
                    "a journal in PostgreSQL cannot have shared state: nothing could stop a worker "
                    "that was taken for dead from writing to it. Use a journal file, or make each "
                    "write an effect with a compensator"
                )
            storage = PostgresStorage(location, lease)
            self.path = storage.name
        else:
            self.path = journal_file(journal)
            storage = LocalStorage(self.path.resolve(), lease, sync=sync)
        super().__init__(Worker(storage, state, attempts, backoff, classes), None)

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    @blocking
    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> Steps[None]:
        return clean_up_after(error, self._close())

    @atomic
    def register_effect(self, spec: EffectSpec) -> None:
        """Declare an effect. A compensable one needs an idempotent compensator."""
        if not isinstance(spec, EffectSpec):
            raise TypeError("register_effect takes an EffectSpec(name, effect_class, send)")
        self._worker.registry.register(spec)
        self._worker.read_declarations()
        self._worker.declare()

    @atomic
    def key_for(self, branch: Branch | None, effect: str, intent: str | int) -> str:
        """The key that this intent is sent under: the same for every branch of the scope."""
        worker, actor = self._worker, self._actor_of(branch)
        declaration, intent = worker.registry.declaration(effect), name_of(intent, "an intent")
        scope, node = place(worker, actor, declaration.name, intent)
        keys = scope.keys if actor else worker.peek(scope.name).keys
        return keys.key(keys.intent_key(node, declaration, intent))

    @blocking
    def admit_effect(
        self,
        branch: Branch | None,
        effect: str,
        intent: str | int,
        args: Any = None,
        *,
        cost: float | None = None,
    ) -> Steps[Ticket]:
        """Send, queue or refuse a call of a branch, or of the trunk. The same as `branch.call`."""
        return admit(self._worker, self._actor_of(branch), effect, intent, args, cost)

    @blocking
    def rollback_branch(self, branch: Branch) -> Steps[None]:
        """Discard a branch and restore its writes. Its effects are undone after the merge."""
        return self._own(branch)._roll_back()

    @blocking
    def commit(self, *winners: Branch) -> Steps[list[Branch]]:
        """Keep these branches as they are: undo the others' work, and flush the winners' queue."""
        return self._merge(winners, None)

    @blocking
    def rollback_and_merge(
        self, *winners: Branch, rederive: Work | None = None
    ) -> Steps[list[Branch]]:
        """As `commit`, but a winner that saw a loser's write is first run again by `rederive`.

        Returns the winners as merged: a re-derived one is a new `Branch`, with a new `result`.
        """
        return self._merge(winners, rederive)

    @blocking
    def recover(self) -> Steps[list[str]]:
        """Finish what is owed, or raise `OwedError` for what is left once all else is done.

        A unit that a dead worker left undecided is aborted, unless it is suspended. Returns the
        names of those. What a living worker owns is left alone.
        """
        aborted, scopes = self._take_over()
        yield from settle.pay_all(scopes)
        return aborted

    @atomic
    def winners(self, unit: str | int) -> list[str]:
        """Who won an outermost unit, in this run or an earlier one. Empty if nobody has."""
        entry = self._worker.storage.entry(name := name_of(unit, "a unit's name"))
        return self._worker.peek(name).winners if entry.owner else entry.winners

    @atomic
    def owed(self) -> list[Debt]:
        """What decided units and the trunk still owe, whichever worker ran them."""
        worker = self._worker
        worker.require_recovered()
        scopes = [each for each in map(worker.peek, worker.unfinished()) if not each.undecided]
        idle = set(worker.unattended())  # asked last, so every call that was read has ended
        debts = []
        for scope in scopes:
            busy = bool(scope.users) if scope.owned else scope.name not in idle
            debts += [replace(debt, in_progress=busy) for debt in settle.debts(scope)]
        return debts

    @atomic
    def resolve(self, debt: Debt, *, happened: bool, result: Any = None) -> None:
        """Record that what a debt names has happened, even by hand, or certainly has not.

        Pass the debt as it was listed before the service was asked.
        `result` stands in for what the effect's `send` would have returned.
        """
        self._worker.require_recovered()
        if debt.in_progress and not happened:
            raise UnitBusyError(
                "a worker was still at work on this when it was listed, so it may have happened "
                f"since; list it again with guard.owed(), then ask the service again: {debt}"
            )
        name = debt.scope
        if name == TRUNK:
            name = scope_of_trunk_call(str(debt.effect), str(debt.intent))
        settle.resolve(self._worker.find(name), debt, happened, result)

    @atomic
    def suspended(self) -> list[str]:
        """The names of the units that are waiting to be resumed."""
        worker = self._worker
        worker.require_recovered()
        held = [s.name for s in worker.scopes.values() if s.suspended and s.owned and not s.running]
        return sorted([*worker.storage.unfinished(suspended=True), *held])

    def resume(self, unit: str | int, *, wait: float = 0) -> Unit:
        """Open a suspended unit again, to decide it. `wait` is as for `fork`."""
        worker, name = self._worker, unit_or_branch(unit, "a unit's name")
        worker.require_recovered()
        return Unit(worker, partial(merge.resume, worker, name), wait)

    @blocking
    def close(self) -> Steps[None]:
        """Abort any unit that is still open, and release the journal."""
        return self._close()

    __aexit__ = async_twin(__exit__)
    key_for_async = async_twin(key_for)
    admit_effect_async = async_twin(admit_effect)
    rollback_branch_async = async_twin(rollback_branch)
    commit_async = async_twin(commit)
    rollback_and_merge_async = async_twin(rollback_and_merge)
    recover_async = async_twin(recover)
    winners_async = async_twin(winners)
    owed_async = async_twin(owed)
    resolve_async = async_twin(resolve)
    suspended_async = async_twin(suspended)
    close_async = async_twin(close)

    def _actor_of(self, branch: Branch | None) -> Actor:
        return None if branch is None else self._own(branch)._actor

    def _own(self, branch: Branch) -> Branch:
        if not isinstance(branch, Branch):
            hint = "unpack it with *" if isinstance(branch, list) else "take one from its unit"
            raise TypeError(f"expected a Branch, not {type(branch).__name__}; {hint}")
        if branch._worker is not self._worker:
            raise SpeculationInvariantError(f"{branch!r} belongs to another guard")
        return branch

    def _merge(self, winners: tuple[Branch, ...], rederive: Work | None) -> Steps[list[Branch]]:
        units = {self._own(winner).unit for winner in winners}
        if len(units) != 1:
            raise SpeculationInvariantError(
                "name one or more winners, all of one unit; unit.abort() keeps none"
            )
        if rederive is not None and not callable(rederive):
            raise TypeError("rederive must be a function of one argument, the branch")
        return units.pop()._merge(dict.fromkeys(winners), rederive)

    @atomic
    def _take_over(self) -> tuple[list[str], list[Scope]]:
        """Claim what no living worker has. Returns the units aborted, and the scopes to pay."""
        worker, claimed = self._worker, []
        for scope in map(worker.find, worker.unattended()):
            with suppress(UnitBusyError):
                if not scope.owned:
                    scope.own()
                    claimed.append(scope)
        aborted = merge.take_over(worker, claimed)
        worker.unrecovered = []
        return aborted, [s for s in worker.scopes.values() if s.owned and not s.undecided]

    def _close(self) -> Steps[None]:
        try:
            if not (self._worker.stopped or self._worker.unrecovered):
                yield from settle.pay_all(self._abandon_open_units())
        finally:
            self._worker.close()

    @atomic
    def _abandon_open_units(self) -> list[Scope]:
        """Returns the scopes to pay."""
        scopes = list(self._worker.scopes.values())
        for scope in scopes:
            if scope.suspended:
                merge.put_aside(scope)
            elif scope.top and scope.undecided and scope.running:
                logger.warning("the guard is closing, so the open unit %s is aborted", scope.name)
                with suppress(TakenOverError):
                    merge.abort(scope.top)
        return [scope for scope in scopes if (scope.due or scope.users) and not scope.undecided]
