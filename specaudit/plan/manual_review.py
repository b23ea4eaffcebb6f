"""What a plan cannot settle by itself: open decisions, and harm that only a person can mend."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

from specaudit.graph.model import Attempt, Branch, Graph, Undo, Unit, Write
from specaudit.plan.owed import Plan
from specaudit.plan.unwanted import was_dropped
from specaudit.rules import RULES, Breach, Rule


class ManualReview(NamedTuple):
    rule: Rule
    breach: Breach
    advice: str


def open_decisions(graph: Graph) -> Iterator[tuple[Unit, list[Branch]]]:
    """Each unit that still waits for a decision, and its undecided branches."""
    for unit in graph.units.values():
        if unit.contenders and (undecided := [b for b in unit.contenders if not b.lost]):
            yield unit, undecided


def manual_reviews(graph: Graph, plan: Plan) -> list[ManualReview]:
    """The harms that no list of the plan mends, in the order of the journal."""
    restored = {restore.write for restore in plan.restore}

    def stays_overwritten(breach: Breach) -> bool:
        write = breach.step
        return isinstance(write, Write) and not (
            write in restored or write.branch in plan.discarded
        )

    unmended: dict[str, tuple[Callable[[Breach], bool], str]] = {
        "double-compensation": (lambda _: True, "reverse the second undo, if it took effect"),
        "duplicate-effect": (
            _unsafely_undone,
            "no undo takes this back; see to whoever it reached",
        ),
        "key-collision": (_first_args_stand, "see whether the first call's args will do"),
        "lost-update": (lambda _: True, "merge what was overwritten into the resource"),
        "lost-write": (stays_overwritten, "merge the wiped write into what was written since"),
    }
    found = [
        ManualReview(RULES[name], breach, advice)
        for name, (is_left, advice) in unmended.items()
        for breach in RULES[name].check(graph)
        if is_left(breach)
    ]
    return sorted(found, key=lambda review: review.breach.step.position)


def _unsafely_undone(breach: Breach) -> bool:
    """A duplicate that no longer stands is in no list, though its undo was one more message."""
    return any(isinstance(step, Undo) for step, _ in breach.related)


def _first_args_stand(breach: Breach) -> bool:
    attempt = breach.step
    return isinstance(attempt, Attempt) and not (attempt.branch.lost or was_dropped(attempt))
