"""Moved to `summary`."""

from specaudit.report.summary import change_remarks, verdict_sentence

__all__ = ["change_remarks", "verdict_sentence"]
