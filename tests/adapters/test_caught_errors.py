"""A request succeeds, the step after it fails, and the function that made both catches that."""

import asyncio
import queue
import runpy
import sqlite3
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager, suppress

import pytest
import requests

from specaudit.recorder import lines
from tests.adapters.shop import audited
from tests.adapters.support import CORES, rules, traced

FAULTY, HEALTHY = [], []


def faulty(program):
    FAULTY.append(program)
    return program


def healthy(program):
    HEALTHY.append(program)
    return program


class Job:
    """Its charges succeed, and each of `faults` says what the next save meets."""

    def __init__(self, shop):
        self.url, self.faults = shop.url, [ValueError]

    def charge(self, order="o1"):
        return requests.post(f"{self.url}/charges", json={"order": order}, timeout=5).json()

    def save(self):
        if self.faults and (fault := self.faults.pop(0)):
            raise fault

    def succeeds(self):
        try:
            self.charge()
            self.save()
        except ValueError:
            return False
        return True

    def run(self, order="o1"):
        self.charge(order)
        self.save()


@faulty
def until_a_helper_says_yes(job):
    while not job.succeeds():
        time.sleep(0.001)


@faulty
def with_any(job):
    any(job.succeeds() for _ in range(3))


@faulty
def by_recursion_after_the_handler(job):
    try:
        job.charge()
        return job.save()
    except KeyError:
        return None
    except ValueError:
        pass
    return by_recursion_after_the_handler(job)


@faulty
def with_the_error_as_a_result(job):
    def once():
        try:
            return job.run(), None
        except ValueError as error:
            return None, error

    errors = []
    while error := once()[1]:
        errors.append(error)


@faulty
def by_a_status(job):
    row = {"status": "pending"}
    while row["status"] != "done":
        try:
            job.charge()
            job.save()
            row["status"] = "done"
        except ValueError:
            row["status"] = "failed"


@faulty
def in_a_second_pass_over_those_that_failed(job):
    failed = []
    for order in ("o1", "o2"):
        try:
            job.charge(order)
            job.save()
        except ValueError:
            failed.append(order)
    for order in failed:
        job.charge(order)


@faulty
def from_an_outbox_whose_transaction_rolls_back(job):
    with closing(sqlite3.connect(":memory:")) as database:
        database.executescript("CREATE TABLE outbox (id); INSERT INTO outbox VALUES ('o1')")
        while rows := database.execute("SELECT id FROM outbox").fetchall():
            try:
                with database:
                    database.execute("DELETE FROM outbox")
                    job.charge(rows[0][0])
                    job.save()
            except ValueError:
                continue


@faulty
def after_an_error_of_its_own_line(job):
    def field(name):
        try:
            return job.charge()[name]
        except KeyError:
            return None

    return field("status") or field("id")


@faulty
def under_suppress(job):
    def once():
        with suppress(KeyError, ValueError):
            job.charge()
            job.save()
            return True
        return False

    return once() or once()


@faulty
def under_a_context_manager_that_swallows(job):
    class Attempt:
        def __enter__(self):
            return self

        def __exit__(self, kind, *_):
            self.failed = kind is not None
            return True

    for _ in range(3):
        with Attempt() as attempt:
            job.charge()
            job.save()
        if not attempt.failed:
            break


@faulty
def in_a_pool(job):
    with ThreadPoolExecutor() as pool:
        while pool.submit(job.run).exception():
            time.sleep(0.001)


@faulty
def after_a_gather(job):
    async def run(order):
        job.run(order)

    async def main():
        errors = await asyncio.gather(run("o1"), run("o2"), return_exceptions=True)
        if errors[0]:
            await run("o1")

    asyncio.run(main())


@contextmanager
def noting(errors):
    try:
        yield
    except ValueError as error:
        errors.append(error)


@faulty
def under_a_context_manager_of_the_programs_own(job):
    def failures():
        with noting(errors := []):
            job.charge()
            job.save()
        return errors

    return failures() and failures()


@faulty
def with_the_call_on_another_thread(job):
    async def succeeds():
        try:
            await asyncio.to_thread(job.charge)
            job.save()
        except ValueError:
            return False
        return True

    async def main():
        return await succeeds() or await succeeds()

    asyncio.run(main())


@faulty
def with_the_call_in_a_task_of_a_task(job):
    async def charge():
        await asyncio.to_thread(job.charge)

    async def main():
        for _ in range(2):
            try:
                await asyncio.gather(charge())
                job.save()
            except* ValueError:
                job.has_failed = True

    asyncio.run(main())


@healthy
def a_call_by_a_job_that_an_earlier_pass_started(job):
    job.faults = [None, ValueError]
    for work in (job.charge, int, job.charge):
        try:
            with ThreadPoolExecutor() as pool:
                pool.submit(work)
            job.save()
        except ValueError:
            continue


@healthy
def a_poll_whose_first_pass_fails(job):
    for _ in range(3):
        job.succeeds()


@healthy
def a_poll_whose_callee_raises_in_its_first_pass(job):
    for _ in range(3):
        with suppress(ValueError):
            job.run()


@healthy
def an_error_before_the_call_in_the_next_pass(job):
    job.faults = [None, ValueError]
    for _ in range(3):
        try:
            job.save()
            job.charge()
        except ValueError:
            continue


@healthy
def an_error_in_a_block_that_made_no_call(job):
    for _ in range(2):
        try:
            reply = job.charge()
            try:
                job.fee = reply["fee"]
            except KeyError:
                job.fee = 0
        except OSError:
            continue


@healthy
def a_beat_that_waits_for_work(job):
    for _ in range(2):
        try:
            job.charge()
            queue.Queue().get(timeout=0.001)
        except queue.Empty:
            continue


@healthy
def a_beat_that_waits_for_its_stop(job):
    async def main():
        for _ in range(2):
            try:
                job.charge()
                await asyncio.wait_for(asyncio.Event().wait(), 0.001)
            except TimeoutError:
                continue

    asyncio.run(main())


def verdict(program, core, shop):
    @traced(core, __file__)
    def run():
        program(Job(shop))

    return rules(audited(run))


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("program", FAULTY)
def test_a_repeat_after_a_caught_error_is_found(program, core, shop):
    assert verdict(program, core, shop) == {"repeated-effect": 1}
    assert shop.surplus == 1


@pytest.mark.parametrize(
    ("setup", "manager"),
    [
        ("from shop_errors import Quietly", "Quietly()"),
        ("from shop_errors import Quietly as Q", "Q()"),
        ("import shop_errors", "shop_errors.Quietly()"),
        ("from shop_errors import Quietly; quietly = Quietly()", "quietly"),
        ("from shop_tools import errors", "errors.Quietly()"),
        ("from shop_errors import Quietly", "job.quietly"),
    ],
)
def test_a_manager_from_another_file_of_the_program(setup, manager, shop, tmp_path, monkeypatch):
    (tmp_path / "shop_errors.py").write_text(
        "import contextlib\n"
        "class Quietly(contextlib.suppress):\n"
        "    def __init__(self): super().__init__(ValueError)\n"
    )
    (tmp_path / "shop_tools").mkdir()  # a namespace package
    (tmp_path / "shop_tools/errors.py").write_text("from shop_errors import Quietly")
    (tmp_path / "main.py").write_text(
        f"{setup}\n"
        "if 'Quietly' in globals(): job.quietly = Quietly()\n"
        "while True:\n"
        f"    with {manager}:\n"
        "        job.charge()\n"
        "        job.save()\n"
        "        break\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for name in ("shop_errors", "shop_tools", "shop_tools.errors"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    report = audited(lambda: runpy.run_path(str(tmp_path / "main.py"), {"job": Job(shop)}))
    assert rules(report) == {"repeated-effect": 1}


@pytest.mark.parametrize("core", CORES)
@pytest.mark.parametrize("program", HEALTHY)
def test_a_repeat_that_no_error_led_to_passes(program, core, shop):
    assert verdict(program, core, shop) == {}
    assert shop.surplus >= 1


@pytest.mark.parametrize("core", CORES[1:])
def test_a_coverage_tool_measures_the_same(core, shop):
    measured = []

    def run():
        with traced(core, __file__) as measuring:
            for program in FAULTY + HEALTHY:
                program(Job(shop))
        measured.append(sorted(measuring.get_data().lines(__file__)))

    run()
    audited(run)
    assert measured[0] == measured[1] != []


@pytest.mark.parametrize("core", CORES)
def test_the_thread_has_its_own_tracer_again_once_the_block_ends(core, shop):
    @traced(core, __file__)
    def run():
        tracers.append(sys.gettrace())
        Job(shop).succeeds()
        Job(shop).faults.clear()
        tracers.append(sys.gettrace())

    tracers = []
    audited(run)
    assert tracers[0] == tracers[1]


@pytest.mark.parametrize("work", [lambda: None, int])
def test_a_long_block_is_not_traced_to_its_end(work, shop, monkeypatch):
    monkeypatch.setattr(lines, "MOST_EVENTS", 5000)

    def run():
        with suppress(ValueError):
            Job(shop).charge()
            for _ in range(5000):
                work()
            tracers.append(sys.gettrace())

    tracers = [sys.gettrace()]
    audited(run)
    assert tracers[0] is tracers[1]


def test_no_change_of_another_thread_to_a_nonlocal_is_lost(shop, monkeypatch):
    count = changes = 0

    def change():
        nonlocal count
        count += 1

    def in_the_tracer():
        nonlocal changes
        if sys._getframe(2).f_code is run.__code__:
            changes += 1
            thread = threading.Thread(target=change)
            thread.start()
            thread.join()

    def run():
        for attempt in range(3):
            try:
                Job(shop).charge()
                return count, attempt
            except ValueError:
                continue
        return None

    monkeypatch.setattr(lines, "count_event", in_the_tracer)
    audited(run)
    assert count == changes
