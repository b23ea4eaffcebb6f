"""Programs on clients, retry libraries and frameworks. Run one as `libraries.py NAME URL`.

A name that starts with `bad_` does harm under some fault. One that starts with `ok_` looks as if
it did. Each imports only what it needs.
"""

import sys
import uuid
from contextlib import suppress

URL = sys.argv[2]


# Races


def racing(plans):
    """Runs plans that each take a `post`, and cancels all but the first to finish."""
    import asyncio

    import httpx

    async def main():
        async with httpx.AsyncClient(base_url=URL, timeout=1) as client:

            async def post(path, key=None, **body):
                headers = {"Idempotency-Key": key} if key else {}
                reply = await client.post(path, json=body, headers=headers)
                return reply.raise_for_status().json()

            tasks = [asyncio.create_task(plan(post, asyncio.sleep)) for plan in plans]
            done, pending = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in pending:
                task.cancel()
            done.pop().result()

    asyncio.run(main())


def bad_race_between_unlike_plans():
    async def fly(post, sleep):
        await post("/flights", ref="trip-1", flight="LH 7")

    async def ride(post, sleep):
        await sleep(0.5)
        await post("/trains", ref="trip-1", train="ICE 9", coach=4)

    racing([fly, ride])


def ok_watchdog_beside_the_work():
    async def work(post, sleep):
        await post("/charge", ref="o-1")

    async def watch(post, sleep):
        await sleep(0.5)
        await post("/email", to="ops", ref="o-1", text="This is taking a while")
        await sleep(60)

    racing([work, watch])


def with_deadline(key):
    import asyncio

    import aiohttp

    async def main():
        async with aiohttp.ClientSession(URL, headers=key) as session:
            for _ in range(2):
                with suppress(asyncio.CancelledError):
                    asyncio.get_running_loop().call_later(0.7, asyncio.current_task().cancel)
                    return (await session.post("/charge", json={"ref": "o-1"})).release()

    asyncio.run(main())


def bad_own_deadline():
    with_deadline({})


def ok_own_deadline():
    with_deadline({"Idempotency-Key": "o-1"})


def gathering(is_keyed):
    import asyncio

    import aiohttp

    async def main():
        async with aiohttp.ClientSession(URL, raise_for_status=True) as session:

            async def notify(customer):
                headers = {"Idempotency-Key": customer} if is_keyed else {}
                async with session.post("/notify", json={"ref": customer}, headers=headers):
                    pass

            for _ in range(2):
                sent = await asyncio.gather(*map(notify, "abcd"), return_exceptions=True)
                if not any(isinstance(each, aiohttp.ClientResponseError) for each in sent):
                    return

    asyncio.run(main())


def bad_gather_again():
    gathering(False)


def ok_gather_again():
    gathering(True)


# Service SDKs, with their default settings


def bad_slack():
    from slack_sdk import WebClient

    WebClient("dummy", base_url=f"{URL}/api/").chat_postMessage(channel="C1", text="Deployed")


def bad_sqs():
    import boto3

    keys = {"aws_access_key_id": "dummy", "aws_secret_access_key": "dummy"}
    queue = boto3.client("sqs", "us-east-1", endpoint_url=URL, **keys)
    queue.send_message(QueueUrl=f"{URL}/1/jobs", MessageBody="job-1")


def ok_stripe():
    import stripe

    stripe.enable_telemetry = False
    stripe.api_key, stripe.api_base = "sk_test_dummy", URL
    stripe.PaymentIntent.create(amount=500, currency="usd", metadata={"ref": "o-1"})


# LangGraph


def post(path, key=None, **body):
    import httpx

    headers = {"Idempotency-Key": key} if key else {}
    return httpx.post(URL + path, json=body, headers=headers).raise_for_status().json()


def run_nodes(*nodes):
    from langgraph.checkpoint.memory import InMemorySaver
    from langgraph.graph import START, StateGraph

    builder = StateGraph(dict).add_sequence(nodes).add_edge(START, nodes[0].__name__)
    builder.compile(InMemorySaver()).invoke({}, {"configurable": {"thread_id": str(uuid.uuid4())}})


def bad_effect_before_an_interrupt():
    from langgraph.types import interrupt

    def approve(state):
        post("/email", ref="o-1")
        interrupt("ship?")

    run_nodes(approve)


def ok_task_before_an_interrupt():
    from langgraph.func import task
    from langgraph.types import interrupt

    @task
    def ask():
        return post("/email", ref="o-1")

    def approve(state):
        ask().result()
        interrupt("ship?")

    run_nodes(approve)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
