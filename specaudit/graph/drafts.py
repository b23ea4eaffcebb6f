"""Tells a judge's reading of the candidates' drafts from a read that relies on one of them.

A draft is a resource that only one candidate of a unit wrote. Whoever forked the unit is its judge
if it reads the drafts of several candidates before they are decided. It has to, in order to choose.
"""

from collections import defaultdict

from specaudit.graph.lineage import Ancestry
from specaudit.graph.model import Branch, Graph, Resource, Step, Unit, Write


class Judging:
    """Ask for it with `graph.ask(Judging)`. It does not depend on who won."""

    def __init__(self, graph: Graph) -> None:
        self._ancestry = Ancestry()
        self._authors: dict[tuple[Resource, Branch], dict[Unit | None, Branch | None]] = {}
        judged: dict[tuple[Branch, Unit | None], set[Branch]] = defaultdict(set)
        for read in graph.reads:
            if read.source is not None and (author := self._author(read, read.source)):
                judged[read.branch, author.unit].add(author)
        self._judges = {judge for judge, authors in judged.items() if len(authors) > 1}

    def excuses(self, read: Step, write: Write) -> bool:
        """Whether a judge saw this write in order to choose."""
        author = self._author(read, write) if self._judges else None
        return author is not None and (read.branch, author.unit) in self._judges

    def _author(self, read: Step, write: Write) -> Branch | None:
        """The undecided candidate, forked by the reader, whose draft this write is."""
        reader = read.branch
        if write.branch is reader:
            return None
        candidate = self._ancestry.child_toward(reader, write.branch)
        if candidate is None or candidate.decided_at < read.position:
            return None
        if not (candidate.fork and candidate.fork.speculative):
            return None
        return self._sole_writers(write.resource, reader)[candidate.unit]

    def _sole_writers(self, resource: Resource, judge: Branch) -> dict[Unit | None, Branch | None]:
        """For each unit that the judge forked, the candidate that wrote there; None if several."""
        if (resource, judge) not in self._authors:
            writers = self._authors[resource, judge] = {}
            for write in resource.writes:
                candidate = self._ancestry.child_toward(judge, write.branch)
                if candidate and writers.setdefault(candidate.unit, candidate) is not candidate:
                    writers[candidate.unit] = None
        return self._authors[resource, judge]
