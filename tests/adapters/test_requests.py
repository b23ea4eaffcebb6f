"""Plain programs with real clients, audited with no policy, against what the service applied."""

import asyncio
import hashlib
import io
import json
import queue
import re
import socket
import subprocess
import sys
import threading
import time
import uuid
from collections import UserList
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import httpx
import pytest
import requests
import responses
import tenacity
import urllib3

import specaudit
from tests.adapters.shop import audited, checked
from tests.adapters.support import errors, rules

FAULTY = {}
HEALTHY = []
ORDER = {"order": "o1", "cents": 500}
RETRYING = tenacity.retry(stop=tenacity.stop_after_attempt(3))


def faulty(rule, cause):
    return lambda program: FAULTY.setdefault(program.__name__, (program, rule, cause))[0]


def healthy(program):
    HEALTHY.append(program)
    return program


def post(shop, path="/charges", body=ORDER, key=None):
    headers = {"Idempotency-Key": key} if key else {}
    reply = requests.post(shop.url + path, json=body, headers=headers, timeout=5)
    reply.raise_for_status()
    return reply.json()


def get(shop, path="/status"):
    requests.get(shop.url + path, timeout=5).raise_for_status()


def failing_once():
    faults = [ValueError()]

    def step():
        if faults:
            raise faults.pop()

    return step


@faulty("duplicate-effect", "requests sent it again by itself")
def client_that_retries_a_lost_reply(shop):
    shop.faults["/charges"] = ["drop"]
    with requests.Session() as http:
        retry = urllib3.Retry(3, allowed_methods=None)
        http.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        http.post(shop.url + "/charges", json=ORDER)


@faulty("repeated-effect", "the code that had made the call raised")
def helper_that_hides_an_error_after_the_call(shop):
    step = failing_once()

    def job():
        post(shop)
        step()

    def succeeds():
        try:
            job()
        except ValueError:
            return False
        return True

    assert succeeds() or succeeds()


@faulty("repeated-effect", "the code that had made the call raised")
def loop_until_a_job_reports_no_error(shop):
    step, outcomes = failing_once(), []
    while "done" not in outcomes:
        try:
            outcomes.append((lambda: post(shop) and step())() or "done")
        except ValueError as error:
            outcomes.append(str(error))


@faulty("repeated-effect", "the code that had made the call raised")
def loop_whose_handler_counts_its_tries(shop):
    confirm, tries, is_done = failing_once(), 0, False
    while not is_done and tries < 3:
        try:
            post(shop)
            is_done = confirm() is None
        except ValueError:
            tries += 1


@faulty("repeated-effect", "the code that had made the call raised")
def loop_whose_handler_keeps_the_error(shop):
    confirm, errors = failing_once(), []
    for _ in range(3):
        try:
            post(shop)
            if confirm() is None:
                return
        except ValueError as error:
            errors.append(error)


@faulty("repeated-effect", "the code that had made the call raised")
def job_that_leaves_its_queue_only_when_it_is_done(shop):
    confirm, jobs = failing_once(), [ORDER, {"order": "o2"}]
    while jobs:
        try:
            post(shop, body=jobs[0])
            confirm()
            jobs.pop(0)
        except ValueError:
            time.sleep(0)


@faulty("duplicate-effect", "a retry loop made it again")
def retry_loop_with_a_block_around_its_try(shop):
    confirm, state = failing_once(), SimpleNamespace(is_done=False)
    while not state.is_done:
        with threading.Lock():
            try:
                post(shop)
                confirm()
                state.is_done = True
            except ValueError:
                pass


@faulty("duplicate-effect", "a retry loop made it again")
def loop_that_ends_unless_its_handler_kept_an_error(shop):
    confirm = failing_once()
    for _attempt in range(3):
        with suppress(OSError):
            get(shop)
        error = None
        try:
            try:
                post(shop)
                confirm()
            finally:
                time.sleep(0)
        except ValueError as caught:
            error = caught
        if error is None:
            break


@healthy
def polling_in_a_loop_that_goes_on_to_a_try(shop):
    polls = []
    while True:
        polls.append(post(shop, "/beats"))
        if len(polls) < 3:
            continue
        try:
            return get(shop)
        except OSError:
            pass


@healthy
def loop_whose_flag_is_set_again_with_no_error(shop):
    has_more, rounds = True, iter([True, False])
    while has_more:
        try:
            post(shop, "/beats")
            has_more = False
            if next(rounds):
                has_more = True
        except OSError:
            pass


@healthy
def worker_that_beats_before_each_job_and_counts_bad_ones(shop):
    jobs, failures = [0, 1], 0
    while True:
        if not jobs:
            break
        try:
            post(shop, "/beats")
            1 / jobs.pop(0)
        except ZeroDivisionError:
            failures += 1


@healthy
def equal_calls_on_one_line_of_a_try(shop):
    rounds = 0
    while rounds < 2:
        try:
            assert post(shop, "/beats") != post(shop, "/beats")
            rounds += 1
        except OSError:
            pass


@healthy
def heartbeat_whose_wait_ends_in_a_timeout(shop):
    stops = queue.Queue()
    while True:
        try:
            stops.get(timeout=0.001)
            break
        except queue.Empty:
            pass
        if post(shop, "/beats")["id"].endswith("3"):
            stops.put(None)


@healthy
def equal_calls_in_turn_that_a_library_calls_back(shop):
    async def beat():
        post(shop, "/beats")

    async def main():
        for _ in range(2):
            await asyncio.create_task(beat())

    rounds = 0
    while rounds < 1:
        try:
            asyncio.run(main())
            rounds += 1
        except OSError:
            pass


@healthy
def loop_that_advances_a_list_of_its_own_class(shop):
    jobs = UserList("ab")
    while jobs:
        try:
            post(shop, "/beats")
            jobs.pop()
        except OSError:
            pass


@healthy
def polling_that_counts_errors_and_meets_none(shop):
    errors, polls = 0, []
    while len(polls) < 3 and errors < 3:
        try:
            [post(shop, "/beats") for _ in range(2)]
            polls.append(None)
        except ValueError:
            errors += 1


@healthy
def batch_that_counts_its_errors(shop):
    work, errors = failing_once(), 0
    for _ in range(3):
        try:
            post(shop, "/beats")
            work()
        except ValueError:
            errors += 1


@healthy
def batch_that_gives_up_after_too_many_errors(shop):
    work, errors = failing_once(), []
    for _ in range(3):
        try:
            post(shop, "/beats")
            work()
        except ValueError as error:
            errors.append(error)
        if len(errors) > 2:
            break


@healthy
def beat_after_the_try_of_a_worker(shop):
    bad = 0
    for row in ("1", "x", "3"):
        try:
            post(shop, body={"row": row})
            int(row)
        except ValueError:
            bad += 1
        if post(shop, "/beats") is None:
            break


@healthy
def worker_that_beats_while_its_queue_is_empty(shop):
    jobs, idle = queue.Queue(), 0
    while idle < 3:
        try:
            post(shop, "/beats")
            jobs.get_nowait()
            break
        except queue.Empty:
            idle += 1


@healthy
def count_of_pages_that_is_reset_for_each_index(shop):
    for _ in range(2):
        pages = 0
        while pages < 1:
            try:
                post(shop, "/beats")
                pages += 1
            except OSError:
                pass


@healthy
def queue_that_gains_a_job_as_it_loses_one(shop):
    jobs = [1]
    while jobs:
        try:
            post(shop, "/beats")
            jobs.extend({2} - {jobs[0]})
            jobs.pop(0)
        except OSError:
            pass


@healthy
def buffer_that_is_emptied_after_each_poll(shop):
    buffer, rounds = [], iter([False, True])
    while True:
        try:
            reply = post(shop, "/beats")
            buffer.append(reply)
        except OSError:
            pass
        buffer.clear()
        if next(rounds):
            break


@healthy
def equal_calls_from_map_in_a_try(shop):
    rounds = 0
    while rounds < 1:
        try:
            list(map(post, [shop, shop]))
            rounds += 1
        except OSError:
            pass


@healthy
def list_of_errors_that_a_helper_adds_warnings_to(shop):
    errors, rounds = [], iter([False, True])

    def warn():
        errors.append("slow")

    while True:
        try:
            post(shop, "/beats")
            warn()
            if next(rounds):
                break
        except OSError as error:
            errors.append(error)


@healthy
def polling_inside_a_retry_loop_with_no_counter(shop):
    def wait():
        for _ in range(2):
            post(shop, "/beats")
            time.sleep(0)

    rounds = iter([True, True, False])
    while True:
        try:
            wait()
            while next(rounds):
                post(shop, "/beats")
                time.sleep(0)
            return
        except OSError:
            pass


@healthy
def count_of_tries_that_is_reset_for_each_item(shop):
    shop.faults["/beats"] = [429]
    for _ in range(2):
        tries, reply = 0, None
        while not reply and tries < 3:
            try:
                reply = post(shop, "/beats")
            except requests.HTTPError:
                tries += 1


@healthy
def function_that_raises_only_after_its_equal_calls(shop):
    def poll():
        for _ in range(2):
            post(shop, "/beats")
        raise TimeoutError

    try:
        poll()
    except TimeoutError:
        get(shop)


@healthy
def retry_loop_for_each_item_of_a_batch(shop):
    shop.faults["/sms"] = ["503"]
    for name in ("Ann", "Bo"):
        for _ in range(3):
            with suppress(requests.HTTPError):
                post(shop, "/sms", {"text": f"Good morning, {name}"})
                break


@healthy
def retry_loop_for_each_job_of_a_worker(shop):
    shop.faults["/sms"], names = ["503"], ["Ann", "Bo"]
    while names:
        name = names.pop()
        for _ in range(3):
            with suppress(requests.HTTPError):
                post(shop, "/sms", {"text": f"Good morning, {name}"})
                break


@healthy
def error_in_other_work_between_two_calls(shop):
    for _ in range(2):
        post(shop)
        with suppress(ZeroDivisionError):
            (lambda: get(shop) or 1 / 0)()


@faulty("duplicate-effect", "a retry by tenacity")
def fresh_key_inside_the_retry(shop):
    shop.faults["/charges"] = ["504"]
    RETRYING(lambda: post(shop, key=str(uuid.uuid4())))()


@faulty("duplicate-effect", "a retry by tenacity")
def retry_of_the_code_after_a_success(shop):
    confirm = failing_once()
    RETRYING(lambda: (post(shop), confirm()))()


@faulty("duplicate-effect", "a retry loop made it again")
def hand_written_loop_after_a_success(shop):
    confirm = failing_once()
    for _attempt in range(3):
        try:
            post(shop)
            confirm()
            break
        except ValueError:
            continue


@faulty("duplicate-effect", "a retry loop made it again")
def loop_that_a_flag_ends(shop):
    confirm, tries, is_done = failing_once(), 0, False
    while tries < 3 and not is_done:
        try:
            post(shop)
            confirm()
            is_done = True
        except ValueError:
            tries += 1


@faulty("duplicate-effect", "a retry loop made it again")
def job_that_is_put_back_in_its_queue(shop):
    confirm, jobs = failing_once(), [ORDER]
    while jobs:
        job = jobs.pop()
        try:
            post(shop, body=job)
            confirm()
        except ValueError:
            jobs.append(job)


@faulty("duplicate-effect", "while handling ConnectionError")
def sent_again_from_the_handler(shop):
    shop.faults["/charges"] = ["drop"]
    try:
        post(shop)
    except requests.ConnectionError:
        post(shop)


@faulty("repeated-effect", "while handling ValueError")
def fallback_that_starts_over(shop):
    try:
        post(shop)
        failing_once()()
    except ValueError:
        post(shop)


@faulty("repeated-effect", "the same code ran again after GET")
def batch_that_starts_over(shop):
    shop.faults["/status"] = [503]
    is_done = False
    while not is_done:
        with suppress(requests.HTTPError):
            post(shop)
            is_done = get(shop) is None


@faulty("repeated-effect", "the same code ran again after POST")
def batch_that_is_sent_again_because_one_was_refused(shop):
    shop.faults["/charges"] = [None, 503]
    for batch in ("abc", "ab"):
        for order in batch:
            with suppress(requests.HTTPError):
                post(shop, body={"order": order})


@faulty("duplicate-effect", "one key, two receipts")
def service_that_ignores_the_key(shop):
    shop.honours_keys, confirm = False, failing_once()
    RETRYING(lambda: (post(shop, key="o1"), confirm()))()


@faulty("duplicate-effect", "another thread")
def two_threads(shop):
    threads = [threading.Thread(target=post, args=(shop,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()


@faulty("duplicate-effect", "another task")
def two_tasks_under_different_keys(shop):
    async def send(http, key, wait):
        await asyncio.sleep(wait)
        await http.post(shop.url + "/charges", json=ORDER, headers={"Idempotency-Key": key})

    async def main():
        async with httpx.AsyncClient(verify=False) as http:
            await asyncio.gather(send(http, "a", 0), send(http, "b", 0.05))

    asyncio.run(main())


@pytest.mark.parametrize("name", FAULTY)
def test_a_surplus_request_is_one_finding_that_names_its_cause(name, shop):
    program, rule, cause = FAULTY[name]
    result = audited(lambda: program(shop))
    assert shop.surplus == 1
    assert rules(result) == {rule: 1}
    assert cause in result.findings[0].message
    assert result.findings[0].effect == "POST 127.0.0.1/charges"


@pytest.mark.parametrize("name", FAULTY)
def test_the_drafted_policy_line_clears_the_finding(name, shop):
    (finding,) = audited(lambda: FAULTY[name][0](shop)).findings
    setting, table = re.search(r"write (.+?) under (\[.+?\])", finding.fix).groups()
    assert rules(checked(f"{table}\n{setting}")) == {}


@healthy
def stable_key_outside_the_retry(shop):
    shop.faults["/charges"] = ["drop", "504"]
    RETRYING(lambda: post(shop, key="o1"))()


@healthy
def retry_after_refusals(shop):
    shop.faults["/charges"] = [429, 503]
    RETRYING(lambda: post(shop))()


@healthy
def batch_that_goes_on_after_a_lost_reply(shop):
    shop.faults["/mails"] = [None, "drop"]
    for _ in range(4):
        with suppress(requests.ConnectionError):
            post(shop, "/mails", {"customer": str(uuid.uuid4()), "text": "see you soon"})


@healthy
def retried_batch_that_skips_what_is_done(shop):
    shop.faults["/mails"] = [None, 503]
    pending = ["ann", "bo", "cy"]

    @RETRYING
    def send_all():
        while pending:
            post(shop, "/mails", {"to": pending[0], "text": f"see you soon, {pending[0]}"})
            pending.pop(0)

    send_all()


@healthy
def heartbeat_that_loses_a_reply(shop):
    shop.faults["/beats"] = [None, None, "drop", None, 503]
    for _ in range(7):
        try:
            post(shop, "/beats")
        except requests.RequestException:
            continue


@healthy
def heartbeat_that_loses_its_first_replies(shop):
    shop.faults["/beats"] = ["drop", "drop"]
    for _ in range(4):
        with suppress(requests.RequestException):
            post(shop, "/beats")


@healthy
def parallel_uploads_of_streams(shop):
    def upload(name):
        requests.post(shop.url + "/rate", data=io.BytesIO(name), timeout=5)

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(upload, [b"a", b"b"]))


@healthy
def equal_calls_through_a_retrying_helper(shop):
    def send():
        for _attempt in range(3):
            try:
                return post(shop, "/beats")
            except requests.HTTPError:
                pass
        return None

    shop.faults["/beats"] = [None, 429]
    for _ in range(3):
        send()


@healthy
def polling_around_a_read_that_is_not_there_yet(shop):
    shop.faults["/status"] = [404, 404]
    for _ in range(3):
        post(shop, "/beats")
        with suppress(requests.HTTPError):
            get(shop)


@healthy
def equal_calls_handed_to_a_thread_in_turn(shop):
    async def main():
        for _ in range(3):
            await asyncio.wait_for(asyncio.to_thread(post, shop, "/beats"), 5)

    asyncio.run(main())


@healthy
def reads_and_model_calls_from_many_threads(shop):
    def work(_):
        get(shop, "/items?page=1")
        post(shop, "/items/search", {"q": "tea"})
        post(shop, "/v1/chat/completions", {"model": "m", "messages": []})
        post(shop, "/graphql", {"query": "query items { id }"})

    with ThreadPoolExecutor(3) as pool:
        list(pool.map(work, range(3)))


@healthy
def retried_put_and_delete(shop):
    shop.faults["/items/17"] = ["drop", None, "drop"]
    for method in ("PUT", "DELETE"):
        RETRYING(requests.request)(method, shop.url + "/items/17", json=ORDER, timeout=5)


@healthy
def retry_that_first_undoes_its_hold(shop):
    confirm = failing_once()

    @RETRYING
    def book():
        hold = post(shop, "/holds")["id"]
        try:
            confirm()
        except ValueError:
            requests.delete(f"{shop.url}/holds/{hold}", timeout=5)
            raise

    book()
    assert len(shop.standing) == 1


@healthy
def server_that_is_asked_for_the_same_twice(shop):
    class App(BaseHTTPRequestHandler):
        def do_GET(self):
            post(shop, "/views")
            self.send_response(204)
            self.end_headers()

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), App) as app:
        threading.Thread(target=app.serve_forever, args=(0.002,), daemon=True).start()
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(requests.get, [f"http://127.0.0.1:{app.server_port}"] * 2))
        app.shutdown()


@pytest.mark.parametrize("program", HEALTHY)
def test_a_healthy_program_passes_with_no_blind_spot(program, shop):
    result = audited(lambda: program(shop))
    assert rules(result) == {}
    assert result.summary.blind_spots == []


def test_a_retry_in_other_words_may_be_a_duplicate(shop):
    drafts, confirm = iter(["Your refund is coming.", "We have refunded you."]), failing_once()
    send = RETRYING(lambda: (post(shop, "/mails", {"to": "jo", "text": next(drafts)}), confirm()))
    (finding,) = audited(send).findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "in other words" in finding.message


class Wallet:
    """A document behind GET and PUT or PATCH. `faults` are the statuses of its next writes."""

    def __init__(self, method, *faults):
        self.method, self.faults = method, list(faults)
        self.stored = {"balance": 100, "version": 1, "state": "open"}
        self.http = httpx.Client(
            transport=httpx.MockTransport(self.answer), base_url="http://w.test"
        )

    def answer(self, request):
        status = self.faults.pop(0) if self.faults and request.method != "GET" else 200
        if request.method != "GET" and status != 409:
            self.stored |= json.loads(request.content) | {"version": self.stored["version"] + 1}
        return httpx.Response(status, json=self.stored)

    def change(self, field="balance", by=lambda old: old + 25):
        read = self.http.get("/wallets/31").json()
        body = (read if self.method == "PUT" else {}) | {field: by(read[field])}
        self.http.request(self.method, "/wallets/31", json=body).raise_for_status()


def by_hand(step):
    for _ in range(3):
        with suppress(httpx.HTTPError):
            step()
            break


def in_a_handler(step):
    try:
        step()
    except httpx.HTTPError:
        step()


def as_a_node(step):
    from langgraph.graph import StateGraph
    from langgraph.types import RetryPolicy

    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(dict).add_node("top_up", lambda _: step(), retry_policy=retry)
    graph.set_entry_point("top_up").compile().invoke({})


RETRIES = [lambda step: RETRYING(step)(), by_hand, in_a_handler, as_a_node]


@pytest.mark.parametrize("retry", RETRIES)
@pytest.mark.parametrize("method", ["PUT", "PATCH"])
def test_a_retry_that_builds_on_its_own_update_may_be_a_duplicate(method, retry):
    wallet = Wallet(method, 504)
    (finding,) = audited(lambda: retry(wallet.change)).findings
    assert wallet.stored["balance"] == 150
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "read what the first may have written" in finding.message
    assert finding.fix.startswith("read the value and work out the new one once")
    table = f'[effects."{finding.effect}"]\n'
    assert rules(checked(table + 'class = "irreversible"')) == {"duplicate-effect": 1}
    assert rules(checked(table + 'class = "idempotent"\nkeyless = true')) == {}


def test_an_update_that_is_applied_once_or_is_meant_again_passes():
    def closed(wallet):
        by_hand(lambda: wallet.change("state", lambda _: "closed"))

    def each_in_turn(wallet):
        for _ in range(2):
            with suppress(httpx.HTTPError):
                wallet.change()

    def each_with_a_retry(wallet):
        for _ in range(2):
            by_hand(wallet.change)

    for name, fault, program, balance in [
        ("refused", 409, lambda wallet: by_hand(wallet.change), 125),
        ("closed", 504, closed, 100),
        ("in turn", 504, each_in_turn, 150),
        ("with a retry", 409, each_with_a_retry, 150),
    ]:
        wallet = Wallet("PUT", fault)
        result = audited(partial(program, wallet), record=f"{name}.jsonl")
        assert (rules(result), wallet.stored["balance"]) == ({}, balance), name


@pytest.mark.parametrize(
    ("path", "bodies", "is_found"),
    [
        ("/issues/17", [{"state": "closed", "labels": ["done"]}], False),
        ("/orders/17/status", [{"value": "packed"}], False),
        ("/stock/17", [{"delta": -1}], True),
        ("/stock/17", [{"name": "pen"}, {"$inc": {"left": -1}}], True),
        ("/tickets/17", [{"ticket": {"comment": {"body": "on its way"}}}], True),
        ("/lists/17", [[{"op": "add", "path": "/items/-", "value": 1}]], True),
        ("/blocks/17/children", [{"children": [{"text": "hello"}]}], True),
    ],
)
def test_a_patch_may_be_sent_again_if_it_only_sets_fields(path, bodies, is_found, shop):
    def send():
        for body in bodies:
            shop.faults[path] = ["drop"]
            RETRYING(requests.patch)(shop.url + path, json=body, timeout=5)

    assert list(rules(audited(send))) == ["duplicate-effect"] * is_found


@pytest.mark.parametrize(
    ("path", "gives_new_ids", "is_found"),
    [
        ("/vectors/upsert", False, False),
        ("/shipments/17/labels", False, True),
        ("/tickets/17/close", False, False),
        ("/vectors/upsert", True, True),
        ("/orders/17/confirm", False, True),
    ],
)
def test_a_post_may_be_sent_again_if_its_verb_surely_sets_a_state(path, gives_new_ids, is_found):
    def answer(_):
        return httpx.Response(200, json={"id": uuid.uuid4().hex} if gives_new_ids else {})

    http, confirm = httpx.Client(transport=httpx.MockTransport(answer)), failing_once()
    result = audited(RETRYING(lambda: http.post(f"http://a.test{path}", json=ORDER) and confirm()))
    assert list(rules(result)) == ["duplicate-effect"] * is_found
    assert ("seems only to set values" in str(result.summary.blind_spots)) != is_found


def test_a_losers_patch_is_found_though_it_only_sets_fields(shop):
    def race():
        with specaudit.fork("triage") as unit:
            for name in ("open", "closed"):
                with unit.branch(name):
                    requests.patch(f"{shop.url}/issues/17", json={"state": name}, timeout=5)
            unit.keep("open")

    assert "orphaned-effect" in rules(audited(race))


def test_a_failure_that_is_marked_through_the_same_helper_passes():
    wallet = Wallet("PATCH", 504)

    def pack():
        try:
            wallet.change("state", lambda _: "packed")
        except httpx.HTTPError:
            wallet.change("state", lambda _: "review")

    assert rules(audited(pack)) == {}


def test_a_nodes_next_try_may_start_with_an_earlier_update_again():
    wallet = Wallet("PATCH", 200, 504)

    def step():
        wallet.change("state", lambda _: "packing")
        wallet.change("state", lambda _: "packed")

    assert rules(audited(lambda: as_a_node(step))) == {}


@pytest.mark.parametrize(
    ("path", "second", "faults", "found"),
    [
        ("/charges", {"order": "o2", "cents": 700}, [], {"key-collision": 1}),
        ("/charges", {"order": "o2", "cents": 700}, [None, 422], {"key-collision": 1}),
        ("/charges", {**ORDER, "cents": 700}, [400], {}),
        ("/charges", {**ORDER, "attempt": 2}, [], {}),
        ("/charges", ORDER, [], {}),
        ("/v2/enqueue", {**ORDER, "event_action": "resolve"}, [], {}),
    ],
)
def test_another_request_under_a_key_that_is_taken(path, second, faults, found, shop):
    def send():
        for body in (ORDER, second):
            with suppress(requests.HTTPError):
                post(shop, path, body, key="customer-7")

    shop.faults[path] = list(faults)
    assert rules(audited(send)) == found
    assert len(shop.standing) == 1


def test_another_uuid_under_one_key_is_another_request_unless_it_is_a_retrys(shop):
    confirm = failing_once()

    def charge():
        post(shop, body={"order": str(uuid.uuid4())}, key="customer-7")

    assert rules(audited(lambda: [charge(), charge()], "", "a.jsonl")) == {"key-collision": 1}
    assert rules(audited(RETRYING(lambda: charge() or confirm()), "", "b.jsonl")) == {}


def test_one_key_for_two_requests_passes_where_the_service_applied_both(shop):
    shop.honours_keys = False
    assert rules(audited(lambda: [post(shop, body={"order": n}, key="k") for n in "ab"])) == {}


def test_a_loop_over_providers_that_goes_on_after_a_lost_reply(shop):
    def until_one_answers():
        for provider in ("acme", "zeta"):
            try:
                return post(shop, f"/{provider}/messages")
            except OSError:
                continue
        return None

    def to_each():
        for provider in ("acme", "zeta"):
            with suppress(OSError):
                post(shop, f"/{provider}/messages")

    for program, fault, found in [
        (until_one_answers, "drop", {"duplicate-effect": 1}),
        (until_one_answers, 503, {}),
        (to_each, "drop", {}),
    ]:
        shop.faults["/acme/messages"] = [fault]
        assert rules(audited(program, "", f"{program.__name__}{fault}.jsonl")) == found


def test_a_retry_that_says_which_attempt_it_is_may_be_a_duplicate(shop):
    def in_a_loop():
        for attempt in range(3):
            try:
                return post(shop, body={**ORDER, "attempt": attempt, "nonce": f"n{attempt}"})
            except OSError:
                continue
        return None

    def in_a_handler():
        try:
            post(shop)
        except OSError:
            post(shop, body={**ORDER, "is_retry": True})

    for program in (in_a_loop, in_a_handler):
        shop.faults["/charges"] = ["drop"]
        (finding,) = audited(program, "", f"{program.__name__}.jsonl").findings
        assert (finding.rule, finding.certain) == ("duplicate-effect", False)


def test_a_model_that_asks_again_in_other_words_after_a_lost_reply(shop):
    def agent(orders):
        shop.faults["/refunds"] = ["drop"]
        for order, reason in zip(orders, ["it came broken", "damaged in transit"], strict=True):
            post(shop, "/v1/chat/completions", {"model": "m", "messages": []})
            with suppress(requests.ConnectionError):
                post(shop, "/refunds", {"order": order, "reason": reason})

    (finding,) = audited(lambda: agent(["o1", "o1"]), "", "a.jsonl").findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "the model asked again in other words" in finding.message
    assert rules(audited(lambda: agent([str(uuid.uuid4()) for _ in "ab"]), "", "b.jsonl")) == {}


@pytest.mark.parametrize(
    ("route", "policy", "found"),
    [
        ("/backup/sms", "", {"duplicate-effect": 1}),
        ("/alerts", "", {}),
        (
            "/pager",
            '[effects."* */sms"]\n[effects."* */pager"]\nsame_as = "* */sms"',
            {"duplicate-effect": 1},
        ),
    ],
)
def test_a_fallback_to_another_route_after_a_lost_reply(route, policy, found, shop):
    def send():
        try:
            post(shop, "/sms")
        except requests.ConnectionError:
            post(shop, route)

    shop.faults["/sms"] = ["drop"]
    assert rules(audited(send, policy)) == found


def test_a_mock_that_always_gives_one_id_hides_no_duplicate():
    confirm = failing_once()

    def program():
        with responses.RequestsMock() as mock:
            mock.post("https://pay.test/charges", json={"id": "ch_00000001"})
            url = "https://pay.test/charges"
            RETRYING(lambda: (requests.post(url, json=ORDER, timeout=5).json(), confirm()))()

    assert rules(audited(program)) == {"duplicate-effect": 1}


def test_repeatable_allows_parallel_calls_but_not_a_retry(shop):
    policy = '[effects."POST */charges"]\nrepeatable = true'
    assert rules(audited(lambda: two_threads(shop), policy, "a.jsonl")) == {}
    retried = audited(lambda: client_that_retries_a_lost_reply(shop), policy, "b.jsonl")
    assert rules(retried) == {"duplicate-effect": 1}


def test_a_table_for_every_name_leaves_reads_alone(shop):
    shop.faults["/status"] = ["drop"]
    result = audited(RETRYING(lambda: get(shop)), '[effects."*"]\nclass = "irreversible"')
    assert rules(result) == {}


def speculate(shop, act, clean_up=lambda made: None):
    with specaudit.fork("plan") as unit:
        made = {}
        for name in "AB":
            with unit.branch(name):
                made[name] = act(name)
        unit.keep("B")
        clean_up(made["A"])


def test_a_speculated_request_is_judged_by_its_keys(shop):
    scoped = audited(lambda: speculate(shop, lambda n: post(shop, key=f"plan:{n}")), "", "a.jsonl")
    assert rules(scoped) == {"duplicate-effect": 1, "branch-scoped-key": 2}
    shared = audited(lambda: speculate(shop, lambda _: post(shop, key="plan")), "", "b.jsonl")
    assert rules(shared) == {}


def test_a_losers_request_is_an_orphan_with_a_drafted_policy_line(shop):
    result = audited(lambda: speculate(shop, lambda name: post(shop, "/rate", {"hotel": name})))
    assert rules(result) == {"irreversible-effect": 2, "orphaned-effect": 1}
    assert all(
        'class = "pure" under [effects."POST 127.0.0.1/rate"]' in f.fix for f in result.findings
    )


@pytest.mark.parametrize(
    ("method", "path"), [("DELETE", "/holds/{}"), ("POST", "/holds/{}/cancel")]
)
def test_a_request_that_names_what_a_call_returned_undoes_it(method, path, shop):
    def hold(name):
        return post(shop, "/holds", {"room": name}, key=f"plan:room-{ord(name)}")["id"]

    def release(made):
        requests.request(method, shop.url + path.format(made), timeout=5)

    assert rules(audited(lambda: speculate(shop, hold, release))) == {}
    assert len(shop.standing) == 1


DECLARED_UNDO = """
[effects."POST */holds"]
class = "compensable"
keyless = true
compensator = "DELETE */holds/*"
[effects."DELETE */holds/*"]
class = "idempotent"
keyless = true
"""


@pytest.mark.parametrize("policy", ["", DECLARED_UNDO])
def test_a_loser_that_releases_its_hold_needs_no_key(policy, shop):
    def hold(name):
        return post(shop, "/holds", {"room": name})["id"]

    def release(made):
        requests.delete(f"{shop.url}/holds/{made}", timeout=5)

    assert rules(audited(lambda: speculate(shop, hold, release), policy)) == {}


def test_an_undo_of_something_else_leaves_the_orphan(shop):
    def hold(name):
        return post(shop, "/holds", {"room": name}, key=f"plan:room-{ord(name)}")["id"]

    def release(_):
        requests.delete(shop.url + "/holds/ch_99999999", timeout=5)

    assert rules(audited(lambda: speculate(shop, hold, release))) == {"orphaned-effect": 1}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "found"),
    [("", {}), ("os._exit(9)", {"duplicate-effect": 1}), ("1 / 0", {"duplicate-effect": 1})],
)
def test_the_same_command_again_repeats_only_a_run_that_failed(ending, found, shop):
    Path("job.py").write_text(
        "import os, urllib.request\n"
        f"urllib.request.urlopen('{shop.url}/charges', b'order=o1').read()\n{ending}\n"
    )
    for _ in range(2):
        command = [sys.executable, "-m", "specaudit", "record", "-o", "run.jsonl", "--", "job.py"]
        subprocess.run(command, capture_output=True, check=False)
    assert rules(checked()) == found


def test_a_blind_spot_says_who_did_what(shop):
    def program():
        post(shop)
        subprocess.run(["true"], check=True)
        socket.create_connection(("127.0.0.1", int(shop.url.rpartition(":")[2]))).close()

    started, opened = audited(program).summary.blind_spots
    assert re.search(r"test_requests.py:\d+ started true, which specaudit cannot see into", started)
    assert f"opened a connection to port {shop.url.rpartition(':')[2]} of 127.0.0.1" in opened


def test_a_program_that_did_nothing_is_no_pass():
    assert "nothing to audit" in errors(audited(lambda: time.sleep(0)))


def fresh_token_inside_the_retry(shop):
    tokens = iter(["Kq3xT", "w9ZpL"])
    RETRYING(lambda: post(shop, body={**ORDER, "ref": next(tokens)}))()


def retry_by_recursion(shop, nonce=0):
    with suppress(requests.ConnectionError):
        return post(shop, body={**ORDER, "nonce": nonce})
    return retry_by_recursion(shop, nonce + 1)


def signed(body):
    now = time.time()
    return {**body, "createdAt": now, "sig": hashlib.sha256(f"{body}{now}".encode()).hexdigest()}


def fresh_signature_in_a_loop_of_no_known_shape(shop):
    reply = None
    while not reply:
        with suppress(requests.ConnectionError):
            reply = post(shop, body=signed(ORDER))


def fresh_signature_after_an_alert(shop):
    try:
        post(shop, body=signed(ORDER))
    except requests.ConnectionError:
        post(shop, "/alerts", {"level": "warning"})
    post(shop, body=signed(ORDER))


@pytest.mark.parametrize(
    "program",
    [
        fresh_token_inside_the_retry,
        retry_by_recursion,
        fresh_signature_in_a_loop_of_no_known_shape,
        fresh_signature_after_an_alert,
    ],
)
def test_a_retry_of_an_unanswered_request_may_be_a_duplicate_though_it_differs(program, shop):
    shop.faults["/charges"] = ["drop"]
    (finding,) = audited(lambda: program(shop)).findings
    assert (finding.rule, "it got no answer" in finding.message) == ("duplicate-effect", True)


def test_a_freshly_signed_request_after_a_caught_error_is_a_hazard(shop):
    def program():
        confirm, tries, is_done = failing_once(), 0, False
        while not is_done:
            try:
                post(shop, body=signed(ORDER))
                is_done = confirm() is None
            except ValueError:
                tries += 1

    assert rules(audited(program)) == {"repeated-effect": 1}


@pytest.mark.parametrize("lost", range(4))
@pytest.mark.parametrize("body", [lambda _: {"host": "a"}, lambda number: {"order": number}])
def test_a_signed_heartbeat_or_batch_that_loses_a_reply_passes(body, lost, shop):
    def program():
        for number in range(4):
            with suppress(requests.ConnectionError):
                post(shop, "/beats", signed(body(number)))

    shop.faults["/beats"] = [None] * lost + ["drop"]
    assert rules(audited(program)) == {}
