"""An undo is registered, idempotent, run, and aimed at the right thing."""

from collections.abc import Iterator
from itertools import islice

from specaudit.graph.ancestry import descends
from specaudit.graph.describe import how_lost, loss_of, undo_fault, what, what_sent, who
from specaudit.graph.effects import (
    attempts_by_declaration,
    attempts_of,
    is_cancellation,
    taken_from_keepers,
)
from specaudit.graph.model import (
    Application,
    Attempt,
    Branch,
    Graph,
    Intent,
    Step,
    Undo,
    differ,
    same,
)
from specaudit.rules.choices import Choices
from specaudit.rules.rule import Breach, Family, near_miss
from specaudit.text import clip

family = Family(
    "compensation", "an undo is registered, idempotent, run, and aimed at the right thing"
)

_MOST_RIVALS = 64  # kinds of undo of one application that a later one is compared with


@family.rule("hazard")
def unsafe_compensator(graph: Graph) -> Iterator[Breach]:
    """An effect's undo is missing, unregistered or not idempotent.

    An undo gets retried after timeouts and crashes, so it must be safe to repeat. A "please ignore
    our last message" is no undo: it is one more message. It is reported once per effect, at the
    first speculative attempt of a `compensable` effect or the first compensation not made by hand.

    Name a compensator and register it as `idempotent`. If no true undo exists, defer the effect.

    Failing:
        {"type":"register","effect":"hold","class":"compensable"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"hold","intent":"12C","key":"u1:12C"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"hold","intent":"12C","key":"u1:12C"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    reliant: list[Attempt | Undo] = [undo for undo in graph.undos if not undo.idempotent]
    for declaration, attempts in graph.ask(attempts_by_declaration).items():
        if declaration.compensable and not declaration.safely_undone:
            reliant += [attempt for attempt in attempts if attempt.speculative][:1]
    named: set[str] = set()
    for step in sorted(reliant, key=lambda step: step.position):
        if isinstance(step, Undo):
            name, compensator, role = step.attempt.declaration.name, step.compensator, "undone"
        else:
            name, compensator, role = step.declaration.name, step.declaration.undo, "speculated"
        if name not in named:
            named.add(name)
            yield Breach(
                step=step,
                final=True,
                message=f"{clip(name)} is {role}, but it {undo_fault(compensator)}",
                role=f"{role} with no safe undo",
                fix="give it a compensator that is safe to repeat, registered as idempotent; "
                "if there is no true undo, defer the effect",
            )


@family.rule("hazard")
def blind_compensation(graph: Graph) -> Iterator[Breach]:
    """An undo is sent for an effect that is not known to have happened.

    It may undo what never happened, such as a refund with no charge, or the slow effect may land
    after it and stand.

    Settle the attempt first: ask the service, or send it again under its key, and log a `result`.
    Or use a `fenced` compensator, which does nothing where the effect is absent and stops it from
    landing later.

    Failing:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"effect","effect":"hold","intent":"12C","id":"e1","outcome":"unknown"}
        {"type":"compensate","of":"e1"}
    Fixed:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"effect","effect":"hold","intent":"12C","id":"e1","outcome":"unknown"}
        {"type":"result","of":"e1","outcome":"ok"}
        {"type":"compensate","of":"e1"}
    """
    for undo in graph.undos:
        attempt = undo.attempt
        if attempt.application is not None and attempt.application.confirmed:
            continue
        if undo.outcome != "failed" and not undo.fenced:
            state = "had failed" if attempt.application is None else "is not known to have landed"
            yield Breach(
                step=undo,
                message=f"{who(undo.branch)} undid {what(attempt)}, which {state}",
                role="undone blindly",
                related=[(attempt, f"it {state}")],
                fix="settle the call with the service before undoing it, or use a fenced undo",
            )


@family.rule("hazard")
def false_failure(graph: Graph) -> Iterator[Breach]:
    """A call that was logged as failed turns out to have succeeded.

    `failed` means that the call was certainly not applied, and programs act on that: they try
    again, fall back, or clean up what the call needed. When a later `result` says `ok`, all of
    that rested on a mistake.

    Treat a timeout, a lost connection or a 5xx as `unknown`, and ask the service before acting.

    Failing:
        {"type":"register","effect":"publish","class":"irreversible"}
        {"type":"effect","effect":"publish","intent":"v2","id":"e1","outcome":"failed"}
        {"type":"result","of":"e1","outcome":"ok"}
    Fixed:
        {"type":"register","effect":"publish","class":"irreversible"}
        {"type":"effect","effect":"publish","intent":"v2","id":"e1","outcome":"unknown"}
        {"type":"result","of":"e1","outcome":"ok"}
    """
    for failure, result in graph.false_failures:
        if not result.call.declaration.pure:
            yield Breach(
                step=result,
                final=True,
                message=f"{what_sent(result.of)} was taken for failed, but it had succeeded",
                role="it turns out to have succeeded",
                related=[(result.of, "sent here"), (failure, "taken for failed")],
                fix="check what was done because of the failure; from now on, treat only a "
                "refusal as failed, and ask the service about anything else",
            )


@family.rule("harm", advice="reverse the second undo, if it took effect")
def double_compensation(graph: Graph) -> Iterator[Breach]:
    """One application is undone twice.

    Two compensations of it did not fail, and nothing shows that the service took them for one:
    their receipts differ or, with no receipts to compare, the compensator is not idempotent, or is
    not `keyless` and was given another key or none. A repair by hand does not count after an undo
    that ended `ok` and undid nothing.

    Give the undo a key derived from the effect's key, and keep it across retries.

    Failing:
        {"type":"register","effect":"charge","class":"compensable","compensator":"refund"}
        {"type":"register","effect":"refund","class":"idempotent"}
        {"type":"effect","effect":"charge","intent":"pay","id":"e1"}
        {"type":"compensate","of":"e1","key":"r1","outcome":"unknown"}
        {"type":"compensate","of":"e1","key":"r2"}
    Fixed:
        {"type":"register","effect":"charge","class":"compensable","compensator":"refund"}
        {"type":"register","effect":"refund","class":"idempotent"}
        {"type":"effect","effect":"charge","intent":"pay","id":"e1"}
        {"type":"compensate","of":"e1","key":"r1","outcome":"unknown"}
        {"type":"compensate","of":"e1","key":"r1"}
    """
    for application in graph.applications:
        if application.undos is None or len(application.undos) == 1:
            continue
        earlier: dict[object, Undo] = {}  # one of each kind, since retries are all alike
        for undo in application.undos:
            if undo.outcome == "failed":
                continue
            rivals = (
                e
                for e in islice(earlier.values(), _MOST_RIVALS)
                if not _counts_as_one(e, undo, application)
            )
            if (rival := next(rivals, None)) is not None:
                certain = (
                    differ(rival.receipt, undo.receipt) and rival.outcome == undo.outcome == "ok"
                )
                yield Breach(
                    step=undo,
                    certain=certain,
                    final=certain,
                    message=f"{what(undo.attempt)} {'was' if certain else 'may have been'} "
                    f"undone twice: {_why_twice(rival, undo)}",
                    role="undone again",
                    related=[(application.first, "done once"), (rival, "undone here")],
                    fix="give the undo one key, derived from the effect's, and keep it across "
                    "retries and across the branches that share the effect",
                )
            earlier.setdefault((undo.key, undo.receipt, _came_to_nothing(undo, application)), undo)


@family.rule("harm", clean_up=True)
def missing_compensation(graph: Graph) -> Iterator[Breach]:
    """An effect that should have been undone still stands.

    A `compensable` application stands though only lost branches hold it, or though a kept branch
    tried to cancel it. A rollback restores state; it undoes no effect. The message says whether
    the undo never ran, failed, timed out, ran before the effect landed, or repeated another undo's
    key.

    Run the compensator now. Make it part of every rollback, and retry it until it ends `ok`.

    Failing:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"B","effect":"hold","intent":"12C","key":"u1:12C","id":"e1"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"B","effect":"hold","intent":"12C","key":"u1:12C","id":"e1"}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"compensate","branch":"B","of":"e1"}
    """
    for application in graph.applications:
        if application.undone_by is not None or (application.keeper and not application.undos):
            continue
        first, undos = application.first, application.undos or []
        if not first.declaration.compensable:
            continue
        certain = application.confirmed and all(undo.outcome != "unknown" for undo in undos)
        if application.keeper is None:
            subject = f"{who(first.branch)} {how_lost(first.branch)}, but its {what(first)}"
        elif undos := [undo for undo in undos if is_cancellation(undo)]:
            subject = f"{who(undos[-1].branch)} cancelled {what(first)}, but it"
            certain = certain and undos[-1].branch.survivor
        else:
            continue
        reason, related, fix = _why_it_stands(undos[-1] if undos else None)
        yield Breach(
            step=first,
            certain=certain,
            message=f"{subject} {'still stands' if certain else 'may still stand'}: {reason}",
            role="done here",
            related=related if application.keeper else [loss_of(first.branch), *related],
            fix=f"undo it now; from now on, {fix}",
        )


@family.rule("harm")
def undone_winner(graph: Graph) -> Iterator[Breach]:
    """An undo takes away what a kept branch relies on.

    Branches that share a key share one application, and a loser's clean-up takes it from the
    winner, whether the winner asked before the undo, was handed the dead application after it, or
    was refused by the undo's fence.
    It is not reported if the winner holds another application of that intent, or if a kept branch
    cancelled it on purpose.

    Compensate after the merge, and only what no winner holds. After an undo, ask again under a new
    generation of the key.

    Failing:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"hold","intent":"12C","key":"u1:12C"}
        {"type":"effect","branch":"B","effect":"hold","intent":"12C","key":"u1:12C","id":"e2"}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"compensate","branch":"B","of":"e2"}
    Fixed:
        {"type":"register","effect":"hold","class":"compensable","compensator":"release"}
        {"type":"register","effect":"release","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"hold","intent":"12C","key":"u1:12C"}
        {"type":"effect","branch":"B","effect":"hold","intent":"12C","key":"u1:12C","id":"e2"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    for application, keeper, undos in taken_from_keepers(graph):
        last = next(a for a in reversed(application.attempts) if not a.branch.lost)
        for undo in undos:
            holder = last if last.position > undo.position else keeper
            certain = application.confirmed and undo.undoes(application) and holder.branch.survivor
            undoer, victim = who(undo.branch, holder.branch), who(holder.branch, undo.branch)
            if holder.outcome == "failed" and holder.position > undo.position:
                certain = False
                story = f"{victim}'s {what(holder)} failed, and may have been refused because {undoer} had undone it"
                fix = "after an undo, ask again under a new generation of the key"
            elif holder.position > undo.position:
                story = (
                    f"{victim} {'was' if certain else 'may have been'} handed the {what(holder)} "
                    f"that {undoer} had already undone"
                )
                fix = "after an undo, ask again under a new generation of the key"
            else:
                story = (
                    f"{undoer} {'undid' if certain else 'may have undone'} the {what(holder)} "
                    f"that {victim} still relies on"
                )
                fix = "compensate after the merge, and only what no winner holds"
            yield Breach(
                step=undo,
                certain=certain,
                message=story,
                role="undone here",
                related=[
                    (holder, f"{victim} relies on it"),
                    (undo.attempt, "the undo is for this"),
                ],
                fix=f"do it again under a new key; from now on, {fix}",
            )


@undone_winner.any_winner
def _undone_winners_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    asked_again: dict[Intent, dict[Branch, Application | None]] = {}
    for application in graph.applications:
        undo, intent = application.undone_by, application.first.intent
        if undo is None or application.first is application.last:
            continue
        for holder in application.attempts:
            branch = holder.branch
            if branch.lost_at is None or branch.lost_at.position < undo.position:
                continue
            winners = choices.to_keep(holder)
            # Where the undo was for its own attempt, or an ancestor's, it cancelled on purpose.
            if not winners or descends(branch, undo.attempt.branch):
                continue
            if holder.outcome == "failed" or not choices.worked_after(undo.position, winners[0]):
                continue
            if intent not in asked_again:
                asked_again[intent] = {a.branch: a.application for a in attempts_of(intent)}
            if asked_again[intent].get(branch) is application:
                yield near_miss(
                    undo,
                    winners,
                    f"{who(branch)} would rely on a {what(holder)} that was already undone",
                    "undone before the merge",
                    [(holder, f"{who(branch)} relies on it")],
                    "compensate after the merge, and only what no winner holds",
                )
                break


def _came_to_nothing(undo: Undo, application: Application) -> bool:
    return undo.outcome == "ok" and not undo.undoes(application)


def _counts_as_one(earlier: Undo, later: Undo, application: Application) -> bool:
    if later.manual and _came_to_nothing(earlier, application):
        return True  # a person finished what that undo failed to do
    if earlier.receipt is not None and later.receipt is not None:
        return earlier.receipt == later.receipt
    return later.idempotent and (later.keyless or same(earlier.key, later.key))


def _why_twice(earlier: Undo, later: Undo) -> str:
    if differ(earlier.receipt, later.receipt):
        return "the two undos have different receipts"
    if later.manual:
        return "a person undid it after another undo that had not failed"
    if not later.idempotent:
        return "its undo is not idempotent"
    return "the second undo has no key" if later.key is None else "the second undo has another key"


def _why_it_stands(undo: Undo | None) -> tuple[str, list[tuple[Step | None, str]], str]:
    """The reason, the lines that show it, and the fix."""
    retry = "retry an undo under its key until it ends ok"
    if undo is None:
        return "its undo never ran", [], "run the compensator whenever a branch loses"
    if undo.outcome == "failed":
        return "its undo failed", [(undo, "the undo fails")], retry
    if undo.outcome == "unknown":
        return "its undo timed out", [(undo, "the undo has no known outcome")], retry
    if undo.repeats is not None:
        return (
            "its undo repeated the key of an earlier undo, and was dropped",
            [(undo.repeats, "this undo takes the key"), (undo, "dropped as a repeat")],
            "derive each undo's key from the key of the effect that it undoes",
        )
    return (
        "its undo ran before it landed",
        [(undo, "the undo comes too early")],
        "settle a call before undoing it, or use a fenced undo",
    )
