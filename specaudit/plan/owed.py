"""What a history still owes, as its decisions stand."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from msgspec import Struct

from specaudit.graph.dependencies import Dependency, dependencies
from specaudit.graph.effects import attempts_of, taken_from_keepers, unsent, was_dropped
from specaudit.graph.model import (
    Application,
    Attempt,
    Branch,
    Deferral,
    Graph,
    Intent,
    Resource,
    Undo,
    Write,
    same,
)
from specaudit.graph.state import leaked_writes, lost_writes
from specaudit.plan.unwanted import Reason, Unwanted


class Restore(NamedTuple):
    resource: Resource
    write: Write | None  # the kept write that belongs there; None for what was there before any
    version: str | None


def restores(
    graph: Graph, discarded: dict[Branch, Branch]
) -> tuple[list[Restore], dict[Branch, list[Restore]]]:
    """What is wrong now, and what the rollback of each branch to re-derive must put back.

    Neither gives the write of a discarded branch for what belongs: that would bring the taint back.
    """
    now = {restore.resource: restore for restore in _wrong_now(graph, discarded)}
    by_rollback: dict[Branch, list[Restore]] = {}
    for resource in graph.resources.values() if discarded else ():
        held = resource.held
        if held is None or resource in now or not (held.branch.lost or held.branch in discarded):
            continue
        restore = _rightful(resource, discarded)
        if held.branch in discarded:
            by_rollback.setdefault(discarded[held.branch], []).append(restore)
        elif not same(held.version, restore.version):
            now[resource] = restore  # it agreed only with a write that is about to go
    return list(now.values()), by_rollback


def _wrong_now(graph: Graph, discarded: Container[Branch]) -> Iterator[Restore]:
    for write in leaked_writes(graph):
        yield _rightful(write.resource, discarded)
    wiped = dict.fromkeys(write for write, _ in lost_writes(graph))
    for resource in dict.fromkeys(write.resource for write in wiped):
        if (restore := _rightful(resource, discarded)).write in wiped:
            yield restore
        elif resource.held is not restore.write and resource.kept_writes()[-1] in wiped:
            yield restore  # the wiped write is about to go, and took another with it


def _rightful(resource: Resource, discarded: Container[Branch]) -> Restore:
    for write in reversed(resource.writes):
        if not write.branch.lost and write.branch not in discarded:
            return Restore(resource, write, write.version)
    return Restore(resource, None, resource.initial)


class Plan(Struct):
    settle: list[Application]
    compensate: list[Application]  # newest first
    cannot_undo: list[Application]
    redo: list[Application]
    flush: list[Deferral]
    restore: list[Restore]
    rederive: list[Dependency]

    groups: dict[Branch, int] = {}  # for those of `rederive` that read each other
    resend: list[Attempt] = []  # kept branches' calls that a used or fenced key kept out
    fences: dict[Attempt, Undo] = {}  # for those of `resend` that a tombstone kept out
    holders: dict[Application, Attempt] = {}  # the kept attempt behind each entry of `redo`
    maybe_undone: set[Application] = set()  # in `settle` for an undo, not for an attempt
    reasons: dict[Application, Reason] = {}  # for `compensate` and `cannot_undo`
    # Each branch that `rederive` rolls back, with the outermost of them that it lies under.
    discarded: dict[Branch, Branch] = {}
    taken_back: dict[Branch, list[Restore]] = {}  # by the rollback of each outermost one


def owed(graph: Graph) -> Plan:
    """The repairs that a closed graph calls for. An undecided branch counts as kept."""
    surplus = Unwanted(graph)
    reasons = unwanted(graph, surplus)
    newest_first = sorted(reasons, key=lambda a: a.first.position, reverse=True)
    taken = {a: holder for a, _, _ in taken_from_keepers(graph) if (holder := surplus.holder(a))}
    # An undo that is not known to have worked leaves as much in doubt as such an attempt.
    maybe_undone = {application for application in taken if application.undone_by is None}
    # So does a key that two deeds used, until it is known which of them got there first.
    in_doubt = maybe_undone.union(
        a.application
        for a in surplus.dropped
        if a.application and a.application.first.outcome != "ok"
    )
    redo = {
        holder.intent: a
        for a, holder in taken.items()
        if a.undone_by is not None and holder.intent.fulfilled is None
    }
    spoiled = graph.ask(dependencies)
    discarded = spoiled.discarded if spoiled else {}
    restore, taken_back = restores(graph, discarded)
    fences = dict(_fenced_out(graph))
    denied = [*surplus.dropped, *fences]
    resend = {a.intent: a for a in denied if not (a.branch.lost or a.intent in redo)}
    flush = {d.intent: d for d in reversed([*unsent(graph), *_sent_only_by_losers(graph)])}
    return Plan(
        settle=[
            a for a in graph.applications if a in in_doubt or not (a.confirmed or _fenced_off(a))
        ],
        compensate=[a for a in newest_first if a.first.declaration.safely_undone],
        cannot_undo=[a for a in newest_first if not a.first.declaration.safely_undone],
        redo=list(redo.values()),
        flush=sorted(flush.values(), key=lambda deferral: deferral.position),
        restore=restore,
        rederive=spoiled.readers if spoiled else [],
        groups=spoiled.groups if spoiled else {},
        resend=[a for intent, a in resend.items() if not (intent in flush or _is_met(intent))],
        fences=fences,
        holders=taken,
        maybe_undone=maybe_undone,
        reasons=reasons,
        discarded=discarded,
        taken_back=taken_back,
    )


def unwanted(graph: Graph, surplus: Unwanted) -> dict[Application, Reason]:
    """Standing applications that no kept branch wants, or that are one too many."""
    suspects = dict.fromkeys(
        application.first.intent
        for application in graph.applications
        if application.undone_by is None and surplus.is_suspect(application)
    )
    return {a: why for intent in suspects for a, why in surplus.among(intent.applications or ())}


def _fenced_off(application: Application) -> bool:
    """Whether it is gone for good, so that its outcome no longer matters."""
    return any(undo.fenced and undo.undoes(application) for undo in application.undos or ())


def _fenced_out(graph: Graph) -> Iterator[tuple[Attempt, Undo]]:
    """Survivors' calls that the service refused, and the loser's undo that had left a tombstone."""
    tombstones = {
        (undo.attempt.declaration.name, undo.attempt.key): undo
        for undo in reversed(graph.undos)
        if undo.attempt.branch.lost and undo.fenced and not undo.manual and undo.outcome != "failed"
    }
    for attempt in graph.attempts if tombstones else ():
        if attempt.outcome == "failed" and attempt.key is not None and attempt.branch.survivor:
            undo = tombstones.get((attempt.declaration.name, attempt.key))
            if undo is not None and undo.position < attempt.position:
                yield attempt, undo


def _is_met(intent: Intent) -> bool:
    """Whether a kept branch's call got through, whatever became of it afterwards."""
    made = (a for a in attempts_of(intent) if a.outcome != "failed" and not a.branch.lost)
    return not all(map(was_dropped, made))


def _sent_only_by_losers(graph: Graph) -> Iterator[Deferral]:
    """What survivors deferred, where all that was sent is a loser's, and is or will be undone."""
    queued = {d.intent: d for d in graph.deferrals if d.branch.survivor}
    for intent, deferral in queued.items():
        if _is_met(intent):
            continue
        # Not `intent.applications`: a keyless attempt may have joined another intent's.
        made = [a.application for a in attempts_of(intent) if a.application]
        if made and all(a.undone_by or a.first.declaration.safely_undone for a in made):
            yield deferral
