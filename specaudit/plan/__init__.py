"""From the graph and a choice of winners: what to undo, restore, flush and re-derive."""

from specaudit.plan.owed import Plan, Restore, owed
from specaudit.plan.unwanted import Reason

__all__ = ["Plan", "Reason", "Restore", "owed"]
