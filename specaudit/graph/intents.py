"""Which calls mean the same thing: a line's scope, and its intent."""

import sys

from msgspec import Struct

from specaudit.graph.declarations import Declaration
from specaudit.graph.model import Attempt, Branch, Call, Graph, Intent, Scope
from specaudit.journal import events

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
            label = sys.intern(line.intent)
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
