"""What a report says beside a call: why it ran again, what became of it, and what to change.

A rule's fix speaks of journals. The remedies here say the same in a framework's own terms.
"""

from specaudit.adapters.common.transcript import Call, Cause, Place

AFTER_INTERRUPT = "move the call after the interrupt(), or into a node or @task of its own"
APART_FROM_SIBLING = "give the call a node, a @task or a Send of its own"
RETRY_REFUSALS = "retry it only on errors that mean nothing was applied, and list them in failed_on"
ASK_FIRST = "have the tool ask the service whether it is done before it sends"
AFTER_THE_CHOICE = "make the call once, after the parallel work has joined"
ONE_ATTEMPT = (
    "give the activity maximum_attempts = 1, or send a key made of the workflow id "
    "and what the call means"
)
STABLE_KEY = "send a key made of the workflow id and what the call means, or ask the service first"


def of_repeat(earlier: Call, cause: Cause) -> Cause:
    """The cause, with its remedy only if the repeat can do harm and no key could be the cure."""
    entry = earlier.tool.entry
    is_harmless = earlier.outcome == "failed" or entry.key or entry.keyless
    return Cause(cause.why) if is_harmless else cause


def told(call: Call) -> Place:
    """The call's place, with why it ran again and why its outcome is in doubt."""
    why, remedy = call.cause or (None, None)
    remarks = "; ".join(filter(None, (why, _fate(call), remedy and f"to avoid it, {remedy}")))
    return call.place._replace(origin=f"{call.place.origin}: {remarks}") if remarks else call.place


def _fate(call: Call) -> str | None:
    if (ending := call.ending) is None:
        return "no end is recorded"
    if ending.how == "interrupted" and call.outcome == "unknown":
        return 'it was interrupted; if that comes first, set interrupts = "before"'
    if ending.how == "raised" and ending.errors:
        return f"it raised {ending.errors[0].rpartition('.')[2]}"
    return "it was cancelled in flight" if ending.how == "cancelled" else None
