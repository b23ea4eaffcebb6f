"""Taps each way to start a program or a worker process."""

import os
import shlex
import sys
from functools import partial
from types import ModuleType
from typing import Any

import msgspec

from specaudit.recorder import actors, children, seam, source
from specaudit.recorder.actors import Origin
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches

_LAUNCHERS = children.SHELLS | {
    "env",
    "make",
    "nohup",
    "timeout",
    "uv",
    "uvx",
    "poetry",
    "pdm",
    "hatch",
}
# They run `uname` and the like, which is none of the program's doing.
_ASKING_THE_SYSTEM = frozenset({"platform", "ctypes.util", "uuid", "specaudit.recorder.strace"})
_WORD = (str, bytes, os.PathLike)


def _starting(argv: Any, env: Any, cwd: Any = None, *, may_wrap: bool = False) -> tuple[Any, Any]:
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
    for wrap in children.wrappers if may_wrap and not fault else ():
        with log.guard("what a program did"):
            argv = wrap(child, argv, cwd and os.fsdecode(cwd), given)
    log.write(child)
    if fault:
        raise PermissionError(f"{child.program}: {seam.REFUSAL}")
    return argv, env


def tap_subprocess(patches: Patches, subprocess: ModuleType) -> None:
    """Tap `Popen`, which asyncio and `os.popen` use too."""

    def execute(original: Any, popen: Any, args: Any, executable: Any, *rest: Any) -> Any:
        preexec_fn, close_fds, pass_fds, cwd, env, info, flags, shell, *others = rest
        words = [args] if isinstance(args, _WORD) else (args := list(args))
        if words and all(isinstance(word, _WORD) for word in words):  # or `Popen` will refuse them
            argv = [os.fsdecode(word) for word in (["/bin/sh", "-c", *words] if shell else words)]
            named = os.fsdecode(executable or argv[0])
            may_wrap = not pass_fds and (shell or named == argv[0])
            argv[0] = named
            wrapped, env = _starting(argv, env, cwd, may_wrap=may_wrap)
            if wrapped != argv:
                args, executable, shell = wrapped, None, False
        rest = (preexec_fn, close_fds, pass_fds, cwd, env, info, flags, shell, *others)
        return original(popen, args, executable, *rest)

    patches.around(subprocess.Popen, "_execute_child", execute)


def tap_os(patches: Patches, _: ModuleType) -> None:
    """Tap the ways to start a program that go around `subprocess`."""

    def system(original: Any, command: Any) -> Any:
        argv = ["/bin/sh", "-c", os.fsdecode(command)]
        wrapped, env = _starting(argv, None, may_wrap=True)
        if wrapped != argv:
            command = f"exec {shlex.join(wrapped)}"
        if env and sys.platform != "win32":
            origin = shlex.quote(env[children.ORIGIN])
            command = f"export {children.ORIGIN}={origin}; {os.fsdecode(command)}"
        return original(command)

    def spawn(original: Any, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        if not source.is_called_by({"subprocess"}):
            _, env = _starting([path, *argv[1:]], env)
        return original(path, argv, env, **options)

    def execute(original: Any, path: Any, argv: Any, env: Any = None) -> Any:
        if isinstance(path, int) or not os.access(path, os.X_OK):  # `execvp` tries each folder
            return original(path, argv) if env is None else original(path, argv, env)
        _, env = _starting([path, *argv[1:]], env)
        return original(path, argv) if env is None else execve(path, argv, env)

    execve = os.execve
    patches.around(os, "system", system)
    patches.around(os, "execv", execute)
    patches.around(os, "execve", execute)
    for name in ("posix_spawn", "posix_spawnp"):
        if hasattr(os, name):
            patches.around(os, name, spawn)


def tap_uvloop(patches: Patches, uvloop: ModuleType) -> None:
    """Tap uvloop, which starts programs in C."""

    def run(
        shell: list[str], original: Any, loop: Any, protocol: Any, *argv: Any, **kw: Any
    ) -> Any:
        _, kw["env"] = _starting([*shell, *argv], kw.get("env"))
        return original(loop, protocol, *argv, **kw)

    patches.around(uvloop.Loop, "subprocess_exec", partial(run, []))
    patches.around(uvloop.Loop, "subprocess_shell", partial(run, ["/bin/sh", "-c"]))


def tap_processes(patches: Patches, module: ModuleType) -> None:
    """Tap `multiprocessing`, whose children need not be forked from the code that starts them."""

    def start(original: Any, process: Any) -> Any:
        process._specaudit_origin = children.encode(actors.origin("process"))
        return original(process)

    def bootstrap(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
        if text := vars(process).pop("_specaudit_origin", None):
            origin = msgspec.json.decode(text, type=Origin)
            actors.become(origin)
            children.watch_files(origin)
        try:
            return original(process, *args, **kwargs)
        finally:
            log.prepare_to_close()  # a forked child runs no exit handlers

    patches.around(module.BaseProcess, "start", start)
    patches.around(module.BaseProcess, "_bootstrap", bootstrap)


def tap_process_pools(patches: Patches, module: ModuleType) -> None:
    """Have each job run for the code that submitted it, whoever started the worker."""

    def submit(original: Any, pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        return original(pool, partial(_work, actors.origin("job"), function), *args, **kwargs)

    patches.around(module.ProcessPoolExecutor, "submit", submit)


def tap_pools(patches: Patches, module: ModuleType) -> None:
    """The same, for `multiprocessing.Pool` and its `ThreadPool`."""

    def submit(original: Any, pool: Any, /, func: Any, *args: Any, **kwargs: Any) -> Any:
        return original(pool, partial(_work, actors.origin("job"), func), *args, **kwargs)

    for name in ("apply_async", "_map_async", "imap", "imap_unordered"):
        patches.around(module.Pool, name, submit)


def _work(origin: Origin, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    children.watch_files(origin)
    with actors.working_for(origin):
        return function(*args, **kwargs)
