import gzip
import json
import time
import uuid
from datetime import UTC, datetime

import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from specaudit.recorder import meaning
from specaudit.recorder.facts import Reply
from specaudit.recorder.messages import describe_reply, describe_request
from specaudit.redact import keyed_digest


def describe(body=b"", target="/pay", **headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    headers = {name.replace("_", "-"): value for name, value in headers.items()}
    return describe_request("POST", "Api.Example", target, headers, body)


def request(*args, **headers):
    return describe(*args, **headers)[0]


def receipt(reply, body=b"", target="/pay", location=None):
    reply = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
    return describe_reply(*describe(body, target), location, reply)


@pytest.mark.parametrize(
    ("target", "route"),
    [
        ("/v1/payment_intents/pi_3MtwBwLkdIwHu7ix/capture?x=1", "/v1/payment_intents/*/capture"),
        ("/v1/customers/cus_NffrFeUfNVHibQ", "/v1/customers/*"),
        ("/orders/o1/refund", "/orders/*/refund"),
        ("/api/chat.postMessage", "/api/chat.postMessage"),
        ("/2010-04-01/Accounts/AC12ab/Messages.json", "/2010-04-01/Accounts/*/Messages.json"),
        ("/v1beta/models/gemini-2.5-pro:generateContent", "/v1beta/models/*:generateContent"),
        ("/oauth2/token", "/oauth2/token"),
        ("/users/alice/messages", "/users/*/messages"),
        ("/patients/Signe", "/patients/*"),
        ("/users/me/messages", "/users/me/messages"),
        ("/v1/customers/search", "/v1/customers/search"),
        ("/users/sign_in", "/users/sign_in"),
        ("/contacts/batchUpdate", "/contacts/batchUpdate"),
        ("/users/ann%40example.com/", "/users/*/"),
        ("/services/T00000000/B00000000/XXXXXXXXXXXXXXXXXXXXXXXX", "/services/*/*/*"),
        ("/bot123456:AAHdqTcvCHvGWJxfSeofSAs/sendMessage", "/*/sendMessage"),
    ],
)
def test_ids_and_secrets_in_a_path_are_stars(target, route):
    assert request(target=target).effect == f"POST api.example{route}"


@pytest.mark.parametrize(
    "with_key",
    [
        lambda key: request({"a": 1}, idempotency_key=key),
        lambda key: request({"a": 1}, paypal_request_id=key),
        lambda key: request({"a": 1, "idempotency_key": key}),
        lambda key: request({"variables": {"idempotencyKey": key}}),
        lambda key: request(f"a=1&ClientToken={key}".encode(), x_amz_date="now"),
        lambda key: request({"a": 1, "MessageDeduplicationId": key}),
        lambda key: request({"a": 1}, f"/pay?idempotency-key={key}"),
    ],
)
def test_a_key_is_kept_as_sent_and_is_no_part_of_what_a_request_means(with_key):
    one, other = with_key("k1"), with_key("k2")
    assert (one.key, other.key) == ("k1", "k2")
    assert (one.url, one.body, one.fields) == (other.url, other.body, other.fields)


def test_equal_requests_are_equal_however_they_are_spelled():
    def form(boundary):
        part = (
            f'--{boundary}\r\nContent-Disposition: form-data; name="a"\r\n\r\n1\r\n--{boundary}--'
        )
        return request(part.encode(), content_type=f"multipart/form-data; boundary={boundary}")

    assert request(b'{"a": 1, "b": 2}').body == request(b'{"b":2,"a":1}').body
    assert form("one").body == form("two").body == request(b"a=1").body
    assert request({"a": 1}).body != request({"a": 2}).body
    assert request(b"x" * 10**6).body != request(b"x" * 10**6 + b"y").body


def test_only_uuids_and_the_time_of_sending_are_masked():
    def sent(ago, meeting):
        now = time.time() - ago
        iso = datetime.fromtimestamp(int(now), UTC).isoformat()
        return request({"id": str(uuid.uuid4()), "ms": int(now * 1000), "iso": iso, "at": meeting})

    first = sent(5, "2020-01-01T10:00:00Z")
    assert first.masked == sent(0, "2020-01-01T10:00:00Z").masked
    assert first.masked != sent(0, "2020-01-01T11:00:00Z").masked
    assert [name for name, value in first.fields.items() if value[0] == "@"] == ["id", "ms", "iso"]


@pytest.mark.parametrize(
    ("body", "headers", "named"),
    [
        ({}, {"x_amz_target": "AmazonSQS.SendMessage"}, ("aws", "SendMessage")),
        (b"Action=Publish", {"x_amz_date": "now"}, ("aws", "Publish")),
        (b"Action=Publish", {}, (None, None)),
        ({"query": "# a\nmutation { addStar(id: 1) }"}, {}, ("graphql", "mutation addStar")),
        ({"query": "{ viewer { id } }"}, {}, ("graphql", "query viewer")),
        (
            {"query": "query A { a } mutation B { b }", "operationName": "B"},
            {},
            ("graphql", "mutation B"),
        ),
        ({"query": "query the weather"}, {}, (None, None)),
        (
            {"jsonrpc": "2.0", "method": "tools/call", "params": {"name": "refund"}},
            {},
            ("jsonrpc", "tools/call refund"),
        ),
    ],
)
def test_an_rpc_is_named(body, headers, named):
    fact = request(body, **headers)
    assert (fact.protocol, fact.operation) == named


def test_the_receipt_is_an_id_that_the_request_lacked():
    reply = {"request_id": "r1", "order_id": "o-1", "data": {"id": "ch_1"}, "status": "ok"}
    found = receipt(reply, {"order": "o-1"})
    assert (found.receipt, list(found.ids)) == ("ch_1", ["data.id"])
    assert request(target="/charges/ch_1").path_ids == (found.ids["data.id"],)
    assert receipt(b"", location="https://a.example/holds/h7").receipt == "h7"
    assert receipt(b"<R><MessageId>m1</MessageId><RequestId>r</RequestId></R>").receipt == "m1"


def test_what_a_reply_says_of_itself():
    call = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
    tools = [{"name": "pay"}, {"name": "look", "annotations": {"readOnlyHint": True}}]
    event = b"event: message\ndata: " + json.dumps({"result": {"tools": tools}}).encode()
    assert receipt(event, call).read_only == ("look",)
    assert receipt({"error": {"code": 1}}, call).refused
    assert receipt({"ok": False}).refused
    assert receipt({"status": "already_exists"}).replayed
    assert not receipt({"ok": True, "duplicate": False}).replayed


def test_no_value_is_kept():
    body = {"clientToken": "hunter1", "hunter@example.com": "hunter2", "note": "hunter 3"}
    kept = [
        request(body, "/keys/hunter4?token=hunter5", authorization="hunter6", cookie="hunter7"),
        request(idempotency_key="pay?token=hunter0"),
        receipt({"key": "hunter8"}),
        receipt({"access_token": "hunter9", "session_id": "hunter10"}),
        receipt({"id": "hunter11"}, target="/login"),
        receipt({"id": "sk_live_hunter1200000000000000000"}),
    ]
    assert b"hunter" not in msgspec.json.encode(kept)
    assert kept[2].receipt == keyed_digest("hunter8")


JSON = st.recursive(
    st.none() | st.booleans() | st.floats() | st.integers() | st.text(),
    lambda inner: (
        st.lists(inner)
        | st.dictionaries(
            st.sampled_from(["id", "jsonrpc", "method", "query", "result", "tools", "dedup_id"]),
            inner,
        )
    ),
)


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.binary() | JSON, st.binary() | JSON, st.text())
def test_any_request_and_reply_can_be_recorded(body, reply, target):
    assert msgspec.json.encode([request(body, target), receipt(reply, body, target)])


def test_an_undo_names_its_target_by_an_id_that_is_a_plain_word():
    held, undos = request(target="/holds"), meaning.Undos()
    made = meaning.Exchange(held, Reply(of=held.id, status=201), receipt({"id": "window"}))
    undos.add(made)
    assert undos.target(request(target="/holds/window/release")) is made
    assert undos.target(request(target="/holds/aisle/release")) is None


def test_the_time_of_compressing_is_no_part_of_a_body():
    first, again, other = (
        request(gzip.compress(text, mtime=n)).body for n, text in enumerate([b"a", b"a", b"b"])
    )
    assert first == again != other
