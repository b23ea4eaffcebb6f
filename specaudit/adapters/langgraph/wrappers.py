"""A tool that hands on to one of the same effect, as for approval, is no second call."""

from collections.abc import Iterable, Iterator

from specaudit.adapters.common.transcript import Transcript
from specaudit.recorder.facts import Attempt, Fact, ToolCall


def wrappers(facts: Iterable[Fact], transcript: Transcript) -> Iterator[tuple[str, str | None]]:
    """The name and source line of each such tool."""
    calls: dict[str | None, ToolCall] = {}  # by the id of the call, or of an attempt inside it
    for fact in facts:
        if isinstance(fact, Attempt) and fact.frame in calls:
            calls[fact.id] = calls[fact.frame]
        elif isinstance(fact, ToolCall):
            calls[fact.id], outer = fact, calls.get(fact.frame)
            if outer is None or (outer.tool, outer.at) == (fact.tool, fact.at):
                continue
            if transcript.tool(outer.tool).effect == transcript.tool(fact.tool).effect:
                yield outer.tool, outer.at
