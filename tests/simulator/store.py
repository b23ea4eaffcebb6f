"""Shared files that know who wrote each part of them, and who saw it."""

from dataclasses import dataclass, field

from tests.simulator.branches import Branch


@dataclass(eq=False)
class Revision:
    """A file's content: its own edit on top of every edit in `base`."""

    resource: str
    version: str
    writer: Branch | None = None  # None for what was there before the run
    base: "Revision | None" = field(default=None, repr=False)
    replaced: "Revision | None" = field(default=None, repr=False)

    @property
    def edits(self):
        return [*self.base.edits, self] if self.base else []


class Store:
    def __init__(self, resources, new_id):
        self.revisions = [Revision(resource, new_id("v")) for resource in resources]
        self.files = {revision.resource: revision for revision in self.revisions}
        self.seen = []  # (reader, revision)
        self._new_id = new_id

    def read(self, reader, revision):
        self.seen.append((reader, revision))

    def write(self, writer, base):
        resource = base.resource
        revision = Revision(resource, self._new_id("v"), writer, base, self.files[resource])
        self.revisions.append(revision)
        self.files[resource] = revision
        return revision

    def restore(self, revision):
        self.files[revision.resource] = revision
