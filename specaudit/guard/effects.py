"""Effects as the user declares them, and the requests that their functions are given."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal

from specaudit.guard.errors import SpeculationInvariantError
from specaudit.guard.values import name_of
from specaudit.journal.events import EffectClass, Register

FORGOTTEN: Any = object()  # a result that the guard no longer has


@dataclass(frozen=True)
class Sent:
    """The call that an undo is for."""

    effect: str
    key: str
    _result: Any = field(repr=False)

    @property
    def result(self) -> Any:
        """What `send` returned. None if its outcome is unknown, which only a fenced undo meets."""
        if self._result is FORGOTTEN:
            raise SpeculationInvariantError(
                f"the result of {self.effect} did not outlive the process; "
                "have its send function return something picklable"
            )
        return self._result


@dataclass(frozen=True)
class Request:
    """What an effect's `send` is called with. An undo gets the args of the call that it undoes."""

    effect: str
    intent: str
    key: str
    args: Any = field(repr=False)
    _undoes: Sent | None = field(default=None, repr=False)

    @property
    def undoes(self) -> Sent:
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
        if self.key_ttl is not None and not 0 <= self.key_ttl < float("inf"):
            raise ValueError(f"key_ttl of {name} must be a number of seconds")
        if self.once_per not in ("unit", "branch"):
            raise ValueError(
                f"once_per of {name} must be 'unit' or 'branch': the guard sees one scope at a "
                "time, so call what must happen once in all history from the trunk"
            )

    def line(self) -> Register:
        """The journal line that declares it."""
        undo = self.compensator
        ignored = [self.ignore_args] if isinstance(self.ignore_args, str) else self.ignore_args
        return Register(
            effect=name_of(self.name, "an effect's name"),
            effect_class=EffectClass(self.effect_class),
            compensator=undo.name if isinstance(undo, EffectSpec) else undo,
            keyless=bool(self.keyless) or None,
            key_ttl=None if self.key_ttl is None else float(self.key_ttl),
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
