"""The journal lines of a call, with what the vault must hold before each of them.

A line waits for the disk only if something outside is about to rest on it. Any other reaches the
disk with the next that does: to lose it in a power cut is to have crashed just before it.
"""

import logging
from contextlib import suppress
from typing import Any

from msgspec import Struct

from specaudit.graph.declarations import Declaration
from specaudit.graph.describe import what
from specaudit.graph.model import Attempt, Branch, Undo
from specaudit.guard.books import Books
from specaudit.guard.effects import FORGOTTEN, EffectSpec
from specaudit.guard.ledger import Answer, Dispatch, Slot
from specaudit.guard.scope import TRUNK, Scope, payload_name
from specaudit.guard.values import freeze, key_of, thaw
from specaudit.journal import events

logger = logging.getLogger(__name__)


class Order(Struct):
    """A branch's wish for an effect."""

    scope: Scope
    branch: Branch
    declaration: Declaration
    slot: Slot
    digest: object  # the args as the journal has them
    args: bytes | None  # the digest as the graph has it
    frozen: bytes | None  # the args themselves; None where they are in the vault already
    at: str | None
    cost: float | None = None

    def fields(self) -> dict[str, Any]:
        """What its `effect` and `defer` lines say. Only the first bears the cost."""
        cost, self.cost = self.cost, None
        unit = self.branch.unit
        return {
            "unit": unit and unit.name,
            "branch": unit and self.branch.name,
            "effect": self.slot.effect,
            "intent": self.slot.intent,
            "args": self.digest,
            "scope": None if unit else TRUNK,
            "at": self.at,
            "cost": cost,
        }


class Clerk:
    """All of it runs under the lock."""

    def __init__(self, books: Books) -> None:
        self._books = books

    def queue(self, order: Order) -> None:
        """A crash aborts a unit in doubt, so its queue need not outlive one until the merge."""
        decided = not order.branch.in_doubt()
        self.keep_args(order, now=decided)
        self._books.record(order.scope, events.Defer(**order.fields()), sync=decided)

    def keep_args(self, order: Order, *, now: bool = True) -> None:
        if order.frozen is not None:
            name = payload_name(order.slot, order.digest)
            self._books.keep(order.scope, name, order.frozen, now=now)

    def announce(self, order: Order, *, ts: float | None = None, by_hand: bool = False) -> Attempt:
        """Write the line of an attempt whose outcome is yet to come."""
        line = self._attempt(order)
        line.outcome, line.ts, line.origin = "unknown", ts, "sent by hand" if by_hand else None
        attempt = self._books.record(order.scope, line)
        assert isinstance(attempt, Attempt)
        return attempt

    def share(self, order: Order, answer: Answer) -> None:
        """Write that a branch was given the answer to another's call, and so holds it too."""
        line = self._attempt(order)
        line.receipt, line.origin = answer.receipt, "answered by the guard"
        self._books.record(order.scope, line, sync=not order.branch.in_doubt())

    def announce_undo(self, scope: Scope, dispatch: Dispatch, **fields: Any) -> Undo:
        # In the unit's name: the loser's own may since have passed to a branch that is kept.
        of, name = str(dispatch.first.id), self._books.fresh_id("c")
        key = key_of("undo", dispatch.opening.key)
        line = events.Compensate(unit=scope.unit, of=of, key=key, id=name, **fields)
        undo = self._books.record(scope, line)
        assert isinstance(undo, Undo)
        return undo

    def failed(self, scope: Scope, line: Attempt | Undo) -> None:
        self._books.record(scope, events.Result(of=str(line.id), outcome="failed"))

    def undone(self, scope: Scope, undo: Undo) -> None:
        line = events.Result(of=str(undo.id), outcome="ok")
        self._books.record(scope, line, sync=not _can_ask_again(undo.attempt.declaration.undo))

    def answered(
        self, scope: Scope, attempt: Attempt, result: Any, receipt: str | None = None
    ) -> Answer:
        books, ledger, name = self._books, scope.ledger, str(attempt.id)
        if attempt.speculative:  # its undo may need the result, after a crash
            try:
                books.keep(scope, name.encode(), freeze(result, "it"))
            except TypeError as error:
                logger.warning("the result of %s is not kept: %s", what(attempt), error)
        # The receipt is how the journal shows that a later attempt was given this same answer.
        if not receipt or ledger.had_receipt(ledger.slot_of(attempt), receipt):
            receipt = f"{receipt or 'guard'}:{name}"
        line = events.Result(of=name, outcome="ok", receipt=receipt)
        books.record(scope, line, sync=not _can_ask_again(attempt.declaration))
        answer = ledger.dispatch_of(attempt).answers[str(attempt.label)]
        answer.result = result
        return answer

    def _attempt(self, order: Order) -> events.Effect:
        key = order.scope.ledger.key(order.slot, order.args)
        return events.Effect(key=key, id=self._books.fresh_id("e"), **order.fields())


def result_of(scope: Scope, answer: Answer) -> Any:
    """The very object that `send` returned or, after a restart, the vault's copy of it."""
    if answer.result is FORGOTTEN:
        with suppress(Exception):  # none was kept, or its class is gone
            answer.result = thaw(scope.payloads[str(answer.attempt.id).encode()])
    return answer.result


def receipt_of(spec: EffectSpec, result: Any) -> str | None:
    if spec.receipt is None:
        return None
    try:
        receipt = spec.receipt(result)
    except Exception as error:  # the call happened all the same, and that must be recorded
        logger.warning("the receipt function of %s raised %s", spec.name, type(error).__name__)
        return None
    return None if receipt is None else str(receipt).encode(errors="replace").decode()


def _can_ask_again(declaration: Declaration | None) -> bool:
    """Whether the service would give the same answer however late, and do nothing more."""
    return declaration is not None and declaration.keyed and declaration.key_ttl is None
