"""Says why a call ran again, as far as its spans show."""

from specaudit.adapters.common import repeat_causes
from specaudit.adapters.common.transcript import Cause
from specaudit.adapters.otlp.scopes import Context


def cause(earlier: Context, later: Context) -> Cause:
    """Why `later` repeats the call of `earlier`."""
    first, again = earlier.task, later.task
    if first and again and first is not again and first.node and again.node:
        if first.node.task == again.node.task:
            return _rerun(first, again, earlier)
        if first.span.trace != again.span.trace and later.session.root.was_rewound:
            return Cause("run again by time travel", repeat_causes.ASK_FIRST)
        if first.parent is again.parent and first.node.step == again.node.step:
            why = f"a parallel task, {first.span.name}, made the same call"
            return Cause(why, repeat_causes.AFTER_THE_CHOICE)
    if earlier.span.errors is not None:
        return Cause("a retry, after the call failed", repeat_causes.RETRY_REFUSALS)
    if earlier.actor is not later.actor or earlier.span.end > later.span.start:
        return Cause("parallel work made the same call", repeat_causes.AFTER_THE_CHOICE)
    return Cause("run again by work that did not know of the earlier call", repeat_causes.ASK_FIRST)


def _rerun(first: Context, again: Context, call: Context) -> Cause:
    verb = "a retry" if first.span.trace == again.span.trace else "a resume"
    if first.span.errors is not None and call.span.errors is None:
        why, remedy = "a failed sibling", repeat_causes.APART_FROM_SIBLING
    elif first.span.errors is not None:
        why, remedy = "an error", repeat_causes.RETRY_REFUSALS
    elif again.session.root.was_rewound:
        why, remedy = "time travel", repeat_causes.ASK_FIRST
    else:
        why, remedy = "an interrupt", repeat_causes.AFTER_INTERRUPT
    return Cause(f"{verb} ran {again.span.name} again, after {why}", remedy)
