"""Follows a guide as a reader would: saves its files, runs its commands, and compares."""

import os
import re
import subprocess
import sys
from pathlib import Path

from tests.support import ROOT


def follow(name):
    """Returns how many commands ran. In what a guide shows, `...` stands for any text."""
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = os.environ | {"PATH": path, "PYTHONPATH": str(ROOT), "PYTHONUNBUFFERED": "1"}
    count = 0
    guide = (ROOT / "docs" / name).read_text(encoding="utf-8")
    for language, block in re.findall(r"^```(\w*)\n(.*?)^```", guide, re.MULTILINE | re.DOTALL):
        if named := re.match(r"# (\w+\.\w+)\n", block):
            Path(named[1]).write_text(block, encoding="utf-8")
        for step in re.split(r"(?m)^\$ ", block)[1:] if language == "console" else ():
            command, shown = re.split(r"(?<![\\|])\n", step, maxsplit=1)
            printed = subprocess.run(
                ["bash", "-c", command],
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
            ).stdout
            pattern = ".*".join(re.escape(part.strip()) for part in shown.split("..."))
            assert re.fullmatch(pattern, printed.strip(), re.DOTALL), f"$ {command}\n{printed}"
            count += 1
    return count
