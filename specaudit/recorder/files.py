"""The tap on files. The first fork installs it, and it records what is done inside forks.

Audit events show opens, listings, renames and deletes before they happen. There is none for a
close, so a changed file is looked at again when its block ends, and when the recording does.
"""

import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache, lru_cache
from types import FrameType
from typing import Any

import msgspec

from specaudit.recorder import actors, disk, source
from specaudit.recorder.facts import ABSENT, Child, FileAccess, FileOperation
from specaudit.recorder.log import kept, log
from specaudit.recorder.patches import Patches

_MOST_FOLLOWED = 10_000
_CHANGE_FACT = re.compile(rb'\{"fact":"file".*"op":"(?:write|edit|append|delete)".*')
# shutil and others ask these sets what a function can do.
_ABILITIES = (
    os.supports_dir_fd, os.supports_effective_ids, os.supports_fd, os.supports_follow_symlinks
)  # fmt: skip

_kept_part = lru_cache(maxsize=1024)(kept)
_lock = threading.RLock()  # so that facts are written in the order in which files were hashed
_local = threading.local()
_tap: "_Tap | None" = None


def watch(*, everywhere: bool = False) -> None:
    """Record files until the recording ends: inside forks, or `everywhere`."""
    global _tap
    with _lock, log.guard("files"):
        if _tap is None:
            _add_hooks()
            _tap = _Tap()
        _tap.everywhere |= everywhere
        _tap.hold()


def watch_for(origin: actors.Origin) -> None:
    """Record the files of work that another process handed over from inside a fork."""
    if origin.branch and log.files:
        watch()


@contextmanager
def watching(block: str) -> Iterator[None]:
    """Record files during a fork's or a branch's block, and look at those that it changed."""
    watch()
    tap = _tap
    try:
        yield
    finally:
        if tap is not None and tap is _tap:
            _run_locked(tap.settle, block)
            tap.release()


def catch_up() -> None:
    """Record what traced children have done so far, so that it comes before the next fact."""
    if _tap is not None and _tap.tracer.traces:
        _run_locked(_tap.catch_up)


def look_again() -> None:
    """Record the present state of the files that were changed, as the recording's end does."""
    if _tap is not None:
        _run_locked(_tap.settle, None)


def traced(child: Child, argv: list[str], cwd: Any, env: Mapping[str, str]) -> list[str]:
    """The command line by which a child's files are followed, if it needs that and allows it."""
    if (tap := _tap) is None or child.branch is None or child.python:
        return argv
    catch_up()
    return _run_locked(tap.tracer.command, child, argv, cwd, env) or argv


def _run(step: Callable[..., Any], *args: Any) -> Any:
    """The tap's own use of files is not recorded, and its errors never reach the program."""
    if getattr(_local, "is_busy", False):
        return None
    _local.is_busy = True
    # Tools that forbid blocking calls in an event loop must not take ours for the program's.
    _local.loop = _swap_loop(None)
    try:
        # The program may have deleted its working folder, or the record.
        with log.guard("a use of a file"), suppress(FileNotFoundError):
            return step(*args)
    finally:
        _swap_loop(_local.loop)
        _local.is_busy, _local.loop = False, None
    return None


def _run_locked(step: Callable[..., Any], *args: Any) -> Any:
    with _lock:
        return _run(step, *args)


def _swap_loop(loop: object) -> object:
    events = sys.modules.get("_asyncio")
    if events is None:
        return None
    running = events._get_running_loop()
    events._set_running_loop(loop)
    return running


@cache
def _add_hooks() -> None:
    """Neither can be removed, so they are added once, and late."""

    def on_event(event: str, args: tuple[Any, ...]) -> None:
        if event in _EVENTS and _tap is not None and _tap.is_wanted(args):
            _run(_EVENTS[event], _tap, *args)

    def after_fork() -> None:
        global _lock
        _lock = threading.RLock()
        if _tap is not None:
            _tap.tracer.traces.clear()  # they are the parent's to read

    sys.addaudithook(on_event)
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=after_fork)


class _Tap:
    def __init__(self) -> None:
        from specaudit.recorder.strace import Tracer  # which imports much

        self.everywhere = False
        self.tracer = Tracer()
        self._holders = 0  # how many blocks are open
        self._probes = Patches()
        self._last_probe: tuple[str | None, ...] = ()
        # Files that a fork changed are watched outside it too. Each has the block that changed it.
        self._followed: dict[str, str | None] = {}
        self._names: set[str] = set()  # their last parts, for a quick test
        # How far each record has been read for the files that other processes changed.
        self._offsets = {file.real_path: os.lstat(file.real_path).st_size for file in log.files}
        log.patches.callback(self._close)

    def _close(self) -> None:
        global _tap
        _tap = None
        self._probes.close()
        for trace in self.tracer.traces:  # of the commands that still run
            trace.close()

    def hold(self) -> None:
        """`exists()` raises no audit event, so it is patched, but only while a block is open."""
        self._holders += 1
        if self._holders > 1:
            return
        self._probes = Patches()
        for name in ("stat", "access"):
            original = getattr(os, name)
            self._probes.around(os, name, self._probe)
            for able in _ABILITIES:
                if original in able:
                    able.add(getattr(os, name))
                    self._probes.callback(able.discard, getattr(os, name))

    def release(self) -> None:
        with _lock:
            self._holders -= 1
            if not self._holders:
                self._probes.close()

    def is_wanted(self, args: tuple[Any, ...]) -> bool:
        """A quick first test of an audit event: inside a fork, or about a followed file."""
        if self.everywhere or actors.branches.get() is not None:
            return True
        for arg in args[:2]:
            if type(arg) is str and arg.rpartition(os.sep)[2] in self._names:
                return True
        return False

    def opened(self, path: Any, _: object, flags: int) -> None:
        if not isinstance(path, int):
            path = disk.real(path)
            is_refused = flags & os.O_EXCL and os.path.lexists(path)
            self.use("probe" if is_refused else disk.operation_of_open(flags), path)

    def listed(self, folder: Any) -> None:
        if not source.is_called_by(("importlib._bootstrap_external", "importlib.metadata")):
            pattern = getattr(_local, "pattern", "*") if _is_globbing() else "*"
            self.use("list", os.path.join(disk.real(folder or "."), pattern))

    def renamed(self, old: Any, new: Any, old_folder: int, new_folder: int) -> None:
        old, new = disk.entry(old, old_folder), disk.entry(new, new_folder)
        for path in disk.files_at(old):
            self.use("read", path)
            self.use("delete", path)
            self.use("write", new + path.removeprefix(old))

    def connected(self, database: Any) -> None:
        if isinstance(database, str | os.PathLike) and ":memory:" not in str(database):
            disk.locked.add(path := disk.real(database))
            self.use("probe", path, by="SQLite")

    def _probe(self, original: Callable[..., Any], *args: Any, **options: Any) -> Any:
        if args and isinstance(args[0], str | bytes | os.PathLike) and self.is_wanted(()):
            _run(lambda: self.use("probe", disk.real(args[0], options.get("dir_fd"))))
        return original(*args, **options)

    def use(self, op: FileOperation, path: str, by: str | None = None) -> None:
        """Record a use of a file that is about to happen, with the file's present version."""
        if not os.path.isabs(path) or disk.is_system(path) or path in self._offsets:
            return
        if not (self.is_wanted(()) or path in self._followed) or os.path.isdir(path):
            return
        _swap_loop(_local.loop)  # which knows the running task
        fact = actors.stamp(FileAccess(op=op, path=path, by=by))
        _swap_loop(None)
        with _lock:
            self.catch_up()
            if op == "probe":
                fact.version = None if os.path.lexists(path) else ABSENT
            elif op != "list":
                fact.version = disk.version(path)
            if op == "append" and fact.version:
                fact.size = 0 if fact.version == ABSENT else os.lstat(path).st_size
            if fact.version or op in ("probe", "list"):
                self._write(fact)

    def catch_up(self) -> None:
        changed = set()
        for fact in self.tracer.read() if self.tracer.traces else ():
            if fact.op in disk.CHANGES:
                changed.add(fact.path)
            self._write(fact)
        for path in sorted(changed):
            self._look(path)

    def _write(self, fact: FileAccess) -> None:
        if fact.op in disk.CHANGES:
            self._follow(fact.path, fact.branch)
        probe = (fact.path, fact.version, fact.actor, fact.branch) if fact.op == "probe" else ()
        if not probe or probe != self._last_probe:  # a loop that waits for a file adds one fact
            self._last_probe = probe
            parts = fact.path.removeprefix(os.path.join(source.home, "")).split(os.sep)
            fact.path = os.sep.join(map(_kept_part, parts))
            log.write(fact)

    def _follow(self, path: str, block: str | None) -> None:
        self._followed[path] = block
        self._names.add(os.path.basename(path))
        if len(self._followed) > _MOST_FOLLOWED:
            for oldest in list(self._followed)[: _MOST_FOLLOWED // 2]:
                del self._followed[oldest]
                self._look(oldest)
            self._names = set(map(os.path.basename, self._followed))

    def settle(self, block: str | None) -> None:
        """Look at the files that a block changed, or with no block at all that are followed."""
        self.catch_up()
        self._follow_other_processes()
        for path in [path for path, its in self._followed.items() if block in (its, None)]:
            self._look(path)

    def _look(self, path: str) -> None:
        if version := disk.version(path):
            self._write(FileAccess(op="look", path=path, version=version))

    def _follow_other_processes(self) -> None:
        """A child may be gone by the time that its files are cleaned up. The record names them."""
        offsets, self._offsets = self._offsets, {}
        for record in {file.real_path for file in log.files}:
            with open(record, "rb") as stream:
                stream.seek(offsets.get(record, 0))
                for line in stream:
                    if line.endswith(b"\n") and _CHANGE_FACT.match(line):
                        fact = msgspec.json.decode(line, type=FileAccess)
                        if "hmac:" not in fact.path:  # or the true name is not to be had
                            self._follow(os.path.join(source.home, fact.path), fact.branch)
                self._offsets[record] = stream.tell()


def _is_globbing() -> bool:
    frame: FrameType | None = sys._getframe(4)  # the caller of `scandir`
    while frame and (module := frame.f_globals.get("__name__")) in ("glob", "pathlib"):
        if module == "glob" or frame.f_code.co_name == "_select_from":
            return True
        frame = frame.f_back
    return False


def _note_pattern(pattern: Any) -> None:
    _local.pattern = os.path.basename(os.fsdecode(pattern)) or "*"


_EVENTS: dict[str, Callable[..., None]] = {
    "open": _Tap.opened,
    "os.listdir": _Tap.listed,
    "os.scandir": _Tap.listed,
    "sqlite3.connect": _Tap.connected,
    "os.rename": _Tap.renamed,
    "os.remove": lambda tap, path, folder: tap.use("delete", disk.entry(path, folder)),
    "os.truncate": lambda tap, path, _: tap.use("edit", disk.real(path)),
    "os.link": lambda tap, _, path, __, folder: tap.use("write", disk.entry(path, folder)),
    "os.symlink": lambda tap, _, path, folder: tap.use("write", disk.entry(path, folder)),
    "fcntl.lockf": lambda _, descriptor, *__: disk.locked.add(disk.real(descriptor)),
    "glob.glob": lambda _, pattern, __: _note_pattern(pattern),
    "pathlib.Path.glob": lambda _, __, pattern: _note_pattern(pattern),
    "pathlib.Path.rglob": lambda _, __, pattern: _note_pattern(pattern),
}
