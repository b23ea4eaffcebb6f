"""Works out, from a record's file facts, which write each read saw and which writes were undone.

A fact holds the file's version as it was found, before the program touched it. So a write's
version is what the next fact about that file finds.
"""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import Generic, TypeVar

from specaudit.recorder.facts import ABSENT, End, FileAccess

Actor = TypeVar("Actor", bound=Hashable)

# Branches share these on purpose, and no rollback is expected to restore them.
_NOISE = re.compile(
    r"""(^|/)\.?(logs?|([a-z]+[_-])?caches?|__pycache__)/
    | (^|[/._-])(logs?|cache)\.[\w-]+$ | \.(log|lock|lck|pid|pyc|cache)$ | (^|/)\.coverage(\.|$)
    | \.git/(?!refs/(stash$|heads/))""",
    re.VERBOSE,
)
_DATABASE = re.compile(r"(.*\.(?:db|sqlite3?))(?:-wal|-shm|-journal)?")


@dataclass(eq=False, slots=True)
class FileUse(Generic[Actor]):
    """A read of a file, or one actor's changes to it that nobody else came between."""

    fact: FileAccess  # a listing's is about the folder
    position: int  # of the fact, among those given
    actor: Actor | None
    path: str
    is_write: bool
    version: str | None = None
    source: "FileUse[Actor] | None" = None  # the write that it saw, or replaced
    before: str | None = None  # the version that a write replaced
    readers: set[Actor | None] = field(default_factory=set)
    reverts: "list[FileUse[Actor]]" = field(default_factory=list)  # it restored what these replaced
    is_undo: bool = False  # it reverts a lost write, and is no new write itself
    undone: bool = False
    swept: bool = False  # its actor came to the file by listing the folder

    @property
    def is_probe(self) -> bool:
        """Whether it saw only that the file is there, or is not."""
        return not self.is_write and self.fact.op in ("probe", "list")


def database_of(fact: FileAccess) -> str | None:
    """The SQLite database that a fact is about. Its rows, not its file, are what is shared."""
    if fact.by is not None and (match := _DATABASE.fullmatch(fact.path)):
        return match[1]
    return fact.path if fact.by == "SQLite" else None


def file_uses(
    facts: Iterable[FileAccess | End],
    actor_of: Callable[[FileAccess], Actor | None],
    is_lost: Callable[[Actor | None], bool] = lambda actor: True,
) -> list[FileUse[Actor]]:
    """The uses of every file that was changed, in order, without logs, caches and locks.

    A change that no fact accounts for has no actor. Only a lost actor's write can be undone.
    """
    folders: defaultdict[str, dict[str, _File[Actor]]] = defaultdict(dict)
    written_in: defaultdict[str | None, list[FileUse[Actor]]] = defaultdict(list)
    finished: set[FileUse[Actor]] = set()
    for position, fact in enumerate(facts):
        if isinstance(fact, End):
            finished.update(written_in.pop(fact.of, ()))
            continue
        folder, name = os.path.split(fact.path)
        files, actor = folders[folder], actor_of(fact)
        if fact.op == "list":  # its name is a pattern
            for listed in files:
                if files[listed].write and fnmatchcase(listed, name):
                    files[listed].add_read(fact, position, actor)
        elif not database_of(fact) and (name in files or not _NOISE.search(fact.path)):
            file = files.get(name) or files.setdefault(name, _File(fact.path, finished))
            file.take(fact, position, actor)
            if file.write is not None and file.write.position == position:
                written_in[file.write.fact.branch].append(file.write)
    changed = (file for files in folders.values() for file in files.values() if file.write)
    uses = [use for file in changed for use in file.resolve(is_lost)]
    return sorted(uses, key=lambda use: use.position)


class _File(Generic[Actor]):
    """The history of one file. `take` is given its facts, and `resolve` then links the uses."""

    def __init__(self, path: str, finished: set[FileUse[Actor]]) -> None:
        self.write: FileUse[Actor] | None = None  # the latest
        self._path = path
        self._finished = finished  # writes whose block has ended
        self._original: str | None = None
        self._uses: list[FileUse[Actor]] = []
        self._is_seen = False  # by another actor, since the latest write
        self._rewritten: set[FileUse[Actor]] = set()

    def take(self, fact: FileAccess, position: int, actor: Actor | None) -> None:
        # A traced child's fact has the version from before the child began, which may be stale.
        if fact.version is not None and not (fact.by and self.write):
            self._found(fact, position)
        if fact.op in ("read", "probe", "edit"):
            self.add_read(fact, position, actor)
        if fact.op in ("write", "edit", "append", "delete"):
            self._change(fact, position, actor, ABSENT if fact.op == "delete" else None)

    def add_read(self, fact: FileAccess, position: int, actor: Actor | None) -> None:
        self._uses.append(FileUse(fact, position, actor, self._path, is_write=False))
        self._is_seen |= self.write is not None and actor != self.write.actor

    def _found(self, fact: FileAccess, position: int) -> None:
        write = self.write
        if write is None:
            self._original = fact.version
        elif write.version is None:
            write.version = fact.version
        elif write.version != fact.version and write in self._finished:
            unseen = FileAccess(op="look", path=self._path)
            self._change(unseen, position, None, fact.version)
        elif write.version != fact.version:  # the writer still has it open
            self._change(write.fact, position, write.actor, fact.version)

    def _change(
        self, fact: FileAccess, position: int, actor: Actor | None, version: str | None
    ) -> None:
        last = self.write
        if last and last.actor == actor and not self._is_seen and last not in self._finished:
            last.version = version
            self._rewritten.add(last)
            return
        self.write = write = FileUse(fact, position, actor, self._path, True, version)
        # After `if exists(path): remove(path)`, it no longer matters what was there.
        while self._uses and self._uses[-1].is_probe and self._uses[-1].actor == actor:
            write.swept |= self._uses.pop().fact.op == "list"
        self._uses.append(write)
        self._is_seen = False

    def resolve(self, is_lost: Callable[[Actor | None], bool]) -> Iterable[FileUse[Actor]]:
        """Give each use its source. Leaves out the writes that changed nothing."""
        stack = _Standing[Actor](self._original or ABSENT)
        for use in self._uses:
            top = stack.writes[-1] if stack.writes else None
            if not use.is_write:
                use.source = stack.cause_of_existence(use.actor) if use.is_probe else top
                use.version = use.source.version if use.source else stack.original
                if use.source and not use.is_probe:
                    use.source.readers.add(use.actor)
                yield use
                continue
            use.source, use.before = top, top.version if top else self._original
            if not self._is_idle(use, is_lost):
                stack.add(use, is_lost)
                yield use

    def _is_idle(self, write: FileUse[Actor], is_lost: Callable[[Actor | None], bool]) -> bool:
        """Whether the file still holds, in effect, what the write before left."""
        top = write.source
        if write.fact.op == "append" and top and is_lost(top.actor) and not is_lost(write.actor):
            return write not in self._rewritten
        # A whole new copy of another actor's bytes counts: later reads depend on the new writer.
        is_own_copy = write.fact.op == "write" and write not in self._rewritten
        return write.version == (write.before or ABSENT) and not (top and is_own_copy)


class _Standing(Generic[Actor]):
    """A file's writes that nothing has undone, oldest first."""

    def __init__(self, original: str) -> None:
        self.original = original
        self.writes: list[FileUse[Actor]] = []
        self._heights: dict[str | None, int] = {original: 0}  # where each version last stood

    def add(self, write: FileUse[Actor], is_lost: Callable[[Actor | None], bool]) -> None:
        height = self._heights.get(write.version) if write.version else None
        if height is not None:
            write.reverts = self.writes[height:]
            # If a winner writes what a loser once wrote, that is a new write and no undo.
            revives = height and is_lost(self.writes[height - 1].actor) and not is_lost(write.actor)
            write.is_undo = not revives and any(is_lost(each.actor) for each in write.reverts)
        if not write.is_undo:
            self.writes.append(write)
            self._heights[write.version] = len(self.writes)
            return
        del self.writes[height:]
        for each in write.reverts:
            each.undone = True
            self._heights.pop(each.version, None)
        self._heights.setdefault(self.original, 0)

    def cause_of_existence(self, reader: Actor | None) -> FileUse[Actor] | None:
        """The write that made the file appear, or disappear, unless it has always been so."""
        cause = None
        for write in reversed(self.writes):
            if cause and (write.version == ABSENT) != (cause.version == ABSENT):
                return cause
            if write.actor == reader:
                return write
            cause = write
        return cause if cause and (cause.version == ABSENT) != (self.original == ABSENT) else None
