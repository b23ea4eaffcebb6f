"""The vault's tables for shared state, which only local storage has."""

from collections import defaultdict
from typing import NamedTuple

from specaudit.guard.storage import Storage

_PART = 8 << 20  # bytes of a file in one row: a database limits the size of a value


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


class StateTables:
    """Final versions, and what a rollback would need. Changes take effect at the next commit."""

    def __init__(self, storage: Storage) -> None:
        self.commit = storage.commit
        self._execute, self._query = storage.execute, storage.query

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
        """What an earlier guard left to take back."""
        # It kept an original for as long as any scope used the resource, if only to read it.
        self._execute(
            "DELETE FROM contents WHERE resource NOT IN "
            "(SELECT resource FROM contents WHERE scope != '')"
        )
        parts = defaultdict(list)
        query = "SELECT resource, scope, version, value FROM contents ORDER BY part"
        for *name, part in self._query(query):
            parts[Draft(*name)].append(part)
        return {name: each[0] and b"".join(each) for name, each in parts.items()}

    def add_draft(self, draft: Draft, value: bytes | None) -> None:
        for start in range(0, len(value) if value else 1, _PART):
            part = value and value[start : start + _PART]
            self._execute("INSERT INTO contents VALUES (?, ?, ?, ?, ?)", *draft, start, part)

    def replace_draft(self, draft: Draft, value: bytes | None) -> None:
        self.drop_draft(draft)
        self.add_draft(draft, value)

    def drop_draft(self, draft: Draft) -> None:
        delete = "DELETE FROM contents WHERE resource = ? AND scope = ? AND version = ?"
        self._execute(delete, *draft)

    def drop_drafts(self, resource: str, scope: str | None) -> None:
        """Drop a scope's drafts of a resource or, with no scope, all that is kept of it."""
        delete = "DELETE FROM contents WHERE resource = ? AND scope = coalesce(?, scope)"
        self._execute(delete, resource, scope)

    def made_folder(self, name: str) -> bool:
        return bool(self._query("SELECT 1 FROM folders WHERE name = ?", name))

    def note_folder(self, name: str, *, made: bool) -> None:
        change = "REPLACE INTO folders VALUES (?)" if made else "DELETE FROM folders WHERE name = ?"
        self._execute(change, name)
