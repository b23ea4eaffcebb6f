"""Where a guard keeps its journal and its vault: the one interface that each storage implements.

A storage offers three things to the workers that share it:

- A journal, to which lines are appended in order.
- A SQL database, the vault. `vault.py` has all the statements, in SQL that each storage accepts.
- A way to tell whether another worker is alive.

`local` is a file with SQLite beside it, for one machine. `postgres` serves any number of machines.
All calls but `renew` come from one thread at a time. A failure is a `JournalError`.
"""

import os
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import msgspec

from specaudit.guard.errors import JournalError
from specaudit.journal.events import FORMAT_VERSION, GUARD_SOURCE, Event, Header

Span = tuple[int, int | None]  # from one position up to another, or to the end
FORMAT = 2  # of the vault's tables
encode = msgspec.json.Encoder().encode
OPENING = encode(Header(version=FORMAT_VERSION, source=GUARD_SOURCE))[:-1]


# The fence: this worker owns the scope, and no effect has been declared since it last looked.
FENCE_HOLDS = (
    "SELECT 1 FROM unfinished WHERE scope = ? AND owner = ? "
    "AND NOT EXISTS (SELECT 1 FROM declarations WHERE position > ?)"
)


class FenceError(Exception):
    """A fence did not hold. Nothing was written, and the pending changes wait for the next."""


class UnreachableError(JournalError):
    """The storage failed for now. The last changes may or may not have been made."""


class Storage(ABC):
    """One worker's connection to a journal and its vault."""

    name: str  # for messages, so without a password
    has_state = False  # whether the vault has the tables for shared state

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
