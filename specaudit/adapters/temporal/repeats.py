"""Says why an activity was run again, and whether the history shows that it was meant."""

from bisect import bisect_right
from operator import itemgetter

from msgspec import Struct

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.repeats import (
    AFTER_THE_CHOICE,
    OUT_OF_THE_RETRY,
    Memory,
    Repeats,
    differ_in_wording,
    judge,
)
from specaudit.adapters.common.transcript import Branch, Call, Cause, Transcript
from specaudit.adapters.temporal.activities import NO_INPUT, was_declined
from specaudit.adapters.temporal.histories import Event, Run

_ONE_ATTEMPT = (
    "give the activity maximum_attempts = 1, or send a key made of the workflow id "
    "and what the call means"
)
_STABLE_KEY = "send a key made of the workflow id and what the call means, or ask the service first"
_ONE_START = "make the workflow id of the request, and start it with the policy REJECT_DUPLICATE"
_CARRY_OVER = "tell the next run, in its input, what is already done"


class Lineage(Struct, eq=False):
    """How a run came about."""

    run: Run
    root: str  # the id of the workflow that no other one started
    request: object  # equal for starts of one workflow type with one input
    step: int  # equal for runs that do the same work over again
    begun_by: str | None = None  # the reset or retry, of it or of a parent, that it stems from
    parent: "Work | None" = None
    errors: list[tuple[int, str]] = []  # event ids, and what failed


class Work(Struct, eq=False):
    """An activity or a child workflow."""

    lineage: Lineage
    name: str
    ordinal: int  # 1 for the first of its name in the run
    actor: Branch
    opened: int  # the ids of the events between which it ran
    closed: int | None = None
    fan_out: FanOut | None = None  # if it is a candidate
    memory: Memory | None = None  # a child's

    # An activity's.
    call: Call | None = None  # stands for all its attempts
    secrets: list[str] = []  # in its args, which its result may echo
    started: Event | None = None
    attempts: list[Call] = []
    why_retried: str = "Temporal retried the activity"


def judge_activities(transcript: Transcript, activities: list[Work]) -> None:
    """Pass a verdict on each attempt that repeats another."""
    repeats = Repeats[Work]()
    by_name: dict[tuple[object, str], Work] = {}
    redone = {activity.lineage.step for activity in activities if activity.lineage.begun_by}
    for activity in sorted(activities, key=lambda one: one.attempts[0].place.order):
        call, lineage = activity.attempts[0], activity.lineage
        found = repeats.add(call, activity, lineage.request)
        # A workflow is deterministic, so a second run makes its calls in the same order.
        step = lineage.root, lineage.step, activity.ordinal
        latest = by_name.get((lineage.request, activity.name))
        by_name[lineage.request, activity.name] = activity
        if call.is_incomparable:
            _judge_unreadable(transcript, activity, found.context if found else None, latest)
        elif lineage.step in redone and (twin := repeats.reworded(call, activity, step, lineage)):
            judge(call, "reworded", twin.call, _why_again(twin.context, activity))
        elif found:
            _judge_equal(found.context, activity, is_forgotten=found.is_forgotten)
        elif latest and _is_retry_in_other_words(latest, activity):
            judge(call, "reworded", latest.attempts[0], _why_again(latest, activity))
        for retry in activity.attempts[1:]:
            cause = Cause(activity.why_retried, _ONE_ATTEMPT)
            if lineage.begun_by:
                cause = Cause(f"{cause.why}, in a run begun by {lineage.begun_by}", _STABLE_KEY)
            judge(retry, "unmeant", call, cause)


def _is_retry_in_other_words(earlier: Work, later: Work) -> bool:
    """Whether the workflow's own code tried again after no answer came, with new prose."""
    last, entry = earlier.attempts[-1], later.attempts[0].tool.entry
    return (
        earlier.lineage is later.lineage
        and (earlier.closed or later.opened) < later.opened
        and last.outcome == "unknown"
        and not (was_declined(last.ending) or entry.identity or entry.keyless)
        and differ_in_wording(last, later.attempts[0], or_in_ids=False)
    )


def _judge_equal(earlier: Work, later: Work, *, is_forgotten: bool) -> None:
    call, first = later.attempts[0], earlier.attempts[0]
    if earlier.lineage.root != later.lineage.root:
        why = f"workflow {earlier.lineage.root} was started with the same input, under another id"
        judge(call, "unexplained", first, Cause(why, _ONE_START))
    elif is_forgotten:
        judge(call, "unmeant", first, _why_again(earlier, later))
    else:
        doubt = _reason_to_doubt(earlier, later)
        judge(call, "unexplained" if doubt else "meant", first, doubt)


def _reason_to_doubt(earlier: Work, later: Work) -> Cause | None:
    """Why an equal call may not have been meant, though its caller knew of the first.

    There is no reason if one run made both in turn, itself or through children of one type.
    """
    run, other = later.lineage.run, earlier.lineage.run
    if earlier.lineage.step != later.lineage.step and run.workflow_id == other.workflow_id:
        if run.first_run_id == other.first_run_id:
            return Cause("the run after a continue-as-new made it again", _CARRY_OVER)
        if later.lineage.parent is None:
            return Cause("the workflow was started again after it had completed", _ONE_START)
    while earlier.lineage.step != later.lineage.step:
        parents = earlier.lineage.parent, later.lineage.parent
        if parents[0] is None or parents[1] is None or parents[0].name != parents[1].name:
            return Cause(f"workflow {other.workflow_id} had already made it", _STABLE_KEY)
        earlier, later = parents[0], parents[1]
    if earlier.closed is None or earlier.closed > later.opened:
        return Cause("the workflow scheduled both at the same time")
    errors = later.lineage.errors
    index = bisect_right(errors, earlier.closed, key=itemgetter(0))
    if index < len(errors) and errors[index][0] < later.opened:
        return Cause(
            f"the workflow made it again after {errors[index][1]} failed", OUT_OF_THE_RETRY
        )
    return None


def _why_again(earlier: Work, later: Work) -> Cause:
    """Why a call was made again by a caller that did not know the first to have succeeded."""
    is_same_run = earlier.lineage is later.lineage
    first, call = earlier.attempts[0], later.attempts[0]
    if not is_same_run and later.lineage.begun_by is not None:
        return Cause(f"it was run again by {later.lineage.begun_by}", _STABLE_KEY)
    if first.actor is not call.actor and call.actor and call.actor.unit.speculative:
        return Cause("a rival candidate made the same call", AFTER_THE_CHOICE)
    if is_same_run:
        return Cause("the workflow scheduled it again after it failed", _STABLE_KEY)
    other = earlier.lineage.run.workflow_id
    why = f"workflow {other} made the same call, at the same time or before it failed"
    return Cause(why, _STABLE_KEY)


def _judge_unreadable(
    transcript: Transcript, activity: Work, twin: Work | None, latest: Work | None
) -> None:
    """Look for a sign that an activity whose args cannot be read was repeated.

    `twin` had the same position in an earlier run, and `latest` is the last activity of its name.
    """
    call = activity.attempts[0]
    call.verdict = call.earlier = sign = None
    is_local = call.args is NO_INPUT  # no export can show its args, so an error would not help
    if twin is not None and twin.lineage.root == activity.lineage.root:
        cause = _why_again(twin, activity)
        if is_local:
            judge(call, "reworded", twin.attempts[0], cause)
        else:
            sign = cause.why
    elif latest is not None and latest.lineage is not activity.lineage:
        sign = "an earlier run made one, and failed" if latest.lineage.run.is_unfinished else None
    elif latest is not None and (last := latest.attempts[-1]).outcome == "unknown":
        sign = None if is_local and was_declined(last.ending) else "the call before it failed"
    entry = call.tool.entry
    is_safe = entry.effect_class == "idempotent" and entry.keyless
    transcript.lacks_args(call, None if is_safe else sign)
