"""Moved to `layout`."""

from specaudit.report.layout import aligned, column_widths, table

__all__ = ["aligned", "column_widths", "table"]
