"""Goes through the starts and ends of all spans in time order, and fills in the transcript.

Each span starts with a copy of its parent's `Memory`, and hands back what it learned only if it
succeeds. So work that failed, paused or ran in parallel does not know of a call's success, and
making that call again is a repeat that nobody meant.
"""

from specaudit.adapters.common.repeats import OUT_OF_THE_RETRY, Memory
from specaudit.adapters.common.transcript import Call, Cause
from specaudit.adapters.otlp import attributes, messages
from specaudit.adapters.otlp.attempts import Attempts
from specaudit.adapters.otlp.branches import Branches
from specaudit.adapters.otlp.repeats import Comparisons
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import Forest

_REJECTED = "the framework rejected the model's reply and asked it again"


class Walk:
    """One pass over the starts and ends of a history's spans."""

    def __init__(self, forest: Forest) -> None:
        self._timeline = forest.timeline
        self._transcript = forest.transcript
        self._branches = Branches(forest)
        self._attempts = Attempts(forest)
        self._comparisons = Comparisons(forest.transcript)

    def follow(self) -> None:
        """Take in every span."""
        for order, (_, span) in enumerate(self._timeline, 1):
            if span.order:
                span.end_order = order
                self._end(span)
            else:
                span.order = order
                self._start(span)
        self._branches.conclude()

    def _start(self, span: Span) -> None:
        parent, task, session = span.parent, span.own_task, span.tree.session
        if parent is None:
            span.actor = session.branch
            session.restarts += bool(span.tree.rerun_by)
        else:
            span.actor = parent.actor
        if span.children or task:  # any other span learns nothing
            span.memory = _callers_memory(span).copy()
        earlier_try = task and session.thread.latest.get(task.id)
        if task and (abandoned := session.thread.begin(task)):
            self._branches.abandon(session, abandoned)
        if self._branches.are_needed or earlier_try:
            self._branches.start(span, earlier_try)
        if span.role == "model":
            _ask_model(span)
        elif span.tool and self._attempts.is_call(span):
            span.run.has_acted = True
            span.turn, span.restarts = span.run.turn, session.restarts
            if calls := self._attempts.made_by(span):
                span.call = calls[-1]
                if span.call.tool.matters:
                    self._note_effect(span, calls)
                self._transcript.acts += calls

    def _note_effect(self, span: Span, calls: list[Call]) -> None:
        call, name = span.call, span.call.tool.name
        span.has_calls = True
        if call.outcome != "failed" or not _is_interrupted(call):
            self._comparisons.add(span, calls[0], _callers_memory(span))
        elif call.tool.entry.interrupts is None:
            self._transcript.add_blind_spot(
                f"whether {name} sent anything before it paused; if it does, "
                'set interrupts = "after"'
            )
        if task := span.task:
            if attributes.is_paused(task.span) and call.outcome != "failed":
                call.rerun_by = f"a resume of the node {task.node}"
            *_, outermost = task.outwards()
            if outermost.step:
                outermost.step.calls.extend(calls)
        elif span.parent is None and span.tree.conversation is None:
            self._transcript.add_blind_spot(
                f"repeats of {name} in spans that have no parent and no session"
            )

    def _end(self, span: Span) -> None:
        tree, session = span.tree, span.tree.session
        if call := span.call:
            self._end_call(span, call)
            succeeded = call.outcome == "ok"
            is_paused = not succeeded and _is_interrupted(call)
        else:
            is_paused = attributes.is_paused(span)
            succeeded = not (span.failure or is_paused)
        if self._branches.are_needed:
            self._branches.end(span, succeeded=succeeded)
        if span.parent:
            span.parent.has_calls |= span.has_calls
        else:
            session.restarts += tree.has_failed or tree.was_rewound
        if succeeded:
            if span.memory and (span.parent or not tree.was_rewound):
                _hand_back(span)
        elif not is_paused and span.role not in ("model", "request"):
            session.failure = span
            session.restarts += span.has_calls and not call

    def _end_call(self, span: Span, call: Call) -> None:
        assert call.ending is not None
        if call.tool.needs_end_time:
            self._transcript.end(call, span.place(at_end=True), call.ending)
        if call.outcome == "unknown":
            span.tree.session.unanswered[call.tool.effect] = span
        elif call.outcome == "ok" and span.numbered and call.ending.how == "returned":
            _callers_memory(span).assume(span.numbered)


def _ask_model(span: Span) -> None:
    """An agent that asks its model twice with no call between has rejected the first reply."""
    run, turn, session = span.run, span.run.turn, span.tree.session
    if turn and not (turn.failure or run.has_acted or span.task) and run.span.role == "agent":
        history = messages.history(span)
        run.rejection = (
            span.order,
            Cause((history and history.retry) or _REJECTED, OUT_OF_THE_RETRY),
        )
        session.restarts += not turn.requests
    run.turn, run.has_acted = span, False
    for request in span.requests or ():
        if request.id:
            session.requests[request.id] = span, request.args


def _hand_back(span: Span) -> None:
    """Give what a span learned to whoever goes on from its success."""
    if task := span.own_task:
        span.tree.session.thread.finish(task)
        if task.step and not task.graph:
            return  # the outermost graph's memory is the session's
    _callers_memory(span).absorb(span.memory)


def _callers_memory(span: Span) -> Memory:
    return span.parent.memory if span.parent else span.tree.session.thread.memories[""]


def _is_interrupted(call: Call) -> bool:
    return call.ending is not None and call.ending.how == "interrupted"
