"""Deciding whether a call is refused, queued or sent, and the ticket that its caller gets."""

import math
import uuid
from collections.abc import Callable
from functools import partial
from typing import Any

from specaudit.graph.declarations import Declaration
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
from specaudit.guard.journal import Journal
from specaudit.guard.keys import Answer
from specaudit.guard.scope import (
    ScopeState,
    ancestry,
    outermost,
    require_alive,
    scope_of_trunk_call,
    signature,
)
from specaudit.guard.send import CallFailedError, CallLog, CallRequest, Sender, require_same_args
from specaudit.guard.settle import Settlement, debt_for, debt_to_send, explain
from specaudit.guard.state import Actor
from specaudit.guard.steps import Invoke, Steps
from specaudit.guard.values import cost_of, freeze, name_of
from specaudit.journal import events
from specaudit.journal.events import EffectClass
from specaudit.redact import digest_args


class Ticket:
    """A call that the guard has admitted: made already, or queued until its branch has won."""

    def __init__(
        self, call: CallRequest | None, answer: Answer | None, result: Any = FORGOTTEN
    ) -> None:
        self._call = call
        self._answer = answer
        self._result = result

    def __repr__(self) -> str:
        if (call := self._call) is None:
            return "<Ticket of a pure call>"
        fate = "sent" if not self.queued else "dropped" if is_lost_now(call.branch) else "queued"
        return f"<Ticket {call.intent_key.effect} ({call.intent_key.intent}), {fate}>"

    @property
    def queued(self) -> bool:
        """Whether it has yet to be sent."""
        return self._call is not None and self._find_answer(self._call) is None

    @property
    def result(self) -> Any:
        """What the effect's `send` returned."""
        if (call := self._call) is None or self._result is not FORGOTTEN:
            return self._result
        label, name = f"{call.intent_key.effect} ({call.intent_key.intent})", who(call.branch)
        if (answer := self._find_answer(call)) is None:
            if is_lost_now(call.branch):
                raise SpeculationInvariantError(
                    f"{label} has no result: {name} lost with it queued"
                )
            raise SpeculationInvariantError(
                f"{label} has no result yet: it is queued until {name} has won. A branch cannot "
                "wait for it; read the result after the merge, or give the effect a compensator "
                "so that it can go out at once"
            )
        self._result = answer.result
        if self._result is FORGOTTEN:
            raise SpeculationInvariantError(
                f"{label} had been done before, so it was not sent again, and its result is no "
                "longer kept"
            )
        return self._result

    def _find_answer(self, call: CallRequest) -> Answer | None:
        if self._answer is None and not is_lost_now(call.branch) and not call.branch.in_doubt():
            sent_call = call.scope.keys.standing(call.intent_key)
            if sent_call and not sent_call.undos and sent_call.opening.args == call.args:
                self._answer = sent_call.answers.get(call.intent_key.intent)
        return self._answer


class Admission:
    """The entry point for every call.

    A branch that may still lose sends only what can be undone. The rest waits in its queue until
    it has won, or is refused. The trunk and the winners send everything at once.
    """

    def __init__(
        self, journal: Journal, call_log: CallLog, sender: Sender, settlement: Settlement
    ) -> None:
        self._journal = journal
        self._call_log = call_log
        self._sender = sender
        self._settlement = settlement

    def key_for(self, actor: Actor, effect: str, intent: str | int) -> str:
        declaration = self._journal.registry.declaration(effect)
        intent = name_of(intent, "an intent")
        scope, branch = self._place(actor, declaration, intent)
        if actor is None:
            scope = self._journal.peek(scope.name)
        return scope.keys.key(scope.keys.intent_key(branch, declaration, intent))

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
        """The args are copied at once, and the rest is left to the steps."""
        journal = self._journal
        declaration = journal.registry.declaration(effect)
        effect, label, cost = declaration.name, name_of(intent, "an intent"), cost_of(cost)
        if declaration.pure:
            return self._call_pure(actor, effect, label, args, cost)
        frozen, digest = freeze(args, f"the args of {effect}"), digest_args(args, journal.salt)
        canonical, at = declaration.canonical(digest), journal.caller()

        def enter() -> tuple[CallRequest, bool]:
            scope, branch = self._place(actor, declaration, label)
            intent_key = scope.keys.intent_key(branch, declaration, label)
            call = CallRequest(
                scope, branch, declaration, intent_key, digest, canonical, frozen, at, cost
            )
            return call, self._enter(call, defer)

        return self._admit(enter)

    def _admit(self, enter: Callable[[], tuple[CallRequest, bool]]) -> Steps[Ticket]:
        # Like a sibling's, another worker's call of the same intent is waited for.
        call, queued = yield from self._journal.when_free(enter, math.inf)
        return Ticket(call, None if queued else (yield from self._send(call)))

    def _place(
        self, actor: Actor, declaration: Declaration, intent: str
    ) -> tuple[ScopeState, Branch]:
        self._journal.require_recovered()
        if actor is None:
            scope = self._journal.find(scope_of_trunk_call(declaration.name, intent))
            actor = scope, scope.trunk
        return actor

    def _enter(self, call: CallRequest, defer: bool) -> bool:
        """Refuse the call, or queue it and return true, or make ready to send it."""
        scope, branch = call.scope, call.branch
        require_alive(branch)
        speculative = branch.in_doubt()
        if speculative:
            _require_in_reach(call, defer)
            self._journal.require_owned(scope)
        else:
            self._journal.own(scope)
        # Rivals may queue one intent in different words: only the winner's are sent.
        kin = ancestry(branch) if speculative else None
        for deferral in scope.keys.kept_deferrals(call.intent_key, kin):
            require_same_args(deferral, branch, call.args)
        if speculative and (defer or not _may_go_at_once(call)):
            self._call_log.queue(call)
            return True
        scope.users += 1
        return False

    def _send(self, call: CallRequest) -> Steps[Answer]:
        journal, scope, answer = self._journal, call.scope, None
        promised = True  # a caller that is cancelled, or told "unknown", may count on the call
        try:
            answer = yield from self._sender.deliver(call, insist=False)
        except CallFailedError as failure:
            error = journal.atomically(_error_for, call, failure)
            promised = isinstance(error, OutcomeUnknownError)
        except Exception:
            promised = False
            raise
        else:
            return answer
        finally:
            with journal.lock:
                scope.users -= 1
                if answer is None:
                    scope.may_owe, scope.reported = True, False
                if scope.owned and not journal.stopped:
                    if answer is None and promised:
                        journal.atomically(self._keep_promise, call)
                    if not scope.undecided:
                        journal.atomically(self._settlement.review, scope)
        scope.reported = isinstance(error, OwedError) and not call.branch.in_doubt()
        raise error

    def _keep_promise(self, call: CallRequest) -> None:
        """Queue the call if the journal does not yet show that this branch wants it.

        The branch may only have waited for a sibling's try, or had its own refused. If it then
        won, the sibling's call would be undone as a loser's.
        """
        branch, keys = call.branch, call.scope.keys
        if (
            branch.unit is None
            or is_lost_now(branch)
            or keys.kept_deferrals(call.intent_key, [branch])
        ):
            return
        sent_call = keys.standing(call.intent_key, call.args)
        if sent_call and not sent_call.undos:
            if sent_call.first.args != call.args:
                if not (sent_call.unwanted and sent_call.first.declaration.safely_undone):
                    return  # it would have been refused
            elif any(each.branch is branch for each in sent_call.attempts.values()):
                return
        self._call_log.queue(call)

    def _call_pure(
        self, actor: Actor, effect: str, intent: str, args: Any, cost: float | None
    ) -> Steps[Ticket]:
        """No rule looks at a pure call, so it is neither shared, kept nor retried."""
        journal = self._journal

        def announce() -> str:
            name = journal.fresh_id("e")
            line = events.Effect(effect=effect, intent=intent, id=name, outcome="unknown")
            self.mention(actor, line, cost)
            return name

        name = journal.atomically(announce)
        request = Request(effect, intent, uuid.uuid4().hex, args)
        result = yield Invoke(journal.registry.spec(effect).send, request)
        journal.atomically(
            partial(journal.append, events.Result(of=name, outcome="ok"), sync=False)
        )
        return Ticket(None, None, result)

    def mention(self, actor: Actor, line: events.Effect | events.Note, cost: float | None) -> None:
        """Write a line that changes nothing, but is part of what a branch's work has cost."""
        line.at, line.cost = self._journal.caller(), cost
        if actor is not None:
            scope, branch = actor
            require_alive(branch)
            if branch.in_doubt():
                line.unit, line.branch = signature(branch).values()
                self._journal.record(scope, line, sync=False)
                return
        self._journal.append(line, sync=False)


def _require_in_reach(call: CallRequest, defer: bool) -> None:
    effect = call.intent_key.effect
    if call.declaration.effect_class is EffectClass.IRREVERSIBLE:
        if defer:
            return
        name = who(call.branch)
        raise SpeculationInvariantError(
            f"{name} cannot send {effect} while it may still lose, because it is irreversible; "
            f"defer it with branch.defer({effect!r}, ...), and it is sent once {name} has won"
        )
    for branch in ancestry(call.branch):
        open_unit = call.scope.unit_of(branch)
        if open_unit.reach is not None and effect not in open_unit.reach:
            raise SpeculationInvariantError(
                f"{who(call.branch)} cannot call {effect}, which is not in the reach of "
                f"{open_unit.name}"
            )


def _may_go_at_once(call: CallRequest) -> bool:
    declaration = call.declaration
    if declaration.safely_undone:
        return True
    # Only the outermost fork can speak for all: an inner one may lose as a whole.
    wanted = call.scope.unit_of(outermost(call.branch)).wanted_by_all
    return declaration.idempotent and not wanted.isdisjoint([declaration.name, call.intent_key[1:]])


def _error_for(call: CallRequest, failure: CallFailedError) -> Exception:
    """The service's own error where nothing happened, else one that says what is in doubt."""
    sent_call = call.scope.keys.standing(call.intent_key, call.args)
    if sent_call is None and not call.branch.in_doubt():
        for deferral in call.scope.keys.kept_deferrals(call.intent_key):
            debt = explain(debt_to_send(call.scope, deferral), failure)
            return _caused(OwedError([debt]), failure)
    if sent_call is None or (failure.refused and sent_call.answers and not sent_call.unwanted):
        return JournalError(str(failure)) if failure.error is None else failure.error
    in_the_way = bool(sent_call.undos) or sent_call.first.args != call.args
    debt = explain(debt_for(call.scope, sent_call, unwanted=in_the_way), failure)
    return _caused((OwedError if in_the_way else OutcomeUnknownError)([debt]), failure)


def _caused(error: Exception, failure: CallFailedError) -> Exception:
    error.__cause__ = failure.error
    return error
