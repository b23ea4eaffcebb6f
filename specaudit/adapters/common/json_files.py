"""Reads other tools' JSON files: one value a line, or values spread over many lines."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from operator import itemgetter
from typing import Any, NamedTuple

import orjson
from msgspec.json import Decoder

from specaudit.errors import Problem
from specaudit.files import OnProblem, display_name, read_lines
from specaudit.journal.decoding import mend_escapes

MAX_LINE_LENGTH = 512 << 20  # an exporter may write a whole history on one line
_NOT_TEXT = "the bytes are not UTF-8 text; save the file as UTF-8"
_GAP = re.compile(r"[\s\ufeff]*")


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
    path: str, report: OnProblem, typed: Decoder[Any] | None = None
) -> Iterator[Document]:
    """Each JSON value in a file. A bad line is reported, and the next one is read.

    A line that fits `typed` is decoded by it, which is much quicker than converting it afterwards.
    """
    runs = read_lines(path, report, max_length=MAX_LINE_LENGTH)
    lines = chain.from_iterable(enumerate(run, first) for first, run in runs)
    is_first = True
    for number, line in lines:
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
                rest = mend_escapes("\n".join([line, *map(itemgetter(1), lines)]))
                yield from _spread(rest, display_name(path), number, report)
                return
            report(Problem(display_name(path), number, _explain(error)))
            if is_first and not line.lstrip().startswith(("{", "[")):
                return  # it is no JSON file, and one message says so
        is_first = False


def damage(error: Exception) -> str:
    """What msgspec found wrong with a value, without its markup."""
    return str(error).replace("`", "'").replace("$.", "")


def _spread(text: str, name: str, first_line: int, report: OnProblem) -> Iterator[Document]:
    decode = json.JSONDecoder().raw_decode
    end, line, counted = 0, first_line, 0
    while (gap := _GAP.match(text, end)) and (start := gap.end()) < len(text):
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decode(text, start)
            text[start:end].encode()  # unlike orjson, this decoder lets bad bytes through
        except UnicodeError:
            report(Problem(name, line, _NOT_TEXT))
            return
        except json.JSONDecodeError as error:
            report(Problem(name, first_line + error.lineno - 1, _explain(error)))
            return
        except (RecursionError, ValueError):
            report(Problem(name, line, "bad JSON: it is nested too deep, or a number is too long"))
            return
        yield Document(value, text[start:end], line)


def _explain(error: json.JSONDecodeError) -> str:
    if re.search("(?i)end of data|unterminated", error.msg) or error.pos >= len(error.doc) > 0:
        return "bad JSON: it is cut short (a torn write, or an export that did not finish)"
    if "UTF-8" in error.msg:
        return _NOT_TEXT
    return f"bad JSON: {error.msg}"
