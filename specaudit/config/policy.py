"""What no record says by itself: each effect's class, and which fan-outs are speculative."""

from fnmatch import fnmatchcase
from typing import Literal

from msgspec import Struct, field

from specaudit.journal.events import EffectClass, OncePer, Seconds


class EffectPolicy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """An `[effects.NAME]` table."""

    # As on a journal's `register` line.
    effect_class: EffectClass | None = field(name="class", default=None)
    compensator: str | None = None
    keyless: bool | None = None
    key_ttl: Seconds | None = None
    ignore_args: list[str] | None = None
    fenced: bool | None = None
    once_per: OncePer | None = None

    # How an adapter turns a framework's calls into journal lines.
    identity: list[str] | None = None
    failed_on: list[str] = []
    same_as: str | None = None
    interrupts: Literal["before", "after"] | None = None
    key: str | None = None
    receipt: str | None = None
    writes: str | None = None
    reads: str | None = None
    version: str | None = None


class SpeculationPolicy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """A `[speculation.NAME]` table."""

    winner: str
    branch: str | None = None


class Policy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """The catalogue of effects, and the speculative fan-outs."""

    effects: dict[str, EffectPolicy] = {}
    speculation: dict[str, SpeculationPolicy] = {}

    def effect(self, name: str) -> EffectPolicy | None:
        """The entry of that exact name, else the longest glob that matches, else None."""
        if name in self.effects:
            return self.effects[name]
        globs = [glob for glob in self.effects if fnmatchcase(name, glob)]
        return self.effects[max(globs, key=len)] if globs else None
