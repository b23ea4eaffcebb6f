"""Every unit is decided, and decided once."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import islice

from specaudit.graph.describe import who
from specaudit.graph.model import Attempt, Branch, Call, Fork, Graph, Step, Unit, Write
from specaudit.rules.rule import Breach, Family
from specaudit.text import clip, series

family = Family("lifecycle", "every unit is decided, and decided once")


@family.rule("hazard")
def conflicting_decision(graph: Graph) -> Iterator[Breach]:
    """A branch both wins and loses.

    Either a merge names a winner that has already lost or been rolled back, in which case it stays
    lost; or a speculative branch that had won is rolled back, under a kept parent, and no later
    merge of its unit follows.

    Store the decision before acting on it, so that a replay makes the same one. To derive a winner
    again, roll it back, fork it anew and merge again.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"merge","unit":"u1","winners":["B"]}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"merge","unit":"u1","winners":["B"]}
        {"type":"merge","unit":"u1","winners":["B"]}
    """
    for merge in graph.merges:
        for winner in merge.winners:
            if winner.own_loss is not None and winner.own_loss.position < merge.position:
                yield Breach(
                    step=merge,
                    message=f"the merge of {clip(merge.unit.name)} keeps {who(winner)}, "
                    "which was already lost",
                    role=f"{who(winner)} is named a winner",
                    related=[(winner.own_loss, f"{who(winner)} is lost here")],
                    fix="store the decision before acting on it, so that a replay makes the same "
                    "one; to bring a branch back, fork it again",
                )
                break
    for rollback in graph.rollbacks:
        branch = rollback.branch
        if branch.won is None or branch.rollback is not rollback or branch.fork is None:
            continue
        fork = branch.fork
        decided_at = (fork.unit.last_merge or branch.won).position
        if fork.speculative and not fork.branch.lost and decided_at < rollback.position:
            yield Breach(
                step=rollback,
                message=f"{who(branch)} had won {clip(fork.unit.name)}, but was rolled back, "
                "and no later merge replaced it",
                role="rolled back here",
                related=[(branch.won, f"{who(branch)} wins here")],
                fix="roll back only the losers; to derive a winner again, fork it anew and merge",
            )


@family.rule("hazard", clean_up=True)
def unresolved_unit(graph: Graph) -> Iterator[Breach]:
    """The journal ends before a unit is decided.

    A branch has neither won nor lost, so nobody knows whether its effects and writes should stand.
    A crash is not a pass. It is reported once per unit, with what is left in doubt.

    Merge the unit or roll its branches back. `specaudit plan` shows what each choice would owe.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"A","resource":"plan.md"}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"A","resource":"plan.md"}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    undecided: dict[Unit, tuple[Fork, list[str]]] = {}
    for fork in graph.forks:
        if fork.unit.contenders is not None:
            for branch in fork.branches:
                if branch.won is None and not branch.lost:
                    undecided.setdefault(fork.unit, (fork, []))[1].append(branch.name)
    in_doubt = _left_in_doubt(graph) if undecided else {}
    for unit, (fork, names) in undecided.items():
        steps = in_doubt.get(unit, {})
        yield Breach(
            step=fork,
            message=f"the journal ends with {series(names)} of "
            f"{clip(unit.name)} undecided" + (f"; in doubt: {series(steps)}" if steps else ""),
            role="forked here, and never decided",
            related=[(step, "left in doubt") for step in islice(steps.values(), 4)],
            fix="let the run reach its choice of winner, or roll its branches back; "
            "`specaudit plan` shows what is owed",
        )


def _left_in_doubt(graph: Graph) -> dict[Unit, dict[str, Step]]:
    """By the nearest undecided unit above them, the first step of each effect and resource."""
    waits_for: dict[Branch, Unit] = {}
    for fork in graph.forks:
        for branch in fork.branches:
            if not (branch.lost or branch.survivor):
                waits_for[branch] = fork.unit if branch.won is None else waits_for[fork.branch]
    in_doubt: dict[Unit, dict[str, Step]] = defaultdict(dict)
    for step in [step for step in graph.steps if step.branch in waits_for]:
        if isinstance(step, Write):
            in_doubt[waits_for[step.branch]].setdefault(f"a write to {step.resource.name}", step)
        elif isinstance(step, Attempt) and step.outcome == "failed":
            continue
        elif isinstance(step, Call) and not step.declaration.pure:
            in_doubt[waits_for[step.branch]].setdefault(step.declaration.name, step)
    return in_doubt
