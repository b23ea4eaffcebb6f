"""Runs the rules over a graph, and writes each breach out as a finding."""

from collections.abc import Callable, Iterable
from functools import cached_property

from specaudit.auditor.findings import Finding, ProofLine, Rederive
from specaudit.graph.dependencies import (
    Dependency,
    Work,
    dependencies,
    work_done,
)
from specaudit.graph.describe import ACTIONS, describe
from specaudit.graph.model import Branch, Call, Fork, Graph, Listing, Merge, Read, Step, Undo, Write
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
        self._blocks: dict[object, int] = {}
        self._details: dict[Step, str] = {}

    def findings(self, rules: Iterable[Rule]) -> list[Finding]:
        """What these rules find in a closed graph, in the order of the journal."""
        found = [
            self.finding(rule, breach) for rule in rules for breach in rule.breaches(self._graph)
        ]
        found.sort(key=lambda finding: finding.primary.position)
        return found

    def finding(self, rule: Rule, breach: Breach) -> Finding:
        step = breach.step
        call = step.attempt if isinstance(step, Undo) else step if isinstance(step, Call) else None
        unit = step.unit if isinstance(step, (Call, Fork, Merge)) else step.branch.unit
        if unit is None and call is not None:
            unit = call.unit
        subject = breach.group or (step if call is None else call.intent)
        related = {other: role for other, role in breach.related if other and other is not step}
        if settled_by := self._graph.settled_by:
            rows = filter(None, map(settled_by.get, [step, *related]))
            related |= {row: "the ledger has it" for row in rows if row is not step}
        message, fix = breach.message, breach.fix
        if (cause := self._graph.causes.get(step)) is not None:
            message = f"{message}; {clip(cause.why, _CAUSE_LENGTH)}" if cause.why else message
            fix = f"{clip(cause.remedy, _CAUSE_LENGTH)}; or {fix}" if cause.remedy else fix
        return Finding(
            rule=rule.name,
            family=rule.family,
            kind=breach.kind or rule.kind,
            certain=breach.certain,
            message=message,
            fix=fix,
            unit=unit.name if unit else None,
            branch=step.branch.name if step.branch.unit else None,
            effect=breach.effect or (call.declaration.name if call else None),
            resource=_resource(step),
            primary=self.proof_line(step, breach.role),
            related=tuple([self.proof_line(other, role) for other, role in related.items()]),
            rederive=self.rederive(breach.rederive) if breach.rederive else (),
            rederive_complete=breach.rederive_complete,
            history=self._history,
            block=self._blocks.setdefault(subject, len(self._blocks)),
        )

    def rederive(self, readers: list[Dependency]) -> tuple[Rederive, ...]:
        """Branches to run again as plain data, each with its work and the entry it depends on."""
        work, groups = self._reruns
        places = {reader.read.branch: index for index, reader in enumerate(readers)}
        entries = []
        for read, via, after in readers:
            branch, done = read.branch, work[read.branch]
            cost = done.cost and (int(done.cost) if done.cost.is_integer() else round(done.cost, 9))
            entries.append(
                Rederive(
                    branch.unit.name if branch.unit else None,
                    branch.name if branch.unit else None,
                    done.lines,
                    done.seconds,
                    cost,
                    via.branch.name if via else None,
                    via.resource.name if via else None,
                    *self._locate(read.position),
                    after=places.get(after) if after else None,
                    group=groups.get(branch),
                )
            )
        return tuple(entries)

    @cached_property
    def _reruns(self) -> tuple[dict[Branch, Work], dict[Branch, int]]:
        spoiled = self._graph.ask(dependencies)
        return (work_done(self._graph, spoiled.reasons), spoiled.groups) if spoiled else ({}, {})

    def proof_line(self, step: Step, role: str) -> ProofLine:
        detail = self._details.get(step)
        if detail is None:
            detail = describe(step, show_args=self._show_args)
            if step in self._graph.settled_by:
                detail += ", says the ledger"
            self._details[step] = detail
        file, line = self._locate(step.position)
        _, at, origin, _ = step.metadata
        actor, action = clip(step.branch.name), ACTIONS[type(step)]
        return ProofLine(file, line, role, step.position, actor, action, detail, at, origin)


def _resource(step: Step) -> str | None:
    if isinstance(step, (Write, Read)):
        return step.resource.name
    return step.name if isinstance(step, Listing) else None
