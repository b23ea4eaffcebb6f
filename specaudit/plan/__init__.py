"""From the graph and a choice of winners: what to undo, restore, flush and re-derive."""

from specaudit.plan.owed import Plan, Restore, owed

__all__ = ["Plan", "Restore", "owed"]
