"""What a service's export adds to a journal."""

import json
import random

import pytest

import specaudit
from specaudit.config import load_config
from tests.shorthand import journal
from tests.simulator import Bug, simulate
from tests.support import SAMPLES, write_journal

CHARGE = "register charge irreversible;"
KEYED = "register charge compensable compensator=refund; register refund idempotent;"
BY_ARGS = 'receipt = "receipt"\nargs = ["order"]'
T0 = 1_772_443_800  # 2026-03-02 09:30:00 UTC
TIMED = 'receipt = "receipt"\nkey = "key"\ntime = "time"'


@pytest.fixture
def options(tmp_path):
    def options(export, columns='receipt = "receipt"\nkey = "key"', effect="charge"):
        (tmp_path / "export.csv").write_text(export.replace(";", "\n") + "\n")
        (tmp_path / "specaudit.toml").write_text(f"[effects.{effect}.ledger]\n{columns}\n")
        return {"config": tmp_path / "specaudit.toml", "ledgers": {effect: tmp_path / "export.csv"}}

    return options


def found(text, options):
    audit = specaudit.audit(journal(text), **options)
    assert audit.errors == []
    return [(f.rule, f.line, f.certain) for f in audit.findings]


def test_the_sample_has_five_differences_and_no_other():
    folder = SAMPLES / "payments"
    ledgers = {"charge": folder / "payments.csv"}
    audit = specaudit.audit(
        folder / "checkout.jsonl", config=folder / "specaudit.toml", ledgers=ledgers
    )
    rows = {f.rule: [p.line for p in f.proof if p.file.endswith(".csv")] for f in audit.findings}
    assert rows == {
        "duplicate-effect": [4],
        "applied-again": [6, 7],
        "never-applied": [8],
        "applied-despite-failure": [9],
        "unlogged-effect": [10],
    }
    assert [f.certain for f in audit.findings] == [True] * 5
    assert audit.summary.events == 9


@pytest.mark.parametrize(
    ("export", "expected"),
    [("r2,o1", []), ("r1,o1;r2,o1", [("duplicate-effect", 3, True)])],
)
def test_a_possible_duplicate_becomes_certain_or_goes_away(options, export, expected):
    call = 'effect charge pay args={"order":"o1"}'
    text = f"{CHARGE} {call} outcome=unknown; {call} receipt=r2"
    assert found(text, {}) == [("duplicate-effect", 3, False)]
    assert found(text, options(f"receipt,order;{export}", BY_ARGS)) == expected


@pytest.mark.parametrize(("export", "owed"), [("r0,other", []), ("r1,k", ["compensate"])])
def test_the_plan_has_nothing_left_to_settle(options, tmp_path, export, owed):
    text = f"{KEYED} fork u A,B; A effect charge a key=other receipt=r0;"
    text += "B effect charge b key=k id=e outcome=unknown; merge u A"
    path = write_journal(tmp_path / "run.jsonl", journal(text))
    assert specaudit.plan_repairs(path).repairs["settle"]
    plan = specaudit.plan_repairs(path, **options(f"receipt,key;r0,other;{export}"))
    assert [name for name, repairs in plan.repairs.items() if repairs] == owed
    assert [r.facts["receipt"] for r in plan.repairs["compensate"]] == ["r1"] * len(owed)


def test_retries_under_one_key_are_one_row_unless_the_service_ignored_it(options):
    text = f"{KEYED} effect charge a key=k outcome=failed; effect charge a key=k outcome=unknown;"
    text += "effect charge a key=k receipt=r1"
    assert found(text, options("receipt,key;r1,k")) == []
    text = text.replace("effect charge a key=k outcome=failed;", "")
    assert found(text, options("receipt,key;r1,k;r2,k")) == [("applied-again", 3, True)]


def test_a_failure_that_was_applied_counts_for_the_other_rules(options):
    text = f"{KEYED} fork u A,B; B effect charge b key=k outcome=failed; merge u A"
    assert [rule for rule, *_ in found(text, options("receipt,key;r1,k"))] == [
        "missing-compensation",
        "applied-despite-failure",
    ]


def test_a_compensators_ledger_settles_undos(options):
    text = f"{KEYED} fork u A,B; B effect charge b key=k id=e; merge u A;"
    text += "compensate e key=undo outcome=unknown"
    assert found(text, options("receipt,key;re1,undo", effect="refund")) == []
    assert found(text, options("receipt,key", effect="refund")) == [
        ("missing-compensation", 4, True)
    ]
    twice = options("receipt,key;re1,undo;re2,undo", effect="refund")
    assert found(text, twice) == [("applied-again", 3, True)]


def test_a_call_with_nothing_to_match_on_stays_unknown_and_is_named(options):
    text = f"{CHARGE} effect charge pay outcome=unknown; effect charge pay receipt=r2"
    audit = specaudit.audit(journal(text), **options("receipt,key;r2,"))
    assert [(f.rule, f.certain) for f in audit.findings] == [("duplicate-effect", False)]
    assert "has 1 call of charge" in audit.summary.blind_spots[0]


@pytest.mark.parametrize(
    ("statuses", "rules"),
    [
        (["SUCCEEDED"], []),
        (["Pending"], []),
        (["failed"], ["never-applied"]),
        (["canceled"], ["never-applied"]),
        (["queued", "sent", "delivered", "opened"], []),
        (["queued", "dropped"], ["never-applied"]),
    ],
)
def test_statuses(options, statuses, rules):
    export = ";".join(["receipt,status", *(f"r1,{status}" for status in statuses)])
    given = options(export, 'receipt = "receipt"\nstatus = "status"')
    assert [rule for rule, *_ in found(f"{CHARGE} effect charge a receipt=r1", given)] == rules


def test_an_unknown_status_is_asked_about(options):
    text, columns = f"{CHARGE} effect charge a receipt=r1", 'receipt = "receipt"\nstatus = "s"'
    with pytest.raises(specaudit.UsageError, match=r"csv:2: is a call with the status 'bezahlt'"):
        found(text, options("receipt,s;r1,bezahlt", columns))
    assert found(text, options("receipt,s;r1,bezahlt", columns + '\napplied = ["Bezahlt"]')) == []


def test_rows_outside_the_journals_time_are_left_alone(options):
    text = f"{CHARGE} effect charge a receipt=r1 key=k ts={T0}; note ts={T0 + 600}"
    rows = f"receipt,key,time;r0,k,{T0 - 60};r1,k,{T0};r2,x,{T0 + 300};r3,y,{T0 + 900}"
    assert found(text, options(rows, TIMED)) == [("unlogged-effect", 4, True)]


def test_calls_long_after_the_exports_last_row_are_not_judged(options):
    text = f"{CHARGE} effect charge a receipt=r1 ts={T0}; effect charge b receipt=r2 ts={T0 + 60};"
    text += f"effect charge c receipt=r3 ts={T0 + 9000}"
    audit = specaudit.audit(journal(text), **options(f"receipt,key,time;r1,,{T0}", TIMED))
    assert [(f.rule, f.line) for f in audit.findings] == [("never-applied", 3)]
    assert "has 1 call of charge" in audit.summary.blind_spots[0]


def test_the_wrong_export_is_refused_or_doubted(options):
    text = f"{CHARGE} effect charge a receipt=r1 ts={T0}"
    with pytest.raises(specaudit.UsageError, match="no row lies near the journal's time"):
        found(text, options(f"receipt,key,time;r0,,{T0 - 10**6}", TIMED))
    assert found(text, options("receipt,key,time", TIMED)) == [("never-applied", 2, False)]
    with pytest.raises(specaudit.UsageError, match="did you mean 'charge'"):
        found(text, options("receipt,key") | {"ledgers": "chrage=export.csv"})


def test_a_row_may_be_explained_by_any_history(options, tmp_path):
    paths = [
        write_journal(tmp_path / f"{n}.jsonl", journal(f"{CHARGE} effect charge a key=k{n}"))
        for n in range(3)
    ]
    export = "receipt,key;r0,k0;r1,k1;r2,k2"
    assert specaudit.audit(paths, **options(export)).verdict == "pass"
    audit = specaudit.audit(paths, **options(f"{export};r3,k0;r4,k9"))
    assert [(f.rule, f.line) for f in audit.findings] == [
        ("applied-again", 5),
        ("unlogged-effect", 6),
    ]


def test_a_pure_effect_has_no_ledger(options):
    lines = journal("register charge pure; effect charge a receipt=r1")
    audit = specaudit.audit(lines, **options("receipt,key;r1,"))
    assert "needs a class" in audit.errors[0].message
    assert audit.findings == []


@pytest.mark.parametrize("seed", range(12))
def test_a_simulated_services_own_ledger_agrees_until_a_row_is_changed(seed, tmp_path):
    run = next(
        run
        for n in range(seed * 50, seed * 50 + 50)
        if len(rows := charges(run := simulate(n, [Bug.SKIP_UNDO] * (seed % 2)))) > 1
    )
    config = load_config(start=tmp_path)

    def differences(rows):
        (tmp_path / "rows.json").write_text(json.dumps(rows))
        ledgers = {"charge": tmp_path / "rows.json"}
        audit = specaudit.audit(run.journal, config=config, ledgers=ledgers, select=["ledger"])
        return [finding.rule for finding in audit.findings]

    row = random.Random(seed).choice(rows)
    assert differences(rows) == []
    failed = {
        line.get("of", line.get("id")) for line in run.journal if line.get("outcome") == "failed"
    }
    refused = any(
        line.get("id") in failed and line.get("key") == row["key"] for line in run.journal
    )
    further = "applied-despite-failure" if refused else "applied-again"
    assert differences([*rows, row | {"receipt": "again"}]) == [further]
    assert differences([*rows, {"receipt": "new", "key": "new"}]) == ["unlogged-effect"]
    assert differences([other for other in rows if other is not row]) == ["never-applied"]


def charges(run):
    requests = run.world.services.requests.values()
    applied = [r for r in requests if r.call.effect == "charge" and r.entry is not None]
    return list(
        {r.entry.receipt: {"receipt": r.entry.receipt, "key": r.key} for r in applied}.values()
    )
