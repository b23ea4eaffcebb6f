"""Tells a repeat that was meant from one that was not.

`Memory` numbers each call by how many equal calls its caller knows to have succeeded. A caller
whose state was rewound, retried or resumed has forgotten the first call, and takes the same number.
`Repeats` finds the earlier call, and the source gives one of four verdicts:

- `unmeant`: it has the same number, or the framework is known to have repeated it. The two calls
  share an intent, which is a `duplicate-effect` unless a key or a refusal makes it harmless.
- `reworded`: the same step ran again and sent other words. This `duplicate-effect` is not certain.
- `meant`: there is evidence that a second call was wanted.
- `unexplained`: there is no evidence either way. This is the hazard `repeated-effect`.
"""

import re
from collections.abc import Hashable
from itertools import islice
from typing import Any, Generic, TypeVar

from msgspec import Struct

from specaudit.adapters.common.transcript import Call, Cause, Verdict
from specaudit.redact import DIGEST, is_secret, leaves

# Remedies. A rule's fix speaks of journals, and these say the same in a framework's own terms.
AFTER_INTERRUPT = "move the call after the interrupt(), or into a node or @task of its own"
APART_FROM_SIBLING = "give the call a node, a @task or a Send of its own"
RETRY_REFUSALS = "retry it only on errors that mean nothing was applied, and list them in failed_on"
ASK_FIRST = "have the tool ask the service whether it is done before it sends"
AFTER_THE_CHOICE = "make the call once, after the parallel work has joined"
OUT_OF_THE_RETRY = "move the call out of what is retried"

Context = TypeVar("Context")


def judge(call: Call, verdict: Verdict, earlier: Call, cause: Cause | None = None) -> None:
    """Say how a call stands to an earlier one. A later verdict replaces this one."""
    call.verdict, call.earlier = verdict, earlier
    if cause is not None:
        entry = earlier.tool.entry
        # Where a key could be the cure, the rule's own fix is the better one.
        has_other_cure = earlier.outcome == "failed" or entry.key or entry.keyless
        call.cause = Cause(cause.why) if has_other_cure else cause


class Earlier(Struct, Generic[Context]):
    """An earlier call, and whatever its source keeps about where it was made."""

    call: Call
    context: Context
    is_forgotten: bool  # the later call has the same number


class Repeats(Generic[Context]):
    """The latest call of each kind, in each scope that the source names."""

    def __init__(self) -> None:
        self._latest: dict[Hashable, tuple[Call, Context]] = {}  # by scope, effect and identity
        self._by_number: dict[Hashable, tuple[Call, Context]] = {}  # those before the latest
        self._steps: dict[Hashable, _Step[Context]] = {}

    def add(self, call: Call, context: Context, scope: Hashable) -> Earlier[Context] | None:
        """Note a numbered call, and return the equal call that it follows.

        The verdict starts as `unmeant` if that one is forgotten, and else as `unexplained`.
        """
        if not call.tool.matters:
            return None
        equal = scope, call.tool.effect, call.identity
        latest, self._latest[equal] = self._latest.get(equal), (call, context)
        if latest is None:
            return None
        self._by_number[equal, latest[0].lane, latest[0].nth] = latest
        forgotten = self._by_number.get((equal, call.lane, call.nth))
        earlier = Earlier(*(forgotten or latest), forgotten is not None)
        judge(call, "unmeant" if forgotten else "unexplained", earlier.call)
        return earlier

    def reworded(
        self,
        call: Call,
        context: Context,
        step: Hashable,
        run: Hashable,
        memory: "Memory | None" = None,
    ) -> Earlier[Context] | None:
        """The call that an earlier run of this step made in other words, if there is one.

        Give it each call of a step that may run again, after `add`. `run` names this run of it.
        A call that `memory` knows of is not being repeated, since its result was saved.
        """
        entry = call.tool.entry
        if not call.tool.matters or entry.identity is not None or entry.keyless:
            return None
        key = step, call.tool.effect
        calls = self._steps.get(key) or self._steps.setdefault(key, _Step(run))
        if run != calls.run:
            older = islice(calls.unmatched.items(), _TWINS_TRIED)
            calls = self._steps[key] = _Step(run, {}, calls.made | dict(older))
        calls.made[call] = context
        if not calls.unmatched:  # as in a step's first run
            return None
        if call.earlier and call.verdict == "unmeant":
            calls.unmatched.pop(call.earlier, None)
            return None
        for earlier in islice(calls.unmatched, _TWINS_TRIED):
            if not (memory and memory.knows(earlier)) and differ_in_wording(earlier, call):
                judge(call, "reworded", earlier)
                return Earlier(earlier, calls.unmatched.pop(earlier), True)
        return None


class _Step(Struct, Generic[Context]):
    """The calls of one effect that a step has made in its latest run, and in earlier ones."""

    run: Hashable
    made: dict[Call, Context] = {}
    unmatched: dict[Call, Context] = {}  # not made again so far; the last run's come first


_TWINS_TRIED = 50  # a step makes its calls in much the same order each time
_PROSE_NAME = re.compile(
    r"(?i)(?<![a-z])(subject|title|body|text|message|content|summary|note|reason|comment)s?$"
)
# What a program says about the attempt, and not about what is to be done.
_WORD_START = "(?:(?<![A-Za-z])|(?<=[a-z])(?=[A-Z]))"
_PER_ATTEMPT = re.compile(
    rf"{_WORD_START}(?i:attempts?|retry|retries|tries|nonce|timestamp|sent|sent_?at|trace_?id"
    r"|signature|sig|sign|hmac)$"
)
# The same, if the recorder found that the value is a UUID or the time of sending.
_TIME_NAME = re.compile(rf"{_WORD_START}(?i:time|ts|date|at|created|issued|iat|exp|expires)$")
# Three words, or a field of a request that the recorder marks as prose.
_PROSE = re.compile(r"\S\s+\S+\s+\S|^~hmac:")
# A UUID or a time, which the recorder marks with `@`.
_GENERATED = re.compile(
    r"@hmac:|[\da-fA-F]{8}(-?[\da-fA-F]{4}){3}-?[\da-fA-F]{12}$"
    r"|\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d|1\d{9}\.\d+$"
)


def differ_in_wording(
    one: Call, other: Call, *, in_prose: bool = True, or_in_ids: bool = True
) -> bool:
    """Whether two calls differ only in prose and generated ids, and not in whom or how much.

    Leave ids out where the second call may well be for the next item, and prose where it may
    well be another message.
    """
    if isinstance(one.args, str) or isinstance(other.args, str):
        return False
    first = dict(leaves(one.tool.essence(one.args)))
    second = dict(leaves(other.tool.essence(other.args)))
    for name in first.keys() | second.keys():
        values = str(first.get(name, "")), str(second.get(name, ""))
        if values[0] == values[1] or _PER_ATTEMPT.search(name):
            continue
        if values[1].startswith("@hmac:") and _TIME_NAME.search(name):
            continue
        is_prose = _PROSE_NAME.search(name) or any(map(_PROSE.search, values))
        if "request" not in one.ids and not is_secret(name):  # a long text is kept as its digest
            is_prose = is_prose or any(map(DIGEST.fullmatch, values))
        if not ((in_prose and is_prose) or (or_in_ids and _GENERATED.match(values[1]))):
            return False
    return True


_CallKey = tuple[str, str, str]
_Done = tuple[int, frozenset[int]]  # every number below the first, and these beside
_NOTHING: _Done = (0, frozenset())


class Turn:
    """Calls asked for together. One call id keeps its number, and distinct ids differ."""

    __slots__ = ("_exact", "_held", "_lowest", "_numbers")

    def __init__(self, *, exact: bool = False) -> None:
        # If it is not known to be one turn, a new id may be a second try at a call that failed.
        self._exact = exact
        self._numbers: dict[tuple[_CallKey, str], int] = {}
        self._held: dict[tuple[_CallKey, int], None] = {}
        self._lowest: dict[_CallKey, int] = {}

    def claim(self, call_key: _CallKey, call_id: str, done: _Done) -> int:
        """The number of the call with this id."""
        number = self._numbers.get((call_key, call_id))
        if number is None:
            number = max(done[0], self._lowest.get(call_key, 0))
            while (call_key, number) in self._held or number in done[1]:
                number += 1
            self._numbers[call_key, call_id] = self._lowest[call_key] = number
        self._held[call_key, number] = None
        return number

    def release(self, call: Call) -> None:
        """Let another id take the number of a call that failed or was forgotten."""
        if not self._exact:
            self._held.pop((call.call_key, call.nth), None)
            self._lowest[call.call_key] = min(call.nth, self._lowest[call.call_key])


class Memory(Struct, eq=False):
    """The successes that a task, a checkpoint or a workflow knows of."""

    _known: Any = None  # a map that its copies share; see `_put`
    _start: Any = None  # that map, as it was when this memory was made
    _lane: str = ""
    _recent: dict[_CallKey, _Done] = {}  # what the map does not hold yet
    _learned: list[tuple[_CallKey, int]] = []
    _claims: dict[Call, Turn] = {}

    def copy(self) -> "Memory":
        """A memory that starts from this one and goes its own way."""
        while self._recent:
            self._known = _put(self._known, *self._recent.popitem())
        return Memory(self._known, self._known, self._lane)

    def number(self, call: Call, turn: Turn | None = None, call_id: str | None = None) -> None:
        """Give a call its number."""
        call.lane = self._lane
        call_key = call.call_key
        done = self._done(call_key)
        call.nth = done[0]
        if turn is not None and call_id is not None:
            call.nth = turn.claim(call_key, call_id, done)
            self._claims[call] = turn

    def enter(self, call: Call) -> None:
        """Make this copy of a caller's memory that of the calls which `call` makes."""
        if call.nth and call.nth > self._done(call.call_key)[0]:
            # Neither of two equal calls in one turn has forgotten what the other one does.
            self._lane += f" in call {call.nth + 1} of {call.tool.name}"

    def knows(self, call: Call) -> bool:
        """Whether it has learned that this call succeeded."""
        floor, others = self._done(call.call_key)
        return call.nth < floor or call.nth in others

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
        if other._learned and other._start is self._known and not self._recent:
            # This one has learned nothing since, so it can take over the other's map.
            self._known, self._recent = other._known, other._recent.copy()
            self._learned += other._learned
        else:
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
        floor, others = self._done(call_key)
        if number == floor and not others:
            self._recent[call_key] = floor + 1, others
        elif number >= floor:
            numbers = {number, *others}
            while floor in numbers:
                numbers.remove(floor)
                floor += 1
            self._recent[call_key] = floor, frozenset(numbers)

    def _done(self, call_key: _CallKey) -> _Done:
        done = self._recent.get(call_key)
        return done or (self._known and _get(self._known, call_key)) or _NOTHING


# Any checkpoint can be returned to, so each keeps its own map. They share all but what changed:
# a map is three levels of lists, indexed by parts of the key's hash, with small dicts for leaves.
_NO_CHILDREN: list[Any] = [None] * 16


def _get(root: Any, call_key: _CallKey) -> _Done | None:
    code = hash(call_key)
    middle = root[code & 15]
    last = middle and middle[code >> 4 & 15]
    leaf = last and last[code >> 8 & 15]
    return leaf.get(call_key) if leaf else None


def _put(root: Any, call_key: _CallKey, done: _Done) -> Any:
    code = hash(call_key)
    root = (root or _NO_CHILDREN).copy()
    middle = root[code & 15] = (root[code & 15] or _NO_CHILDREN).copy()
    last = middle[code >> 4 & 15] = (middle[code >> 4 & 15] or _NO_CHILDREN).copy()
    last[code >> 8 & 15] = {**(last[code >> 8 & 15] or {}), call_key: done}
    return root
