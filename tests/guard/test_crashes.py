import json
import os
import shutil
import signal
import sqlite3
import stat
import subprocess
import sys
from collections import Counter
from contextlib import closing
from datetime import datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from uuid import uuid4
from zoneinfo import ZoneInfo

import pytest

from specaudit import (
    EffectSpec,
    JournalError,
    JournalWriter,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
)
from tests.guard import doomed
from tests.guard.world import Crash, crash, failing
from tests.support import ROOT, found


def assert_ended_right(folder):
    done = Counter((effect, what) for effect, what, _ in doomed.ledger(folder))
    for effect, what in list(done):
        if effect == "release":
            done["hold", what] -= done.pop((effect, what))
    assert {call: count for call, count in done.items() if count} == {
        ("hold", "room"): 1,
        ("hold", "seat B"): 1,
        ("email", "short notice from B"): 1,
        ("capture", "payment by B"): 1,
    }
    state = folder / "state"
    files = {
        p.relative_to(state).as_posix(): p.read_text() for p in state.rglob("*") if p.is_file()
    }
    assert files == {"config": "base+B", "plans/B": "B", "old": "edited"}
    assert found(folder / "run.jsonl") == []


@pytest.mark.slow
@pytest.mark.parametrize("death", ["kill", "power cut"])
def test_a_process_killed_at_every_step_loses_and_repeats_nothing(death, tmp_path):
    program = [sys.executable, "-m", "tests.guard.doomed", tmp_path, death]
    subprocess.run(program, cwd=ROOT, check=True)
    folders = sorted(tmp_path.iterdir(), key=lambda folder: int(folder.name))
    assert len(folders) > 120
    for folder in folders:
        doomed.run_to_the_end(folder)
        assert_ended_right(folder)


@pytest.mark.parametrize(
    ("effect_class", "options", "waits"),
    [
        ("pure", {}, [0, 0]),
        ("deferred", {}, [0, 0]),
        ("compensable", {"compensator": "unhold"}, [1, 0]),
        ("compensable", {"compensator": "unhold", "key_ttl": 60}, [2, 0]),
        ("compensable", {"compensator": "unhold", "keyless": True}, [2, 0]),
    ],
)
def test_a_call_syncs_the_journal_only_for_what_cannot_be_learnt_again(
    effect_class, options, waits, world, tmp_path, monkeypatch
):
    syncs = []
    monkeypatch.setattr(os, "fsync", lambda file: syncs.append(os.fstat(file).st_ino))
    with world.register(SpeculationGuard(tmp_path / "run.jsonl")) as guard:
        guard.register_effect(EffectSpec("it", effect_class, lambda request: 0, **options))
        for branch, expected in zip(guard.fork("u", 2), waits, strict=True):
            syncs.clear()
            branch.call("it", "shared")
            assert syncs.count(guard.path.stat().st_ino) == expected


@pytest.mark.parametrize("days", [0, 30])
@pytest.mark.parametrize("stored", ["stopped_mid_run", "stopped_in_format_2"])
def test_a_run_that_an_earlier_release_left_unfinished_is_recovered(
    stored, days, tmp_path, set_clock
):
    """Never write these files again: they stand for the journals that users already have."""
    folder = shutil.copytree(Path(__file__).parent / stored, tmp_path / "run")
    with closing(sqlite3.connect(folder / "run.jsonl.vault")) as vault:
        vault.executescript((folder / "vault.sql").read_text())
    stopped_at = json.loads((folder / "run.jsonl").read_text().splitlines()[-1])["ts"]
    set_clock(stopped_at + 60 + days * 86_400)
    with doomed.open_guard(folder) as guard:
        if days:  # the key of the undo that was in flight has expired
            with pytest.raises(OwedError, match="ask the service") as raised:
                guard.recover()
            [debt] = raised.value.debts
            keys = [key for *_, key in doomed.ledger(folder)]
            guard.resolve(debt, happened=debt.key in keys)
            guard.recover()
        else:
            assert guard.recover() == ["undecided"]
        assert guard.winners("order") == ["B"]
    assert_ended_right(folder)


@pytest.fixture
def stopped(guard, world, state):
    """A guard that died while it undid a loser, with the winner's email still queued."""
    unit = guard.fork("u", ["A", "B"])
    unit["A"].call("hold", "seat", {"card": "hunter2"})
    unit["A"].write("draft", "hunter2")
    unit["B"].call("email", "notice", {"to": ("a", "b")})
    world.fault = failing("crash")
    with pytest.raises(Crash):
        guard.commit(unit["B"])
    crash(guard)
    return guard.path


def test_new_work_waits_for_recovery(stopped, open_guard, world):
    guard = open_guard()
    with pytest.raises(SpeculationInvariantError, match=r"\(u\).*guard.recover"):
        guard.fork("next", 2)
    assert guard.recover() == []
    assert world.standing() == [("email", {"to": ("a", "b")})]
    with pytest.raises(SpeculationInvariantError, match="already merged"):
        guard.fork("u", ["A", "B"])


@pytest.mark.parametrize("tear", [b'{"type":"res', b"\0\0\0\0"])
def test_a_torn_last_line_is_dropped(stopped, open_guard, tear):
    stopped.write_bytes(stopped.read_bytes() + tear)
    open_guard().recover()
    assert found(stopped) == []


def test_a_finished_journal_that_was_cut_is_not_trusted_to_be_finished(stopped, open_guard, world):
    with open_guard() as guard:
        guard.recover()
    stopped.write_bytes(stopped.read_bytes()[:-20])
    guard = open_guard()
    with pytest.raises(OwedError, match=r"settle email \(notice\)"):
        guard.recover()
    guard.resolve(*guard.owed(), happened=True)
    assert (world.counts(), found(stopped)) == ({"email": 1}, [])


def test_damage_further_up_is_refused(stopped, open_guard):
    stopped.write_bytes(stopped.read_bytes().replace(b'"defer"', b'"defe\0"'))
    with pytest.raises(JournalError, match="damaged"):
        open_guard().recover()


def test_an_effect_that_is_no_longer_registered_is_owed(stopped, state):
    with SpeculationGuard(stopped, state) as guard, pytest.raises(OwedError) as raised:
        guard.recover()
    assert "no effect named 'unhold'" in str(raised.value)


def test_without_its_vault_a_guard_names_what_it_cannot_do(guard, open_guard, state, world):
    unit = guard.fork("u", 1)
    unit[1].call("hold", "seat")
    unit[1].write("draft", "x")
    crash(guard)
    Path(f"{guard.path}.vault").unlink()
    guard = open_guard()
    with pytest.raises(OwedError, match="not in the vault") as raised:
        guard.recover()
    assert [debt.action for debt in raised.value.debts] == ["restore", "undo"]
    for debt in raised.value.debts:
        guard.resolve(debt, happened=True)
    assert (guard.owed(), found(guard.path)) == ([], [])


def test_a_finished_journal_needs_no_vault(guard, open_guard):
    guard.write("config", 1)
    with guard.fork("u", 2) as unit:
        unit[1].write("config", 2)
        guard.commit(unit[1])
    guard.close()
    Path(f"{guard.path}.vault").unlink()
    guard = open_guard()
    assert (guard.recover(), guard.winners("u")) == ([], ["1"])
    with guard.fork("v", 2) as unit:
        unit[1].write("config", 3)
        guard.commit(unit[2])
    assert (guard.read("config"), found(guard.path)) == (2, [])


def test_a_one_shot_call_is_not_repeated_when_its_class_has_changed(guard, world):
    world.fault = failing("crash")
    with pytest.raises(Crash):
        guard.call("capture", "pay")
    crash(guard)
    with SpeculationGuard(guard.path) as later:
        later.register_effect(EffectSpec("capture", "idempotent", world.send))
        with pytest.raises(OwedError, match="never repeated"):
            later.recover()
    assert len(world.requests) == 1


def test_recovery_refuses_another_state(open_guard, tmp_path):
    guard = open_guard(tmp_path / "one")
    guard.fork("u", 1)[1].write("draft", "x")
    crash(guard)
    with pytest.raises(JournalError, match=r"writes to take back in .*one"):
        open_guard(tmp_path / "two")


def test_a_value_that_only_a_reader_kept_in_the_vault_goes_after_a_crash(guard, open_guard, state):
    state["x"] = "first"
    guard.fork("reader", 1)[1].read("x")
    with guard.fork("writer", 1) as unit:
        unit[1].write("x", "draft")
        unit.abort()
    crash(guard)
    with open_guard() as guard:
        guard.recover()
    open_guard(None).close()  # there is nothing to take back, so it needs no state
    guard = open_guard()
    guard.write("x", "second")
    guard.fork("u", 1)[1].write("x", "draft")
    crash(guard)
    open_guard().recover()
    assert state == {"x": "second"}


def test_an_edit_made_while_the_guard_was_down_is_kept(guard, open_guard, state):
    unit = guard.fork("u", 1)
    unit[1].write("a", "draft")
    unit[1].write("b", "draft")
    crash(guard)
    state["a"] = "edited"
    assert open_guard().recover() == ["u"]
    assert (state, found(guard.path)) == ({"a": "edited"}, [])


def test_values_are_never_in_the_journal_and_leave_the_vault(stopped, open_guard, tmp_path):
    assert b"hunter2" not in stopped.read_bytes()
    with open_guard() as guard:
        guard.recover()
        assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()} == {0o600}
    assert not any(b"hunter2" in path.read_bytes() for path in tmp_path.iterdir())


def test_somebody_elses_file_is_left_alone(tmp_path):
    with JournalWriter(tmp_path / "run.jsonl") as writer:
        writer.note("mine")
    with pytest.raises(JournalError, match="not begun by a guard"):
        SpeculationGuard(writer.path)
    assert list(tmp_path.iterdir()) == [writer.path]


def test_nothing_is_sent_once_the_journal_cannot_be_written(guard, open_guard, world, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    unit = guard.fork("u", 1)
    unit[1].call("hold", "one")
    with monkeypatch.context() as patch:
        patch.setattr("specaudit.guard.storage.local.append_whole", full)
        with pytest.raises(JournalError, match="No space left"):
            unit[1].call("hold", "two")
    with pytest.raises(JournalError, match="open a new one"):
        guard.commit(unit[1])
    open_guard().recover()  # another worker need not wait for this one to be closed
    guard.close()
    assert (len(world.applied), world.standing()) == (1, [])


def test_ctrl_c_aborts_the_unit_and_is_not_swallowed(guard, world, state):
    def work(branch):
        branch.write("draft", 1)
        branch.call("hold", "seat")
        os.kill(os.getpid(), signal.SIGINT)
        while True:
            branch.read("draft")

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), guard.fork("u", 1) as unit:
            unit.run(work)
    finally:
        signal.signal(signal.SIGINT, handler)
    assert (world.standing(), state, found(guard.path)) == ([], {}, [])


@pytest.mark.parametrize("replacement", ["nothing", "an empty file", "another journal"])
def test_a_vault_is_kept_for_its_journal_when_that_has_been_moved(
    open_guard, tmp_path, replacement
):
    guard = open_guard(root := tmp_path / "state")
    (root / "contract").write_text("the only copy")
    guard.fork("u", 1)[1].write("contract", "a draft")
    crash(guard)
    moved = guard.path.rename(tmp_path / "moved")
    if replacement == "an empty file":
        guard.path.touch()
    elif replacement == "another journal":
        SpeculationGuard(tmp_path / "other").close()
        (tmp_path / "other").rename(guard.path)
    with pytest.raises(JournalError, match=r"unfinished work \(u\).*Put that journal back"):
        open_guard(root)
    moved.replace(guard.path)
    assert open_guard(root).recover() == ["u"]
    assert (root / "contract").read_text() == "the only copy"


def test_a_journal_put_back_from_a_copy_still_has_its_files_restored(guard, open_guard, state):
    state["contract"] = "the only copy"
    earlier = guard.path.read_bytes()
    guard.fork("u", 1)[1].write("contract", "a draft")
    crash(guard)
    guard.path.write_bytes(earlier)
    open_guard().recover()
    assert state == {"contract": "the only copy"}


def test_a_vault_put_back_from_a_copy_learns_what_was_done_since(guard, open_guard):
    guard.close()
    earlier = (vault := Path(f"{guard.path}.vault")).read_bytes()
    with open_guard() as guard, guard.fork("u", 1) as unit:
        guard.commit(unit[1])
    vault.write_bytes(earlier)
    guard = open_guard()
    assert (guard.recover(), guard.winners("u")) == ([], ["1"])


def test_a_journal_that_is_moved_or_cut_under_a_worker_is_not_begun_again(guard, open_guard):
    moved = guard.path.rename(guard.path.with_name("rotated"))
    with pytest.raises(JournalError, match="running workers"):
        open_guard(None)
    os.truncate(moved, 0)
    with pytest.raises(JournalError, match="cut short"):
        guard.note("more")


def test_a_new_journal_may_be_begun_once_nothing_is_owed(guard, open_guard):
    with guard, guard.fork("u", 1) as unit:
        guard.commit(unit[1])
    guard.path.unlink()
    assert open_guard().winners("u") == []


class Seat(NamedTuple):
    row: int


class Payload:
    """Makes a folder when it is unpickled."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


def leave_owed(guard, world, args):
    unit = guard.fork("u", 1)
    unit[1].call("email", "first")
    unit[1].call("email", "second", args)
    world.fault = failing("crash")
    with pytest.raises(Crash):
        guard.commit(unit[1])
    crash(guard)


def test_recovery_runs_no_code_from_the_vault(guard, open_guard, world, tmp_path):
    leave_owed(guard, world, Payload(tmp_path / "ran"))
    with pytest.raises(OwedError, match="mkdir is not a plain type"):
        open_guard().recover()
    assert not (tmp_path / "ran").exists()


def test_recovery_rebuilds_plain_types_and_the_classes_that_are_named(guard, open_guard, world):
    now = datetime.now(ZoneInfo("UTC"))
    args = [now, now.date(), Decimal("9.10"), uuid4(), {1}, Path("a"), Counter("a"), Seat(12)]
    leave_owed(guard, world, args)
    with open_guard() as guard, pytest.raises(OwedError, match=r"Seat is not.*classes="):
        guard.recover()
    with world.register(SpeculationGuard(guard.path, classes=[Seat])) as guard:
        guard.recover()
    assert world.standing()[1] == ("email", args)


def test_a_mappings_values_are_limited_too(guard, open_guard, state):
    state["seat"] = Seat(12)
    guard.fork("u", 1)[1].write("seat", None)
    crash(guard)
    with pytest.raises(JournalError, match=r"Seat is not.*classes="):
        open_guard()
    with SpeculationGuard(guard.path, state, classes=[Seat]) as guard:
        guard.recover()
    assert state == {"seat": Seat(12)}
