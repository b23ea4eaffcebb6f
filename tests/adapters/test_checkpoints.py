"""An SqliteSaver's database alone, in each way that LangGraph saves it, against the service."""

import operator
import shutil
import sqlite3
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Annotated, TypedDict

import pytest
from langchain.agents import AgentState, create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware
from langchain_core.messages import AIMessage, HumanMessage, ToolMessage
from langchain_core.tools import InjectedToolCallId, tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import END, START, StateGraph, add_messages
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command, Overwrite

from tests.adapters.agents import ASK, CHARGE, MAIL, POLICY, THREAD, Model, World
from tests.adapters.support import RateLimitedError, audit, errors, rules

pytestmark = pytest.mark.slow

CHANNELS = {
    "add_messages": add_messages,
    "list": operator.add,
    "overwrite": add_messages,
    "delta": DeltaChannel(lambda held, writes: [*held, *(m for write in writes for m in write)]),
    "one node": add_messages,
    "subgraph": add_messages,
    "create_agent": None,
}


def build(app, *turns, catch=False, **options):
    model = Model(turns=list(turns), reuses_ids=app.channel == "add_messages")
    if app.channel == "create_agent" and not catch:
        return create_agent(model, app.world.tools, checkpointer=app.saver, **options)

    class State(TypedDict):
        messages: Annotated[list, CHANNELS[app.channel] or add_messages]

    tools = ToolNode(app.world.tools, handle_tool_errors=catch)

    def overwrite(given):
        return {"messages": Overwrite(given["messages"] + tools.invoke(given)["messages"])}

    def both(given):
        reply = model.invoke(given["messages"])
        answers = tools.invoke({"messages": [reply]})["messages"] if reply.tool_calls else []
        return {"messages": [reply, *answers]}

    graph = StateGraph(State)
    graph.add_node("model", lambda given: {"messages": [model.invoke(given["messages"])]})
    graph.add_node("tools", overwrite if app.channel == "overwrite" else tools)
    graph.add_edge(START, "model").add_edge("tools", "model")
    graph.add_conditional_edges("model", tools_condition)
    if app.channel == "one node" and not options:
        graph = StateGraph(State).add_node(both).add_edge(START, "both")
        graph.add_conditional_edges(
            "both", lambda s: END if s["messages"][-1].type == "ai" else "both"
        )
    if app.channel == "subgraph" and not options:
        graph = StateGraph(State).add_node("agent", graph.compile()).add_edge(START, "agent")
    return graph.compile(checkpointer=app.saver, **options)


def go(*before):
    return {"messages": [*before, HumanMessage("go")]}


def two_requests(app):
    graph = build(app, [MAIL], [CHARGE])
    for _ in range(2):
        app.invoke(graph, go())


def asked_again(app):
    graph = build(app, [MAIL], [MAIL], [MAIL], interrupt_before=["tools"])
    app.invoke(graph, go())
    for _ in range(3):
        app.invoke(graph, None)
    app.invoke(build(app, [MAIL], [MAIL]), go())


def no_tool(app):
    app.invoke(build(app), go())


def approved(app):
    graph = build(app, [MAIL], [ASK], [CHARGE])
    app.invoke(graph, go())
    app.invoke(graph, Command(resume="yes"))


def history_as_input(app):
    call = {"name": "mail", "args": MAIL[1], "id": "old"}
    old = [AIMessage("", tool_calls=[call], id="a"), ToolMessage("sent", tool_call_id="old")]
    graph = build(app, [MAIL])
    app.invoke(graph, go(*old))


def typed_in_answer(app):
    graph = build(app, [MAIL], [CHARGE], interrupt_before=["tools"])
    (call,) = app.invoke(graph, go())["messages"][-1].tool_calls
    answer = ToolMessage("skipped", tool_call_id=call["id"])
    graph.update_state(THREAD, {"messages": [answer]}, as_node="tools")
    app.invoke(graph, None)
    app.invoke(graph, None)


def replayed(app):
    graph = build(app, [CHARGE], interrupt_before=["tools"])
    app.invoke(graph, go())
    paused = graph.get_state(THREAD).config
    app.invoke(graph, None)
    app.invoke(graph, None, paused)
    if graph.get_state(THREAD).next:
        app.invoke(graph, None)


def rewound_to_new_input(app):
    graph = build(app, [CHARGE])
    app.invoke(build(app), go())
    first = graph.get_state(THREAD).config
    app.invoke(graph, go())
    app.invoke(graph, go(), first)


def model_retries_a_timeout(app):
    app.world.faults = {"charge": [TimeoutError()]}
    app.invoke(build(app, [CHARGE], [CHARGE], catch=True), go())


def invoked_again_after_an_error(app):
    app.world.faults = {"mail": [RateLimitedError()]}
    graph = build(app, [CHARGE], [MAIL])
    with suppress(RateLimitedError):
        app.invoke(graph, go())
    app.invoke(graph, go(), {"configurable": {"thread_id": "t2"}})


def twice_in_one_turn(app):
    app.invoke(build(app, [CHARGE, CHARGE]), go())


def resumed_after_an_error(app):
    app.world.faults = {"charge": [TimeoutError()]}
    graph = build(app, [CHARGE])
    with suppress(TimeoutError):
        app.invoke(graph, go())
    app.invoke(graph, None)


def sibling_paused(app):
    graph = build(app, [CHARGE, ASK])
    app.invoke(graph, go())
    app.invoke(graph, Command(resume="yes"))


HEALTHY = [two_requests, asked_again, no_tool, approved, history_as_input, typed_in_answer]
FAULTY = [
    replayed,
    rewound_to_new_input,
    model_retries_a_timeout,
    twice_in_one_turn,
    invoked_again_after_an_error,
    resumed_after_an_error,
    sibling_paused,
]


def saved(scenario, channel="add_messages", durability="sync"):
    with closing(sqlite3.connect("run.db", check_same_thread=False)) as database:
        database.execute("PRAGMA synchronous = OFF")
        app = SimpleNamespace(world=World(), saver=SqliteSaver(database), channel=channel)
        app.invoke = partial(_invoke, durability)
        scenario(app)
    return app.world, audit("run.db", None, POLICY)


def _invoke(durability, graph, given, config=THREAD):
    return graph.invoke(given, config, durability=durability)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("channel", CHANNELS)
@pytest.mark.parametrize("scenario", HEALTHY + FAULTY, ids=operator.attrgetter("__name__"))
def test_the_verdict_is_the_services(scenario, channel, durability):
    world, result = saved(scenario, channel, durability)
    if (scenario, durability) == (invoked_again_after_an_error, "exit"):
        assert "inputs, subgraphs" in str(result.summary.blind_spots)
    elif (channel, durability) == ("one node", "exit") and scenario in FAULTY[-2:]:
        assert "what a node did before" in str(result.summary.blind_spots)
    elif scenario in FAULTY and world.surplus:
        assert result.errors == []
        assert {finding.effect for finding in result.findings} == {"charge"}
    else:
        assert rules(result) == {}
        if (scenario, durability) != (history_as_input, "exit"):  # where input looks like output
            calls = result.summary.calls
            assert calls.get("mail", 0) + calls.get("charge", 0) == len(world.received)


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("decision", [{"type": "reject"}, {"type": "reject", "message": "not yet"}])
def test_a_rejected_call_did_not_run(decision, durability):
    def scenario(app):
        graph = build(
            app, [CHARGE], [CHARGE], middleware=[HumanInTheLoopMiddleware({"charge": True})]
        )
        app.invoke(graph, go())
        for each in (decision, {"type": "approve"}):
            app.invoke(graph, Command(resume={"decisions": [each]}))

    world, result = saved(scenario, "create_agent", durability)
    assert (len(world.received), result.summary.calls, rules(result)) == (1, {"charge": 1}, {})


@pytest.mark.parametrize("ends", [[""], ["", "-shm"]])
def test_a_copy_without_its_log_is_an_error_that_names_the_log(ends):
    def scenario(app):
        replayed(app)
        for end in ends:
            shutil.copy(f"run.db{end}", f"copy.db{end}")

    saved(scenario)
    assert "-wal file" in errors(audit("copy.db", None, POLICY))


def test_a_log_that_may_be_missing_is_a_blind_spot():
    _, result = saved(two_requests)
    assert not Path("run.db-wal").exists()
    assert "-wal file" in str(result.summary.blind_spots)


@pytest.mark.parametrize("scenario", [two_requests, typed_in_answer, replayed])
def test_a_database_from_before_tasks_had_paths(scenario):
    world, _ = saved(scenario)
    with closing(sqlite3.connect("run.db")) as database:
        database.execute("ALTER TABLE writes DROP COLUMN task_path")
    assert len(audit("run.db", None, POLICY).findings) == world.surplus * (scenario in FAULTY)


def test_a_tool_that_writes_only_to_the_state_is_no_effect():
    @tool
    def write_file(file_path: str, call_id: Annotated[str, InjectedToolCallId]) -> Command:
        """Keep a file in the state, as deepagents does by default."""
        answer = ToolMessage("done", tool_call_id=call_id)
        return Command(update={"files": {file_path: ""}, "messages": [answer]})

    class Files(AgentState):
        files: dict

    def scenario(app):
        app.world.tools.append(write_file)
        app.invoke(build(app, [("write_file", {"file_path": "a"})], state_schema=Files), go())

    assert rules(saved(scenario, "create_agent")[1]) == {}
