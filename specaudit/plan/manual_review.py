"""What a plan cannot settle by itself: open decisions, and harm that only a person can repair."""

from collections.abc import Iterator
from typing import NamedTuple

from specaudit.graph.model import Branch, Graph, Unit
from specaudit.plan.owed import Plan
from specaudit.rules import RULES, Breach, Rule


class ManualReview(NamedTuple):
    rule: Rule
    breach: Breach


def open_decisions(graph: Graph) -> Iterator[tuple[Unit, list[Branch]]]:
    """Each unit that still waits for a decision, and its undecided branches."""
    for unit in graph.units.values():
        if unit.contenders and (undecided := [b for b in unit.contenders if not b.lost]):
            yield unit, undecided


def manual_reviews(graph: Graph, plan: Plan) -> list[ManualReview]:
    """The harms that no list of the plan repairs, in the order of the journal."""
    restored = {restore.write for restore in plan.restore}

    def is_left(breach: Breach) -> bool:
        if breach.in_plan == "if its write goes":
            return not (breach.step in restored or breach.step.branch in plan.discarded)
        return breach.in_plan == "no"

    found = [
        ManualReview(rule, breach)
        for rule in RULES.values()
        if rule.advice is not None
        for breach in rule.breaches(graph)
        if is_left(breach)
    ]
    return sorted(found, key=lambda review: review.breach.step.position)
