"""What recording adds to the use of files. Run: python -m benchmarks.files

Times are the least CPU microseconds of several rounds, children's included. The columns are taken
in order, because the audit hook that the first fork adds stays for the rest of the process.
"""

import copy
import os
import subprocess
import tempfile
from pathlib import Path
from resource import RUSAGE_CHILDREN, getrusage
from time import process_time

import specaudit
from benchmarks.measure import table

STATE = {"messages": [{"role": "user", "content": str(n)} for n in range(10)]}


def measure(folder, name="notes.txt"):
    path = Path(folder, name)
    path.write_text("x" * 1000)
    steps = {
        "read a file": (path.read_text, 2000),
        "write a file": (lambda: path.write_text("x" * 1000), 500),
        "exists()": (path.exists, 2000),
        "deepcopy": (lambda: copy.deepcopy(STATE), 500),
        "sh -c 'cat FILE'": (lambda: subprocess.run(f"cat {path} >/dev/null", shell=True), 20),
    }
    figures = {name: min(_timed(*step) for _ in range(9)) for name, step in steps.items()}
    path.unlink()
    return figures


def _timed(step, times):
    def clock():
        return process_time() + sum(getrusage(RUSAGE_CHILDREN)[:2])

    start = clock()
    for _ in range(times):
        step()
    return (clock() - start) / times * 1e6


def main():
    with tempfile.TemporaryDirectory() as folder:
        columns = {"not recorded": measure(folder)}
        with specaudit.record(os.path.join(folder, "run.jsonl")):
            columns["before any fork"] = measure(folder)
            with specaudit.fork("plan") as unit, unit.branch("A"):
                columns["in a branch"] = measure(folder, "draft.txt")
            columns["after a fork"] = measure(folder)
    rows = [
        [step, *(f"{figures[step]:,.1f}" for figures in columns.values())]
        for step in columns["not recorded"]
    ]
    table("Files, in CPU µs", ["step", *columns], rows)


if __name__ == "__main__":
    main()
