"""Records the connections whose traffic no tap can read, and where the program listens."""

import os
import sys
from typing import Any

from specaudit.recorder import actors, seam
from specaudit.recorder.facts import Connection, Listener
from specaudit.recorder.log import log
from specaudit.recorder.taps import after, around, before
from specaudit.redact import encodable

_POSTGRES_PORT = 5432


def _place(address: Any) -> dict[str, Any]:
    if isinstance(address, tuple):
        port = int(address[1]) if str(address[1]).isdecimal() else None
        return {"host": encodable(os.fsdecode(address[0] or "")), "port": port}
    return {"host": encodable(os.fsdecode(address)).replace("\0", "@")}


def _connecting(address: Any, client: str | None = None) -> None:
    """Record a connection that is about to be opened, unless its requests are recorded."""
    is_tapped = seam.is_tapped()
    if is_tapped and not seam.injector:
        return
    fact = None
    with log.guard("a connection"):
        fact = actors.stamp(Connection(**_place(address), client=client))
    if fact:
        fault = seam.offer(fact)
        if not is_tapped:
            log.write(fact)
        if fault:
            raise seam.PLAIN_ERRORS["refuse"]()


@before("socket:socket.connect", "socket:socket.connect_ex")
def _connect(socket: Any, address: Any) -> None:
    is_stream = socket.type == sys.modules["socket"].SOCK_STREAM
    if is_stream and isinstance(address, tuple | str | bytes):
        _connecting(address)


@after("socket:socket.listen")
@log.guard("a listening socket")
def _listen(_: None, socket: Any, *__: Any) -> None:
    fact = actors.stamp(Listener(**_place(socket.getsockname())))
    seam.offer(fact)
    log.write(fact)


# The libraries below open their sockets in C.


@before("uvloop:Loop.create_connection")
def _connect_uvloop(
    _: Any, /, protocol_factory: Any, host: Any = None, port: Any = None, **__: Any
) -> None:
    if host:
        _connecting((host, port))


@before("uvloop:Loop.create_unix_connection")
def _connect_uvloop_unix(_: Any, /, protocol_factory: Any, path: Any = None, **__: Any) -> None:
    if path:
        _connecting(path)


@around("uvloop:Loop.create_server", "uvloop:Loop.create_unix_server")
async def _serve_uvloop(original: Any, *args: Any, **options: Any) -> Any:
    server = await original(*args, **options)
    for socket in server.sockets:
        _listen(None, socket)
    return server


def _connecting_to_postgres(settings: dict[str, Any], client: str) -> None:
    host = settings.get("host") or os.environ.get("PGHOST") or "localhost"
    _connecting((host, settings.get("port") or os.environ.get("PGPORT") or _POSTGRES_PORT), client)


# Not `connect`: the module has an alias of it, which programs import by name.
@after(
    "psycopg:Connection._get_connection_params", "psycopg:AsyncConnection._get_connection_params"
)
def _connect_psycopg(settings: dict[str, Any], /, *_: Any, **__: Any) -> None:
    _connecting_to_postgres(settings, "psycopg")


@before("psycopg2:_connect")
def _connect_psycopg2(dsn: str, **_: Any) -> None:
    _connecting_to_postgres(sys.modules["psycopg2"].extensions.parse_dsn(dsn), "psycopg2")


@before("grpc:insecure_channel", "grpc:aio.insecure_channel")
@before("grpc:secure_channel", "grpc:aio.secure_channel")
def _connect_grpc(target: str, *_: Any, **__: Any) -> None:
    host, _colon, port = target.rpartition("/")[2].rpartition(":")
    _connecting((host.strip("[]"), port) if host and port.isdecimal() else target, "grpc")
