"""The fan-outs that the policy declares speculative: their candidates, and who won."""

import difflib
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from specaudit.adapters.common.templates import UnresolvedError, fill, paths
from specaudit.adapters.common.transcript import Branch, Decision, Place, Start, Transcript
from specaudit.config.policy import ALL_COMPLETED, FIRST_COMPLETED
from specaudit.errors import Problem
from specaudit.redact import as_text


class FanOuts:
    """Every speculative fan-out of a history. They are decided together, once all is read."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._by_key: dict[Hashable, FanOut] = {}

    def get(self, table: str, group: Hashable, parent: Branch, place: Place) -> "FanOut":
        """The fan-out of this table in a group, such as one step. It is opened at first use."""
        if (table, group) not in self._by_key:
            self._by_key[table, group] = FanOut(self._transcript, table, parent, place)
        return self._by_key[table, group]

    def __iter__(self) -> Iterator["FanOut"]:
        return iter(self._by_key.values())

    def conclude(self) -> None:
        """Add the decision of each fan-out that has one to the transcript."""
        self._transcript.acts += filter(None, [fan_out.conclude() for fan_out in self])


class FanOut:
    """The candidates of one fan-out, and the signs of which of them won."""

    def __init__(self, transcript: Transcript, table: str, parent: Branch, place: Place) -> None:
        self.table = table
        self.entry = transcript.policy.speculation[table]
        self.unit = transcript.unit(f"{parent.unit.scope}/{table}", parent)
        self.candidates: dict[str, Branch] = {}
        self.verdict: tuple[Place, list[str]] | None = None
        self.end: Place | None = None  # where the work around it ran to its end
        self._transcript = transcript
        self._place = place
        self._why_undecided = "nothing that it reads was set after the candidates ran"
        transcript.survey.declared.add(table)

    @property
    def by_completion(self) -> bool:
        """Whether finishing is what makes a winner, and not a value."""
        return self.entry.winner in (FIRST_COMPLETED, ALL_COMPLETED)

    def name_for(self, place: Place, known: Mapping[str, Any], default: str) -> str:
        """What the policy calls the candidate with this input."""
        try:
            return as_text(fill(self.entry.branch, known)) if self.entry.branch else default
        except UnresolvedError as error:
            self._complain(place, f"branch = {self.entry.branch!r} does not resolve: {error}")
            return default

    def enter(self, place: Place, name: str) -> Start:
        """A new candidate."""
        if name in self.candidates:
            self._complain(place, f"two candidates are both named {name!r}; set branch apart")
            name = f"{name} #{len(self.candidates) + 1}"
        self.candidates[name] = Branch(self.unit, name)
        return Start(place, self.candidates[name])

    def add_candidate(self, place: Place, node: str, index: int | None, given: Any) -> Start:
        """A new candidate in a graph. By default it has its node's name, or else its number."""
        default = node if index is None or node != self.table else str(index)
        if default in self.candidates:
            default = f"{node} {index}"
        known = {"input": given, "node": node, "index": index}
        return self.enter(place, self.name_for(place, known, default))

    def completed(self, place: Place, candidate: Branch) -> None:
        """A candidate finished without an error."""
        if self.entry.winner == ALL_COMPLETED:
            winners = self.verdict[1] if self.verdict else []
            winners.append(candidate.name)
            self.verdict = place, winners
        elif self.entry.winner == FIRST_COMPLETED and self.verdict is None:
            self.verdict = place, [candidate.name]

    def winners_in(self, known: Mapping[str, Any]) -> list[str] | None:
        """The winners that these values name, if they name any, or plainly none."""
        if self.by_completion:
            return None
        try:
            value = fill(self.entry.winner, known)
        except UnresolvedError as error:
            if any(_begins_in(path, known) for path in paths(self.entry.winner)):
                self._why_undecided = str(error)
            return None
        named = [] if value is None else value if isinstance(value, list) else [value]
        winners = [as_text(name) for name in named]
        if all(name in self.candidates for name in winners):
            return winners
        self._why_undecided = (
            f"it gives {as_text(value)[:60]!r}, and the candidates are named "
            f"{', '.join(list(self.candidates)[:12])}; set branch so that the two agree"
        )
        return None

    def offer(self, place: Place, winners: list[str] | None) -> None:
        """A later choice replaces an earlier one, but clearing the value takes nothing back."""
        if winners or (winners is not None and self.verdict is None):
            self.verdict = place, winners

    def conclude(self) -> Decision | None:
        """The decision, if there was one. It is an error if the work ended and named no winner."""
        if self.verdict is None and self.end is not None:
            if self.by_completion:
                self.verdict = self.end, []
            else:
                winner = f"winner = {self.entry.winner!r}"
                self._complain(self._place, f"{winner} names no candidate: {self._why_undecided}")
        if self.verdict is None:
            return None
        place, winners = self.verdict
        self.unit.winners = list(dict.fromkeys(winners))
        return Decision(place, self.unit)

    def _complain(self, place: Place, message: str) -> None:
        self._transcript.complain(place, f"[speculation.{self.table}]: {message}")


def check_unused_tables(transcript: Transcript) -> None:
    """A misspelled table would let candidates pass for plain parallel work."""
    plain = {
        n.lower(): n for n in transcript.survey.fan_outs if transcript.policy.fan_out(n) is None
    }
    for table in transcript.policy.speculation:
        if table in transcript.survey.declared:
            continue
        if near := difflib.get_close_matches(table.lower(), plain, n=1, cutoff=0.8):
            message = f"[speculation.{table}] matches nothing (did you mean {plain[near[0]]!r}?)"
            transcript.report(Problem(transcript.file, None, message))
        else:
            transcript.add_blind_spot(
                f"[speculation.{table}]: nothing of that name ran in this record"
            )


def _begins_in(path: str, known: Mapping[str, Any]) -> bool:
    """Whether these values are the ones that the path is after, even if it fails further in."""
    root, _, rest = path.partition(".")
    holder = known.get(root)
    return root != "state" or (isinstance(holder, dict) and rest.partition(".")[0] in holder)
