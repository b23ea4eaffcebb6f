"""What is known of each effect at a given line: `register` lines, under the configured policy."""

from typing import Any

import msgspec
from msgspec import Struct

from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass, OncePer, Register

_FIELDS = (
    "effect_class",
    "compensator",
    "keyless",
    "key_ttl",
    "ignore_args",
    "fenced",
    "once_per",
    "repeatable",
)
_encode_sorted = msgspec.json.Encoder(order="sorted").encode


class Declaration(Struct, eq=False):
    """An effect as it was declared when a line used it."""

    name: str
    effect_class: EffectClass | None = None  # None: nobody registered it
    compensator: str | None = None
    keyless: bool = False
    key_ttl: float | None = None
    ignore_args: list[str] | None = None
    fenced: bool = False
    once_per: OncePer = "unit"
    repeatable: bool = False
    identity: list[str] | None = None  # the args whose values a report may show

    # Derived, and stored because the pass asks for them on every attempt.
    pure: bool = False  # no rule looks at it
    irreversible: bool = True  # as an effect is that nobody classed
    idempotent: bool = False
    compensable: bool = False
    keyed: bool = False  # the service applies one key once
    needs_key: bool = False  # only a key makes it safe to speculate
    undo: "Declaration | None" = None  # the compensator's own declaration

    @property
    def is_known(self) -> bool:
        """Whether it has a class, and so has its compensator."""
        return self.effect_class is not None and (self.undo is None or self.undo.is_known)

    @property
    def safely_undone(self) -> bool:
        """Whether it has an undo that may be repeated."""
        return self.undo is not None and self.undo.idempotent

    @property
    def safe_to_reach(self) -> bool:
        """Whether a speculative branch may be able to call it."""
        if self.pure:
            return True
        if self.compensable:
            return self.safely_undone
        return not self.irreversible

    def canonical(self, args: Any) -> bytes:
        """Args in a form that is equal wherever they count as equal."""
        if self.ignore_args and isinstance(args, dict):
            args = {name: value for name, value in args.items() if name not in self.ignore_args}
        return _encode_sorted(args)


class Catalogue(dict[str, Declaration]):
    """Maps any effect name to its declaration as of now."""

    def __init__(self, policy: Policy, *, is_slice: bool = False) -> None:
        self._is_slice = is_slice
        self._policy = policy
        self._registered: dict[str, dict[str, Any]] = {}
        self._compensated_by: dict[str, set[str]] = {}

    def register(self, line: Register) -> None:
        fields = _given(line)
        if self._registered.get(line.effect) != fields:
            self._registered[line.effect] = fields
            for name in (line.effect, *self._compensated_by.pop(line.effect, ())):
                self.pop(name, None)

    def reach(self, names: list[str] | None) -> tuple[Declaration, ...] | None:
        return None if names is None else tuple([self[name] for name in names])

    def __missing__(self, name: str) -> Declaration:
        declaration = self[name] = self._declare(name)
        if declaration.compensator is not None:
            declaration.undo = self._declare(declaration.compensator)
            self._compensated_by.setdefault(declaration.compensator, set()).add(name)
        if self._is_slice and not declaration.is_known:
            declaration.pure = True  # its `register` line may lie before the slice
        return declaration

    def _declare(self, name: str) -> Declaration:
        fields = self._registered.get(name, {})
        if (entry := self._policy.effect(name)) is not None:
            # An entry with a class stands alone. One without amends what the journal says.
            amended = {} if entry.effect_class else fields
            fields = amended | _given(entry) | {"identity": entry.identity}
        declaration = Declaration(name, **fields)
        effect_class = declaration.effect_class
        declaration.pure = effect_class is EffectClass.PURE
        declaration.irreversible = effect_class in (None, EffectClass.IRREVERSIBLE)
        declaration.idempotent = effect_class is EffectClass.IDEMPOTENT
        declaration.compensable = effect_class is EffectClass.COMPENSABLE
        declaration.keyless = declaration.keyless and not declaration.irreversible
        declaration.keyed = not (declaration.irreversible or declaration.keyless)
        declaration.needs_key = declaration.keyed and (
            declaration.idempotent or declaration.compensable
        )
        return declaration


def _given(source: Register | EffectPolicy) -> dict[str, Any]:
    return {name: value for name in _FIELDS if (value := getattr(source, name)) is not None}
