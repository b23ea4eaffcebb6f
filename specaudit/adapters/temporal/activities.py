"""What a history says of an activity's attempts."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any, NamedTuple

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, Ending
from specaudit.adapters.temporal.histories import Event, arguments_in, errors_in, value_in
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


class Attempt(NamedTuple):
    """One attempt, the event that shows it, and how it ended."""

    number: int
    event: Event
    ending: Ending | None


def was_declined(ending: Ending | None) -> bool:
    """Whether the activity raised an error of its own, and not one that suggests a lost reply."""
    return bool(ending and ending.errors and not _NO_ANSWER.search(ending.errors[0]))


@dataclass(eq=False, slots=True)
class Activity:
    """An activity that was scheduled, or a local activity."""

    name: str
    id: str
    args: Args
    scheduled: Event  # or a local activity's first marker
    secrets: list[str]
    started: Event | None = None

    @classmethod
    def scheduled_by(cls, event: Event) -> "Activity":
        """The activity that this event schedules."""
        given, secrets = event.attributes, list[str]()
        args = arguments_in(given.input, secrets)
        return cls(given.activity_type.name, given.activity_id, args, event, secrets)

    def attempts(self, closed: Event | None) -> list[Attempt]:
        """Only the last attempt has events of its own. All that is known of the rest is a count."""
        ending = self._ending(closed) if closed else None
        if self.started is None:
            return [Attempt(1, self.scheduled, ending)]
        last = self.started.attributes
        earlier = _earlier(self.scheduled, 1, last.attempt, last.last_failure)
        return [*earlier, Attempt(last.attempt, self.started, ending)]

    def _ending(self, closed: Event) -> Ending:
        if closed.kind == "activityTaskCompleted":
            return Ending("returned", value_in(closed.attributes.result, self.secrets))
        if closed.kind == "activityTaskCanceled":
            return Ending("cancelled")
        failure = closed.attributes.failure or {}
        timeout = str(failure.get("timeoutFailureInfo")).replace("_", "").lower()
        # With no cause, there was no earlier attempt either: no worker ever took it.
        unsent = "scheduletostart" in timeout and not (self.started or failure.get("cause"))
        return Ending("raised", errors=errors_in(failure), unsent=unsent)


class Marker(NamedTuple):
    """The attempts of a local activity that one marker records."""

    activity: Activity
    attempts: list[Attempt]
    is_last: bool  # else a timer follows, and then more attempts in another marker


class LocalActivities:
    """Reads the markers of one run, as any SDK writes them."""

    def __init__(self) -> None:
        self._backing_off: defaultdict[object, list[tuple[Activity, int]]] = defaultdict(list)

    def read(self, marker: Event) -> Marker | None:
        """None if a codec hides which activity it was, and how often it was tried."""
        details = marker.attributes.details if isinstance(marker.attributes.details, dict) else {}
        about = _marker_fields(details)
        name = about.get("activitytype") or about.get("type")
        if not isinstance(name, str) or isinstance(name, Unreadable):
            return None
        args = arguments_in(details["input"]) if "input" in details else NO_INPUT
        activity = Activity(name, str(about.get("activityid", marker.id)), args, marker, [])
        first, last = 1, about["attempt"] if isinstance(about.get("attempt"), int) else 1
        waiting = self._backing_off[name, as_text(args), as_text(about.get("originalscheduletime"))]
        if earlier := next((each for each in waiting if each[1] < last), None):
            waiting.remove(earlier)
            activity, first = earlier[0], earlier[1] + 1
        backoff = about.get("backoff")
        # Go writes -1 where it will not retry.
        goes_on = backoff > 0 if isinstance(backoff, int | float) else bool(backoff)
        if goes_on:
            waiting.append((activity, last))
        ending = Ending("returned", about.get("result"))
        if marker.attributes.failure is not None:
            ending = Ending("raised", errors=errors_in(marker.attributes.failure))
        attempts = [*_earlier(marker, first, last, None), Attempt(last, marker, ending)]
        return Marker(activity, attempts, not goes_on)


def _marker_fields(details: dict[str, Any]) -> dict[str, Any]:
    about = {name.lower(): value_in(held) for name, held in details.items()}
    if isinstance(about.get("data"), dict):  # Core's and Go's
        about |= {name.lower().replace("_", ""): held for name, held in about["data"].items()}
    if isinstance(about.get("meta"), dict):  # Java's
        about |= {"attempt": about["meta"].get("atpt"), "backoff": about["meta"].get("backoff")}
    return about


def _earlier(event: Event, first: int, last: int, last_failure: Any) -> list[Attempt]:
    return [
        Attempt(n, event, Ending("raised", errors=errors_in(last_failure) if n == last - 1 else ()))
        for n in range(max(first, last - MAX_ATTEMPTS + 1), last)
    ]
