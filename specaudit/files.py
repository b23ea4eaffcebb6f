"""Finding files, reading them as numbered lines, and appending to or replacing them whole."""

import errno
import gzip
import io
import json
import os
import re
import stat
import sys
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from io import FileIO
from itertools import chain, tee
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from specaudit.errors import Problem, UsageError
from specaudit.postgres import is_postgres_url, journal_bytes, without_password

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
MAX_LINE_LENGTH = 32 << 20
_CHUNK = 1 << 15
_HEAD = 1 << 16
_GZIP, _ZSTD = b"\x1f\x8b", b"\x28\xb5\x2f\xfd"
_ARCHIVE_ERRORS = (gzip.BadGzipFile, zlib.error, zstd.ZstdError)
_TOOL_FOLDERS = (".git", "node_modules", "__pycache__")

_unread: dict[str, Iterator[bytes]] = {}  # all of each pipe whose head has been looked at

OnProblem = Callable[[Problem], None]
OnProgress = Callable[[int], None]  # takes how many more bytes of the file were read


def display_name(path: str) -> str:
    """A path as reports show it, even one that is not valid text."""
    if is_postgres_url(path):
        return without_password(path)
    if is_url(path):  # a login or a signature is no part of its name
        path = re.sub(r"(?<=//)[^/@:]*:[^/]*@", "", path)
        path = path.partition("?")[0] if path.startswith("http") else path
    return "<stdin>" if path == STDIN else os.fsencode(path).decode(errors="backslashreplace")


def has_suffix(path: str, suffixes: tuple[str, ...]) -> bool:
    """Whether a file's name ends in one of these, before any `.gz` or `.zst`."""
    return re.sub(r"\.(gz|zst)$", "", path.lower()).endswith(suffixes)


def folder_contents(path: str, report: OnProblem) -> list[str] | None:
    """Every file under a folder, or None if this is no folder.

    A folder of git's, of npm's or of Python's own is listed, but not entered.
    """
    if is_postgres_url(path):
        return None
    if not is_url(path):
        return _walk(path, set(), report) if path != STDIN and os.path.isdir(path) else None
    filesystem, inner = _filesystem(path)
    try:
        with _store_errors():
            if (path.startswith("http") and "?" in path) or not filesystem.isdir(inner):
                return None
            return [filesystem.unstrip_protocol(file) for file in sorted(filesystem.find(inner))]
    except OSError as error:
        report(unreadable(path, error))
        return []


def identity(path: str) -> str:
    """The same for every path to one file."""
    return path if is_url(path) else os.path.realpath(path)


def is_stream(path: str) -> bool:
    """Whether this is standard input or a pipe, which can be read only once."""
    return path == STDIN or (not os.path.isfile(path) and os.path.exists(path))


def read_head(path: str) -> str:
    """The first 64 KiB of a file's text. A pipe keeps them for whoever reads it next."""
    pieces = _unread.pop(path, None) or _stored(path, block_size=_HEAD)
    kept, pieces = tee(pieces)
    head = io.BufferedReader(_Content(_unpacked(pieces))).read(_HEAD)
    if is_stream(path):
        _unread[path] = kept
    return head.decode(json.detect_encoding(head[:4]), errors="replace")


def read_text(path: str) -> Iterator[str]:
    """As much of a file as can be read, in pieces that end where a line does. For searching."""
    return ("\n".join(lines) for _, lines in read_lines(path, lambda _: None, max_length=1 << 29))


def read_lines(
    path: str,
    report: OnProblem,
    progress: OnProgress | None = None,
    max_length: int = MAX_LINE_LENGTH,
) -> Iterator[tuple[int, list[str]]]:
    """Runs of lines, each with the number of its first. What precedes any damage is still read."""
    number = 1
    pieces = _unread.pop(path, None) or _stored(path)
    content = _Content(_unpacked(_counted(pieces, progress) if progress else pieces))
    try:
        buffered = io.BufferedReader(content, _CHUNK)
        encoding = json.detect_encoding(buffered.peek(4)[:4])
        text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
        while chunk := text.read(_CHUNK):
            lines = (chunk + text.readline(max_length + 1)).removesuffix("\n").split("\n")
            if len(lines[-1]) > max_length:
                yield number, lines[:-1]
                message = (
                    f"the line is longer than the limit of {max_length >> 20} MiB, so reading "
                    "stopped here; log a digest in place of a large value"
                )
                report(Problem(display_name(path), number + len(lines) - 1, message))
                return
            yield number, lines
            number += len(lines)
        if content.damage:
            report(Problem(display_name(path), None, content.damage))
    except OSError as error:
        report(unreadable(path, error))
    except UnicodeError as error:
        message = f"from here on this is damaged, or is binary (such as protobuf): {error}"
        report(Problem(display_name(path), number, message))


class _Content(io.RawIOBase):
    """Bytes that come in pieces, and end quietly where an archive is damaged."""

    def __init__(self, pieces: Iterator[bytes]) -> None:
        self._pieces = pieces
        self._piece = io.BytesIO()
        self.damage: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        if count := self._piece.readinto(buffer):
            return count
        try:
            self._piece = io.BytesIO(next(self._pieces, b""))
        except EOFError:
            self.damage = "the archive is cut short; only what comes before the cut was audited"
        except _ARCHIVE_ERRORS as error:
            self.damage = f"the archive is damaged: {error}"
        return self._piece.readinto(buffer)


def _stored(path: str, block_size: int | None = None) -> Iterator[bytes]:
    """The bytes as they are stored, on disk, behind a URL or in PostgreSQL."""
    if path == STDIN:
        yield from _pieces(sys.stdin.buffer.read)
    elif is_postgres_url(path):
        yield from journal_bytes(path)
    elif is_url(path):
        filesystem, inner = _filesystem(path)
        with _store_errors(), filesystem.open(inner, "rb", block_size=block_size) as stream:
            yield from _pieces(stream.read)
    else:
        with open(path, "rb") as stream:
            yield from _pieces(stream.read)


def _pieces(read: Callable[[int], bytes]) -> Iterator[bytes]:
    return iter(partial(read, _CHUNK), b"")


def _counted(pieces: Iterator[bytes], progress: OnProgress) -> Iterator[bytes]:
    for piece in pieces:
        progress(len(piece))
        yield piece


def _unpacked(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """An archive is known by its first bytes, whatever its name."""
    start = next(pieces, b"")
    pieces = chain([start], pieces)
    if start.startswith((_GZIP, _ZSTD)):
        unpack: Any = gzip.open if start.startswith(_GZIP) else zstd.open
        with unpack(io.BufferedReader(_Content(pieces))) as archive:
            yield from _pieces(archive.read1)
    elif start.startswith(_ZSTD, 4):
        # The OpenTelemetry Collector writes each batch as its length and then a zstd frame.
        stream = io.BufferedReader(_Content(pieces))
        while length := stream.read(4):
            if not (frame := stream.read(int.from_bytes(length))).startswith(_ZSTD):
                raise EOFError
            yield from _unpacked(iter([frame]))
            yield b"\n"
    else:
        yield from pieces


def _walk(folder: str, visited: set[str], report: OnProblem) -> list[str]:
    visited.add(os.path.realpath(folder))
    try:
        entries = sorted(os.scandir(folder), key=lambda entry: entry.name)
    except OSError as error:
        report(unreadable(folder, error))
        return []
    files = []
    for entry in entries:
        if not entry.is_dir():
            files.append(entry.path)
        elif entry.name in _TOOL_FOLDERS or os.path.exists(os.path.join(entry, "pyvenv.cfg")):
            files.append(os.path.join(entry, ""))
        elif os.path.realpath(entry.path) not in visited:
            files += _walk(entry.path, visited, report)
    return files


def is_url(path: str) -> bool:
    return "://" in path


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        from fsspec import url_to_fs

        return cast(tuple[Any, str], url_to_fs(url))
    except ModuleNotFoundError as error:
        reason = f"reading a URL needs the 'remote' extra ({error})"
    except (ImportError, ValueError) as error:
        reason = str(error)
    raise UsageError(f"{display_name(url)}: {reason}")


@contextmanager
def _store_errors() -> Iterator[None]:
    """Each store's package has errors of its own, for a missing login or a dead endpoint."""
    try:
        yield
    except Exception as error:
        while isinstance(error, FileNotFoundError) and isinstance(error.__cause__, Exception):
            error = error.__cause__  # fsspec calls whatever goes wrong over HTTP a missing file
        reason = re.sub(r"\?[^\s'\"]+", "", str(error))  # a URL's query may hold its signature
        raise OSError(errno.EIO, f"{type(error).__name__}: {reason}") from None


def unreadable(path: str, error: OSError) -> Problem:
    return Problem(display_name(path), None, f"cannot read it: {error.strerror or error}")


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A stream whose content takes the file's place only if the block ends well."""
    target = path.resolve()
    if target.exists() and not os.access(target, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES))
    draft = target.with_name(f".specaudit-{os.urandom(6).hex()}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                draft.chmod(stat.S_IMODE(target.stat().st_mode))
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def repository_root(start: Path) -> Path | None:
    """The nearest folder, from `start` upwards, that git manages."""
    return next((folder for folder in (start, *start.parents) if (folder / ".git").exists()), None)


def short_name(path: Path) -> str:
    """A file as a report names it: from the working folder, if it is under that."""
    path = Path(os.path.abspath(path))
    here = Path.cwd()
    return display_name(str(path.relative_to(here) if path.is_relative_to(here) else path))


def open_to_append(path: Path) -> FileIO:
    """Open a journal, unbuffered. A new one is for its owner alone."""
    return FileIO(path, "a+", opener=partial(os.open, mode=0o600))


def append_whole(file: FileIO, lines: bytes, end: int) -> int:
    """Add all of these bytes or none to a file that ends at `end`, and return its new end."""
    try:
        written = file.write(lines)
        while written < len(lines):
            written += file.write(lines[written:])
    except OSError:
        with suppress(OSError):
            file.truncate(end)
        raise
    return end + written


def sync_folder(folder: Path) -> None:
    """Make the names in a folder outlive a power cut, where the system has a way to."""
    if hasattr(os, "O_DIRECTORY"):
        descriptor = os.open(folder, os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def working_folder() -> str:
    """Asked once for each journal, so that `at` means the same after a `chdir`."""
    try:
        return os.getcwd()
    except OSError:  # it has been removed
        return ""
