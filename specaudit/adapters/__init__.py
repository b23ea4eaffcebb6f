"""Other tools' records as journal events. An adapter is imported only when it is asked for."""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import Protocol, cast

from specaudit.adapters.recognition import recognise, recognise_folder
from specaudit.config import Policy
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.journal.history import Entry

__all__ = ["FORMATS", "Adapter", "load", "recognise", "recognise_folder"]

FORMATS: tuple[str, ...] = ("langgraph", "temporal", "otlp")


class Adapter(Protocol):
    """What each format's module provides."""

    SUFFIXES: tuple[str, ...]  # what a folder is searched for
    ONE_HISTORY: bool  # all the given files are one history; else each file is its own

    def read(self, files: Sequence[str], policy: Policy) -> Iterator[Entry | Problem]:
        """The journal that these files amount to under this policy."""


def load(name: str) -> Adapter:
    """The adapter for one of `FORMATS`."""
    if name not in FORMATS:
        hint = did_you_mean(name, FORMATS) or f"; the formats are {', '.join(FORMATS)}"
        raise UsageError(f"unknown format {name!r}{hint}")
    return cast(Adapter, import_module(f"{__name__}.{name}"))
