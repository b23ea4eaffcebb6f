"""Says, in LangGraph's words, why a call ran again."""

from collections.abc import Iterator

from specaudit.adapters.langgraph.model import Frame


def cause(earlier: Frame, later: Frame) -> str:
    """Why `later` repeats the call of `earlier`."""
    before = {frame.task: frame for frame in _tries(earlier)}
    for again in _tries(later):
        if again.task in before:
            first = before[again.task]
            if first is not again:
                return _rerun(first, again, earlier)
            if earlier.task is later.task:
                return "a retry of the call" if earlier.ending else "an equal call at the same time"
            break
    if earlier.task is None or later.task is None:
        return "a retry of the call"
    if earlier.task.edge.timeline.name != later.task.edge.timeline.name:
        rewinds = (frame.task.edge.rewind for frame in _tries(later) if frame.task)
        return f"run again by {next(filter(None, rewinds), 'time travel')}"
    edges = {task.edge for task in before if task}
    if any(f.task and f.task not in before and f.task.edge in edges for f in _tries(later)):
        return f"a parallel task, {earlier.task.node}, made the same call"
    if not earlier.succeeded:
        return "a retry in a later step, after the call failed"
    return "run again because the earlier step never finished, so the state does not know of it"


def _tries(frame: Frame | None) -> Iterator[Frame]:
    """The tries around a frame, innermost first."""
    while frame is not None:
        if frame.is_try:
            yield frame
        frame = frame.parent


def _rerun(first: Frame, again: Frame, call: Frame) -> str:
    node = first.task.node if first.task else "the node"
    verb = "a retry" if first.run is again.run else "a resume"
    culprit = first.culprit.call if first.culprit and first.culprit is not call else None
    sibling = culprit.tool.name if culprit else None
    if first.ending is None:
        return f"a resume ran {node} again, after a crash"
    match first.ending.how:
        case "interrupted":
            where = f" in its sibling {sibling}" if sibling else ""
            return f"a resume ran {node} again from its start, after an interrupt{where}"
        case "cancelled":
            failed = first.task and first.task.edge.failed
            by = f"a failed sibling, {failed}, had cancelled it" if failed else "it was cancelled"
            return f"{verb} ran {node} again, after {by}"
        case "raised" if sibling:
            return f"{verb} ran {node} again, after a failed sibling, {sibling}"
        case "raised":
            error = first.ending.errors[0].rpartition(".")[2] if first.ending.errors else "an error"
            return f"{verb} ran {node} again, after {error}"
    return f"{verb} ran {node} again, because its result had not been saved"
