"""Programs on the standard library alone, which start quickly. Run one as `plain.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did.
"""

import json
import os
import random
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import Request, urlopen


def call(method, path, body=None, key=None):
    headers = {"Content-Type": "application/json"} | ({"Idempotency-Key": key} if key else {})
    data = None if body is None else json.dumps(body).encode()
    with urlopen(Request(sys.argv[2] + path, data, headers, method=method), timeout=1) as reply:
        return json.load(reply)


def post(path, key=None, **body):
    return call("POST", path, body, key)


def retried(function, *args, **kwargs):
    for _ in range(2):
        with suppress(OSError):
            return function(*args, **kwargs)
    return function(*args, **kwargs)


def is_refusal(error):
    return isinstance(error, HTTPError) and error.code == 503


# Retries


def bad_retry_on_another_line():
    try:
        post("/charge", ref="o-1", cents=500)
    except OSError:
        post("/charge", ref="o-1", cents=500, retry=True)


def bad_attempt_number_in_the_key():
    for attempt in range(3):
        with suppress(OSError):
            return post("/charge", f"o-1:{attempt}", ref="o-1", attempt=attempt)


def bad_random_token_in_the_body():
    retried(lambda: post("/charge", ref="o-1", nonce=os.urandom(5).hex(), sent=time.time_ns()))


def bad_webhook_with_no_receipt():
    retried(post, "/webhook", ref="o-1", event="shipped")


def bad_retry_of_a_gateway_timeout():
    try:
        post("/charge", ref="o-1")
    except HTTPError as error:
        if error.code < 500:
            raise
        post("/charge", ref="o-1")


def bad_new_key_once_the_retries_are_spent():
    try:
        retried(post, "/charge", "o-1", ref="o-1")
    except OSError:
        post("/charge", "o-1:again", ref="o-1")


def bad_whole_job_again_for_one_unkeyed_step():
    def job():
        post("/email", ref="o-1", text="We have your order")
        post("/charge", "o-1", ref="o-1")

    retried(job)


def bad_recursion(left=2):
    try:
        post("/charge", ref="o-1", left=left)
    except OSError:
        if not left:
            raise
        bad_recursion(left - 1)


def ok_retry_only_after_a_refusal():
    try:
        post("/charge", ref="o-1")
    except OSError as error:
        if not is_refusal(error):
            raise
        post("/charge", ref="o-1")


def ok_key_in_the_body():
    retried(post, "/webhook", ref="o-1", request_id=str(uuid.uuid4()))


def ok_put_and_patch():
    retried(call, "PUT", "/profiles/17", {"name": "Ada"})
    retried(call, "PATCH", "/accounts/17", {"plan": "pro"})


def ok_closing_twice():
    retried(post, "/issues/17/close")


def ok_service_refuses_a_second():
    with suppress(HTTPError):
        retried(post, "/users", ref="ada")


def ok_service_returns_the_first():
    retried(post, "/orders", ref="o-1")


def ok_service_says_already():
    retried(post, "/subscribers", ref="ada")


def ok_reads_over_post():
    def job():
        post("/oauth/token", grant_type="client_credentials")
        post("/search", q="flights")
        post("/graphql", query="query { viewer { id } }")
        post("/charge", "o-1", ref="o-1")

    retried(job)


def ok_log_line_for_each_attempt():
    def attempt():
        post("/logs", message="charging o-1")
        post("/charge", "o-1", ref="o-1")

    retried(attempt)


def ok_extra_call_at_random():
    retried(post, "/charge", "o-1", ref="o-1")
    for _ in range(random.randint(1, 2)):
        post("/notify", to="ops", ref=random.choice(["north", "south", "east", "west"]))


def ok_only_the_failed_are_sent_again():
    waiting = ["c-1", "c-2", "c-3"]
    for _ in range(3):
        for customer in list(waiting):
            try:
                post("/notify", ref=customer)
            except OSError as error:
                if is_refusal(error):
                    continue
            waiting.remove(customer)


# What a failure path adds


def ok_alert_that_names_the_order():
    try:
        post("/charge", ref="o-1")
    except OSError:
        post("/alerts", ref="o-1")


def ok_dead_letter_with_the_whole_payload():
    payload = {"ref": "o-1", "cents": 500, "currency": "usd"}
    try:
        post("/charge", **payload)
    except OSError:
        post("/dead-letter", **payload)


def ok_apology_on_the_same_route():
    try:
        post("/email", to="ada", ref="o-1", text="Your order has shipped")
    except OSError:
        post("/email", to="ops", ref="o-1", text="Please check whether Ada was told")


def ok_outbox_with_one_more_message():
    outbox = [{"to": "ada", "ref": "o-1", "text": "Your order is in hand"}]
    try:
        post("/charge", ref="o-1")
    except OSError:
        outbox.append({"to": "ops", "ref": "o-1", "text": "The charge needs a look"})
    for message in outbox:
        post("/email", **message)


def ok_page_after_each_failure():
    for _ in range(3):
        try:
            return post("/charge", "o-1", ref="o-1")
        except OSError:
            post("/pagerduty", summary="the charge failed")


def bad_fallback_with_other_field_names():
    try:
        post("/sms", ref="c-41", phone="+15550100", text="Your code is 1234")
    except OSError:
        post("/v2/messages", ref="c-41", msisdn="+15550100", body="Your code is 1234", route="eu")


def bad_paid_in_halves_after_a_timeout():
    try:
        post("/payouts", "june", ref="ada", cents=1000)
    except OSError:
        for half in "ab":
            post("/payouts", f"june:{half}", ref="ada", cents=500)


def bad_retry_inside_the_fallback():
    try:
        post("/sms", ref="c-41")
    except OSError as error:
        if not is_refusal(error):
            raise
        retried(post, "/backup/sms", ref="c-41")


def bad_next_candidate_after_a_timeout():
    for hotel in ("ritz", "savoy"):
        with suppress(OSError):
            return post("/rooms", ref="trip-1", hotel=hotel)


# Undos


def bad_no_finally():
    box = post("/sandboxes", ref="job-1")
    call("GET", "/status")
    call("DELETE", f"/sandboxes/{box['id']}")


def bad_refund_retried_with_no_key():
    charge = retried(post, "/charge", "o-1", ref="o-1")
    try:
        post("/shipments", ref="o-1")
    except OSError as error:
        if is_refusal(error):
            retried(post, f"/charge/{charge['id']}/refund")
        raise


def bad_two_layers_both_refund():
    charge = post("/charge", ref="o-1")

    def refunding(step):
        try:
            step()
        except OSError:
            post(f"/charge/{charge['id']}/refund")
            raise

    refunding(lambda: refunding(lambda: call("GET", "/status")))


def bad_saga_undoes_only_the_last_step():
    last = None
    try:
        for path in ("/cars", "/rooms", "/seats"):
            made = retried(post, path, f"trip-1{path}", ref="trip-1")
            last = f"{path}/{made['id']}"
    except OSError:
        if last:
            retried(post, f"{last}/cancel")
        raise


def _trip(*middle, undo="/seats/{}/cancel", alert=False):
    """Takes a seat, and gives only that back if a later step is turned down."""
    seat = post("/seats", "t-1:seat", ref="t-1")["id"]
    for path in middle:
        post(path.format(seat), f"t-1:{path}", ref="t-1")
    try:
        post("/visas", "t-1:visa", ref="t-1")
    except HTTPError as error:
        if error.code == 409:
            retried(post, undo.format(seat), ref="t-1")
            if alert:
                post("/alerts", text="The trip needs a person to look at it")
        raise


def bad_saga_never_undoes_a_room():
    _trip("/rooms")


def bad_saga_never_refunds():
    _trip("/charge")


def ok_saga_leaves_a_mail_and_a_check():
    _trip("/email", "/screenings")


def ok_saga_undoes_the_whole():
    _trip("/seats/{}/holds")


def ok_saga_cancels_by_its_own_name():
    _trip("/rooms", undo="/trips/cancel")


def ok_saga_hands_the_payment_to_a_person():
    _trip("/charge", alert=True)


def ok_saga_keeps_what_came_before():
    post("/charge", "t-1:fee", ref="fee")
    _trip()


def bad_old_key_after_an_undo():
    for _ in range(2):
        hold = post("/holds", "12C", ref="12C")
        try:
            return post("/charge", "o-1", ref="o-1")
        except OSError:
            call("DELETE", f"/holds/{hold['id']}")


def ok_finally():
    box = retried(post, "/sandboxes", "job-1", ref="job-1")
    try:
        call("GET", "/status")
    finally:
        retried(call, "DELETE", f"/sandboxes/{box['id']}")


def ok_saga():
    made = []
    try:
        for path in ("/cars", "/rooms", "/seats"):
            made.append(f"{path}/{retried(post, path, f'trip-1{path}', ref='trip-1')['id']}")
    except OSError:
        for each in reversed(made):
            retried(post, f"{each}/cancel")
        raise


def ok_saga_for_each_order():
    for order in ("o-1", "o-2"):
        hold = retried(post, "/holds", order, ref=order)
        try:
            retried(post, "/charge", order, ref=order)
        except OSError:
            retried(call, "DELETE", f"/holds/{hold['id']}")


def ok_undo_by_reference_then_again():
    try:
        post("/rooms", ref="trip-1")
    except OSError:
        post("/rooms/cancel", ref="trip-1")
        post("/rooms", ref="trip-1")


def ok_undo_with_an_unusual_verb():
    for attempt in range(2):
        seat = post("/seats", ref="12C")
        try:
            return post("/charge", "o-1", ref="o-1", attempt=attempt)
        except OSError:
            post("/seats/give-back", id=seat["id"])


def ok_look_up_and_delete_the_surplus():
    retried(post, "/rooms", ref="trip-1")
    for surplus in retried(call, "GET", "/rooms?ref=trip-1")["found"][1:]:
        retried(call, "DELETE", f"/rooms/{surplus}")


# Crashes


def bad_marked_done_after_sending():
    for customer in ("c-1", "c-2"):
        if not Path(f"{customer}.done").exists():
            post("/notify", ref=customer)
            Path(f"{customer}.done").touch()


def ok_marked_before_sending():
    if not Path("c-1.done").exists():
        Path("c-1.done").touch()
        post("/notify", ref="c-1")


def ok_key_saved_before_sending():
    if not Path("key").exists():
        Path("key").write_text(uuid.uuid4().hex)
    post("/charge", Path("key").read_text(), ref="o-1")


# Threads and processes


def hedged(key):
    from concurrent.futures import ThreadPoolExecutor, wait

    with ThreadPoolExecutor() as pool:
        first = pool.submit(post, "/charge", key, ref="o-1")
        if not wait([first], timeout=0.6).done:
            pool.submit(post, "/charge", key, ref="o-1")


def bad_hedge():
    hedged(None)


def ok_hedge():
    hedged("o-1")


def bad_timer_sends_it_too():
    from threading import Timer

    timer = Timer(0.7, post, ["/charge"], {"ref": "o-1"})
    timer.start()
    try:
        post("/charge", ref="o-1")
    finally:
        timer.cancel()
        timer.join()


def ok_workers_share_a_queue():
    from concurrent.futures import ThreadPoolExecutor

    waiting = ["c-1", "c-2", "c-3", "c-4"]

    def work():
        with suppress(IndexError):
            while customer := waiting.pop():
                retried(post, "/notify", customer, ref=customer)

    with ThreadPoolExecutor() as pool:
        pool.submit(work), pool.submit(work)


def send_one():
    post("/notify", ref="c-1")


def bad_child_is_started_again():
    import subprocess

    for _ in range(2):
        if not subprocess.call([sys.executable, __file__, "send_one", sys.argv[2]]):
            return


# Mail and RPC


def bad_mail():
    import smtplib

    def send():
        with smtplib.SMTP("127.0.0.1", int(os.environ["MAIL_PORT"]), timeout=1) as server:
            server.sendmail("a@example.com", "b@example.com", "Subject: Invoice\r\n\r\nPlease pay.")

    retried(send)


def invoice(**arguments):
    params = {"name": "create_invoice", "arguments": arguments}
    post("/rpc", jsonrpc="2.0", id=random.randrange(10**6), method="tools/list")
    post("/rpc", jsonrpc="2.0", id=random.randrange(10**6), method="tools/call", params=params)


def bad_rpc_tool():
    retried(invoice, ref="o-1")


def ok_rpc_tool():
    retried(invoice, ref="o-1", idempotency_key="o-1")


def bad_graphql_mutation():
    query = "mutation Open($ref: String) { createIssue(ref: $ref) { id } }"
    retried(post, "/graphql", query=query, variables={"ref": "disk-full"})


if __name__ == "__main__":
    globals()[sys.argv[1]]()
