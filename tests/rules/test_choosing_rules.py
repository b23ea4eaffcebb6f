"""`select` and `ignore`."""

import pytest

from specaudit import UsageError
from specaudit.rules import RULES, choose_rules

LIFECYCLE = ["conflicting-decision", "unresolved-unit"]


@pytest.mark.parametrize(
    ("select", "ignore", "chosen"),
    [
        (None, [], list(RULES)),
        (None, ["lifecycle"], [name for name in RULES if name not in LIFECYCLE]),
        (["lifecycle"], [], LIFECYCLE),
        (
            ["lifecycle, Lost_Write,", "early-flush"],
            "unresolved-unit",
            ["early-flush", "lost-write", LIFECYCLE[0]],
        ),
    ],
)
def test_rules_are_chosen_by_name_or_family(select, ignore, chosen):
    assert [rule.name for rule in choose_rules(select, ignore)] == chosen


def test_an_unknown_name_is_refused():
    with pytest.raises(UsageError, match=r"named 'lost-wirte' \(did you mean 'lost-write'\?\)"):
        choose_rules(None, ["lost-wirte"])


@pytest.mark.parametrize(("select", "ignore"), [([], []), (["lost-write"], ["divergence"])])
def test_a_gate_with_no_rules_is_refused(select, ignore):
    with pytest.raises(UsageError, match="leave none to check"):
        choose_rules(select, ignore)
