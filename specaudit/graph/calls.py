"""Calls to the outside as the journal goes by: attempts, deferrals, undos and their results."""

from functools import lru_cache
from typing import Generic, TypeVar

from specaudit.errors import BadLineError
from specaudit.graph.declarations import Catalogue
from specaudit.graph.intents import Intents
from specaudit.graph.model import (
    NEVER,
    Attempt,
    Branch,
    Deferral,
    Graph,
    Intent,
    Result,
    Step,
    Undo,
)
from specaudit.journal import events

Sent = TypeVar("Sent", Attempt, Undo)


class Calls:
    """Records `effect`, `defer`, `compensate` and `result` lines."""

    def __init__(self, graph: Graph, catalogue: Catalogue) -> None:
        self._graph = graph
        self._catalogue = catalogue
        self._intents = Intents(graph)
        self._attempt_ids: _Ids[Attempt] = _Ids()
        self._undo_ids: _Ids[Undo] = _Ids()
        self._failures: dict[Attempt | Undo, Step] = {}  # the line that said so

    def attempt(self, position: int, line: events.Effect, actor: Branch) -> Attempt:
        declaration = self._catalogue[line.effect]
        key, outcome = line.key or None, line.outcome or "ok"
        if line.args is None:
            _require_args(line, keyless=declaration.keyless and not declaration.pure)
        cause = line.cause
        repeated = self._attempt_named(cause.repeats, actor) if cause and cause.repeats else None
        if declaration.pure:
            args, intent = None, _pure_intent(line.intent)
        else:
            args = None if line.args is None else declaration.canonical(line.args)
            intent = self._intents.of(line, actor, declaration, args)
            # Most calls repeat an earlier one, and can share its copy of the text.
            if intent.calls and args == intent.calls[-1].args:
                args = intent.calls[-1].args
            if key == intent.key:
                key = intent.key
            elif intent.key is None:
                intent.key = key
            elif key is not None:
                intent.rekeyed = True
        attempt = Attempt(
            position,
            actor,
            actor.unit if line.unit is None else self._graph.units[line.unit],
            declaration,
            args,
            intent,
            actor.in_doubt(),
            key,
            line.id,
            outcome,
            line.receipt or None,
            position if outcome == "ok" else NEVER,
            None if declaration.key_ttl is None else line.ts,
        )
        if line.id is not None:
            self._attempt_ids.add(line.id, attempt)
        if declaration.pure:
            self._graph.pure_calls.append(attempt)
        else:
            self._graph.attempts.append(attempt)
            intent.calls.append(attempt)
            if line.intent is None and outcome == "ok":
                self._intents.count_ok(attempt, 1)
            if cause is not None or line.key == "":
                self._note_rare_fields(attempt, line, repeated)
        return attempt

    def defer(self, position: int, line: events.Defer, actor: Branch) -> Deferral:
        declaration = self._catalogue[line.effect]
        unit = actor.unit if line.unit is None else self._graph.units[line.unit]
        if declaration.pure:
            return Deferral(position, actor, unit, declaration, None, _pure_intent(line.intent))
        args = None if line.args is None else declaration.canonical(line.args)
        intent = self._intents.of(line, actor, declaration, args)
        deferral = Deferral(position, actor, unit, declaration, args, intent)
        self._graph.deferrals.append(deferral)
        intent.calls.append(deferral)
        return deferral

    def undo(self, position: int, line: events.Compensate, actor: Branch) -> Undo:
        attempt = self._attempt_named(line.of, actor)
        name = attempt.declaration.compensator
        undo = Undo(
            position,
            actor,
            attempt,
            None if name is None else self._catalogue[name],
            bool(line.manual),
            line.key or None,
            line.id,
            line.outcome or "ok",
            line.receipt or None,
        )
        if line.id is not None:
            self._undo_ids.add(line.id, undo)
        if not attempt.declaration.pure:
            self._graph.undos.append(undo)
            if line.key == "":
                self._graph.empty_keys.append(undo)
        return undo

    def result(self, position: int, line: events.Result, actor: Branch) -> Result:
        attempt, undo = self._attempt_ids.find(line.of, actor), self._undo_ids.find(line.of, actor)
        sent = attempt or undo
        if sent is None:
            raise BadLineError(f"no earlier effect or compensate line has the id {line.of!r}")
        if attempt and undo:
            rank = (attempt.branch is actor, attempt.position)
            sent = attempt if rank > (undo.branch is actor, undo.position) else undo
        if isinstance(sent, Attempt):
            if line.outcome == "ok" and sent.ok_at == NEVER:
                sent.ok_at = position
            if sent.intent.label is None:
                self._intents.count_ok(sent, (line.outcome == "ok") - (sent.outcome == "ok"))
        result = Result(position, actor, sent, line.outcome, line.receipt)
        if sent.outcome == "failed" or line.outcome == "failed" or sent in self._failures:
            self._follow_failure(sent, result)
        sent.outcome = line.outcome
        if line.receipt:
            sent.receipt = line.receipt
        return result

    def _attempt_named(self, name: str, actor: Branch) -> Attempt:
        attempt = self._attempt_ids.find(name, actor)
        if attempt is None:
            raise BadLineError(f"no earlier effect line has the id {name!r}")
        return attempt

    def _note_rare_fields(
        self, attempt: Attempt, line: events.Effect, repeated: Attempt | None
    ) -> None:
        if line.key == "":
            self._graph.empty_keys.append(attempt)
        if line.cause is not None:
            self._graph.causes[attempt] = line.cause
        if repeated is not None:
            self._intents.note_repeat(attempt.intent, repeated.intent)

    def _follow_failure(self, sent: Attempt | Undo, result: Result) -> None:
        failure = self._failures.setdefault(sent, sent if sent.outcome == "failed" else result)
        if result.outcome == "ok":
            self._graph.false_failures.append((failure, result))
            del self._failures[sent]


@lru_cache(maxsize=256)
def _pure_intent(label: str | None) -> Intent:
    """A pure call's intent holds its label and nothing else."""
    return Intent(None, label, [])


def _require_args(line: events.Effect, *, keyless: bool) -> None:
    if line.intent is None:
        raise BadLineError("an 'effect' line needs the field 'intent' or 'args'")
    if keyless:
        raise BadLineError(f"{line.effect!r} is keyless, so the line needs the field 'args'")


class _Ids(Generic[Sent]):
    """What an `of` means: the latest line with that id by the same branch, else the latest."""

    def __init__(self) -> None:
        self._latest: dict[str, Sent] = {}
        self._displaced: dict[tuple[Branch, str], Sent] = {}

    def add(self, name: str, sent: Sent) -> None:
        earlier = self._latest.setdefault(name, sent)
        if earlier is not sent:
            self._displaced[earlier.branch, name] = earlier
            self._latest[name] = sent

    def find(self, name: str, actor: Branch) -> Sent | None:
        latest = self._latest.get(name)
        if latest is None or latest.branch is actor:
            return latest
        return self._displaced.get((actor, name), latest)
