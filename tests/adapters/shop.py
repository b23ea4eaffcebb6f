"""A loopback service that counts what it applies, and fails when it is told to."""

import json
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import specaudit


class Shop:
    """`faults[path]` lists what the next requests meet: a status, "drop", "504" or None."""

    def __init__(self):
        self.standing = {}  # by id: the path and body that made it
        self.faults = {}
        self.honours_keys = True
        self.url = None
        self._replies = {}
        self._made = 0
        self._lock = threading.Lock()

    @property
    def surplus(self):
        return sum(count - 1 for count in Counter(self.standing.values()).values())

    def answer(self, method, path, body, key):
        with self._lock:
            fault = self.faults[path].pop(0) if self.faults.get(path) else None
            if isinstance(fault, int):
                return fault, {"error": "no"}
            reply = self._apply(method, path, body, key if self.honours_keys else None)
        return (None if fault == "drop" else int(fault or 200)), reply

    def _apply(self, method, path, body, key):
        if method == "DELETE" or path.endswith("/cancel"):
            self.standing.pop(path.split("/")[2], None)
        if method != "POST" or path.endswith(("/cancel", "/search", "/completions", "/rate")):
            return {"state": "fine"}
        if key is None or key not in self._replies:
            self._made += 1
            self._replies[key] = {"id": f"ch_{self._made:08d}", "object": "charge"}
            self.standing[self._replies[key]["id"]] = path, body
        return self._replies[key]


@contextmanager
def serving():
    shop = Shop()

    class Handler(BaseHTTPRequestHandler):
        def handle_any(self):
            body = self.rfile.read(int(self.headers.get("content-length", 0)))
            path, key = self.path.partition("?")[0], self.headers.get("Idempotency-Key")
            status, reply = shop.answer(self.command, path, body, key)
            if status is not None:
                content = json.dumps(reply).encode()
                self.send_response(status)
                self.send_header("content-type", "application/json")
                self.send_header("content-length", str(len(content)))
                self.end_headers()
                self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = handle_any

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        shop.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.002,), daemon=True).start()
        try:
            yield shop
        finally:
            server.shutdown()


def audited(program, policy="", record="run.jsonl"):
    """Record a function, and audit the record with no word on its source."""
    with specaudit.record(record):
        program()
    return checked(policy, record)


def checked(policy="", record="run.jsonl"):
    Path("policy.toml").write_text(policy, encoding="utf-8")
    return specaudit.audit(record, config="policy.toml")
