"""What a program holds while it speculates: a unit, and its branches."""

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Coroutine, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from specaudit.errors import did_you_mean
from specaudit.graph import model
from specaudit.graph.lineage import is_lost_now
from specaudit.guard.admit import Ticket
from specaudit.guard.engine import Engine
from specaudit.guard.errors import (
    BranchLostError,
    JournalError,
    OutcomeUnknownError,
    SpeculationError,
    SpeculationInvariantError,
)
from specaudit.guard.merge import Names, UnitRef, Wanted
from specaudit.guard.state import DELETE, Actor
from specaudit.guard.steps import Invoke, Steps, Value, one_step, run
from specaudit.guard.values import cost_of
from specaudit.journal import events
from specaudit.redact import valid

logger = logging.getLogger(__name__)
Work = Callable[["Branch"], Any]
Resource = str | os.PathLike[str]
Owner = TypeVar("Owner", bound="Agent | Unit")
Arguments = ParamSpec("Arguments")
_MAX_THREADS = 256
_NOTHING: Any = object()


def async_twin(
    method: Callable[Concatenate[Owner, Arguments], Value],
) -> Callable[Concatenate[Owner, Arguments], Coroutine[Any, Any, Value]]:
    """A method to await in place of one that waits for nothing but the storage or the state."""

    async def twin(self: Owner, /, *args: Arguments.args, **options: Arguments.kwargs) -> Value:
        return await self._engine.journal.run_async(
            one_step(partial(method, self, *args, **options))
        )

    twin.__doc__ = f"As `{method.__name__}`, without blocking the event loop."
    return twin


class Agent:
    """What a branch and the trunk can both do: call, fork, read and write."""

    def __init__(self, engine: Engine, actor: Actor) -> None:
        self._engine = engine
        self._actor = actor

    def call(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Ticket:
        """Ask for an effect: it is sent, queued or refused, as its class requires.

        `intent` names what is meant, and is the same in every branch that means the same thing.
        """
        return run(self._engine.admission.admit(self._actor, effect, intent, args, cost))

    async def call_async(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Ticket:
        steps = self._engine.admission.admit(self._actor, effect, intent, args, cost)
        return await self._engine.journal.run_async(steps)

    def fork(
        self,
        unit: str | int,
        branches: Names,
        *,
        reach: Iterable[str] | None = None,
        wanted_by_all: Wanted = (),
        wait: float = 0,
    ) -> "Unit":
        """Open a unit whose branches compete. `branches` is their names, or how many there are.

        `reach` limits the effects that they can call. `wanted_by_all` lists idempotent effects, or
        (effect, intent) pairs, that every branch wants, and that so need not wait for the merge.
        If somebody else has the unit, this waits up to `wait` seconds for them to finish.
        """
        fork = self._engine.decisions.fork
        return Unit(self._engine, fork(self._actor, unit, branches, reach, wanted_by_all, wait))

    def read(self, name: Resource, default: Any = _NOTHING) -> Any:
        """A file's text, or a copy of a mapping's value."""
        return self._read(name, default, binary=False)

    def read_bytes(self, name: Resource, default: Any = _NOTHING) -> Any:
        return self._read(name, default, binary=True)

    def write(self, name: Resource, value: Any) -> None:
        self._engine.journal.atomically(self._engine.state.write, self._actor, name, value)

    def delete(self, name: Resource) -> None:
        """Remove a file or a key, if it is there."""
        self.write(name, DELETE)

    def list(self, folder: Resource = "") -> list[str]:
        """The names of all the files under a folder, or of the keys with a prefix, sorted."""
        return self._engine.journal.atomically(self._engine.state.list, self._actor, folder)

    def note(self, text: str, *, cost: float | None = None) -> None:
        """Put anything else, such as a model call, on the timeline."""
        line = events.Note(text=valid(str(text)[:10_000]))
        engine = self._engine
        engine.journal.atomically(engine.admission.mention, self._actor, line, cost_of(cost))

    read_async = async_twin(read)
    read_bytes_async = async_twin(read_bytes)
    write_async = async_twin(write)
    delete_async = async_twin(delete)
    list_async = async_twin(list)
    note_async = async_twin(note)

    def _read(self, name: Resource, default: Any, *, binary: bool) -> Any:
        state = self._engine.state
        resource, value = self._engine.journal.atomically(state.read, self._actor, name)
        if value is not None:
            return state.store.unpack(value, binary=binary)
        if default is _NOTHING:
            raise state.store.missing(resource)
        return default


class Branch(Agent):
    """One line of work in a unit. Once it has lost, all that it tries raises `BranchLostError`."""

    def __init__(self, unit: "Unit", node: model.Branch) -> None:
        super().__init__(unit._engine, (unit._ref.scope, node))
        self.unit = unit
        self.name = node.name
        self.error: Exception | None = None  # that ended its work in `Unit.run`
        self._node = node
        self._result = unit._ref.open_unit.results.pop(node.name, _NOTHING)

    def __repr__(self) -> str:
        fate = "lost" if self.lost else "won" if self.won else "undecided"
        return f"<Branch {self.name} of {self.unit.name}, {fate}>"

    @property
    def lost(self) -> bool:
        return is_lost_now(self._node)

    @property
    def won(self) -> bool:
        return self._node.won is not None and not self.lost

    @property
    def result(self) -> Any:
        """What its work returned, under `Unit.run` or when it was re-derived."""
        if self.unit[self.name] is not self:
            raise SpeculationInvariantError(
                f"{self.name} was derived again, so this result is stale; use the branch that "
                f"the merge returned, or unit[{self.name!r}]"
            )
        if self._result is _NOTHING:
            raise SpeculationInvariantError(
                f"{self.name} has no result: its work did not finish under unit.run"
            ) from self.error
        return self._result

    def defer(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Ticket:
        """Queue an effect of any class until this branch has won. If it has, this is `call`."""
        admit = self._engine.admission.admit
        return run(admit(self._actor, effect, intent, args, cost, defer=True))

    async def defer_async(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Ticket:
        steps = self._engine.admission.admit(self._actor, effect, intent, args, cost, defer=True)
        return await self._engine.journal.run_async(steps)

    def _work(self, work: Work) -> Steps[None]:
        self._result = yield Invoke(work, self)

    def _try(self, work: Work) -> Steps[None]:
        try:
            yield from self._work(work)
        except Exception as error:
            self.error = error
        if self.error is not None and not (self.lost or self.won):
            logger.warning("%r raised %s, and is rolled back", self, type(self.error).__name__)
            yield from self._roll_back()

    def _roll_back(self) -> Steps[None]:
        return self._engine.decisions.roll_back(self.unit._ref, self._node)


class Unit:
    """Branches that compete for one merge. Leaving its `with` block unmerged aborts it.

    Inside an event loop it is opened on first use, so that `async with` can do that in a thread.
    """

    def __init__(self, engine: Engine, opening: Callable[[], Steps[UnitRef]]) -> None:
        self._engine = engine
        self._opening = opening
        self._opened: UnitRef | None = None
        self._handles: dict[str, Branch] = {}
        self._suspended = False
        if asyncio._get_running_loop() is None:
            run(self._open())

    def __repr__(self) -> str:
        return "<Unit, not yet open>" if self._opened is None else f"<Unit {self.name}>"

    def __iter__(self) -> Iterator[Branch]:
        return iter([*self._branches.values()])

    def __len__(self) -> int:
        return len(self._branches)

    def __getitem__(self, name: str | int) -> Branch:
        if str(name) not in self._branches:
            hint = did_you_mean(str(name), self._branches)
            raise KeyError(f"{self.name} has no branch {name!r}{hint}")
        return self._branches[str(name)]

    def __enter__(self) -> Self:
        if self._opened is None:
            run(self._open())
        return self

    async def __aenter__(self) -> Self:
        try:
            if self._opened is None:
                await self._engine.journal.run_async(self._open())
        except asyncio.CancelledError as error:
            if self._opened is not None:  # too late to stop it
                await self.__aexit__(None, error, None)
            raise
        return self

    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        run(clean_up_after(error, self._leave(error)))

    async def __aexit__(self, _kind: object, error: BaseException | None, _trace: object) -> None:
        await self._engine.journal.run_async(clean_up_after(error, self._leave(error)))

    @property
    def name(self) -> str:
        return self._ref.open_unit.name

    @property
    def winners(self) -> list[Branch]:
        return [self[node.name] for node in self._ref.open_unit.winners or ()]

    def add(self, name: str | int) -> Branch:
        """Fork one more branch. If one has that name, it is rolled back and starts afresh."""
        engine = self._engine
        return self._adopt(engine.journal.atomically(engine.decisions.add, self._ref, name))

    def run(self, work: Work) -> list[Branch]:
        """Call `work(branch)` for each branch in a thread, and return the ones that finished.

        One that raises is rolled back. The error is raised here if it was a refusal by the guard,
        or if no branch finished.
        """
        branches = self._contenders()
        pool = ThreadPoolExecutor(min(len(branches), _MAX_THREADS))
        try:
            context = contextvars.copy_context
            tries = [pool.submit(context().run, run, branch._try(work)) for branch in branches]
            errors = [each.exception() for each in tries]
        finally:
            pool.shutdown(wait=False, cancel_futures=True)  # on Ctrl-C, abort without waiting
        return _finished(branches, errors)

    async def run_async(self, work: Work) -> list[Branch]:
        """As `run`, with a task for each branch."""
        await self.__aenter__()
        branches = self._contenders()
        tries = [self._engine.journal.run_async(branch._try(work)) for branch in branches]
        return _finished(branches, await asyncio.gather(*tries, return_exceptions=True))

    def abort(self) -> None:
        """Keep no branch. The unit may be forked again."""
        run(self._engine.decisions.abort(self._ref))

    async def abort_async(self) -> None:
        await self.__aenter__()
        await self._engine.journal.run_async(self._engine.decisions.abort(self._ref))

    def suspend(self) -> None:
        """Put the unit aside undecided, until `guard.resume` opens it in this process or another.

        What its branches hold stays held, and their queues and results are kept.
        """
        results = {b.name: b._result for b in self if not b.lost and b._result is not _NOTHING}
        self._engine.journal.atomically(self._engine.decisions.suspend, self._ref, results)
        self._suspended = True

    add_async = async_twin(add)
    suspend_async = async_twin(suspend)

    @property
    def _ref(self) -> UnitRef:
        return self._opened or run(self._open())

    @property
    def _branches(self) -> dict[str, Branch]:
        return self.__enter__()._handles

    def _open(self) -> Steps[UnitRef]:
        self._opened = yield from self._opening()
        for node in [*self._opened.open_unit.branches.values()]:
            self._adopt(node)
        return self._opened

    def _adopt(self, node: model.Branch) -> Branch:
        branch = self._handles[node.name] = Branch(self, node)
        return branch

    def _contenders(self) -> list[Branch]:
        branches = [branch for branch in self if not branch.lost]
        if not branches:
            raise BranchLostError(f"every branch of {self.name} has lost")
        return branches

    def _merge(self, winners: list[Branch], rederive: Work | None) -> Steps[list[Branch]]:
        def derive_again(node: model.Branch) -> Steps[None]:
            assert rederive is not None
            return self._adopt(node)._work(rederive)

        nodes = [winner._node for winner in winners]
        yield from self._engine.decisions.merge(self._ref, nodes, rederive and derive_again)
        return self.winners

    def _leave(self, error: BaseException | None) -> Steps[None]:
        engine, (scope, open_unit) = self._engine, self._ref
        if self._suspended or scope.taken_over:
            return
        if scope.suspended and open_unit is scope.top:  # it was resumed only to be looked at
            engine.journal.atomically(engine.decisions.put_aside, scope)
        elif open_unit.open:
            forgotten = error is None and bool(open_unit.branches)
            yield from engine.decisions.abort(self._ref)
            if forgotten:
                raise SpeculationInvariantError(
                    f"{self.name} was left without a decision, so it was aborted; call "
                    "guard.commit, guard.rollback_and_merge or unit.abort inside the block"
                )
        elif open_unit is scope.top and scope.may_owe and not scope.reported:
            yield from engine.settlement.pay(scope)  # the merge was interrupted


def clean_up_after(error: BaseException | None, cleanup: Steps[None]) -> Steps[None]:
    """Clean up after a block. What is owed outranks its error, but not Ctrl-C or a cancellation."""
    try:
        yield from cleanup
    except SpeculationError as failure:
        if error is None or (
            isinstance(error, Exception) and not isinstance(failure, JournalError)
        ):
            raise
        error.add_note(str(failure))
        logger.error("%s", failure)


def _finished(branches: list[Branch], escaped: Iterable[BaseException | None]) -> list[Branch]:
    for error in [*escaped, *(branch.error for branch in branches if _is_refusal(branch.error))]:
        if error is not None:
            raise error
    finished = [branch for branch in branches if not branch.lost and branch.error is None]
    if not finished:
        errors = (branch.error for branch in branches if branch.error is not None)
        raise next(errors, BranchLostError("every branch has lost"))
    return finished


def _is_refusal(error: Exception | None) -> bool:
    mishaps = (BranchLostError, OutcomeUnknownError)
    return isinstance(error, SpeculationError) and not isinstance(error, mishaps)
