"""Records the connections whose traffic no tap can read, and where the program listens."""

import errno
import os
from types import ModuleType
from typing import Any

from specaudit.recorder import actors, seam, source
from specaudit.recorder.facts import Connection, Listener
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches
from specaudit.redact import encodable

_POSTGRES_PORT = 5432


def _place(address: Any) -> dict[str, Any]:
    if isinstance(address, tuple):
        port = int(address[1]) if str(address[1]).isdecimal() else None
        return {"host": encodable(os.fsdecode(address[0] or "")), "port": port}
    return {"host": encodable(os.fsdecode(address)).replace("\0", "@")}


def connecting(address: Any, client: str | None = None) -> None:
    """Record a connection that is about to be opened, unless its requests are recorded."""
    is_tapped = seam.is_tapped()
    if is_tapped and not seam.injector:
        return
    fact = None
    with log.guard("a connection"):
        callee = source.stack().callee
        client = client or (source.package_of(callee) if callee else None)
        fact = actors.stamp(Connection(**_place(address), client=client))
    if fact:
        fault = seam.offer(fact)
        if not is_tapped:
            log.write(fact)
        if fault:
            raise ConnectionRefusedError(errno.ECONNREFUSED, seam.REFUSAL)


def _listening(socket: Any) -> None:
    with log.guard("a listening socket"):
        fact = actors.stamp(Listener(**_place(socket.getsockname())))
        seam.offer(fact)
        log.write(fact)


def tap(patches: Patches, module: ModuleType) -> None:
    """Tap every stream socket that Python code opens."""

    def connect(original: Any, socket: Any, address: Any) -> Any:
        if socket.type == module.SOCK_STREAM and isinstance(address, tuple | str | bytes):
            connecting(address)
        return original(socket, address)

    def listen(original: Any, socket: Any, *args: Any) -> None:
        original(socket, *args)
        _listening(socket)

    patches.around(module.socket, "connect", connect)
    patches.around(module.socket, "connect_ex", connect)
    patches.around(module.socket, "listen", listen)


def tap_uvloop(patches: Patches, uvloop: ModuleType) -> None:
    """Tap uvloop, whose sockets are made in C."""

    def connect(
        original: Any, loop: Any, /, protocol_factory: Any, host: Any = None, port: Any = None,
        **options: Any,
    ) -> Any:  # fmt: skip
        if host:
            connecting((host, port))
        return original(loop, protocol_factory, host, port, **options)

    def connect_unix(
        original: Any, loop: Any, /, protocol_factory: Any, path: Any = None, **options: Any
    ) -> Any:
        if path:
            connecting(path)
        return original(loop, protocol_factory, path, **options)

    async def serve(original: Any, *args: Any, **options: Any) -> Any:
        server = await original(*args, **options)
        for socket in server.sockets:
            _listening(socket)
        return server

    patches.around(uvloop.Loop, "create_connection", connect)
    patches.around(uvloop.Loop, "create_unix_connection", connect_unix)
    patches.around(uvloop.Loop, "create_server", serve)
    patches.around(uvloop.Loop, "create_unix_server", serve)


def _connecting_to_postgres(settings: dict[str, Any], client: str) -> None:
    host = settings.get("host") or os.environ.get("PGHOST") or "localhost"
    connecting((host, settings.get("port") or os.environ.get("PGPORT") or _POSTGRES_PORT), client)


def tap_psycopg(patches: Patches, psycopg: ModuleType) -> None:
    """Tap psycopg, whose sockets libpq opens."""

    def settings(original: Any, *args: Any, **options: Any) -> Any:
        _connecting_to_postgres(found := original(*args, **options), "psycopg")
        return found

    async def async_settings(original: Any, *args: Any, **options: Any) -> Any:
        _connecting_to_postgres(found := await original(*args, **options), "psycopg")
        return found

    # Not `connect`: the module has an alias of it, which programs import by name.
    patches.around(psycopg.Connection, "_get_connection_params", settings)
    patches.around(psycopg.AsyncConnection, "_get_connection_params", async_settings)


def tap_psycopg2(patches: Patches, psycopg2: ModuleType) -> None:
    """Tap psycopg2, whose sockets libpq opens."""

    def connect(original: Any, dsn: str, **options: Any) -> Any:
        _connecting_to_postgres(psycopg2.extensions.parse_dsn(dsn), "psycopg2")
        return original(dsn, **options)

    patches.around(psycopg2, "_connect", connect)


def tap_grpc(patches: Patches, grpc: ModuleType) -> None:
    """Tap gRPC's channels, whose sockets are opened in C."""

    def channel(original: Any, /, target: str, *args: Any, **options: Any) -> Any:
        host, _, port = target.rpartition("/")[2].rpartition(":")
        connecting((host.strip("[]"), port) if host and port.isdecimal() else target, "grpc")
        return original(target, *args, **options)

    for module in (grpc, grpc.aio):
        for name in ("insecure_channel", "secure_channel"):
            patches.around(module, name, channel)
