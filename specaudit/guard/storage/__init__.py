"""Where a guard keeps its journal and its vault: the one interface that each storage implements.

A storage offers three things to the workers that share it:

- A journal, to which lines are appended in order.
- A SQL database, the vault. It says who owns each scope, and holds args and results for as long as
  they may be needed. It also indexes the journal, so that neither memory nor start-up time grows
  with finished work. The statements are written once, here, in SQL that each storage accepts.
- A way to tell whether another worker is alive.

`local` is a file with SQLite beside it, for one machine. `postgres` serves any number of machines.
All calls but `renew` come from one thread at a time. A failure is a `JournalError`.
"""

import json
import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec

from specaudit.graph.model import NEVER
from specaudit.guard.errors import JournalError
from specaudit.journal.events import FORMAT_VERSION, GUARD_SOURCE, Event, Header

Span = tuple[int, int | None]  # from one position up to another, or to the end
FORMAT = 2  # of the vault's tables
NOBODY = ""  # the owner of an unfinished scope that was given up in good order
encode = msgspec.json.Encoder().encode
OPENING = encode(Header(version=FORMAT_VERSION, source=GUARD_SOURCE))[:-1]
# The fence: this worker owns the scope, and no effect has been declared since it last looked.
FENCE_HOLDS = (
    "SELECT 1 FROM unfinished WHERE scope = ? AND owner = ? "
    "AND NOT EXISTS (SELECT 1 FROM declarations WHERE position > ?)"
)
_INDEX = (
    "INSERT INTO scopes SELECT scope, start, ?, ?, '' FROM unfinished WHERE scope = ? "
    "ON CONFLICT (name) DO UPDATE SET start = excluded.start, stop = excluded.stop, "
    "earlier = scopes.earlier || scopes.start || '-' || scopes.stop || ' ', "
    "winners = excluded.winners WHERE excluded.stop > scopes.stop"
)


class Entry(NamedTuple):
    """What the vault knows of a scope."""

    spans: list[Span]  # where its lines lie: one for each time that it had an owner
    stop: int  # where they ended when it was last given up; 0 if it never was
    winners: list[str]  # at that time
    owner: str | None  # None if it is finished, or has not begun


class FenceError(Exception):
    """A fence did not hold. Nothing was written, and the pending changes wait for the next."""


class UnreachableError(JournalError):
    """The storage failed for now. The last changes may or may not have been made."""


class Storage(ABC):
    """One worker's connection to a journal and its vault."""

    name: str  # for messages, so without a password

    def __init__(self, lease: float) -> None:
        self.lease = lease
        self.new_worker()

    def new_worker(self) -> None:
        """Take a name that no worker has had. What the old name owned is free to be taken over."""
        self.worker = os.urandom(5).hex()

    @abstractmethod
    def execute(self, statement: str, *values: object) -> None:
        """Add a change to those that are pending. It must be safe to make twice."""

    @abstractmethod
    def query(self, statement: str, *values: object) -> list[Any]:
        """The rows of a query that sees the pending changes, and may commit them."""

    @abstractmethod
    def keep(self, scope: str, values: dict[bytes, bytes]) -> None:
        """Store named values of a scope, no later than its next line.

        They are in the table `payloads` once this worker has called `hand_over` or is found dead.
        """

    def hand_over(self) -> None:  # noqa: B027
        """Let other workers read all that was given to `keep`."""

    @abstractmethod
    def require(self, scope: str, declared_at: int) -> None:
        """Make the next commit depend on the fence. Either call may raise the `FenceError`."""

    @abstractmethod
    def commit(self) -> None:
        """Make the pending changes together, and let other workers go on."""

    @abstractmethod
    def rollback(self) -> None:
        """Drop the pending changes."""

    @abstractmethod
    def append(self, event: Event, scope: str | None, *, sync: bool) -> int:
        """Commit, and add a line. Returns its position, which is above that of all earlier lines.

        Without `sync`, a power cut may lose the line until a later one has it, or `sync()` runs.
        """

    @abstractmethod
    def sync(self) -> int:
        """Make all lines outlive a power cut. Returns a position that no new line will be below."""

    def checkpoint(self) -> None:  # noqa: B027
        """Sync, so that the vault does not get ahead of the journal, and note how far that is."""

    @abstractmethod
    def lines(self, scope: str, spans: list[Span]) -> Iterator[tuple[int, Event]]:
        """A scope's lines with their positions. All are known to lie in these spans."""

    @abstractmethod
    def renew(self) -> None:
        """Say that this worker is alive for another lease. It never raises."""

    @abstractmethod
    def is_alive(self, worker: str) -> bool:
        """False if the worker has ended, or has let its lease run out."""

    @abstractmethod
    def close(self) -> None:
        """End this worker."""

    def fact(self, name: str) -> Any:
        rows = self.query("SELECT value FROM facts WHERE name = ?", name)
        return rows[0][0] if rows else None

    def declarations(self, after: int) -> list[tuple[int, str]]:
        query = "SELECT position, line FROM declarations WHERE position > ? ORDER BY position"
        return self.query(query, after)

    def entry(self, scope: str) -> Entry:
        [(closed, stop, winners, owner, since)] = self.query(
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
        return dict(self.query(query, int(suspended)))

    def kept(self, scope: str) -> dict[bytes, bytes]:
        return dict(self.query("SELECT name, value FROM payloads WHERE scope = ?", scope))

    def claim(self, scope: str, *, previous: str) -> Entry:
        """Become the owner of a scope, unless it has one other than `previous`."""
        # Synced, or a power cut could take away the place that the vault points at.
        self._assign(scope, self.worker, previous, start=self.sync())
        return self.entry(scope)

    def give_up(
        self, scope: str, stop: int, winners: list[str], *, finished: bool, suspended: bool
    ) -> None:
        """Record how far a scope has come, and stop owning it. A finished one's values go."""
        if not finished:
            self.hand_over()
        self.checkpoint()
        try:
            self.require(scope, NEVER)
            if stop:
                self.execute(_INDEX, stop, json.dumps(winners), scope)
            if finished:
                self.execute("DELETE FROM unfinished WHERE scope = ?", scope)
                self.execute("DELETE FROM payloads WHERE scope = ?", scope)
            else:
                update = "UPDATE unfinished SET owner = ?, suspended = ? WHERE scope = ?"
                self.execute(update, NOBODY, int(suspended), scope)
            self.commit()
        except FenceError:  # it is another's already
            self.rollback()

    def _assign(self, scope: str, owner: str, previous: str, *, start: int) -> None:
        self.execute(
            "INSERT INTO unfinished VALUES (?, ?, 0, ?) ON CONFLICT (scope) "
            "DO UPDATE SET owner = excluded.owner, suspended = 0, start = CASE unfinished.owner "
            "WHEN '' THEN excluded.start ELSE unfinished.start END WHERE unfinished.owner = ?",
            *(scope, owner, start, previous),
        )

    def damage(self, position: int, cause: str) -> JournalError:
        return JournalError(
            f"{self.name} is damaged in the line at position {position:,}: {cause}. "
            "`specaudit check` and `specaudit plan` can still read the rest"
        )


def header() -> bytes:
    """The first line of a new journal. Its `origin` tells this journal from any other."""
    blind_spots = ["calls, reads and writes that did not go through the guard"]
    rest = {"blind_spots": blind_spots, "origin": uuid.uuid4().hex, "ts": time.time()}
    return OPENING + b"," + encode(rest)[1:]
