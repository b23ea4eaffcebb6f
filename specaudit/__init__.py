"""Audit the journals of speculative agent runs for what a rollback did not take back."""

from importlib import import_module

__version__ = "0.1.0"

# Imported on first use: pytest loads our plugin, and so this package, on every run.
# Type checkers read `__init__.pyi`.
_NAMES = {
    "auditor": ["Audit", "Finding", "audit"],
    "config": ["Config"],
    "errors": ["Problem", "UsageError"],
    "guard": [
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
    ],
    "journal.events": ["EffectClass"],
    "journal.writer": ["JournalWriter"],
    "recorder": ["record"],
}
_HOMES = {name: home for home, names in _NAMES.items() for name in names}
__all__ = sorted(_HOMES)


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*globals(), *_HOMES]
