"""A repeat is meant only on evidence, and work that was thrown away is a lost branch."""

import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import pytest
import tenacity
from langchain.agents import AgentState, create_agent
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from tests.adapters.agents import (
    GO,
    MAIL,
    POLICY,
    RETRY,
    THREAD,
    Model,
    State,
    World,
    agent,
    approval,
    before,
    chain,
)
from tests.adapters.patterns import EMPTY, prebuilt, resumed
from tests.adapters.shop import audited, checked
from tests.adapters.support import rules
from tests.adapters.test_requests import failing_once

REPEATS = {}
REPEATABLE = POLICY.replace("failed_on", "repeatable = true\nfailed_on")


def repeats(rule, cause, *, is_inferred=True):
    return lambda app: REPEATS.setdefault(app.__name__, (app, rule, cause, is_inferred))[0]


def nothing(_):
    return {}


def graph_of(*edges, **nodes):
    graph = StateGraph(State)
    for name in dict.fromkeys(name for edge in edges for name in edge[1:]):
        graph.add_node(name, nodes.get(name, nothing))
    for start, end in edges:
        graph.add_edge(start, end)
    return graph


UNEVEN = [
    (START, "price"),
    (START, "stock"),
    ("stock", "ship"),
    ("price", "join"),
    ("ship", "join"),
]


@repeats("duplicate-effect", "paths of unequal length join at join")
def uneven_join(world):
    graph_of(*UNEVEN, join=world.send).compile().invoke(EMPTY)


@repeats("duplicate-effect", "paths of unequal length join at join")
def node_after_an_uneven_join(world):
    graph_of(*UNEVEN, ("join", "last"), last=world.send).compile().invoke(EMPTY)


@repeats("repeated-effect", "twice in one turn")
def twice_in_one_tool_node(world):
    agent(world, [MAIL, MAIL]).invoke(GO, THREAD)


@repeats("repeated-effect", "twice in one turn")
def twice_in_one_turn_of_a_prebuilt_agent(world):
    prebuilt(world, [MAIL, MAIL]).invoke(GO, THREAD)


@repeats("repeated-effect", "twice in one turn")
def two_sub_agents_with_one_job(world):
    inner = create_agent(Model(turns=[[MAIL]]), world.tools)
    helper = tool("search_agent", description="Hand on.")(lambda query: inner.invoke(GO) and "done")
    job = ("search_agent", {"query": "go"})
    prebuilt(world, [job, job], tools=[helper]).invoke(GO, THREAD)


@repeats("duplicate-effect", "the handoff by search_bob dropped the first result")
def handoff_in_the_same_turn(world):
    @tool
    def search_bob(call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Hand over."""
        return Command(graph=Command.PARENT, goto="bob")

    alice = create_agent(Model(turns=[[MAIL, ("search_bob", {})]]), [*world.tools, search_bob])
    bob = create_agent(Model(turns=[[MAIL]]), world.tools)
    graph = StateGraph(MessagesState).add_node("alice", alice).add_node("bob", bob)
    graph.add_edge(START, "alice").compile(InMemorySaver()).invoke(GO, THREAD)


@repeats("repeated-effect", "after a prompt to retry")
def validator_that_sends_the_model_back(world):
    verdicts = iter([Command(goto="agent", update={"messages": [("user", "again")]}), Command()])
    graph = StateGraph(MessagesState).add_node("agent", agent(world, [MAIL]).builder.compile())
    graph.add_node("validate", lambda _: next(verdicts))
    graph.add_edge(START, "agent").add_edge("agent", "validate").compile().invoke(GO)


@repeats("duplicate-effect", "a fallback of with_fallbacks", is_inferred=False)
def fallback_after_a_success(world):
    fail = failing_once()
    first = RunnableLambda(lambda _: (world.send(), fail()))
    chain(first.with_fallbacks([RunnableLambda(world.send)])).invoke(EMPTY, THREAD)


@repeats("duplicate-effect", "a retry loop made it again")
def hand_written_retry_after_a_success(world):
    fail = failing_once()

    def node(_):
        while True:
            try:
                world.send()
                return fail()
            except ValueError:
                pass

    chain(node).invoke(EMPTY, THREAD)


def invoked_again(graph, configs):
    for config in configs:
        with suppress(ValueError):
            graph.invoke({"winner": "o1"}, config)


@repeats("duplicate-effect", "invoked again after n1 failed")
def invoked_again_on_its_thread(world):
    fail = failing_once()
    invoked_again(chain(world.send, lambda _: fail()), [THREAD, THREAD])


@repeats("duplicate-effect", "invoked again after n1 failed", is_inferred=False)
def invoked_again_on_a_new_thread(world):
    fail, threads = failing_once(), [{"configurable": {"thread_id": name}} for name in "ab"]
    invoked_again(chain(world.send, lambda _: fail()), threads)


@repeats("duplicate-effect", "invoked again", is_inferred=False)
def invoked_again_by_a_retry_around_it(world):
    fail, graph = failing_once(), chain(world.send, saver=False)
    tenacity.retry(lambda: (graph.invoke(EMPTY), fail()))()


@repeats("repeated-effect", "the paused graph was invoked again")
def input_given_again_in_place_of_a_resume(world):
    invoked_again(chain(world.send, approval), [THREAD, THREAD])


@pytest.mark.parametrize("name", REPEATS)
def test_a_repeat_with_no_evidence_is_one_finding_that_names_its_cause(name):
    app, rule, cause, is_inferred = REPEATS[name]
    world = World()
    result = audited(lambda: app(world), POLICY)
    assert (world.surplus, rules(result)) == (1, {rule: 1})
    assert cause in result.findings[0].message
    assert rules(checked(REPEATABLE)) == ({} if is_inferred else {rule: 1})


def test_a_join_that_waits_and_a_cycle_beside_other_work_pass():
    world = World()
    waiting = graph_of(*UNEVEN[:3]).add_node("join", world.send).add_edge(["price", "ship"], "join")
    cycle = graph_of((START, "remind"), (START, "log"), ("remind", "wait"), remind=world.send)
    cycle.add_conditional_edges("wait", lambda _: "remind" if len(world.received) < 4 else END)
    result = audited(lambda: [g.compile().invoke(EMPTY) for g in (waiting, cycle)], POLICY)
    assert (len(world.received), rules(result)) == (4, {})


def test_a_join_that_runs_twice_in_other_words_may_be_a_duplicate():
    world, subjects = World(), iter(["Your quote", "Your final quote"])

    def publish(_):
        world.mail.invoke({"to": "jo", "subject": next(subjects)})

    graph = graph_of(*UNEVEN, join=publish).compile()
    (finding,) = audited(lambda: graph.invoke(EMPTY), POLICY).findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "join at join" in finding.message


def mailing(world, *letters):
    letters = iter(letters)
    return lambda _: (world.mail.invoke(next(letters)), approval())[1]


def test_a_resume_in_other_words_may_be_a_duplicate():
    world = World()
    node = mailing(world, *({"to": "jo", "subject": s} for s in ("Your refund", "Refund sent")))
    (finding,) = audited(lambda: resumed(chain(node)), POLICY).findings
    assert (finding.rule, finding.certain) == ("duplicate-effect", False)
    assert "after an interrupt, in other words" in finding.message


@pytest.mark.parametrize(
    ("error", "found"), [(TimeoutError, {"duplicate-effect": 1}), (ValueError, {})]
)
def test_a_model_that_rewords_a_call_repeats_only_one_that_got_no_answer(error, found):
    world = World()
    world.faults["mail"] = [error()]
    turns = [[("mail", {"to": "jo", "subject": subject})] for subject in ("Hi", "Hello")]
    graph = agent(world, *turns, catch=True)
    assert rules(audited(lambda: graph.invoke(GO, THREAD), POLICY)) == found


def test_a_long_body_counts_as_wording():
    send = tool("mail", description="Send.")(lambda to, letter: "sent")
    letters = iter(["Dear Jo, " * 99, "Hello Jo, " * 99])
    graph = chain(lambda _: (send.invoke({"to": "jo", "letter": next(letters)}), approval())[1])
    assert rules(audited(lambda: resumed(graph), POLICY)) == {"duplicate-effect": 1}


@pytest.mark.parametrize(
    ("policy", "found"), [("", 1), ('failed_on = ["No hotel*"]\nstatus = "{result}"', 0)]
)
def test_the_policy_can_say_that_a_result_means_nothing_was_done(policy, found):
    book = tool("book", description="Book.")(lambda hotel: f"No hotel found with ID {hotel}.")
    hotels = iter([9])  # the replay books none
    graph = chain(lambda _: {"log": [book.invoke({"hotel": hotel}) for hotel in hotels]})

    def program():
        graph.invoke(EMPTY, THREAD)
        graph.invoke(None, before(graph, "n0"))

    result = audited(program, '[effects.book]\nclass = "irreversible"\n' + policy)
    assert list(rules(result).items()) == [("orphaned-effect", 1)] * found


@pytest.mark.parametrize("entry", ['class = "irreversible"', 'writes = "fs/{args.path}"'])
def test_time_travel_takes_back_a_file_that_a_tool_kept_in_the_state(entry):
    @tool
    def write_file(path: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Keep a file in the state, as deepagents does."""
        return Command(
            update={"files": [path], "messages": [ToolMessage("ok", tool_call_id=call_id)]}
        )

    class Files(AgentState):
        files: list

    model = Model(turns=[[("write_file", {"path": "d.md"})]])
    graph = create_agent(model, [write_file], state_schema=Files, checkpointer=InMemorySaver())

    def program():
        graph.invoke(GO, THREAD)
        graph.update_state(before(graph, "model"), {"files": []})

    result = audited(program, f"[effects.write_file]\n{entry}")
    assert (result.verdict, graph.get_state(THREAD).values["files"]) == ("pass", [])


@pytest.mark.slow
def test_a_process_that_dies_in_a_call_and_one_that_resumes_it_into_another_record():
    Path("app.py").write_text(CRASHING)
    for number in "12":
        subprocess.run([sys.executable, "app.py", number], check=False)
    assert rules(checked(POLICY, "1.jsonl")) == {"unsafe-resume": 1}
    assert rules(checked(POLICY, ["1.jsonl", "2.jsonl"])) == {"duplicate-effect": 1}


CRASHING = """
import os, sys, specaudit
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, StateGraph

is_first = sys.argv[1] == "1"
mail = tool("mail", description="Send.")(lambda to: os._exit(9) if is_first else "sent")
graph = StateGraph(dict).add_node("send", lambda _: {"sent": mail.invoke({"to": "jo"})})
with SqliteSaver.from_conn_string("c.db") as saver, specaudit.record(sys.argv[1] + ".jsonl"):
    graph = graph.add_edge(START, "send").compile(saver)
    graph.invoke({} if is_first else None, {"configurable": {"thread_id": "t"}}, durability="sync")
"""


def test_a_resume_that_writes_to_someone_else_or_from_another_line_is_no_duplicate():
    world = World()

    def guarded(_):
        if not any(to == "cy" for _, to in world.received):
            world.mail.invoke({"to": "cy", "subject": "Please approve"})
        approval()
        world.mail.invoke({"to": "cy", "subject": "Thank you"})

    graph = chain(mailing(world, {"to": "ann"}, {"to": "bo"}), guarded)
    assert rules(audited(lambda: resumed(graph, times=2), POLICY)) == {}
    assert len(world.received) == 4


def test_a_call_before_an_interrupt_is_a_hazard_though_nobody_resumed():
    world = World()
    graph = chain(lambda _: world.send() | approval())
    # The caller stops listening at the interrupt, which cancels the run.
    (finding,) = audited(lambda: next(graph.stream(EMPTY, THREAD)), POLICY).findings
    assert finding.rule == "unsafe-resume"
    assert "a resume of the node n0" in finding.message


def test_a_call_in_an_earlier_node_a_finished_task_or_a_finished_subgraph_is_not():
    world = World()

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_):
        task(world.send)().result()
        approval()

    inner = chain(world.send, saver=False)
    graphs = chain(world.send, approval), flow, chain(lambda s: inner.invoke(s) | approval())
    result = audited(lambda: [graph.invoke(EMPTY, THREAD) for graph in graphs], POLICY)
    assert (len(world.received), rules(result)) == (3, {})


SAGA = """
[effects.mail]
class = "irreversible"
[effects.charge]
class = "compensable"
compensator = "refund"
[effects.refund]
class = "idempotent"
keyless = true
"""


@pytest.mark.parametrize(("undoes", "found"), [(False, {"missing-compensation": 1}), (True, {})])
def test_a_graph_that_fails_for_good_must_undo_what_it_can(undoes, found):
    world, fail = World(), failing_once()
    refund = tool("refund", description="Refund.")(lambda order: "refunded")

    def charge(_):
        world.charge.invoke({"order": "o1", "cents": 5})

    def program():
        try:
            chain(world.send, charge, lambda _: fail()).invoke(EMPTY, THREAD)
        except ValueError:
            if undoes:
                refund.invoke({"order": "o1"})

    result = audited(program, SAGA)
    assert rules(result) == found
    assert all("failed for good at n2" in finding.message for finding in result.findings)


def test_a_turn_that_a_guardrail_threw_away_orphans_its_effects():
    world, fail = World(), failing_once()
    graph = graph_of(
        (START, "act"), ("act", "guardrail"), act=world.send, guardrail=lambda _: fail()
    )
    (finding,) = audited(lambda: invoked_again(graph.compile(), [None]), POLICY).findings
    assert finding.rule == "orphaned-effect"
    assert "the guardrail" in finding.message


def test_a_call_that_runs_after_its_rejection_is_an_orphan():
    world = World()
    asked = AIMessage("", tool_calls=[{"name": "mail", "args": MAIL[1], "id": "c1"}], id="m1")
    refusal = ToolMessage("rejected", tool_call_id="c1", status="error")
    graph = StateGraph(MessagesState).add_node("tools", ToolNode(world.tools))
    graph = graph.add_edge(START, "tools").compile()
    (finding,) = audited(lambda: graph.invoke({"messages": [asked, refusal]}), POLICY).findings
    assert finding.rule == "orphaned-effect"
    assert "a person had rejected" in finding.message


@pytest.fixture
def store():
    store = InMemoryStore()
    store.put(("u",), "k", {"n": 0})
    return store


def add_ten(store, between=lambda: None):
    value = store.get(("u",), "k").value["n"]
    between()
    store.put(("u",), "k", {"n": value + 10})
    return {}


def test_a_kept_try_that_builds_on_a_discarded_trys_write_is_an_aborted_read(store):
    graph = chain(lambda _: add_ten(store) | approval())
    assert rules(audited(lambda: resumed(graph))) == {"aborted-read": 1}
    assert store.get(("u",), "k").value == {"n": 20}


def test_a_marker_that_keeps_a_resume_from_sending_again_is_no_aborted_read(store):
    world = World()

    def node(_):
        if store.get(("u",), "sent") is None:
            world.send()
            store.put(("u",), "sent", {"state": "asked"})
        approval()
        store.put(("u",), "sent", {"state": "closed"})

    assert rules(audited(lambda: resumed(chain(node)), POLICY)) == {}
    assert len(world.received) == 1


def test_a_resume_that_finds_its_memory_and_saves_another_is_an_aborted_read(store):
    names = iter("ab")

    def remember(_):
        store.search(("u",))
        store.put(("u",), next(names), {"likes": "tea"})
        return approval()

    found = rules(audited(lambda: resumed(chain(remember))))
    assert found == {"aborted-read": 1, "leaked-write": 1}


def test_a_write_that_only_a_failed_try_made_is_leaked(store):
    names, fail = iter("ab"), failing_once()
    graph = chain(lambda _: store.put(("u",), next(names), {}) or fail(), retry=RETRY)
    assert rules(audited(lambda: graph.invoke(EMPTY, THREAD))) == {"leaked-write": 1}


def test_parallel_nodes_lose_an_update_and_nodes_in_turn_do_not(store):
    both_have_read, first_is_done = threading.Barrier(2, timeout=5), threading.Event()

    def second(_):
        value = store.get(("u",), "k").value
        both_have_read.wait(), first_is_done.wait(5)
        store.put(("u",), "k", {**value, "b": 1})

    def first(_):
        add_ten(store, both_have_read.wait), first_is_done.set()

    parallel = graph_of((START, "a"), (START, "b"), a=first, b=second).compile()
    assert rules(audited(lambda: parallel.invoke(EMPTY), "", "a.jsonl")) == {"lost-update": 1}
    in_turn = chain(lambda _: add_ten(store), lambda _: add_ten(store))
    assert rules(audited(lambda: in_turn.invoke(EMPTY, THREAD), "", "b.jsonl")) == {}


def test_parallel_sub_agents_lose_an_update_through_their_tools():
    both_have_read = threading.Barrier(2, timeout=5)
    read = tool("read", description="Read.")(lambda path: both_have_read.wait() * 0)
    write = tool("write", description="Write.")(lambda path, text: "written")

    @tool
    def search_agent(query: str) -> str:
        """Hand on."""
        turns = [[("read", {"path": "f"})], [("write", {"path": "f", "text": query})]]
        return create_agent(Model(turns=turns), [read, write]).invoke(GO) and "done"

    policy = '[effects.read]\nreads = "{args.path}"\n'
    policy += '[effects.write]\nwrites = "{args.path}"\nversion = "{args.text}"'
    graph = prebuilt(World(), [("search_agent", {"query": q}) for q in "ab"], tools=[search_agent])
    assert rules(audited(lambda: graph.invoke(GO, THREAD), policy)) == {"lost-update": 1}
