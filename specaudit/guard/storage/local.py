"""The guard's journal as a file: begun, mended after a crash, appended to and read back."""

import os
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import msgspec

from specaudit.files import append_whole, open_to_append, sync_folder
from specaudit.guard.errors import JournalError
from specaudit.journal.decoding import decode_plain
from specaudit.journal.events import FORMAT_VERSION, GUARD_SOURCE, Event, Header

_BLIND_SPOTS = ["calls, reads and writes that did not go through the guard"]
_BLOCK = 1 << 16
_encode = msgspec.json.Encoder().encode
_OPENING = _encode(Header(version=FORMAT_VERSION, source=GUARD_SOURCE))[:-1]


class Log:
    """An event's position is the offset of its line, in bytes."""

    def __init__(self, path: Path, *, sync: bool) -> None:
        self.path = path
        self._sync = sync
        self._synced = 0
        self._file = open_to_append(path)  # unlocked: the vault keeps other guards out
        try:
            path.chmod(0o600)
            self._mend()
            self.end = path.stat().st_size
            if not self.end:
                self._begin()
            self.sync()  # recovery may act on lines that a killed guard never synced
            # Tells this journal from an earlier one at the same path.
            self.identity = str(next(self.scan(0))[1].origin)
        except BaseException:
            self.close()
            raise

    def append(self, event: Event, *, sync: bool = True) -> int:
        """Without `sync`, the line reaches the disk with the next one that has it."""
        if event.ts is None:
            event.ts = time.time()
        position = self._write(_encode(event))
        if sync:
            self.sync()
        return position

    def sync(self) -> None:
        """Wait until all that was written would outlive a power cut, if the guard is to."""
        if self._sync and self._synced != self.end:
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                raise self._unwritable(error) from error
            self._synced = self.end

    def scan(self, start: int, end: int | None = None) -> Iterator[tuple[int, Event]]:
        with self.path.open("rb") as file:
            position = file.seek(start)
            for line in file:
                if end is not None and position >= end:
                    return
                try:
                    if line.strip():
                        yield position, decode_plain(line.decode())
                except ValueError:
                    raise self.damage(position, "it is not an event") from None
                position += len(line)

    def damage(self, position: int, cause: str) -> JournalError:
        return JournalError(
            f"{self.path} is damaged in the line at byte {position:,}: {cause}. "
            "`specaudit check` and `specaudit plan` can still read the rest"
        )

    def last_line(self) -> int:
        return self._line_start(self.end - 1)

    def close(self) -> None:
        self._file.close()

    def _write(self, line: bytes) -> int:
        position = self.end
        try:
            self.end = append_whole(self._file, line + b"\n", position)
        except OSError as error:
            raise self._unwritable(error) from error
        return position

    def _unwritable(self, error: OSError) -> JournalError:
        return JournalError(f"cannot write {self.path}: {error.strerror}")

    def _begin(self) -> None:
        rest = {"blind_spots": _BLIND_SPOTS, "origin": uuid.uuid4().hex, "ts": time.time()}
        self._write(_OPENING + b"," + _encode(rest)[1:])
        if self._sync:
            sync_folder(self.path.parent)

    def _mend(self) -> None:
        """Drop a torn last line: the guard never acts on a line that was not written whole."""
        start = self._line_start(self.path.stat().st_size)
        with self.path.open("r+b") as file:
            file.seek(start)
            if tail := file.read():
                try:
                    decode_plain(tail.decode())
                except ValueError:
                    file.truncate(start)
                else:
                    file.write(b"\n")

    def _line_start(self, end: int) -> int:
        with self.path.open("rb") as file:
            while end > 0:
                start = file.seek(max(0, end - _BLOCK))
                if (found := file.read(end - start).rfind(b"\n")) >= 0:
                    return start + found + 1
                end = start
        return 0


def require_own_journal(path: Path) -> None:
    """Refuse a file that something else wrote, before anything touches it."""
    if path.exists():
        if not path.is_file():
            raise JournalError(f"{path} is not a file; give the guard a path such as run.jsonl")
        with path.open("rb") as file:
            if not _OPENING.startswith(file.read(len(_OPENING))):
                raise JournalError(f"{path} was not begun by a guard; give the guard its own file")
