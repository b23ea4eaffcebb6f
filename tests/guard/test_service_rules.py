"""The guard against a service that treats keys as Stripe and the IETF draft do."""

import math
import threading
import time
import urllib.request
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, HTTPServer

import httpx
import pytest
import requests

from specaudit import EffectSpec, NotAppliedError, OutcomeUnknownError, OwedError
from tests.guard.world import failing
from tests.support import found

DAY = 24 * 3600


class Payments:
    """Saves each key's answer for a day, errors too, and refuses the key with another body."""

    def __init__(self, *script):
        self.script, self.saved, self.applied, self.requests = list(script), {}, [], []

    def __call__(self, request):
        self.requests.append(request)
        step = self.script.pop(0) if self.script else None
        if step == "unreachable":
            raise TimeoutError
        body, error, since = self.saved.get(request.key, (None, None, -math.inf))
        if time.time() - since > DAY:
            body, error = repr(request.args), step if isinstance(step, Exception) else None
            self.saved[request.key] = body, error, time.time()
            self.applied += [] if error else [request.args]
        if body != repr(request.args):
            raise ValueError("422: the key was used with other parameters")
        if error or step == "unanswered":
            raise error or TimeoutError


@pytest.fixture
def clock(monkeypatch):
    """Sleeping only moves the clocks on. Returns the pauses so far."""
    pauses = []
    now, monotonic = time.time, time.monotonic
    monkeypatch.setattr(time, "time", lambda: now() + sum(pauses))
    monkeypatch.setattr(time, "monotonic", lambda: monotonic() + sum(pauses))
    monkeypatch.setattr(time, "sleep", pauses.append)
    return pauses


def test_a_key_is_trusted_for_a_day(guard, clock):
    guard.register_effect(
        EffectSpec("charge", "idempotent", service := Payments("unanswered", *["unreachable"] * 2))
    )
    with pytest.raises(OutcomeUnknownError):
        guard.call("charge", "order")
    time.sleep(3 * DAY)
    with pytest.raises(OwedError, match="expired"):
        guard.recover()
    guard.resolve(*guard.owed(), happened=True)
    assert (len(service.applied), found(guard.path)) == (1, [])


def test_a_key_may_be_declared_to_last_for_ever(guard, world, clock):
    guard.register_effect(
        EffectSpec("notify2", "idempotent", Payments(*["unreachable"] * 3), key_ttl=math.inf)
    )
    with pytest.raises(OutcomeUnknownError):
        guard.call("notify2", "order")
    time.sleep(3000 * DAY)
    guard.call("notify2", "order")
    assert (guard.owed(), found(guard.path)) == ([], [])


def test_a_unit_that_outlives_its_keys_still_commits_flushes_and_undoes(guard, world, clock):
    unit = guard.fork("u", ["A", "B"])
    unit["A"].call("hold", "room", "room")
    unit["A"].call("hold", "seat", "12C")
    unit["B"].call("email", "notice", "hello")
    world.fault = failing(*["late"] * 3, *["lost"] * 3)
    with pytest.raises(OutcomeUnknownError):
        unit["A"].call("lease", "car")
    time.sleep(3 * DAY)
    unit["B"].call("hold", "room", "room")
    with pytest.raises(OwedError, match="undo lease"):
        guard.commit(unit["B"])
    time.sleep(3 * DAY)
    guard.recover()  # a fenced undo is safe to repeat at any time
    world.land_late_calls()
    assert (world.standing(), found(guard.path)) == ([("hold", "room"), ("email", "hello")], [])


def test_a_try_after_a_saved_error_has_a_new_key(guard):
    service = Payments(NotAppliedError("402"), RuntimeError("500"))
    guard.register_effect(EffectSpec("charge", "idempotent", service))
    with pytest.raises(NotAppliedError):
        guard.call("charge", "order", 900)
    with pytest.raises(OutcomeUnknownError):
        guard.call("charge", "order", 900)
    guard.resolve(*guard.owed(), happened=False)
    guard.call("charge", "order", 900)
    assert (service.applied, len(service.saved), found(guard.path)) == ([900], 3, [])


def test_an_undo_after_a_saved_refusal_has_a_new_key(guard):
    refunds = Payments(NotAppliedError("409"), "unanswered")
    refund = EffectSpec("refund", "idempotent", refunds)
    guard.register_effect(EffectSpec("charge", "compensable", Payments(), compensator=refund))
    with guard.fork("u", 1) as unit:
        unit[1].call("charge", "order", 900)
        unit.abort()
    assert (refunds.applied, len(refunds.saved), found(guard.path)) == ([900], 2, [])


@pytest.mark.parametrize("again", [{"cents": 900, "trace": "b"}, {"cents": 900.0, "trace": "a"}])
def test_a_retry_sends_the_first_attempts_body(guard, again):
    service = Payments("unanswered", *["unreachable"] * 2)
    guard.register_effect(EffectSpec("charge", "idempotent", service, ignore_args=["trace"]))
    with pytest.raises(OutcomeUnknownError):
        guard.call("charge", "order", {"cents": 900, "trace": "a"})
    guard.call("charge", "order", again)
    assert {repr(request.args) for request in service.requests} == {repr(service.applied[0])}


@pytest.fixture
def busy_server():
    class Busy(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(503)
            dated = formatdate(time.time() + 6, usegmt=True)
            self.send_header("Retry-After", dated if self.path == "/date" else self.path[1:])
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Busy) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def with_requests(url):
    with requests.Session() as session:
        session.trust_env = False
        session.get(url).raise_for_status()


CLIENTS = {
    "urllib": urllib.request.build_opener(urllib.request.ProxyHandler({})).open,
    "requests": with_requests,
    "httpx": lambda url: httpx.get(url, trust_env=False, verify=False).raise_for_status(),
}


@pytest.mark.parametrize("client", CLIENTS)
@pytest.mark.parametrize("asked", ["5", "date"])
def test_retry_after_is_honoured_with_jitter(guard, clock, busy_server, client, asked):
    guard.register_effect(EffectSpec("post", "idempotent", lambda r: CLIENTS[client](r.args)))
    with pytest.raises(OutcomeUnknownError):
        guard.call("post", "order", f"{busy_server}/{asked}")
    with pytest.raises(OwedError):
        guard.recover()
    pauses = [pause for pause in clock if pause]
    assert len({round(pause, 6) for pause in pauses}) == 5  # between six tries
    assert all(4 < pause < 7.6 for pause in pauses)


def test_retry_after_is_found_in_the_error_that_a_refusal_was_raised_from(
    guard, clock, busy_server
):
    def post(request):
        try:
            with_requests(f"{busy_server}/5")
        except requests.HTTPError as error:
            raise NotAppliedError from error

    guard.register_effect(EffectSpec("post", "deferred", post))
    unit = guard.fork("u", 1)
    unit[1].call("post", "order")
    with pytest.raises(OwedError):
        guard.commit(unit[1])
    assert [4 < pause < 6.3 for pause in clock if pause] == [True, True]


def test_a_long_retry_after_is_left_owed_and_nonsense_is_ignored(guard, clock, busy_server):
    guard.register_effect(EffectSpec("post", "idempotent", lambda r: with_requests(r.args)))
    with pytest.raises(OutcomeUnknownError, match=r"no try in the next 3,\d+ s"):
        guard.call("post", "order", f"{busy_server}/3600")
    with pytest.raises(OutcomeUnknownError, match="raised HTTPError"):
        guard.call("post", "other", f"{busy_server}/soon")
    assert sum(clock) == 0
