"""The plan, carried out on simulated services and a store, is judged by their own records."""

import random

import pytest

import specaudit
from tests.incidents import entries, lines_of, load, plan_of
from tests.plan.repairer import Repairer
from tests.simulator import Bug, simulate
from tests.support import CASES

SEEDS = range(14)
# Once the key has been used for two deeds, nothing that is logged later takes that back.
STAYS_IN_THE_AUDIT = {Bug.KEYS_WITHOUT_UNIT: {"key-collision", "undone-winner"}}


def harmful_runs(bug):
    runs = (simulate(seed, [bug]) for seed in range(1000))
    return [run for _, run in zip(SEEDS, (run for run in runs if run.harms()), strict=False)]


def about(harm):
    subject = harm.subject[1] if isinstance(harm.subject, tuple) else harm.subject
    return getattr(subject, "effect", None) or subject.resource


def beyond_the_audit(run):
    """Files whose first version no line shows, so that a later read of it does not look stale."""
    if not run.world.bugs & {Bug.STALE_COPY_BACK, Bug.OVERWRITE_IN_DOUBT}:
        return set()
    versioned = (event for event in run.journal if "resource" in event and "version" in event)
    first = {event["resource"]: event["type"] for event in reversed(list(versioned))}
    return {resource for resource, kind in first.items() if kind == "write"}


def assert_repaired(run, staying=()):
    repairer = Repairer(run)
    review = repairer.repair()
    for_a_person = {entry["effect"] or entry["resource"] for entry in review}
    for_a_person |= repairer.overtaken | beyond_the_audit(run)
    assert [harm for harm in run.harms() if about(harm) not in for_a_person] == []
    audit = specaudit.audit(run.journal)
    assert audit.errors == []
    harms = {(f.line, f.rule) for f in audit.findings if f.kind == "harm" and f.rule not in staying}
    assert harms <= {(entry["line"], entry["rule"]) for entry in review}


@pytest.mark.parametrize("bug", Bug, ids=lambda bug: bug.name.lower())
def test_the_plan_leaves_the_world_right(bug):
    runs = harmful_runs(bug)
    assert runs
    for run in runs:
        assert_repaired(run, STAYS_IN_THE_AUDIT.get(bug, ()))


def test_several_bugs_at_once():
    rng = random.Random(4)
    bugs = [bug for bug in Bug if bug not in STAYS_IN_THE_AUDIT]
    for seed in range(40):
        assert_repaired(simulate(seed, rng.sample(bugs, 3)))


def test_a_correct_run_owes_nothing():
    for seed in range(60):
        assert entries(plan_of(simulate(seed).journal)) == {}


def test_no_harm_in_the_cases_goes_without_an_entry():
    for case in sorted(CASES.glob("*.jsonl")):
        owed = lines_of(plan_of(load(case)))
        findings = specaudit.audit(case).findings
        if any(finding.kind == "harm" for finding in findings):
            assert owed, case.name
        if not findings:
            assert owed.keys() <= {"settle"}, case.name
