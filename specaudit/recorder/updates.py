"""Whether an update only sets values, or builds on what it read.

An equal `PUT` changes nothing more, but the retry of "read the balance, add 10, and write it back"
is not equal.
"""

from collections.abc import Iterable

from specaudit.recorder import words
from specaudit.recorder.facts import Request
from specaudit.recorder.meaning import Exchange, effect_of, kind_of

METHODS = ("PUT", "PATCH")


def only_sets(request: Request) -> bool:
    """Whether it gives values to the fields of one thing, with no sign of adding to them.

    A `PATCH` to a collection may append, and so may JSON Patch and a body of raw bytes.
    """
    name, fields = effect_of(request), request.fields
    if any(words.says(field, words.ALTERING) for field in fields):
        return False
    if words.surely_sets_state(name):
        return True
    is_one_thing = name.endswith("/*") or words.names_a_state(name)
    is_by_name = bool(fields) and all(field and not field[0].isdecimal() for field in fields)
    return request.method == "PATCH" and is_one_thing and is_by_name


def after_a_read(exchanges: Iterable[Exchange]) -> set[Exchange]:
    """The updates that may be worked out from a fresh read of their own URL."""
    found, read = set[Exchange](), set[str | None]()
    for exchange in exchanges:
        request = exchange.request
        if request.method == "GET":
            if exchange.outcome == "ok":
                read.add(request.path)
        elif request.method in METHODS:
            if request.path in read and exchange.outcome != "failed":
                read.remove(request.path)
                found.add(exchange)
        elif read and kind_of(request) == "model":
            read.clear()  # a model words the same value anew each time
    return found


def sets_more(later: Request, earlier: Request, *, in_states: bool = True) -> bool:
    """Whether it gives one of the earlier request's fields another value, or lengthens a list.

    Leave states out where the later request may well mark a failure, as `status = "review"` does.
    """
    if later.masked == earlier.masked:
        return False
    return (
        not later.fields
        or any(  # a body with no fields is one value
            earlier.fields.get(name) != value
            for name, value in later.fields.items()
            if value[:1] != "@"  # a UUID or a time
            if name in earlier.fields or any(map(str.isdecimal, name.split(".")))
            if not words.says(name, words.STAMPING | words.COUNTING)
            if in_states or not words.says(name, words.PROGRESSING)
        )
    )
