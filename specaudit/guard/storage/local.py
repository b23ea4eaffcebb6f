"""Storage for the workers of one machine: a journal file, with a SQLite vault beside it.

Workers take turns by a lock on the journal, which each holds from its first use of either file
until it commits. A line's position is its offset in bytes.

Each worker also has a file of its own. It keeps that locked, to show that its process is alive,
and touches it to renew its lease. It appends args and results to it, which is quicker than SQLite
and holds no other worker up. Most are never read; the rest move to the vault when they are needed.
"""

import glob
import math
import os
import sqlite3
import struct
import time
from collections.abc import Iterator
from contextlib import suppress
from io import FileIO
from pathlib import Path
from typing import Any

import msgspec

from specaudit.files import append_whole, sync_folder
from specaudit.graph.model import NEVER
from specaudit.guard.errors import JournalError
from specaudit.guard.storage import (
    FENCE_HOLDS,
    FORMAT,
    NOBODY,
    OPENING,
    FenceError,
    Span,
    Storage,
    encode,
    header,
)
from specaudit.guard.storage.drafts import StateTables, Version
from specaudit.guard.values import TRUNK, scope_of_trunk_call, scope_of_unit
from specaudit.journal import events
from specaudit.journal.decoding import decode_plain
from specaudit.journal.locks import lock, open_lockable, share_byte, unlock
from specaudit.text import series

SUFFIX = ".vault"
_UNKNOWN = "unknown"  # the owner of a scope whose worker is not on record, and so counts as dead
_BLOCK = 1 << 12
_SPARE = 8 << 20  # bytes of free space that the vault's files may keep
# The bytes that SQLite locks to say "a connection is open", in the database and its `-shm` file.
_OPEN_BYTE, _SHM_OPEN_BYTE = 0x40000002, 128
# A worker's file holds its lease in seconds, and then each record after its length.
_LEASE, _LENGTH = struct.Struct("<d"), struct.Struct("<Q")
_HAND_OVER_AT = 1 << 18  # bytes
_pack = msgspec.msgpack.Encoder().encode
_INDEXED_LINES = (b'{"type":"register"', b'{"type":"write","ts"')

# Format 1, and then what turns it into format 2. A new vault takes both steps.
_MIGRATIONS = [
    """
    CREATE TABLE facts (name PRIMARY KEY, value) WITHOUT ROWID;
    CREATE TABLE declarations (position INTEGER PRIMARY KEY, line);
    CREATE TABLE scopes (name PRIMARY KEY, start, stop, winners) WITHOUT ROWID;
    CREATE TABLE unfinished (scope PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE versions (resource PRIMARY KEY, version, position, shared) WITHOUT ROWID;
    CREATE TABLE folders (name PRIMARY KEY) WITHOUT ROWID;
    CREATE TABLE payloads (scope, name, value, PRIMARY KEY (scope, name)) WITHOUT ROWID;
    CREATE TABLE originals (resource, value);
    CREATE TABLE drafts (scope, resource, version, value)
    """,
    f"""
    ALTER TABLE unfinished ADD owner DEFAULT '{_UNKNOWN}';
    ALTER TABLE unfinished ADD suspended DEFAULT 0;
    ALTER TABLE unfinished ADD start;
    ALTER TABLE scopes ADD earlier DEFAULT '';
    UPDATE unfinished SET start = (SELECT start FROM scopes WHERE name = scope);
    CREATE TABLE contents (resource, scope, version, part, value);
    CREATE INDEX contents_by_name ON contents (resource, scope, version);
    INSERT INTO contents SELECT resource, '', '', 0, value FROM originals;
    INSERT INTO contents SELECT resource, scope, version, 0, value FROM drafts;
    DROP TABLE originals;
    DROP TABLE drafts
    """,
]


class LocalStorage(Storage):
    def __init__(self, path: Path, lease: float, *, sync: bool) -> None:
        super().__init__(lease)
        self.name, self.path = str(path), path
        self._vault_path = path.with_name(path.name + SUFFIX)
        self.tables = StateTables(self)
        self.syncs = sync
        self._locked = False
        self._end = self._synced = 0  # of the journal, as this worker last saw and synced it
        self._fences: dict[str, int] = {}  # that held, with no line of another worker's since
        self._held: list[FileIO] = []  # open for the sake of their locks
        self._kept = 0  # the size of this worker's own file
        self._db = sqlite3.connect(":memory:", check_same_thread=False)
        try:
            _require_own_journal(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            self._file = open_lockable(path)
            try:
                self._open()
            except BaseException:
                self._disconnect()
                raise
        except OSError as error:
            raise JournalError(f"cannot open {path}: {error.strerror}") from error

    def query(self, statement: str, *values: object) -> list[Any]:
        if not self._locked:
            self._take_turn()
        try:
            return self._db.execute(statement, values).fetchall()
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    execute = query  # type: ignore[assignment]  # SQLite keeps the changes pending itself

    def keep(self, scope: str, values: dict[bytes, bytes]) -> None:
        record = _pack((scope, values))
        try:
            if self._kept > _HAND_OVER_AT:
                self.hand_over()
            self._kept = append_whole(self._own, _LENGTH.pack(len(record)) + record, self._kept)
            if self.syncs:
                os.fsync(self._own.fileno())
        except OSError as error:
            raise self._unwritable(error) from error

    def hand_over(self) -> None:
        if self._kept > _LEASE.size:
            self._collect(self.worker)
            self._kept = self._own.truncate(_LEASE.size)

    def require(self, scope: str, declared_at: int) -> None:
        if not self._locked:
            self._take_turn()
        # A takeover and a declaration each write a line, so neither can go unnoticed.
        if self._fences.get(scope, math.inf) > declared_at:
            if not self.query(FENCE_HOLDS, scope, self.worker, declared_at):
                raise FenceError
            self._fences[scope] = declared_at
        if declared_at == NEVER:  # it is being given up
            del self._fences[scope]

    def commit(self) -> None:
        if self._locked:
            if self._db.in_transaction:
                self._commit_vault()
            self._locked = False
            unlock(self._file)

    def rollback(self) -> None:
        with suppress(sqlite3.Error):
            self._db.rollback()
        self.commit()

    def append(self, event: events.Event, scope: str | None, *, sync: bool) -> int:
        if not self._locked:
            self._take_turn()
        # A takeover's note goes before its claim, since only a line makes the owner look again.
        if self._db.in_transaction and (scope or type(event) is not events.Note):
            self._commit_vault()
        position = self._write(encode(event))
        if type(event) is events.Register:
            self.sync()
            self._index(position)
        elif sync and self.syncs:
            self.commit()  # others need not wait for the disk too
            self._flush()
        return position

    def sync(self) -> int:
        if not self._locked:
            self._take_turn()
        self._flush()
        return self._end

    def checkpoint(self) -> None:
        self.set_fact("length", self.sync())

    def set_fact(self, name: str, value: object) -> None:
        self.execute("REPLACE INTO facts VALUES (?, ?)", name, value)

    def lines(self, scope: str, spans: list[Span]) -> Iterator[tuple[int, events.Event]]:
        self.sync()  # we may act on lines that a killed worker never synced
        for owner, position, event in self._scan(*spans):
            if owner == scope:
                yield position, event

    def renew(self) -> None:
        with suppress(OSError):
            os.utime(self._file_of(self.worker))

    def is_alive(self, worker: str) -> bool:
        # Nothing could stop a worker from writing to the shared state, so it is never given up on.
        has_state = worker == self.fact("state holder")
        if (left := self._lease_left(worker)) is not None and (has_state or left > 0):
            return True
        self._collect(worker)
        return False

    def close(self) -> None:
        try:
            with suppress(JournalError):
                self._db.rollback()
                self._collect(self.worker)
                self._own.close()
                self._file_of(self.worker).unlink(missing_ok=True)
                self.checkpoint()
                self._commit_vault()
                [(spare,)] = self.query(
                    "SELECT (2 * freelist_count - page_count) * page_size "
                    "FROM pragma_freelist_count, pragma_page_count, pragma_page_size"
                )
                if spare > _SPARE:
                    self.execute("VACUUM")
        finally:
            self._disconnect()

    def _open(self) -> None:
        self._locked = lock(self._file)
        self.path.chmod(0o600)
        self._connect()
        others = self._other_workers()
        self._mend_tail()
        identity = next((str(line.origin) for *_, line in self._scan((0, 1))), None)
        if identity is None or identity != self.fact("journal"):
            self._adopt_journal(identity, others)
        # The vault is never ahead of the journal, unless that was cut or put back from a copy.
        [(reach,)] = self.query("SELECT coalesce(max(start), 0) FROM unfinished")
        if max(reach, self.fact("length")) > self._end:
            if others:
                raise self._cut_short()
            for table in "declarations", "scopes", "unfinished", "versions":
                self.execute(f"DELETE FROM {table}")
            self.set_fact("length", 0)
        self._index(self._line_start(self.fact("length") - 1))
        for scope in self.tables.scopes_with_drafts():
            self._assign(scope, _UNKNOWN, NOBODY, start=self._end)
        self.checkpoint()
        self._own = open_lockable(self._file_of(self.worker))
        self._held.append(self._own)
        lock(self._own)
        self._kept = self._own.write(_LEASE.pack(self.lease))
        if self.syncs:
            sync_folder(self.path.parent)
        self.commit()

    def _connect(self) -> None:
        for path in self._vault_path, Path(f"{self._vault_path}-wal"):
            with suppress(FileNotFoundError):
                if hasattr(os, "geteuid") and path.lstat().st_uid != os.geteuid():
                    raise JournalError(f"{path} belongs to another user, so it is not trusted")
                path.chmod(0o600)
        self._held.append(vault := open_lockable(self._vault_path))
        self._db.close()
        self._db = sqlite3.connect(self._vault_path, timeout=0.5, check_same_thread=False)
        # In WAL mode, a connection that believes itself the first or the last resets the log. So
        # that mode is used only where we can back SQLite's locks with ones that cannot be dropped.
        wal = share_byte(vault, 0)
        self.execute(f"PRAGMA synchronous = {'FULL' if self.syncs else 'OFF'}")
        self.execute(f"PRAGMA journal_mode = {'WAL' if wal else 'TRUNCATE'}")
        self.execute(f"PRAGMA journal_size_limit = {_SPARE}")
        self.execute("PRAGMA secure_delete = ON")
        self.execute("PRAGMA trusted_schema = OFF")
        self.execute("BEGIN IMMEDIATE")
        [(version,)] = self.query("PRAGMA user_version")
        if version > FORMAT:
            raise JournalError(f"{self._vault_path} was written by a later specaudit; upgrade")
        for script in _MIGRATIONS[version:]:
            for statement in *script.split(";"), f"PRAGMA user_version = {FORMAT}":
                self.execute(statement)
        self._commit_vault()
        if wal:
            self._held.append(shared_memory := open_lockable(Path(f"{self._vault_path}-shm")))
            share_byte(vault, _OPEN_BYTE)
            share_byte(shared_memory, _SHM_OPEN_BYTE)

    def _disconnect(self) -> None:
        for file in self._held:
            file.close()
        self._db.close()
        self._file.close()

    def _adopt_journal(self, identity: str | None, others: bool) -> None:
        """Begin a vault for a journal that is new to it, unless the earlier journal needs it."""
        needed = [scope for (scope,) in self.query("SELECT scope FROM unfinished")]
        if needed or others:
            if identity is None:
                self.path.unlink()
            need = f"unfinished work ({series(needed)})" if needed else "running workers"
            raise JournalError(
                f"{self._vault_path} has {need} of a journal that is no longer at {self.path}. "
                "Put that journal back, or move the vault's files to where it is now"
            )
        if identity is None:
            self._write(header())
            identity = str(next(self._scan((0, 1)))[2].origin)
        for table in "facts", "declarations", "scopes", "versions", "folders", "payloads":
            self.execute(f"DELETE FROM {table}")
        for name, value in ("journal", identity), ("length", 0), ("salt", os.urandom(16)):
            self.set_fact(name, value)

    def _other_workers(self) -> bool:
        """Whether any is running. The files of those that have ended are removed."""
        running, prefix = False, self._file_of("").name
        for path in self.path.parent.glob(glob.escape(prefix) + "*"):
            if self._lease_left(worker := path.name.removeprefix(prefix)) is None:
                self._collect(worker)
                path.unlink()
            else:
                running = True
        return running

    def _file_of(self, worker: str) -> Path:
        return Path(f"{self._vault_path}-worker-{worker}")

    def _lease_left(self, worker: str) -> float | None:
        """In seconds, or None if the worker's process has ended."""
        with suppress(FileNotFoundError), FileIO(self._file_of(worker), "r+") as file:
            lease = file.read(_LEASE.size)
            if not lock(file, wait=False):
                renewed = os.fstat(file.fileno()).st_mtime
                return float(renewed + _LEASE.unpack(lease)[0] - time.time())
        return None

    def _collect(self, worker: str) -> None:
        """Copy into the vault the values in a worker's file, for the scopes that it owns."""
        owned = {
            row[0] for row in self.query("SELECT scope FROM unfinished WHERE owner = ?", worker)
        }
        # A record that a crash cut short is the last, and no line depends on it.
        ends = (FileNotFoundError, struct.error, msgspec.DecodeError)
        with suppress(*ends), self._file_of(worker).open("rb") as file:
            file.seek(_LEASE.size)
            while owned:
                [length] = _LENGTH.unpack(file.read(_LENGTH.size))
                scope, values = msgspec.msgpack.decode(file.read(length))
                for name, value in values.items() if scope in owned else ():
                    self.execute("REPLACE INTO payloads VALUES (?, ?, ?)", scope, name, value)
        self._commit_vault()

    def _take_turn(self) -> None:
        try:
            self._locked = lock(self._file)
            size = self._file.seek(0, os.SEEK_END)
            if size < self._end:
                raise self._cut_short()
            if size > self._end:
                self._fences.clear()
                # Its writer may have died before it could finish the last line, or index it.
                if (last := self._mend_tail()).startswith(_INDEXED_LINES):
                    self._index(self._end - len(last))
                    self._commit_vault()
        except OSError as error:
            raise self._unwritable(error) from error

    def _mend_tail(self) -> bytes:
        """Drop a torn last line, on which nobody has acted. Returns the last whole line."""
        size = self._file.seek(0, os.SEEK_END)
        start = self._file.seek(self._line_start(size - 1))
        last, self._end = self._file.read(size - start), size
        if not last or last.endswith(b"\n"):
            return last
        try:
            decode_plain(last.decode())
        except ValueError:
            self._file.truncate(start)
        else:
            self._write(b"")
        return self._mend_tail()

    def _line_start(self, position: int) -> int:
        while position > 0:
            start = self._file.seek(max(0, position - _BLOCK))
            if (found := self._file.read(position - start).rfind(b"\n")) >= 0:
                return start + found + 1
            position = start
        return 0

    def _index(self, start: int) -> None:
        """Tell the vault of any lines from `start` on that it does not know."""
        unfinished = set()
        for scope, position, event in self._scan((start, None)):
            if isinstance(event, events.Register):
                self.execute("REPLACE INTO declarations VALUES (?, ?)", position, encode(event))
            elif isinstance(event, events.Write) and scope is None:
                self.tables.set_version(event.resource, Version(str(event.version), position))
            elif scope and scope not in unfinished:
                entry = self.entry(scope)
                if entry.owner or position >= entry.stop:
                    self._assign(scope, _UNKNOWN, NOBODY, start=position)
                    unfinished.add(scope)

    def _scan(self, *spans: Span) -> Iterator[tuple[str | None, int, events.Event]]:
        """Lines with their scopes. They are read from the open file, which may have been moved."""
        scopes_by_id: dict[str | None, str | None] = {}
        with open(self._file.fileno(), "rb", closefd=False) as file:
            for start, stop in spans:
                position = file.seek(start)
                while position < (stop or self._end) and (line := file.readline()):
                    try:
                        if line.strip():
                            event = decode_plain(line.decode())
                            yield _scope_of(event, scopes_by_id), position, event
                    except ValueError:
                        raise self.damage(position, "it is not an event") from None
                    position += len(line)

    def _write(self, line: bytes) -> int:
        position = self._end
        try:
            self._end = append_whole(self._file, line + b"\n", position)
        except OSError as error:
            raise self._unwritable(error) from error
        return position

    def _flush(self) -> None:
        if self.syncs and self._synced != self._end:
            try:
                os.fsync(self._file.fileno())
            except OSError as error:
                raise self._unwritable(error) from error
            self._synced = self._end

    def _commit_vault(self) -> None:
        try:
            self._db.commit()
        except sqlite3.Error as error:
            raise self._unusable(error) from error

    def _cut_short(self) -> JournalError:
        return JournalError(f"{self.path} was cut short while a guard was using it")

    def _unwritable(self, error: OSError) -> JournalError:
        return JournalError(f"cannot write {self.path}: {error.strerror}")

    def _unusable(self, error: sqlite3.Error) -> JournalError:
        if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
            return JournalError(
                f"{self._vault_path} is locked by another program, such as a guard of specaudit "
                "0.1; stop that first"
            )
        return JournalError(f"cannot use {self._vault_path}: {error}")


def _scope_of(line: events.Event, scopes_by_id: dict[str | None, str | None]) -> str | None:
    """The scope that a line belongs to, if any. The dictionary remembers the lines before it."""
    scope = None
    if line.unit is not None:
        scope = scope_of_unit(line.unit)
    elif isinstance(line, events.Effect) and line.scope == TRUNK:
        scope = scope_of_trunk_call(line.effect, str(line.intent))
    elif isinstance(line, events.Result | events.Compensate):
        scope = scopes_by_id.get(line.of)
    if isinstance(line, events.Effect | events.Compensate):
        scopes_by_id[line.id] = scope
    return scope


def _require_own_journal(path: Path) -> None:
    """Refuse a file that something else wrote, before anything touches it."""
    if path.exists():
        if not path.is_file():
            raise JournalError(f"{path} is not a file; give the guard a path such as run.jsonl")
        with path.open("rb") as file:
            if not OPENING.startswith(file.read(len(OPENING))):
                raise JournalError(f"{path} was not begun by a guard; give the guard its own file")
