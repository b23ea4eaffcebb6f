"""Retries that LangGraph does not know of: `.with_retry()` and tenacity, inside a node."""

import asyncio

import pytest
import tenacity
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool

import specaudit
from tests.adapters.agents import MAIL, POLICY, THREAD, World, chain
from tests.adapters.patterns import EMPTY
from tests.adapters.support import RateLimitedError, audit, rules

RETRYING = tenacity.retry(stop=tenacity.stop_after_attempt(3))


def with_retry(body):
    return RunnableLambda(body).with_retry(wait_exponential_jitter=False)


def async_decorated(body):
    @RETRYING
    async def node(state):
        return body(state)

    return node


LOOPS = {
    "with_retry": lambda body: chain(with_retry(body)).invoke(EMPTY, THREAD),
    "async with_retry": lambda body: asyncio.run(chain(with_retry(body)).ainvoke(EMPTY, THREAD)),
    "decorator": lambda body: chain(RETRYING(body)).invoke(EMPTY, THREAD),
    "async decorator": lambda body: asyncio.run(
        chain(async_decorated(body)).ainvoke(EMPTY, THREAD)
    ),
    "subgraph": lambda body: chain(with_retry(chain(body, saver=False).invoke)).invoke(
        EMPTY, THREAD
    ),
}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_call_that_succeeded_is_repeated_when_the_code_after_it_fails(loop):
    world, faults = World(), [ValueError(), ValueError()]

    def body(_):
        world.send()
        if faults:
            raise faults.pop()
        return {}

    with specaudit.record("run.jsonl"):
        LOOPS[loop](body)
    assert world.surplus == 2
    assert rules(audit("run.jsonl", "langgraph", POLICY)) == {"duplicate-effect": 2}


@pytest.mark.parametrize("loop", LOOPS)
def test_a_retry_after_a_refusal_repeats_nothing(loop):
    world = World()
    world.faults["mail"] = [RateLimitedError()]
    with specaudit.record("run.jsonl"):
        LOOPS[loop](lambda _: world.send() or world.send())
    assert len(world.received) == 2
    assert rules(audit("run.jsonl", "langgraph", POLICY)) == {}


def test_an_attempt_that_returned_is_remembered_and_a_wrapper_is_still_no_call():
    world = World()

    @tool
    def mail(to: str, subject: str = "hello") -> str:
        """Hand on to the real tool."""
        return world.mail.with_retry().invoke({"to": to})

    with specaudit.record("run.jsonl"):
        chain(RETRYING(world.send), lambda _: mail.invoke(MAIL[1]) and {}).invoke(EMPTY, THREAD)
    result = audit("run.jsonl", "langgraph", POLICY)
    assert (rules(result), dict(result.summary.calls)) == ({}, {"mail": 2})
