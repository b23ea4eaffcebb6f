"""The plugin, in pytest runs of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import run

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]

PRELUDE = """
import uuid, pytest

def send(journal, effect="notify", times=2):
    intent = str(uuid.uuid4())
    for _ in range(times):
        journal.effect(effect, intent=intent)
"""


def write_tests(source, name="test_it.py"):
    Path(name).write_text(PRELUDE + source)


def run_pytest(*args):
    command = [sys.executable, "-m", "pytest", "-rA", *args]
    result = subprocess.run(command, capture_output=True, encoding="utf-8", check=False)
    found = re.findall(r"^(PASSED|FAILED|ERROR|XFAIL) \S+::(\S+)", result.stdout, re.MULTILINE)
    result.outcomes = {name: outcome for outcome, name in found}
    return result


def test_each_test_gets_the_outcome_that_its_journal_deserves():
    Path("specaudit.toml").write_text('[effects.search]\nclass = "pure"')
    write_tests("""
@pytest.fixture
def moved(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

@pytest.fixture
def engine(specaudit_journal):
    specaudit_journal.fork("u", ["A", "B"])
    yield specaudit_journal
    specaudit_journal.merge("u", ["A"])

def test_first_and_elsewhere(moved, specaudit_journal):
    send(specaudit_journal, "search")

def test_duplicate(specaudit_journal):
    send(specaudit_journal)

def test_silent(specaudit_journal):
    pass

def test_never_writes(specaudit_path):
    pass

def test_own_writer(specaudit_path):
    specaudit_path.write_text('{"type": "write", "resource": "plan"}')

def test_own_failure(specaudit_journal):
    send(specaudit_journal, "refund")
    raise KeyError("mine")

def test_skips(specaudit_journal):
    pytest.skip()

@pytest.mark.xfail(strict=True)
def test_expected(specaudit_journal):
    send(specaudit_journal)

def test_merged_in_teardown(engine):
    pass

def test_leaks_in_teardown(engine):
    engine.write("plan", branch="B")

def test_late(specaudit_journal, request):
    specaudit_journal.write("plan")
    request.addfinalizer(lambda: send(specaudit_journal))

@pytest.mark.specaudit(require_effects=["charge"])
def test_required(specaudit_journal):
    send(specaudit_journal, times=1)

@pytest.mark.specaudit(ignore="key-scope")
def test_other_rules(specaudit_journal):
    send(specaudit_journal)

@pytest.mark.specaudit(require_efect="x")
def test_misspelt(specaudit_journal):
    send(specaudit_journal, times=1)

@pytest.mark.specaudit(require_fork=True)
def test_no_fixture():
    pass
""")
    result = run_pytest()
    assert result.outcomes == {
        "test_first_and_elsewhere": "PASSED",
        "test_duplicate": "FAILED",
        "test_silent": "FAILED",
        "test_never_writes": "FAILED",
        "test_own_writer": "PASSED",
        "test_own_failure": "FAILED",
        "test_expected": "XFAIL",
        "test_merged_in_teardown": "PASSED",
        "test_leaks_in_teardown": "ERROR",
        "test_late": "ERROR",
        "test_required": "FAILED",
        "test_other_rules": "PASSED",
        "test_misspelt": "ERROR",
        "test_no_fixture": "ERROR",
    }
    assert "test_it.py:7" in result.stdout
    assert re.search(r"(?s)KeyError.*specaudit call.*duplicate-effect\]: refund", result.stdout)


def test_unittest_cases_are_audited_unless_they_skip():
    write_tests("""
import unittest
@pytest.mark.usefixtures("journal")
class TestIt(unittest.TestCase):
    def test_duplicate(self): send(self.journal)
    def test_skips(self): self.skipTest("not today")

@pytest.fixture
def journal(request, specaudit_journal):
    request.cls.journal = specaudit_journal
""")
    result = run_pytest()
    assert result.outcomes == {"test_duplicate": "FAILED"}
    assert re.search(r"audited: \d+ rules found 1 harm", result.stdout)


def test_a_run_that_does_not_use_it_loads_nothing_but_the_hooks():
    write_tests("""
import sys
def test_it():
    assert {name for name in sys.modules if name.startswith(("specaudit", "msgspec"))} == {
        "specaudit", "specaudit.pytest_plugin"
    }
""")
    Path("specaudit.toml").write_text("not TOML")
    assert run_pytest().returncode == 0


def test_the_baseline_gathers_every_workers_faults_and_a_partial_run_drops_none():
    Path("specaudit.toml").write_text('baseline = "baseline.json"')
    for effect in ("charge", "notify"):
        test = f"def test_it(specaudit_journal): send(specaudit_journal, '{effect}')"
        write_tests(test, f"test_{effect}.py")

    def effects():
        return [each["effect"] for each in json.loads(Path("baseline.json").read_text())["faults"]]

    assert "cannot read the baseline" in run_pytest().stdout
    assert run_pytest("--specaudit-update-baseline", "-p", "xdist.plugin", "-n2").returncode == 0
    assert effects() == ["charge", "notify"]
    assert run_pytest("--specaudit-update-baseline", "test_notify.py").returncode == 0
    assert effects() == ["charge", "notify"]
    write_tests("def test_it(specaudit_journal): assert False", "test_charge.py")
    assert "not updated" in run_pytest("--specaudit-update-baseline").stdout
    assert effects() == ["charge", "notify"]
    os.remove("test_charge.py")
    assert "stale: harm duplicate-effect of effect charge" in run_pytest("test_notify.py").stdout


def test_configured_requirements_hold_over_the_whole_run():
    Path("specaudit.toml").write_text('require_effects = ["notify", "charge"]')
    write_tests("""
@pytest.mark.parametrize("effect", open("effects").read().split())
def test_it(specaudit_journal, effect):
    send(specaudit_journal, effect, times=1)
""")
    Path("effects").write_text("notify charge")
    assert run_pytest().returncode == 0
    partial = run_pytest("-k", "notify")
    assert (partial.returncode, "not checked" in partial.stdout) == (0, True)
    Path("effects").write_text("notify search")
    whole = run_pytest()
    assert (whole.returncode, "'charge' is never called" in whole.stdout) == (1, True)
    Path("effects").write_text("")  # which skips the test
    assert run_pytest().returncode == 1
    assert run_pytest("--collect-only").returncode == 0


def test_hazards_that_do_not_fail_are_shown_and_kept_journals_start_afresh():
    write_tests("""
@pytest.mark.parametrize("name", ["a/b", "a-b"])
def test_it(specaudit_journal, name):
    specaudit_journal.fork("u", ["A"])
""")
    for _ in range(2):
        result = run_pytest("--specaudit-fail-on=harm", "--specaudit-journals", "kept")
        assert (result.returncode, "hazard[unresolved-unit]" in result.stdout) == (0, True)
    assert [file.read_text().count("\n") for file in Path("kept").iterdir()] == [1, 1]


def test_the_langgraph_fixture_catches_a_retried_tool():
    pytest.importorskip("langgraph")
    Path("specaudit.toml").write_text('[effects.notify]\nclass = "irreversible"')
    write_tests('''
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

@tool
def notify(customer: str) -> str:
    """Tell the customer."""
    return "sent"

@pytest.mark.specaudit(require_effects="notify")
@pytest.mark.parametrize("failures", [0, 1])
def test_it(specaudit_langgraph, failures):
    left = [ConnectionError()] * failures

    def tell(state):
        notify.invoke({"customer": "c-41"})
        if left:
            raise left.pop()
        return {}

    retry = RetryPolicy(initial_interval=0, jitter=False)
    graph = StateGraph(dict).add_node(tell, retry_policy=retry).add_edge(START, "tell")
    graph.compile().invoke({})
''')
    result = run_pytest()
    assert result.outcomes == {"test_it[0]": "PASSED", "test_it[1]": "FAILED"}
    assert "harm[duplicate-effect]" in result.stdout


CLIENT = """
import httpx

def charge(lost_replies=0):
    lost = [httpx.ReadTimeout("lost")] * lost_replies

    def service(request):
        if lost:
            raise lost.pop()
        return httpx.Response(201, json={"id": str(uuid.uuid4())})

    for _ in range(3):
        try:
            client = httpx.Client(transport=httpx.MockTransport(service))
            return client.post("https://pay.example/charges", json={"cents": 500})
        except httpx.TimeoutException:
            pass
"""


@pytest.mark.parametrize("workers", [[], ["-p", "xdist.plugin", "-n2"]], ids=["alone", "xdist"])
def test_one_switch_audits_every_test(workers):
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    write_tests(
        CLIENT
        + """
import specaudit

def test_no_effects(): pass

@pytest.mark.parametrize("n", [1, 2])
def test_same_call(n): charge()

def test_retry(): charge(1)

@pytest.mark.specaudit(ignore="key-scope")
def test_allowed(): charge(1)

@pytest.mark.specaudit(require_effects="POST */refunds")
def test_required(): pass

def test_with_the_fixture(specaudit_langgraph): charge(1)

def test_with_a_journal(specaudit_journal): send(specaudit_journal, times=1)

def test_mocks_open(monkeypatch):
    charge()
    monkeypatch.setattr("builtins.open", None)
    monkeypatch.setattr("io.open", None)

@pytest.fixture(scope="module")
def seeded(): charge(1)

def test_in_a_modules_fixture(seeded): pass

@pytest.fixture
def unit():
    with specaudit.fork("plan") as unit:
        yield unit
        unit.keep("A")

def test_kept_in_teardown(unit):
    with unit.branch("A"): pass
"""
    )
    result = run_pytest("--specaudit", "--specaudit-journals", "kept", *workers)
    assert result.outcomes == {
        "test_no_effects": "PASSED",
        "test_same_call[1]": "PASSED",
        "test_same_call[2]": "PASSED",
        "test_retry": "FAILED",
        "test_allowed": "PASSED",
        "test_required": "FAILED",
        "test_with_the_fixture": "FAILED",
        "test_with_a_journal": "PASSED",
        "test_mocks_open": "PASSED",
        "test_in_a_modules_fixture": "FAILED",
        "test_kept_in_teardown": "PASSED",
    }
    assert "blind spot" not in result.stdout
    assert run("check", "kept").returncode == 1


@pytest.mark.parametrize("switch", ["option", "autouse"])
def test_a_test_may_have_no_effects_but_a_run_may_not(switch):
    if switch == "autouse":
        fixture = "import pytest\n@pytest.fixture(autouse=True)\ndef on(specaudit_langgraph): yield"
        Path("conftest.py").write_text(fixture)
    options = ["--specaudit"] * (switch == "option")
    write_tests("def test_idle(): pass")
    result = run_pytest(*options)
    assert (result.returncode, result.outcomes) == (1, {"test_idle": "PASSED"})
    assert "no test sent a request" in result.stdout
    write_tests(CLIENT + "def test_busy(): charge()", "test_busy.py")
    assert run_pytest(*options).returncode == 0


def test_what_a_sessions_worker_does_for_later_tests_fails_the_run():
    Path("worker.py").write_text(PRELUDE + CLIENT + "print(flush=True); input(); charge(1)")
    write_tests("""
import subprocess, sys

@pytest.fixture(scope="session")
def worker():
    with subprocess.Popen([sys.executable, "worker.py"], stdin=-1, stdout=-1) as process:
        process.stdout.readline()
        yield process

def test_first(worker): pass
def test_second(worker): worker.communicate(b"go\\n")
""")
    result = run_pytest("--specaudit")
    assert (result.returncode, set(result.outcomes.values())) == (1, {"PASSED"})
    assert "harm[duplicate-effect]" in result.stdout


def test_a_whole_run_in_one_record_keeps_its_tests_apart_and_raises_no_warning():
    Path("pytest.ini").write_text("[pytest]\nfilterwarnings = error")
    write_tests(
        CLIENT
        + """
import threading

@pytest.mark.parametrize("n", [1, 2])
def test_it(n):
    thread = threading.Thread(target=charge)
    thread.start()
    thread.join()
"""
    )
    assert "2 passed" in run("record", "-o", "run.jsonl", "--", "-m", "pytest").stdout
    assert run("check", "run.jsonl").returncode == 0


def test_a_bad_configuration_stops_the_run_once():
    Path("specaudit.toml").write_text("not TOML")
    write_tests("def test_it(): pass")
    result = run_pytest("--specaudit")
    assert (result.returncode, result.stderr.count("specaudit.toml")) == (4, 1)


def test_an_option_of_provoking_is_not_silently_ignored():
    assert "needs --specaudit-provoke" in run_pytest("--specaudit-fault", "x").stderr
