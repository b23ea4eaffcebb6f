"""The README's first command, in a fresh copy of the project with nothing installed."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from specaudit.rules import RULES
from tests.support import ROOT


@pytest.mark.slow
def test_one_command_installs_and_audits_a_sample(tmp_path):
    clone = tmp_path / "clone"
    for name in ("specaudit", "sample_journals"):
        shutil.copytree(ROOT / name, clone / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    command, shown = re.search(r"```sh\n(.*?)```\s*```text\n(.*?)```", readme, re.DOTALL).groups()
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"

    options = {"env": os.environ | {"PATH": path}, "capture_output": True, "encoding": "utf-8"}
    first = subprocess.run(command, shell=True, cwd=clone, **options)
    shown = re.sub(r"\d+ rules", f"{len(RULES)} rules", shown)
    assert (first.returncode, first.stdout) == (1, shown), first.stderr

    # With only the core installed, and away from the source: the page's files are in the wheel.
    shutil.rmtree(clone / "specaudit")
    scripts = clone / ".venv" / "bin"
    page = subprocess.run(
        [scripts / "specaudit", "check", "clone/sample_journals", "--format", "html"],
        cwd=tmp_path,
        **options,
    )
    assert (page.returncode, page.stdout[:15].lower()) == (1, "<!doctype html>")
    example = [scripts / "python", ROOT / "examples" / "delay_notice.py", "--guarded", "out.jsonl"]
    assert "received: 1" in subprocess.run(example, cwd=tmp_path, **options).stdout
