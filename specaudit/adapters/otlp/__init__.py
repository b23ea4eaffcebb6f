"""OpenTelemetry: OTLP/JSON with OpenInference or GenAI tool spans."""

from collections.abc import Iterator, Sequence

from specaudit.adapters.common.mapping import journal
from specaudit.adapters.common.transcript import Call, Trail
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
    return journal(trail(files, policy))


def trail(files: Sequence[str], policy: Policy) -> Trail:
    """What the traced agents did."""
    laid = Trail("otlp", display_name(files[0]), policy)
    laid.admit("spans that never ended (a crash) or were sampled out, and calls with no tool span")
    laid.admit("which timeline a rewind abandoned, and so the effects that only it wanted")
    Sessions(laid).follow([span for file in files for span in spans_in(file, laid.report)])
    if not laid.problems and not any(isinstance(act, Call) for act in laid.acts):
        laid.report(Problem(laid.file, None, _NO_TOOL_SPAN))
    return laid
