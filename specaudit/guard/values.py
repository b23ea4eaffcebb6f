"""The user's names and values, in the forms that the journal and the vault take."""

import hashlib
import math
import pickle
from collections.abc import Iterator, Mapping
from typing import Any
from uuid import UUID

import msgspec

_encode = msgspec.json.Encoder(order="sorted").encode


def name_of(value: object, role: str) -> str:
    """A name as text. A whole number or a UUID stands for its digits."""
    if isinstance(value, str):
        name = str.__str__(value)
    elif isinstance(value, (int, UUID)) and not isinstance(value, bool):
        name = str(value)
    else:
        raise TypeError(f"{role} must be text, not {type(value).__name__}")
    if not name or not name.isprintable():
        raise ValueError(f"{role} must be printable text and not empty, unlike {name[:60]!r}")
    return name


def cost_of(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError("a cost must be a finite number")
    return None if value is None else float(value)


def freeze(value: object, role: str) -> bytes:
    """A copy that later changes cannot reach, and that keeps its types across a crash."""
    try:
        return pickle.dumps(value, 5)
    except Exception as error:
        raise TypeError(f"{role} must be picklable, to outlive a crash: {error}") from None


thaw = pickle.loads


def key_of(*parts: object) -> str:
    """An idempotency key: short enough for any service, and it gives no name away."""
    return hashlib.sha256(_encode(parts)).hexdigest()[:32]


def digest_args(args: object, salt: bytes) -> dict[str, str] | str:
    """Args for the journal: each top-level name, with a salted digest in place of its value."""
    if args is None:
        return {}
    if isinstance(args, (dict, Mapping)) and all(isinstance(name, str) for name in args):
        return {name: _digest(value, salt) for name, value in args.items()}
    return _digest(args, salt)


def _digest(value: object, salt: bytes) -> str:
    return hashlib.blake2b(_canonical(value), digest_size=8, key=salt).hexdigest()


def _canonical(value: object) -> bytes:
    try:
        if type(value) not in (str, int):
            value = _plain(msgspec.to_builtins(value, **_CONVERSION))
        return _encode(value)
    except Exception:  # it has no JSON form; a false difference is refused, so this errs safely
        return freeze(value, "args")


def _fields(value: Any) -> object:
    """What pickle would rebuild an object from. Unlike a pickle, equal parts are equal here."""
    if hasattr(value, "__qualname__") and not hasattr(value, "__self__"):  # a class or function
        return [value.__module__, value.__qualname__]
    recipe = value.__reduce_ex__(4)
    parts = [recipe] if isinstance(recipe, str) else recipe
    return [list(part) if isinstance(part, Iterator) else part for part in parts]


def _plain(value: Any) -> Any:
    """As in a journal, 900.0 is 900."""
    if isinstance(value, float):
        return int(value) if value.is_integer() else value if math.isfinite(value) else str(value)
    if isinstance(value, dict):
        return {name: _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value


_CONVERSION: dict[str, Any] = {"str_keys": True, "order": "deterministic", "enc_hook": _fields}
