"""What the guard adds to each effect, and whether that grows. Run: python -m benchmarks.guard

Times are CPU microseconds of this process, but for the last table, which starts a PostgreSQL
server. The services do nothing, so all of it is overhead.
Except in `one_call`, a call bears its share of the fork, the merge, the undos and the flush.
"""

import gc
import itertools
import multiprocessing
import tempfile
import time
import tracemalloc
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from benchmarks.measure import table
from specaudit import EffectSpec, SpeculationGuard
from tests.guard.postgres import Postgres


def per_effect(calls=10, units=300, *, sync=False, clock=time.process_time):
    """Microseconds for each call of a best-of-three whose branches make `calls` calls each."""
    with _guard(sync) as guard:
        return median(_timed(clock, _best_of, guard, n, 3, calls) for n in range(units))


def one_call(calls=300, units=10):
    """Microseconds for the call alone, with no share of the merge, by what the guard does."""
    kinds = {"sent": (1, "hold"), "shared with a sibling": (2, "hold"), "queued": (1, "notify")}

    def call_all(branch, effect):
        for call in range(calls):
            branch.call(effect, call, {"order": 7, "seat": call})
        return calls

    samples = {kind: [] for kind in kinds}
    with _guard() as guard:
        for name in range(units):
            with guard.fork(name, 2) as unit:
                for kind, (branch, effect) in kinds.items():
                    samples[kind].append(_timed(time.process_time, call_all, unit[branch], effect))
                guard.commit(unit[2])
    return {kind: median(costs) for kind, costs in samples.items()}


def after_earlier_units(counts=(0, 1_000, 10_000), units=200):
    """Microseconds for each call, by how many units the same guard had finished before."""
    figures, done = {}, 0
    with _guard() as guard:
        for count in counts:
            for name in range(done, count):
                _best_of(guard, name, 3, 1)
            done = count + units
            costs = (
                _timed(time.process_time, _best_of, guard, n, 3, 10) for n in range(count, done)
            )
            figures[count] = median(costs)
    return figures


def within_one_unit(sizes=(1_000, 10_000)):
    """Microseconds for each step of one large unit, by its shape and its size."""
    shapes = {
        "long": lambda guard, size: _best_of(guard, "u", 2, size // 2),
        "wide": lambda guard, size: _best_of(guard, "u", size, 1),
        "one hot resource": _hot_resource,
        "many resources": _many_resources,
        "many nested units": _many_nested,
    }
    figures = {name: {} for name in shapes}
    for name, shape in shapes.items():
        for size in sizes:
            with _guard() as guard:
                figures[name][size] = _timed(time.process_time, shape, guard, size)
    return figures


def memory_held(counts=(1_000, 2_000, 4_000)):
    """Bytes of Python memory that a guard has gained, by how many units it has finished."""
    held = {}
    with _guard() as guard:
        tracemalloc.start()
        for done, count in itertools.pairwise([0, *counts]):
            for name in range(done, count):
                _hot_resource(guard, 3, name)
            gc.collect()
            held[count] = tracemalloc.get_traced_memory()[0]
        tracemalloc.stop()
    return held


def calls_a_second(journal, workers, *, units=100, latency=0.0):
    """Wall-clock calls a second over all workers, each a process with units of its own."""
    context = multiprocessing.get_context("spawn")
    barrier = context.Barrier(workers + 1)
    arguments = [(journal, number, units, latency, barrier) for number in range(workers)]
    processes = [context.Process(target=_work, args=each) for each in arguments]
    for process in processes:
        process.start()
    barrier.wait()
    started = time.perf_counter()
    barrier.wait()
    seconds = time.perf_counter() - started
    for process in processes:
        process.join()
    return workers * units * 3 * 10 / seconds


def _work(journal, number, units, latency, barrier):
    with SpeculationGuard(journal) as guard:
        _register(guard, lambda request: time.sleep(latency) if latency else 7)
        barrier.wait()
        for name in range(units):
            _best_of(guard, f"{number}-{name}", 3, 10)
        barrier.wait()


def _register(guard, send):
    release = EffectSpec("release", "idempotent", send)
    guard.register_effect(EffectSpec("hold", "compensable", send, compensator=release))
    guard.register_effect(EffectSpec("notify", "deferred", send))


@contextmanager
def _guard(sync=False):
    with (
        tempfile.TemporaryDirectory() as folder,
        SpeculationGuard(Path(folder, "run.jsonl"), {}, sync=sync) as guard,
    ):
        _register(guard, lambda request: 7)
        yield guard


def _timed(clock, run, *arguments):
    started = clock()
    steps = run(*arguments)
    return (clock() - started) / steps * 1e6


def _best_of(guard, name, branches, calls):
    """A third of the calls are queued, a third shared by all, and a third each branch's own."""
    with guard.fork(name, branches) as unit:
        for index, branch in enumerate(unit):
            for call in range(calls):
                kind = (call + (index if calls == 1 else 0)) % 3
                intent = f"{branch.name} {call}" if kind == 2 else call
                branch.call("hold" if kind else "notify", intent, {"order": 7, "seat": intent})
        guard.commit(unit[1])
    return branches * calls


def _hot_resource(guard, size, name="u"):
    with guard.fork(name, size) as unit:
        for branch in unit:
            branch.write("plan", branch.name)
            branch.call("hold", branch.read("plan"))
        guard.commit(unit[1])
    return size


def _many_resources(guard, size):
    with guard.fork("u", 2) as unit:
        for step in range(size):
            unit[1 + step % 2].write(f"notes/{step}", step)
        guard.commit(unit[1])
    return size


def _many_nested(guard, size):
    with guard.fork("u", 1) as outer:
        for step in range(size):
            with outer[1].fork(step, 2) as inner:
                for branch in inner:
                    branch.write("plan", branch.name)
                guard.commit(inner[1])
        guard.commit(outer[1])
    return size


def main():
    rows = [[kind, f"{cost:.0f}"] for kind, cost in one_call().items()]
    table("Guard: one call", ["the call is", "µs"], rows)
    rows = [[f"{calls}", f"{per_effect(calls):.0f}"] for calls in (1, 10, 100)]
    rows.append(
        ["10, with disk sync (wall)", f"{per_effect(10, 20, sync=True, clock=time.time):.0f}"]
    )
    table("Guard: best of three", ["calls a branch", "µs a call"], rows)
    rows = [[f"{count:,}", f"{cost:.0f}"] for count, cost in after_earlier_units().items()]
    table("Guard: after earlier units", ["units before", "µs a call"], rows)
    rows = [
        [name, f"{size:,}", f"{cost:.0f}"]
        for name, costs in within_one_unit().items()
        for size, cost in costs.items()
    ]
    table("Guard: one large unit", ["shape", "steps", "µs a step"], rows)
    rows = [[f"{count:,}", f"{held / 1000:,.0f}"] for count, held in memory_held().items()]
    table("Guard: memory held", ["units finished", "kB"], rows)
    with tempfile.TemporaryDirectory() as folder, Postgres(fsync=True) as server:
        files = (Path(folder, f"{number}.jsonl") for number in itertools.count())
        rows = [
            [storage, f"{latency * 1000:.0f}"]
            + [f"{calls_a_second(new(), n, latency=latency):,.0f}" for n in (1, 2, 4)]
            for storage, new in [("file", files.__next__), ("PostgreSQL", server.new_journal)]
            for latency in (0, 0.002)
        ]
    table("Guard: calls a second, synced", ["storage", "service, ms", "1 worker", "2", "4"], rows)


if __name__ == "__main__":
    main()
