"""An empty plan must not promise more than was judged."""

import json

import pytest

import specaudit
from specaudit.report.layout import Layout
from specaudit.report.plan import plan_json, plan_text


@pytest.fixture
def plan_of_an_open_unit(tmp_path):
    journal = tmp_path / "tail.jsonl"
    journal.write_text(
        '{"type":"note","ts":0}\n{"type":"fork","unit":"u","branches":["A","B"],"ts":600}\n'
    )
    return specaudit.plan_repairs(journal, live="1m")


def test_the_text_does_not_say_that_no_decision_is_open(plan_of_an_open_unit):
    verdict, *rest = "".join(plan_text(plan_of_an_open_unit, Layout())).splitlines()
    assert verdict == "owed: nothing, outside the blind spots below"
    assert rest[0].startswith("blind spot:")


def test_the_json_lists_the_blind_spots(plan_of_an_open_unit):
    [blind_spot] = json.loads("".join(plan_json(plan_of_an_open_unit)))["blind_spots"]
    assert "1 piece of work went on into its last 60 s" in blind_spot
