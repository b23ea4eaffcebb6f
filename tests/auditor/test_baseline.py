import json
import shutil
import uuid
from pathlib import Path

import pytest

import specaudit
from tests.faulty_journals import check_json, clean, collision, duplicate, hazard, leak
from tests.support import run, write_journal

pytestmark = [pytest.mark.usefixtures("project"), pytest.mark.slow]

BASELINE = Path("baseline.json")
KEPT = Path(__file__).parent / "kept"


def update(events, *options):
    journal = write_journal(Path("run.jsonl"), events)
    return run("check", journal, "--baseline", BASELINE, "--update-baseline", *options)


def audit(events, **options):
    return specaudit.audit(events, baseline=BASELINE, **options)


def entries():
    return json.loads(BASELINE.read_text())["faults"]


def test_known_faults_pass_under_other_ids_and_counts_and_new_ones_fail():
    assert update(duplicate() + leak(f"runs/{uuid.uuid4()}/plan")).returncode == 0
    known = clean() + leak(f"runs/{uuid.uuid4()}/plan") + duplicate() + duplicate()
    result = audit(known)
    assert (result.verdict, result.hidden_count, result.stale) == ("pass", 3, [])
    for new in (duplicate("charge"), leak(f"runs/{uuid.uuid4()}/config"), hazard()):
        assert len(audit(known + new).findings) == 1


def test_a_fresh_recording_writes_the_same_bytes():
    update(duplicate() + leak("orders/1"))
    before = BASELINE.read_bytes()
    update(leak("orders/22") + duplicate() + duplicate())
    assert BASELINE.read_bytes() == before


def test_a_known_hazard_that_becomes_harm_fails():
    update(collision(loser_second=True))
    assert audit(collision(loser_second=True)).ok
    assert [f.kind for f in audit(collision(loser_second=False)).findings] == ["harm"]
    update(collision(loser_second=True) + collision(loser_second=False))
    assert [entry["kind"] for entry in entries()] == ["harm"]


def test_a_possible_harm_that_becomes_certain_fails():
    update(duplicate(outcome="unknown"))
    assert audit(duplicate(outcome="unknown")).ok
    assert not audit(duplicate()).ok
    update(duplicate())
    assert audit(duplicate(outcome="unknown")).ok


def test_an_entry_is_stale_only_where_the_audit_could_have_found_it():
    update(duplicate())
    assert [stale.entry for stale in audit(clean()).stale] == [
        "harm duplicate-effect of effect notify"
    ]
    assert audit(clean(), select="divergence").stale == []
    assert audit(clean(), partial=True).stale == []
    assert audit([*clean(), {"type": "oops"}]).stale == []


@pytest.mark.parametrize("options", [("--select", "divergence"), ("--partial",)])
def test_an_update_keeps_what_it_did_not_look_for(options):
    update(duplicate())
    update(leak(), *options)
    assert [entry["rule"] for entry in entries()] == ["duplicate-effect", "leaked-write"]


def test_an_update_drops_stale_entries_and_keeps_notes():
    update(duplicate() + leak())
    BASELINE.write_text(BASELINE.read_text().replace('"notify"', '"notify", "note": "in hand"'))
    result = update(duplicate())
    assert "removed: harm leaked-write of resource scratch/plan" in result.stderr
    assert [entry["note"] for entry in entries()] == ["in hand"]


@pytest.mark.parametrize(
    ("events", "options"), [([*leak(), {"type": "oops"}], ()), (leak(), ("--require-effect", "x"))]
)
def test_an_incomplete_audit_updates_nothing(events, options):
    update(duplicate())
    before = BASELINE.read_bytes()
    assert update(events, *options).returncode == 2
    assert BASELINE.read_bytes() == before


def test_an_ignored_finding_stays_out_so_that_the_expiry_holds():
    update(duplicate())
    Path("specaudit.toml").write_text('[[ignore]]\neffect = "notify"\nreason = "for now"')
    assert update(duplicate()).returncode == 0
    assert entries() == []


def test_a_missing_or_unnamed_baseline_is_an_error():
    journal = write_journal(Path("run.jsonl"), clean())
    for options in (("--baseline", BASELINE), ("--update-baseline",)):
        result = run("check", journal, *options)
        assert (result.returncode, "baseline" in result.stderr) == (2, True)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "it is empty"),
        ('{"version": 3, "faults": {}}', "upgrade specaudit"),
        ('{"version": 1, "faults": [\n<<<<<<< HEAD\n', "merge conflicts"),
        ('{"version": 1, "findings": []}', "findings"),
        ('{"version": 1, "faults": [{"rule": "leaked-write", "kind": "harm"}]}', "exactly one"),
    ],
)
def test_a_damaged_baseline_is_refused(content, cause):
    BASELINE.write_text(content)
    with pytest.raises(specaudit.UsageError, match=cause):
        audit(clean())


def test_an_update_never_replaces_a_file_that_is_no_baseline():
    journal = write_journal(Path("run.jsonl"), duplicate())
    before = journal.read_bytes()
    assert run("check", journal, "--baseline", journal, "--update-baseline").returncode == 2
    assert journal.read_bytes() == before


def test_a_path_in_the_checkout_is_known_in_another_checkout(project, tmp_path, monkeypatch):
    update(leak(f"{project}/plan.md"))
    monkeypatch.chdir(shutil.copytree(project, tmp_path / "elsewhere"))
    assert audit(leak(f"{Path.cwd()}/plan.md")).ok


def test_the_configured_baseline_applies_from_any_folder_unless_turned_off(monkeypatch):
    update(duplicate())
    Path("specaudit.toml").write_text(f'baseline = "{BASELINE}"')
    Path("deep").mkdir()
    monkeypatch.chdir("deep")
    assert check_json("../run.jsonl")[0] == 0
    assert check_json("../run.jsonl", "--no-baseline")[0] == 1
    assert specaudit.audit(duplicate()).ok
    assert not specaudit.audit(duplicate(), baseline=False).ok


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")]
)
def test_the_first_releases_files_still_work_however_they_are_saved(encoding, newline):
    """Never edit these files to make this pass: users have ones like them."""
    for file in KEPT.iterdir():
        Path(file.name).write_text(file.read_text(encoding="utf-8"), encoding, newline=newline)
    result = specaudit.audit("journal.jsonl")
    assert (result.verdict, result.findings, result.stale) == ("pass", [], [])
    assert [(each.by, len(each.findings)) for each in result.hidden] == [
        ("ignore", 1),
        ("baseline", 5),
    ]


class TestWhereTheFaultIs:
    def test_an_entry_outlives_an_edit_above_it_and_a_run_from_another_folder(self, project):
        update(duplicate(at="app/mail.py:10"))
        for at in ("app/mail.py:57", "mail.py:3", "app\\mail.py:9", f"{project}/app/mail.py:1"):
            result = audit(duplicate(at=at))
            assert (result.verdict, result.stale) == ("pass", [])

    def test_the_same_fault_in_another_file_is_new(self):
        update(duplicate(at="app/mail.py:10"))
        result = audit(duplicate(at="app/mail.py:10") + duplicate(at="app/bill.py:10"))
        assert [finding.at for finding in result.findings] == ["app/bill.py:10"]

    def test_a_file_of_the_same_name_in_another_folder_is_another_file(self):
        Path("billing").mkdir()
        for file in ("mail.py", "billing/mail.py"):
            Path(file).touch()
        update(duplicate(at="mail.py:10"))
        assert not audit(duplicate(at="billing/mail.py:10")).ok

    def test_words_after_the_line_are_no_part_of_the_file(self):
        update(duplicate(at="mail.py:10 in send"))
        assert audit(duplicate(at="mail.py:57 in send")).ok

    def test_one_more_place_in_the_same_file_is_new(self):
        two = duplicate(at="mail.py:10") + duplicate(at="mail.py:20")
        update(two)
        assert audit(two + duplicate(at="mail.py:10")).ok
        assert not audit(two + duplicate(at="mail.py:30")).ok

    def test_either_of_two_racing_calls_may_come_second(self):
        first, second = duplicate()
        calls = [first | {"at": "a.py:1"}, second | {"at": "b.py:1"}]
        update(calls)
        result = audit(calls[::-1])
        assert (result.verdict, result.stale) == ("pass", [])
        assert not audit([calls[0] | {"at": "c.py:1"}, calls[1]]).ok

    def test_a_stale_entry_names_its_file_where_another_lives_on(self):
        update(duplicate(at="a.py:1") + duplicate(at="b.py:1"))
        [stale] = audit(duplicate(at="a.py:1")).stale
        assert stale.entry == "harm duplicate-effect of effect notify in b.py"

    def test_an_old_entry_holds_anywhere_until_it_is_updated(self):
        old = {"rule": "duplicate-effect", "kind": "harm", "effect": "notify", "note": "in hand"}
        BASELINE.write_text(json.dumps({"version": 1, "faults": [old]}))
        assert audit(duplicate(at="a.py:1") + duplicate(at="a.py:2") + duplicate(at="b.py:1")).ok
        assert "removed" not in update(duplicate(at="a.py:1")).stderr
        assert entries() == [old | {"file": "a.py"}]
        assert not audit(duplicate(at="b.py:1")).ok

    def test_a_stored_baseline_of_format_2(self):
        """Never edit this file to make this pass: users have ones like it."""
        shutil.copy(KEPT.with_name("baseline-2.json"), BASELINE)
        known = duplicate(at="app/mail.py:1") + duplicate(at="app/mail.py:2") + leak()
        assert (audit(known).verdict, audit(known).stale) == ("pass", [])
        assert not audit(known + duplicate(at="app/mail.py:3")).ok
