"""Each rule's manual is true, and the docs and the schema follow the code."""

import json
import os

import jsonschema
import pytest

import specaudit
from specaudit.rules import RULES
from tests.support import CASES, ROOT, SAMPLES, line, run


@pytest.mark.parametrize("rule", RULES.values(), ids=RULES)
def test_the_failing_journal_fails_and_the_fixed_one_passes(rule, tmp_path):
    (tmp_path / "export.csv").write_text(rule.manual.ledger or "")
    ledgers = {"charge": tmp_path / "export.csv"} if rule.manual.ledger else {}
    failing = specaudit.audit(rule.manual.failing.splitlines(), ledgers=ledgers)
    assert failing.errors == []
    assert (rule.name, rule.kind) in [(finding.rule, finding.kind) for finding in failing.findings]
    assert specaudit.audit(rule.manual.fixed.splitlines(), ledgers=ledgers).verdict == "pass"


def test_the_rules_page_is_what_explain_writes():
    assert run("explain", "--markdown").stdout == (ROOT / "docs" / "rules.md").read_text()


def test_explain_lists_all_rules_a_family_or_one_manual():
    everything, family = run("explain").stdout, run("explain", "lifecycle").stdout
    assert all(name in everything for name in RULES)
    assert [name for name in RULES if name in family] == ["conflicting-decision", "unresolved-unit"]
    page = run("explain", "Aborted_Read").stdout
    assert page.startswith("harm[aborted-read]: A kept branch read")
    assert RULES["aborted-read"].manual.fixed.splitlines()[-2] in page


def test_explain_suggests_the_nearest_rule():
    result = run("explain", "aborted-reed")
    assert result.returncode == 2
    assert "did you mean 'aborted-read'?" in result.stderr


def test_the_schema_takes_every_good_line_and_refuses_bad_ones():
    schema = json.loads(run("schema").stdout)
    jsonschema.Draft202012Validator.check_schema(schema)
    validator = jsonschema.Draft202012Validator(schema)
    for path in [*CASES.glob("*.jsonl"), SAMPLES / "clean-run.jsonl"]:
        for text in path.read_text().splitlines():
            validator.validate(json.loads(text))
    validator.validate(line("write", resource="x", version=3, branch=None))
    for bad in (
        line("write"),
        line("effect", effect="e"),
        line("effect", effect="e", intent="i", outcome="fine"),
        line("journal", version=2),
        {"resource": "x"},
    ):
        assert not validator.is_valid(bad)


@pytest.mark.slow
def test_manuals_outlive_the_optimiser():
    sample = SAMPLES / "incident-stale-override.jsonl"
    for command in (["explain", "--markdown"], ["check", sample, "--format", "sarif"]):
        stripped = run(*command, env=os.environ | {"PYTHONOPTIMIZE": "2"})
        assert (stripped.stdout, stripped.stderr) == (run(*command).stdout, "")
        assert "A kept branch read what a lost branch wrote" in stripped.stdout
