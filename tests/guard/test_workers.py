"""Several guards on one journal, in each storage."""

import shutil
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pytest

from specaudit import (
    AlreadyMergedError,
    EffectSpec,
    JournalError,
    OutcomeUnknownError,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
    TakenOverError,
    UnitBusyError,
)
from tests.guard.world import Crash, Gate, crash, failing
from tests.support import found


def silence(guard):
    """Let a guard's lease run out, as if its process were paused."""
    storage = guard._worker.storage
    storage.renew = lambda: None
    time.sleep(storage.lease * 1.5)


def test_recovery_leaves_a_living_workers_unit_alone(new_worker, world, journal):
    one = new_worker()
    unit = one.fork("u", 2)
    unit[1].call("hold", "seat")
    other = new_worker()
    assert other.recover() == []
    with pytest.raises(UnitBusyError, match="another worker is running u"):
        other.fork("u", 2)
    one.commit(unit[1])
    assert (other.winners("u"), world.counts(), found(journal)) == (["1"], {"hold": 1}, [])


@pytest.mark.parametrize("same_worker", [False, True])
@pytest.mark.parametrize("merged", [True, False])
def test_a_second_request_waits_for_the_first_ones_outcome(new_worker, merged, same_worker):
    one = new_worker()
    unit = one.fork("u", ["A", "B"])
    with ThreadPoolExecutor() as pool:
        second = pool.submit((one if same_worker else new_worker()).fork, "u", ["C"], wait=60)
        time.sleep(0.02)
        assert not second.done()
        one.commit(unit["B"]) if merged else unit.abort()
    if merged:
        assert isinstance(second.exception(), AlreadyMergedError)
        assert second.exception().winners == ["B"]
    else:
        assert [branch.name for branch in second.result()] == ["C"]


def test_a_dead_workers_recovery_spares_what_another_has_committed(new_worker, world, journal):
    dead, other = new_worker(), new_worker()
    for branch in dead.fork("u", ["A", "B"]):
        branch.call("hold", branch.name, branch.name)
    crash(dead)
    with other.fork("u", ["A", "B"]) as unit:
        unit["B"].call("hold", "B", "B")
        other.commit(unit["B"])
    assert new_worker().recover() == []
    assert (world.standing(), len(world.applied), found(journal)) == ([("hold", "B")], 2, [])


def test_args_outlive_a_worker_that_kept_more_than_its_own_file_holds(new_worker, world):
    dead = new_worker()
    unit = dead.fork("u", 1)
    for number in range(4):
        unit[1].call("hold", number, bytes([number]) * 100_000)
    crash(dead)
    new_worker().recover()
    assert [request.args[0] for request in world.requests] == [0, 1, 2, 3, 3, 2, 1, 0]


def test_a_second_request_finishes_what_a_dead_worker_had_merged(new_worker, world, journal):
    dead, other = new_worker(), new_worker()
    unit = dead.fork("u", 1)
    unit[1].call("email", "first")
    unit[1].call("email", "second")
    world.fault = failing("crash")
    with pytest.raises(Crash):
        dead.commit(unit[1])
    crash(dead)
    with pytest.raises(AlreadyMergedError):
        other.fork("u", 1)
    assert (world.counts(), found(journal)) == ({"email": 2}, [])


@pytest.mark.parametrize("effect", ["hold", "lease"])
def test_a_worker_taken_for_dead_starts_no_call_and_its_late_one_is_harmless(
    new_worker, world, journal, effect
):
    slow, other = new_worker(lease=0.1), new_worker()
    unit, gate = slow.fork("u", 1), Gate()
    world.fault = lambda request: None if gate.reached.is_set() else gate(request)
    with ThreadPoolExecutor() as pool:
        late = pool.submit(unit[1].call, effect, "seat")
        gate.reached.wait()
        silence(slow)
        assert other.recover() == ["u"]
        gate.opened.set()
    assert isinstance(late.exception(), TakenOverError)
    requests = len(world.requests)
    for act in lambda: unit[1].call("hold", "another"), lambda: slow.commit(unit[1]):
        with pytest.raises(TakenOverError):
            act()
    assert (len(world.requests), world.standing()) == (requests, [])
    with slow.fork("u", 1) as again:  # it is still good for new work
        again[1].call(effect, "seat")
        slow.commit(again[1])
    assert (world.counts(), found(journal)) == ({effect: 1}, [])


@pytest.mark.slow
def test_a_worker_that_is_only_slow_keeps_its_lease(new_worker):
    slow, other = new_worker(lease=0.5), new_worker()
    unit = slow.fork("u", 1)
    with pytest.raises(UnitBusyError):
        other.fork("u", 1, wait=0.7)
    assert slow.commit(unit[1]) == [unit[1]]


def test_the_trunks_of_two_workers_make_one_call(new_worker, world, journal):
    gate = world.fault = Gate()
    with ThreadPoolExecutor() as pool:
        calls = [
            pool.submit(guard.call, "capture", "pay") for guard in (new_worker(), new_worker())
        ]
        gate.reached.wait()
        threading.Timer(0.03, gate.opened.set).start()
    assert [call.exception() for call in calls] == [None, None]
    assert (len(world.requests), found(journal)) == (1, [])


def test_any_worker_can_see_resolve_and_pay_a_debt(new_worker, world, journal):
    one, other = new_worker(), new_worker()
    unit = one.fork("u", 1)
    unit[1].defer("capture", "pay", 900)
    world.fault = failing("lost")
    with pytest.raises(OwedError) as raised:
        one.commit(unit[1])
    assert other.owed() == raised.value.debts
    other.resolve(*raised.value.debts, happened=False)
    other.recover()
    unit[1].call("capture", "pay", 900)
    assert (one.owed(), world.standing(), found(journal)) == ([], [("capture", 900)], [])


def test_each_call_keeps_its_own_workers_declaration(new_worker, journal):
    def time_out(request):
        requests.append(request)
        raise TimeoutError

    requests, old, new = [], new_worker(), new_worker()
    old.register_effect(EffectSpec("wire", "irreversible", time_out))
    unit = old.fork("u", 1)
    unit[1].defer("wire", "payout")
    new.register_effect(EffectSpec("wire", "idempotent", time_out))
    with pytest.raises(OwedError):
        old.commit(unit[1])
    with pytest.raises(OwedError, match="never repeated"):
        new.recover()
    with pytest.raises(OutcomeUnknownError):
        new.call("wire", "another")
    assert [request.intent for request in requests] == ["payout"] + ["another"] * 3


@dataclass
class Offer:
    cents: int


def propose(branch):
    branch.call("hold", branch.name, branch.name)
    branch.defer("capture", "pay", Offer(len(branch.name)))
    return Offer(len(branch.name))


def test_a_unit_waits_for_approval_across_restarts(new_worker, world, journal):
    with new_worker(classes=[Offer]) as guard, guard.fork("u", ["A", "BB"], reach=["hold"]) as unit:
        unit.run(propose)
        unit.suspend()
        with pytest.raises(SpeculationInvariantError, match="was suspended"):
            guard.commit(unit["A"])
    looker = new_worker(classes=[Offer])
    assert (looker.recover(), looker.suspended(), looker.owed()) == ([], ["u"], [])
    with pytest.raises(UnitBusyError, match="is suspended"):
        looker.fork("u", 2)
    with looker.resume("u") as unit:
        assert [branch.result.cents for branch in unit] == [1, 2]
        with pytest.raises(UnitBusyError):
            new_worker().resume("u")
    looker.resume("u")["A"].note("seen by the desk")
    crash(looker)
    guard = new_worker(classes=[Offer])
    assert (guard.recover(), guard.suspended(), world.counts()) == ([], ["u"], {"hold": 2})
    with guard.resume("u") as unit:
        with pytest.raises(SpeculationInvariantError, match="not in the reach"):
            unit["A"].call("lease", "car")
        guard.commit(unit["BB"])
    assert world.standing() == [("hold", "BB"), ("capture", Offer(2))]
    with pytest.raises(AlreadyMergedError):
        guard.resume("u")
    assert (guard.suspended(), found(journal)) == ([], [])


def test_a_unit_is_not_suspended_if_it_could_not_be_resumed(guard):
    unit = guard.fork("u", ["A"])
    with unit["A"].fork("inner", 1) as inner:
        for each, complaint in (inner, "outermost"), (unit, "a nested unit"):
            with pytest.raises(SpeculationInvariantError, match=complaint):
                each.suspend()
        inner.abort()
    unit.run(propose)
    with pytest.raises(SpeculationInvariantError, match=r"Offer is not a plain type.*classes"):
        unit.suspend()
    with pytest.raises(SpeculationInvariantError, match="no unit v is suspended"):
        guard.resume("v")


@pytest.mark.parametrize("overtaken", [None, "before the restart", "after it"])
def test_a_suspended_units_writes_stay_its_own(guard, open_guard, state, overtaken):
    state["count"] = 0
    with guard.fork("u", 1) as unit:
        unit[1].write("count", unit[1].read("count") + 1)
        unit.suspend()
    if overtaken == "before the restart":
        guard.write("count", 10)
    crash(guard)
    guard = open_guard()
    assert (guard.recover(), guard.suspended()) == ([], ["u"])
    if overtaken == "after it":
        guard.write("count", 10)
    assert guard.read("count") == (10 if overtaken else 0)
    with guard.resume("u") as unit:
        if overtaken:
            with pytest.raises(SpeculativeDivergenceError):
                guard.commit(unit[1])
        guard.rollback_and_merge(unit[1], rederive=lambda b: b.write("count", b.read("count") + 1))
    assert (state, found(guard.path)) == ({"count": 11 if overtaken else 1}, [])


def test_only_one_worker_has_the_shared_state(open_guard, tmp_path):
    holder = open_guard(tmp_path / "state")
    with pytest.raises(JournalError, match="Only one worker can have that"):
        open_guard(tmp_path / "state")
    with pytest.raises(JournalError, match="another guard has the shared state"):
        SpeculationGuard(tmp_path / "other.jsonl", tmp_path / "state")
    stateless = open_guard(None)
    holder.fork("u", 1)[1].write("draft", "x")
    crash(holder)
    assert stateless.recover() == []
    with pytest.raises(UnitBusyError, match="shared state"):
        stateless.fork("u", 1)
    assert open_guard(tmp_path / "state").recover() == ["u"]
    assert list((tmp_path / "state").iterdir()) == []


PAY = """
import sys, specaudit
with specaudit.SpeculationGuard(sys.argv[1]) as guard:
    guard.register_effect(specaudit.EffectSpec("capture", "irreversible", lambda r: print("paid")))
    guard.recover()
    for name in sys.argv[2:]:
        if not guard.winners(name):
            with guard.fork(name, 1) as unit:
                unit[1].defer("capture", "pay")
                guard.commit(unit[1])
"""


@pytest.mark.slow
def test_a_payout_goes_out_once_after_the_app_has_copied_its_folder(guard, world, tmp_path_factory):
    def other_process_pays(*names):
        command = [sys.executable, "-c", PAY, guard.path, *names]
        return subprocess.run(command, capture_output=True, check=True).stdout.count(b"paid")

    shutil.copytree(guard.path.parent, tmp_path_factory.mktemp("copy"), dirs_exist_ok=True)
    assert other_process_pays("first") == 1
    still_open = guard.fork("open", 1)
    with pytest.raises(AlreadyMergedError):
        guard.fork("first", 1)
    with guard.fork("second", 1) as unit:
        unit[1].defer("capture", "pay")
        guard.commit(unit[1])
    assert other_process_pays("first", "second") == 0
    assert "takes over" not in guard.path.read_text()
    guard.commit(still_open[1])
    assert (world.counts(), found(guard.path)) == ({"capture": 1}, [])


FORKS_AND_DIES = """
import os, sys, specaudit
guard = specaudit.SpeculationGuard(sys.argv[1], sys.argv[2])
guard.fork("u", 1)
if os.fork() == 0:
    print(flush=True)
    sys.stdin.read()
os._exit(0)
"""


@pytest.mark.slow
def test_a_forked_child_does_not_keep_a_dead_worker_alive(open_guard, tmp_path):
    command = [sys.executable, "-c", FORKS_AND_DIES, tmp_path / "run.jsonl", tmp_path / "state"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as parent:
        parent.stdout.readline()
        parent.wait()
        assert open_guard(tmp_path / "state").recover() == ["u"]


def test_a_debt_is_read_back_without_the_work_that_went_on_between_its_tries(open_guard, world):
    guard = open_guard(None)
    world.fault = lambda request: "lost"
    with pytest.raises(OutcomeUnknownError):
        guard.call("notify", "delay")
    for text in "unreadable", "last":
        guard.note(text)
        with pytest.raises(OwedError):
            guard.recover()
    guard.close()
    guard.path.write_bytes(guard.path.read_bytes().replace(b'"unreadable"', b"\0" * 12))
    world.fault = failing()
    open_guard(None).recover()
    assert world.counts() == {"notify": 1}


@dataclass
class Booking:
    number: int


def test_an_undo_that_needs_an_unlisted_result_says_so(new_worker, journal):
    def booker(**options):
        undo = EffectSpec("cancel", "idempotent", lambda r: cancelled.append(r.undoes.result))
        guard = new_worker(**options)
        guard.register_effect(
            EffectSpec("book", "compensable", lambda r: Booking(7), compensator=undo)
        )
        return guard

    cancelled, dead = [], booker()
    dead.fork("u", 1)[1].call("book", "room")
    crash(dead)
    with pytest.raises(OwedError, match=r"the result of book .* SpeculationGuard\(classes="):
        booker().recover()
    booker(classes=[Booking]).recover()
    assert (cancelled, found(journal)) == ([Booking(7)], [])


def test_a_look_at_a_unit_in_mid_payment_does_not_hide_its_values(new_worker, world, journal):
    one, other, gate = new_worker(attempts=1), new_worker(attempts=1), Gate()
    world.fault = failing(None, "refused")
    with pytest.raises(OwedError), one.fork("u", 1) as unit:
        unit[1].call("hold", "seat")
    again = other.fork("u", 1)
    again[1].call("email", "confirmation", "hello")
    world.fault = lambda request: gate(request) or "lost" if request.effect == "email" else None
    with ThreadPoolExecutor() as pool:
        merge = pool.submit(other.commit, again[1])
        gate.reached.wait()
        assert one.winners("u") == ["1"]
        gate.opened.set()
    assert isinstance(merge.exception(), OwedError)
    world.fault = failing()
    one.recover()
    assert (world.standing(), found(journal)) == ([("email", "hello")], [])


@pytest.mark.parametrize("same_worker", [False, True])
def test_a_call_listed_in_flight_cannot_be_resolved_as_not_having_happened(
    new_worker, world, journal, same_worker
):
    one, gate = new_worker(), Gate()
    other = one if same_worker else new_worker()
    unit = one.fork("u", 1)
    unit[1].defer("capture", "payout")
    world.fault = lambda request: gate(request) or "unanswered"
    with ThreadPoolExecutor() as pool:
        pool.submit(one.commit, unit[1])
        gate.reached.wait()
        [early] = other.owed()
        happened = world.knows(early.key)  # not yet
        gate.opened.set()
    with pytest.raises(UnitBusyError, match="ask the service again"):
        other.resolve(early, happened=happened)
    [debt] = other.owed()
    assert (early.in_progress, debt.in_progress) == (True, False)
    other.resolve(debt, happened=world.knows(debt.key))
    other.recover()
    assert (world.counts(), found(journal)) == ({"capture": 1}, [])


def ask_for_a_call(guard):
    guard.call("notify", "delay")


def ask_for_a_queued_call(guard):
    with guard.fork("u", 1) as unit:
        unit[1].call("email", "notice")
        guard.commit(unit[1])


@pytest.mark.parametrize("ask", [ask_for_a_call, ask_for_a_queued_call])
def test_a_call_sent_again_since_it_was_listed_is_not_taken_for_not_having_happened(
    new_worker, world, journal, ask
):
    desk, other = new_worker(attempts=1), new_worker(attempts=1)
    world.fault = failing("lost", "unanswered")
    with pytest.raises(OwedError):
        ask(desk)
    [stale] = desk.owed()
    happened = world.knows(stale.key)  # not yet
    with pytest.raises(OwedError):
        other.recover()
    with pytest.raises(UnitBusyError, match="sent again after it was listed"):
        desk.resolve(stale, happened=happened)
    [debt] = desk.owed()
    with pytest.raises(OwedError, match="a person is asking"):
        other.recover()  # which would overtake the next answer too
    desk.resolve(debt, happened=world.knows(debt.key))
    other.recover()
    assert (len(world.requests), len(world.applied), found(journal)) == (2, 1, [])


@pytest.mark.parametrize("then", ["an answer", "an hour"])
def test_an_undo_that_is_held_back_goes_out_again(new_worker, world, journal, then, monkeypatch):
    guard = new_worker(attempts=1)
    world.fault = failing("lost", "lost", effect="unhold")
    with pytest.raises(OwedError) as raised, guard.fork("u", 1) as unit:
        unit[1].call("hold", "seat")
    with pytest.raises(OwedError):
        guard.recover()
    with pytest.raises(UnitBusyError, match="held back"):
        guard.resolve(*raised.value.debts, happened=False)
    if then == "an answer":
        guard.resolve(*guard.owed(), happened=False)
    else:
        monkeypatch.setattr("specaudit.guard.send._HOLD", 0)
    guard.recover()
    assert (world.standing(), world.abuses, found(journal)) == ([], [], [])


def test_a_takeover_that_is_cut_short_leaves_the_unit_with_one_owner(tmp_path, world):
    def die(line):
        raise Crash

    journal = tmp_path / "run.jsonl"
    slow = world.register(SpeculationGuard(journal, lease=0.1, attempts=1))
    other = world.register(SpeculationGuard(journal))
    unit = slow.fork("u", 1)
    unit[1].call("email", "confirmation", "hello")
    silence(slow)
    other._worker.storage._write = die
    with pytest.raises(Crash):
        other.recover()
    world.fault = failing("lost")
    with pytest.raises(OwedError):
        slow.commit(unit[1])
    crash(slow)
    with world.register(SpeculationGuard(journal)) as last:
        last.recover()
    assert (world.standing(), found(journal)) == ([("email", "hello")], [])
