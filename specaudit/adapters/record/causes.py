"""Says, in a framework's own words, why work that had made a call made it again."""

from specaudit.adapters.common import repeats
from specaudit.adapters.common.transcript import Cause
from specaudit.adapters.record.model import Frame, Point, RecordedCall, Task
from specaudit.recorder.facts import RetryAttempt

_STEPS_SEARCHED = 200  # between two calls, for whether one led to the other
_SEND_A_KEY = "send an idempotency key that is made once, outside the retry"
ONCE_OR_REPEATABLE = f"{repeats.AFTER_THE_CHOICE}, or declare repeatable = true if each is meant"
RAISED = "the code that had made the call raised"
_RESUME_THE_JOB = "resume the thread with invoke(None, config), so that finished steps are kept"


def ran_again(earlier: RecordedCall, later: RecordedCall) -> Cause:
    """Why work that had made a call made it again."""
    one, other, job = earlier.frame.task, later.frame.task, earlier.frame.job
    if job and redoes(earlier, later):
        after = f"{job.failed or 'its first run'} failed"
        return Cause(f"the graph was invoked again after {after}", _RESUME_THE_JOB)
    if one is None or other is None:
        if earlier.frame.root is not later.frame.root:
            why = "the program was run again, after a run that failed or had not ended"
            return Cause(why, _SEND_A_KEY)
        return _retry(earlier, later)
    before = {frame.try_of: frame for frame in earlier.frame.outward()}
    tries = {frame.try_of: frame for frame in later.frame.outward() if frame.try_of}
    if shared := next((task for task in tries if task in before), None):
        if before[shared] is not tries[shared]:
            return _rerun(shared, before[shared], tries[shared], earlier)
        if one is other or retried_by(earlier, later):
            return _retry(earlier, later)
    if one.step.timeline.name != other.step.timeline.name:
        rewind = next((task.step.rewind for task in tries if task.step.rewind), "time travel")
        return Cause(f"it was run again by {rewind}", repeats.ASK_FIRST)
    if in_one_step(earlier, later):
        return Cause(f"a parallel task, {one.node}, made the same call", ONCE_OR_REPEATABLE)
    if not (earlier.outcome == "ok" and earlier.succeeded):
        return Cause("a retry in a later step, after the call failed", repeats.ASK_FIRST)
    why = "the earlier step never finished, so the state does not know of its call"
    return Cause(why, repeats.APART_FROM_SIBLING)


def _retry(earlier: RecordedCall, later: RecordedCall) -> Cause:
    by = retried_by(earlier, later)
    if by is None and (later.fact.ts or 0) < earlier.ended:
        return Cause("an equal call was in flight at the same time")
    if earlier.succeeded:
        return Cause(by or "a retry of the code around the call", repeats.OUT_OF_THE_RETRY)
    return Cause(by or "a retry of the call", _for_a_failure(later))


def _for_a_failure(call: RecordedCall) -> str:
    """The remedy for a call that is made again after it failed."""
    return _SEND_A_KEY if call.exchange else repeats.RETRY_REFUSALS


def _rerun(task: Task, first: Frame, again: Frame, call: RecordedCall) -> Cause:
    """Why a task was tried again. `call` was made in the first try."""
    ran = f"{'a retry' if first.run is again.run else 'a resume'} ran {task.node} again"
    culprit = first.culprit
    sibling = culprit.tool.name if culprit and culprit.frame not in call.frame.outward() else None
    if first.end is None:
        return Cause(f"a resume ran {task.node} again, after a crash", repeats.ASK_FIRST)
    match first.end.how:
        case "interrupted":
            why = f"a resume ran {task.node} again from its start, after an interrupt"
            if sibling:
                return Cause(f"{why} in its sibling {sibling}", repeats.APART_FROM_SIBLING)
            return Cause(why, repeats.AFTER_INTERRUPT)
        case "cancelled":
            failed = task.step.failed
            by = f"a failed sibling, {failed}, had cancelled it" if failed else "it was cancelled"
            return Cause(f"{ran}, after {by}", repeats.ASK_FIRST)
        case "raised":
            error = first.end.errors[0].rpartition(".")[2] if first.end.errors else "an error"
            after = f"a failed sibling, {sibling}" if sibling else error
            remedy = repeats.APART_FROM_SIBLING if call.succeeded else _for_a_failure(call)
            return Cause(f"{ran}, after {after}", remedy)
    return Cause(f"{ran}, because its result had not been saved", repeats.ASK_FIRST)


def retried_by(earlier: RecordedCall, later: RecordedCall) -> str | None:
    """The retry that made the later call, where the record shows one."""
    request, link = later.request, client_link(later)
    if request and (request.retry_count or (link and link == client_link(earlier))):
        return f"{request.client or 'the client'} sent it again by itself"
    if attempt := next_attempt(earlier, later):
        if attempt.by == "with_fallbacks":
            return "a fallback of with_fallbacks made it again"
        return f"a retry by {attempt.by or 'tenacity'} made it again"
    if went_round(earlier, later):
        return "a retry loop made it again"
    return later.fact.handling and f"a retry made it again, {while_handling(later)}"


def next_attempt(earlier: RecordedCall, later: RecordedCall) -> RetryAttempt | None:
    """The later call's attempt, if the two calls lie in different attempts of one retry."""
    first = {f.loop: f for f in earlier.frame.outward() if isinstance(f.fact, RetryAttempt)}
    for again in later.frame.outward():
        if isinstance(again.fact, RetryAttempt) and first.get(again.loop, again) is not again:
            return again.fact
    return None


def redoes(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether the later call's job tries again what the earlier one's failed at."""
    first, again = earlier.frame.job, later.frame.job
    if first is None or again is None or first is again:
        return False
    return again.redoes is (first.redoes or first)


def went_round(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether a hand-written retry loop, which a success leaves, came to the call again."""
    one, other = earlier.fact, later.fact
    if not (one.loop and other.loop):
        return False
    loop, _, number = one.loop.partition("/")
    if other.loop.partition("/")[0] != loop:
        return False
    return one.loop != other.loop if number else one.stack == other.stack


def join_of(first: list[Frame], again: list[Frame]) -> Cause | None:
    """The cause, if two steps lie on parallel paths of a graph, and neither led to the other."""
    one, other = first[0].try_of if first else None, again[0].try_of if again else None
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


def in_one_step(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether two different tasks of one step made the calls."""
    first, again = apart(earlier, later)
    one, other = (first or [earlier.frame])[0].task, (again or [later.frame])[0].task
    return bool(one and other and one is not other and one.step is other.step)


def in_different_tries(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether the nearest try of a task, or else the root, differs between the calls."""
    return earlier.frame.in_its_try()[-1] is not later.frame.in_its_try()[-1]


def apart(earlier: RecordedCall, later: RecordedCall) -> tuple[list[Frame], list[Frame]]:
    """The frames around each call, from the outside in, without those around both."""
    first, again = ([f for f in call.frame.outward() if f.fact] for call in (earlier, later))
    while first and again and _is_same_work(first[-1], again[-1]):
        del first[-1], again[-1]
    return first[::-1], again[::-1]


def _is_same_work(one: Frame, other: Frame) -> bool:
    """Whether these are one frame, or two runs of one task or of one request by a model."""
    if one.task is not other.task or one.try_of is not other.try_of:
        return False
    is_one_request = one.asked[1] is not None and one.asked == other.asked
    return one is other or one.try_of is not None or is_one_request


def client_link(call: RecordedCall) -> str | None:
    """What the attempts have in common that a client library makes by itself."""
    return (request.retry_of or request.call) if (request := call.request) else None


def while_handling(call: RecordedCall) -> str:
    """The words for a call that was made inside an `except` block."""
    return f"while handling {(call.fact.handling or 'an error').rpartition('.')[2]}"
