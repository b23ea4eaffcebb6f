"""Tells a repeat that was meant from one that was not.

A call's number is the lowest that its state does not remember as done. An agent that has seen a
mail go out and sends it again means a second mail. One whose state was rewound, retried or resumed
has forgotten the first, takes the same number, and so repeats the same intent.
"""

from collections import defaultdict
from typing import Any

from specaudit.adapters.common.transcript import Call

_CallKey = tuple[str, str, str]
_Done = tuple[int, frozenset[int]]  # every number below the first, and these beside
_NOTHING: _Done = (0, frozenset())


class Turn:
    """Calls asked for together. One call id keeps its number, and distinct ids differ."""

    def __init__(self, *, exact: bool = False) -> None:
        # If it is not known to be one turn, a new id may be a second try at a call that failed.
        self._exact = exact
        self._numbers: dict[tuple[_CallKey, str], int] = {}
        self._held: defaultdict[_CallKey, set[int]] = defaultdict(set)
        self._lowest: dict[_CallKey, int] = {}

    def claim(self, call_key: _CallKey, call_id: str, done: _Done) -> int:
        """The number of the call with this id."""
        held = self._held[call_key]
        if (call_key, call_id) not in self._numbers:
            number = max(done[0], self._lowest.get(call_key, 0))
            while number in held or number in done[1]:
                number += 1
            self._numbers[call_key, call_id] = self._lowest[call_key] = number
        held.add(self._numbers[call_key, call_id])
        return self._numbers[call_key, call_id]

    def release(self, call: Call) -> None:
        """Let another id take the number of a call that failed or was forgotten."""
        if not self._exact:
            self._held[call.call_key].discard(call.nth)
            self._lowest[call.call_key] = min(call.nth, self._lowest[call.call_key])


class Memory:
    """The successes that a task, a checkpoint or a workflow knows of."""

    __slots__ = ("_claims", "_known", "_lane", "_learned")

    def __init__(self, known: Any = None, lane: str = "") -> None:
        self._known = known
        self._lane = lane
        self._learned: list[tuple[_CallKey, int]] = []
        self._claims: dict[Call, Turn] = {}

    def copy(self) -> "Memory":
        """A memory that starts from this one and goes its own way. It takes constant time."""
        return Memory(self._known, self._lane)

    def number(self, call: Call, turn: Turn | None = None, call_id: str | None = None) -> None:
        """Give a call its number."""
        call.lane = self._lane
        done = _get(self._known, call.call_key)
        call.nth = done[0]
        if turn is not None and call_id is not None:
            call.nth = turn.claim(call.call_key, call_id, done)
            self._claims[call] = turn

    def inside(self, call: Call) -> "Memory":
        """The memory of the calls that this call makes."""
        if call.nth > _get(self._known, call.call_key)[0]:
            # Two equal calls in one turn are both meant, and so is all that each of them does.
            return Memory(self._known, f"{self._lane} in {call.tool.name} #{call.nth + 1}")
        return self.copy()

    def settle(self, call: Call) -> None:
        """Take note of how a call ended."""
        if call.outcome == "ok":
            self._learn(call.call_key, call.nth)
        elif call in self._claims:
            self._claims.pop(call).release(call)

    def assume(self, call: Call) -> None:
        """Take a call for done, however it ended."""
        self._learn(call.call_key, call.nth)

    def absorb(self, other: "Memory") -> None:
        """Learn what the other learned since it was copied."""
        for call_key, number in other._learned:
            self._learn(call_key, number)
        self._claims.update(other._claims)

    def discard(self) -> None:
        """The work that this memory belongs to was thrown away."""
        while self._claims:
            call, turn = self._claims.popitem()
            turn.release(call)

    def _learn(self, call_key: _CallKey, number: int) -> None:
        self._learned.append((call_key, number))
        floor, others = _get(self._known, call_key)
        if number >= floor:
            numbers = {number, *others}
            while floor in numbers:
                numbers.remove(floor)
                floor += 1
            self._known = _put(self._known, call_key, (floor, frozenset(numbers)), _SHIFTS)


# Any checkpoint can be returned to, so each keeps its own map. They share all but what changed:
# a map is a tree of tuples, indexed by parts of the key's hash, with small dicts for leaves.
_SHIFTS = (0, 4, 8, 12)
_WIDTH = 16


def _get(node: Any, call_key: _CallKey) -> _Done:
    code = hash(call_key)
    for shift in _SHIFTS:
        node = node and node[(code >> shift) % _WIDTH]
    return node.get(call_key, _NOTHING) if node else _NOTHING


def _put(node: Any, call_key: _CallKey, done: _Done, shifts: tuple[int, ...]) -> Any:
    if not shifts:
        return {**(node or {}), call_key: done}
    children = list(node or [None] * _WIDTH)
    index = (hash(call_key) >> shifts[0]) % _WIDTH
    children[index] = _put(children[index], call_key, done, shifts[1:])
    return tuple(children)
