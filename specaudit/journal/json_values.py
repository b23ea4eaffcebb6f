"""Walks JSON that does not keep to one value a line."""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

Complain = Callable[[int, str], None]  # takes a line's number and what is wrong there
OpenList = Callable[[str, int], int | None]

NOT_TEXT = "the bytes are not UTF-8 text; save the file as UTF-8"
_VALUE_START = re.compile(r"[^\s,\ufeff]")


def json_values(
    text: str, first_line: int, complain: Complain, open_list: OpenList = lambda text, start: None
) -> Iterator[tuple[Any, str, int]]:
    """Each value with its own text and its first line, up to the first damage.

    `open_list` gets the start of each value. If it returns the place after a `[` in that value,
    the items of that list are given in place of the value.
    """
    line, counted = first_line, 0
    try:
        for value, start, end in _spans(text, open_list):
            line, counted = line + text.count("\n", counted, start), start
            yield value, text[start:end], line
    except json.JSONDecodeError as error:
        complain(first_line + error.lineno - 1, explain(error))
    except (RecursionError, ValueError):
        complain(line, "bad JSON: it is nested too deep, or a number is too long")


def explain(error: json.JSONDecodeError) -> str:
    """What `json` or `orjson` found wrong, for a user."""
    is_at_the_end = error.pos >= len(error.doc.rstrip()) > 0
    if is_at_the_end or re.search("(?i)end of data|unterminated", error.msg):
        return "bad JSON: it is cut short (a torn write, or an export that did not finish)"
    return NOT_TEXT if "UTF-8" in error.msg else f"bad JSON: {error.msg}"


def _spans(text: str, open_list: OpenList) -> Iterator[tuple[Any, int, int]]:
    decode = json.JSONDecoder().raw_decode
    end = 0
    while (start := _next_value(text, end)) < len(text):
        if (inside := open_list(text, start)) is None:
            value, end = decode(text, start)
            yield value, start, end
            continue
        while not text.startswith("]", item := _next_value(text, inside)):
            value, inside = decode(text, item)
            yield value, item, inside
        end = item + 1 if text[start] == "[" else decode(text, start)[1]


def _next_value(text: str, start: int) -> int:
    found = _VALUE_START.search(text, start)
    return found.start() if found else len(text)
