"""`specaudit trace` for Python: from what is asked about to its story."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Unpack

from specaudit.auditor.run import collector_paused
from specaudit.errors import Problem, UsageError, unknown
from specaudit.files import display_name
from specaudit.inputs import InputOptions, Inputs, Paths, Source, find_inputs
from specaudit.redact import as_text, masked
from specaudit.trace.story import TraceStep, tell
from specaudit.trace.subjects import (
    BranchSubject,
    EffectSubject,
    KeySubject,
    LineSubject,
    ResourceSubject,
    Subject,
)


class Trace(NamedTuple):
    """The story of one subject, and the input that could not be read."""

    subject: str
    steps: list[TraceStep]
    errors: list[Problem]


class Question(NamedTuple):
    """What a trace is about. Give one of these; `unit` and `args` may narrow it."""

    line: int | str | None = None
    key: str | None = None
    resource: str | None = None
    branch: str | None = None
    unit: str | None = None
    effect: str | None = None
    args: Sequence[tuple[str, str]] = ()


def trace_steps(
    paths: Paths,
    *,
    line: int | str | None = None,
    key: str | None = None,
    resource: str | None = None,
    branch: str | None = None,
    unit: str | None = None,
    effect: str | None = None,
    args: Mapping[str, object] | None = None,
    show_args: bool = False,
    **options: Unpack[InputOptions],
) -> Trace:
    """What `specaudit trace` tells. A subject that no history has raises `UsageError`."""
    values = [(name, as_text(value)) for name, value in (args or {}).items()]
    question = Question(line, key, resource, branch, unit, effect, values)
    with collector_paused():
        return trace_of(find_inputs(paths, **options), question, show_args=show_args)


def trace_of(inputs: Inputs, question: Question, *, show_args: bool) -> Trace:
    subject = _subject(question, inputs.sources)
    return masked(Trace(subject.title, tell(inputs, subject, show_args=show_args), inputs.errors))


def _subject(question: Question, sources: Sequence[Source]) -> Subject:
    line, key, resource, branch, unit, effect, args = question
    subjects: list[Subject] = []
    if key is not None:
        subjects.append(KeySubject(key))
    if resource is not None:
        subjects.append(ResourceSubject(resource))
    if branch is not None or unit is not None:
        subjects.append(BranchSubject(unit, branch))
    if effect is not None or args:
        subjects.append(EffectSubject(effect, args))
    if len(subjects) + (line is not None) != 1:
        raise UsageError("give one of --line, --key, --resource, --branch, --unit and --effect")
    return subjects[0] if line is None else _line(str(line), sources)


def _line(place: str, sources: Sequence[Source]) -> LineSubject:
    name, _, number = place.rpartition(":")
    if not (number.isascii() and number.isdigit() and len(number) < 19):
        raise UsageError(f"--line takes a line number, or FILE:N, not {place!r}")
    files = [display_name(file) for source in sources for file in source.files]
    meant = [file for file in files if not name or os.path.abspath(file) == os.path.abspath(name)]
    meant = meant or [file for file in files if file.endswith(os.sep + name)]
    if not meant:
        raise unknown("file", name, files, " among the paths")
    if len(meant) > 1:
        raise UsageError(f"say which file's line, as in --line {meant[0]}:{number}")
    return LineSubject(meant[0], int(number))
