"""What only PostgreSQL can do to a guard, and the commands that read its journal."""

import json
import socket
import threading
from contextlib import suppress
from pathlib import Path

import psycopg
import pytest

import specaudit
from specaudit import JournalError, OwedError, SpeculationGuard, TakenOverError
from tests.guard.postgres import PASSWORD
from tests.guard.world import failing
from tests.support import found, run

pytestmark = pytest.mark.slow


@pytest.fixture
def journal(postgres):
    return postgres.new_journal()


def test_a_unit_carries_on_through_a_restart(new_worker, world, postgres, journal):
    guard, other = new_worker(), new_worker()
    with guard.fork("u", 2) as unit:
        unit[1].call("hold", "seat")
        postgres.crash()
        threading.Timer(0.1, postgres.start).start()
        assert other.recover() == []
        unit[2].call("email", "notice")
        guard.commit(unit[2])
    assert (world.counts(), found(journal)) == ({"email": 1}, [])


def test_a_guard_outlives_an_outage_longer_than_its_lease(new_worker, world, postgres, journal):
    guard = new_worker(lease=0.2)
    unit = guard.fork("u", 1)
    unit[1].call("hold", "seat", "12C")
    postgres.crash()
    try:
        with pytest.raises(JournalError, match="cannot use postgresql://app@"):
            unit[1].call("hold", "unlogged")
    finally:
        postgres.start()
    with pytest.raises(TakenOverError):
        guard.commit(unit[1])
    with guard.fork("u", 1, wait=10) as unit:
        unit[1].call("hold", "other", "14A")
        guard.commit(unit[1])
    assert (world.standing(), found(journal)) == ([("hold", "14A")], [])


def test_a_commit_whose_reply_is_lost_counts_once(new_worker, world, journal):
    guard = new_worker()
    storage = guard._worker.storage
    send, tries = storage._run, []

    def lose_every_first_reply(statements):
        rows = send(statements)
        tries.append(statements)
        if len(tries) % 2:
            storage._db.close()
            raise psycopg.OperationalError("the connection is lost")
        return rows

    storage._run = lose_every_first_reply
    with guard.fork("u", 2) as unit:
        unit[1].call("hold", "seat")
        unit[2].defer("capture", "pay")
        guard.commit(unit[2])
    assert (world.counts(), guard.owed(), found(journal)) == ({"capture": 1}, [], [])


def test_names_are_only_data_and_values_leave_when_the_unit_ends(new_worker, world, journal):
    guard, name = new_worker(), "it's ? 100%s \\ é; --"
    with guard.fork(name, [name]) as unit:
        unit[name].call("hold", name, {f"{name}{n}": "\0" for n in range(500)})
        unit[name].note("\0")
        guard.commit(unit[name])
    with pytest.raises(ValueError, match="up to 2 kB"):
        guard.fork("".join(str(hash(str(n))) for n in range(1000)), 1)
    assert (new_worker().winners(name), found(journal)) == ([name], [])
    assert guard._worker.storage.query("SELECT * FROM payloads") == []


def test_shared_state_is_refused_with_the_reason(journal):
    with pytest.raises(JournalError, match="taken for dead"):
        SpeculationGuard(journal, state={})


def test_check_plan_and_trace_read_it_and_show_no_password(new_worker, world, journal, tmp_path):
    guard = new_worker()
    unit = guard.fork("u", 2)
    unit[1].call("hold", "seat")
    world.fault = failing(*["refused"] * 3)
    with suppress(OwedError):
        guard.commit(unit[2])
    outputs = [run("plan", journal), run("trace", journal, "--unit", "u")]
    for form in "text", "json", "sarif", "junit", "html", "markdown":
        outputs.append(run("check", journal, "--format", form, cwd=tmp_path))
        assert outputs[-1].returncode == 1
    for output in outputs:
        assert "hold" in output.stdout
        assert PASSWORD not in output.stdout + output.stderr + str(guard.path)
    assert json.loads(outputs[3].stdout)["findings"][0]["rule"] == "missing-compensation"


@pytest.mark.parametrize(
    ("url", "complaint"),
    [
        ("postgresql://app:hunter2@127.0.0.1:{port}/postgres", "authentication failed"),
        ("postgres://app@127.0.0.1:{port}/postgres?password=hunter2", "authentication failed"),
        ("postgresql+psycopg://app:hunter2@127.0.0.1:{closed}/postgres", "refused"),
        ("postgresql://app:a@hunter2@127.0.0.1:{port}/postgres", "percent-encode"),
        ("postgresql://app:hunter2/a@127.0.0.1:{port}/postgres", "percent-encode"),
        ("postgresql://app:hunter2%@127.0.0.1:{port}/postgres", "percent-encode"),
        ("postgresql://app:hunter2@127.0.0.1:{port}/postgres?typo=1", "check its parameters"),
    ],
)
def test_a_url_that_fails_says_why_without_its_password(url, complaint, postgres):
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        url = url.format(port=postgres.port, closed=unheard.getsockname()[1])
        with pytest.raises(JournalError, match=complaint) as raised:
            SpeculationGuard(url)
        [problem] = specaudit.audit(url).errors
    assert complaint in problem.message
    assert "hunter2" not in f"{raised.value} {problem}"


def test_a_database_with_no_journal_is_no_pass(journal):
    [problem] = specaudit.audit(journal).errors
    assert "no guard's journal" in problem.message


def test_a_url_is_never_taken_for_a_folder(journal, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for mistake in Path(journal), "mysql://app:hunter2@127.0.0.1/db":
        with pytest.raises(ValueError, match="postgresql:// URL"):
            SpeculationGuard(mistake)
    assert list(tmp_path.iterdir()) == []


def test_a_database_in_format_2_is_recovered(postgres, world, set_clock):
    """Never write this file again: it stands for the databases that users already have."""
    with psycopg.connect(postgres.database) as database:
        database.execute((Path(__file__).parent / "postgres_format_2.sql").read_text())
        last = "SELECT max((line::json ->> 'ts')::float) FROM specaudit.journal"
        [stopped_at] = database.execute(last).fetchone()
    set_clock(stopped_at + 60)
    with world.register(SpeculationGuard(postgres.database)) as guard:
        assert (guard.recover(), guard.winners("merged")) == (["undecided"], ["A"])
        with guard.resume("suspended") as unit:
            guard.commit(unit["A"])
    sent = [(request.effect, request.args) for request in world.requests]
    assert sorted(sent) == [("email", "merged"), ("email", "suspended"), ("unlease", "undecided")]
    assert found(postgres.database) == []
