"""Tells from the head of a file which tool wrote it."""

import os
import re

from specaudit.files import find_files, read_lines
from specaudit.journal.events import EVENT_TYPES

SQLITE_MAGIC = b"SQLite format 3\0"
TOOL_LIST = "mcp"
ANY_SUFFIX = (".jsonl", ".json", ".db", ".sqlite", ".sqlite3")
_HEAD_LENGTH = 4096
_FILES_TRIED = 20
_SIGNS = {
    "langgraph": r'^\W*"fact"\s*:',
    "otlp": r'"(resource|scope)Spans"\s*:|"context"\s*:\s*\{\s*"trace_id"',
    "temporal": r'EVENT_TYPE_WORKFLOW_EXECUTION_STARTED|"[wW]orkflowExecutionStarted',
    "journal": rf'(?i)"type"\s*:\s*"({"|".join(EVENT_TYPES)})"',
    TOOL_LIST: r'"tools"\s*:\s*\[|"input_?[sS]chema"\s*:',
}


def recognise(file: str) -> str | None:
    """`"journal"`, one of the adapters' formats, or None. A pipe is left unread."""
    kind = kind_of(file)
    return None if kind == TOOL_LIST else kind


def recognise_folder(path: str) -> str | None:
    """The format of the first file in a folder that has one."""
    files = find_files([path], ANY_SUFFIX, lambda _: None) if os.path.isdir(path) else []
    return next(filter(None, map(recognise, files[:_FILES_TRIED])), None)


def kind_of(file: str) -> str | None:
    """A file's format, or `TOOL_LIST` for an MCP server's list of tools."""
    if not os.path.isfile(file):
        return None
    if is_sqlite(file):
        return "langgraph"
    _, lines = next(read_lines(file, lambda _: None, max_length=1 << 30), (0, []))
    head = "\n".join(lines).lstrip()[:_HEAD_LENGTH]
    signs = [(m.start(), name) for name, sign in _SIGNS.items() if (m := re.search(sign, head))]
    return min(signs)[1] if signs else None


def is_sqlite(file: str) -> bool:
    """Whether this is a file on disk that starts as an SQLite database does."""
    if not os.path.isfile(file):
        return False
    try:
        with open(file, "rb") as stream:
            return stream.read(len(SQLITE_MAGIC)) == SQLITE_MAGIC
    except OSError:
        return False
