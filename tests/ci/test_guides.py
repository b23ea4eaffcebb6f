"""The guides, followed as a new user would: each file written, each edit made, each command run."""

import re
import subprocess
from pathlib import Path

import pytest
import yaml

from specaudit.auditor.fingerprint import name_pattern
from specaudit.config import Config, Ignore
from specaudit.report import FORMATS
from tests.faulty_journals import check_json, leak
from tests.guides import follow, run_step
from tests.support import ROOT, SAMPLES, write_journal

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]

DOCS = ROOT / "docs"


def test_the_ci_guide(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    monkeypatch.setenv("PIP_COMPILE", "0")
    subprocess.run(["git", "init", "-q"], check=True)

    def from_here(text):
        text = text.replace("https://github.com/OWNER/specaudit", repository.as_uri())
        text = text.replace("pip install", "pip install --no-deps --no-compile -t ../installed")
        text = text.replace("$ specaudit --install", f"$ HOME={tmp_path} specaudit --install")
        return text.replace("REVISION", "v0")

    assert follow("docs/ci.md", from_here, unstated=(0,)) == 14
    assert (tmp_path / "installed" / "specaudit" / "pytest_plugin").is_dir()
    assert "specaudit" in (tmp_path / ".bashrc").read_text()

    write_journal(Path("journals/a leak.jsonl"), leak())
    run_step("git add . && pre-commit run", "...specaudit...Failed...harm[leaked-write]...")


def test_the_table_of_patterns_is_true():
    table = (DOCS / "ci.md").read_text(encoding="utf-8").split("| a pattern drops")[1]
    rows = re.findall(r"\| `(.*)` \| `(.*)` \|", table.split("\n\n")[0])
    assert rows
    assert [(name, name_pattern(name)) for name, _ in rows] == rows


def test_every_key_format_and_json_field_is_documented():
    configuration = (DOCS / "configuration.md").read_text(encoding="utf-8")
    keys = {*Config.__struct_fields__, *Ignore.__struct_fields__} - {"path"}
    assert [key for key in keys if not re.search(rf"`\[?{key}[`.]", configuration)] == []
    _, report = check_json(SAMPLES / "incident-stale-override.jsonl")
    reports = (DOCS / "reports.md").read_text(encoding="utf-8")
    names = [*FORMATS, *report, *report["summary"], *report["findings"][0]]
    assert [name for name in names if f"`{name}`" not in reports] == []


APP = """
from langchain_core.tools import tool
from langgraph.graph import START, StateGraph
from langgraph.types import RetryPolicy

@tool
def charge(order: str) -> str:
    "Charge."
    return "ok"

def test_graph(specaudit_langgraph):
    failures = [ConnectionError()] * FAILURES
    def pay(_):
        charge.invoke({"order": "o1"})
        if failures:
            raise failures.pop()
    retry = RetryPolicy(initial_interval=0, jitter=False)
    StateGraph(dict).add_node(pay, retry_policy=retry).add_edge(START, "pay").compile().invoke({})

def test_journal(specaudit_journal):
    specaudit_journal.write("stock", "v1")
"""


@pytest.mark.parametrize(
    ("name", "failures"), [("github.yml", 0), ("github-sarif.yml", 1), ("gitlab.yml", 0)]
)
def test_each_workflow_audits_a_langgraph_apps_tests(name, failures):
    Path("test_app.py").write_text(APP.replace("FAILURES", str(failures)))
    Path("specaudit.toml").write_text('[effects.charge]\nclass = "irreversible"')
    workflow = yaml.safe_load((DOCS / "workflows" / name).read_text())
    if "jobs" in workflow:
        steps = workflow["jobs"]["audit"]["steps"]
        script = [step["run"] for step in steps if "-m pytest" in step.get("run", "")]
        [given] = [step["with"] for step in steps if "specaudit@" in step.get("uses", "")]
        script.append(f"specaudit check {given['paths']}")  # as the Action does
    else:
        script = workflow["specaudit"]["script"]
    result = subprocess.run(["bash", "-c", "\n".join(script)], capture_output=True, text=True)
    verdict = "fail" if failures else "pass"
    assert (result.returncode, f"\n{verdict}: " in result.stdout) == (failures, True), result.stdout
    assert "of 2 files" in result.stdout.rpartition(f"\n{verdict}: ")[2]
