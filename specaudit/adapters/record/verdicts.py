"""Judges each repeat in a record: whether there is evidence that it was meant, or that it was not.

A call is compared with the latest equal one in its scope. Where there is none, it may still repeat
a call in other words: in a step that ran again, at a join, or after a call that got no answer.
"""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Memory, Repeats, judge
from specaudit.adapters.common.transcript import Call, Cause, Verdict
from specaudit.adapters.record import causes
from specaudit.adapters.record.model import Frame, Invocation, Task, lineage
from specaudit.adapters.record.processes import Processes
from specaudit.recorder import facts
from specaudit.recorder.facts import Request, RetryAttempt, ToolCall

_Judgement = tuple[Verdict, Cause | None]
_MEANT: _Judgement = "meant", None
_NO_ANSWER = re.compile(r"Timeout|Connection|Disconnect|^50[24]$")

_SETTLE_FIRST = "ask the service whether the first call arrived, or send both under one key"
_ABANDONED = Cause("it is on a timeline that time travel or a restart left behind")


class Verdicts:
    """Passes a verdict on each call that follows an equal one."""

    def __init__(
        self, processes: Processes, frames: list[Frame], attempts: list[RetryAttempt]
    ) -> None:
        self._processes = processes
        self._frames = frames
        self._repeats = Repeats[Frame]()
        # How many attempts each retry made. A reworded call is looked for only after the first.
        self._passes = Counter(attempt.loop for attempt in attempts if attempt.loop)
        self._passes.update(link for frame in frames if (link := causes.client_link(frame)))
        self._perhaps_regular: set[Call] = set()  # retries, unless the series goes on
        self._beside_others: dict[Hashable, Frame] = {}  # the last call from each line of a node
        self._unanswered: dict[Hashable, Frame] = {}  # each scope's last call, if it got no answer

    def judge_all(self) -> None:
        """Judge the calls in the order in which they were made."""
        for frame in self._frames:
            if (call := frame.call) is None or not call.tool.matters:
                continue
            if earlier := self._repeats.add(call, frame, frame.scope):
                weigh = self._forgotten if earlier.is_forgotten else self._known
                verdict, cause = weigh(earlier.context, frame)
                if verdict == "unmeant" and _is_stream(frame):  # its content was not compared
                    verdict = "reworded"
                judge(call, verdict, earlier.call, cause)
                if verdict == "meant":
                    self._excuse_series(earlier.call)
            for step, run, memory in self._reruns(frame):
                if twin := self._repeats.reworded(call, frame, step, run, memory):
                    why, remedy = causes.ran_again(twin.context, frame)
                    judge(call, "reworded", twin.call, Cause(f"{why}, in other words", remedy))
            if frame.task and call.verdict is None:
                self._judge_join(call, frame, frame.task)
            if self._unanswered or call.outcome == "unknown":
                self._judge_after_silence(call, frame)
            if call.cause is None and frame.task and frame.task.step.timeline.lost:
                call.cause = _ABANDONED

    def _excuse_series(self, call: Call) -> None:
        """A series that goes on after a success was no retry, even if it began with a failure."""
        while call in self._perhaps_regular and call.earlier:
            self._perhaps_regular.remove(call)
            judge(call, "meant", call.earlier)
            call.cause, call = None, call.earlier

    def _reruns(self, frame: Frame) -> Iterator[tuple[Hashable, Hashable, Memory | None]]:
        """The work around a call that ran more than once: a node, a retry loop or a whole graph.

        Each comes as a name for that work, a name for this run of it, and what the run remembered.
        """
        fact, job, line = frame.fact, frame.job, _line(frame)
        for outer in frame.outward():
            if outer.is_try and outer.task and outer.task.tries > 1:
                yield (outer.task, line), outer, frame.memory
            elif isinstance(outer.fact, RetryAttempt) and self._passes[outer.fact.loop or ""] > 1:
                yield (outer.fact.loop, line), outer, frame.memory
        if job and (job.redoes or job.is_redone):
            yield (job.redoes or job, line), job, None
        if isinstance(fact, facts.AnyCall) and fact.loop and not fact.loop.startswith("queue"):
            loop, _, number = fact.loop.partition("/")
            yield (loop, line), number or frame, None if number else frame.memory
        if (link := causes.client_link(frame)) and self._passes[link] > 1:
            yield link, frame, frame.memory

    def _judge_join(self, call: Call, frame: Frame, task: Task) -> None:
        """A node that runs once for each path into it may word its call differently each time."""
        site = frame.job, task.node, call.tool.effect, _line(frame)
        earlier = self._beside_others.pop(site, None)
        if len(task.step.tasks) > 1:
            self._beside_others[site] = frame
        if earlier is None or earlier.call is None or causes.in_one_step(earlier, frame):
            return
        is_inferred = call.tool.entry.identity is None and not call.tool.entry.keyless
        is_twin = is_inferred and repeats.differ_in_wording(earlier.call, call, or_in_ids=False)
        if is_twin and (join := causes.join_of(*causes.apart(earlier, frame))):
            judge(call, "reworded", earlier.call, join._replace(why=f"{join.why}, in other words"))

    def _judge_after_silence(self, call: Call, frame: Frame) -> None:
        """The call after one that got no answer may be that one again, though it is not equal."""
        kind = frame.scope, type(frame.fact)
        earlier = self._unanswered.pop(kind, None)
        why = _in_disguise(earlier, frame) if earlier and call.verdict is None else None
        if earlier and earlier.call and why:
            if call.tool.effect != earlier.call.tool.effect:
                call.tool, call.key = earlier.call.tool, None
            judge(call, "reworded", earlier.call, Cause(why, _SETTLE_FIRST))
        if call.outcome == "unknown" and not call.tool.entry.keyless:
            self._unanswered[kind] = frame

    def _forgotten(self, earlier: Frame, later: Frame) -> _Judgement:
        """The later call's caller did not know that the earlier call had succeeded."""
        rival = None if later.task else _rival_branch(earlier, later)
        if rival := rival or self._in_parallel(earlier, later):
            return rival
        if _may_repeat(later) and causes.in_one_step(earlier, later):
            return _MEANT
        is_in_turn = earlier.parent is later.parent and not causes.retried_by(earlier, later)
        if is_in_turn and later.call and isinstance(later.fact, Request):
            if _is_regular(earlier):
                return _MEANT  # the next beat of a heartbeat is no retry of one that was lost
            self._perhaps_regular.add(later.call)
        return "unmeant", causes.ran_again(earlier, later)

    def _known(self, earlier: Frame, later: Frame) -> _Judgement:
        """The earlier call had succeeded. The repeat is meant only if the record shows that."""
        if rival := _rival_branch(earlier, later):
            return rival
        if _may_repeat(later):
            return _MEANT
        if causes.redoes(earlier, later) or causes.went_round(earlier, later):
            return "unmeant", causes.ran_again(earlier, later)
        first, again = causes.apart(earlier, later)
        if _asked_together(first, again):
            return "unexplained", Cause("the model asked for it twice in one turn")
        if earlier.job is not later.job:
            return _after_new_input(earlier, later)
        if join := causes.join_of(first, again):
            return "unmeant", join
        if request := _asked(again):
            return _asked_again(_asked(first), request)
        return self._in_parallel(earlier, later) or _in_turn(earlier, later)

    def _in_parallel(self, earlier: Frame, later: Frame) -> _Judgement | None:
        """The verdict on calls by two threads, tasks or processes that no graph keeps apart."""
        one, other = earlier.fact, later.fact
        if not (isinstance(one, facts.AnyCall) and isinstance(other, facts.AnyCall)):
            return None
        if _innermost_try(earlier) is not _innermost_try(later) or earlier.root is not later.root:
            return None
        if causes.retried_by(earlier, later) or _asked(list(later.in_its_try())):
            return None
        kind = self._processes.rival(one.actor, causes.ended(earlier), other.actor)
        if kind is None:
            return None
        if _may_repeat(later):
            return _MEANT
        cause = Cause(f"another {kind} had made the same call", causes.ONCE_OR_REPEATABLE)
        return "unexplained" if kind == "process" and earlier.succeeded else "unmeant", cause


def _in_disguise(earlier: Frame, later: Frame) -> str | None:
    """Why a call that differs from an unanswered one seems to be meant in its place."""
    one, other, first, again = earlier.fact, later.fact, earlier.call, later.call
    if first is None or again is None or first.tool.entry.identity is not None:
        return None
    if isinstance(one, Request) and isinstance(other, Request) and other.handling:
        handling = f"while handling {causes.handled(other)}"
        if one.effect == other.effect and repeats.differ_in_wording(first, again, in_prose=False):
            return f"it was sent again with a fresh id, time or count, {handling}"
        if one.body and (one.method, one.last, one.body) == (other.method, other.last, other.body):
            return f"the same body was sent to {other.effect} instead, {handling}"
    if isinstance(one, Request) and isinstance(other, Request) and one.effect == other.effect:
        if _is_next_attempt(earlier, later) and _differ_in_one_value(one, other):
            return "it got no answer, and its retry differs in one value, such as an id"
        is_next_in_a_loop = one.stack == other.stack
        if not is_next_in_a_loop and repeats.differ_in_wording(
            first, again, in_prose=False, or_in_ids=False
        ):
            return "it got no answer, and was sent again with a fresh time, nonce or count"
    # An error that the service or the tool raised on purpose makes a model try something else.
    errors = earlier.end.errors if earlier.end else ()
    got_no_answer = earlier.is_unanswered or any(map(_NO_ANSWER.search, errors))
    by_a_model = earlier.model_calls < later.model_calls or later.asked[0] != earlier.asked[0]
    is_asked_again = got_no_answer and by_a_model and first.tool.effect == again.tool.effect
    if is_asked_again and repeats.differ_in_wording(first, again, or_in_ids=False):
        return "it got no answer, and the model asked again in other words"
    return None


def _is_next_attempt(earlier: Frame, later: Frame) -> bool:
    """Whether a retry library or a retry loop came to the same line again."""
    one, other = earlier.fact, later.fact
    if not (isinstance(one, Request) and isinstance(other, Request)) or one.stack != other.stack:
        return False
    if one.loop and one.loop.startswith("queue"):
        return False
    return causes.went_round(earlier, later) or causes.next_attempt(earlier, later) is not None


def _differ_in_one_value(one: Request, other: Request) -> bool:
    """Whether one field differs, UUIDs and times aside, and the path and some others do not."""
    if one.path != other.path or one.fields.keys() != other.fields.keys():
        return False
    changed = [value for name, value in other.fields.items() if value != one.fields[name]]
    stable = [value for value in changed if not value.startswith("@")]
    return len(stable) == 1 and len(changed) < len(other.fields)


def _line(frame: Frame) -> str | None:
    """The program's own line that made a call."""
    if isinstance(frame.fact, ToolCall):
        return frame.fact.called_at
    return frame.fact.at if frame.fact else None


def _innermost_try(frame: Frame) -> Frame | None:
    return next((outer for outer in frame.outward() if outer.is_try), None)


def _is_regular(frame: Frame) -> bool:
    """Whether the call is one of a series that is known to be meant."""
    return bool(frame.call and frame.call.verdict == "meant")


def _may_repeat(frame: Frame) -> bool:
    """Whether the policy allows equal calls, or a stream keeps us from knowing that they are."""
    return _is_stream(frame) or bool(frame.call and frame.call.tool.entry.repeatable)


def _is_stream(frame: Frame) -> bool:
    return isinstance(frame.fact, Request) and frame.fact.streamed


def _rival_branch(earlier: Frame, later: Frame) -> _Judgement | None:
    """A repeat is not meant if a rival branch made the first call, or a loser did."""
    actor = earlier.call.actor if earlier.call else None
    if actor is None or not (actor.unit.speculative or actor.unit.parent):
        return None
    around = list(lineage(later.call.actor if later.call else None))
    for branch in lineage(actor):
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


def _asked_together(first: list[Frame], again: list[Frame]) -> bool:
    """Whether one message of the model asked for both or, if that is not known, they overlapped."""
    one, other = _asked(first), _asked(again)
    if one is None or other is None or one.asked[0] != other.asked[0]:
        return False
    return one.asked[0] is not None or (one.parent, one.wave) == (other.parent, other.wave)


def _asked_again(earlier: Frame | None, later: Frame) -> _Judgement:
    """A model means its repeat if it could see the first result, and nothing urged it to retry."""
    one, other = earlier and earlier.fact, later.fact
    if not (isinstance(one, ToolCall) and isinstance(other, ToolCall) and earlier):
        return _MEANT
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
    if first and again and first.is_paused and first.input and first.input == again.input:
        why = "the paused graph was invoked again with its input, and so began afresh"
        return "unexplained", Cause(why, "resume it with Command(resume=...)")
    return _MEANT


def _in_turn(earlier: Frame, later: Frame) -> _Judgement:
    """One run made both calls, which is meant unless an error came between them."""
    one, other, (failed_at, failed) = earlier.fact, later.fact, later.error
    if not (isinstance(one, facts.AnyCall) and isinstance(other, facts.AnyCall)) or _is_regular(
        earlier
    ):
        return _MEANT
    if other.handling and not one.handling:
        why = f"it was made again while handling {causes.handled(other)}"
        return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
    if earlier.is_unwound and not one.handling:
        why = "the function that had made the call raised, and the call was made again"
        return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
    is_between = earlier.call is not None and failed_at > earlier.call.place.order
    if is_between and one.stack == other.stack and not one.handling:
        why = f"the same code ran again after {failed} failed"
        return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
    return _MEANT
