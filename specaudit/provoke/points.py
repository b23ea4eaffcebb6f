"""Picks the faults that are worth a run, the most telling first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from specaudit.provoke.applications import is_undo
from specaudit.provoke.runs import Call, Run
from specaudit.recorder import words
from specaudit.recorder.faults.orders import Injection, Kind, Scenario

_CALLS_OF_A_LINE = 2  # a loop's first turn has nothing before it, and the rest are like its second
_OUTAGE = 6  # attempts in a row: more than stripe or boto3 make under their own key

# Lower goes first.
_FIRST, _SECOND, _THIRD, _DEEPER, _LAST = range(5)


class Plan(NamedTuple):
    """A scenario to run, and the line of the call that its last injection aims at."""

    rank: int
    scenario: Scenario
    at: str | None
    skipped: str | None = None  # why it is not to be run


class _Point(NamedTuple):
    """A call of one run, and how to find it in the next."""

    call: Call
    turn: int  # among the calls from its place in the program
    number: int
    actor: str | None
    follows_effect: bool

    def struck(self, kind: Kind) -> Injection:
        # A service that has declined a request declines each retry of it too.
        times = _OUTAGE if kind in ("reset", "402", "409") else 1
        return Injection(kind, self.call.target, self.number, self.actor, times)


class Planner:
    def __init__(self, clean: Sequence[Run]) -> None:
        self._first = clean[0]
        self._counts = [Counter((call.target, call.stack) for call in run.calls) for run in clean]
        self._known = {place for counts in self._counts for place in counts}

    def first_plans(self, no_crash: str | None) -> Iterator[Plan]:
        """`no_crash` says why a crash cannot be judged, if it cannot."""
        run = self._first
        has_rivals = len({call.actor for call in run.calls}) > 1
        for point in _points(run, run.calls):
            call, skipped = point.call, None
            if any(count[call.target, call.stack] <= point.turn for count in self._counts):
                skipped = "not every clean run makes this call"
            elif not call.is_answered:
                skipped = "the call gets no answer in a clean run either"
            for rank, kind in _kinds(point, has_rivals) if call.exchange or call.tool else ():
                # The second turn of a loop matters most for a refusal, which restarts the loop.
                rank = _THIRD if point.turn and kind != "503" else rank
                why = skipped or (no_crash if kind == "crash" else None)
                yield Plan(rank, (point.struck(kind),), call.at, why)
        for point in _points(run, run.nodes):
            if point.call.rerun:
                yield Plan(_FIRST, (point.struck(point.call.rerun),), point.call.at)

    def next_plans(self, plan: Plan, run: Run) -> Iterator[Plan]:
        """What a harmless run makes worth trying."""
        if len(run.scenario) > 1 or run.first_fault in ("crash", "resume"):
            return
        (injection,) = run.scenario
        if run.struck and injection.kind == "503" and plan.scenario[0].times == 1:
            struck, later = run.struck[0], run.after(run.struck[0])
            if any(call.target == struck.target for call in later):
                # It tries again, so see what it does once its tries are spent.
                yield Plan(_SECOND, (replace(injection, times=_OUTAGE),), plan.at)
            if struck.role != "effect":
                yield Plan(_LAST, (replace(injection, kind="timeout"),), plan.at)
            elif struck.exchange and any(call.role == "effect" for call in later):
                # It may take any 5xx for a refusal.
                yield Plan(_THIRD, (replace(injection, kind="504"),), plan.at)
        # Undos and fallbacks are seen only now.
        for point in _points(run, run.calls):
            call = point.call
            if call.struck_by or not call.is_answered or (call.target, call.stack) in self._known:
                continue
            self._known.add((call.target, call.stack))
            if call.role == "effect":
                yield Plan(_DEEPER, (injection, point.struck("timeout")), call.at)
                yield Plan(_DEEPER, (injection, point.struck("reset")), call.at)
            elif point.follows_effect:
                yield Plan(_DEEPER, (injection, point.struck("503")), call.at)


def _kinds(point: _Point, has_rivals: bool) -> Iterator[tuple[int, Kind]]:
    """The faults for a request or a tool call, each with its rank."""
    call = point.call
    if call.role == "effect":
        yield _FIRST, "timeout"
        yield _FIRST, "crash"
        yield _SECOND, "reset"
        # With no effect before it, a refusal can only uncover a fallback.
        yield _SECOND if point.follows_effect else _THIRD, "503"
        if kind := _decline(point):
            yield _THIRD, kind
    elif point.follows_effect:
        yield _SECOND, "503"
    # A tool that sends nothing has no deadline of a client's, and matters only in a race.
    may_have_deadline = call.is_timed or (call.actor != "main" and call.exchange is not None)
    if call.role != "model" and (has_rivals or may_have_deadline):
        yield _SECOND, "slow"


def _decline(point: _Point) -> Kind | None:
    """The 4xx that a request may get in earnest: a declined payment, or a thing that is gone."""
    call = point.call
    # A program may rightly take a 4xx in answer to an undo to mean that nothing is left to undo.
    if call.exchange is None or call.method != "POST" or is_undo(call):
        return None
    if call.exchange.request.protocol is not None:  # AWS, GraphQL and JSON-RPC have their own ways
        return None
    if words.says(call.target, words.PAYING):
        return "402"
    return "409" if point.follows_effect else None


def _points(run: Run, calls: Sequence[Call]) -> Iterator[_Point]:
    """The first of these calls from each place in the program."""
    actors = defaultdict(set)
    for call in calls:
        actors[call.target].add(call.actor)
    numbers, turns = Counter[object](), Counter[object]()
    for call in calls:
        # Tasks run in no fixed order, so where several make a call, each counts its own.
        actor = call.actor if len(actors[call.target]) > 1 else None
        numbers[call.target, actor] += 1
        turn = turns[call.target, call.stack]
        turns[call.target, call.stack] += 1
        if turn < _CALLS_OF_A_LINE:
            follows_effect = any(each.position < call.position for each in run.effects[:1])
            follows_effect |= any(row.ts < call.ts for row in run.rows[:1])
            yield _Point(call, turn, numbers[call.target, actor], actor, follows_effect)
