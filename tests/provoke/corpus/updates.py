"""Programs that update a document or a file, or roll an order back. Run `updates.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did.
"""

import asyncio
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import httpx
from httpx import HTTPError, HTTPStatusError, TransportError
from tenacity import retry, retry_if_exception_type, stop_after_attempt

http = httpx.Client(base_url=sys.argv[2], timeout=1, verify=False)
thrice = retry(stop=stop_after_attempt(3), retry=retry_if_exception_type(HTTPError), reraise=True)


def send(method, path, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return http.request(method, path, json=body or None, headers=headers).raise_for_status().json()


def post(path, key=None, **body):
    return send("POST", path, key, **body)


def add_points(path):
    send("PUT", path, points=send("GET", path)["points"] + 10)


def bad_read_add_and_write():
    thrice(add_points)("/cards/7")


def bad_read_add_and_write_with_no_id():
    thrice(add_points)("/sheets/7")


def bad_read_append_and_write():
    thrice(lambda: send("PATCH", "/cards/7", lines=[*send("GET", "/cards/7")["lines"], "paid"]))()


def bad_added_again_when_a_later_step_fails():
    points = thrice(send)

    @thrice
    def reward():
        points("PUT", "/cards/7", points=points("GET", "/cards/7")["points"] + 10)
        post("/email", "reward-7", ref="7")

    reward()


def bad_new_url_in_each_attempt():
    thrice(lambda: send("PUT", f"/entries/{uuid.uuid4()}", cents=10))()


def bad_tasks_are_gathered_again():
    async def push(user):
        await asyncio.to_thread(post, "/push", ref=user)

    async def push_all():
        await asyncio.gather(push("ada"), push("bob"))

    thrice(lambda: asyncio.run(push_all()))()


def ok_sum_worked_out_once():
    points = thrice(send)("GET", "/cards/7")["points"] + 10
    thrice(send)("PUT", "/cards/7", points=points)


def ok_append_unless_it_is_there():
    @thrice
    def note():
        lines = send("GET", "/cards/7")["lines"]
        send("PUT", "/cards/7", lines=lines if "paid" in lines else [*lines, "paid"])

    note()


def ok_whole_document_written_back():
    thrice(lambda: send("PUT", "/sheets/7", **send("GET", "/sheets/7") | {"state": "closed"}))()


def ok_patch_with_the_version_just_read():
    @thrice
    def close():
        send("PATCH", "/sheets/7", state="closed", version=send("GET", "/sheets/7")["version"])

    close()


def ok_lease_is_renewed():
    @thrice
    def renew():
        send("GET", "/sheets/7")
        send("PUT", "/sheets/7", owner="worker-1", expires=time.time() + 3600)

    renew()


def ok_gauge_is_overwritten():
    readings = iter(range(20, 30))
    thrice(lambda: send("PUT", "/sheets/7", celsius=next(readings)))()


def ok_states_are_set_again_from_the_start():
    @thrice
    def work():
        for state in ("running", "done"):
            send("PUT", "/sheets/7", **send("GET", "/sheets/7") | {"state": state})

    work()


def bad_bytes_are_patched_on_again():
    thrice(lambda: http.patch("/files/7", content=b"chunk").raise_for_status())()


def bad_toggle():
    thrice(post)("/lamps/7/toggle")


def ok_create_or_else_update():
    try:
        thrice(post)("/users", ref="ada", plan="pro")
    except HTTPStatusError as error:
        if error.response.status_code == 409:
            thrice(send)("PUT", "/users/ada", ref="ada", plan="pro")


def ok_setting_and_then_a_purge():
    thrice(post)("/settings/theme", dark=True)
    thrice(post)("/cdn/purge", prefix="/")


def ok_event_keeps_its_id():
    thrice(post)("/webhook", id=f"evt_{uuid.uuid4().hex}", type="paid", ref="4")


def hold_a_seat():
    hold = thrice(post)("/holds", "hold-4", ref="4")["id"]
    return lambda: thrice(post)(f"/holds/{hold}/release")


def bad_seat_is_released_though_it_was_paid_for():
    release = hold_a_seat()
    try:
        post("/charge", "charge-4", ref="4")
    except HTTPError:
        release()


def ok_seat_is_released_only_after_a_refusal():
    release = hold_a_seat()
    try:
        post("/charge", "charge-4", ref="4")
    except HTTPStatusError as error:
        if error.response.status_code != 503:
            raise
        release()


def ok_doubtful_payment_goes_to_review():
    release = hold_a_seat()
    try:
        post("/charge", "charge-4", ref="4")
    except HTTPError:
        post("/review-queue", ref="4")
        release()


def ok_doubtful_payment_is_written_down():
    release = hold_a_seat()
    try:
        post("/charge", "charge-4", ref="4")
    except TransportError:
        Path("to-reconcile").write_text("charge-4")
        release()


# Undos that name no id


def ok_refund_by_order_then_again():
    try:
        post("/charge", ref="4")
    except TransportError:
        post("/charge/refund", "undo-4", ref="4")
        post("/charge", ref="4")


def bad_named_machine_is_kept():
    thrice(post)("/eu/machines", "web-1", ref="web-1")
    send("GET", "/status")
    thrice(delete)("/eu/machines/web-1")


# Declines


def on_a_decline(status, path, undo):
    charge = thrice(post)("/charge", "charge-4", ref="4")["id"]
    try:
        post(path, "step-4", ref="4")
    except HTTPStatusError as error:
        if error.response.status_code != status:
            raise
        undo(f"/charge/{charge}/refund")


def bad_deposit_refunded_with_no_key_after_a_declined_card():
    on_a_decline(402, "/payments", thrice(post))


def bad_refunded_with_no_key_when_sold_out():
    on_a_decline(409, "/seats", thrice(post))


def ok_refunded_under_a_key_when_sold_out():
    on_a_decline(409, "/seats", lambda path: thrice(post)(path, "refund-4"))


def bad_lock_kept_after_a_declined_card():
    lock = thrice(post)("/locks", "lock-4", ref="4")["id"]
    with suppress(TransportError):
        if http.post("/charge", json={"ref": "4"}).status_code == 402:
            return
    thrice(delete)(f"/locks/{lock}")


def delete(path):
    if (reply := http.delete(path)).is_server_error:
        reply.raise_for_status()


def ok_another_card_after_a_decline():
    for card in ("visa", "amex"):
        if http.post("/charge", json={"ref": "4", "card": card}).status_code != 402:
            return


def ok_conflict_means_that_it_is_there():
    thrice(post)("/charge", "charge-4", ref="4")
    if http.post("/users", json={"ref": "ada"}).status_code == 409:
        send("PATCH", "/accounts/17", plan="pro")


# Rows in local files


def append(name, row):
    with open(name, "a") as table:
        print(row, file=table)


def paying_out(name, row, *, first=lambda: None):
    @thrice
    def pay():
        first()
        append(name, row.format(**post("/payouts", "june", ref="ada")))
        post("/email", "june", ref="ada")

    pay()


def bad_row_appended_inside_the_retry():
    paying_out("payouts.csv", "ada,700,{id}")


def bad_row_appended_before_a_read():
    thrice(lambda: (append("stock.jsonl", '{"paper": -4}'), send("GET", "/status")))()
    thrice(post)("/email", "june", ref="ada")


def bad_row_appended_again_after_a_crash():
    if not Path("done").exists():
        append("payouts.csv", "ada,700")
        post("/payouts", "june", ref="ada")
        Path("done").touch()


def ok_row_for_each_start():
    append("payouts.csv", "ada,700")
    post("/payouts", "june", ref="ada")


def ok_file_is_named_as_a_log():
    paying_out("attempts.csv", "ada,700")


def ok_row_tells_of_a_try():
    paying_out("payouts.csv", "ada,started")


def ok_row_has_the_time():
    paying_out("payouts.csv", "ada,12:30")


def ok_file_is_read_as_a_set():
    Path("paid.csv").touch()
    paying_out("paid.csv", "ada", first=Path("paid.csv").read_text)


def ok_row_for_each_answer():
    for _ in range(3):
        reply = http.post("/payouts", json={"ref": "ada"})
        append("payouts.csv", f"ada,{reply.status_code}")
        if reply.status_code != 503:
            return


if __name__ == "__main__":
    globals()[sys.argv[1]]()
