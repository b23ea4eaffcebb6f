"""The story of a subject: each step in order, who acted, their fate, and what the step led to."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from specaudit.graph.describe import ACTIONS, describe
from specaudit.graph.model import (
    Graph,
    Step,
    position_of,
)
from specaudit.inputs import Audited, Inputs, Source
from specaudit.journal.events import seconds
from specaudit.journal.history import History
from specaudit.rules import RULES, Breach, Kind, Rule
from specaudit.trace.consequences import Consequences
from specaudit.trace.subjects import Subject

EARLIEST_DATE = 1e8  # a smaller time counts from the start of its own run, not from 1970


class Verdict(NamedTuple):
    """A finding that points at a step."""

    rule: str
    kind: Kind
    message: str


class Beat(Struct, gc=False):
    """One step of a story."""

    file: str
    line: int
    time: float | None  # in seconds
    unit: str | None
    branch: str | None
    fate: str
    action: str
    detail: str
    led_to: list[str]
    findings: list[Verdict]
    context: bool  # it is there to explain the others
    at: str | None
    origin: str | None


def tell(inputs: Inputs, subject: Subject, *, show_args: bool) -> list[Beat]:
    """The story across all the histories. Raises `UsageError` if none has the subject."""

    def story_of(source: Source, history: History) -> list[Beat]:
        audited = inputs.read(source, subject.watch(history))
        steps = set(subject.steps(audited))
        return _story(audited, steps, show_args) if steps else []

    stories = list(filter(None, inputs.ask(story_of)))
    if not stories:
        raise subject.not_found()
    if all((story[0].time or 0) > EARLIEST_DATE for story in stories) and len(stories) > 1:
        return [beat for _, beat in heapq.merge(*map(_timed, stories), key=lambda pair: pair[0])]
    return list(chain.from_iterable(stories))


def _timed(story: list[Beat]) -> Iterator[tuple[float, Beat]]:
    time = 0.0
    for beat in story:
        time = beat.time or time
        yield time, beat


def _story(audited: Audited, own: set[Step], show_args: bool) -> list[Beat]:
    history, graph = audited
    verdicts: dict[Step, list[Verdict]] = defaultdict(list)
    steps = own | _decisions(own)
    for rule, breach in _breaches_about(graph, own):
        verdicts[breach.step].append(Verdict(rule.name, breach.kind or rule.kind, breach.message))
        steps.update([breach.step, *(step for step, _ in breach.related if step)])
    consequences = Consequences(graph, history.locate)
    beats = []
    for step in sorted(steps, key=position_of):
        (ts, at, origin, _), branch = step.metadata, step.branch
        beats.append(
            Beat(
                *history.locate(step.position),
                time=None if ts is None else seconds(ts),
                unit=branch.unit.name if branch.unit else None,
                branch=branch.name if branch.unit else None,
                fate=branch.fate,
                action=ACTIONS[type(step)],
                detail=describe(step, show_args=show_args),
                led_to=consequences.of(step),
                findings=verdicts.get(step, []),
                context=step not in own,
                at=at,
                origin=origin,
            )
        )
    return beats


def _decisions(steps: Iterable[Step]) -> set[Step]:
    """The lines that made the actors and sealed their fates."""
    actors = {step.branch for step in steps}
    return {line for b in actors for line in (b.fork, b.won, b.lost_at) if line is not None}


def _breaches_about(graph: Graph, own: set[Step]) -> Iterator[tuple[Rule, Breach]]:
    for rule in RULES.values():
        for breach in rule.check(graph):
            if breach.step in own or any(step in own for step, _ in breach.related):
                yield rule, breach
