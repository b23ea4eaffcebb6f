"""Agents and graphs, with real requests and with fake tools. Run one as `graphs.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did.
"""

import asyncio
import operator
import sys
import uuid
from contextlib import suppress
from typing import Annotated, Any, TypedDict

import httpx
from langchain.agents import create_agent
from langchain.agents.middleware import ToolRetryMiddleware, wrap_tool_call
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage, ToolMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.runnables import RunnableLambda
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.func import entrypoint, task
from langgraph.graph import START, StateGraph
from langgraph.types import Command, RetryPolicy, Send, interrupt

http = httpx.Client(base_url=sys.argv[2], timeout=1, verify=False)
RETRY = RetryPolicy(initial_interval=0, jitter=False)
THREAD = {"configurable": {"thread_id": "t"}}


def post(path, key=None, **body):
    headers = {"Idempotency-Key": key} if key else {}
    return http.post(path, json=body, headers=headers).raise_for_status().json()


class Scripted(BaseChatModel):
    """`script` takes the tools' results so far, and gives the next tool and its arguments."""

    script: Any
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, tools, **options):
        return self

    def _generate(self, messages, *args, **options):
        step = self.script([m.text for m in messages if m.type == "tool"])
        calls = [{"name": step[0], "args": step[1], "id": uuid.uuid4().hex}] if step else []
        return ChatResult(generations=[ChatGeneration(message=AIMessage("", tool_calls=calls))])


@wrap_tool_call
def errors_to_the_model(request, handler):
    try:
        return handler(request)
    except Exception as error:
        return ToolMessage(f"Error: {error}", tool_call_id=request.tool_call["id"])


def run_agent(script, *functions, middleware=errors_to_the_model):
    tools = [tool(function, description="A tool.") for function in functions]
    create_agent(Scripted(script=script), tools, middleware=[middleware]).invoke({"messages": "Go"})


def until_it_works(name, *wordings):
    def script(results):
        is_due = all(r.startswith("Error") for r in results) and len(results) < len(wordings)
        return (name, wordings[len(results)]) if is_due else None

    return script


def in_turn(*steps):
    return lambda results: steps[len(results)] if len(results) < len(steps) else None


def bad_model_mails_again_in_other_words():
    def send_email(to: str, subject: str, body: str):
        return post("/email", ref=to, subject=subject, body=body)["id"]

    first = {"to": "ada", "subject": "Delay", "body": "Your order is late."}
    again = {"to": "ada", "subject": "Update", "body": "Sorry, it is running late."}
    run_agent(until_it_works("send_email", first, again), send_email)


def ok_model_mails_a_colleague_instead():
    def send_email(to: str, body: str):
        return post("/email", to=to, body=body)["id"]

    first = {"to": "ada", "body": "Your order is late."}
    again = {"to": "ops", "body": "I could not reach Ada."}
    run_agent(until_it_works("send_email", first, again), send_email)


def ok_model_asks_before_it_tries_again():
    def book_room(trip: str):
        return post("/rooms", ref=trip)["id"]

    def rooms_of(trip: str):
        return str(http.get("/rooms", params={"ref": trip}).raise_for_status().json()["found"])

    def script(results):
        if not results or results[-1] == "[]":
            return ("book_room", {"trip": "t-1"}) if len(results) < 4 else None
        return (
            ("rooms_of", {"trip": "t-1"})
            if results[-1].startswith("Error") and len(results) < 4
            else None
        )

    run_agent(script, book_room, rooms_of)


def bad_tool_with_two_requests():
    def refund(order: str):
        post("/refunds", ref=order)
        return post("/email", f"refund:{order}", ref=order)["id"]

    run_agent(in_turn(("refund", {"order": "o-1"})), refund, middleware=quick_retry())


def ok_tool_with_two_requests():
    def refund(order: str):
        post("/refunds", f"refund:{order}", ref=order)
        return post("/email", f"refund:{order}", ref=order)["id"]

    run_agent(in_turn(("refund", {"order": "o-1"})), refund, middleware=quick_retry())


def quick_retry():
    return ToolRetryMiddleware(initial_delay=0, jitter=False)


def bad_fake_tool():
    def issue_voucher(customer: str):
        return f"voucher v_{uuid.uuid4().hex[:8]}"

    run_agent(until_it_works("issue_voucher", *[{"customer": "ada"}] * 2), issue_voucher)


def ok_fake_tool_with_a_key():
    def issue_voucher(customer: str, idempotency_key: str):
        return "issued"

    step = ("issue_voucher", {"customer": "ada", "idempotency_key": "ada:june"})
    run_agent(in_turn(step), issue_voucher, middleware=quick_retry())


def ok_fake_tool_that_remembers():
    issued = set()

    def issue_voucher(customer: str):
        if customer in issued:
            return "Already issued."
        issued.add(customer)
        return "Issued."

    run_agent(
        in_turn(("issue_voucher", {"customer": "ada"})), issue_voucher, middleware=quick_retry()
    )


def ok_fake_reads_beside_a_keyed_request():
    def web_search(query: str):
        return "Paper is cheap."

    def current_time():
        return "noon"

    def order_paper(boxes: int):
        return post("/purchases", "paper:june", ref="paper")["id"]

    steps = ("web_search", {"query": "paper"}), ("current_time", {}), ("order_paper", {"boxes": 2})
    run_agent(in_turn(*steps), web_search, current_time, order_paper, middleware=quick_retry())


def ok_fake_booking_is_cancelled_by_its_id():
    book = tool("book_room", description="A tool.")(lambda trip: f"bk_{uuid.uuid4().int}")
    cancel = tool("cancel_booking", description="A tool.")(lambda booking: "Cancelled.")
    for _ in range(2):
        booking = book.invoke("t-1")
        with suppress(httpx.HTTPError):
            return post("/charge", "t-1", ref="t-1")
        cancel.invoke(booking)


def bad_runnable_with_retry():
    send = RunnableLambda(lambda order: post("/charge", ref=order))
    send.with_retry(wait_exponential_jitter=False).invoke("o-1")


def bad_runnable_with_a_fallback():
    first = RunnableLambda(lambda code: post("/sms", ref="c-41", code=code))
    second = RunnableLambda(lambda code: post("/backup/sms", ref="c-41", code=code))
    first.with_fallbacks([second]).invoke("1234")


class State(TypedDict, total=False):
    key: str
    sent: Annotated[list, operator.add]


def graph_of(*nodes, retry=None):
    builder, last = StateGraph(State), START
    for node in nodes:
        builder.add_node(node, retry_policy=retry).add_edge(last, node.__name__)
        last = node.__name__
    return builder.compile(InMemorySaver())


def ok_key_from_an_earlier_node():
    def prepare(state):
        return {"key": uuid.uuid4().hex}

    def pay(state):
        post("/charge", state["key"], ref="o-1")

    graph_of(prepare, pay, retry=RETRY).invoke({}, THREAD)


def ok_effect_after_the_approval():
    def pay(state):
        if interrupt("pay?"):
            post("/charge", ref="o-1")

    graph = graph_of(pay)
    graph.invoke({}, THREAD)
    graph.invoke(Command(resume=True), THREAD)


def bad_effect_between_two_approvals():
    async def pay(state):
        interrupt("pay?")
        post("/charge", ref="o-1")
        interrupt("ship?")

    async def main():
        graph = graph_of(pay)
        await graph.ainvoke({}, THREAD)
        await graph.ainvoke(Command(resume=True), THREAD)

    asyncio.run(main())


def after_an_error(given):
    def mail(state):
        post("/email", ref="o-1")

    def pay(state):
        post("/charge", "o-1", ref="o-1")

    graph = graph_of(mail, pay)
    try:
        graph.invoke({}, THREAD)
    except httpx.HTTPError:
        if graph.get_state(THREAD).next == ("pay",):
            graph.invoke(given, THREAD)


def bad_graph_starts_over():
    after_an_error({})


def ok_graph_resumes():
    after_an_error(None)


def fanning_out(key_of):
    def notify(name):
        return {"sent": [post("/notify", key_of(name), ref=name)["id"]]}

    builder = StateGraph(State).add_node(notify, retry_policy=RETRY)
    builder.add_conditional_edges(START, lambda state: [Send("notify", name) for name in "abc"])
    builder.compile().invoke({})


def bad_fan_out():
    fanning_out(lambda name: uuid.uuid4().hex)


def ok_fan_out():
    fanning_out(lambda name: name)


def ok_saved_task_in_a_workflow_that_runs_again():
    @task
    def mail():
        with suppress(httpx.HTTPError):
            post("/email", ref="o-1")

    @entrypoint(InMemorySaver())
    def workflow(order):
        mail().result()
        return post("/charge", order, ref=order)

    try:
        workflow.invoke("o-1", THREAD)
    except httpx.HTTPError:
        workflow.invoke(None, THREAD)


def bad_subgraph_under_a_retried_node():
    def ticket(state):
        post("/issues", ref="disk-full")

    inner = StateGraph(State).add_node(ticket).add_edge(START, "ticket").compile(checkpointer=False)

    def triage(state):
        inner.invoke({})
        http.get("/status").raise_for_status()

    graph_of(triage, retry=RETRY).invoke({}, THREAD)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
