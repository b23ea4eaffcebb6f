"""Taps `responses`, `requests-mock` and moto, which answer before `http.client` is reached."""

import sys
from collections.abc import Callable
from functools import partial
from inspect import unwrap
from io import BytesIO
from time import sleep
from typing import Any
from urllib.parse import urlsplit

from specaudit.recorder import seam
from specaudit.recorder.exchange import UNAVAILABLE, LiveExchange, in_memory, port_of, seconds
from specaudit.recorder.log import log
from specaudit.recorder.messages import Description, describe_request
from specaudit.recorder.taps import around


@around("responses:Response.get_response", "responses:CallbackResponse.get_response")
def _responses(original: Any, match: Any, request: Any) -> Any:
    """Only registered answers come here, so a request that is passed through is seen once."""

    def made_up(status: int) -> Any:
        kind = sys.modules["responses"].Response
        answer = kind(request.method, request.url, UNAVAILABLE, status=status)
        return unwrap(kind.get_response)(answer, request)

    timeout = getattr(request, "req_kwargs", {}).get("timeout")
    answer = partial(original, match, request)
    return _answer(request, timeout, answer, made_up, _errors_of_requests(request))


@around("requests_mock:response._MatcherResponse.get_response")
def _requests_mock(original: Any, match: Any, request: Any) -> Any:
    def made_up(status: int) -> Any:
        create = sys.modules["requests_mock"].create_response
        return create(request, status_code=status, content=UNAVAILABLE)

    answer = partial(original, match, request)
    return _answer(request, request.timeout, answer, made_up, _errors_of_requests(request))


@around("moto.core.botocore_stubber:BotocoreStubber.__call__")
def _moto(original: Any, stubber: Any, event_name: str, request: Any, **kwargs: Any) -> Any:
    """moto answers from one of botocore's events, once for each attempt."""
    moto, botocore = sys.modules["moto.core.botocore_stubber"], sys.modules["botocore.exceptions"]

    def made_up(status: int) -> Any:
        return moto.AWSResponse(request.url, status, {}, moto.MockRawResponse(b""))

    answer = partial(original, stubber, event_name, request, **kwargs)
    is_passed_on = hasattr(moto, "passthrough_url") and moto.passthrough_url(request.url)
    if is_passed_on or not stubber.enabled:
        return answer()
    errors = {
        "refuse": partial(botocore.EndpointConnectionError, endpoint_url=request.url),
        "timeout": partial(botocore.ReadTimeoutError, endpoint_url=request.url),
        "reset": partial(botocore.ConnectionClosedError, endpoint_url=request.url),
    }
    return _answer(request, None, answer, made_up, errors)


def _errors_of_requests(request: Any) -> seam.Errors:
    requests, reset = sys.modules["requests"], seam.PLAIN_ERRORS["reset"]()
    return {
        "refuse": partial(requests.ConnectionError, seam.REFUSAL, request=request),
        "timeout": partial(requests.ReadTimeout, "Read timed out.", request=request),
        "reset": partial(requests.ConnectionError, reset, request=request),
    }


def _answer(
    request: Any,
    timeout: Any,
    answer: Callable[[], Any],
    made_up: Callable[[int], Any],
    errors: seam.Errors,
) -> Any:
    with LiveExchange(partial(_describe, request, timeout), errors) as exchange:
        response = made_up(status) if (status := exchange.turn_away()) else answer()
    if response is None:  # moto leaves it to the network
        exchange.failed(LookupError(), unsent=True)
        return None
    with log.guard("a mock's reply"):
        status = getattr(response, "status_code", 0) or response.status
        exchange.answered(status, response.headers.items())
        raw = getattr(response, "raw", response)
        is_there = isinstance(body := getattr(raw, "_fp", raw), BytesIO) and not body.closed
        exchange.finish(body.getvalue() if is_there else b"")
    if exchange.is_held:
        sleep(exchange.strike())
    return made_up(504) if exchange.kind == "gateway" else response


def _describe(request: Any, timeout: Any) -> Description:
    url = urlsplit(request.url)
    headers = {_text(name).lower(): _text(value) for name, value in request.headers.items()}
    target, body = f"{url.path or '/'}?{url.query}", in_memory(request.body)
    fact, values = describe_request(request.method, url.hostname or "", target, headers, body)
    fact.port, fact.mocked = port_of(url), True
    fact.timeout = seconds(timeout[-1] if isinstance(timeout, tuple) else timeout)
    return fact, values


def _text(value: Any) -> str:
    """A header's name or value, which these clients keep as bytes or as text."""
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)
