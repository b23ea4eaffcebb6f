"""One attempt at a request, from its fact to its receipt. Every client's tap goes through this."""

import sys
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from typing import Any, Self

from specaudit.recorder import actors, seam
from specaudit.recorder.facts import Connection, Receipt, Reply, Request
from specaudit.recorder.log import log
from specaudit.recorder.messages import MOST_BYTES, describe_reply

UNAVAILABLE = b'{"error": {"message": "Service Unavailable"}}'
_NO_RECEIPT = frozenset({"GET", "HEAD", "OPTIONS"})
_SWITCHING_PROTOCOLS = 101
_REPLAY_HEADERS = ("idempotent-replayed", "x-idempotent-replayed", "x-idempotent-replay")


class _Successes:
    """Counts the successes within one call of a client library.

    Requests with the same count are attempts at one thing. After a success the library has moved
    on, as to the next part of an upload.
    """

    count = 0


@lru_cache(maxsize=1024)
def _successes(_call: str) -> _Successes:
    return _Successes()


class LiveExchange:
    """Made just before the request is sent. No error of its own reaches the program."""

    def __init__(self, describe: Callable[[], tuple[Request, set[str]]]) -> None:
        self.fault: seam.Fault | None = None
        self._request: Request | None = None
        self._is_answered = self._is_broken = False
        self._body: bytearray | None = None  # of the reply, while a receipt is awaited
        self._successes = _Successes()
        with log.guard("a request"):
            request, self._sent = describe()
            self._request = actors.stamp(request)
            if call := request.call:
                self._successes = _successes(call)
                request.call = f"{call}/{self._successes.count}"
        self._successes_before = self._successes.count
        if self._request:
            self.fault = seam.offer(self._request)
            self._request.fault = self.kind
            with log.guard("a request"):
                log.write(self._request)

    @property
    def kind(self) -> seam.Kind | None:
        """The kind of its fault."""
        return self.fault.kind if self.fault else None

    @property
    def status(self) -> int:
        """What an `unavailable` service answers."""
        return self.fault.status if self.fault else 0

    @property
    def is_held(self) -> bool:
        """Whether the tap must read the reply, and then call `strike`, before it hands it over."""
        return bool(self.fault and not self.fault.comes_first)

    @property
    def wants_body(self) -> bool:
        """Whether the reply's body is still to be shown to `feed`."""
        return self._body is not None

    def __enter__(self) -> Self:
        """Around the client's own work, whose errors are the request's outcome."""
        self._was_in_client = seam.in_client.get()
        seam.in_client.set(not (self._request and self._request.mocked))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        seam.in_client.set(self._was_in_client)
        if error is not None:
            self.failed(error)

    def failed(self, error: BaseException, *, unsent: bool = False) -> None:
        """No reply came. Only the first outcome counts."""
        if self._request and not self._is_answered:
            self._is_answered = True
            with log.guard("a reply"):
                end = actors.ending(self._request.id, error)
                cancelled = end.how == "cancelled"
                unsent = unsent or self.kind == "refuse"
                log.write(Reply(of=end.of, errors=end.errors, unsent=unsent, cancelled=cancelled))

    def answered(
        self, status: int, headers: Iterable[tuple[Any, Any]], *, unsent: bool = False
    ) -> None:
        """The status came."""
        if not (request := self._request) or self._is_answered:
            return
        self._is_answered = True
        unsent = unsent or self.kind == "unavailable"
        with log.guard("a reply"):
            hidden = self.kind in ("timeout", "reset", "gateway")
            log.write(Reply(of=request.id, status=status, unsent=unsent, hidden=hidden))
            if status == _SWITCHING_PROTOCOLS:
                upgraded = Connection(host=request.host, port=request.port, client=request.client)
                log.write(actors.stamp(upgraded))
            elif request.method not in _NO_RECEIPT and status < 400 and not unsent:
                self._successes.count += status < 300
                self._body = bytearray()
                found = {name.lower(): value for name, value in headers}
                self._encoding = found.get("content-encoding")
                self._is_replayed = "true" in map(found.get, _REPLAY_HEADERS)
                self._location = found.get("location") if status < 300 else None

    def feed(self, chunk: bytes) -> None:
        """Note a part of the reply's body that the program has read."""
        if self._body is not None:
            self._body += chunk[:MOST_BYTES]
            if len(self._body) >= MOST_BYTES:
                self.finish()

    def break_off(self) -> None:
        """The body could not be read to its end."""
        self._successes.count = self._successes_before
        self._is_broken = True

    def finish(self, unwrap: Callable[[bytes], bytes] | None = None, decoded: bool = False) -> None:
        """The program has read all that it will."""
        body, self._body = self._body, None
        if body is not None and self._request:
            with log.guard("a receipt"):
                content = unwrap(bytes(body)) if unwrap else bytes(body)
                if self._encoding and not decoded:
                    content = _decompress(content, self._encoding.lower())
                receipt = describe_reply(self._request, self._sent, self._location, content)
                receipt.replayed |= self._is_replayed
                receipt.broken = self._is_broken
                if receipt != Receipt(of=receipt.of):
                    log.write(receipt)

    def strike(self, errors: seam.Errors) -> float:
        """Raise the error that the fault asks for, or return how long to hold the reply."""
        if not self.fault:
            return 0
        try:
            return self.fault.strike(errors)
        finally:
            if self.kind != "slow":
                self._successes.count = self._successes_before


def _decompress(content: bytes, encoding: str) -> bytes:
    with suppress(Exception):  # a body that is cut short or damaged has no receipt
        if encoding in ("gzip", "x-gzip", "deflate"):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content, MOST_BYTES)
        # A client asks for one of these only if it has imported the means to read it.
        for name in _DECOMPRESSORS.get(encoding, ()):
            if module := sys.modules.get(name):
                return bytes(module.decompress(content))
    return content


_DECOMPRESSORS = {
    "br": ("brotli", "brotlicffi"),
    "zstd": ("compression.zstd", "backports.zstd", "zstandard"),
}


def in_memory(body: Any) -> bytes | None:
    """A request's body, or None if looking at it would use it up."""
    if body is None:
        return b""
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    if isinstance(body, bytes | bytearray | memoryview):
        return bytes(body)
    if type(body).__name__ == "BytesIO" and not body.closed:
        return bytes(body.getvalue()[body.tell() :])
    return None


def port_of(url: Any) -> int:
    """The port of a URL that urllib or httpx has parsed."""
    return int(url.port or (443 if url.scheme == "https" else 80))


def header_text(value: Any) -> str:
    """A header's name or value, which clients keep as bytes or as text."""
    return value.decode("latin-1") if isinstance(value, bytes) else str(value)


def seconds(timeout: Any) -> float | None:
    """A client's timeout, which may be a sentinel."""
    return float(timeout) if isinstance(timeout, int | float) else None


def unavailable_socket(status: int) -> Any:
    """A socket that sends nothing, and answers with this status."""
    import socket
    from http import HTTPStatus

    class Unavailable(socket.socket):
        def send(self, data: Any, *_: Any) -> int:
            return len(data)

        def sendall(self, data: Any, *_: Any) -> None:
            pass

        def sendmsg(self, buffers: Any, *_: Any) -> int:
            return sum(map(len, buffers))

    ours, service = socket.socketpair()
    service.send(
        b"HTTP/1.1 %d %b\r\nContent-Type: application/json\r\n"
        b"Connection: close\r\nContent-Length: %d\r\n\r\n%b"
        % (status, HTTPStatus(status).phrase.encode(), len(UNAVAILABLE), UNAVAILABLE)
    )
    unavailable = Unavailable(fileno=ours.detach())
    weakref.finalize(unavailable, service.close)
    return unavailable
