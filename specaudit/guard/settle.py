"""What a decided scope owes, by the auditor's plan, and the paying of it."""

import math
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from specaudit.graph import Graph
from specaudit.graph.effects import attempts_of
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Call, Deferral, Intent
from specaudit.guard.errors import (
    Debt,
    JournalError,
    OwedError,
    SpeculationInvariantError,
    UnitBusyError,
)
from specaudit.guard.journal import Journal
from specaudit.guard.keys import SentCall
from specaudit.guard.scope import ScopeState
from specaudit.guard.send import CallFailedError, CallLog, CallRequest, Sender
from specaudit.guard.state import SharedState
from specaudit.guard.steps import Steps
from specaudit.plan import owed


class PendingAction(NamedTuple):
    """A debt, with what it takes to pay it."""

    debt: Debt
    subject: SentCall | Deferral
    unwanted: bool = False


class Settlement:
    """Brings the outside world into line with a decision.

    It asks the auditor's plan what a decided scope owes, then undoes the losers' calls, settles
    unknown outcomes and sends the winners' queue. Whatever fails stays owed, as a `Debt`.
    """

    def __init__(
        self, journal: Journal, state: SharedState, call_log: CallLog, sender: Sender
    ) -> None:
        self._journal = journal
        self._state = state
        self._call_log = call_log
        self._sender = sender

    def pay(self, scope: ScopeState) -> Steps[None]:
        """Do all that a scope owes. A failure holds nothing else up; all are raised together."""
        if scope.undecided and scope not in self._state.leaks:
            return
        # If another worker got to a merged unit first, it is paying too, and will not take long.
        raise_debts((yield from self.try_to_pay(scope, math.inf if scope.winners else 0)))

    def try_to_pay(self, scope: ScopeState, wait: float = 0) -> Steps[list[Debt]]:
        """Returns what is still owed, or nothing if another worker has the scope."""
        journal = self._journal
        failures: dict[SentCall | Deferral, Exception | None] = {}
        try:
            actions = yield from journal.when_free(partial(self._begin, scope), wait)
        except UnitBusyError:
            return []
        try:
            for action in actions:
                try:
                    yield from self._do(scope, action)
                except (CallFailedError, SpeculationInvariantError) as error:
                    failures[action.subject] = error
                else:
                    failures[action.subject] = None
        except BaseException:
            with suppress(JournalError):
                journal.atomically(self._end, scope, {})
            raise
        return journal.atomically(self._end, scope, failures)

    def debts(self, scope: ScopeState) -> list[Debt]:
        return [*self._leaks(scope), *(action.debt for action in self._pending(scope))]

    def review(self, scope: ScopeState) -> None:
        """Give a scope up, unless this worker is still at work on it."""
        busy = scope.users or (scope.running and scope.undecided) or self._state.holds(scope)
        if scope.owned and not busy:
            self._journal.release(scope, finished=not (scope.undecided or self._pending(scope)))

    def resolve(self, scope: ScopeState, debt: Debt, happened: bool, result: Any) -> bool:
        """Record what a person found out or did. Returns whether the scope owed that."""
        self._journal.own(scope)
        if debt in self._leaks(scope):
            self._state.mend(scope, by_hand=debt.resource if happened else None)
        elif action := next((c for c in self._pending(scope) if c.debt == debt), None):
            if scope.in_flight:
                raise SpeculationInvariantError(f"a call of {debt.scope} is still in flight")
            self._record(scope, action, happened, result)
            scope.pauses.clear()
            self._journal.storage.sync()  # unlike a service, a person cannot be asked again
        else:
            return False
        scope.reported = False
        self.review(scope)
        return True

    def _begin(self, scope: ScopeState) -> list[PendingAction]:
        if scope.may_owe:
            self._journal.own(scope)
        self._state.mend(scope)
        scope.users += 1
        return self._pending(scope)

    def _do(self, scope: ScopeState, action: PendingAction) -> Steps[object]:
        subject = action.subject
        if isinstance(subject, Deferral):
            return self._sender.deliver(_call_for(scope, subject), insist=True)
        if not action.unwanted:
            return self._sender.settle(scope, subject)
        if subject.opening.declaration.safely_undone:
            return self._sender.undo(scope, subject)
        return self._sender.wait_for(scope, subject)  # sending it again could only do harm

    def _end(
        self, scope: ScopeState, failures: dict[SentCall | Deferral, Exception | None]
    ) -> list[Debt]:
        scope.users -= 1
        actions = self._pending(scope)
        self.review(scope)
        debts = list(self._leaks(scope))
        # An action that is new since the start is some other caller's, who will hear of it.
        debts += [explain(c.debt, failures[c.subject]) for c in actions if c.subject in failures]
        scope.reported = bool(debts) and not scope.undecided
        return debts

    def _leaks(self, scope: ScopeState) -> Iterator[Debt]:
        for name, leak in self._state.leaks.get(scope, {}).items():
            reason = "what belongs there is not in the vault"
            if leak.error is not None:
                reason = f"the store raised {type(leak.error).__name__}"
            yield Debt("restore", scope.title, resource=name, reason=reason, error=leak.error)

    def _pending(self, scope: ScopeState) -> list[PendingAction]:
        """Undos newest first, then the winners' calls. Nothing, while any branch may yet ask."""
        if scope.undecided or not (scope.may_owe or scope.in_flight):
            return []
        graph, keys = scope.builder.close(), scope.keys
        plan = owed(graph)
        queue = {keys.intent_key_of(deferral): deferral for deferral in _unsent(graph)}
        # What a loser sent and a winner queued need not be undone, only to be sent again.
        awaited: dict[SentCall | None, set[bytes | None]] = defaultdict(set)
        for intent_key, deferral in queue.items():
            awaited[keys.standing(intent_key, deferral.args)].add(deferral.args)
        actions: dict[SentCall | Deferral, PendingAction] = {}
        for application in [*plan.compensate, *plan.cannot_undo]:
            sent_call = keys.sent_call_of(application.first)
            if awaited.get(sent_call) != {sent_call.first.args} or sent_call.undos:
                debt = debt_for(scope, sent_call, unwanted=True)
                actions[sent_call] = PendingAction(debt, sent_call, unwanted=True)
        for application in plan.settle:
            sent_call = keys.sent_call_of(application.first)
            if sent_call not in actions and sent_call not in awaited:
                actions[sent_call] = PendingAction(debt_for(scope, sent_call), sent_call)
        for deferral in queue.values():
            actions[deferral] = PendingAction(debt_to_send(scope, deferral), deferral)
        scope.may_owe = bool(actions)
        return list(actions.values())

    def _record(
        self, scope: ScopeState, action: PendingAction, happened: bool, result: Any
    ) -> None:
        call_log, subject, kind = self._call_log, action.subject, action.debt.action
        if isinstance(subject, Deferral):
            call = _call_for(scope, subject)
            sent_call = scope.keys.standing(call.intent_key, call.args)
            if kind == "send" or sent_call is None:
                if happened and sent_call is not None and sent_call.first.args != call.args:
                    raise SpeculationInvariantError("resolve the undo of this intent first")
                if happened:
                    attempt = call_log.announce(call, by_hand=True)
                    earlier = sent_call and sent_call.answers.get(call.intent_key.intent)
                    call_log.answered(scope, attempt, result, earlier.receipt if earlier else None)
                return
            subject = sent_call
        if not happened:
            if kind == "settle":
                self._queue_again(scope, subject)
            for line in [*(subject.undos if kind == "undo" else subject.attempts).values()]:
                call_log.failed(scope, line)
        elif kind == "undo":
            call_log.announce_undo(scope, subject, manual=True)
        else:
            call_log.answered(scope, subject.first, result)

    def _queue_again(self, scope: ScopeState, sent_call: SentCall) -> None:
        """A branch that won while counting on a call is still owed it, though it did not happen."""
        for attempt in [*sent_call.attempts.values()]:
            if attempt.speculative and not is_lost_now(attempt.branch):
                call = _call_for(scope, attempt)
                if not scope.keys.kept_deferrals(call.intent_key):
                    self._call_log.queue(call)


def raise_debts(debts: list[Debt]) -> None:
    if debts:
        errors = (debt.error for debt in debts if debt.error is not None)
        raise OwedError(debts) from next(errors, None)


def debt_for(scope: ScopeState, sent_call: SentCall, *, unwanted: bool = False) -> Debt:
    _, effect, intent = sent_call.intent_key
    key = sent_call.first.key
    if not (unwanted and sent_call.ready_to_undo):
        return Debt("settle", scope.title, effect, intent, key, reason="its outcome is unknown")
    reason = "only lost branches hold it"
    if not sent_call.opening.declaration.safely_undone:
        reason += ", though the fork said that all want it, and it has no undo"
    return Debt("undo", scope.title, effect, intent, key, reason=reason)


def explain(debt: Debt, failure: Exception | None) -> Debt:
    if failure is None:
        return debt
    error = failure.error if isinstance(failure, CallFailedError) else failure
    return replace(debt, reason=str(failure), error=error)


def debt_to_send(scope: ScopeState, deferral: Deferral) -> Debt:
    intent_key = scope.keys.intent_key_of(deferral)
    sent_call = scope.keys.standing(intent_key)
    if sent_call and not sent_call.answers and sent_call.first.args == deferral.args:
        return debt_for(scope, sent_call)
    key = scope.keys.key(intent_key)
    return Debt("send", scope.title, *intent_key[1:], key, reason="it is still queued")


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


def _call_for(scope: ScopeState, call: Call) -> CallRequest:
    """The request behind a line of the journal, whose args are in the vault."""
    key, digest = scope.keys.intent_key_of(call), scope.args_of[call]
    return CallRequest(scope, call.branch, call.declaration, key, digest, call.args, None, call.at)
