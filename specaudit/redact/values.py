"""Any value as plain JSON, so that equal values stay equal and secrets stay out."""

import dataclasses
import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from enum import Enum
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import Any
from uuid import UUID

import msgspec

from specaudit.redact.digests import DIGEST, as_text, digest, encodable, encode, keyed_digest
from specaudit.redact.secrets import MASK, is_card_number, is_secret, mask, replace_secrets

MAX_TEXT = 512  # characters of a text, past which only its digest is kept
MAX_ITEMS = 200  # the same, for the items of a list
MAX_DEPTH = 24
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+")
_SMALLEST_CARD = 10**13
_COLLECTIONS = (list, tuple, deque, set, frozenset)


def redacted(value: Any, secrets: list[str] | None = None) -> Any:
    """`value` as JSON data that is safe to write to a record.

    `secrets` gathers the hidden texts, and hides echoes of them: give one list to a call's args
    and to its result.
    """
    if not secrets and _stays_as_it_is(value, thorough=True):
        return value.copy()
    return _Redactor(keyed_digest, secrets).flatten(value)


def comparable(value: Any, secrets: list[str] | None = None) -> Any:
    """As `redacted`, for what is only held in memory. It is quicker, and needs no key."""
    if not secrets and _stays_as_it_is(value, thorough=False):
        return value.copy()
    return _Redactor(digest, secrets, thorough=False).flatten(value)


def shown(value: Any, name: str = "") -> str:
    """A value as JSON text for a report. `name` is that of the arg which holds it."""
    if is_secret(name):
        return MASK
    data = _Redactor(lambda _: MASK, None, whole_texts=True).flatten(value)
    return mask(msgspec.json.encode(data).decode())


def as_given(value: Any) -> Any:
    """`value` with nothing hidden, in a form that every process writes alike and JSON can hold."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {name: as_given(item) for name, item in value.items()}
    if isinstance(value, set | frozenset):
        return sorted(map(as_given, value), key=repr)
    return [as_given(item) for item in value] if isinstance(value, list | tuple) else value


def digest_args(args: object, salt: bytes) -> dict[str, str] | str:
    """Args with every value hidden: each top-level name, with a salted digest of its value.

    A guard compares these with those that it stored before a restart, so they must never change.
    """
    if args is None:
        return {}
    if isinstance(args, Mapping) and all(isinstance(name, str) for name in args):
        return {name: _salted(value, salt) for name, value in args.items()}
    return _salted(args, salt)


def _salted(value: object, salt: bytes) -> str:
    import hashlib

    try:
        data = value
        if type(value) not in (str, int):
            data = msgspec.to_builtins(value, str_keys=True, order="deterministic", enc_hook=_parts)
        encoded = encode(as_given(data))
    except Exception:  # it has no JSON form; a false difference is refused, so this errs safely
        import pickle

        encoded = pickle.dumps(value, 5)
    return hashlib.blake2b(encoded, digest_size=8, key=salt).hexdigest()


def _parts(value: Any) -> object:
    """What pickle would rebuild an object from. Unlike a pickle, equal parts are equal here."""
    if hasattr(value, "__qualname__") and not hasattr(value, "__self__"):  # a class or function
        return [value.__module__, value.__qualname__]
    recipe = value.__reduce_ex__(4)
    parts = [recipe] if isinstance(recipe, str) else recipe
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def fields_of(value: Any) -> Mapping[Any, Any] | None:
    """The named parts of a mapping, a dataclass or a pydantic model."""
    if isinstance(value, Mapping):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    return dict(value) if hasattr(type(value), "model_fields") else None


def leaves(value: Any, name: str = "") -> list[tuple[str, Any]]:
    """JSON data as its innermost values, each with a dotted name such as `items.0.id`."""
    if not (isinstance(value, (dict, list)) and value):
        return [(name, value)]
    found, prefix = [], f"{name}." if name else ""
    for key, item in value.items() if isinstance(value, dict) else enumerate(value):
        if isinstance(item, (dict, list)):
            found += leaves(item, f"{prefix}{key}")
        else:
            found.append((f"{prefix}{key}", item))
    return found


class _Redactor:
    """Makes JSON data, with a digest in place of each value that is named like a secret.

    A `thorough` one also finds secrets by their shape, inside any text, and by their place in a
    list. With `whole_texts`, no text is parsed as JSON or replaced for being long.
    """

    def __init__(
        self,
        hide: Callable[[Any], str],
        secrets: list[str] | None,
        thorough: bool = True,
        whole_texts: bool = False,
    ) -> None:
        self._digest = hide
        self._secrets = [] if secrets is None else secrets
        self._thorough = thorough
        self._whole_texts = whole_texts
        self._inside: set[int] = set()

    def flatten(self, value: Any) -> Any:
        kind = type(value)
        if kind is str:
            return self._text(value)
        if value is None or kind is bool:
            return value
        if kind is int:
            is_card = _SMALLEST_CARD < value < 1000 * _SMALLEST_CARD and is_card_number(str(value))
            return self._hide(str(value)) if is_card else value
        if kind is float:
            return self.flatten(int(value)) if value.is_integer() else value
        if id(value) in self._inside or len(self._inside) >= MAX_DEPTH:
            return "..."
        self._inside.add(id(value))
        try:
            if (fields := value if kind is dict else fields_of(value)) is not None:
                return self._fields(fields)
            return self._items(value) if isinstance(value, _COLLECTIONS) else self._other(value)
        finally:
            self._inside.remove(id(value))

    def _text(self, value: str) -> Any:
        value = encodable(value)
        # Tools pass and return JSON as text, and a policy needs to reach into it.
        if value.startswith(("{", "[")) and not self._whole_texts:
            with suppress(msgspec.DecodeError, RecursionError):
                return self.flatten(msgspec.json.decode(value))
        if len(value) > MAX_TEXT and not self._whole_texts:
            return self._digest(value)
        if self._thorough:
            if "sha256:" in value:  # from `comparable`
                value = DIGEST.sub(lambda found: self._digest(found[0]), value)
            value = replace_secrets(value, lambda secret: self._hide(secret) or "")
        for secret in self._secrets:
            if secret in value:
                value = value.replace(secret, self._digest(secret))
        return value

    def _fields(self, fields: Mapping[Any, Any]) -> dict[str, Any]:
        if self._thorough and "value" in fields and is_secret(str(fields.get("name"))):
            fields = {**fields, "value": self._hide(fields["value"])}  # a header, or a variable
        if all(map(_is_ordinary, fields)):
            return {name: self.flatten(item) for name, item in fields.items()}
        named = {self._name(name): item for name, item in fields.items()}
        # These go first, so that their echoes in the other fields are hidden too.
        hidden = {name: self._hide(item) for name, item in named.items() if is_secret(name)}
        return {name: hidden.get(name) or self.flatten(item) for name, item in named.items()}

    def _name(self, name: object) -> str:
        text = encodable(str(name))
        return replace_secrets(text, self._digest) if self._thorough else text

    def _items(self, value: Collection[Any]) -> Any:
        if self._thorough and isinstance(value, list | tuple):
            value = [
                self._hide(item) if _announces_secret(before, len(value)) else item
                for before, item in pairwise([None, *value])
            ]
        items = [self.flatten(item) for item in value]
        if isinstance(value, set | frozenset):
            items.sort(key=as_text)
        return items if len(items) <= MAX_ITEMS else self._digest(items)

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
            return self._digest(value)
        if hasattr(type(value), "get_secret_value"):
            return self._hide(value.get_secret_value())
        return f"{type(value).__name__} {self._digest(encodable(_ADDRESS.sub('', repr(value))))}"

    def _hide(self, value: Any) -> str | None:
        if value is None:
            return None
        if not isinstance(value, str):
            return self._digest(self.flatten(value))
        # A shorter text would turn up inside others by chance.
        is_new = value not in self._secrets
        if is_new and 6 <= len(value) <= MAX_TEXT and len(self._secrets) < MAX_ITEMS:
            self._secrets.append(encodable(value))
        return self._digest(encodable(value))


def _stays_as_it_is(value: Any, thorough: bool) -> bool:
    """Most args do: they have ordinary names, with short plain texts and small numbers."""
    if type(value) is not dict or "value" in value:  # a `name` beside that may call it a secret
        return False
    for name, item in value.items():
        if type(item) is str:
            is_plain = len(item) <= MAX_TEXT and item.isascii() and item[:1] not in "{["
            is_plain = is_plain and not (thorough and mask(item) != item)
        else:
            is_plain = type(item) is int and item < _SMALLEST_CARD
        if not (is_plain and _is_ordinary(name)):
            return False
    return True


@lru_cache(maxsize=4096, typed=True)
def _is_ordinary(name: object) -> bool:
    """Whether a name stays as it is, and says nothing of its value."""
    return type(name) is str and name.isascii() and not is_secret(name) and mask(name) == name


def _announces_secret(item: object, length: int) -> bool:
    """Whether this is the name in a pair such as a header, or an option in a command's words."""
    if not isinstance(item, str) or not re.fullmatch(r"[\w-]{1,64}", item):
        return False
    return item in ("-u", "--user") or ((length == 2 or item.startswith("--")) and is_secret(item))
