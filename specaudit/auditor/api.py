"""`specaudit.audit`."""

import os
from collections.abc import Iterable, Mapping
from itertools import chain, islice
from typing import Any, Literal, Unpack, cast

from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.fleet import audit_inputs
from specaudit.auditor.gate import Gate
from specaudit.auditor.outcome import Audit
from specaudit.auditor.run import AuditOptions, audit_history, collector_paused
from specaudit.config import Config, FailOn, load_config
from specaudit.errors import UsageError
from specaudit.inputs import Duration, Evidence, InputOptions, Ledgers, find_inputs
from specaudit.journal.events import Event
from specaudit.journal.reader import Journal
from specaudit.rules import choose_rules

Path = str | os.PathLike[str]


def audit(
    source: Path | Iterable[Path] | Iterable[Event | Mapping[str, Any]],
    *,
    config: Config | Path | None = None,
    source_format: str | None = None,
    together: bool = False,
    live: Duration | None = None,
    ledgers: Ledgers = (),
    select: Iterable[str] | None = None,
    ignore: Iterable[str] | None = None,
    show_args: bool = False,
    any_winner: bool = False,
    baseline: Path | Literal[False] | None = None,
    fail_on: FailOn | None = None,
    require_effects: Iterable[str] = (),
    require_fork: bool = False,
    partial: bool = False,
) -> Audit:
    """Audit a file or folder, several of them, or events (mappings, as a journal's lines are).

    The options are those of `specaudit check`. With no `config`, the nearest one applies. Bad
    input ends up in the result's `errors`; a bad option or configuration raises `UsageError`.
    `baseline=False` leaves out the configured baseline.
    """
    if not isinstance(config, Config):
        config = load_config(config)
    options = options_for(config, select, ignore, show_args=show_args, any_winner=any_winner)
    gate = Gate(
        config,
        baseline=open_baseline(config, baseline),
        fail_on=fail_on,
        require_effects=require_effects,
        require_fork=require_fork,
        partial=partial,
    )
    with collector_paused():
        found = find(
            source,
            options._replace(keep_graphs=True),
            source_format=source_format,
            together=together,
            live=live,
            ledgers=ledgers,
        )
        return gate.apply(found)


def find(
    source: Path | Iterable[Path] | Iterable[Event | Mapping[str, Any]],
    options: AuditOptions,
    **how: Unpack[InputOptions],
) -> Audit:
    """Every finding, before the gate hides any."""
    how["config"] = options.policy
    is_one = isinstance(source, str | os.PathLike | Mapping)
    items = iter(cast(Iterable[Any], [source] if is_one else source))
    head = list(islice(items, 1))
    if head and _is_path(head[0]):
        return audit_inputs(find_inputs(chain(head, items), **how), options)
    if how.get("source_format") is not None:
        raise UsageError("source_format needs paths: events are taken for journal lines")
    evidence = Evidence(options.policy, how.get("live"), how.get("ledgers", ()))
    with collector_paused():
        journal = Journal.from_events(chain(head, items))
        return audit_history(journal, options._replace(evidence=evidence))


def options_for(
    config: Config,
    select: Iterable[str] | None,
    ignore: Iterable[str] | None,
    *,
    show_args: bool,
    any_winner: bool,
) -> AuditOptions:
    """What the configuration asks for, unless the caller's options override it."""
    if ignore is None:
        # A rule that is asked for by name must run, whatever the configuration ignores.
        ignore = config.ignored_rules if select is None else ()
    rules = choose_rules(config.select if select is None else select, ignore)
    return AuditOptions(
        policy=config,
        rules=[rule.name for rule in rules],
        show_args=show_args,
        any_winner=any_winner or config.any_winner,
    )


def _is_path(item: object) -> bool:
    # The lines of an open journal are text too.
    is_line = isinstance(item, str) and (item.lstrip("\ufeff \t").startswith("{") or "\n" in item)
    return isinstance(item, str | os.PathLike) and not is_line
