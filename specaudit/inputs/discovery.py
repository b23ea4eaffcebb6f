"""From paths to histories: each file's source, and the files that belong together."""

import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypedDict, Unpack

from specaudit import adapters
from specaudit.adapters.recognition import JOURNAL, recognise
from specaudit.config import CONFIG_NAME, Config, load_config
from specaudit.errors import Problem, UsageError
from specaudit.files import (
    OnProblem,
    display_name,
    folder_contents,
    has_suffix,
    identity,
    is_stream,
    is_url,
    read_head,
)
from specaudit.inputs.evidence import Duration, Evidence, Ledgers
from specaudit.inputs.parts import journal_parts, record_parts, units_in
from specaudit.inputs.sources import Inputs, Source
from specaudit.journal.events import GUARD_SOURCE
from specaudit.text import series

_JOURNAL_SUFFIXES = (".jsonl",)
_WRITER = r'.*?"source"\s*:\s*"([^"]*)"'  # in a journal's header
_FETCHES = 16  # heads that are read from a store at once


class _File(NamedTuple):
    """What the head of a file shows."""

    path: str
    format: str | None = None
    writer: str | None = None  # the `source` of a journal
    units: Sequence[str] = ()  # that a journal forks
    error: str | None = None


Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]


class InputOptions(TypedDict, total=False):
    """How the input of a plan or a trace is read, as for `audit`."""

    config: Config | str | os.PathLike[str] | None
    source_format: str | None
    together: bool
    live: Duration | None
    ledgers: Ledgers


def find_inputs(paths: Paths, **options: Unpack[InputOptions]) -> Inputs:
    """The histories under these paths, ready to be asked."""
    config = options.get("config")
    policy = config if isinstance(config, Config) else load_config(config)
    evidence = Evidence(policy, options.get("live"), options.get("ledgers", ()))
    named = [os.fspath(p) for p in ([paths] if isinstance(paths, str | os.PathLike) else paths)]
    errors: list[Problem] = []
    skipped: list[str] = []
    sources = find_sources(
        named,
        errors.append,
        options.get("source_format"),
        one_history=options.get("together", False),
        skip=skipped.append,
    )
    evidence.histories = len(sources)
    return Inputs(sources, policy, evidence, errors, skipped)


def find_sources(
    paths: Iterable[str],
    report: OnProblem,
    source_format: str | None,
    *,
    one_history: bool,
    skip: Callable[[str], None] = lambda _: None,
) -> list[Source]:
    """The histories under these files and folders. `skip` gets each file that is left out."""
    wanted = source_format and source_format.lower()
    if wanted and wanted != JOURNAL:
        wanted = adapters.format_named(wanted)
    files: dict[str, _File] = {}
    for path in paths:
        problems: list[Problem] = []
        if (inside := folder_contents(path, problems.append)) is None:
            found = _named(path, wanted, report)
        else:
            found = _in_folder(path, inside, wanted, report, skip) if inside or not problems else []
        for problem in problems:
            report(problem)
        for file in found:
            files.setdefault(identity(file.path), file)
    by_format: defaultdict[str, list[_File]] = defaultdict(list)
    for file in files.values():
        by_format[file.format or JOURNAL].append(file)
    if one_history and len(by_format) > 1:
        raise UsageError(
            f"{series(by_format)} data cannot be one history; choose one with --from, "
            "or `specaudit convert` each to a journal first"
        )
    order = {file.path: place for place, file in enumerate(files.values())}
    sources = [s for name, each in by_format.items() for s in _histories(name, each, one_history)]
    return sorted(sources, key=lambda source: order[source.files[0]])


def _named(path: str, wanted: str | None, report: OnProblem) -> list[_File]:
    """A file that the user named is always read. If it shows no source, its reader says why."""
    file = _look_at(path, is_named=True)
    if wanted and file.format not in (None, wanted):
        report(_wrong_format(path, file.format))
        return []
    return [file._replace(format=wanted or file.format)]


def _in_folder(
    folder: str,
    paths: list[str],
    wanted: str | None,
    report: OnProblem,
    skip: Callable[[str], None],
) -> list[_File]:
    source = adapters.FORMATS.get(wanted or JOURNAL)
    suffixes = source.suffixes if source else _JOURNAL_SUFFIXES
    taken, others = [], []
    for file in _look_at_all([path for path in paths if not _is_companion(path)]):
        if file.format is not None and wanted in (None, file.format):
            taken.append(file)
        elif file.format is None and has_suffix(file.path, suffixes):
            taken.append(file._replace(format=wanted))  # it is damaged, and its reader says how
        else:
            others.append(file)
    foreign = [file for file in others if file.format]
    if foreign and not taken:
        report(_wrong_format(folder, foreign[0].format))
        return []
    if not taken:
        message = "this folder holds nothing to audit: no journal, record, trace or history"
        report(Problem(display_name(folder), None, message))
    for file in others:
        if file.format and has_suffix(file.path, suffixes):
            report(_wrong_format(file.path, file.format))
        elif file.error:
            report(Problem(display_name(file.path), None, file.error))
        else:
            skip(display_name(file.path))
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
        return _File(path, error=f"cannot read it: {error.strerror or error}")
    if (kind := recognise(path, head, is_named=is_named)) != JOURNAL:
        return _File(path, kind)
    writer = re.match(_WRITER, head)
    is_pipe = is_named and is_stream(path)  # it cannot be read again, to be compared with others
    return _File(path, JOURNAL, writer[1] if writer else None, () if is_pipe else units_in(head))


def _histories(name: str, files: list[_File], one_history: bool) -> Iterator[Source]:
    paths = [file.path for file in files]
    shared: dict[str, set[str]] = {}
    if name == JOURNAL:
        guarded = [f.path for f in files if f.writer == GUARD_SOURCE and not is_stream(f.path)]
        groups, shared = journal_parts({file.path: file.units for file in files}, guarded)
    elif not (one_history := one_history or adapters.FORMATS[name].one_history):
        groups = record_parts(paths, adapters.FORMATS[name])
    converted = {file.path for file in files if file.writer in adapters.FORMATS}
    for group in [paths] if one_history else groups:
        yield Source(
            group,
            name,
            has_digests=name != JOURNAL or not converted.isdisjoint(group),
            shared_units=frozenset(unit for path in group for unit in shared.get(path, ())),
            is_joined=len(group) > 1 and not one_history,
        )
