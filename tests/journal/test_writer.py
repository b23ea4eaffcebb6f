import json
import multiprocessing
import os
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import specaudit
from specaudit import JournalWriter
from specaudit.journal.events import EVENT_TYPES
from tests.support import ROOT, found


@pytest.fixture
def journal(tmp_path):
    with JournalWriter(tmp_path / "new" / "run.jsonl") as writer:
        yield writer


def lines(writer):
    return [json.loads(line) for line in writer.path.read_text().splitlines()]


def test_every_type_of_line_is_written_as_the_auditor_reads_it(journal):
    journal.journal(source="test", blind_spots=["the shell"])
    journal.register("hold", "compensable", compensator="release")
    journal.register("release", specaudit.EffectClass.IDEMPOTENT)
    journal.fork("u", ["A", "B"], reach=["hold"])
    sent = journal.effect("hold", intent=12, key="u:12", branch="B", outcome="unknown")
    journal.result(sent, "ok", receipt="r1")
    journal.defer("hold", "13", branch="B")
    journal.write("x", "v2", branch="B")
    journal.read("x", "v2", branch="A")
    journal.note("thinking", branch="A", cost=3)
    journal.rollback("B", restored={"x": None})
    journal.merge("u", "A")
    journal.compensate(sent, key="undo")
    assert {line["type"] for line in lines(journal)} == set(EVENT_TYPES)
    assert found(journal.path) == [(9, "aborted-read")]


def test_a_line_says_when_and_where_it_was_made_unless_told(journal):
    here = sys._getframe().f_lineno
    journal.note("one")
    journal.note("two", at="agent.py:3", ts=None)
    one, two = lines(journal)
    assert one["at"].endswith(f"test_writer.py:{here + 1}")
    assert one["ts"] > 1e9
    assert two == {"type": "note", "text": "two", "at": "agent.py:3"}


@pytest.mark.parametrize("opener", [JournalWriter, specaudit.SpeculationGuard])
def test_at_starts_from_where_the_journal_was_opened(opener, tmp_path, monkeypatch):
    def places(start, then):
        monkeypatch.chdir(start)
        with opener(tmp_path / f"{start.name}.jsonl") as journal:
            monkeypatch.chdir(then)
            journal.note("here")
        return lines(journal)[-1]["at"].rpartition(":")[0]

    assert places(tmp_path, ROOT) == __file__
    assert places(ROOT, tmp_path) == "tests/journal/test_writer.py"


def test_args_that_json_has_no_form_for_stay_comparable(journal):
    journal.effect("pay", args=float("nan"))
    journal.defer("pay", "x", args={"to": [set("fedcba")], "limit": float("inf")})
    written = [line["args"] for line in lines(journal)]
    assert written == ["nan", {"to": [list("abcdef")], "limit": "inf"}]


def test_a_synced_journal_has_its_name_on_the_disk_too(tmp_path, monkeypatch):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda file: synced.append(os.fstat(file).st_ino))
    with JournalWriter(tmp_path / "run.jsonl", sync=True) as journal:
        journal.note()
    assert synced == [tmp_path.stat().st_ino, journal.path.stat().st_ino]


def test_a_new_journal_is_private(journal):
    assert stat.S_IMODE(journal.path.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("call", "complaint"),
    [
        (lambda j: j.note(branch_id="A"), "did you mean 'branch'"),
        (lambda j: j.effect("pay"), "'intent' or 'args'"),
        (lambda j: j.effect("pay", intent="x", outcome="done"), "use ok, failed, unknown"),
        (lambda j: j.effect("pay", args=object()), "cannot be written as JSON"),
        (lambda j: j.register("pay", "safe"), "use pure, deferred"),
    ],
)
def test_a_bad_line_is_refused_where_it_is_made(journal, call, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        call(journal)
    assert lines(journal) == []


@pytest.mark.parametrize("url", ["postgresql://app:hunter2@127.0.0.1/db", "s3://logs/run.jsonl"])
def test_a_url_is_never_taken_for_a_folder(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mistake in url, Path(url):
        with pytest.raises(ValueError, match="path of a file"):
            JournalWriter(mistake)
    assert list(tmp_path.iterdir()) == []


def test_a_closed_writer_says_so(journal):
    journal.close()
    with pytest.raises(ValueError, match="is closed"):
        journal.note()


def test_a_line_is_not_joined_to_a_torn_one(journal):
    journal.note("one")
    with journal.path.open("a") as file:
        file.write('{"type":"no')
    journal.note("two")
    assert [error.line for error in specaudit.audit(journal.path).errors] == [2]
    assert json.loads(journal.path.read_text().splitlines()[2])["text"] == "two"


def test_a_full_disk_leaves_no_half_line(tmp_path):
    program = """
import resource, signal, specaudit
signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
journal = specaudit.JournalWriter("run.jsonl")
while True:
    journal.write("x" * 200)
"""
    ended = subprocess.run([sys.executable, "-Bc", program], cwd=tmp_path, capture_output=True)
    assert b"File too large" in ended.stderr
    assert found(tmp_path / "run.jsonl") == []


def write_from_threads(writer, name):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda n: writer.note(f"{name} {n} " + "x" * 9000), range(60)))


@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("start", ["fork", "spawn"])
@pytest.mark.slow
def test_threads_and_processes_share_one_journal(journal, start):
    context = multiprocessing.get_context(start)
    children = [context.Process(target=write_from_threads, args=(journal, n)) for n in "ab"]
    for child in children:
        child.start()
    write_from_threads(journal, "c")
    for child in children:
        child.join()
    assert len({line["text"] for line in lines(journal)}) == 180
