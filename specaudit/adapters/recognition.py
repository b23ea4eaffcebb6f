"""Tells from a file's content which tool wrote it."""

import mmap
import os
import re
from contextlib import suppress

from specaudit.adapters import FORMATS
from specaudit.files import is_stream, read_head, read_text
from specaudit.journal.decoding import decode_plain
from specaudit.journal.events import Note, Read, Write
from specaudit.journal.reader import Journal
from specaudit.journal.wrappers import EVENT_SIGN

JOURNAL = "journal"
TOOL_LIST = "mcp"
_SQLITE = "SQLite format 3\0"
_TOOL_LIST = r'"tools"\s*:\s*\[|"input_?[sS]chema"\s*:'
# A fork or a call, with its own fields near by, under any escaping of quotes.
_SURE_SIGN = (
    r'(?s)"type\\*"+: ?\\*"+(?:fork\b.{0,999}"branches\\*"+: ?\['
    r'|effect\b(?=.{0,999}"(?:intent|args)\\*"+:).{0,999}"effect\\*"+:)'
)
_LOG_NAME = r"(?i)(\.(jsonl|ndjson|log|out|txt|csv)([._-][\d._-]+)?|^[^.]*)(\.gz|\.zst)?$"


def recognise(file: str, head: str, *, is_named: bool = True) -> str | None:
    """`"journal"`, one of the adapters' formats, or None.

    It takes more to recognise a file that was only found in a folder, and not named by the user.
    """
    with suppress(ValueError, RecursionError):
        # The usual case, and much the quicker.
        if not isinstance(decode_plain(head.partition("\n")[0]), Note):
            return JOURNAL
    if head.startswith(_SQLITE):
        marks = {name: each.database for name, each in FORMATS.items() if each.database}
        known = (name for name, mark in marks.items() if is_named or _database_holds(file, mark))
        return next(known, None)
    # A document or a program may quote a journal or a trace. Only a log has text before its data.
    is_log = is_named or bool(re.search(_LOG_NAME, os.path.basename(file)))
    if not (is_log or head.lstrip().startswith(("{", "["))):
        return None
    if EVENT_SIGN.search(head) and _holds_events(Journal.from_text(head)):
        return JOURNAL
    # A signature mostly stands at the very start, and to search for the others takes long.
    if (signed := _first_signature(head[:1024]) or _first_signature(head)) or is_stream(file):
        return signed
    # Any amount of other output may come first.
    may_hold_events = False
    for text in read_text(file):
        if is_log and (signed := _first_signature(text)):
            return signed
        if is_log and re.search(_SURE_SIGN, text):
            return JOURNAL  # if its wrapper is an unknown one, that is an error and not a skip
        may_hold_events = may_hold_events or bool(EVENT_SIGN.search(text))
    return JOURNAL if may_hold_events and _holds_events(Journal.from_file(file)) else None


def _first_signature(text: str) -> str | None:
    found = {name: re.search(each.signature, text) for name, each in FORMATS.items()}
    return min(((at.start(), name) for name, at in found.items() if at), default=(0, None))[1]


def _holds_events(journal: Journal) -> bool:
    """Other data has notes, reads and writes too, so those count only if they name a branch."""
    has_accesses = False
    for _, event in journal:
        if event.branch is not None or not isinstance(event, Note | Read | Write):
            return True
        has_accesses |= not isinstance(event, Note)
    return has_accesses and not journal.problems


def kind_of(file: str) -> str | None:
    """A file's format, or `TOOL_LIST` for an MCP server's list of tools."""
    try:
        head = read_head(file)
    except OSError:
        return None
    return recognise(file, head, is_named=False) or (
        TOOL_LIST if re.search(_TOOL_LIST, head) else None
    )


def is_sqlite(file: str) -> bool:
    """Whether this is a file on disk that starts as an SQLite database does."""
    with suppress(OSError):
        return os.path.isfile(file) and read_head(file).startswith(_SQLITE)
    return False


def _database_holds(file: str, mark: bytes) -> bool:
    """Opening a database can leave files beside it, so its bytes are searched, and its log's."""
    for path in filter(os.path.isfile, (file, f"{file}-wal")):
        with suppress(OSError, ValueError), open(path, "rb") as stream:
            if mmap.mmap(stream.fileno(), 0, access=mmap.ACCESS_READ).find(mark) >= 0:
                return True
    return False
