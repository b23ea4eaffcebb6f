"""A journal that was saved as spread-out JSON, or that a log collector wrapped, as plain lines."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Iterator

from specaudit.journal.events import EVENT_TYPES
from specaudit.text import counted

Lines = Iterable[tuple[int, str]]  # each with its number in the file
Complain = Callable[[int, str], None]

_TYPE = rf'\\?"type\\?"\s*:\s*\\?"(?i:{"|".join(EVENT_TYPES)})\\?"'
# Where docker and Fluentd, CloudWatch, Google Cloud, journald and Loki put a line of output.
_ENVELOPES = ("log", "message", "@message", "jsonPayload", "textPayload", "MESSAGE", "line")
_ENVELOPE = rf'"(?:{"|".join(_ENVELOPES)})"\s*:\s*"?\{{'
# A time or a pod's name, as kubectl, docker compose and `aws logs tail` put before each line.
_PREFIX = r'(?!\s*(?:#|//))[^{}"\n]*?[^\s{}",\[][ \t]+(?=\{\s*")'
_CONTAINER_LOG = re.compile(r"\S+ std(?:out|err) (?P<tag>[PF]) ")  # P: the line goes on
_LIST = re.compile(r'\[|\{[^\[{}]*?"(?:events|logEvents|entries)"\s*:\s*\[')
_VALUE_START = re.compile(r"[^\s,\ufeff]")


def unwrapper(lines: list[str]) -> Callable[[Lines, Complain], Lines] | None:
    """What gives one event a line, if the first lines of a file show that it needs that."""
    line = next((line for line in lines if re.search(_TYPE, line)), None)
    if line is None:
        return _tabled if any('""type""' in line for line in lines) else None
    start = "\n".join(lines[:8]).lstrip("\ufeff \t\n")
    is_list = re.match(rf"(?:{_LIST.pattern})\s*\{{", start) and not _is_event(lines[0])
    is_indented = re.match(r"\{[ \t]*\n|\{.*,[ \t]*\n\s*\"", start)
    # Kinesis Firehose and `jq -j` put nothing between two values.
    is_run_together = not any(lines[1:]) and start.startswith("{") and '}{"' in start
    if is_list or is_indented or is_run_together:
        return _spread
    if (envelope := re.search(_ENVELOPE, line)) and not re.search(_TYPE, line[: envelope.start()]):
        return None if _is_event(line) else _enveloped
    return _prefixed if re.match(_PREFIX, line) else None


def _is_event(line: str) -> bool:
    try:
        return str(json.loads(line)["type"]).lower() in EVENT_TYPES
    except (ValueError, LookupError, TypeError, RecursionError):
        return False


def _prefixed(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A log with a time or a container's name before each line."""

    def pieces() -> Iterator[tuple[int, str, bool]]:
        prefixed = re.compile(_PREFIX).match
        for number, line in lines:
            logged = _CONTAINER_LOG.match(line)
            prefix = logged or prefixed(line)
            is_partial = logged is not None and logged["tag"] == "P"
            yield number, line[prefix.end() if prefix else 0 :], is_partial

    return _only_json(_joined(pieces()), complain)


def _enveloped(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A log in which each line is a JSON object that holds the program's line."""

    def pieces() -> Iterator[tuple[int, str, bool]]:
        for number, line in lines:
            try:
                envelope = json.loads(line)
            except (ValueError, RecursionError):
                envelope = {}
            content = _content(envelope, line)
            # docker cuts a long line in pieces, of which only the last ends in a line break.
            is_piece = content is not line and "log" in envelope and not content.endswith("\n")
            yield number, content, is_piece and len(content.encode(errors="replace")) > 16_000

    return _only_json(_joined(pieces()), complain)


def _tabled(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A log as CSV, as CloudWatch's console exports it."""

    def messages() -> Iterator[tuple[int, str]]:
        rows, done = csv.reader(f"{line}\n" for _, line in lines), 0
        try:
            for row in rows:
                message = next((cell for cell in row if cell.startswith("{")), None)
                if message or done:  # else it is the header
                    yield done + 1, (message or "".join(row)).strip()
                done = rows.line_num
        except csv.Error as error:
            complain(done + 1, f"bad CSV, so reading stopped here: {error}")

    return _only_json(messages(), complain)


def _joined(pieces: Iterable[tuple[int, str, bool]]) -> Iterator[tuple[int, str]]:
    """Whole lines, from pieces that each say whether their line goes on."""
    first, held = 0, []
    for number, piece, is_partial in pieces:
        first = first or number
        held.append(piece)
        if not is_partial:
            yield first, "".join(held).strip()
            first, held = 0, []
    if held:
        yield first, "".join(held)


def _only_json(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """A program's other output gets one message, however much of it the log holds."""
    first, count = 0, 0
    for number, line in lines:
        if line and not line.startswith("{"):
            first, count = first or number, count + 1
        else:
            yield number, line
    if count:
        complain(
            first,
            f"this log of docker, kubectl, CloudWatch or the like holds {counted(count, 'line')} "
            "of other output; pass it through `grep type` to keep only the journal",
        )


def _content(value: object, text: str) -> str:
    """What an envelope holds, or the text of a value that is no envelope."""
    if isinstance(value, dict) and str(value.get("type")).lower() not in EVENT_TYPES:
        for name in _ENVELOPES:
            if isinstance(content := value.get(name), str | dict):
                return content if isinstance(content, str) else json.dumps(content)
    return text


def _spread(lines: Lines, complain: Complain) -> Iterator[tuple[int, str]]:
    """JSON that does not keep to one value a line."""
    text = "\n".join(line for _, line in lines)
    line, done = 1, 0
    try:
        for start, end, value in _values(text):
            line, done = line + text.count("\n", done, start), start
            yield line, _content(value, text[start:end]).replace("\n", " ")
    except json.JSONDecodeError as error:
        is_cut = error.pos >= len(text.rstrip()) or "Unterminated" in error.msg
        reason = "it is cut short" if is_cut else error.msg
        complain(error.lineno, f"bad JSON, so reading stopped here: {reason}")
    except (RecursionError, ValueError):
        complain(line, "bad JSON, so reading stopped here: it is nested too deep, or too long")


def _values(text: str) -> Iterator[tuple[int, int, object]]:
    """Each value with its span. A list of events gives its items."""
    decode = json.JSONDecoder().raw_decode
    end = 0
    while (start := _next_value(text, end)) < len(text):
        opened = _LIST.match(text, start)
        if opened is None or re.search(_TYPE, opened[0]):
            value, end = decode(text, start)
            yield start, end, value
            continue
        item = _next_value(text, opened.end())
        while not text.startswith("]", item):
            value, end = decode(text, item)
            yield item, end, value
            item = _next_value(text, end)
        end = item + 1 if opened[0] == "[" else decode(text, start)[1]


def _next_value(text: str, start: int) -> int:
    found = _VALUE_START.search(text, start)
    return found.start() if found else len(text)
