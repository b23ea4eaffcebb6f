"""Making calls: written ahead, one at a time for each intent, and repeated only where safe."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

from msgspec.structs import replace

from specaudit.graph.declarations import Declaration
from specaudit.graph.model import Attempt, Branch, Call, Undo
from specaudit.guard.books import Books
from specaudit.guard.effects import FORGOTTEN, EffectSpec, Request, Sent
from specaudit.guard.errors import NotAppliedError, SpeculationInvariantError
from specaudit.guard.ledger import Answer, Dispatch, Slot
from specaudit.guard.lineage import require_alive, signature
from specaudit.guard.scope import TRUNK, Claim, Scope, payload_name
from specaudit.guard.steps import (
    Invoke,
    NeedsAwaitError,
    Sleep,
    Steps,
    Wait,
    pending_future,
    whereabouts,
)
from specaudit.guard.values import freeze, thaw
from specaudit.journal import events
from specaudit.rules.key_scope import collision
from specaudit.rules.phrases import what, who

logger = logging.getLogger(__name__)
_ONE_SHOT = "an irreversible call is never repeated: ask the service"
_TTL_SHARE = 0.9  # of a key's life in which it is trusted: a request takes time to arrive


@dataclass(slots=True)
class Order:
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
        return signature(self.branch) | {
            "effect": self.slot.effect,
            "intent": self.slot.intent,
            "args": self.digest,
            "scope": None if self.branch.unit else TRUNK,
            "at": self.at,
            "cost": cost,
        }


class MissError(Exception):
    """A call did not end ok."""

    def __init__(
        self, reason: str, error: Exception | None = None, *, refused: bool = False, final: bool
    ) -> None:
        super().__init__(reason)
        self.error = error
        self.refused = refused  # the service certainly did nothing
        self.final = final  # trying again is unsafe, or pointless


class _Flight(NamedTuple):
    """A call whose line is in the journal."""

    spec: EffectSpec
    request: Request
    line: Attempt | Undo
    first_try: bool = True  # if not, a refusal says nothing of how the line's own try ended


class Courier:
    def __init__(self, books: Books, attempts: int, backoff: float) -> None:
        self._books = books
        self._pauses = [backoff * 2**retry for retry in range(attempts - 1)]

    def deliver(self, order: Order, *, insist: bool) -> Steps[Answer]:
        """See that the service has done it once. With `insist`, a refusal is tried again too."""
        scope = order.scope
        subject = _subject(order.slot, order.declaration, order.args)
        while True:
            found = yield from self._persist(scope, subject, partial(self._begin, order), insist)
            if isinstance(found, Answer):
                return found
            yield from self.undo(scope, found)

    def settle(self, scope: Scope, dispatch: Dispatch) -> Steps[None]:
        """Learn how a call ended, by making it again under its key."""
        begin = partial(self._begin_again, scope, dispatch)
        yield from self._persist(scope, _subject_of(dispatch), begin, True)

    def undo(self, scope: Scope, dispatch: Dispatch) -> Steps[None]:
        if not is_fenced(dispatch):
            yield from self.settle(scope, dispatch)
        begin = partial(self._begin_undo, scope, dispatch)
        yield from self._persist(scope, _subject_of(dispatch), begin, True)

    def wait_for(self, scope: Scope, dispatch: Dispatch) -> Steps[None]:
        """Let a call that is in flight end."""
        yield from self._claimed(scope, _subject_of(dispatch), lambda: None)

    def queue(self, order: Order) -> None:
        self._keep_args(order)
        self._books.record(order.scope, events.Defer(**order.fields()))

    def announce(self, order: Order, **fields: Any) -> Attempt:
        """Write the line of an attempt."""
        books, scope = self._books, order.scope
        key = scope.ledger.key(order.slot, order.args)
        line = events.Effect(key=key, id=books.fresh_id("e"), **order.fields(), **fields)
        attempt = books.record(scope, line)
        assert isinstance(attempt, Attempt)
        return attempt

    def announce_undo(self, scope: Scope, dispatch: Dispatch, **fields: Any) -> Undo:
        # In the unit's name: the loser's own may since have passed to a branch that is kept.
        of, name = str(dispatch.first.id), self._books.fresh_id("c")
        line = events.Compensate(unit=scope.unit, of=of, key=dispatch.undo_key, id=name, **fields)
        undo = self._books.record(scope, line)
        assert isinstance(undo, Undo)
        return undo

    def failed(self, scope: Scope, line: Attempt | Undo) -> None:
        self._books.record(scope, events.Result(of=str(line.id), outcome="failed"))

    def succeeded(
        self, scope: Scope, line: Attempt | Undo, result: Any, receipt: str | None = None
    ) -> Answer | None:
        books, name = self._books, str(line.id)
        if isinstance(line, Undo):
            books.record(scope, events.Result(of=name, outcome="ok"))
            return None
        if line.speculative:  # its undo may need the result, after a crash
            try:
                books.keep(scope, name.encode(), freeze(result, "it"))
            except TypeError as error:
                logger.warning("the result of %s is not kept: %s", what(line), error)
        ledger = scope.ledger
        earlier = ledger.generations(ledger.slot_of(line))[:-1]
        # The receipt is how the journal shows that a later attempt was given this same answer.
        if not receipt or any(a.receipt == receipt for d in earlier for a in d.answers.values()):
            receipt = f"{receipt or 'guard'}:{name}"
        books.record(scope, events.Result(of=name, outcome="ok", receipt=receipt))
        answer = ledger.dispatch_of(line).answers[str(line.label)]
        answer.result = result
        return answer

    def _persist(
        self, scope: Scope, subject: object, begin: Callable[[], Any], insist: bool
    ) -> Steps[Any]:
        for pause in self._pauses:
            try:
                return (yield from self._claimed(scope, subject, begin))
            except MissError as miss:
                if miss.final or (miss.refused and not insist):
                    raise
            yield Sleep(pause)
        return (yield from self._claimed(scope, subject, begin))

    def _claimed(self, scope: Scope, subject: object, begin: Callable[[], Any]) -> Steps[Any]:
        """Ask `begin` what there is to do, once no other call is in flight, and do it."""
        books, claim = self._books, Claim(whereabouts())
        try:
            while wait := self._take(scope, subject, claim):
                yield wait
            found = books.atomically(begin)
            return (yield from self._fly(scope, found)) if isinstance(found, _Flight) else found
        finally:
            with books.lock:
                if scope.claims.get(subject) is claim:
                    del scope.claims[subject]
            if claim.released is not None:
                claim.released.set_result(None)

    def _take(self, scope: Scope, subject: object, claim: Claim) -> Wait | None:
        with self._books.lock:
            holder = scope.claims.setdefault(subject, claim)
            if holder is claim:
                return None
            holder.released = holder.released or pending_future()
            return Wait(holder.released, holder.owner)

    def _fly(self, scope: Scope, flight: _Flight) -> Steps[Answer | None]:
        spec, request, line, first_try = flight

        def land(result: Any) -> Answer | None:
            receipt = _receipt(spec, result) if isinstance(line, Attempt) else None
            return self._books.atomically(self.succeeded, scope, line, result, receipt)

        try:
            result = yield Invoke(spec.send, request, land)
        except Exception as error:
            refused = isinstance(error, (NotAppliedError, spec.failed_on))
            if refused and first_try:
                self._books.atomically(self.failed, scope, line)
            # Only the type is named: an error's text may quote a URL, a header or the args.
            reason = f"{spec.name} raised {type(error).__name__}"
            if isinstance(error, NeedsAwaitError):
                raise MissError(str(error), error, refused=True, final=True) from error
            if refused or spec.effect_class != events.EffectClass.IRREVERSIBLE:
                raise MissError(reason, error, refused=refused, final=False) from error
            raise MissError(f"{reason}, and {_ONE_SHOT}", error, final=True) from error
        return land(result)

    def _begin(self, order: Order) -> _Flight | Answer | Dispatch:
        """The call to make, or the answer that there already is, or what must be undone first."""
        require_alive(order.branch)
        scope, slot, now = order.scope, order.slot, time.time()
        if dispatch := scope.ledger.standing(slot, order.args):
            first = dispatch.first
            differs = first.args != order.args
            if dispatch.undos or (
                differs and first.declaration.safely_undone and dispatch.unwanted
            ):
                return dispatch
            require_same_args(first, order.branch, order.args)
            if answer := dispatch.answers.get(slot.intent):
                if answer.attempt.branch is not order.branch:
                    self.announce(order, receipt=answer.receipt, origin="answered by the guard")
                result_of(scope, answer)  # while the vault still has it
                return answer
            self._require_repeatable(first.declaration, first, now)
        spec = self._books.registry.spec(slot.effect)
        if dispatch is None and _only_losers_queued(order):
            self.queue(order)  # or the journal would read as if a loser's queue were flushed
        self._keep_args(order)
        args = _args(scope, slot, order.digest)
        attempt = self.announce(order, outcome="unknown", ts=now)
        return _Flight(spec, Request(slot.effect, slot.intent, str(attempt.key), args), attempt)

    def _require_repeatable(self, then: Declaration, first: Attempt | Undo, now: float) -> None:
        """Both what was declared at the first try and what is declared now must allow it."""
        for declaration in then, self._books.registry.declaration(then.name):
            if not (declaration.keyed or declaration.keyless):
                raise MissError(f"its outcome is unknown, and {_ONE_SHOT}", final=True)
            ttl = None if declaration.keyless else declaration.key_ttl
            if ttl is not None and (events.elapsed(first.ts, now) or 0) >= ttl * _TTL_SHARE:
                reason = f"the key of {then.name} has expired with its outcome unknown"
                raise MissError(f"{reason}, so it is not repeated: ask the service", final=True)

    def _keep_args(self, order: Order) -> None:
        if order.frozen is not None:
            self._books.keep(order.scope, payload_name(order.slot, order.digest), order.frozen)

    def _begin_again(self, scope: Scope, dispatch: Dispatch) -> _Flight | None:
        if dispatch.answers or not dispatch.stands:
            return None
        first = dispatch.first
        self._require_repeatable(first.declaration, first, time.time())
        spec = self._books.registry.spec(dispatch.slot.effect)
        args = _args(scope, scope.ledger.slot_of(first), scope.args_of[first])
        # No new attempt is logged: its branch may be lost, and its name may mean another by now.
        note = f"sending {first.id} again under its key, to learn how it ended"
        self._books.record(scope, events.Note(unit=scope.unit, text=note))
        request = Request(spec.name, str(first.label), str(first.key), args)
        return _Flight(spec, request, first, first_try=False)

    def _begin_undo(self, scope: Scope, dispatch: Dispatch) -> _Flight | None:
        if not dispatch.unwanted or not (dispatch.answers or is_fenced(dispatch)):
            return None
        first = dispatch.first
        compensator = first.declaration.undo
        if compensator is None:
            raise MissError("it has no undo", final=True)
        if dispatch.undos:
            self._require_repeatable(compensator, next(iter(dispatch.undos.values())), time.time())
        spec = self._books.registry.spec(compensator.name)
        answer = next(iter(dispatch.answers.values()), None)
        sent = Sent(dispatch.slot.effect, str(first.key), answer and result_of(scope, answer))
        args = _args(scope, scope.ledger.slot_of(first), scope.args_of[first])
        request = Request(spec.name, str(first.label), dispatch.undo_key, args, sent)
        return _Flight(spec, request, self.announce_undo(scope, dispatch, outcome="unknown"))


def is_fenced(dispatch: Dispatch) -> bool:
    undo = dispatch.opening.declaration.undo
    return undo is not None and undo.fenced


def result_of(scope: Scope, answer: Answer) -> Any:
    """The very object that `send` returned or, after a restart, the vault's copy of it."""
    if answer.result is FORGOTTEN:
        with suppress(Exception):  # none was kept, or its class is gone
            answer.result = thaw(scope.payloads[str(answer.attempt.id).encode()])
    return answer.result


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


def _only_losers_queued(order: Order) -> bool:
    ledger = order.scope.ledger
    if order.frozen is None or order.branch.in_doubt() or ledger.kept_deferrals(order.slot):
        return False
    return any(each.args == order.args for each in ledger.queued.get(order.slot, {}).values())


def _args(scope: Scope, slot: Slot, digest: object) -> Any:
    try:
        return thaw(scope.payloads[payload_name(slot, digest)])
    except KeyError:
        raise MissError("its args are not in the vault beside the journal", final=True) from None
    except Exception as error:
        raise MissError("its args can no longer be unpickled", error, final=True) from error


def _receipt(spec: EffectSpec, result: Any) -> str | None:
    if spec.receipt is None:
        return None
    try:
        receipt = spec.receipt(result)
    except Exception as error:  # the call happened all the same, and that must be recorded
        logger.warning("the receipt function of %s raised %s", spec.name, type(error).__name__)
        return None
    return None if receipt is None else str(receipt).encode(errors="replace").decode()


def _subject(slot: Slot, declaration: Declaration, args: bytes | None) -> object:
    """What the service goes by, to tell one request from another."""
    return (slot.scope, slot.effect, args) if declaration.keyless else slot


def _subject_of(dispatch: Dispatch) -> object:
    return _subject(dispatch.slot, dispatch.opening.declaration, dispatch.opening.args)
