"""A history stopped just before a unit is decided, and decided another way."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress

from specaudit.config import Policy
from specaudit.errors import BadLineError, UsageError
from specaudit.graph import Graph, GraphBuilder
from specaudit.graph.lineage import Lineage
from specaudit.graph.model import NEVER, Branch, Fork, Merge, Rollback, Step, Unit
from specaudit.journal import events
from specaudit.journal.history import FilteredHistory, History

Choice = Mapping[str, Sequence[str]]  # the winners, by unit

_LINEAGE = {events.Fork, events.Merge, events.Rollback}
# Undos and results are not work: they may well be the clean-up that a decision set off.
_WORK = {events.Effect, events.Defer, events.Write, events.Read, events.Note}


class Timeline:
    """When one unit's branches worked, and when they were decided."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self._side: dict[Branch, Branch] = {}  # the unit's branch that each branch lies under
        self._last_fork = 0
        self._work: list[int] = []
        self._merges: list[int] = []
        self._rollbacks: list[int] = []

    def record(self, step: Step) -> None:
        """Take note of a fork, merge or rollback anywhere in the history."""
        if isinstance(step, Fork) and step.unit is self.unit:
            self._side.update((branch, branch) for branch in step.branches)
            self._last_fork = step.position
            self._work.append(step.position)
        elif isinstance(step, Merge) and step.unit is self.unit:
            self._merges.append(step.position)
        elif isinstance(step, Rollback):
            if step.branch.unit is self.unit:
                self._rollbacks.append(step.position)
        elif step.branch in self._side:
            if isinstance(step, Fork):
                self._side.update(dict.fromkeys(step.branches, self._side[step.branch]))
            self.record_work(step.position, step.branch)

    def record_work(self, position: int, actor: Branch) -> None:
        if actor in self._side and self._side[actor].own_loss is None:
            self._work.append(position)

    def moment(self, names: Sequence[str]) -> int:
        """The position before which these winners are chosen; NEVER where they still can be.

        That is the unit's first decision after their fork. But a rival's rollback is passed over
        if the unit worked on after it: that pruned a branch, and the later work is to be paid for.
        """
        winners = [self.unit.branches[name] for name in names]
        start = max((b.fork.position for b in winners if b.fork), default=self._last_fork)
        end = _first_after(self._merges, start)
        for branch in winners:
            if branch.won is None and branch.own_loss is not None:
                if branch.own_loss.position < start:
                    raise UsageError(
                        f"{branch.name!r} was lost before another of these winners was forked, "
                        "so they were never candidates together"
                    )
                end = min(end, branch.own_loss.position)
        if end == NEVER:
            return NEVER
        last_work = self._work[bisect_left(self._work, end) - 1]
        return min(end, _first_after(self._rollbacks, last_work))


def _first_after(positions: list[int], position: int) -> int:
    index = bisect_right(positions, position)
    return positions[index] if index < len(positions) else NEVER


class Replay(FilteredHistory):
    """A history that is added to its graph a stretch at a time.

    Where to stop depends on what comes after, so it takes a `preview`: the same history, read once
    more. Without one, as for a pipe, it holds all the events.
    """

    def __init__(
        self,
        history: History,
        preview: History | None,
        policy: Policy,
        units: Sequence[str],
        live: float | None,
    ) -> None:
        super().__init__(history)
        lines = history if preview is not None else list(history)
        self.timelines, self._end = _timelines(preview or lines, GraphBuilder(policy, live), units)
        self._pending = iter(lines)
        self._until = 0
        self._builder = GraphBuilder(policy, live)
        self.graph = self._builder.graph
        self._next = next(self._pending, None)

    @property
    def length(self) -> int:
        """About how many events there are."""
        return self._end

    def __iter__(self) -> Iterator[tuple[int, events.Event]]:
        while (line := self._next) is not None and line[0] < self._until:
            self._next = next(self._pending, None)
            yield line

    def advance(self, moment: int = NEVER) -> None:
        """Add the events before a position to the graph."""
        self._until = moment
        self._builder.add_all(self)

    @contextmanager
    def supposing(self, moment: int, choice: Choice) -> Iterator[Graph]:
        """The closed graph, had it ended with these merges. Moments must not go backwards."""
        self.advance(moment)
        graph = self.graph
        for name, winners in choice.items():
            if name not in graph.units or not set(winners) <= graph.units[name].branches.keys():
                raise UsageError(
                    f"the winners of {name!r} were forked after another of these units was "
                    "decided; ask about one unit at a time"
                )
        units = [graph.units[name] for name in choice]
        before = [(unit, unit.contenders, unit.last_merge) for unit in units]
        undecided = [b for unit in units for b in unit.contenders or () if b.own_loss is None]
        position = min(moment, self._end)
        for name, winners in choice.items():
            Lineage(graph).merge(position, events.Merge(unit=name, winners=list(winners)))
        live, graph.live = graph.live, None  # the supposed end cuts no work off
        try:
            yield self._builder.close()
        finally:
            graph.live = live
            del graph.merges[-len(units) :]
            for unit, contenders, last_merge in before:
                unit.contenders, unit.last_merge = contenders, last_merge
            for branch in undecided:
                branch.won = branch.own_loss = None


def _timelines(
    lines: Iterable[tuple[int, events.Event]], scout: GraphBuilder, units: Sequence[str]
) -> tuple[dict[str, Timeline], int]:
    """Each unit's timeline, and the position after the last line.

    A unit that began before a slice has none. They come from a graph of the forks and decisions
    alone. The full one reports bad lines.
    """
    position = 0
    timelines: dict[str, Timeline] = {}
    watching: list[Timeline] = []  # those that wait for a merge
    for position, event in lines:
        if type(event) in _LINEAGE:
            try:
                step = scout.add(position, event)
            except BadLineError:
                continue
            if isinstance(step, Fork) and step.unit.name in units:
                timelines.setdefault(step.unit.name, Timeline(step.unit))
            if step is not None and timelines:
                for timeline in timelines.values():
                    timeline.record(step)
                watching = [t for t in timelines.values() if t.unit.contenders is not None]
        elif watching and type(event) in _WORK:
            with suppress(BadLineError):
                for timeline in watching:
                    timeline.record_work(position, scout.actor(event.unit, event.branch))
    whole = {name: t for name, t in timelines.items() if t.unit not in scout.graph.earlier_units}
    return whole, position + 1
