from specaudit.auditor.outcome import Summary, summarise

__all__ = ["Summary", "summarise"]
