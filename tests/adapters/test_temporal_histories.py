"""Histories that a Python worker does not write, or only with luck."""

import json
from pathlib import Path

import pytest

from tests.adapters.support import DATA, audit, rules

POLICY = '[effects.charge]\nclass = "irreversible"\nfailed_on = ["Declined"]'
SCHEDULED = ("activityTaskScheduled", {"activityType": {"name": "charge"}, "input": ["o1"]})
CHARGED = [
    SCHEDULED,
    ("activityTaskStarted", {"scheduledEventId": 2}),
    ("activityTaskCompleted", {"scheduledEventId": 2}),
]


def export(run, *events, closing="Completed"):
    """Write a run of the workflow `w`. Runs follow one another by their numbers."""
    started = {"workflowId": "w", "originalExecutionRunId": f"run-{run}"}
    events = [("workflowExecutionStarted", started), *events, (f"workflowExecution{closing}", {})]
    listed = [
        {"eventId": n, "eventTime": f"2026-01-01T00:0{run}:0{n}Z", f"{kind}EventAttributes": given}
        for n, (kind, given) in enumerate(events, 1)
    ]
    Path(f"{run}.json").write_text(json.dumps({"events": listed}))


def java_marker(attempt, backoff=None, **attributes):
    meta = {"firstSkd": 1, "atpt": attempt, "backoff": backoff}
    details = {"activityId": ["a"], "type": ["charge"], "input": ["o1"], "meta": [meta]}
    return "markerRecorded", {"markerName": "LocalActivity", "details": details, **attributes}


def failure(kind):
    return {"activityFailureInfo": {}, "cause": {"applicationFailureInfo": {"type": kind}}}


@pytest.mark.parametrize("closing", ["Completed", "Failed", "TimedOut", "Terminated", "Canceled"])
def test_a_new_start_repeats_a_run_that_did_not_complete(closing):
    export(1, *CHARGED, closing=closing)
    export(2, *CHARGED)
    expected = {} if closing == "Completed" else {"duplicate-effect": 1}
    assert rules(audit(".", "temporal", POLICY)) == expected


@pytest.mark.parametrize(
    ("markers", "expected"),
    [
        ([java_marker(3)], {"duplicate-effect": 2}),
        ([java_marker(2, 9000, failure=failure("IO")), java_marker(3)], {"duplicate-effect": 2}),
        ([java_marker(1, 9000, failure=failure("Declined")), java_marker(2)], {}),
    ],
)
def test_the_attempts_of_a_java_local_activity(markers, expected):
    export(1, *markers)
    assert rules(audit(".", "temporal", POLICY)) == expected


@pytest.mark.parametrize("last", ["activityTaskCanceled", "activityTaskCancelRequested"])
def test_an_activity_that_was_given_up_between_attempts_is_a_blind_spot(last):
    export(1, SCHEDULED, (last, {"scheduledEventId": 2}))
    assert "how often charge was tried" in str(audit(".", "temporal", POLICY).summary.blind_spots)


def test_a_child_that_two_runs_lack_is_asked_for_once():
    assert len(audit(sorted((DATA / "temporal").glob("race.*")), "temporal").errors) == 3
