"""Speculate only what can be deferred, deduplicated or undone."""

from collections import defaultdict
from collections.abc import Iterator

from specaudit.graph.ancestry import depth
from specaudit.graph.describe import how_lost, loss_of, speculation_of, undo_fault, what, who
from specaudit.graph.effects import (
    abandoned,
    attempts_of_class,
    flushed_for_losers,
    unsent,
)
from specaudit.graph.model import (
    Application,
    Attempt,
    Branch,
    Graph,
)
from specaudit.journal.events import EffectClass
from specaudit.rules.choices import MOST_NAMED, Choices, OpenChoice, Winners
from specaudit.rules.rule import Breach, Family, near_miss
from specaudit.text import clip

family = Family("effect-class", "speculate only what can be deferred, deduplicated or undone")

_DEFER_IT = "have branches only queue it (`defer`), and send the winner's after the merge"


@family.rule("hazard")
def unregistered_effect(graph: Graph) -> Iterator[Breach]:
    """A branch attempts an effect that has no class.

    An effect that nobody classed is never assumed safe: every other rule takes it for
    `irreversible`. It is reported once, at the first attempt by a branch other than the trunk.

    Give it a class on a `register` line, or under `[effects.NAME]` in `specaudit.toml`.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"search","args":{"q":"flights"}}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"search","class":"pure"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"search","args":{"q":"flights"}}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    named: set[str] = set()
    for attempt in attempts_of_class(graph, None):
        name = attempt.declaration.name
        if attempt.branch is not graph.trunk and name not in named:
            named.add(name)
            yield Breach(
                step=attempt,
                message=f"{who(attempt.branch)} called {clip(name)}, which has no class, "
                "so it counts as irreversible",
                role="first called here",
                fix="give it a class in specaudit.toml (`specaudit init` drafts one) "
                "or on a `register` line",
                group="unregistered",
            )


@family.rule("hazard")
def irreversible_effect(graph: Graph) -> Iterator[Breach]:
    """A branch attempts an irreversible effect before it has won.

    Nothing can take the effect back if the branch loses. That this branch happened to win, or that
    the call happened to fail, is luck. A winner inside a branch that is still in doubt is itself
    still speculative.

    Send the effect after the merge, or register it as `deferred` and queue it.

    Failing:
        {"type":"register","effect":"capture","class":"irreversible"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"A","effect":"capture","intent":"pay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"capture","class":"irreversible"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"effect","branch":"A","effect":"capture","intent":"pay"}
    """
    for attempt in attempts_of_class(graph, EffectClass.IRREVERSIBLE):
        if attempt.speculative:
            yield Breach(
                step=attempt,
                final=True,
                message=f"{who(attempt.branch)} sent {what(attempt)}, which cannot be undone, "
                "while it could still lose",
                role="sent while speculative",
                related=[speculation_of(attempt)],
                fix=f"send it after the merge, or make it `deferred`: {_DEFER_IT}",
            )


@family.rule("hazard")
def early_flush(graph: Graph) -> Iterator[Breach]:
    """A deferred effect is sent before its branch has won.

    A `deferred` effect is safe only because it waits in a queue until the merge.

    Flush the queue once the outermost unit that is in doubt has merged, and only for the winners.

    Failing:
        {"type":"register","effect":"email","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"defer","branch":"A","effect":"email","intent":"receipt"}
        {"type":"effect","branch":"A","effect":"email","intent":"receipt"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"email","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"defer","branch":"A","effect":"email","intent":"receipt"}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"effect","branch":"A","effect":"email","intent":"receipt"}
    """
    for attempt in attempts_of_class(graph, EffectClass.DEFERRED):
        if attempt.speculative:
            yield Breach(
                step=attempt,
                final=True,
                message=f"{who(attempt.branch)} sent {what(attempt)} while it could still lose, "
                "though it is a deferred effect",
                role="sent while speculative",
                related=[speculation_of(attempt)],
                fix=_DEFER_IT,
            )


@family.rule("hazard")
def unsafe_reach(graph: Graph) -> Iterator[Breach]:
    """Speculative branches are able to call an effect that is unsafe to speculate.

    The fork's `reach` lists an effect that is unregistered, `irreversible`, or `compensable`
    without an idempotent compensator. No call was needed: a model that can reach a tool will one
    day use it. It is reported once per effect, at the first fork that is speculative or lies under
    a speculative branch.

    Take the tool away from the branches, or make it safe to speculate.

    Failing:
        {"type":"register","effect":"capture","class":"irreversible"}
        {"type":"fork","unit":"u1","branches":["A","B"],"reach":["capture"]}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"capture","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"],"reach":["capture"]}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    named: set[str] = set()
    first_forks = {f.reach: f for f in reversed(graph.forks) if f.speculative or f.under_doubt}
    for fork in sorted(first_forks.values(), key=lambda fork: fork.position):
        for effect in fork.reach or ():
            if effect.safe_to_reach or effect.name in named:
                continue
            named.add(effect.name)
            if effect.compensable:
                why = undo_fault(effect.undo)
            else:
                why = "cannot be undone" if effect.effect_class else "has no class"
            yield Breach(
                step=fork,
                final=True,
                effect=effect.name,
                message=f"the branches of {clip(fork.unit.name)} are speculative, yet they can "
                f"call {clip(effect.name)}, which {why}",
                role="forked with it in reach",
                fix="take it out of the branches' tools, or make it deferred, idempotent, or "
                "compensable with an idempotent undo",
            )


@family.rule("harm")
def orphaned_effect(graph: Graph) -> Iterator[Breach]:
    """Something that only a loser wanted was done, and stands.

    Either only lost branches hold an application that is not `compensable`, and no kept branch
    holds another of its intent; or a flush after the merge sent what only losers had queued. A
    right key stops duplicates, not a message that only the loser wanted.

    Queue the effect, and flush only the winners' queue. Log a repair by hand as a `compensate`
    line with `"manual": true`.

    Failing:
        {"type":"register","effect":"notify","class":"idempotent"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"effect","branch":"B","effect":"notify","intent":"delay","key":"u1:delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"notify","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"defer","branch":"B","effect":"notify","intent":"delay"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    for application in abandoned(graph):
        first = application.first
        if not first.declaration.compensable and first.intent.fulfilled is None:
            name = who(first.branch)
            yield Breach(
                step=first,
                certain=application.confirmed,
                message=f"{name} {how_lost(first.branch)}, but its {what(first)} "
                f"{'stands' if application.confirmed else 'may stand'}, "
                "and no kept branch asked for it",
                role="sent here",
                related=[loss_of(first.branch)],
                fix=f"put it right by hand; from now on, {_DEFER_IT}"
                if first.speculative
                else "put it right by hand; from now on, give it a compensator and run that "
                "before a timeline is abandoned, or send it only once nothing can be rewound",
            )
    for application, deferral in flushed_for_losers(graph):
        first = application.first
        certain = application.confirmed and first.branch.survivor
        yield Breach(
            step=first,
            certain=certain,
            message=f"{who(first.branch)} {'sent' if certain else 'may have sent'} {what(first)} "
            f"from the queue of {who(deferral.branch, first.branch)}, which {how_lost(deferral.branch)}",
            role="flushed here",
            related=[(deferral, "queued only by a loser"), loss_of(deferral.branch)],
            fix="keep a queue per branch, and flush only the winners'",
        )


@orphaned_effect.any_winner
def _orphaned_effects_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for application in graph.applications:
        first = application.first
        if not first.speculative or first.intent.fulfilled is not application:
            continue
        if first.declaration.compensable or first.declaration.safely_undone:
            continue
        if winners := _indifferent_winners(application, choices):
            yield near_miss(
                first,
                winners,
                f"{who(first.branch)}'s {what(first)} would stand, "
                "though no kept branch asked for it",
                "sent while it could still lose",
                [],
                "queue it with `defer`, and send the winner's queue after the merge",
            )


@family.rule("harm", clean_up=True)
def dropped_effect(graph: Graph) -> Iterator[Breach]:
    """A survivor queued an effect that was never sent.

    No attempt of the deferred intent ended `ok`, or only a loser's that was undone, so something
    that the winner decided on did not happen.

    Flush the winners' queue after the merge, retry until each call ends `ok`, and keep the queue
    where a crash cannot lose it.

    Failing:
        {"type":"register","effect":"email","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"defer","branch":"A","effect":"email","intent":"invoice"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"register","effect":"email","class":"deferred"}
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"defer","branch":"A","effect":"email","intent":"invoice"}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"effect","unit":"u1","effect":"email","intent":"invoice"}
    """
    for deferral in unsent(graph):
        applications = deferral.intent.applications
        last = applications[-1] if applications else None
        tried = deferral.intent.calls[-1] if last is None else last.first
        certain = last is None or last.confirmed
        if last is None:
            fate, role = "it was never sent", "tried, and failed"
        elif last.confirmed:
            fate, role = "only a loser sent it, and that was undone", "sent by a loser"
        else:
            fate, role = "it may never have been sent", "tried, with no known outcome"
        yield Breach(
            step=deferral,
            certain=certain,
            message=f"{who(deferral.branch)} queued {what(deferral)} and did not lose, but {fate}",
            role="queued here",
            related=[
                (deferral.branch.won, f"{who(deferral.branch)} wins here"),
                (tried if isinstance(tried, Attempt) else None, role),
            ],
            fix="send it now; flush the winners' queue after each merge, retrying until it ends ok",
        )


def _indifferent_winners(application: Application, choices: Choices) -> Winners:
    """Winners under which nobody who asked for it is kept, if there are such."""
    sent_at = application.first.position
    # A branch is covered if it asked, or if every candidate of a choice under it is covered.
    covered: dict[OpenChoice, set[Branch]] = defaultdict(set)
    choice_under: dict[Branch | None, OpenChoice] = {}
    for call in application.first.intent.calls:
        branch = choices.pivot(call.branch, sent_at)
        while branch is not None and choices.is_open(branch, sent_at):
            choice = choices.of[branch]
            if branch in covered[choice]:
                break
            covered[choice].add(branch)
            parent = choices.pivot(branch.parent, sent_at)
            if len(covered[choice]) < choice.size_at(sent_at):
                choice_under[parent] = choice
                break
            branch = parent
        if branch is None:
            return ()
    kept = [branch for branches in covered.values() for branch in branches if not branch.lost]
    winners: list[Branch] = []
    next_choice = choices.of[min(kept, key=depth)] if kept else None
    while next_choice is not None and len(winners) < MOST_NAMED:
        winners.append(next_choice.other_than(covered[next_choice]))
        next_choice = choice_under.get(winners[-1])
        if next_choice and len(covered[next_choice]) == next_choice.size_at(sent_at):
            break
    return tuple(winners)
