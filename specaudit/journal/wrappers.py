"""A journal that was saved as spread-out JSON, or that a log collector wrapped, as plain lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

from specaudit.journal.events import EVENT_TYPES
from specaudit.journal.json_values import Complain, json_values
from specaudit.text import counted

Lines = Iterable[tuple[int, str]]  # each with its number in the file

# An event's `type`, also where JSON or CSV has escaped its quotes.
EVENT_SIGN = re.compile(rf'"type\\?"+\s*:\s*\\?"+(?i:{"|".join(EVENT_TYPES)})\\?"')
# Where docker and Fluentd, CloudWatch, Google Cloud, journald and Loki put a line of output.
_ENVELOPES = ("log", "message", "@message", "jsonPayload", "textPayload", "MESSAGE", "line")
_ENVELOPE = re.compile(rf'"(?:{"|".join(_ENVELOPES)})"\s*:\s*["{{]')
# A time, a pod's name or a level, as kubectl, docker compose and `logging` put before each line.
_PREFIX = re.compile(r'(?!\s*(?:#|//|\[?\s*\{))[^{}"\n]+(?=\{\s*")')
_CONTAINER_PREFIX = re.compile(r"\S+ std(?:out|err) (?P<tag>[PF]) ")  # P: the line goes on
_COLOUR = re.compile(r"\x1b\[[\d;]*m")
_LIST = re.compile(r'\[|\{[^\[{}]*?"(?:events|logEvents|entries)"\s*:\s*\[')
_CSV_HEADER = re.compile(r'[^{\n]*,"?@?message\b')
_DOCKER_PIECE = 16_000  # bytes, past which docker cuts a line


def unwrapper(lines: list[str]) -> Callable[[Lines, Complain], Lines] | None:
    """What gives one event a line, if the first lines of a file show that it needs that."""
    if not lines or _is_event(lines[0]):
        return None
    signed = list(islice(filter(EVENT_SIGN.search, lines), 8))
    start = "\n".join(lines[:8]).lstrip("\ufeff \t\n")
    is_list = re.match(rf"(?:{_LIST.pattern})\s*\{{", start)
    is_indented = re.match(r"\{[ \t]*\n|\{.*,[ \t]*\n\s*\"", start)
    # Kinesis Firehose and `jq -j` put nothing between two values.
    is_run_together = not any(lines[1:]) and start.startswith("{") and '}{"' in start
    if is_list or is_indented or is_run_together:
        read = _spread
    elif '""type""' in signed[0] if signed else _CSV_HEADER.match(start):
        read = _tabled
    # With no event so far, this may be a log that begins with other output.
    elif not signed or any(map(_is_wrapped_event, signed)):
        read = _logged
    else:
        return None
    return lambda lines, complain: _only_events(read(lines, complain), complain)


def _spread(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """JSON that does not keep to one value a line. A list of events gives its items."""

    def open_list(text: str, start: int) -> int | None:
        opened = _LIST.match(text, start)
        return opened.end() if opened and not EVENT_SIGN.search(opened[0]) else None

    whole = "\n".join(line for _, line in lines)
    for _, text, number in json_values(whole, 1, complain, open_list):
        yield number, _content(text).replace("\n", " ")


def _tabled(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A log as CSV, as CloudWatch's console exports it."""
    rows, done = csv.reader(f"{line}\n" for _, line in lines), 0
    try:
        for row in rows:
            message = next((cell for cell in row if cell.startswith("{")), None)
            if message or done:  # else it is the header
                yield done + 1, message or "".join(row)
            done = rows.line_num
    except csv.Error as error:
        complain(done + 1, f"bad CSV, so reading stopped here: {error}")


def _logged(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A log with a prefix or a JSON envelope on each line. A long line may come in pieces."""
    first, pieces = 0, []
    for number, line in lines:
        piece, goes_on = _piece(line)
        first = first or number
        pieces.append(piece)
        if not goes_on:
            yield first, "".join(pieces)
            first, pieces = 0, []
    if pieces:
        yield first, "".join(pieces)


def _piece(line: str) -> tuple[str, bool]:
    """What the program wrote of one line of a log, and whether its own line goes on."""
    line = _COLOUR.sub("", line)
    if prefix := _CONTAINER_PREFIX.match(line):
        return line[prefix.end() :], prefix["tag"] == "P"
    if prefix := _PREFIX.match(line):
        return line[prefix.end() :], False
    content = _content(line)
    # Only the last of docker's pieces ends in a line break.
    is_open = content != line and '"log"' in line and not content.endswith("\n")
    return content, is_open and len(content.encode(errors="replace")) > _DOCKER_PIECE


def _content(text: str) -> str:
    """What an envelope holds. Any other text stays as it is."""
    fields = _fields(text) if _ENVELOPE.search(text) else {}
    for name in _ENVELOPES if fields and not _has_event_type(fields) else ():
        if isinstance(content := fields.get(name), str | dict):
            return content if isinstance(content, str) else json.dumps(content)
    return text


def _only_events(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A program's other output gets one message, however much of it the log holds."""
    has_begun, first_other, others = False, None, 0
    for number, line in lines:
        line = line.strip().removeprefix("\ufeff")
        has_begun = has_begun or (line.startswith("{") and _is_event(line))
        may_be_torn = number == 1 and line.endswith("}")  # as a slice's first line is
        if may_be_torn or (has_begun and line.startswith("{")):
            yield number, line
        elif line:
            first_other, others = first_other or (number, line), others + 1
    if first_other and not has_begun:
        yield first_other  # the reader says why this is no journal
    elif first_other:
        complain(
            first_other[0],
            f"this log of docker, kubectl, CloudWatch or the like holds {counted(others, 'line')} "
            "of other output; pass it through `grep type` to keep only the journal",
        )


def _is_wrapped_event(line: str) -> bool:
    piece, goes_on = _piece(line)
    return piece != line and (goes_on or _is_event(piece))


def _is_event(line: str) -> bool:
    return _has_event_type(_fields(line))


def _has_event_type(fields: dict[str, object]) -> bool:
    return str(fields.get("type")).strip().lower() in EVENT_TYPES


def _fields(text: str) -> dict[str, object]:
    try:
        value = json.loads(text)
    except (ValueError, RecursionError):
        return {}
    return value if isinstance(value, dict) else {}
