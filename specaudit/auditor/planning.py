"""The answers of `specaudit plan`, over any number of histories."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from specaudit.auditor.inquiry import Inquiry
from specaudit.auditor.nearest import unknown
from specaudit.auditor.repairs import LISTS, Planner, Repairs
from specaudit.errors import UsageError
from specaudit.graph.model import NEVER, Branch
from specaudit.plan.compare import Price, compare
from specaudit.plan.what_if import Choice, Rehearsal
from specaudit.rules.phrases import clip

# Candidates that were pruned early each have a moment of their own, and each moment costs a pass
# over the history. The table spends this many events on them, beyond its first pass.
_TABLE_EFFORT = 300_000


class Supposition(NamedTuple):
    """Where a history was stopped, to be decided as asked."""

    file: str
    line: int | None  # before which; None at its end
    choice: Choice


class Owed(NamedTuple):
    repairs: Repairs
    suppositions: list[Supposition]
    blind_spots: list[str]


class Candidate(NamedTuple):
    branch: str | None  # None for no winner
    fate: str | None  # in the journal
    file: str
    line: int | None  # before which it is priced; None at the end
    price: Price | None  # None where that would have taken too long


class Comparison(NamedTuple):
    history: str
    unit: str
    candidates: list[Candidate]


def plan_as_logged(inquiry: Inquiry, *, show_args: bool) -> Owed:
    whole = _nothing_owed()
    for history, graph in inquiry.graphs():
        repairs = Planner(graph, history.locate, show_args=show_args).repairs()
        _add(whole, repairs, list(graph.blind_spots))
    return whole


def plan_for_choice(inquiry: Inquiry, choice: Choice, *, show_args: bool) -> Owed:
    """The plan of each history that has these units, had they been decided so."""
    whole = _nothing_owed()
    for rehearsal in _rehearsals(inquiry, choice):
        moment = min(rehearsal.timelines[unit].moment(names) for unit, names in choice.items())
        with rehearsal.supposing(moment, choice) as graph:
            repairs = Planner(graph, rehearsal.locate, show_args=show_args).repairs()
        if moment != NEVER:
            for repair in (repair for entries in repairs.values() for repair in entries):
                repair.log = []  # the journal went another way
        _add(whole, repairs, list(graph.blind_spots))
        whole.suppositions.append(Supposition(*_place(rehearsal, moment), choice))
    return whole


def compare_candidates(inquiry: Inquiry, unit: str) -> list[Comparison]:
    return [_comparison(rehearsal, unit) for rehearsal in _rehearsals(inquiry, {unit: ()})]


def _comparison(rehearsal: Rehearsal, unit: str) -> Comparison:
    timeline = rehearsal.timelines[unit]
    branches: dict[str | None, Branch | None] = dict(
        [*timeline.unit.branches.items(), (None, None)]
    )
    moments = {name: timeline.moment(() if name is None else [name]) for name in branches}
    names_at: dict[int, list[str | None]] = defaultdict(list)
    for name, moment in moments.items():
        names_at[moment].append(name)
    prices: dict[str | None, Price] = {}
    for moment in sorted(names_at)[-1 - _TABLE_EFFORT // len(rehearsal) :]:
        with rehearsal.supposing(moment, {unit: ()}) as graph:
            named = graph.units[unit].branches
            candidates = [None if name is None else named[name] for name in names_at[moment]]
            priced = compare(graph, graph.units[unit], candidates)
        prices.update(zip(names_at[moment], priced, strict=True))
    rows = [
        Candidate(name, _decision(b), *_place(rehearsal, moments[name]), prices.get(name))
        for name, b in branches.items()
    ]
    return Comparison(rehearsal.name, unit, rows)


def _decision(branch: Branch | None) -> str | None:
    if branch is None:
        return None
    return "lost" if branch.loss else "won" if branch.won else "undecided"


def _rehearsals(inquiry: Inquiry, choice: Choice) -> Iterator[Rehearsal]:
    """The histories that have all the names of a choice. Every history is read to its end."""
    units: dict[str, None] = {}
    branches: dict[str, dict[str, None]] = {unit: {} for unit in choice}
    found = False
    for source, history in inquiry.histories():
        rehearsal = Rehearsal(history, inquiry.policy, list(choice))
        named = {unit: t.unit.branches for unit, t in rehearsal.timelines.items()}
        if all(u in named and named[u].keys() >= set(names) for u, names in choice.items()):
            found = True
            yield rehearsal
        rehearsal.advance()
        inquiry.errors.extend(source.problems(history, rehearsal.graph))
        if not found:
            units.update(dict.fromkeys(rehearsal.graph.units))
            for unit, names in named.items():
                branches[unit].update(dict.fromkeys(names))
    if found:
        return
    for unit, winners in choice.items():
        if unit not in units:
            raise unknown("unit", unit, units)
        for name in winners:
            if name not in branches[unit]:
                raise unknown("branch", name, branches[unit], f" in the unit {clip(unit)!r}")
    raise UsageError("no one history has all of these units and branches; try --together")


def _place(rehearsal: Rehearsal, moment: int) -> tuple[str, int | None]:
    return (rehearsal.name, None) if moment == NEVER else rehearsal.locate(moment)


def _nothing_owed() -> Owed:
    return Owed({name: [] for name in LISTS}, [], [])


def _add(whole: Owed, repairs: Repairs, blind_spots: Sequence[str]) -> None:
    for name, entries in repairs.items():
        whole.repairs[name] += entries
    whole.blind_spots.extend(spot for spot in blind_spots if spot not in whole.blind_spots)
