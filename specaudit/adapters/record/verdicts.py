"""Judges each repeat in a record: whether there is evidence that it was meant, or that it was not.

A call is compared with the latest equal one in its scope. Where there is none, `rewording.py` looks
for one that it repeats in other words.
"""

from collections.abc import Iterable

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Repeats, judge
from specaudit.adapters.common.transcript import Cause, Verdict
from specaudit.adapters.record import causes, rewording
from specaudit.adapters.record.model import Frame, Invocation, RecordedCall, lineage
from specaudit.adapters.record.processes import Processes
from specaudit.recorder import words
from specaudit.recorder.facts import ToolCall
from specaudit.recorder.meaning import Exchange

_Judgement = tuple[Verdict, Cause | None]
_MEANT: _Judgement = "meant", None
_ABANDONED = Cause("it is on a timeline that time travel or a restart left behind")


def judge_all(
    calls: list[RecordedCall], exchanges: Iterable[Exchange], processes: Processes
) -> None:
    """Pass a verdict on each call that follows one like it. They come in the order of making."""
    equal, reruns = _EqualCalls(processes), rewording.Reruns(calls)
    for call in calls:
        equal.judge(call)
        reruns.judge(call)
        if call.cause is None and (task := call.frame.task) and task.step.timeline.lost:
            call.cause = _ABANDONED
    rewording.judge_after_failures(calls)
    rewording.judge_batches(calls)
    rewording.judge_updates(calls, exchanges)


class _EqualCalls:
    def __init__(self, processes: Processes) -> None:
        self._processes = processes
        self._repeats = Repeats[RecordedCall]()
        self._perhaps_regular: set[RecordedCall] = set()  # retries, unless the series goes on

    def judge(self, call: RecordedCall) -> None:
        if (found := self._repeats.add(call, call, call.frame.scope)) is None:
            return
        earlier = found.context
        verdict, cause = (self._forgotten if found.is_forgotten else self._known)(earlier, call)
        if verdict == "unmeant" and _is_stream(call):  # its content was not compared
            verdict = "reworded"
        judge(call, verdict, earlier, cause)
        # A series that goes on after a success was no retry, even if it began with a failure.
        while verdict == "meant" and earlier in self._perhaps_regular and earlier.earlier:
            self._perhaps_regular.remove(earlier)
            earlier.verdict, earlier.cause = _MEANT
            earlier = earlier.earlier

    def _forgotten(self, earlier: RecordedCall, later: RecordedCall) -> _Judgement:
        """The later call's caller did not know that the earlier call had succeeded."""
        rival = None if later.frame.task else _rival_branch(earlier, later)
        if rival := rival or self._in_parallel(earlier, later):
            return rival
        if _may_repeat(later) and causes.in_one_step(earlier, later):
            return _MEANT
        if (
            later.exchange
            and earlier.frame is later.frame
            and not causes.retried_by(earlier, later)
        ):
            if earlier.verdict == "meant":
                return _MEANT  # the next beat of a heartbeat is no retry of one that was lost
            self._perhaps_regular.add(later)
        return "unmeant", causes.ran_again(earlier, later)

    def _known(self, earlier: RecordedCall, later: RecordedCall) -> _Judgement:
        """The earlier call had succeeded. The repeat is meant only if the record shows that."""
        if rival := _rival_branch(earlier, later):
            return rival
        if _may_repeat(later):
            return _MEANT
        if causes.redoes(earlier, later) or causes.went_round(earlier, later):
            return "unmeant", causes.ran_again(earlier, later)
        first, again = causes.apart(earlier, later)
        one, other = _asked(first), _asked(again)
        if one and other and _were_asked_together(one, other):
            return "unexplained", Cause("the model asked for it twice in one turn")
        if earlier.frame.job is not later.frame.job:
            return _after_new_input(earlier.frame, later.frame)
        if join := causes.join_of(first, again):
            return "unmeant", join
        if other:
            return _asked_again(one, other) if one else _MEANT
        if parallel := self._in_parallel(earlier, later):
            return parallel
        judgement = _in_turn(earlier, later)
        if judgement is not _MEANT and earlier.fact.stack == later.fact.stack:
            self._perhaps_regular.add(later)
        return judgement

    def _in_parallel(self, earlier: RecordedCall, later: RecordedCall) -> _Judgement | None:
        """The verdict on calls by two threads, tasks or processes that no graph keeps apart."""
        kind = self._processes.rival(earlier.fact.actor, earlier.ended, later.fact.actor)
        if kind is None:
            return None
        is_apart = causes.in_different_tries(earlier, later)
        if is_apart or causes.retried_by(earlier, later) or _asked(later.frame.in_its_try()):
            return None
        if _may_repeat(later):
            return _MEANT
        cause = Cause(f"another {kind} had made the same call", causes.ONCE_OR_REPEATABLE)
        return "unexplained" if kind == "process" and earlier.succeeded else "unmeant", cause


def _may_repeat(call: RecordedCall) -> bool:
    """Whether the policy allows equal calls, or a stream keeps us from knowing that they are."""
    return call.tool.entry.repeatable or _is_stream(call)


def _is_a_beat(call: RecordedCall) -> bool:
    """Whether its name says that each pass of a loop sends it, whatever became of the last."""
    return words.verb(call.tool.name) in words.BEATING


def _is_stream(call: RecordedCall) -> bool:
    return call.exchange is not None and call.exchange.request.streamed


def _rival_branch(earlier: RecordedCall, later: RecordedCall) -> _Judgement | None:
    """A repeat is not meant if a rival branch made the first call, or a loser did."""
    if not (earlier.actor.unit.speculative or earlier.actor.unit.parent):
        return None
    around = list(lineage(later.actor))
    for branch in lineage(earlier.actor):
        if branch in around:
            break
        has_lost = branch.lost and not any(one.unit.speculative for one in around)
        if branch.unit.speculative and (has_lost or any(b.unit is branch.unit for b in around)):
            return "unmeant", Cause(f"the branch {branch.name} had made the same call")
    return None


def _asked(frames: list[Frame]) -> Frame | None:
    """The first of these that is a tool's call for which a model asked."""
    for frame in frames:
        if isinstance(frame.fact, ToolCall) and frame.fact.call_id:
            return frame
    return None


def _were_asked_together(one: Frame, other: Frame) -> bool:
    """Whether one message of the model asked for both or, if that is not known, they overlapped."""
    if one.asked[0] != other.asked[0]:
        return False
    return one.asked[0] is not None or (one.parent, one.wave) == (other.parent, other.wave)


def _asked_again(earlier: Frame, later: Frame) -> _Judgement:
    """A model means its repeat if it could see the first result, and nothing urged it to retry."""
    one, other = earlier.fact, later.fact
    assert isinstance(one, ToolCall)
    assert isinstance(other, ToolCall)
    if one.tool != other.tool or other.seen is None:
        return _MEANT
    if one.call_id not in other.seen:
        if handoff := earlier.task and earlier.task.step.handoff:
            why = f"the handoff by {handoff} dropped the first result, so the model asked again"
            return "unmeant", Cause(why, "let the model make one call a turn when it may hand off")
        return "unexplained", Cause("the model asked again, and could not see the first result")
    if other.prompted and _outermost_run(earlier) is _outermost_run(later):
        return "unexplained", Cause("the model asked again after a prompt to retry")
    return _MEANT


def _outermost_run(frame: Frame) -> Invocation | None:
    return next((outer.run for outer in reversed(frame.outward()) if outer.run), None)


def _after_new_input(earlier: Frame, later: Frame) -> _Judgement:
    """A person asked again, unless a paused job was given its input again in place of a resume."""
    first, again = earlier.job, later.job
    is_same_input = first and again and first.input and first.input == again.input
    if is_same_input and first and first.end and first.end.how == "interrupted":
        why = "the paused graph was invoked again with its input, and so began afresh"
        return "unexplained", Cause(why, "resume it with Command(resume=...)")
    return _MEANT


def _in_turn(earlier: RecordedCall, later: RecordedCall) -> _Judgement:
    """One run made both calls, which is meant unless an error came between them."""
    failed_at, failed = later.error
    if earlier.verdict == "meant" or earlier.fact.handling:
        return _MEANT
    if later.fact.handling:
        why = f"it was made again {causes.while_handling(later)}"
    elif failed_at > earlier.place.order and earlier.fact.stack == later.fact.stack:
        why = f"the same code ran again after {failed} failed"
    elif earlier.raised_before(later) and not _is_a_beat(later):
        why = f"{causes.RAISED}, and the call was made again"
    else:
        return _MEANT
    return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
