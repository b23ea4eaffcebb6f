"""An export reads the same however it was saved."""

import csv
import io
import json
import shutil
from datetime import datetime, timedelta

import pytest

import specaudit
from tests.support import SAMPLES, run

FOLDER = SAMPLES / "payments"
HEADER, *ROWS = csv.reader((FOLDER / "payments.csv").read_text().splitlines())
FOUND = [
    "duplicate-effect",
    "never-applied",
    "applied-despite-failure",
    "applied-again",
    "unlogged-effect",
]


@pytest.fixture
def rules(tmp_path):
    def rules(content, config=FOLDER / "specaudit.toml"):
        (tmp_path / "export").write_bytes(
            content if isinstance(content, bytes) else content.encode()
        )
        ledgers = {"charge": tmp_path / "export"}
        audit = specaudit.audit(FOLDER / "checkout.jsonl", config=config, ledgers=ledgers)
        assert audit.errors == []
        return [finding.rule for finding in audit.findings]

    return rules


def table(rows=ROWS, header=HEADER, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([header, *rows])
    return out.getvalue()


def dated(spell):
    return table([[row[0], spell(datetime.fromisoformat(row[1])), *row[2:]] for row in ROWS])


OBJECTS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
SAVED = {
    "semicolons": table(delimiter=";"),
    "tabs, as UTF-16": table(delimiter="\t").encode("utf-16"),
    "a BOM, and all quoted": table(quoting=csv.QUOTE_ALL).encode("utf-8-sig"),
    "upper case": table(header=[name.upper() for name in HEADER]),
    "a title": "Payments, March\nexported for: id\n\n" + table(),
    "Excel's hint": "sep=;\n" + table(delimiter=";"),
    "a total, and empty rows": table([*ROWS, [""] * 5, ["Total", "", "276.80"], []]),
    "a remark below": table() + "Made by the dashboard on Monday\n```\n",
    "two pages": table(ROWS[:4]) + table(ROWS[4:]),
    "spaces": table([[f" {cell} " for cell in row] for row in ROWS]),
    "a legacy encoding": table([[*row, "Café"] for row in ROWS], [*HEADER, "Shop"]).encode(
        "cp1252"
    ),
    "a JSON array": json.dumps(OBJECTS, indent=2),
    "a JSON page": json.dumps({"object": "list", "data": OBJECTS, "has_more": False}),
    "JSON lines": "\n".join(map(json.dumps, OBJECTS)),
    "ISO": dated(lambda t: t.isoformat() + "Z"),
    "an offset": dated(lambda t: (t + timedelta(hours=2)).isoformat() + "+02:00"),
    "local time": dated(lambda t: str(t - timedelta(hours=8))),
    "a zone's name": dated(lambda t: f"{t - timedelta(hours=5)} EST"),
    "month first": dated(lambda t: f"{t.month}/{t.day}/{t.year} {t:%I:%M:%S %p}"),
    "day first": dated(lambda t: f"{t:%d.%m.%Y %H:%M:%S}"),
    "a month's name": dated(lambda t: f"{t:%b %d, %Y, %H:%M}"),
    "a mail's date": dated(lambda t: f"{t:%a, %d %b %Y %H:%M:%S} +0000"),
    "epoch milliseconds": dated(lambda t: int((t - datetime(1970, 1, 1)).total_seconds() * 1000)),
    "a spreadsheet's days": dated(lambda t: (t - datetime(1899, 12, 30)) / timedelta(days=1)),
}


@pytest.mark.parametrize("how", SAVED)
def test_it_reads_the_same(rules, how):
    assert rules(SAVED[how]) == FOUND


@pytest.mark.parametrize(
    ("amount", "separator"), [("1,234.50", ","), ("1.234,50 €", ";"), ("$1234.5", ",")]
)
def test_amounts_match_however_they_are_written(tmp_path, amount, separator):
    (tmp_path / "specaudit.toml").write_text(
        '[effects.pay.ledger]\nargs = { "sum.total" = "amount" }'
    )
    (tmp_path / "rows.csv").write_text(table([[amount, "x"]], ["Amount", "n"], delimiter=separator))
    call = {"type": "effect", "effect": "pay", "args": {"sum": {"total": 1234.5}}}
    ledgers = {"pay": tmp_path / "rows.csv"}
    assert specaudit.audit([call], config=tmp_path / "specaudit.toml", ledgers=ledgers)


def test_a_row_of_a_json_array_is_found_at_its_line(tmp_path):
    (tmp_path / "rows.json").write_text(SAVED["a JSON array"])
    ledgers = {"charge": tmp_path / "rows.json"}
    audit = specaudit.audit(
        FOLDER / "checkout.jsonl", config=FOLDER / "specaudit.toml", ledgers=ledgers
    )
    assert "ch_7a" in SAVED["a JSON array"].splitlines()[audit.findings[-1].line - 1]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "the export is empty"),
        (table([["1.23457E+17", *ROWS[0][1:]]]), "export:2: a spreadsheet has rounded the id"),
        (table([["ch_é", *ROWS[0][1:]]]).encode("cp1252"), "export:2: the bytes are not UTF-8"),
        (table([[*ROWS[0], "more"]]), "export:2: the row has 6 cells"),
        (table() + '"ch_9,2026', "export:11: bad CSV"),
        (dated(lambda t: "last Tuesday"), "'last Tuesday' is no time"),
        (dated(lambda t: f"2026-03-02 09:30 1:{'1' * 40}"), "is no time"),
        (dated(lambda t: f"{t:%b %d %H:%M}"), "is no time"),
        (dated(lambda t: "05/06/2026 10:00"), "the day or the month first"),
        (json.dumps({"data": OBJECTS, "has_more": True}), "one page of the export"),
        (table(header=[*HEADER[:2], "ID", *HEADER[3:]]).replace("id,", "Id,"), "several columns"),
    ],
)
def test_what_is_ambiguous_is_refused_with_the_cause(rules, content, message):
    with pytest.raises(specaudit.UsageError, match=message):
        rules(content)


@pytest.mark.slow
@pytest.mark.parametrize("command", [["check"], ["plan"], ["trace", "--effect", "charge"]])
def test_a_missing_column_exits_2_and_lists_those_that_are_there(tmp_path, command):
    shutil.copytree(FOLDER, tmp_path, dirs_exist_ok=True)
    words = [*command, "checkout.jsonl", "--ledger", "charge=payments.csv"]
    assert "payments.csv" in run(*words, cwd=tmp_path).stdout
    (tmp_path / "payments.csv").write_text(table(header=["Charge", *HEADER[1:]]))
    result = run(*words, cwd=tmp_path)
    assert result.returncode == 2
    assert "no column is named 'id'; it has 'Charge', 'Created (UTC)', 'Amount'" in result.stderr


@pytest.mark.parametrize("first", ["Total Fitness", "total-7", "Sum Ting"])
def test_a_row_that_only_starts_like_a_total_is_a_row(rules, first):
    rows = [*([first, *row, ""] for row in ROWS), ["Total (9 rows)", "", "", "276.80"]]
    assert rules(table(rows, ["Customer", *HEADER, "Remark"])) == FOUND


ACTIVITY = """[effects.charge.ledger]
receipt = "Transaction ID"
time = ["Date", "Time", "TimeZone"]
status = "Status"
args = { order = "Invoice Number" }
where = { Type = ["Website Payment", "General Payment"] }
"""


def activity(zone="PST"):
    """As PayPal lays it out: local times in three columns, and rows that are no charges."""
    rows = [["03/02/2026", "01:32:00", zone, "General Withdrawal", "Unclaimed", "w_1", ""]]
    for receipt, created, _, status, order in ROWS:
        time = datetime.fromisoformat(created) - timedelta(hours=8)
        status = {"Paid": "Completed", "Failed": "Denied"}[status]
        when = [f"{time:%m/%d/%Y}", f"{time:%X}", zone]
        rows.append([*when, "website payment", status, receipt, order])
    header = ["Date", "Time", "TimeZone", "Type", "Status", "Transaction ID", "Invoice Number"]
    return table(rows, header, quoting=csv.QUOTE_ALL)


@pytest.mark.parametrize("zone", ["PST", "America/Los_Angeles", "GMT-08:00"])
def test_a_mixed_export_with_its_time_in_several_columns(rules, tmp_path, zone):
    (tmp_path / "specaudit.toml").write_text(ACTIVITY)
    assert rules(activity(zone), tmp_path / "specaudit.toml") == FOUND


def test_a_filter_that_fits_no_row_is_refused_with_what_they_hold(rules, tmp_path):
    (tmp_path / "specaudit.toml").write_text(ACTIVITY.replace("Website", "Web"))
    with pytest.raises(specaudit.UsageError, match="'General Withdrawal' and 'website payment'"):
        rules(activity(), tmp_path / "specaudit.toml")


@pytest.mark.parametrize("hours", [-11, 0, 14])
def test_a_local_date_without_a_time_still_shows_the_differences(rules, hours):
    found = rules(dated(lambda t: f"{t + timedelta(hours=hours):%Y-%m-%d}"))
    assert set(found) == set(FOUND)
