"""The end of an audit: which reports are written, where each goes, and the exit status."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, NoReturn

import typer

from specaudit import report
from specaudit.auditor import Audit
from specaudit.auditor.gate import Gate
from specaudit.cli.inputs import require_format
from specaudit.cli.output import COULD_NOT_AUDIT, STDOUT, Color, complain, layout_of, write_output
from specaudit.errors import UsageError
from specaudit.report.summary import change_remarks, verdict_sentence

_EXIT_STATUS = {"pass": 0, "fail": 1, "error": COULD_NOT_AUDIT}


class Destination(NamedTuple):
    format: str
    output: Path


def destinations(formats: Sequence[str], output: Path | None) -> list[Destination]:
    """`NAME=FILE` goes to that file. The one plain `NAME`, by default text, goes to `output`."""
    plain, named = [], []
    for each in formats:
        name, has_file, file = each.partition("=")
        name = name.lower()
        require_format(name, report.FORMATS)
        if has_file and not file:
            raise UsageError(f"--format {name}= needs a file after the =")
        if has_file:
            named.append(Destination(name, Path(os.path.expanduser(file))))
        else:
            plain.append(Destination(name, output or STDOUT))
    if not plain and (output or all(each.output != STDOUT for each in named)):
        plain.append(Destination("text", output or STDOUT))
    taken: dict[str, str] = {}
    for name, path in plain + named:
        where = "standard output" if path == STDOUT else os.path.realpath(path)
        if where in taken:
            raise UsageError(
                f"{taken[where]} and {name} would both go to {where}; "
                f"give one a file of its own, as in --format {name}=FILE"
            )
        taken[where] = name
    return named + plain


def conclude(
    found: Audit,
    gate: Gate,
    reports: list[Destination],
    color: Color,
    *,
    update_baseline: bool = False,
) -> NoReturn:
    """Put what was found through the gate, write the reports, and exit with the verdict."""
    saved = not update_baseline or _update_baseline(gate, found)
    audit = gate.apply(found)
    written = _write_reports(audit, reports, color)
    raise typer.Exit(_EXIT_STATUS[audit.verdict if saved and written else "error"])


def _update_baseline(gate: Gate, found: Audit) -> bool:
    try:
        change = gate.update_baseline(found)
    except UsageError as error:
        complain(str(error))
        return False
    for remark in change_remarks(change):
        complain(remark.text, remark.label)
    return True


def _write_reports(audit: Audit, reports: list[Destination], color: Color) -> bool:
    """One report that cannot be written does not cost the others."""
    written = []
    for name, output in reports:
        # --color is for the log, and for a file only where that is the one report.
        layout = layout_of(output, color if output == STDOUT or len(reports) == 1 else Color.NEVER)
        try:
            write_output(report.render(name, audit, layout), output)
        except UsageError as error:
            complain(str(error))
        else:
            written.append(output)
    if written and STDOUT not in written:
        complain(f"{verdict_sentence(audit)}; see {', '.join(map(str, written))}", audit.verdict)
    return len(written) == len(reports)
