"""What `plan`, `trace` and `graph` share: opening their input, and what bad input does."""

import gc
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path

from specaudit.cli.output import STDOUT, complain_of, refuse_to_overwrite
from specaudit.cli.progress import progress_bar
from specaudit.config import load_config
from specaudit.errors import Problem, UsageError, did_you_mean
from specaudit.inputs import Inputs, find_sources


def require_format(name: str, formats: Collection[str]) -> None:
    if name not in formats:
        hint = did_you_mean(name, formats)
        raise UsageError(f"unknown format {name!r}{hint}; use {', '.join(formats)}")


@contextmanager
def open_inputs(
    paths: list[str],
    source_format: str | None,
    together: bool,
    config_file: Path | None,
    output: Path | None,
) -> Iterator[Inputs]:
    policy = load_config(config_file)
    errors: list[Problem] = []
    sources = find_sources(paths, errors.append, source_format, one_history=together)
    files = [file for source in sources for file in source.files]
    refuse_to_overwrite(output, filter(None, [*files, policy.path]))
    gc.disable()  # for good: the process ends before a collection could pay off
    try:
        with progress_bar(sources) as progress:
            yield Inputs(sources, policy, errors, progress)
    except UsageError:
        complain_of(errors)  # they may well be why a name is unknown
        raise
    if output not in (None, STDOUT):
        complain_of(errors)
