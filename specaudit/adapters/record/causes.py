"""Says, in LangGraph's words, why a call ran again."""

from collections.abc import Iterable, Iterator

from specaudit.adapters.common import repeat_causes
from specaudit.adapters.common.transcript import Call, Cause
from specaudit.adapters.record.model import Frame


def explain(frames: Iterable[Frame]) -> None:
    """Cause on each call that repeats an earlier one, or whose timeline was abandoned."""
    latest: dict[object, tuple[Frame, Call]] = {}
    for frame in frames:
        if (call := frame.call) is None or not call.tool.matters:
            continue
        intent = (call.actor and call.actor.unit.scope, call.call_key, call.nth)
        if intent in latest:
            earlier, earlier_call = latest[intent]
            call.cause = repeat_causes.of_repeat(earlier_call, _cause(earlier, frame))
        elif frame.task and frame.task.edge.timeline.lost:
            call.cause = Cause("on a timeline that time travel or a restart left behind")
        latest[intent] = frame, call


def _cause(earlier: Frame, later: Frame) -> Cause:
    before = {frame.task: frame for frame in _tries(earlier)}
    for again in _tries(later):
        if again.task in before:
            first = before[again.task]
            if first is not again:
                return _rerun(first, again, earlier)
            if earlier.task is later.task:
                return _retry(earlier)
            break
    if earlier.task is None or later.task is None:
        return _retry(earlier)
    if earlier.task.edge.timeline.name != later.task.edge.timeline.name:
        rewinds = (frame.task.edge.rewind for frame in _tries(later) if frame.task)
        why = f"run again by {next(filter(None, rewinds), 'time travel')}"
        return Cause(why, repeat_causes.ASK_FIRST)
    edges = {task.edge for task in before if task}
    if any(f.task and f.task not in before and f.task.edge in edges for f in _tries(later)):
        why = f"a parallel task, {earlier.task.node}, made the same call"
        return Cause(why, repeat_causes.AFTER_THE_CHOICE)
    if not earlier.succeeded:
        return Cause("a retry in a later step, after the call failed", repeat_causes.ASK_FIRST)
    why = "run again because the earlier step never finished, so the state does not know of it"
    return Cause(why, repeat_causes.APART_FROM_SIBLING)


def _retry(earlier: Frame) -> Cause:
    if earlier.ending is None:
        return Cause("an equal call at the same time")
    if earlier.succeeded:
        return Cause("a retry of the code around the call", "move the call out of what is retried")
    return Cause("a retry of the call", repeat_causes.RETRY_REFUSALS)


def _tries(frame: Frame | None) -> Iterator[Frame]:
    """The tries around a frame, innermost first."""
    while frame is not None:
        if frame.is_try:
            yield frame
        frame = frame.parent


def _rerun(first: Frame, again: Frame, call: Frame) -> Cause:
    node = first.task.node if first.task else "the node"
    ran = f"{'a retry' if first.run is again.run else 'a resume'} ran {node} again"
    culprit = first.culprit.call if first.culprit and first.culprit is not call else None
    sibling = culprit.tool.name if culprit else None
    if first.ending is None:
        return Cause(f"a resume ran {node} again, after a crash", repeat_causes.ASK_FIRST)
    match first.ending.how:
        case "interrupted":
            why = f"a resume ran {node} again from its start, after an interrupt"
            if sibling:
                return Cause(f"{why} in its sibling {sibling}", repeat_causes.APART_FROM_SIBLING)
            return Cause(why, repeat_causes.AFTER_INTERRUPT)
        case "cancelled":
            failed = first.task and first.task.edge.failed
            by = f"a failed sibling, {failed}, had cancelled it" if failed else "it was cancelled"
            return Cause(f"{ran}, after {by}", repeat_causes.ASK_FIRST)
        case "raised":
            error = first.ending.errors[0].rpartition(".")[2] if first.ending.errors else "an error"
            after = f"a failed sibling, {sibling}" if sibling else error
            remedy = (
                repeat_causes.APART_FROM_SIBLING if call.succeeded else repeat_causes.RETRY_REFUSALS
            )
            return Cause(f"{ran}, after {after}", remedy)
    return Cause(f"{ran}, because its result had not been saved", repeat_causes.ASK_FIRST)
