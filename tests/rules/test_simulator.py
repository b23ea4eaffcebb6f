"""The auditor against ground truth: runs whose harm is read from the ledger and the store."""

import io
import json
import random
from itertools import islice

import pytest

import specaudit
from tests.simulator import Bug, simulate
from tests.simulator.bulk import write_journal


def test_the_correct_orchestrator_does_no_harm_and_passes():
    for seed in range(300):
        run = simulate(seed)
        audit = specaudit.audit(run.journal)
        assert run.harms() == [], f"seed {seed}"
        assert audit.verdict == "pass", f"seed {seed}: {audit.findings} {audit.errors}"


@pytest.mark.parametrize("bug", Bug, ids=lambda bug: bug.name.lower())
def test_a_bug_does_harm_and_every_harmful_run_fails(bug):
    runs = ((seed, simulate(seed, [bug])) for seed in range(400))
    harmful = dict(islice(((seed, run) for seed, run in runs if run.harms()), 12))
    assert harmful, f"no harm came of an orchestrator that {bug.value}"
    for seed, run in harmful.items():
        assert specaudit.audit(run.journal).verdict == "fail", f"seed {seed}: {run.harms()}"


def test_bugs_do_not_hide_each_other():
    for seed in range(150):
        bugs = random.Random(seed).sample(list(Bug), 3)
        run = simulate(seed, bugs)
        allowed = {"fail"} if run.harms() else {"pass", "fail"}
        assert specaudit.audit(run.journal).verdict in allowed, f"seed {seed}: {bugs}"


def test_a_forced_winner_changes_nothing_before_its_merge():
    for seed in range(20):
        free = simulate(seed).journal
        at, merge = next((n, line) for n, line in enumerate(free) if line["type"] == "merge")
        other = "cheap" if merge["winners"] == ["fast"] else "fast"
        forced = simulate(seed, winners={merge["unit"]: other})
        assert forced.journal[: at + 1] == [*free[:at], {**merge, "winners": [other]}]
        assert forced.harms() == []


def test_the_world_can_be_repaired_after_a_run():
    run = next(run for seed in range(40) if (run := simulate(seed, [Bug.SKIP_UNDO])).harms())
    unwanted = {harm.subject for harm in run.harms()}
    services = run.world.services
    for request in services.requests.values():
        if request.call in unwanted:
            services.undo(request, f"repair:{request.key}")
    assert run.harms() == []


@pytest.mark.parametrize(("faulty", "verdict"), [(False, "pass"), (True, "fail")])
def test_a_bulk_journal_has_the_length_and_verdict_asked_for(faulty, verdict):
    out = io.StringIO()
    write_journal(out, 5000, faulty)
    lines = [json.loads(line) for line in out.getvalue().splitlines()]
    assert len(lines) == 5000
    assert [line["ts"] for line in lines] == sorted(line["ts"] for line in lines)
    assert specaudit.audit(lines).verdict == verdict
