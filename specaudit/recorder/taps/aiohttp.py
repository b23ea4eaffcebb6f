"""Taps aiohttp's client. Each attempt asks the connector for a connection, so it begins there."""

import asyncio
import errno
from functools import partial
from types import ModuleType
from typing import Any

from specaudit.recorder import seam
from specaudit.recorder.exchange import (
    UNAVAILABLE,
    LiveExchange,
    in_memory,
    seconds,
    unavailable_socket,
)
from specaudit.recorder.facts import Request
from specaudit.recorder.log import log
from specaudit.recorder.messages import describe_request
from specaudit.recorder.patches import Patches

_EXCHANGE = "_specaudit_exchange"  # kept on the connection, and then on the response


def tap(patches: Patches, aiohttp: ModuleType) -> None:
    """Tap every session."""
    timeout = getattr(aiohttp, "SocketTimeoutError", aiohttp.ServerTimeoutError)
    errors: seam.Errors = {
        "timeout": partial(timeout, "Timeout on reading data from socket"),
        "reset": partial(aiohttp.ClientOSError, errno.ECONNRESET, "Connection reset by peer"),
    }
    patches.around(aiohttp.BaseConnector, "connect", partial(_connect, aiohttp))
    patches.around(aiohttp.ClientResponse, "start", partial(_start, errors))
    patches.around(aiohttp.ClientResponse, "read", _read)


def _describe(connector: Any, request: Any, timeout: Any) -> tuple[Request, set[str]]:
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


async def _connect(
    aiohttp: Any, original: Any, connector: Any, /, req: Any, traces: Any, timeout: Any
) -> Any:
    with LiveExchange(partial(_describe, connector, req, timeout)) as exchange:
        try:
            if exchange.kind == "refuse":
                refusal = ConnectionRefusedError(errno.ECONNREFUSED, seam.REFUSAL)
                raise aiohttp.ClientConnectorError(req.connection_key, refusal)
            if exchange.kind == "unavailable":
                loop = asyncio.get_running_loop()
                made = await loop.create_connection(
                    connector._factory, sock=unavailable_socket(exchange.status)
                )
                connection = aiohttp.connector.Connection(
                    connector, req.connection_key, made[1], loop
                )
            else:
                connection = await original(connector, req, traces, timeout)
        except BaseException as error:
            exchange.failed(error, unsent=True)
            raise
    if isinstance(connection, aiohttp.connector.Connection):
        setattr(connection, _EXCHANGE, exchange)
    return connection


async def _start(errors: seam.Errors, original: Any, response: Any, connection: Any) -> Any:
    exchange: LiveExchange | None = getattr(connection, "__dict__", {}).pop(_EXCHANGE, None)
    if exchange is None:
        return await original(response, connection)
    with exchange:
        result = await original(response, connection)
    with log.guard("a reply"):
        exchange.answered(response.status, response.headers.items())
        if exchange.wants_body and response.content.is_eof():  # it is all here, read or not
            exchange.feed(b"".join(getattr(response.content, "_buffer", ())))
            exchange.finish(decoded=True)
    if exchange.wants_body and exchange.is_held:
        exchange.feed(await _refill(response))
        exchange.finish(decoded=True)
    elif exchange.wants_body:
        setattr(response, _EXCHANGE, exchange)
    if exchange.is_held and (delay := exchange.strike(errors)):
        with response._timer:  # so that the session's own timeout still runs
            await asyncio.sleep(delay)
    if exchange.kind == "gateway":
        await _refill(response, UNAVAILABLE)
        response.status, response.reason = 504, "Gateway Timeout"
    return result


async def _refill(response: Any, replacement: bytes | None = None) -> bytes:
    """Read the whole body, and leave it, or a replacement, for the program to read."""
    stream = response.content
    body: bytes = await stream.read()
    if (content := replacement or body) and hasattr(stream, "_buffer"):  # a 204's has none
        stream._buffer.append(content)
        stream._size += len(content)
    return body


async def _read(original: Any, response: Any) -> Any:
    exchange: LiveExchange | None = vars(response).pop(_EXCHANGE, None)
    if exchange is None:
        return await original(response)
    try:
        exchange.feed(body := await original(response))
    except BaseException:
        exchange.break_off()
        raise
    finally:
        exchange.finish(decoded=True)
    return body
