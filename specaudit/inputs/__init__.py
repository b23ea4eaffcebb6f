"""Which histories a set of paths amounts to, and how each is opened."""

from specaudit.adapters.recognition import JOURNAL
from specaudit.inputs.discovery import find_sources
from specaudit.inputs.sources import Answer, Audited, Inputs, LoadedHistory, Source, problems_of

__all__ = [
    "JOURNAL",
    "Answer",
    "Audited",
    "Inputs",
    "LoadedHistory",
    "Source",
    "find_sources",
    "problems_of",
]
