"""Bringing the outside world into line with a decision. Whatever fails stays owed, as a `Debt`."""

from __future__ import annotations

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Attempt, Deferral, Undo
from specaudit.guard.errors import (
    Debt,
    JournalError,
    OwedError,
    SpeculationInvariantError,
    TakenOverError,
    UnitBusyError,
)
from specaudit.guard.keys import HELD, SentCall
from specaudit.guard.scope import Scope
from specaudit.guard.send import (
    CallFailedError,
    CallRequest,
    deliver,
    log_answer,
    log_outcome,
    log_undo,
    put_right,
)
from specaudit.guard.steps import Steps

Owed = SentCall | Deferral


def pay(scope: Scope) -> Steps[None]:
    """Do all that a scope owes. A failure holds nothing else up; all are raised together."""
    if scope.leaks or not scope.undecided:
        # If another worker got to a merged unit first, it is paying too, and will not take long.
        _raise_debts((yield from try_to_pay(scope, math.inf if scope.winners else 0)))


def pay_all(scopes: Iterable[Scope]) -> Steps[None]:
    left: list[Debt] = []
    for scope in scopes:
        with suppress(TakenOverError):
            left += yield from try_to_pay(scope)
    _raise_debts(left)


def try_to_pay(scope: Scope, wait: float = 0) -> Steps[list[Debt]]:
    """Returns what is still owed, or nothing if another worker has the scope."""
    worker = scope.worker
    tried: dict[Owed, Exception | None] = {}

    def begin() -> list[Owed]:
        if scope.keys.may_owe:
            scope.own()
        worker.state.mend(scope)
        scope.users += 1
        return scope.owed()

    def end() -> list[Debt]:
        scope.users -= 1
        left = scope.owed()
        # What is new since the start is some other caller's, who will hear of it.
        scope.due = scope.undecided or any(each not in tried for each in left)
        scope.release_if_idle()
        failed = [explain(debt_for(scope, each), tried[each]) for each in left if each in tried]
        return [*_leaks(scope), *failed]

    try:
        owed = yield from worker.when_free(begin, wait)
    except UnitBusyError:
        return []
    try:
        for each in owed:
            try:
                if isinstance(each, Deferral):
                    yield from deliver(CallRequest.behind(scope, each), insist=True)
                else:
                    yield from put_right(scope, each)
                tried[each] = None
            except (CallFailedError, SpeculationInvariantError) as error:
                tried[each] = error
    except BaseException:
        tried.clear()  # nobody will be told
        with suppress(JournalError):
            worker.atomically(end)
        raise
    return worker.atomically(end)


def debts(scope: Scope) -> list[Debt]:
    return [*_leaks(scope), *(debt_for(scope, each) for each in scope.owed())]


def debt_for(scope: Scope, owed: Owed, *, wanted: bool = False) -> Debt:
    """`wanted` says that a branch is asking for the call, though the journal may not show it."""
    if isinstance(owed, Deferral):
        intent_key = scope.keys.intent_key_of(owed)
        sent = scope.keys.standing(intent_key)
        if sent and not sent.answers and sent.first.args == owed.args:
            return debt_for(scope, sent, wanted=True)
        key = scope.keys.key(intent_key)
        return Debt("send", scope.title, *intent_key[1:], key, reason="it is still queued")
    tries = owed.tries - bool(owed.in_flight)  # the one in flight may yet land
    debt = Debt("settle", scope.title, *owed.intent_key[1:], owed.first.key, tries=tries)
    if wanted or not (owed.unwanted and owed.ready_to_undo):
        return replace(debt, reason="its outcome is unknown")
    reason = "only lost branches hold it"
    if not owed.opening.declaration.safely_undone:
        reason += ", though the fork said that all want it, and it has no undo"
    return replace(debt, action="undo", reason=reason)


def explain(debt: Debt, failure: Exception | None) -> Debt:
    if failure is None:
        return debt
    error = failure.error if isinstance(failure, CallFailedError) else failure
    return replace(debt, reason=str(failure), error=error)


def resolve(scope: Scope, debt: Debt, happened: bool, result: Any) -> None:
    """Record what a person found out or did."""
    scope.own()
    if debt in _leaks(scope):
        scope.worker.state.mend(scope, by_hand=debt.resource if happened else None)
    elif owed := next((each for each in scope.owed() if debt_for(scope, each) == debt), None):
        if scope.users:
            raise UnitBusyError(f"a call of {debt.scope} is still in flight")
        if happened:
            _record_done(scope, owed, debt, result)
        elif debt.action != "send":
            _record_not_done(scope, _sent_call(scope, owed), debt)
        scope.pauses.clear()
        scope.worker.storage.sync()  # unlike a service, a person cannot be asked again
    else:
        raise SpeculationInvariantError(
            f"this is not owed now, or its unit is still undecided: {debt}"
        )
    scope.due = True
    scope.release_if_idle()


def _record_done(scope: Scope, owed: Owed, debt: Debt, result: Any) -> None:
    if debt.action == "undo":
        log_undo(scope, _sent_call(scope, owed), manual=True)
    elif debt.action == "settle":
        log_answer(scope, _sent_call(scope, owed).first, result)
    elif isinstance(owed, Deferral):
        call = CallRequest.behind(scope, owed)
        if (sent := call.standing()) and sent.first.args != call.args:
            raise SpeculationInvariantError("resolve the undo of this intent first")
        attempt = call.log_attempt(outcome="unknown", origin="sent by hand")
        earlier = sent and sent.answers.get(owed.label)
        log_answer(scope, attempt, result, earlier.attempt.receipt if earlier else None)


def _record_not_done(scope: Scope, sent: SentCall, debt: Debt) -> None:
    unknown: list[Attempt | Undo] = [*(sent.undos if debt.action == "undo" else sent.attempts)]
    if unknown and debt.tries not in (None, sent.tries):
        # The next try would have a new key. Without a hold, a `recover` that runs every minute
        # would overtake each of the person's answers in turn.
        log_outcome(scope, unknown[0], "unknown", origin=HELD)
        raise UnitBusyError(
            "this was sent again after it was listed, so it may have happened since. It is now "
            f"held back for an hour: list it with guard.owed(), then ask the service again: {debt}"
        )
    for step in unknown:
        # A branch that won while counting on a call is still owed it.
        if isinstance(step, Attempt) and step.speculative and not is_lost_now(step.branch):
            call = CallRequest.behind(scope, step)
            if not scope.keys.queued(call.intent_key):
                call.queue()
    for step in unknown:
        log_outcome(scope, step, "failed")


def _sent_call(scope: Scope, owed: Owed) -> SentCall:
    """The call behind a debt to settle or to undo."""
    sent = CallRequest.behind(scope, owed).standing() if isinstance(owed, Deferral) else owed
    assert sent is not None
    return sent


def _leaks(scope: Scope) -> list[Debt]:
    return [
        Debt("restore", scope.title, resource=name, reason=leak.reason, error=leak.error)
        for name, leak in scope.leaks.items()
    ]


def _raise_debts(debts: list[Debt]) -> None:
    if debts:
        errors = (debt.error for debt in debts if debt.error is not None)
        raise OwedError(debts) from next(errors, None)
