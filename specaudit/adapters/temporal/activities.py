"""What a history says of an activity's attempts."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, Ending
from specaudit.adapters.temporal.histories import Event, arguments_in, errors_in, value_in

MAX_ATTEMPTS = 1000  # of one activity; the earlier ones are left out
_NO_INPUT = Unreadable(
    "a history does not hold a local activity's input; make it a regular activity, "
    "or take what needs its args out of the policy"
)


class Attempt(NamedTuple):
    """One attempt, the event that shows it, and how it ended."""

    number: int
    event: Event
    ending: Ending | None


@dataclass
class Activity:
    """An activity that was scheduled, or a local activity's marker."""

    name: str
    id: str
    args: Args
    scheduled: Event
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


def local_activity(marker: Event, counted: dict[str, int]) -> tuple[Activity, list[Attempt]] | None:
    """A local activity's marker, as any SDK writes it. `counted` has attempts already seen."""
    details = marker.attributes.details
    if marker.attributes.marker_name not in ("core_local_activity", "LocalActivity"):
        return None
    if not isinstance(details, dict):
        details = {}
    about: dict[str, Any] = {name.lower(): value_in(held) for name, held in details.items()}
    if isinstance(about.get("data"), dict):
        about |= {name.lower().replace("_", ""): held for name, held in about["data"].items()}
    if isinstance(about.get("meta"), dict):  # Java's
        about |= {"attempt": about["meta"].get("atpt"), "backoff": about["meta"].get("backoff")}
    name = about.get("activitytype") or about.get("type")
    if not isinstance(name, str) or isinstance(name, Unreadable):
        name = "(a local activity whose marker cannot be decoded)"
    args = arguments_in(details["input"]) if "input" in details else _NO_INPUT
    activity = Activity(name, str(about.get("activityid", marker.id)), args, marker, [])
    last = about["attempt"] if isinstance(about.get("attempt"), int) else 1
    ending = Ending("returned", about.get("result"))
    if marker.attributes.failure is not None:
        ending = Ending("raised", errors=errors_in(marker.attributes.failure))
    # After a long back-off the attempts go on in another marker, which counts on from this one.
    first = counted.pop(name, 0) + 1 if last > counted.get(name, last) else 1
    if about.get("backoff"):
        counted[name] = last
    return activity, [*_earlier(marker, first, last, None), Attempt(last, marker, ending)]


def _earlier(event: Event, first: int, last: int, last_failure: Any) -> list[Attempt]:
    known = Ending("raised", errors=errors_in(last_failure))
    return [
        Attempt(number, event, known if number == last - 1 else Ending("raised"))
        for number in range(max(first, last - MAX_ATTEMPTS + 1), last)
    ]
