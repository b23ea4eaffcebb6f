"""Programs that run infrastructure and back offices. Run one as `operations.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did.
"""

import asyncio
import json
import os
import sys
import time
import uuid
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path

import httpx
from httpx import HTTPError, HTTPStatusError, TransportError
from tenacity import Retrying, retry, retry_if_exception_type, stop_after_attempt

URL = sys.argv[2]
http = httpx.Client(base_url=URL, timeout=1, verify=False)
thrice = retry(stop=stop_after_attempt(3), retry=retry_if_exception_type(HTTPError), reraise=True)


def post(path, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return http.post(path, json=body, headers=headers).raise_for_status().json()


def find(path, ref):
    return http.get(path, params={"ref": ref}).raise_for_status().json()["found"]


@thrice
def delete(path):
    if (reply := http.delete(path)).status_code != 404:
        reply.raise_for_status()


def bad_other_region_after_a_timeout():
    try:
        post("/eu/machines", "web-1", ref="web-1", size="small", zone="eu-1")
    except TransportError:
        post("/us/machines", "web-1", ref="web-1", size="small", zone="us-2")


def ok_other_region_after_a_sweep():
    try:
        post("/eu/machines", ref="web-1", zone="eu-1")
    except HTTPError:
        for id in thrice(find)("/eu/machines", "web-1"):
            delete(f"/eu/machines/{id}")
        post("/us/machines", ref="web-1", zone="us-2")


def bad_bulk_then_one_by_one():
    try:
        post("/contacts/bulk", refs=["ada", "bob", "eve"])
    except HTTPError:
        for name in ("ada", "bob", "eve"):
            post("/contacts", ref=name)


def ok_bulk_then_only_the_missing():
    try:
        post("/contacts/bulk", refs=["ada", "bob", "eve"])
    except HTTPError:
        for name in ("ada", "bob", "eve"):
            if not find("/contacts", name):
                post("/contacts", ref=name)


def bad_key_of_the_process():
    if not Path("done").exists():
        post("/invoices", f"june:{os.getpid()}", ref="june")
        Path("done").touch()


def ok_resumes_by_asking():
    for name in ("june", "july"):
        if not find("/invoices", name):
            post("/invoices", ref=name)


def bad_checkpoint_between_two_effects():
    state = Path("state.json")
    if not state.exists():
        post("/charge", "o-1", ref="o-1")
        post("/email", ref="o-1", text="Thanks for your order")
        state.write_text(json.dumps({"done": True}))


def bad_retrying_block_with_a_new_order_number():
    for attempt in Retrying(stop=stop_after_attempt(3), reraise=True):
        with attempt:
            number = f"PO-{uuid.uuid4().hex[:6]}"
            post("/purchases", number, ref="paper", number=number, boxes=4)


def ok_stock_levels_inside_the_retry():
    @thrice
    def order():
        post("/inventory/levels", sku="paper")
        post("/purchases", "paper:june", ref="paper")

    order()


def ok_workflow_transition():
    thrice(post)("/cards/17/transition", to="done")


def ok_status_messages_around_the_work():
    def say(text):
        with suppress(HTTPError):
            post("/slack", channel="#deploys", text=text)

    say("Deploying v7")
    for attempt in range(3):
        try:
            post("/deploy", "v7", ref="v7")
            return say("Deployed v7")
        except HTTPError:
            say(f"Attempt {attempt + 1} failed")


def ok_hands_over_to_a_person():
    try:
        post("/payouts", ref="ada", cents=700)
    except TransportError:
        post("/ops/todo", ref="ada", cents=700, kind="payout")


def ok_circuit_breaker():
    failures = 0
    for name in ("ada", "bob", "eve", "kim"):
        if failures >= 2:
            return post("/alerts", text="the circuit is open")
        try:
            post("/email", ref=name)
        except HTTPError:
            failures += 1


def ok_two_equal_instalments():
    for number in range(2):
        thrice(post)("/charge", f"o-1:{number}", ref="o-1", cents=250)


def bad_nested_retries_with_the_key_between():
    @thrice
    def pay():
        thrice(post)("/charge", uuid.uuid4().hex, ref="o-1")

    pay()


@contextmanager
def machine(is_safe):
    made = thrice(post)("/eu/machines", "ci-7", ref="ci-7")
    try:
        yield made
    except Exception:
        if is_safe:
            delete(f"/eu/machines/{made['id']}")
        raise
    delete(f"/eu/machines/{made['id']}")


def bad_context_manager_without_cleanup():
    with machine(False):
        post("/builds", "b-1", ref="b-1")


def ok_context_manager():
    with machine(True):
        post("/builds", "b-1", ref="b-1")


def bad_cleanup_that_is_not_checked():
    made = thrice(post)("/eu/machines", "ci-7", ref="ci-7")
    with suppress(HTTPError):
        http.delete(f"/eu/machines/{made['id']}")


def bad_refund_then_charge_under_the_old_key():
    for _ in range(2):
        charge = thrice(post)("/charge", "o-1", ref="o-1")
        try:
            return post("/shipments", "o-1", ref="o-1")
        except HTTPStatusError:
            post(f"/charge/{charge['id']}/refund", "undo:o-1")


def ok_refund_then_charge_under_a_new_key():
    for generation in range(2):
        charge = thrice(post)("/charge", f"o-1:{generation}", ref="o-1")
        try:
            return thrice(post)("/shipments", "o-1", ref="o-1")
        except HTTPStatusError:
            thrice(post)(f"/charge/{charge['id']}/refund", f"undo:{charge['id']}")


@asynccontextmanager
async def sending():
    async with httpx.AsyncClient(base_url=URL, timeout=1, verify=False) as client:

        async def send(path, key=None, **body):
            headers = {"Idempotency-Key": key} if key else {}
            return (await client.post(path, json=body, headers=headers)).raise_for_status().json()

        yield send


def task_group(key_of):
    async def main():
        async with sending() as send:
            for _ in range(2):
                with suppress(ExceptionGroup):
                    async with asyncio.TaskGroup() as group:
                        for path in ("/rooms", "/cars"):
                            group.create_task(send(path, key_of(path), ref="trip-1"))
                    return

    asyncio.run(main())


def bad_task_group_again():
    task_group(lambda path: None)


def ok_task_group_again():
    task_group(lambda path: f"trip-1{path}")


def bad_wait_for_then_another_channel():
    async def main():
        async with sending() as send:
            try:
                await asyncio.wait_for(send("/sms", ref="c-41", code="1234"), 0.6)
            except TimeoutError:
                await send("/push", ref="c-41", code="1234", badge=1)

    asyncio.run(main())


def ok_wait_for_then_ask():
    async def main():
        async with sending() as send:
            try:
                await asyncio.wait_for(send("/sms", ref="c-41", code="1234"), 0.6)
            except TimeoutError:
                if not find("/sms", "c-41"):
                    await send("/push", ref="c-41", code="1234", badge=1)

    asyncio.run(main())


def ok_fastest_quote_wins():
    async def main():
        async with sending() as send:

            async def quote(path, wait):
                await asyncio.sleep(wait)
                await send(f"/quote{path}", ref="trip-1")
                return path

            quotes = [quote("/flights", 0), quote("/trains", 0.4)]
            await send(await next(asyncio.as_completed(quotes)), ref="trip-1")

    asyncio.run(main())


def bad_lease_runs_out():
    from threading import Thread

    claimed_at, done = [], []

    def work():
        while not done:
            if not claimed_at or time.monotonic() - claimed_at[-1] > 0.6:
                claimed_at.append(time.monotonic())
                with suppress(HTTPError):
                    post("/payouts", ref="ada")
                done.append(True)
            time.sleep(0.05)

    workers = [Thread(target=work), Thread(target=work)]
    for worker in workers:
        worker.start()
        time.sleep(0.1)
    for worker in workers:
        worker.join()


def ok_ticker_beside_the_work():
    from threading import Event, Thread

    done, started = Event(), Event()

    def tick():
        while not done.is_set():
            with suppress(HTTPError):
                post("/slack", text="Still deploying")
            started.set()
            done.wait(0.4)

    Thread(target=tick, daemon=True).start()
    started.wait()
    try:
        post("/deploy", ref="v7")
    finally:
        done.set()


def marked_race(undo_losers):
    from concurrent.futures import ThreadPoolExecutor, as_completed
    from threading import Event

    import specaudit

    won = Event()
    with specaudit.fork("trip") as unit:

        def plan(path, wait):
            with unit.branch(path):
                return path, None if won.wait(wait) else post(path, ref="trip-1")

        with ThreadPoolExecutor() as pool:
            plans = [pool.submit(plan, "/flights", 0), pool.submit(plan, "/trains", 0.5)]
            winner, _ = next(as_completed(plans)).result()
            won.set()
        unit.keep(winner)
        for path, made in (each.result() for each in plans):
            if undo_losers and made and path != winner:
                delete(f"{path}/{made['id']}")


def bad_marked_race():
    marked_race(False)


def ok_marked_race():
    marked_race(True)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
