"""A writes an override to a shared folder, B plans on it, and A is abandoned.

    specaudit record -o run.jsonl -- examples/fork_scratch.py           # B plans on the override
    specaudit record -o shell.jsonl -- examples/fork_scratch.py --shell  # A writes it through sh
    specaudit record -o fixed.jsonl -- examples/fork_scratch.py --fixed  # each has its own copy
    specaudit check run.jsonl

It is a plain program but for the lines that mark the fork, its branches and its winner.
"""

import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import specaudit


def try_staging(scratch):
    if "--shell" in sys.argv:
        subprocess.run("echo staging-db > config.override", shell=True, cwd=scratch, check=True)
    else:
        (scratch / "config.override").write_text("staging-db")


def plan_migration(scratch):
    override = scratch / "config.override"
    database = (override if override.exists() else scratch / "config").read_text()
    (scratch / "plan.txt").write_text(f"migrate {database.strip()}")


def shared(scratch):
    """The clean-up removes A's file, but not what B made of it."""
    with specaudit.fork("migration-7") as unit:
        with unit.branch("A"):
            try_staging(scratch)
        with unit.branch("B"):
            plan_migration(scratch)
        unit.keep("B")
        (scratch / "config.override").unlink()


def private(scratch):
    """Each branch works on a copy, and only the winner's work is copied back."""
    with specaudit.fork("migration-7") as unit, tempfile.TemporaryDirectory() as copies:
        with unit.branch("A"):
            try_staging(shutil.copytree(scratch, Path(copies, "A")))
        with unit.branch("B"):
            plan_migration(shutil.copytree(scratch, Path(copies, "B")))
        unit.keep("B")
        shutil.copy(Path(copies, "B", "plan.txt"), scratch)


def main():
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        (scratch / "config").write_text("production-db")
        (private if "--fixed" in sys.argv else shared)(scratch)
        print(f"The plan: {(scratch / 'plan.txt').read_text()}")


if __name__ == "__main__":
    main()
