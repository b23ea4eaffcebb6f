"""What became of the work around a call: it waits for a resume, failed for good, or was refused."""

import re
from collections.abc import Iterable

from specaudit.adapters.common import repeats
from specaudit.adapters.common.transcript import Branch, Cause, Transcript
from specaudit.adapters.record.model import Frame, Job, RecordedCall, Task

_GUARDRAIL = re.compile(r"(?i)guard_?rail|tripwire|moderation|PIIDetection")
_UUID4 = re.compile(r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}")


def mark_resumable(calls: list[RecordedCall]) -> None:
    """Mark the calls that a resume, which has not happened, would make again."""
    for call in calls:
        task = call.frame.task and _unfinished_task(call.frame)
        if not task or call.actor.lost or _has_lasting_key(call):
            continue
        if call.ending and call.ending.how == "interrupted" and call.outcome != "ok":
            continue  # the call is itself the pause
        call.rerun_by = f"a resume of the node {task.node}"
        if task.latest and task.latest.end:
            cause = Cause("the node pauses at an interrupt", repeats.AFTER_INTERRUPT)
        else:
            cause = Cause("its process ended inside that node", repeats.ASK_FIRST)
        call.cause = call.cause or cause


def _has_lasting_key(call: RecordedCall) -> bool:
    """Whether it has a key, and not one that an SDK makes up afresh for each call."""
    request = call.last_sent.request
    if call.key is None or call.key.startswith("stainless-"):
        return False
    return not (request and request.client == "stripe" and _UUID4.match(call.key))


def _unfinished_task(frame: Frame) -> Task | None:
    """The task around a frame that a resume would begin afresh, if this is its last try."""
    for outer in frame.outward():
        if not (outer.try_of and outer.run and outer.job):
            continue
        if outer.end is None:  # its process was killed
            return outer.try_of if outer.job.can_resume and _is_last(outer) else None
        if outer.end.how == "interrupted":
            return outer.try_of if _is_last(outer) else None
        if outer.run.fact.saver is not None:
            return None  # its result is saved
    return None


def _is_last(frame: Frame) -> bool:
    return all(one.try_of.latest is one for one in frame.outward() if one.try_of)


def discard_lost_work(calls: Iterable[RecordedCall], transcript: Transcript) -> None:
    """Move rejected calls, and those of jobs that failed for good, to lost branches."""
    branches: dict[Job, Branch | None] = {}
    for call in calls:
        job = call.frame.job
        if job is None or call.actor.unit.parent or (call.exchange and not call.tool.matters):
            continue
        if call.frame.is_rejected:
            cause = Cause("a person had rejected the call", "do not run a call that has an answer")
            call.actor = transcript.discarded(call.actor, "a rejected call", cause)
        elif job.end is not None and job.end.how == "raised" and not call.actor.lost:
            if job not in branches:
                branches[job] = _lost_branch(job, call, len(branches) + 1, transcript)
            call.actor = branches[job] or call.actor


def _lost_branch(
    job: Job, call: RecordedCall, number: int, transcript: Transcript
) -> Branch | None:
    errors = job.end.errors if job.end else ()
    if job.is_redone:
        return None
    if any(map(_GUARDRAIL.search, (job.failed or "", *errors))):
        cause = Cause(
            f"the guardrail {job.failed or errors[0]} threw the turn away",
            "run the guardrail before the tools",
        )
        return transcript.discarded(call.actor, f"blocked turn {number}", cause)
    if job.can_resume and job is job.thread.job:
        if call.tool.entry.compensator is not None:
            transcript.add_blind_spot(
                f"whether {job.thread.unit.name}, which failed, is resumed or undoes what it did"
            )
        return None
    cause = Cause(
        f"the graph failed for good{f' at {job.failed}' if job.failed else ''}",
        "undo what the graph did in a handler for its errors",
    )
    return transcript.given_up(call.actor, f"failed run {number}", cause)
