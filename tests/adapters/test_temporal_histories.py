"""Histories that a Python worker does not write, or only with luck."""

import json
from pathlib import Path

import pytest

from tests.adapters.support import DATA, audit, errors, rules

POLICY = '[effects.charge]\nclass = "irreversible"\nfailed_on = ["Declined"]'
SCHEDULED = ("activityTaskScheduled", {"activityType": {"name": "charge"}, "input": ["o1"]})
CHARGED = [
    SCHEDULED,
    ("activityTaskStarted", {"scheduledEventId": 2}),
    ("activityTaskCompleted", {"scheduledEventId": 2}),
]


def export(run, *events, closing="Completed", **started):
    """Write a run of the workflow `w`. Runs follow one another by their numbers."""
    started |= {"workflowId": "w", "originalExecutionRunId": f"run-{run}"}
    events = [("workflowExecutionStarted", started), *events, (f"workflowExecution{closing}", {})]
    listed = [
        {
            "eventId": n,
            "eventTime": f"2026-01-01T00:0{run}:{n:02}Z",
            f"{kind}EventAttributes": given,
        }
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
def test_a_new_start_repeats_the_run_before_it(closing):
    export(1, *CHARGED, closing=closing)
    export(2, *CHARGED)
    expected = {"repeated-effect" if closing == "Completed" else "duplicate-effect": 1}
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


def activity(scheduled, name, *args, ending="Completed"):
    return [
        ("activityTaskScheduled", {"activityType": {"name": name}, "input": list(args)}),
        ("activityTaskStarted", {"scheduledEventId": scheduled}),
        (f"activityTask{ending}", {"scheduledEventId": scheduled}),
    ]


def test_each_run_of_a_cron_workflow_is_a_request_of_its_own():
    export(1, *CHARGED, closing="Failed")
    cron = {"continuedExecutionRunId": "run-1", "firstExecutionRunId": "run-1"}
    export(2, *CHARGED, initiator="CONTINUE_AS_NEW_INITIATOR_CRON_SCHEDULE", **cron)
    assert rules(audit(".", "temporal", POLICY)) == {}


@pytest.mark.parametrize("closing", ["Failed", "TimedOut", "Terminated", "Canceled"])
def test_a_run_that_ends_unfinished_must_undo_what_it_can(closing):
    export(1, *CHARGED, *activity(5, "book", "o1"), closing=closing)
    policy = (
        f'{POLICY}\n[effects.book]\nclass = "compensable"\ncompensator = "free"\n'
        '[effects.free]\nclass = "idempotent"\nkeyless = true'
    )
    (finding,) = audit(".", "temporal", policy).findings
    assert (finding.rule, finding.effect) == ("missing-compensation", "book")


@pytest.mark.parametrize(
    "reference",
    [
        lambda run: {"driverName": "s3", "claimData": {"key": run, "hash_value": "ab"}},
        lambda run: {"driverName": "gcs", "claimData": {"object": run, "hashValue": "ab"}},
        lambda run: {
            "driver_name": "s3",
            "driver_claim": {"claim_data": {"k": run, "hash_value": "a"}},
        },
    ],
    ids=["Go and Python", "TypeScript", "early Python"],
)
def test_stored_payloads_compare_by_hash(reference):
    export(1, *activity(2, "charge", reference("1")), closing="Failed")
    export(2, *activity(2, "charge", reference("2")))
    (finding,) = audit(".", "temporal", POLICY).findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", True)


@pytest.mark.parametrize(
    ("payload", "remedy"),
    [
        ({"driverName": "own", "claimData": {"key": "k"}}, "hash_value"),
        ({"metadata": {"encoding": "YmluYXJ5L2VuY3J5cHRlZA=="}, "data": ""}, "--codec-endpoint"),
    ],
)
def test_hidden_args_are_an_error_only_where_something_suggests_a_repeat(payload, remedy):
    export(1, *activity(2, "charge", payload), *activity(5, "charge", payload))
    result = audit(".", "temporal", POLICY)
    assert (result.verdict, remedy in str(result.summary.blind_spots)) == ("pass", True)
    export(1, *activity(2, "charge", payload, ending="Failed"), *activity(5, "charge", payload))
    assert remedy in errors(audit(".", "temporal", POLICY))


def test_an_event_that_workers_may_ignore_needs_no_attributes():
    export(1, ("newer", {}), *activity(3, "charge", "o1"))
    text = Path("1.json").read_text()
    Path("1.json").write_text(text.replace('"newerEventAttributes": {}', '"workerMayIgnore": true'))
    assert audit(".", "temporal", POLICY).summary.calls == {"charge": 1}


def test_a_workflow_that_no_worker_took_is_no_pass():
    export(1, closing="TimedOut")
    assert "no worker has run" in errors(audit(".", "temporal", POLICY))


def test_repeatable_does_not_excuse_a_retry_whose_args_are_hidden():
    encrypted = {"metadata": {"encoding": "YmluYXJ5L2VuY3J5cHRlZA=="}, "data": ""}
    policy = POLICY + "\nrepeatable = true"
    for payload, verdict in (("o1", "fail"), (encrypted, "error")):
        export(1, *activity(2, "charge", payload, ending="Failed"), *activity(5, "charge", payload))
        assert audit(".", "temporal", policy).verdict == verdict
