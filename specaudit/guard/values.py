"""The user's names and values, in the forms that the journal and the vault take."""

import hashlib
import io
import math
import pickle
from collections.abc import Iterable
from enum import EnumType
from importlib import import_module
from typing import Any
from uuid import UUID

import msgspec

from specaudit.text import clip

TRUNK = "(trunk)"  # the `scope` of the trunk's calls
NESTING = " > "  # between the parts of a nested unit's name
as_json = msgspec.json.encode
_MAX_PAYLOAD = 256 << 20  # bytes of args or of a result: each is one value in a database
# The types that a pickle from storage may use. To make one does nothing outside the process.
_PLAIN = {
    "builtins": "bool bytearray bytes complex dict float frozenset int list range set str tuple",
    "collections": "Counter OrderedDict defaultdict deque",
    "datetime": "date datetime time timedelta timezone",
    "decimal": "Decimal",
    "fractions": "Fraction",
    "pathlib": "Path PosixPath PurePath PurePosixPath PureWindowsPath WindowsPath",
    "uuid": "SafeUUID UUID",
    "zoneinfo": "ZoneInfo",
}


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


def unit_or_branch(value: object, role: str) -> str:
    name = name_of(value, role)
    if NESTING in f" {name} " or name == TRUNK:
        raise ValueError(f"{role} cannot be {TRUNK!r} or hold {NESTING!r}, which the guard uses")
    return name


def scope_of_unit(unit: str) -> str:
    return unit.partition(NESTING)[0]


def scope_of_trunk_call(effect: str, intent: str) -> str:
    return TRUNK + NESTING + as_json([effect, intent]).decode()


def cost_of(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise ValueError("a cost must be a finite number")
    return None if value is None else float(value)


def seconds_of(value: float, role: str) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float) or not value >= 0:
        raise ValueError(f"{role} must be a number of seconds, at least 0")
    return value


def freeze(value: object, role: str, *, limit: float = _MAX_PAYLOAD) -> bytes:
    """A copy that later changes cannot reach, and that keeps its types across a crash."""
    try:
        frozen = pickle.dumps(value, 5)
    except Exception as error:
        raise TypeError(f"{role} must be picklable, to outlive a crash: {error}") from None
    if len(frozen) > limit:
        raise ValueError(
            f"{role} cannot take more than {_MAX_PAYLOAD >> 20} MiB; pass a file's name"
        )
    return frozen


class Untrusted(bytes):
    """A pickle that was read from storage, and not made by this process."""


class UnnamedClassError(pickle.UnpicklingError):
    """A pickle from storage uses a class that the caller did not name."""


def thaw(value: bytes, classes: Iterable[type] = ()) -> Any:
    """The copy that `freeze` made. An untrusted one may hold only plain types and `classes`."""
    if type(value) is Untrusted:
        return _LimitedUnpickler(value, classes).load()
    return pickle.loads(value)


class _LimitedUnpickler(pickle.Unpickler):
    def __init__(self, value: bytes, classes: Iterable[type]) -> None:
        super().__init__(io.BytesIO(value))
        self._classes = {(each.__module__, each.__qualname__): each for each in classes}

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._classes:
            return self._classes[module, name]
        if (module, name) == ("builtins", "getattr"):
            return _constant_of
        if name in _PLAIN.get(module.partition("._")[0], "").split():
            # From the public module, since a type's own differs between versions of Python.
            return getattr(import_module(module.partition("._")[0]), name)
        raise UnnamedClassError(
            f"{clip(module)}.{clip(name)} is not a plain type; "
            "name it in SpeculationGuard(classes=[...])"
        )


def _constant_of(owner: Any, name: str) -> Any:
    """Stands in for `getattr`, by which a time zone and some enums are pickled."""
    if isinstance(owner, EnumType):
        return owner[name]
    if (owner, name) == (import_module("zoneinfo").ZoneInfo, "_unpickle"):
        return owner._unpickle
    raise UnnamedClassError("a method is not a plain type; store data in its place")


def key_of(*parts: object) -> str:
    """An idempotency key: short enough for any service, and it gives no name away."""
    return hashlib.sha256(as_json(parts)).hexdigest()[:32]
