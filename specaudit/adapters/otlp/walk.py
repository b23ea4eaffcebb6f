"""Goes through the starts and ends of all spans in time order, and fills in the transcript.

Each span starts with a copy of its parent's `Memory`, and hands back what it learned only if it
succeeds. So work that failed, paused or ran in parallel does not know of a call's success, and
making that call again is a repeat that nobody meant.
"""

from collections import Counter
from itertools import pairwise

from specaudit.adapters.common.repeats import OUT_OF_THE_RETRY, Memory, judge
from specaudit.adapters.common.transcript import Branch, Call, Cause, Place
from specaudit.adapters.otlp import attributes, branches, messages
from specaudit.adapters.otlp.attempts import Attempt, Attempts, in_flight
from specaudit.adapters.otlp.contexts import Context, Session, Task, TracedCall
from specaudit.adapters.otlp.langgraph import Node, Steps
from specaudit.adapters.otlp.repeats import Comparisons
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import CRASH, Forest, Run, Tree

_REJECTED = "the framework rejected the model's reply and asked it again"


class Walk:
    """One pass over the starts and ends of a history's spans."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        self._transcript = forest.transcript
        self._attempts = Attempts(forest)
        self._actors = branches.Actors(forest)
        self._tries = Counter(node.task for node in forest.nodes.values())
        self._comparisons = Comparisons(forest.transcript, self._tries)
        self._sessions: dict[str, Session] = {}
        self._open: dict[Span, Context] = {}
        self._order = 0

    def follow(self) -> None:
        """Take in every span."""
        for _, _, is_end, span in self._forest.timeline:
            self._order += 1
            if is_end:
                self._end(self._open.pop(span))
            else:
                self._start(span)
        self._actors.conclude()

    def _start(self, span: Span) -> None:
        run = self._forest.runs[span]
        if span.parent is None:
            context = self._root(self._forest.trees[span], run)
        else:
            outer = self._open[span.parent]
            # A span with nothing inside it learns nothing, so it needs no copy.
            memory = outer.memory.copy() if span.children or self._forest.nodes else outer.memory
            session, tree, actor, task = outer.session, outer.tree, outer.actor, outer.task
            context = Context(span, self._order, outer, session, tree, run, memory, actor, task)
        self._open[span] = context
        node = self._forest.nodes.get(span)
        is_retry = node is not None and self._enter_task(context, node)
        if self._actors.has_branches and not is_retry:
            self._actors.start(context, self._place(context))
        if span.role == "model":
            self._ask_model(context)
        elif span.role == "tool" and not self._is_built_in(span.tool):
            run.has_acted = True
            if attempt := self._attempts.read(span, context.tree.session):
                context.traced = self._call(context, attempt)

    def _is_built_in(self, tool: str) -> bool:
        """Whether this is a framework's own tool, and one that the policy does not name."""
        return attributes.is_built_in(tool) and tool not in self._transcript.policy.effects

    def _root(self, tree: Tree, run: Run) -> Context:
        if tree.session not in self._sessions:
            self._sessions[tree.session] = Session(Branch.kept(self._transcript.unit(tree.session)))
        session = self._sessions[tree.session]
        session.restarts += bool(tree.rerun_by)
        memory = session.steps.memory.copy()
        return Context(tree.root, self._order, None, session, tree, run, memory, session.branch)

    def _enter_task(self, context: Context, node: Node) -> bool:
        """Begin a try of a LangGraph task. Returns whether it is a retry, which keeps its actor."""
        session, task = context.session, Task(node, context, context.task)
        context.task, context.node = task, node
        if node.is_functional and task.outer:
            if self._tries[node.task] == 1:
                task.outer.saved.append(context.memory)
        else:
            task.graph = session.steps
            if node.graph:
                task.graph = session.subgraphs.setdefault(node.graph, Steps(context.memory))
            task.step = task.graph.step_of(node, context.span)
            context.memory = task.step.memory.copy()
            if task.graph.abandoned:
                self._actors.abandon(session, task.graph.abandoned)
                task.graph.abandoned = []
        earlier, session.tasks[node.task] = session.tasks.get(node.task), task
        if earlier is not None:
            context.actor, context.fan_out = earlier.context.actor, earlier.context.fan_out
            task.saved = earlier.saved
            for memory in task.saved:
                context.memory.absorb(memory)
        return earlier is not None

    def _ask_model(self, context: Context) -> None:
        """An agent that asks its model twice with no call between has rejected the first reply."""
        run, turn = context.run, context.run.turn
        is_agent = run.span.role == "agent" and not context.task
        if is_agent and turn and not turn.failure and not run.has_acted:
            history = messages.history(context.span)
            why = (history and history.retry) or _REJECTED
            run.rejection = self._order, Cause(why, OUT_OF_THE_RETRY)
            context.session.restarts += not messages.requests(turn)
        run.turn, run.has_acted = context.span, False
        self._attempts.note_requests(context.tree.session, context.span)

    def _call(self, context: Context, attempt: Attempt) -> TracedCall:
        span = context.span
        conversation = context.tree.conversation or span.trace
        ids = {
            "call_id": attempt.call_id,
            "session_id": conversation,
            "thread_id": conversation,
            "trace_id": span.trace,
        }
        place, stand_in = self._place(context), f"call {self._order}"
        call = self._transcript.call(
            place, context.actor, attempt.tool, attempt.args, ids, stand_in
        )
        call.end(attempt.ending)
        calls = [call]
        for inner, ending in attempt.earlier_tries:
            calls.insert(-1, call.again(self._place(context, inner), ending))
        traced = TracedCall(call, attempt, context, context.run.turn, context.session.restarts)
        if call.tool.matters:
            context.has_calls = True
            if attempt.ending.how != "interrupted" or call.outcome != "failed":
                self._comparisons.add(traced, calls[0], self._callers_memory(context))
            elif call.tool.entry.interrupts is None:
                self._transcript.add_blind_spot(
                    f"whether {call.tool.name} sent anything before it paused; if it does, "
                    'set interrupts = "after"'
                )
            for earlier, again in pairwise(calls) if attempt.earlier_tries else ():
                judge(again, "unmeant", earlier, attempt.retry_cause)
            if self._forest.nodes:
                self._place_in_graph(context, calls)
        self._transcript.acts += calls
        return traced

    def _place_in_graph(self, context: Context, calls: list[Call]) -> None:
        """Mark calls that a resume would make again, and file them under their step."""
        if task := context.task:
            if attributes.is_paused(task.context.span) and calls[-1].outcome != "failed":
                calls[-1].rerun_by = f"a resume of the node {task.node.name}"
            *_, outermost = task.outwards()
            if outermost.step:
                outermost.step.calls.extend(calls)
        elif context.parent is None and context.tree.conversation is None:
            self._transcript.add_blind_spot(
                f"repeats of {calls[0].tool.name} in spans that have no parent and no session"
            )

    def _end(self, context: Context) -> None:
        span, session = context.span, context.session
        if context.traced:
            is_paused = context.traced.attempt.ending.how == "interrupted"
            succeeded = self._end_call(context.traced)
        else:
            is_paused = attributes.is_paused(span)
            succeeded = not (span.failure or is_paused)
        if span.failure is CRASH:
            for attempt in in_flight(context.tree):
                self._call(context, attempt)
        if self._actors.has_branches:
            self._actors.end(context, self._place(context, at_end=True), succeeded=succeeded)
        if context.parent:
            context.parent.has_calls |= context.has_calls
        else:
            session.restarts += context.tree.has_failed or context.tree.was_rewound
        if not succeeded and not is_paused and span.role not in ("model", "request"):
            session.failure = self._order, span.tool or span.name
            session.restarts += context.has_calls and not context.traced
        is_kept = context.parent is not None or not context.tree.was_rewound
        if succeeded and is_kept and (span.children or context.node):
            self._remember(context)

    def _end_call(self, traced: TracedCall) -> bool:
        """Returns whether the call succeeded."""
        call, context = traced.call, traced.context
        outcome = call.outcome
        if call.tool.needs_end_time:
            self._transcript.end(call, self._place(context, at_end=True), traced.attempt.ending)
        if outcome == "unknown":
            self._comparisons.note_unknown_outcome(traced)
        elif outcome == "ok" and traced.numbered and traced.attempt.ending.how == "returned":
            self._callers_memory(context).assume(traced.numbered)
        return outcome == "ok"

    def _remember(self, context: Context) -> None:
        """Hand what a span did to whoever goes on from its success."""
        session, node = context.session, context.node
        graph = context.task.graph if node and context.task else None
        if node and (subgraph := session.subgraphs.get(node.namespace)):
            context.memory.absorb(subgraph.memory)  # the steps that an earlier try had finished
        if graph is not None:
            graph.memory.absorb(context.memory)
        if graph is not session.steps:
            self._callers_memory(context).absorb(context.memory)

    def _callers_memory(self, context: Context) -> Memory:
        return context.parent.memory if context.parent else context.session.steps.memory

    def _place(self, context: Context, span: Span | None = None, *, at_end: bool = False) -> Place:
        span, session = span or context.span, context.tree.session
        origin = f"trace {span.trace}, span {span.id}"
        if not origin.startswith(session):
            origin = f"{session}, {origin}"
        if context.task:
            origin += f", node {context.task.node.name}"
        at = attributes.source_line(span) if span.keys.has_source else None
        time = span.end if at_end else span.start
        return Place(span.file, span.line, time / 1e9, origin, at, self._order)
