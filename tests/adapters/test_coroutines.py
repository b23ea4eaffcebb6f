"""Retries that an `async def` makes by hand get one verdict, with or without a coverage tool."""

import asyncio
import gc
import weakref
from contextlib import suppress

import aiohttp
import pytest

from tests.adapters.shop import audited
from tests.adapters.support import CORES, rules, traced


class Checkout:
    def __init__(self, shop):
        self.shop, self.faults = shop, [ValueError]

    async def charge(self, order="o1"):
        async with aiohttp.ClientSession(self.shop.url, raise_for_status=True) as http:
            await (await http.post("/charges", json={"order": order})).read()

    async def confirm(self):
        await asyncio.sleep(0)
        if self.faults:
            raise self.faults.pop()

    async def charge_and_confirm(self):
        await self.charge()
        await self.confirm()


async def until_it_returns(checkout):
    while True:
        try:
            await checkout.charge()
            return await checkout.confirm()
        except ValueError:
            await asyncio.sleep(0)


async def counting_its_failures(checkout):
    failures, done = 0, []
    while not done and failures < 3:
        try:
            await checkout.charge()
            done.append(await checkout.confirm())
        except ValueError:
            failures += 1


async def after_its_callee_raised(checkout):
    with suppress(ValueError):
        await checkout.charge_and_confirm()
    await checkout.charge_and_confirm()


async def putting_the_job_back(checkout):
    jobs = ["o1"]
    while jobs:
        job = jobs.pop()
        try:
            await checkout.charge(job)
            await checkout.confirm()
        except ValueError:
            jobs.append(job)


async def twice_with_no_error(checkout):
    checkout.faults.clear()
    await until_it_returns(checkout)
    await until_it_returns(checkout)


async def refused_once_for_each_item(checkout):
    checkout.shop.faults["/charges"] = [None, 429, None]
    for order in ("o1", "o1"):
        for attempt in range(3):
            try:
                await checkout.charge(order)
                break
            except aiohttp.ClientResponseError:
                await asyncio.sleep(attempt / 1000)


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize(
    ("program", "found"),
    [
        (until_it_returns, {"duplicate-effect": 1}),
        (putting_the_job_back, {"duplicate-effect": 1}),
        (counting_its_failures, {"repeated-effect": 1}),
        (after_its_callee_raised, {"repeated-effect": 1}),
        (twice_with_no_error, {}),
        (refused_once_for_each_item, {}),
    ],
)
def test_a_tracer_changes_no_verdict(program, found, core, shop):
    @traced(core, __file__)
    def run():
        asyncio.run(program(Checkout(shop)))

    assert rules(audited(run)) == found
    assert shop.surplus == 1


@pytest.mark.parametrize("core", CORES[1:])
def test_the_coverage_tool_misses_no_line(core, shop):
    lines = []

    def run():
        with traced(core, __file__) as measuring:
            asyncio.run(counting_its_failures(Checkout(shop)))
        lines.append(set(measuring.get_data().lines(__file__)))

    run()
    audited(run)
    assert lines[0] == lines[1] != set()


@pytest.mark.parametrize("core", CORES)
def test_a_coroutine_lets_go_of_its_variables_as_it_returns(core, shop):
    async def inner():
        checkout = Checkout(shop)
        await checkout.charge()
        await asyncio.sleep(0)
        return weakref.ref(checkout)

    async def outer():
        left.append((await inner())())

    @traced(core, __file__)
    def run():
        asyncio.run(outer())

    left = []
    gc.disable()
    try:
        audited(run)
    finally:
        gc.enable()
    assert left == [None]
