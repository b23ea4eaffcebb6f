"""Who would have to be derived again if a unit were merged now, by the auditor's own rules."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from msgspec.structs import replace

from specaudit.graph import Graph, GraphBuilder
from specaudit.graph.describe import who
from specaudit.graph.model import Branch, Read
from specaudit.graph.taint import work_done
from specaudit.guard.errors import Tainted
from specaudit.guard.lineage import ancestry, outermost
from specaudit.guard.registry import NO_POLICY
from specaudit.guard.scope import Contest, Scope
from specaudit.journal import events
from specaudit.plan import owed
from specaudit.rules import RULES
from specaudit.text import clip


class Cause(NamedTuple):
    reason: str
    clash: bool = False  # two winners overwrite each other, which a second run may only repeat


def diverging(contest: Contest, winners: list[str], known: dict[str, Cause]) -> dict[str, Cause]:
    """The winners that cannot stay, beside the `known` ones, in the order to run them again."""
    if not any(isinstance(event, events.Write) for _, event in contest.lines):
        return known
    trial = GraphBuilder(NO_POLICY)
    for position, event in contest.lines:
        trial.add(position, _within(contest, event))
    position += 1
    trial.add(position, events.Merge(unit=contest.name, winners=winners))
    causes: dict[str, Cause] = {}
    found = known | _causes(trial.close(), causes)
    # Running a branch again takes back all its writes, and others may have read the early ones.
    while found:
        causes |= found
        for name in found:
            position += 1
            trial.add(position, events.Rollback(unit=contest.name, branch=name, restored={}))
        found = _causes(trial.close(), causes)
    return {name: causes[name] for name in _writers_first(trial.graph, contest, causes)}


def with_work(scope: Scope, contest: Contest, causes: dict[str, Cause]) -> list[Tainted]:
    """Each branch with what running it again would cost, its nested units included."""
    graph = scope.builder.graph
    heads = {contest.branches[name] for name in causes}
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


def _within(contest: Contest, event: events.Event) -> events.Event:
    """The line as if the unit were all there is. A read names its source, so none is restored."""
    if isinstance(event, events.Fork) and event.unit == contest.name:
        return replace(event, parent=None, parent_unit=None, reach=None)
    return replace(event, restored={}) if isinstance(event, events.Rollback) else event


def _causes(graph: Graph, earlier: dict[str, Cause]) -> dict[str, Cause]:
    found: dict[str, Cause] = {}
    for branch, cause in _faults(graph, earlier):
        found.setdefault(outermost(branch).name, cause)
    return found


def _faults(graph: Graph, earlier: dict[str, Cause]) -> Iterator[tuple[Branch, Cause]]:
    for read, via in owed(graph).rederive:
        assert isinstance(read, Read)
        assert read.source is not None
        writer = read.source.branch
        redone = via is not None or (outermost(writer).name in earlier and outermost(writer).won)
        fate = "must itself be re-derived" if redone else "is not being kept"
        name = who(writer, read.branch)
        yield read.branch, Cause(f"it read {clip(read.resource.name)} from {name}, which {fate}")
    for breach in RULES["lost-update"].check(graph):
        yield breach.step.branch, Cause(breach.message, clash=True)


def _writers_first(graph: Graph, contest: Contest, causes: dict[str, Cause]) -> list[str]:
    sources: dict[str, dict[str, None]] = {name: {} for name in causes}
    for read in graph.reads:
        if read.source is not None:
            reader, writer = outermost(read.branch).name, outermost(read.source.branch).name
            if reader != writer and reader in causes and writer in causes:
                sources[reader][writer] = None
    with suppress(CycleError):
        return list(TopologicalSorter(sources).static_order())
    return [name for name in contest.branches if name in causes]
