"""Which work is cut off, in a slice of a running system's journal.

A piece of work is the units of one scope or, outside any unit, one intent. It is cut off if it
began before the slice, or was still active within `graph.live` seconds of its end. Lines that are
not in the slice may then change its verdict.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

from specaudit.graph.model import (
    NEVER,
    Call,
    Deferral,
    Fork,
    Graph,
    Intent,
    Merge,
    Row,
    Step,
    Unit,
)
from specaudit.journal.events import EffectClass, seconds

_PATIENCE = 1000  # lines past the edge that are still looked at, since logs are not quite in order

Work = str | Intent  # a scope, or an intent that has none


class Slice:
    """The edges of a graph that has `live` set. Ask for it with `graph.ask`."""

    def __init__(self, graph: Graph, pause: float = 0) -> None:
        self._graph = graph
        steps, pause = graph.lines, graph.live or pause
        self._tail = _near_the_edge(steps[::-1], pause, -1)
        self.has_times = bool(self._tail)
        self.in_flight = {work for step in self._tail for work in self._works(step)}
        self.began_before: set[Work] = {unit.scope for unit in graph.earlier_units}
        # Only a fork shows where work begins. A replay forks again, so if the start is plainly
        # cut, even an early fork may not be its unit's first.
        early = (work for step in _near_the_edge(steps, pause, 1) for work in self._works(step))
        self.began_before.update(
            w for w in early if graph.names_the_unseen or isinstance(w, Intent)
        )
        for fork in reversed(graph.forks):  # whoever forked waits for what it forked
            if fork.unit.scope in self.in_flight and fork.branch.unit is not None:
                self.in_flight.add(fork.branch.unit.scope)
        for fork in graph.forks:  # a parent that may yet lose, or may have lost, takes all with it
            if (above := fork.branch.unit) is not None:
                if above.scope in self.began_before:
                    self.began_before.add(fork.unit.scope)
                if above.scope in self.in_flight and fork.under_doubt:
                    self.in_flight.add(fork.unit.scope)

    def cuts_off(self, steps: Iterable[Step | None]) -> bool:
        """Whether lines outside the slice may change what these steps show."""
        for step in filter(None, steps):
            if self.is_in_flight([step]) or not self.began_before.isdisjoint(self._works(step)):
                return True
            if self.has_lost_its_scope(step):
                return True
        return False

    def is_in_flight(self, steps: Iterable[Step]) -> bool:
        """Whether any of these steps belongs to work that is still active near the end."""
        start = self._tail[-1].position if self._tail else NEVER
        return any(
            start <= step.position < Row.FIRST_POSITION
            or not self.in_flight.isdisjoint(self._works(step))
            for step in steps
        )

    def has_lost_its_scope(self, step: Step) -> bool:
        """Whether this may be the flush of a call that a unit queued before the slice."""
        if not isinstance(step, Call) or step.intent.scope is not None or step.label is None:
            return False
        if step.declaration.once_per != "unit" or isinstance(step.intent.calls[0], Deferral):
            return False
        is_deferred = step.declaration.effect_class is EffectClass.DEFERRED
        return step.position <= self._earlier_work_ends and (is_deferred or bool(self._graph.units))

    @property
    def unclassed(self) -> list[str]:
        """The effects that are not judged, because their class is not known."""
        calls = (step for step in self._graph.lines if isinstance(step, Call))
        return list({c.declaration.name: None for c in calls if not c.declaration.is_known})

    @cached_property
    def _earlier_work_ends(self) -> int:
        """The last position at which work from before the slice may still have acted."""
        graph = self._graph
        scopes = {unit.scope for unit in graph.earlier_units}
        last = 0
        for index, step in enumerate(graph.lines if scopes else ()):
            if not scopes.isdisjoint(self._works(step)):
                last = index
        near = _near_the_edge(graph.lines[last:], graph.live or 0, 1)
        return near[-1].position if near else NEVER

    def _works(self, step: Step) -> Iterator[Work]:
        """The work of whoever acted, and that of the call which the step is about."""
        about = step.call or step
        units: list[Unit | None] = [step.branch.unit, about.branch.unit]
        if isinstance(about, Call | Fork | Merge):
            units.append(about.unit)
        yield from (unit.scope for unit in units if unit is not None)
        if isinstance(about, Call) and not about.declaration.pure:
            if isinstance(about.intent.scope, str):
                yield about.intent.scope
            elif about.unit is None:
                yield about.intent


def time_span(graph: Graph) -> tuple[float, float] | None:
    """The first and the last time of a history, in seconds, if it has any."""
    first, last = (_times(graph.lines), _times(reversed(graph.lines)))
    return (min(first), max(last)) if first else None


def _times(steps: Iterable[Step]) -> list[float]:
    times: list[float] = []
    for step in steps:
        if (ts := step.ts) is not None:
            times.append(seconds(ts))
            if len(times) == _PATIENCE:
                break
    return times


def _near_the_edge(steps: Sequence[Step], pause: float, direction: int) -> list[Step]:
    """The leading steps that lie within `pause` seconds of the first, going either way in time."""
    edge, count, beyond = None, 0, 0
    for index, step in enumerate(steps):
        if (ts := step.ts) is None:
            # It has the time of the line before it, which going backwards is yet to come.
            count = count if beyond or direction < 0 else index + 1
            continue
        time = direction * seconds(ts)
        edge = time if edge is None else min(edge, time)
        if time - edge <= pause:
            count, beyond = index + 1, 0
        elif (beyond := beyond + 1) == _PATIENCE:
            break
    return [] if edge is None else list(steps[:count])
