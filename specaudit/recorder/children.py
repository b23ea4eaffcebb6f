"""Hands the recording on to the Python programs that this one starts.

A child finds `startup/sitecustomize.py` through PYTHONPATH, and the record through its environment.
"""

import json  # unlike msgspec, it takes a path that is not valid text
import os
import re
import shlex
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache
from importlib import import_module
from io import FileIO

import msgspec

from specaudit.recorder import actors, source
from specaudit.recorder.actors import Origin
from specaudit.recorder.facts import Child
from specaudit.recorder.log import log
from specaudit.redact import KEY_VARIABLE, digest_key, encodable

_RECORD = "SPECAUDIT_RECORD"
ORIGIN = "SPECAUDIT_ORIGIN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?")
_SHEBANG = re.compile(rb"#!.*(\n'''exec'.*)?python")
SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_COMPOUND = re.compile(r"[;&|`(<>\n]|^\s*\w+=")

# Each may put another command around a child's: it takes the fact, argv, cwd and env.
wrappers: list[Callable[[Child, list[str], str | None, Mapping[str, str]], list[str]]] = []
_replaced: dict[str, str | None] = {}  # the variables that `publish` changed, as they were


class _Handover(msgspec.Struct):
    paths: list[str]
    home: str


def environment(path: str | os.PathLike[str], key: str | None = None) -> dict[str, str]:
    """The environment in which a Python program records itself into the record at `path`."""
    paths = [*(file.real_path for file in log.files), os.path.realpath(path)]
    secret = key or os.fsdecode(digest_key())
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
    return _variables(given, handover, os.fsdecode(digest_key()))


def environment_for(child: Child, given: Mapping[str, str]) -> dict[str, str]:
    """The environment that the program gave a child, and what that needs to join the recording."""
    ours = {name: value for name, value in os.environ.items() if name.startswith("SPECAUDIT_")}
    origin = encode(actors.origin("process", child.id))
    return {**ours, **given, **_current_variables(given), ORIGIN: origin}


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
    origin = msgspec.json.decode(os.environ.pop(ORIGIN, "{}"), type=Origin)
    return list(dict.fromkeys(handover.paths)), handover.home, origin


def settle_in(origin: Origin) -> None:
    """Finish the start of a process that was handed a recording."""
    # What this process starts unseen is known to be its child, though not which.
    os.environ[ORIGIN] = encode(Origin(f"{origin.name}/process", actors.current().id()))
    watch_files(origin)


def encode(origin: Origin) -> str:
    """An origin as text, for a variable or another process."""
    return msgspec.json.encode(origin).decode()


def watch_files(origin: Origin) -> None:
    """Record the files of work that comes from inside a fork."""
    if origin.branch and log.files:
        with log.guard("the files of a child process"):
            import_module("specaudit.recorder.files").watch()


def describe(argv: list[str], env: Mapping[str, str]) -> Child:
    """The fact of a command line. A shell that runs one simple command is named for that."""
    name = os.path.basename(argv[0])
    if name in SHELLS and argv[1:2] == ["-c"] and argv[2:] and not _COMPOUND.search(argv[2]):
        with suppress(ValueError, IndexError):
            return describe(shlex.split(argv[2]), env)
    python = bool(PYTHON.fullmatch(name)) or _is_script(argv[0], env.get("PATH", os.defpath))
    return Child(id=log.new_id(), program=encodable(name), python=python)


@lru_cache(maxsize=256)
def _is_script(program: str, search_path: str) -> bool:
    for folder in [""] if os.sep in program else search_path.split(os.pathsep):
        # Not `shutil.which` and `open`, which tools that look for blocking calls replace.
        with suppress(OSError, ValueError), FileIO(os.path.join(folder, program)) as file:
            return bool(_SHEBANG.match(file.read(512)))
    return False
