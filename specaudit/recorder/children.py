"""Records the programs that are started, and has those that are Python join the recording.

A child finds `startup/sitecustomize.py` through PYTHONPATH, and the record through its environment.
"""

import json  # unlike msgspec, it takes a path that is not valid text
import os
import re
import shlex
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, partial
from importlib import import_module
from io import FileIO
from types import ModuleType
from typing import Any

import msgspec

from specaudit.recorder import actors, seam, source
from specaudit.recorder.actors import Origin
from specaudit.recorder.facts import Child
from specaudit.recorder.log import log
from specaudit.recorder.patches import Patches
from specaudit.redact import KEY_VARIABLE, key, valid

_RECORD = "SPECAUDIT_RECORD"
_ORIGIN = "SPECAUDIT_ORIGIN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?")
_SHEBANG = re.compile(rb"#!.*(\n'''exec'.*)?python")
_SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_LAUNCHERS = _SHELLS | {"env", "make", "nohup", "timeout", "uv", "uvx", "poetry", "pdm", "hatch"}
_COMPOUND = re.compile(r"[;&|`(<>\n]|^\s*\w+=")
# They run `uname` and the like, which is none of the program's doing.
_ASKING_THE_SYSTEM = frozenset({"platform", "ctypes.util", "uuid", "specaudit.recorder.strace"})
_WORD = (str, bytes, os.PathLike)

# Each may put another command around a child's: it takes the fact, argv, cwd and env.
wrappers: list[Callable[[Child, list[str], str | None, Mapping[str, str]], list[str]]] = []
_replaced: dict[str, str | None] = {}  # the variables that `publish` changed, as they were


class _Handover(msgspec.Struct):
    paths: list[str]
    home: str


def environment(path: str | os.PathLike[str], digest_key: str | None = None) -> dict[str, str]:
    """The environment in which a Python program records itself into the record at `path`."""
    paths = [*(file.real_path for file in log.files), os.path.realpath(path)]
    secret = digest_key or os.fsdecode(key())
    return {**os.environ, **_variables(os.environ, _Handover(paths, os.getcwd()), secret)}


def _variables(given: Mapping[str, str], handover: _Handover, secret: str) -> dict[str, str]:
    folders = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
    return {
        _RECORD: json.dumps(msgspec.structs.asdict(handover)),
        KEY_VARIABLE: secret,
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(f for f in folders if f != _STARTUP)]),
    }


def _current_variables(given: Mapping[str, str]) -> dict[str, str]:
    handover = _Handover([file.real_path for file in log.files], source.home)
    return _variables(given, handover, os.fsdecode(key()))


def publish() -> None:
    """Bring the environment up to date with the open records, for children that no tap sees."""
    if log.files:
        for name, value in _current_variables(os.environ).items():
            _replaced.setdefault(name, os.environ.get(name))
            os.environ[name] = value
        return
    while _replaced:
        name, before = _replaced.popitem()
        if name == "PYTHONPATH":  # the program may have added to it
            folders = os.environ.get(name, "").split(os.pathsep)
            if _STARTUP not in (before or ""):
                before = os.pathsep.join(f for f in folders if f != _STARTUP) or before
        if before is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = before


def inheritance() -> tuple[list[str], str, Origin]:
    """The records, the home folder and the origin that this process was handed."""
    handover = _Handover(**json.loads(os.environ[_RECORD]))
    origin = msgspec.json.decode(os.environ.pop(_ORIGIN, "{}"), type=Origin)
    return list(dict.fromkeys(handover.paths)), handover.home, origin


def settle_in(origin: Origin) -> None:
    """Finish the start of a process that was handed a recording."""
    # What this process starts unseen is known to be its child, though not which.
    os.environ[_ORIGIN] = _encode(Origin(f"{origin.name}/process", actors.current().id()))
    _watch_files(origin)


def _encode(origin: Origin) -> str:
    return msgspec.json.encode(origin).decode()


def _watch_files(origin: Origin) -> None:
    if origin.branch and log.files:
        with log.guard("the files of a child process"):
            import_module("specaudit.recorder.files").watch()


def describe(argv: list[str], env: Mapping[str, str]) -> Child:
    """The fact of a command line. A shell that runs one simple command is named for that."""
    name = os.path.basename(argv[0])
    if name in _SHELLS and argv[1:2] == ["-c"] and argv[2:] and not _COMPOUND.search(argv[2]):
        with suppress(ValueError, IndexError):
            return describe(shlex.split(argv[2]), env)
    python = bool(PYTHON.fullmatch(name)) or _is_script(argv[0], env.get("PATH", os.defpath))
    return Child(id=log.new_id(), program=valid(name), python=python)


@lru_cache(maxsize=256)
def _is_script(program: str, search_path: str) -> bool:
    for folder in [""] if os.sep in program else search_path.split(os.pathsep):
        # Not `shutil.which` and `open`, which tools that look for blocking calls replace.
        with suppress(OSError, ValueError), FileIO(os.path.join(folder, program)) as file:
            return bool(_SHEBANG.match(file.read(512)))
    return False


def _starting(argv: Any, env: Any, cwd: Any = None, *, may_wrap: bool = False) -> tuple[Any, Any]:
    """Record a child that is about to start. Returns its command line and its environment."""
    child = None
    with log.guard("the start of a program"):
        given = os.environ if env is None else env
        given = {os.fsdecode(name): os.fsdecode(value) for name, value in given.items()}
        if not source.is_called_by(_ASKING_THE_SYSTEM):
            child = actors.stamp(describe([os.fsdecode(word) for word in argv], given))
            if child.python or (child.program in _LAUNCHERS and argv[1:]):
                ours = {n: v for n, v in os.environ.items() if n.startswith("SPECAUDIT_")}
                env = ours | given | _current_variables(given)
                env[_ORIGIN] = _encode(actors.origin("process", child.id))
    if not child:
        return argv, env
    fault = seam.offer(child)
    for wrap in wrappers if may_wrap and not fault else ():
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
            command = f"export {_ORIGIN}={shlex.quote(env[_ORIGIN])}; {os.fsdecode(command)}"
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
        process._specaudit_origin = _encode(actors.origin("process"))
        return original(process)

    def bootstrap(original: Any, process: Any, *args: Any, **kwargs: Any) -> Any:
        if text := vars(process).pop("_specaudit_origin", None):
            origin = msgspec.json.decode(text, type=Origin)
            actors.become(origin)
            _watch_files(origin)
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
    _watch_files(origin)
    with actors.working_for(origin):
        return function(*args, **kwargs)
