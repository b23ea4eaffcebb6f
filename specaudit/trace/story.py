"""The story of a subject: each step in order, who acted, their fate, and what the step led to."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import NamedTuple

from msgspec import Struct

from specaudit.auditor.judge import Locate
from specaudit.graph.describe import ACTIONS, describe, who
from specaudit.graph.effects import attempts_of
from specaudit.graph.model import (
    Attempt,
    Change,
    Deferral,
    Graph,
    Intent,
    Read,
    Resource,
    Rollback,
    Step,
    Undo,
    Write,
    position_of,
)
from specaudit.inputs import Inputs, LoadedHistory, Source
from specaudit.journal.events import EARLIEST_DATE, seconds
from specaudit.journal.history import History
from specaudit.rules import RULES, Breach, Kind, Rule
from specaudit.text import series
from specaudit.trace.subjects import Subject


class StepFinding(NamedTuple):
    """A finding that points at a step."""

    rule: str
    kind: Kind
    message: str


class TraceStep(Struct, gc=False):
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
    findings: list[StepFinding]
    context: bool  # it is there to explain the others
    at: str | None
    origin: str | None


def tell(inputs: Inputs, subject: Subject, *, show_args: bool) -> list[TraceStep]:
    """The story across all the histories. Raises `UsageError` if none has the subject."""

    def story_of(source: Source, history: History) -> list[TraceStep]:
        loaded = inputs.read(source, subject.watch(history))
        steps = set(subject.steps(loaded))
        return _story(loaded, steps, show_args) if steps else []

    stories = list(filter(None, inputs.ask(story_of)))
    if not stories:
        raise subject.not_found()
    if all((story[0].time or 0) > EARLIEST_DATE for story in stories) and len(stories) > 1:
        return [step for _, step in heapq.merge(*map(_timed, stories), key=lambda pair: pair[0])]
    return list(chain.from_iterable(stories))


def _timed(story: list[TraceStep]) -> Iterator[tuple[float, TraceStep]]:
    time = 0.0
    for step in story:
        time = step.time or time
        yield time, step


def _story(loaded: LoadedHistory, own: set[Step], show_args: bool) -> list[TraceStep]:
    history, graph = loaded
    findings: dict[Step, list[StepFinding]] = defaultdict(list)
    steps = own | _decisions(own) | {row for sent, row in graph.settled_by.items() if sent in own}
    for rule, breach in _breaches_about(graph, own):
        findings[breach.step].append(
            StepFinding(rule.name, breach.kind or rule.kind, breach.message)
        )
        steps.update([breach.step, *(step for step, _ in breach.related if step)])
    consequences = Consequences(graph, history.locate)
    told = []
    for step in sorted(steps, key=position_of):
        metadata, branch = step.metadata, step.branch
        told.append(
            TraceStep(
                *history.locate(step.position),
                time=None if metadata.ts is None else seconds(metadata.ts),
                unit=branch.unit.name if branch.unit else None,
                branch=branch.name if branch.unit else None,
                fate=branch.fate,
                action=ACTIONS[type(step)],
                detail=describe(step, show_args=show_args),
                led_to=consequences.of(step),
                findings=findings.get(step, []),
                context=step not in own,
                at=metadata.at,
                origin=metadata.origin,
            )
        )
    return told


def _decisions(steps: Iterable[Step]) -> set[Step]:
    """The lines that made the actors and sealed their fates."""
    actors = {step.branch for step in steps}
    return {line for b in actors for line in (b.fork, b.won, b.lost_at) if line is not None}


def _breaches_about(graph: Graph, own: set[Step]) -> Iterator[tuple[Rule, Breach]]:
    for rule in RULES.values():
        for breach in rule.breaches(graph):
            if breach.step in own or any(step in own for step, _ in breach.related):
                yield rule, breach


_MOST_NAMED = 3


def reference(locate: Locate, step: Step, beside: Step) -> str:
    """Where a step is, with its file if that is not the other's."""
    file, line = locate(step.position)
    return f"line {line}" if file == locate(beside.position)[0] else f"{file}:{line}"


class Consequences:
    """What came of a step, in a few words each."""

    def __init__(self, graph: Graph, locate: Locate) -> None:
        self._graph = graph
        self._locate = locate
        self._indexed: set[Resource] = set()
        self._readers: dict[Write, list[Read]] = defaultdict(list)
        self._last_change: dict[Write, Change] = {}
        self._sent: dict[Intent, Attempt | None] = {}

    def of(self, step: Step) -> list[str]:
        if isinstance(step, Attempt):
            return list(self._of_attempt(step))
        if isinstance(step, Write):
            return list(self._of_write(step))
        if isinstance(step, Read):
            return [self._of_read(step)]
        if isinstance(step, Undo):
            return [self._of_undo(step)]
        if isinstance(step, Deferral) and not step.declaration.pure:
            return [self._of_deferral(step)]
        return self._of_rollback(step) if isinstance(step, Rollback) else []

    def _of_attempt(self, attempt: Attempt) -> Iterator[str]:
        application = attempt.application
        if application is None or attempt.outcome == "failed":
            yield "changes nothing" if attempt.declaration.pure else "not applied"
            return
        if application.first is not attempt:
            yield f"taken for a repeat of {self._ref(application.first, attempt)}"
            return
        earliest = (attempt.intent.applications or [application])[0]
        applied = "applied" if application.confirmed else "perhaps applied"
        if earliest is application:
            yield applied
        else:
            again = " again" if earliest.confirmed else ", perhaps again"
            yield f"{applied}{again}, after {self._ref(earliest.first, attempt)}"
        if application.undone_by is not None:
            yield f"undone at {self._ref(application.undone_by, attempt)}"
        elif application.keeper is None:
            yield "stands, though only losers hold it"
        else:
            yield f"stands, held by {who(application.keeper.branch)}"

    def _of_undo(self, undo: Undo) -> str:
        application, target = undo.attempt.application, self._ref(undo.attempt, undo)
        if undo.outcome != "ok":
            return f"{'did not undo' if undo.outcome == 'failed' else 'may have undone'} {target}"
        if undo.repeats is not None:
            return f"dropped as a repeat of {self._ref(undo.repeats, undo)}"
        if application is None:
            return f"there was nothing to undo at {target}"
        if not undo.undoes(application):
            return f"came before {target} had landed"
        return f"undid {target}" if application.undone_by is undo else f"undid {target} again"

    def _of_deferral(self, deferral: Deferral) -> str:
        intent = deferral.intent
        if intent not in self._sent:
            self._sent[intent] = next((a for a in attempts_of(intent) if a.outcome == "ok"), None)
        if (sent := self._sent[intent]) is not None:
            return f"its intent was sent at {self._ref(sent, deferral)}"
        return "dropped with its branch" if deferral.branch.lost else "not known to be sent"

    def _of_read(self, read: Read) -> str:
        if read.source is None:
            return "saw a value from outside the journal"
        writer = read.source.branch
        lost = ", a loser" if writer.lost else ""
        return f"saw {self._ref(read.source, read)}, by {who(writer, read.branch)}{lost}"

    def _of_write(self, write: Write) -> Iterator[str]:
        self._index(write.resource)
        if readers := self._readers.get(write):
            named = [
                f"{who(r.branch, write.branch)} at {self._ref(r, write)}"
                for r in readers[:_MOST_NAMED]
            ]
            more = len(readers) - len(named)
            yield f"read by {', '.join(named)}" + (f" and {more:,} more" if more else "")
        if write.vanished:
            yield f"taken back at {self._ref(self._last_change[write].rollback, write)}"
        else:
            yield "still there at the end" if write.resource.held is write else "overwritten later"

    def _of_rollback(self, rollback: Rollback) -> list[str]:
        names = self._graph.ask(_taken_back).get(rollback)
        return [f"took back writes to {series(names)}"] if names else []

    def _index(self, resource: Resource) -> None:
        if resource not in self._indexed:
            self._indexed.add(resource)
            self._last_change.update((change.write, change) for change in resource.changes or ())
            for read in resource.reads:
                if read.source is not None:
                    self._readers[read.source].append(read)

    def _ref(self, step: Step, beside: Step) -> str:
        return reference(self._locate, step, beside)


def _taken_back(graph: Graph) -> dict[Rollback, dict[str, None]]:
    names: dict[Rollback, dict[str, None]] = defaultdict(dict)
    for resource in graph.resources.values():
        for change in resource.changes or ():
            if change.vanished:
                names[change.rollback][resource.name] = None
    return names
