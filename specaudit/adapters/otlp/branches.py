"""Decides which branch a span's calls belong to.

By default that is the session's own. A candidate of a speculative fan-out, an agent that ran in
parallel with others, and a run that was thrown away each get a branch of their own.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator
from operator import attrgetter

from specaudit.adapters.common.fan_outs import FanOut, FanOuts
from specaudit.adapters.common.transcript import Call, Cause, Decision, Place, Start, Unit
from specaudit.adapters.otlp import attributes, frameworks
from specaudit.adapters.otlp.contexts import Context, Session
from specaudit.adapters.otlp.langgraph import Node
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import Forest
from specaudit.redact import comparable

_GUARDRAIL = Cause(
    "a guardrail threw the run away",
    "run the guardrail before the agent (run_in_parallel=False), or make the call after it passed",
)
_GAVE_UP = Cause("the workflow failed for good", "undo it before the workflow raises")
_REWOUND = Cause("on a timeline that a rewind left behind")
_REJECTED = Cause("a person had rejected the call")


class Actors:
    """Gives each span the branch that its calls are made by."""

    def __init__(self, forest: Forest) -> None:
        self._transcript = forest.transcript
        self._candidates = _Candidates(forest)
        self._parallel = _Parallel(forest)
        self._lost = _lost_work(forest)
        self._timelines = 0
        speculation = forest.transcript.policy.speculation
        # Most traces have no branch but their sessions, and the walk then skips `start` and `end`.
        self.has_branches = bool(speculation or self._parallel.groups or self._lost)

    def start(self, context: Context, place: Place) -> None:
        """Set the actor of a span, if it is not that of its parent."""
        span = context.span
        if context.node or not context.task:
            self._candidates.start(context, place)
        self._parallel.start(context, place)
        if (cause := self._lost.get(span)) and not context.fan_out:
            lose = self._transcript.given_up if cause is _GAVE_UP else self._transcript.discarded
            name = f"the discarded run of {span.tool or context.run.name}"
            context.actor = lose(context.actor, name, cause)

    def end(self, context: Context, place: Place, *, succeeded: bool) -> None:
        """Decide or join whatever ends with this span."""
        self._candidates.end(context, place, succeeded=succeeded)
        self._parallel.end(context, place)

    def abandon(self, session: Session, calls: list[Call]) -> None:
        """Move the calls of steps that LangGraph rewound to a timeline that lost."""
        session.restarts += 1
        self._timelines += 1
        timeline = self._transcript.discarded(
            session.branch, f"timeline {self._timelines}", _REWOUND
        )
        for call in calls:
            if call.actor is session.branch:
                call.actor = timeline

    def conclude(self) -> None:
        """Decide every fan-out that can be decided."""
        self._candidates.fan_outs.conclude()


class _Candidates:
    """The spans that the policy makes candidates: the children of one span, or a step's tasks."""

    def __init__(self, forest: Forest) -> None:
        self._transcript = forest.transcript
        self.fan_outs = FanOuts(forest.transcript)
        self._within: defaultdict[Context, dict[FanOut, None]] = defaultdict(dict)
        # For each graph, the latest fan-out that each `winner` template speaks of.
        self._awaiting: defaultdict[tuple[Session, str], dict[str, FanOut]] = defaultdict(dict)

    def start(self, context: Context, place: Place) -> None:
        """Make a span a candidate, if the policy says that it is one."""
        span, node, parent = context.span, context.node, context.parent
        name = node.name if node else span.tool or span.name
        table = self._transcript.policy.fan_out(name)
        if table is None or parent is None or (parent.fan_out and parent.fan_out.table == table):
            return
        group = parent, node.step if node else None
        fan_out = context.fan_out = self.fan_outs.get(table, group, context.actor, place)
        if node is None:
            self._within[parent][fan_out] = None
        else:
            self._awaiting[context.session, node.graph][fan_out.entry.winner] = fan_out
        index = node.position if node and node.position is not None else len(fan_out.candidates)
        start = fan_out.add_candidate(place, name, index, comparable(attributes.input_of(span)))
        self._transcript.acts.append(start)
        context.actor = start.branch

    def end(self, context: Context, place: Place, *, succeeded: bool) -> None:
        """The winner is named by a later node's output, or by that of the candidates' parent."""
        if context.fan_out is not None and succeeded:
            context.fan_out.completed(place, context.actor)
        own = self._within.pop(context, {})
        for fan_out in own:
            fan_out.end = place
            if not succeeded:
                fan_out.offer(place, [])
        awaiting = self._passed_on(context, context.node) if context.node else {}
        if succeeded and (own or awaiting):
            output = comparable(attributes.output_of(context.span))
            for fan_out in (*own, *awaiting.values()):
                fan_out.offer(place, fan_out.winners_in({"state": output, "result": output}))

    def _passed_on(self, context: Context, node: Node) -> dict[str, FanOut]:
        """The fan-outs that this task's graph awaits, with any that its subgraph left undecided."""
        awaiting = self._awaiting[context.session, node.graph]
        inner = self._awaiting.get((context.session, node.namespace), {})
        awaiting.update({winner: one for winner, one in inner.items() if one.verdict is None})
        return awaiting


class _Parallel:
    """Agents and nodes that ran side by side. Each is an actor, so one can undo another's write."""

    def __init__(self, forest: Forest) -> None:
        self._transcript = forest.transcript
        self.groups: dict[Span, list[Span]] = {}
        self._units: dict[Span, Unit] = {}  # by a group's first span
        self._ended: Counter[Span] = Counter()
        policy = forest.transcript.policy
        shares_state = any(entry.writes for entry in policy.effects.values())
        siblings = (span.children for span in forest.runs if len(span.children) > 1)
        for group in (group for spans in siblings for group in _groups(spans, forest)):
            names = {
                span: forest.nodes[span].name if span in forest.nodes else span.tool or span.name
                for span in group
            }
            counts = Counter(names.values())
            for name, span in {name: span for span, name in names.items()}.items():
                if counts[name] > 1 and name != "tools":
                    self._transcript.survey.saw_fan_out(name, attributes.input_of(span))
            workers = [span for span in group if span.children]
            if shares_state and len(workers) > 1 and not any(map(policy.fan_out, counts)):
                self.groups.update(dict.fromkeys(workers, workers))

    def start(self, context: Context, place: Place) -> None:
        """Give a span a branch of its own, if others ran beside it."""
        if group := self.groups.get(context.span):
            if group[0] not in self._units:
                self._units[group[0]] = self._transcript.side_by_side("parallel", context.actor)
            unit, span = self._units[group[0]], context.span
            context.actor = unit.add_kept(f"{span.tool or span.name} {len(unit.winners or ()) + 1}")
            self._transcript.acts.append(Start(place, context.actor))

    def end(self, context: Context, place: Place) -> None:
        """Join a group at the end of its last span."""
        if (group := self.groups.get(context.span)) and group[0] in self._units:
            self._ended[group[0]] += 1
            if self._ended[group[0]] == len(group):
                self._transcript.acts.append(Decision(place, self._units[group[0]]))


def _groups(siblings: list[Span], forest: Forest) -> Iterator[list[Span]]:
    """The siblings that overlap in time, or are different tasks of one step."""
    group: list[Span] = []
    tasks: set[str] = set()
    end, step = 0, None
    for span in siblings:
        node = forest.nodes.get(span)
        if node and node.task in tasks:
            continue  # a retry has the actor of its first try
        if span.start >= end and not (node and node.step == step):
            if len(group) > 1:
                yield group
            group = []
        group.append(span)
        end = max(end, span.end)
        if node:
            step = node.step
            tasks.add(node.task)
    if len(group) > 1:
        yield group


def _lost_work(forest: Forest) -> dict[Span, Cause]:
    """The spans whose work was thrown away or given up, each with why."""
    trees = forest.trees.values()
    lost = {tree.root: _REWOUND for tree in trees if tree.was_rewound}
    for root in {tree.session: tree.root for tree in trees}.values():
        if root.role == "workflow" and root.failure:  # and nothing took it up again
            lost[root] = _GAVE_UP
    rejected = set()
    for span, run in forest.runs.items():
        if span.failure and run.is_agent and attributes.matches("discarded", span.failure.text):
            lost.update(dict.fromkeys(_with_handoffs(run.span), _GUARDRAIL))
        for event in span.events:
            if event.attributes.get(frameworks.PYDANTIC_APPROVED) is False:
                rejected.add((span.trace, str(event.attributes.get("gen_ai.tool.call.id"))))
    for tree in trees if rejected else ():
        calls = (call for call in tree.calls if (call.trace, attributes.call_id(call)) in rejected)
        lost.update(dict.fromkeys(calls, _REJECTED))
    return lost


def _with_handoffs(agent: Span) -> Iterator[Span]:
    """An agent's span, and those of the agents that handed the run on to it."""
    yield agent
    siblings = agent.parent.children if agent.parent else [agent]
    for position in reversed(range(bisect_left(siblings, agent.start, key=attrgetter("start")))):
        earlier = siblings[position]
        inner = (span for turn in earlier.children for span in (turn, *turn.children))
        if not any("handoff" in span.name for span in inner):
            return
        yield earlier
