"""The nodes of the speculation graph, in the words of docs/journal.md.

Every line that acts becomes one `Step`. Nodes compare by identity. Fields under "closing" hold
only after `GraphBuilder.close`. A step that no other node points to is in no cycle, so the garbage
collector need not track it (`gc=False`).
"""

from __future__ import annotations

import sys
from bisect import bisect_left
from collections.abc import Callable
from functools import lru_cache
from operator import attrgetter
from typing import Any, ClassVar, Literal, NamedTuple, TypeVar, cast

from msgspec import Struct, field

from specaudit.graph.declarations import Declaration
from specaudit.graph.metadata import Metadata, PackedMetadata
from specaudit.journal.events import Cause, Outcome, Time

NEVER = sys.maxsize  # the position of what has not happened
position_of = attrgetter("position")
Answer = TypeVar("Answer")

# A unit's name, a stated scope, or (unit, branch) for an effect that is once per branch.
Scope = str | tuple[str, str] | None


# One copy of a name that many lines repeat. Unlike `sys.intern`, it forgets those used once.
shared: Callable[[str], str] = lru_cache(maxsize=4096)(str)


def name_index() -> dict[Any, Any]:
    """An empty dict for millions of names.

    CPython keeps no hashes in a dict that has had only text for keys, and fetches each from its
    string, which in a large graph is a cache miss. One key of another type changes that for good.
    """
    index = {None: None}
    del index[None]
    return index


class Unit(Struct, eq=False):
    """Branches that compete for one merge."""

    name: str
    parent: Branch
    scope: str
    branches: dict[str, Branch]  # the latest of each name
    contenders: list[Branch] | None = None  # forked since the last merge
    last_merge: Merge | None = None


class Branch(Struct, eq=False):
    """One line of work. The trunk has no unit, fork or parent."""

    name: str
    unit: Unit | None
    fork: Fork | None
    parent: Branch | None
    packed: PackedMetadata  # of the whole history
    # The nearest of it and its ancestors that is speculative and not known to have won.
    undecided_ancestor: Branch | None = None
    won: Merge | None = None
    own_loss: Step | None = None  # the merge, rollback or replayed fork by which it itself lost
    rollback: Rollback | None = None  # its first
    to_undo: list[Write | Branch] | None = None  # what a rollback would take back

    # closing
    lost: bool = False
    survivor: bool = True
    settled_at: int = 0  # when it and all its ancestors had won
    first_lost_ancestor: Branch | None = None  # of it and its ancestors, the first to lose

    @property
    def lost_at(self) -> Step | None:
        """The line by which it became lost."""
        return None if self.first_lost_ancestor is None else self.first_lost_ancestor.own_loss

    @property
    def fate(self) -> str:
        return "lost" if self.lost else "survivor" if self.survivor else "undecided"

    @property
    def decided_at(self) -> int:
        """When it itself won or lost."""
        decision = self.won or self.own_loss
        return NEVER if decision is None else decision.position

    def in_doubt(self) -> bool:
        """Whether a line of this branch, made now, is speculative."""
        doubt = self.undecided_ancestor
        if doubt is None or doubt.won is None:
            return doubt is not None
        passed = [self]
        while doubt is not None and doubt.won is not None:
            passed.append(doubt)
            doubt = doubt.parent and doubt.parent.undecided_ancestor
        for branch in passed:  # a win is for good, so no later call walks this way again
            branch.undecided_ancestor = doubt
        return doubt is not None


class Step(Struct, eq=False):
    """A line of the journal."""

    position: int
    branch: Branch  # who acted

    @property
    def metadata(self) -> Metadata:
        return self.branch.packed[self.position]

    @property
    def ts(self) -> Time | None:
        return self.metadata.ts

    @property
    def at(self) -> str | None:
        return self.metadata.at

    @property
    def origin(self) -> str | None:
        return self.metadata.origin

    @property
    def call(self) -> Call | None:
        """The call that it makes, undoes or settles."""
        return None


class Fork(Step):
    unit: Unit
    speculative: bool
    under_doubt: bool  # the parent was speculative at this line
    reach: tuple[Declaration, ...] | None
    checkpoint: str | None
    branches: list[Branch]
    depth: int  # 1 for a fork of the trunk
    jump: Branch  # a far ancestor, for `graph.ancestry`


class Merge(Step):
    unit: Unit
    winners: tuple[Branch, ...]


class Rollback(Step):
    restored: dict[str, str | None] | None


class Note(Step, gc=False):
    text: str | None


class Call(Step):
    """An effect that was sent or queued."""

    unit: Unit | None  # that the line names, else its branch's
    declaration: Declaration
    args: bytes | None  # canonical JSON
    intent: Intent

    @property
    def label(self) -> str | None:
        """The line's `intent` field."""
        return self.intent.label

    @property
    def call(self) -> Call:
        return self


class Deferral(Call):
    pass


class Attempt(Call):
    speculative: bool
    key: str | None
    id: str | None
    outcome: Outcome
    receipt: str | None
    ok_at: int  # the first line that showed it to be ok
    key_time: Time | None  # its `ts`, kept at hand where the age of its key may matter

    # closing
    application: Application | None = None  # that it joined or, having failed, would have
    previous: Attempt | None = None  # of that application


class Undo(Step):
    """A `compensate` line."""

    attempt: Attempt
    compensator: Declaration | None
    manual: bool
    key: str | None
    id: str | None
    outcome: Outcome
    receipt: str | None

    # closing
    repeats: Undo | None = None  # an earlier undo with its key, for which the service dropped it

    @property
    def call(self) -> Attempt:
        return self.attempt

    @property
    def idempotent(self) -> bool:
        return self.manual or (self.compensator is not None and self.compensator.idempotent)

    @property
    def fenced(self) -> bool:
        return self.manual or (self.compensator is not None and self.compensator.fenced)

    @property
    def keyless(self) -> bool:
        return not self.manual and self.compensator is not None and self.compensator.keyless

    def undoes(self, application: Application) -> bool:
        if self.outcome != "ok" or self.repeats is not None:
            return False
        return self.position > application.landed_at or self.fenced


class Result(Step, gc=False):
    of: Attempt | Undo
    outcome: Outcome
    receipt: str | None

    @property
    def call(self) -> Call:
        return self.of.call


class Intent(Struct, eq=False):
    """One thing that was meant to happen once."""

    scope: Scope
    label: str | None  # its lines' `intent` field
    calls: list[Call]
    key: str | None = None  # the first that it was sent under
    rekeyed: bool = False  # it was sent under another too

    # closing
    applications: list[Application] | None = None
    fulfilled: Application | None = None  # its first standing application that a kept branch holds


class Application(Struct, eq=False):
    """One thing that the service really did. Made by the closing step."""

    first: Attempt
    last: Attempt
    receipt: str | None = None
    confirmed: bool = False  # an attempt ended ok
    landed_at: int = NEVER
    keeper: Attempt | None = None  # an attempt by which a kept branch, at best a survivor, holds it
    undos: list[Undo] | None = None  # all that hit it, whatever their outcome
    undone_by: Undo | None = None

    @property
    def attempts(self) -> list[Attempt]:
        """In order, with the failed ones that would have joined."""
        attempts = [self.last]
        while (previous := attempts[-1].previous) is not None:
            attempts.append(previous)
        return attempts[::-1]

    @property
    def undone_at(self) -> int:
        return NEVER if self.undone_by is None else self.undone_by.position


class Write(Step):
    resource: Resource
    version: str | None
    below: Write | None  # what the resource falls back to when this vanishes
    vanished: bool = False


class Read(Step):
    """A read by name."""

    resource: Resource
    version: str | None
    source: Write | None


class Listing(Step, gc=False):
    """A read of everything under a folder."""

    name: str


class Change(Struct, eq=False):
    """A rollback made one write vanish, or brought it back."""

    position: int
    rollback: Rollback
    write: Write
    vanished: bool
    held: Write | None  # by the resource afterwards


class Resource(Struct, eq=False):
    """A name for state that branches share."""

    name: str
    writes: list[Write]
    reads: list[Read]
    held: Write | None = None
    initial: str | None = None  # the last version that a read saw before any write
    changes: list[Change] | None = None

    def held_before(self, position: int) -> Write | None:
        """The write that it held just before a line."""
        index = bisect_left(self.writes, position, key=position_of)
        write = self.writes[index - 1] if index else None
        if write and self.changes:
            index = bisect_left(self.changes, position, key=position_of)
            if index and self.changes[index - 1].position > write.position:
                return self.changes[index - 1].held
        return write

    def kept_writes(self) -> list[Write]:
        return [write for write in self.writes if not write.branch.lost]


class Row(Step):
    """A row of a service's ledger. It comes after every line, and counts as the trunk's."""

    FIRST_POSITION: ClassVar[int] = 1 << 48

    file: str
    line: int
    effect: str
    receipt: str | None
    key: str | None
    status: str | None
    time: float | None

    @property
    def metadata(self) -> Metadata:
        return Metadata(ts=self.time)


DifferenceKind = Literal["extra", "missing", "applied", "unlogged"]


class Difference(NamedTuple):
    """One disagreement between a ledger and the journal."""

    kind: DifferenceKind
    effect: str
    sent: Attempt | Undo | None
    row: Row | None
    twin: Row | None  # beside an extra row, the one that the call accounts for
    certain: bool


class Graph(Struct, eq=False):
    """One history. Every list is in the order of the journal."""

    trunk: Branch
    steps: list[Step] = []
    units: dict[str, Unit] = field(default_factory=name_index)
    forks: list[Fork] = []
    merges: list[Merge] = []
    rollbacks: list[Rollback] = []
    # Pure effects are in `steps` and `pure_calls` alone: no rule looks at them.
    pure_calls: list[Attempt] = []
    attempts: list[Attempt] = []
    deferrals: list[Deferral] = []
    undos: list[Undo] = []
    intents: list[Intent] = []
    resources: dict[str, Resource] = field(default_factory=name_index)
    foreign_reads: list[Read] = []  # by name, of what another branch wrote
    listings: list[Listing] = []
    # What few lines have, kept here so that the other steps need no room for it.
    causes: dict[Step, Cause] = {}
    empty_keys: list[Attempt | Undo] = []
    false_failures: list[tuple[Step, Result]] = []  # a line that said `failed`, and a later `ok`
    repeats: dict[Intent, Intent] = {}  # equal calls that may not be meant, each to the first
    live: float | None = None  # for a slice: the longest pause of any work, in seconds
    names_the_unseen: bool = False  # a line names something that no earlier line made
    earlier_units: set[Unit] = set()  # of a slice: those that began before it
    rows: list[Row] = []  # of ledgers, as far as they show anything; the last of `steps`
    settled_by: dict[Step, Row] = {}  # calls whose outcome a row changed
    differences: list[Difference] = []
    preamble: int = 0  # how many headers and declarations there were
    sources: dict[str, None] = {}  # as ordered sets
    blind_spots: dict[str, None] = {}

    # closing
    applications: list[Application] = []
    answers: dict[object, Any] = {}

    @property
    def lines(self) -> list[Step]:
        """The steps that are lines of the history."""
        ends_in_rows = self.steps and isinstance(self.steps[-1], Row)
        return self.steps[: -len(self.rows)] if ends_in_rows else self.steps

    @property
    def sent(self) -> list[Attempt | Undo]:
        """All that went to a service, in no one order."""
        return [*self.attempts, *self.pure_calls, *self.undos]

    def ask(self, question: Callable[[Graph], Answer]) -> Answer:
        """The answer to a question that several rules share, worked out once per closing."""
        if question not in self.answers:
            self.answers[question] = question(self)
        return cast(Answer, self.answers[question])


def differ(one: object, other: object) -> bool:
    """Two values differ only where both are given."""
    return one != other and one is not None and other is not None


def same(one: object, other: object) -> bool:
    """Two values are the same only where both are given."""
    return one == other and one is not None
