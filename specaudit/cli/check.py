"""`specaudit check`."""

import gc
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from specaudit import report
from specaudit.auditor import Audit
from specaudit.auditor.api import options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.fleet import audit_sources
from specaudit.auditor.gate import Gate
from specaudit.cli import options
from specaudit.cli.destinations import Destination, destinations
from specaudit.cli.output import (
    STDOUT,
    Color,
    complain,
    layout_of,
    refuse_to_overwrite,
    write_output,
)
from specaudit.cli.progress import progress_bar
from specaudit.config import load_config
from specaudit.errors import Problem, UsageError
from specaudit.inputs import find_sources
from specaudit.report.wording import change_remarks, verdict_sentence
from specaudit.rules import FAMILIES, RULES

EXIT_STATUS = {"pass": 0, "fail": 1, "error": 2}


class Threshold(StrEnum):
    HAZARD = "hazard"
    HARM = "harm"


def _rules_option(help: str) -> Any:
    return typer.Option(metavar="RULE,...", help=help, autocompletion=lambda: [*RULES, *FAMILIES])


def check(
    paths: options.Paths,
    source_format: options.From = None,
    together: options.Together = False,
    formats: Annotated[
        list[str] | None,
        typer.Option(
            "--format",
            metavar="NAME[=FILE]",
            help=f"{', '.join(report.FORMATS)}. Repeat it to write several. [default: text]",
            autocompletion=lambda: list(report.FORMATS),
        ),
    ] = None,
    output: options.Output = None,
    select: Annotated[
        list[str] | None,
        _rules_option("Run only these rules or families."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        _rules_option("Leave out these rules or families."),
    ] = None,
    baseline_file: Annotated[
        Path | None,
        typer.Option("--baseline", metavar="FILE", help="Let the faults that it lists pass."),
    ] = None,
    update_baseline: Annotated[
        bool, typer.Option("--update-baseline", help="Write this run's faults to the baseline.")
    ] = False,
    no_baseline: Annotated[
        bool, typer.Option("--no-baseline", help="Show what the baseline would hide.")
    ] = False,
    fail_on: Annotated[
        Threshold | None,
        typer.Option(case_sensitive=False, help="The least that fails. [default: hazard]"),
    ] = None,
    require_effects: Annotated[
        list[str] | None,
        typer.Option(
            "--require-effect", metavar="NAME,...", help="Exit 2 unless these are called."
        ),
    ] = None,
    require_fork: Annotated[
        bool, typer.Option("--require-fork", help="Exit 2 unless there is a fork.")
    ] = False,
    partial: Annotated[
        bool,
        typer.Option(
            "--partial",
            help="These are only some of the journals: no entry is stale, and the "
            "configuration's requirements do not apply.",
        ),
    ] = False,
    any_winner: Annotated[
        bool,
        typer.Option("--any-winner", help="Also fail on what another winner would have caused."),
    ] = False,
    config_file: options.ConfigFile = None,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, metavar="N", help="Audit N files at once. [default: every core]"
        ),
    ] = None,
    scheduler: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Audit the files on this Dask cluster.")
    ] = None,
    show_args: options.ShowArgs = False,
    color: options.ColorOption = Color.AUTO,
) -> None:
    """Audit journals. Exits 0 if clean, 1 on findings, 2 if anything could not be audited.

    \b
    Examples:
      specaudit check run.jsonl
      specaudit check runs/ --format json -o report.json
      specaudit check runs/ --format github --format sarif=specaudit.sarif
      specaudit check runs/ --baseline specaudit-baseline.json --update-baseline
      specaudit check --together per-branch/
    """
    reports = destinations(formats or (), output)
    config = load_config(config_file)
    audit_options = options_for(config, select, ignore, show_args=show_args, any_winner=any_winner)
    if any(each.format in report.NEEDS_GRAPHS for each in reports):
        audit_options = audit_options._replace(keep_graphs=True)
    if no_baseline and update_baseline:
        raise UsageError("--no-baseline and --update-baseline cannot be used together")
    baseline = None if no_baseline else open_baseline(config, baseline_file, create=update_baseline)
    gate = Gate(
        config,
        baseline=baseline,
        fail_on=fail_on.value if fail_on else None,
        require_effects=[name for each in require_effects or () for name in each.split(",")],
        require_fork=require_fork,
        partial=partial,
    )
    problems: list[Problem] = []
    sources = find_sources(paths, problems.append, source_format, one_history=together)
    settings = [str(file) for file in (config.path, config.baseline, baseline_file) if file]
    for each in reports:
        refuse_to_overwrite(each.output, [*settings, *(f for s in sources for f in s.files)])
    gc.disable()  # for good: the process ends before a collection could pay off
    with progress_bar(sources) as progress:
        found = audit_sources(
            sources, audit_options, problems, jobs=jobs, scheduler=scheduler, progress=progress
        )
    saved = not update_baseline or _update_baseline(gate, found)
    audit = gate.apply(found)
    written = _write_reports(audit, reports, color)
    raise typer.Exit(EXIT_STATUS[audit.verdict if saved and written else "error"])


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
            write_output(report.render(name, audit, layout), None if output == STDOUT else output)
        except UsageError as error:
            complain(str(error))
        else:
            written.append(output)
    if written and STDOUT not in written:
        complain(f"{verdict_sentence(audit)}; see {', '.join(map(str, written))}", audit.verdict)
    return len(written) == len(reports)
