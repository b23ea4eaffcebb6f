"""The examples, run as a reader would run them."""

import subprocess
import sys

import pytest

from tests.support import ROOT, found


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "harm", "rule", "right"),
    [
        ("delay_notice.py", "received: 2", "duplicate-effect", "received: 1"),
        ("shared_scratch.py", "migrate staging-db", "aborted-read", "migrate production-db"),
    ],
)
def test_naive_does_the_harm_and_guarded_does_not(example, harm, rule, right, tmp_path):
    script, journal = ROOT / "examples" / example, tmp_path / "out.jsonl"
    assert harm in python(script, "--naive", journal).stdout
    assert rule in [name for _, name in found(journal)]
    for _ in range(2):
        assert right in python(script, "--guarded", journal).stdout
        assert found(journal) == []


@pytest.mark.slow
def test_an_example_replaces_only_a_journal(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert python(ROOT / "examples" / "shared_scratch.py", "--naive", notes).returncode == 2
    assert notes.read_text() == "mine"
