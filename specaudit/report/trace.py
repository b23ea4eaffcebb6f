"""A story as text or as JSON."""

from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from typing import Any

from specaudit.errors import Problem
from specaudit.journal.events import EARLIEST_DATE
from specaudit.report.json import document, error_json
from specaudit.report.layout import STYLES, Layout, aligned, column_widths
from specaudit.report.text import errors_text, whereabouts
from specaudit.text import clip, counted, printable
from specaudit.trace.story import TraceStep

_LATEST_DATE = 253_402_300_799  # the end of the year 9999


def trace_text(
    title: str, steps: Sequence[TraceStep], errors: Sequence[Problem], layout: Layout
) -> Iterator[str]:
    with_units = len({step.unit for step in steps} - {None}) > 1
    timed = any(step.time is not None for step in steps)
    rows = [_cells(step, with_unit=with_units, timed=timed) for step in steps]
    widths = column_widths(rows)
    margin = " " * (widths[0] + 2) + layout.paint(" │", "blue") + "     "
    file = None
    for step, (number, *cells) in zip(steps, rows, strict=True):
        if step.file != file:
            yield ("\n" if file else "") + layout.paint(printable(step.file), "bold") + "\n"
            file = step.file
        text = f"{aligned(cells, widths[1:])}  {printable(step.detail)}".rstrip()
        gutter = layout.paint(f"  {number:>{widths[0]}} │", "blue")
        yield f"{gutter} {layout.paint(text, 'dim') if step.context else text}\n"
        yield from (f"{margin}{remark}\n" for remark in _remarks(step, layout))
    yield "\n"
    yield from errors_text(errors, layout)
    findings = sum(len(step.findings) for step in steps)
    files = counted(len({step.file for step in steps}), "file")
    told = f"{counted(len(steps), 'step')} in {files}, with {counted(findings, 'finding')}"
    yield layout.labelled(title, told + ("; errors left it incomplete" if errors else ""))


def _cells(step: TraceStep, *, with_unit: bool, timed: bool) -> list[str]:
    actor = "trunk"
    if step.branch is not None:
        unit = f" of {clip(step.unit)}" if with_unit and step.unit is not None else ""
        actor = printable(f"{clip(step.branch)}{unit} ({step.fate})")
    return [str(step.line), *([clock(step.time)] if timed else []), actor, step.action]


def _remarks(step: TraceStep, layout: Layout) -> Iterator[str]:
    if step.led_to:
        yield layout.paint(printable(f"→ {'; '.join(step.led_to)}"), "cyan")
    for label, where in whereabouts(step):
        yield layout.paint(printable(f"{label} {where}"), "dim")
    for rule, kind, message in step.findings:
        yield f"{layout.paint(f'{kind}[{rule}]', STYLES[kind])}: {printable(message)}"


def clock(time: float | None) -> str:
    """A time in UTC, or in seconds where the journal counts from its own start."""
    if time is None:
        return ""
    if EARLIEST_DATE < time < _LATEST_DATE:
        return datetime.fromtimestamp(time, UTC).isoformat(timespec="milliseconds")[:-6] + "Z"
    return f"{round(time, 3):.15g} s"


def trace_json(title: str, steps: Sequence[TraceStep], errors: Sequence[Problem]) -> Iterator[str]:
    return document(subject=title, steps=map(_step_json, steps), errors=map(error_json, errors))


def _step_json(step: TraceStep) -> dict[str, Any]:
    return {
        "file": step.file,
        "line": step.line,
        "ts": step.time,
        "unit": step.unit,
        "branch": step.branch,
        "fate": step.fate,
        "type": step.action,
        "detail": step.detail,
        "led_to": step.led_to,
        "findings": [finding._asdict() for finding in step.findings],
        "context": step.context,
        "at": step.at,
        "origin": step.origin,
    }
