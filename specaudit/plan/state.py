"""Which resources must be put back, and to what."""

from collections.abc import Container, Iterator
from typing import NamedTuple

from specaudit.graph.model import Branch, Graph, Resource, Write, same
from specaudit.graph.state import leaked_writes, lost_writes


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
