"""Payloads and failures, as data."""

import base64
from typing import Any

import orjson

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, by_position
from specaudit.redact import plain

# Bytes that cannot be looked into, but that are equal for equal values.
_OPAQUE = ("binary/plain", "binary/protobuf")


def arguments(payloads: Any, secrets: list[str] | None = None) -> Args:
    """An activity's or a workflow's input."""
    values = _values(payloads, secrets)
    return values if isinstance(values, Unreadable) else by_position(values)


def value(payloads: Any, secrets: list[str] | None = None) -> Any:
    """A result, or an input as its function takes it: the one value, or else a list."""
    values = _values(payloads, secrets)
    if isinstance(values, Unreadable) or len(values) > 1:
        return values
    return values[0] if values else None


def errors(failure: Any) -> tuple[str, ...]:
    """The type of a failure, as `failed_on` names it."""
    match failure:
        case {"applicationFailureInfo": {"type": str(kind)}}:
            return (kind,)
        case {"activityFailureInfo": _, "cause": {"applicationFailureInfo": {"type": str(kind)}}}:
            return (kind,)  # as Java's local activities fail
        case {"timeoutFailureInfo": _}:
            return ("a timeout",)
    return ()


def _values(payloads: Any, secrets: list[str] | None) -> list[Any] | Unreadable:
    listed = payloads.get("payloads", []) if isinstance(payloads, dict) else payloads or []
    try:
        return [plain(_decode(payload), secrets) for payload in listed]
    except (ValueError, TypeError) as error:
        return Unreadable(
            f"a payload cannot be decoded ({error}); export the history through your codec, "
            "with `temporal workflow show --codec-endpoint URL -o json`"
        )


def _decode(payload: Any) -> Any:
    match payload:
        case {"metadata": {"encoding": str(encoding)}}:
            data = payload.get("data", "")
        case _:
            return payload  # the export has decoded it already
    if encoding.startswith("json/") or encoding == "binary/null":
        return data  # so has the web UI, if it shows the encoding as text
    encoding = base64.b64decode(encoding, validate=True).decode()
    if encoding == "binary/null":
        return None
    if encoding.startswith("json/"):
        return orjson.loads(base64.b64decode(data))
    if encoding in _OPAQUE:
        return base64.b64decode(data)
    raise ValueError(f"its encoding is {encoding[:40]}")
