"""What the policy says of one tool: which calls are the same act, and how a call ended."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from msgspec import structs

from specaudit.adapters.common.templates import Unreadable, UnresolvedError, look_up, paths
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass, Outcome
from specaudit.recorder.facts import How
from specaudit.redact import digest, is_secret, text

Args = dict[str, Any] | Unreadable

# A key is no part of what a call means: if it were, a fresh key would hide a duplicate.
KEY_NAME = re.compile(r"(?i)idempot|idem_?key|dedup")
_MAY_BE_KEY = re.compile(r"(?i)key$|token$|nonce|uuid|request_?id")
_SHOWN_LENGTH = 60
_DEFAULTS = EffectPolicy()
NO_RESULT = Unreadable("the record holds no result of this call")


@dataclass(frozen=True, slots=True)
class Ending:
    """How a call, or a try of a node, ended."""

    how: How
    result: Any = NO_RESULT
    errors: tuple[str, ...] = ()  # the exception's classes, its own first, and any HTTP status
    unsent: bool = False  # the record proves that nothing left


class Tool:
    """A tool, activity or node, and its entry in the policy."""

    def __init__(self, name: str, policy: Policy) -> None:
        entry = policy.effect(name) or _DEFAULTS
        self.name = name
        self.effect = entry.same_as or name
        if entry.same_as is not None:
            own = {k: v for k, v in structs.asdict(entry).items() if v != getattr(_DEFAULTS, k)}
            shared = structs.replace(policy.effect(self.effect) or _DEFAULTS, node=False)
            entry = structs.replace(shared, **{**own, "same_as": None})
        self.entry = entry
        self.is_pure = entry.effect_class is EffectClass.PURE
        self.is_effect = entry.effect_class is not None or not (entry.reads or entry.writes)
        self.matters = self.is_effect and not self.is_pure
        self._refusals = {str(name) for name in entry.failed_on}
        keys = {name for name in _arg_names(entry.key) if _MAY_BE_KEY.search(name)}
        self._ignored = {*(entry.ignore_args or ()), *keys}
        self._mentioned = {name.partition(".")[0] for name in entry.identity or ()}.union(
            *map(_arg_names, (entry.key, entry.reads, entry.writes, entry.version))
        )

    def name_args(self, args: Args) -> Args:
        """Gives the policy's names to arguments that were recorded by position."""
        if isinstance(args, Unreadable) or "0" not in args:
            return args
        names = self.entry.params
        if names is None and len(args) == len(self._mentioned) == 1:
            names = list(self._mentioned)
        named = {str(position): name for position, name in enumerate(names or ())}
        args = {named.get(position, position): value for position, value in args.items()}
        return {name: digest(value) if is_secret(name) else value for name, value in args.items()}

    def essence(self, args: Mapping[str, Any]) -> dict[str, Any]:
        """The arguments that say what is to be done."""
        return {
            name: value
            for name, value in args.items()
            if name not in self._ignored and not KEY_NAME.search(name)
        }

    def identity(self, args: Args) -> str:
        """A name that equal acts share. It shows only the values that the policy singles out."""
        if self.entry.identity is None:
            if isinstance(args, Unreadable):
                raise UnresolvedError(args)
            return f"args {digest(self.essence(args)).removeprefix('sha256:')[:12]}"
        values = [text(look_up(f"args.{name}", {"args": args})) for name in self.entry.identity]
        shown = [digest(v) if len(v) > _SHOWN_LENGTH or ", " in v else v for v in values]
        return ", ".join(shown) or self.effect

    def outcome(self, ending: Ending | None) -> Outcome:
        """What can be said of the effect. Only the record or the policy makes a failure certain."""
        if ending is None:
            return "unknown"
        if ending.how == "returned":
            return "ok"
        if ending.how == "interrupted" and self.entry.interrupts is not None:
            return "failed" if self.entry.interrupts == "before" else "ok"
        return "failed" if ending.unsent or any(map(self._refuses, ending.errors)) else "unknown"

    def _refuses(self, error: str) -> bool:
        if error.isdecimal():
            return error in self._refusals or f"{error[0]}xx" in self._refusals
        # `httpx.ConnectError` and `ConnectError` name one class, whichever side spells it out.
        name = error.rpartition(".")[2]
        return any(
            refusal.rpartition(".")[2] == name
            and ("." not in refusal or "." not in error or _package(refusal) == _package(error))
            for refusal in self._refusals
        )


def by_position(values: list[Any]) -> dict[str, Any]:
    """Arguments that a record lists without names. A lone object's fields are its arguments."""
    if len(values) == 1 and isinstance(values[0], dict):
        return values[0]
    return {str(position): value for position, value in enumerate(values)}


def _arg_names(template: str | None) -> set[str]:
    return {path.split(".")[1] for path in paths(template) if path.startswith("args.")}


def _package(qualified: str) -> str:
    return qualified.partition(".")[0]
