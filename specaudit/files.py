"""Finding files, reading them as numbered lines, and appending to or replacing them whole."""

import errno
import gzip
import io
import json
import os
import stat
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from io import FileIO
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, cast

from specaudit.errors import Problem, UsageError

if TYPE_CHECKING:
    from _typeshed import WriteableBuffer

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

STDIN = "-"
MAX_LINE_LENGTH = 32 << 20
JOURNAL_SUFFIXES = (".jsonl",)
_ARCHIVES: dict[str, Callable[[BinaryIO], Any]] = {".gz": gzip.open, ".zst": zstd.open}
_CHUNK = 1 << 15

OnProblem = Callable[[Problem], None]
OnProgress = Callable[[int], None]  # takes how many more bytes of the file were read


def display_name(path: str) -> str:
    """A path as reports show it, even one that is not valid text."""
    return "<stdin>" if path == STDIN else os.fsencode(path).decode(errors="backslashreplace")


def find_files(paths: Iterable[str], suffixes: tuple[str, ...], report: OnProblem) -> list[str]:
    """The files meant by these paths, each once. A folder gives those with one of `suffixes`."""
    endings = tuple(suffix + archive for suffix in suffixes for archive in ("", *_ARCHIVES))
    found: dict[str, str] = {}
    for path in paths:
        try:
            inside = _folder_contents(path)
        except OSError as error:
            report(_unreadable(str(error.filename or path), error))
            continue
        files = [path] if inside is None else [f for f in inside if f.lower().endswith(endings)]
        if not files:
            wanted = ", ".join(f"*{suffix}" for suffix in suffixes)
            message = f"this folder holds nothing to audit (no {wanted}, nor .gz or .zst of one)"
            report(Problem(display_name(path), None, message))
        for file in files:
            found.setdefault(file if is_url(file) else os.path.realpath(file), file)
    return list(found.values())


def read_lines(
    path: str,
    report: OnProblem,
    progress: OnProgress | None = None,
    max_length: int = MAX_LINE_LENGTH,
) -> Iterator[tuple[int, list[str]]]:
    """Runs of lines, each with the number of its first. What precedes any damage is still read."""
    number = 1
    try:
        with ExitStack() as stack:
            content = _open(path, stack, progress)
            buffered = io.BufferedReader(content, _CHUNK)
            encoding = json.detect_encoding(buffered.peek(4)[:4])
            text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
            while chunk := text.read(_CHUNK):
                lines = chunk.split("\n")
                rest = text.readline(max_length + 1)
                if rest or lines[-1]:
                    lines[-1] += rest.removesuffix("\n")
                else:
                    lines.pop()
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
        report(_unreadable(path, error))
    except UnicodeError as error:
        report(Problem(display_name(path), number, f"the text is damaged from here on: {error}"))


class _Content(io.RawIOBase):
    """A file's bytes, which end quietly where an archive is damaged."""

    def __init__(self, stream: io.BufferedIOBase, after_read: Callable[[], None]) -> None:
        self._stream = stream
        self._after_read = after_read
        self.damage: str | None = None

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: "WriteableBuffer") -> int:
        count = 0
        try:
            count = 0 if self.damage else self._stream.readinto1(buffer)
        except EOFError:
            self.damage = "the archive is cut short; only what comes before the cut was audited"
        except (gzip.BadGzipFile, zlib.error, zstd.ZstdError) as error:
            self.damage = f"the archive is damaged, or not what its name says: {error}"
        self._after_read()
        return count


def _open(path: str, stack: ExitStack, progress: OnProgress | None) -> _Content:
    stored: BinaryIO
    if path == STDIN:
        stored = sys.stdin.buffer
    elif is_url(path):
        filesystem, inner = _filesystem(path)
        stored = stack.enter_context(filesystem.open(inner, "rb"))
    else:
        stored = stack.enter_context(open(path, "rb"))  # noqa: SIM115
    unpack = _ARCHIVES.get(os.path.splitext(path)[1].lower())
    stream = stack.enter_context(unpack(stored)) if unpack else stored
    done = 0

    def after_read() -> None:
        nonlocal done
        if progress:
            before, done = done, stored.tell() if stored.seekable() else done + _CHUNK
            progress(done - before)

    return _Content(cast(io.BufferedIOBase, stream), after_read)


def _folder_contents(path: str) -> list[str] | None:
    if is_url(path):
        filesystem, inner = _filesystem(path)
        if not filesystem.isdir(inner):
            return None
        return [filesystem.unstrip_protocol(file) for file in sorted(filesystem.find(inner))]
    return _walk(path, set()) if path != STDIN and os.path.isdir(path) else None


def _walk(folder: str, visited: set[str]) -> list[str]:
    visited.add(os.path.realpath(folder))
    files = []
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir():
            files.append(entry.path)
        elif os.path.realpath(entry.path) not in visited:
            files += _walk(entry.path, visited)
    return files


def is_url(path: str) -> bool:
    return "://" in path


def _filesystem(url: str) -> tuple[Any, str]:
    try:
        from fsspec import url_to_fs

        return cast(tuple[Any, str], url_to_fs(url))
    except ModuleNotFoundError as error:
        raise UsageError(f"{url}: reading a URL needs the 'remote' extra ({error})") from None
    except (ImportError, ValueError) as error:
        raise UsageError(f"{url}: {error}") from None


def _unreadable(path: str, error: OSError) -> Problem:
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


def open_private(path: str | os.PathLike[str], flags: int) -> int:
    """An opener for `open` that creates a file for its owner alone."""
    return os.open(path, flags, 0o600)


def open_to_append(path: Path) -> FileIO:
    """Open a journal, unbuffered. A new one is private."""
    return FileIO(path, "a+", opener=open_private)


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
