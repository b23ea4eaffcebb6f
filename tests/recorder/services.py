"""Services on loopback that count what they receive, and a reader of what was recorded."""

import gzip
import json
import socketserver
import threading
import time
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import msgspec

from specaudit.recorder.facts import Fact, Gap


def facts(kind, path="run.jsonl"):
    """The facts of one kind, from a record that has no gap."""
    every = [msgspec.json.decode(line, type=Fact) for line in Path(path).read_bytes().splitlines()]
    assert [fact for fact in every if isinstance(fact, Gap)] == []
    return [fact for fact in every if isinstance(fact, kind)]


class Web(BaseHTTPRequestHandler):
    """Answers with a new id. The server's `script` says what to do instead, a request at a time."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        server = self.server
        server.received.append((self.command, self.path, self.headers, self.read_body()))
        step = server.script.pop(0) if server.script else None
        number = f"ch_{len(server.received)}"
        body = json.dumps({"ok": True, "id": number, "MessageId": number}).encode()
        if step == "silent":
            self.rfile.read()  # until the client hangs up
        if step in ("drop", "silent"):
            self.close_connection = True
            return
        self.send_response(step if isinstance(step, int) else 200)
        self.send_header("Content-Type", "application/json")
        if step == 307:
            self.send_header("Location", "/moved")
        if step == "gzip":
            self.send_header("Content-Encoding", "gzip")
            body = gzip.compress(body)
        if step in ("gzip", "stream"):
            self.send_header("Transfer-Encoding", "chunked")
            self.end_headers()
            for part in (body[:9], body[9:], b""):
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
                assert step == "gzip" or server.may_go_on.wait(10)
        else:
            self.send_header("Content-Length", str(len(body) * (step != 204)))
            self.end_headers()
            time.sleep(0.02 * (step in ("late", "cut")))
            self.wfile.write(body[:9] if step == "cut" else body * (step != 204))
            self.close_connection = step in ("cut", 204)

    do_GET = do_POST = do_PUT = do_DELETE = answer

    def read_body(self):
        if "Transfer-Encoding" not in self.headers:
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        body = b""
        while chunk := self.rfile.read(int(self.rfile.readline(), 16) + 2)[:-2]:
            body += chunk
        return body

    def log_message(self, *_):
        pass


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            verb = line[:4].upper()
            if verb == b"DATA":
                self.wfile.write(b"354 go on\r\n")
                self.server.received.append(b"".join(iter(self.rfile.readline, b".\r\n")))
                if self.server.script and self.server.script.pop(0) == "drop":
                    return
                self.wfile.write(b"250 Ok: queued as mail_%d\r\n" % len(self.server.received))
            else:
                replies = {
                    b"EHLO": b"250-hi\r\n250 AUTH PLAIN",
                    b"AUTH": b"235 ok",
                    b"QUIT": b"221 ",
                }
                self.wfile.write(replies.get(verb, b"250 ok") + b"\r\n")


@contextmanager
def serving(handler=Web):
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.received, server.script, server.may_go_on = [], [], threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.handle_error = lambda *_: None  # a client that hangs up
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
