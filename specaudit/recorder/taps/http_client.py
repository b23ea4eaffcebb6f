"""Taps `http.client`, and with it urllib, urllib3, requests, botocore, stripe and slack_sdk."""

import errno
import sys
from contextlib import suppress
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
    unavailable_socket,
)
from specaudit.recorder.facts import Request
from specaudit.recorder.messages import describe_request
from specaudit.recorder.patches import Patches

# Kept on a connection, from one of its methods to the next.
_BODY = "_specaudit_body"
_EXCHANGE = "_specaudit_exchange"


def tap(patches: Patches, module: ModuleType) -> None:
    """A request begins when its headers are about to be sent."""
    patches.around(module.HTTPConnection, "endheaders", _end_headers)
    patches.around(module.HTTPConnection, "getresponse", _get_response)


def tap_urllib3(patches: Patches, module: ModuleType) -> None:
    """urllib3 sends the body by itself, after the headers."""
    if not issubclass(module.HTTPConnection, sys.modules["http.client"].HTTPConnection):
        raise NotImplementedError  # urllib3-future, whose requests would go unseen

    def request(
        original: Any, connection: Any, /, method: Any, url: Any, body: Any = None, *args: Any,
        **kwargs: Any,
    ) -> Any:  # fmt: skip
        vars(connection)[_BODY] = body
        try:
            return original(connection, method, url, body, *args, **kwargs)
        except BaseException as error:
            # After a broken pipe urllib3 still looks for a reply.
            if not isinstance(error, ConnectionError) and _EXCHANGE in vars(connection):
                vars(connection).pop(_EXCHANGE).failed(error)
            raise
        finally:
            vars(connection).pop(_BODY, None)

    patches.around(module.HTTPConnection, "request", request)


def _describe(connection: Any, body: Any) -> tuple[Request, set[str]]:
    first, *lines = map(header_text, connection._buffer)
    method, _, target = first.rpartition(" ")[0].partition(" ")
    headers = {}
    for line in lines:
        name, _, value = line.partition(": ")
        headers[name.lower()] = value
    host, port = connection.host, connection.port
    if connection._tunnel_host:
        host, port = connection._tunnel_host, connection._tunnel_port
    elif target.startswith(("http://", "https://")):  # as a proxy is asked
        url = urlsplit(target)
        host, port = url.hostname or "", port_of(url)
        target = f"{url.path or '/'}?{url.query}"
    is_announced = headers.get("content-length", "0") != "0" or "transfer-encoding" in headers
    content = None if body is None and is_announced else in_memory(body)
    fact, values = describe_request(method, host.strip("[]"), target, headers, content)
    fact.port, fact.timeout = port, seconds(connection.timeout)
    if (host, port) != (connection.host, connection.port):
        fact.proxy = f"{connection.host}:{connection.port}"
    return fact, values


def _end_headers(original: Any, connection: Any, message_body: Any = None, **options: Any) -> Any:
    if not connection._buffer:  # no request was begun, as `original` will say
        return original(connection, message_body, **options)
    body = vars(connection).get(_BODY) if message_body is None else message_body
    exchange = vars(connection)[_EXCHANGE] = LiveExchange(partial(_describe, connection, body))
    try:
        if exchange.kind == "refuse":
            connection._buffer.clear()
            raise ConnectionRefusedError(errno.ECONNREFUSED, seam.REFUSAL)
        if exchange.kind == "unavailable":
            if connection.sock is not None:
                connection.sock.close()
            connection.sock = unavailable_socket(exchange.status)
        return original(connection, message_body, **options)
    except BaseException as error:
        exchange.failed(error, unsent=connection.sock is None)
        raise


def _get_response(original: Any, connection: Any, *args: Any, **kwargs: Any) -> Any:
    # urllib3 1 first tries an argument of Python 2's, and is refused.
    exchange: LiveExchange | None = None if kwargs else vars(connection).pop(_EXCHANGE, None)
    if exchange is None:
        return original(connection, *args, **kwargs)
    try:
        response = original(connection, *args, **kwargs)
    except BaseException as error:
        exchange.failed(error)
        raise
    exchange.answered(response.status, response.headers.raw_items())
    if exchange.is_held:
        _hold(exchange, connection, response)
    elif exchange.wants_body and response.fp and response.length != 0:
        response.fp = _Watched(response.fp, exchange, response)
    else:
        exchange.finish()
    return response


def _hold(exchange: LiveExchange, connection: Any, response: Any) -> None:
    try:
        if exchange.wants_body:
            exchange.feed(body := response.read())
            exchange.finish()
            _refill(response, body)
        sleep(exchange.strike(seam.PLAIN_ERRORS))
    except BaseException:
        response.close()
        connection.close()
        raise
    if exchange.kind == "gateway":
        if response.fp:
            response.fp.close()
        if connection.sock:  # not the connection, which would close the response too
            connection.sock.close()
            connection.sock = None
        response.status = response.code = 504
        response.reason = "Gateway Timeout"
        response.headers = response.msg = type(response.headers)()
        _refill(response, UNAVAILABLE)


def _refill(response: Any, body: bytes) -> None:
    response.fp, response.length, response.chunked = BytesIO(body), len(body), False
    del response.headers["transfer-encoding"]


class _Watched:
    """A reply's stream. It shows the exchange what the program reads, and never reads ahead."""

    def __init__(self, stream: Any, exchange: LiveExchange, response: Any) -> None:
        self._stream = stream
        self._exchange = exchange
        self._is_chunked = response.chunked
        self._has_length = response.chunked or response.length is not None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _read(self, read: Any, *size: Any) -> Any:
        try:
            data = read(*size)
        except BaseException:
            self._exchange.break_off()
            self._exchange.finish()
            raise
        if not data and self._has_length and size != (0,):
            self._exchange.break_off()
        if isinstance(data, bytes):
            self._exchange.feed(data)
        return data

    def read(self, size: int | None = -1) -> Any:
        data = self._read(self._stream.read, size)
        if self._has_length and len(data or b"") < (size or 0):
            self._exchange.break_off()
            self._exchange.finish()
        return data

    def read1(self, *size: Any) -> Any:
        return self._read(self._stream.read1, *size)

    def readline(self, *size: Any) -> Any:
        return self._read(self._stream.readline, *size)

    def readinto(self, buffer: Any) -> Any:
        count = self._read(self._stream.readinto, buffer)
        self._exchange.feed(bytes(memoryview(buffer).cast("B")[: count or 0]))
        return count

    def close(self) -> None:
        self._exchange.finish(_unchunk if self._is_chunked else None)
        self._stream.close()


def _unchunk(data: bytes) -> bytes:
    stream, chunks = BytesIO(data), []
    with suppress(ValueError):
        while size := int(stream.readline().partition(b";")[0], 16):
            chunks.append(stream.read(size))
            stream.readline()
    return b"".join(chunks)
