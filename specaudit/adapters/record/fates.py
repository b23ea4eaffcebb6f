"""What became of the work around a call: it waits for a resume, failed for good, or was refused."""

import re

from specaudit.adapters.common import repeats
from specaudit.adapters.common.transcript import Branch, Call, Cause, Transcript
from specaudit.adapters.record.model import Frame, Job

_GUARDRAIL = re.compile(r"(?i)guard_?rail|tripwire|moderation|PIIDetection")
_UUID4 = re.compile(r"[\da-f]{8}-[\da-f]{4}-4[\da-f]{3}-[\da-f]{4}-[\da-f]{12}")


def mark_resumable(frames: list[Frame]) -> None:
    """Mark the calls that a resume, which has not happened, would make again."""
    for frame in frames:
        call = frame.call
        if call is None or not call.tool.matters or not (unfinished := _unfinished_try(frame)):
            continue
        if call.key is not None and not _is_fresh(call.key, frame):
            continue
        is_the_pause = frame.end is not None and frame.end.how == "interrupted"
        if (is_the_pause and call.outcome != "ok") or (call.actor and call.actor.lost):
            continue
        if unfinished.task:
            call.rerun_by = f"a resume of the node {unfinished.task.node}"
            if call.cause is None and unfinished.end is None:
                call.cause = Cause("its process ended inside that node", repeats.ASK_FIRST)
            elif call.cause is None:
                call.cause = Cause("the node pauses at an interrupt", repeats.AFTER_INTERRUPT)


def _is_fresh(key: str, frame: Frame) -> bool:
    """Whether an SDK made the key up, as it will make up another for the next call."""
    return key.startswith("stainless-") or (frame.client == "stripe" and bool(_UUID4.match(key)))


def _unfinished_try(frame: Frame) -> Frame | None:
    """The try around a call that a resume would begin afresh, if it is its task's last."""
    for outer in frame.outward():
        if not (outer.is_try and outer.run and outer.job):
            continue
        if outer.end is None:  # its process was killed
            return outer if outer.job.can_resume and _is_last(outer) else None
        if outer.end.how == "interrupted":
            return outer if _is_last(outer) else None
        if outer.run.fact.saver is not None:
            return None  # its result is saved
    return None


def _is_last(frame: Frame) -> bool:
    return all(one.task.latest is one for one in frame.outward() if one.is_try and one.task)


def discard_lost_work(frames: list[Frame], transcript: Transcript) -> None:
    """Move rejected calls, and those of jobs that failed for good, to lost branches."""
    branches: dict[Job, Branch | None] = {}
    for frame in frames:
        call, job = frame.call, frame.job
        if call is None or job is None or call.actor is None or call.actor.unit.parent:
            continue
        if frame.is_rejected:
            cause = Cause("a person had rejected the call", "do not run a call that has an answer")
            call.actor = transcript.discarded(call.actor, "a rejected call", cause)
        elif job.end is not None and job.end.how == "raised" and not call.actor.lost:
            if job not in branches:
                branches[job] = _lost_branch(job, call, len(branches) + 1, transcript)
            call.actor = branches[job] or call.actor


def _lost_branch(job: Job, call: Call, number: int, transcript: Transcript) -> Branch | None:
    errors = job.end.errors if job.end else ()
    if job.is_redone or call.actor is None:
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
