"""A slice of a running system's journal, under `live`."""

import json
import random
from itertools import combinations

import msgspec
import pytest

import specaudit
from specaudit.config import EffectPolicy
from tests.shorthand import journal
from tests.simulator import Bug, simulate
from tests.simulator.services import CATALOGUE
from tests.support import run, write_journal

CONFIG = specaudit.Config(
    effects={name: msgspec.convert(fields, EffectPolicy) for name, fields in CATALOGUE.items()}
)
HOLD = "register hold compensable compensator=free; register free idempotent; note ts=0;"
ORPHAN = f"{HOLD} fork u A,B ts=100; B effect hold i key=k id=e ts=101; merge u A ts=102;"


def rules(text, **options):
    audit = specaudit.audit(journal(text), **options)
    assert audit.errors == []
    return [finding.rule for finding in audit.findings]


def longest_pause(lines):
    """Between two lines about one order's step."""
    last, pause = {}, 0
    for line in lines:
        if work := tuple(line.get("unit", "").split("/")[:2]):
            pause = max(pause, line["ts"] - last.get(work, line["ts"])) if work != ("",) else pause
            last[work] = line["ts"]
    return pause


@pytest.mark.slow
def test_a_correct_run_passes_at_every_pair_of_cut_points():
    runs = (simulate(seed).journal for seed in range(60))
    for lines in [lines for lines in runs if len(lines) < 60][:5]:
        live, texts = longest_pause(lines) + 0.01, list(map(json.dumps, lines))
        for start, end in combinations(range(len(CATALOGUE), len(lines) + 1), 2):
            audit = specaudit.audit(texts[start:end], config=CONFIG, live=live)
            assert audit.verdict == "pass", (start, end, audit.findings, audit.errors)


@pytest.mark.slow
def test_long_correct_runs_pass_at_random_cut_points():
    for seed in range(100):
        lines, rng = simulate(seed).journal, random.Random(seed)
        for _ in range(6):
            start, end = sorted(rng.sample(range(len(CATALOGUE), len(lines) + 1), 2))
            audit = specaudit.audit(
                lines[start:end], config=CONFIG, live=longest_pause(lines) + 0.01
            )
            assert audit.verdict == "pass", (seed, start, end, audit.findings, audit.errors)


@pytest.mark.slow
@pytest.mark.parametrize("bug", Bug, ids=lambda bug: bug.name.lower())
def test_a_faulty_run_keeps_each_finding_that_lies_well_inside(bug):
    def shifted(seed, bugs, by):
        lines = simulate(seed, bugs, tag=str(by)).journal
        return [line | {"ts": line["ts"] + by} for line in lines if line["type"] != "register"]

    kept = 0
    for seed in range(40):
        before, faulty, after = (
            shifted(seed, [], 0),
            shifted(seed, [bug], 10**6),
            shifted(1, [], 2 * 10**6),
        )
        whole = specaudit.audit(faulty, config=CONFIG).findings
        lines = [*before[len(before) // 2 :], *faulty, *after[: len(after) // 2]]
        sliced = specaudit.audit(lines, config=CONFIG, live="1d").findings
        assert [f.message for f in sliced] == [f.message for f in whole], seed
        kept += len(whole)
    assert kept


@pytest.mark.parametrize(("end", "found"), [(130, []), (170, ["missing-compensation"])])
def test_work_is_judged_once_it_has_been_quiet_for_the_duration(end, found):
    assert rules(f"{ORPHAN} note ts={end}", live="1m") == found


def test_a_unit_that_stays_open_for_longer_is_a_finding():
    assert rules("note ts=0; fork u A,B ts=100; note ts=200", live=60) == ["unresolved-unit"]


def test_what_is_already_certain_is_judged_at_either_end():
    twice = "A effect wire i unit=u receipt=1 ts=1; A effect wire i unit=u receipt=2 ts=2"
    early = "fork v B ts=3; B effect wire j ts=3"
    found = rules(f"register wire irreversible; {twice}; {early}", live=60)
    assert found == ["duplicate-effect", "irreversible-effect"]


def test_cut_off_work_is_counted_and_effects_of_no_known_class_are_listed():
    text = "u/B effect mail i ts=0; u/B effect mail i; result e ok; merge u A; fork v A ts=500"
    audit = specaudit.audit(journal(text), live="1m")
    assert audit.verdict == "pass"
    counts, unclassed = audit.summary.blind_spots
    assert (
        "1 piece of work began before the slice and 1 piece of work went on into its last 60 s"
        in counts
    )
    assert unclassed.startswith("the calls of mail were not judged")
    assert "specaudit init" in unclassed
    [note] = specaudit.audit(journal(f"effect mail j ts=0; {text}")).notes
    assert "specaudit init" in note


def test_branches_that_are_named_before_their_unit_is():
    assert specaudit.audit([{"type": "note", "unit": "", "branch": "", "ts": 1}], live=5)
    assert rules("A write x ts=0; B write x; merge u A; rollback B; A read x", live=5) == []


def test_a_bad_line_that_names_an_earlier_unit_is_an_error_like_any_other(tmp_path):
    path = write_journal(tmp_path / "run.jsonl", journal("u/A effect mail; write x ts=1"))
    plan = specaudit.plan_repairs(path, live=5)
    assert [error.line for error in plan.errors] == [1]


def test_flushes_of_units_from_before_the_slice_are_not_one_intent():
    text = "register mail deferred; effect mail receipt ts=0; effect mail receipt ts=1; note ts=99"
    assert (rules(text), rules(text, live=5)) == (["duplicate-effect"], [])


def test_a_slice_needs_times():
    [error] = specaudit.audit(journal("fork u A"), live=5).errors
    assert "--live needs times" in error.message


def test_only_a_torn_first_or_last_line_is_no_error(tmp_path):
    whole = write_journal(tmp_path / "run.jsonl", journal("write x ts=1;" * 4)).read_text()
    for text, errors in ((whole[5:-9], []), (whole[:50] + whole[60:], [2])):
        (tmp_path / "run.jsonl").write_text(text)
        assert [e.line for e in specaudit.audit(tmp_path / "run.jsonl", live=5).errors] == errors


@pytest.mark.parametrize(
    ("text", "seconds"), [("90", 90), ("1.5m", 90), ("1h 30 min", 5400), ("500ms", 0.5)]
)
def test_durations(text, seconds):
    spot, short = specaudit.audit(journal("fork u A ts=1"), live=text).summary.blind_spots
    assert f"its last {seconds:,g} s" in spot
    assert "none of its work was judged in full" in short


@pytest.mark.parametrize("text", ["", "soon", "-5s", "5x", "run.jsonl"])
def test_what_is_no_duration(text):
    with pytest.raises(specaudit.UsageError, match="takes a duration"):
        specaudit.audit(journal("write x ts=1"), live=text)


@pytest.mark.parametrize(
    ("text", "looks_cut"),
    [
        (ORPHAN, True),
        ("A write x unit=u ts=1; write y ts=2", True),
        (f"{ORPHAN} note ts=900", False),
    ],
)
def test_without_the_option_a_journal_that_looks_cut_says_so(text, looks_cut):
    audit = specaudit.audit(journal(text))
    assert not audit
    assert any("--live" in note for note in audit.notes) == looks_cut


@pytest.mark.slow
def test_plan_and_trace_take_a_slice(tmp_path):
    text = f"{ORPHAN} old/C write x ts=103; fork v A,B ts=500; v/B effect hold j key=j; merge v A"
    path = write_journal(tmp_path / "run.jsonl", journal(text))
    plan = json.loads(run("plan", path, "--live", "1m", "--format", "json").stdout)
    assert ([entry["intent"] for entry in plan["compensate"]], plan["open"]) == (["i"], [])
    steps = specaudit.trace_steps(path, effect="hold", live="1m").steps
    assert [step.line for step in steps if step.findings] == [5]
    what_if = specaudit.plan_repairs(path, winners={"v": "B"}, live="1m")
    assert ([r.facts["intent"] for r in what_if.repairs["compensate"]], what_if.errors) == (
        ["i"],
        [],
    )
