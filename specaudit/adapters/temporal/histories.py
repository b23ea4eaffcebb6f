"""Reads an exported history: its events, and the run that they make up."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime
from functools import lru_cache
from typing import Any

import msgspec
from msgspec import Struct

from specaudit.adapters.common.json_files import Document, damage, documents
from specaudit.errors import Problem
from specaudit.files import OnProblem, display_name
from specaudit.journal.events import seconds

_SUFFIX = "EventAttributes"
_EVENT_ID = re.compile(r'"eventId"\s*:\s*"?(\d{1,18})')
CLOSINGS = ("Completed", "Failed", "TimedOut", "Canceled", "Terminated", "ContinuedAsNew")
ACTIVITY_CLOSINGS = {f"activityTask{closing}" for closing in CLOSINGS}
CHILD_CLOSINGS = {f"childWorkflowExecution{closing}" for closing in CLOSINGS}
CHILD_CLOSINGS.add("startChildWorkflowExecutionFailed")
# The attributes of other events are not looked at, so a newer server's cannot get in the way.
_KINDS_READ = {
    *ACTIVITY_CLOSINGS,
    *CHILD_CLOSINGS,
    *(f"workflowExecution{closing}" for closing in CLOSINGS),
    "workflowExecutionStarted",
    "workflowTaskFailed",
    "activityTaskScheduled",
    "activityTaskStarted",
    "markerRecorded",
    "startChildWorkflowExecutionInitiated",
    "childWorkflowExecutionStarted",
}
_EXPORT = "export all of it with `temporal workflow show -o json`"


class Named(Struct, frozen=True, gc=False):
    """An activity's or a workflow's type."""

    name: str = ""


class Execution(Struct, rename="camel", frozen=True, gc=False):
    """A workflow and one of its runs."""

    workflow_id: str = ""
    run_id: str = ""


class Attributes(Struct, rename="camel", gc=False):
    """The attributes that we read, of whichever kind of event."""

    workflow_id: str = ""
    workflow_type: Named = Named()
    workflow_execution: Execution = Execution()
    parent_workflow_execution: Execution | None = None
    original_execution_run_id: str = ""
    first_execution_run_id: str = ""
    continued_execution_run_id: str = ""
    new_execution_run_id: str = ""
    base_run_id: str = ""
    new_run_id: str = ""
    initiator: str = ""
    identity: str = ""
    activity_id: str = ""
    activity_type: Named = Named()
    scheduled_event_id: int = 0
    initiated_event_id: int = 0
    attempt: int = 1
    search_attributes: Any = None
    marker_name: str = ""
    details: Any = None
    input: Any = None
    result: Any = None
    failure: dict[str, Any] | None = None
    last_failure: dict[str, Any] | None = None


_UNREAD = Attributes()


class Event(Struct, gc=False):
    """A history event. Its `kind` is spelled as in `activityTaskScheduled`."""

    id: int
    kind: str
    time: datetime
    line: int
    attributes: Attributes


@dataclass(eq=False)
class Run:
    """One run of a workflow."""

    file: str
    events: list[Event]
    id: str
    workflow_id: str
    reset: Event | None  # if a reset made it: the events before this one are copies

    @property
    def started(self) -> Attributes:
        """The attributes of its first event."""
        return self.events[0].attributes

    @property
    def began(self) -> float:
        """When its own events begin."""
        return seconds((self.reset or self.events[0]).time)

    @property
    def first_run_id(self) -> str:
        """Shared by the runs that retries, resets and continue-as-new make of one start."""
        return self.started.first_execution_run_id or self.started.original_execution_run_id

    @property
    def is_cron(self) -> bool:
        """Whether a cron schedule began it, after an earlier run."""
        return "cron" in self.started.initiator.lower()

    @property
    def is_unfinished(self) -> bool:
        """Whether it closed before its work was done."""
        return self.closing in ("Failed", "TimedOut", "Terminated", "Canceled")

    @property
    def closing(self) -> str | None:
        """How it ended, as one of `CLOSINGS`, if it has."""
        ending = self.events[-1].kind.removeprefix("workflowExecution")
        return ending if ending in CLOSINGS else None


class _DamagedError(ValueError):
    def __init__(self, line: int, message: str) -> None:
        super().__init__(message)
        self.line = line


def runs_in(path: str, report: OnProblem) -> Iterator[Run]:
    """The runs in a file: usually one."""
    name = display_name(path)
    problems: list[Problem] = []
    found = False
    for document in documents(path, problems.append):
        found = True
        try:
            yield _run(name, list(_events(document)))
        except _DamagedError as error:
            problems.append(Problem(name, error.line, str(error)))
            break
    if not (found or problems):
        problems.append(Problem(name, None, "the file is empty; export the history again"))
    for problem in problems:
        report(problem)


def _events(document: Document) -> Iterator[Event]:
    match document.value:
        case {"events": [_, *_] as listed} | {"history": {"events": [_, *_] as listed}}:
            pass
        case [{"eventId": _}, *_] as listed:
            pass
        case _:
            raise _DamagedError(
                document.line,
                "this is no workflow history; export one with `temporal workflow show -o json`",
            )
    if isinstance(page := document.value, dict) and page.get("nextPageToken"):
        message = f"this is one page of a history, as its nextPageToken shows; {_EXPORT}"
        raise _DamagedError(document.line, message)
    # Ids count up from 1, which tells an event's own from other mentions of one.
    lines = [document.line]
    for event_id, line in document.find(_EVENT_ID):
        if int(event_id) == len(lines):
            lines.append(line)
    lines += [document.line] * len(listed)
    for number, raw in enumerate(listed, 1):
        line = lines[number]
        try:
            kind, attributes = _kind_of(tuple(raw)), _UNREAD
            if kind in _KINDS_READ:
                attributes = msgspec.convert(raw[kind + _SUFFIX], Attributes, strict=False)
            # A client drops the attributes of an event that is newer than it, and says so.
            elif kind is None and not raw["workerMayIgnore"]:
                raise LookupError
            time = datetime.fromisoformat(raw["eventTime"])
            event = Event(int(raw["eventId"]), kind or "ignored", time, line, attributes)
        except (LookupError, TypeError, AttributeError):
            raise _DamagedError(line, "an event lacks its id, its time or its attributes") from None
        except ValueError as error:
            raise _DamagedError(line, f"event {number} is damaged: {damage(error)}") from None
        if event.id != number:
            raise _DamagedError(line, f"event {number} is missing or out of order; {_EXPORT}")
        yield event


@lru_cache(maxsize=256)
def _kind_of(fields: tuple[str, ...]) -> str | None:
    return next((name.removesuffix(_SUFFIX) for name in fields if name.endswith(_SUFFIX)), None)


def _run(file: str, events: list[Event]) -> Run:
    started = events[0].attributes
    if events[0].kind != "workflowExecutionStarted" or not started.original_execution_run_id:
        raise _DamagedError(events[0].line, "the first event does not start a workflow run")
    resets = [e for e in events if e.kind == "workflowTaskFailed" and e.attributes.new_run_id]
    reset = resets[-1] if resets else None
    run_id = reset.attributes.new_run_id if reset else started.original_execution_run_id
    # Older servers leave the workflow id out; the first run's id names the same chain of runs.
    workflow_id = started.workflow_id or started.first_execution_run_id or run_id
    return Run(file, events, run_id, workflow_id, reset)
