"""Journals of awkward shapes: each makes a naive auditor quadratic, or misses its fast path."""

import json
from itertools import count, islice

HOLD = [
    {"type": "register", "effect": "hold", "class": "compensable", "compensator": "release"},
    {"type": "register", "effect": "release", "class": "idempotent"},
]


def _line(kind, unit=None, branch=None, **fields):
    return {"type": kind} | {
        name: value
        for name, value in {"unit": unit, "branch": branch, **fields}.items()
        if value is not None
    }


def _units(events, body, preamble=()):
    """Two-branch units that A wins, until there are about this many events."""
    yield from preamble
    for number in count():
        unit = f"order-{number}"
        lines = [_line("fork", unit, branches=["A", "B"]), *body(unit, number)]
        yield from (*lines, _line("merge", unit, winners=["A"]))
        events -= len(lines) + 1
        if events <= 0:
            return


def hot_resource(events):
    def body(unit, number):
        yield _line("write", unit, "B", resource="stock", version=f"b{number}")
        yield _line("rollback", unit, "B")
        yield _line("read", unit, "A", resource="stock", version=f"a{number - 1}")
        yield _line("write", unit, "A", resource="stock", version=f"a{number}")

    return _units(events, body)


def hot_key(events):
    """Every unit sends one intent under one key."""

    def body(unit, number):
        for branch in "AB":
            yield _line("effect", unit, branch, effect="hold", intent="12C", key="k", id=branch)

    return _units(events, body, [HOLD[0] | {"once_per": "history"}, HOLD[1]])


def hot_application(events):
    """One application is asked for, and undone, again and again."""
    yield from HOLD
    for _ in range(events // 2):
        yield _line("effect", effect="hold", intent="12C", key="k", id="e", outcome="unknown")
        yield _line("compensate", of="e", key="undo", outcome="unknown")


def listed_folder(events):
    def body(unit, number):
        yield _line("write", unit, "B", resource=f"board/draft-{number}")
        yield _line("rollback", unit, "B")
        yield _line("write", unit, "A", resource=f"board/task-{number}")
        yield _line("read", unit, "A", resource="board/")

    return _units(events, body)


def restored_folder(events):
    def body(unit, number):
        yield _line("write", unit, "B", resource=f"ws/draft-{number}")
        yield _line("rollback", unit, "B", restored={"ws/": None})
        yield _line("write", unit, "A", resource=f"ws/file-{number}")

    return _units(events, body)


def wide_fork(events):
    """A branch for every four events. All write to one folder, and each loser resets it."""
    names = [f"b{number}" for number in range(events // 4)]
    yield from (*HOLD, _line("fork", "u", branches=names))
    for name in names:
        yield _line("effect", "u", name, effect="hold", intent="12C", key="u:12C")
        yield _line("write", "u", name, resource=f"ws/{name}")
        yield _line("read", "u", name, resource="ws/")
    for name in names[1:]:
        yield _line("rollback", "u", name, restored={"ws/": None})
    yield _line("merge", "u", winners=names[:1])


def deep_nesting(events):
    """Each unit lies under the last, and the innermost is decided first."""
    depth = min(events // 10, 100_000)
    yield from HOLD
    for level in range(depth):
        unit, above = f"u{level}", f"u{level - 1}" if level else None
        yield _line("fork", unit, branches=["A", "B"], parent_unit=above, parent=above and "A")
        yield _line("effect", unit, "A", effect="hold", intent=unit, key=unit)
        yield _line("write", unit, "B", resource=f"draft/{unit}")
        yield _line("read", unit, "A", resource="plan")
        yield _line("write", unit, "A", resource="plan", version=unit)
    for level in reversed(range(depth)):
        unit = f"u{level}"
        yield _line("write", "u0", "A", resource="log", version=f"top-{level}")
        yield _line("write", unit, "A", resource="log", version=unit)
        yield _line("rollback", unit, "B")
        yield _line("merge", unit, winners=["A"])
        yield _line("effect", unit, "A", effect="hold", intent=unit, key=unit)


def spreading_taint(events):
    """Every kept branch reads a loser's write, and the write of the one before it."""
    names = [f"b{number}" for number in range(events // 3)]
    yield _line("fork", "u", branches=["loser", *names], speculative=False)
    yield _line("write", "u", "loser", resource="config", version="bad")
    for number, name in enumerate(names):
        yield _line("read", "u", name, resource="config", version="bad")
        yield _line("read", "u", name, resource=f"out/{number - 1}")
        yield _line("write", "u", name, resource=f"out/{number}")
    yield from (_line("rollback", "u", "loser"), _line("merge", "u", winners=names))


def all_findings(events):
    yield _line("register", effect="capture", **{"class": "irreversible"})
    for number in range(events):
        yield _line("effect", effect="capture", intent="pay", receipt=f"r{number}")


def upper_case(events):
    return (line | {"type": line["type"].upper()} for line in hot_resource(events))


def numbers_as_names(events):
    def body(unit, number):
        yield _line("read", unit, "A", resource="stock", version=number - 1)
        yield _line("write", unit, "A", resource="stock", version=number)
        yield _line("effect", unit, "A", effect="hold", intent=number, key=unit, id=number)

    return _units(events, body, HOLD)


SHAPES = [
    hot_resource,
    hot_key,
    hot_application,
    listed_folder,
    restored_folder,
    wide_fork,
    deep_nesting,
    spreading_taint,
    all_findings,
    upper_case,
    numbers_as_names,
]


def write_shape(shape, events, path):
    lines = map(json.dumps, shape(events))
    with open(path, "w") as out:
        while batch := list(islice(lines, 10_000)):
            out.write("\n".join(batch) + "\n")
