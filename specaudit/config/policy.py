"""What no record says by itself: each effect's class, and which fan-outs are speculative."""

import re
from functools import cached_property
from typing import Literal

from msgspec import Struct, field

from specaudit.config.globs import GlobIndex
from specaudit.journal.events import EffectClass, OncePer, Seconds

PLACEHOLDER = re.compile(r"\{([^{}]+)\}")
FIRST_COMPLETED = "first-completed"
ALL_COMPLETED = "completed"


class LedgerPolicy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """An `[effects.NAME.ledger]` table: the columns of the service's own export."""

    receipt: str | None = None
    key: str | None = None
    time: str | list[str] | None = None  # several, where the date and the time of day are apart
    status: str | None = None
    args: list[str] | dict[str, str] = []  # each with its column, if that is named otherwise
    where: dict[str, str | list[str]] = {}  # what this effect's rows hold, among others' rows
    applied: list[str] = []  # statuses, beside the usual words
    not_applied: list[str] = []
    day_first: bool | None = None  # for a date such as 01/02/2027

    def __post_init__(self) -> None:
        if not (self.receipt or self.key or self.args):
            raise ValueError("name the column of the receipt, of the key, or of args to match on")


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
    repeatable: bool | None = None

    # How an adapter turns a framework's calls into journal lines.
    identity: list[str] | None = None
    params: list[str] | None = None
    node: bool = False
    failed_on: list[str | int | bool] = []
    status: str | None = None
    ok_on: list[str | int | bool] = []
    same_as: str | None = None
    interrupts: Literal["before", "after"] | None = None
    key: str | None = None
    receipt: str | None = None
    writes: str | None = None
    reads: str | None = None
    version: str | None = None

    # Where a trace has the call, if no convention says so.
    span: str | None = None
    args_from: str | list[str] | None = None
    result_from: str | None = None

    ledger: LedgerPolicy | None = None

    def __post_init__(self) -> None:
        for name in ("key", "receipt", "status", "writes", "reads", "version"):
            _check_template(name, getattr(self, name))
        for name in ("key", "receipt"):
            if (template := getattr(self, name)) is not None and "{" not in template:
                example = "{args.key}" if name == "key" else "{result.id}"
                raise ValueError(f'{name} would be the same for every call; write "{example}"')
        if self.status is not None and "{result" not in self.status:
            raise ValueError('status must read the result; write "{result.status}"')
        if self.version is not None and self.writes is None and self.reads is None:
            raise ValueError("version needs writes or reads")
        if self.same_as is not None and self.effect_class is not None:
            raise ValueError(f"same_as takes the class of {self.same_as!r}; leave class out")


class SpeculationPolicy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True):
    """A `[speculation.NAME]` table."""

    winner: str
    branch: str | None = None
    among: list[str] | None = None

    def __post_init__(self) -> None:
        _check_template("winner", self.winner)
        _check_template("branch", self.branch)
        if "{" not in self.winner and self.winner not in (FIRST_COMPLETED, ALL_COMPLETED):
            raise ValueError(
                f'winner is {self.winner!r}; use "{FIRST_COMPLETED}", "{ALL_COMPLETED}" '
                'or a template such as "{state.winner}"'
            )


class Policy(Struct, forbid_unknown_fields=True, frozen=True, kw_only=True, dict=True):
    """The catalogue of effects, and the speculative fan-outs."""

    effects: dict[str, EffectPolicy] = {}
    speculation: dict[str, SpeculationPolicy] = {}

    def __post_init__(self) -> None:
        for name, entry in self.effects.items():
            target = None if entry.same_as is None else self.effect(entry.same_as)
            if entry.same_as is not None and (target is None or target.same_as is not None):
                raise ValueError(
                    f"[effects.{name}]: same_as names {entry.same_as!r}, which needs an "
                    "[effects] table of its own, with no same_as"
                )

    def effect(self, name: str) -> EffectPolicy | None:
        """The entry of that exact name, else the longest glob that matches, else None."""
        if name in self.effects:
            return self.effects[name]
        globs = self._effect_globs.matching(name)
        return self.effects[max(globs, key=len)] if globs else None

    def fan_out(self, member: str) -> str | None:
        """The name of the `[speculation]` table that makes this node or type a candidate."""
        if member in self.speculation:
            return member
        return next(iter(self._member_globs.matching(member)), None)

    def effect_of_span(self, span: str) -> str | None:
        """The name of the `[effects]` table whose `span` matches this span's name."""
        return next(iter(self._span_globs.matching(span)), None)

    @cached_property
    def names_spans(self) -> bool:
        """Whether any table has a `span`."""
        return any(entry.span for entry in self.effects.values())

    @cached_property
    def _span_globs(self) -> GlobIndex[str]:
        return GlobIndex((entry.span, name) for name, entry in self.effects.items() if entry.span)

    @cached_property
    def _effect_globs(self) -> GlobIndex[str]:
        return GlobIndex((glob, glob) for glob in self.effects)

    @cached_property
    def _member_globs(self) -> GlobIndex[str]:
        tables = self.speculation.items()
        return GlobIndex((glob, name) for name, entry in tables for glob in entry.among or [name])


def _check_template(name: str, template: str | None) -> None:
    if template is not None and {"{", "}"} & set(PLACEHOLDER.sub("", template)):
        raise ValueError(f"{name} has a brace with no partner, or with nothing inside")
