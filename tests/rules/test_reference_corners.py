"""Corners of the specification that random journals reach only once in thousands."""

import pytest

from tests import reference
from tests.rules.test_reference import audited
from tests.support import line


def pay(**fields):
    return line("effect", effect="pay", **fields)


def register(effect, effect_class, **fields):
    return line("register", effect=effect, **{"class": effect_class}, **fields)


REFUNDABLE = [
    register("pay", "compensable", compensator="refund"),
    register("refund", "idempotent"),
]
RIVALS = line("fork", unit="u", branches=["A", "B"])

CORNERS = {
    "a repeat after an ok that was taken back is a retry": [
        pay(args=1, id="e"),
        line("result", of="e", outcome="unknown"),
        pay(args=1, expect="duplicate-effect"),
    ],
    "an effect lands at the first line that showed it ok": [
        *REFUNDABLE,
        pay(intent="i", id="e"),
        line("result", of="e", outcome="unknown"),
        line("compensate", of="e"),
        line("result", of="e", outcome="ok"),
    ],
    "an undo may be a replay of any earlier one with its key": [
        *REFUNDABLE,
        *(pay(intent="i", id="e1"), pay(intent="j", id="e2")),
        pay(intent="k", id="e3", expect="missing-compensation"),
        line("compensate", of="e1", key="c", receipt="r1"),
        line("compensate", of="e2", key="c", receipt="r2"),
        line("compensate", of="e3", key="c", receipt="r2"),
    ],
    "an undo that came too early does not excuse two by hand": [
        *REFUNDABLE,
        pay(intent="i", id="e", outcome="unknown"),
        line("compensate", of="e"),
        line("result", of="e", outcome="ok"),
        line("compensate", of="e", manual=True),
        line("compensate", of="e", manual=True, expect="double-compensation"),
    ],
    "a receipt leads to the earliest application, whenever that got it": [
        *REFUNDABLE,
        RIVALS,
        pay(intent="i", key="k"),
        pay(branch="A", args=1, receipt="r", expect="missing-compensation missing-key"),
        pay(args=1, key="k", receipt="r"),
        line("merge", unit="u", winners=["B"]),
        pay(branch="B", args=1, key="k", receipt="r"),
    ],
    "a person is not a keyless compensator": [
        register("pay", "compensable", compensator="refund"),
        register("refund", "idempotent", keyless=True),
        pay(intent="i", id="e"),
        line("compensate", of="e"),
        line("compensate", of="e", manual=True, expect="double-compensation"),
    ],
    "an attempt keeps the declaration that it was made under": [
        pay(intent="i", args=1),
        register("pay", "idempotent", keyless=True),
        pay(intent="i", args=1, expect="duplicate-effect"),
    ],
    "a restored file is not wiped by its restored folder": [
        RIVALS,
        line("write", branch="A", resource="d/x", version="1"),
        line("write", branch="B", resource="d/x", version="2", expect="leaked-write"),
        line("rollback", branch="B", restored={"d/": None, "d/x": "2"}),
        line("merge", unit="u", winners=["A"]),
    ],
    "a read before a write is no read of it, whatever its version": [
        RIVALS,
        line("read", branch="A", resource="x", version="0"),
        line("write", branch="B", resource="x", version="0"),
        line("write", branch="A", resource="x", version="1", expect="lost-update"),
        line("merge", unit="u", winners=["A", "B"]),
    ],
    "an edit made from a snapshot loses another unit's update": [
        line("write", resource="x", version="0"),
        *(RIVALS, line("fork", unit="v", branches=["C"])),
        line("write", branch="A", resource="x", version="1"),
        line("read", branch="C", resource="x", version="0"),
        line("write", branch="C", resource="x", version="2", expect="lost-update"),
        *(line("merge", unit="u", winners=["A"]), line("merge", unit="v", winners=["C"])),
    ],
    "an edit made from an outsider's later value loses nothing": [
        *(RIVALS, line("fork", unit="v", branches=["C"])),
        line("write", branch="A", resource="x", version="1"),
        line("read", branch="C", resource="x", version="outside"),
        line("write", branch="C", resource="x", version="2"),
        *(line("merge", unit="u", winners=["A"]), line("merge", unit="v", winners=["C"])),
    ],
    "a loser's tombstone refuses the winner": [
        *(REFUNDABLE[0], register("refund", "idempotent", fenced=True), RIVALS),
        pay(branch="B", intent="i", key="k", id="e"),
        line("compensate", branch="B", of="e", expect="undone-winner"),
        pay(branch="A", intent="i", key="k", outcome="failed"),
        line("merge", unit="u", winners=["A"]),
    ],
}


@pytest.mark.parametrize("corner", CORNERS)
def test_the_model_and_the_auditor_give_what_a_corner_expects(corner):
    journal = CORNERS[corner]
    expected = {(n, rule) for n, e in enumerate(journal, 1) for rule in e.get("expect", "").split()}
    assert reference.findings(journal) == expected
    assert audited(journal) == expected
