"""One scope: an outermost unit with all its nested units, or one call of the trunk.

Each scope has a graph of its own, built from its journal lines, so finished work takes no memory.

A worker owns a scope while it is working on it, and only the owner may add lines to it. When the
owner is done, it gives the scope up. If the owner dies or lets its lease run out, another worker
may take the scope over. The first then cannot write the line that must come before any call.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec import Struct

from specaudit.errors import BadLineError
from specaudit.graph import GraphBuilder
from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch, Call, Deferral, Fork, Result, Step, Undo
from specaudit.guard.effects import NO_POLICY
from specaudit.guard.errors import (
    BranchLostError,
    SpeculationInvariantError,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.keys import IntentKey, Keys, SentCall
from specaudit.guard.storage import NOBODY, Entry, FenceError
from specaudit.guard.values import Untrusted, scope_of_unit, thaw
from specaudit.journal import events

if TYPE_CHECKING:
    from specaudit.guard.state import Leak, Resource
    from specaudit.guard.worker import Worker

Wishes = frozenset[str | tuple[str, str]]  # effects, and (effect, intent) pairs
SUSPENDED = "suspended"  # the `origin` of the note by which a unit begins to wait
_CALLS = (events.Effect, events.Defer)
_USES_DECLARATIONS = (*_CALLS, events.Fork)


class OpenUnit(Struct, eq=False):
    """A unit, from a fork to the merge that decides it."""

    scope: Scope
    name: str
    parent: Branch
    branches: dict[str, Branch] = {}  # not rolled back
    lines: list[tuple[int, events.Event]] = []  # that bear on state
    winners: list[Branch] | None = None
    reach: frozenset[str] | None = None
    wanted_by_all: Wishes = frozenset()
    rederiving: bool = False
    results: dict[str, Any] = {}  # of its branches, when it was suspended

    @property
    def winner_names(self) -> list[str]:
        return [branch.name for branch in self.winners or ()]

    @property
    def open(self) -> bool:
        return self.winners is None and not is_lost_now(self.parent)

    @property
    def outermost(self) -> bool:
        return self.parent.unit is None


class Scope:
    """The graph, the keys, the units and the stored values of one scope.

    `_add` is the only way in for a line, whether it was just written or is being read back. A
    worker that takes a scope over therefore knows exactly what the worker that wrote it knew.
    """

    def __init__(self, worker: Worker, name: str) -> None:
        self.worker, self.name = worker, name
        self.title = scope_of_unit(name)
        # What its lines say.
        self.builder = GraphBuilder(NO_POLICY)
        self.builder.catalogue.update(worker.registry.catalogue)  # saves working out a fork's reach
        self.trunk = self.builder.graph.trunk
        self.keys = Keys(self.title)
        self.units: dict[str, OpenUnit] = {}  # the latest of each name
        self.top: OpenUnit | None = None  # the outermost unit, at its latest fork
        self.undecided = False
        self.suspended = False  # it was put aside, and no branch has done anything since
        self.stop = 0  # past the position of its last line
        self._open_under: dict[Branch, dict[str, OpenUnit]] = {}
        # What this worker is doing with it.
        self.owned = False
        self.taken_over = False  # by another, after which this object is never used again
        self.running = False  # a `Unit` in this process is to decide it
        self.users = 0  # the calls and payments under way
        self.due = True  # it may owe something that no caller has been told of
        self.pauses: dict[IntentKey, tuple[float, Exception]] = {}  # a service's Retry-After
        self.resources: dict[str, Resource] = {}  # of the shared state, that it uses
        self.leaks: dict[str, Leak] = {}  # those that could not be put back
        self.values: dict[bytes, bytes] = {}  # args and results, pickled
        self._unsaved: set[bytes] = set()  # those that the vault has yet to get

    @property
    def winners(self) -> list[str]:
        return self.top.winner_names if self.top else []

    def unit_of(self, branch: Branch) -> OpenUnit:
        assert branch.unit is not None
        return self.units[branch.unit.name]

    def open_under(self, branch: Branch) -> list[OpenUnit]:
        """The undecided units that a branch, or a nested winner of its, has forked."""
        return list(self._open_under.get(branch, {}).values())

    def is_latest(self, branch: Branch) -> bool:
        """Whether a line with its name would still mean it."""
        return self.builder.actor(unit_name(branch), branch.name) is branch

    def owed(self) -> list[SentCall | Deferral]:
        """The calls to undo, settle or send. There are none while any branch may yet ask."""
        return self.keys.owed() if self.keys.may_owe and not self.undecided else []

    def record(self, line: events.Event, *, sync: bool = True) -> Any:
        """Write a line, together with the values that were kept for it, and return its step."""
        self.require_owned()
        worker, storage = self.worker, self.worker.storage
        while True:
            if worker.registry.undeclared and isinstance(line, _USES_DECLARATIONS):
                worker.declare()
            try:
                storage.require(self.name, worker.registry.changed_at)
                return self._add(worker.append(line, self.name, sync=sync), line)
            except FenceError:  # either the scope was taken over, or an effect was declared
                if storage.entry(self.name).owner != storage.worker:
                    storage.rollback()
                    self.lose()
                    raise TakenOverError(self.title) from None
                worker.catch_up()

    def record_by(self, branch: Branch, line: events.Event, *, sync: bool = True) -> Any:
        """As `record`, for what a branch did at the present line of the user's code."""
        line.unit, line.branch, line.at = unit_name(branch), branch.name, self.worker.caller()
        return self.record(line, sync=sync)

    def keep(self, name: bytes, value: bytes, *, now: bool = True) -> None:
        """Keep a value while the scope is unfinished: in the vault now, or else from `save` on."""
        self.require_owned()
        if self.values.get(name) != value:
            self._unsaved.add(name)
        self.values[name] = value
        if now and name in self._unsaved:
            self._unsaved.remove(name)
            self.worker.storage.keep(self.name, {name: value})

    def save(self) -> None:
        if self._unsaved:
            self.worker.storage.keep(self.name, {name: self.values[name] for name in self._unsaved})
            self._unsaved.clear()

    def kept(self, name: bytes) -> Any:
        """A copy of a value that was kept."""
        return thaw(self.values[name], self.worker.classes)

    def own(self) -> None:
        """Become the owner and bring the scope up to date, or raise `UnitBusyError`.

        If the step does not go on to use the scope, it is given up again as the step ends.
        """
        if self.taken_over:
            raise TakenOverError(self.title)
        if self.owned:
            return
        worker, storage = self.worker, self.worker.storage
        if (twin := worker.scopes.get(self.name)) and twin.owned:
            raise UnitBusyError(f"{self.title} is in use")
        entry = storage.claim(self.name, previous=NOBODY)
        if entry.owner != storage.worker:
            self._take_from_dead(str(entry.owner))
        self.owned, worker.scopes[self.name] = True, self
        worker.claimed.append(self)
        self.read_back(entry, given_up=entry.owner == storage.worker)

    def require_owned(self) -> None:
        if self.taken_over:
            raise TakenOverError(self.title)
        if not (self.owned and (self.running or not self.undecided)):
            raise SpeculationInvariantError(
                f"{self.title} was suspended; open it with guard.resume({self.title!r})"
            )

    def release_if_idle(self) -> None:
        """Give the scope up, unless this worker is at work on it or alone knows of its writes."""
        busy = self.users or (self.running and self.undecided) or self.resources or self.leaks
        if busy or not self.owned:
            return
        self.owned = self.running = False
        owes = bool(self.owed())
        if not owes:  # a scope with a debt stays in memory, for its results and its pauses
            del self.worker.scopes[self.name]
            self.values.clear()
            self._unsaved.clear()
        finished = not (owes or self.undecided)
        self.worker.storage.give_up(
            self.name, self.stop, self.winners, finished=finished, suspended=self.suspended
        )

    def lose(self) -> None:
        self.owned, self.taken_over = False, True
        del self.worker.scopes[self.name]

    def read_back(self, entry: Entry, *, given_up: bool) -> None:
        """Add the lines and values that other workers, or earlier runs, have written."""
        if given_up and entry.stop == self.stop:
            return
        storage = self.worker.storage
        lines = list(storage.lines(self.name, entry.spans))
        self.worker.read_declarations()
        for position, line in lines:
            try:
                if position >= self.stop:
                    self._add(position, line)
            except (BadLineError, KeyError) as error:
                cause = f"no guard would have written it ({error})"
                raise storage.damage(position, cause) from None
        for name, value in storage.kept(self.name).items():
            if self.values.get(name) != value:
                self.values[name] = Untrusted(value)

    def _take_from_dead(self, owner: str) -> None:
        worker, storage, name = self.worker, self.worker.storage, self.name
        if storage.is_alive(owner):
            raise UnitBusyError(f"another worker is running {self.title}")
        if worker.state.is_beyond_reach(name):
            raise UnitBusyError(f"only a guard with the shared state can take over {self.title}")
        if storage.claim(name, previous=owner).owner != storage.worker:
            raise UnitBusyError(f"another worker is taking over {self.title}")
        # `check` goes by these words to tell that two journals ran one unit.
        note = f"worker {storage.worker} takes over {name} from worker {owner}"
        worker.append(events.Note(text=note), sync=False)

    def _add(self, position: int, line: events.Event) -> Step:
        builder, keys = self.builder, self.keys
        if isinstance(line, _CALLS):
            builder.catalogue[line.effect] = self.worker.registry.as_of(line.effect, position)
        step = builder.add(position, line)
        assert step is not None
        self.stop = position + 1
        if isinstance(step, Result):
            if step.of in keys.sent_calls:  # a pure call is not
                keys.update(step.of, line)
        elif isinstance(line, events.Note):
            self.suspended |= line.origin == SUSPENDED
        else:
            self.suspended = False
            if isinstance(step, Call) and isinstance(line, _CALLS):
                keys.add_call(step, line)
            elif isinstance(step, Undo):
                keys.add_undo(step, line)
            else:
                self._add_to_units(line, step)
        return step

    def _add_to_units(self, line: events.Event, step: Step) -> None:
        """Take in a fork, a merge, a rollback, a read or a write."""
        if isinstance(step, Fork):
            self._join(step).lines.append((step.position, line))
        elif isinstance(line, events.Merge):
            unit = self.units[line.unit]
            unit.winners = [unit.branches[name] for name in line.winners]
            unit.lines.clear()
            del self._open_under[anchor(unit.parent)][unit.name]
            self.undecided &= not unit.outermost
        elif isinstance(line, events.Rollback):
            if step.branch.rollback is not step:
                return  # it only adds what has since been restored
            self.unit_of(step.branch).branches.pop(line.branch, None)
        for branch in ancestry(step.branch):
            if (unit := self.unit_of(branch)).winners is None:
                unit.lines.append((step.position, line))

    def _join(self, fork: Fork) -> OpenUnit:
        name = fork.unit.name
        if (unit := self.units.get(name)) is None or not unit.open:
            unit = self.units[name] = OpenUnit(self, name, fork.branch)
            self._open_under.setdefault(anchor(fork.branch), {})[name] = unit
        if unit.outermost:
            self.top, self.undecided, self.due = unit, True, True
        unit.branches.update((branch.name, branch) for branch in fork.branches)
        return unit


Actor = tuple[Scope, Branch] | None  # None is the trunk


def ancestry(branch: Branch) -> Iterator[Branch]:
    """The branch and those above it, innermost first, short of the trunk."""
    while branch.parent is not None:
        yield branch
        branch = branch.parent


def anchor(branch: Branch) -> Branch:
    """The branch whose fate it shares: a nested winner's work is its parent's."""
    while branch.won is not None and branch.parent is not None:
        branch = branch.parent
    return branch


def outermost(branch: Branch) -> Branch:
    *_, top = ancestry(branch)
    return top


def unit_name(branch: Branch) -> str | None:
    return branch.unit.name if branch.unit else None


def signature(branch: Branch) -> dict[str, Any]:
    """The fields that say who made a line."""
    return {"unit": branch.unit.name, "branch": branch.name} if branch.unit else {}


def require_alive(branch: Branch) -> None:
    if is_lost_now(branch):
        fate = "has lost" if branch.own_loss else "was lost with the branch that forked it"
        raise BranchLostError(
            f"{who(branch)} of {unit_name(branch)} {fate}, and can do nothing more"
        )


def in_doubt(actor: Actor) -> Actor:
    """The actor if it may still lose. A branch that has won for good acts as the trunk does."""
    if actor is None:
        return None
    require_alive(actor[1])
    return actor if actor[1].in_doubt() else None
