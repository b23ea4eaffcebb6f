"""Decides where a provoked program may send anything. Provoking repeats real effects."""

import ipaddress
import os
import re
from collections.abc import Iterable
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING, Any, Literal

from specaudit.recorder import actors, seam
from specaudit.recorder.facts import Child, Connection, Listener, Request
from specaudit.recorder.faults.orders import Needed, Orders, Owned
from specaudit.recorder.meaning import is_read
from specaudit.recorder.patches import Patches

if TYPE_CHECKING:
    import psutil

_PLACE = re.compile(r"(?:\w+://)?(\[.*\]|/[^:]*|[^:/]+)(?::(\d+))?(?:/.*)?")
_EVERY_ADDRESS = {"", "0.0.0.0", "::"}


class Safety:
    """The rules for one process of a run."""

    def __init__(self, orders: Orders) -> None:
        self._orders = orders
        self._own: set[str] = set()

    def guard_early_connections(self, patches: Patches) -> None:
        """These clients connect before there is a request to refuse, and mail even logs in."""

        def prepare(original: Any, pool: Any, connection: Any) -> None:
            named = self._orders.disposable + self._orders.allow_reads
            places = {(pool.host, pool.port), (connection.host, connection.port)}
            if all(self._is_open(host, port or 443, named) for host, port in places):
                original(pool, connection)
            elif pool.proxy is not None and connection.sock is None:
                connection.set_tunnel(pool.host, pool.port)  # so that the request names both

        def tap_urllib3(module: Any) -> None:
            for name in ("_validate_conn", "_prepare_proxy"):
                patches.around(module.HTTPSConnectionPool, name, prepare)

        def open_socket(original: Any, smtp: Any, host: str, port: int, timeout: Any) -> Any:
            at = actors.stamp(Connection(host=host)).at
            if not self._allows(host, int(port), self._orders.disposable, "write", at):
                raise ConnectionRefusedError(seam.REFUSAL)
            return original(smtp, host, port, timeout)

        patches.when_imported("urllib3.connectionpool", tap_urllib3)
        patches.when_imported(
            "smtplib", lambda m: patches.around(m.SMTP, "_get_socket", open_socket)
        )

    def allows(self, act: object) -> bool:
        """Whether an act may go ahead. If it needs an option, a note says which."""
        if isinstance(act, Request):
            return act.mocked or self._allows_request(act)
        if isinstance(act, Listener):
            self._adopt(act.host, act.port)
        elif isinstance(act, Connection) and not seam.is_tapped():
            named = self._orders.disposable
            is_allowed = self._allows(act.host, act.port, named, "connection", act.at)
            return is_allowed or self._orders.is_first
        elif isinstance(act, Child):
            if act.python or names_program(self._orders.disposable, act.program):
                return True
            self._orders.note(Needed(act.program, "program", act.at))
            return self._orders.is_first
        return True

    def _allows_request(self, request: Request) -> bool:
        reads = is_read(request, self._orders.policy)
        named = self._orders.disposable + (self._orders.allow_reads if reads else ())
        # A proxy leads anywhere, and a URL may lead anywhere through one: both must be allowed.
        places = [(request.host, request.port)]
        if request.proxy is not None:
            places.append(parse_place(request.proxy))
        what: Literal["read", "write"] = "read" if reads else "write"
        allowed = [self._allows(*place, named, what, request.at) for place in places]
        return all(allowed)

    def _allows(
        self,
        host: str,
        port: int | None,
        named: tuple[str, ...],
        what: Literal["read", "write", "connection"],
        at: str | None,
    ) -> bool:
        if self._is_open(host, port, named):
            return True
        if what == "connection" and any(_resolves_to(entry, host, port) for entry in named):
            return True
        self._orders.note(Needed(place_name(host, port), what, at))
        return False

    def _is_open(self, host: str, port: int | None, named: tuple[str, ...]) -> bool:
        host = _path(host) if port is None else _canonical(host)
        return any(_covers(entry, host, port) for entry in named) or self._is_own(host, port)

    def _is_own(self, host: str, port: int | None) -> bool:
        """Loopback does not mean mock: a port-forward leads anywhere. So ask who listens."""
        if place_name(host, port) in self._own:
            return True
        if (port is None or _is_loopback(host)) and _family_listens(self._orders, host, port):
            self._adopt(host, port)
            return True
        return False

    def _adopt(self, host: str, port: int | None) -> None:
        self._own.add(place_name(host, port))
        self._orders.note(Owned(place_name(host, port)))


def names_program(entries: Iterable[str], program: str) -> bool:
    return os.path.basename(program) in map(os.path.basename, entries)


def parse_place(text: str) -> tuple[str, int | None]:
    """The host and port of `HOST[:PORT]` or of a URL. Anything else is a name, with no port."""
    found = _PLACE.fullmatch(text)
    return (found[1], int(found[2]) if found[2] else None) if found else (text, None)


def place_name(host: str, port: int | None) -> str:
    if port is None:
        return _path(host)
    host = _canonical(host)
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def family(runner: int) -> "list[psutil.Process]":
    """The processes that descend from the runner, and the orphans of this process's session."""
    import psutil

    found = psutil.Process(runner).children(recursive=True)
    if hasattr(os, "getsid") and os.getsid(0) != os.getsid(runner):
        found += session_members(os.getsid(0))
    return list(dict.fromkeys(found))


def session_members(session: int) -> "list[psutil.Process]":
    import psutil

    members = []
    for pid in psutil.pids() if hasattr(os, "getsid") else ():
        with suppress(OSError, psutil.Error):
            if os.getsid(pid) == session:
                members.append(psutil.Process(pid))
    return members


def _family_listens(orders: Orders, host: str, port: int | None) -> bool:
    import psutil

    for process in (psutil.Process(), psutil.Process(orders.runner), *family(orders.runner)):
        with suppress(psutil.Error):
            for socket in process.net_connections("unix" if port is None else "tcp"):
                if port is None and str(socket.laddr) == host:
                    return True
                if socket.status == psutil.CONN_LISTEN and socket.laddr[1] == port:
                    address = socket.laddr[0]
                    if address in _EVERY_ADDRESS or _canonical(address) == host:
                        return True
    return False


def _covers(entry: str, host: str, port: int | None) -> bool:
    if port is None:
        return _path(entry) == host
    named_host, named_port = parse_place(entry)
    return named_port in (None, port) and fnmatchcase(host, _canonical(named_host))


def _resolves_to(entry: str, address: str, port: int | None) -> bool:
    """A raw socket connects to an address, where the user gave a name."""
    import socket

    named_host, named_port = parse_place(entry)
    if port is not None and named_port in (None, port) and address[:1] != "/":
        with suppress(OSError, ValueError):
            ipaddress.ip_address(address)
            return any(each[4][0] == address for each in socket.getaddrinfo(named_host, port))
    return False


def _path(socket: str) -> str:
    return socket if socket.startswith("@") else os.path.abspath(socket)


def _canonical(host: str) -> str:
    if host.startswith("/"):  # PostgreSQL names a socket by its folder and a port
        return host
    host = host.lower().strip("[]").removesuffix(".")
    return "127.0.0.1" if host in ("localhost", "::1", *_EVERY_ADDRESS) else host


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False
