"""The options of an audit's gate and reports, and its end: the reports and the exit status."""

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import Annotated, NoReturn

import typer

from specaudit import report
from specaudit.auditor import Audit
from specaudit.auditor.api import options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.gate import Gate
from specaudit.auditor.run import AuditOptions
from specaudit.cli import options
from specaudit.cli.options import flag, format_named, option
from specaudit.cli.output import (
    COULD_NOT_AUDIT,
    STDOUT,
    Color,
    complain,
    layout_of,
    refuse_to_overwrite,
    write_output,
)
from specaudit.config import Config
from specaudit.errors import UsageError
from specaudit.report.summary import change_remarks, verdict_sentence
from specaudit.rules import FAMILIES, RULES

_EXIT_STATUS = {"pass": 0, "fail": 1, "error": COULD_NOT_AUDIT}
_RULES = [*RULES, *FAMILIES]
_FORMAT_HELP = f"{', '.join(report.FORMATS)}. Repeat it to write several. [default: text]"


class Threshold(StrEnum):
    HAZARD = "hazard"
    HARM = "harm"


@dataclass
class Reporting:
    """The options that `check` and `provoke` share."""

    formats: Annotated[
        list[str] | None, option("--format", "NAME[=FILE]", _FORMAT_HELP, report.FORMATS)
    ] = None
    output: options.Output = None
    select: Annotated[
        list[str] | None,
        option("--select", "RULE,...", "Run only these rules or families.", _RULES),
    ] = None
    ignore: Annotated[
        list[str] | None,
        option("--ignore", "RULE,...", "Leave out these rules or families.", _RULES),
    ] = None
    baseline: Annotated[
        Path | None, option("--baseline", "FILE", "Accept the known faults in this file.")
    ] = None
    update_baseline: Annotated[
        bool, flag("--update-baseline", "Write this run's faults to the baseline.")
    ] = False
    no_baseline: Annotated[bool, flag("--no-baseline", "Show what the baseline would hide.")] = (
        False
    )
    fail_on: Annotated[
        Threshold | None,
        typer.Option(case_sensitive=False, help="With harm, hazards pass. [default: hazard]"),
    ] = None
    color: options.ColorOption = Color.AUTO

    def __post_init__(self) -> None:
        self._reports = _destinations(self.formats or (), self.output)
        if self.no_baseline and self.update_baseline:
            raise UsageError("--no-baseline and --update-baseline cannot be used together")

    def audit_options(
        self, config: Config, *, show_args: bool = False, any_winner: bool = False
    ) -> AuditOptions:
        chosen = options_for(
            config, self.select, self.ignore, show_args=show_args, any_winner=any_winner
        )
        return chosen._replace(keep_graphs=any(n in report.NEEDS_GRAPHS for n, _ in self._reports))

    def gate(
        self, config: Config, partial: bool, effects: Iterable[str] = (), fork: bool = False
    ) -> Gate:
        """`effects` and `fork` are required beside what the configuration requires."""
        path, create = self.baseline, self.update_baseline
        return Gate(
            config,
            baseline=None if self.no_baseline else open_baseline(config, path, create=create),
            fail_on=self.fail_on.value if self.fail_on else None,
            require_effects=effects,
            require_fork=fork,
            partial=partial,
        )

    def protect(self, config: Config, files: Iterable[str]) -> None:
        """Refuse to write a report over one of these files, the configuration or a baseline."""
        read = [str(file) for file in (*files, config.path, config.baseline, self.baseline) if file]
        for _, output in self._reports:
            refuse_to_overwrite(output, read)

    def conclude(self, found: Audit, gate: Gate) -> NoReturn:
        """Put what was found through the gate, write the reports, and exit with the verdict."""
        saved = not self.update_baseline or _update_baseline(gate, found)
        audit = gate.apply(found)
        written = self._write_reports(audit)
        raise typer.Exit(_EXIT_STATUS[audit.verdict if saved and written else "error"])

    def _write_reports(self, audit: Audit) -> bool:
        """One report that cannot be written does not cost the others."""
        written = []
        for name, output in self._reports:
            # --color is for the log, and for a file only where that is the one report.
            color = self.color if output == STDOUT or len(self._reports) == 1 else Color.NEVER
            try:
                write_output(report.render(name, audit, layout_of(output, color)), output)
            except UsageError as error:
                complain(str(error))
            else:
                written.append(output)
        if written and STDOUT not in written:
            files = ", ".join(map(str, written))
            complain(f"{verdict_sentence(audit)}; see {files}", audit.verdict)
        return len(written) == len(self._reports)


def _destinations(formats: Sequence[str], output: Path | None) -> list[tuple[str, Path]]:
    """`NAME=FILE` goes to that file. The one plain `NAME`, by default text, goes to `output`."""
    plain, named = [], []
    for each in formats:
        name, has_file, file = each.partition("=")
        name = format_named(name, report.FORMATS)
        if has_file and not file:
            raise UsageError(f"--format {name}= needs a file after the =")
        if has_file:
            named.append((name, Path(os.path.expanduser(file))))
        else:
            plain.append((name, output or STDOUT))
    if not plain and (output or all(path != STDOUT for _, path in named)):
        plain.append(("text", output or STDOUT))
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


def _update_baseline(gate: Gate, found: Audit) -> bool:
    try:
        change = gate.update_baseline(found)
    except UsageError as error:
        complain(str(error))
        return False
    for remark in change_remarks(change):
        complain(remark.text, remark.label)
    return True
