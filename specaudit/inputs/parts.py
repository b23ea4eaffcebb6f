"""Finds the files that are plainly parts of one history. Audited apart, each could pass."""

import math
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice

from specaudit.adapters import Format
from specaudit.adapters.recognition import is_sqlite
from specaudit.files import is_stream, read_lines
from specaudit.journal.events import Event, Fork, Merge, Note, Rollback, seconds
from specaudit.journal.reader import Journal

_RECORDING_OR_ACT = (
    r'"fact": ?"(?:(opened".*)|(call"|request"|fork"|run".*"start")|try".*"node": ?"([^"]*))'
)
_TAKEOVER = r"takes over (.+?) from worker"  # in a guard's note
_MOST_FORKS = 8  # of the head of each file
_MOST_EVENTS = 10_000  # of each file, in which a unit's branches must show
_COMPARED = 64  # files of a group, with which the next is compared
_REAL_TIMES = 1e9  # a smaller `ts` is a count from the start of some run
_START_UP = 600  # seconds by which the processes of one fork may be apart


def record_parts(files: Sequence[str], source: Format) -> list[list[str]]:
    """The files in groups, where one continues what another made or continues too."""
    if len(files) < 2 or source.makes is None or source.continues is None:
        return [[file] for file in files]
    texts = [file for file in files if not (is_stream(file) or is_sqlite(file))]
    makers: defaultdict[str, list[str]] = defaultdict(list)
    continuers: defaultdict[str, list[str]] = defaultdict(list)
    for file in texts:
        made, continued = _ids_in(file, source.makes, source.continues)
        for name in made:
            makers[name].append(file)
        for name in continued - made:
            if name.strip("0x"):  # as some exporters write "no parent"
                continuers[name].append(file)
    # An id that several files make is no evidence: they are copies, or the ids are not unique.
    links = [[*makers[name], *each] for name, each in continuers.items() if len(makers[name]) < 2]
    return _grouped(files, links)


def _ids_in(file: str, *patterns: str) -> list[set[str]]:
    """What each pattern finds in a file."""
    found: list[set[str]] = [set() for _ in patterns]
    for _, lines in read_lines(file, lambda _: None, max_length=1 << 30):
        text = "\n".join(lines)
        for ids, pattern in zip(found, patterns, strict=True):
            ids.update(re.findall(pattern, text))
    return found


def ends_in_an_empty_recording(file: str, effects: Container[str]) -> bool:
    """Whether a record was appended to by a program that called nothing, and resumed nothing.

    A node counts as a call if it is one of `effects`.
    """
    if is_stream(file):
        return False
    recordings, is_empty = 0, False
    for _, lines in read_lines(file, lambda _: None):
        if not recordings and not any('"fact"' in line for line in lines[:1]):
            break
        for opened, act, node in re.findall(_RECORDING_OR_ACT, "\n".join(lines)):
            if act or node in effects:
                is_empty = False
            elif opened and '"inherited"' not in opened:  # as a recorded program's child is
                recordings, is_empty = recordings + 1, True
    return is_empty and recordings > 1


def units_in(head: str) -> list[str]:
    """The first units that the head of a journal forks."""
    lines = (line for line in head.split("\n") if "fork" in line.lower())
    text = "\n".join(islice(lines, 4 * _MOST_FORKS)) if head.startswith('{"') else head
    units = (event.unit for _, event in Journal.from_text(text) if isinstance(event, Fork))
    return list(dict.fromkeys(islice(units, _MOST_FORKS)))


def journal_parts(
    units: Mapping[str, Sequence[str]], guarded: Sequence[str]
) -> tuple[list[list[str]], dict[str, set[str]]]:
    """The journals in groups, where they hold the same fork and different branches' lines.

    `units` gives those that each file forks, and `guarded` the files that a guard wrote. The second
    result gives the units whose fork each file shares.
    """
    files_of: defaultdict[str, list[str]] = defaultdict(list)
    for file, names in units.items():
        for name in () if is_stream(file) else names:
            files_of[name].append(file)
    views: defaultdict[str, list[_View]] = defaultdict(list)
    for file, names in units.items():
        if common := [name for name in names if len(files_of[name]) > 1 and not is_stream(file)]:
            for name, view in _views(file, common).items():
                views[name].append(view)
    links = list(_failovers([file for file in guarded if not is_stream(file)]))
    shared: defaultdict[str, set[str]] = defaultdict(set)
    for name, each in views.items():
        for group in _matched(each):
            links.append([view.file for view in group])
            for view in group:
                shared[view.file].add(name)
    return _grouped(list(units), links), shared


def _failovers(files: Sequence[str]) -> Iterator[list[str]]:
    """Pairs of guards' journals, where one ran a unit that a dead worker of the other held open.

    Guards derive their keys from a unit's name, so what the one undoes is the other's too.
    """
    if len(files) < 2 or not any(_ids_in(file, _TAKEOVER)[0] for file in files):
        return
    forks: defaultdict[str, list[tuple[str, float]]] = defaultdict(list)
    takeovers = []
    for file in files:
        for _, event in Journal.from_file(file):
            if isinstance(event, Fork) and event.ts is not None:
                forks[event.unit].append((file, seconds(event.ts)))
            elif isinstance(event, Note) and event.ts is not None:
                units = re.findall(_TAKEOVER, event.text or "")
                takeovers += [(file, unit, seconds(event.ts)) for unit in units]
    for file, unit, end in takeovers:
        start = min((time for own, time in forks[unit] if own == file), default=end)
        yield [
            file,
            *(other for other, time in forks[unit] if other != file and start < time < end),
        ]


@dataclass
class _View:
    """What one file shows of one unit."""

    file: str
    checkpoint: str | None
    start: float | None
    end: float = -math.inf
    branches: set[str] = field(default_factory=set)
    acted: set[str] = field(default_factory=set)
    discarded: set[str] = field(default_factory=set)
    winners: set[str] | None = None

    def see(self, event: Event) -> None:
        if isinstance(event, Fork):
            self.branches.update(event.branches)
        elif isinstance(event, Merge):
            self.winners = set(event.winners)
        elif isinstance(event, Rollback):
            self.discarded.add(event.branch)
            if self.winners is None and len(self.branches) > 1 and self.discarded >= self.branches:
                self.winners = set()
        elif event.branch in self.branches:
            self.acted.add(event.branch or "")
        if event.ts is not None:
            self.end = max(self.end, seconds(event.ts))

    @property
    def is_whole(self) -> bool:
        """Whether the file holds the lines of all of several branches, and so is no part."""
        return len(self.acted) == len(self.branches) > 1

    def goes_with(self, later: "_View") -> bool:
        if self.acted & later.acted or _differ(self.checkpoint, later.checkpoint):
            return False
        is_one_decision = self.winners == later.winners and self.acted and later.acted
        if None not in (self.winners, later.winners) and not is_one_decision:
            return False  # each is a run that was decided by itself
        is_same_fork = self.branches == later.branches or bool(self.checkpoint and later.checkpoint)
        if self.start is None or later.start is None:
            return is_same_fork
        is_still_open = self.winners is None and later.start <= self.end + _START_UP
        return later.start <= self.end or (is_same_fork and is_still_open)


def _differ(one: object, other: object) -> bool:
    return one is not None and other is not None and one != other


def _views(file: str, units: Sequence[str]) -> dict[str, _View]:
    views: dict[str, _View] = {}
    pending = set(units)
    for _, event in islice(Journal.from_file(file), _MOST_EVENTS):
        if isinstance(event, Fork) and event.unit in pending and event.unit not in views:
            start = None if event.ts is None else seconds(event.ts)
            views[event.unit] = _View(file, event.checkpoint, start)
        for name in pending.intersection(views):
            view = views[name]
            if event.unit == name or (event.unit is None and event.branch in view.branches):
                view.see(event)
            elif isinstance(event, Fork) and event.parent_unit in (None, name):
                view.acted.update(view.branches & {event.parent})
            if view.is_whole:
                pending.remove(name)
        if not pending:
            break
    return {name: view for name, view in views.items() if not view.is_whole}


def _matched(views: list[_View]) -> list[list[_View]]:
    groups = _in_turn(views)
    if len(groups) > 1 and not all((view.start or 0) > _REAL_TIMES for view in views):
        # With no clock to tell runs apart, files are parts only if all of a folder's fit together.
        folders: defaultdict[str, list[_View]] = defaultdict(list)
        for view in views:
            folders[os.path.dirname(view.file)].append(view)
        groups = [each for each in folders.values() if len(_in_turn(each)) == 1]
    return [group for group in groups if len(group) > 1 and any(view.acted for view in group)]


def _in_turn(views: list[_View]) -> list[list[_View]]:
    groups: list[list[_View]] = []
    for view in sorted(views, key=lambda view: view.start or 0):
        if groups and all(earlier.goes_with(view) for earlier in groups[-1][-_COMPARED:]):
            groups[-1].append(view)
        else:
            groups.append([view])
    return groups


def _grouped(files: Sequence[str], links: Iterable[Sequence[str]]) -> list[list[str]]:
    links = [link for link in links if len(link) > 1]
    if not links:
        return [[file] for file in files]
    from networkx.utils import UnionFind  # slow to load

    parts = UnionFind(files)
    for link in links:
        parts.union(*link)
    groups: defaultdict[str, list[str]] = defaultdict(list)
    for file in files:
        groups[parts[file]].append(file)
    return list(groups.values())
