"""Fills a policy's templates, such as `kv/{args.key}`, from what a record says."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from specaudit.config.policy import PLACEHOLDER
from specaudit.redact import as_text


class UnresolvedError(LookupError):
    """The record does not hold what the policy asks of it."""


class Unreadable(str):
    """Stands for a value that the record lacks or hides. Its text says why, and what to do."""


@lru_cache(maxsize=1024)
def paths(template: str | None) -> tuple[str, ...]:
    """The dotted paths that a template mentions."""
    return tuple(path.strip() for path in PLACEHOLDER.findall(template or ""))


def fill(template: str, known: Mapping[str, Any]) -> Any:
    """The value itself for a lone placeholder, and else text."""
    if lone := PLACEHOLDER.fullmatch(template):
        return look_up(lone[1], known)
    return PLACEHOLDER.sub(lambda found: as_text(look_up(found[1], known)), template)


def look_up(path: str, known: Mapping[str, Any]) -> Any:
    """The value at a dotted path. A number picks from a list."""
    value: Any = known
    steps = path.strip().split(".")
    for depth, step in enumerate(steps):
        if isinstance(value, Mapping) and step in value:
            value = value[step]
        elif isinstance(value, list) and _is_index(step, len(value)):
            value = value[int(step)]
        else:
            holder = ".".join(steps[:depth]) or "the record"
            names = ", ".join(list(value)[:12]) if isinstance(value, Mapping) else ""
            raise UnresolvedError(f"{holder} has no {step!r} (it has {names or 'no named parts'})")
        if isinstance(value, Unreadable):
            raise UnresolvedError(value)
    return value


def _is_index(step: str, length: int) -> bool:
    return step.removeprefix("-").isdecimal() and -length <= int(step) < length
