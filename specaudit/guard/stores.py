"""Where shared state really lives. To the guard a value is bytes, or None where there is none."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, MutableMapping
from typing import Any

from specaudit.guard.values import freeze, name_of, thaw

Stored = bytes | None


class Store(ABC):
    exact = True  # `get` gives what `put` was given

    @abstractmethod
    def resource(self, name: object) -> str:
        """The one name that the journal has for this resource."""

    @abstractmethod
    def prefix(self, folder: object) -> str:
        """What the names of the resources under a folder start with."""

    @abstractmethod
    def names(self, prefix: str) -> Iterator[str]: ...

    @abstractmethod
    def get(self, name: str) -> Stored: ...

    @abstractmethod
    def put(self, name: str, value: Stored) -> Stored:
        """Write or delete, and return what `get` now gives."""

    @abstractmethod
    def pack(self, value: Any, replacing: Stored) -> bytes: ...

    @abstractmethod
    def unpack(self, value: bytes, *, binary: bool) -> Any: ...

    @abstractmethod
    def missing(self, name: str) -> Exception: ...

    @abstractmethod
    def _equal(self, one: bytes, other: bytes) -> bool: ...

    def same(self, one: Stored, other: Stored) -> bool:
        return one == other or (one is not None and other is not None and self._equal(one, other))

    def require_deletable(self, name: Any) -> None:  # noqa: B027
        """Refuse a name whose deletion would remove something else."""

    def tidy(self, name: str) -> None:  # noqa: B027
        """Clear away what a crash in the middle of `put` left."""


class MappingStore(Store):
    """Values are copied in and out, so that no change to one gets past the guard."""

    exact = False

    def __init__(self, mapping: MutableMapping[str, Any]) -> None:
        self._mapping = mapping

    def resource(self, name: object) -> str:
        if not isinstance(name, str):
            raise TypeError(f"a key of the shared state must be text, not {type(name).__name__}")
        if name.endswith("/"):
            raise ValueError(f"{name!r} ends in '/', so it names a folder; use list()")
        return name_of(name, "a key of the shared state")

    def prefix(self, folder: object) -> str:
        return "" if folder == "" else name_of(folder, "a prefix")

    def names(self, prefix: str) -> Iterator[str]:
        return (
            n for n in list(self._mapping.keys()) if isinstance(n, str) and n.startswith(prefix)
        )

    def get(self, name: str) -> Stored:
        if name not in self._mapping:  # asked first, or a defaultdict would make one up
            return None
        return freeze(self._mapping[name], f"the value of {name!r}")

    def put(self, name: str, value: Stored) -> Stored:
        if value is not None:
            self._mapping[name] = thaw(value)
        elif name in self._mapping:
            del self._mapping[name]
        return self.get(name)  # a mapping may store a value in a form of its own

    def pack(self, value: Any, replacing: Stored) -> bytes:
        return freeze(value, "a value of the shared state")

    def unpack(self, value: bytes, *, binary: bool) -> Any:
        return thaw(value)

    def missing(self, name: str) -> Exception:
        return KeyError(name)

    def _equal(self, one: bytes, other: bytes) -> bool:
        try:
            first, second = thaw(one), thaw(other)
            if type(first) is not type(second):
                return False
            # A pickle depends on which objects are shared, until it has been through a copy.
            return freeze(first, "") == freeze(second, "") or bool(first == second)
        except Exception:  # some types, such as arrays, have no plain answer
            return False
