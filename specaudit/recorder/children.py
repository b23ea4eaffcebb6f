"""Hands the recording on to the Python programs that this one starts.

A child finds `startup/sitecustomize.py` through PYTHONPATH, and the record through its environment.
"""

import json  # unlike msgspec, it takes a path that is not valid text
import os
import re
import shlex
from collections.abc import Mapping
from contextlib import suppress
from functools import lru_cache
from io import FileIO

from specaudit.recorder import actors, source
from specaudit.recorder.actors import Origin
from specaudit.recorder.facts import Child
from specaudit.recorder.log import kept, log
from specaudit.redact import KEY_VARIABLE, digest_key

_RECORD = "SPECAUDIT_RECORD"
ORIGIN = "SPECAUDIT_ORIGIN"
_STARTUP = os.path.join(os.path.dirname(os.path.abspath(__file__)), "startup")

PYTHON = re.compile(r"(python|pypy)[\d.]*[tw]?(\.exe)?")
_SHEBANG = re.compile(rb"#!.*(\n'''exec'.*)?python")
SHELLS = frozenset({"sh", "bash", "dash", "zsh"})
_COMPOUND = re.compile(r"[;&|`(<>\n]|^\s*\w+=")

_replaced: dict[str, str | None] = {}  # the variables that `publish` changed, as they were


def environment(path: str | os.PathLike[str], key: str | None = None) -> dict[str, str]:
    """The environment in which a Python program records itself into the record at `path`."""
    ours = _variables(os.environ, os.getcwd(), os.path.realpath(path))
    return {**os.environ, **ours, KEY_VARIABLE: key or ours[KEY_VARIABLE]}


def environment_for(child: Child, given: Mapping[str, str]) -> dict[str, str]:
    """The environment that the program gave a child, and what that needs to join the recording."""
    ours = {name: value for name, value in os.environ.items() if name.startswith("SPECAUDIT_")}
    origin = actors.origin("process", child.id).as_text()
    return {**ours, **given, **_variables(given, source.home), ORIGIN: origin}


def _variables(given: Mapping[str, str], home: str, *more_paths: str) -> dict[str, str]:
    folders = given["PYTHONPATH"].split(os.pathsep) if given.get("PYTHONPATH") else []
    paths = [*(file.real_path for file in log.files), *more_paths]
    return {
        _RECORD: json.dumps({"paths": paths, "home": home}),
        KEY_VARIABLE: os.fsdecode(digest_key()),
        "PYTHONPATH": os.pathsep.join([_STARTUP, *(f for f in folders if f != _STARTUP)]),
    }


def publish() -> None:
    """Bring the environment up to date with the open records, for children that no tap sees."""
    if log.files:
        for name, value in _variables(os.environ, source.home).items():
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
    handed = json.loads(os.environ[_RECORD])
    origin = Origin.from_text(os.environ.pop(ORIGIN, "{}"))
    return list(dict.fromkeys(handed["paths"])), handed["home"], origin


def describe(argv: list[str], env: Mapping[str, str]) -> Child:
    """The fact of a command line. A shell that runs one simple command is named for that."""
    name = os.path.basename(argv[0])
    if name in SHELLS and argv[1:2] == ["-c"] and argv[2:] and not _COMPOUND.search(argv[2]):
        with suppress(ValueError, IndexError):
            return describe(shlex.split(argv[2]), env)
    head = _head_of(argv[0], env.get("PATH", os.defpath))
    if head is None and " " in argv[0].strip():  # a whole command line, with any secrets in it
        name = os.path.basename(re.split("[ =]", argv[0].strip())[0])
    python = bool(PYTHON.fullmatch(name) or _SHEBANG.match(head or b""))
    return Child(id=log.new_id(), program=kept(name), python=python)


@lru_cache(maxsize=256)
def _head_of(program: str, search_path: str) -> bytes | None:
    """The first bytes of a program, if there is one of this name."""
    for folder in [""] if os.sep in program else search_path.split(os.pathsep):
        # Not `shutil.which` and `open`, which tools that look for blocking calls replace.
        with suppress(OSError, ValueError), FileIO(os.path.join(folder, program)) as file:
            return file.read(512)
    return None
