"""Turns what `specaudit.fork` recorded into forks, merges, reads, writes and rollbacks."""

import os
import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby

from msgspec.structs import replace

from specaudit.adapters.common.transcript import (
    Branch,
    Decision,
    Place,
    Start,
    Transcript,
    Unit,
)
from specaudit.adapters.record.files import FileUse, database_of, file_uses
from specaudit.adapters.record.model import DanglingError, lineage
from specaudit.errors import did_you_mean
from specaudit.journal.events import Rollback
from specaudit.recorder import facts
from specaudit.recorder.facts import ABSENT

Use = FileUse[Branch]

# Folders whose names may match a branch's by chance.
_TEMPORARY = re.compile(r".*/(tmp\w{8}|pytest-\d+/[^/]+)(/|$)")
_ORIGINS = {
    "read": "a read of the file",
    "probe": "a test that the file exists",
    "list": "a listing of the folder",
    "write": "a write of the file",
    "edit": "an edit of the file",
    "append": "an append to the file",
    "delete": "a delete of the file",
    "look": "a change that was found later",
}


@dataclass(eq=False)
class _Fork:
    unit: Unit
    branches: dict[str, Branch] = field(default_factory=dict)
    decided: Place | None = None


class Forks:
    """Takes a history's facts in order. `finish` then adds what its files show."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._forks: dict[str, _Fork] = {}
        self._blocks: dict[str | None, Branch | None] = {}  # who acts in each block
        self._file_facts: list[facts.FileAccess | facts.End] = []
        self._places: list[Place] = []
        self._scopes: dict[tuple[object, ...], str] = {}
        self._databases: defaultdict[str, set[Branch]] = defaultdict(set)

    def actor(self, fact: facts.Act, outer: Branch | None) -> Branch | None:
        """The marked branch that the fact lies in, or else `outer`."""
        branch = self._blocks.get(fact.branch)
        return outer if branch is None else branch

    def take(self, fact: facts.Fact, place: Place, outer: Branch | None) -> None:
        """Take in a fact about a fork or a file. `outer` is the timeline or candidate around it."""
        match fact:
            case facts.ForkBlock():
                unit = self._open(fact.id, fact.name, self.actor(fact, outer))
                # To fork a name again is to retry it, so its keys may well be the same.
                unit.scope = self._scopes.setdefault(
                    (fact.actor, unit.parent, fact.name), unit.scope
                )
            case facts.BranchBlock():
                self._enter(fact, place, outer)
            case facts.Keep():
                self._decide(self._fork(fact.fork, outer), fact.names, place)
            case facts.FileAccess() if database := database_of(fact):
                if branch := self._blocks.get(fact.branch):
                    self._databases[database].add(branch)
            case facts.FileAccess():
                self._file_facts.append(fact)
                self._places.append(place)
            case facts.End() if fact.of in self._blocks:
                self._end(fact, place)
            case _:
                raise DanglingError

    def finish(self) -> None:
        """Check the winners' names, and add the lines about files."""
        for fork in self._forks.values():
            for name in fork.unit.winners or ():
                if name not in fork.branches and fork.decided:
                    message = f"the fork {fork.unit.name!r} keeps {name!r}, but has no such branch"
                    hint = did_you_mean(name, fork.branches)
                    self._transcript.complain(fork.decided, message + hint)
        for database, branches in self._databases.items():
            if len(branches) > 1:
                spot = f"several branches used the database {database}, whose rows I cannot see"
                self._transcript.add_blind_spot(spot)
        if self._forks:
            lines = _FileLines(self._transcript, list(self._forks.values()), self._places)
            blocks = self._blocks
            lines.add(file_uses(self._file_facts, lambda f: blocks.get(f.branch), lines.is_lost))

    def _open(self, fork_id: str, name: str, parent: Branch | None) -> Unit:
        unit = self._transcript.unit(name, parent)
        unit.speculative, unit.winners = True, None
        self._forks[fork_id] = _Fork(unit)
        self._blocks[fork_id] = parent
        return unit

    def _fork(self, fork_id: str, outer: Branch | None) -> _Fork:
        if fork_id not in self._forks:  # it began during an earlier recording
            self._open(fork_id, "fork", outer)
        return self._forks[fork_id]

    def _enter(self, fact: facts.BranchBlock, place: Place, outer: Branch | None) -> None:
        fork = self._fork(fact.fork, outer)
        if fact.name not in fork.branches:
            fork.branches[fact.name] = Branch(fork.unit, fact.name)
            self._transcript.acts.append(Start(place, fork.branches[fact.name]))
        self._blocks[fact.id] = fork.branches[fact.name]

    def _end(self, fact: facts.End, place: Place) -> None:
        self._file_facts.append(fact)
        self._places.append(place)
        if fact.of in self._forks:
            if fact.how != "returned":
                self._decide(self._forks[fact.of], [], place)
        elif fact.result and (branch := self._blocks[fact.of]):
            self._transcript.add_blind_spot(
                f"the branch {branch.name} ended while a thread that it started ran on, whose "
                "later work counts as the parent's; enter unit.branch inside the thread"
            )

    def _decide(self, fork: _Fork, names: list[str], place: Place) -> None:
        fork.unit.winners = list(dict.fromkeys([*(fork.unit.winners or ()), *names]))
        if fork.decided is None and (fork.branches or names):
            fork.decided = place
            self._transcript.acts.append(Decision(place, fork.unit))


class _FileLines:
    """Picks the files that branches really share, and gives their lines."""

    def __init__(self, transcript: Transcript, forks: list[_Fork], places: list[Place]) -> None:
        self._transcript = transcript
        self._places = places
        self._decided = {fork.unit: fork.decided for fork in forks}
        self._users: defaultdict[tuple[Unit, str], set[Branch]] = defaultdict(set)  # of folders
        self._writers: defaultdict[Unit, set[Branch]] = defaultdict(set)

    def is_lost(self, actor: Branch | None) -> bool:
        return self._loser(actor) is not None

    def add(self, uses: list[Use]) -> None:
        """Add the reads, writes and rollbacks of the shared files to the transcript."""
        by_path: defaultdict[str, list[Use]] = defaultdict(list)
        for use in uses:
            by_path[use.path].append(use)
            for branch in self._marked(use.actor) if not use.is_probe else ():
                self._users[branch.unit, os.path.dirname(use.path)].add(branch)
                if use.is_write:
                    self._writers[branch.unit].add(branch)
        wipes = dict(self._wipes(uses))
        shared = []
        for history in by_path.values():
            history = list(self._without_judging(history))
            if self._is_shared(history) or any(use in wipes for use in history):
                shared += history
        seen: set[tuple[Branch | None, object]] = set()
        for use in sorted(shared, key=lambda use: use.position):
            what = use if use.is_write else use.source or use.path
            if (use.actor, what) not in seen:  # to read a version again tells nothing new
                seen.add((use.actor, what))
                self._emit(use, wipes.get(use))

    def _marked(self, actor: Branch | None) -> Iterator[Branch]:
        """The marked branches that an actor is part of, from the inside out."""
        return (branch for branch in lineage(actor) if branch.unit in self._decided)

    def _loser(self, actor: Branch | None) -> Branch | None:
        for branch in self._marked(actor):
            if branch.unit.winners is not None and branch.name not in branch.unit.winners:
                return branch
        return None

    def _forked_by(self, reader: Branch | None, writer: Branch | None) -> Branch | None:
        """If the reader forked the writer, the writer's branch in that fork."""
        around = set(self._marked(reader))
        of_writer = list(self._marked(writer))
        inside = [branch for branch in of_writer if branch not in around]
        return inside[-1] if inside and around.issubset(of_writer) else None

    def _without_judging(self, history: list[Use]) -> Iterator[Use]:
        """Leaves out what a fork's parent reads of a loser's to choose, or to clean up."""
        judged: set[Use] = set()
        for use, after in zip(history, [*history[1:], None], strict=True):
            source = None if use.is_write else use.source
            if source and source.actor is use.actor:
                continue
            branch = source and self._forked_by(use.actor, source.actor)
            if not (source and branch and self.is_lost(source.actor)):
                yield use
                continue
            decided = self._decided[branch.unit]
            if decided is None or self._places[use.position].order < decided.order:
                judged.add(source)
            is_cleanup = (
                after is not None
                and (after.is_undo or after.fact.op == "delete")
                and after.actor is use.actor
                and (use.fact.branch is not None or use.fact.at == after.fact.at)
            )
            if not (source in judged or use.is_probe or is_cleanup):
                yield use

    def _is_shared(self, history: list[Use]) -> bool:
        """Whether two branches used the file, or a loser changed what others would rely on."""
        writes = {use for use in history if use.is_write and any(self._marked(use.actor))}
        reads = [
            (use.actor, use.source)
            for use in history
            if use.source and use.source in writes and not (use.is_write or self.is_lost(use.actor))
        ]
        if any(not self._forked_by(reader, write.actor) for reader, write in reads):
            return True
        # What is only appended to, and git's refs, matter only to a branch that reads them.
        if all(use.fact.op == "append" or ".git/" in use.path for use in writes):
            return False
        users: defaultdict[Unit, set[Branch]] = defaultdict(set)
        for use in history:
            for branch in self._marked(use.actor) if use.fact.op != "list" else ():
                users[branch.unit].add(branch)
        if any(len(users[unit]) > 1 and not self.is_lost(unit.parent) for unit in users):
            return True
        read_later = {write for _, write in reads}
        return any(
            not self._in_own_folder(write)
            if write in read_later
            else write.before not in (None, ABSENT) and not self._is_private(write)
            for write in writes
            if self.is_lost(write.actor)
        )

    def _is_private(self, write: Use) -> bool:
        file = _words(os.path.basename(write.path))
        is_named = any(_words(branch.name) in file for branch in self._marked(write.actor))
        return is_named or self._in_own_folder(write)

    def _in_own_folder(self, write: Use) -> bool:
        """Whether the folder is named after the branch, or its rivals write only in others."""
        folder = os.path.dirname(write.path)
        words = _words(_TEMPORARY.sub("", folder)).lower()
        return any(
            _words(branch.name).lower() in words
            or (len(self._writers[branch.unit]) > 1 and len(self._users[branch.unit, folder]) == 1)
            for branch in self._marked(write.actor)
        )

    def _wipes(self, uses: list[Use]) -> Iterator[tuple[Use, Branch]]:
        """Each change in a loser's clean-up that takes a winner's write too, with that loser."""
        for _, group in groupby(uses, key=lambda use: use.actor):
            reverts = [use for use in group if use.reverts and use.fact.branch is not None]
            losers = (self._loser(each.actor) for use in reverts for each in use.reverts)
            loser = next(filter(None, losers), None)
            restores_a_copy = any(use.swept and use.version != ABSENT for use in reverts)
            for use in reverts:
                if loser and any(self._is_wiped(w, use, restores_a_copy) for w in use.reverts):
                    yield use, loser

    def _is_wiped(self, write: Use, by: Use, restores_a_copy: bool) -> bool:
        """Whether the clean-up `by` took away a winner's work that was still wanted."""
        if self.is_lost(write.actor) or write.actor is by.actor:
            return False
        if not any(self._marked(write.actor)) or self._is_private(write):
            return False
        if any(self._forked_by(reader, write.actor) for reader in write.readers):
            return False  # the parent took the result before it cleaned up
        # Scratch files are deleted when the work is done, the winner's with the rest.
        is_aimed = by.is_undo and not by.swept and not write.readers
        return by.version != ABSENT or restores_a_copy or is_aimed

    def _emit(self, use: Use, loser: Branch | None) -> None:
        origin = _ORIGINS[use.fact.op] + (f" by {use.fact.by}" if use.fact.by else "")
        place = replace(self._places[use.position], at=use.fact.at, origin=origin)
        transcript, source = self._transcript, use.source
        if loser is None and use.is_undo and all(self.is_lost(w.actor) for w in use.reverts):
            loser = self._loser(use.reverts[0].actor)
        if loser is not None:
            transcript.add_line(place, loser, Rollback(branch="", restored={use.path: use.version}))
            return
        if use.is_write and use.fact.op == "append" and source and not self.is_lost(source.actor):
            transcript.add_access(place, use.actor, use.path, source.version, is_write=False)
        transcript.add_access(place, use.actor, use.path, use.version, use.is_write)


def _words(name: str) -> str:
    """Spaced out, so that `A` is found in `draftA.md` and not in `API.md`."""
    words = re.findall(r"\d+|[A-Z]+(?![a-z])|[A-Z]?[^\W\dA-Z_]+", name)
    return f" {' '.join(words) or name} "
