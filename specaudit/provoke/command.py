"""Runs a command in processes of its own, and leaves none of them behind."""

import os
import shlex
import subprocess
import tempfile
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from typing import IO

import psutil

from specaudit.provoke.runs import Exit
from specaudit.recorder import faults
from specaudit.recorder.children import environment
from specaudit.recorder.faults.orders import ORDERS_VARIABLE, Orders, Started
from specaudit.recorder.faults.safety import session_members

_OUTPUT_READ = 4096


class NoVerdictError(Exception):
    """The sweep cannot go on, and must not pass."""


@dataclass
class Command:
    """A Python program, as `provoke` runs it."""

    name: str
    argv: Sequence[str]
    as_typed: Sequence[str]
    shows_output: bool = False  # of the faulted runs
    no_crash: str | None = None

    def replay(self, options: list[tuple[str, str]]) -> str:
        return shlex.join(["specaudit", "provoke", *chain(*options), "--", *self.as_typed])

    def run(self, record: str, orders: Orders, limit: float) -> Exit:
        variables = environment(record) | {ORDERS_VARIABLE: orders.save()}
        with tempfile.TemporaryFile() as output:
            shown = 2 if self.shows_output and orders.scenario else output
            started = time.time()
            process = _start(self.argv, shown, variables)
            try:
                exit = _wait(process, limit, output)
            finally:
                _end(process, [note.pid for note in orders.read_notes(Started)], started)
        if not os.path.exists(record):
            raise NoVerdictError(
                "the program did not load the recorder, so nothing was provoked; run it with the "
                "Python that specaudit is installed in"
            )
        return exit


def run_reset(command: str, limit: float) -> None:
    """A server that it starts in the background is left running: the next run may need it."""
    with tempfile.TemporaryFile() as output:
        # It is the user's own, and no part of the program, so under pytest nothing refuses it.
        with faults.following(None):
            process = _start(command, output)
        try:
            exit = _wait(process, limit, output)
        finally:
            if process.returncode is None:
                _end(process)
    if exit.failure:
        said = f": {exit.output}" if exit.output else ""
        raise NoVerdictError(f"the reset command {exit.failure}{said}")


def _start(
    command: str | Sequence[str], output: int | IO[bytes], variables: dict[str, str] | None = None
) -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        command,
        shell=isinstance(command, str),
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        env=variables,
        start_new_session=True,
    )


def _wait(process: subprocess.Popen[bytes], limit: float, output: IO[bytes]) -> Exit:
    # `wait(limit)` would poll, and notice the end up to 50 ms late.
    waiter = threading.Thread(target=process.wait, daemon=True)
    waiter.start()
    waiter.join(limit)
    status = process.returncode
    if status is None:
        return Exit.at_limit(limit)
    if status == 0:
        return Exit()
    output.seek(max(output.seek(0, os.SEEK_END) - _OUTPUT_READ, 0))
    last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
    how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
    return Exit(how, last_line)


def _end(process: subprocess.Popen[bytes], pids: Sequence[int] = (), started: float = 0) -> None:
    """Kill a process, its session, the processes in `pids`, and all that descend from those."""
    members = session_members(process.pid)
    for pid in {*pids, *([process.pid] if process.returncode is None else ())}:
        with suppress(psutil.Error):
            if (member := psutil.Process(pid)).create_time() >= started - 2:  # an id may be reused
                members.append(member)
    for member in list(members):
        with suppress(psutil.Error):
            members += member.children(recursive=True)
    for member in members:
        with suppress(psutil.Error):
            member.kill()
    process.wait()
