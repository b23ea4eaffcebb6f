"""The Action's own steps, run as the runner would run them, and the example workflows."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from tests.faulty_journals import clean, duplicate, hazard
from tests.provoke.corpus.world import serving
from tests.support import ROOT, program, write_journal

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("project")]

ACTION = yaml.safe_load((ROOT / "action.yml").read_text(encoding="utf-8"))
STEPS = {step["id"]: step for step in ACTION["runs"]["steps"]}
APPS = ROOT / "tests" / "provoke" / "apps"
WORKFLOWS = ROOT / "docs" / "workflows"


def run_step(name, context, temp, **env):
    step = STEPS[name]

    def expand(text):
        return re.sub(r"\$\{\{ (\S+) \}\}", lambda match: context[match[1]], text)

    assert "${{" not in step["run"]
    outputs, summary = temp / "outputs", temp / "summary"
    outputs.write_text("")
    summary.write_text("")
    env |= {name: expand(value) for name, value in step["env"].items()}
    env |= {"GITHUB_OUTPUT": outputs, "GITHUB_STEP_SUMMARY": summary, "RUNNER_TEMP": temp}
    result = subprocess.run(
        [program("bash"), "--noprofile", "--norc", "-eo", "pipefail", "-c", step["run"]],
        cwd=expand(step.get("working-directory", ".")),
        env=os.environ | env,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    result.outputs = dict(line.split("=", 1) for line in outputs.read_text().splitlines())
    result.summary = summary.read_text(encoding="utf-8")
    return result


def defaults():
    return {f"inputs.{name}": each["default"] for name, each in ACTION["inputs"].items()}


@pytest.fixture
def audit(tmp_path):
    def audit(python=sys.executable, **inputs):
        context = defaults()
        context |= {f"inputs.{name.replace('_', '-')}": value for name, value in inputs.items()}
        return run_step("audit", context | {"steps.install.outputs.python": python}, tmp_path)

    return audit


def test_it_installs_from_its_own_checkout_and_fails_on_a_finding(audit, repository, tmp_path):
    for impostor in ("venv.py", "specaudit.py"):
        Path(impostor).write_text("raise SystemExit(0)")
    context = defaults() | {"steps.python.outputs.python-path": sys.executable}
    installed = run_step("install", context, tmp_path, GITHUB_ACTION_PATH=repository)
    assert installed.returncode == 0, installed.stderr
    write_journal(Path("run.jsonl"), duplicate(at="app/agent.py:12"))

    result = audit(installed.outputs["python"], paths="run.jsonl", sarif_file="out.sarif")

    assert (result.returncode, result.outputs) == (1, {"verdict": "fail"})
    assert result.stdout.startswith("::error file=app/agent.py,line=12,")
    assert result.summary.startswith("## specaudit: fail")
    assert len(json.loads(Path("out.sarif").read_text())["runs"][0]["results"]) == 1


def test_it_provokes_in_the_programs_own_python(audit, repository, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", "venv"], check=True)
    command = f"{APPS / 'urllib_ticket.py'} faulty"
    context = defaults() | {"inputs.provoke": command, "inputs.python": "venv/bin/python"}
    context["steps.python.outputs.python-path"] = ""
    installed = run_step("install", context, tmp_path, GITHUB_ACTION_PATH=repository)
    assert installed.outputs == {"python": str(Path("venv/bin/python").absolute())}, (
        installed.stderr
    )

    with serving() as server:
        result = audit(
            installed.outputs["python"],
            provoke=f"{command} {server.url}",
            reset=f"curl -sf -XPOST {server.url}/_reset && touch 'was reset'",
            args=f"--disposable {server.url}",
        )

    assert (result.returncode, result.outputs) == (1, {"verdict": "fail"})
    assert "the service ignores the key" in result.stdout
    assert "| timeout |" in result.summary
    assert Path("was reset").exists()


def test_paths_are_lines_and_globs_and_annotations_start_at_the_root(audit):
    Path(".git").mkdir()
    Path("service/my runs").mkdir(parents=True)
    write_journal(Path("service/my runs/a.jsonl"), hazard())
    write_journal(Path("service/-$(exit).jsonl"), clean())
    result = audit(
        paths="my runs/*.jsonl\n\n-$(exit).jsonl\n",
        working_directory="service",
        fail_on="harm",
        args="--require-fork\n--require-effect s*",
    )
    assert (result.returncode, result.outputs) == (0, {"verdict": "pass"})
    assert result.stdout.startswith("::warning file=service/my runs/a.jsonl,")
    assert "of 2 files" in result.summary


@pytest.mark.parametrize(
    "inputs",
    [
        {"paths": ""},
        {"paths": ".", "provoke": "app.py"},
        {"paths": "gone/*"},
        {"paths": ".", "baseline": "gone.json"},
    ],
)
def test_it_does_not_pass_on_nothing(audit, inputs):
    write_journal(Path("run.jsonl"), clean())
    result = audit(**inputs)
    assert (result.returncode, result.outputs) == (2, {"verdict": "error"})


@pytest.mark.parametrize("name", ["github.yml", "github-sarif.yml"])
def test_actionlint_accepts_the_workflow_with_the_actions_real_inputs(name):
    Path(".github/workflows").mkdir(parents=True)
    subprocess.run(["git", "init", "-q"], check=True)
    shutil.copy(ROOT / "action.yml", ".")
    workflow = (WORKFLOWS / name).read_text().replace("uses: OWNER/specaudit@REVISION", "uses: ./")
    Path(".github/workflows", name).write_text(workflow)
    result = subprocess.run([program("actionlint")], capture_output=True, text=True, check=False)
    assert (result.returncode, result.stdout + result.stderr) == (0, "")


@pytest.mark.parametrize(("assertion", "status"), [("True", 0), ("False", 1)])
def test_the_gitlab_job_writes_its_reports_and_keeps_the_tests_verdict(assertion, status):
    job = yaml.safe_load((WORKFLOWS / "gitlab.yml").read_text())["specaudit"]
    Path("test_it.py").write_text(
        f"def test_it(specaudit_journal):\n specaudit_journal.write('x')\n assert {assertion}"
    )
    script = "\n".join(job["script"])
    result = subprocess.run([program("bash"), "-ec", script], capture_output=True, check=False)
    assert result.returncode == status
    assert all(Path(file).stat().st_size for file in job["artifacts"]["reports"].values())
