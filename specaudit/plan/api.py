"""`specaudit plan` for Python, over any number of histories."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import NamedTuple, Unpack

from specaudit.auditor.judge import Locate
from specaudit.auditor.run import collector_paused
from specaudit.errors import Problem, UsageError, unknown
from specaudit.graph import Graph
from specaudit.graph.model import NEVER, Branch
from specaudit.inputs import (
    JOURNAL,
    Answer,
    InputOptions,
    Inputs,
    Paths,
    Source,
    find_inputs,
    problems_of,
)
from specaudit.journal.history import History
from specaudit.plan.compare import Cost, compare
from specaudit.plan.repairs import LISTS, Planner, Repair, Repairs
from specaudit.plan.what_if import Choice, Replay
from specaudit.redact import masked
from specaudit.text import clip

# Candidates that were pruned early each have a moment of their own, and each moment costs a pass
# over the history. The table spends this many events on them, beyond its first pass.
_TABLE_EFFORT = 300_000


class WhatIf(NamedTuple):
    """Where a history was stopped, to be decided as asked."""

    file: str
    line: int | None  # before which; None at its end
    choice: Choice


class RepairPlan(NamedTuple):
    """What is still owed. It is true only if nothing is, and all the input could be read."""

    repairs: Repairs
    what_ifs: list[WhatIf]
    blind_spots: list[str]
    errors: list[Problem]

    def __bool__(self) -> bool:
        return not (self.errors or any(self.repairs.values()))


class Candidate(NamedTuple):
    """One possible winner of a unit, and what choosing it would leave owed."""

    branch: str | None  # None for no winner
    fate: str | None  # in the journal
    file: str
    line: int | None  # before which the choice is supposed; None at the end
    cost: Cost | None  # None where working it out would have taken too long


class Comparison(NamedTuple):
    """The candidates of a unit, in one history."""

    history: str
    unit: str
    candidates: list[Candidate]


def plan_repairs(
    paths: Paths,
    *,
    winners: Mapping[str, str | Sequence[str]] | None = None,
    show_args: bool = False,
    **options: Unpack[InputOptions],
) -> RepairPlan:
    """What `specaudit plan` lists. `winners` supposes, by unit, that these branches had won."""
    choice = {u: [w] if isinstance(w, str) else list(w) for u, w in (winners or {}).items()}
    with collector_paused():
        return plan_of(find_inputs(paths, **options), choice, show_args=show_args)


def compare_winners(paths: Paths, unit: str, **options: Unpack[InputOptions]) -> list[Comparison]:
    """What each winner of a unit would leave owed, for each history that has the unit."""
    inputs = find_inputs(paths, **options)
    with collector_paused():
        comparisons = compare_candidates(inputs, unit)
    if inputs.errors:
        raise UsageError(f"the input could not be read whole: {inputs.errors[0]}")
    return comparisons


def plan_of(inputs: Inputs, choice: Choice, *, show_args: bool) -> RepairPlan:
    """The plan of all histories or, with a choice, of those that have its units, decided so."""
    whole = RepairPlan({name: [] for name in LISTS}, [], [], inputs.errors)

    def add(graph: Graph, locate: Locate) -> Iterator[Repair]:
        repairs = Planner(graph, locate, show_args=show_args).repairs()
        for name, entries in repairs.items():
            whole.repairs[name] += entries
        whole.blind_spots.extend(s for s in graph.blind_spots if s not in whole.blind_spots)
        return chain.from_iterable(repairs.values())

    def as_logged(source: Source, history: History) -> None:
        history, graph = inputs.read(source, history)
        add(graph, history.locate)

    def as_chosen(replay: Replay) -> WhatIf:
        moment = min(replay.timelines[unit].moment(names) for unit, names in choice.items())
        with replay.supposing(moment, choice) as graph:
            repairs = add(graph, replay.locate)
        for repair in repairs if moment != NEVER else ():
            repair.log = []  # the journal went another way
        return WhatIf(*_place(replay, moment), choice)

    if choice:
        whole.what_ifs.extend(_replay_each(inputs, choice, as_chosen))
    else:
        list(inputs.ask(as_logged))
    return masked(whole)


def compare_candidates(inputs: Inputs, unit: str) -> list[Comparison]:
    return masked(_replay_each(inputs, {unit: ()}, lambda replay: _comparison(replay, unit)))


def _comparison(replay: Replay, unit: str) -> Comparison:
    timeline = replay.timelines[unit]
    branches: dict[str | None, Branch | None] = dict(
        [*timeline.unit.branches.items(), (None, None)]
    )
    moments = {name: timeline.moment(() if name is None else [name]) for name in branches}
    names_at: dict[int, list[str | None]] = defaultdict(list)
    for name, moment in moments.items():
        names_at[moment].append(name)
    costs: dict[str | None, Cost] = {}
    for moment in sorted(names_at)[-1 - _TABLE_EFFORT // replay.length :]:
        with replay.supposing(moment, {unit: ()}) as graph:
            named = graph.units[unit].branches
            candidates = [None if name is None else named[name] for name in names_at[moment]]
            found = compare(graph, graph.units[unit], candidates)
        costs.update(zip(names_at[moment], found, strict=True))
    rows = [
        Candidate(name, _decision(b), *_place(replay, moments[name]), costs.get(name))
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
    if inputs.evidence.files:
        raise UsageError("--ledger shows what did happen, so it cannot be used to ask what if")
    units: dict[str, None] = {}
    cut: set[str] = set()
    branches: dict[str, dict[str, None]] = {unit: {} for unit in choice}

    def ask_replay(source: Source, history: History) -> Answer | None:
        is_cheap = source.format == JOURNAL and not source.is_stream  # to read twice
        preview = source.open(inputs.policy) if is_cheap else None
        replay = Replay(history, preview, inputs.policy, list(choice), inputs.evidence.live)
        named = {unit: t.unit.branches for unit, t in replay.timelines.items()}
        has_all = all(u in named and named[u].keys() >= set(names) for u, names in choice.items())
        answer = question(replay) if has_all else None
        replay.advance()
        inputs.errors.extend(
            problems_of(inputs.evidence.apply(history, replay.graph), replay.graph)
        )
        if not has_all:
            cut.update(unit.name for unit in replay.graph.earlier_units)
            units.update(dict.fromkeys(replay.graph.units))
            for unit, names in named.items():
                branches[unit].update(dict.fromkeys(names))
        return answer

    if answers := [answer for answer in inputs.ask(ask_replay) if answer is not None]:
        return answers
    for unit, winners in choice.items():
        if unit not in units:
            raise unknown("unit", unit, units)
        if unit in cut:
            raise UsageError(
                f"the unit {clip(unit)!r} began before the slice, so the cost of its candidates "
                "is not known; give a slice that has its fork"
            )
        for name in winners:
            if name not in branches[unit]:
                raise unknown("branch", name, branches[unit], f" in the unit {clip(unit)!r}")
    raise UsageError("no one history has all of these units and branches; try --together")


def _place(replay: Replay, moment: int) -> tuple[str, int | None]:
    return (replay.name, None) if moment == NEVER else replay.locate(moment)
