"""Who acted: threads, tasks, pools, retries and served requests."""

import asyncio
import dataclasses
import gc
import queue
import subprocess
import sys
import threading
import tracemalloc
import unittest
from concurrent.futures import ThreadPoolExecutor

import aiohttp.web
import anyio.to_thread
import backoff
import flask
import httpx
import pytest
import tenacity
from aiohttp import test_utils
from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Route

import specaudit
from specaudit.recorder import actors
from specaudit.recorder.facts import Actor, End, Raised, Request, RetryAttempt
from tests.recorder.services import Web, facts, serving

TRANSPORT = httpx.MockTransport(lambda _: httpx.Response(200))


@pytest.fixture(autouse=True)
def _recording(_in_a_folder_of_its_own):
    with specaudit.record("run.jsonl"):
        yield


def post(name="x"):
    httpx.Client(transport=TRANSPORT).post(f"http://a.invalid/{name}")


def by_path(field):
    names = {actor.id: actor.name for actor in facts(Actor)}
    return {
        request.effect.rpartition("/")[2]: names[request.actor]
        if field == "name"
        else request.branch
        for request in facts(Request)
    }


def test_actors_are_named_by_the_order_of_starting_not_of_acting():
    async def later(name, delay):
        await asyncio.sleep(delay)
        post(name)

    async def race():
        await asyncio.gather(later("slow", 0.01), later("quick", 0))
        await asyncio.to_thread(post, "offloaded")

    post("main")
    with ThreadPoolExecutor(1) as pool:
        list(pool.map(post, ["one", "two"]))
    thread = threading.Thread(target=lambda: asyncio.run(race()))
    thread.start()
    thread.join()
    assert by_path("name") == {
        "main": "main",
        "one": "main/job-1",
        "two": "main/job-2",
        "slow": "main/thread-1/task-1/task-1",
        "quick": "main/thread-1/task-1/task-2",
        "offloaded": "main/thread-1/task-1/job-1",
    }


def test_a_request_that_a_library_runs_elsewhere_points_at_the_line_that_asked():
    async def send():
        client = httpx.AsyncClient(transport=TRANSPORT)
        await asyncio.create_task(client.post("http://a.invalid"))

    asyncio.run(send())
    assert facts(Request)[0].at.endswith(f"test_actors.py:{send.__code__.co_firstlineno + 2}")


def test_a_job_stays_in_its_branch_and_a_long_lived_thread_does_not():
    has_left = threading.Event()

    def wait_and_post(name):
        has_left.wait()
        post(name)

    with ThreadPoolExecutor(1) as pool:
        with actors.branches.inside(actors.Block("A")):
            pool.submit(wait_and_post, "job")
            worker = threading.Thread(target=wait_and_post, args=["worker"])
            worker.start()
        pool.submit(post, "next")
        has_left.set()
        worker.join()
    assert by_path("branch") == {"job": "A", "next": None, "worker": None}


def test_each_request_that_is_served_is_an_actor():
    class Relay(Web):
        def do_GET(self):
            post()
            self.answer()

    with serving(Relay) as server, httpx.Client(verify=False, trust_env=False) as client:
        client.get(server.url)
        client.get(server.url)
    kinds = {actor.id: actor.kind for actor in facts(Actor)}
    posting = {request.actor for request in facts(Request) if request.mocked}
    assert [kinds[actor] for actor in posting] == ["request", "request"]


def test_so_is_each_request_to_a_web_framework():
    def view(*_):
        post()
        return PlainTextResponse("")

    async def ask_starlette():
        transport = httpx.ASGITransport(Starlette(routes=[Route("/", view)]))
        await httpx.AsyncClient(transport=transport).get("http://app.invalid")

    app = flask.Flask("app")
    app.route("/")(lambda: view() and "")
    app.test_client().get("/")
    asyncio.run(ask_starlette())
    kinds = {actor.id: actor.kind for actor in facts(Actor)}
    assert [kinds[request.actor] for request in facts(Request)] == ["request", "request"]


def test_a_starlette_app_is_still_no_factory():
    with pytest.raises(TypeError, match="missing 3 required"):
        Starlette()()


@pytest.mark.parametrize("by", ["tenacity", "backoff"])
def test_the_attempts_of_one_retry_share_a_loop(by):
    retry = {
        "tenacity": tenacity.retry(stop=tenacity.stop_after_attempt(2), reraise=True),
        "backoff": backoff.on_exception(backoff.constant, KeyError, max_tries=2, interval=0),
    }[by]

    @retry
    def fail():
        post()
        raise KeyError

    for _ in range(2):
        with pytest.raises(KeyError):
            fail()
    one, two, three, four = attempts = facts(RetryAttempt)
    assert one.loop == two.loop != three.loop == four.loop
    assert [(by, request.frame) for request in facts(Request)] == [(a.by, a.id) for a in attempts]


def test_so_do_those_of_tenacitys_other_forms():
    settings = {"stop": tenacity.stop_after_attempt(2), "retry_error_callback": lambda _: None}

    async def fail():
        post()
        raise KeyError

    for attempt in tenacity.Retrying(**settings):
        with attempt:
            post()
            raise KeyError
    asyncio.run(tenacity.retry(**settings)(fail)())
    one, two, three, four = attempts = facts(RetryAttempt)
    assert one.loop == two.loop != three.loop == four.loop
    assert [request.frame for request in facts(Request)] == [attempt.id for attempt in attempts]
    assert [end.how for end in facts(End)] == ["raised"] * 4


def test_the_passes_of_a_hand_written_retry_share_a_loop():
    for _ in range(2):
        try:
            post()
            int("fails")
            break
        except ValueError:
            post("alert")
    first, alert, second, _ = facts(Request)
    assert (first.loop[-2:], second.loop[-2:], first.loop[:-2]) == ("/0", "/1", second.loop[:-2])
    assert (first.handling, alert.handling) == (None, "ValueError")


def test_an_endless_chain_of_tasks_keeps_memory_flat():
    async def chain(left, done):
        if left:
            asyncio.get_running_loop().create_task(chain(left - 1, done))
        else:
            gc.collect(0)
            done.set_result(tracemalloc.get_traced_memory()[0])

    async def held_after(length):
        await chain(length, done := asyncio.get_running_loop().create_future())
        return await done

    tracemalloc.start()
    try:
        short, long = asyncio.run(held_after(100)), asyncio.run(held_after(2000))
    finally:
        tracemalloc.stop()
    assert long - short < 100_000


def kinds_of_senders():
    kinds = {actor.id: actor.kind for actor in facts(Actor)}
    return [kinds[request.actor] for request in facts(Request) if request.mocked]


def test_each_request_to_aiohttps_server_is_an_actor():
    async def view(_):
        post()
        return aiohttp.web.Response()

    async def ask():
        app = aiohttp.web.Application()
        app.router.add_get("/", view)
        async with test_utils.TestClient(test_utils.TestServer(app)) as client:
            await client.get("/")

    asyncio.run(ask())
    assert kinds_of_senders() == ["request"]


@pytest.mark.slow
def test_each_request_to_django_is_an_actor():
    script = """
import asyncio, django, httpx
from django import conf, http, test, urls

client = httpx.Client(transport=httpx.MockTransport(lambda _: httpx.Response(200)))

def view(_):
    client.post("http://a.invalid")
    return http.HttpResponse()

conf.settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["testserver"], SECRET_KEY="dummy")
django.setup()
urlpatterns = [urls.path("", view)]
test.Client().get("/")
asyncio.run(test.AsyncClient().get("/"))
"""
    subprocess.run([sys.executable, "-c", script], check=True)
    parents = {actor.id: actor for actor in facts(Actor)}
    plain, offloaded = (parents[request.actor] for request in facts(Request))
    assert (plain.kind, parents[offloaded.parent].kind) == ("request", "request")


def test_each_test_of_unittest_is_an_actor():
    case = unittest.FunctionTestCase(post)
    assert case.run(unittest.TestResult()).wasSuccessful()
    assert kinds_of_senders() == ["test"]
    assert by_path("name") == {"x": "post"}


def test_a_queue_that_cannot_be_hashed_still_works():
    @dataclasses.dataclass
    class Jobs(queue.Queue):
        def __post_init__(self):
            super().__init__()

    (jobs := Jobs()).put("job")
    assert jobs.get() == "job"


def test_work_that_a_task_hands_to_anyio_is_the_tasks_own():
    async def both():
        post("direct")
        await anyio.to_thread.run_sync(post, "offloaded")

    asyncio.run(both())
    assert by_path("name") == {"direct": "main/task-1", "offloaded": "main/task-1"}


def test_a_caught_error_is_noticed_under_a_tracer_which_misses_no_line():
    def send_and_fail():
        post()
        raise ValueError

    def tracer(frame, event, _):
        if frame.f_code is not send_and_fail.__code__:
            return None
        events.append(event)
        return tracer

    events, outer = [], sys.gettrace()
    sys.settrace(tracer)
    try:
        send_and_fail()
    except ValueError:
        pass
    finally:
        sys.settrace(outer)
    assert events == ["call", "line", "line", "exception", "return"]
    assert {raised.since for raised in facts(Raised)} == {facts(Request)[0].id}
