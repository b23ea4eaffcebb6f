"""Which standing applications nobody wants."""

from collections.abc import Iterable, Iterator
from typing import Literal

from specaudit.graph.effects import flushed_for_losers, was_cancelled, was_dropped
from specaudit.graph.model import Application, Attempt, Branch, Graph, differ

Reason = Literal["lost", "misflushed", "cancelled", "duplicate"]


class Unwanted:
    """Judges applications by the fates that their holders have when it is asked."""

    def __init__(self, graph: Graph) -> None:
        self._misflushed = {application for application, _ in flushed_for_losers(graph)}
        self.dropped = [
            attempt
            for attempt in graph.attempts
            if attempt.application is not None
            and attempt.application.first.intent is not attempt.intent
            and was_dropped(attempt)
        ]
        # A dropped call shares nothing, though it counts as holding the application.
        self._sharers = {
            application: [
                a for a in application.attempts if a.outcome != "failed" and not was_dropped(a)
            ]
            for application in {attempt.application for attempt in self.dropped}
            if application is not None
        }

    def holder(self, application: Application) -> Attempt | None:
        """The attempt by which a kept branch, at best a survivor, relies on it."""
        if application not in self._sharers:
            return application.keeper
        kept = (attempt for attempt in self._sharers[application] if not attempt.branch.lost)
        return max(kept, key=lambda attempt: attempt.branch.survivor, default=None)

    def is_suspect(self, application: Application) -> bool:
        """A quick test that most applications pass: held, alone, and never meddled with."""
        return (
            application.keeper is None
            or application.undos is not None
            or application.first.intent.fulfilled is not application
            or application in self._misflushed
            or application in self._sharers
        )

    def among(self, applications: Iterable[Application]) -> Iterator[tuple[Application, Reason]]:
        """Of one intent's applications, in order, those that stand and should not."""
        held: dict[Application, Attempt] = {}
        for application in applications:
            if application.undone_by is not None:
                continue
            if (holder := self.holder(application)) is None:
                yield application, "lost"
            elif application in self._misflushed and not _wanted_since(application):
                yield application, "misflushed"
            elif application.undos and was_cancelled(application, even_in_vain=True):
                yield application, "cancelled"
            else:
                held[application] = holder
        if len(held) > 1:
            yield from ((application, "duplicate") for application in _duplicates(held))


def _wanted_since(application: Application) -> bool:
    """Whether a kept branch has itself asked for what was sent from a loser's queue."""
    first = application.first
    for call in first.intent.calls:
        if call.branch.lost or differ(call.args, first.args):
            continue
        if not isinstance(call, Attempt) or call.branch is not first.branch:
            return True
        if call.application and call.application.undone_at < first.position:
            return True  # this is the redo of one that a kept branch held
    return False


def _duplicates(held: dict[Application, Attempt]) -> Iterator[Application]:
    """Those that are one too many whoever wins. The one to keep is known to have happened."""
    ranked = sorted(held, key=lambda a: (not held[a].branch.survivor, not a.confirmed))
    if held[ranked[0]].branch.survivor:
        yield from ranked[1:]
        return
    # Undecided rivals each keep one: to undo either now might be to undo the winner's.
    served: set[Branch] = set()
    for application in ranked:
        holders = {
            a.branch for a in application.attempts if a.outcome != "failed" and not a.branch.lost
        }
        if holders <= served:
            yield application
        served |= holders
