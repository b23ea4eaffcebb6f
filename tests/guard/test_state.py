import os
import shelve
import sqlite3
import stat
import tracemalloc
from collections import UserDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

from specaudit import OwedError, SpeculationInvariantError, SpeculativeDivergenceError
from tests.guard.world import crash
from tests.support import found


def tainted(guard, *winners):
    with pytest.raises(SpeculativeDivergenceError) as raised:
        guard.commit(*winners)
    return [each.branch for each in raised.value.tainted]


def test_a_rollback_spares_everybody_elses_writes(guard, state):
    state.update(sibling=0, trunk=0, bypassed=0, deleted=0)
    with guard.fork("u", ["A", "B"]) as unit:
        for name in "sibling", "trunk", "bypassed", "new":
            unit["A"].write(name, "A")
        unit["A"].delete("deleted")
        unit["B"].write("sibling", "B")
        guard.write("trunk", "trunk")
        state["bypassed"] = "somebody"
        guard.commit(unit["B"])
    assert state == {"sibling": "B", "trunk": "trunk", "bypassed": "somebody", "deleted": 0}
    assert found(guard.path) == []


def test_reads_that_no_loser_changed_merge_at_once(guard, state):
    state.update(before=1, same=1)
    with guard.fork("u", ["A", "B"]) as unit:
        unit["B"].read("before")
        unit["B"].write("own", 5)
        for name, value in ("before", 2), ("same", 1), ("own", 5):
            unit["A"].write(name, value)
        assert (unit["B"].read("same"), unit["B"].read("own"), len(unit["B"].list())) == (1, 5, 3)
        assert guard.rollback_and_merge(unit["B"], rederive=pytest.fail) == [unit["B"]]
    assert found(guard.path) == []


def test_taint_spreads_to_a_fixed_point_and_writers_are_run_again_first(guard, state):
    def work(branch):
        if branch.name == "B":
            branch.write("early", "B")
            branch.write("late", branch.read("override", "clean"))
        elif branch.name != "E":
            return branch.read({"C": "late", "D": "early"}[branch.name])
        return None

    with guard.fork("u", ["A", "D", "C", "B", "E"]) as unit:
        unit["A"].write("override", "dirty")
        winners = [unit[name] for name in "BCDE"]
        for branch in winners:
            work(branch)
        before = dict(state), guard.path.read_text()
        assert tainted(guard, *winners) == ["B", "C", "D"]
        assert (state, guard.path.read_text()) == before
        merged = guard.rollback_and_merge(*winners, rederive=work)
    assert [branch.result for branch in merged[1:3]] == ["clean", "B"]
    assert (merged[3], found(guard.path)) == (winners[3], [])
    with pytest.raises(SpeculationInvariantError, match="stale"):
        _ = winners[0].result


@pytest.mark.parametrize("change", [("write", "d/new", 1), ("delete", "d/old")])
def test_a_listing_is_a_read(guard, state, change):
    state["d/old"] = 0
    unit = guard.fork("u", ["A", "B"])
    getattr(unit["A"], change[0])(*change[1:])
    assert unit["B"].list("d/") != guard.list("d/") == ["d/old"]
    assert tainted(guard, unit["B"]) == ["B"]


def test_a_nested_winners_read_taints_its_parent_and_counts_in_its_cost(guard):
    unit = guard.fork("u", ["A", "B"])
    unit["A"].write("x", 1)
    unit["B"].note("think", cost=10)
    with unit["B"].fork("inner", 1) as inner:
        inner[1].call("search", "flights", cost=inner[1].read("x"))
        guard.commit(inner[1])
    with pytest.raises(SpeculativeDivergenceError, match=r"B \(3 lines.*cost 11\): .* x from A"):
        guard.commit(unit["B"])


def test_a_branch_may_read_its_own_branches_drafts_to_choose(guard):
    with guard.fork("u", 1) as unit:
        with unit[1].fork("wording", 2) as inner:
            inner.run(lambda option: option.write(option.name, len(option.name)))
            guard.commit(max(inner, key=lambda option: unit[1].read(option.name)))
        assert guard.commit(unit[1]) == [unit[1]]
    assert found(guard.path) == []


def test_only_the_branch_that_forked_a_unit_may_judge_its_drafts(guard):
    unit = guard.fork("u", 1)
    drafts, other = unit[1].fork("wording", 2), unit[1].fork("other", 1)
    drafts.run(lambda option: option.write(option.name, 1))
    assert [other[1].read(name) for name in "12"] == [1, 1]
    guard.commit(other[1])
    guard.commit(drafts[1])
    assert tainted(guard, unit[1]) == ["1"]


def test_a_failed_rederivation_cannot_win(guard, state):
    def half(branch):
        branch.write("half", 1)
        raise ValueError

    unit = guard.fork("u", ["A", "B"])
    unit["A"].write("x", 1)
    unit["B"].read("x")
    with pytest.raises(ValueError):  # noqa: PT011
        guard.rollback_and_merge(unit["B"], rederive=half)
    assert (unit["B"].lost, state, guard.winners("u")) == (True, {}, [])


def test_two_winners_may_agree_on_a_value_but_not_overwrite_each_other(guard):
    with guard.fork("same", 2) as unit:
        guard.commit(*unit.run(lambda branch: branch.write("x", 1)))

    def sign(branch):
        branch.write("x", branch.name)

    unit = guard.fork("different", 2)
    with pytest.raises(SpeculativeDivergenceError, match="did not help"):
        guard.rollback_and_merge(*unit.run(sign), rederive=sign)


def test_another_scope_sees_a_write_only_after_the_merge(guard, state):
    one, other = guard.fork("u", 1), guard.fork("v", 1)
    one[1].write("x", 1)
    assert (state["x"], other[1].read("x", None), guard.read("x", None)) == (1, None, None)
    guard.commit(one[1])
    assert other[1].read("x") == 1


def test_units_at_once_lose_no_update(guard, state):
    def increment(branch):
        branch.write("count", branch.read("count", 0) + 1)

    def job(name):
        with guard.fork(name, 2) as unit:
            guard.rollback_and_merge(unit.run(increment)[0], rederive=increment)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(job, range(10)))
    assert (state, found(guard.path)) == ({"count": 10}, [])


def test_changing_a_value_in_place_does_not_get_past_the_guard(guard, state):
    state["list"] = [1]
    guard.fork("u", 1)[1].read("list").append(2)
    assert state == {"list": [1]}


def test_a_mapping_on_disk_is_restored(open_guard, tmp_path):
    with shelve.open(str(tmp_path / "shelf")) as shelf:
        shelf["x"] = {1, 2}
        guard = open_guard(shelf)
        guard.fork("u", 1)[1].write("x", None)
        guard.close()
        assert dict(shelf) == {"x": {1, 2}}


class Flaky(UserDict):
    """Stores text, as a remote store would, and can fail before or after it does."""

    fault = None

    def __setitem__(self, name, value):
        if self.fault != "before":
            super().__setitem__(name, str(value))
        if self.fault:
            raise ConnectionError


@pytest.mark.parametrize("fault", ["before", "after"])
def test_a_restore_that_fails_is_owed(open_guard, fault):
    guard = open_guard(store := Flaky(x=0))
    unit = guard.fork("u", 2)
    unit[1].write("x", 1)
    store.fault = fault
    with pytest.raises(OwedError, match="restore x"):
        guard.commit(unit[2])
    assert guard.read("x") == "0"
    store.fault = None
    guard.recover()
    assert (store, guard.owed(), found(guard.path)) == ({"x": "0"}, [], [])


def test_a_branch_is_not_run_again_until_its_write_is_restored(open_guard):
    guard = open_guard(store := Flaky(x=0))
    with guard.fork("u", 2) as unit:
        unit[1].write("x", 1)
        store.fault = "before"
        with pytest.raises(SpeculationInvariantError, match="until its write to x is taken back"):
            unit.add(1)
        store.fault = None
        guard.commit(unit.add(1))
    assert (store, guard.owed(), found(guard.path)) == ({"x": "0"}, [], [])


@pytest.mark.parametrize("restart", [False, True])
def test_a_restore_that_keeps_failing_may_be_done_by_hand(open_guard, restart):
    guard = open_guard(store := Flaky(x=0))
    unit = guard.fork("u", 1)
    unit[1].write("x", 1)
    store.fault = "before"
    if restart:
        crash(guard)
        guard = open_guard(store)
    with pytest.raises(OwedError, match="restore x"):
        guard.recover() if restart else unit.abort()
    store.data["x"] = "0"
    guard.resolve(*guard.owed(), happened=True)
    assert (guard.read("x"), guard.owed(), found(guard.path)) == ("0", [], [])


def test_a_restore_is_logged_though_the_store_was_already_failing_at_the_restart(open_guard):
    guard = open_guard(store := Flaky(x=0))
    with guard.fork("u", 2) as unit:
        unit[1].write("x", 1)
        unit.suspend()
    crash(guard)
    store.fault = "before"
    guard = open_guard(store)
    guard.recover()
    with pytest.raises(OwedError, match="restore x"), guard.resume("u") as unit:
        guard.commit(unit[2])
    store.fault = None
    guard.recover()
    assert (store, found(guard.path)) == ({"x": "0"}, [])


def test_a_listing_shows_a_deletion_that_bypassed_the_guard(guard, state):
    unit = guard.fork("u", 1)
    unit[1].write("x", 1)
    del state["x"]
    assert unit[1].list() == []


def test_a_missing_resource_raises_as_its_store_would(guard, open_guard, tmp_path):
    with guard, pytest.raises(KeyError):
        guard.read("x")
    with pytest.raises(FileNotFoundError):
        open_guard(tmp_path / "state").read("x")


def test_a_write_that_raised_is_taken_back_even_if_it_landed(open_guard):
    guard = open_guard(store := Flaky(x=0))
    unit = guard.fork("u", 2)
    store.fault = "after"
    with pytest.raises(ConnectionError):
        unit[1].write("x", 1)
    store.fault = None
    guard.commit(unit[2])
    assert (store, found(guard.path)) == ({"x": "0"}, [])


def test_a_directory_is_restored_exactly(open_guard, tmp_path):
    (root := tmp_path / "shared").mkdir()
    (root / "empty").mkdir()
    (script := root / "run.sh").write_bytes(b"\xff\r\n")
    script.chmod(0o750)
    guard = open_guard(root)
    with guard.fork("u", 3) as unit:
        unit[1].write("new/deep/a", "a")
        unit[2].write("new/b", "b")
        unit[2].write("empty/c", "c")
        assert unit[1].read_bytes("./empty/../run.sh") == b"\xff\r\n"
        unit[1].delete(script)
        unit[1].write("run.sh/file", "in a folder of the same name")
        guard.commit(unit[3])
    assert sorted(path.name for path in root.rglob("*")) == ["empty", "run.sh"]
    assert (script.read_bytes(), stat.S_IMODE(script.stat().st_mode)) == (b"\xff\r\n", 0o750)


@pytest.mark.parametrize("name", ["../outside", "link/outside", "a/../../outside", None])
def test_a_name_cannot_lead_out_of_the_directory(open_guard, tmp_path, name):
    guard = open_guard(tmp_path / "shared")
    (tmp_path / "shared" / "link").symlink_to(tmp_path)
    with pytest.raises(SpeculationInvariantError, match="leads out"):
        guard.write(name or tmp_path / "outside", "x")
    assert not (tmp_path / "outside").exists()


def test_a_link_is_another_name_for_its_file_and_cannot_delete_it(open_guard, tmp_path):
    guard = open_guard(tmp_path / "shared")
    (tmp_path / "shared" / "link").symlink_to("file")
    unit = guard.fork("u", ["A", "B"])
    unit["A"].write("link", "x")
    with pytest.raises(SpeculationInvariantError, match="is a link"):
        unit["A"].delete("link")
    assert (unit["B"].read("file"), tainted(guard, unit["B"])) == ("x", ["B"])


def test_a_value_that_a_loser_also_wrote_is_read_without_blame(guard):
    with guard.fork("u", 2) as unit:
        for branch in unit:
            branch.write("x", "same")
        guard.commit(unit[1])
    writer, reader = guard.fork("v", 1), guard.fork("w", 1)
    writer[1].write("x", "other")
    assert reader[1].read("x") == "same"
    guard.commit(reader[1])
    guard.commit(writer[1])
    assert found(guard.path) == []


def test_the_guards_own_files_are_no_part_of_the_state(open_guard, tmp_path):
    guard = open_guard(tmp_path)
    assert guard.list() == []
    with pytest.raises(SpeculationInvariantError, match="own files"):
        guard.read("run.jsonl.vault")


def test_a_file_in_a_folders_place_is_named_and_kept(open_guard, tmp_path):
    guard = open_guard(tmp_path / "state")
    guard.write("plans", "a file")
    with guard.fork("u", 1) as unit:
        with pytest.raises(NotADirectoryError, match="a file, not a folder: 'plans'"):
            unit[1].write("plans/old/B", "x")
        unit.abort()
    assert (guard.read("plans"), found(guard.path)) == ("a file", [])


def stored_size(guard):
    return sum(path.stat().st_size for path in guard.path.parent.glob("run.jsonl.vault*"))


@pytest.mark.slow
def test_appending_to_a_file_keeps_only_its_last_draft(open_guard, tmp_path):
    guard = open_guard(tmp_path / "state")
    unit = guard.fork("u", 1)
    tracemalloc.start()
    for _ in range(200):  # 100 MB in all, for a file of 1 MB
        unit[1].write("log", unit[1].read("log", "") + "x" * 5000)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert max(peak, stored_size(guard)) < 12_000_000
    guard.commit(unit[1])
    assert ((tmp_path / "state" / "log").stat().st_size, found(guard.path)) == (1_000_000, [])


@pytest.mark.slow
def test_a_file_too_large_for_one_sqlite_value_is_restored(open_guard, tmp_path):
    guard = open_guard(root := tmp_path / "state")
    guard._worker.storage._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10 << 20)  # not 1 GB
    (root / "large").write_bytes(contents := os.urandom(30 << 20))
    guard.fork("u", 1)[1].delete("large")
    crash(guard)
    with open_guard(root) as guard:
        guard.recover()
    assert (root / "large").read_bytes() == contents
    assert stored_size(guard) < 100_000


@pytest.mark.parametrize("change", [("write", "file", "x"), ("delete", "file")])
def test_a_rollback_restores_a_files_owner_and_attributes(open_guard, tmp_path, change):
    def facts():
        attributes = os.listxattr(file) if hasattr(os, "listxattr") else []
        return file.stat().st_uid, file.stat().st_gid, file.stat().st_mode, attributes

    guard = open_guard(root := tmp_path / "state")
    (file := root / "file").write_text("mine")
    with suppress(OSError, AttributeError):
        os.setxattr(file, "user.origin", b"upload")
    os.chown(
        file, *((1234, 5678) if os.geteuid() == 0 else (-1, [os.getgid(), *os.getgroups()][-1]))
    )
    file.chmod(0o4750)
    before, unit = facts(), guard.fork("u", 1)
    getattr(unit[1], change[0])(*change[1:])
    unit.abort()
    assert facts() == before
