"""`specaudit provoke`."""

import os
import re
import signal
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import takewhile
from pathlib import Path
from typing import Annotated

import typer

from specaudit.cli import options
from specaudit.cli.output import progress_bar
from specaudit.cli.record import python_command
from specaudit.cli.reporting import Reporting
from specaudit.config import load_config
from specaudit.errors import UsageError
from specaudit.provoke.command import Command
from specaudit.provoke.sweep import BUDGET_SECONDS, RUN_SECONDS, Options, Settings, Sweep
from specaudit.recorder.children import describe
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
    config_file: options.ConfigFile = None,
    *,
    reporting: Reporting,
) -> None:
    """Run a Python program under lost replies, refusals, delays and crashes, and audit each run.

    Exits 0 if it survives them all, 1 on findings, 2 if it could not be judged.

    \b
    Examples:
      specaudit provoke -- checkout.py
      specaudit provoke --disposable localhost:8000 --reset 'rm -f state.db' -- app.py --once
      specaudit provoke --fault 'timeout POST 127.0.0.1/charge' -- checkout.py
    """
    config = load_config(config_file)
    reporting.protect(config, command[:1])
    # Other programs, and `check`, share the configuration: nothing here shows an entry to be stale.
    gate = reporting.gate(config, partial=True)
    config_name = None if config_file is None else str(config_file)
    given = Options(disposable, allow_reads, reset, config_name, run_limit, fault, budget)
    settings = Settings(given, config, prefix="--")
    argv = _guardable(command, settings.disposable)
    program = Command(_name(command), argv, as_typed=command, shows_output=fault is not None)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # a cancelled CI job cleans up too
    with tempfile.TemporaryDirectory(prefix="specaudit-") as folder:
        sweep = Sweep(program, settings, reporting.audit_options(config), folder)
        with _progress_bar(sweep) if sys.stderr.isatty() else nullcontext():
            found = sweep.audit()
    reporting.conclude(found, gate)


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
def _progress_bar(sweep: Sweep) -> Iterator[None]:
    from rich.progress import MofNCompleteColumn

    with progress_bar("provoking", MofNCompleteColumn()) as update:
        sweep.show_progress = lambda doing, done, total: update(
            description=printable(doing), completed=done, total=total or None
        )
        yield
