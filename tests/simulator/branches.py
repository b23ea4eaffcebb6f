"""Branches, and what each of them wanted."""

from dataclasses import dataclass, field


@dataclass(eq=False, repr=False)
class Branch:
    """The trunk has no unit, name or parent."""

    unit: str | None = None
    name: str | None = None
    parent: "Branch | None" = None
    scope: str | None = None
    speculative: bool = False
    files_at_fork: dict = field(default_factory=dict)
    won: bool = False
    discarded: bool = False  # the engine believes that its writes are gone
    children: list = field(default_factory=list)
    wanted: list = field(default_factory=list)  # calls that must happen once if it survives
    queue: list = field(default_factory=list)
    sent: list = field(default_factory=list)
    drafts: dict = field(default_factory=dict)  # by resource, the base of an edit not yet written

    def __repr__(self):
        return f"{self.unit}:{self.name}" if self.parent else "trunk"

    @property
    def who(self):
        """The fields that name it on a journal line."""
        return {"unit": self.unit, "branch": self.name}

    @property
    def lineage(self):
        return [self, *self.parent.lineage] if self.parent else []

    @property
    def family(self):
        return [self, *(member for child in self.children for member in child.family)]

    @property
    def survives(self):
        return all(branch.won or not branch.speculative for branch in self.lineage)

    def can_rely_on(self, writer):
        """Whether the writer cannot be discarded unless this branch is too."""
        return all(
            branch.won or not branch.speculative or branch in self.lineage
            for branch in writer.lineage
        )
