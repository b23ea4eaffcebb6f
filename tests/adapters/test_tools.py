"""What a call's result says of its outcome."""

import pytest

from specaudit.adapters.common.tools import Ending, Tool
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass

BY_STATUS = {"status": "{result.state}", "ok_on": ["paid"], "failed_on": ["declined"]}


@pytest.mark.parametrize(
    ("result", "keys", "outcome"),
    [
        ("sent", {}, "ok"),
        ("Errors: 0", {}, "ok"),
        ("Error-free", {}, "ok"),
        ({"id": "m1", "error": None}, {}, "ok"),
        ({"id": "m1", "to": "ops", "text": "Error: the disk is full"}, {}, "ok"),
        ("Sent: your payment failed.", {}, "ok"),
        ("Marked as failed.", {}, "ok"),
        ("Nothing failed.", {}, "ok"),
        ("Requeued failed jobs", {}, "ok"),
        ("Timeout set to 30 s", {}, "ok"),
        ("500 mails were sent", {}, "ok"),
        ({"status": 201}, {}, "ok"),
        ("Error: timed out", {}, "unknown"),
        ("The request timed out after 30 s", {}, "unknown"),
        ("Payment failed: no answer", {}, "unknown"),
        ("Gateway error: no answer", {}, "unknown"),
        ("Gateway timeout", {}, "unknown"),
        ("Sorry, I could not reach the bank", {}, "unknown"),
        ("HTTP 504 Gateway Timeout", {}, "unknown"),
        ({"status_code": 504, "body": ""}, {}, "unknown"),
        ([{"type": "text", "text": "Error: x", "annotations": None}], {}, "unknown"),
        ("TimeoutError: no answer", {}, "unknown"),
        ({"error": "gateway timeout"}, {}, "unknown"),
        ({"status": "ERROR"}, {}, "unknown"),
        ({"success": False}, {}, "unknown"),
        ({"result": {"ok": False}}, {}, "unknown"),
        ([{"type": "text", "text": "Failed to send"}], {}, "unknown"),
        ({"isError": True, "content": [{"text": "HTTP 429"}]}, {"failed_on": [429]}, "failed"),
        ({"error_type": "Declined"}, {"failed_on": [429]}, "unknown"),
        ("Error: timed out", {"ok_on": ["*"]}, "ok"),
        ("Error: it is a log line", {"effect_class": EffectClass.PURE}, "ok"),
        ("No card on file", {"status": "{result}", "failed_on": ["No card*"]}, "failed"),
        ({"sent": False}, {"status": "{result.sent}", "failed_on": [False]}, "failed"),
        ({"state": "paid"}, BY_STATUS, "ok"),
        ({"state": "declined"}, BY_STATUS, "failed"),
        ({"state": "pending"}, BY_STATUS, "unknown"),
        ("no answer", BY_STATUS, "unknown"),
    ],
)
def test_the_outcome_of_a_call_that_returned(result, keys, outcome):
    tool = Tool("charge", Policy(effects={"charge": EffectPolicy(**keys)}))
    assert tool.outcome(Ending("returned", result)) == outcome


def test_a_status_must_read_the_result():
    with pytest.raises(ValueError, match="must read the result"):
        EffectPolicy(status="paid")
