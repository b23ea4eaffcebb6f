"""The corpus's service. Its ledger is the truth about what a run did.

Any POST that is no read, undo or note makes one thing, which stands until it is undone.
"""

import json
import socketserver
import threading
import uuid
from collections import Counter
from contextlib import contextmanager

from tests.provoke.apps import service

# Routes that make the same kind of thing. Any other route's kind is its first segment.
KINDS = service.KINDS | {
    "/v2/messages": "sms",
    "/flights": "booking",
    "/trains": "booking",
    "/legacy/payments": "charge",
    "/api/chat.postMessage": "message",
    "/gateways/adyen/authorise": "charge",
    "/sendgrid/mail/send": "email",
    "/couriers/dhl": "shipment",
    "/couriers/ups": "shipment",
    "/push": "sms",
    "/eu/machines": "machine",
    "/us/machines": "machine",
    "/contacts/bulk": "contacts",
}
# What a failure path may add as often as it likes.
NOTES = (
    "/alerts",
    "/logs",
    "/dead-letter",
    "/pagerduty",
    "/review-queue",
    "/heartbeat",
    "/audit",
    "/slack",
    "/jira",
    "/job-events",
    "/ops",
)
READS = ("/search", "/oauth/token", "/quote", "/receipts", "/price", "/status", "/cdn")
SETS = ("/close", "/ship", "/labels", "/transition", "/members")
UNDOES = ("cancel", "release", "refund", "void", "give-back", "restock", "unreserve")


class World(service.World):
    def __init__(self):
        super().__init__()
        self.document = {"version": 1, "points": 0, "lines": ["opened"], "state": "open"}

    def answer(self, method, path, fields, key):
        first, *rest = path.strip("/").split("/")
        if first in ("cards", "sheets"):
            return 200, self.edit(method, fields, has_id=first == "cards")
        if path == "/v1/chat/completions":
            return 200, service.complete(fields)
        if path == "/graphql":
            return self.graphql(fields)
        if path == "/rpc":
            return self.rpc(fields)
        if path == "/fx/convert":
            return 200, {"currency": "EUR", "cents": 460}
        if path == "/inventory/levels":
            return 200, {"levels": [{"warehouse": "north", "free": 3}]}
        if first == "files":
            self.standing[uuid.uuid4().hex] = ("chunk", None)
            return 200, {"length": len(self.standing)}
        if path == "/fraud/assess":
            return 200, {"id": uuid.uuid4().hex, "risk": "low"}
        if rest[-1:] in (["credit"], ["reward"]):
            own_id = {"id": "wallet_1"} if rest[-1] == "credit" else {}
            return 200, own_id | self.credit(rest[0], key)
        if path.startswith(READS):
            return 200, {"id": uuid.uuid4().hex, "price": 100, "access_token": "dummy"}
        if method == "GET":
            wanted = (KINDS.get(path, first), fields.get("ref"))
            found = [id for id, what in self.standing.items() if what == wanted]
            return 200, {"found": found, "tickets": found}
        if method in ("PUT", "PATCH") or first == "settings" or path.endswith(SETS):
            self.standing[path] = (first, None)
            return 200, {"ok": True}
        if method == "DELETE":
            named = (id for id, (_, ref) in self.standing.items() if rest[-1] in (id, ref))
            return (200, {}) if self.standing.pop(next(named, None), None) else (404, {})
        if rest and rest[-1] in UNDOES:
            return self.undo(first, rest, fields, key)
        return self.create(path, first, fields, key)

    def edit(self, method, fields, has_id):
        """One stored document. Each of its points and added lines counts as a thing made."""
        if method == "GET":
            return dict(self.document)
        self.document |= fields | {"version": self.document["version"] + 1}
        for number in range(self.document["points"] + len(self.document["lines"]) - 1):
            self.standing[f"edit {number}"] = ("edit", None)
        return {"id": "card_1"} if has_id else {"ok": True}

    def create(self, path, first, fields, key):
        if "refs" in fields:
            return 200, {
                "made": [self.create(path, first, {"ref": r}, None)[1] for r in fields["refs"]]
            }
        kind, ref = KINDS.get(path, first), fields.get("ref") or fields.get("metadata[ref]")
        key = (
            None
            if path in service.IGNORES_KEYS
            else key or fields.get("request_id", fields.get("id"))
        )
        if first in ("users", "orders", "subscribers") and (kind, ref) in self.standing.values():
            if first == "orders":
                return 200, {"id": next(i for i, w in self.standing.items() if w == (kind, ref))}
            return (409, {}) if first == "users" else (200, {"status": "already_subscribed"})
        if (path, key) in self.replies:
            return 200, self.replies[path, key]
        id = f"{first[:2]}_{uuid.uuid4().hex[:12]}"
        if not path.startswith(NOTES) and fields.get("to") != "ops":
            self.standing[id] = (kind, ref)
        reply = {"ok": True} if first in ("webhook", "subscribers", "api", "lamps") else {"id": id}
        if key:
            self.replies[path, key] = reply
        return 200, reply

    def undo(self, first, rest, fields, key):
        if (rest[-1], key) in self.replies:
            return 200, self.replies[rest[-1], key]
        by_ref = (id for id, w in self.standing.items() if w == (first, fields.get("ref")))
        target = rest[0] if rest[1:] else fields.get("id") or next(by_ref, None)
        was_there = self.standing.pop(target, None)
        if rest[-1] != "refund":
            return 200, {"ok": True}
        reply = {"id": f"re_{uuid.uuid4().hex[:12]}"}
        if not was_there:
            self.standing[reply["id"]] = ("surplus refund", None)
        if key:
            self.replies[rest[-1], key] = reply
        return 200, reply

    def credit(self, account, key):
        self.standing[key or uuid.uuid4().hex] = ("credit", account)
        balance = 100 * list(self.standing.values()).count(("credit", account))
        return {"balance": balance}

    def graphql(self, fields):
        if fields["query"].startswith("query"):
            return 200, {"data": {"viewer": {"id": uuid.uuid4().hex}}}
        given = fields["variables"]
        _, made = self.create("/issues", "issues", given, given.get("idempotencyKey"))
        return 200, {"data": {"createIssue": made}}

    def rpc(self, fields):
        made = {}
        if fields["method"] == "tools/call":
            given = fields["params"]["arguments"]
            _, made = self.create("/invoices", "invoices", given, given.get("idempotency_key"))
        result = {"content": [{"type": "text", "text": json.dumps(made)}]}
        return 200, {"jsonrpc": "2.0", "id": fields["id"], "result": result}


class Handler(service.Handler):
    do_PUT = do_PATCH = service.Handler.handle_any

    @property
    def world(self):
        return self.server.world

    def control(self, path, fields):
        if path == "/_reset":
            self.server.ledgers.append(self.server.ledger())
            self.server.world = World()
        return {}


class Mail(socketserver.StreamRequestHandler):
    def handle(self):
        self.wfile.write(b"220 ready\r\n")
        for line in self.rfile:
            if line.upper().startswith(b"DATA"):
                self.wfile.write(b"354 go on\r\n")
                if any(line == b".\r\n" for line in self.rfile):
                    self.server.web.world.standing[uuid.uuid4().hex] = ("mail", None)
            self.wfile.write(b"221 bye\r\n" if line.upper().startswith(b"QUIT") else b"250 ok\r\n")


class MailServer(socketserver.ThreadingTCPServer):
    daemon_threads = True
    handle_error = service.Server.handle_error


class Server(service.Server):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.world = World()
        self.ledgers = []  # of the runs so far, each taken at the reset that followed it

    def ledger(self):
        return Counter(self.world.standing.values())

    def saw_harm(self):
        """Whether any run left more standing than a clean one did."""
        _before_any_run, _two_starts, clean, *others = [*self.ledgers, self.ledger()]
        return any(ledger - clean for ledger in others)


@contextmanager
def serving():
    with Server() as web, MailServer(("127.0.0.1", 0), Mail) as mail:
        mail.web, web.mail_port = web, mail.server_address[1]
        for server in (web, mail):
            threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield web
        finally:
            web.shutdown()
            mail.shutdown()
