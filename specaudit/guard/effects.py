"""Effects as the user declares them, the requests that they are given, and their registry."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

import msgspec

from specaudit.config import Policy
from specaudit.errors import did_you_mean
from specaudit.graph.declarations import Catalogue, Declaration
from specaudit.graph.describe import undo_fault
from specaudit.guard.errors import SpeculationInvariantError
from specaudit.guard.values import name_of, seconds_of
from specaudit.journal.events import EffectClass, Register

FORGOTTEN: Any = object()  # a result that the guard no longer has
DEFAULT_KEY_TTL = 24 * 3600.0  # as long as Stripe, and many after it, remember a key
_FOR_EVER = 1e18  # seconds, since JSON has no infinity


class ResultForgottenError(SpeculationInvariantError):
    """An undo asked for a result that the guard does not have."""


@dataclass(frozen=True)
class UndoTarget:
    """The call that an undo is for."""

    effect: str
    key: str
    _result: Any = field(repr=False)

    @property
    def result(self) -> Any:
        """What `send` returned. None if its outcome is unknown, which only a fenced undo meets."""
        if self._result is FORGOTTEN:
            raise ResultForgottenError(
                f"the result of {self.effect} did not outlive the process; have its send function "
                "return plain data, or name its classes in SpeculationGuard(classes=[...])"
            )
        return self._result


@dataclass(frozen=True)
class Request:
    """What an effect's `send` is called with. An undo gets the args of the call that it undoes."""

    effect: str
    intent: str
    key: str
    args: Any = field(repr=False)
    _undoes: UndoTarget | None = field(default=None, repr=False)

    @property
    def undoes(self) -> UndoTarget:
        if self._undoes is None:
            raise AttributeError(f"{self.effect} was called directly, so it undoes nothing")
        return self._undoes


@dataclass(frozen=True)
class EffectSpec:
    """One kind of call to the outside: its class, and the function that makes it."""

    name: str
    effect_class: EffectClass | str
    send: Callable[[Request], Any]
    _: KW_ONLY
    compensator: "EffectSpec | str | None" = None
    failed_on: type[Exception] | tuple[type[Exception], ...] = ()
    receipt: Callable[[Any], object] | None = None
    key_ttl: float | None = None
    keyless: bool = False
    fenced: bool = False
    ignore_args: Sequence[str] = ()
    once_per: Literal["unit", "branch"] = "unit"

    def __post_init__(self) -> None:
        name = name_of(self.name, "an effect's name")
        if self.effect_class not in list(EffectClass):
            raise ValueError(f"the class of {name} must be one of {', '.join(EffectClass)}")
        if not _takes_one_argument(self.send):
            raise TypeError(f"the send of {name} must be a function of one argument, the request")
        if not isinstance(self.compensator, EffectSpec | str | None):
            raise TypeError(
                f"the compensator of {name} must be an effect of its own: "
                f"EffectSpec('undo_{name}', 'idempotent', function), or the name of one"
            )
        refusals = self.failed_on if isinstance(self.failed_on, tuple) else (self.failed_on,)
        if not all(isinstance(kind, type) and issubclass(kind, Exception) for kind in refusals):
            raise TypeError(f"failed_on of {name} must be an exception class, or a tuple of them")
        if self.key_ttl is not None:
            seconds_of(self.key_ttl, f"key_ttl of {name}")
        if self.once_per not in ("unit", "branch"):
            raise ValueError(
                f"once_per of {name} must be 'unit' or 'branch': the guard sees one scope at a "
                "time, so call what must happen once in all history from the trunk"
            )

    def line(self) -> Register:
        """The journal line that declares it."""
        undo = self.compensator
        ignored = [self.ignore_args] if isinstance(self.ignore_args, str) else self.ignore_args
        keyed = self.effect_class not in ("pure", "irreversible") and not self.keyless
        ttl = DEFAULT_KEY_TTL if self.key_ttl is None and keyed else self.key_ttl
        return Register(
            effect=name_of(self.name, "an effect's name"),
            effect_class=EffectClass(self.effect_class),
            compensator=undo.name if isinstance(undo, EffectSpec) else undo,
            keyless=bool(self.keyless) or None,
            key_ttl=None if ttl is None else min(float(ttl), _FOR_EVER),
            ignore_args=sorted(name_of(name, "an ignored arg") for name in ignored) or None,
            fenced=bool(self.fenced) or None,
            once_per=None if self.once_per == "unit" else self.once_per,
        )


def _takes_one_argument(function: Callable[..., Any]) -> bool:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        return False  # calling it would send nothing
    try:
        inspect.signature(function).bind(None)
    except TypeError:
        return False
    except ValueError:  # a builtin that does not say
        pass
    return True


NO_POLICY = Policy()


class Registry:
    """The effects that may be called now, and what the journal declared of each at any line."""

    def __init__(self) -> None:
        self._specs: dict[str, EffectSpec] = {}
        self.catalogue = Catalogue(NO_POLICY)
        self._written: dict[str, Register] = {}  # the journal's latest line for each
        self._history: dict[str, list[tuple[int, Declaration]]] = defaultdict(list)
        self.changed_at = 0  # the position of the latest declaration
        self.undeclared: dict[str, Register] = {}  # where the journal's latest is not this guard's

    def register(self, spec: EffectSpec) -> None:
        line, undo = spec.line(), spec.compensator
        if line.effect in self._specs and self._specs[line.effect].line() != line:
            raise SpeculationInvariantError(f"{spec.name} is already registered, in another way")
        undo_spec = self._specs.get(undo) if isinstance(undo, str) else undo
        _require_safe_undo(_declared(line, undo_spec.line() if undo_spec else None))
        if isinstance(undo, EffectSpec):
            self.register(undo)
        self.catalogue.register(line)
        self._specs[line.effect] = spec
        self._compare(line.effect)

    def remember(self, position: int, text: str) -> None:
        """Note the next `register` line of the journal."""
        line = msgspec.structs.replace(msgspec.json.decode(text, type=Register), ts=None)
        self._written[line.effect], self.changed_at = line, position
        for each in self._written.values():
            if line.effect in (each.effect, each.compensator):
                undo = self._written.get(each.compensator or "")
                self._history[each.effect].append((position, _declared(each, undo)))
        self._compare(line.effect)

    def as_of(self, name: str, position: int) -> Declaration:
        """An effect as the journal had it at a line. A call keeps what it was made under."""
        for start, declaration in reversed(self._history[name]):
            if start < position:
                return declaration
        return Declaration(name)

    def spec(self, name: str) -> EffectSpec:
        if name not in self._specs:
            hint = did_you_mean(name, self._specs) or "; call guard.register_effect first"
            raise SpeculationInvariantError(f"no effect named {name!r} is registered{hint}")
        return self._specs[name]

    def declaration(self, name: str) -> Declaration:
        """Every name that a caller gives for an effect comes through here."""
        if type(name) is not str or name not in self._specs:
            name = name_of(name, "an effect's name")
            self.spec(name)
        return self.catalogue[name]

    def safe_to_reach(self) -> list[str]:
        return [name for name in self._specs if self.catalogue[name].safe_to_reach]

    def reachable(self, name: str) -> str:
        """One entry of a fork's `reach`, checked."""
        if not self.declaration(name).safe_to_reach:
            raise SpeculationInvariantError(
                f"speculative branches must not reach {name}, which cannot be undone; leave "
                f"it out of reach, and let them queue it with branch.defer({name!r}, ...)"
            )
        return name

    def wanted(self, wish: str | tuple[str, str | int]) -> str | tuple[str, str]:
        """One entry of a fork's `wanted_by_all`, checked."""
        name = wish if isinstance(wish, str) else wish[0]
        declaration = self.declaration(name)
        if not declaration.idempotent or declaration.once_per == "branch":
            raise SpeculationInvariantError(
                f"{name} cannot be wanted_by_all: that takes an idempotent effect that is once "
                "per unit"
            )
        return name if isinstance(wish, str) else (name, name_of(wish[1], "an intent"))

    def _compare(self, name: str) -> None:
        self.undeclared.pop(name, None)
        if name in self._specs and (line := self._specs[name].line()) != self._written.get(name):
            self.undeclared[name] = line


def _declared(line: Register, undo: Register | None) -> Declaration:
    catalogue = Catalogue(NO_POLICY)
    for each in filter(None, (line, undo)):
        catalogue.register(each)
    return catalogue[line.effect]


def _require_safe_undo(effect: Declaration) -> None:
    if effect.undo and not (effect.compensable or effect.idempotent):
        raise SpeculationInvariantError(
            f"{effect.name} is {effect.effect_class}, so its compensator would never run; "
            "register it as compensable, or leave the compensator out"
        )
    if (effect.compensable or effect.undo) and not effect.safely_undone:
        raise SpeculationInvariantError(
            f"{effect.name} {undo_fault(effect.undo)}. An undo is retried after timeouts "
            "and crashes, so give it compensator=EffectSpec(name, 'idempotent', function); "
            "if there is no true undo, register it as deferred"
        )
