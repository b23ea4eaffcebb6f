"""Another winner: its plan, its row in the table, and what `--any-winner` says of it."""

import pytest

import specaudit
from tests.incidents import (
    CATALOGUE,
    STALE_OVERRIDE,
    candidates_of,
    command,
    entries,
    fork,
    lines_of,
    load,
    merge,
    plan_of,
    read,
    rollback,
    send,
    write,
)
from tests.random_journals import random_journal
from tests.simulator import Bug, simulate
from tests.support import CASES, line, write_journal

BUGS = [
    (),
    (Bug.DIRTY_READS, Bug.LONE_NOTICE),
    (Bug.DIRTY_LISTINGS, Bug.BRANCH_KEYS),
    (Bug.EARLY_FLUSH, Bug.KEYS_WITHOUT_UNIT),
]


def contests(journal):
    forks = [e for e in journal if e["type"] == "fork" and e.get("speculative", True)]
    return {e["unit"]: e["branches"] for e in forks}


def up_to_the_merge(journal, unit):
    merges = (n for n, e in enumerate(journal, 1) if e["type"] == "merge" and e["unit"] == unit)
    return journal[: next(merges)]


def advice(plan):
    return {
        name: [entry | {"log": None} for entry in listed] for name, listed in entries(plan).items()
    }


@pytest.mark.parametrize("bugs", BUGS)
def test_it_equals_the_plan_of_the_run_really_decided_that_way(bugs):
    compared = 0
    for seed in range(6):
        journal = simulate(seed, bugs).journal
        for unit, names in contests(journal).items():
            for name in names:
                really = up_to_the_merge(simulate(seed, bugs, {unit: name}).journal, unit)
                assert advice(plan_of(journal, {unit: [name]})) == advice(plan_of(really))
                compared += 1
    assert compared > 20


def assert_table_agrees_with_plans(journal, unit):
    for row in candidates_of(journal, unit):
        plan = plan_of(journal, {unit: [] if row["branch"] is None else [row["branch"]]})
        for name in ("compensate", "cannot_undo", "rederive"):
            assert row[name] == len(plan[name]), (unit, row, name)
        for name in ("lines", "cost"):
            assert (row[name] or 0) == sum(entry[name] or 0 for entry in plan["rederive"])


@pytest.mark.parametrize("bugs", BUGS)
def test_each_row_of_the_table_sums_up_that_winners_plan(bugs):
    for seed in range(6):
        journal = simulate(seed, bugs).journal
        for unit in contests(journal):
            assert_table_agrees_with_plans(journal, unit)


def test_the_table_on_every_case():
    for case in sorted(CASES.glob("*.jsonl")):
        journal = load(case)
        for unit in {event["unit"] for event in journal if event["type"] == "fork"}:
            assert_table_agrees_with_plans(journal, unit)


def test_the_table_on_random_journals():
    # In the later seeds, a winner changes what a key, a flush or a read means for others.
    for seed in [*range(120), 426, 599, 699, 843, 856, 962, 1027, 1703, 1732, 1965, 3063]:
        journal = random_journal(seed)
        if not specaudit.audit(journal).errors:
            for unit in {event["unit"] for event in journal if event["type"] == "fork"}:
                assert_table_agrees_with_plans(journal, unit)


def test_the_table_where_one_listing_saw_several_losers():
    journal = [fork("u", "ABC"), write("A", "ws/a"), write("B", "ws/b"), read("C", "ws/")]
    assert [row["rederive"] for row in candidates_of(journal, "u")] == [0, 0, 1, 0]


def test_the_table_counts_what_a_winner_sent_from_a_losers_queue():
    journal = [fork("u", "AB", speculative=False)]
    journal += [line("defer", branch="B", effect="mail", intent="j")]
    journal += [line("effect", branch="A", effect="mail", intent="j")]
    assert [row["cannot_undo"] for row in candidates_of(journal, "u")] == [1, 1, 1]


def test_a_branch_that_was_rolled_back_before_the_merge_can_still_win():
    plan = plan_of(load(STALE_OVERRIDE), {"plan-1": ["A"]})
    assert [(e["resource"], e["version"]) for e in plan["restore"]] == [("scratch/plan", None)]
    assert plan["rederive"] == []
    assert plan["what_if"] == [{"file": "<events>", "line": 9, "winners": {"plan-1": ["A"]}}]


def test_work_done_after_a_rival_was_pruned_is_paid_for():
    journal = [*CATALOGUE, fork("u", "ABC"), rollback("A"), send("B", "charge"), merge("u", "B")]
    assert lines_of(plan_of(journal, {"u": ["C"]})) == {"compensate": [7]}
    assert lines_of(plan_of(journal, {"u": ["A"]})) == {}


def test_an_open_unit_is_planned_from_the_end_so_no_undo_is_asked_for_twice():
    journal = [*CATALOGUE, fork("u", "AB"), send("A", "charge", id="e"), rollback("A")]
    journal.append(line("compensate", of="e"))
    assert lines_of(plan_of(journal, {"u": ["B"]})) == {}


def test_only_a_choice_that_is_still_open_comes_with_lines_to_log():
    journal = [*CATALOGUE, fork("u", "AB"), send("A", "charge", id="e")]
    assert plan_of(journal, {"u": ["B"]})["compensate"][0]["log"]
    assert not plan_of([*journal, merge("u", "A")], {"u": ["B"]})["compensate"][0]["log"]


def test_nested_units_are_decided_together(tmp_path):
    journal = [*CATALOGUE, fork("outer", "AB"), fork("inner", "xy", parent="A")]
    journal += [line("defer", branch=name, effect="email", intent=name) for name in "xy"]
    path = write_journal(tmp_path / "run.jsonl", journal)
    asked = ["--unit", "outer", "--winner", "A", "--unit", "inner", "--winner", "y"]
    assert lines_of(command("plan", path, *asked, "--format", "json").json) == {"flush": [8]}


def test_several_winners_and_none():
    asked = STALE_OVERRIDE, "--unit", "plan-1", "--format", "json"
    everybody = command("plan", *asked, "--winner", "A", "--winner", "B", "--winner", "C")
    assert (everybody.status, entries(everybody.json)) == (0, {})
    nobody = command("plan", *asked, "--no-winner")
    assert (nobody.status, lines_of(nobody.json)) == (1, {"restore": [3, 6]})


def test_the_table_as_text():
    status, out, _ = command("plan", STALE_OVERRIDE, "--unit", "plan-1")
    assert status == 0
    assert [" ".join(row.split()) for row in out.splitlines()[2:7]] == [
        "winner in the journal to undo cannot undo re-derive at a cost of",
        "A lost 0 0 0",
        "B won 0 0 1 3 lines, 15 s, cost 1,800",
        "C won 0 0 1 2 lines, 18 s, cost 700",
        "(none) 0 0 0",
    ]


def near_misses(journal, **options):
    assert specaudit.audit(journal).ok
    findings = specaudit.audit(journal, any_winner=True, **options).findings
    return [(f.line - len(CATALOGUE), f.rule, f.message.partition(",")[0]) for f in findings]


def undo(of, **fields):
    return line("compensate", of=of, key=f"undo-{of}", **fields)


NOTE = line("note", branch="C")
LUCKY = {
    "only the winner sent the notice": (
        [fork("u", "AB"), send("A", "notify"), merge("u", "A")],
        [(2, "orphaned-effect", "had B won u")],
    ),
    "every rival sent it": (
        [fork("u", "AB"), send("A", "notify"), send("B", "notify"), merge("u", "A")],
        [],
    ),
    "the rival that did not was pruned before it was sent": (
        [fork("u", "AB"), rollback("B"), send("A", "notify"), merge("u", "A")],
        [],
    ),
    "one inner branch of the rival did not": (
        [
            fork("u", "AB"),
            send("A", "notify"),
            fork("v", "xy", parent="B"),
            send("x", "notify"),
            merge("v", "x"),
            merge("u", "A"),
        ],
        [(2, "orphaned-effect", "had B won u and y won v")],
    ),
    "what can be undone is no luck": ([fork("u", "AB"), send("A", "charge"), merge("u", "A")], []),
    "a fan-out has no losers": (
        [
            fork("u", "AB", speculative=False),
            write("A", "x"),
            read("B", "x"),
            send("A", "notify"),
            merge("u", "AB"),
        ],
        [],
    ),
    "the reader lost": (
        [fork("u", "AB"), write("A", "x"), read("B", "x"), merge("u", "A")],
        [(3, "aborted-read", "had B won u")],
    ),
    "the reader listed the folder": (
        [
            fork("u", "AB"),
            write("A", "d/x"),
            write("B", "d/y"),
            read("B", "d/"),
            merge("u", "A"),
            rollback("B"),
        ],
        [(4, "aborted-read", "had B won u")],
    ),
    "both won": (
        [fork("u", "AB"), write("A", "x"), read("B", "x"), merge("u", "AB")],
        [(3, "aborted-read", "had B alone won u")],
    ),
    "the trunk read a candidate's write": (
        [fork("u", "AB"), write("A", "x"), read(None, "x"), merge("u", "A")],
        [(3, "aborted-read", "had B won u")],
    ),
    "a child read its parent's write": (
        [
            fork("u", "AB"),
            write("A", "x"),
            fork("v", "xy", parent="A"),
            read("y", "x"),
            merge("v", "x"),
            merge("u", "A"),
        ],
        [],
    ),
    "the reader had written the same value": (
        [
            fork("u", "AB"),
            write("B", "x", "1"),
            write("A", "x", "1"),
            read("B", "x", "1"),
            merge("u", "A"),
        ],
        [],
    ),
    "the reader was derived again": (
        [
            fork("u", "AB"),
            write("A", "x"),
            read("B", "x"),
            rollback("A"),
            rollback("B"),
            fork("u", "D"),
            merge("u", "D"),
        ],
        [],
    ),
    "a pruned rival undid what the loser shared": (
        [
            fork("u", "ABC"),
            send("A", "charge", id="a"),
            send("B", "charge"),
            undo("a"),
            rollback("A"),
            NOTE,
            merge("u", "C"),
        ],
        [(4, "undone-winner", "had B won u")],
    ),
    "the undo was the clean-up of the decision": (
        [
            fork("u", "ABC"),
            send("A", "charge", id="a"),
            send("B", "charge"),
            undo("a"),
            rollback("A"),
            merge("u", "C"),
        ],
        [],
    ),
    "the loser paid twice": (
        [
            fork("u", "AB"),
            send("B", "charge", id="1", receipt="r1"),
            send("B", "charge", id="2", receipt="r2"),
            merge("u", "A"),
            undo("1"),
            undo("2"),
        ],
        [(3, "duplicate-effect", "had B won u")],
    ),
    "a pruned rival's rollback wiped the loser's write": (
        [
            fork("u", "ABC"),
            write("B", "d/x"),
            rollback("A", restored={"d/": None}),
            NOTE,
            merge("u", "C"),
        ],
        [(2, "lost-write", "had B won u")],
    ),
    "the loser wrote over the winner": (
        [
            fork("u", "AB"),
            write("A", "x", "1"),
            write("B", "x", "2"),
            merge("u", "A"),
            rollback("B"),
        ],
        [(3, "lost-write", "had B won u")],
    ),
    "the loser wrote on a stale base": (
        [
            fork("u", "AB"),
            read("B", "x", "0"),
            write(None, "x", "1"),
            write("B", "x", "2"),
            merge("u", "A"),
            rollback("B"),
        ],
        [(4, "lost-update", "had B won u")],
    ),
}


@pytest.mark.parametrize("name", LUCKY)
def test_any_winner(name):
    journal, expected = LUCKY[name]
    assert near_misses([*CATALOGUE, *journal]) == expected


def test_any_winner_obeys_ignore_and_fails_a_gate_on_harm(tmp_path):
    journal = [*CATALOGUE, *LUCKY["the reader lost"][0]]
    assert near_misses(journal, ignore=["aborted-read"]) == []
    path = write_journal(tmp_path / "run.jsonl", journal)
    assert command("check", path, "--any-winner", "--fail-on", "harm").status == 1


def test_any_winner_passes_the_correct_orchestrator():
    for seed in range(80):
        assert near_misses(simulate(seed).journal) == []


@pytest.mark.parametrize("bug", [Bug.LONE_NOTICE, Bug.DIRTY_READS, Bug.DIRTY_LISTINGS])
def test_any_winner_fails_each_lucky_run_that_another_winner_really_harms(bug):
    caught = 0
    for seed in range(60):
        run = simulate(seed, [bug])
        units = contests(run.journal)
        # A later unit would go differently after another winner, and no journal can show that.
        if not specaudit.audit(run.journal).ok or len({u.split("/")[1] for u in units}) > 1:
            continue
        others = (
            {unit: name} for unit, names in units.items() for name in names if unit.count("/") == 1
        )
        if len({u.split("/")[0] for u in units}) == 1 and any(
            simulate(seed, [bug], w).harms() for w in others
        ):
            assert near_misses(run.journal), seed
            caught += 1
    assert caught


@pytest.mark.parametrize("forked_again", [[], [fork("u", "A")]])
def test_a_unit_that_began_before_a_slice_is_not_compared(tmp_path, forked_again):
    journal = [*forked_again, merge("u", "A") | {"ts": 1}, merge("u", "B") | {"ts": 2}]
    path = write_journal(tmp_path / "run.jsonl", journal)
    with pytest.raises(specaudit.UsageError, match="'u' began before the slice"):
        specaudit.compare_winners(path, "u", live=5)
