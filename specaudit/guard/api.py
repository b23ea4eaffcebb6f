"""`SpeculationGuard`."""

import math
import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, Self

from specaudit.guard.admit import Ticket
from specaudit.guard.effects import EffectSpec
from specaudit.guard.engine import Engine, State
from specaudit.guard.errors import Debt, JournalError, SpeculationInvariantError
from specaudit.guard.handles import Agent, Branch, Unit, Work, async_twin, clean_up_after
from specaudit.guard.steps import Steps, run
from specaudit.guard.storage import Storage
from specaudit.guard.storage.local import LocalStorage
from specaudit.guard.storage.postgres import PostgresStorage
from specaudit.guard.values import name_of
from specaudit.postgres import is_postgres_url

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
        elif re.match(r"[a-zA-Z][\w+]+://|postgres(ql)?:/", location):
            raise ValueError(
                "a journal is the path of a file, or a postgresql:// URL given as text"
            )
        else:
            self.path = Path(journal)
            storage = LocalStorage(self.path.resolve(), lease, sync=sync)
        super().__init__(Engine(storage, state, attempts, backoff, classes), None)

    def __enter__(self) -> Self:
        return self

    async def __aenter__(self) -> Self:
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        run(clean_up_after(error, self._engine.close()))

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self._engine.journal.run_async(clean_up_after(error, self._engine.close()))

    def register_effect(self, spec: EffectSpec) -> None:
        """Declare an effect. A compensable one needs an idempotent compensator."""
        if not isinstance(spec, EffectSpec):
            raise TypeError("register_effect takes an EffectSpec(name, effect_class, send)")
        journal = self._engine.journal
        journal.atomically(journal.register, spec)

    def key_for(self, branch: Branch | None, effect: str, intent: str | int) -> str:
        """The key that this intent is sent under: the same for every branch of the scope."""
        engine = self._engine
        actor = self._agent(branch)._actor
        return engine.journal.atomically(engine.admission.key_for, actor, effect, intent)

    def admit_effect(
        self,
        branch: Branch | None,
        effect: str,
        intent: str | int,
        args: Any = None,
        *,
        cost: float | None = None,
    ) -> Ticket:
        """Send, queue or refuse a call of a branch, or of the trunk. The same as `branch.call`."""
        return self._agent(branch).call(effect, intent, args, cost=cost)

    def rollback_branch(self, branch: Branch) -> None:
        """Discard a branch and restore its writes. Its effects are undone after the merge."""
        run(self._own(branch)._roll_back())

    async def rollback_branch_async(self, branch: Branch) -> None:
        await self._engine.journal.run_async(self._own(branch)._roll_back())

    def commit(self, *winners: Branch) -> list[Branch]:
        """Keep these branches as they are: undo the others' work, and flush the winners' queue."""
        return self.rollback_and_merge(*winners)

    async def commit_async(self, *winners: Branch) -> list[Branch]:
        return await self.rollback_and_merge_async(*winners)

    def rollback_and_merge(self, *winners: Branch, rederive: Work | None = None) -> list[Branch]:
        """As `commit`, but a winner that saw a loser's write is first run again by `rederive`.

        Returns the winners as merged: a re-derived one is a new `Branch`, with a new `result`.
        """
        return run(self._merge(winners, rederive))

    async def rollback_and_merge_async(
        self, *winners: Branch, rederive: Work | None = None
    ) -> list[Branch]:
        return await self._engine.journal.run_async(self._merge(winners, rederive))

    def recover(self) -> list[str]:
        """Finish what is owed, or raise `OwedError` for what is left once all else is done.

        A unit that a dead worker left undecided is aborted, unless it is suspended. Returns the
        names of those. What a living worker owns is left alone.
        """
        return run(self._engine.recover())

    async def recover_async(self) -> list[str]:
        return await self._engine.journal.run_async(self._engine.recover())

    def winners(self, unit: str | int) -> list[str]:
        """Who won an outermost unit, in this run or an earlier one. Empty if nobody has."""
        journal = self._engine.journal
        return journal.atomically(journal.winners, name_of(unit, "a unit's name"))

    def owed(self) -> list[Debt]:
        """What decided units and the trunk still owe, whichever worker ran them."""
        return self._engine.journal.atomically(self._engine.owed)

    def resolve(self, debt: Debt, *, happened: bool, result: Any = None) -> None:
        """Record that what a debt names has happened, even by hand, or certainly has not.

        `result` stands in for what the effect's `send` would have returned.
        """
        self._engine.journal.atomically(self._engine.resolve, debt, happened, result)

    def suspended(self) -> list[str]:
        """The names of the units that are waiting to be resumed."""
        return self._engine.journal.atomically(self._engine.suspended)

    def resume(self, unit: str | int, *, wait: float = 0) -> Unit:
        """Open a suspended unit again, to decide it. `wait` is as for `fork`."""
        return Unit(self._engine, self._engine.decisions.resume(unit, wait))

    key_for_async = async_twin(key_for)
    winners_async = async_twin(winners)
    owed_async = async_twin(owed)
    resolve_async = async_twin(resolve)
    suspended_async = async_twin(suspended)

    def close(self) -> None:
        """Abort any unit that is still open, and release the journal."""
        run(self._engine.close())

    async def close_async(self) -> None:
        await self._engine.journal.run_async(self._engine.close())

    def _agent(self, branch: Branch | None) -> Agent:
        return self if branch is None else self._own(branch)

    def _own(self, branch: Branch) -> Branch:
        if not isinstance(branch, Branch):
            given = type(branch).__name__
            hint = (
                "unpack it with *"
                if isinstance(branch, list)
                else "take one from its unit: unit['A']"
            )
            raise TypeError(f"expected a Branch, not {given}; {hint}")
        if branch._engine is not self._engine:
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
        return units.pop()._merge(list(dict.fromkeys(winners)), rederive)
