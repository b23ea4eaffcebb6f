"""Every figure in docs/performance.md: `python -m benchmarks [SECTION…] [--sizes N…]`.

Journals are generated afresh from a new seed, so no run sees the inputs that we tuned on.
"""

import argparse
import gzip
import json
import platform
import random
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

from benchmarks import ledger, rivals, shapes
from benchmarks.measure import PYTHON, SPECAUDIT, bare_loop, side_by_side, table
from specaudit.report import FORMATS

CHECK = [*SPECAUDIT, "check"]
_AUDIT = "import specaudit, sys; specaudit.audit(sys.argv[1])"
_BARE_TYPER_APP = "import typer\ndef main(path: str): pass\ntyper.run(main)"


class Benchmarks:
    def __init__(self, folder, options):
        self.folder = folder
        self.sizes = options.sizes
        self.runs = options.runs
        self.seed = options.seed
        self.journal = cache(self._simulate)
        self.small, self.large = self.sizes[0], self.sizes[min(1, len(self.sizes) - 1)]

    def check(self):
        def rows():
            for events in self.sizes:
                for faulty in (False, True):
                    path = self.journal(events, faulty)
                    tools = {"loop": bare_loop(path), "us": [*CHECK, path]}
                    tools |= {"jq": rivals.jq(path), "DuckDB": rivals.duckdb(path)}
                    loop, *others = side_by_side(tools, self._runs_for(events)).values()
                    cells = [f"{c.cpu / loop.cpu:.2f}x, {c.megabytes:,.0f} MB" for c in others]
                    kind = "faulty" if faulty else "clean"
                    yield f"{events:,}", kind, f"{loop.cpu:.2f} s", *cells

        header = ("events", "journal", "`json.loads`", "specaudit", "jq", "DuckDB")
        table("CPU time as a multiple of a bare loop's, and peak memory", header, rows())

    def start(self):
        commands = {
            "`check` of a small clean journal": [*CHECK, self.journal(300, False)],
            "`import typer, rich.console`": [PYTHON, "-c", "import typer, rich.console"],
            "a typer app that does nothing": [PYTHON, "-c", _BARE_TYPER_APP, "x"],
        }
        costs = side_by_side(commands, 5 * self.runs)
        table(
            "Start-up", ("command", "CPU ms"), ((n, f"{c.cpu * 1e3:.0f}") for n, c in costs.items())
        )

    def commands(self):
        small, large = (self._commands(self.journal(n, True)) for n in (self.small, self.large))
        rows = (
            (
                f"`{name}`",
                f"{small[name].cpu:.2f}",
                f"{cost.cpu:.2f}",
                f"{cost.cpu / large['check'].cpu:.2f}x",
                f"{cost.megabytes:,.0f}",
            )
            for name, cost in large.items()
        )
        header = ("command", f"CPU s, {self.small:,}", f"CPU s, {self.large:,}", "of `check`", "MB")
        table("Every command, on a faulty journal of this many events", header, rows)

    def shapes(self):
        def rows():
            for shape in [*shapes.SHAPES, None]:
                few, many = (self._shape(shape, n) for n in (self.large // 10, self.large))
                yield (
                    shape.__name__.replace("_", " ") if shape else "simulated, as `.gz`",
                    f"{few['us'].cpu:.2f} s, {few['us'].megabytes:,.0f} MB",
                    f"{many['us'].cpu:.2f} s, {many['us'].megabytes:,.0f} MB",
                    f"{many['us'].cpu / many['loop'].cpu:.1f}x",
                )

        header = ("shape", f"{self.large // 10:,} events", f"{self.large:,}", "of a bare loop")
        table("Awkward shapes", header, rows())

    def fleet(self):
        fleet = self.folder / "fleet"
        fleet.mkdir()
        for number in range(100):
            shutil.copy(self.journal(self.large // 100, True), fleet / f"{number}.jsonl")
        commands = {"`--jobs 1`": [*CHECK, fleet, "--jobs", "1"], "by default": [*CHECK, fleet]}
        costs = side_by_side(commands, self.runs).items()
        rows = ((n, f"{c.wall:.2f}", f"{c.cpu:.2f}") for n, c in costs)
        table(f"100 files, {self.large:,} events in all", ("", "wall s", "CPU s"), rows)

    def ledger(self):
        def rows():
            for count in (self.small, self.large):
                journal, export, config = ledger.write_pair(self.folder, count, self.seed)
                joined = [*CHECK, journal, "--config", config, "--ledger", f"charge={export}"]
                commands = {"loop": bare_loop(journal), "alone": [*CHECK, journal], "us": joined}
                costs = side_by_side(commands, self.runs).values()
                yield f"{count:,}", *(f"{c.cpu:.2f} s, {c.megabytes:,.0f} MB" for c in costs)

        table("A ledger", ("calls and rows", "`json.loads`", "`check`", "with `--ledger`"), rows())

    def frameworks(self):
        _apart("frameworks")

    def recorder(self):
        _apart("recorder")
        _apart("files")

    def provoke(self):
        _apart("provoke", "overhead")

    def guard(self):
        _apart("guard")

    def _runs_for(self, events):
        return 1 if events > 2_000_000 else self.runs

    def _simulate(self, events, faulty):
        path = self.folder / f"{events}-{faulty}.jsonl"
        options = ["--events", str(events), "--seed", str(self.seed), *["--faulty"] * faulty]
        subprocess.run([PYTHON, "-m", "tests.simulator", path, *options], check=True)
        return path

    def _shape(self, shape, events):
        if shape is None:
            path = self.folder / "shape.jsonl.gz"
            with open(self.journal(events, False), "rb") as plain, gzip.open(path, "wb", 1) as out:
                shutil.copyfileobj(plain, out)
        else:
            path = self.folder / "shape.jsonl"
            shapes.write_shape(shape, events, path)
        return side_by_side({"loop": bare_loop(path), "us": [*CHECK, path]}, 1)

    def _commands(self, path):
        with open(path) as file:
            call = next(
                line for line in map(json.loads, file) if line.get("key") and line.get("branch")
            )
        unit = ["--unit", call["unit"]]
        commands = {"check": [*CHECK, path], "specaudit.audit()": [PYTHON, "-c", _AUDIT, path]}
        commands |= {f"--format {name}": [*CHECK, path, "--format", name] for name in FORMATS[1:]}
        for name, words in {
            "--any-winner": ["check", "--any-winner"],
            "--live": ["check", "--live", "1m"],
            "plan": ["plan"],
            "plan --unit": ["plan", *unit],
            "plan --winner": ["plan", *unit, "--winner", call["branch"]],
            "trace --key": ["trace", "--key", call["key"]],
            "graph --unit": ["graph", *unit],
            "graph": ["graph", "--format", "dot"],
            "convert": ["convert"],
            "init": ["init", "-o", "-"],
        }.items():
            commands[name] = [*SPECAUDIT, *words, path]
        return side_by_side(commands, self.runs)


def _apart(module, *words):
    """In a process of its own, since a child's peak memory starts at its parent's."""
    subprocess.run([PYTHON, "-m", f"benchmarks.{module}", *words], check=True)


def main():
    sections = [name for name in vars(Benchmarks) if not name.startswith("_")]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", help=f"of {', '.join(sections)}; by default all")
    parser.add_argument("--sizes", nargs="+", type=int, default=[10_000, 1_000_000, 10_000_000])
    parser.add_argument("--runs", type=int, default=3, help="of which the median is shown")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section is named {unknown.pop()}")
    print(f"Python {platform.python_version()}, {platform.machine()}, seed {options.seed}")
    with tempfile.TemporaryDirectory() as folder:
        benchmarks = Benchmarks(Path(folder), options)
        for name in options.sections or sections:
            getattr(benchmarks, name)()


if __name__ == "__main__":
    main()
