"""Which idempotency key each intent of a scope is under, and what was sent under it.

The graph works out applications only when it is closed, which is too slow to do for each call.
The guard chose every key itself, so it can keep the same facts up to date line by line.
"""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from specaudit.graph.declarations import Declaration
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Attempt, Branch, Call, Deferral, Undo
from specaudit.guard.effects import FORGOTTEN
from specaudit.guard.values import key_of


class IntentKey(NamedTuple):
    """What identifies an intent. The idempotency key is a hash of this and a counter."""

    scope: str | tuple[str, str]
    effect: str
    intent: str


class Answer(Struct, eq=False):
    """What the service said to an intent."""

    attempt: Attempt
    receipt: str | None
    result: Any = FORGOTTEN


class SentCall(Struct, eq=False):
    """The attempts that the service takes for one request, and the undos sent after them."""

    intent_key: IntentKey
    opening: Attempt
    attempts: dict[str, Attempt] = {}  # that did not fail, by id
    undos: dict[str, Undo] = {}  # the same
    answers: dict[str, Answer] = {}  # keyless intents share one call
    undone: bool = False
    undos_refused: int = 0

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
    def undo_key(self) -> str:
        """An undo keeps its key while its outcome is unknown, and gets a new one once refused."""
        for undo in self.undos.values():
            return str(undo.key)
        refusals = [self.undos_refused] if self.undos_refused else []
        return key_of("undo", self.opening.key, *refusals)

    @property
    def ready_to_undo(self) -> bool:
        """Whether it is known to have happened, or has an undo that is safe even if it has not."""
        undo = self.opening.declaration.undo
        return bool(self.answers) or (undo is not None and undo.fenced)


class Keys:
    """For each intent of a scope: the calls sent for it, one per key, and who has queued it."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._generations: dict[IntentKey, list[SentCall]] = {}
        self._by_args: dict[object, SentCall] = {}
        self._by_id: dict[str, SentCall] = {}
        self.queued: dict[IntentKey, dict[Branch, Deferral]] = {}

    def intent_key(self, branch: Branch, declaration: Declaration, intent: str) -> IntentKey:
        if declaration.once_per == "branch" and branch.unit is not None:
            return IntentKey((branch.unit.name, branch.name), declaration.name, intent)
        return IntentKey(self._scope, declaration.name, intent)

    def intent_key_of(self, call: Call) -> IntentKey:
        return self.intent_key(call.branch, call.declaration, str(call.label))

    def sent_call_of(self, attempt: Attempt) -> SentCall:
        return self._by_id[str(attempt.id)]

    def had_receipt(self, intent_key: IntentKey, receipt: str) -> bool:
        """Whether the service gave it for a call of this intent before the latest."""
        earlier = self._generations[intent_key][:-1]
        return any(each.receipt == receipt for sent in earlier for each in sent.answers.values())

    def standing(self, intent_key: IntentKey, args: bytes | None = None) -> SentCall | None:
        """What a call of this intent would join."""
        if (sent := self._generations.get(intent_key)) and sent[-1].stands:
            return sent[-1]
        if not self._by_args:
            return None
        keyless = self._by_args.get((intent_key.scope, intent_key.effect, args))
        return keyless if keyless and keyless.stands else None

    def key(self, intent_key: IntentKey) -> str:
        """A call keeps its key for as long as it stands, or may.

        After an undo or a refusal it gets a new one, since a service that saves its answers,
        errors included, would only replay the old answer.
        """
        sent = self._generations.get(intent_key, [])
        retry = bool(sent) and sent[-1].stands
        if retry and sent[-1].opening.declaration.keyed:  # keyless intents may share an opening
            return str(sent[-1].opening.key)
        return key_of(*intent_key, len(sent) - retry)

    def kept_deferrals(
        self, intent_key: IntentKey, among: Iterable[Branch] | None = None
    ) -> list[Deferral]:
        if not (queue := self.queued.get(intent_key)):
            return []
        holders = queue if among is None else among
        return [queue[holder] for holder in holders if holder in queue and not is_lost_now(holder)]

    def add_deferral(self, deferral: Deferral) -> None:
        self.queued.setdefault(self.intent_key_of(deferral), {})[deferral.branch] = deferral

    def add_attempt(self, attempt: Attempt) -> None:
        intent_key = self.intent_key_of(attempt)
        sent = self._generations.setdefault(intent_key, [])
        sent_call = self.standing(intent_key, attempt.args)
        if sent_call is None:
            retry = sent and sent[-1].opening.key == attempt.key and not sent[-1].undone
            sent_call = sent[-1] if retry else SentCall(intent_key, attempt)
        if not sent or sent[-1] is not sent_call:
            sent.append(sent_call)
        if attempt.declaration.keyless:
            self._by_args[intent_key.scope, intent_key.effect, attempt.args] = sent_call
        self._by_id[str(attempt.id)] = sent_call
        self.update(attempt)

    def update(self, sent: Attempt | Undo) -> None:
        """Take note of a line's latest outcome."""
        name = str(sent.id)
        if isinstance(sent, Undo):
            sent_call = self.sent_call_of(sent.attempt)
            sent_call.undos[name] = sent
            sent_call.undone |= sent.outcome == "ok"
            if sent.outcome == "failed":
                del sent_call.undos[name]
                sent_call.undos_refused += 1
            return
        sent_call = self._by_id[name]
        sent_call.attempts[name] = sent
        if sent.outcome == "failed":
            del sent_call.attempts[name]
        elif sent.outcome == "ok" and sent.label not in sent_call.answers:
            sent_call.answers[str(sent.label)] = Answer(sent, sent.receipt)
