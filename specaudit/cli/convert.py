"""`specaudit convert`."""

import os

import msgspec
import typer

from specaudit.cli import options
from specaudit.cli.inputs import announce
from specaudit.cli.output import (
    COULD_NOT_AUDIT,
    complain,
    complain_of,
    refuse_to_overwrite,
    write_output,
)
from specaudit.inputs import find_inputs
from specaudit.journal.events import Defer, Effect, Event
from specaudit.redact import keyed_digest, redacted

_encode = msgspec.json.Encoder().encode


def convert(
    paths: options.Paths,
    source_format: options.From = None,
    output: options.Output = None,
    config_file: options.ConfigFile = None,
) -> None:
    """Write another tool's record as a journal. That audits the same with no configuration.

    \b
    Example:
      specaudit convert histories/ -o run.jsonl
    """
    inputs = find_inputs(paths, config=config_file, source_format=source_format, together=True)
    announce(inputs)
    problems = inputs.errors
    lines: list[str] = []
    for source in inputs.sources:
        refuse_to_overwrite(output, source.files)
        history = source.open(inputs.policy, rename=keyed_digest)
        lines += (_encode(_without_secrets(event)).decode() + "\n" for _, event in history)
        problems += history.problems
    if problems:
        complain_of(problems)
        complain("nothing was written: a journal of part of a record could pass an audit")
        raise typer.Exit(COULD_NOT_AUDIT)
    os.umask(0o077)  # it holds the values of args, as the record does
    write_output(lines, output)


def _without_secrets(event: Event) -> Event:
    """Its args, as the recorder would have kept them."""
    if isinstance(event, Effect | Defer):
        event.args = redacted(event.args)
    return event
