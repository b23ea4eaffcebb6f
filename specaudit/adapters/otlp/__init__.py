"""OpenTelemetry: OTLP/JSON with OpenInference or GenAI tool spans."""

from collections.abc import Iterator, Sequence

from specaudit.adapters.common.mapping import journal
from specaudit.adapters.common.transcript import Call, Transcript
from specaudit.adapters.otlp.sessions import Sessions
from specaudit.adapters.otlp.spans import spans_in
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.history import Entry

SUFFIXES = (".jsonl", ".json")
ONE_HISTORY = False

_NO_TOOL_SPAN = (
    "there is no tool span (openinference.span.kind = TOOL, or gen_ai.operation.name = "
    "execute_tool), so there is nothing to audit"
)


def read(files: Sequence[str], policy: Policy) -> Iterator[Entry | Problem]:
    """The journal of these traces."""
    return journal(transcribe(files, policy))


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the traced agents did."""
    transcript = Transcript("otlp", display_name(files[0]), policy)
    transcript.add_blind_spot(
        "spans that never ended (a crash) or were sampled out, and calls with no tool span"
    )
    transcript.add_blind_spot(
        "which timeline a rewind abandoned, and so the effects that only it wanted"
    )
    Sessions(transcript).follow(
        [span for file in files for span in spans_in(file, transcript.report)]
    )
    if not transcript.problems and not any(isinstance(act, Call) for act in transcript.acts):
        transcript.report(Problem(transcript.file, None, _NO_TOOL_SPAN))
    return transcript
