"""The guides, followed as a new user would: each file written, each edit made, each command run."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from specaudit.auditor.patterns import name_pattern
from specaudit.config import Config, Ignore
from specaudit.report import FORMATS
from tests.gate.journals import check_json, leak
from tests.support import ROOT, SAMPLES, program, write_journal

DOCS = ROOT / "docs"
BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)


def follow(page, repository):
    text = (DOCS / page).read_text(encoding="utf-8")
    text = text.replace("https://github.com/OWNER/specaudit", repository.as_uri())
    blocks = BLOCK.findall(text.replace("REVISION", "v0"))
    assert blocks
    for language, title, body in blocks:
        if language == "console":
            for step in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                run_step(*step.splitlines())
        elif language == "diff":
            edit(Path(title), body)
        else:
            Path(title).parent.mkdir(exist_ok=True)
            Path(title).write_text(body, encoding="utf-8")


def edit(file, diff):
    before, after = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, after))


def run_step(command, *expected):
    env = dict(os.environ)
    if "pip install" in command:
        command += " --no-deps --no-compile --target ../installed"
    if "completion" in command:
        env["HOME"] = os.path.abspath("..")
    # With a command after it, bash stays the parent, which is how completion knows the shell.
    shell = [program("bash"), "-c", f"{command} 2>&1; exit"]
    result = subprocess.run(shell, env=env, capture_output=True, encoding="utf-8", check=False)
    for line in expected:
        assert re.search(".*".join(map(re.escape, line.split("..."))), result.stdout), result.stdout
    shown = "\n".join(expected)
    status = 2 if "error:" in shown else 1 if re.search(r"fail:|failed|harm\[", shown) else 0
    assert result.returncode == status, result.stdout


def test_the_ci_guide(repository, tmp_path, monkeypatch):
    monkeypatch.setenv("PRE_COMMIT_HOME", str(tmp_path / "pre-commit"))
    monkeypatch.setenv("PIP_COMPILE", "0")
    subprocess.run(["git", "init", "-q"], check=True)
    follow("ci.md", repository)
    assert (tmp_path / "installed" / "specaudit" / "pytest_plugin").is_dir()
    assert "specaudit" in (tmp_path / ".bashrc").read_text()

    write_journal(Path("journals/a leak.jsonl"), leak())
    run_step("git add . && pre-commit run", "specaudit...Failed", "harm[leaked-write]")


@pytest.mark.parametrize("page", ["configuration.md", "reports.md"])
def test_the_reference_pages(page, repository):
    shutil.copytree(SAMPLES, "sample_journals")
    follow(page, repository)


def test_the_table_of_patterns_is_true():
    table = (DOCS / "ci.md").read_text(encoding="utf-8").split("| a pattern drops")[1]
    rows = re.findall(r"\| `(.*)` \| `(.*)` \|", table.split("\n\n")[0])
    assert rows
    assert [(name, name_pattern(name)) for name, _ in rows] == rows


def test_every_key_format_and_json_field_is_documented():
    configuration = (DOCS / "configuration.md").read_text(encoding="utf-8")
    keys = {*Config.__struct_fields__, *Ignore.__struct_fields__} - {"path"}
    assert [key for key in keys if not re.search(rf"`\[?{key}[`.]", configuration)] == []
    _, report = check_json(SAMPLES / "incident-stale-override.jsonl")
    reports = (DOCS / "reports.md").read_text(encoding="utf-8")
    names = [*FORMATS, *report, *report["summary"], *report["findings"][0]]
    assert [name for name in names if f"`{name}`" not in reports] == []
