"""Decodes a checkpointer's blobs as data. The classes that they name are never imported."""

from typing import Any

import msgspec
from msgspec.msgpack import Ext

Message = dict[str, Any]

_LAST_OBJECT_CODE = 5  # up to here, an extension is [module, class, data]
_SNAPSHOT_CODE = 7
_DEEPEST = 24
_decode = msgspec.msgpack.Decoder().decode
_CALL_FIELDS = {"id", "name", "args"}


class BlobError(Exception):
    """A blob cannot be read."""


def decode(kind: str, blob: bytes) -> Any:
    """A blob's value. Objects inside it stay packed, since most are never looked at."""
    if kind in ("null", "empty", "bytes", "bytearray"):
        return None
    if kind != "msgpack":
        raise BlobError(f"a value is saved as {kind!r}, and only plain msgpack can be read")
    try:
        return _decode(blob)
    except (msgspec.DecodeError, RecursionError, TypeError) as error:
        raise BlobError(f"a saved value is damaged ({error})") from None


def unpacked(value: Any, depth: int = _DEEPEST) -> Any:
    """The value with the objects in it unpacked to their data, down to `depth` levels."""
    if isinstance(value, Ext):
        value = _unpack(value)
    if not depth:
        return value
    if isinstance(value, dict):
        return {name: unpacked(item, depth - 1) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return [unpacked(item, depth - 1) for item in value]
    return value


class Messages:
    """Finds chat messages in values. Checkpoints repeat them, so each is unpacked only once."""

    def __init__(self) -> None:
        self._unpacked: dict[bytes, Message | None] = {}

    def in_value(self, value: Any) -> list[Message]:
        """The messages that a value is, lists or overwrites with."""
        if not isinstance(value, Ext | dict | list):
            return []
        match value := unpacked(value, 0):
            case {"__overwrite__": inner} | {"type": "__overwrite__", "value": inner}:
                value = unpacked(inner, 0)
        items = value if isinstance(value, list) else [value]
        return list(filter(None, map(self._one, items)))

    def _one(self, item: Any) -> Message | None:
        if type(item) is not Ext:
            return _message(item)
        data = bytes(item.data)
        if data not in self._unpacked:
            self._unpacked[data] = _message(_unpack(item))
        return self._unpacked[data]


def _message(value: Any) -> Message | None:
    if not isinstance(value, dict) or "content" not in value:
        return None
    kind = value.get("type") or value.get("role")
    if kind == "tool" and "tool_call_id" not in value:
        return None
    calls = [call for call in value.get("tool_calls") or () if _CALL_FIELDS.issubset(call)]
    return {**value, "type": kind, "tool_calls": calls} if kind else None


def _unpack(packed: Ext) -> Any:
    content = decode("msgpack", bytes(packed.data))
    if packed.code == _SNAPSHOT_CODE:
        return content
    match content:
        case [_, "SecretStr" | "SecretBytes", secret]:
            return {"secret": secret}
        case [str(), str(), data, *_] if packed.code <= _LAST_OBJECT_CODE:
            return data
    return None
