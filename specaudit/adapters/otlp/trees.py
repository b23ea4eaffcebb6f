"""Puts spans into trees, finds the agents' runs in each, and orders their starts and ends."""

import re
from bisect import insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import chain
from operator import attrgetter, itemgetter
from typing import TYPE_CHECKING

from msgspec import Struct

from specaudit.adapters.common.transcript import MAX_NESTING, TOO_DEEP, Cause, Place, Transcript
from specaudit.adapters.otlp import attributes, messages
from specaudit.adapters.otlp.frameworks import is_built_in
from specaudit.adapters.otlp.langgraph import task_of
from specaudit.adapters.otlp.spans import CRASH, LATER, Span

if TYPE_CHECKING:
    from specaudit.adapters.otlp.sessions import Session

by_start = attrgetter("start")
_NAMES = ["gen_ai.agent.name", "gen_ai.workflow.name"]
_NO_PARENTS = "the parents of some spans, which are not in these files"
_UUID = re.compile(r"[\da-fA-F]{8}(-?[\da-fA-F]{4}){3}-?[\da-fA-F]{12}")


class Run(Struct, eq=False):
    """One run of an agent, a graph or a workflow. A sub-agent's spans belong to its own run."""

    span: Span
    models: list[Span] = []
    steps: list[Span] = []
    history: messages.History | None = None  # what its model was first given
    prompt: str | None = None  # what the user last said, or the framework's name for the task
    last_try: messages.History | None = None  # what a task that retries inside one span ends with

    # The walk keeps these up to date.
    turn: Span | None = None  # its latest request to a model
    has_acted: bool = True  # whether a tool was called after that request
    rejection: tuple[int, Cause] | None = None  # when and why a model's reply was last rejected

    @property
    def is_agent(self) -> bool:
        """Whether a model decides what it does."""
        return self.span.role == "agent" or bool(self.models)

    @property
    def name(self) -> str:
        """The agent's name."""
        return str(attributes.first_of(self.span, _NAMES) or self.span.name)

    def add_model(self, span: Span) -> None:
        """File a request to its model."""
        span.requests = messages.requests(span)
        if not self.models:
            own = ["gen_ai.input.messages"]  # some instrumentations put them on the agent's span
            self.history = messages.history(span) or messages.history(self.span, own)
            if self.history and self.history.prompts:
                self.prompt = self.prompt or self.history.prompts[-1]
        self.models.append(span)

    def is_before_first_turn(self, span: Span) -> bool:
        """Whether a call comes first, as one does that an earlier run asked for."""
        turns = self.models or self.steps
        return bool(turns) and span.start < turns[0].start

    def is_after_last_turn(self, span: Span) -> bool:
        """Whether the run ended without telling its model of a call."""
        turns = self.models or self.steps
        return bool(turns) and span.start >= turns[-1].start


class Tree(Struct, eq=False):
    """A span with no parent, and all below it. That is usually a whole trace."""

    root: Span
    conversation: str | None  # the session id in its attributes
    is_anonymous: bool  # it has no such id, or one that was generated for it alone
    calls: list[Span] = []
    run: Run | None = None  # the first of its runs that asked a model
    last_run: Run | None = None  # the last of them
    has_failed: bool = False
    has_turns: bool = False  # spans of models, or of steps that stand for them
    has_tasks: bool = False  # of LangGraph

    # `sessions.assign` sets these.
    session: "Session" = LATER
    rerun_by: str | None = None  # what made it do an earlier tree's work again
    was_rewound: bool = False  # a later tree of its session went on from before it

    @property
    def prompt(self) -> str | None:
        """What the user asked of it."""
        return self.run.prompt if self.run else None

    @property
    def is_resume(self) -> bool:
        """Whether it begins with a call that an earlier run paused on."""
        return bool(self.run and self.calls and self.run.is_before_first_turn(self.calls[0]))


class Forest:
    """All the spans of a history, in trees."""

    def __init__(self, spans: Iterable[Span], transcript: Transcript) -> None:
        self.transcript = transcript
        self.spans: list[Span] = []  # each before those inside it
        self.timeline: list[tuple[int, Span]] = []  # each span twice, at its start and at its end
        # Most spans are in neither of these lists, which spares later stages a pass over them all.
        self.parents: list[Span] = []
        self.troubled: list[Span] = []  # those with a failure, events or lost attributes

        linked, roots, named = self._link(spans)
        roots += self._crashed_runs(roots)
        _attach_stray_requests(roots, linked)
        roots += _detach(self._jobs(named))
        roots = sorted((root for root in roots if root.parent is None), key=by_start)
        self.trees = sorted(self._split(roots, named), key=attrgetter("root.start"))
        for tree in self.trees:
            self._visit(tree.root, tree, Run(tree.root), 0)
        self.timeline.sort(key=itemgetter(0))
        for span in filter(_is_failed_run, self.troubled):
            span.tree.has_failed = True
        unreached = next((span for span in linked if span.tree is None), None)
        self.is_whole = unreached is None
        if unreached and not transcript.problems:
            message = "these spans are each other's parents"
            transcript.complain(Place(unreached.file, unreached.line), message)

    def _link(self, spans: Iterable[Span]) -> tuple[list[Span], list[Span], list[Span]]:
        """Give spans their roles, parents, children and tasks. One exported twice counts once.

        Returns them all, the roots, and those with a session or message id, in order of start.
        """
        by_id: defaultdict[str, dict[str | None, Span]] = defaultdict(dict)  # within each trace
        for span in spans:
            attributes.classify(span, self.transcript.policy)
            by_id[span.trace][span.id] = span
        linked = sorted(chain.from_iterable(map(dict.values, by_id.values())), key=by_start)
        roots: list[Span] = []
        named, tasks = [], []
        for span in linked:
            parent = span.parent = by_id[span.trace].get(span.parent_id)
            (parent.children if parent else roots).append(span)
            if span.message or (span.conversation and not (parent and parent.conversation)):
                named.append(span)
            if span.keys.metadata and (task := task_of(span)):
                span.own_task, span.role = task, None
                tasks.append(task)
        tries = Counter(task.id for task in tasks)
        for task in tasks:
            task.is_tried_again = tries[task.id] > 1
        return linked, roots, named

    def _crashed_runs(self, roots: list[Span]) -> list[Span]:
        """A span for each run that crashed, since a span is written only when it ends.

        A call, a step or a model's span with a missing parent shows such a crash. An agent's span
        does not, as its parent may be in another service's file.
        """
        orphans: defaultdict[str, list[Span]] = defaultdict(list)
        for root in roots:
            if root.parent_id is not None:
                orphans[root.trace].append(root)
        runs = []
        for spans in orphans.values():
            self.transcript.add_blind_spot(_NO_PARENTS)
            own = (span for span in spans if not span.is_server)
            if inner := [s for s in own if s.role in ("tool", "model", "step") or s.own_task]:
                run = self._unwritten(spans[0], "the run", {})
                run.id, run.start = str(spans[0].parent_id), spans[0].start
                run.children = [span for span in spans if span.start <= inner[-1].start]
                for span in run.children:
                    span.parent = run
                runs.append(run)
        return runs

    def _add_calls_in_flight(self, crashed: Span, tree: Tree, run: Run) -> None:
        """Add a span for each call that a model asked for just before a crash, and has none."""
        last_turn = run.models[-1]
        spans_left = Counter(call.tool for call in tree.calls if call.start >= last_turn.start)
        ids = {call.call_id for call in tree.calls} - {None}
        for id, tool, args in sorted(last_turn.requests or (), key=lambda one: one.id not in ids):
            spans_left[tool] -= 1
            if spans_left[tool] < 0 and not is_built_in(tool):
                given = {"gen_ai.tool.call.id": id, "gen_ai.tool.call.arguments": args}
                call = self._unwritten(crashed, f"execute_tool {tool}", given)
                call.parent = crashed
                self._visit(call, tree, run, 1)

    def _unwritten(self, near: Span, name: str, given: dict[str, object]) -> Span:
        """A span that a crash kept from being written."""
        ids = near.file, near.line, near.trace, near.id, None
        span = Span(*ids, name, near.end, near.end, given, failure=CRASH)
        attributes.classify(span, self.transcript.policy)
        return span

    def _jobs(self, spans: list[Span]) -> list[Span]:
        """The spans that need trees of their own, whatever request or worker's span they are in.

        These are outermost workflows, and the deliveries of a message that came more than once.
        """
        deliveries = Counter((span.name, span.message) for span in spans if span.children)

        def is_job(span: Span) -> bool:
            if span.role == "workflow":
                return all(outer.role in (None, "request") for outer in span.ancestors())
            return span.message is not None and deliveries[span.name, span.message] > 1

        return [one for one in spans if one.parent and is_job(one) and not self._is_helper(one)]

    def _split(self, roots: list[Span], spans: list[Span]) -> Iterator[Tree]:
        """A tree for each root, and one more for each further conversation that it serves."""
        # By root: the outermost spans that have a session id.
        heads: defaultdict[Span, list[Span]] = defaultdict(list)
        traces: defaultdict[str, set[str]] = defaultdict(set)  # that have each id
        by_trace: dict[str, str] = {}  # the first id in each
        for span in spans:
            around = list(span.ancestors())
            if span.conversation and not any(outer.conversation for outer in around):
                heads[around[-1] if around else span].append(span)
                traces[span.conversation].add(span.trace)
                by_trace.setdefault(span.trace, span.conversation)

        def is_anonymous(id: str | None) -> bool:
            return id is None or (len(traces[id]) == 1 and bool(_UUID.fullmatch(id)))

        for root in roots:
            own = heads[root][0].conversation if root in heads else by_trace.get(root.trace)
            yield Tree(root, own, is_anonymous(own))
            others = [one for one in heads.get(root, ()) if one.conversation != own]
            others = [one for one in others if not is_anonymous(one.conversation)]
            for head in _detach([one for one in others if not self._is_helper(one)]):
                yield Tree(head, head.conversation, is_anonymous=False)

    def _is_helper(self, span: Span) -> bool:
        """A sub-agent or a candidate can have an id of its own, and still work for its caller."""
        is_candidate = self.transcript.policy.fan_out
        return bool(span.tool_around()) or any(
            is_candidate(one.tool or one.name) for one in (span, *span.ancestors())
        )

    def _visit(self, span: Span, tree: Tree, run: Run, depth: int) -> None:
        """Put a span and those inside it in their tree, their runs and the timeline."""
        if depth > MAX_NESTING:
            self.transcript.complain(Place(span.file, span.line), TOO_DEEP)
            return
        # Clocks differ between services, so a child is held inside its parent.
        if parent := span.parent:
            span.task = parent.task
            if span.start < parent.start:
                span.start = parent.start
        if span.end < span.start:
            span.end = span.start
        if span.role == "tool":
            tree.calls.append(span)
        else:
            run = _enter(span, tree, run)
        span.tree, span.run = tree, run
        self.spans.append(span)
        self.timeline.append((span.start, span))
        if span.children:
            self.parents.append(span)
        if span.failure or span.events or span.lost_attributes:
            self.troubled.append(span)
        for child in span.children:
            self._visit(child, tree, run, depth + 1)
            if child.end > span.end:
                span.end = child.end
        if span.failure is CRASH and parent is None and tree.last_run:
            self._add_calls_in_flight(span, tree, tree.last_run)
        self.timeline.append((span.end, span))


def _enter(span: Span, tree: Tree, run: Run) -> Run:
    """File a span by its role. Returns its run, which is its parent's unless it begins one."""
    if span.own_task:
        span.task, tree.has_tasks = span.own_task, True
    elif span.role == "model" and span.parent and span.parent.role == "model":
        span.role = None  # a second instrumentation of the same request
    elif span.role == "model" and any(child.name == span.name for child in span.children):
        span.role = None  # LlamaIndex's wrapper, which holds no messages
    elif span.role == "model":
        run.add_model(span)
        tree.run, tree.last_run = tree.run or run, run
    elif span.role == "step":
        run.steps.append(span)
    elif span.role in ("agent", "workflow") or (span.keys.metadata and _is_graph(span)):
        run = Run(span)
        if task := attributes.first_of(span, span.keys.task):
            run.prompt, run.last_try = str(task), messages.history(span, ["output.value"])
            tree.run = tree.run or run
        for call in reversed(tree.calls) if span.keys.late_start else ():
            if call.parent is not span.parent or call.run.span is not span.parent:
                break
            call.run = run
    tree.has_turns |= span.role in ("model", "step")
    return run


def _is_failed_run(span: Span) -> bool:
    """Whether a run failed, or a program's own span that made calls outside any agent or graph."""
    if span.failure is None or span.tool_around():
        return False
    is_plain = not (span.role or span.task or span.run.span.role)
    return span.run.span is span or (is_plain and any(one.tool for one in span.descendants()))


def _detach(spans: list[Span]) -> list[Span]:
    """Make roots of these spans."""
    parents = {span.parent for span in spans}
    for span in spans:
        span.parent = None
    for parent in filter(None, parents):
        parent.children = [child for child in parent.children if child.parent]
    return spans


def _is_graph(span: Span) -> bool:
    return any(child.own_task and not child.own_task.is_functional for child in span.children)


def _attach_stray_requests(roots: list[Span], spans: list[Span]) -> None:
    """Give a request that lost the trace's context to the one call that was running at the time."""
    loose = (root for root in roots if root.parent is None)
    strays = {root for root in loose if root.role == "request" or (root.tool and root.keys.is_mcp)}
    running: list[Span] = []
    for span in (s for s in spans if s.tool or s in strays) if strays else ():
        if span in strays:
            running = [call for call in running if call.end >= span.start]
            hosts = [call for call in running if call.tool.endswith(span.tool)]
            outer = {call.parent for call in hosts}
            if len(hosts := [call for call in hosts if call not in outer]) == 1:
                span.parent = hosts[0]
                insort(hosts[0].children, span, key=by_start)
        if span.tool and not span.is_server and (span.parent or span not in strays):
            running.append(span)
