"""Any value as plain JSON that is safe to keep: equal values stay equal, and secrets stay out."""

import dataclasses
import re
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from hashlib import sha256
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

MAX_TEXT = 512  # characters of a text, past which only its digest is kept
MAX_ITEMS = 200  # the same, for the items of a list
MAX_DEPTH = 24

_SECRET_NAME = re.compile(
    r"(^|_)(pass(word|wd|phrase|code)?s?|pwd|secrets?|token|(api|access|auth|refresh)_?tokens?"
    r"|(api|access|private|secret|signing|encryption|ssh)_?keys?|auth|authorization|bearer|jwt"
    r"|credentials?|cookies?|card_?(number|no)|credit_?card|cv[cv]2?|pin|otp|ssn|dsn"
    r"|connection_?string)(_|\d*$)|password|secret$"
)
_WORD_BREAK = re.compile(r"(?<=[a-z\d])(?=[A-Z])|[\W_]+")
# Credentials that a text gives away by their form, whatever the name that holds it.
_CREDENTIAL = re.compile(
    r"://[^\s/:@]*:(?P<password>[^\s/]+)@"
    r"|\bBearer +(?P<bearer>[\w.~+/=-]{6,})"
    r"|\b(?P<issued>(?:sk-|[sr]k_live_|gh[pos]_|github_pat_|xox[abp]-)[\w-]{16,})"
)
_CREDENTIAL_SIGNS = ("://", "Bearer", "sk-", "_", "xox")  # far quicker to look for
_ASSIGNMENT = re.compile(r"(?<![\w-])(?P<name>[\w-]+)=(?P<value>[^\s&;=?]+)")
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_encode = msgspec.json.Encoder(order="sorted").encode


def plain(value: Any, secrets: list[str] | None = None) -> Any:
    """`value` as JSON data. `secrets` gathers the hidden texts, and hides echoes of them."""
    return _Flattener([] if secrets is None else secrets).flatten(value)


def digest(value: Any) -> str:
    """A short name for plain data, the same for equal data."""
    return f"sha256:{sha256(text(value).encode()).hexdigest()[:16]}"


def text(value: Any) -> str:
    """Plain data as text. A number is its digits, so 5 and "5" are one name."""
    return value if isinstance(value, str) else _encode(value).decode()


@lru_cache(maxsize=4096)
def is_secret(name: str) -> bool:
    """Whether this is named like a password, a token or a card number."""
    return bool(_SECRET_NAME.search(_WORD_BREAK.sub("_", name).lower()))


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, a dataclass or a pydantic model."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "model_fields") else None


def valid(string: str) -> str:
    """The text, with any lone surrogate spelled out: JSON encoders refuse them."""
    return string if string.isascii() else string.encode(errors="backslashreplace").decode()


def _without_last_group(found: re.Match[str]) -> str:
    start, end = found.span(found.lastindex or 0)
    whole = found.string
    return whole[found.start() : start] + digest(whole[start:end]) + whole[end : found.end()]


def _without_secret_value(found: re.Match[str]) -> str:
    return _without_last_group(found) if is_secret(found["name"]) else found[0]


class _Flattener:
    def __init__(self, secrets: list[str]) -> None:
        self._secrets = secrets
        self._inside: set[int] = set()

    def flatten(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool or kind is int:
            return value
        if kind is float:
            return int(value) if value.is_integer() else value
        if id(value) in self._inside or len(self._inside) >= MAX_DEPTH:
            return "..."
        self._inside.add(id(value))
        try:
            return self._composite(value)
        finally:
            self._inside.remove(id(value))

    def _text(self, value: str) -> Any:
        value = valid(value)
        # Tools pass and return JSON as text, and a policy needs to reach into it.
        if value.startswith(("{", "[")):
            with suppress(msgspec.DecodeError, RecursionError):
                return self.flatten(msgspec.json.decode(value))
        if len(value) > MAX_TEXT:
            return digest(value)
        for secret in self._secrets:
            value = value.replace(secret, digest(secret))
        if any(map(value.__contains__, _CREDENTIAL_SIGNS)):
            value = _CREDENTIAL.sub(_without_last_group, value)
        return _ASSIGNMENT.sub(_without_secret_value, value) if "=" in value else value

    def _composite(self, value: Any) -> Any:
        if (fields := fields_of(value)) is not None:
            named = {valid(str(name)): item for name, item in fields.items()}
            hidden = {name: self._hide(item) for name, item in named.items() if is_secret(name)}
            return {name: hidden.get(name) or self.flatten(item) for name, item in named.items()}
        if isinstance(value, list | tuple | deque | set | frozenset):
            items = [self.flatten(item) for item in value]
            if isinstance(value, set | frozenset):
                items.sort(key=text)
            return items if len(items) <= MAX_ITEMS else digest(items)
        return self._other(value)

    def _other(self, value: Any) -> Any:
        if isinstance(value, Enum):
            return self.flatten(value.value)
        if isinstance(value, date | time):
            return value.isoformat()  # as it comes back from a store that keeps JSON
        if isinstance(value, str | timedelta | Decimal | UUID | PurePath):
            return self._text(str(value))
        if isinstance(value, int | float):
            return self.flatten(float(value) if isinstance(value, float) else int(value))
        if isinstance(value, bytes | bytearray):
            return digest(sha256(value).hexdigest())
        if hasattr(type(value), "get_secret_value"):
            return self._hide(value.get_secret_value())
        return f"{type(value).__name__} {digest(valid(_ADDRESS.sub('', repr(value))))}"

    def _hide(self, value: Any) -> str | None:
        if value is None:
            return None
        if not isinstance(value, str):
            return digest(self.flatten(value))
        # A shorter text would turn up inside others by chance.
        if 6 <= len(value) <= MAX_TEXT and len(self._secrets) < MAX_ITEMS:
            self._secrets.append(valid(value))
        return digest(valid(value))
