"""Temporal: exported workflow histories, one run a file."""

from collections.abc import Iterator, Sequence

from specaudit.adapters.common.mapping import journal
from specaudit.adapters.common.transcript import Call, Transcript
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
    return journal(transcribe(files, policy))


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the workflows did."""
    transcript = Transcript("temporal", display_name(files[0]), policy)
    transcript.add_blind_spot(
        "what an activity does inside, and what a worker went on with after a timeout"
    )
    Workflows(
        transcript, [run for file in files for run in runs_in(file, transcript.report)]
    ).follow()
    if not transcript.problems and not any(isinstance(act, Call) for act in transcript.acts):
        transcript.report(
            Problem(transcript.file, None, "no activity ran, so there is nothing to audit")
        )
    return transcript
