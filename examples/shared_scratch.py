"""A writes an override to a shared directory, B plans on it, and A is abandoned.

python examples/shared_scratch.py --naive naive.jsonl      # B's plan rests on the override
python examples/shared_scratch.py --guarded guarded.jsonl  # B is run again without it
specaudit check naive.jsonl
"""

import hashlib
import tempfile
from pathlib import Path

from _options import choose

from specaudit import JournalWriter, SpeculationGuard

UNIT = "migration-7"


def try_staging(scratch):
    scratch.write("config.override", "staging-db")


def plan_migration(scratch):
    database = scratch.read("config.override", None) or scratch.read("config")
    scratch.write("plan.txt", f"migrate {database}")


class Scratch:
    """One branch's plain use of the directory, recorded."""

    def __init__(self, folder, journal, branch):
        self.folder, self.journal, self.branch = folder, journal, branch

    def read(self, name, default=None):
        path = self.folder / name
        text = path.read_text() if path.exists() else default
        self.journal.read(name, version(text), branch=self.branch)
        return text

    def write(self, name, text):
        self.journal.write(name, version(text), branch=self.branch)
        (self.folder / name).write_text(text)


def version(text):
    return "absent" if text is None else hashlib.sha256(text.encode()).hexdigest()[:8]


def naive(path, folder):
    """The rollback removes A's file, but not what B made of it."""
    with JournalWriter(path) as journal:
        journal.fork(UNIT, ["A", "B"])
        try_staging(Scratch(folder, journal, "A"))
        plan_migration(Scratch(folder, journal, "B"))
        (folder / "config.override").unlink()
        journal.rollback("A", restored={"config.override": None})
        journal.merge(UNIT, ["B"])


def guarded(path, folder):
    """The guard sees that B read a loser's write, and derives B again before the merge."""
    with SpeculationGuard(path, folder) as guard, guard.fork(UNIT, ["A", "B"]) as unit:
        try_staging(unit["A"])
        plan_migration(unit["B"])
        guard.rollback_branch(unit["A"])
        guard.rollback_and_merge(unit["B"], rederive=plan_migration)


def main():
    orchestrate, path = choose(__doc__, naive, guarded)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "config").write_text("production-db")
        orchestrate(path, folder)
        print("The directory ends up with:")
        for file in sorted(folder.iterdir()):
            print(f"  {file.name}: {file.read_text()}")


if __name__ == "__main__":
    main()
