"""Says, in a framework's own words, why work that had made a call made it again."""

from specaudit.adapters.common import repeats
from specaudit.adapters.common.transcript import Cause
from specaudit.adapters.record.model import Frame, Point, Task
from specaudit.recorder import facts
from specaudit.recorder.facts import Request, RetryAttempt

_STEPS_SEARCHED = 200  # between two calls, for whether one led to the other
_SEND_A_KEY = "send an idempotency key that is made once, outside the retry"
ONCE_OR_REPEATABLE = f"{repeats.AFTER_THE_CHOICE}, or declare repeatable = true if each is meant"
_RESUME_THE_JOB = "resume the thread with invoke(None, config), so that finished steps are kept"


def ran_again(earlier: Frame, later: Frame) -> Cause:
    """Why work that had made a call made it again."""
    if redoes(earlier, later) and earlier.job:
        after = f"{earlier.job.failed} failed" if earlier.job.failed else "its first run failed"
        return Cause(f"the graph was invoked again after {after}", _RESUME_THE_JOB)
    if earlier.task is None or later.task is None:
        if earlier.root is not later.root:
            why = "the program was run again, after a run that failed or had not ended"
            return Cause(why, _SEND_A_KEY)
        return _retry(earlier, later)
    before = {frame.task: frame for frame in earlier.outward() if frame.is_try}
    tries = [frame for frame in later.outward() if frame.is_try]
    if again := next((frame for frame in tries if frame.task in before), None):
        if before[again.task] is not again:
            return _rerun(before[again.task], again, earlier)
        if earlier.task is later.task or retried_by(earlier, later):
            return _retry(earlier, later)
    if earlier.task.step.timeline.name != later.task.step.timeline.name:
        rewinds = (frame.task.step.rewind for frame in tries if frame.task)
        why = f"it was run again by {next(filter(None, rewinds), 'time travel')}"
        return Cause(why, repeats.ASK_FIRST)
    if in_one_step(earlier, later):
        why = f"a parallel task, {earlier.task.node}, made the same call"
        return Cause(why, ONCE_OR_REPEATABLE)
    if not (earlier.call and earlier.call.outcome == "ok" and earlier.succeeded):
        return Cause("a retry in a later step, after the call failed", repeats.ASK_FIRST)
    why = "the earlier step never finished, so the state does not know of its call"
    return Cause(why, repeats.APART_FROM_SIBLING)


def _retry(earlier: Frame, later: Frame) -> Cause:
    by = retried_by(earlier, later)
    began = later.fact and later.fact.ts
    if by is None and (began or 0) < ended(earlier):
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
            failed = first.task and first.task.step.failed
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


def retried_by(earlier: Frame, later: Frame) -> str | None:
    """The retry that made the later call, where the record shows one."""
    fact = later.fact
    link = client_link(later)
    if isinstance(fact, Request) and (fact.retry_count or (link and link == client_link(earlier))):
        return f"{fact.client or 'the client'} sent it again by itself"
    if attempt := next_attempt(earlier, later):
        if attempt.by == "with_fallbacks":
            return "a fallback of with_fallbacks made it again"
        return f"a retry by {attempt.by or 'tenacity'} made it again"
    if went_round(earlier, later):
        return "a retry loop made it again"
    if isinstance(fact, facts.AnyCall) and fact.handling:
        return f"a retry made it again, while handling {handled(fact)}"
    return None


def next_attempt(earlier: Frame, later: Frame) -> RetryAttempt | None:
    """The later call's attempt, if the two calls lie in different attempts of one retry."""
    first = {f.fact.loop: f for f in earlier.outward() if isinstance(f.fact, RetryAttempt)}
    for again in later.outward():
        if isinstance(again.fact, RetryAttempt) and first.get(again.fact.loop, again) is not again:
            return again.fact
    return None


def redoes(earlier: Frame, later: Frame) -> bool:
    """Whether the later call's job tries again what the earlier one's failed at."""
    first, again = earlier.job, later.job
    if first is None or again is None or first is again:
        return False
    return again.redoes is (first.redoes or first)


def went_round(earlier: Frame, later: Frame) -> bool:
    """Whether a hand-written retry loop, which a success leaves, came to the call again."""
    one, other = earlier.fact, later.fact
    if not (isinstance(one, facts.AnyCall) and isinstance(other, facts.AnyCall) and one.loop):
        return False
    loop, _, number = one.loop.partition("/")
    if (other.loop or "").partition("/")[0] != loop:
        return False
    return one.loop != other.loop if number else one.stack == other.stack


def join_of(first: list[Frame], again: list[Frame]) -> Cause | None:
    """The cause, if two steps lie on parallel paths of a graph, and neither led to the other."""
    if not (first and again and first[0].is_try and again[0].is_try):
        return None
    one, other = first[0].task, again[0].task
    if one is None or other is None or one.is_spawned or other.is_spawned or _led_to(one, other):
        return None
    if one.node != other.node:
        return Cause(f"{one.node}, on a parallel path, had made the same call", ONCE_OR_REPEATABLE)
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
    """Whether a chain of edges runs from one task to the other. In doubt, it does."""
    if len(earlier.step.tasks) == 1:
        return True
    tasks = [later]
    for _ in range(_STEPS_SEARCHED):
        if not tasks or tasks[0].step is earlier.step:
            return not tasks or earlier in tasks
        tasks = list({before: None for task in tasks for before in _predecessors(task)})
    return True


def _predecessors(task: Task) -> list[Task]:
    """The tasks of the step before that led to this one, or all of them if that is not known."""
    point: Point | None = task.step.start
    while point is not None and point.step is None and point.source != "input":
        point = point.parent
    if point is None or point.step is None:
        return []
    tasks = [before for before in point.step.tasks.values() if not before.is_spawned]
    return [before for before in tasks if before.node in task.after] or tasks


def in_one_step(earlier: Frame, later: Frame) -> bool:
    """Whether two different tasks of one step made the calls."""
    first, again = apart(earlier, later)
    one, other = first and first[0].task, again and again[0].task
    return bool(one and other and one is not other and one.step is other.step)


def apart(earlier: Frame, later: Frame) -> tuple[list[Frame], list[Frame]]:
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


def client_link(frame: Frame) -> str | None:
    """What the attempts have in common that a client library makes by itself."""
    return (frame.fact.retry_of or frame.fact.call) if isinstance(frame.fact, Request) else None


def handled(fact: facts.AnyCall) -> str:
    return (fact.handling or "an error").rpartition(".")[2]


def ended(frame: Frame) -> float:
    end = frame.exchange.reply if frame.exchange else frame.end
    return (end and end.ts) or float("inf")
