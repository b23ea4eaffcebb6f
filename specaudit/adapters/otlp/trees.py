"""Puts spans into trees, finds the agents' runs in each, and orders their starts and ends."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from operator import attrgetter

from specaudit.adapters.common.transcript import MAX_NESTING, TOO_DEEP, Cause, Transcript
from specaudit.adapters.otlp import attributes, frameworks, messages
from specaudit.adapters.otlp.langgraph import Node, node_of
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
        is_task = frameworks.CREWAI_TASK in self.span.attributes
        return messages.history(self.span, ["output.value"]) if is_task else None

    @cached_property
    def prompt(self) -> str | None:
        """What the user last said. For a CrewAI task, it is CrewAI's digest of the task."""
        if task := self.span.attributes.get(frameworks.CREWAI_TASK):
            return str(task)
        return self.history.prompts[-1] if self.history and self.history.prompts else None

    def is_before_first_turn(self, span: Span) -> bool:
        """Whether a call comes first, as one does that an earlier run asked for."""
        turns = self.models or self.steps
        return bool(turns) and span.start < turns[0].start

    def is_after_last_turn(self, span: Span) -> bool:
        """Whether the run ended without telling its model of a call."""
        turns = self.models or self.steps
        return bool(turns) and span.start >= turns[-1].start


@dataclass(eq=False)
class Tree:
    """A span with no parent, and all below it. That is usually a whole trace."""

    root: Span
    conversation: str | None = None  # the session id in its attributes
    is_anonymous: bool = True  # it has no such id, or one that was generated for it alone
    calls: list[Span] = field(default_factory=list)
    run: Run | None = None  # the first of its runs that asked a model
    last_run: Run | None = None  # the last of them
    has_failed: bool = False

    # `sessions.assign` sets these.
    session: str = ""  # the name of its unit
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

    def __init__(self, spans: list[Span], transcript: Transcript) -> None:
        self.transcript = transcript
        self.nodes: dict[Span, Node] = {}  # the spans that are LangGraph tasks
        self.runs: dict[Span, Run] = {}  # the run that each span belongs to
        # Each start and end of a span, in order: its time, a tie-breaker, and whether it is an end.
        self.timeline: list[tuple[int, int, bool, Span]] = []
        spans = self._link(spans)
        roots = sorted((span for span in spans if span.parent is None), key=_by_start)
        roots = _add_crashed_runs(roots, transcript)
        roots = _attach_stray_requests(roots, spans)
        trees = sorted(_split(roots, transcript), key=lambda tree: tree.root.start)
        self.trees = {tree.root: tree for tree in trees}
        for tree in self.trees.values():
            self._traverse(tree)
        self.timeline.sort()
        unreached = next((span for span in spans if span not in self.runs), None)
        self.is_whole = unreached is None
        if unreached and not transcript.problems:
            transcript.complain(unreached.place, "these spans are each other's parents")

    def _link(self, spans: list[Span]) -> list[Span]:
        """The spans, each with its parent and children. One that was exported twice counts once."""
        by_id = {(span.trace, span.id): span for span in spans}
        policy = self.transcript.policy
        for span in by_id.values():
            attributes.classify(span, policy)
            if parent := by_id.get((span.trace, span.parent_id or "")):
                span.parent = parent
                parent.children.append(span)
        return list(by_id.values())

    def _traverse(self, tree: Tree) -> None:
        """Find a tree's runs, and the order of its starts and ends."""
        timeline = self.timeline
        waiting = [(tree.root, Run(tree.root), 0, False)]
        while waiting:
            span, run, depth, is_end = waiting.pop()
            # Clocks differ between services, so a child is held inside its parent.
            if is_end:
                span.end = max(span.end, *(child.end for child in span.children))
                timeline.append((span.end, len(timeline), True, span))
                continue
            if depth > MAX_NESTING:
                self.transcript.complain(span.place, TOO_DEEP)
                continue
            if span.parent and span.start < span.parent.start:
                span.start, span.end = span.parent.start, max(span.parent.start, span.end)
            run = self.runs[span] = self._enter(span, run, tree)
            timeline.append((span.start, len(timeline), False, span))
            if span.children:
                span.children.sort(key=_by_start)
                waiting.append((span, run, depth, True))
                waiting += ((child, run, depth + 1, False) for child in reversed(span.children))
            else:
                timeline.append((span.end, len(timeline), True, span))

    def _enter(self, span: Span, run: Run, tree: Tree) -> Run:
        """File a span by its role. Returns its run, which is its parent's unless it begins one."""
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
            if frameworks.OPENAI_AGENT in span.attributes:
                self._claim_approved_calls(run, tree)
            if tree.run is None and frameworks.CREWAI_TASK in span.attributes:
                tree.run = run
        if span.failure and run.span is span and not _is_inside_a_call(span):
            tree.has_failed = True
        return run

    def _claim_approved_calls(self, run: Run, tree: Tree) -> None:
        """Older OpenAI Agents runs an approved call just before its agent's span begins."""
        parent = run.span.parent
        for call in reversed(tree.calls):
            if call.parent is not parent or self.runs[call].span is not parent:
                break
            self.runs[call] = run


def _is_graph(span: Span) -> bool:
    if not span.keys.metadata:
        return False
    nodes = filter(None, map(node_of, span.children))
    return any(not node.is_functional for node in nodes)


def _is_inside_a_call(span: Span) -> bool:
    outer = span.parent
    while outer and outer.role != "tool":
        outer = outer.parent
    return outer is not None


def _add_crashed_runs(roots: list[Span], transcript: Transcript) -> list[Span]:
    """Add a span for each run that crashed, since a span is written only when it ends.

    A call, a step or a model's span with a missing parent shows such a crash. An agent's span does
    not, as its parent may be in another service's file.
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
            attributes.classify(run, transcript.policy)
            for span in spans:
                span.parent = run
            roots.append(run)
    return sorted((root for root in roots if root.parent is None), key=_by_start)


def _attach_stray_requests(roots: list[Span], spans: list[Span]) -> list[Span]:
    """Give a request that lost the trace's context to the one call that was running at the time."""
    strays = {
        root
        for root in roots
        if root.role == "request" or (root.tool and frameworks.MCP_METHOD in root.attributes)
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
    heads = {root: list(_conversations(root, transcript)) for root in roots}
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
        for head, name, is_separable in heads[root]:
            if is_separable and head.parent and name != own and not is_generated(name):
                head.parent.children.remove(head)
                head.parent = None
                yield Tree(head, name, is_anonymous=False)


def _conversations(root: Span, transcript: Transcript) -> Iterator[tuple[Span, str, bool]]:
    """The outermost spans that name a conversation, its id, and whether each may be split off.

    A sub-agent or a candidate may not: it can have an id of its own, and still work for its caller.
    """
    policy = transcript.policy
    waiting = [(root, True)]
    while waiting:
        span, is_separable = waiting.pop()
        is_separable = is_separable and not (
            policy.speculation and policy.fan_out(span.tool or span.name)
        )
        if name := attributes.session_id(span):
            yield span, name, is_separable
        elif span.children:
            children = sorted(span.children, key=_by_start)
            waiting += ((child, is_separable and not span.tool) for child in reversed(children))
