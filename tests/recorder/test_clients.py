"""Each client against a real server. CI also runs this on the versions in `oldest.txt`."""

import asyncio
import contextlib
import http.client
import importlib
import json
import smtplib
import sys
import time
import urllib.request
from email.message import EmailMessage
from email.utils import make_msgid
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import aiohttp
import httpx
import httpx2
import pytest
import requests
import responses
import respx
import urllib3

import specaudit
from specaudit.recorder import seam
from specaudit.recorder.facts import Connection, Receipt, Reply, Request
from specaudit.recorder.seam import Fault
from tests.recorder.services import Mail, facts, serving

BODY = b'{"order": "o-1", "card": "hunter2"}'
HEADERS = {"Idempotency-Key": "pay:o-1", "Authorization": "Bearer hunter3"}


# Each posts once, and returns the status and the reply's JSON.
def by_http_client(url, body=BODY):
    connection = http.client.HTTPConnection(url.split("/")[2], timeout=5)
    try:
        connection.request("POST", "/charges", body, HEADERS)
        reply = connection.getresponse()
        return reply.status, json.load(reply)
    finally:
        connection.close()


def by_urllib(url, body=BODY):
    try:
        reply = urllib.request.urlopen(urllib.request.Request(url, body, HEADERS), timeout=5)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return reply.status, json.load(reply)


def by_urllib3(url, body=BODY):
    with urllib3.PoolManager(retries=False, timeout=5) as pool:
        reply = pool.request("POST", url, body=body, headers=HEADERS)
    return reply.status, json.loads(reply.data)


def by_requests(url, body=BODY):
    reply = requests.post(url, data=body, headers=HEADERS, timeout=5)
    return reply.status_code, reply.json()


def by_httpx(library, url, body=BODY, **options):
    with library.Client(verify=False, follow_redirects=True, **options) as client:
        reply = client.post(url, content=body, headers=HEADERS)
    return reply.status_code, reply.json()


async def _async(body):
    for chunk in body:
        yield chunk


def by_async_httpx(library, url, body=BODY, **options):
    async def post():
        content = body if isinstance(body, bytes) else _async(body)
        async with library.AsyncClient(verify=False, follow_redirects=True, **options) as client:
            reply = await client.post(url, content=content, headers=HEADERS)
        return reply.status_code, reply.json()

    return asyncio.run(post())


def by_aiohttp(url, body=BODY):
    async def post():
        data = body if isinstance(body, bytes) else _async(body)
        async with (
            aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(5)) as session,
            session.post(url, data=data, headers=HEADERS) as reply,
        ):
            return reply.status, await reply.json()

    return asyncio.run(post())


# With the errors that the program gets for a timeout, and for a connection that breaks.
CLIENTS = {
    "http": (by_http_client, TimeoutError, ConnectionError),
    "urllib": (by_urllib, TimeoutError, OSError),
    "urllib3": (by_urllib3, urllib3.exceptions.ReadTimeoutError, urllib3.exceptions.HTTPError),
    "requests": (by_requests, requests.ReadTimeout, requests.ConnectionError),
    "httpx": (partial(by_httpx, httpx), httpx.ReadTimeout, httpx.TransportError),
    "httpx async": (partial(by_async_httpx, httpx), httpx.ReadTimeout, httpx.TransportError),
    "httpx2": (partial(by_httpx, httpx2), httpx2.ReadTimeout, httpx2.TransportError),
    "httpx2 async": (partial(by_async_httpx, httpx2), httpx2.ReadTimeout, httpx2.TransportError),
    "aiohttp": (by_aiohttp, TimeoutError, aiohttp.ClientConnectionError),
}
each_client = pytest.mark.parametrize("name", CLIENTS)


@pytest.fixture(autouse=True)
def _recording(_in_a_folder_of_its_own, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with specaudit.record("run.jsonl"):
        yield


@pytest.fixture
def inject(monkeypatch):
    def inject(*faults):
        waiting = list(faults)

        def injector(fact):
            return waiting.pop(0) if isinstance(fact, Request) and waiting else None

        monkeypatch.setattr(seam, "injector", injector)

    return inject


@each_client
def test_each_attempt_on_the_wire_is_recorded(name, web):
    post, _, broken = CLIENTS[name]
    web.script += ["drop", 503, "late"]
    with pytest.raises(broken):
        post(f"{web.url}/charges")
    assert [post(f"{web.url}/charges")[0] for _ in range(2)] == [503, 200]

    sent = facts(Request)
    assert [body for *_, body in web.received] == [BODY] * len(sent) == [BODY] * 3
    assert {(r.effect, r.port, r.key, r.client, r.timeout, r.mocked) for r in sent} == {
        ("POST 127.0.0.1/charges", web.server_port, "pay:o-1", name.split()[0], 5, False)
    }
    assert len({(r.body, r.url, r.at) for r in sent}) == 1
    assert list(sent[0].fields) == ["order", "card"]
    assert "test_clients.py:" in sent[0].at
    assert [(r.of, r.status, bool(r.errors), r.unsent) for r in facts(Reply)] == [
        (sent[0].id, None, True, False),
        (sent[1].id, 503, False, False),
        (sent[2].id, 200, False, False),
    ]
    assert [(r.of, r.receipt) for r in facts(Receipt)] == [(sent[2].id, "ch_3")]
    assert facts(Connection) == []
    assert "hunter" not in Path("run.jsonl").read_text()


@each_client
def test_a_reply_that_breaks_off_after_its_status(name, web):
    web.script.append("cut")
    with pytest.raises(Exception, match=r"(?i)complete|expecting value"):
        CLIENTS[name][0](f"{web.url}/charges")
    assert [(receipt.broken, receipt.receipt) for receipt in facts(Receipt)] == [(True, None)]


@each_client
@pytest.mark.parametrize("fault", [None, Fault("slow")])
def test_a_reply_with_no_content(name, fault, web, inject):
    inject(fault)
    web.script.append(204)
    with contextlib.suppress(json.JSONDecodeError, requests.JSONDecodeError):
        CLIENTS[name][0](f"{web.url}/charges")
    assert ([reply.status for reply in facts(Reply)], facts(Receipt)) == ([204], [])


@each_client
def test_a_connection_that_is_refused_sent_nothing(name):
    with serving() as closed:
        pass
    post, _, broken = CLIENTS[name]
    with pytest.raises(broken):
        post(f"{closed.url}/charges")
    assert [reply.unsent for reply in facts(Reply)] == [True]


@pytest.mark.parametrize("name", list(CLIENTS)[2:])
def test_the_receipt_is_found_in_a_compressed_and_chunked_reply(name, web):
    web.script.append("gzip")
    assert CLIENTS[name][0](f"{web.url}/charges")[1]["id"] == "ch_1"
    assert [receipt.receipt for receipt in facts(Receipt)] == ["ch_1"]


@pytest.mark.parametrize("name", list(CLIENTS)[3:])
def test_a_redirect_is_a_second_attempt(name, web):
    web.script.append(307)
    CLIENTS[name][0](f"{web.url}/charges")
    first, second = facts(Request)
    assert (len(web.received), second.effect, second.body) == (
        2,
        "POST 127.0.0.1/moved",
        first.body,
    )


@each_client
def test_a_streamed_body_is_sent_untouched(name, web):
    assert CLIENTS[name][0](f"{web.url}/charges", iter([b"one", b"two"]))[0] == 200
    assert web.received[0][3] == b"onetwo"
    assert [(request.streamed, request.body) for request in facts(Request)] == [(True, None)]


def test_a_streamed_reply_reaches_the_program_before_it_ends(web):
    def take(chunks):
        first = next(chunks)
        web.may_go_on.set()
        body = first + b"".join(chunks)
        web.may_go_on.clear()
        return json.loads(body)["id"]

    async def take_async():
        async with aiohttp.ClientSession() as session, session.post(web.url) as reply:
            first = await reply.content.readany()
            web.may_go_on.set()
            return json.loads(first + await reply.content.read())["id"]

    web.script += ["stream"] * 3
    with requests.post(web.url, stream=True) as reply:
        assert take(reply.iter_content(None)) == "ch_1"
    with httpx.stream("POST", web.url, verify=False) as reply:
        assert take(reply.iter_bytes()) == "ch_2"
    assert asyncio.run(take_async()) == "ch_3"
    assert [receipt.receipt for receipt in facts(Receipt)][:2] == ["ch_1", "ch_2"]


def test_a_request_through_a_proxy_names_its_service(web):
    requests.post("http://pay.invalid/charges/7", proxies={"http": web.url})
    httpx.post("http://pay.invalid/charges/7", proxy=web.url, verify=False)
    assert [(request.effect, request.port, request.proxy) for request in facts(Request)] == [
        ("POST pay.invalid/charges/*", 80, f"127.0.0.1:{web.server_port}")
    ] * 2


def test_a_cancelled_request_may_have_been_applied(web):
    async def post():
        async with httpx.AsyncClient(verify=False) as client:
            task = asyncio.create_task(client.post(web.url))
            while not web.received:
                await asyncio.sleep(0.001)
            task.cancel()
            await asyncio.wait([task])

    web.script.append("silent")
    asyncio.run(post())
    assert [(reply.cancelled, reply.unsent) for reply in facts(Reply)] == [(True, False)]


def _urllib3_retry(url):
    urllib3.PoolManager(retries=urllib3.Retry(3, allowed_methods=None)).request(
        "POST", url, body="x"
    )


def _boto3(url):
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    sqs = boto3.client("sqs", "us-east-1", endpoint_url=url, **keys)
    sqs.send_message(QueueUrl=f"{url}/1/orders", MessageBody="ship")


def _stripe(url, is_async=False):
    import stripe

    stripe.enable_telemetry = False
    options = {"base_addresses": {"api": url}, "max_network_retries": 2}
    client = stripe.StripeClient("sk_test_dummy", **options)
    intents, order = getattr(client, "v1", client).payment_intents, {"amount": 5, "currency": "usd"}
    return asyncio.run(intents.create_async(order)) if is_async else intents.create(order)


def _async_slack(url):
    from slack_sdk.web.async_client import AsyncWebClient

    client = AsyncWebClient("xoxb-dummy", base_url=f"{url}/")
    asyncio.run(client.chat_postMessage(channel="c", text="hi"))


def _slack(url):
    import slack_sdk

    slack_sdk.WebClient("xoxb-dummy", base_url=f"{url}/").chat_postMessage(channel="c", text="hi")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("call", "client", "operation", "has_key"),
    [
        (_urllib3_retry, "urllib3", None, False),
        (_boto3, "botocore", "SendMessage", False),
        (_stripe, "stripe", None, True),
        (partial(_stripe, is_async=True), "stripe", None, True),
        (_async_slack, "slack_sdk", None, False),
        (_slack, "slack_sdk", None, False),
    ],
)
@pytest.mark.parametrize("loss", ["real", "injected"])
def test_a_clients_own_retry_is_seen(call, client, operation, has_key, loss, web, inject):
    if loss == "real":
        web.script.append("drop")
    else:
        inject(Fault("reset"))
    call(web.url)
    first, second = facts(Request)
    assert len(web.received) == 2
    assert (first.client, first.operation, bool(first.key)) == (client, operation, has_key)
    assert (first.body, first.key, first.call) == (second.body, second.key, second.call)
    assert first.body
    assert (first.retry_of, second.retry_count) == (second.retry_of, int(client == "botocore"))
    assert facts(Receipt)[-1].receipt == "ch_2"


def test_a_client_that_is_imported_afresh_is_not_tapped_twice(web, monkeypatch):
    monkeypatch.delitem(sys.modules, "httpx")
    by_httpx(importlib.import_module("httpx"), web.url)
    assert len(facts(Request)) == 1


def test_what_a_library_sends_after_a_success_is_no_retry(web):
    library = {"requests": requests}
    source = "def poll(url):\n    for _ in range(3): requests.post(url)"
    exec(compile(source, "/site-packages/poller.py", "exec"), library)
    web.script.append(503)
    library["poll"](web.url)
    failed, again, later = (request.call for request in facts(Request))
    assert failed == again != later


def test_two_calls_from_one_line_are_not_one_call(web):
    for _ in range(2):
        by_requests(web.url)
    first, second = facts(Request)
    assert first.stack == second.stack
    assert first.call != second.call


def _fault_outcomes(post, timeout, broken, inject, applied):
    """Every kind of fault reaches the program as the real thing would."""
    inject(
        *map(Fault, ["refuse", "unavailable", "timeout", "reset", "gateway"]), Fault("slow", 0.05)
    )
    with pytest.raises(broken):
        post()
    assert (post()[0], applied()) == (503, 0)
    with pytest.raises(timeout):
        post()
    with pytest.raises(broken):
        post()
    assert post()[0] == 504
    started = time.monotonic()
    assert post() == (200, {"ok": True, "id": "ch_4", "MessageId": "ch_4"})
    assert time.monotonic() - started >= 0.05
    assert applied() == 4
    assert [(reply.status, reply.unsent, reply.hidden) for reply in facts(Reply)] == [
        (None, True, False),
        (503, True, False),
        *[(200, False, True)] * 3,
        (200, False, False),
    ]
    assert [receipt.receipt for receipt in facts(Receipt)] == ["ch_1", "ch_2", "ch_3", "ch_4"]


@each_client
def test_each_fault_is_the_clients_own_failure(name, web, inject):
    post, timeout, broken = CLIENTS[name]
    web.script += ["late"] * 4
    post = partial(post, f"{web.url}/charges")
    _fault_outcomes(post, timeout, broken, inject, partial(len, web.received))


@each_client
def test_a_refusal_can_have_another_status(name, web, inject):
    inject(Fault("unavailable", status=402))
    assert (CLIENTS[name][0](f"{web.url}/charges")[0], web.received) == (402, [])
    assert [(reply.status, reply.unsent) for reply in facts(Reply)] == [(402, True)]


@pytest.mark.parametrize("mock", ["responses", "respx", "MockTransport", "async MockTransport"])
def test_a_mocks_answers_count_too(mock, inject):
    calls, url = [], "https://pay.invalid/charges"

    def answer():
        calls.append(1)
        return {"ok": True, "id": f"ch_{len(calls)}", "MessageId": f"ch_{len(calls)}"}

    def handler(_):
        return httpx.Response(200, json=answer())

    with responses.RequestsMock(assert_all_requests_are_fired=False) as registered:
        registered.add_callback("POST", url, lambda _: (200, {}, json.dumps(answer())))
        post, *errors = CLIENTS["httpx async" if "async" in mock else "httpx"]
        if mock == "responses":
            post, *errors = CLIENTS["requests"]
        elif mock != "respx":
            post = partial(post, transport=httpx.MockTransport(handler))
        with respx.mock(assert_all_called=False) as router:
            router.post(url).mock(side_effect=handler)
            _fault_outcomes(partial(post, url), *errors, inject, partial(len, calls))
    assert {(r.effect, r.mocked, r.key) for r in facts(Request)} == {
        ("POST pay.invalid/charges", True, "pay:o-1")
    }


def test_a_request_that_a_mock_passes_through_is_recorded_once(web):
    with responses.RequestsMock(passthru_prefixes=(web.url,)):
        by_requests(web.url)
    assert [request.mocked for request in facts(Request)] == [False]


def _mail(server):
    message = EmailMessage()
    message["From"], message["To"], message["Subject"] = "a@a.invalid", "hunter@b.invalid", "hunter"
    message["Message-ID"] = make_msgid(domain="a.invalid")
    message.set_content("hunter2")
    message.add_attachment(b"hunter3", "application", "pdf")
    with smtplib.SMTP("127.0.0.1", server.server_port, "localhost") as smtp:
        smtp.login("me", "hunter4")
        smtp.send_message(message)


def test_each_mail_is_recorded_and_a_second_sending_is_equal():
    with serving(Mail) as server:
        server.script.append("drop")
        with pytest.raises(smtplib.SMTPServerDisconnected):
            _mail(server)
        _mail(server)
    first, second = facts(Request)
    assert len(set(server.received)) == 2
    assert (first.effect, first.port, first.body) == (
        "SMTP 127.0.0.1",
        server.server_port,
        second.body,
    )
    assert [reply.status for reply in facts(Reply)] == [None, 250]
    assert [receipt.receipt for receipt in facts(Receipt)] == ["mail_2"]
    assert facts(Connection) == []
    assert "hunter" not in Path("run.jsonl").read_text()


@pytest.mark.parametrize(
    ("kind", "error", "received"),
    [
        ("refuse", smtplib.SMTPServerDisconnected, 0),
        ("unavailable", smtplib.SMTPDataError, 0),
        ("timeout", smtplib.SMTPServerDisconnected, 1),
    ],
)
def test_a_mails_faults(kind, error, received, inject):
    inject(Fault(kind))
    with serving(Mail) as server, pytest.raises(error):
        _mail(server)
    assert (len(server.received), facts(Reply)[0].unsent) == (received, not received)


if find_spec("pytest_httpx"):  # it pins httpx, so only oldest.txt installs it

    def test_pytest_httpx(httpx_mock):
        httpx_mock.add_response(json={"id": "ch_1"})
        httpx.post("https://pay.invalid/charges", json={"a": 1})
        assert [(r.effect, r.mocked) for r in facts(Request)] == [
            ("POST pay.invalid/charges", True)
        ]
        assert [receipt.receipt for receipt in facts(Receipt)] == ["ch_1"]
