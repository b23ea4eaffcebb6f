"""The life of a unit: forking it, suspending it, rolling its branches back, and merging it.

A merge first checks that no winner depends on a write that is being discarded. Its journal line is
the decision. Undos and queued calls follow from that line, and `settle` makes them.

Each function here is one step, or part of one.
"""

from collections.abc import Iterable
from typing import Any

from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch, Call
from specaudit.guard.divergence import Cause, diverging, with_work
from specaudit.guard.errors import (
    AlreadyMergedError,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
    UnitBusyError,
)
from specaudit.guard.scope import (
    SUSPENDED,
    Actor,
    OpenUnit,
    Scope,
    Wishes,
    in_doubt,
    outermost,
    require_alive,
    unit_name,
)
from specaudit.guard.send import CallRequest, require_same_args
from specaudit.guard.values import NESTING, UnnamedClassError, Untrusted, freeze, thaw
from specaudit.guard.worker import Worker
from specaudit.journal import events

MAX_ROUNDS = 10  # of re-deriving, against other scopes that keep merging first
_SUSPENSION = b"suspension"  # the name of the value that `suspend` keeps
_ALREADY_OPEN = "the unit {} is already open; unit.add(name) gives it another branch"


def fork(
    worker: Worker,
    actor: Actor,
    name: str,
    branches: list[str],
    reach: frozenset[str] | None,
    wanted_by_all: Wishes,
) -> OpenUnit:
    if actor := in_doubt(actor):
        scope, parent = actor
        name = NESTING.join([str(unit_name(parent)), parent.name, name])
        if (earlier := scope.units.get(name)) and earlier.parent is parent:
            _require_unmerged(name, earlier.winner_names)
        if earlier and earlier.open:
            raise SpeculationInvariantError(_ALREADY_OPEN.format(name))
    else:
        if (scope := _take(worker, name)).suspended:
            raise UnitBusyError(f"the unit {name} is suspended; guard.resume opens it again")
        parent = scope.trunk
    _log_fork(scope, name, parent, branches, reach)
    unit, scope.running = scope.units[name], True
    unit.reach, unit.wanted_by_all = reach, wanted_by_all
    return unit


def add_branch(unit: OpenUnit, name: str) -> Branch:
    """Another branch. One that has the name already is rolled back."""
    _require_open(unit)
    if name in unit.branches:
        unit.scope.worker.state.roll_back(unit.scope, unit.branches[name])
    _log_fork(unit.scope, unit.name, unit.parent, [name], unit.reach)
    return unit.branches[name]


def roll_back(unit: OpenUnit, branch: Branch) -> None:
    if is_lost_now(branch):
        return
    if branch.won is not None:
        raise SpeculationInvariantError(
            f"{who(branch)} has won {unit.name}, so it cannot be rolled back"
        )
    unit.scope.worker.state.roll_back(unit.scope, branch)
    if not (unit.branches or unit.rederiving):
        _conclude(unit, [])


def abort(unit: OpenUnit) -> None:
    _require_unmerged(unit.name, unit.winner_names)
    if unit.open:
        _conclude(unit, [])


def try_merge(
    unit: OpenUnit, winners: list[Branch], rounds: list[list[str]], can_rederive: bool
) -> list[str]:
    """Merge, or clear the way for the winners that must be derived again, and name them.

    `rounds` has those names for each earlier try of this merge, and gets this one's.
    """
    scope, names = unit.scope, [winner.name for winner in winners]
    for winner in winners:
        require_alive(winner)
    if set(unit.winners or ()) == set(winners):
        return []  # the same decision again only retries what is owed
    _require_open(unit)
    scope.require_owned()
    if unit.rederiving and not rounds:
        raise SpeculationInvariantError(f"{unit.name} is already being merged")
    for winner in winners:
        for nested in scope.open_under(winner):
            raise SpeculationInvariantError(
                f"{winner.name} cannot win while its own unit {nested.name} is undecided"
            )
    if not (causes := diverging(unit, names)):
        if unit.outermost:
            _require_one_request_each(scope, set(winners))
            scope.save()  # their queue is about to be owed
        _conclude(unit, names)
        return []
    if advice := _why_not_again(causes, rounds, can_rederive):
        raise SpeculativeDivergenceError(unit.name, with_work(unit, causes), advice)
    unit.rederiving = True
    rounds.append([*causes])
    sound = set(names) - causes.keys()
    for name, branch in reversed([*unit.branches.items()]):
        if name not in sound:
            scope.worker.state.roll_back(scope, branch)
    return rounds[-1]


def suspend(unit: OpenUnit, results: dict[str, Any]) -> None:
    """Keep all that a later decision needs, and give the unit up without aborting it."""
    scope, worker = unit.scope, unit.scope.worker
    scope.require_owned()
    _require_open(unit)
    if not unit.outermost:
        raise SpeculationInvariantError("only an outermost unit can be suspended")
    nested = any(map(scope.open_under, unit.branches.values()))
    if nested or scope.users or unit.rederiving or scope.leaks:
        raise SpeculationInvariantError(
            f"{scope.name} cannot be suspended while it has a call, a nested unit, a merge or "
            "a restore unfinished"
        )
    saved = freeze((unit.reach, unit.wanted_by_all, results), "the branches' results")
    args = {CallRequest.behind(scope, call).args_name for call in scope.keys.digests}
    try:  # now, and not days later when somebody approves it
        for value in saved, *(scope.values[name] for name in args & scope.values.keys()):
            thaw(Untrusted(value), worker.classes)
    except UnnamedClassError as error:
        raise SpeculationInvariantError(f"{scope.name} cannot be suspended: {error}") from None
    scope.keep(_SUSPENSION, saved)
    worker.state.suspend(scope, unit.branches.values())
    scope.save()
    worker.storage.hand_over()  # or it might later replace what another worker kept
    scope.record(events.Note(unit=scope.name, text=f"{scope.name} is suspended", origin=SUSPENDED))
    put_aside(scope)


def put_aside(scope: Scope) -> None:
    scope.running = False
    scope.release_if_idle()


def resume(worker: Worker, name: str) -> OpenUnit:
    scope = _take(worker, name)
    if (unit := scope.top) is None or not scope.suspended:
        raise SpeculationInvariantError(
            f"no unit {name} is suspended; guard.suspended() lists those that are"
        )
    try:
        unit.reach, unit.wanted_by_all, unit.results = scope.kept(_SUSPENSION)
    except (KeyError, UnnamedClassError) as error:
        cause = "it is not in the vault" if isinstance(error, KeyError) else error
        raise SpeculationInvariantError(f"{name} cannot be resumed: {cause}") from None
    scope.running = True
    return unit


def take_over(worker: Worker, scopes: list[Scope]) -> list[str]:
    """Carry on from where their last owners stopped. Returns the units that this aborts."""
    state, aborted = worker.state, []
    for scope in scopes:
        state.adopt(scope)
    for scope in scopes:
        if scope.top is None:  # it is a call of the trunk, or its lines were cut from the journal
            state.keep(scope, [], scope.trunk)
        elif scope.suspended:
            state.resume(scope)
        elif scope.undecided:
            scope.running = True
            _conclude(scope.top, [])
            aborted.append(scope.name)
        else:
            _clear_up(scope.top)
    state.confirm_restored(scopes)
    return aborted


def _take(worker: Worker, name: str) -> Scope:
    """Own an outermost unit that is neither merged nor running."""
    scope = worker.find(name)
    if scope.running and scope.undecided:
        raise UnitBusyError(_ALREADY_OPEN.format(name))
    if not scope.owned:
        if (entry := worker.storage.entry(name)).owner is None:
            _require_unmerged(name, entry.winners)
        scope.own()
        if scope.stop:
            take_over(worker, [scope])
    _require_unmerged(name, scope.winners)
    return scope


def _log_fork(
    scope: Scope, unit: str, parent: Branch, branches: list[str], reach: Iterable[str] | None
) -> None:
    scope.worker.state.mend(scope)
    for name, leak in scope.leaks.items():
        # The line that says it is restored has to name the branch that wrote it.
        if leak.writer and unit_name(leak.writer) == unit and leak.writer.name in branches:
            raise SpeculationInvariantError(
                f"{leak.writer.name} of {unit} cannot be run again until its write to {name} is "
                f"taken back: {leak.reason}"
            ) from leak.error
    line = events.Fork(
        unit=unit,
        branches=branches,
        parent=parent.name if parent.unit else None,
        parent_unit=unit_name(parent),
        reach=scope.worker.registry.safe_to_reach() if reach is None else sorted(reach),
        at=scope.worker.caller(),
    )
    scope.record(line)


def _conclude(unit: OpenUnit, winners: list[str]) -> None:
    """The line comes first: from then on, a crash cannot change who won."""
    unit.scope.record(events.Merge(unit=unit.name, winners=winners, at=unit.scope.worker.caller()))
    _clear_up(unit)


def _clear_up(unit: OpenUnit) -> None:
    """Bring the shared state into line with a merge."""
    scope, state = unit.scope, unit.scope.worker.state
    for branch in reversed([*unit.branches.values()]):
        if branch.won is None:
            state.roll_back(scope, branch)
    state.keep(scope, unit.winners or [], unit.parent)


def _why_not_again(
    causes: dict[str, Cause], rounds: list[list[str]], can_rederive: bool
) -> str | None:
    if not can_rederive:
        return "pass rederive=function to rollback_and_merge, or choose other winners"
    if any(name in causes and causes[name].clash for redone in rounds for name in redone):
        return "re-deriving did not help: read a resource before writing it, or keep one winner"
    if len(rounds) == MAX_ROUNDS:
        return f"others kept merging first, through {MAX_ROUNDS} rounds of re-deriving"
    return None


def _require_open(unit: OpenUnit) -> None:
    require_alive(unit.parent)
    _require_unmerged(unit.name, unit.winner_names)
    if unit.winners is not None:
        raise SpeculationInvariantError(
            f"{unit.name} has ended with no winner; fork it again to have another try"
        )


def _require_unmerged(unit: str, winners: list[str]) -> None:
    if winners:
        raise AlreadyMergedError(unit, winners)


def _require_one_request_each(scope: Scope, winners: set[Branch]) -> None:
    """What the winners have queued must agree, with each other and with all that will stand."""

    def will_win(branch: Branch) -> bool:
        return not is_lost_now(branch) and outermost(branch) in winners

    for intent_key, queue in scope.keys.queues.items():
        calls: list[Call] = [deferral for holder, deferral in queue.items() if will_win(holder)]
        if sent := scope.keys.standing(intent_key):
            held = any(will_win(attempt.branch) for attempt in sent.attempts)
            if held or not sent.first.declaration.safely_undone:
                calls.insert(0, sent.first)
        for call in calls[1:]:
            require_same_args(calls[0], call.branch, call.args)
