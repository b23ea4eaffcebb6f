"""Taps the transports of httpx and httpx2, and with them openai, anthropic and mcp."""

import sys
from collections.abc import AsyncIterator, Iterator
from functools import partial
from time import sleep
from types import ModuleType
from typing import Any

from specaudit.recorder import seam
from specaudit.recorder.exchange import UNAVAILABLE, LiveExchange, port_of, seconds
from specaudit.recorder.messages import Description, describe_request
from specaudit.recorder.patches import Patches, Proxy
from specaudit.recorder.taps import on_import

_MOST_BUFFERED = 1 << 20


@on_import("httpx", "httpx2")
def _tap_transports(patches: Patches, httpx: ModuleType) -> None:
    """A transport sees each attempt, also of a redirect, an auth flow or a retrying transport."""
    wire, mock = _Transports(httpx, mocked=False), _Transports(httpx, mocked=True)
    patches.around(httpx.HTTPTransport, "handle_request", wire.send)
    patches.around(httpx.AsyncHTTPTransport, "handle_async_request", wire.asend)
    patches.around(httpx.MockTransport, "handle_request", mock.send)
    patches.around(httpx.MockTransport, "handle_async_request", mock.asend)


@on_import("pytest_httpx")
def _tap_pytest_httpx(patches: Patches, plugin: ModuleType) -> None:
    """It takes the place of the patches above."""

    def answer(send: Any, original: Any, mock: Any, transport: Any, request: Any) -> Any:
        return send(partial(original, mock), transport, request)

    mock = _Transports(sys.modules["httpx"], mocked=True)
    for name, send in (("_handle_request", mock.send), ("_handle_async_request", mock.asend)):
        if hasattr(plugin.HTTPXMock, name):
            patches.around(plugin.HTTPXMock, name, partial(answer, send))


class _Transports:
    def __init__(self, httpx: Any, *, mocked: bool) -> None:
        self._httpx = httpx
        self._mocked = mocked
        self._unsent = (
            httpx.ConnectError, httpx.ConnectTimeout, httpx.PoolTimeout, httpx.UnsupportedProtocol
        )  # fmt: skip
        self._errors: seam.Errors = {
            "refuse": partial(httpx.ConnectError, seam.REFUSAL),
            "timeout": partial(httpx.ReadTimeout, "timed out"),
            "reset": partial(httpx.ReadError, "[Errno 104] Connection reset by peer"),
        }
        # A client checks the class of a stream.
        self._body = type("Body", (_Body, httpx.SyncByteStream), {})
        self._async_body = type("Body", (_AsyncBody, httpx.AsyncByteStream), {})

    def send(self, original: Any, transport: Any, request: Any) -> Any:
        with self._exchange(transport, request) as exchange:
            status = exchange.turn_away()
            response = self._made_up(status) if status else original(transport, request)
        if not self._watch(exchange, response, self._body) or not exchange.is_held:
            return response
        try:
            if exchange.wants_body:
                response.stream = self._httpx.ByteStream(b"".join(stream := response.stream))
                stream.close()
            sleep(exchange.strike())
        except BaseException:
            response.close()
            raise
        if exchange.kind == "gateway":
            response.close()
            return self._made_up(504)
        return response

    async def asend(self, original: Any, transport: Any, request: Any) -> Any:
        with self._exchange(transport, request) as exchange:
            status = exchange.turn_away()
            response = self._made_up(status) if status else await original(transport, request)
        if not self._watch(exchange, response, self._async_body) or not exchange.is_held:
            return response
        import anyio  # httpx needs it itself, and it sleeps under trio too

        try:
            if exchange.wants_body:
                stream = response.stream
                response.stream = self._httpx.ByteStream(b"".join([each async for each in stream]))
                await stream.aclose()
            if delay := exchange.strike():
                await anyio.sleep(delay)
        except BaseException:
            await response.aclose()
            raise
        if exchange.kind == "gateway":
            await response.aclose()
            return self._made_up(504)
        return response

    def _exchange(self, transport: Any, request: Any) -> LiveExchange:
        return LiveExchange(partial(self._describe, transport, request), self._errors, self._unsent)

    def _describe(self, transport: Any, request: Any) -> Description:
        url = request.url
        headers = dict(_headers(request))
        target = url.raw_path.decode("latin-1")
        fact, values = describe_request(request.method, url.host, target, headers, _body(request))
        fact.port = port_of(url)
        fact.timeout = seconds(request.extensions.get("timeout", {}).get("read"))
        pool = getattr(transport, "_pool", None)
        if proxy := getattr(pool, "_proxy_url", None):
            fact.proxy = f"{proxy.host.decode()}:{proxy.origin.port}"
        elif socket_path := getattr(pool, "_uds", None):
            fact.proxy = str(socket_path)
        fact.mocked = self._mocked or (self._httpx.__name__ == "httpx" and _is_respx_on())
        return fact, values

    def _made_up(self, status: int) -> Any:
        headers, stream = {"Content-Type": "application/json"}, self._httpx.ByteStream(UNAVAILABLE)
        return self._httpx.Response(status, headers=headers, stream=stream)

    def _watch(self, exchange: LiveExchange, response: Any, body: type) -> bool:
        """False if a mock gave something that is no response, as the client will say."""
        if not isinstance(response, self._httpx.Response):
            return False
        exchange.answered(response.status_code, _headers(response))
        if isinstance(getattr(response, "_content", None), bytes):  # a mock's
            exchange.finish(response._content)
        elif exchange.wants_body and isinstance(response.stream, body.__bases__[1]):
            response.stream = body(response.stream, exchange)
        return True


def _headers(message: Any) -> list[tuple[str, str]]:
    raw = message.headers.raw
    return [(name.decode("latin-1").lower(), value.decode("latin-1")) for name, value in raw]


def _body(request: Any) -> bytes | None:
    if hasattr(request, "_content"):
        return bytes(request._content)
    stream = request.stream
    if type(stream).__name__ == "ByteStream":  # after a redirect
        return b"".join(stream)
    # A form whose files are all in memory can be rendered twice.
    parts = [getattr(field, "file", b"") for field in getattr(stream, "fields", ())]
    if hasattr(stream, "fields") and all(isinstance(part, str | bytes) for part in parts):
        return b"".join(stream) if sum(map(len, parts)) < _MOST_BUFFERED else None
    return None


def _is_respx_on() -> bool:
    """respx answers from underneath the real transport."""
    mocks = sys.modules.get("respx.mocks")
    return bool(mocks and any(mocker.routers for mocker in mocks.Mocker.registry.values()))


class _Body(Proxy[LiveExchange]):
    """A reply's stream. It shows the exchange what the program reads, and never reads ahead."""

    def __iter__(self) -> Iterator[bytes]:
        try:
            for chunk in self._original:
                self._watcher.feed(chunk)
                yield chunk
        except Exception:
            self._watcher.break_off()
            raise

    def close(self) -> None:
        self._watcher.finish()
        self._original.close()


class _AsyncBody(Proxy[LiveExchange]):
    # No generator: one that the program abandons would be left for the loop to close.
    def __aiter__(self) -> AsyncIterator[bytes]:
        self._chunks = aiter(self._original)
        return self

    async def __anext__(self) -> bytes:
        try:
            chunk: bytes = await anext(self._chunks)
        except BaseException as error:
            if not isinstance(error, StopAsyncIteration):
                self._watcher.break_off()
            raise
        self._watcher.feed(chunk)
        return chunk

    async def aclose(self) -> None:
        self._watcher.finish()
        vars(self).pop("_chunks", None)
        await self._original.aclose()
