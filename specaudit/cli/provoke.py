"""`specaudit provoke`."""

import os
import re
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from specaudit import report
from specaudit.auditor.api import options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.gate import Gate
from specaudit.cli import options
from specaudit.cli.destinations import conclude, destinations
from specaudit.cli.output import Color, refuse_to_overwrite
from specaudit.cli.record import python_command
from specaudit.config import load_config
from specaudit.errors import UsageError
from specaudit.provoke.command import Command
from specaudit.provoke.sweep import BUDGET_SECONDS, RUN_SECONDS, Settings, Sweep
from specaudit.recorder.children import describe
from specaudit.recorder.faults.orders import scenario_named
from specaudit.recorder.faults.safety import names_program
from specaudit.text import printable

CONTEXT_SETTINGS = {"allow_interspersed_args": False}


def provoke(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- SCRIPT [ARGS]...",
            help="A Python script, -m MODULE, or a command that this environment installed.",
        ),
    ],
    disposable: Annotated[
        list[str] | None,
        typer.Option(
            metavar="HOST[:PORT]",
            help="Effects may be repeated here. Also takes a socket's path or a program's name.",
        ),
    ] = None,
    allow_reads: Annotated[
        list[str] | None,
        typer.Option(metavar="HOST[:PORT]", help="Reads and model calls may go here."),
    ] = None,
    reset: Annotated[
        str | None, typer.Option(metavar="COMMAND", help="A shell command to run before each run.")
    ] = None,
    fault: Annotated[
        str | None, typer.Option(metavar="NAME", help="Try only this fault, and show its output.")
    ] = None,
    budget: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Try no new fault after this long.")
    ] = BUDGET_SECONDS,
    run_limit: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="Stop a run after this long.")
    ] = RUN_SECONDS,
    formats: options.Formats = None,
    output: options.Output = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    baseline_file: options.BaselineFile = None,
    update_baseline: options.UpdateBaseline = False,
    no_baseline: options.NoBaseline = False,
    fail_on: options.FailOn = None,
    config_file: options.ConfigFile = None,
    color: options.ColorOption = Color.AUTO,
) -> None:
    """Run a Python program under lost replies, refusals, delays and crashes, and audit each run.

    Exits 0 if it survives them all, 1 on findings, 2 if it could not be judged.

    \b
    Examples:
      specaudit provoke -- checkout.py
      specaudit provoke --disposable localhost:8000 --reset 'rm -f state.db' -- app.py --once
      specaudit provoke --fault 'timeout POST 127.0.0.1/charge' -- checkout.py
    """
    reports = destinations(formats or (), output)
    config = load_config(config_file)
    for each in reports:
        inputs = (config.path, config.baseline, baseline_file, command[0])
        refuse_to_overwrite(each.output, [str(file) for file in inputs if file])
    if no_baseline and update_baseline:
        raise UsageError("--no-baseline and --update-baseline cannot be used together")
    baseline = None if no_baseline else open_baseline(config, baseline_file, create=update_baseline)
    # Other programs, and `check`, share the configuration: nothing here shows an entry to be stale.
    gate = Gate(config, baseline=baseline, fail_on=fail_on.value if fail_on else None, partial=True)
    audit_options = options_for(config, select, ignore, show_args=False, any_winner=False)
    keep_graphs = any(each.format in report.NEEDS_GRAPHS for each in reports)
    given = {
        "--disposable": disposable or [],
        "--allow-reads": allow_reads or [],
        "--reset": [] if reset is None else [reset],
        "--config": [] if config_file is None else [str(config_file)],
        "--run-limit": [] if run_limit == RUN_SECONDS else [f"{run_limit:g}"],
    }
    repeated = [word for name, values in given.items() for each in values for word in (name, each)]
    places = (*config.disposable, *(disposable or ()))
    program = Command(
        name=_name(command),
        argv=_guardable(command, places),
        replay_words=(["specaudit", "provoke", *repeated], command),
        reset=config.reset if reset is None else reset,
        limit=run_limit,
        shows_output=fault is not None,
    )
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cleans up too
    with tempfile.TemporaryDirectory(prefix="specaudit-") as folder, _progress_bar() as show:
        settings = Settings(
            options=audit_options._replace(keep_graphs=keep_graphs),
            disposable=places,
            allow_reads=(*config.allow_reads, *(allow_reads or ())),
            deadline=time.monotonic() + budget,
            only=() if fault is None else scenario_named(fault),
            show_progress=show,
        )
        found = Sweep(program, settings, folder).audit()
    conclude(found, gate, reports, color, update_baseline=update_baseline)


def _guardable(command: list[str], disposable: tuple[str, ...]) -> list[str]:
    """What to run. Nothing could refuse the requests of a program that is not Python."""
    argv = python_command(command)
    child = describe(argv, os.environ)
    if not (child.python or names_program(disposable, child.program)):
        raise UsageError(
            f"{child.program} is not Python, so specaudit cannot see what it does; "
            f"if it is safe to run again and again, add --disposable {child.program}"
        )
    flags = takewhile(lambda word: re.fullmatch(r"-[^cm-]+", word), argv[1:])
    if argv[0] == sys.executable and set("IES") & set("".join(flags)):
        raise UsageError("with -I, -E or -S, Python would not load the recorder; leave that out")
    return argv


def _name(command: list[str]) -> str:
    """The script or module. Its arguments may be secret."""
    words = (word for word in command if not word.startswith("-"))
    return next((word for word in words if not Path(word).name.startswith("python")), command[0])


@contextmanager
def _progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    if not sys.stderr.isatty():
        yield lambda doing, done, total: None
        return
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    doing_column = TextColumn("{task.description}", markup=False)
    columns = ("provoking", BarColumn(20), MofNCompleteColumn(), TimeElapsedColumn(), doing_column)
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task("", total=None)
        yield lambda doing, done, total: progress.update(
            task, description=printable(doing), completed=done, total=total or None
        )
