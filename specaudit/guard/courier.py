"""Making calls: written ahead, one at a time for each intent, and repeated only where safe."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from specaudit.graph.declarations import Declaration
from specaudit.graph.describe import what, who
from specaudit.graph.model import Attempt, Branch, Call, Undo
from specaudit.guard.books import Books
from specaudit.guard.clerk import Clerk, Order, receipt_of, result_of
from specaudit.guard.effects import EffectSpec, Request, Sent
from specaudit.guard.errors import NotAppliedError, SpeculationInvariantError
from specaudit.guard.ledger import Answer, Dispatch, Slot
from specaudit.guard.lineage import require_alive
from specaudit.guard.scope import Claim, Scope, payload_name
from specaudit.guard.steps import (
    Invoke,
    NeedsAwaitError,
    Sleep,
    Steps,
    Wait,
    pending_future,
    whereabouts,
)
from specaudit.guard.values import thaw
from specaudit.journal import events
from specaudit.rules.key_scope import collision

_ONE_SHOT = "an irreversible call is never repeated: ask the service"
_TTL_SHARE = 0.9  # of a key's life in which it is trusted: a request takes time to arrive


class MissError(Exception):
    """A call did not end ok."""

    def __init__(
        self, reason: str, error: Exception | None = None, *, refused: bool = False, final: bool
    ) -> None:
        super().__init__(reason)
        self.error = error
        self.refused = refused  # the service certainly did nothing
        self.final = final  # trying again is unsafe, or pointless


class _Flight(Struct):
    """A call whose line is in the journal."""

    spec: EffectSpec
    request: Request
    line: Attempt | Undo
    first_try: bool = True  # if not, a refusal says nothing of how the line's own try ended


class Courier:
    def __init__(self, books: Books, clerk: Clerk, attempts: int, backoff: float) -> None:
        self._books = books
        self._clerk = clerk
        self._attempts = attempts
        self._backoff = backoff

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
        if not dispatch.ready_to_undo:
            yield from self.settle(scope, dispatch)
        begin = partial(self._begin_undo, scope, dispatch)
        yield from self._persist(scope, _subject_of(dispatch), begin, True)

    def wait_for(self, scope: Scope, dispatch: Dispatch) -> Steps[None]:
        """Let a call that is in flight end."""
        yield from self._claimed(scope, _subject_of(dispatch), lambda: None)

    def _persist(
        self, scope: Scope, subject: object, begin: Callable[[], Any], insist: bool
    ) -> Steps[Any]:
        pause = self._backoff
        for _ in range(self._attempts - 1):
            try:
                return (yield from self._claimed(scope, subject, begin))
            except MissError as miss:
                if miss.final or (miss.refused and not insist):
                    raise
            yield Sleep(pause)
            pause *= 2
        return (yield from self._claimed(scope, subject, begin))

    def _claimed(self, scope: Scope, subject: object, begin: Callable[[], Any]) -> Steps[Any]:
        """Ask `begin` what there is to do, once no other call is in flight, and do it."""
        books, claim = self._books, Claim()
        try:
            while type(found := books.atomically(_take, scope, subject, claim, begin)) is Wait:
                yield found
            return (yield from self._fly(scope, found)) if type(found) is _Flight else found
        finally:
            if claim.owner is not None:
                with books.lock:
                    scope.claims.pop(subject, None)
                if claim.released is not None:
                    claim.released.set_result(None)

    def _fly(self, scope: Scope, flight: _Flight) -> Steps[Answer | None]:
        spec, line = flight.spec, flight.line
        land = partial(self._land, scope, spec, line)
        try:
            result = yield Invoke(spec.send, flight.request, land)
        except Exception as error:
            refused = isinstance(error, (NotAppliedError, spec.failed_on))
            if refused and flight.first_try:
                self._books.atomically(self._clerk.failed, scope, line)
            # Only the type is named: an error's text may quote a URL, a header or the args.
            reason = f"{spec.name} raised {type(error).__name__}"
            if isinstance(error, NeedsAwaitError):
                raise MissError(str(error), error, refused=True, final=True) from error
            if refused or spec.effect_class != events.EffectClass.IRREVERSIBLE:
                raise MissError(reason, error, refused=refused, final=False) from error
            raise MissError(f"{reason}, and {_ONE_SHOT}", error, final=True) from error
        return land(result)

    def _land(
        self, scope: Scope, spec: EffectSpec, line: Attempt | Undo, result: Any
    ) -> Answer | None:
        if isinstance(line, Undo):
            self._books.atomically(self._clerk.undone, scope, line)
            return None
        receipt = receipt_of(spec, result)
        return self._books.atomically(self._clerk.answered, scope, line, result, receipt)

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
                    self._clerk.share(order, answer)
                result_of(scope, answer)  # while the vault still has it
                return answer
            self._require_repeatable(first.declaration, first, now)
        spec = self._books.registry.spec(slot.effect)
        if dispatch is None and _only_losers_queued(order):
            self._clerk.queue(order)  # or the journal would read as if a loser's queue were flushed
        self._clerk.keep_args(order)
        args = _args(scope, slot, order.digest)
        attempt = self._clerk.announce(order, ts=now)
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

    def _begin_again(self, scope: Scope, dispatch: Dispatch) -> _Flight | None:
        if dispatch.answers or not dispatch.stands:
            return None
        first = dispatch.first
        self._require_repeatable(first.declaration, first, time.time())
        spec = self._books.registry.spec(dispatch.slot.effect)
        args = _args(scope, scope.ledger.slot_of(first), scope.args_of[first])
        # No new attempt is logged: its branch may be lost, and its name may mean another by now.
        note = f"sending {first.id} again under its key, to learn how it ended"
        self._books.record(scope, events.Note(unit=scope.unit, text=note), sync=False)
        request = Request(spec.name, str(first.label), str(first.key), args)
        return _Flight(spec, request, first, first_try=False)

    def _begin_undo(self, scope: Scope, dispatch: Dispatch) -> _Flight | None:
        if not dispatch.unwanted or not dispatch.ready_to_undo:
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
        undo = self._clerk.announce_undo(scope, dispatch, outcome="unknown")
        return _Flight(spec, Request(spec.name, str(first.label), str(undo.key), args, sent), undo)


def _take(scope: Scope, subject: object, claim: Claim, begin: Callable[[], Any]) -> Any:
    """A call in flight to wait for, or else what `begin` finds. Only a new call is claimed."""
    if holder := scope.claims.get(subject):
        holder.released = holder.released or pending_future()
        return Wait(holder.released, holder.owner)
    if type(found := begin()) is _Flight:
        claim.owner = whereabouts()
        scope.claims[subject] = claim
    return found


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


def _subject(slot: Slot, declaration: Declaration, args: bytes | None) -> object:
    """What the service goes by, to tell one request from another."""
    return (slot.scope, slot.effect, args) if declaration.keyless else slot


def _subject_of(dispatch: Dispatch) -> object:
    return _subject(dispatch.slot, dispatch.opening.declaration, dispatch.opening.args)
