"""Everything that a configuration file can say."""

from msgspec import field

from specaudit.config.policy import Policy


class Config(Policy, frozen=True, kw_only=True):
    """The policy, and which rules to run."""

    select: list[str] | None = None
    ignore: list[str] = field(default_factory=list)

    path: str | None = None  # where it was loaded from; not a key of the file
