"""Reads one span by the table of frameworks: what it is, what it was given, and how it ended."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

import orjson

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import error_in
from specaudit.adapters.otlp.frameworks import FRAMEWORKS
from specaudit.adapters.otlp.spans import Failure, Role, Span
from specaudit.config import Policy
from specaudit.journal.decoding import mend_escapes

_HIDDEN = (None, "__REDACTED__", "<not specified>", "<not serializable>")
_CAPTURE = "turn on the instrumentation's capture of content, or give args_from in the policy"
_TOOL_IN_NAME = re.compile(r"^(execute_tool |(MCP send )?tools/call )")
_BUILT_IN = re.compile("|".join(one.built_in for one in FRAMEWORKS if one.built_in))
_OBJECT_ADDRESS = re.compile(r"<[\w.]+ object at 0x\w+>")
_CALL_PARTS = {"args", "kwargs", "sanitize_inputs_outputs"}
_SDK_ATTRIBUTE_LIMIT = 128
_CUT_METADATA = {"cut": True}  # stands for metadata that did not parse
RAISE_LIMIT = "raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_ATTRIBUTE_COUNT_LIMIT"
CANCELLED = Failure(("CancelledError",))
_PATTERNS = {
    kind: [re.compile(f"(?m)^(?:{p})") for one in FRAMEWORKS if (p := getattr(one, kind))]
    for kind in ("refused", "paused", "timed_out", "discarded")
}


class Keys:
    """The keys from the table that a span has, by what they hold.

    A file's spans have only a few different sets of attribute names, so the table is searched once
    for each set.
    """

    def __init__(self, attributes: tuple[str, ...], has_events: bool) -> None:
        names = set(attributes)

        def present(field: str) -> list[str]:
            listed = [key for one in FRAMEWORKS for key in getattr(one, field)]
            found = [key for key in listed if _is_among(key, names, has_events)]
            return sorted(found, key=lambda key: "/" in key)  # a span's own attributes come first

        marked = [one for one in FRAMEWORKS if one.marker in names]
        self.roles = [pair for one in FRAMEWORKS for pair in one.roles.items() if pair[0] in names]
        self.tool, self.call_id, self.session = map(present, ("tool", "call_id", "session"))
        self.args, self.result, self.status = map(present, ("args", "result", "status"))
        self.prompt, self.reply, self.metadata = map(present, ("prompt", "reply", "metadata"))
        self.envelopes = [keys for one in marked for keys in one.envelopes]
        self.blanks = [one.blank for one in marked if one.blank]
        self.capture = marked[0].capture if marked else _CAPTURE
        lacks_result = bool(self.args) and not any(key in names for key in self.result)
        self.never_returned = lacks_result and any(one.records_every_result for one in marked)
        self.cancelled = [
            (k, v) for one in FRAMEWORKS for k, v in one.cancelled.items() if k in names
        ]
        self.has_source = "code.file.path" in names or "code.filepath" in names


_keys_for = lru_cache(maxsize=4096)(Keys)


def classify(span: Span, policy: Policy) -> None:
    """Set a span's `keys`, `role` and `tool`, and a `failure` that its status does not show."""
    attributes = span.attributes
    keys = span.keys = _keys_for(tuple(attributes), bool(span.events))
    for blank in keys.blanks:
        if blank.items() <= attributes.items():
            attributes.update(dict.fromkeys(blank))
    was_cancelled = keys.never_returned
    for key, value in keys.cancelled:
        was_cancelled |= value in (None, attributes[key])
    if was_cancelled and span.failure is None:
        span.failure = CANCELLED
    if keys.metadata:
        attributes["metadata"] = _read_metadata(span)
    role = _role_by_name(span.name)
    for key, roles in keys.roles:
        role = role or roles.get(str(attributes[key]).lower())
    if role == "agent" and "tool.name" in attributes:
        role = "tool"  # OpenInference takes any LangChain run with "agent" in its name for one
    if policy.names_spans and (effect := policy.effect_of_span(span.name)):
        span.role, span.tool = "tool", effect
    elif role == "tool":
        span.role = role
        span.tool = str(first_of(span, keys.tool) or _TOOL_IN_NAME.sub("", span.name))
    elif not (role == "request" and span.is_server):
        span.role = role


@lru_cache(maxsize=4096)
def is_built_in(tool: str) -> bool:
    """Whether this is a framework's own tool, such as a handoff."""
    return bool(_BUILT_IN.fullmatch(tool))


def first_of(span: Span, keys: list[str]) -> Any:
    """The value of the first of these keys that the span does not hide."""
    for key in keys:
        if "/" in key:
            value = next((value for _, value in in_events(span, key)), None)
        else:
            value = span.attributes.get(key)
        if value not in _HIDDEN:
            return value
    return None


def in_events(span: Span, key: str) -> Iterator[tuple[str, Any]]:
    """The name and the value of each event that an `EVENT/NAME` key matches."""
    glob, _, name = key.partition("/")
    for event in span.events:
        if name in event.attributes and fnmatchcase(event.name, glob):
            yield event.name, event.attributes[name]


def metadata(span: Span) -> dict[str, Any]:
    """LangChain's metadata on a span, which names the LangGraph task and thread."""
    found: dict[str, Any] = span.attributes["metadata"] if span.keys.metadata else {}
    return found


def may_lack_attributes(span: Span) -> bool:
    """Whether the SDK dropped some. Its console exporter does not say so, but a full span may."""
    return span.lost_attributes or len(span.attributes) == _SDK_ATTRIBUTE_LIMIT


def has_cut_metadata(span: Span) -> bool:
    """Whether a limit on the length of attributes left LangChain's metadata unreadable."""
    return metadata(span) is _CUT_METADATA


def session_id(span: Span) -> str | None:
    """The conversation that a span says that it belongs to."""
    named = first_of(span, span.keys.session) or metadata(span).get("thread_id")
    return str(named) if named else None


def call_id(span: Span) -> str | None:
    """The id that the model gave this call."""
    named = first_of(span, span.keys.call_id)
    if not named and span.keys.metadata:
        message = _tool_message(_unwrapped(span, span.keys.result))
        named = metadata(span).get("lc_tool_call_id") or message.get("tool_call_id")
    return str(named) if named else None


def source_line(span: Span) -> str | None:
    """Where the code is, if the span says."""
    path = first_of(span, ["code.file.path", "code.filepath"])
    line = first_of(span, ["code.line.number", "code.lineno"])
    return f"{path}:{line}" if path and line else None


def input_of(span: Span) -> Any:
    """A span's args or input, or None. A lone argument may have lost its name."""
    value = _unwrapped(span, span.keys.args)
    if type(value) is str and _is_cut(value):
        return Unreadable(f"its args are cut short; {RAISE_LIMIT}")
    if type(value) is dict and "kwargs" in value and value.keys() <= _CALL_PARTS:
        return _by_name(span, value)
    return value


def missing_args(span: Span) -> Unreadable:
    """Says that a span has no args, and how to have them recorded."""
    return Unreadable(
        f"its span holds no arguments; {RAISE_LIMIT if span.lost_attributes else span.keys.capture}"
    )


def output_of(span: Span) -> Any:
    """A span's result, or None. One that the framework marks as an error is `{"error": ...}`."""
    value = _unwrapped(span, span.keys.result) if span.keys.result else None
    if type(value) is not dict:
        return value
    if message := _tool_message(value):
        content = parsed(message["content"])
        return {"error": content or "failed"} if message.get("status") == "error" else content
    if "raw_output" in value and "is_error" in value:  # LlamaIndex's `ToolOutput`
        output = value["raw_output"]
        return {"error": output or "failed"} if value["is_error"] else output
    return value


def exceptions(span: Span) -> list[str]:
    """The class of each exception that was recorded on a span."""
    return [str(name) for _, name in in_events(span, "exception/exception.type")]


def status_text(span: Span, result: Any = None) -> str:
    """All that a span says of how it ended, one statement to a line."""
    if result is None and not (span.failure or span.events or span.keys.status):
        return ""
    lines = [f"{key}={span.attributes[key]}" for key in span.keys.status]
    lines += exceptions(span)
    if span.failure:
        # A stack that goes on into LangChain's `_run` shows that the tool itself had begun. What
        # follows is left out, so that the tool's own validation error is not taken for bad args.
        has_begun = re.search(r"in _a?run\n", span.failure.text)
        lines += (*span.failure.errors[:2], span.failure.text[: has_begun and has_begun.start()])
    if said := error_in(result) or (isinstance(result, str) and result):
        lines.append(said[:300].partition("\n")[0])
    return "\n".join(lines)


def is_paused(span: Span) -> bool:
    """Whether a span ended because its work waits for a person."""
    may_say_so = span.failure or span.events or span.keys.status
    return bool(may_say_so) and matches("paused", status_text(span))


def matches(kind: str, status: str, tool: str = "") -> bool:
    """Whether a status text has one of the table's patterns of this kind."""
    found = (match for pattern in _PATTERNS[kind] for match in pattern.finditer(status))
    return any(match.groupdict().get("tool") in (None, tool) for match in found)


def parsed(value: Any) -> Any:
    """JSON text as data. Some instrumentations write a Python dict's `repr` instead."""
    if type(value) is not str or not value.startswith(("{", "[", '"')):
        return value
    try:
        return orjson.loads(value)
    except orjson.JSONDecodeError:
        value = mend_escapes(value)
    with suppress(ValueError, RecursionError):
        return json.loads(value)  # it also reads NaN
    if value.startswith("{'") and len(value) < 1 << 16:
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value)
    return value


def _is_among(key: str, names: set[str], has_events: bool) -> bool:
    if "/" in key:
        return has_events
    return any(name.startswith(key[:-1]) for name in names) if key[-1] == "*" else key in names


@lru_cache(maxsize=4096)
def _role_by_name(name: str) -> Role | None:
    listed = (pair for one in FRAMEWORKS for pair in one.names.items())
    return next((role for pattern, role in listed if re.fullmatch(pattern, name)), None)


def _read_metadata(span: Span) -> dict[str, Any]:
    key = span.keys.metadata[0]
    if key.endswith("*"):
        own = (
            (name, value) for name, value in span.attributes.items() if name.startswith(key[:-1])
        )
        return {name[len(key) - 1 :]: parsed(value) for name, value in own}
    value = parsed(span.attributes[key])
    if isinstance(value, dict):
        return value
    return _CUT_METADATA if str(value).startswith("{") else {}


def _unwrapped(span: Span, keys: list[str]) -> Any:
    """Args or a result, out of any envelope that the framework put around them."""
    value = parsed(first_of(span, keys))
    for envelope in span.keys.envelopes if type(value) is dict else ():
        fits = value.keys() >= set(envelope) and (len(envelope) > 1 or len(value) == 1)
        # OpenLLMetry has a tool's lone argument in `input_str`, beside `inputs: null`.
        if fits and (value[envelope[0]] is not None or "input_str" not in value):
            return parsed(value[envelope[0]])
    return value


def _is_cut(value: str) -> bool:
    """Whether a text that did not parse is the start of an object."""
    return value.startswith('{"') or (value.startswith("{'") and not value.endswith("}"))


def _by_name(span: Span, call: dict[str, Any]) -> Any:
    """The arguments of a Python call that was recorded as `args` and `kwargs`."""
    match call:
        case {"args": [dict(lone)], "kwargs": kwargs} if not kwargs:
            return lone
        case {"kwargs": dict(kwargs)} if isinstance(args := call.get("args") or [], list):
            names = list(_parameters(span))
            named = {names[i] if i < len(names) else str(i): arg for i, arg in enumerate(args)}
            # A context that the framework passes in is at a new address each time.
            return {
                k: v for k, v in (named | kwargs).items() if not _OBJECT_ADDRESS.fullmatch(str(v))
            }
    return call


def _parameters(span: Span) -> dict[str, Any]:
    """The schema of each of a tool's parameters, if its span has them."""
    match parsed(span.attributes.get("tool.parameters")):
        case {"properties": dict(schemas)} | dict(schemas):
            return schemas
    return {}


def _tool_message(value: Any) -> dict[str, Any]:
    """The fields of a LangChain `ToolMessage`, if that is what this is."""
    match value:
        case {"type": "tool", "data": {"content": _} as message}:
            return dict(message)
        case {"type": "constructor", "kwargs": {"type": "tool", "content": _} as message}:
            return dict(message)
        case {"type": "tool", "content": _}:
            return dict(value)
    return {}
