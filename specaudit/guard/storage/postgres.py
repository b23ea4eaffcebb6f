"""Storage for the workers of any number of machines: tables in PostgreSQL.

Pending changes are kept in the client, and each commit is sent as one message, which the server
runs as one transaction. A worker that is paused therefore holds no lock. If the connection breaks
before the reply, the same message is sent again, which is why every change is safe to make twice.
"""

import os
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from specaudit.guard.errors import JournalError
from specaudit.guard.storage import (
    FENCE_HOLDS,
    FORMAT,
    FenceError,
    Span,
    Storage,
    UnreachableError,
    encode,
    header,
)
from specaudit.journal import events
from specaudit.journal.decoding import decode_plain
from specaudit.postgres import connect, reason_for, schema_of, without_password

Statement = tuple[str, tuple[object, ...]]

# The scope of a `register` line is '', which no unit can be called.
_TABLES = """
    CREATE TABLE journal (
        position bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY,
        id text NOT NULL UNIQUE,
        scope text,
        line text NOT NULL
    );
    CREATE INDEX ON journal (scope, position);
    CREATE VIEW declarations AS SELECT position, line FROM journal WHERE scope = '';
    CREATE TABLE facts (name text PRIMARY KEY, value bytea);
    CREATE TABLE scopes (
        name text PRIMARY KEY, start bigint, stop bigint, winners text, earlier text
    );
    CREATE TABLE unfinished (scope text PRIMARY KEY, owner text, suspended int, start bigint);
    CREATE TABLE payloads (scope text, name bytea, value bytea);
    CREATE UNIQUE INDEX ON payloads (scope, sha256(name));
    CREATE TABLE workers (id text PRIMARY KEY, pid int, renewed timestamptz, lease interval)
"""
# A declaration takes this lock alone and other lines share it, so no line overtakes a declaration.
_LOCK = "SELECT pg_advisory_xact_lock{}(hashtext('specaudit'), hashtext(?))"
_APPEND = (
    "INSERT INTO journal (id, scope, line) VALUES (?, ?, ?) "
    "ON CONFLICT (id) DO UPDATE SET id = excluded.id RETURNING position"
)
_KEEP = (
    "INSERT INTO payloads VALUES (?, ?, ?) "  # a name may be too long for an index
    "ON CONFLICT (scope, sha256(name)) DO UPDATE SET value = excluded.value"
)
_RENEW = (
    "INSERT INTO workers VALUES (%s, pg_backend_pid(), now(), %s * interval '1 second') "
    "ON CONFLICT (id) DO UPDATE SET pid = excluded.pid, renewed = excluded.renewed"
)
# A worker whose connection is gone is dead at once. But after a restart of the server, when all
# connections are gone, each gets a whole lease to come back in.
_IS_ALIVE = (
    "SELECT 1 FROM workers, pg_postmaster_start_time() AS started "
    "WHERE id = ? AND greatest(renewed, started) + lease > now() "
    "AND (renewed < started OR EXISTS (SELECT FROM pg_stat_get_activity(workers.pid)))"
)


class PostgresStorage(Storage):
    def __init__(self, url: str, lease: float) -> None:
        super().__init__(lease)
        self.name = without_password(url)
        self._url, self._schema = url, schema_of(url)
        self._pending: list[Statement] = []
        self._fence: list[Statement] = []
        self._refused: list[Statement] = []  # pending when a fence failed, and waiting for the next
        self._count = 0  # of this worker's lines
        self._renewing = threading.Lock()
        self._closed = False
        self._deadline = 0.0  # during an outage, when to stop waiting for its end
        try:
            self._db = connect(url)
            self._lease_db = connect(url)  # so that no slow statement holds up a renewal
        except OSError as error:
            raise JournalError(f"cannot open {self.name}: {error.strerror}") from None
        try:
            self._prepare()
        except BaseException:
            self.close()
            raise
        self.renew()

    def new_worker(self) -> None:
        super().new_worker()
        self._renewed = False

    def execute(self, statement: str, *values: object) -> None:
        self._pending.append((statement, values))

    def query(self, statement: str, *values: object) -> list[Any]:
        return self._send([(statement, values)])

    def keep(self, scope: str, values: dict[bytes, bytes]) -> None:
        for name, value in values.items():
            self.execute(_KEEP, scope, name, value)

    def require(self, scope: str, declared_at: int) -> None:
        # SQL has no assertion, but to divide by the number of rows fails where there are none.
        fence = scope, self.worker, declared_at
        check = f"SELECT 1 / count(*) FROM ({FENCE_HOLDS} FOR UPDATE) AS held"
        self._fence = [(_LOCK.format("_shared"), (self._schema,)), (check, fence)]
        self._pending, self._refused = self._refused + self._pending, []

    def commit(self) -> None:
        if self._pending:
            self._send([])

    def rollback(self) -> None:
        self._pending, self._fence, self._refused = [], [], []

    def append(self, event: events.Event, scope: str | None, *, sync: bool) -> int:
        # Every line is synced: a server could lose one that is not, while its worker lives on.
        if isinstance(event, events.Register):
            self.execute(_LOCK.format(""), self._schema)
            scope = ""
        self._count += 1
        name = f"{self.worker}-{self._count}"
        return int(self.query(_APPEND, name, scope, encode(event).decode())[0][0])

    def sync(self) -> int:
        return 0

    def lines(self, scope: str, spans: list[Span]) -> Iterator[tuple[int, events.Event]]:
        query = "SELECT position, line FROM journal WHERE scope = ? ORDER BY position"
        for position, line in self.query(query, scope):
            try:
                yield position, decode_plain(line)
            except ValueError:
                raise self.damage(position, "it is not an event") from None

    def renew(self) -> None:
        import psycopg

        with self._renewing:
            for _ in range(0 if self._closed else 2):  # the first try may find the connection dead
                with suppress(OSError, psycopg.Error):
                    if self._lease_db.closed:
                        self._lease_db = connect(self._url)
                    worker = self.worker
                    self._lease_db.execute(_RENEW, (worker, self.lease))
                    self._renewed = worker == self.worker
                    return

    def is_alive(self, worker: str) -> bool:
        return bool(self.query(_IS_ALIVE, worker))

    def close(self) -> None:
        import psycopg

        with self._renewing:
            self._closed = True
            with suppress(psycopg.Error):
                self._lease_db.execute(
                    "DELETE FROM workers WHERE id = %s OR renewed + lease < now() - interval '1d'",
                    (self.worker,),
                )
            self._lease_db.close()
            self._db.close()

    def _prepare(self) -> None:
        """Make the tables if they are not there. A user who finds them needs no right to."""
        self._renewed = True
        self.query("BEGIN; " + _LOCK.format(""), self._schema)
        [(has_schema, has_tables)] = self.query(
            "SELECT to_regnamespace(?), to_regclass('journal')", self._schema
        )
        if not has_schema:
            self.execute(f"CREATE SCHEMA {self._schema}")
        if not has_tables:
            self.execute(_TABLES)
            self.execute(_APPEND, "header", None, header().decode())
            facts = "INSERT INTO facts VALUES ('format', ?), ('salt', ?)"
            self.execute(facts, bytes([FORMAT]), os.urandom(16))
        [(version,)] = self.query("COMMIT; SELECT value FROM facts WHERE name = 'format'")
        if version[0] > FORMAT:
            raise JournalError(f"{self.name} was written by a later specaudit; upgrade")

    def _send(self, last: list[Statement]) -> list[Any]:
        """Run what is pending and then `last`. A server that is down is waited for, for a lease."""
        import psycopg

        statements, self._fence = [*self._fence, *self._pending, *last], []
        while True:
            try:
                rows = self._run(statements)
            except psycopg.errors.DivisionByZero:
                self._refused, self._pending = self._pending, []
                raise FenceError from None
            except psycopg.errors.ProgramLimitExceeded:
                self.rollback()
                raise ValueError("PostgreSQL takes a unit's name or an intent up to 2 kB") from None
            except (OSError, psycopg.Error) as error:
                if self._db.closed:
                    self._deadline = self._deadline or time.monotonic() + self.lease
                if not self._db.closed or time.monotonic() > self._deadline:
                    reason = getattr(error, "strerror", None) or reason_for(error)
                    raise UnreachableError(f"cannot use {self.name}: {reason}") from None
                time.sleep(0.05)
            else:
                self._pending, self._deadline = [], 0
                return rows

    def _run(self, statements: list[Statement]) -> list[Any]:
        from psycopg import ClientCursor

        if self._db.closed:
            self._db, self._renewed = connect(self._url), False
        if not self._renewed:
            self.renew()
        cursor = ClientCursor(self._db)
        cursor.execute(
            ";".join(
                cursor.mogrify(text.replace("?", "%s"), values) if values else text
                for text, values in statements
            )
        )
        while cursor.nextset():
            pass
        return cursor.fetchall() if cursor.rownumber is not None else []
