"""`specaudit record`."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated

import typer

from specaudit.cli.output import complain
from specaudit.errors import UsageError
from specaudit.text import printable

CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def record(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- SCRIPT [ARGS]...",
            help="A Python script, -m MODULE, or a command that runs Python.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The record to append to.")
    ] = Path("run.jsonl"),
) -> None:
    """Run a Python program, and record what it does to the world. Exits as the program does.

    \b
    Examples:
      specaudit record -- app.py --verbose
      specaudit record -o tests.jsonl -- pytest tests/
      specaudit record -- langgraph dev
    """
    from specaudit import recorder
    from specaudit.recorder import children, session
    from specaudit.recorder.log import RecordFile, log

    argv = python_command(command)
    file = RecordFile(str(output))
    file.close()
    earlier = " after what it already held (delete it to start afresh)" * file.is_continued
    where = f"in {output}{earlier}; audit it: specaudit check {shlex.quote(str(output))}"
    environment = children.environment(output)
    program = children.describe(argv, environment)
    if program.python:
        environment[session.FAREWELL] = printable(f"specaudit: recorded {where}")
    else:
        with recorder.record(output):
            log.write(program)
        complain(f"recording the Python that {program.program} starts {where}", "specaudit")
    sys.stdout.flush()
    sys.stderr.flush()
    if sys.platform == "win32":
        sys.exit(subprocess.call(argv, env=environment))
    # The program takes this process's place, so its signals, terminal and status are its own.
    try:
        os.execve(argv[0], argv, environment)
    except OSError as error:
        raise UsageError(f"{command[0]}: cannot run it: {error.strerror}") from None


def python_command(command: list[str]) -> list[str]:
    """What runs a script, `-m MODULE` or a command in specaudit's own environment."""
    from specaudit.recorder.children import PYTHON

    scripts = os.path.dirname(sys.executable)
    folder, name = os.path.split(command[0])
    if PYTHON.fullmatch(name):
        if folder and os.path.realpath(folder) != os.path.realpath(scripts):
            raise UsageError(
                f"{command[0]} is another Python; install specaudit there and run that"
            )
        command = command[1:]
        if command and re.fullmatch(r"-[BOsu]*[EIS]\w*", command[0]):
            raise UsageError(
                f"python {command[0]} skips the start-up hook by which specaudit records"
            )
        if not command or (command[0].startswith("-") and command[0] != "-m"):
            return [sys.executable, *command]
    match command:
        case ["-m", module, *_]:
            package = module.partition(".")[0]
            if not package or not (PathFinder.find_spec(package, ["."]) or find_spec(package)):
                raise UsageError(f"there is no module named {module!r}")
            return [sys.executable, *command]
        case [script, *_] if os.path.isfile(script) and _is_python_source(script):
            return [sys.executable, *command]
    if found := shutil.which(command[0], path=scripts) or shutil.which(command[0]):
        return [found, *command[1:]]
    raise UsageError(f"{command[0]!r} is no Python script, nor a command; give one, or -m MODULE")


def _is_python_source(path: str) -> bool:
    with open(path, "rb") as file:
        first = file.readline(256)
    is_other = first.startswith(b"#!") or (os.access(path, os.X_OK) and b"\0" in first)
    return path.endswith((".py", ".pyw", ".pyz")) or b"python" in first or not is_other
