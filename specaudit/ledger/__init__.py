"""A service's own export as evidence: reading it, and joining it with a journal."""

from specaudit.ledger.export import Export
from specaudit.ledger.join import Ledger

__all__ = ["Export", "Ledger"]
