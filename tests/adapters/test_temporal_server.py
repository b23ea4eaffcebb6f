"""Real workflows on a real dev server, judged against what the service received."""

import asyncio
import contextlib
import os
import re
import shutil
import socket
import subprocess
import threading
import time
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
from google.protobuf import json_format
from temporalio.api.common.v1 import Payload, Payloads, WorkflowExecution
from temporalio.api.workflowservice.v1 import ResetWorkflowExecutionRequest
from temporalio.client import Client, WorkflowFailureError
from temporalio.converter import DataConverter, PayloadCodec
from temporalio.worker import UnsandboxedWorkflowRunner, Worker

from specaudit import report
from specaudit.report.layout import Layout
from tests.adapters import workflows
from tests.adapters.support import RateLimitedError, Service, audit, duplicates, errors, rules
from tests.guides import follow
from tests.support import program

pytestmark = pytest.mark.slow

POLICY = """
[effects.reserve]
class = "compensable"
identity = ["order", "by"]
key = "{args.order}/{args.by}"
compensator = "release"
once_per = "branch"
[effects.release]
class = "idempotent"
keyless = true
[effects.charge]
class = "idempotent"
key = "{args.key}"
failed_on = ["RateLimitedError"]
[effects.mail]
class = "irreversible"
[effects.ship]
class = "irreversible"
params = ["order", "crate"]
identity = ["order"]
[effects.sold_out]
class = "pure"
[effects.quote]
class = "irreversible"
[speculation.Candidate]
branch = "{input.by}"
winner = "first-completed"
[speculation.quote]
branch = "{input.by}"
winner = "first-completed"
"""


@pytest.fixture(scope="module")
def address():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [program("temporal"), "server", "start-dev", "--headless", "--ip", "127.0.0.1"]
    server = subprocess.Popen(
        [*command, "--port", str(port)], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
    )
    try:
        health = ["temporal", "operator", "namespace", "describe", "-n", "default"]
        deadline = time.monotonic() + 60
        while cli(f"127.0.0.1:{port}", health).returncode:
            assert server.poll() is None
            assert time.monotonic() < deadline
            time.sleep(0.1)
        yield f"127.0.0.1:{port}"
    finally:
        server.kill()
        server.wait()


def cli(address, command, **options):
    environment = os.environ | {"TEMPORAL_ADDRESS": address}
    return subprocess.run(command, env=environment, capture_output=True, text=True, **options)


def play(
    address,
    service,
    name,
    *args,
    order=None,
    reset_before=(),
    codec=None,
    meanwhile=None,
    **options,
):
    """Run a workflow, perhaps reset it, and export every run that it led to."""
    order = order or f"order-{uuid.uuid4().hex[:8]}"

    async def main():
        client = await Client.connect(address, data_converter=DataConverter(payload_codec=codec))
        async with Worker(
            client,
            task_queue=order,
            workflows=workflows.WORKFLOWS,
            activities=workflows.activities(service),
            workflow_runner=UnsandboxedWorkflowRunner(),
        ):
            handle = await client.start_workflow(
                name, args=[order, *args], task_queue=order, **{"id": order} | options
            )
            runs = [(handle.id, handle.first_execution_run_id)]
            if meanwhile is not None:
                await meanwhile(handle)
            with contextlib.suppress(WorkflowFailureError):
                await handle.result()
            for activity in reset_before:
                latest = client.get_workflow_handle(order, run_id=runs[-1][1])
                runs.append((order, await reset(client, latest, activity)))
                await client.get_workflow_handle(order).result()
            await export(client, runs)

    asyncio.run(main())
    return order


async def reset(client, handle, activity):
    events = (await handle.fetch_history()).events
    scheduled = (event.activity_task_scheduled_event_attributes for event in events)
    decided = next(s for s in scheduled if s.activity_type.name == activity)
    request = ResetWorkflowExecutionRequest(
        namespace="default",
        workflow_execution=WorkflowExecution(workflow_id=handle.id, run_id=handle.run_id),
        workflow_task_finish_event_id=decided.workflow_task_completed_event_id,
        request_id=uuid.uuid4().hex,
    )
    return (await client.workflow_service.reset_workflow_execution(request)).run_id


async def export(client, runs):
    Path("histories").mkdir(exist_ok=True)
    for workflow_id, run_id in runs:
        history = await client.get_workflow_handle(workflow_id, run_id=run_id).fetch_history()
        Path(f"histories/{workflow_id}.{run_id}.json").write_text(history.to_json())
        for event in history.events:
            attributes = getattr(event, event.WhichOneof("attributes"))
            if event.HasField("child_workflow_execution_started_event_attributes"):
                child = attributes.workflow_execution
                runs.append((child.workflow_id, child.run_id))
            elif getattr(attributes, "new_execution_run_id", None):
                runs.append((workflow_id, attributes.new_execution_run_id))


def check(policy=POLICY):
    return audit("histories", "temporal", policy)


def received(service, name):
    return sum(call[0] == name for call in service.received)


def test_a_faulty_race_with_retries_and_a_reset(address):
    service = Service()
    service.faults = {"charge": [TimeoutError(), None, TimeoutError()], "release": [TimeoutError()]}
    play(address, service, "Race", False, reset_before=["charge"])
    result = check()
    assert received(service, "charge") == 4
    assert rules(result) == {"duplicate-effect": 3, "missing-compensation": 1}
    assert any("reset" in finding.message for finding in duplicates(result))
    assert [f.branch for f in result.findings if f.rule == "missing-compensation"] == ["C"]


def test_the_fixed_race_passes_and_a_key_made_of_the_run_id_does_not(address):
    service = Service()
    service.faults = {"charge": [TimeoutError()], "release": [TimeoutError()]}
    play(address, service, "Race", True, reset_before=["charge"])
    assert received(service, "charge") == 3
    assert rules(check()) == {}
    by_run = check(POLICY.replace("{args.key}", "{run_id}-{activity_id}"))
    assert rules(by_run) == {"branch-scoped-key": 1, "duplicate-effect": 1}


def test_the_export_command_in_an_error_fetches_what_is_missing(address):
    order = play(address, Service(), "Race", True)
    next(Path("histories").glob(f"{order}-B.*")).unlink()
    command = errors(check()).partition("export it: ")[2]
    Path("histories/fetched.json").write_text(cli(address, command.split(), check=True).stdout)
    assert rules(check()) == {}


def test_raced_activities_form_a_unit_for_each_round(address):
    play(address, Service(), "Quotes")
    result = check()
    assert rules(result) == {"irreversible-effect": 4, "orphaned-effect": 2}
    orphans = [finding for finding in result.findings if finding.rule == "orphaned-effect"]
    assert [finding.branch for finding in orphans] == ["B", "B"]
    assert orphans[0].unit != orphans[1].unit


@pytest.mark.parametrize(
    ("undo_faults", "expected"), [([], {}), ([TimeoutError()], {"missing-compensation": 1})]
)
def test_a_saga(address, undo_faults, expected):
    service = Service()
    service.faults = {"charge": [RateLimitedError()], "release": list(undo_faults)}
    play(address, service, "Saga")
    assert received(service, "release") == 1
    assert rules(check()) == expected


def said(result):
    """Each finding's rule, and the cause at the end of its headline."""
    assert result.errors == []
    return [f"{finding.rule}: {finding.message.rpartition('; ')[2]}" for finding in result.findings]


SCRIPTS = {
    "": None,
    "mail mail": None,
    "child_mails child_mails": None,
    "mail_odd_numbers": None,
    "two_mails_at_once": "repeated-effect: the workflow scheduled both at the same time",
    "mail caught_error mail": "repeated-effect: the workflow made it again after sold_out failed",
    "child_mails mail": "repeated-effect: workflow .* had already made it",
    "mail next_run_mails": "repeated-effect: the run after a continue-as-new made it again",
    "mail fail": None,
    "reserve release fail": None,
    "reserve mail fail": "missing-compensation: workflow .* failed for good",
    "child_reserves_and_fails": "missing-compensation: workflow .* failed for good",
    "child_reserves_and_fails release": None,
    "reserve fail_once": None,
    "mail_in_new_words fail_once": "duplicate-effect: it was run again by a retry of .*",
    "mail_in_new_words mail_in_new_words": None,
    "child_rewords_and_fails " * 2: "duplicate-effect: it was run again by a new child.*",
    "mail_to_the_next_customer fail_once": None,
    "local_mail local_mail": None,
    "local_mail bug_in_the_first_task": "duplicate-effect: a workflow task failed.*",
}


@pytest.mark.parametrize(("script", "expected"), SCRIPTS.items(), ids=list(SCRIPTS))
def test_a_repeat_is_meant_only_on_evidence_and_a_failed_saga_must_undo(address, script, expected):
    service = Service()
    play(address, service, "Script", script.split(), retry_policy=workflows.QUICK)
    assert re.fullmatch(expected or "", "\n".join(said(check())))
    if expected and "effect:" in expected:
        assert received(service, "mail") == 2
    if expected and "repeated" in expected:
        assert rules(check(POLICY.replace("mail]", "mail]\nrepeatable = true"))) == {}


@pytest.mark.parametrize(
    ("error", "expected"), [(LookupError(), {}), (TimeoutError(), {"missing-compensation": 1})]
)
def test_a_failed_saga_owes_an_undo_for_its_last_step_only_if_no_answer_came(
    address, error, expected
):
    service = Service()
    service.faults = {"reserve": [error]}
    play(address, service, "Script", ["reserve"])
    assert rules(check()) == expected


@pytest.mark.parametrize(("error", "verdict"), [(LookupError(), "pass"), (TimeoutError(), "error")])
def test_local_activities_are_not_equal_calls(address, error, verdict):
    service = Service()
    service.faults = {"mail": [error]}
    play(address, service, "Script", ["local_mail", "local_mail"])
    result = check()
    assert (result.verdict, result.findings) == (verdict, [])
    assert "local activity's input" in str([result.errors, result.summary.blind_spots])


def test_a_workflow_that_tries_again_in_other_words(address):
    service = Service()
    service.faults = {"mail": [TimeoutError()]}
    play(address, service, "Script", ["reword_until_it_works"])
    assert said(check()) == ["duplicate-effect: the workflow scheduled it again after it failed"]


def test_the_run_after_a_continue_as_new_is_asked_for(address):
    play(address, Service(), "Script", ["next_run_mails"])
    next(f for f in Path("histories").iterdir() if "ContinuedAsNew" not in f.read_text()).unlink()
    assert "the next run's history is missing" in errors(check())


def test_a_request_that_is_started_again(address):
    order = play(address, Service(), "Script", ["mail"])
    play(address, Service(), "Script", ["mail", "reserve"], order=order)
    assert said(check()) == []
    play(address, Service(), "Script", ["mail"], order=order, id=f"{order}-again")
    (cause,) = said(check())
    assert cause.endswith(f"workflow {order} was started with the same input, under another id")


def test_an_activitys_reset_is_a_stated_blind_spot(address):
    service = Service()
    service.faults = {"mail": [TimeoutError()]}

    async def reset_activity(handle):
        while not any(
            pending.HasField("last_failure")
            for pending in (await handle.describe()).raw_description.pending_activities
        ):
            await asyncio.sleep(0.05)
        command = f"temporal activity reset --workflow-id {handle.id} --activity-id 1"
        await asyncio.to_thread(cli, address, command.split(), check=True)

    play(address, service, "Script", ["mail_with_retries"], meanwhile=reset_activity)
    result = check()
    assert (received(service, "mail"), rules(result)) == (2, {})  # the server forgets the attempt
    assert "temporal activity reset" in str(result.summary.blind_spots)


def test_many_attempts_are_one_block(address):
    service = Service()
    service.faults = {"ship": [TimeoutError()] * 5}
    play(address, service, "Shipping")
    text = "".join(report.render("text", check(), Layout()))
    assert re.findall(r"^ *(?:harm|hazard|and)\b|\d+ times", text, re.MULTILINE) == [
        "harm",
        "5 times",
    ]


@pytest.mark.parametrize(
    ("name", "args", "cause"),
    [
        ("Mailer", [1], "a retry of the workflow"),
        ("Restarter", [], "before it failed"),
    ],
)
def test_a_workflow_that_runs_again_repeats_its_effect(address, name, args, cause):
    service = Service()
    play(address, service, name, *args, retry_policy=workflows.QUICK)
    assert received(service, "mail") == 2
    [finding] = check().findings
    assert cause in finding.message


def test_positional_args_and_local_activities_under_a_reset(address):
    service = Service()
    service.faults = {"mail": [TimeoutError()]}
    play(address, service, "Shipping", reset_before=["ship"])
    assert service.surplus == 3
    assert sorted(finding.effect for finding in duplicates(check())) == ["mail", "mail", "ship"]
    by_args = POLICY.replace("[effects.mail]", '[effects.mail]\nidentity = ["order"]')
    assert "local activity's input" in errors(check(by_args))


def test_resets_of_resets_with_an_activity_in_flight(address):
    service = Service()
    play(address, service, "Overlap", reset_before=["charge", "ship", "charge"])
    assert [received(service, name) for name in ("ship", "charge", "await_charge")] == [2, 4, 4]
    result = check('[effects."*"]\nclass = "irreversible"')
    assert rules(result) == {"duplicate-effect": service.surplus}


class Sealed(PayloadCodec):
    """Stands for encryption: equal values come out different."""

    async def encode(self, payloads):
        sealed = (os.urandom(8) + payload.SerializeToString() for payload in payloads)
        return [Payload(metadata={"encoding": b"binary/encrypted"}, data=data) for data in sealed]

    async def decode(self, payloads):
        return [Payload.FromString(payload.data[8:]) for payload in payloads]


class CodecServer(BaseHTTPRequestHandler):
    def do_POST(self):
        given = json_format.Parse(self.rfile.read(int(self.headers["Content-Length"])), Payloads())
        opened = Payloads(payloads=asyncio.run(Sealed().decode(given.payloads)))
        self.send_response(200)
        self.end_headers()
        self.wfile.write(json_format.MessageToJson(opened).encode())


def test_encrypted_payloads_are_audited_once_exported_through_the_codec(address):
    service = Service()
    order = play(address, service, "Mailer", 0, reset_before=["mail"], codec=Sealed())
    assert "--codec-endpoint" in errors(check())
    with ThreadingHTTPServer(("127.0.0.1", 0), CodecServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        for file in Path("histories").iterdir():
            show = f"temporal workflow show -w {order} -r {file.suffixes[0][1:]} -o json"
            endpoint = ["--codec-endpoint", f"http://127.0.0.1:{server.server_port}"]
            file.write_text(cli(address, show.split() + endpoint, check=True).stdout)
        server.shutdown()
    assert rules(check()) == {"duplicate-effect": service.surplus} == {"duplicate-effect": 1}


def test_the_guide(address, monkeypatch):
    program("jq")
    service = Service()
    service.faults = {"charge": [TimeoutError()]}
    play(address, service, "Race", False, order="order-1", reset_before=["charge"])
    runs = len(list(Path("histories").iterdir()))
    shutil.rmtree("histories")
    # The server's list of runs is updated in the background.
    listing = ["temporal", "workflow", "list", "-q", 'RootWorkflowId="order-1"', "-o", "jsonl"]
    deadline = time.monotonic() + 30
    while len(cli(address, listing, check=True).stdout.splitlines()) < runs:
        assert time.monotonic() < deadline
        time.sleep(0.1)
    monkeypatch.setenv("TEMPORAL_ADDRESS", address)
    assert follow("docs/temporal.md") == 4
