import asyncio
import os
import threading
from collections import UserDict

import pytest

from specaudit import (
    BranchLostError,
    EffectSpec,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
)
from specaudit.guard.storage.local import LocalStorage
from tests.guard.world import Gate, failing
from tests.support import found


def test_a_cancelled_call_in_a_thread_is_in_flight_until_it_ends(guard, world):
    gate = world.fault = Gate()

    async def main():
        call = asyncio.create_task(guard.call_async("capture", "pay"))
        await asyncio.to_thread(gate.reached.wait)
        call.cancel()
        await asyncio.wait([call])
        threading.Timer(0.05, gate.opened.set).start()
        await guard.recover_async()

    asyncio.run(main())
    assert (len(world.requests), guard.owed(), found(guard.path)) == (1, [], [])


def test_a_cancelled_merge_is_finished_as_its_block_ends(guard):
    keys, request_task = [], []

    async def post(request):
        keys.append(request.key)
        if len(keys) == 1:
            request_task[0].cancel()
            await asyncio.sleep(10)

    async def main():
        request_task.append(asyncio.current_task())
        async with guard.fork("u", 1) as unit:
            await unit[1].call_async("post", "notice")
            await guard.commit_async(unit[1])

    guard.register_effect(EffectSpec("post", "deferred", post))
    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (len(keys), len(set(keys)), guard.owed(), found(guard.path)) == (2, 1, [], [])


def test_blocking_on_an_async_effect_in_a_loop_is_an_error_and_no_deadlock(guard):
    async def slow(request):
        started.set()
        await asyncio.sleep(0.01)
        return "done"

    async def main():
        with pytest.raises(TypeError, match="_async"):
            guard.call("slow", "one")
        call = asyncio.create_task(guard.call_async("slow", "two"))
        await started.wait()
        with pytest.raises(SpeculationInvariantError, match="_async"):
            guard.call("slow", "two")
        await call

    started = asyncio.Event()
    guard.register_effect(EffectSpec("slow", "irreversible", slow))
    asyncio.run(main())
    assert (guard.call("slow", "one").result, found(guard.path)) == ("done", [])


def test_the_loops_thread_touches_neither_the_disk_nor_the_store(tmp_path, world, monkeypatch):
    threads = set()

    class Store(UserDict):
        def __contains__(self, name):
            threads.add(threading.current_thread())
            return super().__contains__(name)

    async def work(branch):
        await branch.write_async("plan", await branch.read_async("plan", "") + branch.name)
        await branch.write_async("note", b"")
        await branch.read_bytes_async("note")
        await branch.delete_async("note")
        await branch.note_async(f"has {await branch.list_async()}")
        await branch.call_async("hold", branch.name)
        await branch.defer_async("capture", "pay", branch.name)

    async def main():
        async with guard:
            await guard.recover_async()
            async with guard.fork("u", ["A", "B"]) as unit:
                await unit.add_async("C")
                await unit.run_async(work)
                await unit.suspend_async()
            async with guard.resume(*await guard.suspended_async()) as unit:
                world.fault = failing("lost", effect="capture")
                with pytest.raises(OwedError):
                    await guard.rollback_and_merge_async(unit["B"], rederive=work)
            await guard.resolve_async(*await guard.owed_async(), happened=False)
            await guard.recover_async()
            return await guard.winners_async("u")

    guard = world.register(SpeculationGuard(tmp_path / "run.jsonl", state := Store(), backoff=0))
    take_turn = LocalStorage._take_turn
    monkeypatch.setattr(os, "fsync", lambda _: threads.add(threading.current_thread()))
    monkeypatch.setattr(
        LocalStorage,
        "_take_turn",
        lambda it: threads.add(threading.current_thread()) or take_turn(it),
    )
    assert asyncio.run(main()) == ["B"]
    assert len(threads) == 1
    assert threading.current_thread() not in threads
    assert (state.data, world.counts()) == ({"plan": "B"}, {"hold": 1, "capture": 1})
    assert found(guard.path) == []
    assert guard.path.read_text().count('"at":"tests/guard/test_asyncio.py:') > 20


def test_rolling_back_aborting_and_closing_can_be_awaited(guard, world, state):
    async def work(branch):
        await branch.write_async(f"{branch.unit.name}/{branch.name}", 1)
        await branch.call_async("hold", branch.name)

    async def main():
        aborted, left_open = guard.fork("u", 2), guard.fork("v", 1)
        await asyncio.gather(aborted.run_async(work), left_open.run_async(work))
        await guard.rollback_branch_async(aborted[1])
        assert (sorted(state), world.counts()) == (["u/2", "v/1"], {"hold": 3})
        with pytest.raises(BranchLostError):
            await work(aborted[1])
        await aborted.abort_async()
        assert (sorted(state), world.counts()) == (["v/1"], {"hold": 1})
        await guard.close_async()

    asyncio.run(main())
    assert (state, world.standing(), found(guard.path)) == ({}, [], [])


@pytest.mark.parametrize("siblings_try", [None, "refused"])
def test_a_winner_that_was_cancelled_while_it_waited_keeps_the_call(guard, world, siblings_try):
    gate, faults = Gate(), failing(siblings_try)
    world.fault = lambda request: gate(request) or faults(request)

    async def main():
        async with guard.fork("u", ["A", "B"]) as unit:
            sibling = asyncio.create_task(unit["A"].call_async("hold", "seat", "12C"))
            await asyncio.to_thread(gate.reached.wait)
            with pytest.raises(TimeoutError):
                await asyncio.wait_for(unit["B"].call_async("hold", "seat", "12C"), 0.02)
            gate.opened.set()
            await asyncio.gather(sibling, return_exceptions=True)
            await guard.commit_async(unit["B"])

    asyncio.run(main())
    assert (world.standing(), found(guard.path)) == ([("hold", "12C")], [])


def test_a_cancellation_during_a_disk_write_leaves_nothing_in_doubt(guard, world, monkeypatch):
    async def order():
        async with guard.fork("u", 1):
            await asyncio.sleep(10)

    async def main():
        for coroutine in order(), guard.call_async("capture", "pay"):
            with guard._worker.lock:  # as a slow disk would, until it has been cancelled
                task = asyncio.create_task(coroutine)
                await asyncio.sleep(0)
                task.cancel()
            await asyncio.wait([task])
            assert task.cancelled()

    asyncio.run(main())
    assert (world.requests, guard.owed(), found(guard.path)) == ([], [], [])


def test_a_forgotten_await_is_reported_by_the_methods_name(guard):
    with pytest.warns(RuntimeWarning, match=r"SpeculationGuard\.commit_async' was never awaited"):
        guard.commit_async()


def test_calls_that_are_gathered_are_queued_in_order(guard, world):
    async def main():
        async with guard.fork("u", 1) as unit:
            await asyncio.gather(*(unit[1].call_async("email", n, n) for n in range(30)))
            await guard.commit_async(unit[1])

    asyncio.run(main())
    assert [args for _, args in world.standing()] == list(range(30))
