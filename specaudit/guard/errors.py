"""What the guard raises, and what its errors carry. No message shows the value of an arg."""

from dataclasses import dataclass, field
from typing import Literal

from specaudit.text import series, work_phrase


class SpeculationError(Exception):
    """The base of every error that the guard raises."""


class SpeculationInvariantError(SpeculationError):
    """The request would break an invariant, so nothing was sent, written or merged."""


class BranchLostError(SpeculationInvariantError):
    """A branch that has lost tried to act."""


class UnitBusyError(SpeculationInvariantError):
    """Another worker, thread or task has the unit, or it is suspended."""


class AlreadyMergedError(SpeculationInvariantError):
    """The unit was decided before. `winners` has the names of the branches that won."""

    def __init__(self, unit: str, winners: list[str]) -> None:
        super().__init__(unit, winners)
        self.unit = unit
        self.winners = winners

    def __str__(self) -> str:
        return (
            f"the unit {self.unit} is already merged ({series(self.winners)} won), and a decision "
            "is made once. Give new work a name of its own; after a restart, guard.winners(name) "
            "says what is done"
        )


class TakenOverError(SpeculationError):
    """This worker was taken for dead, so the unit is no longer its to work on."""

    def __str__(self) -> str:
        return (
            f"this worker was out of touch for too long, and no longer owns {self.args[0]}. "
            "Whoever takes it over finishes it; guard.winners(name) says whether it was merged"
        )


class JournalError(SpeculationError):
    """The guard cannot keep its journal, so it does nothing."""


class NotAppliedError(Exception):
    """Raise this from an effect's `send` where the service certainly did nothing."""


@dataclass(frozen=True)
class Tainted:
    """A would-be winner whose work rests on something that is not being kept."""

    branch: str
    reason: str
    lines: int = 0
    seconds: float | None = None
    cost: float | None = None

    def __str__(self) -> str:
        return f"{self.branch} ({work_phrase(self.lines, self.seconds, self.cost)}): {self.reason}"


class SpeculativeDivergenceError(SpeculationError):
    """The winners must be derived again. Nothing was merged."""

    def __init__(self, unit: str, tainted: list[Tainted], advice: str) -> None:
        super().__init__(unit, tainted, advice)
        self.unit = unit
        self.tainted = tainted

    def __str__(self) -> str:
        heading = f"{self.unit} was not merged, because these must be re-derived:"
        return _listing(heading, self.tainted, self.args[2])


@dataclass(frozen=True)
class Debt:
    """Something that the guard could not finish.

    `settle`: nobody knows whether the call happened. `undo`: a loser's call stands. `send`: a
    winner's queued call has not gone out. `restore`: a resource holds a loser's write.

    It is `in_progress` if a worker was at work on its scope when `guard.owed()` listed it.
    `tries` is how often the call and its undo had gone out by then.
    """

    action: Literal["settle", "undo", "send", "restore"]
    scope: str
    effect: str | None = None
    intent: str | None = None
    key: str | None = None
    resource: str | None = None
    reason: str = field(default="", compare=False)
    error: BaseException | None = field(default=None, compare=False, repr=False)
    in_progress: bool = field(default=False, compare=False)
    tries: int | None = field(default=None, compare=False)

    def __str__(self) -> str:
        subject = self.resource or f"{self.effect} ({self.intent}), key {self.key},"
        return f"{self.action} {subject} in {self.scope}: {self.reason}"


class OwedError(SpeculationError):
    """The decision stands, but some of what follows from it could not be done."""

    def __init__(self, debts: list[Debt]) -> None:
        super().__init__(debts)
        self.debts = debts

    def __str__(self) -> str:
        advice = "guard.recover() tries again; guard.resolve(debt, happened=...) records a fact"
        return _listing("this is still owed:", self.debts, advice)


class OutcomeUnknownError(OwedError):
    """A call may or may not have happened. It keeps its key, and is settled later."""

    def __str__(self) -> str:
        debt = self.debts[0]
        return f"{debt.effect} ({debt.intent}), key {debt.key}, may have happened: {debt.reason}"


_LISTED = 20


def _listing(heading: str, items: list[Tainted] | list[Debt], advice: str) -> str:
    lines = [f"  {item}" for item in items[:_LISTED]]
    if len(items) > _LISTED:
        lines.append(f"  and {len(items) - _LISTED:,} more")
    return "\n".join([heading, *lines, advice])
