"""The calls of one scope: the key that each intent is under, what was sent, and what is owed.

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
from specaudit.guard.steps import Flight
from specaudit.guard.values import key_of
from specaudit.journal import events

# The `origin` of a `result` line which says that an outcome is still unknown.
RESENT = "sent again under its key"
HELD = "held back while a person asks the service"


class IntentKey(NamedTuple):
    """What identifies an intent. The idempotency key is a hash of this and a counter."""

    scope: str | tuple[str, str]
    effect: str
    intent: str

    def __str__(self) -> str:
        return f"{self.effect} ({self.intent})"


class Answer(Struct, eq=False):
    """What the service said to an intent."""

    attempt: Attempt
    result: Any = FORGOTTEN


class SentCall(Struct, eq=False):
    """The attempts that the service takes for one request, and the undos sent after them."""

    intent_key: IntentKey
    opening: Attempt
    attempts: dict[Attempt, None] = {}  # that did not fail, in order
    undos: dict[Undo, None] = {}  # the same
    answers: dict[str | None, Answer] = {}  # by intent, since keyless intents share one call
    undone: bool = False
    undos_refused: int = 0
    tries: int = 0  # how often it or its undo has gone out
    held_since: events.Time | None = None
    flight: Flight | None = None  # its latest try in this process

    @property
    def in_flight(self) -> Flight | None:
        return self.flight if self.flight and self.flight.owner else None

    @property
    def stands(self) -> bool:
        """Whether it has happened or may have, and is not known to be undone."""
        return bool(self.attempts) and not self.undone

    @property
    def first(self) -> Attempt:
        return next(iter(self.attempts), self.opening)

    @property
    def unwanted(self) -> bool:
        return self.stands and all(is_lost_now(attempt.branch) for attempt in self.attempts)

    @property
    def ready_to_undo(self) -> bool:
        """Whether it is known to have happened, or has an undo that is safe even if it has not."""
        undo = self.opening.declaration.undo
        return bool(self.answers) or (undo is not None and undo.fenced)

    @property
    def undo_key(self) -> str:
        """An undo keeps its key while its outcome is unknown, and gets a new one once refused."""
        for undo in self.undos:
            return str(undo.key)
        refusals = [self.undos_refused] if self.undos_refused else []
        return key_of("undo", self.opening.key, *refusals)

    def blocks(self, args: bytes | None) -> bool:
        """Whether it is to be undone before its intent is sent with these args."""
        first = self.first
        return bool(self.undos) or (
            first.args != args and first.declaration.safely_undone and self.unwanted
        )


class Keys:
    """For each intent of a scope: the calls sent for it, one per key, and who has queued it."""

    def __init__(self, scope: str) -> None:
        self._scope = scope
        self._generations: dict[IntentKey, list[SentCall]] = {}
        self._keyless: dict[object, SentCall] = {}
        self.sent_calls: dict[Attempt | Undo, SentCall] = {}
        self.queues: dict[IntentKey, dict[Branch, Deferral]] = {}
        self.digests: dict[Call, object] = {}  # each call's args, as the journal has them
        # What has changed or is still owed, so that `owed` need not look at all the rest again.
        self._open_calls: set[SentCall] = set()
        self._open_queues: set[IntentKey] = set()

    def intent_key(self, branch: Branch, declaration: Declaration, intent: str) -> IntentKey:
        if declaration.once_per == "branch" and branch.unit is not None:
            return IntentKey((branch.unit.name, branch.name), declaration.name, intent)
        return IntentKey(self._scope, declaration.name, intent)

    def intent_key_of(self, call: Call) -> IntentKey:
        return self.intent_key(call.branch, call.declaration, str(call.label))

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

    def standing(self, intent_key: IntentKey, args: bytes | None = None) -> SentCall | None:
        """What a call of this intent would join."""
        if (sent := self._generations.get(intent_key)) and sent[-1].stands:
            return sent[-1]
        keyless = self._keyless.get((intent_key.scope, intent_key.effect, args))
        return keyless if keyless and keyless.stands else None

    def queued(
        self, intent_key: IntentKey, among: Iterable[Branch] | None = None
    ) -> list[Deferral]:
        """The deferrals of an intent by branches that have not lost."""
        if not (queue := self.queues.get(intent_key)):
            return []
        holders = queue if among is None else among
        return [queue[holder] for holder in holders if holder in queue and not is_lost_now(holder)]

    def had_receipt(self, intent_key: IntentKey, receipt: str) -> bool:
        """Whether the service gave it for a call of this intent before the latest."""
        earlier = self._generations[intent_key][:-1]
        return any(attempt.receipt == receipt for sent in earlier for attempt in sent.attempts)

    def owed(self) -> list[SentCall | Deferral]:
        """What a decided scope owes: undos newest first, unknown outcomes, the winners' queue."""
        queue = {key: each for key in self._open_queues if (each := self._unsent(key))}
        self._open_queues = set(queue)
        self._open_calls = {
            sent for sent in self._open_calls if sent.unwanted or (sent.stands and not sent.answers)
        }
        # To send a queued call settles a standing one with its args, or takes it over from a loser.
        awaited = {
            sent
            for intent_key, deferral in queue.items()
            if (sent := self.standing(intent_key, deferral.args))
            and sent.first.args == deferral.args
            and not sent.undos
        }
        calls = sorted(self._open_calls - awaited, key=lambda sent: sent.first.position)
        return [
            *(sent for sent in reversed(calls) if sent.unwanted),
            *(sent for sent in calls if not sent.unwanted),
            *sorted(queue.values(), key=lambda deferral: deferral.position),
        ]

    @property
    def may_owe(self) -> bool:
        return bool(self._open_calls or self._open_queues)

    def add_call(self, call: Call, line: events.Effect | events.Defer) -> None:
        """Take in an attempt or a deferral."""
        if call.declaration.pure:
            return
        self.digests[call] = line.args
        intent_key = self.intent_key_of(call)
        if isinstance(call, Deferral):
            self.queues.setdefault(intent_key, {}).setdefault(call.branch, call)
            self._open_queues.add(intent_key)
        elif isinstance(call, Attempt):
            self.sent_calls[call] = self._join(intent_key, call)
            self.update(call, line)

    def add_undo(self, undo: Undo, line: events.Event) -> None:
        self.sent_calls[undo] = self.sent_calls[undo.attempt]
        self.update(undo, line)

    def update(self, step: Attempt | Undo, line: events.Event) -> None:
        """Take note of the outcome that this line gave to an attempt or an undo."""
        sent = self.sent_calls[step]
        self._open_calls.add(sent)
        sent.held_since = line.ts if line.origin == HELD else None
        sent.tries += step.outcome == "unknown" and line.origin != HELD
        if isinstance(step, Undo):
            sent.undos[step] = None
            sent.undone |= step.outcome == "ok"
            if step.outcome == "failed":
                del sent.undos[step]
                sent.undos_refused += 1
            return
        sent.attempts[step] = None
        if step.outcome == "failed":
            del sent.attempts[step]
        elif step.outcome == "ok" and step.label not in sent.answers:
            sent.answers[step.label] = Answer(step)

    def _join(self, intent_key: IntentKey, attempt: Attempt) -> SentCall:
        """The call that the service takes an attempt to be part of."""
        earlier = self._generations.setdefault(intent_key, [])
        last = earlier[-1] if earlier else None
        if (sent := self.standing(intent_key, attempt.args)) is None:
            # In a journal of specaudit 0.1, a try after a refusal has the same key.
            same_key = last and last.opening.key == attempt.key and not last.undone
            sent = last if last and same_key else SentCall(intent_key, attempt)
        if sent is not last:
            earlier.append(sent)
        if attempt.declaration.keyless:
            self._keyless[intent_key.scope, intent_key.effect, attempt.args] = sent
        return sent

    def _unsent(self, intent_key: IntentKey) -> Deferral | None:
        """What the winners queued, unless one of them has been given the answer."""
        if not (queued := self.queued(intent_key)):
            return None
        sent = self.standing(intent_key)
        for attempt in sent.attempts if sent else ():
            answered = attempt.outcome == "ok" and attempt.label == intent_key.intent
            if answered and not is_lost_now(attempt.branch):
                return None
        return queued[0]
