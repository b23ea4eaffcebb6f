"""File locks that belong to one open file, and last until it is closed or its process ends.

POSIX locks will not do, and SQLite's are such: a process loses them all when it closes any
descriptor of the file, as it does if it copies or searches its own folder.
"""

import os
import struct
import sys
import time
import weakref
from io import FileIO
from pathlib import Path

from specaudit.files import open_to_append


class Descriptor:
    """An open folder, which Python has no file object for."""

    def __init__(self, number: int) -> None:
        self.close = weakref.finalize(self, os.close, number)


_open_files: weakref.WeakSet[FileIO | Descriptor] = weakref.WeakSet()


def open_lockable(path: Path) -> FileIO:
    """Open a private file to append to and to lock. A forked child does not inherit it."""
    file = open_to_append(path)
    _open_files.add(file)
    return file


def _close_in_child() -> None:
    for file in list(_open_files):
        file.close()


if sys.platform == "win32":
    import msvcrt

    def _set_lock(file: FileIO, mode: int) -> None:
        file.seek(1 << 40)  # a lock also stops readers here, so it is on a byte past the end
        msvcrt.locking(file.fileno(), mode, 1)

    def lock(file: FileIO, *, wait: bool = True) -> bool:
        while True:
            try:
                _set_lock(file, msvcrt.LK_NBLCK)
                return True
            except PermissionError:
                if not wait:
                    return False
                time.sleep(0.001)

    def unlock(file: FileIO) -> None:
        _set_lock(file, msvcrt.LK_UNLCK)

else:
    import fcntl

    os.register_at_fork(after_in_child=_close_in_child)

    def lock(file: FileIO, *, wait: bool = True) -> bool:
        """Returns false if another has the lock and `wait` is false."""
        try:
            fcntl.flock(file, fcntl.LOCK_EX if wait else fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def unlock(file: FileIO) -> None:
        fcntl.flock(file, fcntl.LOCK_UN)


def lock_folder(path: Path) -> Descriptor | None:
    """What holds the lock on a folder, or None if another has it. Windows has no such lock."""
    number = os.open(os.devnull if sys.platform == "win32" else path, os.O_RDONLY)
    _open_files.add(folder := Descriptor(number))
    if sys.platform != "win32":
        try:
            fcntl.flock(number, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:  # some network file systems have none either
            return None if isinstance(error, BlockingIOError) else folder
    return folder


def share_byte(file: FileIO, offset: int) -> bool:
    """Keep POSIX write locks off one byte. Returns whether this system can."""
    if sys.platform != "linux":
        return False
    try:
        request = struct.pack("hhqqi4x", fcntl.F_RDLCK, os.SEEK_SET, offset, 1, 0)
        fcntl.fcntl(file, fcntl.F_OFD_SETLK, request)
    except OSError:
        return False
    return True
