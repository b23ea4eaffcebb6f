"""Making calls: logged before they are sent, one at a time for each intent, and repeated if safe.

Each try has three parts. A `_begin` function, in one step, decides what to send and logs it. The
user's function then runs with no lock held. Last, its outcome is logged.

A line waits for the disk only if something outside is about to depend on it. Any other line reaches
the disk with the next one that waits, so losing it in a power cut is like crashing just before it.
"""

from __future__ import annotations

import logging
import random
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from email.utils import mktime_tz, parsedate_tz
from functools import partial
from typing import Any, Self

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
from specaudit.guard.keys import RESENT, Answer, IntentKey, SentCall
from specaudit.guard.scope import Scope, require_alive, signature
from specaudit.guard.steps import Flight, Invoke, NeedsAwaitError, NotStarted, Sleep, Steps
from specaudit.guard.values import TRUNK, UnnamedClassError, as_json, freeze
from specaudit.journal import events
from specaudit.redact import encodable
from specaudit.rules.key_scope import collision

logger = logging.getLogger(__name__)
_ONE_SHOT = "an irreversible call is never repeated: ask the service"
_TTL_SHARE = 0.9  # of a key's life in which it is trusted: a request takes time to arrive
_MAX_PAUSE = 60  # seconds of Retry-After that a caller is kept waiting for
_HOLD = 3600  # seconds for which a call is not repeated, once a person needs that
_WAITS = (Flight, Sleep)
_jitter = random.SystemRandom().uniform  # a program's own seeded generator is left alone


class CallRequest(Struct):
    """One branch's request for one effect, with its args in each form that the guard needs."""

    scope: Scope
    branch: Branch
    declaration: Declaration
    intent_key: IntentKey
    digest: object  # the args as the journal has them
    args: bytes | None  # the digest as the graph has it
    frozen: bytes | None  # the args themselves; None where they are in the vault already
    at: str | None
    cost: float | None = None

    @classmethod
    def behind(cls, scope: Scope, call: Call) -> Self:
        """The request that a line of the journal was written for."""
        key, digest = scope.keys.intent_key_of(call), scope.keys.digests[call]
        return cls(scope, call.branch, call.declaration, key, digest, call.args, None, call.at)

    @property
    def args_name(self) -> bytes:
        """What the vault files its args under."""
        return as_json([self.intent_key, self.digest])

    def standing(self) -> SentCall | None:
        return self.scope.keys.standing(self.intent_key, self.args)

    def keep_args(self, *, now: bool = True) -> None:
        """Equal args can differ in form, so those of a call that stands are not replaced."""
        if self.frozen is not None:
            scope, name = self.scope, self.args_name
            stays = name in scope.values and scope.keys.standing(self.intent_key)
            scope.keep(name, scope.values[name] if stays else self.frozen, now=now)

    def kept_args(self) -> Any:
        try:
            return self.scope.kept(self.args_name)
        except Exception as error:
            if self.args_name not in self.scope.values:
                raise CallFailedError("its args are not in the vault") from None
            cause = f": {error}" if isinstance(error, UnnamedClassError) else ""
            raise CallFailedError(f"its args cannot be unpickled{cause}", error) from error

    def queue(self) -> None:
        """A crash aborts a unit in doubt, so its queue need not outlive one until the merge."""
        decided = not self.branch.in_doubt()
        self.keep_args(now=decided)
        self.scope.record(events.Defer(**self._fields()), sync=decided)

    def log_attempt(self, *, sync: bool = True, **fields: Any) -> Any:
        key, name = self.scope.keys.key(self.intent_key), self.scope.worker.fresh_id("e")
        line = events.Effect(key=key, id=name, **self._fields(), **fields)
        return self.scope.record(line, sync=sync)

    def _fields(self) -> dict[str, Any]:
        """What its `effect` and `defer` lines say. Only the first bears the cost."""
        fields = signature(self.branch) or {"scope": TRUNK}
        _, effect, intent = self.intent_key
        fields.update(effect=effect, intent=intent, args=self.digest, at=self.at, cost=self.cost)
        self.cost = None
        return fields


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
    step: Attempt | Undo
    first_try: bool = True  # if not, a refusal says nothing of how the line's own try ended


def deliver(call: CallRequest, *, insist: bool) -> Steps[Answer]:
    """See that the service has done it once. With `insist`, a refusal is tried again too."""
    while True:
        begin = partial(_begin, call)
        found = yield from _persist(call.scope, call.intent_key, call.args, begin, insist)
        if isinstance(found, Answer):
            return found
        yield from put_right(call.scope, found)


def put_right(scope: Scope, sent: SentCall) -> Steps[None]:
    """Learn how a call ended, if that is needed, and undo it if only lost branches hold it."""
    for begin in [_begin_undo] if sent.answers else [_begin_again, _begin_undo]:
        yield from _persist(scope, sent.intent_key, sent.opening.args, partial(begin, scope, sent))


def _persist(
    scope: Scope,
    intent_key: IntentKey,
    args: bytes | None,
    begin: Callable[[], Any],
    insist: bool = True,
) -> Steps[Any]:
    """Ask `begin` what there is to do, once no other call is in flight, and do it with retries."""
    worker, pause, tries_left = scope.worker, scope.worker.backoff, scope.worker.attempts

    def take_turn(flight: Flight) -> Any:
        sent = scope.keys.standing(intent_key, args)
        if sent and (other := sent.in_flight):
            return other.joined()
        if scope.pauses and (sleep := _pause(scope, intent_key)):
            return sleep
        if type(found := begin()) is _Outgoing:
            scope.keys.sent_calls[found.step].flight = flight.begun()
        return found

    while True:
        flight = Flight()
        try:
            while type(found := worker.atomically(take_turn, flight)) in _WAITS:
                yield found
            return (yield from _fly(scope, intent_key, found)) if flight.owner else found
        except CallFailedError as failure:
            tries_left -= 1
            if failure.final or not tries_left or (failure.refused and not insist):
                raise
        finally:
            if flight.owner:
                with worker.lock:
                    flight.end()
        yield Sleep(_with_jitter(pause))
        pause *= 2


def _begin(call: CallRequest) -> _Outgoing | Answer | SentCall:
    """The call to make, or the answer that there already is, or what must be undone first."""
    require_alive(call.branch)
    scope, (_, effect, intent), now = call.scope, call.intent_key, time.time()
    original = call
    if sent := call.standing():
        if sent.blocks(call.args):
            return sent
        require_same_args(sent.first, call.branch, call.args)
        if answer := sent.answers.get(intent):
            if answer.attempt.branch is not call.branch:  # which now holds the call too
                receipt, decided = answer.attempt.receipt, not call.branch.in_doubt()
                call.log_attempt(receipt=receipt, origin="answered by the guard", sync=decided)
            _result_of(scope, answer)  # while the vault still has it
            return answer
        _require_repeatable(scope, sent, sent.first, now)
        if sent.first.label == intent:
            # A service refuses a key with another body, even in args that we ignore.
            original = CallRequest.behind(scope, sent.first)
    spec = scope.worker.registry.spec(effect)
    if sent is None and _only_losers_queued(call):
        call.queue()  # or the journal would read as if a loser's queue had been flushed
    call.keep_args()
    args = original.kept_args()
    attempt = call.log_attempt(outcome="unknown", ts=now)
    return _Outgoing(spec, Request(effect, intent, attempt.key, args), attempt)


def _begin_again(scope: Scope, sent: SentCall) -> _Outgoing | None:
    """Send a call again under its key, to learn how it ended."""
    first = sent.first
    if sent.answers or not sent.stands:
        return None
    if sent.unwanted and (sent.ready_to_undo or not first.declaration.safely_undone):
        return None  # its undo needs no answer, or there is none and this could only do harm
    _require_repeatable(scope, sent, first, time.time())
    spec = scope.worker.registry.spec(sent.intent_key.effect)
    args = CallRequest.behind(scope, first).kept_args()
    # No new attempt is logged: its branch may be lost, and its name may mean another by now.
    log_outcome(scope, first, "unknown", origin=RESENT)
    request = Request(spec.name, str(first.label), str(first.key), args)
    return _Outgoing(spec, request, first, first_try=False)


def _begin_undo(scope: Scope, sent: SentCall) -> _Outgoing | None:
    first = sent.first
    if not (first.declaration.undo and sent.unwanted and sent.ready_to_undo):
        return None
    if sent.undos:
        _require_repeatable(scope, sent, next(iter(sent.undos)), time.time())
    spec = scope.worker.registry.spec(first.declaration.undo.name)
    answer = next(iter(sent.answers.values()), None)
    target = UndoTarget(
        sent.intent_key.effect, str(first.key), answer and _result_of(scope, answer)
    )
    args = CallRequest.behind(scope, first).kept_args()
    undo = log_undo(scope, sent, outcome="unknown")
    return _Outgoing(spec, Request(spec.name, str(first.label), undo.key, args, target), undo)


def _fly(scope: Scope, intent_key: IntentKey, outgoing: _Outgoing) -> Steps[Answer | None]:
    """Run the user's function, and log how it ended."""
    atomically, spec, step = scope.worker.atomically, outgoing.spec, outgoing.step
    irreversible = spec.effect_class == events.EffectClass.IRREVERSIBLE

    def land(result: Any) -> Answer | None:
        if isinstance(step, Undo):
            return atomically(log_outcome, scope, step, "ok")
        return atomically(log_answer, scope, step, result, _receipt_of(spec, result))

    try:
        result = yield Invoke(spec.send, outgoing.request, land)
    except NotStarted:
        if irreversible:  # or a person would have to ask the service
            atomically(log_outcome, scope, step, "failed")
        raise
    except Exception as error:
        if (pause := _retry_after(error) or _retry_after(error.__cause__)) > 0:
            scope.pauses[intent_key] = time.monotonic() + pause, error
        refused = isinstance(error, (NotAppliedError, spec.failed_on))
        if refused and outgoing.first_try:
            atomically(log_outcome, scope, step, "failed")
        if isinstance(error, NeedsAwaitError | ResultForgottenError):
            raise CallFailedError(str(error), error, refused=refused) from error
        # Only the type is named: an error's text may quote a URL, a header or the args.
        reason = f"{spec.name} raised {type(error).__name__}"
        if irreversible and not refused:
            raise CallFailedError(f"{reason}, and {_ONE_SHOT}", error) from error
        raise CallFailedError(reason, error, refused=refused, final=False) from error
    return land(result)


def log_undo(scope: Scope, sent: SentCall, **fields: Any) -> Any:
    # In the unit's name: the loser's own may since have passed to a branch that is kept.
    of, name = str(sent.first.id), scope.worker.fresh_id("c")
    unit = scope.name if scope.top else None
    return scope.record(events.Compensate(unit=unit, of=of, key=sent.undo_key, id=name, **fields))


def log_outcome(scope: Scope, step: Attempt | Undo, outcome: events.Outcome, **fields: Any) -> None:
    """An `ok` need not wait for the disk if the service would say it again after a power cut."""
    declared = _declaration_of(step)
    remembered = declared.keyed and (
        declared.key_ttl is None or declared.key_ttl >= DEFAULT_KEY_TTL
    )
    line = events.Result(of=str(step.id), outcome=outcome, **fields)
    scope.record(line, sync=not (outcome == "ok" and remembered))


def log_answer(scope: Scope, attempt: Attempt, result: Any, receipt: str | None = None) -> Answer:
    keys, name = scope.keys, str(attempt.id)
    if attempt.speculative:  # its undo may need the result, after a crash
        try:
            scope.keep(name.encode(), freeze(result, "it"))
        except (TypeError, ValueError) as error:
            logger.warning("the result of %s is not kept: %s", what(attempt), error)
    # The receipt is how the journal shows that a later attempt was given this same answer.
    if not receipt or keys.had_receipt(keys.intent_key_of(attempt), receipt):
        receipt = f"{receipt or 'guard'}:{name}"
    log_outcome(scope, attempt, "ok", receipt=receipt)
    answer = keys.sent_calls[attempt].answers[attempt.label]
    answer.result = result
    return answer


def require_same_args(earlier: Call, branch: Branch, args: bytes | None) -> None:
    if earlier.args == args:
        return
    if clash := collision(earlier, replace(earlier, args=args)):  # type: ignore[arg-type]
        verb = "sent" if isinstance(earlier, Attempt) else "queued"
        raise SpeculationInvariantError(
            f"{who(branch, earlier.branch)} wants {what(earlier)}, which "
            f"{who(earlier.branch, branch)} has {verb} {clash[0]}. One intent is one request: give "
            "different requests different intents, defer rival ones so that only the winner's is "
            "sent, or list harmless differences in ignore_args"
        )


def _require_repeatable(scope: Scope, sent: SentCall, first: Attempt | Undo, now: float) -> None:
    """Both what was declared at the first try and what is declared now must allow it."""
    then = _declaration_of(first)
    for declaration in then, scope.worker.registry.declaration(then.name):
        if declaration.irreversible:
            raise CallFailedError(f"its outcome is unknown, and {_ONE_SHOT}")
        fenced = isinstance(first, Undo) and declaration.fenced  # it does no harm twice
        ttl = None if declaration.keyless or fenced else declaration.key_ttl
        if ttl is not None and (events.elapsed(first.ts, now) or 0) >= ttl * _TTL_SHARE:
            reason = f"the key of {then.name} has expired with its outcome unknown"
            raise CallFailedError(f"{reason}, so it is not repeated: ask the service")
    if (held := events.elapsed(sent.held_since, now)) is not None and held < _HOLD:
        raise CallFailedError("it is not repeated while a person is asking the service about it")


def _declaration_of(step: Attempt | Undo) -> Declaration:
    declaration = step.declaration if isinstance(step, Attempt) else step.attempt.declaration.undo
    assert declaration is not None
    return declaration


def _only_losers_queued(call: CallRequest) -> bool:
    keys = call.scope.keys
    if call.branch.in_doubt() or keys.queued(call.intent_key):
        return False
    return any(each.args == call.args for each in keys.queues.get(call.intent_key, {}).values())


def _result_of(scope: Scope, answer: Answer) -> Any:
    """The very object that `send` returned or, after a restart, the vault's copy of it."""
    if answer.result is FORGOTTEN:
        with suppress(Exception):  # none was kept, or its class is not named
            answer.result = scope.kept(str(answer.attempt.id).encode())
    return answer.result


def _receipt_of(spec: EffectSpec, result: Any) -> str | None:
    try:
        receipt = spec.receipt(result) if spec.receipt else None
    except Exception as error:  # the call happened all the same, and that must be recorded
        logger.warning("the receipt function of %s raised %s", spec.name, type(error).__name__)
        return None
    return None if receipt is None else encodable(str(receipt))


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


def _pause(scope: Scope, intent_key: IntentKey) -> Sleep | None:
    """What is left of the wait that a service asked for."""
    until, error = scope.pauses.get(intent_key, (0, None))
    if (left := until - time.monotonic()) > _MAX_PAUSE:
        raise CallFailedError(f"the service asked for no try in the next {left:,.0f} s", error)
    return Sleep(_with_jitter(left)) if left > 0 else None


def _with_jitter(seconds: float) -> float:
    """A little longer, so that workers that failed together do not all try again together."""
    return seconds * _jitter(1, 1.25)
