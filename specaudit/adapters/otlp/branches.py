"""Decides which branch a span's calls belong to.

By default that is the session's own. A candidate of a speculative fan-out, an agent that ran in
parallel with others, and a run that was thrown away each get a branch of their own.
"""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator

from msgspec import Struct

from specaudit.adapters.common.fan_outs import FanOut, FanOuts
from specaudit.adapters.common.transcript import Call, Cause, Decision, Start, Unit
from specaudit.adapters.otlp import attributes
from specaudit.adapters.otlp.frameworks import pattern
from specaudit.adapters.otlp.langgraph import Task
from specaudit.adapters.otlp.sessions import Session
from specaudit.adapters.otlp.spans import LATER, Span
from specaudit.adapters.otlp.trees import Forest, by_start
from specaudit.redact import comparable

_GUARDRAIL = Cause(
    "a guardrail threw the run away",
    "run the guardrail before the agent (run_in_parallel=False), or make the call after it passed",
)
_GAVE_UP = Cause("the workflow failed for good", "undo it before the workflow raises")
_REWOUND = Cause("on a timeline that a rewind left behind")
_REJECTED = Cause("a person had rejected the call")


class _Group(Struct):
    """Agents or nodes that ran side by side. Each is an actor, so one can undo another's write."""

    unfinished: int
    unit: Unit = LATER


class Branches:
    """Gives each span the branch that its calls are made by."""

    def __init__(self, forest: Forest) -> None:
        self._transcript = forest.transcript
        self._lost = _lost_work(forest)
        self._groups = _parallel_work(forest)
        self._fan_outs = FanOuts(forest.transcript)
        self._candidates: dict[Span, FanOut] = {}
        self._within: defaultdict[Span, dict[FanOut, None]] = defaultdict(dict)  # by their parent
        # For each graph, the latest fan-out that each `winner` template speaks of.
        self._awaiting: defaultdict[tuple[Session, str], dict[str, FanOut]] = defaultdict(dict)
        self._timelines = 0
        # Most traces have no branch but their sessions, and the walk then skips `start` and `end`.
        self.are_needed = bool(forest.transcript.policy.speculation or self._groups or self._lost)

    def start(self, span: Span, earlier_try: Task | None) -> None:
        """Set the actor of a span, if it is not that of its parent."""
        if earlier_try:
            span.actor = earlier_try.span.actor
            if earlier_try.span in self._candidates:
                self._candidates[span] = self._candidates[earlier_try.span]
            return
        if span.parent and span.task is span.own_task:
            self._enter_fan_out(span, span.parent)
        if group := self._groups.get(span):
            unit = group.unit = group.unit or self._transcript.side_by_side("parallel", span.actor)
            span.actor = unit.add_kept(f"{span.tool or span.name} {len(unit.winners or ()) + 1}")
            self._transcript.acts.append(Start(span.place(), span.actor))
        if (cause := self._lost.get(span)) and span not in self._candidates:
            lose = self._transcript.given_up if cause is _GAVE_UP else self._transcript.discarded
            name = f"the discarded run of {span.tool or span.run.name}"
            span.actor = lose(span.actor, name, cause)

    def end(self, span: Span, *, succeeded: bool) -> None:
        """Decide or join whatever ends with this span."""
        if self._candidates:
            self._decide_fan_outs(span, succeeded=succeeded)
        if (group := self._groups.get(span)) and group.unit:
            group.unfinished -= 1
            if not group.unfinished:
                self._transcript.acts.append(Decision(span.place(at_end=True), group.unit))

    def abandon(self, session: Session, calls: list[Call]) -> None:
        """Move the calls of steps that LangGraph rewound to a timeline that lost."""
        session.restarts += 1
        self._timelines += 1
        lost = self._transcript.discarded(session.branch, f"timeline {self._timelines}", _REWOUND)
        for call in calls:
            if call.actor is session.branch:
                call.actor = lost

    def conclude(self) -> None:
        """Decide every fan-out that can be decided."""
        self._fan_outs.conclude()

    def _enter_fan_out(self, span: Span, parent: Span) -> None:
        """Make a span a candidate if the policy says so, among its siblings or its step's tasks."""
        table, task = self._transcript.policy.fan_out(span.label), span.own_task
        if table is None or ((outer := self._candidates.get(parent)) and outer.table == table):
            return
        place, group = span.place(), (parent, task and task.step_number)
        fan_out = self._candidates[span] = self._fan_outs.get(table, group, span.actor, place)
        if task:
            self._awaiting[span.tree.session, task.graph][fan_out.entry.winner] = fan_out
        else:
            self._within[parent][fan_out] = None
        index = task.position if task and task.position is not None else len(fan_out.candidates)
        given = comparable(attributes.input_of(span))
        start = fan_out.add_candidate(place, span.label, index, given)
        self._transcript.acts.append(start)
        span.actor = start.branch

    def _decide_fan_outs(self, span: Span, *, succeeded: bool) -> None:
        """The winner is named by a later node's output, or by that of the candidates' parent."""
        place, session = span.place(at_end=True), span.tree.session
        if succeeded and span in self._candidates:
            self._candidates[span].completed(place, span.actor)
        undecided = list(self._within.pop(span, ()))
        for fan_out in undecided:
            fan_out.end = place
            if not succeeded:
                fan_out.offer(place, [])
        if task := span.own_task:  # its graph also awaits what its subgraph left undecided
            awaiting = self._awaiting[session, task.graph]
            inner = self._awaiting.get((session, task.namespace), {})
            awaiting.update({winner: one for winner, one in inner.items() if one.verdict is None})
            undecided += awaiting.values()
        if succeeded and undecided:
            output = comparable(attributes.output_of(span))
            for fan_out in undecided:
                fan_out.offer(place, fan_out.winners_in({"state": output, "result": output}))


def _parallel_work(forest: Forest) -> dict[Span, _Group]:
    """The group of each span that needs an actor of its own. It also surveys the fan-outs."""
    policy, groups = forest.transcript.policy, {}
    shares_state = any(entry.writes for entry in policy.effects.values())
    families = (span.children for span in forest.parents if len(span.children) > 1)
    for spans in (spans for siblings in families for spans in _side_by_side(siblings)):
        counts = Counter(span.label for span in spans)
        for name, span in {span.label: span for span in spans}.items():
            if counts[name] > 1 and name != "tools":
                forest.transcript.survey.saw_fan_out(name, attributes.input_of(span))
        workers = [span for span in spans if span.children]
        if shares_state and len(workers) > 1 and not any(map(policy.fan_out, counts)):
            groups.update(dict.fromkeys(workers, _Group(len(workers))))
    return groups


def _side_by_side(siblings: list[Span]) -> Iterator[list[Span]]:
    """The siblings that overlap in time, or are different tasks of one step."""
    group: list[Span] = []
    tasks: set[str] = set()
    end, step = 0, None
    for span in siblings:
        task = span.own_task
        if task and task.id in tasks:
            continue  # a retry has the actor of its first try
        if span.start >= end and not (task and task.step_number == step):
            if len(group) > 1:
                yield group
            group = []
        group.append(span)
        if span.end > end:
            end = span.end
        if task:
            step = task.step_number
            tasks.add(task.id)
    if len(group) > 1:
        yield group


def _lost_work(forest: Forest) -> dict[Span, Cause]:
    """The spans whose work was thrown away or given up, each with why."""
    lost = {tree.root: _REWOUND for tree in forest.trees if tree.was_rewound}
    for root in {(tree.session, tree.root.name): tree.root for tree in forest.trees}.values():
        if root.role == "workflow" and root.failure:  # and nothing took it up again
            lost[root] = _GAVE_UP
    rejected = set()
    for span in forest.troubled:
        if span.failure and span.run.is_agent and pattern("discarded").search(span.failure.text):
            lost.update(dict.fromkeys(_with_handoffs(span.run.span), _GUARDRAIL))
        for key in span.keys.approval:
            for event, is_approved in attributes.in_events(span, key):
                if is_approved is False:
                    rejected.add((span.trace, str(event.attributes.get("gen_ai.tool.call.id"))))
    for span in forest.spans if rejected else ():
        if (span.trace, span.call_id) in rejected:
            lost[span] = _REJECTED
    return lost


def _with_handoffs(agent: Span) -> Iterator[Span]:
    """An agent's span, and those of the agents that handed the run on to it."""
    yield agent
    siblings = agent.parent.children if agent.parent else [agent]
    for position in reversed(range(bisect_left(siblings, agent.start, key=by_start))):
        earlier = siblings[position]
        inner = (span for turn in earlier.children for span in (turn, *turn.children))
        if not any("handoff" in span.name for span in inner):
            return
        yield earlier
