"""Audit the journals of speculative agent runs for what a rollback did not take back."""

__version__ = "0.1.0"
