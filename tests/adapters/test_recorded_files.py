"""Recorded histories and traces, whole and damaged. No server is needed."""

import base64
import gzip
import json
import shutil
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.adapters.agents import BEST_OF, POLICY
from tests.adapters.support import DATA, audit, duplicates, errors, rules

RACE = (DATA / "temporal.toml").read_text()
TRACES = (DATA / "otlp.toml").read_text()
SAMPLES = {
    "temporal": (DATA / "temporal" / "cand-C.json", RACE.partition("[speculation")[0]),
    "otlp": (DATA / "otlp" / "best-of-three.jsonl", TRACES),
    "langgraph": (DATA / "langgraph" / "format-1.jsonl", POLICY + BEST_OF),
}


@pytest.fixture
def race():
    return Path(shutil.copytree(DATA / "temporal", "race"))


def test_the_recorded_race(race):
    result = audit(race, "temporal", RACE)
    assert rules(result) == {"duplicate-effect": 5, "irreversible-effect": 1, "orphaned-effect": 1}
    assert {finding.effect for finding in duplicates(result)} == {"charge"}
    [late] = [finding for finding in result.findings if finding.rule == "orphaned-effect"]
    assert (late.effect, late.branch, late.certain) == ("slow_notify", "cand-C", False)
    assert '"eventId": "11"' in Path(late.file).read_text().splitlines()[late.line - 1]


def test_a_run_that_was_exported_twice_counts_once(race):
    shutil.copy(race / "race.run1.json", race / "again.json")
    assert len(duplicates(audit(race, "temporal", RACE))) == 5


@pytest.mark.parametrize(
    ("missing", "command"),
    [
        ("race.run1.json", "-w race -r 01a2d5d2-5e95-7257-9086-261ce3cc65e0"),
        ("cand-B.json", "-w cand-B -r 01a2d5d2-5eae-7112-ab68-6ee0907892b4"),
        ("race.*", "-w race -r 01a2d5d2-5e95-7257-9086-261ce3cc65e0"),
    ],
)
def test_a_missing_history_is_an_error_that_says_what_to_export(race, missing, command):
    for file in race.glob(missing):
        file.unlink()
    assert f"temporal workflow show {command} -o json" in errors(audit(race, "temporal", RACE))


def test_a_child_that_was_exported_before_it_closed(race):
    events = json.loads((race / "cand-B.json").read_text())["events"]
    (race / "cand-B.json").write_text(json.dumps({"events": events[:11]}))
    assert "-w cand-B" in errors(audit(race, "temporal", RACE))


def test_an_encrypted_payload_is_an_error_only_where_it_is_needed(race):
    plain, secret = (
        base64.b64encode(name).decode() for name in (b"json/plain", b"binary/encrypted")
    )
    for file in race.iterdir():
        file.write_text(file.read_text().replace(plain, secret))
    assert "--codec-endpoint" in errors(audit(race, "temporal", RACE))
    blind = '[effects."*"]\nclass = "pure"\n[effects.charge]\nclass = "irreversible"\nidentity = []'
    result = audit(race, "temporal", blind)
    assert (len(result.findings), "which local activity" in errors(result)) == (5, True)


def test_the_recorded_retry():
    result = audit(DATA / "otlp" / "retry.jsonl", "otlp", TRACES)
    assert rules(result) == {"duplicate-effect": 4}
    mails = [finding for finding in result.findings if finding.effect == "send_email"]
    assert ["failed sibling" in finding.message for finding in mails] == [True, True]


def test_the_recorded_best_of_three():
    assert rules(audit(DATA / "otlp" / "best-of-three.jsonl", "otlp", TRACES)) == {
        "aborted-read": 1,
        "leaked-write": 1,
        "duplicate-effect": 2,
        "irreversible-effect": 3,
    }


def values_of(path):
    text = path.read_text()
    return (
        [json.loads(text)] if path.suffix == ".json" else list(map(json.loads, text.splitlines()))
    )


SAVED_AS = {
    "a.json": lambda values: "\n".join(json.dumps(v, indent=1) for v in values).encode(),
    "b.json": lambda values: "\r\n\r\n".join(map(json.dumps, values)).encode("utf-8-sig"),
    "c.json": lambda values: "\n".join(json.dumps(v, indent=1) for v in values).encode("utf-16"),
    "d.json.gz": lambda values: gzip.compress("\n".join(map(json.dumps, values)).encode()),
}


@pytest.mark.parametrize("name", SAVED_AS)
@pytest.mark.parametrize("source_format", SAMPLES)
def test_a_file_reads_the_same_however_it_was_saved(source_format, name):
    path, policy = SAMPLES[source_format]
    Path(name).write_bytes(SAVED_AS[name](values_of(path)))
    saved, clean = audit(name, source_format, policy), audit(path, source_format, policy)
    assert (rules(saved), saved.summary.events) == (rules(clean), clean.summary.events)


@pytest.mark.parametrize("content", [b"", b"hello\n" * 50, b"{}", b"[" * 10**5, b"\xff\x00\x01 \n"])
@pytest.mark.parametrize("source_format", SAMPLES)
def test_a_file_that_is_something_else_gets_one_error(source_format, content):
    Path("file").write_bytes(content)
    assert len(audit("file", source_format).errors) == 1


@pytest.mark.parametrize("source_format", SAMPLES)
def test_a_file_that_is_cut_short_is_an_error(source_format):
    path, policy = SAMPLES[source_format]
    Path("cut").write_bytes(path.read_bytes()[:-30])
    assert "cut short" in errors(audit("cut", source_format, policy))


def test_a_record_of_a_later_format_is_refused():
    Path("run.jsonl").write_text('{"fact": "opened", "version": 99}\n{"fact": "new"}\n')
    assert errors(audit("run.jsonl", "langgraph")).endswith("upgrade specaudit")


def slots(value):
    """Every (container, key) in a JSON value."""
    keys = (
        value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    )
    for key in keys:
        yield value, key
        yield from slots(value[key])


@pytest.mark.parametrize("source_format", SAMPLES)
@settings(max_examples=150, deadline=None, suppress_health_check=list(HealthCheck))
@given(random=st.randoms(use_true_random=True))
def test_no_damage_crashes_a_reader(source_format, random):
    path, policy = SAMPLES[source_format]
    values = values_of(path)
    places = list(slots(values))
    for holder, key in random.sample(places, 4):
        other, other_key = random.choice(places)
        twin = other[other_key] if isinstance(other[other_key], str) else "x"
        holder[key] = random.choice([None, [], {}, -1, 10**30, "", [[]], True, twin, twin])
    Path("damaged").write_text("\n".join(map(json.dumps, values)))
    assert "itself failed" not in str(audit("damaged", source_format, policy).errors)


def test_calls_nested_past_the_limit_are_refused():
    facts = [{"fact": "opened", "version": 1, "id": "o"}]
    for depth in range(600):
        call = {"fact": "call", "id": f"c{depth}", "tool": "mail", "args": {}}
        facts.append(call | {"frame": f"c{depth - 1}" if depth else None})
    Path("run.jsonl").write_text("\n".join(map(json.dumps, facts)))
    assert "limit of 500" in errors(audit("run.jsonl", "langgraph"))


@pytest.mark.parametrize(
    ("path", "policy", "words"),
    [
        ("temporal", RACE, "give the activity maximum_attempts = 1"),
        ("temporal", RACE, "send a key made of the workflow id"),
        ("otlp/retry.jsonl", TRACES, "give the call a node, a @task or a Send of its own"),
        ("otlp/best-of-three.jsonl", "", "a parallel task, cand, made the same call"),
    ],
)
def test_a_repeat_comes_with_the_frameworks_own_remedy(path, policy, words):
    result = audit(DATA / path, path.partition("/")[0], policy)
    assert any(words in finding.message + finding.fix for finding in duplicates(result))
