"""Which histories a set of paths amounts to, and how each is opened."""

from specaudit.adapters.recognition import JOURNAL
from specaudit.inputs.discovery import InputOptions, Paths, find_inputs
from specaudit.inputs.evidence import Duration, Evidence, Ledgers
from specaudit.inputs.sources import Answer, Inputs, LoadedHistory, Source, problems_of

__all__ = [
    "JOURNAL",
    "Answer",
    "Duration",
    "Evidence",
    "InputOptions",
    "Inputs",
    "Ledgers",
    "LoadedHistory",
    "Paths",
    "Source",
    "find_inputs",
    "problems_of",
]
