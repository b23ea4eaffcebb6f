"""The run-time guard: it writes the journal, and asks the auditor before each decision.

`guard` and `handles` are what a program sees. Behind them, `admission` rules on calls, `courier`
makes them and `clerk` writes them down; `decisions` forks and merges, `state` keeps what branches
share, and `settlement` pays what the plan says is owed. All of them write through `books`.
"""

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
from specaudit.guard.guard import SpeculationGuard
from specaudit.guard.handles import Branch, Unit
from specaudit.guard.ticket import Ticket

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
