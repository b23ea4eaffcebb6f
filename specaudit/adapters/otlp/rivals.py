"""The spans that the policy makes candidates, and the outputs that name their winners."""

from collections import defaultdict

from specaudit.adapters.common.fan_outs import FanOut
from specaudit.adapters.common.transcript import Place, Transcript
from specaudit.adapters.otlp import conventions
from specaudit.adapters.otlp.scopes import Context, Session
from specaudit.redact import plain


class Rivals:
    """Candidates are the children of one span or, in LangGraph, the tasks of one step."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._all: list[FanOut] = []
        self._ends: dict[FanOut, Place] = {}
        # For each graph, the latest round that each `winner` template speaks of.
        self._awaiting: defaultdict[tuple[Session, str], dict[str, FanOut]] = defaultdict(dict)

    def start(self, scope: Context, name: str, place: Place) -> None:
        """Make a span a candidate, if the policy says that it is one."""
        span, node, parent = scope.span, scope.node, scope.parent
        if parent is None:
            return
        parent.running[span.name] = parent.running.get(span.name, 0) + 1
        has_twin = bool(node.position) if node else parent.running[span.name] > 1
        if has_twin and name != "tools":
            self._transcript.survey.saw_fan_out(name, conventions.given(span))
        table = self._transcript.policy.fan_out(name)
        if table is None or (parent.fan_out and parent.fan_out.table == table):
            return
        key = (table, node.step if node else None)
        if key not in parent.fan_outs:
            parent.fan_outs[key] = FanOut(self._transcript, table, scope.actor, place)
            self._all.append(parent.fan_outs[key])
        fan_out = scope.fan_out = parent.fan_outs[key]
        if node is not None:
            self._awaiting[scope.session, node.graph][fan_out.entry.winner] = fan_out
        index = node.position if node and node.position is not None else len(fan_out.candidates)
        start = fan_out.add_candidate(place, name, index, plain(conventions.given(span)))
        self._transcript.acts.append(start)
        scope.actor = start.branch

    def end(self, scope: Context, place: Place, *, succeeded: bool) -> None:
        """A later node's output names the winner, or the output of the span around the rivals."""
        if scope.parent and scope.span.name in scope.parent.running:
            scope.parent.running[scope.span.name] -= 1
        if scope.fan_out is not None and succeeded:
            scope.fan_out.completed(place, scope.actor)
        own = [fan_out for (_, step), fan_out in scope.fan_outs.items() if step is None]
        self._ends.update(dict.fromkeys(own, place))
        awaiting = self._passed_on(scope, scope.node) if scope.node else {}
        if succeeded and (own or awaiting):
            output = plain(conventions.returned(scope.span))
            for fan_out in (*own, *awaiting.values()):
                fan_out.offer(place, fan_out.winners_in({"state": output, "result": output}))
        elif own:
            for fan_out in own:
                fan_out.offer(place, [])

    def conclude(self) -> None:
        """Decide every round that can be decided."""
        decisions = [fan_out.conclude(self._ends.get(fan_out)) for fan_out in self._all]
        self._transcript.acts += filter(None, decisions)

    def _passed_on(self, scope: Context, node: conventions.Node) -> dict[str, FanOut]:
        """The rounds that this task's graph awaits, with any that its subgraph left undecided."""
        awaiting = self._awaiting[scope.session, node.graph]
        inner = self._awaiting.get((scope.session, f"{node.graph}|{node.task}".lstrip("|")), {})
        awaiting.update({winner: one for winner, one in inner.items() if one.verdict is None})
        return awaiting
