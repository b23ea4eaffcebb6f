"""Groups the candidates that a run starts into rounds."""

from typing import Any

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.transcript import Branch, Place, Transcript
from specaudit.config.policy import FIRST_COMPLETED


class Races:
    """The speculative fan-outs of one run. A history does not say where a round ends."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._all: list[FanOut] = []
        self._current: dict[str, FanOut] = {}
        self._has_finisher: set[FanOut] = set()
        self._running: dict[FanOut, int] = {}
        self._ends: dict[FanOut, Place] = {}

    def enter(
        self, table: str, parent: Branch, place: Place, known: dict[str, Any], *, follows_on: bool
    ) -> tuple[FanOut, Branch]:
        """A candidate starts. It `follows_on` if the run was only waiting for a rival to start."""
        fan_out = self._current.get(table)
        if fan_out is not None and fan_out in self._has_finisher:
            is_decided = fan_out.entry.winner == FIRST_COMPLETED and not follows_on
            if is_decided or fan_out.name_for(place, known, known["id"]) in fan_out.candidates:
                self._ends[fan_out], fan_out = place, None
        if fan_out is None:
            fan_out = self._current[table] = FanOut(self._transcript, table, parent, place)
            self._all.append(fan_out)
        name = fan_out.name_for(place, known, known["id"])
        if name in fan_out.candidates and not self._running[fan_out]:
            return self._set_running(fan_out, name)
        start = fan_out.enter(place, name)
        self._transcript.acts.append(start)
        return self._set_running(fan_out, start.branch.name)

    def _set_running(self, fan_out: FanOut, name: str) -> tuple[FanOut, Branch]:
        self._running[fan_out] = self._running.get(fan_out, 0) + 1
        return fan_out, fan_out.candidates[name]

    def leave(self, fan_out: FanOut, candidate: Branch, place: Place, *, completed: bool) -> None:
        """A candidate ends."""
        self._running[fan_out] -= 1
        if completed:
            self._has_finisher.add(fan_out)
            fan_out.completed(place, candidate)

    def move_on(self, place: Place) -> None:
        """The run does something else, so a round that has a finisher takes no more candidates."""
        for table, fan_out in list(self._current.items()):
            if fan_out in self._has_finisher:
                self._ends[self._current.pop(table)] = place

    def conclude(self, end: Place | None, result: dict[str, Any] | None) -> None:
        """Decide every round. `end` is where the run closed; `result`, what it completed with."""
        for fan_out in self._all:
            if end is not None and not fan_out.by_completion:
                winners = [] if result is None else fan_out.winners_in(result)
                fan_out.offer(self._ends.get(fan_out, end), winners)
            if decision := fan_out.conclude(end):
                self._transcript.acts.append(decision)
