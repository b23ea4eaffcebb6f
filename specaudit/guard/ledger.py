"""Which key each intent of a scope is under, kept up line by line.

The graph works out applications only when it is closed, which takes time in its size. A call
cannot wait for that, and need not: the guard chose every key, so it knows what joins what.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from specaudit.graph.declarations import Declaration
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Attempt, Branch, Call, Deferral, Undo
from specaudit.guard.effects import FORGOTTEN
from specaudit.guard.values import key_of


class Slot(NamedTuple):
    """An intent, by name."""

    scope: str | tuple[str, str]
    effect: str
    intent: str


class Answer(Struct, eq=False):
    """What the service said to an intent."""

    attempt: Attempt
    receipt: str | None
    result: Any = FORGOTTEN


class Dispatch(Struct, eq=False):
    """The attempts that the service takes for one request, and the undos sent after them."""

    slot: Slot
    opening: Attempt
    attempts: dict[str, Attempt] = {}  # that did not fail, by id
    undos: dict[str, Undo] = {}  # the same
    answers: dict[str, Answer] = {}  # keyless intents share a dispatch
    undone: bool = False

    @property
    def stands(self) -> bool:
        """Whether it has happened or may have, and is not known to be undone."""
        return bool(self.attempts) and not self.undone

    @property
    def first(self) -> Attempt:
        return next(iter(self.attempts.values()), self.opening)

    @property
    def unwanted(self) -> bool:
        return self.stands and all(is_lost_now(each.branch) for each in self.attempts.values())

    @property
    def ready_to_undo(self) -> bool:
        """Whether it is known to have happened, or has an undo that is safe even if it has not."""
        undo = self.opening.declaration.undo
        return bool(self.answers) or (undo is not None and undo.fenced)


class Ledger:
    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._generations: dict[Slot, list[Dispatch]] = {}
        self._by_args: dict[object, Dispatch] = {}
        self._by_id: dict[str, Dispatch] = {}
        self.queued: dict[Slot, dict[Branch, Deferral]] = {}

    def slot(self, branch: Branch, declaration: Declaration, intent: str) -> Slot:
        if declaration.once_per == "branch" and branch.unit is not None:
            return Slot((branch.unit.name, branch.name), declaration.name, intent)
        return Slot(self._scope, declaration.name, intent)

    def slot_of(self, call: Call) -> Slot:
        return self.slot(call.branch, call.declaration, str(call.label))

    def dispatch_of(self, attempt: Attempt) -> Dispatch:
        return self._by_id[str(attempt.id)]

    def had_receipt(self, slot: Slot, receipt: str) -> bool:
        """Whether the service gave it for a call of this intent before the latest."""
        earlier = self._generations[slot][:-1]
        return any(each.receipt == receipt for sent in earlier for each in sent.answers.values())

    def standing(self, slot: Slot, args: bytes | None = None) -> Dispatch | None:
        """What a call of this intent would join."""
        if (sent := self._generations.get(slot)) and sent[-1].stands:
            return sent[-1]
        keyless = self._by_args.get((slot.scope, slot.effect, args))
        return keyless if keyless and keyless.stands else None

    def key(self, slot: Slot, args: bytes | None = None) -> str:
        """A retry keeps its key. After an undo the service would only replay the dead answer."""
        sent = self._generations.get(slot, [])
        retry = bool(sent) and not sent[-1].undone
        if retry and not sent[-1].attempts:  # it was refused, so other args may have a new key
            retry = args in (None, sent[-1].opening.args)
        if retry and sent[-1].opening.declaration.keyed:  # keyless intents may share an opening
            return str(sent[-1].opening.key)
        return key_of(*slot, len(sent) - retry)

    def kept_deferrals(self, slot: Slot, among: Iterable[Branch] | None = None) -> list[Deferral]:
        if not (queue := self.queued.get(slot)):
            return []
        holders = queue if among is None else among
        return [queue[holder] for holder in holders if holder in queue and not is_lost_now(holder)]

    def add_deferral(self, deferral: Deferral) -> None:
        self.queued.setdefault(self.slot_of(deferral), {})[deferral.branch] = deferral

    def add_attempt(self, attempt: Attempt) -> None:
        slot = self.slot_of(attempt)
        sent = self._generations.setdefault(slot, [])
        dispatch = self.standing(slot, attempt.args)
        if dispatch is None:
            retry = sent and sent[-1].opening.key == attempt.key and not sent[-1].undone
            dispatch = sent[-1] if retry else Dispatch(slot, attempt)
        if not sent or sent[-1] is not dispatch:
            sent.append(dispatch)
        if attempt.declaration.keyless:
            self._by_args[slot.scope, slot.effect, attempt.args] = dispatch
        self._by_id[str(attempt.id)] = dispatch
        self.update(attempt)

    def update(self, sent: Attempt | Undo) -> None:
        """Take note of a line's latest outcome."""
        name = str(sent.id)
        if isinstance(sent, Undo):
            dispatch = self.dispatch_of(sent.attempt)
            dispatch.undos[name] = sent
            dispatch.undone |= sent.outcome == "ok"
            if sent.outcome == "failed":
                del dispatch.undos[name]
            return
        dispatch = self._by_id[name]
        dispatch.attempts[name] = sent
        if sent.outcome == "failed":
            del dispatch.attempts[name]
        elif sent.outcome == "ok" and sent.label not in dispatch.answers:
            dispatch.answers[str(sent.label)] = Answer(sent, sent.receipt)
