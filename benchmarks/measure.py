"""What a whole process costs, by the operating system's own accounting."""

import os
import subprocess
import sys
import time
from statistics import median
from typing import NamedTuple

PYTHON = sys.executable
SPECAUDIT = [PYTHON, "-m", "specaudit"]
_BARE_LOOP = """
import gzip, json, sys
def read(path):
    with (gzip.open if path.endswith(".gz") else open)(path, "rt") as file:
        for line in file:
            json.loads(line)
read(sys.argv[1])
"""


class Cost(NamedTuple):
    cpu: float  # seconds, user and system, with the processes that it waited for
    wall: float
    megabytes: float  # peak resident memory of the largest process, in 10**6 bytes


def bare_loop(path):
    return [PYTHON, "-c", _BARE_LOOP, path]


def side_by_side(commands, runs):
    """Each command's median cost. They take turns, so a machine that drifts slows all alike."""
    samples = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            samples[name].append(_run(command))
    return {name: Cost(*map(median, zip(*costs, strict=True))) for name, costs in samples.items()}


def _run(command):
    started = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE)
    complaint = process.stderr.read().decode()
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1) or "Traceback" in complaint:
        raise SystemExit(f"{command} exited {process.returncode}: {complaint}")
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - started, peak / 1e6)


def table(title, header, rows):
    """Print a Markdown table, a row at a time, since rows can take minutes."""
    print(f"\n## {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
