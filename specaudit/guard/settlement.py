"""What a decided scope owes, by the auditor's plan, and the paying of it."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from specaudit.graph import Graph
from specaudit.graph.effects import attempts_of
from specaudit.graph.model import Deferral, Intent
from specaudit.guard.books import Books
from specaudit.guard.clerk import Clerk, Order
from specaudit.guard.courier import Courier, MissError
from specaudit.guard.errors import Debt, OwedError, SpeculationInvariantError
from specaudit.guard.ledger import Dispatch
from specaudit.guard.scope import Scope
from specaudit.guard.state import SharedState
from specaudit.guard.steps import Steps
from specaudit.plan import owed


class Chore(NamedTuple):
    """A debt, with what it takes to pay it."""

    debt: Debt
    subject: Dispatch | Deferral
    unwanted: bool = False


class Settlement:
    def __init__(self, books: Books, state: SharedState, clerk: Clerk, courier: Courier) -> None:
        self._books = books
        self._state = state
        self._clerk = clerk
        self._courier = courier

    def pay(self, scopes: Iterable[Scope]) -> Steps[None]:
        """Do all that is owed. One failure holds nothing else up, and all are raised together."""
        debts: list[Debt] = []
        for scope in scopes:
            misses: dict[Dispatch | Deferral, Exception | None] = {}
            for chore in self._books.atomically(self._begin, scope):
                try:
                    yield from self._do(scope, chore)
                except (MissError, SpeculationInvariantError) as error:
                    misses[chore.subject] = error
                else:
                    misses[chore.subject] = None
            debts += self._books.atomically(self._conclude, scope, misses)
        if debts:
            errors = (debt.error for debt in debts if debt.error is not None)
            raise OwedError(debts) from next(errors, None)

    def debts(self, scope: Scope) -> list[Debt]:
        return [*self._leaks(scope), *(chore.debt for chore in self._chores(scope))]

    def review(self, scope: Scope) -> None:
        """Retire a scope if it is finished."""
        if scope.undecided or scope.calls_under_way or scope.claims or scope in self._state.leaks:
            return
        if not self._chores(scope):
            self._books.retire(scope)

    def resolve(self, scope: Scope, debt: Debt, happened: bool, result: Any) -> bool:
        """Record what a person found out or did. Returns whether the scope owed that."""
        if debt in self._leaks(scope):
            self._state.mend(scope, by_hand=debt.resource if happened else None)
        elif chore := next((c for c in self._chores(scope) if c.debt == debt), None):
            if scope.claims:
                raise SpeculationInvariantError(f"a call of {debt.scope} is still in flight")
            self._record(scope, chore, happened, result)
            self._books.log.sync()  # unlike a service, a person cannot be asked again
        else:
            return False
        scope.reported = False
        self.review(scope)
        return True

    def _begin(self, scope: Scope) -> list[Chore]:
        self._state.mend(scope)
        return self._chores(scope)

    def _do(self, scope: Scope, chore: Chore) -> Steps[object]:
        subject = chore.subject
        if isinstance(subject, Deferral):
            return self._courier.deliver(_order(scope, subject), insist=True)
        if not chore.unwanted:
            return self._courier.settle(scope, subject)
        if subject.opening.declaration.safely_undone:
            return self._courier.undo(scope, subject)
        return self._courier.wait_for(scope, subject)  # sending it again could only do harm

    def _conclude(
        self, scope: Scope, misses: dict[Dispatch | Deferral, Exception | None]
    ) -> list[Debt]:
        chores = self._chores(scope)
        if not chores:
            self.review(scope)
        debts = list(self._leaks(scope))
        # A chore that is new since the start is some other caller's, who will hear of it.
        debts += [explain(c.debt, misses[c.subject]) for c in chores if c.subject in misses]
        scope.reported = bool(debts) and not scope.undecided
        return debts

    def _leaks(self, scope: Scope) -> Iterator[Debt]:
        for name, leak in self._state.leaks.get(scope, {}).items():
            reason = "what belongs there is not in the vault beside the journal"
            if leak.error is not None:
                reason = f"the store raised {type(leak.error).__name__}"
            yield Debt("restore", scope.title, resource=name, reason=reason, error=leak.error)

    def _chores(self, scope: Scope) -> list[Chore]:
        """Undos newest first, then the winners' calls. Nothing, while any branch may yet ask."""
        if scope.undecided or not (scope.may_owe or scope.claims):
            return []
        graph, ledger = scope.builder.close(), scope.ledger
        plan = owed(graph)
        queue = {ledger.slot_of(deferral): deferral for deferral in _unsent(graph)}
        # What a loser sent and a winner queued need not be undone, only to be sent again.
        awaited: dict[Dispatch | None, set[bytes | None]] = defaultdict(set)
        for slot, deferral in queue.items():
            awaited[ledger.standing(slot, deferral.args)].add(deferral.args)
        chores: dict[Dispatch | Deferral, Chore] = {}
        for application in [*plan.compensate, *plan.cannot_undo]:
            dispatch = ledger.dispatch_of(application.first)
            if awaited.get(dispatch) != {dispatch.first.args} or dispatch.undos:
                chores[dispatch] = Chore(debt_for(scope, dispatch, unwanted=True), dispatch, True)
        for application in plan.settle:
            dispatch = ledger.dispatch_of(application.first)
            if dispatch not in chores and dispatch not in awaited:
                chores[dispatch] = Chore(debt_for(scope, dispatch), dispatch)
        for deferral in queue.values():
            chores[deferral] = Chore(debt_to_send(scope, deferral), deferral)
        scope.may_owe = bool(chores)
        return list(chores.values())

    def _record(self, scope: Scope, chore: Chore, happened: bool, result: Any) -> None:
        clerk, subject, action = self._clerk, chore.subject, chore.debt.action
        if isinstance(subject, Deferral):
            order = _order(scope, subject)
            dispatch = scope.ledger.standing(order.slot, order.args)
            if action == "send" or dispatch is None:
                if happened and dispatch is not None and dispatch.first.args != order.args:
                    raise SpeculationInvariantError("resolve the undo of this intent first")
                if happened:
                    attempt = clerk.announce(order, by_hand=True)
                    earlier = dispatch and dispatch.answers.get(order.slot.intent)
                    clerk.answered(scope, attempt, result, earlier.receipt if earlier else None)
                return
            subject = dispatch
        if not happened:
            for line in [*(subject.undos if action == "undo" else subject.attempts).values()]:
                clerk.failed(scope, line)
        elif action == "undo":
            clerk.announce_undo(scope, subject, manual=True)
        else:
            clerk.answered(scope, subject.first, result)


def debt_for(scope: Scope, dispatch: Dispatch, *, unwanted: bool = False) -> Debt:
    _, effect, intent = dispatch.slot
    key = dispatch.first.key
    if not (unwanted and dispatch.ready_to_undo):
        return Debt("settle", scope.title, effect, intent, key, reason="its outcome is unknown")
    reason = "only lost branches hold it"
    if not dispatch.opening.declaration.safely_undone:
        reason += ", though the fork said that all want it, and it has no undo"
    return Debt("undo", scope.title, effect, intent, key, reason=reason)


def explain(debt: Debt, miss: Exception | None) -> Debt:
    if miss is None:
        return debt
    return replace(
        debt, reason=str(miss), error=miss.error if isinstance(miss, MissError) else miss
    )


def debt_to_send(scope: Scope, deferral: Deferral) -> Debt:
    slot = scope.ledger.slot_of(deferral)
    dispatch = scope.ledger.standing(slot)
    if dispatch and not dispatch.answers and dispatch.first.args == deferral.args:
        return debt_for(scope, dispatch)
    key = scope.ledger.key(slot, deferral.args)
    return Debt("send", scope.title, slot.effect, slot.intent, key, reason="it is still queued")


def _unsent(graph: Graph) -> Iterator[Deferral]:
    """What survivors queued, and no kept branch has sent.

    This is more than the plan's `flush`: where a loser's call stands, the winner must still come
    to hold it, or it would be undone or left an orphan.
    """
    seen: set[Intent] = set()
    for deferral in graph.deferrals:
        if deferral.branch.survivor and deferral.intent not in seen:
            seen.add(deferral.intent)
            if all(a.branch.lost or a.outcome != "ok" for a in attempts_of(deferral.intent)):
                yield deferral


def _order(scope: Scope, deferral: Deferral) -> Order:
    slot, digest = scope.ledger.slot_of(deferral), scope.args_of[deferral]
    return Order(
        scope, deferral.branch, deferral.declaration, slot, digest, deferral.args, None, deferral.at
    )
