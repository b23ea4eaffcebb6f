"""The life of a unit: forking it, rolling its branches back, and merging it."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, NamedTuple, TypeVar, cast

from msgspec.structs import replace

from specaudit.graph import Graph, GraphBuilder
from specaudit.graph.dependencies import Dependencies, ReaderIndex, work_done
from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch, Call, Fork, Read, Write
from specaudit.graph.state import aborted_reads
from specaudit.guard.effects import NO_POLICY
from specaudit.guard.errors import (
    AlreadyMergedError,
    JournalError,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
    Tainted,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.journal import Journal
from specaudit.guard.scope import (
    NESTING,
    SUSPENDED,
    TRUNK,
    OpenUnit,
    ScopeState,
    ancestry,
    outermost,
    payload_name,
    require_alive,
    signature,
    unit_name,
)
from specaudit.guard.send import require_same_args
from specaudit.guard.settle import Settlement
from specaudit.guard.state import Actor, SharedState
from specaudit.guard.steps import Steps
from specaudit.guard.values import UnnamedClassError, Untrusted, freeze, name_of, seconds_of, thaw
from specaudit.journal import events
from specaudit.rules import RULES
from specaudit.text import clip, series

MAX_ROUNDS = 10  # of re-deriving, against other scopes that keep merging first
_SUSPENSION = b"suspension"  # the name of the value that `suspend` keeps
_ALREADY_OPEN = "the unit {} is already open; unit.add(name) gives it another branch"

Item = TypeVar("Item")
Rederive = Callable[[Branch], Steps[None]]
Lines = list[tuple[int, events.Event]]
Names = Iterable[str | int] | int
Wanted = Iterable[str | tuple[str, str | int]]


class UnitRef(NamedTuple):
    """A unit, and the scope that it lies in."""

    scope: ScopeState
    open_unit: OpenUnit


class Cause(NamedTuple):
    reason: str
    clash: bool = False  # two winners overwrite each other, which a second run may only repeat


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
    """Forks units, rolls branches back and merges winners.

    A merge first checks that no winner depends on a write that is being discarded. Its journal
    line is the decision. Undos and queued calls follow from that line, and `Settlement` makes them.
    """

    def __init__(self, journal: Journal, state: SharedState, settlement: Settlement) -> None:
        self._journal = journal
        self._state = state
        self._settlement = settlement

    def fork(
        self,
        parent: Actor,
        unit: str | int,
        branches: Names,
        reach: Iterable[str] | None,
        wanted_by_all: Wanted,
        wait: float,
    ) -> Callable[[], Steps[UnitRef]]:
        """Check the arguments, and return what opens the unit."""
        self._journal.require_recovered()
        name, names = _unit_or_branch(unit, "a unit's name"), _branch_names(branches)
        reachable = None if reach is None else frozenset(self._reach(_listed(reach)))
        wanted = frozenset(self._wanted(each) for each in _listed(wanted_by_all))

        def begin() -> UnitRef:
            scope, full_name, forker = self._make_way(parent, name)
            self._record_fork(scope, full_name, forker, names, reachable)
            open_unit, scope.running = scope.units[full_name], True
            open_unit.reach, open_unit.wanted_by_all = reachable, wanted
            return UnitRef(scope, open_unit)

        return partial(self._open, begin, seconds_of(wait, "wait"))

    def suspend(self, ref: UnitRef, results: dict[str, Any]) -> None:
        """Keep all that a later decision needs, and give the unit up without aborting it."""
        journal, (scope, open_unit) = self._journal, ref
        journal.require_owned(scope)
        _require_open(open_unit)
        if open_unit is not scope.top:
            raise SpeculationInvariantError("only an outermost unit can be suspended")
        nested = any(map(scope.open_under, open_unit.branches.values()))
        if nested or scope.users or open_unit.rederiving or scope in self._state.leaks:
            raise SpeculationInvariantError(
                f"{scope.name} cannot be suspended while it has a call, a nested unit, a merge or "
                "a restore unfinished"
            )
        saved = freeze((open_unit.reach, open_unit.wanted_by_all, results), "the branches' results")
        args = {payload_name(scope.keys.intent_key_of(c), d) for c, d in scope.args_of.items()}
        try:  # now, and not days later when somebody approves it
            for value in saved, *(scope.payloads[name] for name in args & scope.payloads.keys()):
                thaw(Untrusted(value), journal.classes)
        except UnnamedClassError as error:
            raise SpeculationInvariantError(f"{scope.name} cannot be suspended: {error}") from None
        journal.keep(scope, _SUSPENSION, saved)
        self._state.suspend(scope, open_unit.branches.values())
        journal.save(scope)
        journal.storage.hand_over()  # or it might later replace what another worker kept
        text = f"{scope.name} is suspended"
        journal.record(scope, events.Note(unit=scope.name, text=text, origin=SUSPENDED))
        self.put_aside(scope)

    def put_aside(self, scope: ScopeState) -> None:
        scope.running = False
        self._settlement.review(scope)

    def resume(self, unit: str | int, wait: float) -> Callable[[], Steps[UnitRef]]:
        self._journal.require_recovered()
        name = _unit_or_branch(unit, "a unit's name")

        def begin() -> UnitRef:
            scope = self._take(name)
            if scope.top is None or not scope.suspended:
                raise SpeculationInvariantError(
                    f"no unit {name} is suspended; guard.suspended() lists those that are"
                )
            try:
                saved = self._journal.kept(scope, _SUSPENSION)
            except (KeyError, UnnamedClassError) as error:
                cause = "it is not in the vault" if isinstance(error, KeyError) else error
                raise SpeculationInvariantError(f"{name} cannot be resumed: {cause}") from None
            scope.top.reach, scope.top.wanted_by_all, scope.top.results = saved
            scope.running = True
            return UnitRef(scope, scope.top)

        return partial(self._open, begin, seconds_of(wait, "wait"))

    def take_over(self, scopes: list[ScopeState]) -> list[str]:
        """Carry on from where their last owners stopped. Returns the units that this aborts."""
        for scope in scopes:
            self._state.adopt(scope)
        abandoned = [s.name for s in scopes if s.undecided and not s.suspended]
        for scope in scopes:
            if scope.top and scope.name in abandoned:
                scope.running = True
                self.conclude(UnitRef(scope, scope.top), [])
            elif scope.suspended:
                self._state.resume(scope)
            elif scope.top:
                self.clear_up(UnitRef(scope, scope.top))
            else:  # it is a call of the trunk, or its lines were cut from the journal
                self._state.keep(scope, [], scope.trunk)
        self._state.confirm_restored(scopes)
        return abandoned

    def add(self, ref: UnitRef, name: str | int) -> Branch:
        """Another branch. One that has the name already is rolled back."""
        scope, open_unit = ref
        name = _unit_or_branch(name, "a branch's name")
        _require_open(open_unit)
        if name in open_unit.branches:
            self._state.roll_back(scope, open_unit.branches[name])
        [new] = self._record_fork(scope, open_unit.name, open_unit.parent, [name], open_unit.reach)
        return new

    def roll_back(self, ref: UnitRef, branch: Branch) -> Steps[None]:
        scope, open_unit = ref

        def discard() -> None:
            if is_lost_now(branch):
                return
            if branch.won is not None:
                raise SpeculationInvariantError(
                    f"{who(branch)} has won {open_unit.name}, so it cannot be rolled back"
                )
            self._state.roll_back(scope, branch)
            if not (open_unit.branches or open_unit.rederiving):
                self.conclude(ref, [])

        self._journal.atomically(discard)
        yield from self._settlement.pay(scope)

    def abort(self, ref: UnitRef) -> Steps[None]:
        def discard_all() -> None:
            _require_unmerged(ref.open_unit.name, ref.open_unit.winner_names)
            if ref.open_unit.open:
                self.conclude(ref, [])

        self._journal.atomically(discard_all)
        yield from self._settlement.pay(ref.scope)

    def merge(self, ref: UnitRef, winners: list[Branch], rederive: Rederive | None) -> Steps[None]:
        """Keep the winners once none is tainted, then pay what that decision owes."""
        journal, open_unit = self._journal, ref.open_unit
        merging = Merging({winner.name: winner for winner in winners}, rederive is not None)
        try:
            while tainted := journal.atomically(self._try_merge, ref, merging):
                assert rederive is not None
                for name in tainted:
                    merging.winners[name] = journal.atomically(self.add, ref, name)
                    yield from self._derive_again(ref.scope, merging.winners[name], rederive)
        finally:
            if merging.rounds:
                open_unit.rederiving = False
        yield from self._settlement.pay(ref.scope)

    def conclude(self, ref: UnitRef, winners: list[Branch]) -> None:
        """The line comes first: from then on, a crash cannot change who won."""
        names = [winner.name for winner in winners]
        line = events.Merge(unit=ref.open_unit.name, winners=names, at=self._journal.caller())
        if winners and ref.open_unit is ref.scope.top:
            self._journal.save(ref.scope)  # their queue is about to be owed
        self._journal.record(ref.scope, line)
        self.clear_up(ref)

    def clear_up(self, ref: UnitRef) -> None:
        """Bring the shared state into line with a merge."""
        scope, open_unit = ref
        for branch in reversed([*open_unit.branches.values()]):
            if branch.won is None:
                self._state.roll_back(scope, branch)
        self._state.keep(scope, open_unit.winners or [], open_unit.parent)

    def _open(self, begin: Callable[[], UnitRef], wait: float) -> Steps[UnitRef]:
        try:
            return (yield from self._journal.when_free(begin, wait))
        except AlreadyMergedError as error:
            # Its owner may have died before it had paid, and the caller takes it for done.
            if (scope := self._journal.scopes.get(error.unit)) and not scope.reported:
                yield from self._settlement.try_to_pay(scope)
            raise

    def _make_way(self, parent: Actor, name: str) -> tuple[ScopeState, str, Branch]:
        """The scope, the full name and the parent of a new unit, if it may be opened."""
        if parent is not None:
            require_alive(parent[1])
        if parent is None or not parent[1].in_doubt():
            if (scope := self._take(name)).suspended:
                raise UnitBusyError(f"the unit {name} is suspended; guard.resume opens it again")
            return scope, name, scope.trunk
        scope, forker = parent
        name = NESTING.join([str(unit_name(forker)), forker.name, name])
        if (earlier := scope.units.get(name)) and earlier.parent is forker:
            _require_unmerged(name, earlier.winner_names)
        if earlier and earlier.open:
            raise SpeculationInvariantError(_ALREADY_OPEN.format(name))
        return scope, name, forker

    def _take(self, name: str) -> ScopeState:
        """Own an outermost unit that is neither merged nor running."""
        journal = self._journal
        scope = journal.find(name)
        if scope.running and scope.undecided:
            raise UnitBusyError(_ALREADY_OPEN.format(name))
        if not scope.owned:
            if (entry := journal.vault.entry(name)).owner is None:
                _require_unmerged(name, entry.winners)
            journal.own(scope)
            if scope.stop:
                self.take_over([scope])
        _require_unmerged(name, scope.winners)
        return scope

    def _try_merge(self, ref: UnitRef, merging: Merging) -> list[str]:
        """Merge, or clear the way for the winners that must be derived again, and name them."""
        scope, open_unit = ref
        winners = merging.winners
        for winner in winners.values():
            require_alive(winner)
        if set(open_unit.winners or ()) == set(winners.values()):
            return []  # the same decision again only retries what is owed
        _require_open(open_unit)
        self._journal.require_owned(scope)
        if open_unit.rederiving and not merging.rounds:
            raise SpeculationInvariantError(f"{open_unit.name} is already being merged")
        causes = self._obstacles(ref, winners)
        if not causes:
            self.conclude(ref, [*winners.values()])
            return []
        if advice := merging.why_not_again(causes):
            raise SpeculativeDivergenceError(open_unit.name, with_work(*ref, causes), advice)
        open_unit.rederiving = True
        merging.rounds += 1
        merging.redone.update(causes)
        for name, branch in reversed([*open_unit.branches.items()]):
            if name in causes or name not in winners:
                self._state.roll_back(scope, branch)
        return [*causes]

    def _derive_again(self, scope: ScopeState, branch: Branch, rederive: Rederive) -> Steps[None]:
        try:
            yield from rederive(branch)
        except BaseException:
            with suppress(JournalError, TakenOverError):
                self._journal.atomically(self._discard_unfinished, scope, branch)
            raise

    def _discard_unfinished(self, scope: ScopeState, branch: Branch) -> None:
        if not is_lost_now(branch):
            self._state.roll_back(scope, branch)

    def _obstacles(self, ref: UnitRef, winners: dict[str, Branch]) -> dict[str, Cause]:
        scope, open_unit = ref
        overtaken = {}
        for name, winner in winners.items():
            for nested in scope.open_under(winner):
                raise SpeculationInvariantError(
                    f"{name} cannot win while its own unit {nested.name} is undecided"
                )
            if open_unit is scope.top and (clashes := [*self._state.overtaken(winner)]):
                reason = f"{series(clashes)} was also written from outside {clip(scope.name)}"
                overtaken[name] = Cause(reason)
        causes = diverging(open_unit, [*winners], overtaken)
        if open_unit is scope.top and not causes:
            _require_one_request_each(scope, set(winners.values()))
        return causes

    def _record_fork(
        self,
        scope: ScopeState,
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
            reach=self._journal.registry.safe_to_reach() if reach is None else sorted(reach),
            at=self._journal.caller(),
        )
        fork = self._journal.record(scope, line)
        assert isinstance(fork, Fork)
        return fork.branches

    def _reach(self, names: Iterable[str]) -> Iterable[str]:
        for name in names:
            if not self._journal.registry.declaration(name).safe_to_reach:
                raise SpeculationInvariantError(
                    f"speculative branches must not reach {name}, which cannot be undone; leave "
                    f"it out of reach, and let them queue it with branch.defer({name!r}, ...)"
                )
            yield name

    def _wanted(self, wish: str | tuple[str, str | int]) -> str | tuple[str, str]:
        name = wish if isinstance(wish, str) else wish[0]
        declaration = self._journal.registry.declaration(name)
        if not declaration.idempotent or declaration.once_per == "branch":
            raise SpeculationInvariantError(
                f"{name} cannot be wanted_by_all: that takes an idempotent effect that is once "
                "per unit"
            )
        return name if isinstance(wish, str) else (name, name_of(wish[1], "an intent"))


def _require_open(open_unit: OpenUnit) -> None:
    require_alive(open_unit.parent)
    _require_unmerged(open_unit.name, open_unit.winner_names)
    if open_unit.winners is not None:
        raise SpeculationInvariantError(
            f"{open_unit.name} has ended with no winner; fork it again to have another try"
        )


def _require_unmerged(unit: str, winners: list[str]) -> None:
    if winners:
        raise AlreadyMergedError(unit, winners)


def _require_one_request_each(scope: ScopeState, winners: set[Branch]) -> None:
    """What the winners have queued must agree, with each other and with all that will stand."""

    def will_win(branch: Branch) -> bool:
        return not is_lost_now(branch) and outermost(branch) in winners

    for intent_key, queue in scope.keys.queued.items():
        calls: list[Call] = [deferral for holder, deferral in queue.items() if will_win(holder)]
        if sent := scope.keys.standing(intent_key):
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


def diverging(open_unit: OpenUnit, winners: list[str], known: dict[str, Cause]) -> dict[str, Cause]:
    """The winners that cannot stay, beside the `known` ones, in the order to run them again."""
    if not any(isinstance(event, events.Write) for _, event in open_unit.lines):
        return known
    graph = _trial(open_unit, winners, open_unit.lines)
    causes = dict(known)
    for breach in RULES["lost-update"].check(graph):
        causes.setdefault(outermost(breach.step.branch).name, Cause(breach.message, clash=True))
    aborted = {each.read.position for each in aborted_reads(graph)}
    if not (aborted or causes):
        return {}
    if len(graph.units) > 1:
        graph = _trial(open_unit, winners, _flattened(graph, open_unit.lines))
    bad_reads = [read for read in graph.reads if read.position in aborted]
    branches = graph.units[open_unit.name].branches
    spread = Dependencies(
        ReaderIndex(graph), bad_reads, restarted=map(branches.__getitem__, causes)
    )
    for read, via, _ in spread.readers:
        assert isinstance(read, Read)
        assert read.source is not None
        fate = "is not being kept" if via is None else "must itself be re-derived"
        source = f"{clip(read.resource.name)} from {who(read.source.branch, read.branch)}"
        if read.branch.name not in known and (via is None or read.branch.name not in causes):
            causes[read.branch.name] = Cause(f"it read {source}, which {fate}")
    return {name: causes[name] for name in sorted(causes, key=lambda n: spread.rank[branches[n]])}


def with_work(scope: ScopeState, open_unit: OpenUnit, causes: dict[str, Cause]) -> list[Tainted]:
    """Each branch with what running it again would cost, its nested units included."""
    graph = scope.builder.graph
    heads = {open_unit.branches[name] for name in causes}
    head_of = {
        branch: head
        for fork in graph.forks
        for branch in fork.branches
        for head in heads.intersection(ancestry(branch))
    }
    shares = defaultdict(list)
    for branch, work in work_done(graph, head_of).items():
        shares[head_of[branch].name].append(work)
    return [
        Tainted(
            name,
            cause.reason,
            lines=sum(work.lines for work in shares[name]),
            seconds=max((w.seconds for w in shares[name] if w.seconds is not None), default=None),
            cost=sum(work.cost or 0 for work in shares[name]) or None,
        )
        for name, cause in causes.items()
    ]


def _within(open_unit: OpenUnit, event: events.Event) -> events.Event:
    """The line as if the unit were all there is. A read names its source, so none is restored."""
    if isinstance(event, events.Fork) and event.unit == open_unit.name:
        return replace(event, parent=None, parent_unit=None, reach=None)
    return replace(event, restored={}) if isinstance(event, events.Rollback) else event


def _trial(open_unit: OpenUnit, winners: list[str], lines: Lines) -> Graph:
    """The graph of the unit alone, as if these winners had been merged."""
    trial = GraphBuilder(NO_POLICY)
    for position, event in lines:
        trial.add(position, _within(open_unit, event))
    trial.add(position + 1, events.Merge(unit=open_unit.name, winners=winners))
    return trial.close()


def _flattened(graph: Graph, lines: Lines) -> Lines:
    """A winner is run again whole, so what its nested winners read and wrote counts as its own."""
    kept = (step for step in graph.steps if isinstance(step, Read | Write) and not step.branch.lost)
    owners = {step.position: signature(outermost(step.branch)) for step in kept}
    return [(position, replace(line, **owners.get(position, {}))) for position, line in lines]
