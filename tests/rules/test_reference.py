"""The auditor against a naive model of its specification."""

import json
from functools import cache

import pytest

import specaudit
from tests import reference
from tests.random_journals import random_journal
from tests.support import CASES


def audited(journal):
    audit = specaudit.audit(journal, config=specaudit.Config())
    return None if audit.errors else {(finding.line, finding.rule) for finding in audit.findings}


def disagree(journal):
    found = audited(journal)
    return found is not None and found != reference.findings(journal)


def shrink(journal):
    """Drops lines and fields for as long as the journal stays valid and the two disagree."""
    for at, line in enumerate(journal):
        slimmer = [[{k: v for k, v in line.items() if k != field}] for field in line]
        for replacement in [[], *slimmer]:
            if disagree(smaller := [*journal[:at], *replacement, *journal[at + 1 :]]):
                return shrink(smaller)
    return journal


def describe(journal):
    lines = "\n".join(json.dumps(line) for line in journal)
    return f"{lines}\nauditor: {audited(journal)}\nmodel: {reference.findings(journal)}"


@pytest.mark.parametrize("case", sorted(CASES.glob("*.jsonl")), ids=lambda case: case.stem)
def test_the_model_gives_what_each_case_expects(case):
    journal = [json.loads(line) for line in case.read_text(encoding="utf-8").splitlines()]
    expected = {(n, rule) for n, line in enumerate(journal, 1) for rule in line.get("expect", ())}
    assert reference.findings(journal) == expected


@cache  # for mutation testing, which runs the test below thousands of times
def modelled(seed):
    journal = random_journal(seed)
    return journal, reference.findings(journal)


@pytest.mark.slow
def test_the_auditor_agrees_with_the_model_on_random_journals():
    reached = set()
    for seed in range(3000):
        journal, expected = modelled(seed)
        assert audited(journal) == expected, f"seed {seed}:\n{describe(shrink(journal))}"
        reached |= {rule for _, rule in expected}
    assert len(reached) == len(reference.RULES)
