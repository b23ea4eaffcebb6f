"""Decodes, at the speed of C, the lines that are spelled as a journal's earlier lines were.

`decoding.decode` takes every spelling and checks every field's name, but it is slow. A dialect
takes only what it has been taught by lines that `decode` accepted. So each new field is checked
once, however late it comes, and a writer's habits (`"type": "READ"`, numbers as names, fields of
its own) cost little.
"""

import operator
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Annotated, Any, NamedTuple

import msgspec

from specaudit.journal.decoding import parse_number, parse_time, parse_word
from specaudit.journal.events import EVENT_TYPES, FORMAT_VERSION, Event, Header
from specaudit.journal.spelling import other_spellings

_MOST_CHANGES = 100  # a journal whose fields never settle is left to `decode`
_NAME_LISTS = ("branches", "winners", "reach", "ignore_args")


class _Habits(NamedTuple):
    """How a journal writes the lines of one type."""

    tag: str
    own_fields: frozenset[str] = frozenset()
    converted: frozenset[str] = frozenset()  # fields whose values need converting


_USUAL_HABITS = {tag: _Habits(tag) for tag in EVENT_TYPES}
_USUAL_DIALECT = frozenset(_USUAL_HABITS.values())


class Dialect:
    """What one journal's lines have shown of their writer's habits."""

    def __init__(self) -> None:
        self._habits = dict(_USUAL_HABITS)
        self._changes = 0
        self.decode = _decoder(_USUAL_DIALECT)

    def learn(self, fields: Mapping[str, Any], event: Event) -> None:
        """Take lines like this one from now on."""
        old = self._habits.get(fields["type"])
        converted = {
            name
            for name in fields.keys() & event.__struct_fields__
            if _needs_converting(name, fields[name], getattr(event, name))
        }
        tag, own_fields, known = old or _Habits(fields["type"])
        new = _Habits(tag, own_fields.union(own_fields_of(fields, event)), known | converted)
        if new != old and self._changes < _MOST_CHANGES:
            self._changes += 1
            self._habits[tag] = new
            with suppress(ValueError):  # msgspec cannot spell every name, such as one with a quote
                self.decode = _decoder(frozenset(self._habits.values()))


def own_fields_of(fields: Mapping[str, Any], event: Event) -> set[str]:
    """The names on a line that are its writer's, and not the format's."""
    return fields.keys() - {"type", *event.__struct_encode_fields__}


def _needs_converting(name: str, written: object, decoded: object) -> bool:
    if name == "ts":
        return isinstance(written, str) and not _is_plain_time(written)
    is_name = type(written) is int and isinstance(decoded, str)
    return is_name or (name in ("outcome", *_NAME_LISTS) and decoded not in (None, written))


def _is_plain_time(text: str) -> bool:
    return text[10:11] == "T" and "," not in text and " " not in text


def _conversion(name: str) -> tuple[Any, Callable[[Any], Any]]:
    """The type that a field may be written as, and what makes it the event's."""
    if name == "ts":
        return str | float, lambda ts: parse_time(ts) if isinstance(ts, str) else ts
    if name == "outcome":
        return str, lambda word: parse_word(name, word)
    if name in _NAME_LISTS:
        return list[str | int], lambda names: list(map(str, names))
    return str | int, str


@lru_cache(maxsize=256)
def _decoder(dialect: frozenset[_Habits]) -> Callable[[list[str]], list[Event]]:
    """What decodes lines of this dialect, and raises `ValueError` if any is not."""
    has_own_fields = any(habits.own_fields for habits in dialect)
    kinds = {_variant(habits, not has_own_fields): _kind(habits) for habits in dialect}
    decode = msgspec.json.Decoder(reduce(operator.or_, kinds), float_hook=parse_number).decode
    # An event has no room for a writer's own fields, so their names take a pass of their own.
    names = reduce(operator.or_, map(_name_checker, dialect)) if has_own_fields else None
    check_names = msgspec.json.Decoder(names).decode

    def decode_lines(lines: list[str]) -> list[Event]:
        if has_own_fields:
            list(map(check_names, lines))
        events = list(map(decode, lines))
        for event in events:
            event.__class__ = kinds[type(event)]  # a variant differs only in how it is decoded
        return events

    return decode_lines


def _kind(habits: _Habits) -> type[Event]:
    return EVENT_TYPES[habits.tag.strip().lower()]


@lru_cache(maxsize=256)
def _variant(habits: _Habits, is_strict: bool) -> Any:
    """A subclass of the event's type that decodes lines with these habits."""
    kind = _kind(habits)
    fields: list[Any] = []
    conversions = []
    for field in msgspec.structs.fields(kind) if habits.converted else ():
        if field.name in habits.converted:
            written, convert = _conversion(field.name)
            conversions.append((field.name, convert))
            optional = (field.name, written | None, field.default)
            fields.append((field.name, written) if field.required else optional)
    if kind is Header:  # one of a later format must get a closer look
        fields.append(("version", Annotated[int, msgspec.Meta(ge=1, le=FORMAT_VERSION)]))

    def convert_fields(event: Event) -> None:
        for name, convert in conversions:
            if (value := getattr(event, name)) is not None:
                setattr(event, name, convert(value))

    return msgspec.defstruct(
        kind.__name__,
        fields,
        bases=(kind,),
        namespace={"__post_init__": convert_fields} if conversions else {},
        tag=habits.tag,
        kw_only=True,
        forbid_unknown_fields=is_strict,
    )


@lru_cache(maxsize=256)
def _name_checker(habits: _Habits) -> type[msgspec.Struct]:
    """Takes a line only if its names are known, and none stands in for a field that it lacks."""
    kind = _kind(habits)
    names = (*kind.__struct_encode_fields__, *habits.own_fields)
    slots = {name: f"field{index}" for index, name in enumerate(names)}
    pairs = [(slots[name], slots[meant]) for name, meant in other_spellings(kind, names)]
    looked_at = {slot for pair in pairs for slot in pair}

    def check_pairs(line: object) -> None:
        for other, meant in pairs:
            if getattr(line, meant) is None and getattr(line, other) is not None:
                raise ValueError

    return msgspec.defstruct(
        kind.__name__,
        [(slot, Any if slot in looked_at else msgspec.Raw, None) for slot in slots.values()],
        namespace={"__post_init__": check_pairs} if pairs else {},
        rename={slot: name for name, slot in slots.items()},
        tag=habits.tag,
        forbid_unknown_fields=True,
        gc=False,
    )
