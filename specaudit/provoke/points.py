"""Picks the faults that are worth a run, the most telling first."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from specaudit.provoke.calls import Call, Node, Run
from specaudit.recorder.faults.orders import Injection, Kind, Scenario

_CALLS_OF_A_LINE = 2  # a loop's first turn has nothing before it, and the rest are like its second
_OUTAGE = 6  # attempts in a row: more than stripe or boto3 make under their own key

# Lower goes first.
_FIRST, _SECOND, _THIRD, _DEEPER, _LAST = range(5)


class Plan(NamedTuple):
    """A scenario to run, and the call that its last injection aims at."""

    rank: int
    scenario: Scenario
    at: str | None
    skipped: str | None = None  # why it is not to be run


class Planner:
    def __init__(self, clean: Sequence[Run]) -> None:
        self._clean = clean
        self._known = {(call.target, call.stack) for run in clean for call in run.calls}

    def first_plans(self, no_crash: str | None) -> list[Plan]:
        """`no_crash` says why a crash cannot be judged, if it cannot."""
        run = self._clean[0]
        counts = [Counter((call.target, call.stack) for call in each.calls) for each in self._clean]
        has_rivals = len({call.actor for call in run.calls}) > 1
        plans = []
        for call, turn, aim in _points(run.calls):
            follows_effect = any(each.position < call.position for each in run.effects[:1])
            # A tool that sends nothing has no deadline of a client's, and matters only in a race.
            may_have_deadline = call.actor != "main" and call.exchange is not None
            can_race = call.role != "model" and (has_rivals or may_have_deadline)
            for rank, kind in _kinds(call, follows_effect, can_race):
                skipped = no_crash if kind == "crash" else None
                if call.outcome == "unknown" or call.is_unsent:
                    skipped = "the call gets no answer in a clean run either"
                if any(count[call.target, call.stack] <= turn for count in counts):
                    skipped = "not every clean run makes this call"
                # The second turn of a loop matters most for a refusal, which restarts the loop.
                rank = _THIRD if turn and kind != "503" else rank
                plans.append(Plan(rank, (_injection(aim, kind),), call.at, skipped))
        for node, _, aim in _points(run.nodes):
            assert isinstance(node, Node)
            if node.has_effect and (node.can_retry or node.was_interrupted):
                kind = "retry" if node.can_retry else "resume"
                plans.append(Plan(_FIRST, (_injection(aim, kind),), node.at))
        return plans

    def next_plans(self, plan: Plan, run: Run) -> Iterator[Plan]:
        """What a harmless run makes worth trying."""
        if len(run.scenario) > 1 or run.scenario[0].kind in ("crash", "resume"):
            return
        (injection,) = run.scenario
        struck = next((call for call in run.calls if call.struck_by is not None), None)
        if struck is not None and injection.kind == "503" and plan.scenario[0].times == 1:
            later = [call for call in run.calls if call.position > struck.position]
            if any(call.target == struck.target for call in later):
                # It tries again, so see what it does once its tries are spent.
                yield Plan(_SECOND, (replace(injection, times=_OUTAGE),), plan.at)
            if struck.role != "effect":
                yield Plan(_LAST, (replace(injection, kind="timeout"),), plan.at)
            elif struck.exchange and any(call.role == "effect" for call in later):
                # It may take any 5xx for a refusal.
                yield Plan(_THIRD, (replace(injection, kind="504"),), plan.at)
        for call, _, aim in _points(run.calls):
            is_after_effect = any(each.position < call.position for each in run.effects[:1])
            is_answered = (
                call.struck_by is None and call.outcome != "unknown" and not call.is_unsent
            )
            if is_answered and (call.target, call.stack) not in self._known:
                self._known.add((call.target, call.stack))
                kinds: list[Kind] = ["timeout", "reset"] if call.role == "effect" else ["503"]
                for kind in kinds if call.role == "effect" or is_after_effect else ():
                    yield Plan(_DEEPER, (injection, _injection(aim, kind)), call.at)


def _kinds(call: Call, follows_effect: bool, can_race: bool) -> Iterator[tuple[int, Kind]]:
    if isinstance(call, Node):
        return
    if call.role == "effect":
        yield _FIRST, "timeout"
        yield _FIRST, "crash"
        yield _SECOND, "reset"
        # With no effect before it, a refusal can only uncover a fallback.
        yield _SECOND if follows_effect else _THIRD, "503"
    elif follows_effect:
        yield _SECOND, "503"
    if can_race:
        yield _SECOND, "slow"


def _injection(aim: Injection, kind: Kind) -> Injection:
    return replace(aim, kind=kind, times=_OUTAGE if kind == "reset" else 1)


def _points(calls: Sequence[Call]) -> Iterator[tuple[Call, int, Injection]]:
    """The first calls from each place, each with its turn there and an injection aimed at it."""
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
            yield call, turn, Injection("timeout", call.target, numbers[call.target, actor], actor)
