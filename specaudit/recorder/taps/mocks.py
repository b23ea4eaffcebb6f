"""Taps `responses`, `requests-mock` and moto, which answer before `http.client` is reached."""

import errno
import sys
from collections.abc import Callable
from functools import partial
from io import BytesIO
from time import sleep
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from specaudit.recorder import seam
from specaudit.recorder.exchange import (
    UNAVAILABLE,
    LiveExchange,
    header_text,
    in_memory,
    port_of,
    seconds,
)
from specaudit.recorder.facts import Request
from specaudit.recorder.log import log
from specaudit.recorder.messages import describe_request
from specaudit.recorder.patches import Patches


def tap_responses(patches: Patches, responses: ModuleType) -> None:
    """Tap the registered answers, so that a request that is passed through is seen only once."""
    if not hasattr(responses, "RequestsMock"):
        return  # the program's own module of this name
    untapped = responses.Response.get_response

    def get_response(original: Any, match: Any, request: Any) -> Any:
        def made_up(status: int) -> Any:
            answer = responses.Response(request.method, request.url, UNAVAILABLE, status=status)
            return untapped(answer, request)

        timeout = getattr(request, "req_kwargs", {}).get("timeout")
        answer = partial(original, match, request)
        return _answer(request, timeout, answer, made_up, _errors_of_requests(request))

    patches.around(responses.Response, "get_response", get_response)
    patches.around(responses.CallbackResponse, "get_response", get_response)


def tap_requests_mock(patches: Patches, requests_mock: ModuleType) -> None:
    """The same, for `requests-mock`."""

    def get_response(original: Any, match: Any, request: Any) -> Any:
        def made_up(status: int) -> Any:
            return requests_mock.create_response(request, status_code=status, content=UNAVAILABLE)

        answer = partial(original, match, request)
        return _answer(request, request.timeout, answer, made_up, _errors_of_requests(request))

    patches.around(requests_mock.response._MatcherResponse, "get_response", get_response)


def tap_moto(patches: Patches, module: ModuleType) -> None:
    """moto answers from one of botocore's events, once for each attempt."""
    botocore = sys.modules["botocore.exceptions"]

    def call(original: Any, stubber: Any, event_name: str, request: Any, **kwargs: Any) -> Any:
        def made_up(status: int) -> Any:
            return module.AWSResponse(request.url, status, {}, module.MockRawResponse(b""))

        answer = partial(original, stubber, event_name, request, **kwargs)
        errors = {
            "refuse": partial(botocore.EndpointConnectionError, endpoint_url=request.url),
            "timeout": partial(botocore.ReadTimeoutError, endpoint_url=request.url),
            "reset": partial(botocore.ConnectionClosedError, endpoint_url=request.url),
        }
        if not stubber.enabled or module.passthrough_url(request.url):
            return answer()
        return _answer(request, None, answer, made_up, errors)

    if hasattr(module, "passthrough_url"):
        patches.around(module.BotocoreStubber, "__call__", call)


def _errors_of_requests(request: Any) -> seam.Errors:
    requests = sys.modules["requests"]
    reset = ConnectionResetError(errno.ECONNRESET, "Connection reset by peer")
    return {
        "refuse": partial(requests.ConnectionError, seam.REFUSAL, request=request),
        "timeout": partial(requests.ReadTimeout, "Read timed out.", request=request),
        "reset": partial(requests.ConnectionError, reset, request=request),
    }


def _describe(request: Any, timeout: Any) -> tuple[Request, set[str]]:
    url = urlsplit(request.url)
    headers = {
        header_text(name).lower(): header_text(value) for name, value in request.headers.items()
    }
    target = f"{url.path or '/'}?{url.query}"
    fact, values = describe_request(
        request.method, url.hostname or "", target, headers, in_memory(request.body)
    )
    fact.port, fact.mocked = port_of(url), True
    fact.timeout = seconds(timeout[-1] if isinstance(timeout, tuple) else timeout)
    return fact, values


def _answer(
    request: Any,
    timeout: Any,
    answer: Callable[[], Any],
    made_up: Callable[[int], Any],
    errors: seam.Errors,
) -> Any:
    with LiveExchange(partial(_describe, request, timeout)) as exchange:
        if exchange.kind == "refuse":
            raise errors["refuse"]()
        response = made_up(exchange.status) if exchange.kind == "unavailable" else answer()
    if response is None:  # moto leaves it to the network
        exchange.failed(LookupError(), unsent=True)
        return None
    with log.guard("a mock's reply"):
        exchange.answered(
            getattr(response, "status_code", 0) or response.status, response.headers.items()
        )
        raw = getattr(response, "raw", response)
        if isinstance(body := getattr(raw, "_fp", raw), BytesIO) and not body.closed:
            exchange.feed(body.getvalue())
        exchange.finish()
    if exchange.is_held:
        sleep(exchange.strike(errors))
    return made_up(504) if exchange.kind == "gateway" else response
