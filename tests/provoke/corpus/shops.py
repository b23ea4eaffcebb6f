"""Programs in the styles of everyday services and agents. Run one as `shops.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did.
"""

import hashlib
import json
import queue
import sqlite3
import sys
import threading
import time
import uuid
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, suppress
from pathlib import Path

import requests
from requests import RequestException

URL = sys.argv[2]
http = requests.Session()


def api(method, path, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    reply = http.request(method, URL + path, json=body or None, headers=headers, timeout=1)
    reply.raise_for_status()
    return reply.json()


def post(path, key=None, **body):
    return api("POST", path, key, **body)


def persist(function):
    for attempt in (1, 2, 3):
        try:
            return function()
        except RequestException:
            if attempt == 3:
                raise


def bad_adapter_retries_posts():
    from urllib3 import Retry

    retry = Retry(3, allowed_methods=["POST"], status_forcelist=[503])
    http.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    post("/transfers", ref="t-1", cents=900)


def ok_adapter_retries_only_refusals():
    from urllib3 import Retry

    retry = Retry(3, read=False, other=0, allowed_methods=["POST"], status_forcelist=[503])
    http.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
    post("/transfers", ref="t-1", cents=900)


def bad_key_hashes_the_time():
    def send():
        body = {"ref": "t-1", "at": time.time()}
        post("/transfers", hashlib.sha256(json.dumps(body).encode()).hexdigest(), **body)

    persist(send)


def bad_wallet_credit():
    persist(lambda: post("/wallets/41/credit", cents=100))


def bad_action_whose_answer_keeps_changing():
    persist(lambda: post("/wallets/41/reward", cents=100))


def ok_wallet_credit():
    persist(lambda: post("/wallets/41/credit", "bonus-41", cents=100))


def bad_second_gateway():
    try:
        post("/charge", "o-1", ref="o-1", amount=500, currency="usd", source="tok_visa")
    except RequestException:
        amount = {"value": 500, "currency": "USD"}
        post("/gateways/adyen/authorise", "o-1", ref="o-1", amount=amount, merchant="Shop")


def bad_second_mailer():
    try:
        post("/email", ref="o-1", to="ada@example.com", subject="Your receipt", text="Thank you")
    except RequestException:
        to = [{"to": [{"email": "ada@example.com"}]}]
        post("/sendgrid/mail/send", ref="o-1", personalizations=to, subject="Your receipt")


def bad_couriers_in_turn():
    for courier in ("dhl", "ups"):
        with suppress(RequestException):
            return post(f"/couriers/{courier}", ref="o-1", kilos=2)


def ok_couriers_in_turn():
    for courier in ("dhl", "ups"):
        try:
            return persist(lambda c=courier: post(f"/couriers/{c}", "o-1", ref="o-1", kilos=2))
        except requests.HTTPError as error:
            if error.response.status_code != 503:
                raise


def ok_tells_the_team_and_files_a_ticket():
    try:
        post("/transfers", ref="t-1", cents=900)
    except RequestException as error:
        post("/slack", channel="#payments", text=f"t-1 needs a look: {type(error).__name__}")
        post("/jira", ref="t-1", cents=900, summary="Check the transfer")


def ok_job_events():
    for attempt in (1, 2, 3):
        with suppress(RequestException):
            post("/job-events", job="sync-1", event="started", attempt=attempt)
        with suppress(RequestException):
            return post("/transfers", "t-1", ref="t-1")


def ok_conversion_inside_the_retry():
    def pay():
        cents = post("/fx/convert", amount=500, source="USD", target="EUR")["cents"]
        post("/transfers", "t-1", ref="t-1", cents=cents)

    persist(pay)


def ok_fraud_check_inside_the_retry():
    def pay():
        post("/fraud/assess", ref="t-1", cents=900)
        post("/transfers", "t-1", ref="t-1")

    persist(pay)


def ok_state_changes():
    persist(lambda: post("/parcels/17/ship", carrier="dhl"))
    persist(lambda: post("/issues/17/labels", labels=["shipped"]))
    persist(lambda: post("/groups/17/members", user="ada"))


def requeueing(key_of):
    jobs = queue.Queue()
    for name in ("ada", "bob", "eve"):
        jobs.put((name, 0))

    def work():
        while True:
            name, tries = jobs.get()
            try:
                post("/email", key_of(name), ref=name, text=f"Hello {name}")
            except RequestException:
                if tries < 2:
                    jobs.put((name, tries + 1))
            jobs.task_done()

    for _ in range(2):
        threading.Thread(target=work, daemon=True).start()
    jobs.join()


def bad_requeue():
    requeueing(lambda name: None)


def ok_requeue():
    requeueing(lambda name: f"hello:{name}")


def outbox(key_of):
    db = sqlite3.connect("outbox.db")
    db.execute("create table if not exists mail (id primary key, sent default 0)")
    db.execute("insert or ignore into mail (id) values ('m-1'), ('m-2')")
    for (id,) in db.execute("select id from mail where not sent").fetchall():
        post("/email", key_of(id), ref=id)
        db.execute("update mail set sent = 1 where id = ?", [id])
        db.commit()


def bad_outbox():
    outbox(lambda id: None)


def ok_outbox():
    outbox(lambda id: id)


def bad_cursor_saved_at_the_end():
    cursor = Path("cursor")
    for number in range(int(cursor.read_text()) if cursor.exists() else 0, 3):
        post("/invoices", ref=f"i-{number}")
    cursor.write_text("3")


def bad_polling_inside_the_retry():
    def export():
        post("/exports", ref="june")
        api("GET", "/status")

    persist(export)


def ok_polling_outside_the_retry():
    post("/exports", ref="june")
    persist(lambda: api("GET", "/status"))


def bad_failed_lookup_means_absent():
    try:
        post("/invoices", ref="i-1")
    except RequestException:
        found = []
        with suppress(RequestException):
            found = api("GET", "/invoices?ref=i-1")["found"]
        if not found:
            post("/invoices", ref="i-1")


def bad_one_key_for_two_payouts():
    for seller, cents in (("ada", 500), ("bob", 700)):
        persist(lambda s=seller, c=cents: post("/payouts", "june", ref=s, cents=c))


def bad_shuffled_batch_with_keys_by_position():
    sellers = ["ada", "bob", "eve"]
    for _ in range(2):
        with suppress(RequestException):
            for position, seller in enumerate(sellers):
                post("/payouts", f"june:{position}", ref=seller)
            return
        sellers.reverse()


def bad_lock_kept_on_one_path():
    lock = persist(lambda: post("/locks", "deploy", ref="prod"))
    try:
        post("/deploy", "v7", ref="v7")
    except requests.HTTPError:
        sys.exit("refused")
    except RequestException:
        pass
    api("DELETE", f"/locks/{lock['id']}")


def ok_exit_stack():
    with ExitStack() as undo:
        for path in ("/stock", "/slots"):
            made = persist(lambda p=path: post(p, "o-1", ref="o-1"))
            undo.callback(persist, lambda p=path, m=made: post(f"{p}/{m['id']}/unreserve"))
        persist(lambda: post("/charge", "o-1", ref="o-1"))
        undo.pop_all()


def ok_restock_and_another_warehouse():
    for warehouse in ("north", "south"):
        item = post("/stock", f"o-1:{warehouse}", ref="o-1", warehouse=warehouse)
        try:
            return api("GET", "/status")
        except RequestException:
            persist(lambda i=item: post(f"/stock/{i['id']}/restock"))


def bad_refund_under_a_fresh_key():
    charge = post("/charge", "o-1", ref="o-1")
    try:
        api("GET", "/status")
    except RequestException:
        persist(lambda: post(f"/charge/{charge['id']}/refund", uuid.uuid4().hex))


def ok_refund_under_one_key():
    charge = post("/charge", "o-1", ref="o-1")
    try:
        api("GET", "/status")
    except RequestException:
        persist(lambda: post(f"/charge/{charge['id']}/refund", f"refund:{charge['id']}"))


def first_of_two(release_losers):
    won = threading.Event()

    def book(path, wait):
        return None if won.wait(wait) else (path, post(path, ref="trip-1"))

    with ThreadPoolExecutor() as pool:
        plans = [pool.submit(book, "/flights", 0), pool.submit(book, "/trains", 0.5)]
        kept = next(as_completed(plans))
        won.set()
    for plan in plans:
        if release_losers and plan is not kept and plan.result():
            path, made = plan.result()
            persist(lambda p=path, m=made: api("DELETE", f"{p}/{m['id']}"))


def bad_first_of_two_threads():
    first_of_two(False)


def ok_first_of_two_threads():
    first_of_two(True)


def bad_deadline_on_a_future():
    pool = ThreadPoolExecutor()
    for _ in range(2):
        with suppress(TimeoutError):
            return pool.submit(post, "/transfers", ref="t-1").result(timeout=0.6)


def bad_check_then_act_in_two_threads():
    told = set()

    def tell(wait):
        time.sleep(wait)
        if "ada" not in told:
            post("/notify", ref="ada")
            told.add("ada")

    with ThreadPoolExecutor() as pool:
        list(pool.map(tell, (0, 0.5)))


def ok_equal_payouts_under_a_key_each():
    def pay(name):
        persist(lambda: post("/payouts", name, cents=500))

    with ThreadPoolExecutor() as pool:
        list(pool.map(pay, ["ada", "bob"]))


def ok_threads_share_a_download():
    def work(name, wait):
        time.sleep(wait)
        api("GET", f"/quote/{name}")
        if not Path("tmp/rates.json").exists():
            Path("tmp/rates.json").write_text("{}")
        return Path("tmp/rates.json").read_text()

    Path("tmp").mkdir(exist_ok=True)
    with ThreadPoolExecutor() as pool:
        list(pool.map(work, "ab", (0, 0.3)))
    Path("tmp/rates.json").unlink()
    post("/deploy", ref="v1")


def agent(key_of):
    """A hand-written tool loop."""
    messages, tools = [], [{"function": {"name": "refund"}}]
    while True:
        reply = persist(lambda: post("/v1/chat/completions", messages=messages, tools=tools))
        calls = reply["choices"][0]["message"].get("tool_calls")
        if not calls:
            return
        given = json.loads(calls[0]["function"]["arguments"])
        try:
            post("/refunds", key_of(given), ref=given["order"], reason=given["reason"])
            messages.append({"role": "tool", "content": "refunded"})
        except RequestException as error:
            messages.append({"role": "tool", "content": f"Error: {error}"})


def bad_agent_keys_by_all_arguments():
    agent(lambda given: hashlib.sha256(repr(given).encode()).hexdigest())


def ok_agent_keys_by_order():
    agent(lambda given: given["order"])


def bad_upload():
    files = {"file": ("june.csv", b"a,b\n1,2\n")}
    persist(lambda: http.post(f"{URL}/uploads", files=files, timeout=1).raise_for_status())


def ok_put_under_a_chosen_name():
    name = uuid.uuid4()
    persist(lambda: api("PUT", f"/documents/{name}", title="June"))


def bad_put_under_a_fresh_name():
    persist(lambda: api("PUT", "/documents/june/" + str(uuid.uuid4()), title="June"))


if __name__ == "__main__":
    globals()[sys.argv[1]]()
