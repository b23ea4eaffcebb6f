"""`specaudit check`."""

import gc
from typing import Annotated

import typer

from specaudit import report
from specaudit.auditor.api import rules_to_run
from specaudit.auditor.fleet import audit_sources
from specaudit.auditor.run import Request
from specaudit.auditor.sources import find_sources
from specaudit.cli import options
from specaudit.cli.output import STDOUT, Color, complain, look_of, refuse_to_overwrite, write_output
from specaudit.cli.progress import progress_bar
from specaudit.config import load_config
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.report.wording import verdict_sentence

EXIT_STATUS = {"pass": 0, "fail": 1, "error": 2}


def check(
    paths: options.Paths,
    source_format: options.From = None,
    together: options.Together = False,
    report_format: Annotated[
        str, typer.Option("--format", metavar="FORMAT", help=f"{', '.join(report.FORMATS)}.")
    ] = "text",
    output: options.Output = None,
    select: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE,...", help="Run only these rules or families."),
    ] = None,
    ignore: Annotated[
        list[str] | None,
        typer.Option(metavar="RULE,...", help="Leave out these rules or families."),
    ] = None,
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
      specaudit check --together per-branch/
    """
    if report_format not in report.FORMATS:
        hint = did_you_mean(report_format, report.FORMATS)
        raise UsageError(f"unknown format {report_format!r}{hint}; use {', '.join(report.FORMATS)}")
    config = load_config(config_file)
    request = Request(
        policy=config,
        rules=rules_to_run(config, select, ignore),
        show_args=show_args,
        any_winner=any_winner,
        keep_graphs=report_format in report.NEEDS_GRAPHS,
    )
    problems: list[Problem] = []
    sources = find_sources(paths, problems.append, source_format, one_history=together)
    refuse_to_overwrite(output, (file for source in sources for file in source.files))
    gc.disable()  # for good: the process ends before a collection could pay off
    with progress_bar(sources) as progress:
        audit = audit_sources(
            sources, request, problems, jobs=jobs, scheduler=scheduler, progress=progress
        )
    write_output(report.render(report_format, audit, look_of(output, color)), output)
    if output not in (None, STDOUT):
        complain(f"{verdict_sentence(audit)}; see {output}", audit.verdict)
    raise typer.Exit(EXIT_STATUS[audit.verdict])
