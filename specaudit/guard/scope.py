"""What the guard knows of one scope: an outermost unit with all its nested units, or a trunk call.

Each scope has a graph of its own, built from its journal lines, so finished work takes no memory.
"""

from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

import msgspec

from specaudit.graph import GraphBuilder
from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Attempt, Branch, Call, Deferral, Fork, Result, Step, Undo
from specaudit.guard.effects import NO_POLICY, Registry
from specaudit.guard.errors import BranchLostError
from specaudit.guard.keys import IntentKey, Keys
from specaudit.journal import events

TRUNK = "(trunk)"  # the `scope` of the trunk's calls
NESTING = " > "  # between the parts of a nested unit's name
SUSPENDED = "suspended"  # the `origin` of the note by which a unit begins to wait
_encode = msgspec.json.Encoder().encode
_CALLS = (events.Effect, events.Defer)
_BEARS_ON_STATE = (events.Fork, events.Merge, events.Rollback, events.Read, events.Write)


def scope_of_unit(unit: str) -> str:
    return unit.partition(NESTING)[0]


def scope_of_trunk_call(effect: str, intent: str) -> str:
    return NESTING.join([TRUNK, _encode([effect, intent]).decode()])


def scope_of_line(event: events.Event, scopes_by_id: dict[str | None, str]) -> str | None:
    """The scope that a line belongs to, if any. The dictionary remembers the lines before it."""
    if event.unit is not None:
        scope = scope_of_unit(event.unit)
    elif isinstance(event, events.Effect) and event.scope == TRUNK:
        scope = scope_of_trunk_call(event.effect, str(event.intent))
    elif isinstance(event, events.Result | events.Compensate) and event.of in scopes_by_id:
        scope = scopes_by_id[event.of]
    else:
        return None
    if isinstance(event, events.Effect | events.Compensate):
        scopes_by_id[event.id] = scope
    return scope


def payload_name(intent_key: IntentKey, digest: object) -> bytes:
    """What the vault files a call's args under."""
    return _encode([intent_key, digest])


@dataclass(eq=False)
class OpenUnit:
    """A unit, from a fork to the merge that decides it."""

    name: str
    parent: Branch
    branches: dict[str, Branch] = field(default_factory=dict)  # not rolled back
    lines: list[tuple[int, events.Event]] = field(default_factory=list)  # that bear on state
    winners: list[Branch] | None = None
    reach: frozenset[str] | None = None
    wanted_by_all: frozenset[str | tuple[str, str]] = frozenset()
    rederiving: bool = False
    results: dict[str, Any] = field(default_factory=dict)  # of its branches, when it was suspended

    @property
    def winner_names(self) -> list[str]:
        return [branch.name for branch in self.winners or ()]

    @property
    def open(self) -> bool:
        return self.winners is None and not is_lost_now(self.parent)


class InFlight(msgspec.Struct, eq=False):
    """The right to make the one call, for an intent, that may be in flight."""

    owner: object = None  # see `steps.whereabouts`; None until it is taken
    released: Future[None] | None = None  # made by the first to wait


class ScopeState:
    """The graph, the keys and the open units of one scope.

    `add` is the only way in for a line, whether it was just written or is being read back. A guard
    that recovers a scope therefore knows exactly what the guard that wrote it knew.
    """

    def __init__(self, name: str, registry: Registry) -> None:
        self.name = name
        self.title = scope_of_unit(name)
        self.builder = GraphBuilder(NO_POLICY)
        self.builder.catalogue.update(registry.catalogue)  # saves a fork's reach being worked out
        self.trunk = self.builder.graph.trunk
        self.keys = Keys(self.title)
        self.units: dict[str, OpenUnit] = {}  # the latest of each name
        self.in_flight: dict[object, InFlight] = {}
        self.payloads: dict[bytes, bytes] = {}
        self.unsaved: set[bytes] = set()  # the payloads that the vault has yet to get
        self.args_of: dict[Call, object] = {}  # as the journal has them
        self.stop = 0  # past the position of its last line
        self.top: OpenUnit | None = None  # the outermost unit, at its latest fork
        self.undecided = False
        self.owned = False  # by this worker
        self.taken_over = False  # by another, after which this object is never used again
        self.running = False  # a `Unit` in this process is to decide it
        self.suspended = False  # it was put aside, and no branch has done anything since
        self.users = 0  # the calls and payments under way
        self.pauses: dict[object, tuple[float, Exception]] = {}  # until when a service wants no try
        self.may_owe = False  # false where the plan is known to be empty, without asking it
        self.reported = False  # the caller has been told what it owes
        self._registry = registry
        self._declared_at: dict[str, int] = {}  # where each effect was last looked up
        self._open_under: dict[Branch, dict[str, OpenUnit]] = {}

    @property
    def unit(self) -> str | None:
        return None if self.top is None else self.name

    @property
    def winners(self) -> list[str]:
        return self.top.winner_names if self.top else []

    def unit_of(self, branch: Branch) -> OpenUnit:
        return self.units[str(unit_name(branch))]

    def open_under(self, branch: Branch) -> list[OpenUnit]:
        """The undecided units that a branch, or a nested winner of its, has forked."""
        return list(self._open_under.get(branch, {}).values())

    def is_latest(self, branch: Branch) -> bool:
        """Whether a line with its name would still mean it."""
        return self.builder.actor(unit_name(branch), branch.name) is branch

    def add(self, position: int, event: events.Event) -> Step:
        """Take in a line of the journal, as it is written or when it is read back."""
        if isinstance(event, _CALLS):
            self._declare(event.effect, position)
        step = self.builder.add(position, event)
        assert step is not None
        self.stop = position + 1
        if isinstance(step, Result):
            if step.of in self.args_of or isinstance(step.of, Undo):
                self.keys.update(step.of)
        elif isinstance(event, events.Note):
            self.suspended |= event.origin == SUSPENDED
        else:
            self.suspended = False
            self._add_act(position, event, step)
        return step

    def _add_act(self, position: int, event: events.Event, step: Step) -> None:
        if isinstance(step, Call) and isinstance(event, _CALLS):
            self._add_call(step, event.args)
        elif isinstance(step, Undo):
            self.keys.update(step)
        elif isinstance(event, _BEARS_ON_STATE):
            self._add_to_units(position, event, step)
            self.top = self.units.get(self.name)
            self.undecided = self.top is not None and self.top.winners is None

    def _declare(self, effect: str, position: int) -> None:
        if self._declared_at.get(effect, 0) > self._registry.changed_at:
            return
        self._declared_at[effect] = position
        declaration = self.builder.catalogue[effect] = self._registry.declared_before(
            effect, position
        )
        if declaration.undo is not None:
            self.builder.catalogue[declaration.undo.name] = declaration.undo

    def _add_call(self, call: Call, args: object) -> None:
        if call.declaration.pure:
            return
        self.args_of[call] = args
        if isinstance(call, Attempt):
            self.keys.add_attempt(call)
        elif isinstance(call, Deferral):
            self.keys.add_deferral(call)

    def _add_to_units(self, position: int, event: events.Event, step: Step) -> None:
        if isinstance(step, Fork):
            self._join(step).lines.append((position, event))
        elif isinstance(event, events.Merge):
            open_unit = self.units[event.unit]
            open_unit.winners = [open_unit.branches[name] for name in event.winners]
            self._open_under[anchor(open_unit.parent)].pop(open_unit.name)
            open_unit.lines.clear()
        elif isinstance(event, events.Rollback):
            if step.branch.rollback is not step:
                return  # it only adds what has since been restored
            self.unit_of(step.branch).branches.pop(event.branch, None)
        for branch in ancestry(step.branch):
            if (open_unit := self.unit_of(branch)).winners is None:
                open_unit.lines.append((position, event))

    def _join(self, fork: Fork) -> OpenUnit:
        name = fork.unit.name
        open_unit = self.units.get(name)
        if open_unit is None or not open_unit.open:
            open_unit = self.units[name] = OpenUnit(name, fork.branch)
            self._open_under.setdefault(anchor(fork.branch), {})[name] = open_unit
        open_unit.branches.update((branch.name, branch) for branch in fork.branches)
        self.may_owe, self.reported = True, False
        return open_unit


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
    return {"unit": unit_name(branch), "branch": branch.name if branch.unit else None}


def require_alive(branch: Branch) -> None:
    if is_lost_now(branch):
        fate = "has lost" if branch.own_loss else "was lost with the branch that forked it"
        raise BranchLostError(
            f"{who(branch)} of {unit_name(branch)} {fate}, and can do nothing more"
        )
