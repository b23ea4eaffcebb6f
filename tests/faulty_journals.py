"""Small journals with known faults, under fresh ids each time."""

import json
import uuid

from tests.support import line, run


def _unit(*lines, winner="B"):
    unit = f"order-{uuid.uuid4()}"
    return [
        line("fork", unit=unit, branches=["A", "B"]),
        *({"unit": unit} | each for each in lines),
        line("merge", unit=unit, winners=[winner]),
    ]


def clean():
    return _unit(line("note", branch="A"))


def duplicate(effect="notify", **fields):
    """One harm: the trunk sends one intent twice."""
    call = line("effect", effect=effect, intent=str(uuid.uuid4()), **fields)
    return [call, call]


def hazard(effect="search"):
    """One hazard: a speculative call with no key."""
    register = line("register", effect=effect, class_="idempotent")
    return [register, *_unit(line("effect", branch="B", effect=effect, intent="look"))]


def leak(resource="scratch/plan", loser="A"):
    """One harm: a loser's write stays."""
    return _unit(
        line("write", branch=loser, resource=resource), winner="B" if loser == "A" else "A"
    )


def collision(loser_second):
    """A key-collision, which is only a hazard where the dropped call is the loser's."""
    calls = [
        line("effect", branch=branch, effect="book", intent="seat", args=[seat], key="k")
        for seat, branch in enumerate("BA" if loser_second else "AB")
    ]
    return [line("register", effect="book", class_="idempotent"), *_unit(*calls)]


def check_json(*args):
    result = run("check", *args, "--format", "json")
    return result.returncode, json.loads(result.stdout)
