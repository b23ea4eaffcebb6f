"""Puts spans into trees, one conversation each, and their starts and ends in order."""

from collections.abc import Iterator

from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.otlp import conventions
from specaudit.adapters.otlp.spans import Span


def linked(spans: list[Span], transcript: Transcript) -> list[Span]:
    """The spans, each with its parent and children. One that was exported twice counts once."""
    by_id = {(span.trace, span.id): span for span in spans}
    for span in by_id.values():
        if parent := by_id.get((span.trace, span.parent_id or "")):
            span.parent = parent
            parent.children.append(span)
        elif span.parent_id is not None:
            transcript.add_blind_spot("the parents of some spans, which are not in these files")
    return list(by_id.values())


def conversations(spans: list[Span], transcript: Transcript) -> dict[Span, str]:
    """The conversation of each root that has one. A tree that serves several is split up."""
    named: dict[Span, str] = {}
    by_trace: dict[str, str] = {}
    roots = sorted((span for span in spans if span.parent is None), key=lambda span: span.start)
    for root in roots:
        heads = list(_heads(root, transcript))
        if heads:
            named[root] = heads[0][1]
            by_trace.setdefault(root.trace, named[root])
        for head, name, is_free in heads:
            if is_free and head.parent and name != named[root]:
                head.parent.children.remove(head)
                head.parent, named[head] = None, name
    return {root: by_trace[root.trace] for root in roots if root.trace in by_trace} | named


def _heads(root: Span, transcript: Transcript) -> Iterator[tuple[Span, str, bool]]:
    """The outermost spans that name a conversation, and whether each may be taken on its own.

    A sub-agent or a candidate may have an id of its own, and still works for its caller.
    """
    waiting = [(root, True)]
    while waiting:
        span, is_free = waiting.pop()
        tool = conventions.tool_name(span)
        is_free = is_free and transcript.policy.fan_out(tool or span.name) is None
        if name := conventions.session_id(span):
            yield span, name, is_free
        else:
            children = sorted(span.children, key=_latest_first)
            waiting += ((child, is_free and tool is None) for child in children)


def moments(spans: list[Span]) -> Iterator[tuple[int, int, bool, Span]]:
    """Each start and end. Clocks differ between services, so a child is held inside its parent."""
    roots = sorted((span for span in spans if span.parent is None), key=_latest_first)
    waiting = [(span, False) for span in roots]
    count = 0
    while waiting:
        span, is_end = waiting.pop()
        count += 1
        if is_end:
            span.end = max([span.end, *(child.end for child in span.children)])
        else:
            span.start = max(span.start, span.parent.start if span.parent else 0)
            span.end = max(span.start, span.end)
            waiting.append((span, True))
            waiting += ((child, False) for child in sorted(span.children, key=_latest_first))
        yield span.end if is_end else span.start, count, is_end, span


def _latest_first(span: Span) -> int:
    return -span.start
