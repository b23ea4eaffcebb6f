"""From paths to histories: each file's source, and the files that belong together."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple, TypedDict

from specaudit import adapters
from specaudit.adapters.recognition import JOURNAL, recognise
from specaudit.config import CONFIG_NAME, Policy, load_config
from specaudit.errors import Problem, UsageError
from specaudit.files import (
    display_name,
    folder_contents,
    has_suffix,
    identity,
    is_stream,
    is_url,
    read_head,
    unreadable,
)
from specaudit.inputs.evidence import Duration, Evidence, Ledgers
from specaudit.inputs.parts import JournalHead, journal_parts, record_parts
from specaudit.inputs.sources import Inputs, Source
from specaudit.text import series

_FETCHES = 16  # heads that are read from a store at once

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class InputOptions(TypedDict, total=False):
    """How the input of a plan or a trace is read, as for `audit`."""

    config: Policy | str | os.PathLike[str] | None
    source_format: str | None
    together: bool
    live: Duration | None
    ledgers: Ledgers


class _File(NamedTuple):
    """What a first look at a file shows."""

    path: str
    format: str | None = None
    head: JournalHead = JournalHead()
    error: Problem | None = None


def find_inputs(
    paths: Paths,
    *,
    config: Policy | str | os.PathLike[str] | None = None,
    source_format: str | None = None,
    together: bool = False,
    live: Duration | None = None,
    ledgers: Ledgers | None = None,
) -> Inputs:
    """The histories under these files and folders, ready to be asked."""
    policy = config if isinstance(config, Policy) else load_config(config)
    evidence = Evidence(policy, live, ledgers or ())
    search = _Search(source_format and source_format.lower())
    files: dict[str, _File] = {}
    for path in [paths] if isinstance(paths, str | os.PathLike) else paths:
        for file in search.files_at(os.fspath(path)):
            files.setdefault(identity(file.path), file)
    sources = _histories(list(files.values()), together)
    evidence.histories = len(sources)
    return Inputs(sources, policy, evidence, search.errors, search.skipped)


class _Search:
    """Finds the files of one source, or of any, and keeps account of what it leaves out."""

    def __init__(self, wanted: str | None) -> None:
        self._wanted = adapters.format_named(wanted) if wanted and wanted != JOURNAL else wanted
        self.errors: list[Problem] = []
        self.skipped: list[str] = []

    def files_at(self, path: str) -> list[_File]:
        earlier_errors = len(self.errors)
        inside = folder_contents(path, self.errors.append)
        if inside is None:
            return self._named(path)
        is_unreadable = not inside and len(self.errors) > earlier_errors
        return [] if is_unreadable else self._in_folder(path, inside)

    def _named(self, path: str) -> list[_File]:
        """A file that the user named is always read. If it shows no source, its reader says why."""
        file = _look_at(path, is_named=True)
        if self._wanted and file.format not in (None, self._wanted):
            self.errors.append(_wrong_format(path, file.format))
            return []
        return [file._replace(format=self._wanted or file.format)]

    def _in_folder(self, folder: str, paths: list[str]) -> list[_File]:
        wanted = self._wanted
        suffixes = adapters.FORMATS[wanted].suffixes if wanted in adapters.FORMATS else (".jsonl",)
        taken, others = [], []
        for file in _look_at_all([path for path in paths if not _is_companion(path)]):
            if file.format is not None and wanted in (None, file.format):
                taken.append(file)
            elif file.format is None and has_suffix(file.path, suffixes):
                taken.append(file._replace(format=wanted))  # it is damaged, and its reader says how
            else:
                others.append(file)
        if not taken and (foreign := next((file.format for file in others if file.format), None)):
            self.errors.append(_wrong_format(folder, foreign))
            return []
        if not taken:
            message = "this folder holds nothing to audit: no journal, record, trace or history"
            self.errors.append(Problem(display_name(folder), None, message))
        for file in others:
            if file.format and has_suffix(file.path, suffixes):
                self.errors.append(_wrong_format(file.path, file.format))
            elif file.error:
                self.errors.append(file.error)
            else:
                self.skipped.append(display_name(file.path))
        return taken


def _is_companion(path: str) -> bool:
    """Whether this is the configuration, or a file that a database or a guard keeps beside it."""
    return os.path.basename(path) == CONFIG_NAME or path.endswith(("-wal", "-shm", ".vault"))


def _wrong_format(path: str, actual: str | None) -> Problem:
    if actual == JOURNAL:
        return Problem(display_name(path), None, "this is a journal; leave out --from")
    return Problem(display_name(path), None, f"this is {actual} data; give --from {actual}")


def _look_at_all(paths: list[str]) -> Iterable[_File]:
    if not (paths and is_url(paths[0])):
        # To open a pipe that nobody named could wait for ever.
        return [_File(path) if is_stream(path) else _look_at(path) for path in paths]
    from concurrent.futures import ThreadPoolExecutor

    with ThreadPoolExecutor(_FETCHES) as pool:
        return list(pool.map(_look_at, paths))


def _look_at(path: str, *, is_named: bool = False) -> _File:
    try:
        head = read_head(path)
    except FileNotFoundError:  # such as a link that leads nowhere
        return _File(path)
    except OSError as error:
        return _File(path, error=unreadable(path, error))
    kind = recognise(path, head, is_named=is_named)
    return _File(path, kind, JournalHead.of(head)) if kind == JOURNAL else _File(path, kind)


def _histories(files: list[_File], together: bool) -> list[Source]:
    """The files in groups, in the order of each group's first file."""
    by_format: defaultdict[str, dict[str, JournalHead]] = defaultdict(dict)
    for file in files:
        by_format[file.format or JOURNAL][file.path] = file.head
    if together and len(by_format) > 1:
        raise UsageError(
            f"{series(by_format)} data cannot be one history; choose one with --from, "
            "or `specaudit convert` each to a journal first"
        )
    order = {file.path: place for place, file in enumerate(files)}
    sources = [s for name, heads in by_format.items() for s in _sources(name, heads, together)]
    return sorted(sources, key=lambda source: order[source.files[0]])


def _sources(name: str, heads: dict[str, JournalHead], together: bool) -> Iterator[Source]:
    shared: dict[str, set[str]] = {}
    if name == JOURNAL:
        groups, shared = journal_parts(heads)
    elif not (together := together or adapters.FORMATS[name].one_history):
        groups = record_parts(list(heads), adapters.FORMATS[name])
    for group in [list(heads)] if together else groups:
        is_converted = any(heads[path].writer in adapters.FORMATS for path in group)
        yield Source(
            group,
            name,
            has_digests=name != JOURNAL or is_converted,
            shared_units=frozenset(unit for path in group for unit in shared.get(path, ())),
            is_joined=len(group) > 1 and not together,
        )
