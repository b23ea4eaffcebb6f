"""`specaudit convert`."""

import os
from collections.abc import Iterator
from itertools import islice

import msgspec

from specaudit.cli import options
from specaudit.cli.inputs import Files
from specaudit.cli.output import write_output
from specaudit.errors import UsageError
from specaudit.journal.events import Defer, Effect, Event
from specaudit.journal.history import History
from specaudit.redact import keyed_digest, redacted

_encode_lines = msgspec.json.Encoder().encode_lines


def convert(given: Files, output: options.Output = None) -> None:
    """Write another tool's record as a journal, with the policy's classes in it.

    \b
    Example:
      specaudit convert histories/ -o run.jsonl
    """
    lines: list[str] = []
    with given.open(output, together=True) as inputs:
        for source in inputs.sources:
            history = source.open(inputs.policy, inputs.progress, rename=keyed_digest)
            events = _without_secrets(history)
            while batch := list(islice(events, 64)):
                lines.append(_encode_lines(batch).decode())
            inputs.errors.extend(history.problems)
        if inputs.errors:
            raise UsageError("nothing was written: a journal of part of a record could pass")
    os.umask(0o077)  # it holds the values of args, as the record does
    write_output(lines, output)


def _without_secrets(history: History) -> Iterator[Event]:
    """Its events, with their args as the recorder would have kept them."""
    for _, event in history:
        if isinstance(event, (Effect, Defer)) and event.args is not None:
            event.args = redacted(event.args)
        yield event
