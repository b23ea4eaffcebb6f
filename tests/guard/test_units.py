import gc
import threading
import weakref

import pytest

from specaudit import BranchLostError, OwedError, SpeculationInvariantError
from tests.guard.world import Gate, failing
from tests.support import found


def test_a_lost_branch_and_its_descendants_can_do_nothing(guard):
    unit = guard.fork("u", 2)
    inner = unit[1].fork("inner", 1)
    guard.commit(unit[2])
    for branch in unit[1], inner[1]:
        for act, *args in [
            (branch.call, "hold", "seat"),
            (branch.call, "search", "flights"),
            (branch.defer, "email", "notice"),
            (branch.read, "x"),
            (branch.write, "x", 1),
            (branch.list,),
            (branch.note, "thinking"),
            (branch.fork, "more", 2),
        ]:
            with pytest.raises(BranchLostError):
                act(*args)
    assert found(guard.path) == []


def test_a_decision_is_made_once(guard):
    unit = guard.fork("u", 2)
    with pytest.raises(SpeculationInvariantError, match="already open"):
        guard.fork("u", 2)
    guard.commit(unit[1])
    with pytest.raises(BranchLostError):
        guard.commit(unit[2])
    for act in lambda: unit.add(3), lambda: guard.rollback_branch(unit[1]), unit.abort:
        with pytest.raises(SpeculationInvariantError, match="won"):
            act()


def test_the_first_branch_to_commit_itself_wins(guard):
    for name in range(20):
        with guard.fork(name, 4) as unit:
            assert unit.run(guard.commit) == unit.winners


def test_an_inner_winner_waits_for_the_outer_merge(guard, world):
    with guard.fork("u", ["A", "B"]) as unit:
        for branch in unit:
            inner = branch.fork("refine", 2)
            inner[1].call("email", "notice", branch.name)
            inner[2].call("hold", "seat")
            with pytest.raises(SpeculationInvariantError, match="is undecided"):
                guard.commit(branch)
            guard.commit(inner[1])
            with pytest.raises(SpeculationInvariantError, match="defer it"):
                inner[1].call("capture", "pay")
        assert world.counts() == {"hold": 1}
        guard.commit(unit["B"])
    assert (world.standing(), found(guard.path)) == ([("email", "B")], [])


def test_a_block_that_forgets_to_decide_is_aborted_aloud(guard, world):
    with pytest.raises(SpeculationInvariantError, match="without a decision"):  # noqa: SIM117
        with guard.fork("u", 1) as unit:
            unit[1].call("hold", "seat")
    assert (world.standing(), found(guard.path)) == ([], [])


def test_what_an_abort_owes_outranks_the_error_that_caused_it(guard, world):
    unit = guard.fork("u", 1)
    unit[1].call("hold", "seat")
    world.fault = lambda request: "refused"
    with pytest.raises(OwedError), unit:
        raise ValueError


def test_run_drops_a_branch_that_fails_and_raises_a_refusal(guard, state):
    def divide(branch):
        branch.write(branch.name, 1)
        return 6 // (int(branch.name) - 1)

    unit = guard.fork("u", 3)
    assert [branch.result for branch in unit.run(divide)] == [6, 3]
    assert (type(unit[1].error), sorted(state)) == (ZeroDivisionError, ["2", "3"])
    with pytest.raises(SpeculationInvariantError, match="defer it"):
        unit.run(lambda branch: branch.name == "2" and branch.call("capture", "pay"))
    with pytest.raises(ZeroDivisionError):
        unit.run(lambda branch: 1 / 0)
    assert (state, found(guard.path)) == ({}, [])


def test_closing_aborts_what_is_open(guard, world):
    guard.fork("u", 1)[1].call("hold", "seat")
    guard.close()
    assert (world.standing(), found(guard.path)) == ([], [])


def test_a_finished_unit_is_not_kept_in_memory(guard):
    with guard.fork("u", 2) as unit:
        for branch in unit:
            branch.write("plan", branch.name)
            branch.call("hold", branch.name)
        guard.commit(branch)
    scope = weakref.ref(unit._unit.scope)
    del unit, branch
    gc.collect()
    assert scope() is None


def test_a_merge_waits_for_a_losers_call_in_flight(guard, world):
    gate = world.fault = Gate()
    unit = guard.fork("u", 2)
    loser = threading.Thread(target=unit[1].call, args=("hold", "seat"))
    loser.start()
    gate.reached.wait()
    threading.Timer(0.05, gate.opened.set).start()
    guard.commit(unit[2])
    loser.join()
    assert [request.effect for request in world.requests] == ["hold", "unhold"]


def test_a_queued_call_that_is_refused_is_tried_again(guard, world):
    world.fault = failing("refused", "refused")
    with guard.fork("u", 1) as unit:
        unit[1].defer("capture", "pay")
        guard.commit(unit[1])
    assert world.counts() == {"capture": 1}
