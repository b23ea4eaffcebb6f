"""The life of a unit: forking it, rolling its branches back, and merging it."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar, cast

from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch, Call, Fork
from specaudit.guard.books import Books
from specaudit.guard.courier import require_same_args
from specaudit.guard.divergence import Cause, diverging, with_work
from specaudit.guard.errors import (
    JournalError,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
)
from specaudit.guard.lineage import outermost, require_alive, unit_name
from specaudit.guard.scope import NESTING, TRUNK, Contest, Scope
from specaudit.guard.settlement import Settlement
from specaudit.guard.state import Actor, SharedState
from specaudit.guard.steps import Steps
from specaudit.guard.values import name_of
from specaudit.journal import events
from specaudit.text import clip, series

MAX_ROUNDS = 10  # of re-deriving, against other scopes that keep merging first

Item = TypeVar("Item")
Rederive = Callable[[Branch], Steps[None]]
Names = Iterable[str | int] | int
Wanted = Iterable[str | tuple[str, str | int]]


class Seat(NamedTuple):
    """A unit, and the scope that it lies in."""

    scope: Scope
    contest: Contest


@dataclass
class Merging:
    """One request to merge, through its rounds of re-deriving."""

    winners: dict[str, Branch]
    can_rederive: bool
    rounds: int = 0
    redone: set[str] = field(default_factory=set)

    def why_not_again(self, causes: dict[str, Cause]) -> str | None:
        if not self.can_rederive:
            return "pass rederive=function to rollback_and_merge, or choose other winners"
        if any(cause.clash and name in self.redone for name, cause in causes.items()):
            return "re-deriving did not help: read a resource before writing it, or keep one winner"
        if self.rounds == MAX_ROUNDS:
            return f"others kept merging first, through {MAX_ROUNDS} rounds of re-deriving"
        return None


class Decisions:
    def __init__(self, books: Books, state: SharedState, settlement: Settlement) -> None:
        self._books = books
        self._state = state
        self._settlement = settlement

    def fork(
        self,
        parent: Actor,
        unit: str | int,
        branches: Names,
        reach: Iterable[str] | None,
        wanted_by_all: Wanted,
    ) -> Seat:
        self._books.require_recovered()
        name, names = _unit_or_branch(unit, "a unit's name"), _branch_names(branches)
        reachable = None if reach is None else frozenset(self._reach(_listed(reach)))
        wanted = frozenset(self._wanted(each) for each in _listed(wanted_by_all))
        if parent is not None:
            require_alive(parent[1])
        if parent is not None and parent[1].in_doubt():
            scope, forker = parent
            name = NESTING.join([str(unit_name(forker)), forker.name, name])
            earlier = scope.contests.get(name)
            if earlier and earlier.parent is forker:
                _require_unmerged(name, earlier.winner_names)
        else:
            _require_unmerged(name, self._books.winners(name))
            scope = self._books.find(name)
            earlier, forker = scope.top, scope.trunk
        if earlier is not None and earlier.open:
            raise SpeculationInvariantError(
                f"the unit {name} is already open; unit.add(name) gives it another branch"
            )
        self._record_fork(scope, name, forker, names, reachable)
        contest = scope.contests[name]
        contest.reach, contest.wanted_by_all = reachable, wanted
        return Seat(scope, contest)

    def add(self, seat: Seat, name: str | int) -> Branch:
        """Another branch. One that has the name already is rolled back."""
        scope, contest = seat
        name = _unit_or_branch(name, "a branch's name")
        _require_open(contest)
        if name in contest.branches:
            self._state.roll_back(scope, contest.branches[name])
        return self._record_fork(scope, contest.name, contest.parent, [name], contest.reach)[0]

    def roll_back(self, seat: Seat, branch: Branch) -> Steps[None]:
        scope, contest = seat

        def discard() -> None:
            if is_lost_now(branch):
                return
            if branch.won is not None:
                raise SpeculationInvariantError(
                    f"{who(branch)} has won {contest.name}, so it cannot be rolled back"
                )
            self._state.roll_back(scope, branch)
            if not (contest.branches or contest.rederiving):
                self.conclude(seat, [])

        self._books.atomically(discard)
        yield from self._settlement.pay([scope])

    def abort(self, seat: Seat) -> Steps[None]:
        def discard_all() -> None:
            _require_unmerged(seat.contest.name, seat.contest.winner_names)
            if seat.contest.open:
                self.conclude(seat, [])

        self._books.atomically(discard_all)
        yield from self._settlement.pay([seat.scope])

    def merge(self, seat: Seat, winners: list[Branch], rederive: Rederive | None) -> Steps[None]:
        """Keep the winners once none is tainted, then pay what that decision owes."""
        books, contest = self._books, seat.contest
        merging = Merging({winner.name: winner for winner in winners}, rederive is not None)
        try:
            while tainted := books.atomically(self._try_merge, seat, merging):
                assert rederive is not None
                for name in tainted:
                    merging.winners[name] = books.atomically(self.add, seat, name)
                    yield from self._derive_again(seat.scope, merging.winners[name], rederive)
        finally:
            if merging.rounds:
                contest.rederiving = False
        yield from self._settlement.pay([seat.scope])

    def conclude(self, seat: Seat, winners: list[Branch]) -> None:
        """The line comes first: from then on, a crash cannot change who won."""
        names = [winner.name for winner in winners]
        line = events.Merge(unit=seat.contest.name, winners=names, at=self._books.caller())
        if winners and seat.contest is seat.scope.top:
            self._books.save(seat.scope)  # their queue is about to be owed
        self._books.record(seat.scope, line)
        self.clear_up(seat)

    def clear_up(self, seat: Seat) -> None:
        """Bring the shared state into line with a merge."""
        scope, contest = seat
        for branch in reversed([*contest.branches.values()]):
            if branch.won is None:
                self._state.roll_back(scope, branch)
        self._state.keep(scope, contest.winners or [], contest.parent)

    def _try_merge(self, seat: Seat, merging: Merging) -> list[str]:
        """Merge, or clear the way for the winners that must be derived again, and name them."""
        scope, contest = seat
        winners = merging.winners
        for winner in winners.values():
            require_alive(winner)
        if set(contest.winners or ()) == set(winners.values()):
            return []  # the same decision again only retries what is owed
        _require_open(contest)
        if contest.rederiving and not merging.rounds:
            raise SpeculationInvariantError(f"{contest.name} is already being merged")
        causes = self._obstacles(seat, winners)
        if not causes:
            self.conclude(seat, [*winners.values()])
            return []
        if advice := merging.why_not_again(causes):
            raise SpeculativeDivergenceError(contest.name, with_work(*seat, causes), advice)
        contest.rederiving = True
        merging.rounds += 1
        merging.redone.update(causes)
        for name, branch in reversed([*contest.branches.items()]):
            if name in causes or name not in winners:
                self._state.roll_back(scope, branch)
        return [*causes]

    def _derive_again(self, scope: Scope, branch: Branch, rederive: Rederive) -> Steps[None]:
        try:
            yield from rederive(branch)
        except BaseException:
            with suppress(JournalError):
                self._books.atomically(self._discard_unfinished, scope, branch)
            raise

    def _discard_unfinished(self, scope: Scope, branch: Branch) -> None:
        if not is_lost_now(branch):
            self._state.roll_back(scope, branch)

    def _obstacles(self, seat: Seat, winners: dict[str, Branch]) -> dict[str, Cause]:
        scope, contest = seat
        overtaken = {}
        for name, winner in winners.items():
            for nested in scope.open_under(winner):
                raise SpeculationInvariantError(
                    f"{name} cannot win while its own unit {nested.name} is undecided"
                )
            if contest is scope.top and (clashes := [*self._state.overtaken(winner)]):
                reason = f"{series(clashes)} was also written from outside {clip(scope.name)}"
                overtaken[name] = Cause(reason)
        causes = diverging(contest, [*winners], overtaken)
        if contest is scope.top and not causes:
            _require_one_request_each(scope, set(winners.values()))
        return causes

    def _record_fork(
        self,
        scope: Scope,
        unit: str,
        parent: Branch,
        names: list[str],
        reach: frozenset[str] | None,
    ) -> list[Branch]:
        line = events.Fork(
            unit=unit,
            branches=names,
            parent=parent.name if parent.unit else None,
            parent_unit=unit_name(parent),
            reach=self._books.registry.safe_to_reach() if reach is None else sorted(reach),
            at=self._books.caller(),
        )
        fork = self._books.record(scope, line)
        assert isinstance(fork, Fork)
        return fork.branches

    def _reach(self, names: Iterable[str]) -> Iterable[str]:
        for name in names:
            if not self._books.registry.declaration(name).safe_to_reach:
                raise SpeculationInvariantError(
                    f"speculative branches must not reach {name}, which cannot be undone; leave "
                    f"it out of reach, and let them queue it with branch.defer({name!r}, ...)"
                )
            yield name

    def _wanted(self, wish: str | tuple[str, str | int]) -> str | tuple[str, str]:
        name = wish if isinstance(wish, str) else wish[0]
        declaration = self._books.registry.declaration(name)
        if not declaration.idempotent or declaration.once_per == "branch":
            raise SpeculationInvariantError(
                f"{name} cannot be wanted_by_all: that takes an idempotent effect that is once "
                "per unit"
            )
        return name if isinstance(wish, str) else (name, name_of(wish[1], "an intent"))


def _require_open(contest: Contest) -> None:
    require_alive(contest.parent)
    _require_unmerged(contest.name, contest.winner_names)
    if contest.winners is not None:
        raise SpeculationInvariantError(
            f"{contest.name} has ended with no winner; fork it again to have another try"
        )


def _require_unmerged(unit: str, winners: list[str]) -> None:
    if winners:
        raise SpeculationInvariantError(
            f"the unit {unit} is already merged ({series(winners)} won), and a decision is made "
            "once. Give new work a name of its own; after a restart, guard.winners(name) says "
            "what is done"
        )


def _require_one_request_each(scope: Scope, winners: set[Branch]) -> None:
    """What the winners have queued must agree, with each other and with all that will stand."""

    def will_win(branch: Branch) -> bool:
        return not is_lost_now(branch) and outermost(branch) in winners

    for slot, queue in scope.ledger.queued.items():
        calls: list[Call] = [deferral for holder, deferral in queue.items() if will_win(holder)]
        if sent := scope.ledger.standing(slot):
            held = any(will_win(attempt.branch) for attempt in sent.attempts.values())
            if held or not sent.first.declaration.safely_undone:
                calls.insert(0, sent.first)
        for call in calls[1:]:
            require_same_args(calls[0], call.branch, call.args)


def _unit_or_branch(value: object, role: str) -> str:
    name = name_of(value, role)
    if NESTING in f" {name} " or name == TRUNK:
        raise ValueError(f"{role} cannot be {TRUNK!r} or hold {NESTING!r}, which the guard uses")
    return name


def _branch_names(branches: Names) -> list[str]:
    if isinstance(branches, str):
        raise TypeError("branches must be a list of names, or how many there are")
    given = range(1, branches + 1) if isinstance(branches, int) else branches
    names = [_unit_or_branch(name, "a branch's name") for name in given]
    if not names or len(set(names)) < len(names):
        raise ValueError("a fork needs at least one branch, and a different name for each")
    return names


def _listed(items: Iterable[Item]) -> Iterable[Item]:
    return cast(list[Item], [items]) if isinstance(items, str) else items
