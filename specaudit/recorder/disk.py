"""Looks at the program's files without disturbing it: where a path leads, and what is there."""

import os
import re
import stat
from io import FileIO
from typing import Any

from specaudit.recorder.facts import ABSENT, FileOperation
from specaudit.redact import keyed_digest

CHANGES = ("write", "edit", "append", "delete")
_LARGE = 8 << 20  # a larger file is known by its size and time of change, not by its bytes
_SYSTEM = re.compile(
    rf"{re.escape(os.path.dirname(os.__file__) + os.sep)}|/dev/(?!shm/)|/etc/ld\.so"
    r"|/(proc|sys|s?bin|lib\d*|usr/(s?bin|lib\w*|share|include))/"
    r"|.*[/\\](site-packages|dist-packages|__pycache__|\.git[/\\]objects)[/\\]"
)

# Never opened here, since to close a file drops every POSIX lock that the process holds on it.
_OFTEN_LOCKED = (".lock", ".lck", ".pid", ".db", ".sqlite", ".sqlite3", "-shm")
locked: set[str] = set()


def is_system(path: str) -> bool:
    """Whether a file is the system's or an installed package's, and so not worth watching."""
    return _SYSTEM.match(path) is not None


def operation_of_open(flags: int) -> FileOperation:
    """What a program means to do with a file that it opens with these flags."""
    if not flags & (os.O_WRONLY | os.O_RDWR):
        return "read"
    if flags & (os.O_TRUNC | os.O_EXCL):
        return "write"
    return "append" if flags & os.O_APPEND else "edit"


def version(path: str) -> str | None:
    """None for a folder, a pipe, a device, or a file that cannot be read."""
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            return keyed_digest(os.readlink(path))
        if not stat.S_ISREG(status.st_mode):
            return None
        if status.st_size > _LARGE or path in locked or path.endswith(_OFTEN_LOCKED):
            return keyed_digest(f"{status.st_size} {status.st_mtime_ns}")
        with FileIO(path) as file:
            return keyed_digest(file.readall())
    except (FileNotFoundError, NotADirectoryError):
        return ABSENT
    except OSError:
        return None


def real(path: Any, folder: int | None = None) -> str:
    """The file that a path or a descriptor leads to. Empty where the system cannot say."""
    if isinstance(path, int):
        link = f"/proc/self/fd/{path}"
        return os.readlink(link) if os.path.islink(link) else ""
    name = os.fsdecode(path)
    if "\0" in name:
        return ""
    if folder is None or folder < 0 or os.path.isabs(name):
        return os.path.realpath(name)
    return (base := real(folder)) and os.path.realpath(os.path.join(base, name))


def entry(path: Any, folder: int | None = None) -> str:
    """The same, but a link is itself."""
    parent, name = os.path.split(os.fsdecode(path).rstrip(os.sep))
    return os.path.join(real(parent or ".", folder), name)


def files_at(path: str) -> list[str]:
    """The file itself, or all that are under the folder."""
    if os.path.islink(path) or os.path.isfile(path):
        return [path]
    return [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
