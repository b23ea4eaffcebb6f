"""Judges each repeat in a record: whether there is evidence that it was meant, or that it was not.

A call is compared with the latest equal one in its scope. Where there is none, it may still repeat
a call in other words: in work that ran again, at a join, or after a call that got no answer.
"""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from itertools import pairwise

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Memory, Repeats, differ_in_wording, judge
from specaudit.adapters.common.transcript import Cause, Verdict
from specaudit.adapters.record import causes
from specaudit.adapters.record.model import Frame, Invocation, RecordedCall, Task, lineage
from specaudit.adapters.record.processes import Processes
from specaudit.recorder.facts import Request, ToolCall

_Judgement = tuple[Verdict, Cause | None]
_MEANT: _Judgement = "meant", None
_SERIES_SEARCHED = 10  # requests on each side of a retry, for a sign that it is a regular one
_NO_ANSWER = re.compile(r"Timeout|Connection|Disconnect|^50[24]$")

_SETTLE_FIRST = "ask the service whether the first call arrived, or send both under one key"
_RAISED = "the function that had made the call raised"
_ABANDONED = Cause("it is on a timeline that time travel or a restart left behind")


def judge_all(calls: list[RecordedCall], processes: Processes) -> None:
    """Pass a verdict on each call that follows one like it. They come in the order of making."""
    verdicts = _Verdicts(calls, processes)
    for call in calls:
        verdicts.judge_equal(call)
        verdicts.judge_reworded(call)
        if call.cause is None and (task := call.frame.task) and task.step.timeline.lost:
            call.cause = _ABANDONED
    _judge_after_failures(calls)


class _Verdicts:
    def __init__(self, calls: list[RecordedCall], processes: Processes) -> None:
        self._processes = processes
        self._repeats = Repeats[RecordedCall]()
        self._links = Counter(map(causes.client_link, calls))  # how many attempts each client made
        self._perhaps_regular: set[RecordedCall] = set()  # retries, unless the series goes on
        self._beside_others: dict[Hashable, RecordedCall] = {}  # the last from each line of a node

    def judge_equal(self, call: RecordedCall) -> None:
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

    def judge_reworded(self, call: RecordedCall) -> None:
        fact = call.fact
        line = fact.called_at if isinstance(fact, ToolCall) else fact.at
        for step, run, memory in self._reruns(call, line):
            if twin := self._repeats.reworded(call, call, step, run, memory):
                _judge_in_other_words(call, twin.context, causes.ran_again(twin.context, call))
        if call.frame.task and call.verdict is None:
            self._judge_join(call, call.frame.task, line)

    def _reruns(
        self, call: RecordedCall, line: str | None
    ) -> Iterator[tuple[Hashable, Hashable, Memory | None]]:
        """The work around a call that may run more than once: a node, a retry or a whole graph.

        Each comes as a name for that work, a name for this run of it, and what the run remembered.
        """
        for outer in call.frame.outward():
            if work := outer.try_of if outer.try_of and outer.try_of.tries > 1 else outer.loop:
                yield (work, line), outer, call.memory
        if (job := call.frame.job) and (job.redoes or job.is_redone):
            yield (job.redoes or job, line), job, None
        if call.fact.loop and not call.fact.loop.startswith("queue"):
            loop, _, number = call.fact.loop.partition("/")
            yield (loop, line), number or call, None if number else call.memory
        if (link := causes.client_link(call)) and self._links[link] > 1:
            yield link, call, call.memory

    def _judge_join(self, call: RecordedCall, task: Task, line: str | None) -> None:
        """A node that runs once for each path into it may word its call differently each time."""
        site, entry = (call.frame.job, task.node, call.tool.effect, line), call.tool.entry
        earlier = self._beside_others.pop(site, None)
        if len(task.step.tasks) > 1:
            self._beside_others[site] = call
        if earlier is None or entry.identity is not None or entry.keyless:
            return
        if causes.in_one_step(earlier, call) or not differ_in_wording(
            earlier, call, or_in_ids=False
        ):
            return
        if join := causes.join_of(*causes.apart(earlier, call)):
            _judge_in_other_words(call, earlier, join)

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
        return self._in_parallel(earlier, later) or _in_turn(earlier, later)

    def _in_parallel(self, earlier: RecordedCall, later: RecordedCall) -> _Judgement | None:
        """The verdict on calls by two threads, tasks or processes that no graph keeps apart."""
        kind = self._processes.rival(earlier.fact.actor, earlier.ended, later.fact.actor)
        if kind is None:
            return None
        frames = later.frame.in_its_try()  # they end at its try, or else at its root
        is_apart = earlier.frame.in_its_try()[-1] is not frames[-1]
        if is_apart or causes.retried_by(earlier, later) or _asked(frames):
            return None
        if _may_repeat(later):
            return _MEANT
        cause = Cause(f"another {kind} had made the same call", causes.ONCE_OR_REPEATABLE)
        return "unexplained" if kind == "process" and earlier.succeeded else "unmeant", cause


def _judge_in_other_words(call: RecordedCall, earlier: RecordedCall, cause: Cause) -> None:
    judge(call, "reworded", earlier, Cause(f"{cause.why}, in other words", cause.remedy))


def _judge_after_failures(calls: list[RecordedCall]) -> None:
    """The call after one that failed may be that one again, though it is not equal."""
    if all(call.outcome != "unknown" and call.raised_at == math.inf for call in calls):
        return
    by_kind: defaultdict[Hashable, list[RecordedCall]] = defaultdict(list)
    by_effect: defaultdict[Hashable, list[RecordedCall]] = defaultdict(list)
    for call in calls:
        by_kind[call.frame.scope, type(call.fact)].append(call)
        if request := call.request:
            by_effect[call.frame.scope, request.effect].append(call)
    for series in by_effect.values():
        for index, (earlier, later) in enumerate(pairwise(series)):
            if _may_be_disguised(earlier, later):
                around = series[max(index - _SERIES_SEARCHED, 0) : index + _SERIES_SEARCHED]
                _judge_next_request(earlier, later, around)
    for earlier, later in (pair for series in by_kind.values() for pair in pairwise(series)):
        if earlier.outcome == "unknown" and _may_be_disguised(earlier, later):
            _judge_next_call(earlier, later)


def _may_be_disguised(earlier: RecordedCall, later: RecordedCall) -> bool:
    entry = earlier.tool.entry
    if later.verdict is not None or entry.identity is not None or entry.keyless:
        return False
    return earlier.outcome == "unknown" or (earlier.succeeded and _raised_between(earlier, later))


def _judge_next_request(
    earlier: RecordedCall, later: RecordedCall, around: list[RecordedCall]
) -> None:
    """Judge the next request to a route, after one that got no answer or whose caller raised."""
    fresh = "with a fresh time, nonce, signature or count"
    if earlier.outcome != "unknown":
        if _is_restamped(earlier, later) and not _is_regular(earlier, later, around):
            why = f"{_RAISED}, and it was sent again {fresh}"
            judge(later, "unexplained", earlier, Cause(why, repeats.OUT_OF_THE_RETRY))
        return
    if later.fact.handling and differ_in_wording(earlier, later, in_prose=False):
        why = f"it was sent again with a fresh id, time or count, {causes.while_handling(later)}"
    elif _is_next_attempt(earlier, later) and _differ_in_one_value(earlier, later):
        why = "it got no answer, and its retry differs in one value, such as an id"
    elif _is_restamped(earlier, later) and not _is_regular(earlier, later, around):
        why = f"it got no answer, and was sent again {fresh}"
    else:
        return
    judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))


def _is_restamped(one: RecordedCall, other: RecordedCall) -> bool:
    """Whether two requests differ only in what they say about the attempt."""
    return differ_in_wording(one, other, in_prose=False, or_in_ids=False)


def _is_regular(earlier: RecordedCall, later: RecordedCall, around: list[RecordedCall]) -> bool:
    """Whether one line sent both, and may well have done so had nothing failed.

    A heartbeat shows that by sending its like after a plain success too. Bodies that differ where
    the record has no fields may be for different things.
    """
    stack = earlier.fact.stack
    if later.fact.stack != stack:
        return False
    return earlier.args == later.args or any(
        one.succeeded
        and not _raised_between(one, other)
        and one.fact.stack == other.fact.stack == stack
        and _is_restamped(one, other)
        for one, other in pairwise(around)
    )


def _judge_next_call(earlier: RecordedCall, later: RecordedCall) -> None:
    """Judge the very next call after one that got no answer: a fallback, or a model's new try."""
    one, other = earlier.request, later.request
    if one and other and other.handling and _is_rerouted(one, other):
        why = f"the same body was sent to {other.effect} instead, {causes.while_handling(later)}"
        if later.tool.effect != earlier.tool.effect:
            later.tool, later.key = earlier.tool, None
        judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))
        return
    # An error that the service or the tool raised on purpose makes a model try something else.
    sent, errors = earlier.last_sent, earlier.ending.errors if earlier.ending else ()
    is_lost = (sent.exchange and sent.outcome == "unknown") or any(map(_NO_ANSWER.search, errors))
    by_a_model = (
        earlier.model_calls < later.model_calls or later.frame.asked[0] != earlier.frame.asked[0]
    )
    is_asked_again = is_lost and by_a_model and earlier.tool.effect == later.tool.effect
    if is_asked_again and differ_in_wording(earlier, later, or_in_ids=False):
        why = "it got no answer, and the model asked again in other words"
        judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))


def _is_rerouted(one: Request, other: Request) -> bool:
    """Whether the same body goes to a route that ends alike."""
    is_same = (one.method, one.last, one.body) == (other.method, other.last, other.body)
    return is_same and one.body is not None


def _raised_between(earlier: RecordedCall, later: RecordedCall) -> bool:
    return earlier.raised_at < later.place.order and not earlier.fact.handling


def _is_next_attempt(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether a retry library or a retry loop came to the same line again."""
    if earlier.fact.stack != later.fact.stack or (earlier.fact.loop or "").startswith("queue"):
        return False
    return causes.went_round(earlier, later) or causes.next_attempt(earlier, later) is not None


def _differ_in_one_value(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether one field differs, UUIDs and times aside, and the path and some others do not."""
    one, other = earlier.request, later.request
    if not (one and other) or one.path != other.path or one.fields.keys() != other.fields.keys():
        return False
    changed = [value for name, value in other.fields.items() if value != one.fields[name]]
    stable = [value for value in changed if not value.startswith("@")]
    return len(stable) == 1 and len(changed) < len(other.fields)


def _may_repeat(call: RecordedCall) -> bool:
    """Whether the policy allows equal calls, or a stream keeps us from knowing that they are."""
    return call.tool.entry.repeatable or _is_stream(call)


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
    elif _raised_between(earlier, later):
        why = f"{_RAISED}, and the call was made again"
    elif failed_at > earlier.place.order and earlier.fact.stack == later.fact.stack:
        why = f"the same code ran again after {failed} failed"
    else:
        return _MEANT
    return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
