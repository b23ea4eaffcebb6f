"""What `provoke` says: each harm with its fault, reason and fix, and what it presumes or needs."""

import re
import shlex
from collections.abc import Iterator
from typing import NamedTuple

from specaudit.adapters.record.files import FileUse
from specaudit.provoke.applications import KNOWN, SAME_ID, Application, is_undo
from specaudit.provoke.compare import Harm
from specaudit.provoke.runs import Call, Run
from specaudit.recorder import words
from specaudit.recorder.faults.orders import KINDS, Injection, Needed
from specaudit.recorder.meaning import policy_line
from specaudit.text import series

_ACTS = {
    "read": "a read from {} was refused before it was sent",
    "write": "a request to {} was refused before it was sent",
    "connection": "the program connects to {}, and specaudit cannot see what it sends",
    "program": "the program starts {}, and specaudit cannot see what that does",
}
_ONE_KEY = "send every attempt under one idempotency key, made of what the call means"
_ASK_FIRST = "ask the service whether the first attempt applied before sending another"


class Explanation(NamedTuple):
    consequence: str
    why: str
    fix: str
    is_certain: bool = False


def permission_request(needs: list[Needed], prefix: str) -> str:
    """One message with every option that the program has so far been seen to need."""
    written = {need.place for need in needs if need.what != "read"}
    firsts = {n.place: n for n in reversed(needs) if n.what != "read" or n.place not in written}
    acts, options = [], []
    for place, need in sorted(firsts.items()):
        acts.append(_ACTS[need.what].format(place) + (f" ({need.at})" if need.at else ""))
        option = "allow-reads" if need.what == "read" else "disposable"
        options.append(f"{prefix}{option} {shlex.quote(place)}")
    return (
        f"provoking repeats real effects, so it stopped: {'; '.join(acts)}. "
        f"If that is safe to do again and again, add {' '.join(options)}"
    )


def presumptions(clean: Run, made: list[Application]) -> Iterator[str]:
    """Each guess that lets a call of a clean run, or a repeat among `made`, pass."""
    if reads := {_short(call.target): None for call in clean.calls if call.role == "presumed read"}:
        yield (
            f"taken by their names to change nothing: {series(reads, 8)}; if one does, give it a "
            "class in the policy"
        )
    for name, ground in ((a.call.target, a.ground) for a in made if a.ground != KNOWN and a.stands):
        check = "if that is wrong, write " + policy_line(name, 'class = "irreversible"')
        if ground == SAME_ID:
            check = "a stub that gives every call one id would hide a duplicate"
        yield f"a repeat of {_short(name)} is taken to change nothing, since {ground}; {check}"


def condition(run: Run) -> str:
    """A run's faults, as in "if the reply to POST /charge (checkout.py:41) is lost"."""
    if not run.scenario:
        return "with no fault at all"
    return "if " + ", and then ".join(_condition(run, each) for each in run.scenario)


def _condition(run: Run, injection: Injection) -> str:
    struck = (call for call in (*run.calls, *run.nodes) if call.struck_by is not None)
    at = next((call.at for call in struck if call.target == injection.target), None)
    named = _short(injection.target) + (f" ({at})" if at else "")
    times = f" {injection.times} times running" if injection.times > 1 else ""
    return KINDS[injection.kind].format(named) + times


def _short(target: str) -> str:
    """A call's name, without a host that says nothing."""
    return re.sub(r" (127\.0\.0\.1|localhost|testserver)/", " /", target, count=1)


def explain(run: Run, harm: Harm) -> Explanation:
    subject, other = harm.subject, harm.other
    if isinstance(subject, FileUse):
        assert subject.source
        return Explanation(
            f"{subject.actor} may act on a version of {subject.path} that is then rolled back",
            f"it reads what {subject.source.actor} wrote there",
            "give each task a folder of its own, and copy out only what the winner wrote",
        )
    name = _short(subject.call.target)
    if other is None or harm.rule == "missing-compensation":
        said = _left_standing(run, subject, other)
        stays = policy_line(subject.call.target, 'class = "irreversible"')
        fix = f"undo it with the rest; if it is meant to stay, write {stays}"
        return said._replace(why="no run undid it", fix=fix) if harm.is_by_name else said
    if subject.call.role == "row":
        return Explanation(
            f"{name.removeprefix('append ')} may get the same row twice",
            "the row is appended inside the work that is run again",
            "append it after the last step that can fail, or skip a row that is already there. "
            f"If the file is a log of attempts, write {policy_line(name)}",
        )
    if harm.rule == "duplicate-effect":
        return _duplicate(run, subject, other, harm.is_exact)
    if harm.rule == "orphaned-effect":
        return Explanation(
            f"{name} may stand beside {_short(other.call.target)}, though its task lost the race",
            "cancelling a task does not take back what it sent",
            "race only the reads, and act once a winner is known; or undo what the losers did",
        )
    if harm.rule == "key-collision":
        return Explanation(
            f"the service may drop a {name}",
            "it has the key of an earlier call that asked for something else",
            "make the key of what the call means, such as the payee and the period",
        )
    if harm.rule == "double-compensation":
        undo = other.call
        return Explanation(
            f"{name} {'is' if undo.receipt else 'may be'} undone twice",
            f"{_short(undo.target)} is sent again {'under another' if undo.key else 'with no'} key",
            "give the undo an idempotency key, made of the id of what it undoes",
            is_certain=undo.receipt is not None,
        )
    return Explanation(
        f"the program may go on with a {name} that it has undone",
        "it asks again under the old key, and the service answers with the old result",
        "after an undo, ask again under a new generation of the key",
    )


def _left_standing(run: Run, left: Application, undo: Application | None) -> Explanation:
    name = _short(left.call.target)
    why, fix = "this path skips the undo", "undo it in a `finally`, and retry an undo that fails"
    if any(call.outcome == "failed" and is_undo(call) for call in run.struck):
        why = "the program neither sends the undo again nor fails"
        fix = "check the undo's reply, and retry it or raise"
    elif left.is_unheard:
        why = "the program takes a call with no reply for one that did not apply"
        fix = "send it again under its key until it is answered, and only then undo it"
    if undo is None:
        return Explanation(f"{name} is never undone, as it is in a clean run", why, fix, True)
    consequence = f"{_short(undo.call.target)} rolls the work back, but {name} may still stand"
    return Explanation(consequence, why, fix)


def _duplicate(run: Run, first: Application, again: Application, is_exact: bool) -> Explanation:
    one, other = first.call, again.call
    is_certain = is_exact and len({one.receipt, other.receipt} - {None}) == 2
    subject = _short(one.target)
    if one.target == run.scenario[-1].target:
        subject = "it" if one.is_unheard else f"an earlier {subject}"
    consequence = f"{subject} {'is' if is_certain else 'may be'} done twice"
    if one.target != other.target:
        consequence += f", the second time by {_short(other.target)}"
    if again.builds_on is first:
        return Explanation(
            consequence,
            "the second try reads what the first wrote, and changes it again",
            "work out the new value once, outside whatever is run again; or store the change's "
            "own id with the value, and skip the change if that id is there",
        )
    why, fix = _why_twice(run, first, other)
    starts_over = not one.is_unheard and run.first_fault not in ("retry", "resume")
    if starts_over and one.target == other.target:
        fix = f"on a second try, skip or undo what is already done; or {fix}"
    if other.key is None and other.entry.effect_class is None:
        fix += f". If it changes nothing that matters, write {policy_line(other.target)}"
    return Explanation(consequence, why, fix, is_certain)


def _why_twice(run: Run, first: Application, other: Call) -> tuple[str, str]:
    """The reason and the fix."""
    one = first.attempts[-1]
    if one.target != other.target:
        if one.actor != other.actor and not one.actor.startswith(f"{other.actor}/"):
            return "each task acts before one has won", "race only the reads, and act afterwards"
        fix = f"fall back only after a refusal; otherwise {_ASK_FIRST}"
        return "the fallback runs although the first call may have applied", fix
    if one.key is not None and one.key == other.key:
        if one.is_fake:
            fix = f"have it honour keys if the service does; else {_ASK_FIRST}"
            return "the mock ignores the key", fix
        return "the service ignores the key", _ASK_FIRST
    repeater = _repeater(run, one, other)
    own_id = next(iter(words.own_ids(other.target, other.fields)), None)
    if other.key is None and own_id and other.fields[own_id] != one.fields.get(own_id):
        return f"its {own_id} is new in each attempt", f"make the {own_id} once; or {_ONE_KEY}"
    if other.key is None and other.method == "PUT" and one.path != other.path:
        return "its URL is new in each attempt", "make the id once, outside whatever is run again"
    if one.key is None or other.key is None:
        fix = f"{_ONE_KEY}; if the service takes none, {_ASK_FIRST}"
        if run.first_fault == "resume":
            fix = f"move it after the interrupt, or into a @task; or {_ONE_KEY}"
        return f"{repeater or 'the program sends it again'}, with no key", fix
    fix = f"{_ONE_KEY}, such as the order's id, outside whatever is run again"
    if repeater:
        return f"{repeater}, under a new key", fix
    if len(first.attempts) > 1:
        return "the key holds for the inner retries, but the outer retry makes a new one", fix
    return "the key is made inside the retried function", fix


def _repeater(run: Run, one: Call, other: Call) -> str | None:
    """Who makes the second call, where the record shows it."""
    if run.first_fault == "crash":
        return "the next start sends it again"
    if run.first_fault in ("retry", "resume"):
        return "the node runs again from its start"
    if one.exchange and other.exchange:
        sent, again = one.exchange.request, other.exchange.request
        if sent.call is not None and sent.call == again.call:
            return f"{again.client or 'the client'} sends it again by itself"
        if again.loop is not None and other.tool is None:
            return None  # the program's own retry loop, even if it asks a model on the way
    if one.tool and other.tool and one.tool is not other.tool and other.tool.call_id:
        is_asked = one.tool.call_id != other.tool.call_id
        return "the model asks for it again" if is_asked else "the tool is retried"
    if run.asks_a_model_between(one, other):
        return "the model asks for it again"
    # After a failure, a new task is only the program's way of trying again.
    is_race = run.first_fault == "slow" and one.actor != other.actor
    return "another task sends it too" if is_race else None
