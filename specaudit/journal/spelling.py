"""Spots a field under another name, which would otherwise be ignored and turn into a pass."""

import re
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache

from specaudit.errors import BadLineError
from specaudit.journal.events import LENIENT_FIELDS, Event

# Beside these, a field's own name in another case, with other separators, or with `_id`, `_name`
# or a plural `s`, is another spelling of it.
_OTHER_NAMES = {
    "args": "arg arguments params parameters",
    "class": "effectclass",
    "compensator": "compensation compensatedby",
    "effect": "tool",
    "id": "effectid",
    "intent": "logicaleffect logicalid",
    "key": "idempotencykey idemkey dedupkey dedupekey",
    "key_ttl": "ttl keyttlseconds",
    "outcome": "status",
    "parent": "parentbranch",
    "reach": "reachable reachableeffects",
    "speculative": "isspeculative",
    "ts": "timestamp time",
    "unit": "mergeunit",
    "version": "etag",
}
# A fork's `branch` and a merge's are not looked at, so nothing is lost by their absence.
_UNUSED = {
    "journal": {"unit", "branch", "ts"},
    "register": {"unit", "branch", "ts"},
    "fork": {"branch"},
    "merge": {"branch"},
}


def check_spelling(kind: type[Event], fields: Mapping[str, object]) -> None:
    """Raise if `fields` has another spelling of a field that it lacks."""
    for name, meant in other_spellings(kind, tuple(fields)):
        if fields[name] is not None and fields.get(meant) is None:
            raise BadLineError(f"the field {name!r} should be named {meant!r}")


@lru_cache(maxsize=1024)
def other_spellings(kind: type[Event], names: tuple[str, ...]) -> list[tuple[str, str]]:
    """Each of these names that is plainly another spelling of a field, with that field."""
    spellings = _spellings(kind)
    return [
        (name, spellings[spelled])
        for name in names
        if name not in kind.__struct_encode_fields__ and (spelled := letters(name)) in spellings
    ]


@cache
def _spellings(kind: type[Event]) -> dict[str, str]:
    unused = _UNUSED.get(str(kind.__struct_config__.tag), set())
    unused = {*unused, LENIENT_FIELDS.get(kind, "")}
    names = [name for name in kind.__struct_encode_fields__ if name not in unused]
    stems = {
        stem: name
        for name in names
        for stem in (letters(name), *_OTHER_NAMES.get(name, "").split())
    }
    endings = ("id", "ids", "name", "names", "s", "")
    slipped = {slip: name for name in names for slip in slips(letters(name))}
    return slipped | {stem + end: name for end in endings for stem, name in stems.items()}


def slips(word: str) -> Iterator[str]:
    """The word with a letter dropped or two swapped, if it is too long to become another word."""
    for index in range(len(word)) if len(word) > 5 else ():
        yield word[:index] + word[index + 1 :]
        yield word[:index] + word[index : index + 2][::-1] + word[index + 2 :]


def letters(name: str) -> str:
    return re.sub(r"[\W_]", "", name).lower()
