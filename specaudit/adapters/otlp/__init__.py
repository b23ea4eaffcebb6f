"""OpenTelemetry traces of agent frameworks.

A trace is read in five stages, each of which fills in more of the `Span` in `spans`:

1. `exports` reads the files, in any of their formats.
2. `attributes` says what each span is, by the table in `frameworks`. `messages` reads a model's.
3. `trees` links the spans, and finds each agent's runs. `langgraph` knows LangGraph's tasks.
4. `sessions` joins the trees of one conversation or job.
5. `walk` goes through the spans in time order. It asks `attempts` what each tool span sent,
   `branches` whose work that was, and `repeats` whether it repeats an earlier call.
"""

import re
from collections.abc import Sequence
from itertools import chain

from specaudit.adapters.common.transcript import Branch, Place, Start, Transcript
from specaudit.adapters.otlp import attributes, messages, sessions
from specaudit.adapters.otlp.exports import spans_in
from specaudit.adapters.otlp.frameworks import is_built_in
from specaudit.adapters.otlp.trees import Forest
from specaudit.adapters.otlp.walk import Walk
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name

_NO_AGENT = (
    "there is no tool span, and no span of an agent or a model, so there is nothing to audit; "
    "instrument the framework, or give an [effects] table the name of a span"
)
_TROUBLE = re.compile(r"(?i)error|timed out|again")
_NO_TOOL_SPANS = "turn on the instrumentation's tool spans (for CrewAI, use_event_listener=True)"


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the traced agents did."""
    transcript = Transcript("otlp", display_name(files[0]), policy)
    transcript.add_blind_spot("spans that were sampled out, and calls made outside any tool span")
    spans = chain.from_iterable(spans_in(file, transcript.report) for file in files)
    forest = Forest(spans, transcript)
    if not forest.is_whole:
        return transcript
    sessions.assign(forest)
    Walk(forest).follow()
    _check_dropped_attributes(forest)
    if not any(tree.calls for tree in forest.trees):
        _check_calls_without_spans(forest)
    if not transcript.acts and not transcript.problems:
        _add_empty_run(forest)
    return transcript


def _check_dropped_attributes(forest: Forest) -> None:
    """A span that lost the attributes which say what it is may have been a call."""
    transcript = forest.transcript
    advice = f"attributes that the SDK dropped; {attributes.RAISE_LIMIT}"
    for span in forest.troubled:
        if span.lost_attributes and span.role != "model":
            transcript.add_blind_spot(advice)
            may_be_call = not transcript.acts or span.name in transcript.policy.effects
            if span.role is None and may_be_call:
                message = f"the span {span.name!r} may be a call, but it lacks {advice}"
                transcript.complain(span.place(), message)


def _check_calls_without_spans(forest: Forest) -> None:
    """The messages may show calls that the instrumentation gave no spans."""
    transcript = forest.transcript
    asked: set[str] = set()
    for run in dict.fromkeys(span.run for span in forest.spans):
        history = run.last_try or (messages.history(run.models[-1]) if run.models else None)
        for _, name, _ in history.requests if history else ():
            if transcript.tool(name).matters and not is_built_in(name):
                if name in asked or run.span.failure or _TROUBLE.search(str(history)):
                    message = f"{name!r} may have been repeated, but has no span; {_NO_TOOL_SPANS}"
                    transcript.complain(run.span.place(), message)
                asked.add(name)
                transcript.add_blind_spot(
                    f"any call of {name}, asked for but with no span; {_NO_TOOL_SPANS}"
                )


def _add_empty_run(forest: Forest) -> None:
    """An agent that ran and called nothing is healthy, so give its journal a line."""
    transcript = forest.transcript
    for span in forest.spans:
        if span.own_task or span.role not in (None, "request"):
            origin = f"trace {span.trace}, span {span.id}"
            place = Place(span.file, span.line, span.start / 1e9, origin)
            transcript.acts.append(Start(place, Branch.kept(transcript.unit(f"run {span.name}"))))
            return
    transcript.report(Problem(transcript.file, None, _NO_AGENT))
