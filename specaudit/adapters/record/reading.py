"""Reads the facts that the recorder wrote."""

import os
from collections.abc import Iterator

import msgspec

from specaudit.adapters.common.json_files import damage, documents
from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.record.model import Facts
from specaudit.errors import Problem
from specaudit.files import display_name, read_lines
from specaudit.recorder.facts import RECORD_VERSION, Fact, Opened

_decode = msgspec.json.Decoder(Fact).decode


def facts(path: str, transcript: Transcript) -> Facts:
    """Each fact with its line."""
    return _as_written(path) or list(_carefully(path, transcript))


def _as_written(path: str) -> Facts | None:
    """The quick way, for a file that is just as the recorder left it."""
    if not os.path.isfile(path):  # a pipe cannot be read a second time
        return None
    problems: list[Problem] = []
    found: Facts = []
    try:
        for first, lines in read_lines(path, problems.append):
            found += enumerate(map(_decode, lines), first)
    except (ValueError, RecursionError, msgspec.DecodeError):
        return None
    versions = [fact.version for _, fact in found if type(fact) is Opened]
    is_sound = versions and type(found[0][1]) is Opened and max(versions) <= RECORD_VERSION
    return found if is_sound and not problems else None


def _carefully(path: str, transcript: Transcript) -> Iterator[tuple[int, Fact]]:
    name, has_begun = display_name(path), False
    for document in documents(path, transcript.report):
        value, line = document.value, document.line
        if refusal := _refusal(value, has_begun):
            transcript.report(Problem(name, line, refusal))
            return
        try:
            yield line, msgspec.convert(value, Fact, strict=False)
            has_begun = True
        except msgspec.ValidationError as error:
            transcript.report(Problem(name, line, f"the fact is damaged: {damage(error)}"))


def _refusal(value: object, has_begun: bool) -> str | None:
    match value:
        case {"fact": "opened", "version": int(version)} if version > RECORD_VERSION:
            return (
                f"the record is of format {version}, and this specaudit reads format "
                f"{RECORD_VERSION}; upgrade specaudit"
            )
        case {"fact": "opened"}:
            return None
    return None if has_begun else "this is not the start of a record from `specaudit record`"
