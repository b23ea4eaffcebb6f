"""The story of each kind of subject."""

import pytest

from specaudit.errors import nearest
from tests.incidents import (
    CATALOGUE,
    DUPLICATE_NOTICE,
    STALE_OVERRIDE,
    command,
    fork,
    load,
    read,
    rollback,
    send,
    write,
)
from tests.support import CASES, line, write_journal


def steps(*args):
    outcome = command("trace", *args, "--format", "json")
    assert outcome.status == 0, outcome
    return outcome.json["steps"]


def own_lines(*args):
    return [step["line"] for step in steps(*args) if not step["context"]]


@pytest.mark.parametrize(
    ("journal", "subject", "lines"),
    [
        (STALE_OVERRIDE, ("--line", 3), [3, 4, 9]),
        (STALE_OVERRIDE, ("--line", 7), [6, 7]),
        (STALE_OVERRIDE, ("--line", 9), [3, 4, 9]),
        (STALE_OVERRIDE, ("--line", 10), [2, 9, 10]),
        (STALE_OVERRIDE, ("--resource", "scratch/plan"), [6, 7]),
        (STALE_OVERRIDE, ("--resource", "scratch/"), [3, 4, 6, 7, 9]),
        (STALE_OVERRIDE, ("--branch", "C"), [2, 6, 7, 8, 10]),
        (STALE_OVERRIDE, ("--unit", "plan-1"), list(range(2, 11))),
        (DUPLICATE_NOTICE, ("--key", "order-7/step-12:A:delay-notice"), [5, 6, 8]),
        (DUPLICATE_NOTICE, ("--effect", "notify.cancel"), [5, 6, 8]),
    ],
)
def test_which_lines_belong(journal, subject, lines):
    assert own_lines(journal, *subject) == lines


def test_each_step_has_its_actor_fate_and_sequel():
    story = {
        step["line"]: step
        for step in steps(STALE_OVERRIDE, "--resource", "scratch/config.override")
    }
    assert [(s["branch"], s["fate"]) for s in (story[3], story[4])] == [
        ("A", "lost"),
        ("B", "survivor"),
    ]
    assert story[3]["led_to"] == ["read by B at line 4", "taken back at line 9"]
    assert [finding["rule"] for finding in story[4]["findings"]] == ["aborted-read"]
    assert story[10]["context"]


def test_a_listing_is_tied_to_the_write_that_it_saw(tmp_path):
    journal = [fork("u", "AB"), write("A", "d/x"), read("B", "d/"), rollback("A"), read("B", "d/")]
    path = write_journal(tmp_path / "run.jsonl", journal)
    assert own_lines(path, "--line", 2) == [2, 3, 4]
    assert own_lines(path, "--line", 3) == [2, 3]
    assert own_lines(path, "--line", 5) == [5]


def charges(tmp_path, name, *calls):
    lines = [
        send(None, "charge", f"{name}{n}", intent=f"{name}{n}", args=args, ts=ts)
        for n, (args, ts) in enumerate(calls)
    ]
    return write_journal(tmp_path / f"{name}.jsonl", [*CATALOGUE, *lines])


def test_one_order_across_files_in_the_order_of_time(tmp_path):
    charges(
        tmp_path,
        "a",
        ({"order": "o1", "card": "4242"}, "2026-03-01T10:00:00Z"),
        ({"order": "o1"}, "2026-03-01T12:00:00Z"),
    )
    charges(
        tmp_path,
        "b",
        ({"order": "o10"}, "2026-03-01T09:00:00Z"),
        ({"order": "o1"}, "2026-03-01T11:00:00Z"),
    )
    asked = tmp_path, "--effect", "charge", "--arg", "order=o1"
    assert [(s["file"][-7:], s["line"]) for s in steps(*asked)] == [
        ("a.jsonl", 5),
        ("b.jsonl", 6),
        ("a.jsonl", 6),
    ]
    assert "4242" not in command("trace", *asked).out
    assert "4242" in command("trace", *asked, "--show-args").out
    missing = command("trace", tmp_path, "--effect", "charge", "--arg", "card=4243")
    assert missing.status == 2
    assert "4242" not in missing.err


@pytest.mark.parametrize(
    "arg", ["n=7", "ok=true", "to.city=Oslo", "items.sku=s2", "tags=b", "q=a=b"]
)
def test_args_of_every_shape(arg, tmp_path):
    args = {
        "n": 7,
        "ok": True,
        "to": {"city": "Oslo"},
        "items": [{"sku": "s1"}, {"sku": "s2"}],
        "tags": ["a", "b"],
        "q": "a=b",
    }
    assert own_lines(charges(tmp_path, "a", ({"n": 8}, 1), (args, 2)), "--arg", arg) == [6]


def test_args_that_the_rules_ignore_can_still_be_traced(tmp_path):
    journal = [
        line("register", effect="search", class_="pure"),
        send(None, "search", args={"q": "x"}),
    ]
    assert own_lines(
        write_journal(tmp_path / "run.jsonl", journal), "--effect", "search", "--arg", "q=x"
    ) == [2]


def test_a_line_among_files_that_are_one_history(tmp_path):
    write_journal(tmp_path / "a.jsonl", [fork("u", "AB", ts=1), write("A", "x", ts=2)])
    write_journal(tmp_path / "b.jsonl", [read("B", "x", ts=3)])
    assert "--line" in command("trace", tmp_path, "--together", "--line", 1).err
    story = steps(tmp_path, "--together", "--line", "b.jsonl:1")
    assert story[-1]["led_to"] == [f"saw {tmp_path / 'a.jsonl'}:2, by A"]


def test_every_unit_of_the_cases_can_be_told():
    for case in sorted(CASES.glob("*.jsonl"))[::3]:
        for unit in {event["unit"] for event in load(case) if event["type"] == "fork"}:
            assert f"the unit {unit}: " in command("trace", case, "--unit", unit).out


def test_it_takes_exactly_one_subject():
    assert command("trace", STALE_OVERRIDE).status == 2
    assert command("trace", STALE_OVERRIDE, "--line", 3, "--branch", "A").status == 2


def test_the_nearest_of_very_many_names():
    keys = [f"order-{number}/step-{number % 7}:charge" for number in range(30_000)]
    assert nearest("ordre-12345/step-4:charge", keys) == "order-12345/step-4:charge"
    assert nearest("order-12345/step-4:chrage", keys) == "order-12345/step-4:charge"


def test_a_call_after_one_of_unknown_outcome_is_only_perhaps_a_repeat(tmp_path):
    pay = line("effect", effect="pay", intent="i")
    path = write_journal(tmp_path / "run.jsonl", [pay | {"outcome": "unknown"}, pay])
    told = [step["led_to"][0] for step in steps(path, "--effect", "pay")]
    assert told == ["perhaps applied", "applied, perhaps again, after line 1"]
