"""Tells a judge's reading of the candidates' drafts from a read that leans on one of them."""

from collections import defaultdict

from specaudit.adapters.common.transcript import Branch, Unit


class Judging:
    """Whoever forked a fan-out is its judge if, before the merge, it reads several rivals' drafts.

    A draft is a resource that only one candidate wrote. Reads are known by their position.
    """

    def __init__(self) -> None:
        self._authors: dict[str, tuple[Unit, str | None]] = {}  # None: it had several
        self._reads: defaultdict[Unit, dict[int, str]] = defaultdict(dict)

    def wrote(self, actor: Branch | None, resource: str) -> None:
        """Note a write."""
        earlier = self._authors.pop(resource, None)
        if actor is not None and actor.unit.parent is not None:
            is_shared = (
                earlier is not None and earlier[0] is actor.unit and earlier[1] != actor.name
            )
            self._authors[resource] = actor.unit, None if is_shared else actor.name

    def read(self, actor: Branch | None, resource: str, position: int) -> None:
        """Note a read."""
        unit, author = self._authors.get(resource, (None, None))
        if actor and author and unit and unit.parent and unit.parent.unit is actor.unit:
            self._reads[unit][position] = author

    def decided(self, unit: Unit) -> list[int]:
        """The reads that were made in order to choose."""
        reads = self._reads.pop(unit, {})
        return list(reads) if len(set(reads.values())) > 1 else []
