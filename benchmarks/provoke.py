"""Scores `specaudit provoke` on the corpus, against the service's ledger, and times a run.

python -m benchmarks.provoke [-v] [PATTERN]... | replay | overhead
"""

import resource
import subprocess
import sys
import tempfile
from collections import Counter
from fnmatch import fnmatchcase
from statistics import median

from specaudit.provoke.command import Command
from specaudit.recorder.faults.orders import Orders
from tests.provoke.corpus.world import serving
from tests.provoke.support import HERE, programs, provoke, replayed, tried

APPS = sorted(path for path in (HERE / "apps").glob("*.py") if path.name != "service.py")


def cases():
    """Each program's name, whether it is faulty, and its command."""
    for app in APPS:
        for variant in ("faulty", "fixed"):
            yield f"apps/{app.stem}/{variant}", variant == "faulty", (app, variant)
    for module in sorted((HERE / "corpus").glob("*.py")):
        for name in programs(module.name):
            yield f"{module.stem}/{name}", name.startswith("bad_"), (module, name)


def score(patterns, is_verbose):
    counts = Counter()
    for name, is_faulty, command in cases():
        if not any(fnmatchcase(name, pattern) for pattern in patterns):
            continue
        with serving() as server, tempfile.TemporaryDirectory() as folder:
            report = provoke(server, *command, cwd=folder)
        is_right = report["status"] == int(is_faulty)
        counts[is_faulty, is_right] += 1
        outcomes = [trial["outcome"] for trial in tried(report)]
        first = (
            f", the first harm in run {outcomes.index('harm') + 1}" if "harm" in outcomes else ""
        )
        ledger = "the ledger grew" if server.saw_harm() else "the ledger did not grow"
        print(f"{'right' if is_right else 'WRONG'}  {name}: {len(outcomes)} runs{first}; {ledger}")
        if is_verbose or not is_right:
            for each in (*report["findings"], *report["errors"]):
                print(f"         {each['message']}".replace(f"{HERE}/", ""))
        sys.stdout.flush()
    found, missed = counts[True, True], counts[True, False]
    failed, passed = counts[False, False], counts[False, True]
    print(f"{found} of {found + missed} faults found; {failed} of {failed + passed} correct failed")


def replays(app):
    """How often an app's replay command gives its finding again."""
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        finding = provoke(server, app, "faulty", cwd=folder)["findings"][0]
        again = [replayed(finding, cwd=folder)["findings"] for _ in range(10)]
    same = sum(finding["message"] in [each["message"] for each in found] for found in again)
    print(f"{app.stem}: {same} of 10 replays of {finding['fault']!r}", flush=True)


def cpu_seconds(function):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    function()
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def overhead(app):
    """The CPU time of a plain run, and of one under the recorder and the injector."""
    with serving() as server, tempfile.TemporaryDirectory() as folder:
        argv = [sys.executable, str(HERE / "apps" / app), "fixed", server.url]
        command = Command(app, argv, as_typed=argv)
        orders = Orders(f"{folder}/run", runner=0, disposable=("127.0.0.1",))
        runs = (
            lambda: subprocess.run(argv, check=True, capture_output=True),
            lambda: command.run(f"{folder}/run.jsonl", orders, limit=60),
        )
        plain, provoked = map(
            median, zip(*([*map(cpu_seconds, runs)] for _ in range(9)), strict=True)
        )
    print(f"{app}: {plain:.3f} s plain, {provoked:.3f} s provoked, {provoked / plain:.2f} times")


if __name__ == "__main__":
    match [word for word in sys.argv[1:] if word != "-v"]:
        case ["overhead"]:
            for name in ("urllib_ticket", "tenacity_key", "stripe_loop", "langgraph_retry"):
                overhead(f"{name}.py")
        case ["replay"]:
            for app in APPS:
                replays(app)
        case patterns:
            score(patterns or ["*"], "-v" in sys.argv)
