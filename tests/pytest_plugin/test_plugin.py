"""The plugin, in pytest runs of their own."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    specaudit_path.write_text('{"type": "note"}')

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
    specaudit_journal.note("fine so far")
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
