"""Where shared state really lives. To the guard a value is bytes, or None where there is none."""

import errno
import json
import math
import os
import stat
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator, MutableMapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from specaudit.files import sync_folder
from specaudit.guard.errors import JournalError, SpeculationInvariantError
from specaudit.guard.storage.local import SUFFIX, LocalStorage
from specaudit.guard.values import freeze, name_of, thaw
from specaudit.journal.locks import lock_folder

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

    def close(self) -> None:  # noqa: B027
        """Let another guard use it."""

    def tidy(self, name: str) -> None:  # noqa: B027
        """Clear away what a crash in the middle of `put` left."""


class MappingStore(Store):
    """Values are copied in and out, so that no change to one gets past the guard."""

    exact = False

    def __init__(self, mapping: MutableMapping[str, Any]) -> None:
        if not (hasattr(mapping, "__setitem__") and hasattr(mapping, "keys")):
            kind = type(mapping).__name__
            raise TypeError(f"state must be a directory or a mutable mapping, not {kind}")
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
        return freeze(self._mapping[name], f"the value of {name!r}", limit=math.inf)

    def put(self, name: str, value: Stored) -> Stored:
        if value is not None:
            self._mapping[name] = thaw(value)
        elif name in self._mapping:
            del self._mapping[name]
        return self.get(name)  # a mapping may store a value in a form of its own

    def pack(self, value: Any, replacing: Stored) -> bytes:
        return freeze(value, "a value of the shared state", limit=math.inf)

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


# A file's value starts with two bytes. They are its mode, or say that it is new, or say that
# the length and the JSON of its mode, owner, group and extended attributes follow.
_NEW_FILE, _DESCRIBED = b"\xff\xff", b"\xff\xfe"
_PARTIAL = ".specaudit-partial"


class DirectoryStore(Store):
    """Files under one folder, each replaced in one step."""

    def __init__(self, root: Path, storage: LocalStorage) -> None:
        if root.is_file():
            raise NotADirectoryError(errno.ENOTDIR, "state must be a directory", str(root))
        root.mkdir(parents=True, exist_ok=True)
        self.root = root.resolve()
        self._vault, self._sync, self._journal = storage.tables, storage.syncs, str(storage.path)
        self._lock = lock_folder(self.root)
        if self._lock is None:
            raise JournalError(
                f"another guard has the shared state {self.root}, and each would take the other's "
                "writes for final; give each its own directory"
            )

    def resource(self, name: object) -> str:
        path = self._inside(name)
        if path == self.root or str(name).endswith("/"):
            raise ValueError(f"{str(name)!r} names a folder, not a file; use list()")
        if self._is_own(path):
            raise SpeculationInvariantError(f"{str(name)!r} is one of the guard's own files")
        return name_of(self._name(path), "a file's name")

    def prefix(self, folder: object) -> str:
        path = self._inside(folder)
        return "" if path == self.root else f"{self._name(path)}/"

    def names(self, prefix: str) -> Iterator[str]:
        for folder, _, files in os.walk(self.root / prefix):
            paths = (Path(folder, file) for file in files)
            yield from (self._name(path) for path in paths if not self._is_own(path))

    def get(self, name: str) -> Stored:
        path = self._path(name)
        try:
            status = path.stat()
        except (FileNotFoundError, NotADirectoryError):
            return None
        if stat.S_ISDIR(status.st_mode):
            return None
        if not stat.S_ISREG(status.st_mode):
            raise OSError(errno.EINVAL, "not a regular file", name)
        return _describe(path, status) + path.read_bytes()

    def put(self, name: str, value: Stored) -> Stored:
        path = self._path(name)
        if value is not None:
            self._replace(path, value)
        elif path.is_file():
            path.unlink()
            self._prune(path.parent)
        return value

    def pack(self, value: Any, replacing: Stored) -> bytes:
        if not isinstance(value, str | bytes | bytearray | memoryview):
            raise TypeError(f"a file takes text or bytes, not {type(value).__name__}")
        head = _NEW_FILE if replacing is None else replacing[: _contents_at(replacing)]
        return head + (value.encode() if isinstance(value, str) else bytes(value))

    def unpack(self, value: bytes, *, binary: bool) -> Any:
        contents = value[_contents_at(value) :]
        return contents if binary else contents.decode()

    def missing(self, name: str) -> Exception:
        return FileNotFoundError(errno.ENOENT, "no such file in the shared directory", name)

    def require_deletable(self, name: Any) -> None:
        if (self.root / name).is_symlink():
            raise SpeculationInvariantError(f"{str(name)!r} is a link; the guard keeps only files")

    def close(self) -> None:
        if self._lock:
            self._lock.close()

    def tidy(self, name: str) -> None:
        folder = self._path(name).parent
        if folder.is_dir():
            (folder / _PARTIAL).unlink(missing_ok=True)
        self._prune(folder)

    def _equal(self, one: bytes, other: bytes) -> bool:
        contents = memoryview(other)[_contents_at(other) :]  # not a copy: a file may be large
        return len(one) - _contents_at(one) == len(contents) and one.endswith(contents)

    def _inside(self, name: object) -> Path:
        if not isinstance(name, str | os.PathLike):
            raise TypeError(f"a file's name must be text or a path, not {type(name).__name__}")
        path = Path(os.path.realpath(self.root / name))
        if not path.is_relative_to(self.root):
            raise SpeculationInvariantError(f"{str(name)!r} leads out of the shared directory")
        return path

    def _path(self, name: str) -> Path:
        """Checked on every use: a folder may have become a link since the name was given."""
        if (path := self._inside(name)) != self.root / name:
            raise SpeculationInvariantError(f"{name!r} has become a link to another file")
        return path

    def _name(self, path: Path) -> str:
        return path.relative_to(self.root).as_posix()

    def _is_own(self, path: Path) -> bool:
        text, vault = str(path), self._journal + SUFFIX
        return (
            path.name == _PARTIAL or text in (self._journal, vault) or text.startswith(f"{vault}-")
        )

    def _replace(self, path: Path, value: bytes) -> None:
        self._make_folder(path.parent)
        partial = path.with_name(_PARTIAL)
        partial.unlink(missing_ok=True)
        try:
            with partial.open("xb") as file:
                _apply(partial, value)  # first, so that nobody else can ever read a private file
                file.write(memoryview(value)[_contents_at(value) :])
                file.flush()
                if self._sync:
                    os.fsync(file.fileno())
            partial.replace(path)
        except OSError as error:
            partial.unlink(missing_ok=True)
            self._prune(path.parent)
            raise OSError(error.errno, error.strerror, self._name(path)) from None
        self._settle(path.parent)

    def _make_folder(self, folder: Path) -> None:
        if not folder.is_dir():
            if folder.exists():
                raise NotADirectoryError(errno.ENOTDIR, "a file, not a folder", self._name(folder))
            self._make_folder(folder.parent)
            self._vault.note_folder(self._name(folder), made=True)
            self._vault.commit()
            folder.mkdir()
            self._settle(folder.parent)

    def _prune(self, folder: Path) -> None:
        """Remove the empty folders that were made only to hold a file."""
        while self._vault.made_folder(self._name(folder)):
            try:
                folder.rmdir()
            except FileNotFoundError:
                pass
            except OSError:
                break
            self._vault.note_folder(self._name(folder), made=False)
            folder = folder.parent
        if folder.is_dir():
            self._settle(folder)

    def _settle(self, folder: Path) -> None:
        if self._sync:
            sync_folder(folder)


def _describe(path: Path, status: os.stat_result) -> bytes:
    attributes = {}
    if sys.platform == "linux":
        with suppress(OSError):
            attributes = {name: os.getxattr(path, name).hex() for name in os.listxattr(path)}
    facts = json.dumps([stat.S_IMODE(status.st_mode), status.st_uid, status.st_gid, attributes])
    return _DESCRIBED + len(facts).to_bytes(4) + facts.encode()


def _contents_at(value: bytes) -> int:
    return 6 + int.from_bytes(value[2:6]) if value.startswith(_DESCRIBED) else 2


def _apply(path: Path, value: bytes) -> None:
    """Give a file the described owner, group, attributes and mode, as far as this user may."""
    if not value.startswith(_DESCRIBED):
        if not value.startswith(_NEW_FILE):
            path.chmod(int.from_bytes(value[:2]))
        return
    mode, owner, group, attributes = json.loads(value[6 : _contents_at(value)])
    for ids in [(-1, group), (owner, -1)] if hasattr(os, "chown") else []:
        with suppress(OSError):
            os.chown(path, *ids)
    for name, attribute in attributes.items() if sys.platform == "linux" else ():
        with suppress(OSError):
            os.setxattr(path, name, bytes.fromhex(attribute))
    path.chmod(mode)
