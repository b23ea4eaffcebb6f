"""Taps aiohttp's client. Each attempt asks the connector for a connection, so it begins there."""

import asyncio
import errno
import sys
from functools import partial
from typing import Any

from specaudit.recorder import seam
from specaudit.recorder.exchange import (
    UNAVAILABLE,
    LiveExchange,
    in_memory,
    seconds,
    unavailable_socket,
)
from specaudit.recorder.log import log
from specaudit.recorder.messages import Description, describe_request
from specaudit.recorder.taps import around

_EXCHANGE = "_specaudit_exchange"  # kept on the connection, and then on the response


@around("aiohttp:BaseConnector.connect")
async def _connect(original: Any, connector: Any, /, req: Any, traces: Any, timeout: Any) -> Any:
    aiohttp, key = sys.modules["aiohttp"], req.connection_key
    too_late = getattr(aiohttp, "SocketTimeoutError", aiohttp.ServerTimeoutError)
    errors: seam.Errors = {
        "refuse": lambda: aiohttp.ClientConnectorError(key, seam.PLAIN_ERRORS["refuse"]()),
        "timeout": lambda: too_late("Timeout on reading data from socket"),
        "reset": lambda: aiohttp.ClientOSError(errno.ECONNRESET, "Connection reset by peer"),
    }
    describe = partial(_describe, connector, req, timeout)
    with LiveExchange(describe, errors, unsent=BaseException) as exchange:
        if status := exchange.turn_away():
            loop = asyncio.get_running_loop()
            made = await loop.create_connection(connector._factory, sock=unavailable_socket(status))
            connection = aiohttp.connector.Connection(connector, key, made[1], loop)
        else:
            connection = await original(connector, req, traces, timeout)
    if isinstance(connection, aiohttp.connector.Connection):
        setattr(connection, _EXCHANGE, exchange)
    return connection


def _describe(connector: Any, request: Any, timeout: Any) -> Description:
    url = request.url
    headers = {name.lower(): value for name, value in request.headers.items()}
    body = in_memory(getattr(request.body, "_value", request.body))
    fact, values = describe_request(request.method, url.host or "", url.raw_path_qs, headers, body)
    limits = [seconds(getattr(timeout, name, None)) for name in ("total", "sock_read")]
    fact.port, fact.timeout = url.port, min(filter(None, limits), default=None)
    if request.proxy:
        fact.proxy = f"{request.proxy.host}:{request.proxy.port}"
    elif socket_path := getattr(connector, "path", None):
        fact.proxy = str(socket_path)
    return fact, values


@around("aiohttp:ClientResponse.start")
async def _start(original: Any, response: Any, connection: Any) -> Any:
    exchange: LiveExchange | None = getattr(connection, "__dict__", {}).pop(_EXCHANGE, None)
    if exchange is None:
        return await original(response, connection)
    try:
        result = await original(response, connection)
    except BaseException as error:
        exchange.failed(error)
        raise
    with log.guard("a reply"):
        exchange.answered(response.status, response.headers.items())
        if exchange.wants_body and response.content.is_eof():  # it is all here, read or not
            exchange.finish(b"".join(getattr(response.content, "_buffer", ())))
    if exchange.is_held:
        await _hold(exchange, response)
    elif exchange.wants_body:
        setattr(response, _EXCHANGE, exchange)
    return result


async def _hold(exchange: LiveExchange, response: Any) -> None:
    if exchange.wants_body:
        exchange.finish(await _refill(response))
    if delay := exchange.strike():
        with response._timer:  # so that the session's own timeout still runs
            await asyncio.sleep(delay)
    if exchange.kind == "gateway":
        await _refill(response, UNAVAILABLE)
        response.status, response.reason = 504, "Gateway Timeout"


async def _refill(response: Any, replacement: bytes | None = None) -> bytes:
    """Read the whole body, and leave it, or a replacement, for the program to read."""
    stream = response.content
    body: bytes = await stream.read()
    if (content := replacement or body) and hasattr(stream, "_buffer"):  # a 204's has none
        stream._buffer.append(content)
        stream._size += len(content)
    return body


@around("aiohttp:ClientResponse.read")
async def _read(original: Any, response: Any) -> Any:
    exchange: LiveExchange | None = vars(response).pop(_EXCHANGE, None)
    if exchange is None:
        return await original(response)
    try:
        exchange.finish(body := await original(response))
    except BaseException:
        exchange.break_off()
        raise
    return body
