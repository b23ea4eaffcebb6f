"""`specaudit record`."""

import atexit
import gc
import os
import re
import runpy
import sys
import traceback
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from importlib.metadata import entry_points
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Annotated

import typer

from specaudit import recorder
from specaudit.cli.output import complain
from specaudit.errors import UsageError
from specaudit.recorder.log import RecordFile

CONTEXT_SETTINGS = {"allow_interspersed_args": False, "ignore_unknown_options": True}


def record(
    command: Annotated[
        list[str],
        typer.Argument(
            metavar="-- SCRIPT [ARGS]...",
            help="A Python script, -m MODULE, or a command that this environment installed.",
        ),
    ],
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="The record to append to.")
    ],
) -> None:
    """Run a Python program with the LangGraph recorder on. Exits as the program does.

    \b
    Examples:
      specaudit record -o run.jsonl -- app.py --verbose
      specaudit record -o run.jsonl -- pytest tests/
    """
    program = _program(command)
    recording = ExitStack()
    file = recording.enter_context(recorder.record(output))
    # At exit, and not before: the program's threads and exit handlers may still call tools.
    atexit.register(_finish, recording, file, os.getpid())
    # `runpy.run_path` would drop the module on return, with any file that it had not yet flushed.
    sys.modules["__main__"] = ModuleType("__main__")
    try:
        program()
    except Exception as error:
        link = error.__traceback__
        while link and link.tb_frame.f_globals.get("__name__") in (__name__, "runpy"):
            link = link.tb_next
        traceback.print_exception(error.with_traceback(link))
        sys.exit(1)


def _program(command: list[str]) -> Callable[[], object]:
    """What runs the command as `python` would, with `sys.argv` and `sys.path` set for it."""
    if re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(command[0])) and command[1:]:
        folder = os.path.dirname(command[0])
        if folder and os.path.realpath(folder) != os.path.realpath(Path(sys.executable).parent):
            raise UsageError(
                f"{command[0]} is another Python; install specaudit there and run that"
            )
        command = command[1:]
    match command:
        case ["-m", module, *args]:
            sys.argv, sys.path[0] = [module, *args], os.getcwd()
            if not module.partition(".")[0] or find_spec(module.partition(".")[0]) is None:
                raise UsageError(f"there is no module named {module!r}")
            return partial(runpy._run_module_as_main, module)  # type: ignore[attr-defined]
        case [script, *_] if os.path.isfile(script):
            sys.argv, sys.path[0] = command, os.path.dirname(os.path.realpath(script))
            return partial(_run_script, os.path.abspath(script))
    if installed := next(iter(entry_points(group="console_scripts", name=command[0])), None):
        sys.argv = command
        return lambda: sys.exit(installed.load()())
    raise UsageError(
        f"{command[0]!r} is no Python script, nor a command of the environment that specaudit "
        "is installed in; give a script, or -m MODULE"
    )


def _run_script(path: str) -> None:
    namespace = vars(sys.modules["__main__"])
    namespace["__file__"] = path
    exec(compile(Path(path).read_bytes(), path, "exec", dont_inherit=True), namespace)


def _finish(recording: ExitStack, file: RecordFile, process: int) -> None:
    gc.unfreeze()  # the program's files are flushed when its objects are collected
    if os.getpid() != process:
        return  # a child that the program forked
    recording.close()
    earlier = " after what it already held (delete it to start afresh)" * file.is_continued
    complain(
        f"recorded in {file.path}{earlier}; audit it: specaudit check --from langgraph {file.path}",
        "specaudit",
    )
