"""Recordings from real frameworks, each with a model-labelled verdict in a `manifest.json`.

A case's policy gives little but each tool's class. `truth` says what the service received.
"""

import json
import shutil
from pathlib import Path

import pytest

import specaudit

RECORDS = Path(__file__).parents[1] / "records"
CASES = [
    case
    for manifest in sorted(RECORDS.rglob("manifest.json"))
    for case in json.loads(manifest.read_text())
]
pytestmark = pytest.mark.slow


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_a_recording_gets_its_verdict(case):
    # A copy, since SQLite may leave files beside a database that it opens.
    folder = shutil.copytree(RECORDS / case["case"], "case")
    files = sorted(file for file in Path(folder).iterdir() if file.suffix != ".toml")
    result = specaudit.audit(files, config=RECORDS / case["config"], source_format=case["from"])
    said = [*(finding.message for finding in result.findings), *map(str, result.errors)]
    allowed = ("fail", "error") if case["want"] == "not-pass" else (case["want"],)
    assert result.verdict in allowed, (case["truth"], said)
    if result.verdict == "fail":
        assert case["effect"] in {finding.effect for finding in result.findings}, said
