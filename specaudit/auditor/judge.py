"""Runs the rules over a graph, and writes each breach out as a finding."""

from collections.abc import Callable, Iterable
from functools import cached_property
from operator import attrgetter

from specaudit.auditor.findings import Finding, ProofLine, Rederive
from specaudit.graph.dependencies import Dependency, Work, dependencies, work_done
from specaudit.graph.describe import ACTIONS, describe, resource_of
from specaudit.graph.model import Branch, Graph, Step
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
        # Many findings lean on one line, such as the write that they all read.
        self._related_lines: dict[Step, ProofLine] = {}

    def findings(self, rules: Iterable[Rule]) -> list[Finding]:
        """What these rules find in a closed graph, in the order of the journal."""
        found = [
            self.finding(rule, breach) for rule in rules for breach in rule.breaches(self._graph)
        ]
        found.sort(key=attrgetter("primary.position"))
        return found

    def finding(self, rule: Rule, breach: Breach) -> Finding:
        step, message, fix = breach.step, breach.message, breach.fix
        branch, call = step.branch, step.call
        # A call, a fork and a merge name their own unit.
        unit = getattr(step, "unit", branch.unit) or (call.unit if call else None)
        subject = breach.group or (step if call is None else call.intent)
        if self._graph.causes and (cause := self._graph.causes.get(step)):
            message = f"{message}; {clip(cause.why, _CAUSE_LENGTH)}" if cause.why else message
            fix = f"{clip(cause.remedy, _CAUSE_LENGTH)}; or {fix}" if cause.remedy else fix
        # By position, since Python passes this many keywords through a dict.
        return Finding(
            rule.name,
            rule.family,
            breach.kind or rule.kind,
            breach.certain,
            message,
            fix,
            unit.name if unit else None,
            branch.name if branch.unit else None,
            breach.effect or (call.declaration.name if call else None),
            None if call else resource_of(step),
            self.proof_line(step, breach.role),
            self._related(breach),
            self.rederive(breach.rederive) if breach.rederive else (),
            breach.rederive_complete,
            self._history,
            self._blocks.setdefault(subject, len(self._blocks)),
        )

    def rederive(self, readers: list[Dependency]) -> tuple[Rederive, ...]:
        """Branches to run again as plain data, each with its work and the entry it depends on."""
        work, groups = self._reruns
        places: dict[Branch | None, int] = {}
        for index, reader in enumerate(readers):
            places[reader.read.branch] = index
        entries = []
        for reader in readers:
            branch, via = reader.read.branch, reader.via
            done = work[branch]
            cost = done.cost and (int(done.cost) if done.cost.is_integer() else round(done.cost, 9))
            file, line = self._locate(reader.read.position)
            entries.append(
                Rederive(
                    unit=branch.unit.name if branch.unit else None,
                    branch=branch.name if branch.unit else None,
                    lines=done.lines,
                    seconds=done.seconds,
                    cost=cost,
                    read_from=via.branch.name if via else None,
                    resource=via.resource.name if via else None,
                    file=file,
                    line=line,
                    after=places.get(reader.after),
                    group=groups.get(branch),
                )
            )
        return tuple(entries)

    def proof_line(self, step: Step, role: str) -> ProofLine:
        detail = describe(step, self._show_args)
        if step in self._graph.settled_by:
            detail += ", says the ledger"
        file, line = self._locate(step.position)
        actor, action, where = clip(step.branch.name), ACTIONS[type(step)], step.metadata
        return ProofLine(
            file, line, role, step.position, actor, action, detail, where.at, where.origin
        )

    def _related(self, breach: Breach) -> tuple[ProofLine, ...]:
        related = breach.related
        if settled_by := self._graph.settled_by:
            steps = (breach.step, *(step for step, _ in related))
            rows = [settled_by[step] for step in steps if step in settled_by]
            related = [*related, *((row, "the ledger has it") for row in rows)]
        lines = {}  # a step that has several roles is shown once, in the last
        for step, role in related:
            if step is not None and step is not breach.step:
                line = self._related_lines.get(step)
                if line is None or line.role != role:
                    line = self._related_lines[step] = self.proof_line(step, role)
                lines[step] = line
        return tuple(lines.values())

    @cached_property
    def _reruns(self) -> tuple[dict[Branch, Work], dict[Branch, int]]:
        spoiled = self._graph.ask(dependencies)
        return (work_done(self._graph, spoiled.reasons), spoiled.groups) if spoiled else ({}, {})
