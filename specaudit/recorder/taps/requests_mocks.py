"""Taps `responses` and `requests-mock`, which answer before `http.client` is reached."""

import sys
from collections.abc import Callable
from functools import partial
from io import BytesIO
from time import sleep
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from specaudit.recorder import seam
from specaudit.recorder.exchange import UNAVAILABLE, Exchange, in_memory, seconds
from specaudit.recorder.facts import Request
from specaudit.recorder.messages import describe_request
from specaudit.recorder.patches import Patches


def tap_responses(patches: Patches, responses: ModuleType) -> None:
    """Tap the registered answers, so that a request that is passed through is seen only once."""

    def get_response(original: Any, match: Any, request: Any) -> Any:
        timeout = getattr(request, "req_kwargs", {}).get("timeout")

        def made_up(status: int) -> Any:
            answer = responses.Response(request.method, request.url, UNAVAILABLE, status=status)
            return plain_answer(answer, request)

        return _answer(request, timeout, partial(original, match, request), made_up)

    # Another package may have this name.
    if hasattr(responses, "RequestsMock"):
        plain_answer = responses.Response.get_response
        patches.around(responses.Response, "get_response", get_response)
        patches.around(responses.CallbackResponse, "get_response", get_response)


def tap_requests_mock(patches: Patches, requests_mock: ModuleType) -> None:
    """The same, for `requests-mock`."""

    def get_response(original: Any, match: Any, request: Any) -> Any:
        def made_up(status: int) -> Any:
            return requests_mock.create_response(request, status_code=status, content=UNAVAILABLE)

        return _answer(request, request.timeout, partial(original, match, request), made_up)

    patches.around(requests_mock.response._MatcherResponse, "get_response", get_response)


def _describe(request: Any, timeout: Any) -> tuple[Request, set[str]]:
    url = urlsplit(request.url)
    headers = {
        _text(name).lower(): _text(value) for name, value in request.headers.items() if value
    }
    fact, values = describe_request(
        request.method, url.hostname or "", request.path_url, headers, in_memory(request.body)
    )
    fact.port, fact.mocked = url.port or (443 if url.scheme == "https" else 80), True
    fact.timeout = seconds(timeout[-1] if isinstance(timeout, tuple) else timeout)
    return fact, values


def _text(value: Any) -> str:
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def _answer(
    request: Any, timeout: Any, answer: Callable[[], Any], made_up: Callable[[int], Any]
) -> Any:
    requests = sys.modules["requests"]
    with Exchange(partial(_describe, request, timeout)) as exchange:
        if exchange.kind == "refuse":
            raise requests.ConnectionError(seam.REFUSAL, request=request)
        response = made_up(503) if exchange.kind == "unavailable" else answer()
    raw = getattr(response, "raw", response)
    exchange.answered(raw.status, raw.headers.get)
    if isinstance(raw._fp, BytesIO) and not raw._fp.closed:
        exchange.feed(raw._fp.getvalue())
    exchange.finish()
    if exchange.is_held:
        reset = ConnectionResetError(104, "Connection reset by peer")
        errors = {
            "timeout": partial(requests.ReadTimeout, "Read timed out.", request=request),
            "reset": partial(requests.ConnectionError, reset, request=request),
        }
        sleep(exchange.strike(errors))
    return made_up(504) if exchange.kind == "gateway" else response
