"""Runs the rules over a graph, and writes each breach out as a finding."""

from collections.abc import Callable, Iterable

from specaudit.auditor.findings import Finding, ProofLine, Rederive
from specaudit.graph.describe import ACTIONS, describe
from specaudit.graph.model import Call, Fork, Graph, Listing, Merge, Read, Step, Undo, Write
from specaudit.graph.taint import Tainted, Work
from specaudit.rules import Breach, Rule
from specaudit.text import clip

Locate = Callable[[int], tuple[str, int]]
_CAUSE_LENGTH = 400


class Judge:
    """Writes the findings of one history."""

    def __init__(
        self, graph: Graph, history: str, locate: Locate, *, show_args: bool = False
    ) -> None:
        self._graph = graph
        self._history = history
        self._locate = locate
        self._show_args = show_args
        self._causes: dict[object, int] = {}
        self._details: dict[Step, str] = {}

    def findings(self, rules: Iterable[Rule]) -> list[Finding]:
        """What these rules find in a closed graph, in the order of the journal."""
        found = [self.finding(rule, breach) for rule in rules for breach in rule.check(self._graph)]
        found.sort(key=lambda finding: finding.primary.position)
        return found

    def finding(self, rule: Rule, breach: Breach) -> Finding:
        step = breach.step
        call = step.attempt if isinstance(step, Undo) else step if isinstance(step, Call) else None
        unit = step.unit if isinstance(step, (Call, Fork, Merge)) else step.branch.unit
        if unit is None and call is not None:
            unit = call.unit
        cause = breach.group or (step if call is None else call.intent)
        related = {other: role for other, role in breach.related if other and other is not step}
        message, fix = breach.message, breach.fix
        if (stated := self._graph.causes.get(step)) is not None:
            message = f"{message}; {clip(stated.why, _CAUSE_LENGTH)}" if stated.why else message
            fix = f"{clip(stated.remedy, _CAUSE_LENGTH)}; or {fix}" if stated.remedy else fix
        return Finding(
            rule=rule.name,
            family=rule.family,
            kind=breach.kind or rule.kind,
            certain=breach.certain,
            message=message,
            fix=fix,
            unit=unit.name if unit else None,
            branch=step.branch.name if step.branch.unit else None,
            effect=breach.effect if call is None else call.declaration.name,
            resource=_resource(step),
            primary=self.proof_line(step, breach.role),
            related=tuple([self.proof_line(other, role) for other, role in related.items()]),
            rederive=tuple([rederive(*each) for each in breach.rederive or ()]),
            rederive_complete=breach.rederive_complete,
            history=self._history,
            cause=self._causes.setdefault(cause, len(self._causes)),
        )

    def proof_line(self, step: Step, role: str) -> ProofLine:
        detail = self._details.get(step)
        if detail is None:
            detail = self._details[step] = describe(step, show_args=self._show_args)
        file, line = self._locate(step.position)
        _, at, origin, _ = step.metadata
        actor, action = clip(step.branch.name), ACTIONS[type(step)]
        return ProofLine(file, line, role, step.position, actor, action, detail, at, origin)


def rederive(tainted: Tainted, work: Work) -> Rederive:
    branch, via = tainted.read.branch, tainted.via
    return Rederive(
        unit=branch.unit.name if branch.unit else None,
        branch=branch.name if branch.unit else None,
        lines=work.lines,
        seconds=work.seconds,
        cost=work.cost and (int(work.cost) if work.cost.is_integer() else round(work.cost, 9)),
        read_from=via.branch.name if via else None,
        resource=via.resource.name if via else None,
    )


def _resource(step: Step) -> str | None:
    if isinstance(step, (Write, Read)):
        return step.resource.name
    return step.name if isinstance(step, Listing) else None
