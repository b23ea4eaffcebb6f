"""Reads one span by the table of frameworks: what it is, what it was given, and how it ended."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

import orjson

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import error_in
from specaudit.adapters.otlp.frameworks import keys_for, pattern, role_by_name
from specaudit.adapters.otlp.spans import CANCELLED, Event, Span
from specaudit.config import Policy
from specaudit.journal.decoding import mend_escapes

RAISE_LIMIT = "raise OTEL_ATTRIBUTE_VALUE_LENGTH_LIMIT and OTEL_ATTRIBUTE_COUNT_LIMIT"
CUT_METADATA = {"cut": True}  # stands for metadata that a limit on its length left unreadable
_HIDDEN = (None, "__REDACTED__", "<not specified>", "<not serializable>")
_TOOL_IN_NAME = re.compile(r"^(execute_tool |(MCP send )?tools/call )")
_OBJECT_ADDRESS = re.compile(r"<[\w.]+ object at 0x\w+>")
# The start of an object, in a text that did not parse. A whole `repr` may fail to parse too.
_CUT_OBJECT = re.compile(r"""(?s)\{"|\{'(?!.*\}\Z)""")
_CALL_PARTS = {"args", "kwargs", "sanitize_inputs_outputs"}
_SDK_ATTRIBUTE_LIMIT = 128


def classify(span: Span, policy: Policy) -> None:
    """Set the fields that say what a span is, and a `failure` that its status does not show."""
    attributes = span.attributes
    keys = span.keys = keys_for(tuple(attributes), bool(span.events))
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
    if keys.session or keys.metadata:
        span.conversation = _id(first_of(span, keys.session) or metadata(span).get("thread_id"))
    if keys.message:
        span.message = _id(first_of(span, keys.message))

    role = role_by_name(span.name)
    for key, roles in keys.roles:
        role = role or roles.get(str(attributes[key]).lower())
    if policy.names_spans and (effect := policy.effect_of_span(span.name)):
        span.tool = effect
    # OpenInference takes any LangChain run with "agent" in its name for an agent.
    elif role == "tool" or (role == "agent" and "tool.name" in attributes):
        span.tool = str(first_of(span, keys.tool) or _TOOL_IN_NAME.sub("", span.name))
    else:
        span.role = None if role == "request" and span.is_server else role
        return
    span.role = "tool"
    span.call_id = _id(first_of(span, keys.call_id) or _call_id_in_langchain(span))


def first_of(span: Span, keys: list[str]) -> Any:
    """The value of the first of these keys that the span does not hide."""
    for key in keys:
        value = span.attributes.get(key)
        if value is None and "/" in key:
            value = next((value for _, value in in_events(span, key)), None)
        if value not in _HIDDEN:
            return value
    return None


def in_events(span: Span, key: str) -> Iterator[tuple[Event, Any]]:
    """Each event that an `EVENT/NAME` key matches, with the value of that attribute."""
    glob, _, name = key.partition("/")
    for event in span.events:
        if name in event.attributes and fnmatchcase(event.name, glob):
            yield event, event.attributes[name]


def with_prefix(span: Span, key: str) -> list[tuple[str, Any]]:
    """The attributes that a `PREFIX.*` key matches, each under the rest of its name."""
    prefix = key.removesuffix("*")
    return [(k[len(prefix) :], v) for k, v in span.attributes.items() if k.startswith(prefix)]


def metadata(span: Span) -> dict[str, Any]:
    """LangChain's metadata on a span, which names the LangGraph task and thread."""
    found: dict[str, Any] = span.attributes["metadata"] if span.keys.metadata else {}
    return found


def may_lack_attributes(span: Span) -> bool:
    """Whether the SDK dropped some. Its console exporter does not say so, but a full span may."""
    return span.lost_attributes or len(span.attributes) == _SDK_ATTRIBUTE_LIMIT


def input_of(span: Span) -> Any:
    """A span's args or input, or None. A lone argument may have lost its name."""
    value = _unwrapped(span, span.keys.args)
    if type(value) is str and _CUT_OBJECT.match(value):
        return Unreadable(f"its args are cut short; {RAISE_LIMIT}")
    if type(value) is dict and "kwargs" in value and value.keys() <= _CALL_PARTS:
        return _by_name(span, value)
    return value


def output_of(span: Span) -> Any:
    """A span's result, or None. One that the framework marks as an error is `{"error": ...}`."""
    value = _unwrapped(span, span.keys.result) if span.keys.result else None
    if type(value) is not dict:
        return value
    if message := _tool_message(value):
        value, is_error = parsed(message["content"]), message.get("status") == "error"
    elif "raw_output" in value and "is_error" in value:  # LlamaIndex's `ToolOutput`
        value, is_error = value["raw_output"], value["is_error"]
    else:
        return value
    return {"error": value or "failed"} if is_error else value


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
    status = status_text(span)
    return bool(status and pattern("paused").search(status))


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


def _id(value: Any) -> str | None:
    return str(value) if value else None


def _read_metadata(span: Span) -> dict[str, Any]:
    key = span.keys.metadata[0]
    if key.endswith("*"):
        return {name: parsed(value) for name, value in with_prefix(span, key)}
    value = parsed(span.attributes[key])
    if isinstance(value, dict):
        return value
    return CUT_METADATA if str(value).startswith("{") else {}


def _unwrapped(span: Span, keys: list[str]) -> Any:
    """Args or a result, out of any envelope that the framework put around them."""
    value = parsed(first_of(span, keys))
    for envelope in span.keys.envelopes if type(value) is dict else ():
        fits = value.keys() >= set(envelope) and (len(envelope) > 1 or len(value) == 1)
        # OpenLLMetry has a tool's lone argument in `input_str`, beside `inputs: null`.
        if fits and (value[envelope[0]] is not None or "input_str" not in value):
            return parsed(value[envelope[0]])
    return value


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
        case (
            {"type": "tool", "data": {"content": _} as message}
            | {"type": "constructor", "kwargs": {"type": "tool", "content": _} as message}
            | ({"type": "tool", "content": _} as message)
        ):
            return dict(message)
    return {}


def _call_id_in_langchain(span: Span) -> Any:
    if not span.keys.metadata:
        return None
    message = _tool_message(_unwrapped(span, span.keys.result))
    return metadata(span).get("lc_tool_call_id") or message.get("tool_call_id")
