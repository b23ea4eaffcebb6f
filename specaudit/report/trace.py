"""A story as text or as JSON."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from specaudit.errors import Problem
from specaudit.journal.events import EARLIEST_DATE
from specaudit.report.json import VERSION, dumps, error_json
from specaudit.report.layout import STYLES, Layout, aligned, column_widths
from specaudit.report.plan import json_list
from specaudit.report.text import errors_text
from specaudit.text import clip, counted, printable
from specaudit.trace.story import Beat

_LATEST_DATE = 253_402_300_799  # the end of the year 9999


def trace_text(
    title: str, beats: Sequence[Beat], errors: Sequence[Problem], layout: Layout
) -> Iterator[str]:
    with_units = len({beat.unit for beat in beats} - {None}) > 1
    timed = any(beat.time is not None for beat in beats)
    rows = [_cells(beat, with_unit=with_units, timed=timed) for beat in beats]
    widths = column_widths(rows)
    margin = " " * (widths[0] + 2) + layout.paint(" │", "blue") + "     "
    file = None
    for beat, (number, *cells) in zip(beats, rows, strict=True):
        if beat.file != file:
            yield ("\n" if file else "") + layout.paint(printable(beat.file), "bold") + "\n"
            file = beat.file
        text = f"{aligned(cells, widths[1:])}  {printable(beat.detail)}".rstrip()
        gutter = layout.paint(f"  {number:>{widths[0]}} │", "blue")
        yield f"{gutter} {layout.paint(text, 'dim') if beat.context else text}\n"
        yield from (f"{margin}{remark}\n" for remark in _remarks(beat, layout))
    yield "\n"
    yield from errors_text(errors, layout)
    findings = sum(len(beat.findings) for beat in beats)
    files = counted(len({beat.file for beat in beats}), "file")
    told = f"{counted(len(beats), 'step')} in {files}, with {counted(findings, 'finding')}"
    yield layout.labelled(title, told + ("; errors left it incomplete" if errors else ""))


def _cells(beat: Beat, *, with_unit: bool, timed: bool) -> list[str]:
    actor = "trunk"
    if beat.branch is not None:
        unit = f" of {clip(beat.unit)}" if with_unit and beat.unit is not None else ""
        actor = printable(f"{clip(beat.branch)}{unit} ({beat.fate})")
    return [str(beat.line), *([clock(beat.time)] if timed else []), actor, beat.action]


def _remarks(beat: Beat, layout: Layout) -> Iterator[str]:
    if beat.led_to:
        yield layout.paint(printable(f"→ {'; '.join(beat.led_to)}"), "cyan")
    for label, where in (("at", beat.at), ("in", beat.origin)):
        if where is not None:
            yield layout.paint(printable(f"{label} {where[:400]}"), "dim")
    for rule, kind, message in beat.findings:
        yield f"{layout.paint(f'{kind}[{rule}]', STYLES[kind])}: {printable(message)}"


def clock(time: float | None) -> str:
    """A time in UTC, or in seconds where the journal counts from its own start."""
    if time is None:
        return ""
    if EARLIEST_DATE < time < _LATEST_DATE:
        return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    return f"{round(time, 3):.15g} s"


def trace_json(title: str, beats: Sequence[Beat], errors: Sequence[Problem]) -> Iterator[str]:
    yield f'{{"version":{VERSION},"subject":{dumps(title)}'
    yield from json_list("steps", map(_beat_json, beats))
    yield from json_list("errors", map(error_json, errors))
    yield "}\n"


def _beat_json(beat: Beat) -> dict[str, Any]:
    return {
        "file": beat.file,
        "line": beat.line,
        "ts": beat.time,
        "unit": beat.unit,
        "branch": beat.branch,
        "fate": beat.fate,
        "type": beat.action,
        "detail": beat.detail,
        "led_to": beat.led_to,
        "findings": [verdict._asdict() for verdict in beat.findings],
        "context": beat.context,
        "at": beat.at,
        "origin": beat.origin,
    }
