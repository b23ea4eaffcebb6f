"""Journals in a line of text each, for tests that need many small ones.

`A write x v1; rollback A` is two events. A line is `[actor] type words… field=value…`, where the
actor is `branch` or `unit/branch`, and the words fill the type's usual fields in order.
"""

import json

_WORDS = {
    "register": ("effect", "class"),
    "fork": ("unit", "branches"),
    "merge": ("unit", "winners"),
    "rollback": ("branch",),
    "effect": ("effect", "intent"),
    "defer": ("effect", "intent"),
    "compensate": ("of",),
    "result": ("of", "outcome"),
    "write": ("resource", "version"),
    "read": ("resource", "version"),
    "note": (),
}


def journal(text):
    return [_event(part.split()) for part in text.replace("\n", ";").split(";") if part.strip()]


def _event(words):
    event = {}
    if words[0] not in _WORDS:
        *unit, event["branch"] = words.pop(0).split("/")
        event |= {"unit": unit[0]} if unit else {}
    kind, *rest = words
    event |= dict(zip(_WORDS[kind], (word for word in rest if "=" not in word), strict=False))
    event |= {name: _value(v) for name, v in (word.split("=", 1) for word in rest if "=" in word)}
    if kind in ("fork", "merge"):
        names = _WORDS[kind][1]
        event[names] = event[names].split(",") if names in event else []
    return {"type": kind} | event


def _value(text):
    try:
        return json.loads(text)
    except ValueError:
        return text
