"""One attempt at a request, from its fact to its receipt. Every client's tap goes through this:

with LiveExchange(describe) as exchange:     # records the request, and any error
    status = exchange.turn_away()            # provoke may answer in the service's place
    response = made_up(status) if status else send()
exchange.answered(response.status, headers)  # records the reply
exchange.feed(chunk), exchange.finish()      # records the receipt, as the program reads
if exchange.is_held:
    sleep(exchange.strike())                 # provoke may lose the reply, or delay it
"""

import sys
import weakref
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import lru_cache
from io import BytesIO
from typing import Any, Self

from specaudit.recorder import actors, seam
from specaudit.recorder.facts import Connection, Receipt, Reply
from specaudit.recorder.log import log
from specaudit.recorder.messages import MOST_BYTES, Description, describe_reply

UNAVAILABLE = b'{"error": {"message": "Service Unavailable"}}'
_NO_RECEIPT = frozenset({"GET", "HEAD", "OPTIONS"})
_SWITCHING_PROTOCOLS = 101
_REPLAY_HEADERS = ("idempotent-replayed", "x-idempotent-replayed", "x-idempotent-replay")
# A client asks for one of these encodings only if it has imported the means to read it.
_DECOMPRESSORS = {
    "br": ("brotli", "brotlicffi"),
    "zstd": ("compression.zstd", "backports.zstd", "zstandard"),
}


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
    """Made just before the request is sent. No error of its own reaches the program.

    `errors` are the client's own for each fault. An error of the `unsent` kinds shows that nothing
    reached the service.
    """

    fault: seam.Fault | None = None
    is_held = False  # the tap must read the reply, and call `strike`, before it hands that over
    wants_body = False  # the reply's body is still to be shown to `feed`
    is_chunked = False  # what `feed` gets still has HTTP's chunk headers
    _is_waiting = False  # the request is recorded, and its outcome is not

    def __init__(
        self,
        describe: Callable[[], Description],
        errors: seam.Errors = seam.PLAIN_ERRORS,
        unsent: Any = (),
    ) -> None:
        self._errors, self._unsent = errors, unsent
        with log.guard("a request"):
            request, self._sent = describe()
            self._request = actors.stamp(request)
            self._successes = _successes(request.call) if request.call else _Successes()
            self._successes_before = self._successes.count
            request.call = request.call and f"{request.call}/{self._successes.count}"
            self._is_waiting = True
        if self._is_waiting:
            if fault := seam.offer(request):
                self.fault, self.is_held, request.fault = fault, not fault.comes_first, fault.kind
            log.write(request)

    @property
    def kind(self) -> seam.Kind | None:
        """The kind of its fault."""
        return self.fault.kind if self.fault else None

    def __enter__(self) -> Self:
        """Around the client's own work, whose errors are the request's outcome."""
        self._was_in_client = seam.in_client.get()
        seam.in_client.set(not (self._is_waiting and self._request.mocked))
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        seam.in_client.set(self._was_in_client)
        if error is not None:
            self.failed(error, unsent=isinstance(error, self._unsent))

    def turn_away(self) -> int | None:
        """Raise a refusal, or give the status to answer with in the service's place, if due."""
        if not self.fault or self.is_held:
            return None
        if self.fault.kind == "refuse":
            raise self._errors["refuse"]()
        return self.fault.status

    def failed(self, error: BaseException, *, unsent: bool = False) -> None:
        """No reply came. Only the first outcome counts."""
        if self._is_waiting:
            self._is_waiting = False
            with log.guard("a reply"):
                end = actors.ending(self._request.id, error)
                cancelled = end.how == "cancelled"
                unsent = unsent or self.kind == "refuse"
                log.write(Reply(of=end.of, errors=end.errors, unsent=unsent, cancelled=cancelled))

    def answered(
        self, status: int, headers: Iterable[tuple[str, str]], *, unsent: bool = False
    ) -> None:
        """The status came."""
        if not self._is_waiting:
            return
        self._is_waiting = False
        request, kind = self._request, self.kind
        unsent = unsent or kind == "unavailable"
        with log.guard("a reply"):
            hidden = kind in ("timeout", "reset", "gateway")
            log.write(Reply(of=request.id, status=status, unsent=unsent, hidden=hidden))
            if status == _SWITCHING_PROTOCOLS:
                upgraded = Connection(host=request.host, port=request.port, client=request.client)
                log.write(actors.stamp(upgraded))
            elif request.method not in _NO_RECEIPT and status < 400 and not unsent:
                self._successes.count += status < 300
                self._headers = {name.lower(): value for name, value in headers}
                if status >= 300:
                    self._headers.pop("location", None)  # it names nothing that was made
                self._body, self.wants_body = bytearray(), True

    def feed(self, chunk: bytes) -> None:
        """Note a part of the reply's body that the program has read."""
        if self.wants_body:
            self._body += chunk[:MOST_BYTES]
            if len(self._body) >= MOST_BYTES:
                self.finish()

    def break_off(self) -> None:
        """The body could not be read to its end."""
        self._successes.count = self._successes_before
        self.finish(broken=True)

    def finish(self, rest: bytes = b"", *, broken: bool = False) -> None:
        """The program has read all that it will."""
        if not self.wants_body:
            return
        self.wants_body, headers = False, self._headers
        with log.guard("a receipt"):
            body, self._body = bytes(self._body) + rest[:MOST_BYTES], bytearray()
            body = _unchunk(body) if self.is_chunked else body
            if encoding := headers.get("content-encoding"):
                body = _decompress(body, encoding.lower())
            receipt = describe_reply(self._request, self._sent, headers.get("location"), body)
            receipt.replayed |= "true" in map(headers.get, _REPLAY_HEADERS)
            receipt.broken = broken
            if receipt != Receipt(of=receipt.of):
                log.write(receipt)

    def strike(self) -> float:
        """Raise the error that the fault asks for, or return how long to hold the reply."""
        try:
            return self.fault.strike(self._errors) if self.fault else 0
        finally:
            if self.kind != "slow":
                self._successes.count = self._successes_before


def _unchunk(data: bytes) -> bytes:
    stream, chunks = BytesIO(data), []
    with suppress(ValueError):
        while size := int(stream.readline().partition(b";")[0], 16):
            chunks.append(stream.read(size))
            stream.readline()
    return b"".join(chunks)


def _decompress(content: bytes, encoding: str) -> bytes:
    with suppress(Exception):  # it may be damaged, or the client may have decompressed it already
        if encoding in ("gzip", "x-gzip", "deflate"):
            return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(content, MOST_BYTES)
        for name in _DECOMPRESSORS.get(encoding, ()):
            if module := sys.modules.get(name):
                return bytes(module.decompress(content))
    return content


def in_memory(body: Any) -> bytes | None:
    """A request's body, or None if looking at it would use it up."""
    if body is None:
        return b""
    if isinstance(body, (bytes, bytearray, memoryview)):
        return bytes(body)
    if isinstance(body, str):
        return body.encode(errors="surrogatepass")
    if type(body).__name__ == "BytesIO" and not body.closed:
        return bytes(body.getvalue()[body.tell() :])
    return None


def port_of(url: Any) -> int:
    """The port of a URL that urllib or httpx has parsed."""
    return int(url.port or (443 if url.scheme == "https" else 80))


def seconds(timeout: Any) -> float | None:
    """A client's timeout, which may be a sentinel."""
    return float(timeout) if isinstance(timeout, (int, float)) else None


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
