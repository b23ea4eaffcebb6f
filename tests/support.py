"""What many tests share: running the command, and writing journals briefly."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import specaudit

ROOT = Path(__file__).parent.parent
CASES = ROOT / "tests" / "cases"
SAMPLES = ROOT / "sample_journals"
COMMAND = [sys.executable, "-m", "specaudit"]


def run(*args, **options):
    """Run `specaudit` as a user would, in a process of its own."""
    options = {"capture_output": True, "encoding": "utf-8", "timeout": 120} | options
    return subprocess.run([*COMMAND, *map(str, args)], check=False, **options)


def program(*names):
    """The path of an outside program. Without it a test skips, except in CI."""
    for name in names:
        if path := shutil.which(name):
            return path
    if os.environ.get("CI"):
        pytest.fail(f"{names[0]} is not installed")
    pytest.skip(f"{names[0]} is not installed")


def line(type, **fields):
    """A journal line. A trailing underscore frees a keyword, as in `class_`."""
    return {"type": type} | {name.rstrip("_"): value for name, value in fields.items()}


def write_journal(path, events):
    path.write_text("".join(json.dumps(event) + "\n" for event in events), encoding="utf-8")
    return path


def found(source, **options):
    """The (line, rule) of each finding in a journal that has no errors."""
    audit = specaudit.audit(source, **options)
    assert audit.errors == []
    return [(finding.line, finding.rule) for finding in audit.findings]
