"""Decodes the payloads in a history: inputs and results, as any SDK or export writes them."""

import json
from binascii import a2b_base64
from functools import lru_cache
from typing import Any

import msgspec

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, by_position
from specaudit.redact import comparable, digest

# Bytes that cannot be looked into, but that are equal for equal values.
_OPAQUE = ("binary/plain", "binary/protobuf")
_NO_HASH = Unreadable(
    "a payload is in external storage, and its reference has no hash; "
    "have the storage driver add a hash_value to its claims"
)


def arguments_in(payloads: Any, secrets: list[str] | None = None) -> Args:
    """An activity's or a workflow's input."""
    values = _values(payloads, secrets)
    return values if isinstance(values, Unreadable) else by_position(values)


def value_in(payloads: Any, secrets: list[str] | None = None) -> Any:
    """A result, or an input as its function takes it: the one value, or else a list."""
    values = _values(payloads, secrets)
    if isinstance(values, Unreadable) or len(values) > 1:
        return values
    return values[0] if values else None


def _values(payloads: Any, secrets: list[str] | None) -> list[Any] | Unreadable:
    values = []
    try:
        for payload in payloads.get("payloads", ()) if type(payloads) is dict else payloads or ():
            value = _by_hash(_decode(payload))
            if isinstance(value, Unreadable):
                return value
            values.append(comparable(value, secrets))
    except (ValueError, TypeError, RecursionError) as error:
        return Unreadable(
            f"a payload cannot be decoded ({error}); export the history through your codec, "
            "with `temporal workflow show --codec-endpoint URL -o json`"
        )
    return values


def _decode(payload: Any) -> Any:
    metadata = payload.get("metadata") if type(payload) is dict else None
    if type(metadata) is not dict or type(encoding := metadata.get("encoding")) is not str:
        return payload  # the export has decoded it already
    data = payload.get("data", "")
    if encoding.startswith("json/") or encoding == "binary/null":
        return data  # so has the web UI, if it shows the encoding as text
    encoding = _name_of(encoding)
    if encoding.startswith("json/"):
        try:
            return msgspec.json.decode(a2b_base64(data))
        except msgspec.DecodeError:  # Python's SDK writes NaN, which is no JSON
            return json.loads(a2b_base64(data).decode(), parse_constant=str)
    if encoding == "binary/null":
        return None
    if encoding in _OPAQUE:
        return a2b_base64(data)
    raise ValueError(f"its encoding is {encoding[:40]}")


@lru_cache(maxsize=16)
def _name_of(encoding: str) -> str:
    return a2b_base64(encoding, strict_mode=True).decode()


def _by_hash(value: Any) -> Any:
    """A reference to external storage names its run too, so only its hash says what it holds."""
    if type(value) is not dict or not ("driverName" in value or "driver_name" in value):
        return value
    match value:
        case {"claimData": dict(claim)} | {"driver_claim": {"claim_data": dict(claim)}}:
            content = claim.get("hash_value") or claim.get("hashValue")
            return digest(content) if content else _NO_HASH
    return value
