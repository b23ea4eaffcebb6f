"""Whether a branch's call is refused, queued or sent."""

import uuid
from functools import partial
from typing import Any

from specaudit.graph.declarations import Declaration
from specaudit.graph.describe import who
from specaudit.graph.model import Branch
from specaudit.guard.books import Books
from specaudit.guard.clerk import Clerk, Order
from specaudit.guard.courier import Courier, MissError, require_same_args
from specaudit.guard.effects import Request
from specaudit.guard.errors import (
    JournalError,
    OutcomeUnknownError,
    OwedError,
    SpeculationInvariantError,
)
from specaudit.guard.ledger import Answer, Slot
from specaudit.guard.lineage import ancestry, outermost, require_alive, signature
from specaudit.guard.scope import Scope, scope_of_trunk_call
from specaudit.guard.settlement import Settlement, debt_for, debt_to_send, explain
from specaudit.guard.state import Actor
from specaudit.guard.steps import Invoke, Steps
from specaudit.guard.ticket import Ticket
from specaudit.guard.values import cost_of, digest_args, freeze, name_of
from specaudit.journal import events
from specaudit.journal.events import EffectClass


class Admission:
    def __init__(
        self, books: Books, clerk: Clerk, courier: Courier, settlement: Settlement
    ) -> None:
        self._books = books
        self._clerk = clerk
        self._courier = courier
        self._settlement = settlement

    def key_for(self, actor: Actor, effect: str, intent: str | int) -> str:
        declaration = self._books.registry.declaration(effect)
        scope, _, slot = self._place(actor, declaration, name_of(intent, "an intent"))
        return scope.ledger.key(slot)

    def admit(
        self,
        actor: Actor,
        effect: str,
        intent: str | int,
        args: Any,
        cost: float | None,
        *,
        defer: bool = False,
    ) -> Steps[Ticket]:
        books = self._books
        declaration = books.registry.declaration(effect)
        effect, label, cost = declaration.name, name_of(intent, "an intent"), cost_of(cost)
        if declaration.pure:
            return (yield from self._call_pure(actor, effect, label, args, cost))
        frozen, digest = freeze(args, f"the args of {effect}"), digest_args(args, books.salt)
        canonical, at = declaration.canonical(digest), books.caller()

        def enter() -> tuple[Order, bool]:
            scope, branch, slot = self._place(actor, declaration, label)
            order = Order(scope, branch, declaration, slot, digest, canonical, frozen, at, cost)
            return order, self._enter(order, defer)

        order, queued = books.atomically(enter)
        return Ticket(order, None if queued else (yield from self._send(order)))

    def _place(
        self, actor: Actor, declaration: Declaration, intent: str
    ) -> tuple[Scope, Branch, Slot]:
        self._books.require_recovered()
        if actor is None:
            scope = self._books.find(scope_of_trunk_call(declaration.name, intent))
            actor = scope, scope.trunk
        scope, branch = actor
        return scope, branch, scope.ledger.slot(branch, declaration, intent)

    def _enter(self, order: Order, defer: bool) -> bool:
        """Refuse the call, or queue it and return true, or make ready to send it."""
        scope, branch = order.scope, order.branch
        require_alive(branch)
        speculative = branch.in_doubt()
        if speculative:
            _require_in_reach(order, defer)
        # Rivals may queue one intent in different words: only the winner's are sent.
        kin = ancestry(branch) if speculative else None
        for deferral in scope.ledger.kept_deferrals(order.slot, kin):
            require_same_args(deferral, branch, order.args)
        if speculative and (defer or not _may_go_at_once(order)):
            self._clerk.queue(order)
            return True
        self._books.keep_open(scope)
        scope.calls_under_way += 1
        return False

    def _send(self, order: Order) -> Steps[Answer]:
        scope, answer = order.scope, None
        try:
            answer = yield from self._courier.deliver(order, insist=False)
        except MissError as miss:
            error = self._books.atomically(_error_for, order, miss)
        else:
            return answer
        finally:
            with self._books.lock:
                scope.calls_under_way -= 1
                if answer is None:
                    scope.may_owe, scope.reported = True, False
            if not (scope.undecided or self._books.stopped):
                self._books.atomically(self._settlement.review, scope)
        scope.reported = isinstance(error, OwedError) and not order.branch.in_doubt()
        raise error

    def _call_pure(
        self, actor: Actor, effect: str, intent: str, args: Any, cost: float | None
    ) -> Steps[Ticket]:
        """No rule looks at a pure call, so it is neither shared, kept nor retried."""
        books = self._books

        def announce() -> str:
            name = books.fresh_id("e")
            line = events.Effect(effect=effect, intent=intent, id=name, outcome="unknown")
            self.mention(actor, line, cost)
            return name

        name = books.atomically(announce)
        request = Request(effect, intent, uuid.uuid4().hex, args)
        result = yield Invoke(books.registry.spec(effect).send, request)
        books.atomically(
            partial(books.log.append, events.Result(of=name, outcome="ok"), sync=False)
        )
        return Ticket(None, None, result)

    def mention(self, actor: Actor, line: events.Effect | events.Note, cost: float | None) -> None:
        """Write a line that changes nothing, but is part of what a branch's work has cost."""
        line.at, line.cost = self._books.caller(), cost
        if actor is not None:
            scope, branch = actor
            require_alive(branch)
            if branch.in_doubt():
                line.unit, line.branch = signature(branch).values()
                self._books.record(scope, line, sync=False)
                return
        self._books.log.append(line, sync=False)


def _require_in_reach(order: Order, defer: bool) -> None:
    effect = order.slot.effect
    if order.declaration.effect_class is EffectClass.IRREVERSIBLE:
        if defer:
            return
        name = who(order.branch)
        raise SpeculationInvariantError(
            f"{name} cannot send {effect} while it may still lose, because it is irreversible; "
            f"defer it with branch.defer({effect!r}, ...), and it is sent once {name} has won"
        )
    for branch in ancestry(order.branch):
        contest = order.scope.contest_of(branch)
        if contest.reach is not None and effect not in contest.reach:
            raise SpeculationInvariantError(
                f"{who(order.branch)} cannot call {effect}, which is not in the reach of "
                f"{contest.name}"
            )


def _may_go_at_once(order: Order) -> bool:
    declaration = order.declaration
    if declaration.safely_undone:
        return True
    # Only the outermost fork can speak for all: an inner one may lose as a whole.
    wanted = order.scope.contest_of(outermost(order.branch)).wanted_by_all
    return declaration.idempotent and not wanted.isdisjoint([declaration.name, order.slot[1:]])


def _error_for(order: Order, miss: MissError) -> Exception:
    """The service's own error where nothing happened, else one that says what is in doubt."""
    dispatch = order.scope.ledger.standing(order.slot, order.args)
    if dispatch is None and not order.branch.in_doubt():
        for deferral in order.scope.ledger.kept_deferrals(order.slot):
            return _caused(OwedError([explain(debt_to_send(order.scope, deferral), miss)]), miss)
    if dispatch is None or (miss.refused and dispatch.answers and not dispatch.unwanted):
        return JournalError(str(miss)) if miss.error is None else miss.error
    in_the_way = bool(dispatch.undos) or dispatch.first.args != order.args
    debt = explain(debt_for(order.scope, dispatch, unwanted=in_the_way), miss)
    return _caused((OwedError if in_the_way else OutcomeUnknownError)([debt]), miss)


def _caused(error: Exception, miss: MissError) -> Exception:
    error.__cause__ = miss.error
    return error
