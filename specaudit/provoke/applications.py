"""What a run's attempts came to: which of them the service took for one, and what was undone."""

from collections.abc import Container
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from specaudit.provoke import words
from specaudit.provoke.calls import Call, Run
from specaudit.recorder import meaning


@dataclass(eq=False)
class Application:
    """One thing that a service really did, and the attempts that asked for it."""

    attempts: list[Call]
    undos: "list[Application]" = field(default_factory=list)
    undoes: "Application | None" = None
    is_guess: bool = False  # it has no undoing verb, and is taken for an undo only to excuse a run

    @property
    def call(self) -> Call:
        return self.attempts[0]

    @property
    def stands(self) -> bool:
        return not self.undos and self.undoes is None

    @property
    def is_unheard(self) -> bool:
        """Whether the program never learnt of it in time."""
        return all(attempt.is_unheard for attempt in self.attempts)


def applications(run: Run, usual: Container[str] | None = None) -> list[Application]:
    """A run's applications, in order. `usual` has the effects of clean runs, if this is not one.

    Doubt favours the program: a call with no answer counts only in a clean run.
    """
    counted = ("ok", "unknown") if usual is None else ("ok",)
    calls = [call for call in run.effects if call.outcome in counted]
    was_crashed = any(injection.kind == "crash" for injection in run.scenario)
    made: list[Application] = []
    by_effect: dict[str, list[Application]] = {}
    by_id: dict[str, Application] = {}
    named = meaning.Undos()
    for call in calls:
        earlier = by_effect.setdefault(call.effect, [])
        joined = next((a for a in reversed(earlier) if _joins(call, a, was_crashed)), None)
        if joined is not None:
            joined.attempts.append(call)
        else:
            joined = Application([call])
            exchange = named.target(call.exchange.request) if call.exchange else None
            is_unusual = usual is not None and call.effect not in usual
            _aim(joined, by_id[exchange.request.id] if exchange else None, made, calls, is_unusual)
            made.append(joined)
            earlier.append(joined)
        by_id[call.id] = joined
        if call.exchange and joined.undoes is None:
            named.add(call.exchange)
    return made


def is_undo(call: Call) -> bool:
    is_by_protocol = call.exchange is not None and meaning.is_undo(call.exchange.request)
    return is_by_protocol or words.is_undoing(call.target)


def _joins(call: Call, application: Application, was_crashed: bool) -> bool:
    """Whether the service took this call for a repeat of that application."""
    first = application.call
    has_same_key = call.key is not None and call.key == first.key
    if call.receipt and first.receipt and call.receipt != first.receipt:
        # A mock that dies with the program forgets its keys, as the real service would not.
        return has_same_key and (call.exchange is None or (was_crashed and call.dies_with_run))
    if has_same_key:
        return call.exchange is None or first.exchange is None or _same_path(call, first)
    if _accumulates(call, first):
        return False
    if call.receipt and first.receipt and not call.is_fake:
        return True
    if call.content != first.content or application.undos:
        return False
    if call.answer and call.answer == first.answer and not call.is_fake:
        return True  # it makes nothing and always says the same, as a read sent by POST does
    # With no receipts to say otherwise, an id that the program gives its own message is a key.
    own_ids = [name for name in call.fields if words.is_own_id(name)]
    if own_ids and all(call.fields[name] == first.fields.get(name) for name in own_ids):
        return True
    return _is_harmless_to_repeat(call) and (call.exchange is None or _same_path(call, first))


def _accumulates(call: Call, first: Call) -> bool:
    """Whether it adds to a balance, and the reply shows that it did so again."""
    names = (words.verb(call.target), *call.fields)
    return call.answer != first.answer and any(words.says(n, words.ACCUMULATING) for n in names)


def _same_path(one: Call, other: Call) -> bool:
    assert one.exchange
    assert other.exchange
    return one.exchange.request.path == other.exchange.request.path


def _is_harmless_to_repeat(call: Call) -> bool:
    if call.entry.keyless or call.entry.effect_class is not None:
        return bool(call.entry.keyless)
    if call.exchange is not None:
        request, receipt = call.exchange.request, call.exchange.receipt
        if meaning.is_idempotent(request) or request.method == "PATCH":
            return True
        if receipt is not None and receipt.replayed:
            return True
    if is_undo(call):
        return not words.says(call.target, words.REPAYING)
    return words.verb(call.target) in words.SETTING


def _aim(
    undo: Application,
    target: Application | None,
    made: list[Application],
    calls: list[Call],
    is_unusual: bool,
) -> None:
    """Mark what an application undoes, if anything. `target` is the one whose id it names."""
    call = undo.call
    others = [a for a in reversed(made) if a.undoes is None and a.call.effect != call.effect]
    declared = [a for a in others if fnmatchcase(call.target, a.call.entry.compensator or "")]
    if declared or is_undo(call):
        if target is None:
            # Shared values are weak evidence: a refund does not undo the mail about its order.
            related = [a for a in others if is_unusual or _is_related(call, a.call)]
            meant = [a for a in declared or related if _names(call, a.call)] or declared
            meant.sort(key=lambda a: (not _is_related(call, a.call), not a.stands))
            target = next(iter(meant), None)
    elif target is not None and is_unusual and not words.says(call.target, words.ALERTING):
        later = (each for each in calls if each.position > call.position)
        undo.is_guess = any(each.effect == target.call.effect for each in later)
        target = target if undo.is_guess else None
    else:
        target = None
    if target is not None:
        undo.undoes = target
        target.undos.append(undo)


def _is_related(undo: Call, made: Call) -> bool:
    if words.says(undo.target, words.REPAYING) and words.says(made.target, words.PAYING):
        return True
    stems = {word[:4] for word in words.words(made.target)}
    return any(word[:4] in stems for word in words.words(undo.target))


def _names(undo: Call, made: Call) -> bool:
    """Whether an undo names a call by its receipt, or by the values that it was sent."""
    if made.receipt and made.receipt in {value.lstrip("~@") for value in undo.fields.values()}:
        return True
    if undo.exchange is not None:
        path = {undo.exchange.request.last, *undo.exchange.request.path_ids}
        own_path = made.exchange.request.path_ids if made.exchange else ()
        if path & {*own_path, *(value.lstrip("~@") for value in made.fields.values())}:
            return True
    shared = [name for name in undo.fields if name in made.fields and undo.fields[name][:1] != "~"]
    return bool(shared) and all(undo.fields[name] == made.fields[name] for name in shared)
