"""Questions about effects that both the rules and the plan ask."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import chain

from specaudit.graph.declarations import Declaration
from specaudit.graph.model import (
    Application,
    Attempt,
    Call,
    Deferral,
    Graph,
    Intent,
    Undo,
    Unit,
    differ,
    same,
)
from specaudit.journal.events import EffectClass


def attempts_by_declaration(graph: Graph) -> dict[Declaration, list[Attempt]]:
    grouped: dict[Declaration, list[Attempt]] = defaultdict(list)
    for attempt in graph.attempts:
        grouped[attempt.declaration].append(attempt)
    return grouped


def attempts_of_class(graph: Graph, effect_class: EffectClass | None) -> Iterator[Attempt]:
    """The attempts made under this class, in order for each declaration."""
    groups = graph.ask(attempts_by_declaration).items()
    return chain.from_iterable(group for d, group in groups if d.effect_class is effect_class)


def abandoned(graph: Graph) -> list[Application]:
    """The applications that stand though only lost branches hold them."""
    return [a for a in graph.applications if a.keeper is None and a.undone_by is None]


def attempts_of(intent: Intent) -> list[Attempt]:
    return [call for call in intent.calls if isinstance(call, Attempt)]


def in_another_scope(first: Attempt, later: Attempt) -> bool:
    """Whether a key that `first` took is used by `later` for another unit's work.

    A unit that was aborted and is run again may use its keys again: that is what they are for.
    """
    if not differ(first.intent.scope, later.intent.scope):
        return False
    loser, loss = first.branch.first_lost_ancestor, first.branch.lost_at
    if loser is None or loss is None or loss.position > later.position or _has_kept(loser.unit):
        return True
    keeper = later.application and later.application.keeper
    return bool(
        keeper
        and keeper.position < later.position
        and differ(keeper.intent.scope, later.intent.scope)
    )


def _has_kept(unit: Unit | None) -> bool:
    return unit is None or any(not branch.lost for branch in unit.branches.values())


def is_cancellation(undo: Undo) -> bool:
    """Whether a kept branch aimed this at a kept branch's attempt: a choice, not a clean-up."""
    return not (undo.branch.lost or undo.attempt.branch.lost)


def was_cancelled(application: Application, *, even_in_vain: bool = False) -> bool:
    """Whether a kept branch undid it on purpose, and none has asked for it since."""
    cancellations = [
        undo
        for undo in application.undos or ()
        if is_cancellation(undo) and (even_in_vain or undo.outcome != "failed")
    ]
    if not cancellations:
        return False
    last_wanted = max(a.position for a in application.attempts if not a.branch.lost)
    return cancellations[-1].position > last_wanted


def taken_from_keepers(graph: Graph) -> Iterator[tuple[Application, Attempt, list[Undo]]]:
    """Applications that a kept branch relies on, its attempt, and the undos that hit them."""
    for application in graph.applications:
        if application.undos is None:
            continue
        keeper = application.keeper or _fenced_out(application)
        if keeper is None:
            continue
        undos = [undo for undo in application.undos if undo.outcome != "failed"]
        if undos and not was_cancelled(application) and not _has_stand_in(application):
            yield application, keeper, undos


def _fenced_out(application: Application) -> Attempt | None:
    """A kept branch's attempt that failed against the tombstone of an undo."""
    undo = application.undone_by
    if undo is None or undo.position > application.last.position or undo.manual or not undo.fenced:
        return None
    later = (a for a in application.attempts if a.position > undo.position)
    return next((attempt for attempt in later if not attempt.branch.lost), None)


def _has_stand_in(application: Application) -> bool:
    intent = application.first.intent
    if intent.fulfilled is not application:
        return intent.fulfilled is not None
    return any(
        other is not application and other.keeper is not None and other.undone_by is None
        for other in intent.applications or ()
    )


def unsent(graph: Graph) -> Iterator[Deferral]:
    """What survivors deferred, where no attempt of its intent ended ok to any purpose."""
    sent: dict[Intent, bool] = {}
    for deferral in graph.deferrals:
        if deferral.branch.survivor:
            intent = deferral.intent
            if intent not in sent:
                sent[intent] = any(map(_delivered, intent.calls))
            if not sent[intent]:
                yield deferral


def _delivered(call: Call) -> bool:
    if not isinstance(call, Attempt) or call.outcome != "ok":
        return False
    # A loser's call that was cleaned up after it leaves the winner with nothing.
    return not (call.branch.lost and call.application and call.application.undone_by)


def flushed_for_losers(graph: Graph) -> Iterator[tuple[Application, Deferral]]:
    """Standing applications that a kept branch sent from a queue that only losers had filled."""
    for intent in dict.fromkeys(d.intent for d in graph.deferrals if d.branch.lost):
        lost: dict[bytes | None, Deferral] = {}  # so far, by args
        kept: set[bytes | None] = set()
        for call in intent.calls:
            if isinstance(call, Deferral):
                if call.branch.lost:
                    lost.setdefault(call.args, call)
                else:
                    kept.add(call.args)
            elif isinstance(call, Attempt) and (application := _flushed_by(call)):
                if call.args is None:
                    match = None if kept else next(iter(lost.values()), None)
                else:
                    wanted = call.args in kept or None in kept
                    match = None if wanted else lost.get(call.args) or lost.get(None)
                if match is not None:
                    yield application, match


def _flushed_by(attempt: Attempt) -> Application | None:
    application = attempt.application
    if application is None or application.first is not attempt or application.undone_by:
        return None
    return None if attempt.speculative or attempt.branch.lost else application


def was_dropped(attempt: Attempt) -> bool:
    """Whether the service took it for a repeat of another request, which had used its key."""
    if attempt.application is None or not attempt.declaration.keyed:
        return False
    first = attempt.application.first
    return same(first.key, attempt.key) and (
        differ(first.label, attempt.label) or in_another_scope(first, attempt)
    )
