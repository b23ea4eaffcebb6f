"""`specaudit.fork`, however the program runs its branches."""

import asyncio
import multiprocessing
import subprocess
import sys
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import httpx
import pytest

import specaudit
from tests.support import ROOT, program, run

pytestmark = pytest.mark.usefixtures("project")


def work(name):
    if name == "A":
        Path("override").write_text("staging")
    else:
        Path("override").read_text()


def marked(unit, name):
    with unit.branch(name):
        work(name)


def finish(worker):
    worker.start()
    worker.join()


def in_threads(unit):
    for name in "AB":
        finish(threading.Thread(target=marked, args=(unit, name)))


def in_threads_of_the_branch(unit):
    for name in "AB":
        with unit.branch(name):
            finish(threading.Thread(target=work, args=(name,)))


def in_jobs_that_outlast_the_block(unit):
    gate = threading.Event()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(gate.wait)
        for name in "AB":
            with unit.branch(name):
                pool.submit(work, name)
        gate.set()


def in_tasks(unit):
    async def branch(name):
        with unit.branch(name):
            await asyncio.sleep(0)  # so that both blocks are open at once
            work(name)

    async def main():
        await asyncio.gather(branch("A"), branch("B"))

    asyncio.run(main())


def in_a_process_pool(unit):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(marked, unit, "A").result()
        with unit.branch("B"):
            pool.submit(work, "B").result()


def in_forked_processes(unit):
    for name in "AB":
        with unit.branch(name):
            finish(multiprocessing.get_context("fork").Process(target=work, args=(name,)))


def in_python_children(unit):
    for name, code in ("A", "open('override', 'w').write('x')"), ("B", "open('override')"):
        with unit.branch(name):
            subprocess.run([sys.executable, "-c", code], check=True)


def rules(**options):
    audit = specaudit.audit("run.jsonl", **options)
    assert audit.errors == []
    return [finding.rule for finding in audit.findings]


@pytest.mark.parametrize(
    "branches",
    [
        in_threads,
        in_threads_of_the_branch,
        in_jobs_that_outlast_the_block,
        in_tasks,
        in_forked_processes,
        pytest.param(in_a_process_pool, marks=pytest.mark.slow),
        pytest.param(in_python_children, marks=pytest.mark.slow),
    ],
)
def test_work_belongs_to_its_branch(branches):
    with specaudit.record("run.jsonl"):
        with specaudit.fork("plan") as unit:
            branches(unit)
            unit.keep("B")
        Path("override").unlink()
    [finding] = specaudit.audit("run.jsonl").findings
    assert finding.message.startswith("B was kept, but it read a value that A wrote")


@pytest.mark.parametrize(
    ("keeps", "expected"),
    [
        ([("A", "B")], []),
        ([(["A", "B"],)], []),
        ([("A",), ("B",)], []),
        ([()], []),
        ([(None,)], []),
        ([("B",)], ["aborted-read"]),
        ([], ["unresolved-unit"]),
    ],
)
def test_ways_to_name_the_winners(keeps, expected):
    with specaudit.record("run.jsonl"):
        with specaudit.fork("plan") as unit:
            in_threads(unit)
        for names in keeps:
            unit.keep(*names)
        Path("override").unlink()
    assert rules() == expected


@pytest.mark.parametrize("daemon", [False, True])
def test_a_thread_that_outlasts_its_branch_is_a_blind_spot_unless_it_is_a_worker(daemon):
    gate = threading.Event()
    with specaudit.record("run.jsonl"), specaudit.fork("plan") as unit:
        with unit.branch("A"):
            threading.Thread(target=gate.wait, daemon=daemon).start()
        gate.set()
        unit.keep("A")
    spots = specaudit.audit("run.jsonl").summary.blind_spots
    assert ["enter unit.branch inside the thread" in spot for spot in spots] == [True] * (
        not daemon
    )


@pytest.mark.parametrize(
    ("second", "expected"), [("order-1", set()), ("order-2", {"key-collision"})]
)
def test_a_key_may_be_used_again_only_by_a_fork_of_the_same_name(second, expected):
    client = httpx.Client(transport=httpx.MockTransport(lambda request: httpx.Response(201)))
    with specaudit.record("run.jsonl"):
        for name in ("order-1", second):
            with specaudit.fork(name) as unit:
                for branch in "AB":
                    with unit.branch(branch):
                        client.post(
                            "https://mail.example/notices", headers={"Idempotency-Key": "k"}
                        )
                unit.keep("B")
    assert set(rules()) == expected


def test_branches_whose_names_are_secrets_stay_apart():
    first, second = (f"sk_live_hunter{number}00000000000000000" for number in (12, 13))
    with specaudit.record("run.jsonl"), specaudit.fork("plan") as unit:
        with unit.branch(first):
            Path(f"{second}.json").write_text("staging")
        with unit.branch(second):
            Path(f"{second}.json").read_text()
        unit.keep(second)
        Path(f"{second}.json").unlink()
    assert rules() == ["aborted-read"]
    assert "hunter" not in Path("run.jsonl").read_text()


def test_a_fork_that_raises_keeps_nobody():
    def fail():
        with specaudit.fork("plan") as unit:
            in_threads(unit)
            raise KeyError("mine")

    with specaudit.record("run.jsonl"), pytest.raises(KeyError, match="mine"):
        fail()
    assert rules() == ["leaked-write"]


def test_a_misspelt_winner_is_an_error_of_the_audit_and_not_of_the_program():
    with specaudit.record("run.jsonl"), specaudit.fork("plan") as unit:
        with unit.branch("courier"):
            pass
        unit.keep("curier")
    [error] = specaudit.audit("run.jsonl").errors
    assert "keeps 'curier', but has no such branch" in error.message
    assert "did you mean 'courier'" in error.message


@pytest.mark.slow
def test_without_a_recording_nothing_is_imported():
    code = """
import contextlib, sys, typing, specaudit
before = set(sys.modules)
with specaudit.fork("plan") as unit, unit.branch("A"):
    unit.keep("A")
print(*sorted(set(sys.modules) - before - {"__future__", "collections.abc"}))
"""
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert output.split() == ["specaudit.recorder", "specaudit.recorder.branches"]


@pytest.mark.slow
def test_a_tree_search_inside_one_node_leaves_the_losers_bookings():
    from langchain_core.tools import tool
    from langgraph.graph import START, StateGraph

    @tool
    def book(hotel: int) -> str:
        """Book a room."""
        return "ok"

    def expand(state):
        with specaudit.fork("hotels") as unit:
            for hotel in (1, 2, 3):
                with unit.branch(hotel):
                    book.invoke({"hotel": hotel})
            unit.keep(3)
        return {}

    with specaudit.record("run.jsonl"):
        StateGraph(dict).add_node(expand).add_edge(START, "expand").compile().invoke({})
    Path("specaudit.toml").write_text('[effects.book]\nclass = "irreversible"')
    assert rules(select=["orphaned-effect", "duplicate-effect"]) == ["orphaned-effect"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("command", "truth", "harms"),
    [
        ("fork_notice.py", "received: 2", ["duplicate-effect"]),
        ("fork_notice.py --fixed", "received: 1", []),
        ("fork_scratch.py", "migrate staging-db", ["aborted-read"]),
        ("fork_scratch.py --shell", "migrate staging-db", ["aborted-read"]),
        ("fork_scratch.py --fixed", "migrate production-db", []),
    ],
)
def test_the_examples(command, truth, harms):
    script, *flags = command.split()
    if "--shell" in flags:
        program("strace")
    assert (
        truth in run("record", "-o", "run.jsonl", "--", ROOT / "examples" / script, *flags).stdout
    )
    audit = specaudit.audit("run.jsonl")
    assert sorted({each.rule for each in audit.findings if each.kind == "harm"}) == harms
    assert audit.verdict == ("fail" if harms else "pass")


def test_a_stored_record_of_format_2_still_opens():
    [finding] = specaudit.audit(Path(__file__).with_name("forked_record.jsonl")).findings
    assert (finding.rule, finding.resource) == ("aborted-read", "override")


def test_a_branch_can_decorate_a_function_or_a_coroutine():
    with specaudit.record("run.jsonl"), specaudit.fork("plan") as unit:

        @unit.branch("A")
        async def first():
            await asyncio.sleep(0)
            work("A")

        asyncio.run(first())
        unit.branch("B")(work)("B")
        unit.keep("B")
        with pytest.raises(TypeError, match="generator"):
            unit.branch("C")(lambda: (yield))
    assert "aborted-read" in {finding.rule for finding in specaudit.audit("run.jsonl").findings}


@pytest.mark.parametrize(("line", "is_traced"), [("sudo true", False), ("# sudo true", True)])
@pytest.mark.parametrize("command", ["sh bin/deploy.sh", "bin/deploy.sh && true"])
def test_a_script_that_may_need_privileges_is_not_traced(command, line, is_traced):
    program("strace")
    Path("bin").mkdir()
    Path("bin/lib.sh").write_text(f"install() {{\n  :\n  {line}\n}}\n")
    Path("bin/deploy.sh").write_text(
        '#!/bin/sh\n. "$(dirname "$0")/lib.sh"\ngrep TracerPid /proc/self/status\n'
    )
    Path("bin/deploy.sh").chmod(0o755)
    with specaudit.record("run.jsonl"), specaudit.fork("plan") as unit, unit.branch("A"):
        tracer = subprocess.check_output(command, shell=True).split()[1]
    assert (tracer != b"0") == is_traced
