"""Taps each way to start a program or a worker process."""

import os
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from specaudit.recorder import actors, children, files, seam, source
from specaudit.recorder.actors import Origin
from specaudit.recorder.log import log
from specaudit.recorder.taps import after, around, before, inside

_LAUNCHERS = children.SHELLS | {"env", "make", "nohup", "timeout"}
_LAUNCHERS |= {"uv", "uvx", "poetry", "pdm", "hatch"}
# They run `uname` and the like, which is none of the program's doing.
_ASKING_THE_SYSTEM = frozenset({"platform", "ctypes.util", "uuid", "specaudit.recorder.strace"})
_WORD = (str, bytes, os.PathLike)
_ORIGIN = "_specaudit_origin"  # kept on a `Process`, and so pickled with it
_execve = os.execve


def _starting(argv: Any, env: Any, cwd: Any = None, *, may_trace: bool = False) -> tuple[Any, Any]:
    """Record a child that is about to start. Returns its command line and its environment."""
    child = None
    with log.guard("the start of a program"):
        given = os.environ if env is None else env
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if not source.is_called_by(_ASKING_THE_SYSTEM):
            child = actors.stamp(children.describe([os.fsdecode(word) for word in argv], given))
            if child.python or (child.program in _LAUNCHERS and argv[1:]):
                env = children.environment_for(child, given)
    if not child:
        return argv, env
    fault = seam.offer(child)
    if may_trace and not fault:
        argv = files.traced(child, argv, cwd, given)
    log.write(child)
    if fault:
        raise PermissionError(f"{child.program}: {seam.REFUSAL}")
    return argv, env


@around("subprocess:Popen._execute_child")
def _execute_child(original: Any, popen: Any, args: Any, executable: Any, *rest: Any) -> Any:
    """asyncio and `os.popen` come through here too."""
    preexec_fn, close_fds, pass_fds, cwd, env, info, flags, shell, *others = rest
    words = [args] if isinstance(args, _WORD) else (args := list(args))
    if words and all(isinstance(word, _WORD) for word in words):  # or `Popen` will refuse them
        argv = [os.fsdecode(word) for word in (["/bin/sh", "-c", *words] if shell else words)]
        named = os.fsdecode(executable or argv[0])
        may_trace = not pass_fds and (shell or named == argv[0])
        argv[0] = named
        traced, env = _starting(argv, env, cwd, may_trace=may_trace)
        if traced != argv:
            args, executable, shell = traced, None, False
    rest = (preexec_fn, close_fds, pass_fds, cwd, env, info, flags, shell, *others)
    return original(popen, args, executable, *rest)


@after("subprocess:Popen.wait", "subprocess:Popen.poll")
def _waited(*_: Any, **__: Any) -> None:
    files.catch_up()


@around("os:system")
def _system(original: Any, command: Any) -> Any:
    argv = ["/bin/sh", "-c", os.fsdecode(command)]
    traced, env = _starting(argv, None, may_trace=True)
    if traced != argv:
        command = f"exec {shlex.join(traced)}"
    if env and sys.platform != "win32":
        origin = shlex.quote(env[children.ORIGIN])
        command = f"export {children.ORIGIN}={origin}; {os.fsdecode(command)}"
    return original(command)


@around("os:posix_spawn", "os:posix_spawnp", optional=True)
def _spawn(original: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
    if not source.is_called_by({"subprocess"}):
        _, env = _starting([path, *argv[1:]], env)
    return original(path, argv, env, **options)


@around("os:execv", "os:execve")
def _execute(original: Any, path: Any, argv: Any, env: Any = None) -> Any:
    if not isinstance(path, int) and os.access(path, os.X_OK):  # `execvp` tries each folder
        _, env = _starting([path, *argv[1:]], env)
    return original(path, argv) if env is None else _execve(path, argv, env)


@around("uvloop:Loop.subprocess_exec", "uvloop:Loop.subprocess_shell")
def _run_in_uvloop(original: Any, loop: Any, protocol: Any, *argv: Any, **options: Any) -> Any:
    """uvloop starts programs in C."""
    shell = ["/bin/sh", "-c"] if original.__name__ == "subprocess_shell" else []
    _, options["env"] = _starting([*shell, *argv], options.get("env"))
    return original(loop, protocol, *argv, **options)


@before("multiprocessing.process:BaseProcess.start")
def _start_process(process: Any) -> None:
    """Its child need not be forked from the code that starts it."""
    vars(process)[_ORIGIN] = actors.origin("process").as_text()


@inside("multiprocessing.process:BaseProcess._bootstrap")
@contextmanager
def _in_process(process: Any, /, *_: Any, **__: Any) -> Iterator[None]:
    if text := vars(process).pop(_ORIGIN, None):
        actors.become(origin := Origin.from_text(text))
        files.watch_for(origin)
    try:
        yield
    finally:
        files.look_again()  # a forked child runs no exit handlers


@around("concurrent.futures.process:ProcessPoolExecutor.submit")
def _submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Each job runs for the code that submitted it, whoever started the worker."""
    return original(pool, partial(_work, actors.origin("job"), function), *args, **kwargs)


@around(
    "multiprocessing.pool:Pool.apply_async",
    "multiprocessing.pool:Pool._map_async",
    "multiprocessing.pool:Pool.imap",
    "multiprocessing.pool:Pool.imap_unordered",
)
def _apply(original: Any, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
    return _submit(original, pool, func, *args, **kwargs)


def _work(origin: Origin, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    files.watch_for(origin)
    with actors.working_for(origin):
        return function(*args, **kwargs)
