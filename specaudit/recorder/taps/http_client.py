"""Taps `http.client`, and with it urllib, urllib3, requests, botocore, stripe and slack_sdk."""

import sys
from functools import partial
from io import BytesIO
from time import sleep
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

from specaudit.recorder.exchange import (
    UNAVAILABLE,
    LiveExchange,
    in_memory,
    port_of,
    seconds,
    unavailable_socket,
)
from specaudit.recorder.messages import Description, describe_request
from specaudit.recorder.patches import Patches, Proxy
from specaudit.recorder.taps import around, on_import

# Kept on a connection, from one of its methods to the next.
_BODY = "_specaudit_body"
_EXCHANGE = "_specaudit_exchange"


@on_import("urllib3.connection")
def _refuse_urllib3_future(_: Patches, module: ModuleType) -> None:
    if not issubclass(module.HTTPConnection, sys.modules["http.client"].HTTPConnection):
        raise NotImplementedError  # its requests would go unseen


@around("urllib3.connection:HTTPConnection.request")
def _request(
    original: Any, connection: Any, /, method: Any, url: Any, body: Any = None, *a: Any, **kw: Any
) -> Any:
    """urllib3 sends the body by itself, after the headers."""
    vars(connection)[_BODY] = body
    try:
        return original(connection, method, url, body, *a, **kw)
    except BaseException as error:
        # After a broken pipe urllib3 still looks for a reply.
        if not isinstance(error, ConnectionError) and _EXCHANGE in vars(connection):
            vars(connection).pop(_EXCHANGE).failed(error)
        raise
    finally:
        vars(connection).pop(_BODY, None)


@around("http.client:HTTPConnection.endheaders")
def _end_headers(original: Any, connection: Any, message_body: Any = None, **options: Any) -> Any:
    """A request begins when its headers are about to be sent."""
    if not connection._buffer:  # no request was begun, as `original` will say
        return original(connection, message_body, **options)
    body = vars(connection).get(_BODY) if message_body is None else message_body
    exchange = vars(connection)[_EXCHANGE] = LiveExchange(partial(_describe, connection, body))
    try:
        if status := exchange.turn_away():
            _hang_up(connection)
            connection.sock = unavailable_socket(status)
        return original(connection, message_body, **options)
    except BaseException as error:
        if exchange.kind == "refuse":
            connection._buffer.clear()
        exchange.failed(error, unsent=connection.sock is None)
        raise


def _describe(connection: Any, body: Any) -> Description:
    first, *lines = [line.decode("latin-1") for line in connection._buffer]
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


@around("http.client:HTTPConnection.getresponse")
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
        exchange.is_chunked = response.chunked
        response.fp = _Body(response.fp, exchange)
        response.fp.has_length = response.chunked or response.length is not None
    else:
        exchange.finish()
    return response


def _hold(exchange: LiveExchange, connection: Any, response: Any) -> None:
    try:
        if exchange.wants_body:
            exchange.finish(body := response.read())
            _refill(response, body)
        sleep(exchange.strike())
    except BaseException:
        response.close()
        connection.close()
        raise
    if exchange.kind == "gateway":
        if response.fp:
            response.fp.close()
        _hang_up(connection)
        response.status = response.code = 504
        response.reason = "Gateway Timeout"
        response.headers = response.msg = type(response.headers)()
        _refill(response, UNAVAILABLE)


def _hang_up(connection: Any) -> None:
    """Close the socket alone. To close the connection would end its request and response too."""
    if connection.sock:
        connection.sock.close()
        connection.sock = None


def _refill(response: Any, body: bytes) -> None:
    response.fp, response.length, response.chunked = BytesIO(body), len(body), False
    del response.headers["transfer-encoding"]


class _Body(Proxy[LiveExchange]):
    """A reply's stream. It shows the exchange what the program reads, and never reads ahead."""

    has_length = False  # so an early end is an error

    def _read(self, read: Any, *size: Any) -> Any:
        try:
            data = read(*size)
        except BaseException:
            self._watcher.break_off()
            raise
        if not data and self.has_length and size != (0,):
            self._watcher.break_off()
        if isinstance(data, bytes):
            self._watcher.feed(data)
        return data

    def read(self, size: int | None = -1) -> Any:
        data = self._read(self._original.read, size)
        if self.has_length and len(data or b"") < (size or 0):
            self._watcher.break_off()
        return data

    def read1(self, *size: Any) -> Any:
        return self._read(self._original.read1, *size)

    def readline(self, *size: Any) -> Any:
        return self._read(self._original.readline, *size)

    def readinto(self, buffer: Any) -> Any:
        count = self._read(self._original.readinto, buffer)
        self._watcher.feed(bytes(memoryview(buffer).cast("B")[: count or 0]))
        return count

    def close(self) -> None:
        self._watcher.finish()
        self._original.close()
