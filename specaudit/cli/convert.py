"""`specaudit convert`."""

import os

import msgspec

from specaudit.cli import options
from specaudit.cli.inputs import Files
from specaudit.cli.output import write_output
from specaudit.errors import UsageError
from specaudit.journal.events import Defer, Effect, Event
from specaudit.redact import keyed_digest, redacted

_encode = msgspec.json.Encoder().encode


def convert(given: Files, output: options.Output = None) -> None:
    """Write another tool's record as a journal. That audits the same with no configuration.

    \b
    Example:
      specaudit convert histories/ -o run.jsonl
    """
    lines: list[str] = []
    with given.open(output, together=True) as inputs:
        for source in inputs.sources:
            history = source.open(inputs.policy, inputs.progress, rename=keyed_digest)
            lines += (_encode(_without_secrets(event)).decode() + "\n" for _, event in history)
            inputs.errors.extend(history.problems)
        if inputs.errors:
            raise UsageError("nothing was written: a journal of part of a record could pass")
    os.umask(0o077)  # it holds the values of args, as the record does
    write_output(lines, output)


def _without_secrets(event: Event) -> Event:
    """Its args, as the recorder would have kept them."""
    if isinstance(event, Effect | Defer):
        event.args = redacted(event.args)
    return event
