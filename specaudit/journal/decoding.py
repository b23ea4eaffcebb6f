"""One line of text to one event, or to the reason why it is none."""

import math
import re
from collections.abc import Callable
from datetime import datetime
from itertools import accumulate
from typing import Any

import msgspec

from specaudit.errors import BadLineError, did_you_mean
from specaudit.journal.events import EVENT_TYPES, LENIENT_FIELDS, EffectClass, Event, Header, Time
from specaudit.journal.spelling import check_spelling
from specaudit.redact import mask

MAX_JSON_DEPTH = 256
# A shorter line has no room for brackets that are nested too deep.
SHALLOW_LENGTH = 2 * MAX_JSON_DEPTH


class NotAnEventError(BadLineError):
    """The line does not even have the `type` of an event."""


def parse_number(digits: str) -> float:
    # One writer's 900.0 is another's 900, and their args are equal.
    number = float(digits)
    return int(number) if number.is_integer() else number


# Takes a line only in its usual spelling, at the speed of C. `decode` takes every spelling.
decode_plain: Callable[[str], Event] = msgspec.json.Decoder(Event, float_hook=parse_number).decode
_decode_json = msgspec.json.Decoder().decode
_decode_numbers = msgspec.json.Decoder(float_hook=parse_number).decode
_decode_digits = msgspec.json.Decoder(float_hook=str).decode


def decode(line: str) -> Event:
    """The event on a line, however it is spelled. Raises `BadLineError` with the reason."""
    line = mend_escapes(line)
    fields = parse_fields(line)
    kind = _event_type(fields)
    check_spelling(kind, fields)
    for name, value in fields.items():
        if type(value) is str:
            if (word := value.strip().lower()) in _WORDS.get(name, ()):
                fields[name] = word
            elif name == "ts":
                fields[name] = parse_time(value)
        elif name == "args":
            fields[name] = _decode_numbers(line)[name]
        elif value is not None and name in _TEXT_FIELDS[kind]:
            fields[name] = _spell(value, line, name)
    return _convert(fields, kind)


def _convert(fields: dict[str, Any], kind: type[Event]) -> Event:
    try:
        return msgspec.convert(fields, kind, strict=False)
    except msgspec.ValidationError as error:
        lenient = LENIENT_FIELDS.get(kind)
        if lenient in fields:
            return _convert({name: fields[name] for name in fields if name != lenient}, kind)
        raise BadLineError(_explain(str(error), fields)) from None


def mend_escapes(text: str) -> str:
    """JSON without the half of a surrogate pair that is left where text was cut in an emoji."""
    if "\\ud" not in text and "\\uD" not in text:
        return text
    return _ESCAPE.sub(lambda escape: "\ufffd" if escape["half"] else escape[0], text)


def is_too_deep(line: str) -> bool:
    """Whether the line nests more than `MAX_JSON_DEPTH` arrays and objects."""
    if line.count("[") + line.count("{") <= MAX_JSON_DEPTH:
        return False
    outside_strings = "".join(line.replace("\\\\", "").replace('\\"', "").split('"')[::2])
    steps = filter(None, map(_BRACKETS.get, outside_strings))
    return any(map(MAX_JSON_DEPTH.__lt__, accumulate(steps)))


_ESCAPE = re.compile(
    r"\\(?:\\|ud[89ab]\w\w\\ud[c-f]\w\w|(?P<half>ud[89a-f][0-9a-f]{2}))", re.IGNORECASE
)
_BRACKETS = {"[": 1, "{": 1, "]": -1, "}": -1}
_WORDS: dict[str, list[str]] = {
    "type": list(EVENT_TYPES),
    "class": list(EffectClass),
    "outcome": ["ok", "failed", "unknown"],
    "once_per": ["unit", "branch", "history"],
}
_NOT_TEXT = {
    *_WORDS,
    *LENIENT_FIELDS.values(),
    "args",
    "ts",
    "cost",
    "key_ttl",
    "keyless",
    "fenced",
    "speculative",
    "manual",
}
_TEXT_FIELDS = {
    kind: set(kind.__struct_encode_fields__)
    - _NOT_TEXT
    - ({"version"} if kind is Header else set())
    for kind in EVENT_TYPES.values()
}


def parse_word(name: str, text: str) -> str:
    """The word that a field such as `outcome` holds, in any letter case."""
    if (word := text.strip().lower()) not in _WORDS[name]:
        raise BadLineError(f"the field {name!r} is {_quoted(text)}; use {', '.join(_WORDS[name])}")
    return word


def _quoted(value: object) -> str:
    return repr(mask(str(value)[:4096])[:60])


def parse_fields(line: str) -> dict[str, Any]:
    if len(line) > SHALLOW_LENGTH and is_too_deep(line):
        raise BadLineError(f"the JSON is nested deeper than the limit of {MAX_JSON_DEPTH} levels")
    try:
        fields = _decode_json(line)
    except UnicodeError:
        raise NotAnEventError("the bytes are not UTF-8 text; save the file as UTF-8") from None
    except msgspec.DecodeError as error:
        raise NotAnEventError(_explain_json(str(error), line)) from None
    if not isinstance(fields, dict):
        raise NotAnEventError("expected a JSON object")
    return fields


def _explain_json(complaint: str, line: str) -> str:
    if "truncated" in complaint:
        return "bad JSON: the line is cut short (a torn write, or an object spread over lines)"
    if line.startswith(("#", "//", "```")):
        return "bad JSON: a journal has no comments or code fences; use a 'note' line"
    if "trailing characters" in complaint:
        return "bad JSON: text follows the first value (one event a line, with no comma after it)"
    reason = complaint.removeprefix("JSON is malformed: ")
    if re.search(r"[:,\[] *-?(NaN|Infinity)\b", line):
        reason += "; JSON has no NaN or Infinity"
    return f"bad JSON: {reason}"


def _event_type(fields: dict[str, Any]) -> type[Event]:
    name = fields.get("type")
    if name is None:
        for other, value in fields.items():
            if isinstance(value, str) and value.lower() in EVENT_TYPES:
                raise NotAnEventError(f"the field 'type' is missing; is {other!r} meant to be it?")
        raise NotAnEventError("the field 'type' is missing")
    word = str(name).strip().lower()
    if word not in EVENT_TYPES:
        hint = did_you_mean(word, EVENT_TYPES) or f"; the types are {', '.join(EVENT_TYPES)}"
        raise NotAnEventError(f"unknown type {_quoted(str(name).strip())}{hint}")
    return EVENT_TYPES[word]


def _spell(value: Any, line: str, name: str) -> Any:
    """Numbers as their digits, also in a list of names or a map of versions."""
    if type(value) is int:
        return str(value)
    if type(value) is list and all(type(item) is str for item in value):
        return value
    written = _decode_digits(line)[name]  # 1.10 is not 1.1
    if isinstance(written, list):
        return [_digits(item) for item in written]
    if isinstance(written, dict):
        return {key: _digits(item) for key, item in written.items()}
    return _digits(written)


def _digits(value: object) -> object:
    return str(value) if type(value) is int else value


def parse_time(text: str) -> Time:
    try:
        number = float(text)
    except ValueError:
        number = math.nan
    if math.isfinite(number):
        return number
    try:
        return datetime.fromisoformat(re.sub(" ?(UTC|GMT)$", "Z", text.strip().upper()))
    except ValueError:
        raise BadLineError(
            f"the field 'ts' is {_quoted(text)}; write an ISO 8601 time "
            "(2026-03-01T09:30:00Z) or a number of seconds"
        ) from None


def _explain(complaint: str, fields: dict[str, Any]) -> str:
    """msgspec's complaint, in the words of the journal format."""
    if missing := re.fullmatch(r"Object missing required field `(\w+)`", complaint):
        return f"a {fields['type']!r} line needs the field {missing[1]!r}"
    reason, _, path = complaint.rpartition(" - at `$.")
    name = re.split(r"\W", path)[0]
    if fields.get(name) is None:
        return f"a {fields['type']!r} line needs the field {name!r}"
    if name in _WORDS:
        return f"the field {name!r} is {_quoted(fields[name])}; use {', '.join(_WORDS[name])}"
    reason = reason.replace("`", "").replace(" | null", "").replace("Expected", "expected")
    return f"the field {name!r} is mistyped: {reason}"
