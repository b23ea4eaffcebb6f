"""Apps that repeat an effect, each with the words that name the cause, and apps that do not."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version

import pytest
from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, ToolRetryMiddleware
from langchain_core.messages import ToolMessage
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, interrupt

from tests.adapters.agents import (
    ASK,
    CHARGE,
    GO,
    MAIL,
    RETRY,
    THREAD,
    Model,
    State,
    agent,
    approval,
    before,
    best_of_three,
    chain,
)
from tests.adapters.support import RateLimitedError

FAULTY = {}
HEALTHY = {}
YES = Command(resume="yes")
EMPTY = {"log": []}


def faulty(cause, surplus=1):
    return lambda app: FAULTY.setdefault(app.__name__, (app, cause, surplus))[0]


def healthy(calls):
    return lambda app: HEALTHY.setdefault(app.__name__, (app, calls))[0]


def resumed(graph, given=EMPTY, times=1, **options):
    graph.invoke(given, THREAD, **options)
    for _ in range(times):
        graph.invoke(YES, THREAD, **options)


def around(inner, saver):
    graph = StateGraph(MessagesState).add_node("inner", inner).add_edge(START, "inner")
    return graph.compile(checkpointer=saver or InMemorySaver())


def prebuilt(world, *turns, middleware=(), tools=()):
    model, saver = Model(turns=list(turns)), InMemorySaver()
    return create_agent(model, [*world.tools, *tools], middleware=middleware, checkpointer=saver)


@faulty("a replay")
def replay_before_the_tools(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(None, before(graph, "tools"))


@faulty("a replay", 2)
def replay_before_the_model(world, saver=None):
    graph = agent(world, [MAIL], [CHARGE], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(None, before(graph, "model"))


@faulty("update_state")
def update_state_fork(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(None, graph.update_state(before(graph, "model"), GO, as_node=START))


@faulty("new input")
def new_input_on_an_old_checkpoint(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(GO, before(graph, "model"))


# Before 1.1, a replayed subgraph finds itself finished and does nothing.
@(healthy(1) if version("langgraph").startswith("1.0.") else faulty("a replay"))
def replay_of_a_subgraph(world, saver=None):
    graph = around(create_agent(Model(turns=[[MAIL]]), world.tools), saver)
    graph.invoke(GO, THREAD)
    graph.invoke(None, before(graph, "inner"))


@faulty("a replay", 2)
def replay_into_a_subgraph(world, saver=None):
    graph = around(agent(world, [MAIL], [CHARGE]).builder.compile(), saver)
    graph.invoke(GO, THREAD)
    saved = [one.config for one in graph.checkpointer.list(THREAD) if one.metadata["step"] == 1]
    inner = next(config for config in saved if config["configurable"]["checkpoint_ns"])
    graph.invoke(None, graph.get_state(inner).config)


@faulty("new input")
def rewind_of_a_thread_saved_only_at_exit(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD, durability="exit")
    first_turn = graph.get_state(THREAD).config
    for config in (THREAD, first_turn):
        graph.invoke(GO, config, durability="exit")
    del world.received[0]  # the first turn's mail was meant


@faulty("a replay")
def replay_of_a_node(world):
    graph = chain(world.send, lambda _: {})
    graph.invoke(EMPTY, THREAD)
    graph.invoke(None, before(graph, "n0"))


@faulty("a resume")
def effect_before_interrupt(world):
    resumed(chain(lambda _: world.send() | approval()))


@faulty("a resume")
def effect_before_interrupt_saved_only_at_exit(world):
    resumed(chain(lambda _: {}, lambda _: world.send() | approval()), durability="exit")


@faulty("a resume")
def effect_in_a_subgraphs_parent(world):
    inner = chain(approval, saver=False)
    resumed(chain(lambda state: world.send() | inner.invoke(state)))


@faulty("a resume")
def effect_inside_a_subgraph(world):
    resumed(chain(chain(lambda _: world.send() | approval(), saver=False)))


@faulty("a resume", 2)
def two_interrupts_in_one_node(world):
    resumed(chain(lambda _: world.send() | approval() | approval()), times=2)


@faulty("interrupt in its sibling ask")
def sibling_of_a_tool_that_interrupts(world):
    resumed(agent(world, [MAIL, ASK]), GO)


@faulty("a retry", 2)
def retry_policy(world):
    world.faults["charge"] = [TimeoutError(), TimeoutError()]
    agent(world, [CHARGE], retry=RETRY).invoke(GO, THREAD)


@faulty("failed sibling, charge", 4)
def retry_policy_and_a_sibling(world):
    world.faults["charge"] = [TimeoutError(), TimeoutError()]
    agent(world, [MAIL, CHARGE], retry=RETRY).invoke(GO, THREAD)


@faulty("a retry")
def retry_with_no_checkpointer(world):
    world.faults["mail"] = [TimeoutError()]
    chain(world.send, saver=False, retry=RETRY).invoke(EMPTY)


@faulty("a retry", 2)
def tool_retry_middleware(world):
    world.faults["charge"] = [TimeoutError(), TimeoutError()]
    retry = ToolRetryMiddleware(initial_delay=0.001, jitter=False)
    prebuilt(world, [CHARGE, MAIL], middleware=[retry]).invoke(GO, THREAD)


@faulty("a retry")
def model_asks_again_after_a_timeout(world, saver=None):
    world.faults["charge"] = [TimeoutError()]
    agent(world, [CHARGE], [CHARGE], catch=True, saver=saver).invoke(GO, THREAD)


@faulty("a resume")
def node_with_its_own_model_loop(world):
    def loop(_):
        for call in Model(turns=[[MAIL]]).invoke("go").tool_calls:
            world.mail.invoke(call)
        return approval()

    resumed(chain(loop))


@faulty("failed sibling, fails")
def async_sibling_cancelled_by_a_failure(world):
    async def main():
        sent, faults = asyncio.Event(), [RuntimeError()]

        @tool
        async def mail(to: str) -> str:
            """Send a mail, slowly."""
            world.receive("mail", to)
            sent.set()
            await asyncio.sleep(30 if len(world.received) == 1 else 0)
            return "sent"

        async def sends(_):
            return {"log": [await mail.ainvoke(MAIL[1])]}

        async def fails(_):
            await sent.wait()
            if faults:
                raise faults.pop()

        graph = StateGraph(State).add_node(sends).add_node(fails)
        graph = graph.add_edge(START, "sends").add_edge(START, "fails").compile(InMemorySaver())
        with pytest.raises(RuntimeError):
            await graph.ainvoke(EMPTY, THREAD)
        await graph.ainvoke(None, THREAD)

    asyncio.run(main())


@faulty("a resume")
def streamed_async_resume(world):
    async def node(_):
        await world.mail.ainvoke(MAIL[1])
        return approval()

    async def main():
        graph = chain(node)
        for given in (EMPTY, YES):
            async for _ in graph.astream_events(given, THREAD, version="v2"):
                pass

    asyncio.run(main())


@faulty("a parallel task", 2)
def candidates_that_each_act(world):
    best_of_three(world.send).invoke(EMPTY, THREAD)


@faulty("a resume")
def effect_on_a_pool_thread(world):
    with ThreadPoolExecutor(1) as pool:
        resumed(chain(lambda _: pool.submit(world.send).result() | approval()))


@faulty("a resume")
def effect_on_a_plain_thread(world):
    def node(_):
        thread = threading.Thread(target=world.send)
        thread.start()
        thread.join()
        return approval()

    resumed(chain(node))


@faulty("a resume")
def effect_in_an_entrypoint(world):
    resumed(entrypoint(checkpointer=InMemorySaver())(lambda _: world.send() | approval()))


@faulty("invoked again after n0 failed")
def same_input_after_a_node_failed(world):
    faults = [RuntimeError()]

    def node(_):
        world.send()
        if faults:
            raise faults.pop()

    graph = chain(node)
    with pytest.raises(RuntimeError):
        graph.invoke(EMPTY, THREAD)
    graph.invoke(EMPTY, THREAD)


@healthy(2)
def two_user_turns_that_ask_the_same(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(GO, THREAD)


@healthy(3)
def equal_calls_in_one_turn_after_another(world, saver=None):
    agent(world, [MAIL], [MAIL], [MAIL], saver=saver).invoke(GO, THREAD)


@healthy(2)
def equal_calls_sent_as_tasks(world):
    prebuilt(world, [MAIL], [MAIL]).invoke(GO, THREAD)


@healthy(3)
def provider_that_reuses_call_ids(world, saver=None):
    agent(world, [MAIL], [MAIL], [MAIL], reuses_ids=True, saver=saver).invoke(GO, THREAD)


@healthy(1)
def replay_after_the_tools(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    graph.invoke(None, list(graph.get_state_history(THREAD))[1].config)


@healthy(1)
def fork_after_the_tools(world, saver=None):
    graph = agent(world, [MAIL], saver=saver)
    graph.invoke(GO, THREAD)
    answered = list(graph.get_state_history(THREAD))[1].config
    graph.invoke(None, graph.update_state(answered, {"messages": [("ai", "x")]}, as_node="tools"))


@healthy(1)
def result_typed_in_by_a_person(world, saver=None):
    graph = agent(world, [MAIL], [MAIL], saver=saver)
    asked = graph.invoke(GO, THREAD, interrupt_before=["tools"])["messages"][-1]
    refusal = ToolMessage("no", tool_call_id=asked.tool_calls[0]["id"], status="error")
    graph.update_state(THREAD, {"messages": [refusal]}, as_node="tools")
    graph.invoke(None, THREAD)


@healthy(1)
def interrupt_before_the_effect(world):
    resumed(chain(lambda _: approval() | approval() | world.send()), times=2)


@healthy(2)
def effect_in_a_node_of_its_own(world):
    inner = chain(world.send, approval, world.send, saver=False)
    resumed(chain(inner))


@healthy(3)
def equal_effects_around_a_subgraph(world):
    resumed(chain(world.send, chain(world.send, approval, saver=False), world.send))


@healthy(3)
def task_before_an_interrupt(world):
    @task
    def send():
        return world.send()

    @entrypoint(checkpointer=InMemorySaver())
    def flow(_):
        send().result()
        approval()
        send().result()
        return world.send()

    resumed(flow)


@healthy(2)
def async_task_before_an_interrupt(world):
    @task
    async def send():
        return await world.mail.ainvoke(MAIL[1])

    @entrypoint(checkpointer=InMemorySaver())
    async def flow(_):
        await send()
        approval()
        return await send()

    for given in (EMPTY, YES):
        asyncio.run(flow.ainvoke(given, THREAD))


@healthy(1)
def sibling_in_a_task_of_its_own(world):
    resumed(prebuilt(world, [MAIL, ASK]), GO)


@healthy(1)
def call_that_a_person_rejected(world, saver=None):
    graph = prebuilt(world, [MAIL], [MAIL], middleware=[HumanInTheLoopMiddleware({"mail": True})])
    graph.checkpointer = saver or graph.checkpointer
    graph.invoke(GO, THREAD)
    for decision in ("reject", "approve"):
        graph.invoke(Command(resume={"decisions": [{"type": decision}]}), THREAD)


@healthy(1)
def retry_after_a_429(world):
    world.faults["mail"] = [RateLimitedError(), RateLimitedError()]
    agent(world, [MAIL], retry=RETRY).invoke(GO, THREAD)


@healthy(1)
def call_refused_and_asked_again(world):
    world.faults["mail"] = [RateLimitedError()]
    agent(world, [MAIL], [MAIL], catch=True).invoke(GO, THREAD)


@healthy(1)
def arguments_that_never_reached_the_tool(world, saver=None):
    bad = ("charge", {"order": "o1", "cents": "many"})
    graph = prebuilt(world, [bad], [CHARGE])
    graph.checkpointer = saver or graph.checkpointer
    graph.invoke(GO, THREAD)


@healthy(1)
def tool_whose_first_act_is_to_ask(world):
    @tool
    def mail(to: str) -> str:
        """Send a mail, if a person agrees."""
        if interrupt({"question": f"mail {to}?"}) == "yes":
            return world.receive("mail", to)
        return "refused"

    world.tools[0] = mail
    resumed(agent(world, [MAIL]), GO)


@healthy(2)
def tool_wrapped_for_approval(world):
    @tool("mail")
    def wrapper(to: str) -> str:
        """Ask, then hand on."""
        approval()
        return world.mail.invoke({"to": to})

    world.tools[0] = wrapper
    resumed(agent(world, [MAIL], [MAIL]), GO, times=2)


@healthy(3)
def equal_calls_of_a_sub_agent(world):
    inner = create_agent(Model(turns=[[MAIL]]), world.tools)

    @tool
    def search_agent(query: str) -> str:
        """Hand a job to another agent."""
        return inner.invoke({"messages": [("user", query)]})["messages"][-1].content

    job = ("search_agent", {"query": "go"})
    prebuilt(world, [job], [job], [job], tools=[search_agent]).invoke(GO, THREAD)


@healthy(3)
def subgraph_that_keeps_its_own_messages(world, saver=None):
    graph = around(create_agent(Model(turns=[[MAIL]]), world.tools, checkpointer=True), saver)
    for _ in range(3):
        graph.invoke(GO, THREAD)


@healthy(4)
def approvals_in_a_thread_saved_only_at_exit(world, saver=None):
    graph = agent(world, [MAIL], [ASK], [MAIL], saver=saver)
    for _ in range(2):
        resumed(graph, GO, durability="exit")


@healthy(2)
def handoff_to_the_parent_graph(world):
    def hand_off(_):
        world.send()
        return Command(graph=Command.PARENT, goto="n1")

    chain(chain(hand_off, saver=False), world.send).invoke(EMPTY, THREAD)


@healthy(2)
def thread_id_used_again_with_a_new_checkpointer(world):
    for _ in range(2):
        chain(world.send).invoke(EMPTY, THREAD)


@healthy(2)
def runs_with_no_checkpointer(world):
    graph = chain(world.send, saver=False)
    for _ in range(2):
        graph.invoke(EMPTY, THREAD)


@healthy(1)
def send_after_the_choice(world):
    best_of_three(lambda _: {}, after=world.send).invoke(EMPTY, THREAD)
