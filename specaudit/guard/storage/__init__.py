"""The private file beside the journal: what recovery needs, and a journal should not show.

It holds args, results and file contents for as long as they may be needed, and an index of the
journal, so that neither memory nor start-up time grows with finished work.
"""

import json
import os
import sqlite3
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from specaudit.files import open_private
from specaudit.guard.errors import JournalError

SUFFIX = ".vault"
_FORMAT = 1
_TABLES = {
    "facts": "(name PRIMARY KEY, value) WITHOUT ROWID",
    "declarations": "(position INTEGER PRIMARY KEY, line)",
    "scopes": "(name PRIMARY KEY, start, stop, winners) WITHOUT ROWID",
    "unfinished": "(scope PRIMARY KEY) WITHOUT ROWID",
    "versions": "(resource PRIMARY KEY, version, position, shared) WITHOUT ROWID",
    "folders": "(name PRIMARY KEY) WITHOUT ROWID",
    "payloads": "(scope, name, value, PRIMARY KEY (scope, name)) WITHOUT ROWID",
    "originals": "(resource PRIMARY KEY, value)",
    "drafts": "(scope, resource, version, value, PRIMARY KEY (scope, resource, version))",
}
_INDEX = ("declarations", "scopes", "unfinished", "versions")  # the journal can rebuild these


class Span(NamedTuple):
    """Where a scope's lines lie in the journal, and who won it."""

    start: int
    stop: int
    winners: list[str]


class Version(NamedTuple):
    """The last write to a resource that is there for good."""

    name: str
    position: int
    shared: bool = False


class Vault:
    """Changes take effect together, at `commit`. While it is open, no other guard can open it."""

    def __init__(self, journal: Path, *, sync: bool) -> None:
        self.path = journal.with_name(journal.name + SUFFIX)
        self._journal = journal
        self._make_private()
        self._db = sqlite3.connect(self.path, timeout=0, check_same_thread=False)
        try:
            self._prepare(sync)
        except BaseException:
            self.close()
            raise

    def commit(self) -> None:
        if self._db.in_transaction:
            self._run("COMMIT")

    def close(self) -> None:
        self._db.close()

    def forget(self, *, index_only: bool) -> None:
        for table in _INDEX if index_only else _TABLES:
            self._run(f"DELETE FROM {table}")

    def fact(self, name: str) -> Any:
        return self._one("SELECT value FROM facts WHERE name = ?", name)[0]

    def set_fact(self, name: str, value: object) -> None:
        self._run("REPLACE INTO facts VALUES (?, ?)", name, value)

    def declarations(self) -> list[tuple[int, str]]:
        return self._run("SELECT position, line FROM declarations ORDER BY position")

    def declare(self, position: int, line: str) -> None:
        self._run("REPLACE INTO declarations VALUES (?, ?)", position, line)

    def span(self, scope: str) -> Span | None:
        for start, stop, winners in self._run(
            "SELECT start, stop, winners FROM scopes WHERE name = ?", scope
        ):
            return Span(start, stop, json.loads(winners))
        return None

    def unfinished(self) -> dict[str, int]:
        """Where each scope that may owe something starts."""
        query = "SELECT name, start FROM unfinished CROSS JOIN scopes ON scope = name"
        return dict(self._run(query))

    def begin_scope(self, scope: str, start: int) -> None:
        self._run("INSERT OR IGNORE INTO scopes VALUES (?, ?, ?, '[]')", scope, start, start)
        self._run("REPLACE INTO unfinished VALUES (?)", scope)

    def finish_scope(self, scope: str, stop: int, winners: list[str]) -> None:
        update = "UPDATE scopes SET stop = ?, winners = ? WHERE name = ?"
        self._run(update, stop, json.dumps(winners), scope)
        self._run("DELETE FROM unfinished WHERE scope = ?", scope)
        self._run("DELETE FROM payloads WHERE scope = ?", scope)
        self._run("UPDATE facts SET value = max(value, ?) WHERE name = 'length'", stop)

    def payloads(self, scope: str) -> dict[bytes, bytes]:
        return dict(self._run("SELECT name, value FROM payloads WHERE scope = ?", scope))

    def keep_payload(self, scope: str, name: bytes, value: bytes) -> None:
        self._run("REPLACE INTO payloads VALUES (?, ?, ?)", scope, name, value)

    def version(self, resource: str) -> Version:
        query = "SELECT version, position, shared FROM versions WHERE resource = ?"
        return Version(*(self._run(query, resource) or [("initial", 0)])[0])

    def set_version(self, resource: str, version: Version) -> None:
        self._run("REPLACE INTO versions VALUES (?, ?, ?, ?)", resource, *version)

    def originals(self) -> dict[str, bytes | None]:
        """What belongs in each resource that an undecided branch has written to."""
        return dict(self._run("SELECT resource, value FROM originals"))

    def keep_original(self, resource: str, value: bytes | None) -> None:
        self._run("REPLACE INTO originals VALUES (?, ?)", resource, value)

    def drop_original(self, resource: str) -> None:
        self._run("DELETE FROM originals WHERE resource = ?", resource)

    def drafts(self, scope: str) -> Iterator[tuple[str, str, bytes | None]]:
        yield from self._run("SELECT resource, version, value FROM drafts WHERE scope = ?", scope)

    def keep_draft(self, scope: str, resource: str, version: str, value: bytes | None) -> None:
        self._run("REPLACE INTO drafts VALUES (?, ?, ?, ?)", scope, resource, version, value)

    def drop_drafts(self, scope: str, resource: str) -> None:
        self._run("DELETE FROM drafts WHERE scope = ? AND resource = ?", scope, resource)

    def made_folder(self, name: str) -> bool:
        return bool(self._run("SELECT 1 FROM folders WHERE name = ?", name))

    def note_folder(self, name: str, *, made: bool) -> None:
        query = "REPLACE INTO folders VALUES (?)" if made else "DELETE FROM folders WHERE name = ?"
        self._run(query, name)

    def _make_private(self) -> None:
        # An existing file is not opened here: closing it would release another guard's lock.
        with suppress(FileExistsError):
            os.close(open_private(self.path, os.O_CREAT | os.O_EXCL))
        for path in self.path, Path(f"{self.path}-wal"):
            with suppress(FileNotFoundError):
                if hasattr(os, "geteuid") and path.lstat().st_uid != os.geteuid():
                    raise JournalError(f"{path} belongs to another user, so it is not trusted")
                path.chmod(0o600)

    def _prepare(self, sync: bool) -> None:
        self._run("PRAGMA locking_mode = EXCLUSIVE")
        self._run(f"PRAGMA synchronous = {'FULL' if sync else 'OFF'}")
        self._run("PRAGMA journal_mode = WAL")
        self._run("PRAGMA secure_delete = ON")
        self._run("BEGIN EXCLUSIVE")
        if self._one("PRAGMA user_version")[0] > _FORMAT:
            raise JournalError(f"{self.path} was written by a later specaudit; upgrade")
        for table, columns in _TABLES.items():
            self._run(f"CREATE TABLE IF NOT EXISTS {table} {columns}")
        self._run(f"PRAGMA user_version = {_FORMAT}")
        self.commit()

    def _one(self, query: str, *values: object) -> Any:
        return (self._run(query, *values) or [(None,)])[0]

    def _run(self, query: str, *values: object) -> list[Any]:
        try:
            return self._db.execute(query, values).fetchall()
        except sqlite3.Error as error:
            if getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY:
                raise JournalError(
                    f"another guard is using {self._journal}; close it, or give each its own"
                ) from None
            raise JournalError(f"cannot use {self.path}: {error}") from error
