"""Writes a harmful run as a journal that says what the comparer saw, for the rules to prove."""

from collections import Counter
from collections.abc import Iterator

from specaudit.adapters.record.files import FileUse
from specaudit.journal import events
from specaudit.journal.events import EffectClass, Event
from specaudit.provoke.applications import Application
from specaudit.provoke.calls import Call
from specaudit.provoke.compare import Harm
from specaudit.provoke.explain import Explanation

_UNIT = "provoked"
_GIVEN_UP = "given-up"  # the lost branch that holds what should not have stayed
_ON_A_LOST_BRANCH = ("missing-compensation", "orphaned-effect", "undone-winner")


def journal(made: list[Application], harm: Harm, explained: Explanation) -> Iterator[Event]:
    yield events.Header(version=events.FORMAT_VERSION, source="specaudit provoke")
    if isinstance(harm.subject, FileUse):
        yield from _aborted_read(harm.subject)
        return
    yield from _declarations(made, harm, harm.subject)
    has_loser = harm.rule in _ON_A_LOST_BRANCH
    if has_loser:
        yield events.Fork(unit=_UNIT, branches=[_GIVEN_UP])
    intents = {each: f"call {number}" for number, each in enumerate(made, 1)}
    receipts = Counter(each.call.receipt for each in made)
    attempts = [(call, each) for each in made for call in each.attempts]
    for call, each in sorted(attempts, key=lambda pair: pair[0].position):
        # An id that several applications share, such as a mock's constant, proves nothing.
        receipt = each.call.receipt if receipts[each.call.receipt] == 1 else None
        line = _line(call, each, intents[each], receipt)
        if each is harm.other and isinstance(line, events.Effect) and not has_loser:
            _make_twin(line, harm.subject, intents[harm.subject])
            line.cause = events.Cause(why=explained.why, reworded=not explained.is_certain)
        if (
            harm.rule == "key-collision"
            and each is harm.subject
            and isinstance(line, events.Effect)
        ):
            line.args = (
                dict(call.fields) if call in (each.call, harm.other and harm.other.call) else None
            )
        is_before_undo = not each.undos or call.position < each.undos[0].call.position
        if has_loser and ((each is harm.subject and is_before_undo) or each.undoes is harm.subject):
            line.branch = _GIVEN_UP
        line.at, line.ts = call.at, call.ts
        if call.struck_by is not None:
            line.origin = f"the call that the fault ({call.struck_by.kind}) struck"
        yield line
    if has_loser:
        yield events.Merge(unit=_UNIT, winners=[])


def _declarations(made: list[Application], harm: Harm, subject: Application) -> Iterator[Event]:
    undos = {each.call.effect: each.undos[0].call.effect for each in made if each.undos}
    if harm.rule == "missing-compensation":
        undos.setdefault(subject.call.effect, f"the undo of {subject.call.effect}")
    elif harm.rule == "orphaned-effect":
        undos.pop(subject.call.effect, None)
    for effect in dict.fromkeys([*(each.call.effect for each in made), *undos.values()]):
        kind = EffectClass.COMPENSABLE if effect in undos else EffectClass.IDEMPOTENT
        yield events.Register(effect=effect, effect_class=kind, compensator=undos.get(effect))


def _line(call: Call, application: Application, intent: str, receipt: str | None) -> Event:
    first = application.call
    if call is not first and (call.key is None or call.key != first.key):
        return events.Note(text=f"{call.target} is sent again, and changes nothing more")
    if application.undoes is not None:
        return events.Compensate(of=application.undoes.call.id, key=call.key, receipt=receipt)
    return events.Effect(
        effect=call.effect, intent=intent, id=call.id, key=call.key, receipt=receipt
    )


def _make_twin(line: events.Effect, first: Application, intent: str) -> None:
    """A surplus call takes the name and the intent of the call that it repeats."""
    if line.effect != first.call.effect:
        line.origin, line.effect, line.key = f"a call of {line.effect}", first.call.effect, None
    if line.key == first.call.key and line.receipt is None:
        line.key = None
    line.intent = intent


def _aborted_read(read: FileUse[str]) -> Iterator[Event]:
    write = read.source
    assert write is not None
    writer, reader = str(write.actor), str(read.actor)
    yield events.Fork(unit=_UNIT, branches=[writer, reader])
    for line, use in ((events.Write, write), (events.Read, read)):
        yield line(branch=use.actor, resource=use.path, at=use.fact.at, ts=use.fact.ts)
    yield events.Rollback(branch=writer)
    yield events.Merge(unit=_UNIT, winners=[reader])
