"""The run-time guard: it writes the journal, and asks the auditor before each decision.

A program sees `api` and `handles`. Behind them, `admit` rules on each call and `send` makes it.
`merge` forks and decides units, `state` keeps what branches share, and `settle` pays what is owed.
All of them write through `journal`, which keeps its lines and values in a `storage`.
"""

from specaudit.guard.admit import Ticket
from specaudit.guard.api import SpeculationGuard
from specaudit.guard.effects import EffectSpec, Request
from specaudit.guard.errors import (
    BranchLostError,
    Debt,
    JournalError,
    NotAppliedError,
    OutcomeUnknownError,
    OwedError,
    SpeculationError,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
    Tainted,
)
from specaudit.guard.handles import Branch, Unit

__all__ = [
    "Branch",
    "BranchLostError",
    "Debt",
    "EffectSpec",
    "JournalError",
    "NotAppliedError",
    "OutcomeUnknownError",
    "OwedError",
    "Request",
    "SpeculationError",
    "SpeculationGuard",
    "SpeculationInvariantError",
    "SpeculativeDivergenceError",
    "Tainted",
    "Ticket",
    "Unit",
]
