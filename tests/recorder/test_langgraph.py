"""The recorder's promises: private, crash-safe, harmless to the app, and honest about gaps."""

import asyncio
import contextlib
import gc
import queue
import resource
import signal
import sqlite3
import stat
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import httpx
import pytest
from blockbuster import blockbuster_ctx
from langchain_core.messages import AIMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import BaseTool, ToolException, tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import InjectedState, ToolNode
from langgraph.pregel._loop import PregelLoop, SyncPregelLoop
from langgraph.store.base import BaseStore, GetOp, PutOp
from langgraph.store.base.batch import AsyncBatchedBaseStore
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

import specaudit
from specaudit.recorder import actors
from specaudit.recorder.facts import Request, RetryAttempt, Run, StoreAccess, ToolCall, Update
from tests.adapters.agents import (
    BEST_OF,
    GO,
    MAIL,
    POLICY,
    RETRY,
    THREAD,
    World,
    agent,
    approval,
    before,
    best_of_three,
    chain,
)
from tests.adapters.patterns import EMPTY, FAULTY, resumed
from tests.adapters.support import DATA, audit, duplicates, errors, rules
from tests.recorder.services import facts
from tests.support import run

KILLED_APP = '''
import os, signal, sqlite3, sys
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph

@tool
def mail(to: str) -> str:
    """Send a mail."""
    print("sent", flush=True)
    if sys.argv[1] == "start":
        os.kill(os.getpid(), signal.SIGKILL)
    return "sent"

graph = StateGraph(dict).add_node("send", lambda _: {"r": mail.invoke({"to": "a"})})
saver = SqliteSaver(sqlite3.connect("saved.db", check_same_thread=False))
graph = graph.add_edge(START, "send").compile(saver)
thread = {"configurable": {"thread_id": "t"}}
graph.invoke(None if graph.get_state(thread).next else {"r": 0}, thread, durability=sys.argv[2])
'''


def check(policy=POLICY):
    return audit("run.jsonl", "langgraph", policy)


@pytest.mark.parametrize("durability", ["sync", "exit"])
def test_a_kill_in_the_middle_of_a_call_loses_nothing(durability):
    Path("app.py").write_text(KILLED_APP)
    killed = run("record", "-o", "run.jsonl", "--", "app.py", "start", durability)
    again = run("record", "-o", "run.jsonl", "--", "app.py", "again", durability)
    assert (killed.returncode, again.returncode) == (-signal.SIGKILL, 0)
    assert killed.stdout + again.stdout == "sent\nsent\n"
    [finding] = check().findings
    assert (finding.rule, finding.certain, finding.primary.at) == (
        "duplicate-effect",
        False,
        "app.py:7",
    )
    assert ("crash" if durability == "sync" else "invoked again") in finding.message


def test_every_hook_is_gone_after_the_exit():
    owners = [BaseTool, PregelLoop, BaseStore, InMemoryStore, threading.Thread, ThreadPoolExecutor]
    untouched = [dict(vars(owner)) for owner in owners]
    with contextlib.suppress(KeyError), specaudit.record("run.jsonl"):
        assert vars(BaseTool)["run"] is not untouched[0]["run"]
        raise KeyError
    assert [dict(vars(owner)) for owner in owners] == untouched
    size = Path("run.jsonl").stat().st_size
    chain(World().send).invoke(EMPTY, THREAD)
    assert Path("run.jsonl").stat().st_size == size


def test_recordings_nest():
    with specaudit.record("run.jsonl"), specaudit.record("run.jsonl"):
        with specaudit.record("inner.jsonl"):
            FAULTY["effect_before_interrupt"][0](World())
        FAULTY["effect_before_interrupt"][0](World())
    assert len(duplicates(audit("inner.jsonl", "langgraph", POLICY))) == 1
    assert len(duplicates(check())) == 2


def test_the_record_is_private_and_holds_no_secret():
    @tool
    def mail(login: dict, apiKey: str, max_tokens: int, note: str) -> dict:
        """Echo a secret."""
        if note == "fail":
            raise ValueError(f"bad key {apiKey}")
        return {"echo": f"used {apiKey}", "access_token": "hunter4"}

    args = {"login": {"Password": "hunter2"}, "apiKey": "hunter3", "max_tokens": 4321}
    Path("run.jsonl").touch(0o644)
    with specaudit.record("run.jsonl"):
        graph = chain(
            lambda _: mail.invoke(args | {"note": '{"secret": "hunter5"}'}) and approval()
        )
        resumed(graph)
        chain(lambda _: {"log": ["used hunter3"]}).invoke(EMPTY, THREAD)
        InMemoryStore().put(("users",), "u1", {"address": "hunter6"})
        with pytest.raises(ValueError, match="bad key"):
            mail.invoke(args | {"note": "fail"})
    assert stat.S_IMODE(Path("run.jsonl").stat().st_mode) == 0o600
    assert "hunter" not in Path("run.jsonl").read_text()
    assert "4321" in Path("run.jsonl").read_text()
    assert len(duplicates(check())) == 1


def test_a_secret_is_not_kept_where_it_serves_as_a_name():
    token = "sk_live_hunter1200000000000000000"
    with specaudit.record("run.jsonl"), actors.acting_as("test", f"test_login[{token}]"):
        graph, thread = chain(lambda _: {}), {"configurable": {"thread_id": token}}
        graph.invoke(EMPTY, thread)
        graph.update_state(thread, EMPTY)
        store = InMemoryStore()
        store.put(("sessions", token), token, {"a": 1})
        store.search(("sessions", token))
    assert "hunter" not in Path("run.jsonl").read_text()
    assert facts(Run)[0].thread == facts(Update)[0].thread


def test_each_use_of_a_store_is_recorded_once_however_it_is_made():
    class Queued(AsyncBatchedBaseStore):  # as the PostgreSQL store is
        async def abatch(self, ops):
            return [None for _ in ops]

    async def use(store):
        await store.aput(("a",), "one", {"n": 1})
        await store.abatch(op for op in [PutOp(("a",), "two", None), GetOp(("a",), "three")])

    async def use_both():
        await use(InMemoryStore())
        await use(Queued())

    with specaudit.record("run.jsonl"):
        asyncio.run(use_both())
        InMemoryStore().batch(op for op in [GetOp(("a",), "four")])
    assert [(access.write, access.items[0][1]) for access in facts(StoreAccess)] == [
        *[(True, "one"), (True, "two"), (False, "three")] * 2,
        (False, "four"),
    ]


def test_any_value_can_be_an_argument_and_equal_ones_stay_equal():
    @tool
    def mail(to: object, state: Annotated[dict, InjectedState]) -> object:
        """Take anything."""
        return to

    loop = []
    loop.append(loop)

    def node(_):
        odd = [loop, {1, "a"}, b"\xff", "\ud800", float("nan"), 10**40, object(), "x" * 10**6]
        mail.invoke({"to": odd, "state": {"changes": id(odd), "each": threading.get_ident()}})
        return approval()

    with specaudit.record("run.jsonl"):
        resumed(chain(node))
    assert rules(check()) == {"duplicate-effect": 1}
    assert Path("run.jsonl").stat().st_size < 10**4


def test_the_recorders_own_error_is_a_gap_and_the_app_goes_on():
    class Locked:
        def get_secret_value(self):
            raise RuntimeError

    @tool
    def mail(to: object) -> str:
        """Take anything."""
        return "sent"

    with specaudit.record("run.jsonl") as file:
        assert mail.invoke({"to": Locked()}) == "sent"
    assert file.gaps == 1
    assert "the recorder missed a call of mail (RuntimeError)" in errors(check())


def test_a_full_disk_is_a_gap_and_the_app_goes_on():
    script = f"""
import resource, signal, specaudit
from langchain_core.tools import tool
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
mail = tool(lambda to: "sent", description="Send.")
with specaudit.record("run.jsonl"):
    resource.setrlimit(resource.RLIMIT_FSIZE, (150, {resource.RLIM_INFINITY}))
    print(mail.invoke({{"to": "a"}}))
    resource.setrlimit(resource.RLIMIT_FSIZE, ({resource.RLIM_INFINITY},) * 2)
"""
    done = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert done.stdout == "sent\n"
    assert "is incomplete" in done.stderr
    assert "could not be written" in errors(check())


def test_a_call_on_a_worker_that_no_task_started_is_an_error():
    world, jobs = World(), queue.Queue()

    def work():
        jobs.get()()
        jobs.task_done()

    with specaudit.record("run.jsonl"):
        threading.Thread(target=work).start()
        chain(lambda _: jobs.put(world.send) or jobs.join()).invoke(EMPTY, THREAD)
    assert "belongs to no task" in errors(check())


def test_an_error_that_the_tool_turns_into_text_is_still_a_failure():
    @tool
    def mail(to: str) -> str:
        """Time out."""
        raise ToolException("timed out")

    mail.handle_tool_error = True
    with specaudit.record("run.jsonl"):
        chain(lambda _: {"log": [mail.invoke("a"), mail.invoke("a")]}).invoke(EMPTY, THREAD)
    assert rules(check()) == {"duplicate-effect": 1}


def test_a_node_that_acts_by_itself():
    world = World()
    world.faults["post"] = [TimeoutError()]
    graph = chain(lambda _: world.receive("post") and {}, retry=RETRY)
    with specaudit.record("run.jsonl"):
        graph.invoke(EMPTY, THREAD)
        graph.invoke(EMPTY, THREAD)
        best_of_three(lambda _: {}).invoke(EMPTY, THREAD)
    nodes = "".join(
        f'[effects.{n}]\nclass = "irreversible"\nnode = true\n' for n in ("n0", "candidate")
    )
    assert [finding.effect for finding in check(nodes).findings] == ["n0"]


def test_a_file_that_is_no_record_is_left_alone():
    Path("notes.txt").write_text("mine")
    with pytest.raises(specaudit.UsageError, match="other than a record"):
        specaudit.record("notes.txt").__enter__()
    assert Path("notes.txt").read_text() == "mine"


def test_a_record_of_format_1_still_opens():
    result = audit(DATA / "langgraph" / "format-1.jsonl", "langgraph", POLICY + BEST_OF)
    assert rules(result) == {"aborted-read": 1, "leaked-write": 1, "duplicate-effect": 4}


def test_a_live_database_is_read_with_its_log_and_left_as_it_was():
    with contextlib.closing(sqlite3.connect("live.db", check_same_thread=False)) as database:
        graph = agent(World(), [MAIL], saver=SqliteSaver(database))
        graph.invoke(GO, THREAD)
        graph.invoke(None, before(graph, "tools"))
        files = {file: file.read_bytes() for file in Path().glob("live.db*")}
        assert files[Path("live.db-wal")]
        result = audit("live.db", "langgraph", POLICY)
        assert {file: file.read_bytes() for file in Path().glob("live.db*")} == files
        database.execute("UPDATE writes SET type = 'pickle'")
        database.commit()
    assert rules(result) == {"duplicate-effect": 1}
    assert "retries" in result.summary.blind_spots[0]
    assert "saved as 'pickle'" in errors(audit("live.db", "langgraph", POLICY))
    assert sorted(Path().glob("live.db*")) == [Path("live.db")]


@pytest.mark.parametrize(
    "form",
    [
        "postgres://app:{}@db.example.test/orders",
        "https://example.test/hook?page=2&api_key={}",
        "https://example.test/login?next=/home?token={}",
        "host=db password={} port=5432",
        "curl -H 'Authorization: Bearer {}'",
        "use sk-{}0123456789",
    ],
)
def test_a_credential_inside_a_text_is_hidden_and_still_compared(form):
    world = World()
    secrets = iter(["hunter21", "hunter22", "hunter22"])
    with specaudit.record("run.jsonl"):
        graph = chain(
            lambda _: (
                world.mail.invoke({"to": form.format(next(secrets))}) and approval() | approval()
            )
        )
        resumed(graph, times=2)
    assert "hunter" not in Path("run.jsonl").read_text()
    other, first, again = (call.args for call in facts(ToolCall))
    assert other != first == again


@pytest.mark.parametrize(
    ("name", "answer"), [("login", {"access_token": "hunter31"}), ("get_token", "hunter32")]
)
def test_a_secret_that_a_tool_returned_stays_out_of_the_state(name, answer):
    fetch = tool(name, description="Log in.")(lambda: answer)
    with specaudit.record("run.jsonl"):
        chain(lambda _: {"log": [f"got {fetch.invoke({})}"]}).invoke(EMPTY, THREAD)
    assert "hunter" not in Path("run.jsonl").read_text()


def test_a_record_of_format_1_is_appended_to_and_stays_whole():
    released = (DATA / "langgraph" / "format-1.jsonl").read_bytes()
    Path("run.jsonl").write_bytes(released.rstrip())
    with specaudit.record("run.jsonl"):
        FAULTY["effect_before_interrupt"][0](World())
    assert Path("run.jsonl").read_bytes().startswith(released)
    assert rules(check(POLICY + BEST_OF))["duplicate-effect"] == 5


def test_a_finished_run_is_not_kept_in_memory():
    @task
    def step(text):
        return len(text)

    @entrypoint()
    def flow(text):
        return step(text).result()

    def loops():
        gc.collect()
        return sum(type(thing) is SyncPregelLoop for thing in gc.get_objects())

    before = loops()
    with specaudit.record("run.jsonl"):
        assert [flow.invoke("abc") for _ in range(5)] == [3] * 5
        assert loops() <= before


def test_a_tool_node_with_fallbacks():
    @tool
    def mail(to: str) -> str:
        """Send."""
        return "sent"

    node = ToolNode([mail]).with_fallbacks([RunnableLambda(lambda _: {})], exception_key="error")
    graph = StateGraph(MessagesState).add_node("tools", node).add_edge(START, "tools").compile()
    asked = AIMessage("", tool_calls=[{"name": "mail", "args": {"to": "a"}, "id": "c1"}])
    with specaudit.record("run.jsonl"):
        assert graph.invoke({"messages": [asked]})["messages"][-1].content == "sent"
    assert check().verdict == "pass"
    assert [attempt.by for attempt in facts(RetryAttempt)] == ["with_fallbacks"]


def test_an_async_graph_is_recorded_under_blockbuster(web):
    @tool
    async def mail(to: str) -> str:
        """Send."""
        for _ in range(2):
            try:
                return (await client.post(web.url)).text
            except httpx.HTTPError:
                await (await asyncio.create_subprocess_exec("true")).wait()
        return "gave up"

    async def node(_):
        await mail.ainvoke("a")
        return approval()

    async def run_twice():
        graph = chain(node)
        await graph.ainvoke(EMPTY, THREAD)
        await graph.ainvoke(Command(resume="yes"), THREAD)
        await client.aclose()

    web.script.append("drop")
    client = httpx.AsyncClient(verify=False, trust_env=False)
    with specaudit.record("run.jsonl"), blockbuster_ctx():
        asyncio.run(run_twice())
    assert len(facts(Request)) == len(web.received) == 3
    assert duplicates(check())


def test_a_tool_is_recorded_in_a_program_that_has_no_graph():
    Path("app.py").write_text(
        "import sys\nfrom langchain_core.tools import tool\n"
        "tool(lambda to: 'sent', description='Send.').invoke({'to': 'a'})\n"
        "print('langgraph' in sys.modules)"
    )
    assert run("record", "--", "app.py").stdout == "False\n"
    assert [call.called_at for call in facts(ToolCall)] == ["app.py:3"]
