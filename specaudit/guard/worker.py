"""What one guard shares among its threads: its storage, its effects, its state and its scopes.

All of it is used in steps, one at a time. A step is a function that `Worker.atomically` runs.
"""

import itertools
import os
import random
import threading
import time
import weakref
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from copy import copy
from typing import TypeVarTuple

from specaudit.files import working_folder
from specaudit.guard.effects import Registry
from specaudit.guard.errors import JournalError, SpeculationInvariantError, UnitBusyError
from specaudit.guard.scope import Scope
from specaudit.guard.state import SharedState, State
from specaudit.guard.steps import Sleep, Steps, Value, origin, run_async
from specaudit.guard.storage import NOBODY, Storage, UnreachableError
from specaudit.guard.values import scope_of_unit
from specaudit.journal import events
from specaudit.journal.writer import caller
from specaudit.text import series

Arguments = TypeVarTuple("Arguments")


class Worker:
    """One guard, as the other workers on its journal know it.

    Whatever uses the storage must be called inside `atomically`.
    """

    def __init__(
        self,
        storage: Storage,
        state: State,
        attempts: int,
        backoff: float,
        classes: tuple[type, ...],
    ) -> None:
        self.storage, self.attempts, self.backoff = storage, attempts, backoff
        self.classes = classes  # that the storage may name in a pickle
        self.lock = threading.RLock()
        self.registry = Registry()
        # Those that this worker owns, and those that it gave up with a debt. No other is in memory.
        self.scopes: dict[str, Scope] = {}
        self.claimed: list[Scope] = []  # in this step
        self.stopped: str | None = None  # why nothing more can be done
        self.state = SharedState(self)
        self._ids = itertools.count(1)
        self._home, self._pid = working_folder(), os.getpid()
        self._thread = ThreadPoolExecutor(1, "specaudit guard")
        self._closed = threading.Event()
        try:
            self.salt: bytes = storage.fact("salt")
            self.unrecovered = self.unattended()  # found at the start, so `recover` is required
            self.state.open(state)
            storage.commit()
        except BaseException:
            self.close()
            raise
        lease = (weakref.ref(storage), self._closed, min(storage.lease / 4, 2))
        threading.Thread(
            target=_keep_alive, args=lease, name="specaudit lease", daemon=True
        ).start()

    def atomically(self, change: Callable[[*Arguments], Value], *arguments: *Arguments) -> Value:
        """Make a change that nobody sees half done. If it is cut short, the guard stops."""
        self._require_own_process()
        with self.lock:
            if self.stopped:
                raise JournalError(self.stopped)
            try:
                try:
                    value = change(*arguments)
                except Exception as error:
                    if not isinstance(error, JournalError):
                        self._end_step()
                    raise
                self._end_step()
            except BaseException as error:
                if isinstance(error, JournalError) or not isinstance(error, Exception):
                    self._abandon_step(error)
                raise
            return value

    def when_free(self, change: Callable[[], Value], wait: float) -> Steps[Value]:
        """As `atomically`, tried again for `wait` seconds while another has what it needs."""
        deadline, pause = time.monotonic() + wait, 0.002
        while True:
            try:
                return self.atomically(change)
            except UnitBusyError:
                if (left := deadline - time.monotonic()) <= 0:
                    raise
            yield Sleep(min(pause, left))
            pause = min(pause * 2, 0.2)

    async def run_async(self, steps: Steps[Value]) -> Value:
        self._require_own_process()
        return await run_async(steps, self._thread)

    def close(self) -> None:
        """Let go of the storage and the state, as the end of the process would."""
        if self._pid == os.getpid():
            with self.lock:
                if not self._closed.is_set():
                    self._closed.set()
                    self.stopped = "this guard is closed"
                    self.state.close()
                    self.storage.close()

    def caller(self) -> str:
        """The `path:line` of the user's code."""
        asked = origin.get()
        return caller(self._home, asked and asked.line)

    def fresh_id(self, prefix: str) -> str:
        return f"{prefix}{self.storage.worker}-{next(self._ids)}"

    def require_recovered(self) -> None:
        if self.unrecovered:
            names = series(dict.fromkeys(map(scope_of_unit, self.unrecovered)))
            raise SpeculationInvariantError(
                f"{self.storage.name} has unfinished work from an earlier run ({names}); "
                "register the effects, then call guard.recover() before anything else"
            )

    def append(self, line: events.Event, scope: str | None = None, *, sync: bool = True) -> int:
        """Write a line, and return its position. A scope's lines go through `Scope.record`."""
        if line.ts is None:
            line.ts = time.time()
        return self.storage.append(line, scope, sync=sync)

    def read_declarations(self) -> None:
        for position, line in self.storage.declarations(after=self.registry.changed_at):
            self.registry.remember(position, line)

    def declare(self) -> None:
        """Make the journal say of each effect what this worker does. Another's may be older."""
        for line in [*self.registry.undeclared.values()]:
            self.append(copy(line))
        self.read_declarations()

    def catch_up(self) -> None:
        """Read what another worker has just declared."""
        self.read_declarations()
        if self.registry.undeclared:  # pause, or two versions could answer each other for ever
            time.sleep(random.SystemRandom().uniform(0, 0.002))

    def find(self, name: str) -> Scope:
        """The scope of that name. It is up to date only once it is owned."""
        return self.scopes.get(name) or Scope(self, name)

    def peek(self, name: str) -> Scope:
        """The scope of that name as it is now, to look at, whoever owns it."""
        if not (scope := self.find(name)).owned:
            entry = self.storage.entry(name)
            if entry.owner:  # who may hold values back, so what is read now must not be kept
                scope = Scope(self, name)
            scope.read_back(entry, given_up=not entry.owner)
        return scope

    def unfinished(self) -> dict[str, str]:
        """The owner of each unfinished scope that is not suspended."""
        owners = self.storage.unfinished()
        for scope in [*self.scopes.values()]:
            if not (scope.owned or scope.name in owners):  # another worker has paid its debts
                del self.scopes[scope.name]
        return owners

    def unattended(self) -> list[str]:
        """The unfinished scopes that no living worker owns."""
        owners = self.unfinished()
        alive = set(filter(self.storage.is_alive, {*owners.values()} - {NOBODY}))
        return [name for name, owner in owners.items() if owner not in alive]

    def _require_own_process(self) -> None:
        if self._pid != os.getpid():
            raise JournalError("a guard serves the process that made it; make one in each")

    def _end_step(self) -> None:
        while self.claimed:
            self.claimed.pop().release_if_idle()
        self.storage.commit()

    def _abandon_step(self, error: BaseException) -> None:
        self.claimed.clear()
        with suppress(JournalError):
            self.storage.rollback()
        if isinstance(error, UnreachableError):
            # What the storage has is unknown, so carry on as a new worker after a crash would.
            for scope in [*self.scopes.values()]:
                scope.lose()
            self.storage.new_worker()
        else:
            self.close()  # so that other workers need not wait for this one
            self.stopped = (
                f"this guard was stopped in mid-step by {type(error).__name__}; "
                "close it, open a new one on the same journal and call recover()"
            )


def _keep_alive(storage: "weakref.ref[Storage]", closed: threading.Event, period: float) -> None:
    """Renew the lease until the guard is closed, or dropped."""
    while not closed.wait(period) and (living := storage()):
        living.renew()
        del living
