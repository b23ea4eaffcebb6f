"""Three branches plan a late delivery, and two of them tell the customer.

    specaudit record -o run.jsonl -- examples/fork_notice.py          # told twice
    specaudit record -o fixed.jsonl -- examples/fork_notice.py --fixed  # told once
    specaudit check run.jsonl

It is a plain program but for the three lines that mark the fork, its branches and its winner.
The mail service is real HTTP on loopback, and sends one message for each Idempotency-Key.
"""

import json
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.request import Request, urlopen

import specaudit

ORDER = "order-1042"
NOTICE = {"customer": "c-77", "text": "Order 1042 will arrive on Friday."}
# For each plan: whether it makes the order late, and how well it scores.
PLANS = {"rebook": (True, 0.9), "wait": (True, 0.4), "courier": (False, 0.6)}


def choose_plan(url, fixed):
    with specaudit.fork(ORDER) as unit:

        def try_plan(name):
            with unit.branch(name):
                late, score = PLANS[name]
                if late and not fixed:
                    # This key is safe for the branch's own retries, and for nothing else.
                    notify(url, key=f"{ORDER}:{name}:delay")
                return score, name, late

        with ThreadPoolExecutor() as pool:
            _, best, late = max(pool.map(try_plan, PLANS))
        unit.keep(best)
    if late and fixed:
        notify(url, key=f"{ORDER}:delay")  # once, and only if the winner needs it
    return best


def notify(url, key):
    headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
    with urlopen(Request(url, json.dumps(NOTICE).encode(), headers), timeout=10) as reply:
        return json.load(reply)["id"]


class MailService(BaseHTTPRequestHandler):
    def do_POST(self):
        key, outbox = self.headers["Idempotency-Key"], self.server.outbox
        outbox.setdefault(key, json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"id": f"message-{list(outbox).index(key) + 1}"}).encode())

    def log_message(self, *_):
        pass


def main():
    with HTTPServer(("127.0.0.1", 0), MailService) as server:
        server.outbox = {}
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/messages"
        print(f"The plan that won: {choose_plan(url, fixed='--fixed' in sys.argv)}")
        server.shutdown()
    print(f"Messages that the customer received: {len(server.outbox)}")


if __name__ == "__main__":
    main()
