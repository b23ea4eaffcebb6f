"""The user's names and values, in the forms that the journal and the vault take."""

import hashlib
import math
import pickle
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
