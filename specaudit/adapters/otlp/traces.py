"""Puts spans into trees, finds the agents' runs in each, and orders their starts and ends."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from specaudit.adapters.common.transcript import MAX_NESTING, TOO_DEEP, Cause, Place, Transcript
from specaudit.adapters.otlp import conventions, messages
from specaudit.adapters.otlp.graphs import Node, node_of
from specaudit.adapters.otlp.spans import Failure, Span

CRASH = Failure((), "the process ended before its spans did")

_by_start = attrgetter("start")
_NAMES = ["gen_ai.agent.name", "gen_ai.workflow.name"]
_UUID = re.compile(r"[\da-fA-F]{8}(-?[\da-fA-F]{4}){3}-?[\da-fA-F]{12}")


@dataclass(eq=False)
class Run:
    """One run of an agent, a graph or a workflow. A sub-agent's spans belong to its own run."""

    span: Span
    models: list[Span] = field(default_factory=list)
    steps: list[Span] = field(default_factory=list)

    # While it is followed:
    turn: Span | None = None  # its latest request to a model
    has_acted: bool = True  # on that turn's reply
    sent_back: tuple[int, Cause] | None = None  # when its model's reply was last rejected

    @property
    def is_agent(self) -> bool:
        """Whether a model decides what it does."""
        return self.span.role == "agent" or bool(self.models)

    @property
    def name(self) -> str:
        """The agent's name."""
        return str(conventions.first(self.span, _NAMES) or self.span.name)

    @cached_property
    def history(self) -> messages.History | None:
        """What its model was first given."""
        if not self.models:
            return None
        own = ["gen_ai.input.messages"]  # some instrumentations put them only on the agent's span
        return messages.history(self.models[0]) or messages.history(self.span, own)

    @cached_property
    def last_try(self) -> messages.History | None:
        """The messages that a CrewAI task ends with. It retries inside one span."""
        is_task = "task_key" in self.span.attributes
        return messages.history(self.span, ["output.value"]) if is_task else None

    @cached_property
    def prompt(self) -> str | None:
        """What the user last said. For a CrewAI task, it is CrewAI's digest of the task."""
        if task := self.span.attributes.get("task_key"):
            return str(task)
        return self.history.prompts[-1] if self.history and self.history.prompts else None

    def is_before_the_model(self, span: Span) -> bool:
        """Whether a call comes first, as one does that an earlier run asked for."""
        turns = self.models or self.steps
        return bool(turns) and span.start < turns[0].start

    def is_after_the_model(self, span: Span) -> bool:
        """Whether the run ended without telling its model of a call."""
        turns = self.models or self.steps
        return bool(turns) and span.start >= turns[-1].start


@dataclass(eq=False)
class Tree:
    """A span with no parent, and all below it. That is usually a whole trace."""

    root: Span
    conversation: str | None = None  # the id that it gives
    is_anonymous: bool = True  # it gives none, or one that was generated for it alone
    session: str = ""  # the name of its unit
    calls: list[Span] = field(default_factory=list)
    run: Run | None = None  # the first that has a model
    last_run: Run | None = None  # the last that has one
    has_failed: bool = False
    rerun_by: str | None = None  # what made it do an earlier tree's work again
    was_rewound: bool = False  # a later tree of its session went on from before it

    @property
    def prompt(self) -> str | None:
        """What the user asked of it."""
        return self.run.prompt if self.run else None

    @property
    def is_resume(self) -> bool:
        """Whether it begins with a call that had waited."""
        return bool(self.run and self.calls and self.run.is_before_the_model(self.calls[0]))


class Forest:
    """All the spans of a history, in trees."""

    def __init__(self, spans: list[Span], transcript: Transcript) -> None:
        self.transcript = transcript
        self.nodes: dict[Span, Node] = {}
        self.runs: dict[Span, Run] = {}  # the run that each span belongs to
        self.moments: list[tuple[int, int, bool, Span]] = []  # each start and end, in order
        spans = self._link(spans)
        roots = sorted((span for span in spans if span.parent is None), key=_by_start)
        roots = _adopt_strays(_adopt_orphans(roots, transcript), spans)
        trees = sorted(_split(roots, transcript), key=lambda tree: tree.root.start)
        self.trees = {tree.root: tree for tree in trees}
        for tree in self.trees.values():
            self._survey(tree)
        self.moments.sort()
        self.is_whole = all(span in self.runs for span in spans)
        if not self.is_whole and not transcript.problems:
            lost = next(span for span in spans if span not in self.runs)
            self._complain(lost, "these spans are each other's parents")

    def _link(self, spans: list[Span]) -> list[Span]:
        """The spans, each with its parent and children. One that was exported twice counts once."""
        by_id = {(span.trace, span.id): span for span in spans}
        policy = self.transcript.policy
        for span in by_id.values():
            conventions.classify(span, policy)
            if parent := by_id.get((span.trace, span.parent_id or "")):
                span.parent = parent
                parent.children.append(span)
        return list(by_id.values())

    def _survey(self, tree: Tree) -> None:
        """Find a tree's runs, and the order of its starts and ends."""
        moments = self.moments
        waiting = [(tree.root, Run(tree.root), 0, False)]
        while waiting:
            span, run, depth, is_end = waiting.pop()
            # Clocks differ between services, so a child is held inside its parent.
            if is_end:
                span.end = max(span.end, *(child.end for child in span.children))
                moments.append((span.end, len(moments), True, span))
                continue
            if depth > MAX_NESTING:
                self._complain(span, TOO_DEEP)
                continue
            if span.parent and span.start < span.parent.start:
                span.start, span.end = span.parent.start, max(span.parent.start, span.end)
            run = self.runs[span] = self._enter(span, run, tree)
            moments.append((span.start, len(moments), False, span))
            if span.children:
                span.children.sort(key=_by_start)
                waiting.append((span, run, depth, True))
                waiting += ((child, run, depth + 1, False) for child in reversed(span.children))
            else:
                moments.append((span.end, len(moments), True, span))

    def _enter(self, span: Span, run: Run, tree: Tree) -> Run:
        if span.role == "tool":
            tree.calls.append(span)
            return run
        if span.keys.metadata and (node := node_of(span)):
            self.nodes[span], span.role = node, None
        elif span.role == "model" and span.parent and span.parent.role == "model":
            span.role = None  # a second instrumentation of the same request
        elif span.role == "model" and any(child.name == span.name for child in span.children):
            span.role = None  # LlamaIndex's wrapper, which holds no messages
        elif span.role == "model":
            run.models.append(span)
            tree.run, tree.last_run = tree.run or run, run
        elif span.role == "step":
            run.steps.append(span)
        elif span.role in ("agent", "workflow") or _is_graph(span):
            run = Run(span)
            # Older OpenAI Agents runs an approved call just before its agent's span begins.
            for call in reversed(tree.calls) if "graph.node.id" in span.attributes else ():
                if call.parent is not span.parent or self.runs[call].span is not span.parent:
                    break
                self.runs[call] = run
            tree.run = tree.run or (run if "task_key" in span.attributes else None)
        if span.failure and run.span is span:
            tree.has_failed = tree.has_failed or not _is_inside_a_call(span)
        return run

    def _complain(self, span: Span, message: str) -> None:
        self.transcript.complain(Place(span.file, span.line, None, ""), message)


def _is_graph(span: Span) -> bool:
    if not span.keys.metadata:
        return False
    nodes = filter(None, map(node_of, span.children))
    return any(not node.is_spawned for node in nodes)


def _is_inside_a_call(span: Span) -> bool:
    outer = span.parent
    while outer and outer.role != "tool":
        outer = outer.parent
    return outer is not None


def _adopt_orphans(roots: list[Span], transcript: Transcript) -> list[Span]:
    """Stand in for the span of a run that crashed, which was never written.

    An agent's parent may be in another service's file, but that of a call or a step is its run.
    """
    orphans: defaultdict[str, list[Span]] = defaultdict(list)
    for root in roots:
        if root.parent_id is not None:
            transcript.add_blind_spot("the parents of some spans, which are not in these files")
            orphans[root.trace].append(root)
    for spans in orphans.values():
        own = (span for span in spans if not span.is_server)
        if inner := [s for s in own if s.role in ("tool", "model", "step") or node_of(s)]:
            spans = [span for span in spans if span.start <= inner[-1].start]
            first = spans[0]
            ids = first.file, first.line, first.trace, str(first.parent_id), None
            run = Span(*ids, "the run", first.start, first.end, {}, failure=CRASH, children=spans)
            conventions.classify(run, transcript.policy)
            for span in spans:
                span.parent = run
            roots.append(run)
    return sorted((root for root in roots if root.parent is None), key=_by_start)


def _adopt_strays(roots: list[Span], spans: list[Span]) -> list[Span]:
    """Give a request that lost the trace's context to the one call that was running at the time."""
    strays = {
        root
        for root in roots
        if root.role == "request" or (root.tool and "mcp.method.name" in root.attributes)
    }
    if not strays:
        return roots
    running: list[Span] = []
    for span in sorted((s for s in spans if s.tool or s in strays), key=_by_start):
        running = [call for call in running if call.end >= span.start]
        if span in strays:
            hosts = [call for call in running if call.tool.endswith(span.tool)]
            outer = {call.parent for call in hosts}
            if len(hosts := [call for call in hosts if call not in outer]) == 1:
                span.parent = hosts[0]
                hosts[0].children.append(span)
        if span.tool and not span.is_server and (span.parent or span not in strays):
            running.append(span)
    return [root for root in roots if root.parent is None]


def _split(roots: list[Span], transcript: Transcript) -> Iterator[Tree]:
    """A tree for each root, and one more for each further conversation that it serves."""
    heads = {root: list(_heads(root, transcript)) for root in roots}
    traces: defaultdict[str, set[str]] = defaultdict(set)
    for root in roots:
        for _, name, _ in heads[root]:
            traces[name].add(root.trace)

    def is_generated(name: str) -> bool:
        return len(traces[name]) == 1 and bool(_UUID.fullmatch(name))

    by_trace = {root.trace: heads[root][0][1] for root in reversed(roots) if heads[root]}
    for root in roots:
        own = heads[root][0][1] if heads[root] else by_trace.get(root.trace)
        yield Tree(root, own, own is None or is_generated(own))
        for head, name, is_free in heads[root]:
            if is_free and head.parent and name != own and not is_generated(name):
                head.parent.children.remove(head)
                head.parent = None
                yield Tree(head, name, is_anonymous=False)


def _heads(root: Span, transcript: Transcript) -> Iterator[tuple[Span, str, bool]]:
    """The outermost spans that name a conversation, and whether each may be taken on its own.

    A sub-agent or a candidate may have an id of its own, and still works for its caller.
    """
    policy = transcript.policy
    waiting = [(root, True)]
    while waiting:
        span, is_free = waiting.pop()
        is_free = is_free and not (policy.speculation and policy.fan_out(span.tool or span.name))
        if name := conventions.session_id(span):
            yield span, name, is_free
        elif span.children:
            children = sorted(span.children, key=_by_start)
            waiting += ((child, is_free and not span.tool) for child in reversed(children))
