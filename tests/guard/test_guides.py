"""The guides' code and the examples, run as a reader would run them."""

import re
import subprocess
import sys

import pytest

from tests.support import ROOT, found, run


def python(*args, **options):
    return subprocess.run([sys.executable, *args], capture_output=True, text=True, **options)


@pytest.mark.parametrize("page", ["guard.md", "writer.md"])
def test_every_block_of_a_guide_runs(page, tmp_path):
    blocks = re.findall(r"```(\w*)\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    assert {language for language, _ in blocks} == {"python", "sh"}
    program = "\n".join(code for language, code in blocks if language == "python")
    ended = python("-W", "error", "-c", program, cwd=tmp_path)
    assert (ended.returncode, ended.stderr) == (0, "")
    for command in (code.split() for language, code in blocks if language == "sh"):
        assert command[0] == "specaudit"
        assert run(*command[1:], cwd=tmp_path).returncode == 0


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


def test_an_example_replaces_only_a_journal(tmp_path):
    (notes := tmp_path / "notes.txt").write_text("mine")
    assert python(ROOT / "examples" / "shared_scratch.py", "--naive", notes).returncode == 2
    assert notes.read_text() == "mine"
