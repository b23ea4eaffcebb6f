"""The vault: what recovery needs and a journal should not show, and who is working on what.

It holds args, results and file contents for as long as they may be needed. It also indexes the
journal, so that neither memory nor start-up time grows with finished work.
"""

import json
from collections import defaultdict
from typing import Any, NamedTuple

from specaudit.guard.storage import Span, Storage

NOBODY = ""  # the owner of an unfinished scope that was given up in good order
_PART = 8 << 20  # bytes of a file in one row: a database limits the size of a value


class Entry(NamedTuple):
    """What the vault knows of a scope."""

    spans: list[Span]  # where its lines lie: one for each time that it had an owner
    stop: int  # where they ended when it was last given up; 0 if it never was
    winners: list[str]  # at that time
    owner: str | None  # None if it is finished, or has not begun


class Version(NamedTuple):
    """The last write to a resource that is there for good."""

    name: str
    position: int
    shared: bool = False


class Draft(NamedTuple):
    """Names a value that an undecided scope wrote or, with no scope, the value that it replaced."""

    resource: str
    scope: str = ""
    version: str = ""


class Vault:
    """The statements that the guard runs. Changes take effect at the storage's next commit."""

    def __init__(self, storage: Storage) -> None:
        self.commit = storage.commit
        self._execute, self._query = storage.execute, storage.query

    def fact(self, name: str) -> Any:
        rows = self._query("SELECT value FROM facts WHERE name = ?", name)
        return rows[0][0] if rows else None

    def declarations(self, after: int) -> list[tuple[int, str]]:
        query = "SELECT position, line FROM declarations WHERE position > ? ORDER BY position"
        return self._query(query, after)

    def entry(self, scope: str) -> Entry:
        [(closed, stop, winners, owner, since)] = self._query(
            "SELECT earlier || scopes.start || '-' || stop, stop, winners, owner, unfinished.start "
            "FROM (SELECT ? AS wanted) AS one "
            "LEFT JOIN scopes ON name = wanted LEFT JOIN unfinished ON scope = wanted",
            scope,
        )
        pairs = (span.split("-") for span in (closed or "").split())
        spans: list[Span] = [(int(low), int(high)) for low, high in pairs]
        spans += [(since, None)] if owner else []
        return Entry(spans, stop or 0, json.loads(winners) if winners else [], owner)

    def unfinished(self, *, suspended: bool = False) -> dict[str, str]:
        """The owner of each scope that is undecided or may owe something."""
        query = "SELECT scope, owner FROM unfinished WHERE suspended = ? ORDER BY start, scope"
        return dict(self._query(query, int(suspended)))

    def claim(self, scope: str, owner: str, *, previous: str, start: int) -> None:
        """Give a scope an owner, unless it has one other than `previous`."""
        self._execute(
            "INSERT INTO unfinished VALUES (?, ?, 0, ?) ON CONFLICT (scope) "
            "DO UPDATE SET owner = excluded.owner, suspended = 0, start = CASE unfinished.owner "
            "WHEN '' THEN excluded.start ELSE unfinished.start END WHERE unfinished.owner = ?",
            *(scope, owner, start, previous),
        )

    def index(self, scope: str, stop: int, winners: list[str]) -> None:
        """Record how far an unfinished scope has come."""
        self._execute(
            "INSERT INTO scopes SELECT scope, start, ?, ?, '' FROM unfinished WHERE scope = ? "
            "ON CONFLICT (name) DO UPDATE SET start = excluded.start, stop = excluded.stop, "
            "earlier = scopes.earlier || scopes.start || '-' || scopes.stop || ' ', "
            "winners = excluded.winners WHERE excluded.stop > scopes.stop",
            *(stop, json.dumps(winners), scope),
        )

    def release(self, scope: str, *, suspended: bool) -> None:
        update = "UPDATE unfinished SET owner = ?, suspended = ? WHERE scope = ?"
        self._execute(update, NOBODY, int(suspended), scope)

    def finish(self, scope: str) -> None:
        self._execute("DELETE FROM unfinished WHERE scope = ?", scope)
        self._execute("DELETE FROM payloads WHERE scope = ?", scope)

    def payloads(self, scope: str) -> dict[bytes, bytes]:
        return dict(self._query("SELECT name, value FROM payloads WHERE scope = ?", scope))

    # The rest is for shared state, which only local storage has.

    def set_fact(self, name: str, value: object) -> None:
        self._execute("REPLACE INTO facts VALUES (?, ?)", name, value)

    def version(self, resource: str) -> Version:
        query = "SELECT version, position, shared FROM versions WHERE resource = ?"
        return Version(*(self._query(query, resource) or [("initial", 0)])[0])

    def set_version(self, resource: str, version: Version) -> None:
        """Record a final write, unless a later one is known."""
        self._execute(
            "INSERT INTO versions VALUES (?, ?, ?, ?) ON CONFLICT (resource) DO UPDATE "
            "SET (version, position, shared) = (excluded.version, excluded.position, "
            "excluded.shared) WHERE excluded.position >= position",
            *(resource, *version),
        )

    def scopes_with_drafts(self) -> list[str]:
        rows = self._query("SELECT DISTINCT scope FROM contents WHERE scope != ''")
        return [scope for (scope,) in rows]

    def drafts(self) -> dict[Draft, bytes | None]:
        parts = defaultdict(list)
        query = "SELECT resource, scope, version, value FROM contents ORDER BY part"
        for *name, part in self._query(query):
            parts[Draft(*name)].append(part)
        return {name: each[0] and b"".join(each) for name, each in parts.items()}

    def keep_draft(self, draft: Draft, value: bytes | None) -> None:
        self.drop_draft(draft)
        for start in range(0, len(value) if value else 1, _PART):
            part = value and value[start : start + _PART]
            self._execute("INSERT INTO contents VALUES (?, ?, ?, ?, ?)", *draft, start, part)

    def drop_draft(self, draft: Draft) -> None:
        delete = "DELETE FROM contents WHERE resource = ? AND scope = ? AND version = ?"
        self._execute(delete, *draft)

    def drop_drafts(self, resource: str, scope: str) -> None:
        self._execute("DELETE FROM contents WHERE resource = ? AND scope = ?", resource, scope)

    def made_folder(self, name: str) -> bool:
        return bool(self._query("SELECT 1 FROM folders WHERE name = ?", name))

    def note_folder(self, name: str, *, made: bool) -> None:
        change = "REPLACE INTO folders VALUES (?)" if made else "DELETE FROM folders WHERE name = ?"
        self._execute(change, name)
