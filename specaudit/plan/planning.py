"""The answers of `specaudit plan`, over any number of histories."""

from collections import defaultdict
from collections.abc import Callable, Iterable
from itertools import chain
from typing import NamedTuple

from specaudit.errors import UsageError, unknown
from specaudit.graph.model import NEVER, Branch
from specaudit.inputs import Answer, Inputs, Source
from specaudit.journal.events import GUARD_SOURCE
from specaudit.journal.history import History
from specaudit.plan.compare import Cost, compare
from specaudit.plan.repairs import LISTS, Planner, Repairs
from specaudit.plan.what_if import Choice, Replay
from specaudit.text import clip

# Candidates that were pruned early each have a moment of their own, and each moment costs a pass
# over the history. The table spends this many events on them, beyond its first pass.
_TABLE_EFFORT = 300_000
_LEAVE_IT_TO_THE_GUARD = (
    "a guard keeps this journal: have its recover() do this, or tell its resolve() what you did"
)


class WhatIf(NamedTuple):
    """Where a history was stopped, to be decided as asked."""

    file: str
    line: int | None  # before which; None at its end
    choice: Choice


class Owed(NamedTuple):
    repairs: Repairs
    what_ifs: list[WhatIf]
    blind_spots: list[str]


class Candidate(NamedTuple):
    branch: str | None  # None for no winner
    fate: str | None  # in the journal
    file: str
    line: int | None  # before which it is priced; None at the end
    price: Cost | None  # None where that would have taken too long


class Comparison(NamedTuple):
    history: str
    unit: str
    candidates: list[Candidate]


def plan_as_logged(inputs: Inputs, *, show_args: bool) -> Owed:
    def owed_by(source: Source, history: History) -> Owed:
        graph = inputs.read(source, history).graph
        repairs = Planner(graph, history.locate, show_args=show_args).repairs()
        if GUARD_SOURCE in graph.sources:
            for repair in chain.from_iterable(repairs.values()):
                repair.log, repair.caution = [], _LEAVE_IT_TO_THE_GUARD
        return Owed(repairs, [], list(graph.blind_spots))

    return _joined(inputs.ask(owed_by))


def plan_for_choice(inputs: Inputs, choice: Choice, *, show_args: bool) -> Owed:
    """The plan of each history that has these units, had they been decided so."""

    def owed_by(replay: Replay) -> Owed:
        moment = min(replay.timelines[unit].moment(names) for unit, names in choice.items())
        with replay.supposing(moment, choice) as graph:
            repairs = Planner(graph, replay.locate, show_args=show_args).repairs()
        if moment != NEVER:
            for repair in chain.from_iterable(repairs.values()):
                repair.log = []  # the journal went another way
        what_if = WhatIf(*_place(replay, moment), choice)
        return Owed(repairs, [what_if], list(graph.blind_spots))

    return _joined(_replay_each(inputs, choice, owed_by))


def compare_candidates(inputs: Inputs, unit: str) -> list[Comparison]:
    return _replay_each(inputs, {unit: ()}, lambda replay: _comparison(replay, unit))


def _comparison(replay: Replay, unit: str) -> Comparison:
    timeline = replay.timelines[unit]
    branches: dict[str | None, Branch | None] = dict(
        [*timeline.unit.branches.items(), (None, None)]
    )
    moments = {name: timeline.moment(() if name is None else [name]) for name in branches}
    names_at: dict[int, list[str | None]] = defaultdict(list)
    for name, moment in moments.items():
        names_at[moment].append(name)
    prices: dict[str | None, Cost] = {}
    for moment in sorted(names_at)[-1 - _TABLE_EFFORT // replay.length :]:
        with replay.supposing(moment, {unit: ()}) as graph:
            named = graph.units[unit].branches
            candidates = [None if name is None else named[name] for name in names_at[moment]]
            priced = compare(graph, graph.units[unit], candidates)
        prices.update(zip(names_at[moment], priced, strict=True))
    rows = [
        Candidate(name, _decision(b), *_place(replay, moments[name]), prices.get(name))
        for name, b in branches.items()
    ]
    return Comparison(replay.name, unit, rows)


def _decision(branch: Branch | None) -> str | None:
    if branch is None:
        return None
    return "lost" if branch.own_loss else "won" if branch.won else "undecided"


def _replay_each(
    inputs: Inputs, choice: Choice, question: Callable[[Replay], Answer]
) -> list[Answer]:
    """Asks each history that has all the names of a choice. Every one is read to its end."""
    units: dict[str, None] = {}
    branches: dict[str, dict[str, None]] = {unit: {} for unit in choice}

    def ask_replay(source: Source, history: History) -> Answer | None:
        replay = Replay(history, inputs.policy, list(choice))
        named = {unit: t.unit.branches for unit, t in replay.timelines.items()}
        has_all = all(u in named and named[u].keys() >= set(names) for u, names in choice.items())
        answer = question(replay) if has_all else None
        replay.advance()
        inputs.errors.extend(source.problems(history, replay.graph))
        if not has_all:
            units.update(dict.fromkeys(replay.graph.units))
            for unit, names in named.items():
                branches[unit].update(dict.fromkeys(names))
        return answer

    if answers := [answer for answer in inputs.ask(ask_replay) if answer is not None]:
        return answers
    for unit, winners in choice.items():
        if unit not in units:
            raise unknown("unit", unit, units)
        for name in winners:
            if name not in branches[unit]:
                raise unknown("branch", name, branches[unit], f" in the unit {clip(unit)!r}")
    raise UsageError("no one history has all of these units and branches; try --together")


def _place(replay: Replay, moment: int) -> tuple[str, int | None]:
    return (replay.name, None) if moment == NEVER else replay.locate(moment)


def _joined(parts: Iterable[Owed]) -> Owed:
    whole = Owed({name: [] for name in LISTS}, [], [])
    for repairs, what_ifs, blind_spots in parts:
        for name, entries in repairs.items():
            whole.repairs[name] += entries
        whole.what_ifs.extend(what_ifs)
        whole.blind_spots.extend(spot for spot in blind_spots if spot not in whole.blind_spots)
    return whole
