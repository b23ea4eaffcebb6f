"""Finds the call that a compensator's call is meant to undo.

Each call is indexed by clues (an id that it returned, its key, its args) within ever wider groups
of callers. An undo takes the best clue that matches, and then the narrowest group.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from specaudit.adapters.common.templates import Unreadable, UnresolvedError, look_up
from specaudit.adapters.common.transcript import Call
from specaudit.redact import as_text

_Names = tuple[str, ...]


class Undoable:
    """The calls so far that one compensator can undo."""

    def __init__(self) -> None:
        self._order: dict[Call, int] = {}
        self._shapes: dict[_Names, Call] = {}  # a call for each set of argument names
        self._compared: set[_Names] = set()  # the sets of args that calls are indexed by
        self._calls: defaultdict[object, list[Call]] = defaultdict(list)  # by clue and group
        self._latest: dict[object, Call] = {}  # the same, even if it was undone
        self._undone: set[Call] = set()
        # For each undo: its target, and how many calls there were by then.
        self._targets: dict[object, tuple[Call, int]] = {}

    def add(self, call: Call, receipt: str | None, key: str | None) -> None:
        """Note a call of the effect."""
        self._order[call] = len(self._order)
        self._shapes[tuple(_args(call))] = call
        for handle in {receipt, *_ids_returned(call)} - {None}:
            self._index(call, ("handle", handle))
        for value in {key, _sole_value(call)} - {None}:
            self._index(call, ("value", value))
        for names in self._compared:
            self._index(call, _values(call, names))

    def target(self, undo: Call) -> Call | None:
        """The caller's latest matching call that stands; else a loser's, else anyone's."""
        for clue in self._clues(undo):
            keys = [(clue, group) for group in _groups(undo, lost=True)]
            if clue == ((), ()):
                del keys[1:]  # with nothing to compare, only the caller's own calls will do
            if known := [key for key in keys if key in self._latest]:
                return self._choose(undo, known)
        return None

    def _choose(self, undo: Call, keys: list[tuple[object, tuple[str, ...]]]) -> Call:
        if keys[0][1][0] == "branch" and undo.actor and undo.actor.unit.parent:
            del keys[1:]  # a candidate that undoes twice does not reach for a rival's
        standing = next(filter(None, map(self._standing, keys)), None)
        # A retry of an undo aims where it did before, unless the effect has been sent again.
        same_undo = (_groups(undo, lost=False)[0], undo.call_key, undo.nth)
        earlier, calls_then = self._targets.get(same_undo, (None, 0))
        if earlier and (standing is None or self._order[standing] < calls_then):
            return earlier
        target = standing or self._latest[keys[0]]
        self._targets[same_undo] = target, len(self._order)
        self._undone.add(target)
        return target

    def _standing(self, key: object) -> Call | None:
        calls = self._calls[key]
        while calls and (calls[-1] in self._undone or calls[-1].outcome == "failed"):
            calls.pop()
        return calls[-1] if calls else None

    def _clues(self, undo: Call) -> Iterator[object]:
        """What may tie an undo to a call, the most telling first."""
        args = undo.tool.essence(_args(undo))
        scalars = [as_text(value) for value in _args(undo).values() if isinstance(value, str | int)]
        yield from (("handle", value) for value in scalars)
        for sample in self._shapes.values():
            shared = tuple(sorted(args.keys() & sample.tool.essence(_args(sample)).keys()))
            if shared or not args:
                yield self._compare(undo, shared)
            if identity := sample.tool.entry.identity:
                yield self._compare(undo, tuple(identity))
        if not any(_named(args).intersection(names) for names in self._shapes):
            yield from (("value", value) for value in scalars)

    def _compare(self, undo: Call, names: _Names) -> object:
        if names not in self._compared:
            self._compared.add(names)
            for call in self._order:
                self._index(call, _values(call, names))
        return _values(undo, names)

    def _index(self, call: Call, clue: object) -> None:
        if clue is not None:
            for group in _groups(call, lost=bool(call.actor and call.actor.lost)):
                self._calls[clue, group].append(call)
                self._latest[clue, group] = call


def _groups(call: Call, *, lost: bool) -> list[tuple[str, ...]]:
    """Ever wider groups of callers that this call's belongs to."""
    if call.actor is None:
        return [("branch",), ("anyone",)]
    unit = call.actor.unit
    losers = [("losers", unit.scope)] if lost else []
    return [("branch", unit.name, call.actor.name), *losers, ("scope", unit.scope), ("anyone",)]


def _args(call: Call) -> dict[str, Any]:
    return {} if isinstance(call.args, Unreadable) else call.args


def _named(args: dict[str, Any]) -> set[str]:
    return {name for name in args if not name.isdecimal()}


def _values(call: Call, names: _Names) -> object:
    with suppress(UnresolvedError):
        return names, tuple(as_text(look_up(name, _args(call))) for name in names)
    return None


def _sole_value(call: Call) -> str | None:
    """What an undo that takes one argument, under a name of its own, would be given."""
    if identity := call.tool.entry.identity:
        return call.identity if len(identity) == 1 else None
    values = list(call.tool.essence(_args(call)).values())
    return as_text(values[0]) if len(values) == 1 else None


def _ids_returned(call: Call) -> list[str]:
    """Ids that the service made up, by which an undo may name the call."""
    result = call.ending.result if call.ending else None
    if isinstance(result, dict):
        found = [value for name, value in result.items() if name.lower().endswith("id")]
    else:
        found = [] if isinstance(result, Unreadable) else [result]
    given = set(map(as_text, _args(call).values()))
    return [as_text(v) for v in found if type(v) in (str, int) and as_text(v) not in given]
