"""Deciding whether a call is refused, queued or sent, and the ticket that its caller gets.

A branch that may still lose sends only what can be undone. The rest waits in its queue until it
has won, or is refused. The trunk and the winners send everything at once.
"""

from __future__ import annotations

import math
import uuid
from functools import partial
from typing import Any

from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch
from specaudit.guard.effects import FORGOTTEN, Request
from specaudit.guard.errors import (
    JournalError,
    OutcomeUnknownError,
    OwedError,
    SpeculationInvariantError,
)
from specaudit.guard.keys import Answer
from specaudit.guard.scope import Actor, Scope, ancestry, in_doubt, require_alive
from specaudit.guard.send import CallFailedError, CallRequest, deliver, require_same_args
from specaudit.guard.settle import debt_for, explain
from specaudit.guard.steps import Invoke, Steps
from specaudit.guard.values import cost_of, freeze, name_of, scope_of_trunk_call
from specaudit.guard.worker import Worker
from specaudit.journal import events
from specaudit.redact import digest_args


class Ticket:
    """A call that the guard has admitted: made already, or queued until its branch has won."""

    def __init__(self, call: CallRequest | None, answer: Answer | None, result: Any = None) -> None:
        self._call = call
        self._answer = answer
        self._result = result  # of a pure call, which has neither

    def __repr__(self) -> str:
        if (call := self._call) is None:
            return "<Ticket of a pure call>"
        fate = "sent" if not self.queued else "dropped" if is_lost_now(call.branch) else "queued"
        return f"<Ticket {call.intent_key}, {fate}>"

    @property
    def queued(self) -> bool:
        """Whether it has yet to be sent."""
        if self._call is None:
            return False
        self._answer = self._answer or _answer_to(self._call)
        return self._answer is None

    @property
    def result(self) -> Any:
        """What the effect's `send` returned."""
        if (call := self._call) is None:
            return self._result
        if not self.queued and self._answer:
            if self._answer.result is not FORGOTTEN:
                return self._answer.result
            why = "had been done before, so it was not sent again, and its result is no longer kept"
        elif is_lost_now(call.branch):
            why = f"has no result: {who(call.branch)} lost with it queued"
        else:
            why = (
                f"has no result yet: it is queued until {who(call.branch)} has won. A branch "
                "cannot wait for it; read the result after the merge, or give the effect a "
                "compensator so that it can go out at once"
            )
        raise SpeculationInvariantError(f"{call.intent_key} {why}")


def _answer_to(call: CallRequest) -> Answer | None:
    """What the service said to a queued call, once its branch has won and it has been sent."""
    if is_lost_now(call.branch) or call.branch.in_doubt():
        return None
    sent = call.scope.keys.standing(call.intent_key)
    if sent is None or sent.undos or sent.opening.args != call.args:
        return None
    return sent.answers.get(call.intent_key.intent)


def admit(
    worker: Worker,
    actor: Actor,
    effect: str,
    intent: str | int,
    args: Any,
    cost: float | None,
    *,
    defer: bool = False,
) -> Steps[Ticket]:
    """The args are copied at once, and the rest is left to the steps."""
    declaration = worker.registry.declaration(effect)
    effect, label, cost = declaration.name, name_of(intent, "an intent"), cost_of(cost)
    if declaration.pure:
        return _call_pure(worker, actor, Request(effect, label, uuid.uuid4().hex, args), cost)
    frozen, digest = freeze(args, f"the args of {effect}"), digest_args(args, worker.salt)
    canonical, at = declaration.canonical(digest), worker.caller()

    def enter() -> tuple[CallRequest, bool]:
        scope, branch = place(worker, actor, effect, label)
        key = scope.keys.intent_key(branch, declaration, label)
        call = CallRequest(scope, branch, declaration, key, digest, canonical, frozen, at, cost)
        return call, _enter(call, defer)

    def steps() -> Steps[Ticket]:
        # Like a sibling's, another worker's call of the same intent is waited for.
        call, queued = yield from worker.when_free(enter, math.inf)
        return Ticket(call, None if queued else (yield from _send(call)))

    return steps()


def place(worker: Worker, actor: Actor, effect: str, intent: str) -> tuple[Scope, Branch]:
    """The scope and the branch of a call. Each intent of the trunk is a scope of its own."""
    worker.require_recovered()
    if actor is not None:
        return actor
    scope = worker.find(scope_of_trunk_call(effect, intent))
    return scope, scope.trunk


def mention(worker: Worker, actor: Actor, line: events.Effect | events.Note) -> None:
    """Write a line that changes nothing, but is part of what a branch's work has cost."""
    if actor := in_doubt(actor):
        actor[0].record_by(actor[1], line, sync=False)
    else:
        line.at = worker.caller()
        worker.append(line, sync=False)


def _call_pure(worker: Worker, actor: Actor, request: Request, cost: float | None) -> Steps[Ticket]:
    """No rule looks at a pure call, so it is neither shared, kept nor retried."""
    effect, name = request.effect, worker.fresh_id("e")
    line = events.Effect(
        effect=effect, intent=request.intent, id=name, outcome="unknown", cost=cost
    )
    worker.atomically(mention, worker, actor, line)
    result = yield Invoke(worker.registry.spec(effect).send, request)
    worker.atomically(partial(worker.append, events.Result(of=name, outcome="ok"), sync=False))
    return Ticket(None, None, result)


def _enter(call: CallRequest, defer: bool) -> bool:
    """Refuse the call, or queue it and return true, or make ready to send it."""
    scope, branch = call.scope, call.branch
    require_alive(branch)
    if speculative := branch.in_doubt():
        _require_in_reach(call, defer)
        scope.require_owned()
    else:
        scope.own()
    # Rivals may queue one intent in different words: only the winner's are sent.
    for deferral in scope.keys.queued(call.intent_key, ancestry(branch) if speculative else None):
        require_same_args(deferral, branch, call.args)
    if speculative and (defer or not _may_go_at_once(call)):
        call.queue()
        return True
    scope.users += 1
    return False


def _require_in_reach(call: CallRequest, defer: bool) -> None:
    effect = call.intent_key.effect
    if call.declaration.irreversible:
        if defer:
            return
        name = who(call.branch)
        raise SpeculationInvariantError(
            f"{name} cannot send {effect} while it may still lose, because it is irreversible; "
            f"defer it with branch.defer({effect!r}, ...), and it is sent once {name} has won"
        )
    for unit in map(call.scope.unit_of, ancestry(call.branch)):
        if unit.reach is not None and effect not in unit.reach:
            raise SpeculationInvariantError(
                f"{who(call.branch)} cannot call {effect}, which is not in the reach of {unit.name}"
            )


def _may_go_at_once(call: CallRequest) -> bool:
    if call.declaration.safely_undone:
        return True
    # Only the outermost fork can speak for all: an inner one may lose as a whole.
    wanted = call.scope.units[call.scope.name].wanted_by_all
    _, effect, intent = call.intent_key
    return call.declaration.idempotent and (effect in wanted or (effect, intent) in wanted)


def _send(call: CallRequest) -> Steps[Answer]:
    scope, worker = call.scope, call.scope.worker
    error: BaseException | None = None
    try:
        return (yield from deliver(call, insist=False))
    except CallFailedError as failure:
        error = worker.atomically(_error_for, call, failure)
    except BaseException as other:
        error = other
        raise
    finally:
        with worker.lock:
            scope.users -= 1
            if scope.owned and not worker.stopped and (error is not None or not scope.undecided):
                worker.atomically(_leave, call, error)
    raise error


def _leave(call: CallRequest, error: BaseException | None) -> None:
    """End a call that its caller no longer waits for."""
    if error is not None:
        call.scope.due = call.branch.in_doubt() or not isinstance(error, OwedError)
        # A caller that is cancelled, or told "unknown", may count on the call.
        if isinstance(error, OutcomeUnknownError) or not isinstance(error, Exception):
            _keep_promise(call)
    call.scope.release_if_idle()


def _keep_promise(call: CallRequest) -> None:
    """Queue the call if the journal does not yet show that this branch wants it.

    The branch may only have waited for a sibling's try, or had its own refused. If it then won,
    the sibling's call would be undone as a loser's.
    """
    branch = call.branch
    if not branch.unit or is_lost_now(branch) or call.scope.keys.queued(call.intent_key, [branch]):
        return
    if (sent := call.standing()) and not sent.blocks(call.args):
        refused = sent.first.args != call.args  # as it would have been
        if refused or any(attempt.branch is branch for attempt in sent.attempts):
            return
    call.queue()


def _error_for(call: CallRequest, failure: CallFailedError) -> Exception:
    """The service's own error where nothing happened, else one that says what is in doubt."""
    scope, sent = call.scope, call.standing()
    if (
        sent is None
        and not call.branch.in_doubt()
        and (queue := scope.keys.queued(call.intent_key))
    ):
        kind, debt = OwedError, debt_for(scope, queue[0])
    elif sent is None or (failure.refused and sent.answers and not sent.unwanted):
        return JournalError(str(failure)) if failure.error is None else failure.error
    elif sent.undos or sent.first.args != call.args:  # an earlier call is in the way
        kind, debt = OwedError, debt_for(scope, sent)
    else:
        kind, debt = OutcomeUnknownError, debt_for(scope, sent, wanted=True)
    error = kind([explain(debt, failure)])
    error.__cause__ = failure.error
    return error
