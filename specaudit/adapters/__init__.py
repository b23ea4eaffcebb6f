"""Other tools' records as journal events. An adapter is imported only when it is asked for.

To add a source, write a module that follows `Adapter`, and give it a row in `FORMATS`.
"""

from collections.abc import Iterator, Sequence
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple, Protocol, cast

from specaudit.config import Policy
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.journal.history import Entry

if TYPE_CHECKING:
    from specaudit.adapters.common.transcript import Transcript

__all__ = ["ALIASES", "FORMATS", "Adapter", "Format", "format_named", "load", "read"]


class Adapter(Protocol):
    """What each source's module provides."""

    def transcribe(self, files: Sequence[str], policy: Policy) -> "Transcript":
        """What the files of one history show to have happened."""


class Format(NamedTuple):
    """How to know one source's files, and who reads them. Each pattern is a regular expression."""

    reader: str  # the module
    signature: str  # found near the start of each file
    suffixes: tuple[str, ...]  # with --from, a folder's files of these endings must be its own
    database: bytes | None = None  # found in an SQLite database that it reads
    one_history: bool = False  # all its files are one history; else each is its own
    # Two files are parts of one history if one continues something that it did not make, and the
    # other makes or continues that too. Each pattern's group is the id of such a thing.
    makes: str | None = None
    continues: str | None = None


_ID = r'\s*:\s*"([^"]+)"'
FORMATS = {
    "langgraph": Format(
        "specaudit.adapters.record",
        r'^\W*"fact"\s*:\s*"[a-z]+"|"fact"\s*:\s*"opened"',
        (".jsonl", ".db", ".sqlite", ".sqlite3"),
        database=b"checkpoint_ns",
        makes=rf'"fact"\s*:\s*"(?:checkpoint|update)"[^{{\n]*?"id"{_ID}',
        continues=rf'"fact"\s*:\s*"(?:run|update)"[^{{\n]*?"(?:start|parent)"{_ID}',
    ),
    "temporal": Format(
        "specaudit.adapters.temporal",
        r'"[wW]orkflowExecutionStarted|"event_?[tT]ype"\s*:\s*"(EVENT_TYPE_|WorkflowTask)',
        (".json",),
        one_history=True,
    ),
    "otlp": Format(
        "specaudit.adapters.otlp",
        r'"(resource|scope|instrumentation_?[lL]ibrary)_?[sS]pans"\s*:'
        r'|"context"\s*:\s*\{\s*"trace_id"'  # the Python SDK's console exporter
        r'|"batches"\s*:\s*\[\s*\{\s*"resource"'  # Tempo
        r'|"spanID"[^{}]{0,200}"operationName"|"operationName"[^{}]{0,200}"spanID"',  # Jaeger
        (".jsonl", ".json"),
        makes=rf'"span(?:Id|_id)"{_ID}',
        continues=rf'"parent(?:SpanId|_span_id|_id)"{_ID}',
    ),
}
# Journals and reports store the name "langgraph" for a record of any program.
ALIASES = {"record": "langgraph"}
# A blind spot that ends in a file's name. Such a file meets no requirement.
EMPTY_RECORDING = "the newest recording, which holds no call, in "


def format_named(name: str) -> str:
    """The key in `FORMATS` that a user means."""
    if (known := ALIASES.get(name, name)) not in FORMATS:
        names = [*ALIASES, *FORMATS]
        hint = did_you_mean(name, names) or f"; the formats are {', '.join(names)}"
        raise UsageError(f"unknown format {name!r}{hint}")
    return known


def read(name: str, files: Sequence[str], policy: Policy) -> Iterator[Entry | Problem]:
    """The journal that the files of one history amount to under this policy."""
    from specaudit.adapters.common.mapping import journal

    return journal(load(name).transcribe(files, policy))


def load(name: str) -> Adapter:
    """The adapter for one of `FORMATS`."""
    return cast(Adapter, import_module(FORMATS[format_named(name)].reader))
