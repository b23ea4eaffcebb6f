"""A picture's lanes, cards and arrows, in words that need no knowledge of the journal format."""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from operator import eq
from typing import Any

from specaudit.auditor.judge import Locate
from specaudit.graph.describe import ACTIONS, describe, what
from specaudit.graph.model import (
    Attempt,
    Branch,
    Call,
    Deferral,
    Fork,
    Listing,
    Merge,
    Note,
    Read,
    Result,
    Rollback,
    Row,
    Step,
    Undo,
    Write,
    same,
)
from specaudit.journal.events import seconds
from specaudit.redact import mask
from specaudit.report.trace import clock
from specaudit.text import clip, printable, series

_VERBS: dict[type[Step], str] = {
    Fork: "forks",
    Merge: "merge keeps",
    Rollback: "rolled back",
    Attempt: "sends",
    Deferral: "queues",
    Undo: "undoes",
    Result: "learns",
    Write: "writes",
    Read: "reads",
    Listing: "lists",
    Note: "note",
    Row: "the ledger lists",
}
_LONGEST_LABEL = 24
_RECORD_NUMBER = re.compile(r"\b(?:event|attempt) \d+(?: of \d+)?")


def page_text(text: str, most: int = 400) -> str:
    """Users' text, with nothing invisible in it, and of a bounded length."""
    return printable(clip(mask(text), most))


def short_names(names: Sequence[str]) -> list[str]:
    """Names that fit on an arrow. A long one keeps the part that tells it from the others."""

    def short(name: str) -> str:
        if len(name) <= _LONGEST_LABEL:
            return name
        shared = [_shared_length(name, other) for other in names if other != name]
        start = min(max([0, *(length - 8 for length in shared)]), len(name) - _LONGEST_LABEL)
        end = start + _LONGEST_LABEL
        return f"{'…' * (start > 0)}{name[start:end]}{'…' * (end < len(name))}"

    return [printable(short(name)) for name in names]


def _shared_length(one: str, other: str) -> int:
    return sum(takewhile(bool, map(eq, one, other)))


def lane(branch: Branch, rows: Mapping[Step, int], columns: Mapping[Branch, int]) -> dict[str, Any]:
    """`start` and `end` are rows, where its fork and its last decision are drawn."""
    end = branch.rollback or branch.lost_at if branch.lost else branch.won
    return {
        "name": page_text(branch.name, 120),
        "unit": branch.unit and page_text(branch.unit.name, 80),
        "fate": branch.fate if branch.fork else "trunk",
        "parent": columns.get(branch.parent) if branch.parent else None,
        "start": rows.get(branch.fork) if branch.fork else None,
        "end": rows.get(end) if end else None,
        "wins": rows.get(branch.won) if branch.won else None,
    }


def card(step: Step, locate: Locate, *, with_file: bool) -> dict[str, Any]:
    file, line = locate(step.position)
    day, _, time = clock(None if step.ts is None else seconds(step.ts)).rpartition("T")
    return {
        "position": step.position,
        "line": line,
        "file": page_text(file.rpartition("/")[2], 60) if with_file else None,
        "day": day,
        "time": time,
        "numbers": _RECORD_NUMBER.findall((step.origin or "")[:1000])[:2],
        "type": ACTIONS[type(step)],
        "verb": _verb(step),
        "what": page_text(_what(step), 160),
        "key": page_text(step.key, 120) if isinstance(step, Attempt | Undo) and step.key else None,
        "facts": [page_text(fact, 120) for fact in _facts(step)],
        "full": page_text(describe(step)),
    }


def _verb(step: Step) -> str:
    if isinstance(step, Undo) and not step.idempotent:
        return "sends"
    if isinstance(step, Undo) and not _worked(step):
        return "tries to undo"
    return _VERBS[type(step)]


def _what(step: Step) -> str:
    if isinstance(step, Call):
        return what(step)
    if isinstance(step, Rollback):
        return ""
    if isinstance(step, Fork | Merge):
        branches = step.branches if isinstance(step, Fork) else step.winners
        return series([branch.name for branch in branches]) or "none"
    if isinstance(step, Undo) and not step.idempotent:
        return step.compensator.name if step.compensator else "a correction"
    return what(step.attempt) if isinstance(step, Undo) else describe(step)


def _facts(step: Step) -> Iterator[str]:
    if isinstance(step, Fork | Merge):
        yield step.unit.name
    if isinstance(step, Rollback) and step.restored is not None:
        yield describe(step)
    if isinstance(step, Undo):
        if step.manual:
            yield "by hand"
        elif step.compensator is not None and step.idempotent:
            yield f"with {step.compensator.name}"
        else:
            yield f"not a safe undo of {what(step.attempt)}"
    if isinstance(step, Attempt | Undo):
        if step.receipt is not None:
            yield f"receipt {step.receipt}"
        if step.outcome != "ok":
            yield "failed" if step.outcome == "failed" else "outcome unknown"


def arrows(
    rows: Mapping[Step, int], proof: Sequence[Step], sources: Mapping[Step, Write | None]
) -> Iterator[dict[str, Any]]:
    """From each line to the later one that came of it. `proof` starts with the line at fault."""
    pairs = [(_origin(step), step) for step in rows]
    for other in proof[1:]:
        pairs.append((other, proof[0]) if other.position < proof[0].position else (proof[0], other))
    pairs += [(write, read) for read, write in sources.items()]
    for first, second in dict.fromkeys(pairs):
        if first is None or first not in rows or second not in rows:
            continue
        if first.position < second.position and (link := _relation(first, second)):
            yield {
                "from": rows[first],
                "to": rows[second],
                "kind": link[0],
                "label": link[1],
                "fault": first in proof and second in proof and proof[0] in (first, second),
            }


def _origin(step: Step) -> Step | None:
    """The other branch's write that a line read, or the call that it undoes or repeats."""
    if isinstance(step, Read) and step.source and step.source.branch is not step.branch:
        return step.source
    if isinstance(step, Attempt) and step.application:
        return step.application.first
    return step.attempt if isinstance(step, Undo) else None


def _relation(first: Step, second: Step) -> tuple[str, str] | None:
    """The kind and the label of an arrow."""
    match first, second:
        case Write(), Read() | Listing():
            return "read", "read by"
        case Write() as write, Rollback() if not write.branch.lost:
            return "undo", "wiped by" if write.vanished else "perhaps wiped by"
        case Write(), Write():
            return "same", "overwritten by"
        case Attempt() as one, Attempt() as other:
            joined = one.application is other.application and one.application is not None
            return "same", ("same key" if other.key else "same call") if joined else "sent again by"
        case Attempt() as one, Row() as row if same(one.receipt, row.receipt):
            return "same", "in the ledger"
        case Deferral(), Attempt():
            return "same", "sent by"
        case Attempt(), Undo() as undo:
            return _undo_link(undo)
        case Undo(), Undo() as undo:
            return ("undo", "undone again by") if undo.idempotent else ("same", "sent again by")
    return None


def _undo_link(undo: Undo) -> tuple[str, str]:
    """The label is about the effect: an undo that failed may have worked on a later try."""
    if not undo.idempotent:
        return "same", "followed up by"
    if _worked(undo):
        return "undo", "undone by"
    application = undo.attempt.application
    done = application.undone_by if application else None
    if done is None or not done.idempotent:
        return "undo", "undo tried by"
    return "undo", "undone on a retry by" if done.position > undo.position else "undone by"


def _worked(undo: Undo) -> bool:
    application = undo.attempt.application
    return application is not None and (undo.undoes(application) or application.undone_by is undo)
