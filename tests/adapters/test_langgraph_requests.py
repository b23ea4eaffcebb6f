"""Tools and nodes that send real requests: what the wire shows beats what the tool says."""

import asyncio
import queue
import subprocess
import threading
import uuid
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest
import requests
import stripe
import urllib3
from langchain_core.tools import tool
from langgraph.types import interrupt

from tests.adapters.agents import GO, RETRY, THREAD, World, agent, approval, before, chain
from tests.adapters.patterns import EMPTY, resumed
from tests.adapters.shop import audited, checked
from tests.adapters.support import rules
from tests.adapters.test_requests import get, post

IRREVERSIBLE = '[effects.charge]\nclass = "irreversible"\n'
KEYED = '[effects.charge]\nclass = "idempotent"\nkey = "{args.order}"\nreceipt = "{result.id}"\n'
CHARGE = ("charge", {"order": "o1"})


def charging(body):
    """A node that calls a tool named charge, which has this body."""
    charge = tool("charge", description="Charge.")(lambda order: body())
    return lambda _: (charge.invoke(CHARGE[1]), {})[1]


@pytest.mark.parametrize("policy", ["", IRREVERSIBLE, KEYED])
@pytest.mark.parametrize("key", [None, "o1"])
def test_stripes_fresh_key_fails_and_a_stable_one_passes(key, policy, shop, monkeypatch):
    monkeypatch.setattr(stripe, "enable_telemetry", False)
    client = stripe.StripeClient(
        "sk_test_x", base_addresses={"api": shop.url}, max_network_retries=0
    )
    options = {"idempotency_key": key} if key else {}
    node = charging(lambda: {"id": client.v1.charges.create({"amount": 5}, options).id})
    shop.faults["/v1/charges"] = ["drop"]
    found = rules(audited(lambda: chain(node, retry=RETRY).invoke(EMPTY, THREAD), policy))
    assert found.get("duplicate-effect", 0) == shop.surplus == (0 if key else 1)
    assert bool(found) == (key is None)


@pytest.mark.parametrize("policy", ["", IRREVERSIBLE, IRREVERSIBLE + 'receipt = "{result.id}"'])
def test_a_client_that_retries_inside_a_tool(policy, shop):
    shop.faults["/charges"] = ["drop"]
    with requests.Session() as http:
        retry = urllib3.Retry(3, allowed_methods=None)
        http.mount("http://", requests.adapters.HTTPAdapter(max_retries=retry))
        node = charging(lambda: http.post(shop.url + "/charges", json={"order": "o1"}).json())
        result = audited(lambda: chain(node).invoke(EMPTY, THREAD), policy)
    assert (shop.surplus, rules(result)) == (1, {"duplicate-effect": 1})
    assert "sent it again by itself" in result.findings[0].message
    assert "tool charge" in result.findings[0].primary.origin


@pytest.mark.parametrize(
    ("policy", "count"), [("", 2), ('[effects.n0]\nclass = "irreversible"\nnode = true', 1)]
)
def test_a_node_that_sends_by_itself_and_is_resumed(policy, count, shop):
    def checkout(_):
        get(shop), post(shop), post(shop, "/ship")
        return approval()

    result = audited(lambda: resumed(chain(checkout)), policy)
    assert (shop.surplus, rules(result)) == (2, {"duplicate-effect": count})
    assert "a resume ran n0 again" in result.findings[0].message


@pytest.mark.parametrize("policy", ["", IRREVERSIBLE])
@pytest.mark.parametrize(("fault", "surplus"), [("drop", 1), (429, 0)])
def test_a_tool_that_turns_its_failure_into_text(fault, surplus, policy, shop):
    @tool
    def charge(order: str) -> str:
        """Charge."""
        try:
            return post(shop)["id"]
        except requests.RequestException:
            return "That did not work."

    world, shop.faults["/charges"] = World(), [fault]
    world.tools = [charge]
    result = audited(lambda: agent(world, [CHARGE], [CHARGE]).invoke(GO, THREAD), policy)
    assert shop.surplus == surplus
    assert rules(result) == ({"duplicate-effect": 1} if surplus else {})


@pytest.mark.parametrize("policy", ["", IRREVERSIBLE, IRREVERSIBLE + 'interrupts = "before"'])
@pytest.mark.parametrize("asks_first", [True, False])
def test_the_wire_shows_whether_a_tool_asked_before_it_paid(asks_first, policy, shop):
    def pay():
        get(shop)
        steps = [lambda: interrupt("pay?"), lambda: post(shop)]
        return [step() for step in (steps if asks_first else steps[::-1])]

    result = audited(lambda: resumed(chain(charging(pay))), policy)
    assert shop.surplus == (0 if asks_first else 1)
    assert rules(result) == ({} if asks_first else {"duplicate-effect": 1})


@pytest.mark.parametrize("policy", ["", IRREVERSIBLE])
def test_a_tool_that_finds_its_work_done_repeats_nothing(policy, shop):
    def program():
        graph = chain(charging(lambda: shop.standing or post(shop)), approval)
        graph.invoke(EMPTY, THREAD)
        graph.invoke(None, before(graph, "n0"))

    found = rules(audited(program, policy))
    # With no class, the request is all there is, and only the abandoned timeline made it.
    assert found == ({} if policy else {"orphaned-effect": 1})


def test_a_tool_of_two_requests_is_one_duplicate_and_only_if_one_is_sent_twice(shop):
    def once():
        if not shop.standing:
            post(shop, "/customers")
        post(shop)

    def twice():
        post(shop, "/customers", key="c1"), post(shop, key=str(uuid.uuid4()))
        interrupt("ok?")

    shop.faults["/charges"] = [429]
    graph = chain(charging(once), retry=RETRY)
    assert rules(audited(lambda: graph.invoke(EMPTY, THREAD), IRREVERSIBLE, "a.jsonl")) == {}
    result = audited(lambda: resumed(chain(charging(twice))), IRREVERSIBLE, "b.jsonl")
    assert rules(result) == {"duplicate-effect": 1}


@pytest.mark.parametrize(("key", "found"), [(None, {"unsafe-resume": 1}), ("o1", {})])
def test_a_request_before_an_interrupt_needs_a_key_even_if_nobody_resumes(key, found, shop):
    graph = chain(lambda _: (post(shop, key=key), approval())[1])
    assert rules(audited(lambda: graph.invoke(EMPTY, THREAD))) == found


def test_a_pure_tool_may_read_by_post_and_the_report_says_so(shop):
    graph = chain(lambda state: charging(lambda: post(shop, "/rate"))(state) | approval())
    result = audited(lambda: resumed(graph), '[effects.charge]\nclass = "pure"')
    assert rules(result) == {}
    assert "charge sent POST 127.0.0.1/rate" in result.summary.blind_spots[0]


def test_a_tool_with_no_class_that_only_reads_is_no_effect(shop):
    graph = chain(lambda state: charging(lambda: get(shop))(state) | approval())
    assert rules(audited(lambda: resumed(graph))) == {}
    assert rules(checked(IRREVERSIBLE)) == {"duplicate-effect": 1}


def test_a_tool_that_also_acts_out_of_sight_is_taken_at_its_word(shop):
    def pay():
        subprocess.run(["true"], check=True)
        interrupt("pay?")
        post(shop)

    result = audited(lambda: resumed(chain(charging(pay))), IRREVERSIBLE)
    assert rules(result) == {"duplicate-effect": 1}
    assert result.summary.blind_spots == ["charge started true, which specaudit cannot see into"]


def test_a_tool_whose_side_request_is_refused_has_still_succeeded(shop):
    def pay():
        post(shop)
        with suppress(requests.HTTPError):
            post(shop, "/audit")

    shop.faults["/audit"] = [404]
    graph = chain(charging(pay), charging(pay))
    assert rules(audited(lambda: graph.invoke(EMPTY, THREAD), IRREVERSIBLE)) == {}


def test_a_request_from_a_thread_of_no_node_is_a_blind_spot(shop):
    asked = threading.Event()

    def program():
        worker = threading.Thread(target=lambda: asked.wait(5) and post(shop))
        worker.start()
        chain(lambda _: asked.set() or worker.join()).invoke(EMPTY, THREAD)

    (blind_spot,) = audited(program).summary.blind_spots
    assert "which node, if any, sent POST 127.0.0.1/charges" in blind_spot


def test_a_graph_that_called_nothing_passes():
    result = audited(lambda: chain(lambda _: {}).invoke(EMPTY, THREAD))
    assert (result.verdict, result.summary.blind_spots) == ("pass", [])


@contextmanager
def worker(work):
    """A queue, and a thread outside any graph that does this for each of its items."""

    def serve():
        while (item := jobs.get()) is not None:
            work(item)
            jobs.task_done()

    jobs = queue.Queue()
    (thread := threading.Thread(target=serve)).start()
    yield jobs
    jobs.put(None)
    thread.join()


def test_a_request_by_a_queues_worker_belongs_to_the_node_that_asked_for_it(shop):
    def program():
        with worker(lambda path: post(shop, path)) as jobs:
            resumed(chain(lambda _: jobs.put("/charges") or jobs.join() or approval()))

    result = audited(program)
    assert (shop.surplus, rules(result)) == (1, {"duplicate-effect": 1})
    assert "after an interrupt" in result.findings[0].message


def test_the_same_for_a_worker_task(shop):
    async def serve(jobs):
        while True:
            post(shop, await jobs.get())
            jobs.task_done()

    async def program():
        async def node(_):
            await jobs.put("/charges")
            await jobs.join()
            if faults:
                raise faults.pop()

        jobs, faults = asyncio.Queue(), [ConnectionError()]
        serving = asyncio.create_task(serve(jobs))
        await chain(node, retry=RETRY).ainvoke(EMPTY, THREAD)
        serving.cancel()

    assert rules(audited(lambda: asyncio.run(program()))) == {"duplicate-effect": 1}


def test_the_caller_of_a_graph_is_no_worker_for_its_nodes(shop):
    def program():
        progress = queue.Queue()
        chain(lambda _: progress.put("waiting") or approval()).invoke(EMPTY, THREAD)
        post(shop, body={"progress": progress.get()})

    assert rules(audited(program)) == {}


def test_a_tool_with_no_class_is_named_and_is_a_finding_only_when_made_again():
    node = charging(lambda: "ok")
    once = audited(lambda: chain(node).invoke(EMPTY, THREAD))
    assert rules(once) == {}
    assert any("the class of charge" in spot for spot in once.summary.blind_spots)

    Path("run.jsonl").unlink(missing_ok=True)
    again = audited(lambda: resumed(chain(lambda state: node(state) | approval())))
    assert rules(again) == {"duplicate-effect": 1}
    assert 'class = "pure" under [effects."charge"]' in again.findings[0].fix


@pytest.mark.parametrize(("step", "expected"), [(10, {"aborted-read": 1}), (0, {})])
def test_a_discarded_try_answers_for_what_its_tools_wrote(step, expected):
    policy = '[effects.load]\nreads = "{args.name}"\n[effects.save]\nwrites = "{args.name}"\n'
    saved = {"n": 0}
    load = tool("load", description="Load.")(lambda name: saved[name])
    save = tool("save", description="Save.")(lambda name, value: saved.update({name: value}))

    def node(_):
        save.invoke({"name": "n", "value": load.invoke({"name": "n"}) + step})
        return approval()

    assert rules(audited(lambda: resumed(chain(node)), policy)) == expected
