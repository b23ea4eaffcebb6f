"""Three branches plan a late delivery, and two of them tell the customer.

    python examples/delay_notice.py --naive naive.jsonl      # the customer is told twice
    python examples/delay_notice.py --guarded guarded.jsonl  # once
    specaudit check naive.jsonl

The mail service is real HTTP on loopback, and sends one message for each Idempotency-Key.
"""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, HTTPServer

from _options import choose

from specaudit import EffectSpec, JournalWriter, SpeculationGuard

UNIT = "order-1042"
NOTICE = {"customer": "c-77", "text": "Order 1042 will arrive on Friday."}
# For each plan: whether it makes the order late, and how well it scores.
PLANS = {"rebook": (True, 0.9), "wait": (True, 0.4), "courier": (False, 0.6)}


def plan(name, notify):
    late, score = PLANS[name]
    if late:
        notify()
    return score


def naive(path, post):
    """Each branch makes up a key that is safe for its own retries, and for nothing else."""
    with JournalWriter(path) as journal:
        journal.register("notify", "idempotent")
        journal.fork(UNIT, PLANS)

        def run(name):
            def notify():
                key = f"{UNIT}:{name}:delay"
                receipt = post(NOTICE, key)
                journal.effect("notify", intent="delay", key=key, receipt=receipt, branch=name)

            return plan(name, notify), name

        with ThreadPoolExecutor() as pool:
            _, best = max(pool.map(run, PLANS))
        journal.merge(UNIT, [best])
    return best


def guarded(path, post):
    """The guard queues the notice, and sends the winner's under the unit's key."""

    def run(branch):
        return plan(branch.name, lambda: branch.call("notify", "delay", NOTICE))

    with SpeculationGuard(path) as guard:
        notify = EffectSpec("notify", "idempotent", lambda r: post(r.args, r.key), receipt=str)
        guard.register_effect(notify)
        with guard.fork(UNIT, PLANS) as unit:
            best = max(unit.run(run), key=lambda branch: branch.result)
            guard.commit(best)
    return best.name


@contextmanager
def mail_service(outbox):
    """Serves until the block ends, and gives the function that posts to it."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            key = self.headers["Idempotency-Key"]
            outbox.setdefault(key, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()
            self.wfile.write(f"message-{list(outbox).index(key) + 1}".encode())

        def log_message(self, *_):
            pass

    def post(message, key):
        connection = HTTPConnection(*server.server_address, timeout=10)
        connection.request("POST", "/messages", json.dumps(message), {"Idempotency-Key": key})
        with connection.getresponse() as response:
            return response.read().decode()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield post
        server.shutdown()


def main():
    orchestrate, path = choose(__doc__, naive, guarded)
    outbox = {}
    with mail_service(outbox) as post:
        print(f"The plan that won: {orchestrate(path, post)}")
    print(f"Messages that the customer received: {len(outbox)}")
    for message in outbox.values():
        print(f"  to {message['customer']}: {message['text']}")


if __name__ == "__main__":
    main()
