"""Which of a unit's would-be winners must be derived again, by the auditor's graph and rules."""

from collections import defaultdict
from typing import NamedTuple

from msgspec.structs import replace

from specaudit.graph import Graph, GraphBuilder
from specaudit.graph.dependencies import Dependencies, ReaderIndex, work_done
from specaudit.graph.describe import who
from specaudit.graph.model import Read, Write
from specaudit.graph.state import aborted_reads
from specaudit.guard.effects import NO_POLICY
from specaudit.guard.errors import Tainted
from specaudit.guard.scope import OpenUnit, ancestry, outermost, signature
from specaudit.journal import events
from specaudit.rules import RULES
from specaudit.text import clip, series

Lines = list[tuple[int, events.Event]]


class Cause(NamedTuple):
    reason: str
    clash: bool = False  # two winners overwrite each other, which a second run may only repeat


def diverging(unit: OpenUnit, winners: list[str]) -> dict[str, Cause]:
    """The winners that cannot stay, in the order to run them again."""
    scope, overtaken = unit.scope, {}
    for name in winners if unit.outermost else ():
        if clashes := [*scope.worker.state.overtaken(unit.branches[name])]:
            reason = f"{series(clashes)} was also written from outside {clip(scope.name)}"
            overtaken[name] = Cause(reason)
    if not _branches_meet(unit.lines):
        return overtaken
    graph, causes = _trial(unit, winners, unit.lines), dict(overtaken)
    for breach in RULES["lost-update"].check(graph):
        causes.setdefault(outermost(breach.step.branch).name, Cause(breach.message, clash=True))
    aborted = {each.read.position for each in aborted_reads(graph)}
    if not (aborted or causes):
        return {}
    if len(graph.units) > 1:
        graph = _trial(unit, winners, _flattened(graph, unit.lines))
    bad_reads = [s for s in graph.steps if isinstance(s, Read) and s.position in aborted]
    branches = graph.units[unit.name].branches
    spread = Dependencies(ReaderIndex(graph), bad_reads, restarted=[branches[n] for n in causes])
    for dependency in spread.readers:
        read, direct = dependency.read, dependency.via is None
        assert isinstance(read, Read)
        assert read.source is not None
        fate = "is not being kept" if direct else "must itself be re-derived"
        source = f"{clip(read.resource.name)} from {who(read.source.branch, read.branch)}"
        if read.branch.name not in (overtaken if direct else causes):
            causes[read.branch.name] = Cause(f"it read {source}, which {fate}")
    return {name: causes[name] for name in sorted(causes, key=lambda n: spread.rank[branches[n]])}


def with_work(unit: OpenUnit, causes: dict[str, Cause]) -> list[Tainted]:
    """Each branch with what running it again would cost, its nested units included."""
    graph = unit.scope.builder.graph
    heads = {unit.branches[name] for name in causes}
    head_of = {
        branch: head
        for fork in graph.forks
        for branch in fork.branches
        for head in heads.intersection(ancestry(branch))
    }
    shares = defaultdict(list)
    for branch, work in work_done(graph, head_of).items():
        shares[head_of[branch].name].append(work)
    return [
        Tainted(
            name,
            cause.reason,
            lines=sum(work.lines for work in shares[name]),
            seconds=max((w.seconds for w in shares[name] if w.seconds is not None), default=None),
            cost=sum(work.cost or 0 for work in shares[name]) or None,
        )
        for name, cause in causes.items()
    ]


def _branches_meet(lines: Lines) -> bool:
    """Whether two branches used one resource. If none did, a trial merge could find nothing."""
    users: dict[str, object] = {}
    for _, line in lines:
        if isinstance(line, events.Read | events.Write):
            user = line.unit, line.branch
            if users.setdefault(line.resource, user) != user:
                return True
    return False


def _trial(unit: OpenUnit, winners: list[str], lines: Lines) -> Graph:
    """The graph of the unit, as if it were all there is and these winners had been merged."""
    trial = GraphBuilder(NO_POLICY)
    for position, line in lines:
        if isinstance(line, events.Fork) and line.unit == unit.name:
            line = replace(line, parent=None, parent_unit=None, reach=None)
        elif isinstance(line, events.Rollback):  # each read names its source, so none is needed
            line = replace(line, restored={})
        trial.add(position, line)
    trial.add(position + 1, events.Merge(unit=unit.name, winners=winners))
    return trial.close()


def _flattened(graph: Graph, lines: Lines) -> Lines:
    """A winner is run again whole, so what its nested winners read and wrote counts as its own."""
    kept = (step for step in graph.steps if isinstance(step, Read | Write) and not step.branch.lost)
    owners = {step.position: signature(outermost(step.branch)) for step in kept}
    return [(position, replace(line, **owners.get(position, {}))) for position, line in lines]
