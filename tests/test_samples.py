"""Each sample shows what its first line says it does."""

import json

import pytest

import specaudit
from tests.support import SAMPLES

SHOWS = {
    "clean-run.jsonl": set(),
    "incident-duplicate-notice.jsonl": {
        "branch-scoped-key",
        "duplicate-effect",
        "unsafe-compensator",
    },
    "incident-duplicate-notice-fixed.jsonl": set(),
    "incident-stale-override.jsonl": {"aborted-read"},
    "incident-stale-override-fixed.jsonl": set(),
    "order-fulfilment.jsonl": {
        "unstable-key",
        "missing-compensation",
        "undone-winner",
        "aborted-read",
    },
    "per-branch": {"aborted-read"},
}


@pytest.mark.parametrize("name", SHOWS)
def test_sample(name):
    audit = specaudit.audit(SAMPLES / name, together=True)
    assert audit.errors == []
    assert {finding.rule for finding in audit.findings} == SHOWS[name]


def test_no_one_branch_shows_the_fault():
    assert all(specaudit.audit(file) for file in (SAMPLES / "per-branch").iterdir())
    assert [f.rule for f in specaudit.audit(SAMPLES / "per-branch").findings] == ["aborted-read"]


def test_every_sample_says_what_it_shows():
    for path in SAMPLES.rglob("*.jsonl"):
        assert json.loads(path.read_text().splitlines()[0])["about"]
        assert '"expect"' not in path.read_text()
