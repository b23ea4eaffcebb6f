"""How the orchestrator reads, edits and restores shared files.

Done right, a branch edits in place only on top of work that it can rely on. Otherwise it keeps a
draft until it has won, and its reads get the last revision that it can rely on.
"""

from tests.simulator.bugs import Bug

# With one of these on, a rollback that lists nothing would claim more than the engine did.
_INEXACT_ROLLBACKS = {Bug.OVERWRITE_IN_DOUBT, Bug.PARTIAL_ROLLBACK, Bug.WORKSPACE_RESTORE}


class Workspace:
    def __init__(self, world):
        self._world = world
        self._bugs = world.bugs
        self._store = world.store
        self._lists_restored = world.chance(0.6) or bool(world.bugs & _INEXACT_ROLLBACKS)

    def read(self, branch, resource):
        revision = self._store.files[resource]
        if Bug.STALE_CACHE in self._bugs:
            revision = [r for r in self._store.revisions if r.resource == resource][-1]
        if Bug.DIRTY_READS not in self._bugs:
            revision = _snapshot(branch, revision)
        self._read(branch, revision)

    def list_folder(self, branch):
        revisions = self._store.files.values()
        if Bug.DIRTY_LISTINGS in self._bugs or all(_is_settled(branch, r) for r in revisions):
            for revision in revisions:
                self._store.read(branch, revision)
            self._world.log("read", **branch.who, resource=self._world.folder)

    def edit(self, branch, resource):
        current = self._store.files[resource]
        base = _snapshot(branch, current)
        self._read(branch, base)
        if base is current or Bug.OVERWRITE_IN_DOUBT in self._bugs:
            self._write(branch, base)
        else:
            branch.drafts[resource] = base

    def copy_back(self, branch):
        """Applies a survivor's drafts."""
        for base in list(branch.drafts.values()):
            while not _is_settled(branch, self._store.files[base.resource]):
                yield 5 + self._world.moment()
            if Bug.STALE_COPY_BACK in self._bugs:
                self._write(branch, base)
            else:
                self.edit(branch, base.resource)

    def roll_back(self, branch):
        undone = [member for member in branch.family if not member.discarded]
        for member in undone:
            member.discarded = True
        if Bug.SKIP_ROLLBACK in self._bugs:
            return
        writes = [revision for revision in self._store.revisions if revision.writer in undone]
        before = {revision.resource: revision.replaced for revision in reversed(writes)}
        if Bug.PARTIAL_ROLLBACK in self._bugs:
            before = {name: old for name, old in before.items() if self._world.chance(0.5)}
        restored = {
            name: None if old is branch.files_at_fork[name] else old.version
            for name, old in before.items()
        }
        if Bug.WORKSPACE_RESTORE in self._bugs:
            before, restored = branch.files_at_fork, {self._world.folder: None}
        for revision in before.values():
            self._store.restore(revision)
        self._world.log(
            "rollback", **branch.who, restored=restored if self._lists_restored else None
        )

    def _read(self, branch, revision):
        self._store.read(branch, revision)
        if revision.resource in branch.drafts:
            branch.drafts[revision.resource] = revision  # a draft builds on the last read
        # A read with no version claims to have seen what the file holds.
        unversioned = revision is self._store.files[revision.resource] and self._world.chance(0.2)
        version = None if unversioned else revision.version
        self._world.log("read", **branch.who, resource=revision.resource, version=version)

    def _write(self, branch, base):
        branch.drafts.pop(base.resource, None)
        revision = self._store.write(branch, base)
        self._world.log("write", **branch.who, resource=base.resource, version=revision.version)


def _is_settled(branch, revision):
    writer = revision.writer
    return writer is None or writer.discarded or branch.can_rely_on(writer)


def _snapshot(branch, revision):
    while not _is_settled(branch, revision):
        revision = revision.replaced
    return revision
