"""What a history says of an activity's attempts."""

import re
from typing import Any

from msgspec import Struct

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, Ending
from specaudit.adapters.temporal.histories import Event
from specaudit.adapters.temporal.payloads import arguments_in, value_in
from specaudit.redact import as_text

MAX_ATTEMPTS = 1000  # of one activity; the earlier ones are left out
NO_INPUT = Unreadable(
    "a history does not hold a local activity's input; make it a regular activity, "
    "or take what needs its args out of the policy"
)
# Core's, which Python, TypeScript, .NET and Ruby share; and Go's and Java's.
LOCAL_MARKERS = ("core_local_activity", "LocalActivity")
_NO_ANSWER = re.compile(
    r"(?i)time[d ]*out|deadline|connect|socket|network|transport|protocol|reset|pipe|unavailable"
    r"|gateway|cancel|abort|panic|^(OS|Read|Write|Op|Fetch)?Error$|(IO|EOF)(Error|Exception)"
)


class Attempt(Struct):
    """One attempt, the event that shows it, and how it ended."""

    number: int
    event: Event
    ending: Ending | None


class Marker(Struct):
    """What one marker records of a local activity."""

    name: str
    id: str
    args: Args
    key: tuple[str, str, str]  # what the markers of one activity have in common
    last: Attempt
    goes_on: bool  # a timer follows, and then more attempts in another marker


def was_declined(ending: Ending | None) -> bool:
    """Whether the activity raised an error of its own, and not one that suggests a lost reply."""
    return bool(ending and ending.errors and not _NO_ANSWER.search(ending.errors[0]))


def ending_of(closed: Event, secrets: list[str], started: Event | None) -> Ending:
    """How the event that closes an activity says that it ended."""
    if closed.kind == "activityTaskCompleted":
        return Ending("returned", value_in(closed.attributes.result, secrets))
    if closed.kind == "activityTaskCanceled":
        return Ending("cancelled")
    failure = closed.attributes.failure or {}
    timeout = str(failure.get("timeoutFailureInfo")).replace("_", "").lower()
    # With no cause, there was no earlier attempt either: no worker ever took it.
    unsent = "scheduletostart" in timeout and not (started or failure.get("cause"))
    return Ending("raised", errors=_errors_in(failure), unsent=unsent)


def attempts_up_to(last: Attempt, first: int, shown_by: Event) -> list[Attempt]:
    """Only the last attempt has an event of its own, which gives a count and the error before."""
    attempts = []
    for number in range(max(first, last.number - MAX_ATTEMPTS + 1), last.number):
        failure = last.event.attributes.last_failure if number == last.number - 1 else None
        attempts.append(Attempt(number, shown_by, Ending("raised", errors=_errors_in(failure))))
    return [*attempts, last]


def read_marker(marker: Event) -> Marker | None:
    """A marker as any SDK writes it. None if a codec hides which activity it was."""
    details = marker.attributes.details if isinstance(marker.attributes.details, dict) else {}
    about = {name.lower(): value_in(held) for name, held in details.items()}
    if isinstance(about.get("data"), dict):  # Core's and Go's
        about |= {name.lower().replace("_", ""): held for name, held in about["data"].items()}
    if isinstance(about.get("meta"), dict):  # Java's
        about |= {"attempt": about["meta"].get("atpt"), "backoff": about["meta"].get("backoff")}
    name = about.get("activitytype") or about.get("type")
    if not isinstance(name, str) or isinstance(name, Unreadable):
        return None
    args = arguments_in(details["input"]) if "input" in details else NO_INPUT
    key = name, as_text(args), as_text(about.get("originalscheduletime"))
    ending = Ending("returned", about.get("result"))
    if marker.attributes.failure is not None:
        ending = Ending("raised", errors=_errors_in(marker.attributes.failure))
    last = Attempt(about["attempt"] if isinstance(about.get("attempt"), int) else 1, marker, ending)
    backoff = about.get("backoff")  # Go writes -1 where it will not retry
    goes_on = backoff > 0 if isinstance(backoff, int | float) else bool(backoff)
    return Marker(name, str(about.get("activityid", marker.id)), args, key, last, goes_on)


def _errors_in(failure: Any) -> tuple[str, ...]:
    """The type of a failure, as `failed_on` names it."""
    match failure:
        case {"applicationFailureInfo": {"type": str(kind)}}:
            return (kind,)
        case {"activityFailureInfo": _, "cause": {"applicationFailureInfo": {"type": str(kind)}}}:
            return (kind,)  # as Java's local activities fail
        case {"timeoutFailureInfo": _} | {"cause": {"timeoutFailureInfo": _}}:
            return ("a timeout",)
    return ()
