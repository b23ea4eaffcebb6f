"""Temporal workflows, faulty and fixed, and the activities that they call."""

import asyncio
import contextlib
import math
from datetime import timedelta
from typing import ClassVar

from temporalio import activity, workflow
from temporalio.common import RetryPolicy
from temporalio.exceptions import ActivityError, ApplicationError, ChildWorkflowError

QUICK = RetryPolicy(initial_interval=timedelta(milliseconds=10))
ONCE = RetryPolicy(maximum_attempts=1)


def activities(service):
    def calling(name):
        @activity.defn(name=name)
        async def call(order: dict) -> str:
            return service.receive(name, order["order"], order.get("key") or order.get("by"))

        return call

    @activity.defn
    async def quote(order: dict) -> str:
        receipt = service.receive("quote", order["order"], order["by"])
        await asyncio.sleep(0 if order["by"] == "A" else 60)
        return receipt

    @activity.defn
    async def ship(order: str, crate: int) -> str:
        return service.receive("ship", order, crate)

    @activity.defn
    async def sold_out(order: dict) -> str:
        raise ApplicationError("sold out", type="SoldOut")

    charges = asyncio.Semaphore(0)

    @activity.defn
    async def charge(order: dict) -> str:
        charges.release()
        return service.receive("charge", order["order"], order["key"])

    @activity.defn
    async def await_charge(order: dict) -> str:
        await charges.acquire()
        return service.receive("await_charge", order["order"])

    return [
        quote,
        ship,
        sold_out,
        charge,
        await_charge,
        *map(calling, ("reserve", "release", "mail")),
    ]


def start(name, *args, retry=QUICK):
    limit = timedelta(seconds=20)
    return workflow.start_activity(
        name, args=args, start_to_close_timeout=limit, retry_policy=retry
    )


@workflow.defn
class Candidate:
    def __init__(self):
        self.chosen = False

    @workflow.run
    async def run(self, plan: dict) -> str:
        hold = {"order": plan["order"], "by": plan["by"]}
        await start("reserve", hold)
        parent = workflow.get_external_workflow_handle(workflow.info().parent.workflow_id)
        await parent.signal("ready")
        try:
            await workflow.wait_condition(lambda: self.chosen)
        except asyncio.CancelledError:
            if plan["fixed"] or plan["by"] == "B":
                await start("release", hold)
            raise
        return plan["by"]

    @workflow.signal
    def choose(self):
        self.chosen = True


@workflow.defn
class Race:
    """Three children each hold a seat. Unless it is fixed, C keeps its hold and no key is sent."""

    def __init__(self):
        self.holding = 0

    @workflow.run
    async def run(self, order: str, fixed: bool) -> None:
        children = [
            await workflow.start_child_workflow(
                Candidate.run, {"order": order, "by": by, "fixed": fixed}, id=f"{order}-{by}"
            )
            for by in "ABC"
        ]
        await workflow.wait_condition(lambda: self.holding == 3)
        await children[0].signal("choose")
        await children[0]
        for loser in children[1:]:
            loser.cancel()
        await asyncio.gather(*children, return_exceptions=True)
        await start("charge", {"order": order, "key": f"{order}/charge" if fixed else None})

    @workflow.signal
    def ready(self):
        self.holding += 1


@workflow.defn
class Quotes:
    """Two rounds of a race between activities."""

    @workflow.run
    async def run(self, order: str) -> None:
        for _ in range(2):
            rivals = [start("quote", {"order": order, "by": by}) for by in "AB"]
            await workflow.wait(rivals, return_when=asyncio.FIRST_COMPLETED)


@workflow.defn
class Saga:
    @workflow.run
    async def run(self, order: str) -> None:
        await start("reserve", {"order": order, "by": "A"})
        try:
            await start("charge", {"order": order, "key": order}, retry=ONCE)
        except ActivityError:
            await start("release", {"order": order, "by": "A"}, retry=ONCE)


@workflow.defn
class Script:
    """Takes the steps that it is given, each a method's name or an activity's."""

    task_failed: ClassVar = set()

    @workflow.run
    async def run(self, order: str, steps: list) -> None:
        self.order, self.args = order, {"order": order, "by": "A"}
        for step in steps:
            await (getattr(self, step)() if hasattr(self, step) else self.once(step))

    def once(self, name, **args):
        return start(name, self.args | args, retry=ONCE)

    async def two_mails_at_once(self):
        await asyncio.gather(self.once("mail"), self.once("mail"))

    async def caught_error(self):
        with contextlib.suppress(ActivityError):
            await self.once("sold_out")

    async def child_mails(self):
        await workflow.execute_child_workflow(Script.run, args=[self.order, ["mail"]])

    async def child_reserves_and_fails(self):
        with contextlib.suppress(ChildWorkflowError):
            await workflow.execute_child_workflow(
                Script.run, args=[self.order, ["reserve", "fail"]]
            )

    async def child_rewords_and_fails(self):
        steps = ["mail_in_new_words", "fail"]
        with contextlib.suppress(ChildWorkflowError):
            await workflow.execute_child_workflow(Script.run, args=[self.order, steps])

    async def reword_until_it_works(self):
        try:
            await self.mail_in_new_words()
        except ActivityError:
            await self.mail_in_new_words()

    async def next_run_mails(self):
        workflow.continue_as_new(args=[self.order, ["mail"]])

    async def mail_in_new_words(self):
        await self.once("mail", text=f"Your order is on its way, as of {workflow.now()}")

    async def mail_to_the_next_customer(self):
        await self.once("mail", order=f"{self.order}-{workflow.info().attempt}")

    async def mail_odd_numbers(self):
        for number in (2**70, 2**70 + 1):
            await asyncio.gather(
                *(self.once("mail", n=n, score=math.nan) for n in (number, -number))
            )

    async def mail_with_retries(self):
        patient = RetryPolicy(initial_interval=timedelta(minutes=1))
        await start("mail", self.args, retry=patient)

    async def local_mail(self):
        limit = timedelta(seconds=20)
        with contextlib.suppress(ActivityError, ApplicationError):
            await workflow.execute_local_activity(
                "mail", self.args, start_to_close_timeout=limit, retry_policy=ONCE
            )

    async def bug_in_the_first_task(self):
        if self.order not in self.task_failed:
            self.task_failed.add(self.order)
            raise RuntimeError("a bug, which fails the workflow task")

    async def fail(self):
        raise ApplicationError("no more", non_retryable=True)

    async def fail_once(self):
        if workflow.info().attempt == 1:
            raise ApplicationError("not yet")


@workflow.defn
class Mailer:
    """Mails, then fails until its attempt is past `failures`."""

    @workflow.run
    async def run(self, order: str, failures: int) -> None:
        await start("mail", {"order": order})
        if workflow.info().attempt <= failures:
            raise ApplicationError("after the mail")


@workflow.defn
class Restarter:
    @workflow.run
    async def run(self, order: str) -> None:
        try:
            await workflow.execute_child_workflow(Mailer.run, args=[order, 1])
        except ChildWorkflowError:
            await workflow.execute_child_workflow(Mailer.run, args=[order, 0])


@workflow.defn
class Shipping:
    @workflow.run
    async def run(self, order: str) -> None:
        await start("ship", order, 1)
        limit = timedelta(seconds=20)
        await workflow.execute_local_activity(
            "mail", {"order": order}, start_to_close_timeout=limit, retry_policy=QUICK
        )


@workflow.defn
class Overlap:
    """An activity is still in flight when the charge is decided."""

    @workflow.run
    async def run(self, order: str) -> None:
        slow = start("await_charge", {"order": order})
        await start("ship", order, 1)
        await start("charge", {"order": order, "key": None})
        await slow


WORKFLOWS = [Overlap, Candidate, Race, Quotes, Saga, Script, Mailer, Restarter, Shipping]
