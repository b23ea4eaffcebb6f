"""Appending events to a journal, from any number of threads and processes."""

import os
import re
import sys
import threading
import time
import uuid
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import msgspec

from specaudit.errors import BadLineError, did_you_mean
from specaudit.files import (
    MAX_LINE_LENGTH,
    append_whole,
    open_to_append,
    sync_folder,
    working_folder,
)
from specaudit.journal.decoding import decode
from specaudit.journal.events import FORMAT_VERSION, Cause, EffectClass, OncePer, Outcome, Time
from specaudit.journal.locks import lock, unlock
from specaudit.redact import as_given

Name = str | int
_PACKAGE = str(Path(__file__).parent.parent) + os.sep
_encode = msgspec.json.Encoder().encode


class Stamp(TypedDict, total=False):
    """When and where a line was made, and at what cost. `ts` and `at` are filled in."""

    ts: Time | str | None
    at: str | None
    origin: str | None
    cost: float | None


class BranchStamp(Stamp, total=False):
    branch: Name | None


class UnitStamp(Stamp, total=False):
    unit: Name | None


class Common(BranchStamp, UnitStamp, total=False):
    """What any line may carry."""


_COMMON = frozenset(Common.__annotations__)


class JournalWriter:
    """Records a run. Each method appends one line, whole, before it returns.

    A new file is readable by its owner alone. With `sync`, each line also reaches the disk, so that
    it outlives a power cut and not just the process.
    """

    _pid: int  # of the process that opened the file

    def __init__(self, path: str | os.PathLike[str], *, sync: bool = False) -> None:
        self.path = journal_file(path)
        if self.path.suffix.lower() in (".gz", ".zst"):
            raise ValueError(f"{self.path}: a journal is written as plain text; compress it later")
        self._location = self.path.absolute()
        self._sync = sync
        self._home = working_folder()
        self._location.parent.mkdir(parents=True, exist_ok=True)
        self._open()
        if sync:
            sync_folder(self._location.parent)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> tuple[Path, Path, str, bool]:
        return self.path, self._location, self._home, self._sync

    def __setstate__(self, state: tuple[Path, Path, str, bool]) -> None:
        self.path, self._location, self._home, self._sync = state
        self._open()

    def close(self) -> None:
        """Release the file. Nothing is buffered, so nothing is lost without this."""
        if self._pid != os.getpid():
            self._lock = threading.Lock()
        with self._lock:
            self._file.close()

    def journal(
        self,
        version: int = FORMAT_VERSION,
        *,
        source: str | None = None,
        blind_spots: Iterable[str] | None = None,
        **common: Unpack[Common],
    ) -> None:
        """The header: who wrote the journal, and what it could not see."""
        self._add("journal", common, version=version, source=source, blind_spots=_list(blind_spots))

    def register(
        self,
        effect: str,
        effect_class: EffectClass | str,
        *,
        compensator: str | None = None,
        keyless: bool | None = None,
        key_ttl: float | None = None,
        ignore_args: Iterable[str] | None = None,
        fenced: bool | None = None,
        once_per: OncePer | None = None,
        repeatable: bool | None = None,
        **common: Unpack[Common],
    ) -> None:
        """Declare an effect. `effect_class` is the line's `class`."""
        self._add(
            "register", common, effect=effect, **{"class": effect_class}, compensator=compensator,
            keyless=keyless, key_ttl=key_ttl, ignore_args=_list(ignore_args), fenced=fenced,
            once_per=once_per, repeatable=repeatable,
        )  # fmt: skip

    def fork(
        self,
        unit: Name,
        branches: Iterable[Name],
        *,
        parent: Name | None = None,
        parent_unit: Name | None = None,
        checkpoint: Name | None = None,
        reach: Iterable[str] | None = None,
        speculative: bool | None = None,
        scope: Name | None = None,
        **common: Unpack[BranchStamp],
    ) -> None:
        """Open a merge unit, or add branches to it."""
        self._add(
            "fork", common, unit=unit, branches=_list(branches), parent=parent,
            parent_unit=parent_unit, checkpoint=checkpoint, reach=_list(reach),
            speculative=speculative, scope=scope,
        )  # fmt: skip

    def effect(
        self,
        effect: str,
        *,
        intent: Name | None = None,
        args: Any = None,
        key: Name | None = None,
        id: Name | None = None,
        outcome: Outcome | None = None,
        receipt: Name | None = None,
        scope: Name | None = None,
        cause: Cause | Mapping[str, object] | None = None,
        **common: Unpack[Common],
    ) -> str:
        """One attempt sent to the outside. Returns its `id`, which is made up if none is given."""
        args = as_given(args)
        if intent is None and args is None:
            raise BadLineError("an 'effect' line needs the field 'intent' or 'args'")
        id = _id(id)
        self._add(
            "effect", common, effect=effect, intent=intent, args=args, key=key, id=id,
            outcome=outcome, receipt=receipt, scope=scope, cause=cause,
        )  # fmt: skip
        return id

    def defer(
        self,
        effect: str,
        intent: Name,
        *,
        args: Any = None,
        scope: Name | None = None,
        **common: Unpack[Common],
    ) -> None:
        """An effect that is queued, not sent."""
        self._add("defer", common, effect=effect, intent=intent, args=as_given(args), scope=scope)

    def compensate(
        self,
        of: Name,
        *,
        key: Name | None = None,
        id: Name | None = None,
        outcome: Outcome | None = None,
        receipt: Name | None = None,
        manual: bool | None = None,
        **common: Unpack[Common],
    ) -> str:
        """One attempt to undo the effect line whose `id` is `of`. Returns its own `id`."""
        id = _id(id)
        self._add(
            "compensate", common, of=of, key=key, id=id, outcome=outcome, receipt=receipt,
            manual=manual,
        )  # fmt: skip
        return id

    def result(
        self, of: Name, outcome: Outcome, *, receipt: Name | None = None, **common: Unpack[Common]
    ) -> None:
        """Settle an earlier effect or compensate line."""
        self._add("result", common, of=of, outcome=outcome, receipt=receipt)

    def write(
        self,
        resource: Name,
        version: Name | None = None,
        *,
        outcome: Outcome | None = None,
        **common: Unpack[Common],
    ) -> None:
        """A write or a delete of shared state."""
        self._add("write", common, resource=resource, version=version, outcome=outcome)

    def read(self, resource: Name, version: Name | None = None, **common: Unpack[Common]) -> None:
        """A read of one resource or, if the name ends in `/`, of everything under it."""
        self._add("read", common, resource=resource, version=version)

    def rollback(
        self,
        branch: Name,
        *,
        restored: Mapping[str, Name | None] | None = None,
        **common: Unpack[UnitStamp],
    ) -> None:
        """The branch is discarded and its writes are undone."""
        self._add("rollback", common, branch=branch, restored=restored)

    def merge(self, unit: Name, winners: Iterable[Name], **common: Unpack[BranchStamp]) -> None:
        """Keep the winners. The unit's other branches lose."""
        self._add("merge", common, unit=unit, winners=_list(winners))

    def note(self, text: str | None = None, **common: Unpack[Common]) -> None:
        """Anything else worth a place on the timeline."""
        self._add("note", common, text=text)

    def _open(self) -> None:
        self._file = open_to_append(self._location)
        self._lock = threading.Lock()
        self._end = 0  # of the file, after this writer's last line
        self._pid = os.getpid()

    def _append(self, line: bytes) -> None:
        if self._pid != os.getpid() and not self._file.closed:
            self._open()  # a forked child shares its parent's file lock, and so excludes nobody
        with self._lock:
            if (file := self._file).closed:
                raise ValueError(f"the writer of {self.path} is closed")
            lock(file)
            try:
                if (end := file.seek(0, os.SEEK_END)) not in (0, self._end):
                    file.seek(end - 1)
                    if file.read(1) != b"\n":  # another writer died in mid-line
                        line = b"\n" + line
                self._end = append_whole(file, line, end)
                if self._sync:
                    os.fsync(file.fileno())
            finally:
                unlock(file)

    def _add(self, kind: str, common: Mapping[str, object], /, **fields: object) -> None:
        for name in common.keys() - _COMMON:
            hint = did_you_mean(name, [*fields, *_COMMON])
            raise TypeError(f"a {kind!r} line has no field {name!r}{hint}")
        stamp = {"ts": time.time(), "at": caller(self._home)}
        given = {"type": kind, **common, **fields} | {
            name: value for name, value in stamp.items() if name not in common
        }
        try:
            line = _encode({name: value for name, value in given.items() if value is not None})
        except TypeError as error:
            raise TypeError(f"this {kind!r} line cannot be written as JSON: {error}") from None
        if len(line) > MAX_LINE_LENGTH:
            raise BadLineError("the line is too long to audit; log a digest of a large value")
        decode(line.decode())  # what the auditor would reject is refused here, where it was made
        self._append(line + b"\n")


def journal_file(path: str | os.PathLike[str]) -> Path:
    """Refuse a URL, which would else become a folder with the password in its name."""
    if re.match(r"[a-zA-Z][\w+]+://|(postgres(ql)?|https?|s3|gs):/", os.fspath(path)):
        raise ValueError(
            "a journal is written to the path of a file; only a guard also takes a "
            "postgresql:// URL, given as text"
        )
    return Path(path)


def caller(home: str, line: tuple[str, int] | None = None) -> str:
    """The `path:line` of the user's code, with the path relative to `home`."""
    name, number = line or calling_line()
    return f"{_shortened(name, home)}:{number}"


def calling_line() -> tuple[str, int]:
    """The file and line of the nearest code on the stack that is not specaudit's."""
    frame = sys._getframe(1)
    while (name := frame.f_code.co_filename).startswith(_PACKAGE) and (outer := frame.f_back):
        frame = outer
    return name, frame.f_lineno


@lru_cache(maxsize=1024)
def _shortened(filename: str, home: str) -> str:
    with suppress(ValueError):
        filename = Path(filename).relative_to(home).as_posix()
    return os.fsencode(filename).decode(errors="backslashreplace")


def _list(names: Iterable[Name] | None) -> list[Name] | None:
    if names is None:
        return None
    return [names] if isinstance(names, Name) else list(names)


def _id(given: Name | None) -> str:
    return uuid.uuid4().hex[:16] if given is None else str(given)
