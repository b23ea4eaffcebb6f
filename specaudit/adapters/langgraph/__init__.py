"""The name under which the table of sources still knows `specaudit.adapters.record`."""

from importlib import import_module
from typing import Any


def __getattr__(name: str) -> Any:
    if name in ("SUFFIXES", "ONE_HISTORY", "read", "transcribe"):
        return getattr(import_module("specaudit.adapters.record"), name)
    raise AttributeError(name)
