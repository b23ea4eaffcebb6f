"""Appends facts to the record, each with one write, so that a kill loses none."""

import itertools
import os
import sys
from contextlib import ContextDecorator, suppress
from functools import cache
from io import FileIO
from time import time

import msgspec

from specaudit.errors import UsageError
from specaudit.recorder.facts import RECORD_VERSION, Closed, Fact, Gap, Opened
from specaudit.recorder.patches import Patches
from specaudit.redact import encodable, key_id, keyed_digest
from specaudit.redact.secrets import replace_secrets

_PRIVATE = 0o600
_FAR = 0x7F000000  # an offset that every file system allows, and few files reach
_START = b'{"fact":'
_encode = msgspec.json.Encoder().encode


def kept(name: object) -> str:
    """A key, id or name of the program's as a record keeps it: with a digest for any secret."""
    return replace_secrets(encodable(str(name)), keyed_digest)


class RecordFile:
    """A record that is open for appending. `gaps` counts what it is known to lack.

    It takes no lock: the system keeps each appended line whole, and a lock could be held by a
    thread that a fork left behind, or by the code that a signal handler interrupted.
    """

    _fstat = staticmethod(os.fstat)  # out of the reach of a test's fake file system

    def __init__(self, path: str) -> None:
        self.path = path
        self.real_path = os.path.realpath(path)
        self.id = os.urandom(4).hex()
        self.gaps = 0
        self.failed = False  # the program ended with an error
        self._pid = os.getpid()
        self._is_closed = False
        self._mark = _FAR + int(self.id[:6], 16)  # the offset by which we know our descriptor
        try:
            ending = _last_byte(path)
            os.makedirs(os.path.dirname(self.real_path), exist_ok=True)
            self._open()
            os.chmod(path, _PRIVATE)
        except OSError as error:
            raise UsageError(f"{path}: cannot write the record: {error.strerror}") from None
        self.is_continued = bool(ending)
        self._owed = b"" if ending in b"\n" else b"\n"  # what must come before the next line

    @property
    def is_ours(self) -> bool:
        """False in a forked child, which leaves it to its parent to end the recording."""
        return self._pid == os.getpid()

    def append(self, line: bytes) -> None:
        """Write a line. If the disk refuses it, the next line that gets through says so."""
        if self._is_closed:
            return
        lines, written = self._owed + line, 0
        try:
            if not self._holds_descriptor():
                self._open()
            # Not `os.write`, which tools that look for blocking calls replace.
            while written < len(lines):
                written += self._file.write(lines[written:])
            self._owed = b""
            self._file.seek(self._mark)  # which appending pays no heed to
        except OSError as error:
            what = f"facts that could not be written ({error.strerror})"
            self._owed = b"\n" + _encode(Gap(what=what)) + b"\n"
            self.missed(what)

    def missed(self, what: str) -> None:
        """Count a gap, and warn of the first."""
        self.gaps += 1
        if self.gaps == 1:
            with suppress(Exception):
                print(f"specaudit: {self.path} is incomplete; it lacks {what}", file=sys.stderr)

    def close(self) -> None:
        """Let go of the file."""
        self._is_closed = True
        if self._holds_descriptor():
            os.close(self._descriptor)

    def _open(self) -> None:
        flags = os.O_WRONLY | os.O_APPEND | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._descriptor = os.open(self.real_path, flags, _PRIVATE)
        self._file = FileIO(self._descriptor, "a", closefd=False)
        self._inode = self._fstat(self._descriptor).st_ino

    def _holds_descriptor(self) -> bool:
        """A daemon closes every descriptor, and its next file then gets our number."""
        try:
            # The offset first: after an `fstat`, the next write costs several times as much.
            is_marked = self._file.tell() == self._mark
            return is_marked or self._fstat(self._descriptor).st_ino == self._inode
        except OSError:
            return False


def _last_byte(path: str) -> bytes:
    """Empty for a new or empty file. Anything but a record is refused, and left as it was."""
    if path.lower().endswith((".gz", ".zst")):
        raise UsageError(f"{path}: a record is written as plain text; compress it afterwards")
    if not os.path.exists(path):
        return b""
    if not os.path.isfile(path):
        raise UsageError(f"{path}: a record must be a regular file")
    with open(path, "rb") as stream:
        head = stream.read(len(_START))
        if head not in (b"", _START):
            raise UsageError(f"{path}: the file holds something other than a record; name another")
        stream.seek(-len(head[:1]), os.SEEK_END)
        return stream.read(1)


class Log:
    """Sends each fact to every open record."""

    def __init__(self) -> None:
        self.files: tuple[RecordFile, ...] = ()
        self.patches = Patches()  # undone when the last recording ends
        self.attached = 0  # how many recordings have begun
        self._distinct: tuple[RecordFile, ...] = ()
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._prefix = os.urandom(4).hex()
        self._count = itertools.count(1)

    def new_id(self) -> str:
        """An id that no other process that appends to the record will use."""
        return f"{self._prefix}.{next(self._count)}"

    def attach(self, file: RecordFile, *, child: str | None, inherited: bool) -> None:
        """Start to write to a file."""
        if not self.files:
            self.patches = Patches()
        opened = Opened(
            version=RECORD_VERSION,
            id=file.id,
            key=key_id(),
            child=child,
            inherited=inherited,
            ts=time(),
        )
        file.append(_encode(opened) + b"\n")
        self._set_files(*self.files, file)
        self.attached += 1

    def detach(self, file: RecordFile) -> None:
        """Stop writing to a file, and close it. After the last, undo every patch."""
        self._set_files(*(other for other in self.files if other is not file))
        if file.is_ours:
            file.append(_encode(Closed(of=file.id, failed=file.failed, ts=time())) + b"\n")
        file.close()
        if not self.files:
            self.patches.close()

    def _set_files(self, *files: RecordFile) -> None:
        self.files = files
        self._distinct = tuple({file.real_path: file for file in files}.values())

    def write(self, fact: Fact) -> None:
        """Append a fact, once to each file."""
        fact.ts = time()
        try:
            line = _encode(fact) + b"\n"
        except Exception as error:
            self.gap(f"a {type(fact).__name__}", error)
            return
        for file in self._distinct:
            file.append(line)

    def gap(self, what: str, error: Exception) -> None:
        """Record that an error of ours made the recorder miss something."""
        what = encodable(f"{what} ({type(error).__name__})")
        if logging := sys.modules.get("logging"):
            logging.getLogger("specaudit").debug("could not record %s", what, exc_info=error)
        self.write(Gap(what=what))
        for file in self.files:
            file.missed(what)

    @staticmethod
    @cache  # a guard has no state, and each request needs three
    def guard(what: str) -> "_Guard":
        """For a block or a function whose errors are ours: they become a gap, and go no further."""
        return _Guard(what)


class _Guard(ContextDecorator):
    def __init__(self, what: str) -> None:
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, _: object, error: BaseException | None, __: object) -> bool:
        if not isinstance(error, Exception):
            return False
        log.gap(self._what, error)
        return True


log = Log()
