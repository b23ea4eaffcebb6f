"""Everything that a configuration file can say."""

from datetime import date
from typing import Literal

from msgspec import Struct, field

from specaudit.config.policy import Policy

FailOn = Literal["hazard", "harm"]
Globs = str | list[str] | None


class Ignore(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """An `[[ignore]]` entry. It hides the findings that match all that it gives."""

    rule: Globs = None  # or a family
    effect: Globs = None
    resource: Globs = None
    unit: Globs = None
    reason: str
    expires: date | None = None  # its last day, in UTC

    def __post_init__(self) -> None:
        if not self.reason.strip():
            raise ValueError("the reason is blank; say why these findings are acceptable")
        if not all(globs and all(globs) for globs in self.globs.values()):
            raise ValueError("an empty name or list matches nothing")

    @property
    def globs(self) -> dict[str, list[str]]:
        """What it gives, by the name of the finding's field."""
        given = {name: getattr(self, name) for name in ("rule", "effect", "resource", "unit")}
        return {
            name: [globs] if isinstance(globs, str) else globs
            for name, globs in given.items()
            if globs is not None
        }

    def __str__(self) -> str:
        given = ", ".join(f"{name} {' or '.join(globs)}" for name, globs in self.globs.items())
        return f"{given} ({' '.join(self.reason.split())})"


class Config(Policy, frozen=True, kw_only=True):
    """The policy, which rules to run, and what fails the gate."""

    select: list[str] | None = None
    ignore: list[str | Ignore] = field(default_factory=list)
    any_winner: bool = False
    baseline: str | None = None
    fail_on: FailOn = "hazard"
    require_effects: list[str] = field(default_factory=list)
    require_fork: bool = False

    # For `provoke`.
    disposable: list[str] = field(default_factory=list)
    allow_reads: list[str] = field(default_factory=list)
    reset: str | None = None

    path: str | None = None  # where it was loaded from; not a key of the file

    @property
    def ignored_rules(self) -> list[str]:
        """The rules and families that are not run at all."""
        return [entry for entry in self.ignore if isinstance(entry, str)]

    @property
    def ignore_entries(self) -> list[Ignore]:
        return [entry for entry in self.ignore if isinstance(entry, Ignore)]
