import json
import threading
import time
import uuid
from decimal import Decimal
from pathlib import Path

import pytest

from specaudit import (
    EffectSpec,
    NotAppliedError,
    OutcomeUnknownError,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
)
from tests.guard.world import failing
from tests.support import found, line, write_journal


def sent(world):
    return [request.effect for request in world.requests]


@pytest.mark.parametrize(
    ("compensator", "complaint"),
    [
        (None, "has no compensator"),
        ("unheard_of", "is not registered"),
        ("email", "is deferred, not idempotent"),
        (EffectSpec("apologise", "irreversible", print), "is irreversible, not idempotent"),
    ],
)
def test_a_compensable_effect_needs_an_idempotent_undo(guard, compensator, complaint):
    with pytest.raises(SpeculationInvariantError, match=complaint):
        guard.register_effect(EffectSpec("book", "compensable", print, compensator=compensator))


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"effect_class": "safe"}, "must be one of"),
        ({"send": lambda args, key: None}, "one argument"),
        ({"compensator": print}, "an effect of its own"),
        ({"failed_on": [ValueError]}, "exception class"),
        ({"once_per": "history"}, "one scope at a time"),
    ],
)
def test_a_bad_spec_says_what_is_wrong(options, complaint):
    with pytest.raises((TypeError, ValueError), match=complaint):
        EffectSpec(**{"name": "book", "effect_class": "idempotent", "send": print} | options)


def test_reach_is_checked_at_the_fork_and_at_the_call(guard):
    for name, complaint in ("capture", "must not reach"), ("hlod", "did you mean 'hold'"):
        with pytest.raises(SpeculationInvariantError, match=complaint):
            guard.fork("u", 2, reach=[name])
    inner = guard.fork("u", 2, reach=["email"])[1].fork("inner", 1)
    with pytest.raises(SpeculationInvariantError, match="not in the reach of u"):
        inner[1].call("hold", "seat")


def test_a_key_comes_from_the_scope_and_the_intent(guard, world):
    one, other = guard.fork("u", 2), guard.fork("v", 2)
    key = guard.key_for(one[1], "hold", "seat")
    assert guard.key_for(one[2].fork("inner", 1)[1], "hold", "seat") == key
    assert key not in (guard.key_for(other[1], "hold", "seat"), guard.key_for(one[1], "hold", "x"))
    assert guard.key_for(one[1], "sandbox", "s") != guard.key_for(one[2], "sandbox", "s")
    world.fault = failing("unanswered", "lost")
    assert guard.admit_effect(one[1], "hold", "seat").result == one[2].call("hold", "seat").result
    assert [request.key for request in world.requests] == [key] * 3


def test_other_args_are_refused_by_name_and_not_by_value(guard, world):
    unit = guard.fork("u", 2)
    unit[1].call("hold", "seat", {"row": 12.0, "card": "hunter2", "tags": {"a", "b"}})
    unit[2].call("hold", "seat", {"tags": {"b", "a"}, "card": "hunter2", "row": 12})
    with pytest.raises(SpeculationInvariantError, match=r"other args \(card\)") as raised:
        unit[2].call("hold", "seat", {"row": 12, "card": "hunter3", "tags": {"a", "b"}})
    assert "hunter" not in str(raised.value)
    assert sent(world) == ["hold"]


class Parcel:
    def __init__(self, path):
        self.path = path


def test_objects_are_compared_by_what_they_hold(guard, world):
    unit = guard.fork(uuid.uuid4(), 2)
    used = Path("a")
    hash(used)
    unit[1].call("hold", "parcel", {"parcel": Parcel(used), "pair": {(1, 2): 3}})
    unit[2].call("hold", "parcel", {"parcel": Parcel(Path("a")), "pair": {(1, 2): 3}})
    with pytest.raises(SpeculationInvariantError, match=r"other args \(parcel\)"):
        unit[2].call("hold", "parcel", {"parcel": Parcel(Path("b")), "pair": {(1, 2): 3}})
    assert sent(world) == ["hold"]


def test_an_undo_gets_the_very_object_that_was_returned(guard):
    live = []
    stop = EffectSpec("stop", "idempotent", lambda request: request.undoes.result.clear())
    start = EffectSpec("start", "compensable", lambda r: live.append(1) or live, compensator=stop)
    guard.register_effect(start)
    with guard.fork("u", 2) as unit:
        assert unit[1].call("start", "sandbox").result == [1]
        guard.commit(unit[2])
    assert live == []


def test_a_winners_refused_call_of_what_a_loser_queued_is_owed(guard, world):
    unit = guard.fork("u", 2)
    unit[1].call("email", "notice")
    guard.commit(unit[2])
    world.fault = failing("refused")
    with pytest.raises(OwedError, match="send email"):
        unit[2].call("email", "notice")
    guard.recover()
    assert (world.counts(), found(guard.path)) == ({"email": 1}, [])


def test_only_the_winners_queue_is_sent_once_and_as_it_was_queued(guard, world):
    args = {"amount": Decimal("9.10")}
    with guard.fork("u", 3) as unit:
        lost = unit[1].call("email", "bill", {"amount": 1})
        ticket = unit[2].call("email", "bill", args)
        unit[3].call("notify", "delay")
        unit[3].call("email", "bill", args)
        args["amount"] = 0
        with pytest.raises(SpeculationInvariantError, match="queued until 2 has won"):
            _ = ticket.result
        with pytest.raises(SpeculationInvariantError, match="other args"):
            guard.commit(unit[1], unit[2])
        assert world.requests == []
        for _ in range(2):
            guard.commit(unit[2], unit[3])
    assert world.standing() == [("email", {"amount": Decimal("9.10")}), ("notify", None)]
    assert (len(world.requests), ticket.result, found(guard.path)) == (2, 0, [])
    with pytest.raises(SpeculationInvariantError, match="1 lost"):
        _ = lost.result


def test_what_all_want_goes_at_once_and_is_owed_if_the_winner_did_not(guard, world):
    unit = guard.fork("u", 2, wanted_by_all=[("notify", "delay")])
    assert unit[1].call("notify", "other").queued
    assert not unit[1].call("notify", "delay").queued
    with pytest.raises(OwedError, match="has no undo"):
        guard.commit(unit[2])
    unit[2].call("notify", "delay")
    assert (sent(world), guard.owed(), found(guard.path)) == (["notify"], [], [])


def test_an_inner_fork_cannot_speak_for_the_outer(guard):
    inner = guard.fork("u", 2)[1].fork("inner", 2, wanted_by_all=["notify"])
    assert inner[1].call("notify", "delay").queued


def test_losers_are_undone_newest_first_and_never_what_a_winner_holds(guard, world):
    with guard.fork("u", 3) as unit:
        for branch, seat in (1, "a"), (2, "b"), (1, "shared"), (1, "c"), (2, "a"), (1, "queued"):
            unit[branch].call("hold", seat, seat)
        guard.rollback_branch(unit[1])
        unit[3].call("hold", "shared", "shared")
        unit[3].defer("hold", "queued", "queued")
        guard.commit(unit[3])
    assert [world.applied[index][1] for index in world.undone] == ["c", "b", "a"]
    assert (sent(world).count("hold"), found(guard.path)) == (5, [])


def test_an_intent_that_was_undone_gets_a_new_key(guard, open_guard, world):
    with guard.fork("u", 1) as unit:
        unit[1].call("hold", "seat", "12C")
        unit.add(1).call("hold", "seat", "14A")
        unit.abort()
    guard.close()
    guard = open_guard()
    with guard.fork("u", 1) as unit:
        unit[1].call("hold", "seat", "12C")
        guard.commit(unit[1])
    assert len({key for *_, key in world.applied}) == 3
    assert (world.standing(), found(guard.path)) == ([("hold", "12C")], [])


@pytest.mark.parametrize(("effect", "then"), [("hold", ["hold", "unhold"]), ("lease", ["unlease"])])
def test_an_unknown_outcome_is_settled_first_unless_the_undo_is_fenced(guard, world, effect, then):
    world.fault = failing(*["late"] * 3)
    with guard.fork("u", 2) as unit:
        with pytest.raises(OutcomeUnknownError) as raised:
            unit[1].call(effect, "seat")
        guard.commit(unit[2])
    world.land_late_calls()
    assert "hunter2" not in str(raised.value)
    assert (sent(world)[3:], world.standing(), found(guard.path)) == (then, [], [])


def test_an_undo_that_keeps_failing_is_raised_and_stays_owed(guard, world):
    unit = guard.fork("u", 2)
    unit[1].call("hold", "seat")
    unit[2].call("email", "notice")
    world.fault = failing(*["refused"] * 3, effect="unhold")
    with pytest.raises(OwedError, match=r"undo hold \(seat\)") as raised:
        guard.commit(unit[2])
    assert guard.owed() == raised.value.debts
    assert world.counts() == {"hold": 1, "email": 1}
    guard.recover()
    assert (world.counts(), found(guard.path)) == ({"email": 1}, [])


def test_a_refusal_is_the_services_own_error(guard):
    guard.register_effect(
        EffectSpec("look", "idempotent", lambda r: {}[r.intent], failed_on=KeyError)
    )
    with pytest.raises(KeyError):
        guard.call("look", "up")
    assert guard.owed() == []


def test_a_refusal_after_a_timeout_proves_nothing(guard, world):
    world.fault = failing("unanswered", "refused")
    with pytest.raises(OutcomeUnknownError) as raised:
        guard.call("notify", "delay")
    assert isinstance(raised.value.__cause__, NotAppliedError)


@pytest.mark.parametrize(("happened", "calls"), [(True, 1), (False, 2)])
def test_a_one_shot_call_waits_for_a_person(guard, world, happened, calls):
    world.fault = failing("unanswered" if happened else "lost")
    unit = guard.fork("u", 1)
    unit[1].defer("capture", "pay")
    for retry in (
        lambda: guard.commit(unit[1]),
        guard.recover,
        lambda: unit[1].call("capture", "pay"),
    ):
        with pytest.raises(OwedError, match="never repeated"):
            retry()
    guard.resolve(*guard.owed(), happened=happened)
    guard.recover()
    assert (len(world.requests), len(world.applied), found(guard.path)) == (calls, 1, [])


def test_nothing_is_repeated_under_an_expired_key(guard, world):
    guard.register_effect(EffectSpec("notify2", "idempotent", time_out, key_ttl=0.01))
    with pytest.raises(OutcomeUnknownError, match="expired"):
        guard.call("notify2", "delay")
    assert guard.path.read_text().count('"type":"effect"') == 1


def time_out(request):
    time.sleep(0.02)
    raise TimeoutError


def test_the_line_is_in_the_journal_before_the_call_is_made(guard):
    def last_line(request):
        return json.loads(guard.path.read_text().splitlines()[-1])

    guard.register_effect(EffectSpec("peek", "idempotent", last_line))
    last = guard.call("peek", "now").result
    assert (last["effect"], last["outcome"]) == ("peek", "unknown")
    assert "test_effects.py:" in last["at"]


def test_a_queued_call_that_was_sent_by_hand_is_not_sent_again(guard, world):
    world.fault = lambda request: "refused"
    unit = guard.fork("u", 1)
    ticket = unit[1].defer("capture", "pay")
    with pytest.raises(OwedError, match="send capture"):
        guard.commit(unit[1])
    world.fault = failing()
    guard.resolve(*guard.owed(), happened=True, result="by phone")
    guard.recover()
    assert (ticket.result, world.applied, found(guard.path)) == ("by phone", [], [])


@pytest.mark.parametrize(
    ("receipt", "logged"),
    [(lambda result: "seat-12C", "seat-12C"), (lambda result: 1 / 0, "guard:")],
)
def test_each_booking_has_a_receipt_of_its_own(guard, receipt, logged):
    undo = EffectSpec("cancel", "idempotent", lambda request: None)
    guard.register_effect(
        EffectSpec("book", "compensable", lambda request: 1, compensator=undo, receipt=receipt)
    )
    for winners in [], [1]:
        with guard.fork("u", 1) as unit:
            unit[1].call("book", "seat")
            guard.commit(unit[1]) if winners else unit.abort()
    lines = map(json.loads, guard.path.read_text().splitlines())
    first, second = (each["receipt"] for each in lines if "receipt" in each)
    assert (first.startswith(logged), first != second, found(guard.path)) == (True, True, [])


def test_a_result_that_cannot_be_stored_is_still_returned_and_undone(guard):
    undo = EffectSpec("unlock", "idempotent", lambda request: request.undoes.result.release())
    lock = threading.Lock()
    guard.register_effect(
        EffectSpec("lock", "compensable", lambda r: lock.acquire() and lock, compensator=undo)
    )
    with guard.fork("u", 1) as unit:
        assert unit[1].call("lock", "door").result.locked()
        unit.abort()
    assert not lock.locked()


def test_a_pure_call_is_sent_every_time(guard, world):
    tickets = [guard.call("search", "flights") for _ in range(2)]
    assert [(ticket.queued, ticket.result) for ticket in tickets] == [(False, "found")] * 2
    assert sent(world) == ["search"] * 2


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda guard: guard.fork("u", "AB"), "list of names"),
        (lambda guard: guard.fork("u", ["A", "A"]), "a different name for each"),
        (lambda guard: guard.fork("a > b", 1), "which the guard uses"),
        (lambda guard: guard.fork("u", 1, wait=-1), "number of seconds"),
        (lambda guard: guard.fork("u", 1, wanted_by_all=["email"]), "cannot be wanted_by_all"),
        (lambda guard: guard.fork("u", ["north"])["nort"], "did you mean 'north'"),
        (lambda guard: guard.commit(list(guard.fork("u", 1))), r"unpack it with \*"),
        (lambda guard: guard.commit(), "one or more winners"),
        (lambda guard: guard.call("notify", None), "must be text"),
        (lambda guard: guard.call("notify", "a\nb"), "printable"),
        (lambda guard: guard.call("notify", "x", threading.Lock()), "picklable"),
        (lambda guard: guard.register_effect(EffectSpec("hold", "pure", id)), "in another way"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_sent(guard, world, mistake, complaint):
    with pytest.raises(Exception, match=complaint):
        mistake(guard)
    assert (world.requests, guard.owed()) == ([], [])


def test_the_trunk_does_not_repeat_a_call(guard, world):
    guard.call("capture", "pay")
    with pytest.raises(SpeculationInvariantError, match="had been done before"):
        _ = guard.call("capture", "pay").result
    assert sent(world) == ["capture"]


def test_a_winner_that_queued_what_a_loser_sent_for_good_holds_it(guard, world):
    with guard.fork("u", 2, wanted_by_all=["notify"]) as unit:
        unit[1].call("notify", "delay")
        ticket = unit[2].defer("notify", "delay")
        guard.commit(unit[2])
    assert (sent(world), ticket.queued, found(guard.path)) == (["notify"], False, [])


def test_a_ticket_shows_its_fate_and_no_value(guard):
    with guard.fork("u", 2) as unit:
        tickets = [branch.call("email", "notice", "hunter2") for branch in unit]
        assert repr(tickets[0]) == "<Ticket email (notice), queued>"
        guard.commit(unit[1])
    assert str(tickets) == "[<Ticket email (notice), sent>, <Ticket email (notice), dropped>]"


class ErrorList(Exception):
    """False when empty, as some libraries' validation errors are."""

    def __len__(self):
        return 0


def test_an_error_that_is_false_is_still_an_error(guard):
    def fail(_):
        raise ErrorList

    guard.register_effect(EffectSpec("check", "idempotent", fail, failed_on=ErrorList))
    with pytest.raises(ErrorList):
        guard.call("check", "form")
    with guard.fork("u", 2) as unit:
        assert unit.run(lambda branch: branch.name == "1" and fail(branch)) == [unit[2]]
        assert unit[1].lost
        unit[2].call("check", "form")
        with pytest.raises(OwedError) as raised:
            guard.commit(unit[2])
    assert isinstance(raised.value.__cause__, ErrorList)


@pytest.mark.parametrize("option", [{"attempts": 2.5}, {"attempts": 0}, {"backoff": float("inf")}])
def test_a_bad_retry_option_is_refused_before_a_file_is_made(option, tmp_path):
    with pytest.raises(ValueError, match=f"{next(iter(option))} must be"):
        SpeculationGuard(tmp_path / "run.jsonl", **option)
    assert list(tmp_path.iterdir()) == []


def test_any_number_of_attempts_may_be_asked_for(world, tmp_path):
    with world.register(SpeculationGuard(tmp_path / "run.jsonl", attempts=10**9)) as guard:
        assert not guard.call("notify", "delay").queued


def test_a_winners_queue_takes_over_a_keyless_call_that_began_under_another_intent(guard, world):
    with guard.fork("u", 2) as unit:
        unit[1].call("ensure", "first", "room")
        unit[1].call("ensure", "second", "room")
        unit[2].defer("ensure", "second", "room")
        guard.commit(unit[2])
    assert (world.counts(), world.undone, found(guard.path)) == ({"ensure": 1}, [], [])


def test_a_winner_that_was_told_unknown_keeps_what_a_sibling_sent(guard, world):
    world.fault = failing(*["unanswered"] * 3, "refused")
    with guard.fork("u", ["A", "B"]) as unit:
        for branch in unit:
            with pytest.raises(OutcomeUnknownError):
                branch.call("hold", "seat", "12C")
        guard.commit(unit["B"])
    assert (world.standing(), world.undone, found(guard.path)) == ([("hold", "12C")], [], [])
    # Had the seat been released all the same, the audit would have said so.
    lines = [json.loads(text) for text in guard.path.read_text().splitlines()]
    merged = next(n for n, each in enumerate(lines) if each["type"] == "merge")
    first = next(each["id"] for each in lines if each["type"] == "effect")
    released = [line("result", of=first, outcome="ok"), line("compensate", unit="u", of=first)]
    wrong = write_journal(guard.path.with_name("wrong.jsonl"), lines[: merged + 1] + released)
    assert "dropped-effect" in [rule for _, rule in found(wrong)]


def test_a_winners_call_that_did_not_happen_is_sent_again(guard, world):
    world.fault = lambda request: "lost"
    unit = guard.fork("u", 1)
    with pytest.raises(OutcomeUnknownError):
        unit[1].call("hold", "seat", "12C")
    with pytest.raises(OwedError):
        guard.commit(unit[1])
    world.fault = failing()
    guard.resolve(*guard.owed(), happened=False)
    assert [debt.action for debt in guard.owed()] == ["send"]
    guard.recover()
    assert (world.standing(), found(guard.path)) == ([("hold", "12C")], [])
