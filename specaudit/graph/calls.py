"""Calls to the outside as the journal goes by: attempts, deferrals, undos, results and intents."""

from functools import lru_cache
from typing import Generic, TypeVar

from msgspec import Struct

from specaudit.errors import BadLineError, UnseenError
from specaudit.graph.declarations import Catalogue, Declaration
from specaudit.graph.model import (
    NEVER,
    Attempt,
    Branch,
    Call,
    Deferral,
    Graph,
    Intent,
    Result,
    Scope,
    Step,
    Undo,
    name_index,
    shared,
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
        may_age = key is not None and (outcome != "ok" or declaration.key_ttl or intent.calls)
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
            line.ts if may_age else None,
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
        if intent.calls and args == intent.calls[-1].args:
            args = intent.calls[-1].args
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
            raise UnseenError(f"no earlier effect or compensate line has the id {line.of!r}")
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
            raise UnseenError(f"no earlier effect line has the id {name!r}")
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
        self._latest: dict[str, Sent] = name_index()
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


_ANY_ARGS = b""  # no canonical JSON is empty


class _Repeats(Struct):
    """How often one branch has made one call that has no `intent`."""

    intent: Intent
    count: int = 0
    oks: int = 0  # attempts of `intent` that are known to have ended ok
    by_key: dict[str, Intent] | None = None


class Intents:
    """Gives each call its intent, as the journal goes by."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._intents: dict[tuple[object, ...], Intent] = {}
        self._repeats: dict[tuple[Branch, Scope, str, bytes | None], _Repeats] = {}
        # The latest call of each effect, `intent` and args, indexed only once a line needs it.
        self._latest: dict[tuple[str, str | None, bytes | None], Call] = {}
        self._indexed = 0
        self._any_stated = False

    def of(
        self,
        line: events.Effect | events.Defer,
        actor: Branch,
        declaration: Declaration,
        args: bytes | None,
    ) -> Intent:
        """The intent of a line that is about to be recorded."""
        scope: Scope
        if declaration.once_per != "unit":
            per_branch = declaration.once_per == "branch"
            scope = (actor.unit.name, actor.name) if per_branch and actor.unit else None
        elif line.scope is not None:
            scope, self._any_stated = line.scope, True
        elif line.branch is not None and actor.unit is not None:
            scope = actor.unit.scope
        elif line.unit is not None:
            scope = self._graph.units[line.unit].scope
        else:
            scope = self._borrowed_scope(declaration.name, line.intent, args)

        if line.intent is not None:
            if known := self._intents.get((scope, declaration.name, line.intent)):
                return known
            label = shared(line.intent)
            return self._create((scope, declaration.name, label), scope, label)
        if declaration.once_per == "history" or not isinstance(line, events.Effect):
            return self._unlabelled(scope, declaration.name, args, 0)
        return self._counted(actor, scope, declaration, args, line.key or None)

    def count_ok(self, attempt: Attempt, change: int) -> None:
        """An attempt with no `intent` became ok (1), or is no longer (-1)."""
        call = attempt.branch, attempt.intent.scope, attempt.declaration.name, attempt.args
        repeats = self._repeats.get(call)
        if repeats is not None and repeats.intent is attempt.intent:
            repeats.oks += change

    def note_repeat(self, later: Intent, earlier: Intent) -> None:
        """Note an equal call where nothing shows whether it was meant."""
        repeats = self._graph.repeats
        if (first := repeats.get(earlier, earlier)) is not later:
            repeats.setdefault(later, first)

    def _unlabelled(self, scope: Scope, effect: str, args: bytes | None, turn: int) -> Intent:
        name = scope, effect, args, turn
        return self._intents.get(name) or self._create(name, scope, None)

    def _create(self, name: tuple[object, ...], scope: Scope, label: str | None) -> Intent:
        intent = self._intents[name] = Intent(scope, label, [])
        self._graph.intents.append(intent)
        return intent

    def _counted(
        self,
        actor: Branch,
        scope: Scope,
        declaration: Declaration,
        args: bytes | None,
        key: str | None,
    ) -> Intent:
        """Equal calls share an intent until one ends ok. The next then starts another."""
        effect = declaration.name
        repeats = self._repeats.get((actor, scope, effect, args))
        if repeats is None:
            repeats = _Repeats(self._unlabelled(scope, effect, args, 0))
            self._repeats[actor, scope, effect, args] = repeats
        elif repeats.by_key and key in repeats.by_key:
            return repeats.by_key[key]
        elif repeats.oks:
            repeats.count += 1
            repeats.oks = 0
            earlier = repeats.intent
            repeats.intent = self._unlabelled(scope, effect, args, repeats.count)
            if declaration.irreversible:
                self.note_repeat(repeats.intent, earlier)
        if key is not None:
            if repeats.by_key is None:
                repeats.by_key = {}
            repeats.by_key[key] = repeats.intent
        return repeats.intent

    def _borrowed_scope(self, effect: str, label: str | None, args: bytes | None) -> Scope:
        """The scope of the latest earlier call that an unplaced line may be a copy of."""
        if label is None or not (self._graph.units or self._any_stated):
            return None
        latest, steps = self._latest, self._graph.steps
        for call in steps[self._indexed :]:
            if isinstance(call, Call) and call.label is not None and not call.declaration.pure:
                latest[call.declaration.name, call.label, call.args] = call
                latest[call.declaration.name, call.label, _ANY_ARGS] = call
        self._indexed = len(steps)
        match = latest.get((effect, label, args or _ANY_ARGS))
        bare = latest.get((effect, label, None))
        if match is None or (bare is not None and bare.position > match.position):
            match = bare
        return None if match is None else match.intent.scope
