"""The mocks of other clients than those in `test_clients.py`."""

import boto3
import pytest
import requests
import requests_mock
from botocore.config import Config
from moto import mock_aws

import specaudit
from specaudit.recorder import seam
from specaudit.recorder.facts import Receipt, Request
from tests.recorder.services import facts


@pytest.mark.slow
def test_moto_gets_each_attempt_that_is_recorded(monkeypatch):
    faults = [seam.Fault("timeout")]
    with mock_aws():
        sqs = boto3.client("sqs", "us-east-1", config=Config(retries={"max_attempts": 1}))
        queue = sqs.create_queue(QueueName="orders")["QueueUrl"]
        with specaudit.record("run.jsonl"):
            monkeypatch.setattr(seam, "injector", lambda _: faults.pop() if faults else None)
            sqs.send_message(QueueUrl=queue, MessageBody="ship")
        queued = sqs.receive_message(QueueUrl=queue, MaxNumberOfMessages=9)["Messages"]
    assert [(r.operation, r.mocked) for r in facts(Request)] == [("SendMessage", True)] * 2
    assert {receipt.receipt for receipt in facts(Receipt)} == {m["MessageId"] for m in queued}


def test_requests_mock():
    with specaudit.record("run.jsonl"), requests_mock.Mocker() as mock:
        mock.post("https://pay.invalid/charges", json={"id": "ch_1"})
        assert requests.post("https://pay.invalid/charges", json={"a": 1}).json() == {"id": "ch_1"}
    assert [(r.effect, r.mocked) for r in facts(Request)] == [("POST pay.invalid/charges", True)]
    assert [receipt.receipt for receipt in facts(Receipt)] == ["ch_1"]
