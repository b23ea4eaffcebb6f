"""Making calls: logged before they are sent, one at a time for each intent, and repeated if safe.

A line waits for the disk only if something outside is about to depend on it. Any other line reaches
the disk with the next one that waits, so losing it in a power cut is like crashing just before it.
"""

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from specaudit.graph.declarations import Declaration
from specaudit.graph.describe import what, who
from specaudit.graph.model import Attempt, Branch, Call, Undo
from specaudit.guard.effects import (
    DEFAULT_KEY_TTL,
    FORGOTTEN,
    EffectSpec,
    Request,
    ResultForgottenError,
    UndoTarget,
)
from specaudit.guard.errors import NotAppliedError, SpeculationInvariantError
from specaudit.guard.journal import Journal
from specaudit.guard.keys import Answer, IntentKey, SentCall
from specaudit.guard.scope import TRUNK, InFlight, ScopeState, payload_name, require_alive
from specaudit.guard.steps import (
    Invoke,
    NeedsAwaitError,
    NotStarted,
    Sleep,
    Steps,
    Wait,
    pending_future,
    whereabouts,
)
from specaudit.guard.values import UnnamedClassError, freeze
from specaudit.journal import events
from specaudit.redact import valid
from specaudit.rules.key_scope import collision

logger = logging.getLogger(__name__)
_ONE_SHOT = "an irreversible call is never repeated: ask the service"
_TTL_SHARE = 0.9  # of a key's life in which it is trusted: a request takes time to arrive
_jitter = random.SystemRandom().uniform  # a program's own seeded generator is left alone
_WAITS = (Wait, Sleep)
_MAX_PAUSE = 60  # seconds of Retry-After that a caller is kept waiting for


class CallRequest(Struct):
    """One branch's request for one effect, with its args in each form that the guard needs."""

    scope: ScopeState
    branch: Branch
    declaration: Declaration
    intent_key: IntentKey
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
            "effect": self.intent_key.effect,
            "intent": self.intent_key.intent,
            "args": self.digest,
            "scope": None if unit else TRUNK,
            "at": self.at,
            "cost": cost,
        }


class CallLog:
    """Writes the journal lines of calls and undos. Its methods run under the journal's lock."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal

    def queue(self, call: CallRequest) -> None:
        """A crash aborts a unit in doubt, so its queue need not outlive one until the merge."""
        decided = not call.branch.in_doubt()
        self.keep_args(call, now=decided)
        self._journal.record(call.scope, events.Defer(**call.fields()), sync=decided)

    def keep_args(self, call: CallRequest, *, now: bool = True) -> None:
        """Equal args can differ in form, so those of a call that stands are not replaced."""
        if call.frozen is None:
            return
        scope, name = call.scope, payload_name(call.intent_key, call.digest)
        frozen = scope.payloads.get(name, call.frozen)
        if frozen == call.frozen or not scope.keys.standing(call.intent_key):
            frozen = call.frozen
        self._journal.keep(scope, name, frozen, now=now)

    def announce(
        self, call: CallRequest, *, ts: float | None = None, by_hand: bool = False
    ) -> Attempt:
        """Write the line of an attempt whose outcome is yet to come."""
        line = self._attempt(call)
        line.outcome, line.ts, line.origin = "unknown", ts, "sent by hand" if by_hand else None
        attempt = self._journal.record(call.scope, line)
        assert isinstance(attempt, Attempt)
        return attempt

    def share(self, call: CallRequest, answer: Answer) -> None:
        """Write that a branch was given the answer to another's call, and so holds it too."""
        line = self._attempt(call)
        line.receipt, line.origin = answer.receipt, "answered by the guard"
        self._journal.record(call.scope, line, sync=not call.branch.in_doubt())

    def announce_undo(self, scope: ScopeState, sent_call: SentCall, **fields: Any) -> Undo:
        # In the unit's name: the loser's own may since have passed to a branch that is kept.
        of, name = str(sent_call.first.id), self._journal.fresh_id("c")
        line = events.Compensate(unit=scope.unit, of=of, key=sent_call.undo_key, id=name, **fields)
        undo = self._journal.record(scope, line)
        assert isinstance(undo, Undo)
        return undo

    def failed(self, scope: ScopeState, line: Attempt | Undo) -> None:
        self._journal.record(scope, events.Result(of=str(line.id), outcome="failed"))

    def undone(self, scope: ScopeState, undo: Undo) -> None:
        line = events.Result(of=str(undo.id), outcome="ok")
        self._journal.record(scope, line, sync=not _can_ask_again(undo.attempt.declaration.undo))

    def answered(
        self, scope: ScopeState, attempt: Attempt, result: Any, receipt: str | None = None
    ) -> Answer:
        journal, keys, name = self._journal, scope.keys, str(attempt.id)
        if attempt.speculative:  # its undo may need the result, after a crash
            try:
                journal.keep(scope, name.encode(), freeze(result, "it"))
            except (TypeError, ValueError) as error:
                logger.warning("the result of %s is not kept: %s", what(attempt), error)
        # The receipt is how the journal shows that a later attempt was given this same answer.
        if not receipt or keys.had_receipt(keys.intent_key_of(attempt), receipt):
            receipt = f"{receipt or 'guard'}:{name}"
        line = events.Result(of=name, outcome="ok", receipt=receipt)
        journal.record(scope, line, sync=not _can_ask_again(attempt.declaration))
        answer = keys.sent_call_of(attempt).answers[str(attempt.label)]
        answer.result = result
        return answer

    def _attempt(self, call: CallRequest) -> events.Effect:
        key = call.scope.keys.key(call.intent_key)
        return events.Effect(key=key, id=self._journal.fresh_id("e"), **call.fields())


def receipt_of(spec: EffectSpec, result: Any) -> str | None:
    if spec.receipt is None:
        return None
    try:
        receipt = spec.receipt(result)
    except Exception as error:  # the call happened all the same, and that must be recorded
        logger.warning("the receipt function of %s raised %s", spec.name, type(error).__name__)
        return None
    return None if receipt is None else valid(str(receipt))


def _can_ask_again(declaration: Declaration | None) -> bool:
    """Whether the service would still give the same answer after a power cut, and do no more."""
    if declaration is None or not declaration.keyed:
        return False
    return declaration.key_ttl is None or declaration.key_ttl >= DEFAULT_KEY_TTL


def _retry_after(error: Any) -> float:
    """The seconds that a service asked us to wait, wherever the common clients put that."""
    with suppress(Exception):  # any client's error, in any shape
        asked = getattr(error, "retry_after", None)
        response = getattr(error, "response", None)
        if isinstance(response, dict):  # botocore's
            headers = response["ResponseMetadata"]["HTTPHeaders"]
        else:
            headers = getattr(response, "headers", None) or getattr(error, "headers", None) or {}
        if asked is None:
            asked = next(value for name, value in headers.items() if name.lower() == "retry-after")
        if isinstance(asked, timedelta):
            return asked.total_seconds()
        if isinstance(asked, str) and ":" in asked:
            return mktime_tz(parsedate_tz(asked)) - time.time()  # type: ignore[arg-type]
        return float(asked)
    return 0


class CallFailedError(Exception):
    """A call did not end ok."""

    def __init__(
        self,
        reason: str,
        error: Exception | None = None,
        *,
        refused: bool = False,
        final: bool = True,
    ) -> None:
        super().__init__(reason)
        self.error = error
        self.refused = refused  # the service certainly did nothing
        self.final = final  # trying again is unsafe, or pointless


class _Outgoing(Struct):
    """A call whose line is in the journal."""

    spec: EffectSpec
    request: Request
    line: Attempt | Undo
    first_try: bool = True  # if not, a refusal says nothing of how the line's own try ended


class Sender:
    """Calls the user's `send` functions, with retries.

    Each try has three parts. A `_begin` method, under the journal's lock, decides what to send and
    logs it. The function then runs with no lock held. Last, its outcome is logged.
    """

    def __init__(self, journal: Journal, call_log: CallLog, attempts: int, backoff: float) -> None:
        self._journal = journal
        self._call_log = call_log
        self._attempts = attempts
        self._backoff = backoff

    def deliver(self, call: CallRequest, *, insist: bool) -> Steps[Answer]:
        """See that the service has done it once. With `insist`, a refusal is tried again too."""
        scope = call.scope
        subject = _subject(call.intent_key, call.declaration, call.args)
        while True:
            found = yield from self._persist(scope, subject, partial(self._begin, call), insist)
            if isinstance(found, Answer):
                return found
            yield from self.undo(scope, found)

    def settle(self, scope: ScopeState, sent_call: SentCall) -> Steps[None]:
        """Learn how a call ended, by making it again under its key."""
        begin = partial(self._begin_again, scope, sent_call)
        yield from self._persist(scope, _subject_of(sent_call), begin, True)

    def undo(self, scope: ScopeState, sent_call: SentCall) -> Steps[None]:
        if not sent_call.ready_to_undo:
            yield from self.settle(scope, sent_call)
        begin = partial(self._begin_undo, scope, sent_call)
        yield from self._persist(scope, _subject_of(sent_call), begin, True)

    def wait_for(self, scope: ScopeState, sent_call: SentCall) -> Steps[None]:
        """Let a call that is in flight end."""
        yield from self._claimed(scope, _subject_of(sent_call), lambda: None)

    def _persist(
        self, scope: ScopeState, subject: object, begin: Callable[[], Any], insist: bool
    ) -> Steps[Any]:
        pause = self._backoff
        for _ in range(self._attempts - 1):
            try:
                return (yield from self._claimed(scope, subject, begin))
            except CallFailedError as failure:
                if failure.final or (failure.refused and not insist):
                    raise
            yield Sleep(_with_jitter(pause))
            pause *= 2
        return (yield from self._claimed(scope, subject, begin))

    def _claimed(self, scope: ScopeState, subject: object, begin: Callable[[], Any]) -> Steps[Any]:
        """Ask `begin` what there is to do, once no other call is in flight, and do it."""
        journal, claim = self._journal, InFlight()
        try:
            while type(found := journal.atomically(_take, scope, subject, claim, begin)) in _WAITS:
                yield found
            return (
                (yield from self._fly(scope, subject, found)) if type(found) is _Outgoing else found
            )
        finally:
            if claim.owner is not None:
                with journal.lock:
                    scope.in_flight.pop(subject, None)
                if claim.released is not None:
                    claim.released.set_result(None)

    def _fly(self, scope: ScopeState, subject: object, outgoing: _Outgoing) -> Steps[Answer | None]:
        spec, line = outgoing.spec, outgoing.line
        land = partial(self._land, scope, spec, line)
        try:
            result = yield Invoke(spec.send, outgoing.request, land)
        except NotStarted:
            if spec.effect_class == events.EffectClass.IRREVERSIBLE:  # or a person must be asked
                self._journal.atomically(self._call_log.failed, scope, line)
            raise
        except Exception as error:
            if (pause := _retry_after(error) or _retry_after(error.__cause__)) > 0:
                scope.pauses[subject] = time.monotonic() + pause, error
            refused = isinstance(error, (NotAppliedError, spec.failed_on))
            if refused and outgoing.first_try:
                self._journal.atomically(self._call_log.failed, scope, line)
            # Only the type is named: an error's text may quote a URL, a header or the args.
            reason = f"{spec.name} raised {type(error).__name__}"
            if isinstance(error, NeedsAwaitError):
                raise CallFailedError(str(error), error, refused=True) from error
            if isinstance(error, ResultForgottenError):
                raise CallFailedError(str(error), error) from error
            if refused or spec.effect_class != events.EffectClass.IRREVERSIBLE:
                raise CallFailedError(reason, error, refused=refused, final=False) from error
            raise CallFailedError(f"{reason}, and {_ONE_SHOT}", error) from error
        return land(result)

    def _land(
        self, scope: ScopeState, spec: EffectSpec, line: Attempt | Undo, result: Any
    ) -> Answer | None:
        if isinstance(line, Undo):
            self._journal.atomically(self._call_log.undone, scope, line)
            return None
        receipt = receipt_of(spec, result)
        return self._journal.atomically(self._call_log.answered, scope, line, result, receipt)

    def _begin(self, call: CallRequest) -> _Outgoing | Answer | SentCall:
        """The call to make, or the answer that there already is, or what must be undone first."""
        require_alive(call.branch)
        scope, intent_key, now = call.scope, call.intent_key, time.time()
        if sent_call := scope.keys.standing(intent_key, call.args):
            first = sent_call.first
            differs = first.args != call.args
            if sent_call.undos or (
                differs and first.declaration.safely_undone and sent_call.unwanted
            ):
                return sent_call
            require_same_args(first, call.branch, call.args)
            if answer := sent_call.answers.get(intent_key.intent):
                if answer.attempt.branch is not call.branch:
                    self._call_log.share(call, answer)
                self._result_of(scope, answer)  # while the vault still has it
                return answer
            self._require_repeatable(first.declaration, first, now)
        spec = self._journal.registry.spec(intent_key.effect)
        if sent_call is None and _only_losers_queued(call):
            # Without this, the journal would read as if a loser's queue had been flushed.
            self._call_log.queue(call)
        self._call_log.keep_args(call)
        if sent_call and first.label == intent_key.intent:
            # A service refuses a key with another body, even in args that we ignore.
            args = self._args_of(scope, first)
        else:
            args = self._args(scope, intent_key, call.digest)
        attempt = self._call_log.announce(call, ts=now)
        request = Request(intent_key.effect, intent_key.intent, str(attempt.key), args)
        return _Outgoing(spec, request, attempt)

    def _require_repeatable(self, then: Declaration, first: Attempt | Undo, now: float) -> None:
        """Both what was declared at the first try and what is declared now must allow it."""
        for declaration in then, self._journal.registry.declaration(then.name):
            if not (declaration.keyed or declaration.keyless):
                raise CallFailedError(f"its outcome is unknown, and {_ONE_SHOT}")
            fenced = isinstance(first, Undo) and declaration.fenced  # it does no harm twice
            ttl = None if declaration.keyless or fenced else declaration.key_ttl
            if ttl is not None and (events.elapsed(first.ts, now) or 0) >= ttl * _TTL_SHARE:
                reason = f"the key of {then.name} has expired with its outcome unknown"
                raise CallFailedError(f"{reason}, so it is not repeated: ask the service")

    def _begin_again(self, scope: ScopeState, sent_call: SentCall) -> _Outgoing | None:
        if sent_call.answers or not sent_call.stands:
            return None
        first = sent_call.first
        self._require_repeatable(first.declaration, first, time.time())
        spec = self._journal.registry.spec(sent_call.intent_key.effect)
        args = self._args_of(scope, first)
        # No new attempt is logged: its branch may be lost, and its name may mean another by now.
        note = f"sending {first.id} again under its key, to learn how it ended"
        self._journal.record(scope, events.Note(unit=scope.unit, text=note), sync=False)
        request = Request(spec.name, str(first.label), str(first.key), args)
        return _Outgoing(spec, request, first, first_try=False)

    def _begin_undo(self, scope: ScopeState, sent_call: SentCall) -> _Outgoing | None:
        if not sent_call.unwanted or not sent_call.ready_to_undo:
            return None
        first = sent_call.first
        compensator = first.declaration.undo
        if compensator is None:
            raise CallFailedError("it has no undo")
        if sent_call.undos:
            self._require_repeatable(compensator, next(iter(sent_call.undos.values())), time.time())
        spec = self._journal.registry.spec(compensator.name)
        answer = next(iter(sent_call.answers.values()), None)
        sent = UndoTarget(
            sent_call.intent_key.effect, str(first.key), answer and self._result_of(scope, answer)
        )
        args = self._args_of(scope, first)
        undo = self._call_log.announce_undo(scope, sent_call, outcome="unknown")
        request = Request(spec.name, str(first.label), str(undo.key), args, sent)
        return _Outgoing(spec, request, undo)

    def _args_of(self, scope: ScopeState, attempt: Attempt) -> Any:
        return self._args(scope, scope.keys.intent_key_of(attempt), scope.args_of[attempt])

    def _args(self, scope: ScopeState, intent_key: IntentKey, digest: object) -> Any:
        if (name := payload_name(intent_key, digest)) not in scope.payloads:
            raise CallFailedError("its args are not in the vault")
        try:
            return self._journal.kept(scope, name)
        except Exception as error:
            cause = f": {error}" if isinstance(error, UnnamedClassError) else ""
            raise CallFailedError(f"its args cannot be unpickled{cause}", error) from error

    def _result_of(self, scope: ScopeState, answer: Answer) -> Any:
        """The very object that `send` returned or, after a restart, the vault's copy of it."""
        if answer.result is FORGOTTEN:
            with suppress(Exception):  # none was kept, or its class is not named
                answer.result = self._journal.kept(scope, str(answer.attempt.id).encode())
        return answer.result


def _take(scope: ScopeState, subject: object, claim: InFlight, begin: Callable[[], Any]) -> Any:
    """A call in flight to wait for, or else what `begin` finds. Only a new call is claimed."""
    if holder := scope.in_flight.get(subject):
        holder.released = holder.released or pending_future()
        return Wait(holder.released, holder.owner)
    if subject in scope.pauses:
        until, error = scope.pauses[subject]
        if (left := until - time.monotonic()) > _MAX_PAUSE:
            reason = f"the service asked for no try in the next {left:,.0f} s"
            raise CallFailedError(reason, error)
        if left > 0:
            return Sleep(_with_jitter(left))
    if type(found := begin()) is _Outgoing:
        claim.owner = whereabouts()
        scope.in_flight[subject] = claim
    return found


def _with_jitter(seconds: float) -> float:
    """A little longer, so that workers that failed together do not all try again together."""
    return seconds * _jitter(1, 1.25)


def require_same_args(earlier: Call, branch: Branch, args: bytes | None) -> None:
    if earlier.args == args:
        return
    clash = collision(earlier, replace(earlier, args=args))  # type: ignore[arg-type]
    if clash is not None:
        verb = "sent" if isinstance(earlier, Attempt) else "queued"
        raise SpeculationInvariantError(
            f"{who(branch, earlier.branch)} wants {what(earlier)}, which "
            f"{who(earlier.branch, branch)} has {verb} {clash[0]}. One intent is one request: give "
            "different requests different intents, defer rival ones so that only the winner's is "
            "sent, or list harmless differences in ignore_args"
        )


def _only_losers_queued(call: CallRequest) -> bool:
    keys = call.scope.keys
    if call.frozen is None or call.branch.in_doubt() or keys.kept_deferrals(call.intent_key):
        return False
    return any(each.args == call.args for each in keys.queued.get(call.intent_key, {}).values())


def _subject(intent_key: IntentKey, declaration: Declaration, args: bytes | None) -> object:
    """What the service goes by, to tell one request from another."""
    return (intent_key.scope, intent_key.effect, args) if declaration.keyless else intent_key


def _subject_of(sent_call: SentCall) -> object:
    return _subject(sent_call.intent_key, sent_call.opening.declaration, sent_call.opening.args)
