"""`specaudit check`."""

from typing import Annotated

import typer

from specaudit.auditor.fleet import audit_inputs
from specaudit.cli.inputs import HistoriesWithEvidence, reading
from specaudit.cli.options import ShowArgs, flag, option
from specaudit.cli.output import complain
from specaudit.cli.reporting import Reporting
from specaudit.config import load_config


def check(
    given: HistoriesWithEvidence,
    reporting: Reporting,
    require_effects: Annotated[
        list[str] | None, option("--require-effect", "NAME,...", "Exit 2 unless each is called.")
    ] = None,
    require_fork: Annotated[bool, flag("--require-fork", "Exit 2 unless there is a fork.")] = False,
    partial: Annotated[
        bool,
        flag(
            "--partial",
            "These are only some of your journals, so call no baseline entry stale, and skip the "
            "configuration's requirements.",
        ),
    ] = False,
    any_winner: Annotated[
        bool, flag("--any-winner", "Also fail on what another winner would have caused.")
    ] = False,
    jobs: Annotated[
        int | None,
        typer.Option(
            "--jobs", "-j", min=1, metavar="N", help="Audit N files at once. [default: every core]"
        ),
    ] = None,
    scheduler: Annotated[
        str | None, option("--scheduler", "ADDRESS", "Audit the files on this Dask cluster.")
    ] = None,
    show_args: ShowArgs = False,
) -> None:
    """Audit journals and records. Exits 0 if clean, 1 on findings, 2 if any could not be audited.

    \b
    Examples:
      specaudit check run.jsonl
      specaudit check runs/ --format json -o report.json
      specaudit check runs/ --format github --format sarif=specaudit.sarif
      specaudit check runs/ --baseline specaudit-baseline.json --update-baseline
      specaudit check --together per-branch/
      specaudit check tail.log --live 5m --ledger charge=payments.csv
    """
    config = load_config(given.config)
    options = reporting.audit_options(config, show_args=show_args, any_winner=any_winner)
    effects = [name.strip() for each in require_effects or () for name in each.split(",")]
    gate = reporting.gate(config, partial, effects, require_fork)
    with reading(given.find(config=config)) as inputs:
        reporting.protect(config, inputs.files)
        found = audit_inputs(
            inputs,
            options,
            jobs=jobs,
            scheduler=scheduler,
            waiting=lambda reason: complain(reason, "note"),
        )
    reporting.conclude(found, gate)
