"""Each journal in cases/ gives exactly the findings that its lines' `expect` fields name."""

import json
from pathlib import Path

import pytest

import specaudit

CASES = sorted((Path(__file__).parent.parent / "cases").glob("*.jsonl"))


def expected(case):
    lines = enumerate(map(json.loads, case.read_text().splitlines()), 1)
    return sorted((number, rule) for number, line in lines for rule in line.get("expect", ()))


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.stem)
def test_case(case):
    audit = specaudit.audit(case)
    assert audit.errors == []
    assert sorted((finding.line, finding.rule) for finding in audit.findings) == expected(case)
    for finding in audit.findings:
        assert finding.certain == (" may " not in finding.message)
