"""`plan` and `trace` from Python give what the commands give."""

import json

import pytest

import specaudit
from tests.support import SAMPLES, run

INCIDENT = SAMPLES / "incident-stale-override.jsonl"


def test_a_plan_is_true_only_if_nothing_is_owed_and_all_was_read(tmp_path):
    assert specaudit.plan_repairs(SAMPLES / "clean-run.jsonl")
    assert not specaudit.plan_repairs(INCIDENT)
    assert not specaudit.plan_repairs(tmp_path / "missing.jsonl")


@pytest.mark.slow
def test_the_repairs_are_the_commands():
    path = SAMPLES / "order-fulfilment.jsonl"
    printed = json.loads(run("plan", path, "--format", "json").stdout)
    for name, repairs in specaudit.plan_repairs(path).repairs.items():
        assert [(r.subject.line, r.task, r.log) for r in repairs] == [
            (entry["line"], entry["task"], entry["log"]) for entry in printed[name]
        ]


def test_another_winner():
    assert specaudit.plan_repairs(INCIDENT, winners={"plan-1": "A"}).repairs["rederive"] == []
    [comparison] = specaudit.compare_winners(INCIDENT, "plan-1")
    costs = {each.branch: each.cost.rederive for each in comparison.candidates}
    assert costs == {"A": 0, "B": 1, "C": 1, None: 0}


def test_a_trace():
    trace = specaudit.trace_steps(INCIDENT, line=4)
    assert [(s.line, f.rule) for s in trace.steps for f in s.findings] == [(4, "aborted-read")]
    with pytest.raises(specaudit.UsageError, match="did you mean 'plan-1'"):
        specaudit.trace_steps(INCIDENT, unit="plan-2")


@pytest.mark.slow
def test_a_secret_in_a_name_is_masked(tmp_path):
    url = "postgresql://app:hunter2hunter2@db/orders"
    path = tmp_path / "run.jsonl"
    path.write_text(INCIDENT.read_text().replace("scratch/plan", url))
    assert "hunter2" not in repr(specaudit.plan_repairs(path))
    assert "hunter2" not in repr(specaudit.trace_steps(path, unit="plan-1"))
    for form in ("mermaid", "dot", "graphml"):
        assert "hunter2" not in run("graph", path, "--format", form).stdout
