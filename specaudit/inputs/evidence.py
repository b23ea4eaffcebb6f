"""What the user knows beyond the journal: that it is a slice, and what the services recorded."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from datetime import timedelta
from typing import TYPE_CHECKING

from specaudit.config import CONFIG_NAME, Policy
from specaudit.config.policy import LedgerPolicy
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.graph import Graph, build_graph
from specaudit.graph.builder import close
from specaudit.graph.model import Call, Row
from specaudit.graph.slices import Slice, time_span
from specaudit.journal.events import Event
from specaudit.journal.history import FilteredHistory, History
from specaudit.text import counted, series

if TYPE_CHECKING:
    from specaudit.ledger import Ledger

Duration = str | float | timedelta
Ledgers = Mapping[str, str | os.PathLike[str]] | Iterable[str]

_PART = re.compile(
    r"\s*(\d+(?:\.\d+)?)\s*(ms|s(?:ec(?:ond)?s?)?|m(?:in(?:ute)?s?)?|h(?:(?:ou)?rs?)?|d(?:ays?)?|$)"
)
_SECONDS = {"ms": 0.001, "": 1, "s": 1, "m": 60, "h": 3600, "d": 86_400}
_USUAL_COLUMNS = LedgerPolicy(receipt="receipt", key="key")
_RECENT, _RECENT_SECONDS = 5000, 60
_TORN = ("bad JSON", "the bytes are not UTF-8")
_GIVE_CLASSES = (
    f"class them in {CONFIG_NAME}, which `specaudit init` drafts, "
    "or put the `register` lines in front"
)


class Evidence:
    """`--live` and `--ledger`. A ledger is joined with all histories, so they share a process."""

    def __init__(self, policy: Policy, live: Duration | None = None, ledgers: Ledgers = ()) -> None:
        self.live = None if live is None else _seconds(live)
        self.files = _files(ledgers)
        self.histories = 1  # still to be read; the last gets the rows that none explains
        self._ledgers = {name: _ledger(name, file, policy) for name, file in self.files.items()}

    def read(self, history: History, policy: Policy) -> tuple[History, Graph]:
        """The closed graph of a history, and a history that can locate all its steps."""
        graph = build_graph(history, policy, self.live)
        return self.apply(history, graph), graph

    def apply(self, history: History, graph: Graph) -> History:
        """Add the evidence to a closed graph that was built with `live`."""
        if self.live is None and not self.files:
            return history
        self.histories -= 1
        for effect in self.files.keys() & {call.declaration.name for call in graph.pure_calls}:
            message = (
                f"--ledger needs a class for {effect!r}, other than pure, in the configuration"
            )
            history.report(Problem(history.name, None, message))
            self._ledgers.pop(effect, None)  # or each of its rows would be a finding
        for ledger in self._ledgers.values():
            ledger.join(graph)
            if not self.histories:
                ledger.conclude(graph)
        if self._ledgers:
            graph.steps += graph.rows
            close(graph)
        if self.live is not None:
            _describe_slice(history, graph)
        return _WithEvidence(history, graph)


class _WithEvidence(FilteredHistory):
    """Locates a ledger's rows too, and takes a slice's torn first and last lines for no error."""

    def __init__(self, history: History, graph: Graph) -> None:
        super().__init__(history)
        self._graph = graph

    def __iter__(self) -> Iterator[tuple[int, Event]]:
        return iter(self.inner)

    def locate(self, position: int) -> tuple[str, int]:
        if position < Row.FIRST_POSITION:
            return self.inner.locate(position)
        row = self._graph.rows[position - Row.FIRST_POSITION]
        return row.file, row.line

    @property
    def problems(self) -> list[Problem]:
        problems = self.inner.problems
        if self._graph.live is None or not self._graph.steps:
            return problems
        torn = _torn_ends(self.inner, self._graph)
        return [problem for problem in problems if problem not in torn]


def cut_note(history: History, graph: Graph, unfinished: Iterable[int]) -> str | None:
    """The advice to give --live, if the journal looks cut.

    `unfinished` are the positions of findings which say that some clean-up is missing.
    """
    # Work that is still active has lines near the end, and to look at all would be slow.
    recent = {step.position: step for step in graph.steps[-_RECENT:]}
    steps = [recent[position] for position in unfinished if position in recent]
    if graph.live is not None or not (steps or history.problems):
        return None
    if (span := time_span(graph)) is None:
        return None
    if graph.names_the_unseen:
        sign = "it goes on with work that it does not begin"
    elif _torn_ends(history, graph):
        sign = "its first or last line is torn"
    elif steps and Slice(graph, min((span[1] - span[0]) / 20, _RECENT_SECONDS)).is_in_flight(steps):
        sign = "work that is still active at its end is unfinished"
    else:
        return None
    note = (
        f"{history.name} looks cut from a running system: {sign}. "
        "If it is, give --live with the longest pause of any work, such as --live 5m"
    )
    if any(isinstance(step, Call) and not step.declaration.is_known for step in recent.values()):
        note += f". That judges no effects that lack a class, so {_GIVE_CLASSES}"
    return note


def _torn_ends(history: History, graph: Graph) -> set[Problem]:
    """The errors that cutting explains: a file's first or last line is only part of one."""
    problems = history.problems
    last_of = {problem.file: problem for problem in problems if problem.line is not None}
    torn = {p for p in problems if p.line == 1 and p.message.startswith(_TORN)}
    unsure = {file: p for file, p in last_of.items() if p.message.startswith(_TORN)}
    for step in reversed(graph.lines if unsure else ()):
        file, line = history.locate(step.position)
        if (problem := unsure.pop(file, None)) is not None and (problem.line or 0) > line:
            torn.add(problem)
        if not unsure:
            break
    return torn


def _describe_slice(history: History, graph: Graph) -> None:
    edges = graph.ask(Slice)
    if graph.steps and not edges.has_times:
        message = "--live needs times, to tell which work is still going on, and no line has `ts`"
        history.report(Problem(history.name, None, message))
    counts = {
        "began before the slice": len(edges.began_before),
        f"went on into its last {graph.live:,g} s": len(edges.in_flight),
    }
    cut = [
        f"{counted(n, 'piece of work', 'pieces of work')} {how}" for how, n in counts.items() if n
    ]
    if cut:
        graph.blind_spots[
            f"{history.name}: {' and '.join(cut)}; only what is certain of those was judged"
        ] = None
    if (span := time_span(graph)) and span[1] - span[0] <= (graph.live or 0):
        graph.blind_spots[
            f"{history.name} is shorter than --live, so none of its work was judged in full"
        ] = None
    if unclassed := edges.unclassed:
        graph.blind_spots[
            f"the calls of {series(unclassed, 50)} were not judged: no `register` line of the "
            f"slice gives their class, or their compensator's; {_GIVE_CLASSES}"
        ] = None


def _seconds(duration: Duration) -> float:
    if isinstance(duration, timedelta):
        duration = duration.total_seconds()
    text = f"{duration:f}" if isinstance(duration, int | float) else duration.strip().lower()
    if not text or _PART.sub("", text):
        raise UsageError(f"--live takes a duration such as 30s, 5m or 1h30m, not {text!r}")
    return sum(
        float(n) * _SECONDS[unit if unit == "ms" else unit[:1]] for n, unit in _PART.findall(text)
    )


def _files(ledgers: Ledgers) -> dict[str, str]:
    if isinstance(ledgers, Mapping):
        return {effect: os.fspath(file) for effect, file in ledgers.items()}
    files: dict[str, str] = {}
    for each in [ledgers] if isinstance(ledgers, str) else ledgers:
        effect, _, file = each.partition("=")
        if not (effect and file):
            raise UsageError(f"--ledger takes EFFECT=FILE, as in charge=payments.csv, not {each!r}")
        if effect in files:
            raise UsageError(f"--ledger names {effect!r} twice; join its exports into one file")
        files[effect] = os.path.expanduser(file)
    return files


def _ledger(effect: str, file: str, policy: Policy) -> "Ledger":
    from specaudit.ledger import Export, Ledger

    entry = policy.effect(effect)
    described = [name for name, other in policy.effects.items() if other.ledger]
    if entry is None and (hint := did_you_mean(effect, described)):
        raise UsageError(f"--ledger: the configuration has no [effects.{effect}.ledger]{hint}")
    return Ledger(Export(effect, file, (entry and entry.ledger) or _USUAL_COLUMNS))
