"""The auditor's count of duplicates against the service's, on real graphs."""

import inspect
import sqlite3
from contextlib import closing

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.tools import tool
from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.types import Command

import specaudit
from tests.adapters.agents import GO, MAIL, POLICY, THREAD, Model, World
from tests.adapters.patterns import FAULTY, HEALTHY, prebuilt
from tests.adapters.support import RateLimitedError, audit, duplicates, rules


def recorded(app):
    world = World()
    with specaudit.record("run.jsonl"):
        app(world)
    return world, audit("run.jsonl", "langgraph", POLICY)


def saved(app):
    world = World()
    with closing(sqlite3.connect("run.db", check_same_thread=False)) as database:
        app(world, SqliteSaver(database))
    return world, audit("run.db", "langgraph", POLICY)


def taking_a_saver(apps):
    return [
        name for name, (app, *_) in apps.items() if "saver" in inspect.signature(app).parameters
    ]


@pytest.mark.parametrize("name", FAULTY)
def test_each_surplus_call_is_one_finding_that_names_its_cause(name):
    app, cause, surplus = FAULTY[name]
    world, result = recorded(app)
    assert world.surplus == surplus
    assert rules(result) == {"duplicate-effect": surplus}
    assert any(cause in finding.message for finding in result.findings)
    assert all("; or " in finding.fix for finding in result.findings)


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_app_passes(name):
    app, calls = HEALTHY[name]
    world, result = recorded(app)
    assert len(world.received) == calls
    assert rules(result) == {}


@pytest.mark.parametrize("name", taking_a_saver(FAULTY))
def test_a_checkpointer_alone_shows_time_travel(name):
    app, cause, surplus = FAULTY[name]
    _, result = saved(app)
    assert rules(result) == {"duplicate-effect": surplus}
    assert "time travel" in duplicates(result)[0].message or cause == "a retry"


@pytest.mark.parametrize("name", taking_a_saver(HEALTHY))
def test_a_healthy_apps_checkpointer_passes(name):
    assert rules(saved(HEALTHY[name][0])[1]) == {}


def test_a_long_healthy_loop_passes():
    def app(world):
        @tool
        def search_agent(query: str) -> str:
            """Hand a job to another agent."""
            return helper.invoke({"messages": [("user", query)]})["messages"][-1].content

        turns = []
        for number in range(12):
            order = ("charge", {"order": f"o{number}", "cents": 5})
            turns += [[MAIL, ("search", {"query": "q"})], [MAIL], [order], [MAIL]]
            turns += [[("search_agent", {"query": "go"})]]
        world.faults["mail"] = [RateLimitedError(), None, None, None] * 8
        middleware = [
            HumanInTheLoopMiddleware({"charge": True}),
            ToolRetryMiddleware(tools=["mail"], initial_delay=0.001, jitter=False),
        ]
        helper = create_agent(
            Model(turns=[[MAIL], [("search", {"query": "q"})]]), world.tools, middleware=middleware
        )
        graph = prebuilt(world, *turns, middleware=middleware, tools=[search_agent])
        state = graph.invoke(GO, THREAD)
        while "__interrupt__" in state:
            state = graph.invoke(Command(resume={"decisions": [{"type": "approve"}]}), THREAD)
        assert "__interrupt__" in graph.invoke(GO, {"configurable": {"thread_id": "waiting"}})

    world, result = recorded(app)
    assert len(world.received) == 12 * 5 + 2
    assert rules(result) == {}
