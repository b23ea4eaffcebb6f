"""Judges each repeat in a record, and says in the framework's own words why it happened."""

import re
from collections import Counter
from collections.abc import Hashable, Iterator

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Memory, Repeats, judge
from specaudit.adapters.common.transcript import Branch, Call, Cause, Verdict
from specaudit.adapters.record.model import Frame, Invocation, Point, Task
from specaudit.adapters.record.processes import Processes
from specaudit.recorder import facts
from specaudit.recorder.facts import Attempt, Request, ToolCall

_Judgement = tuple[Verdict, Cause | None]
_MEANT: _Judgement = "meant", None
_STEPS_SEARCHED = 200  # between two calls, for whether one led to the other
_NO_ANSWER = re.compile(r"Timeout|Connection|Disconnect|^50[24]$")

_SEND_A_KEY = "send an idempotency key that is made once, outside the retry"
_SETTLE_FIRST = "ask the service whether the first call arrived, or send both under one key"
_ONCE_OR_REPEATABLE = f"{repeats.AFTER_THE_CHOICE}, or declare repeatable = true if each is meant"
_RESUME_THE_JOB = "resume the thread with invoke(None, config), so that finished steps are kept"
_ABANDONED = Cause("it is on a timeline that time travel or a restart left behind")


class Causes:
    """Passes a verdict on each call that follows an equal one."""

    def __init__(self, processes: Processes, frames: list[Frame], attempts: list[Attempt]) -> None:
        self._processes = processes
        self._frames = frames
        self._repeats = Repeats[Frame]()
        self._passes = Counter(attempt.loop for attempt in attempts if attempt.loop)
        self._passes.update(link for frame in frames if (link := _client_link(frame)))
        self._perhaps_regular: set[Call] = (
            set()
        )  # taken for retries only since they follow a failure
        self._beside_others: dict[Hashable, Frame] = {}  # the last call from each line of a node
        self._unanswered: dict[Hashable, Frame] = {}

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
                    why, remedy = _ran_again(twin.context, frame)
                    judge(call, "reworded", twin.call, Cause(f"{why}, in other words", remedy))
            if frame.task and call.repeat is None:
                self._judge_join(call, frame, frame.task)
            if self._unanswered or call.outcome == "unknown":
                self._judge_after_silence(call, frame)
            if call.cause is None and frame.task and frame.task.edge.timeline.lost:
                call.cause = _ABANDONED

    def _excuse_series(self, call: Call) -> None:
        """A series that goes on after a success was no retry, even if it began with a failure."""
        while call in self._perhaps_regular and call.repeat:
            self._perhaps_regular.remove(call)
            judge(call, "meant", call.repeat.earlier)
            call.cause, call = None, call.repeat.earlier

    def _reruns(self, frame: Frame) -> Iterator[tuple[Hashable, Hashable, Memory | None]]:
        """Each step around a call that ran more than once, this run of it, and what it knew."""
        fact, job, line = frame.fact, frame.job, _line(frame)
        for outer in frame.outward():
            if outer.is_try and outer.task and outer.task.tries > 1:
                yield (outer.task, line), outer, frame.memory
            elif isinstance(outer.fact, Attempt) and self._passes[outer.fact.loop or ""] > 1:
                yield (outer.fact.loop, line), outer, frame.memory
        if job and (job.redoes or job.is_redone):
            yield (job.redoes or job, line), job, None
        if isinstance(fact, facts.Call) and fact.loop and not fact.loop.startswith("queue"):
            loop, _, number = fact.loop.partition("/")
            yield (loop, line), number or frame, None if number else frame.memory
        if (link := _client_link(frame)) and self._passes[link] > 1:
            yield link, frame, frame.memory

    def _judge_join(self, call: Call, frame: Frame, task: Task) -> None:
        """A node that runs once for each path into it may word its call differently each time."""
        site = frame.job, task.node, call.tool.effect, _line(frame)
        earlier = self._beside_others.pop(site, None)
        if len(task.edge.tasks) > 1:
            self._beside_others[site] = frame
        if earlier is None or earlier.call is None or _in_one_step(earlier, frame):
            return
        is_inferred = call.tool.entry.identity is None and not call.tool.entry.keyless
        is_twin = is_inferred and repeats.differ_in_wording(earlier.call, call, or_in_ids=False)
        if is_twin and (join := _join(*_apart(earlier, frame))):
            judge(call, "reworded", earlier.call, join._replace(why=f"{join.why}, in other words"))

    def _judge_after_silence(self, call: Call, frame: Frame) -> None:
        """The call after one that got no answer may be that one again, though it is not equal."""
        kind = frame.scope, type(frame.fact)
        earlier = self._unanswered.pop(kind, None)
        if (
            earlier
            and earlier.call
            and call.repeat is None
            and (why := _in_disguise(earlier, frame))
        ):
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
        if _may_repeat(later) and _in_one_step(earlier, later):
            return _MEANT
        is_in_turn = earlier.parent is later.parent and not _retried_by(earlier, later)
        if is_in_turn and later.call and isinstance(later.fact, Request):
            if _is_regular(earlier):
                return _MEANT  # the next beat of a heartbeat is no retry of one that was lost
            self._perhaps_regular.add(later.call)
        return "unmeant", _ran_again(earlier, later)

    def _known(self, earlier: Frame, later: Frame) -> _Judgement:
        """The earlier call had succeeded. The repeat is meant only if the record shows that."""
        if rival := _rival_branch(earlier, later):
            return rival
        if _may_repeat(later):
            return _MEANT
        if _redoes(earlier, later) or _went_round(earlier, later):
            return "unmeant", _ran_again(earlier, later)
        first, again = _apart(earlier, later)
        if _asked_together(first, again):
            return "unexplained", Cause("the model asked for it twice in one turn")
        if earlier.job is not later.job:
            return _after_new_input(earlier, later)
        if join := _join(first, again):
            return "unmeant", join
        if request := _asked(again):
            return _asked_again(_asked(first), request)
        return self._in_parallel(earlier, later) or _in_turn(earlier, later)

    def _in_parallel(self, earlier: Frame, later: Frame) -> _Judgement | None:
        """The verdict on calls by two threads, tasks or processes that no graph keeps apart."""
        one, other = earlier.fact, later.fact
        if not (isinstance(one, facts.Call) and isinstance(other, facts.Call)):
            return None
        if _innermost_try(earlier) is not _innermost_try(later) or earlier.root is not later.root:
            return None
        if _retried_by(earlier, later) or _asked(list(later.in_its_try())):
            return None
        kind = self._processes.rival(one.actor, _ended(earlier), other.actor)
        if kind is None:
            return None
        if _may_repeat(later):
            return _MEANT
        cause = Cause(f"another {kind} had made the same call", _ONCE_OR_REPEATABLE)
        return "unexplained" if kind == "process" and earlier.succeeded else "unmeant", cause


def _in_disguise(earlier: Frame, later: Frame) -> str | None:
    """Why a call that differs from an unanswered one seems to be meant in its place."""
    one, other, first, again = earlier.fact, later.fact, earlier.call, later.call
    if first is None or again is None or first.tool.entry.identity is not None:
        return None
    if isinstance(one, Request) and isinstance(other, Request) and other.handling:
        handling = f"while handling {_handled(other)}"
        if (one.effect, one.path, one.masked) == (other.effect, other.path, other.masked):
            return f"it was sent again with a fresh id or time, {handling}"
        if one.body and (one.method, one.last, one.body) == (other.method, other.last, other.body):
            return f"the same body was sent to {other.effect} instead, {handling}"
    # An error that the service or the tool raised on purpose makes a model try something else.
    errors = earlier.end.errors if earlier.end else ()
    got_no_answer = first.observed == "unknown" or any(map(_NO_ANSWER.search, errors))
    by_a_model = earlier.model_calls < later.model_calls or later.asked[0] != earlier.asked[0]
    is_asked_again = got_no_answer and by_a_model and first.tool.effect == again.tool.effect
    if is_asked_again and repeats.differ_in_wording(first, again, or_in_ids=False):
        return "it got no answer, and the model asked again in other words"
    return None


def _line(frame: Frame) -> str | None:
    """The program's own line that made a call."""
    if isinstance(frame.fact, ToolCall):
        return frame.fact.called_at
    return frame.fact.at if frame.fact else None


def _client_link(frame: Frame) -> str | None:
    """What the attempts have in common that a client library makes by itself."""
    return (frame.fact.retry_of or frame.fact.call) if isinstance(frame.fact, Request) else None


def _handled(fact: facts.Call) -> str:
    return (fact.handling or "an error").rpartition(".")[2]


def _ended(frame: Frame) -> float:
    end = frame.exchange.reply if frame.exchange else frame.end
    return (end and end.ts) or float("inf")


def _innermost_try(frame: Frame) -> Frame | None:
    return next((outer for outer in frame.outward() if outer.is_try), None)


def _is_regular(frame: Frame) -> bool:
    """Whether the call is one of a series that is known to be meant."""
    return bool(frame.call and frame.call.repeat and frame.call.repeat.verdict == "meant")


def _may_repeat(frame: Frame) -> bool:
    """Whether the policy allows equal calls, or a stream keeps us from knowing that they are."""
    return _is_stream(frame) or bool(frame.call and frame.call.tool.entry.repeatable)


def _is_stream(frame: Frame) -> bool:
    return isinstance(frame.fact, Request) and frame.fact.streamed


def _in_one_step(earlier: Frame, later: Frame) -> bool:
    """Whether two different tasks of one step made the calls."""
    first, again = _apart(earlier, later)
    one, other = first and first[0].task, again and again[0].task
    return bool(one and other and one is not other and one.edge is other.edge)


def _rival_branch(earlier: Frame, later: Frame) -> _Judgement | None:
    """Branches of one fork mean one call, and so do a loser and the parent that went on."""
    actor = earlier.call.actor if earlier.call else None
    if actor is None or not (actor.unit.speculative or actor.unit.parent):
        return None
    around = list(_lineage(later))
    for branch in _lineage(earlier):
        if branch in around:
            break
        has_lost = branch.lost and not any(one.unit.speculative for one in around)
        if branch.unit.speculative and (has_lost or any(b.unit is branch.unit for b in around)):
            return "unmeant", Cause(f"the branch {branch.name} had made the same call")
    return None


def _lineage(frame: Frame) -> Iterator[Branch]:
    branch = frame.call.actor if frame.call else None
    while branch is not None:
        yield branch
        branch = branch.unit.parent


def _redoes(earlier: Frame, later: Frame) -> bool:
    first, again = earlier.job, later.job
    if first is None or again is None or first is again:
        return False
    return again.redoes is (first.redoes or first)


def _went_round(earlier: Frame, later: Frame) -> bool:
    """Whether a hand-written retry loop, which a success leaves, came to the call again."""
    one, other = earlier.fact, later.fact
    if not (isinstance(one, facts.Call) and isinstance(other, facts.Call) and one.loop):
        return False
    (loop, _, number), (same, _, next) = one.loop.partition("/"), (other.loop or "").partition("/")
    return loop == same and (number != next if number else one.stack == other.stack)


def _retried_by(earlier: Frame, later: Frame) -> str | None:
    """The retry that made the later call, where the record shows one."""
    fact = later.fact
    link = _client_link(later)
    if isinstance(fact, Request) and (fact.retry_count or (link and link == _client_link(earlier))):
        return f"{fact.client or 'the client'} sent it again by itself"
    first = {f.fact.loop: f for f in earlier.outward() if isinstance(f.fact, Attempt)}
    for again in later.outward():
        if isinstance(again.fact, Attempt) and first.get(again.fact.loop, again) is not again:
            if again.fact.by == "with_fallbacks":
                return "a fallback of with_fallbacks made it again"
            return f"a retry by {again.fact.by or 'tenacity'} made it again"
    if _went_round(earlier, later):
        return "a retry loop made it again"
    if isinstance(fact, facts.Call) and fact.handling:
        return f"a retry made it again, while handling {_handled(fact)}"
    return None


def _apart(earlier: Frame, later: Frame) -> tuple[list[Frame], list[Frame]]:
    """The frames around each call, from the outside in, without those around both."""
    first, again = earlier.outward(), later.outward()
    for frames in (first, again):
        if frames[-1].fact is None:
            frames.pop()
    while first and again and _is_same_work(first[-1], again[-1]):
        del first[-1], again[-1]
    return first[::-1], again[::-1]


def _is_same_work(one: Frame, other: Frame) -> bool:
    """Whether these are one frame, or two runs of one task or of one request by a model."""
    if one.task is not other.task or one.is_try != other.is_try:
        return False
    return one is other or one.is_try or (one.asked[1] is not None and one.asked == other.asked)


def _asked(frames: list[Frame]) -> Frame | None:
    """The first of these that is a tool's call for which a model asked."""
    for frame in frames:
        if isinstance(frame.fact, ToolCall) and frame.fact.call_id:
            return frame
    return None


def _asked_together(first: list[Frame], again: list[Frame]) -> bool:
    one, other = _asked(first), _asked(again)
    if one is None or other is None or one.asked[0] != other.asked[0]:
        return False
    is_one_step = (
        one.task is not None and other.task is not None and one.task.edge is other.task.edge
    )
    return one.asked[0] is not None or (
        is_one_step and (one.task, one.wave) == (other.task, other.wave)
    )


def _asked_again(earlier: Frame | None, later: Frame) -> _Judgement:
    one, other = earlier and earlier.fact, later.fact
    if not (isinstance(one, ToolCall) and isinstance(other, ToolCall) and earlier):
        return _MEANT
    if one.tool != other.tool or other.seen is None:
        return _MEANT
    if one.call_id not in other.seen:
        if handoff := earlier.task and earlier.task.edge.handoff:
            why = f"the handoff by {handoff} dropped the first result, so the model asked again"
            return "unmeant", Cause(why, "let the model make one call a turn when it may hand off")
        return "unexplained", Cause("the model asked again, and could not see the first result")
    if other.prompted and _outermost_run(earlier) is _outermost_run(later):
        return "unexplained", Cause("the model asked again after a prompt to retry")
    return _MEANT


def _outermost_run(frame: Frame) -> Invocation | None:
    return next((outer.run for outer in [*frame.outward()][::-1] if outer.run), None)


def _after_new_input(earlier: Frame, later: Frame) -> _Judgement:
    """A person asked again, unless a paused job was given its input again in place of a resume."""
    first, again = earlier.job, later.job
    if (
        first
        and again
        and first.is_paused
        and first.input is not None
        and first.input == again.input
    ):
        why = "the paused graph was invoked again with its input, and so began afresh"
        return "unexplained", Cause(why, "resume it with Command(resume=...)")
    return _MEANT


def _in_turn(earlier: Frame, later: Frame) -> _Judgement:
    """One run made both calls, which is meant unless an error came between them."""
    one, other, error = earlier.fact, later.fact, later.error
    if not (isinstance(one, facts.Call) and isinstance(other, facts.Call)) or _is_regular(earlier):
        return _MEANT
    if other.handling and not one.handling:
        why = f"it was made again while handling {_handled(other)}"
        return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
    is_between = error and earlier.call and error.place.order > earlier.call.place.order
    if error and is_between and one.stack == other.stack and not one.handling:
        why = f"the same code ran again after {error.tool.name} failed"
        return "unexplained", Cause(why, repeats.OUT_OF_THE_RETRY)
    return _MEANT


def _join(first: list[Frame], again: list[Frame]) -> Cause | None:
    """The cause, if two steps lie on parallel paths of a graph, and neither led to the other."""
    one, other = (
        frames[0].task if frames and frames[0].is_try else None for frames in (first, again)
    )
    if one is None or other is None or one.is_spawned or other.is_spawned or _led_to(one, other):
        return None
    if one.node != other.node:
        return Cause(f"{one.node}, on a parallel path, had made the same call", _ONCE_OR_REPEATABLE)
    while len(one.after) == 1 and one.after == other.after:  # the join is further back
        before = _predecessors(one), _predecessors(other)
        if not (before[0] and before[1]):
            break
        one, other = before[0][0], before[1][0]
    sources = sorted({*one.after, *other.after})
    return Cause(
        f"paths of unequal length join at {one.node}, which ran once for each",
        f"make it wait for all, with add_edge({sources}, {one.node!r}) or defer=True",
    )


def _led_to(earlier: Task, later: Task) -> bool:
    if len(earlier.edge.tasks) == 1:
        return True
    tasks = [later]
    for _ in range(_STEPS_SEARCHED):
        if not tasks or tasks[0].edge is earlier.edge:
            return not tasks or earlier in tasks
        tasks = list({before: None for task in tasks for before in _predecessors(task)})
    return True


def _predecessors(task: Task) -> list[Task]:
    """The tasks of the step before that led to this one, or all of them if that is not known."""
    point: Point | None = task.edge.start
    while point is not None and point.edge is None and point.source != "input":
        point = point.parent
    tasks = (
        [t for t in point.edge.tasks.values() if not t.is_spawned] if point and point.edge else []
    )
    return [before for before in tasks if before.node in task.after] or tasks


def _ran_again(earlier: Frame, later: Frame) -> Cause:
    """Why work that had made a call made it again."""
    if _redoes(earlier, later) and earlier.job:
        after = f"{earlier.job.failed} failed" if earlier.job.failed else "its first run failed"
        return Cause(f"the graph was invoked again after {after}", _RESUME_THE_JOB)
    if earlier.task is None or later.task is None:
        if earlier.root is not later.root:
            return Cause(
                "the program was run again, after a run that failed or had not ended", _SEND_A_KEY
            )
        return _retry(earlier, later)
    before = {frame.task: frame for frame in earlier.outward() if frame.is_try}
    tries = [frame for frame in later.outward() if frame.is_try]
    if again := next((frame for frame in tries if frame.task in before), None):
        if before[again.task] is not again:
            return _rerun(before[again.task], again, earlier)
        if earlier.task is later.task or _retried_by(earlier, later):
            return _retry(earlier, later)
    if earlier.task.edge.timeline.name != later.task.edge.timeline.name:
        rewinds = (frame.task.edge.rewind for frame in tries if frame.task)
        why = f"it was run again by {next(filter(None, rewinds), 'time travel')}"
        return Cause(why, repeats.ASK_FIRST)
    if _in_one_step(earlier, later):
        why = f"a parallel task, {earlier.task.node}, made the same call"
        return Cause(why, _ONCE_OR_REPEATABLE)
    if not (earlier.call and earlier.call.outcome == "ok" and earlier.succeeded):
        return Cause("a retry in a later step, after the call failed", repeats.ASK_FIRST)
    why = (
        "it was run again because the earlier step never finished, so the state does not know of it"
    )
    return Cause(why, repeats.APART_FROM_SIBLING)


def _retry(earlier: Frame, later: Frame) -> Cause:
    by = _retried_by(earlier, later)
    began = later.fact and later.fact.ts
    if by is None and (began or 0) < _ended(earlier):
        return Cause("an equal call was in flight at the same time")
    if earlier.succeeded:
        return Cause(by or "a retry of the code around the call", repeats.OUT_OF_THE_RETRY)
    remedy = _SEND_A_KEY if isinstance(later.fact, Request) else repeats.RETRY_REFUSALS
    return Cause(by or "a retry of the call", remedy)


def _rerun(first: Frame, again: Frame, call: Frame) -> Cause:
    node = first.task.node if first.task else "the node"
    ran = f"{'a retry' if first.run is again.run else 'a resume'} ran {node} again"
    culprit = first.culprit.call if first.culprit and first.culprit not in call.outward() else None
    sibling = culprit.tool.name if culprit else None
    if first.end is None:
        return Cause(f"a resume ran {node} again, after a crash", repeats.ASK_FIRST)
    match first.end.how:
        case "interrupted":
            why = f"a resume ran {node} again from its start, after an interrupt"
            if sibling:
                return Cause(f"{why} in its sibling {sibling}", repeats.APART_FROM_SIBLING)
            return Cause(why, repeats.AFTER_INTERRUPT)
        case "cancelled":
            failed = first.task and first.task.edge.failed
            by = f"a failed sibling, {failed}, had cancelled it" if failed else "it was cancelled"
            return Cause(f"{ran}, after {by}", repeats.ASK_FIRST)
        case "raised":
            error = first.end.errors[0].rpartition(".")[2] if first.end.errors else "an error"
            after = f"a failed sibling, {sibling}" if sibling else error
            remedy = repeats.APART_FROM_SIBLING if call.succeeded else repeats.RETRY_REFUSALS
            if call.exchange and not call.succeeded:
                remedy = _SEND_A_KEY
            return Cause(f"{ran}, after {after}", remedy)
    return Cause(f"{ran}, because its result had not been saved", repeats.ASK_FIRST)
