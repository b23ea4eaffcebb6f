"""What a history still owes, as its decisions stand."""

from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from specaudit.graph.effects import flushed_for_losers, taken_from_keepers, unsent, was_cancelled
from specaudit.graph.model import Application, Deferral, Graph, Resource, Write
from specaudit.graph.state import RightfulState, aborted_reads, leaked_writes, lost_writes
from specaudit.graph.taint import Taint, Tainted


class Restore(NamedTuple):
    resource: Resource
    write: Write | None  # the kept write that belongs there; None for what was there before any
    version: str | None


class Plan(Struct):
    settle: list[Application]
    compensate: list[Application]  # newest first
    cannot_undo: list[Application]
    redo: list[Application]
    flush: list[Deferral]
    restore: list[Restore]
    rederive: list[Tainted]


def owed(graph: Graph) -> Plan:
    """The repairs that a closed graph calls for. An undecided branch counts as kept."""
    unwanted = sorted(set(_unwanted(graph)), key=lambda a: a.first.position, reverse=True)
    bad_reads = [aborted.read for aborted in aborted_reads(graph)]
    return Plan(
        settle=[a for a in graph.applications if not a.confirmed and not _fenced_off(a)],
        compensate=[a for a in unwanted if a.first.declaration.safely_undone],
        cannot_undo=[a for a in unwanted if not a.first.declaration.safely_undone],
        redo=list(
            {a.first.intent: a for a, _, _ in taken_from_keepers(graph) if a.undone_by}.values()
        ),
        flush=list({d.intent: d for d in reversed([*unsent(graph)])}.values())[::-1],
        restore=list(_restores(graph)),
        rederive=Taint(graph).spread(bad_reads)[0] if bad_reads else [],
    )


def _fenced_off(application: Application) -> bool:
    """Whether it is gone for good, so that its outcome no longer matters."""
    return any(undo.fenced and undo.undoes(application) for undo in application.undos or ())


def _unwanted(graph: Graph) -> Iterator[Application]:
    """Standing applications that no kept branch wants, or that are one too many."""
    misflushed = {application for application, _ in flushed_for_losers(graph)}
    for intent in graph.intents:
        wanted = None
        for application in intent.applications or ():
            if application.undone_by is not None:
                continue
            if (
                application.keeper is None
                or application in misflushed
                or (application.undos and was_cancelled(application, even_in_vain=True))
            ):
                yield application
            elif wanted is None:
                wanted = application
            elif _worth(application) > _worth(wanted):
                yield wanted
                wanted = application
            else:
                yield application


def _worth(application: Application) -> tuple[bool, bool]:
    """Of duplicates, the one to keep is a survivor's, and is known to have happened."""
    keeper = application.keeper
    return keeper is not None and keeper.branch.survivor, application.confirmed


def _restores(graph: Graph) -> Iterator[Restore]:
    rightful = RightfulState()
    wrong = [write.resource for write in leaked_writes(graph)]
    wrong += [w.resource for w, _ in lost_writes(graph) if w is rightful.write(w.resource)]
    for resource in dict.fromkeys(wrong):
        yield Restore(resource, rightful.write(resource), rightful.version(resource))
