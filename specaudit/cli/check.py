"""`specaudit check`."""

import gc
from typing import Annotated

import typer

from specaudit import report
from specaudit.auditor.api import options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.fleet import audit_sources
from specaudit.auditor.gate import Gate
from specaudit.cli import options
from specaudit.cli.destinations import conclude, destinations
from specaudit.cli.inputs import progress_bar
from specaudit.cli.output import Color, complain, refuse_to_overwrite
from specaudit.config import load_config
from specaudit.errors import UsageError
from specaudit.inputs import find_inputs


def check(
    paths: options.Paths,
    source_format: options.From = None,
    together: options.Together = False,
    live: options.Live = None,
    ledgers: options.Ledgers = None,
    formats: options.Formats = None,
    output: options.Output = None,
    select: options.Select = None,
    ignore: options.Ignore = None,
    baseline_file: options.BaselineFile = None,
    update_baseline: options.UpdateBaseline = False,
    no_baseline: options.NoBaseline = False,
    fail_on: options.FailOn = None,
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
    """Audit journals and records. Exits 0 if clean, 1 on findings, 2 if any could not be audited.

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
    inputs = find_inputs(
        paths,
        config=config,
        source_format=source_format,
        together=together,
        live=live,
        ledgers=ledgers or (),
    )
    audit_options = audit_options._replace(evidence=inputs.evidence)
    read = [*inputs.files, *(str(file) for file in (config.baseline, baseline_file) if file)]
    for each in reports:
        refuse_to_overwrite(each.output, read)
    gc.disable()  # for good: the process ends before a collection could pay off
    with progress_bar(inputs.sources) as progress:
        found = audit_sources(
            inputs.sources,
            audit_options,
            inputs.errors,
            skipped=inputs.skipped,
            jobs=jobs,
            scheduler=scheduler,
            progress=progress,
            waiting=lambda reason: complain(reason, "note"),
        )
    conclude(found, gate, reports, color, update_baseline=update_baseline)
