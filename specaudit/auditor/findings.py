"""Findings as users get them: plain data, which outlives the graph and can cross processes."""

from msgspec import Struct

from specaudit.auditor.fingerprint import fingerprint_of
from specaudit.rules import Kind


class ProofLine(Struct, frozen=True, gc=False):
    """One line of a journal, and its part in a finding."""

    file: str
    line: int
    role: str
    position: int  # in its history, which may span files
    actor: str
    action: str  # the line's type
    detail: str
    at: str | None
    origin: str | None


class Rederive(Struct, frozen=True, gc=False):
    """A branch that must be run again, and its work since its fork. The trunk has no names."""

    unit: str | None
    branch: str | None
    lines: int
    seconds: float | None
    cost: float | None
    read_from: str | None  # the listed branch whose write it read, unless it made the aborted read
    resource: str | None  # and what it read
    file: str  # where it read that
    line: int
    after: int | None  # the index of the entry whose rollback takes that write away
    group: int | None  # equal for branches that read each other, and must be run together


class Finding(Struct, frozen=True, gc=False):
    """One breach of a rule."""

    rule: str
    family: str
    kind: Kind
    certain: bool
    message: str
    fix: str
    unit: str | None
    branch: str | None
    effect: str | None
    resource: str | None
    primary: ProofLine  # the line that it points to
    related: tuple[ProofLine, ...]
    rederive: tuple[Rederive, ...]
    rederive_complete: bool  # false where the list was cut short; `plan` gives all of it
    history: str  # the name of its history: the first of its files
    block: int  # equal for findings of one history that are told together, as those of one intent
    fault: str | None = None  # the injected fault that provoked it
    replay: str | None = None  # a command that runs the program under that fault alone

    @property
    def file(self) -> str:
        return self.primary.file

    @property
    def line(self) -> int:
        return self.primary.line

    @property
    def place(self) -> str:
        return f"{self.file}:{self.line}"

    @property
    def at(self) -> str | None:
        return self.primary.at

    @property
    def origin(self) -> str | None:
        return self.primary.origin

    @property
    def severity(self) -> int:
        """3 for certain harm, 2 for possible harm, and 1 and 0 for hazards."""
        return 2 * (self.kind == "harm") + self.certain

    @property
    def proof(self) -> list[ProofLine]:
        """Its own line and the related ones, in the order they happened."""
        return sorted((self.primary, *self.related), key=lambda line: line.position)

    def chain(self, branch: Rederive) -> list[Rederive]:
        """How the lost write reached one entry of `rederive`: each reader on the way, in order."""
        chain = [branch]
        while chain[-1].after is not None:
            chain.append(self.rederive[chain[-1].after])
        return chain[::-1]

    @property
    def fingerprint(self) -> str:
        """The kind of fault: the same in a fresh recording, and for each repeat of the fault."""
        return fingerprint_of(self).digest

    def __str__(self) -> str:
        return f"{self.place}: {self.kind}[{self.rule}]: {self.message}"
