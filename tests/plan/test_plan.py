"""Each list of the plan, on the smallest journal that fills it."""

import gzip

import pytest

import specaudit
from tests.incidents import (
    CATALOGUE,
    DUPLICATE_NOTICE,
    STALE_OVERRIDE,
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
from tests.shorthand import journal
from tests.support import CASES, line, run, write_journal


def plan(*events):
    """Its lines are numbered from 5."""
    return plan_of([*CATALOGUE, *events])


@pytest.mark.parametrize(
    ("case", "lists"),
    [
        ("never-compensated", {"compensate"}),
        ("compensation-failed", {"compensate"}),
        ("irreversible-by-loser", {"cannot_undo"}),
        ("flushed-losers-queue", {"cannot_undo"}),
        ("loser-undoes-shared-effect", {"redo"}),
        ("key-lacks-unit", {"resend"}),
        ("dropped-effect", {"flush"}),
        ("never-rolled-back", {"restore"}),
        ("workspace-restore-wipes-winner", {"restore"}),
        ("listing-sees-loser", {"rederive"}),
        ("refunded-twice", {"review"}),
        ("lost-update", {"review"}),
        ("losers-payload-stands", {"review"}),
        ("journal-stops-mid-unit", {"open"}),
        ("shared-effect-left-alone-ok", set()),
        ("fenced-undo-ok", set()),
    ],
)
def test_cases(case, lists):
    assert entries(plan_of(load(CASES / f"{case}.jsonl"))).keys() - {"settle"} == lists


def test_undos_come_newest_first_and_spare_what_the_winner_shares():
    calls = [send("A", "charge", key, intent=key, receipt=f"r-{key}") for key in "xyz"]
    owed = plan(fork("u", "AB"), *calls, send("B", "charge", "y", intent="y"), merge("u", "B"))
    assert [(e["line"], e["key"], e["receipt"]) for e in owed["compensate"]] == [
        (8, "z", "r-z"),
        (6, "x", "r-x"),
    ]


def test_undecided_rivals_duplicates_wait_for_the_decision():
    rivals = fork("u", "AB"), send("A", "charge", "k1"), send("B", "charge", "k2")
    owed = plan(*rivals)
    assert lines_of(owed) == {"open": [5]}
    assert owed["open"][0]["branches"] == ["A", "B"]
    assert lines_of(plan(*rivals, send("B", "charge", "k3"))) == {"open": [5], "compensate": [8]}
    assert lines_of(plan(*rivals, merge("u", "B"))) == {"compensate": [6]}


def test_an_unfinished_undo_is_retried_under_its_key_or_verified_first():
    lost = fork("u", "AB"), send("A", "charge", id="e"), merge("u", "B")
    (keyed,) = plan(*lost, line("compensate", of="e", key="undo", outcome="unknown"))["compensate"]
    assert (keyed["undo_key"], keyed["verify_first"]) == ("undo", False)
    (keyless,) = plan(*lost, line("compensate", of="e", outcome="unknown"))["compensate"]
    assert keyless["verify_first"]


def test_an_undo_that_may_have_hit_the_winner_is_to_be_settled():
    shared = fork("u", "AB"), send("A", "charge", id="e"), send("B", "charge"), merge("u", "B")
    owed = plan(*shared, line("compensate", of="e", id="c", outcome="unknown"))
    assert lines_of(owed) == {"settle": [6]}
    assert owed["settle"][0]["unsettled"] == ["c"]


def test_the_winners_queue_is_flushed_though_a_loser_sent_the_same():
    queued = line("defer", branch="B", effect="charge", intent="i")
    owed = plan(fork("u", "AB"), send("A", "charge"), queued, merge("u", "B"))
    assert lines_of(owed) == {"compensate": [6], "flush": [7]}
    assert owed["flush"][0]["send_key"] != "k"


def test_a_flush_that_timed_out_keeps_its_key():
    queued = line("defer", branch="A", effect="email", intent="i")
    owed = plan(fork("u", "A"), queued, merge("u", "A"), send("A", "email", outcome="unknown"))
    assert lines_of(owed) == {"settle": [8], "flush": [6]}
    assert owed["flush"][0]["send_key"] == "k"


def test_a_flush_takes_the_key_that_the_orchestrator_would():
    queued = fork("u", "A"), line("defer", branch="A", effect="email", intent="i"), merge("u", "A")
    assert plan(*queued)["flush"][0]["send_key"] == "u:i"
    assert plan(*queued, send("A", "email", outcome="failed"))["flush"][0]["send_key"] == "k"


def test_two_runs_with_the_same_names_get_undo_keys_of_their_own():
    runs = [(fork("u", "A"), send("A", "charge", None, ts=ts), merge("u", "")) for ts in (1, 1, 2)]
    first, again, other = (plan(*events)["compensate"][0]["undo_key"] for events in runs)
    assert first == again != other


def test_who_read_a_write_from_before_the_bad_read_is_derived_again_too():
    journal = [
        fork("u", "ABC"),
        write("B", "early", "1"),
        read("C", "early", "1"),
        write("A", "x"),
        read("B", "x"),
        rollback("A"),
        merge("u", "BC"),
    ]
    owed = plan_of(journal)
    assert [entry["branch"] for entry in owed["rederive"]] == ["B", "C"]
    assert specaudit.audit([*journal, *(x for e in owed["rederive"] for x in e["log"])]).ok


def test_nothing_tainted_is_restored_or_sent():
    owed = plan(
        write(None, "y", "clean"),
        fork("u", "ABC"),
        write("A", "x"),
        read("B", "x"),
        write("B", "y", "tainted"),
        line("defer", branch="B", effect="email", intent="i"),
        write("C", "y", "leaked"),
        rollback("A"),
        merge("u", "B"),
    )
    assert [(e["resource"], e["version"]) for e in owed["restore"]] == [("y", "clean")]
    assert [(e["superseded"], e["log"]) for e in owed["flush"]] == [(True, [])]


def test_no_line_is_offered_whose_id_would_mean_the_winners_call():
    owed = plan(
        fork("u", "A"),
        send("A", "charge", "k1", id="e"),
        fork("u", "A"),
        send("A", "charge", "k2", id="e"),
        merge("u", "A"),
    )
    assert [(entry["line"], entry["log"]) for entry in owed["compensate"]] == [(6, [])]


def test_an_entry_says_where_its_line_came_from(tmp_path):
    call = send("A", "charge", at="shop.py:7", origin="span 41")
    path = write_journal(tmp_path / "run.jsonl", [*CATALOGUE, fork("u", "A"), call, merge("u", "")])
    assert "at: shop.py:7\n      in: span 41\n" in command("plan", path).out


def test_args_stay_private_unless_asked_for(tmp_path):
    queued = line("defer", branch="A", effect="email", intent="i", args={"to": "ann@example.com"})
    path = write_journal(
        tmp_path / "run.jsonl", [*CATALOGUE, fork("u", "A"), queued, merge("u", "A")]
    )
    for form in ("text", "json"):
        assert "ann@" not in command("plan", path, "--format", form).out
        assert "ann@" in command("plan", path, "--format", form, "--show-args").out


def test_names_cannot_act_on_a_terminal_or_a_log(tmp_path):
    name = "\x1b[2J\n::error::x ##[error]y \x9b\u202e"
    journal = [
        *CATALOGUE,
        fork(name, [name, "B"]),
        send(name, "charge", name, id=name),
        write(name, name),
        merge(name, "B"),
    ]
    path = write_journal(tmp_path / "run.jsonl", journal)
    for asked in (("plan",), ("plan", "--unit", name), ("trace", "--key", name), ("graph",)):
        out = command(asked[0], path, *asked[1:]).out
        assert "error" in out
        assert "##[" not in out
        assert all(
            row.isprintable() and not row.lstrip().startswith("::") for row in out.split("\n")
        )


def test_several_files_archives_and_standard_input(tmp_path):
    packed = tmp_path / "run.jsonl.gz"
    packed.write_bytes(gzip.compress(STALE_OVERRIDE.read_bytes()))
    both = command("plan", packed, DUPLICATE_NOTICE, "--format", "json")
    assert (both.status, lines_of(both.json)) == (1, {"rederive": [4, 7], "review": [6]})
    piped = run("plan", "-", "--unit", "plan-1", "--winner", "B", input=STALE_OVERRIDE.read_text())
    assert piped.returncode == 1
    assert "roll back B of plan-1, and run it again (3 lines, 15 s, cost 1,800)" in piped.stdout


ASKS = [
    ("plan",),
    ("plan", "--unit", "u"),
    ("plan", "--unit", "u", "--winner", "A"),
    ("trace", "--branch", "A"),
    ("graph",),
]


@pytest.mark.parametrize("asked", ASKS, ids=" ".join)
def test_bad_input_exits_2_wherever_it_is(asked, tmp_path):
    sound = [fork("u", "AB"), merge("u", "A")]
    late = write_journal(tmp_path / "late.jsonl", [*sound, read("nobody", "x")])
    status, out, err = command(asked[0], late, *asked[1:])
    assert status == 2
    assert "late.jsonl:3" in out + err
    for bad in (write_journal(tmp_path / "empty.jsonl", []), tmp_path / "missing.jsonl"):
        status, out, err = command(asked[0], bad, *asked[1:])
        assert status == 2
        assert bad.name in out + err
    good = write_journal(tmp_path / "good.jsonl", sound)
    assert command(asked[0], good, *asked[1:], "-o", good).status == 2
    assert load(good) == sound


@pytest.mark.parametrize(
    ("asked", "suggestion"),
    [
        (("plan", "--unit", "order-7/step-21"), "'order-7/step-12'"),
        (("plan", "--unit", "order-7/step-12", "--winner", "b"), "'B'"),
        (("graph", "--unit", "step-12"), "'order-7/step-12'"),
        (("trace", "--branch", "c"), "'C'"),
        (("trace", "--branch", "A", "--unit", "order-7"), "'order-7/step-12'"),
        (("trace", "--key", "order-7/step-12:B:delay"), "'order-7/step-12:B:delay-notice'"),
        (("trace", "--effect", "notfy"), "'notify'"),
        (("trace", "--effect", "notify", "--arg", "costumer=c-41"), "'customer'"),
        (("trace", "--line", "2"), "line 4"),
        (("plan", "--format", "jsno"), "'json'"),
    ],
)
def test_an_unknown_name_exits_2_and_suggests_the_nearest(asked, suggestion):
    status, out, err = command(asked[0], DUPLICATE_NOTICE, *asked[1:])
    assert (status, out) == (2, "")
    assert f"did you mean {suggestion}?" in err


def test_a_winners_queue_is_flushed_though_a_loser_sent_it_under_another_intent():
    events = journal(
        """register tag compensable keyless=true compensator=untag; register untag idempotent
        fork u A,B; A effect tag first args=1 id=e; A effect tag second args=1
        B defer tag second args=1; merge u B"""
    )
    owed = plan_of(events)
    assert [[entry["line"] for entry in owed[name]] for name in ("compensate", "flush")] == [
        [4],
        [6],
    ]


def test_an_undo_key_stays_the_same_as_the_journal_grows():
    charge = send("A", "charge", id="e", ts="2026-03-01T09:30:00+02:00")
    journal = [*CATALOGUE, fork("u", "AB"), charge, merge("u", "B")]
    longer = journal + [line("note")] * 300
    [early], [late] = (plan_of(each)["compensate"] for each in (journal, longer))
    assert early["undo_key"] == late["undo_key"]
