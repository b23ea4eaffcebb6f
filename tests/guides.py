"""Follows a page of the docs as a reader would, in the working folder.

A block that starts with a file's name, or has a `title`, is a file to save, or as a `diff` an edit
to make to one. Other Python blocks form one program. A `console` block is commands, each with what
it prints, in which `...` stands for any text.
"""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT, program

_BLOCK = re.compile(r'^```(\w+)(?: title="(.*?)")?\n(.*?)^```$', re.MULTILINE | re.DOTALL)
_STEP = re.compile(r"^\$ ((?:.*[\\|]\n)*.*\n(?:> .*\n)*)((?:(?!\$ ).*\n)*)", re.MULTILINE)


def follow(page, edit_text=lambda text: text, unstated=(0, 1)):
    """Returns how much ran. `unstated` are the exit statuses allowed where no verdict is shown."""
    ran, python = 0, ""
    text = edit_text((ROOT / page).read_text(encoding="utf-8"))
    for language, title, body in _BLOCK.findall(text):
        if named := re.match(r"(?:#|\+\+\+) ([\w./-]+\.\w+)\n", body):
            title = named[1]
        if language == "diff":
            _edit(Path(title), body.partition("\n")[2])
        elif title:
            Path(title).parent.mkdir(exist_ok=True)
            Path(title).write_text(body, encoding="utf-8")
        elif language == "python":
            python += body
        elif language == "console":
            ran += _run_program(python)
            python = ""
            for typed, shown in _STEP.findall(body):
                run_step(typed.replace("\n> ", "\n"), shown, unstated)
                ran += 1
    return ran + _run_program(python)


def run_step(command, shown, unstated=(0,)):
    """Runs a command. It must print `shown`, if that is anything, and exit as that suggests."""
    scripts = Path(sys.executable).parent
    environment = os.environ | {"PYTHONUNBUFFERED": "1"}
    environment["PATH"] = f"{scripts}{os.pathsep}{environment['PATH']}"
    # With a command after it, bash stays the parent, which is how completion knows the shell.
    result = subprocess.run(
        [program("bash"), "-c", f"exec 2>&1\n{command}\nexit"],
        env=environment,
        capture_output=True,
        encoding="utf-8",
        check=False,
    )
    pattern = ".*".join(re.escape(part.strip()) for part in (shown or "...").split("..."))
    pattern = re.sub(r"\d+(?=\\ rules)", r"\\d+", pattern)  # a new rule must not break every page
    assert re.fullmatch(pattern, result.stdout.strip(), re.DOTALL), f"$ {command}{result.stdout}"
    assert result.returncode in _statuses(shown, unstated), f"$ {command}{result.stdout}"


def _statuses(shown, unstated):
    if re.search("^error:", shown, re.MULTILINE):
        return {2}
    if re.search(r"^pass:|\bpassed|Passed", shown, re.MULTILINE):
        return {0}
    if re.search(r"^fail:|\d failed|Failed|harm\[", shown, re.MULTILINE):
        return {1}
    return unstated if shown else {0}


def _run_program(source):
    if source:
        command = [sys.executable, "-W", "error", "-c", source]
        ended = subprocess.run(command, capture_output=True, text=True, check=False)
        assert (ended.returncode, ended.stderr) == (0, "")
    return bool(source)


def _edit(file, diff):
    before, after = (
        "".join(line[1:] for line in diff.splitlines(keepends=True) if line[0] != other)
        for other in "+-"
    )
    assert file.read_text().count(before) == 1
    file.write_text(file.read_text().replace(before, after))
