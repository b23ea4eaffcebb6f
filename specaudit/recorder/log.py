"""Appends facts to the record, each with one write, so that a kill loses none."""

import itertools
import logging
import os
import threading
import time
from collections import deque
from types import TracebackType

import msgspec

from specaudit.errors import UsageError
from specaudit.journal.writer import JournalWriter
from specaudit.recorder.facts import RECORD_VERSION, Closed, Fact, Gap, Opened

_PRIVATE = 0o600
_START = b'{"fact":'
_encode = msgspec.json.Encoder().encode
_logger = logging.getLogger("specaudit")


class RecordFile:
    """A record that is open for appending. `gaps` counts what it is known to lack."""

    def __init__(self, path: str) -> None:
        self.path = path
        self.id = os.urandom(4).hex()
        self.gaps = 0
        self._owed = b""  # a gap that could not be written either
        try:
            self.is_continued = _holds_a_record(path)
            self._writer = JournalWriter(path)
            os.chmod(path, _PRIVATE)
        except OSError as error:
            raise UsageError(f"{path}: cannot write the record: {error.strerror}") from None
        self.real_path = os.path.realpath(path)

    def append(self, line: bytes) -> None:
        """Write a line. If the disk refuses it, the next line that gets through says so."""
        try:
            self._writer.append(self._owed + line)
            self._owed = b""
        except OSError as error:
            what = f"facts that could not be written ({error.strerror})"
            self._owed = _encode(Gap(what=what)) + b"\n"
            self.missed(what)

    def missed(self, what: str) -> None:
        """Count a gap, and warn of the first."""
        self.gaps += 1
        if self.gaps == 1:
            _logger.warning("specaudit: %s is incomplete; it lacks %s", self.path, what)

    def close(self) -> None:
        """Let go of the file."""
        self._writer.close()


def _holds_a_record(path: str) -> bool:
    """False for a new or empty file. Anything but a record is refused, and left as it was."""
    if path.lower().endswith((".gz", ".zst")):
        raise UsageError(f"{path}: a record is written as plain text; compress it afterwards")
    if not os.path.exists(path):
        return False
    if not os.path.isfile(path):
        raise UsageError(f"{path}: a record must be a regular file")
    with open(path, "rb") as stream:
        head = stream.read(len(_START))
    if head not in (b"", _START):
        raise UsageError(f"{path}: the file holds something other than a record; name another")
    return bool(head)


class Log:
    """Sends each fact to every open record."""

    def __init__(self) -> None:
        self.files: list[RecordFile] = []
        self._start_afresh()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._start_afresh)

    def _start_afresh(self) -> None:
        self._prefix = os.urandom(4).hex()
        self._count = itertools.count(1)
        self._lock = threading.RLock()
        self._waiting: deque[bytes] = deque()
        self._is_writing = False

    def new_id(self) -> str:
        """An id that no other process that appends to the record will use."""
        return f"{self._prefix}.{next(self._count)}"

    def attach(self, file: RecordFile, langgraph_version: str) -> None:
        """Start to write to a file."""
        opened = Opened(
            version=RECORD_VERSION, id=file.id, langgraph=langgraph_version, ts=time.time()
        )
        with self._lock:
            file.append(_encode(opened) + b"\n")
            self.files.append(file)

    def detach(self, file: RecordFile) -> None:
        """Stop writing to a file, and close it."""
        with self._lock:
            self.files.remove(file)
            file.append(_encode(Closed(of=file.id, ts=time.time())) + b"\n")
            file.close()

    def write(self, fact: Fact) -> None:
        """Append a fact, once to each file."""
        fact.ts = round(time.time(), 6)
        line = _encode(fact) + b"\n"
        with self._lock:
            # A signal handler or a finalizer can bring us back here in the middle of a write.
            self._waiting.append(line)
            if self._is_writing:
                return
            try:
                self._is_writing = True
                while self._waiting:
                    line = self._waiting.popleft()
                    for file in {file.real_path: file for file in self.files}.values():
                        file.append(line)
            finally:
                self._is_writing = False

    def guard(self, what: str) -> "_Guard":
        """A block whose errors are ours: they become a gap, and never reach the app."""
        return _Guard(self, what)


class _Guard:
    def __init__(self, log: Log, what: str) -> None:
        self._log = log
        self._what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, _: TracebackType | None) -> bool:
        if not isinstance(error, Exception):
            return False
        what = f"{self._what} ({type(error).__name__})"
        _logger.debug("specaudit could not record %s", what, exc_info=error)
        self._log.write(Gap(what=what))
        for file in list(self._log.files):
            file.missed(what)
        return True
