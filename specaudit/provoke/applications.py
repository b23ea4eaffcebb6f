"""What a run's attempts came to: which of them the service took for one, and what was undone."""

from collections import defaultdict
from collections.abc import Container, Hashable, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase

from specaudit.provoke.runs import Call, Run
from specaudit.recorder import meaning, updates, words
from specaudit.recorder.messages import fields_of

# The grounds for taking two attempts for one. All but the first are presumed, and are reported.
KNOWN = "the key or the protocol says so"
SAME_ID = "the service returned the same id"
_SAME_ANSWER = "the service made no id and gave the same answer"
_OWN_ID = "it carries the same id of its own"
_SETS_STATE = "it seems to set a state"

_MOST_CANDIDATES = 20
_MOST_UNDOABLE = 500  # how far back an undo that names no id is matched by its values


@dataclass(eq=False)
class Application:
    """One thing that a service really did, and the attempts that asked for it."""

    attempts: list[Call]
    undos: "list[Application]" = field(default_factory=list)
    undoes: "Application | None" = None
    builds_on: "Application | None" = None  # it read what that one wrote, and changed it further
    ground: str = KNOWN
    is_guess: bool = False  # it has no undoing verb, and is taken for an undo only to excuse a run

    @property
    def call(self) -> Call:
        return self.attempts[0]

    @property
    def content(self) -> Hashable:
        """Equal for applications that were asked for in the same words."""
        return self.call.effect, self.call.content

    @property
    def site(self) -> Hashable:
        """Equal for applications of one effect that the program reached by the same lines."""
        return self.call.effect, self.call.stack

    @property
    def stands(self) -> bool:
        return not self.undos and self.undoes is None

    @property
    def sure_undos(self) -> "list[Application]":
        return [undo for undo in self.undos if not undo.is_guess]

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
    informed = updates.after_a_read(call.exchange for call in run.calls if call.exchange)
    was_crashed = any(injection.kind == "crash" for injection in run.scenario)
    made: list[Application] = []
    by_mark: dict[Hashable, list[Application]] = defaultdict(list)
    undos = _Undos(made, calls, usual)
    for call in calls:
        marks, base = _marks(call), None
        for joined in (each for mark in marks for each in by_mark[mark][-_MOST_CANDIDATES:][::-1]):
            if call.exchange in informed and _changes_further(call, joined):
                base = base or joined
            elif ground := _ground_to_join(call, joined, was_crashed):
                joined.attempts.append(call)
                joined.ground = ground
                break
        else:
            joined = Application([call], builds_on=base)
            undos.aim(joined)
            made.append(joined)
            for mark in marks:
                by_mark[mark].append(joined)
        undos.add(call, joined)
    return made


# Joining attempts


def _marks(call: Call) -> list[Hashable]:
    """A call can only be a repeat of one that shares one of these with it."""
    receipt = None if call.is_fake else call.receipt  # a constant would match every call
    written = call.path if call.method in updates.METHODS else None
    return [(call.effect, mark) for mark in (call.key, receipt, call.content, written) if mark]


def _ground_to_join(call: Call, application: Application, was_crashed: bool) -> str | None:
    """Why the service is taken to have seen this call as a repeat of that application."""
    first = application.call
    has_same_key = call.key is not None and call.key == first.key
    if call.receipt and first.receipt and call.receipt != first.receipt:
        # A mock that dies with the program forgets its keys, as the real service would not.
        is_excused = call.exchange is None or (was_crashed and call.dies_with_run)
        return KNOWN if has_same_key and is_excused else None
    if has_same_key:
        return KNOWN if call.path == first.path else None
    if _accumulates(call, first):
        return None
    if call.receipt and first.receipt and not call.is_fake:
        return SAME_ID
    if call.path != first.path or application.undos:
        return None
    if call.content != first.content:
        is_restamped = call.method == "PATCH" and not _sets_more(call, first)
        overwrites = call.method == "PUT" or is_restamped
        return _SETS_STATE if overwrites and call.entry.effect_class is None else None
    if call.entry.keyless or call.entry.effect_class is not None:
        return KNOWN if call.entry.keyless else None
    return _ground_for_equal_calls(call, first)


def _ground_for_equal_calls(call: Call, first: Call) -> str | None:
    """The same, for two equal calls that have no key, no receipts and no class to go by."""
    if call.is_replay and not first.is_replay:
        return KNOWN
    if call.exchange is not None and meaning.is_idempotent(call.exchange.request):
        return KNOWN
    if call.method == "PATCH":
        return _SETS_STATE
    if is_undo(call):
        return None if words.says(call.target, words.REPAYING) else KNOWN
    if call.answer and call.answer == first.answer and not call.is_fake:
        return _SAME_ANSWER
    own_ids = words.own_ids(call.target, call.fields)
    if own_ids and all(call.fields[name] == first.fields.get(name) for name in own_ids):
        return _OWN_ID
    changes_nothing = call.answer == first.answer and words.may_set_state(call.target)
    return _SETS_STATE if changes_nothing or words.sets_state(call.target) else None


def _accumulates(call: Call, first: Call) -> bool:
    """Whether it adds to a balance, or bytes to a file, and the reply shows it added again."""
    names = (words.verb(call.target), *call.fields)
    adds = any(words.says(name, words.ACCUMULATING) for name in names)
    is_raw_patch = call.method == "PATCH" and "" in call.fields  # the body has no fields to set
    return (adds or is_raw_patch) and call.answer != first.answer


def _changes_further(call: Call, application: Application) -> bool:
    """Whether an update sets what no earlier attempt did, as a second `balance + 10` does."""
    first = application.call
    if call.path != first.path or call.entry.keyless or (call.key and call.key == first.key):
        return False
    return all(_sets_more(call, each) for each in application.attempts[-_MOST_CANDIDATES:])


def _sets_more(call: Call, earlier: Call) -> bool:
    one, other = call.exchange, earlier.exchange
    return bool(one and other and updates.sets_more(one.request, other.request))


# Undos


def is_undo(call: Call) -> bool:
    is_by_protocol = call.exchange is not None and meaning.is_undo(call.exchange.request)
    return is_by_protocol or words.is_undoing(call.target)


class _Undos:
    """Ties each undo to what it undoes, among the applications that have been `made` so far."""

    def __init__(
        self, made: list[Application], calls: list[Call], usual: Container[str] | None
    ) -> None:
        self._made, self._usual = made, usual
        self._last = {call.effect: call.position for call in calls}
        self._compensators = {call.entry.compensator or "" for call in calls}
        self._ids = meaning.Undos()
        self._by_call: dict[str, Application] = {}

    def add(self, call: Call, application: Application) -> None:
        if call.exchange and application.undoes is None:
            self._ids.add(call.exchange)
            self._by_call[call.id] = application

    def aim(self, undo: Application) -> None:
        """Mark what a new application undoes, if anything."""
        call = undo.call
        named = self._ids.target(call.exchange.request) if call.exchange else None
        target = self._by_call[named.request.id] if named else None
        is_unusual = self._usual is not None and call.effect not in self._usual
        if is_undo(call) or any(fnmatchcase(call.target, glob) for glob in self._compensators):
            undo.undoes = target or self._by_values(call, is_unusual)
        elif target and is_unusual and not words.says(call.target, words.ALERTING):
            # Only a failure path makes it, it names an earlier call, and that call is made again.
            undo.is_guess = self._last[target.call.effect] > call.position
            undo.undoes = target if undo.is_guess else None
        if undo.undoes is not None:
            undo.undoes.undos.append(undo)

    def _by_values(self, call: Call, is_unusual: bool) -> Application | None:
        """The likeliest target of an undo that names no id which a service gave."""
        recent = reversed(self._made[-_MOST_UNDOABLE:])
        others = [a for a in recent if a.undoes is None and a.call.effect != call.effect]
        declared = [a for a in others if fnmatchcase(call.target, a.call.entry.compensator or "")]
        # Shared values are weak evidence: a refund does not undo the mail about its order.
        related = [a for a in others if is_undo(call) and (is_unusual or _is_related(call, a.call))]
        meant = [a for a in declared or related if _names(call, a.call)] or declared
        return min(meant, key=lambda a: (not _is_related(call, a.call), not a.stands), default=None)


def may_take_along(undone: Application, later: Call) -> bool:
    """Whether undoing one thing may undo a later call too, as cancelling a whole order does."""
    is_general = not all(_is_related(undo.call, undone.call) for undo in undone.undos)
    return is_general or _names_the_receipt(later, undone.call)


def _is_related(undo: Call, made: Call) -> bool:
    """Whether their names suggest one thing, as `cancel_booking` and `book_room` do."""
    if words.says(undo.target, words.REPAYING) and words.says(made.target, words.PAYING):
        return True
    stems = {word[:4] for word in words.words(made.target)}
    return any(word[:4] in stems for word in words.words(undo.target))


def _names(undo: Call, made: Call) -> bool:
    """Whether an undo names a call by its receipt, or by the values that it was sent."""
    if _names_the_receipt(undo, made):
        return True
    if undo.exchange is not None:
        path = {undo.exchange.request.last, *undo.exchange.request.path_ids}
        own_path = made.exchange.request.path_ids if made.exchange else ()
        if path & {*own_path, *_digests(made.fields)}:
            return True
    shared = [name for name in undo.fields if name in made.fields and not undo.is_prose(name)]
    return bool(shared) and all(undo.fields[name] == made.fields[name] for name in shared)


def _names_the_receipt(call: Call, made: Call) -> bool:
    if not made.receipt:
        return False
    named = _digests(call.fields).union(call.exchange.request.path_ids if call.exchange else ())
    # A receipt is kept as it is, unless it may be a secret.
    return not named.isdisjoint({made.receipt, *_digests(fields_of(made.receipt))})


def _digests(fields: Mapping[str, str]) -> set[str]:
    return {value.lstrip("~@") for value in fields.values()}
