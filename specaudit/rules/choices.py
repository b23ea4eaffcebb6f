"""Which choices were open at each line, and what it would have taken to make them otherwise."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property
from operator import attrgetter

from msgspec import Struct

from specaudit.graph.ancestry import descends, sides_of
from specaudit.graph.model import (
    Branch,
    Call,
    Fork,
    Graph,
    Listing,
    Merge,
    Note,
    Read,
    Step,
    Unit,
    Write,
    position_of,
)

MOST_NAMED = 3  # winners that one finding names

Winners = tuple[Branch, ...]  # who would have had to win, outermost first


class OpenChoice(Struct, eq=False):
    """The speculative branches that one merge chose among, in the order they were decided."""

    candidates: list[Branch]
    decided_at: list[int]
    last_fork: int

    def size_at(self, position: int) -> int:
        return len(self.candidates) - bisect_right(self.decided_at, position)

    def other_than(self, taken: Iterable[Branch]) -> Branch:
        """The candidate that stayed in longest, of those not given."""
        excluded = set(taken)
        return next(b for b in reversed(self.candidates) if b not in excluded)


class Choices:
    """A branch that a replay replaced is no candidate: its name stands for the new one."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self.of: dict[Branch, OpenChoice] = {}
        self._open_until: dict[Branch, int] = {}  # while it and a rival were both undecided
        for candidates in _rounds(graph):
            candidates.sort(key=attrgetter("decided_at"))
            last_fork = max(branch.fork.position for branch in candidates if branch.fork)
            choice = OpenChoice(candidates, [b.decided_at for b in candidates], last_fork)
            runner_up = choice.decided_at[-2] if len(candidates) > 1 else 0
            for branch, decided_at in zip(candidates, choice.decided_at, strict=True):
                self.of[branch] = choice
                self._open_until[branch] = min(decided_at, runner_up)
        self._shortcuts: dict[Branch, Branch | None] = {}
        self._asked_at = 0
        self._revivals: dict[Branch, Winners | None] = {}

    def is_open(self, branch: Branch, position: int) -> bool:
        return self._open_until.get(branch, 0) > position

    def pivot(self, branch: Branch | None, position: int) -> Branch | None:
        """The nearest of it and its ancestors that a choice could still lose, or that was lost.

        Quick as long as positions rise.
        """
        if position < self._asked_at:
            self._shortcuts.clear()
        self._asked_at = position
        passed = []
        while branch is not None and branch.own_loss is None and not self.is_open(branch, position):
            passed.append(branch)
            branch = self._shortcuts.get(branch, branch.parent)
        self._shortcuts.update(dict.fromkeys(passed, branch))
        return branch

    def to_keep(self, step: Step) -> Winners | None:
        """What it would take to keep the branch that made a step; None if no choice could."""
        branch = step.branch
        if branch.lost_at is None:
            return ()
        if branch.lost_at.position < step.position:
            return None
        lost = []
        while branch.lost and branch not in self._revivals and branch.parent is not None:
            lost.append(branch)
            branch = branch.parent
        winners = self._revivals.get(branch, ())
        for branch in reversed(lost):
            if winners is not None and branch.own_loss is not None:
                could_win = branch in self.of and branch.won is None
                winners = (*winners, branch)[:MOST_NAMED] if could_win else None
            self._revivals[branch] = winners
        return winners

    def to_part(self, step: Step, other: Branch) -> Winners | None:
        """What it would take, as of a step, to keep its branch and lose another."""
        pivot = self.pivot(other, step.position)
        if pivot is None or descends(step.branch, pivot):
            return None
        winners = self.to_keep(step)
        if winners is None or pivot.own_loss is not None:
            return winners
        sides = sides_of(step.branch, pivot)
        if sides is not None and self.are_rivals(sides[0], pivot):
            return winners if sides[0] in winners else (*winners, sides[0])
        return (*winners, self.of[pivot].other_than([pivot]))

    def was_replaced(self, loser: Branch) -> bool:
        """Whether it was rolled back, and its unit forked again before the merge."""
        return loser.rollback is not None and loser.rollback.position < self.of[loser].last_fork

    def are_rivals(self, one: Branch, other: Branch) -> bool:
        return one in self.of and self.of[one] is self.of.get(other)

    def worked_after(self, position: int, loser: Branch, *, alone: bool = False) -> bool:
        """Whether a loser or a rival still worked after a line, which was then no clean-up."""
        work = self._work.get(loser if alone else self.of.get(loser), [])
        index = bisect_left(work, position + 1)
        return (
            index < len(work) and loser.lost_at is not None and work[index] < loser.lost_at.position
        )

    @cached_property
    def _work(self) -> dict[Branch | OpenChoice | None, list[int]]:
        work: dict[Branch | OpenChoice | None, list[int]] = defaultdict(list)
        for step in self._graph.steps:
            if isinstance(step, _WORK) and step.branch in self.of:
                work[step.branch].append(step.position)
                work[self.of[step.branch]].append(step.position)
        return work


_WORK = (Call, Write, Read, Listing, Note, Fork)


def _rounds(graph: Graph) -> Iterator[list[Branch]]:
    waiting: dict[Unit, dict[str, Branch]] = defaultdict(dict)
    steps: list[Fork | Merge] = [*graph.forks, *graph.merges]
    for step in sorted(steps, key=position_of):
        if isinstance(step, Merge):
            if waiting.get(step.unit):
                yield list(waiting.pop(step.unit).values())
        elif step.speculative:
            waiting[step.unit].update({branch.name: branch for branch in step.branches})
    yield from (list(named.values()) for named in waiting.values() if named)
