"""Temporal: exported workflow histories, one run a file."""

from collections.abc import Iterator, Sequence

from specaudit.adapters.common.mapping import journal
from specaudit.adapters.common.transcript import Call, Trail
from specaudit.adapters.temporal.histories import runs_in
from specaudit.adapters.temporal.workflows import Workflows
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.history import Entry

SUFFIXES = (".json",)
ONE_HISTORY = True


def read(files: Sequence[str], policy: Policy) -> Iterator[Entry | Problem]:
    """The journal of these histories."""
    return journal(trail(files, policy))


def trail(files: Sequence[str], policy: Policy) -> Trail:
    """What the workflows did."""
    laid = Trail("temporal", display_name(files[0]), policy)
    laid.admit("what an activity does inside, and what a worker went on with after a timeout")
    Workflows(laid, [run for file in files for run in runs_in(file, laid.report)]).follow()
    if not laid.problems and not any(isinstance(act, Call) for act in laid.acts):
        laid.report(Problem(laid.file, None, "no activity ran, so there is nothing to audit"))
    return laid
