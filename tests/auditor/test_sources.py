"""Each file's source is told by its content, and nothing in a folder is left out in silence."""

import gzip
import json
import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing, suppress
from pathlib import Path

import pytest

import specaudit
from specaudit.files import zstd
from specaudit.inputs import find_inputs
from tests.faulty_journals import clean, duplicate
from tests.support import COMMAND, ROOT, SAMPLES, line, run, write_journal

pytestmark = pytest.mark.usefixtures("project")

DATA = ROOT / "tests" / "adapters" / "data"
RECORDS = ROOT / "tests" / "records"
CASES = json.loads((RECORDS / "manifest.json").read_text())
TRACE = DATA / "otlp" / "retry.jsonl"


def journal(name, events):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_journal(Path(name), events)


def rules(audit):
    assert audit.errors == []
    return sorted({finding.rule for finding in audit.findings})


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["case"])
def test_each_real_recording_is_told_by_its_content(case):
    inputs = find_inputs(RECORDS / case["case"], config=specaudit.Config())
    assert ({source.format for source in inputs.sources}, inputs.errors) == ({case["from"]}, [])


def test_a_folder_may_mix_sources():
    shutil.copytree(DATA / "temporal", "runs/temporal")
    shutil.copy(TRACE, "runs/spans.log")
    shutil.copy(DATA / "langgraph" / "format-1.jsonl", "runs/record")
    journal("runs/own.jsonl", duplicate())
    audit = specaudit.audit("runs")
    assert (audit.errors, audit.skipped, audit.summary.histories) == ([], [], 4)
    assert {"langgraph", "otlp", "temporal"} <= set(audit.summary.sources)
    assert "runs/own.jsonl" in {finding.file for finding in audit.findings}


@pytest.mark.parametrize(
    "name", ["a.ndjson", "a.json", "a.log", "a.jsonl.1", "a.jsonl.2030-01-31", "a", "a.data"]
)
def test_a_journal_under_any_name_is_audited(name):
    journal("runs/clean.jsonl", clean())
    journal(f"runs/{name}", duplicate())
    assert rules(specaudit.audit("runs")) == ["duplicate-effect"]


def test_what_is_no_journal_or_record_is_listed():
    faulty = journal("runs/clean.jsonl", clean()).read_text() + json.dumps(duplicate()[0])
    others = {
        "README.md": f"A journal:\n\n```json\n{faulty}\n```\n",
        "app.py": f"LINES = [\n    {json.dumps(duplicate()[0])},\n]\nKEY = '\"resourceSpans\":'",
        "chat.ndjson": '{"type":"user"}\n{"type":"result","subtype":"success"}\n',
        "empty.log": "",
        "access.log": 'INFO:root:{"type":"read","resource":"/a"}\nINFO:root:{"type":"login"}\n',
        "game.log": 'DEBUG {"item":{"type":"effect","effect":"poison"}}\n',
        "hooks.log": 'got {"type":"fork","repo":"x","branches":3}\n',
        "notes.csv": 'id,payload\n1,"{""type"":""note"",""text"":""Buy milk""}"\n',
        "package.json": '{"type": "module"}',
        "tasks.ndjson": '{"type":"note","text":"Buy milk"}\n{"type":"todo"}\n',
    }
    for name, text in others.items():
        Path("runs", name).write_text(text)
    with closing(sqlite3.connect("runs/vault")) as database:
        database.execute("CREATE TABLE orders (id)")
    os.mkfifo("runs/pipe")
    os.symlink("gone", "runs/latest.log")
    journal("runs/node_modules/theirs.jsonl", duplicate())
    audit = specaudit.audit("runs")
    assert audit.verdict == "pass"
    names = [*others, "latest.log", "node_modules/", "pipe", "vault"]
    assert audit.skipped == sorted(f"runs/{name}" for name in names)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["text", "json", "markdown", "sarif", "junit", "github", "html"])
def test_our_own_reports_in_the_folder_are_skipped_and_each_format_says_so(name):
    journal("runs/a.jsonl", duplicate())
    run("check", "runs", "--format", f"{name}=runs/report.json")
    result = run("check", "runs", "--format", name)
    assert (result.returncode, "runs/report.json" in result.stdout) == (1, True)


def test_a_damaged_jsonl_file_is_an_error_and_not_skipped():
    journal("runs/clean.jsonl", clean())
    Path("runs/torn.jsonl").write_text('{"type":"eff')
    assert [error.file for error in specaudit.audit("runs").errors] == ["runs/torn.jsonl"]


def test_a_collectors_protobuf_file_is_called_binary():
    Path("spans.pb").write_bytes(b"\0\0\0\x14\n\x12\n\x10\n\x0e\n\x0cservice.name")
    [error] = specaudit.audit("spans.pb").errors
    assert "protobuf" in error.message


def test_a_journal_is_not_taken_for_what_its_args_hold():
    events = duplicate(args={"resourceSpans": [], "fact": "opened"})
    path = Path("run.jsonl")
    path.write_text("".join(json.dumps(event, sort_keys=True) + "\n" for event in events))
    assert rules(specaudit.audit(path)) == ["duplicate-effect"]


def test_sources_of_two_kinds_are_not_one_history():
    with pytest.raises(specaudit.UsageError, match="cannot be one history"):
        specaudit.audit([TRACE, journal("run.jsonl", clean())], together=True)


@pytest.mark.slow
@pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])
def test_the_source_of_standard_input_is_told_too(pack):
    command = [*COMMAND, "check", "-", "--format", "json"]
    result = subprocess.run(command, input=pack(TRACE.read_bytes()), capture_output=True)
    expected = [finding.message for finding in specaudit.audit(TRACE).findings]
    assert [finding["message"] for finding in json.loads(result.stdout)["findings"]] == expected
    assert expected


def test_the_collectors_zstd_batches():
    frames = [zstd.compress(batch) for batch in TRACE.read_bytes().splitlines()]
    packed = b"".join(len(frame).to_bytes(4) + frame for frame in frames)
    Path("traces.json").write_bytes(packed)
    assert specaudit.audit("traces.json").summary == specaudit.audit(TRACE).summary
    Path("traces.json").write_bytes(packed + packed[:20])
    assert "cut short" in str(specaudit.audit("traces.json").errors)


class TestParts:
    FORK = line("fork", unit="u", branches=["A", "B"])
    MERGE = line("merge", unit="u", winners=["B"])

    @staticmethod
    def send(branch, **fields):
        return line("effect", branch=branch, effect="mail", intent="notice", **fields)

    def audit(self, *files):
        for number, events in enumerate(files):
            journal(f"runs/{number}.jsonl", events)
        return specaudit.audit("runs", select="duplicate-effect")

    def test_a_journal_for_each_branch(self):
        audit = specaudit.audit(SAMPLES / "per-branch")
        assert rules(audit) == ["aborted-read"]
        assert "--together" in audit.notes[0]

    @pytest.mark.parametrize("merges", [1, 2])
    def test_the_same_fork_and_different_branches(self, merges):
        first = [self.FORK, self.send("A"), self.MERGE][: 1 + merges]
        audit = self.audit(first, [self.FORK, self.send("B"), self.MERGE], clean())
        assert (rules(audit), audit.summary.histories) == (["duplicate-effect"], 2)
        assert audit.summary.branches == 4

    def test_each_process_logs_the_fork_as_it_starts(self):
        audit = self.audit(
            [self.FORK | {"ts": 1}, self.send("A", ts=2)],
            [self.FORK | {"ts": 5}, self.send("B", ts=6), self.MERGE],
        )
        assert (rules(audit), audit.summary.branches) == (["duplicate-effect"], 2)

    @pytest.mark.parametrize(
        "other",
        [
            [FORK, line("effect", branch="B", effect="mail", intent="notice"), MERGE],
            [FORK, line("note", branch="A"), line("merge", unit="u", winners=["A"])],
            [FORK, line("note", branch="A"), line("note", branch="B")],
            [FORK | {"ts": 50}, line("note", branch="A"), MERGE],
            [FORK | {"checkpoint": "K2"}, line("note", branch="A")],
            [line("fork", unit="u", branches=["C", "D"]), line("note", branch="C")],
        ],
        ids=["same branch", "other winner", "whole", "later", "other checkpoint", "other fork"],
    )
    def test_runs_that_only_share_a_units_name_stay_apart(self, other):
        fork = self.FORK | {"ts": 1, "checkpoint": "K1"}
        audit = self.audit([fork, self.send("B", ts=2), self.MERGE], other)
        assert (rules(audit), audit.summary.histories, audit.notes) == ([], 2, [])

    def test_finished_runs_that_each_have_a_trunk_stay_apart(self):
        runs = [[self.FORK, line("note", branch=b), self.MERGE, self.send(None)] for b in "AB"]
        audit = self.audit(*runs)
        assert (rules(audit), audit.summary.histories) == ([], 2)

    def test_runs_at_one_time_with_branches_of_their_own_stay_apart(self):
        runs = [
            [line("fork", unit="u", branches=list(names), ts=1), self.send(names[0], ts=2)]
            for names in ("AB", "CD")
        ]
        audit = self.audit(*runs)
        assert (rules(audit), audit.summary.histories) == ([], 2)

    def test_a_folder_of_small_runs_with_one_units_name_is_no_history(self):
        summary = specaudit.audit(ROOT / "tests" / "cases").summary
        assert summary.histories == summary.files

    @pytest.mark.slow
    def test_a_guard_that_recovers_a_unit_which_another_has_since_run(self):
        script = """
import os
from specaudit import EffectSpec, SpeculationGuard
def guard(path):
    guard = SpeculationGuard(path)
    release = EffectSpec("release", "idempotent", lambda _: None)
    guard.register_effect(EffectSpec("hold", "compensable", lambda _: None, compensator=release))
    guard.recover()
    return guard
def run(path):
    with guard(path) as own, own.fork("order-7", ["A", "B"]) as unit:
        unit["B"].call("hold", "seat", {})
        if path == "dies.jsonl":
            os._exit(9)
        own.commit(unit["B"])
run("earlier.jsonl")
if not os.fork():
    run("dies.jsonl")
os.wait()
run("meanwhile.jsonl")
guard("dies.jsonl").close()
"""
        subprocess.run([sys.executable, "-c", script], check=True)
        audit = specaudit.audit(".")
        assert (audit.verdict, audit.summary.histories) == ("fail", 2)

    def test_a_trace_that_was_rotated_into_two_files(self):
        spans = [
            {"resourceSpans": [{"scopeSpans": [{"spans": [span]}]}]}
            for batch in map(json.loads, TRACE.read_text().splitlines())
            for resource in batch["resourceSpans"]
            for scope in resource["scopeSpans"]
            for span in scope["spans"]
        ]
        journal("runs/spans.jsonl", spans[::2])
        journal("runs/spans.jsonl.1", spans[1::2])
        whole, parts = specaudit.audit(TRACE), specaudit.audit("runs")
        assert (parts.summary.histories, rules(parts)) == (1, rules(whole))

    def test_copies_of_a_trace_stay_apart(self):
        audit = specaudit.audit([shutil.copy(TRACE, "a.jsonl"), shutil.copy(TRACE, "b.jsonl")])
        assert audit.summary.histories == 2


@pytest.mark.slow
class TestRecords:
    @staticmethod
    def app(*, fails):
        from langchain_core.tools import tool
        from langgraph.graph import START, StateGraph

        @tool
        def charge(order: str) -> str:
            """Charge."""
            return "ok"

        def pay(_):
            charge.invoke({"order": "o1"})
            if fails:
                raise RuntimeError

        return StateGraph(dict).add_node(pay).add_edge(START, "pay")

    def record(self, path, saver, given, *, fails=False):
        graph = self.app(fails=fails).compile(saver)
        with specaudit.record(path), suppress(RuntimeError):
            graph.invoke(given, {"configurable": {"thread_id": "t"}})

    def test_one_that_continues_anothers_checkpoint_is_its_part(self):
        from langgraph.checkpoint.memory import InMemorySaver

        saver = InMemorySaver()
        self.record("1.jsonl", saver, {}, fails=True)
        self.record("2.jsonl", saver, None)
        self.record("3.jsonl", InMemorySaver(), {})
        audit = specaudit.audit(".", select="duplicate-effect")
        assert (rules(audit), audit.summary.histories) == (["duplicate-effect"], 2)

    def test_an_old_recording_meets_no_requirement_for_a_new_one(self):
        from langgraph.checkpoint.memory import InMemorySaver

        saver = InMemorySaver()
        self.record("run.jsonl", saver, {})
        self.record("run.jsonl", saver, None)  # it has nothing left to do
        assert specaudit.audit("run.jsonl", require_effects=["charge"]).errors == []
        with specaudit.record("run.jsonl"):
            pass
        [error] = specaudit.audit("run.jsonl", require_effects=["charge"]).errors
        assert "newest recording" in error.message
        text = Path("run.jsonl").read_text()
        piped = run("check", "-", "--require-effect", "charge", input=text)
        assert (piped.returncode, "newest recording" in piped.stdout + piped.stderr) == (2, True)


@pytest.mark.slow
def test_a_large_audit_costs_the_program_none_of_its_own_clean_up():
    script = """
import gc, weakref, specaudit
class Log:
    def __init__(self, name):
        self.file, self.itself = open(name, "w"), self
        self.file.write("kept")
class Last:
    def __del__(self):
        print("finalised")
frozen = gc.get_freeze_count()  # none, except on Python 3.12
log, last = Log("in a cycle"), Last()
events = [{"type": "write", "resource": number} for number in range(120_000)]
dropped = weakref.ref(specaudit.audit(events).audited[0].graph.trunk.packed)
audit = specaudit.audit(events)
print(dropped(), gc.isenabled(), gc.get_freeze_count() <= frozen)
"""
    said = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert (said, Path("in a cycle").read_text()) == ("None True True\nfinalised\n", "kept")


NOISE = [f"loading plugin {number}" for number in range(8000)]  # far more than 64 KiB
LOGS = {
    "app.log": "\n".join,
    "compose.log": lambda lines: "\n".join(f"web-1  | {line}" for line in lines),
    "3fa8-json.log": lambda lines: "\n".join(json.dumps({"log": f"{x}\n"}) for x in lines),
    "export.json": lambda lines: json.dumps({"events": [{"message": x} for x in lines]}, indent=1),
    "export.csv": lambda lines: (
        "timestamp,message\n" + "".join('1,"{}"\n'.format(x.replace('"', '""')) for x in lines)
    ),
}


@pytest.mark.parametrize("name", LOGS)
def test_a_log_whose_first_event_comes_late_is_audited(name):
    journal("runs/clean.jsonl", clean())
    Path("runs", name).write_text(LOGS[name](NOISE))
    assert specaudit.audit("runs").skipped == [f"runs/{name}"]
    Path("runs", name).write_text(LOGS[name]([*NOISE, *map(json.dumps, duplicate())]))
    audit = specaudit.audit("runs")
    assert {finding.rule for finding in audit.findings} == {"duplicate-effect"}
    assert ["8,000 lines of other output" in error.message for error in audit.errors] == [True]


def test_a_trace_that_starts_late_in_a_log_is_not_skipped():
    journal("runs/clean.jsonl", clean())
    Path("runs/app.log").write_text("\n".join([*NOISE, TRACE.read_text()]))
    assert [error.file for error in specaudit.audit("runs").errors] == ["runs/app.log"]


def test_a_misspelt_option_of_the_api_is_refused():
    with pytest.raises(TypeError, match="ledger"):
        specaudit.plan_repairs(journal("run.jsonl", clean()), ledger="charge=export.csv")


@pytest.mark.parametrize("form", ['{{"level":"info","data":{}}}', 'level="info" data={}'])
def test_a_journal_in_an_unknown_wrapper_is_an_error_and_not_skipped(form):
    journal("runs/clean.jsonl", clean())
    Path("runs/app.log").write_text("\n".join(form.format(json.dumps(e)) for e in duplicate()))
    assert [error.file for error in specaudit.audit("runs").errors] == ["runs/app.log"]
