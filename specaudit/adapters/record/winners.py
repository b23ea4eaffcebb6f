"""The speculative fan-outs of a history, and the states that name their winners."""

from collections import defaultdict
from typing import Any, NamedTuple

from specaudit.adapters.common.fan_outs import FanOut, FanOuts
from specaudit.adapters.common.transcript import Place, Transcript
from specaudit.adapters.record.model import Frame, Point, Task
from specaudit.recorder.facts import Try


class _Choice(NamedTuple):
    point: Point
    place: Place
    winners: list[str]


class Winners:
    """A winner is settled only at the end, since time travel can take a choice back."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._fan_outs = FanOuts(transcript)
        self._choices: defaultdict[FanOut, list[_Choice]] = defaultdict(list)

    def add_candidate(self, task: Task, fact: Try, place: Place, spawner: Frame | None) -> None:
        """Make a new task a candidate, if the policy says that it is one."""
        step, table = task.step, self._transcript.policy.fan_out(fact.node)
        if fact.index is not None:
            if fact.node in step.sent:
                self._transcript.survey.saw_fan_out(fact.node, fact.input)
            step.sent[fact.node] = None
        if table is None:
            return
        group = step, spawner and spawner.task
        fan_out = self._fan_outs.get(table, group, task.candidate or step.timeline, place)
        step.fan_outs[fan_out] = None
        start = fan_out.add_candidate(place, fact.node, fact.index, fact.input)
        self._transcript.acts.append(start)
        task.candidate, task.fan_out = start.branch, fan_out

    def reached(self, point: Point, state: dict[str, Any] | None, place: Place) -> None:
        """Look for winners in what a checkpoint changed."""
        # New input, or an update that cuts the candidates' step short, leaves them no winner.
        dropped = list(point.step.fan_outs) if point.step and point.source != "loop" else []
        if point.source == "input":
            dropped += [fan_out for fan_out in point.awaiting if fan_out.end is None]
            point.awaiting = ()
        for fan_out in dropped:
            self._choices[fan_out].append(_Choice(point, place, []))
        for fan_out in point.awaiting if state else ():
            if (winners := fan_out.winners_in({"state": state})) is not None:
                self._choices[fan_out].append(_Choice(point, place, winners))

    def undecided(self, point: Point) -> tuple[FanOut, ...]:
        """The fan-outs that a finished subgraph leaves to its parent to decide."""
        return tuple(
            fan_out
            for fan_out in point.awaiting
            if fan_out.verdict is None and not any(c.winners for c in self._choices[fan_out])
        )

    def decide(self, kept: set[Point]) -> None:
        """Decide each fan-out by the choices that were made on the kept timeline, if any were."""
        for fan_out, choices in self._choices.items():
            for choice in [c for c in choices if c.point in kept] or choices:
                fan_out.offer(choice.place, choice.winners)
        self._fan_outs.conclude()
