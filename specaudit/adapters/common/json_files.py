"""Reads other tools' JSON files: one value a line, or values spread over many lines."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import msgspec
import orjson

from specaudit.errors import Problem
from specaudit.files import OnProblem, display_name, read_lines
from specaudit.journal.decoding import mend_escapes
from specaudit.journal.json_values import NOT_TEXT, Complain, explain, json_values
from specaudit.redact import encodable

MAX_LINE_LENGTH = 512 << 20  # an exporter may write a whole history on one line


class Document(NamedTuple):
    """A JSON value, its text, and the line that it starts on."""

    value: Any
    text: str
    line: int

    def find(self, pattern: re.Pattern[str]) -> Iterator[tuple[str, int]]:
        """The first group of each match in the text, and its line."""
        line, counted = self.line, 0
        for found in pattern.finditer(self.text):
            line, counted = line + self.text.count("\n", counted, found.start()), found.start()
            yield found[1], line


def documents(
    path: str, report: OnProblem, typed: msgspec.json.Decoder[Any] | None = None
) -> Iterator[Document]:
    """Each JSON value in a file. A bad line is reported, and the next one is read.

    A line that fits `typed` is decoded by it, which is much quicker than converting it afterwards.
    """

    def complain(line: int, message: str) -> None:
        report(Problem(display_name(path), line, message))

    runs = read_lines(path, report, max_length=MAX_LINE_LENGTH)
    is_first = True
    for first, lines in runs:
        for number, line in enumerate(lines, first):
            if typed is not None:
                try:
                    yield Document(typed.decode(line), line, number)
                    is_first = False
                    continue
                except (ValueError, RecursionError):
                    pass  # the plain decoder says what is wrong, if anything is
            if not (line := mend_escapes(line).removeprefix("\ufeff")).strip():
                continue
            try:
                yield Document(orjson.loads(line), line, number)
            except orjson.JSONDecodeError as error:
                if is_first and line.rstrip().endswith(("{", "[", ",", "}")):
                    later = ("\n".join(run) for _, run in runs)
                    rest = "\n".join([line, *lines[number - first + 1 :], *later])
                    yield from _spread(mend_escapes(rest), number, complain)
                    return
                complain(number, explain(error))
                if is_first and not line.lstrip().startswith(("{", "[")):
                    return  # it is no JSON file, and one message says so
            is_first = False


def damage(error: Exception) -> str:
    """What msgspec found wrong with a value, without its markup."""
    return str(error).replace("`", "'").replace("$.", "")


def _spread(text: str, first_line: int, complain: Complain) -> Iterator[Document]:
    for document in map(Document._make, json_values(text, first_line, complain)):
        if encodable(document.text) != document.text:  # unlike orjson, `json` lets bad bytes pass
            complain(document.line, NOT_TEXT)
            return
        yield document
