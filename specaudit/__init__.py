"""Audit the journals of speculative agent runs for what a rollback did not take back."""

from importlib import import_module
from typing import TYPE_CHECKING

__version__ = "0.1.0"

if TYPE_CHECKING:
    from specaudit.auditor import Audit as Audit
    from specaudit.auditor import Finding as Finding
    from specaudit.auditor import audit as audit
    from specaudit.config import Config as Config
    from specaudit.errors import Problem as Problem
    from specaudit.errors import UsageError as UsageError
    from specaudit.guard import Branch as Branch
    from specaudit.guard import BranchLostError as BranchLostError
    from specaudit.guard import Debt as Debt
    from specaudit.guard import EffectSpec as EffectSpec
    from specaudit.guard import JournalError as JournalError
    from specaudit.guard import NotAppliedError as NotAppliedError
    from specaudit.guard import OutcomeUnknownError as OutcomeUnknownError
    from specaudit.guard import OwedError as OwedError
    from specaudit.guard import Request as Request
    from specaudit.guard import SpeculationError as SpeculationError
    from specaudit.guard import SpeculationGuard as SpeculationGuard
    from specaudit.guard import SpeculationInvariantError as SpeculationInvariantError
    from specaudit.guard import SpeculativeDivergenceError as SpeculativeDivergenceError
    from specaudit.guard import Tainted as Tainted
    from specaudit.guard import Ticket as Ticket
    from specaudit.guard import Unit as Unit
    from specaudit.journal.events import EffectClass as EffectClass
    from specaudit.journal.writer import JournalWriter as JournalWriter
else:
    # Imported on first use: pytest loads our plugin, and so this package, on every run.
    _HOMES = {
        "Audit": "auditor",
        "Finding": "auditor",
        "audit": "auditor",
        "Config": "config",
        "Problem": "errors",
        "UsageError": "errors",
        "Branch": "guard",
        "BranchLostError": "guard",
        "Debt": "guard",
        "EffectSpec": "guard",
        "JournalError": "guard",
        "NotAppliedError": "guard",
        "OutcomeUnknownError": "guard",
        "OwedError": "guard",
        "Request": "guard",
        "SpeculationError": "guard",
        "SpeculationGuard": "guard",
        "SpeculationInvariantError": "guard",
        "SpeculativeDivergenceError": "guard",
        "Tainted": "guard",
        "Ticket": "guard",
        "Unit": "guard",
        "EffectClass": "journal.events",
        "JournalWriter": "journal.writer",
        "record": "recorder",
    }
    __all__ = sorted(_HOMES)

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__():
        return [*globals(), *_HOMES]
