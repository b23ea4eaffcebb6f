"""What a program holds while it speculates: a unit, and its branches."""

import asyncio
import contextvars
import logging
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from typing import Any, Self

from specaudit.errors import did_you_mean
from specaudit.graph import model
from specaudit.graph.lineage import is_lost_now
from specaudit.guard import merge
from specaudit.guard.admit import Ticket, admit, mention
from specaudit.guard.errors import (
    AlreadyMergedError,
    BranchLostError,
    JournalError,
    OutcomeUnknownError,
    SpeculationError,
    SpeculationInvariantError,
    TakenOverError,
)
from specaudit.guard.methods import async_twin, blocking
from specaudit.guard.scope import Actor, OpenUnit
from specaudit.guard.settle import pay, try_to_pay
from specaudit.guard.state import DELETE
from specaudit.guard.steps import Invoke, Steps, run
from specaudit.guard.values import cost_of, seconds_of, unit_or_branch
from specaudit.guard.worker import Worker
from specaudit.journal import events
from specaudit.redact import encodable

logger = logging.getLogger(__name__)
Work = Callable[["Branch"], Any]
Resource = str | os.PathLike[str]
_MAX_THREADS = 256
_NOTHING: Any = object()


class Agent:
    """What a branch and the trunk can both do: call, fork, read and write."""

    def __init__(self, worker: Worker, actor: Actor) -> None:
        self._worker = worker
        self._actor = actor

    @blocking
    def call(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Steps[Ticket]:
        """Ask for an effect: it is sent, queued or refused, as its class requires.

        `intent` names what is meant, and is the same in every branch that means the same thing.
        """
        return admit(self._worker, self._actor, effect, intent, args, cost)

    def fork(
        self,
        unit: str | int,
        branches: Iterable[str | int] | int,
        *,
        reach: Iterable[str] | None = None,
        wanted_by_all: Iterable[str | tuple[str, str | int]] = (),
        wait: float = 0,
    ) -> "Unit":
        """Open a unit whose branches compete. `branches` is their names, or how many there are.

        `reach` limits the effects that they can call. `wanted_by_all` lists idempotent effects, or
        (effect, intent) pairs, that every branch wants, and that so need not wait for the merge.
        If somebody else has the unit, this waits up to `wait` seconds for them to finish.
        """
        worker, registry = self._worker, self._worker.registry
        worker.require_recovered()
        name, names = unit_or_branch(unit, "a unit's name"), _branch_names(branches)
        reachable = None if reach is None else frozenset(map(registry.reachable, _listed(reach)))
        wanted = frozenset(map(registry.wanted, _listed(wanted_by_all)))
        opening = partial(merge.fork, worker, self._actor, name, names, reachable, wanted)
        return Unit(worker, opening, wait)

    def read(self, name: Resource, default: Any = _NOTHING) -> Any:
        """A file's text, or a copy of a mapping's value."""
        return self._read(name, default, binary=False)

    def read_bytes(self, name: Resource, default: Any = _NOTHING) -> Any:
        return self._read(name, default, binary=True)

    def write(self, name: Resource, value: Any) -> None:
        self._worker.atomically(self._worker.state.write, self._actor, name, value)

    def delete(self, name: Resource) -> None:
        """Remove a file or a key, if it is there."""
        self.write(name, DELETE)

    def list(self, folder: Resource = "") -> list[str]:
        """The names of all the files under a folder, or of the keys with a prefix, sorted."""
        return self._worker.atomically(self._worker.state.list, self._actor, folder)

    def note(self, text: str, *, cost: float | None = None) -> None:
        """Put anything else, such as a model call, on the timeline."""
        line = events.Note(text=encodable(str(text)[:10_000]), cost=cost_of(cost))
        self._worker.atomically(mention, self._worker, self._actor, line)

    call_async = async_twin(call)
    read_async = async_twin(read)
    read_bytes_async = async_twin(read_bytes)
    write_async = async_twin(write)
    delete_async = async_twin(delete)
    list_async = async_twin(list)
    note_async = async_twin(note)

    def _read(self, name: Resource, default: Any, *, binary: bool) -> Any:
        state = self._worker.state
        resource, value = self._worker.atomically(state.read, self._actor, name)
        if value is not None:
            return state.store.unpack(value, binary=binary)
        if default is _NOTHING:
            raise state.store.missing(resource)
        return default


class Branch(Agent):
    """One line of work in a unit. Once it has lost, all that it tries raises `BranchLostError`."""

    def __init__(self, unit: "Unit", node: model.Branch) -> None:
        super().__init__(unit._worker, (unit._unit.scope, node))
        self.unit = unit
        self.name = node.name
        self.error: Exception | None = None  # that ended its work in `Unit.run`
        self._node = node
        self._result = unit._unit.results.pop(node.name, _NOTHING)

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

    @blocking
    def defer(
        self, effect: str, intent: str | int, args: Any = None, *, cost: float | None = None
    ) -> Steps[Ticket]:
        """Queue an effect of any class until this branch has won. If it has, this is `call`."""
        return admit(self._worker, self._actor, effect, intent, args, cost, defer=True)

    defer_async = async_twin(defer)

    def _try(self, work: Work) -> Steps[None]:
        try:
            self._result = yield Invoke(work, self)
        except Exception as error:
            self.error = error
        if self.error is not None and not (self.lost or self.won):
            logger.warning("%r raised %s, and is rolled back", self, type(self.error).__name__)
            yield from self._roll_back()

    def _roll_back(self) -> Steps[None]:
        self._worker.atomically(merge.roll_back, self.unit._unit, self._node)
        yield from pay(self.unit._unit.scope)


class Unit:
    """Branches that compete for one merge. Leaving its `with` block unmerged aborts it.

    Inside an event loop it is opened on first use, so that `async with` can do that in a thread.
    """

    def __init__(self, worker: Worker, opening: Callable[[], OpenUnit], wait: float) -> None:
        self._worker = worker
        self._opening, self._wait = opening, seconds_of(wait, "wait")
        self._opened: OpenUnit | None = None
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
        run(self._open())
        return self

    async def __aenter__(self) -> Self:
        try:
            if self._opened is None:
                await self._worker.run_async(self._open())
        except asyncio.CancelledError as error:
            if self._opened is not None:  # too late to stop it
                await self.__aexit__(None, error, None)
            raise
        return self

    @blocking
    def __exit__(self, _kind: object, error: BaseException | None, _trace: object) -> Steps[None]:
        return clean_up_after(error, self._leave(error))

    @property
    def name(self) -> str:
        return self._unit.name

    @property
    def winners(self) -> list[Branch]:
        return [self[node.name] for node in self._unit.winners or ()]

    @blocking
    def add(self, name: str | int) -> Steps[Branch]:
        """Fork one more branch. If one has that name, it is rolled back and starts afresh."""
        unit, name = (yield from self._open()), unit_or_branch(name, "a branch's name")
        return self._adopt(self._worker.atomically(merge.add_branch, unit, name))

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
        tries = [self._worker.run_async(branch._try(work)) for branch in branches]
        return _finished(branches, await asyncio.gather(*tries, return_exceptions=True))

    @blocking
    def abort(self) -> Steps[None]:
        """Keep no branch. The unit may be forked again."""
        return self._abort()

    @blocking
    def suspend(self) -> Steps[None]:
        """Put the unit aside undecided, until `guard.resume` opens it in this process or another.

        What its branches hold stays held, and their queues and results are kept.
        """
        unit = yield from self._open()
        results = {b.name: b._result for b in self if not b.lost and b._result is not _NOTHING}
        self._worker.atomically(merge.suspend, unit, results)
        self._suspended = True

    __aexit__ = async_twin(__exit__)
    add_async = async_twin(add)
    abort_async = async_twin(abort)
    suspend_async = async_twin(suspend)

    @property
    def _unit(self) -> OpenUnit:
        return self._opened or run(self._open())

    @property
    def _branches(self) -> dict[str, Branch]:
        if self._opened is None:
            run(self._open())
        return self._handles

    def _open(self) -> Steps[OpenUnit]:
        if self._opened is None:
            try:
                self._opened = yield from self._worker.when_free(self._opening, self._wait)
            except AlreadyMergedError as error:
                # Its owner may have died before it had paid, and the caller takes it for done.
                if (scope := self._worker.scopes.get(error.unit)) and scope.due:
                    yield from try_to_pay(scope)
                raise
            for node in [*self._opened.branches.values()]:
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

    def _abort(self) -> Steps[None]:
        unit = yield from self._open()
        self._worker.atomically(merge.abort, unit)
        yield from pay(unit.scope)

    def _merge(self, winners: Iterable[Branch], rederive: Work | None) -> Steps[list[Branch]]:
        """Keep the winners once none is tainted, then pay what that decision owes."""
        unit, atomically = self._unit, self._worker.atomically
        nodes = [winner._node for winner in winners]
        rounds: list[list[str]] = []
        can_rederive = rederive is not None
        try:
            while tainted := atomically(merge.try_merge, unit, nodes, rounds, can_rederive):
                assert rederive is not None
                again = {}
                for name in tainted:
                    again[name] = yield from self._derive_again(name, rederive)
                nodes = [again.get(node.name, node) for node in nodes]
        finally:
            if rounds:
                unit.rederiving = False
        yield from pay(unit.scope)
        return self.winners

    def _derive_again(self, name: str, work: Work) -> Steps[model.Branch]:
        branch = self._adopt(self._worker.atomically(merge.add_branch, self._unit, name))
        try:
            branch._result = yield Invoke(work, branch)
        except BaseException:
            with suppress(JournalError, TakenOverError):
                self._worker.atomically(merge.roll_back, self._unit, branch._node)
            raise
        return branch._node

    def _leave(self, error: BaseException | None) -> Steps[None]:
        unit, scope = self._unit, self._unit.scope
        if self._suspended or scope.taken_over:
            return
        if scope.suspended and unit is scope.top:  # it was resumed only to be looked at
            self._worker.atomically(merge.put_aside, scope)
        elif unit.open:
            forgotten = error is None and bool(unit.branches)
            yield from self._abort()
            if forgotten:
                raise SpeculationInvariantError(
                    f"{self.name} was left without a decision, so it was aborted; call "
                    "guard.commit, guard.rollback_and_merge or unit.abort inside the block"
                )
        elif unit is scope.top and scope.due:  # the merge was interrupted
            yield from pay(scope)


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


def _branch_names(branches: Iterable[str | int] | int) -> list[str]:
    if isinstance(branches, str):
        raise TypeError("branches must be a list of names, or how many there are")
    given = range(1, branches + 1) if isinstance(branches, int) else branches
    names = [unit_or_branch(name, "a branch's name") for name in given]
    if not names or len(set(names)) < len(names):
        raise ValueError("a fork needs at least one branch, and a different name for each")
    return names


def _listed(items: Iterable[Any]) -> Iterable[Any]:
    return [items] if isinstance(items, str) else items
