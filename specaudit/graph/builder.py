"""The one pass over a history, which turns each event into a step of the graph."""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

from specaudit.config import Policy
from specaudit.errors import BadLineError, Problem, RefusedError
from specaudit.graph.applications import group_applications
from specaudit.graph.declarations import Catalogue
from specaudit.graph.intents import Intents
from specaudit.graph.lineage import Lineage, settle_fates
from specaudit.graph.model import (
    NEVER,
    Attempt,
    Branch,
    Deferral,
    Graph,
    Intent,
    Note,
    Result,
    Rollback,
    Step,
    Undo,
)
from specaudit.graph.store import Store
from specaudit.journal import events
from specaudit.journal.history import History

_NOTE_LENGTH = 200  # characters of a note that are kept: it may be a whole model reply
_NO_INTENT = Intent(None, [])  # of pure calls

Sent = TypeVar("Sent", Attempt, Undo)


def build_graph(history: History, policy: Policy) -> Graph:
    """The closed graph of a history. Lines that make no sense are reported to the history."""
    builder = GraphBuilder(policy)
    builder.add_all(history)
    graph = builder.close()
    if not graph.steps and not history.problems:
        message = "there is nothing to audit: no events but headers and declarations"
        history.report(Problem(history.name, None, message))
    return graph


class GraphBuilder:
    """Takes events in order. `close` may be called at any point, and again after more events."""

    def __init__(self, policy: Policy) -> None:
        graph = self.graph = Graph(trunk=Branch("trunk", None, None, None))
        self.catalogue = Catalogue(policy)
        self._lineage = Lineage(graph)
        self.actor = self._lineage.actor
        self._intents = Intents(graph)
        self._store = Store(graph)
        self._attempt_ids: _Ids[Attempt] = _Ids()
        self._undo_ids: _Ids[Undo] = _Ids()
        self._handlers: dict[type, Callable[[int, Any], Step | None]] = {
            events.Header: self._header,
            events.Register: self._register,
            events.Fork: self._fork,
            events.Merge: self._lineage.merge,
            events.Rollback: self._rollback,
            events.Effect: self._effect,
            events.Defer: self._defer,
            events.Compensate: self._compensate,
            events.Result: self._result,
            events.Write: self._write,
            events.Read: self._read,
            events.Note: self._note,
        }

    def add(self, position: int, event: events.Event) -> Step | None:
        """Record one event, or raise `BadLineError` and change nothing."""
        step = self._handlers[type(event)](position, event)
        if step is not None:
            self.graph.steps.append(step)
        return step

    def add_all(self, history: History) -> None:
        """Record every event of a history, and report to it those that make no sense."""
        handlers, keep = self._handlers, self.graph.steps.append
        for position, event in history:
            try:
                step = handlers[type(event)](position, event)
            except BadLineError as error:
                history.report(Problem(*history.locate(position), str(error)))
                if isinstance(error, RefusedError):
                    return
            else:
                if step is not None:
                    keep(step)

    def close(self) -> Graph:
        """Work out fates and applications, as if the journal ended here."""
        self.graph.answers.clear()
        settle_fates(self.graph)
        group_applications(self.graph)
        return self.graph

    def _header(self, position: int, line: events.Header) -> None:
        graph = self.graph
        graph.preamble += 1
        graph.blind_spots.update(dict.fromkeys(line.blind_spots or ()))
        if line.source is not None:
            graph.sources[line.source] = None

    def _register(self, position: int, line: events.Register) -> None:
        self.graph.preamble += 1
        self.catalogue.register(line)

    def _fork(self, position: int, line: events.Fork) -> Step:
        reach = None if line.reach is None else tuple(map(self.catalogue.__getitem__, line.reach))
        return self._lineage.fork(position, line, reach)

    def _rollback(self, position: int, line: events.Rollback) -> Step:
        branch = self.actor(line.unit, line.branch)
        rollback = Rollback(
            position, branch, line.ts, line.at, line.origin, line.cost, line.restored
        )
        self._store.roll_back(rollback)
        if branch.rollback is None:
            branch.rollback = rollback
            if branch.loss is None:
                branch.loss = rollback
        self.graph.rollbacks.append(rollback)
        return rollback

    def _effect(self, position: int, line: events.Effect) -> Step:
        actor = self.actor(line.unit, line.branch)
        declaration = self.catalogue[line.effect]
        args = None
        if line.args is None:
            if line.intent is None:
                raise BadLineError("an 'effect' line needs the field 'intent' or 'args'")
            if declaration.keyless and not declaration.pure:
                raise BadLineError(
                    f"{line.effect!r} is keyless, so the line needs the field 'args'"
                )
        elif not declaration.pure:
            args = declaration.canonical(line.args)
        intent = (
            _NO_INTENT if declaration.pure else self._intents.of(line, actor, declaration, args)
        )
        outcome = line.outcome or "ok"
        attempt = Attempt(
            position, actor, line.ts, line.at, line.origin, line.cost,
            actor.unit if line.unit is None else self.graph.units[line.unit],
            declaration, line.intent, args, intent, actor.in_doubt(), line.key or None, line.id,
            outcome, line.receipt or None, position if outcome == "ok" else NEVER,
        )  # fmt: skip
        if line.id is not None:
            self._attempt_ids.add(line.id, attempt)
        if declaration.pure:
            self.graph.pure_calls.append(attempt)
        else:
            self.graph.attempts.append(attempt)
            intent.calls.append(attempt)
            if line.intent is None and outcome == "ok":
                self._intents.saw_ok(attempt)
        return attempt

    def _defer(self, position: int, line: events.Defer) -> Step:
        actor = self.actor(line.unit, line.branch)
        declaration = self.catalogue[line.effect]
        args = None if line.args is None else declaration.canonical(line.args)
        intent = (
            _NO_INTENT if declaration.pure else self._intents.of(line, actor, declaration, args)
        )
        deferral = Deferral(
            position, actor, line.ts, line.at, line.origin, line.cost,
            actor.unit if line.unit is None else self.graph.units[line.unit],
            declaration, line.intent, args, intent,
        )  # fmt: skip
        if not declaration.pure:
            self.graph.deferrals.append(deferral)
            intent.calls.append(deferral)
        return deferral

    def _compensate(self, position: int, line: events.Compensate) -> Step:
        actor = self.actor(line.unit, line.branch)
        attempt = self._attempt_ids.find(line.of, actor)
        if attempt is None:
            raise BadLineError(f"no earlier effect line has the id {line.of!r}")
        name = attempt.declaration.compensator
        undo = Undo(
            position, actor, line.ts, line.at, line.origin, line.cost,
            attempt, None if name is None else self.catalogue[name], bool(line.manual),
            line.key or None, line.id, line.outcome or "ok", line.receipt or None,
        )  # fmt: skip
        if line.id is not None:
            self._undo_ids.add(line.id, undo)
        if not attempt.declaration.pure:
            self.graph.undos.append(undo)
        return undo

    def _result(self, position: int, line: events.Result) -> Step:
        actor = self.actor(line.unit, line.branch)
        attempt, undo = self._attempt_ids.find(line.of, actor), self._undo_ids.find(line.of, actor)
        sent = attempt or undo
        if sent is None:
            raise BadLineError(f"no earlier effect or compensate line has the id {line.of!r}")
        if attempt and undo:
            rank = (attempt.branch is actor, attempt.position)
            sent = attempt if rank > (undo.branch is actor, undo.position) else undo
        if isinstance(sent, Attempt):
            sent.ok_at = min(sent.ok_at, position) if line.outcome == "ok" else NEVER
            if sent.label is None and line.outcome == "ok":
                self._intents.saw_ok(sent)
        sent.outcome = line.outcome
        sent.receipt = line.receipt or sent.receipt
        return Result(
            position, actor, line.ts, line.at, line.origin, line.cost,
            sent, line.outcome, line.receipt,
        )  # fmt: skip

    def _write(self, position: int, line: events.Write) -> Step:
        return self._store.write(position, line, self.actor(line.unit, line.branch))

    def _read(self, position: int, line: events.Read) -> Step:
        return self._store.read(position, line, self.actor(line.unit, line.branch))

    def _note(self, position: int, line: events.Note) -> Step:
        actor = self.actor(line.unit, line.branch)
        text = line.text and line.text[:_NOTE_LENGTH]
        return Note(position, actor, line.ts, line.at, line.origin, line.cost, text)


class _Ids(Generic[Sent]):
    """What an `of` means: the latest line with that id by the same branch, else the latest."""

    def __init__(self) -> None:
        self._latest: dict[str, Sent] = {}
        self._displaced: dict[tuple[Branch, str], Sent] = {}

    def add(self, name: str, sent: Sent) -> None:
        if name in self._latest:
            earlier = self._latest[name]
            self._displaced[earlier.branch, name] = earlier
        self._latest[name] = sent

    def find(self, name: str, actor: Branch) -> Sent | None:
        latest = self._latest.get(name)
        if latest is None or latest.branch is actor:
            return latest
        return self._displaced.get((actor, name), latest)
