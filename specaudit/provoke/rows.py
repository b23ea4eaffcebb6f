"""The rows that a run appended to local tables, such as `payouts.csv`, and not to logs."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress

from specaudit.recorder import words
from specaudit.recorder.facts import FileAccess

_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson")
_MOST_BYTES = 1 << 20
_TIME = re.compile(r"\d:\d\d|\b1\d{9}")


class Tables:
    """The tables of one program. A record has no content, so read them as soon as a run ends."""

    def __init__(self) -> None:
        # The program looks into these before it appends, so it may well allow for a repeat.
        self._consulted: set[str] = set()

    def new_rows(self, accesses: list[FileAccess]) -> Iterator[tuple[FileAccess, str]]:
        """Each row, with the run's first append to its file."""
        appends: dict[str, FileAccess] = {}
        for fact in accesses:
            if fact.op == "append":
                appends.setdefault(fact.path, fact)
            elif fact.op == "read" and fact.path not in appends:
                self._consulted.add(fact.path)
        for path, fact in appends.items():
            name = os.path.basename(path)
            is_table = name.lower().endswith(_TABLES) and not _is_of_attempts(name)
            if is_table and path not in self._consulted and os.path.isfile(path):
                with suppress(OSError), open(path, "rb") as stream:
                    stream.seek(fact.size or 0)
                    rows = stream.read(_MOST_BYTES).decode(errors="replace").splitlines()
                    yield from ((fact, row) for row in rows if _is_record(row))


def _is_record(row: str) -> bool:
    """A row that has the time of day, or tells of an attempt, may be meant for each attempt."""
    return bool(row.strip()) and not _TIME.search(row) and not _is_of_attempts(row)


def _is_of_attempts(text: str) -> bool:
    return words.says(text, words.LOGGING | words.FAILING | words.COUNTING | words.NARRATING)
