"""The small parts of a graph's state: enough to name a candidate or a winner, and no more."""

from collections import deque
from enum import Enum
from itertools import islice
from typing import Any
from uuid import UUID

from langchain_core.messages import BaseMessage

from specaudit.redact import fields_of, redacted

_DEPTH = 4
_ITEMS = 32
_TEXT = 120
_LEFT_OUT = object()


_recent_secrets: deque[str] = deque(maxlen=64)


def keep_out(secrets: list[str]) -> None:
    """Note the secrets of a call's args or result, which a node may copy into the state."""
    _recent_secrets.extend(set(secrets).difference(list(_recent_secrets)))


def sketch(value: Any) -> Any:
    """The small parts of a value, in a time that does not depend on its size."""
    small = _small_parts(value, _DEPTH)
    return None if small is _LEFT_OUT else redacted(small)


def _small_parts(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, str):
        is_left_out = len(value) > _TEXT or any(map(value.__contains__, list(_recent_secrets)))
        return _LEFT_OUT if is_left_out else value
    if not depth or isinstance(value, BaseMessage):
        return _LEFT_OUT
    if isinstance(value, list | tuple):
        items = [_small_parts(item, depth - 1) for item in value[: _ITEMS + 1]]
        whole = len(items) <= _ITEMS and not any(item is _LEFT_OUT for item in items)
        return items if whole else _LEFT_OUT
    if (fields := fields_of(value)) is None:
        return value if isinstance(value, Enum | UUID) else _LEFT_OUT
    parts = (
        (name, _small_parts(item, depth - 1))
        for name, item in islice(fields.items(), 4 * _ITEMS)
        if name != "messages"
    )
    return {name: part for name, part in parts if part is not _LEFT_OUT}
