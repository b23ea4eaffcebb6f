"""Writes a harmful run as a journal that says what the comparison saw, for a rule to prove."""

from collections import Counter
from collections.abc import Iterator

from specaudit.adapters.record.files import FileUse
from specaudit.journal import events
from specaudit.journal.events import EffectClass, Event
from specaudit.provoke.applications import Application
from specaudit.provoke.compare import Harm
from specaudit.provoke.explain import Explanation
from specaudit.provoke.runs import Call

_UNIT = "provoked"
_GIVEN_UP = "given-up"  # the lost branch that holds what should not have stayed
_ON_A_LOST_BRANCH = ("missing-compensation", "orphaned-effect", "undone-winner")


def journal(made: list[Application], harm: Harm, said: Explanation) -> Iterator[Event]:
    yield events.Header(version=events.FORMAT_VERSION, source="specaudit provoke")
    subject, other = harm.subject, harm.other
    if isinstance(subject, FileUse):
        yield from _aborted_read(subject)
        return
    if subject.call.role == "row" and other:
        made = [subject, other]
    yield from _declarations(made, harm.rule, subject)
    lines = _lines(made, subject)
    if harm.rule in _ON_A_LOST_BRANCH:
        undone_at = subject.undos[0].call.position if subject.undos else float("inf")
        before_undo = [call for call in subject.attempts if call.position < undone_at]
        for call in before_undo + [call for undo in subject.undos for call in undo.attempts]:
            lines[call].branch = _GIVEN_UP
        yield events.Fork(unit=_UNIT, branches=[_GIVEN_UP])
        yield from lines.values()
        yield events.Merge(unit=_UNIT, winners=[])
        return
    first = lines[subject.call]
    for call in other.attempts if other else ():
        line = lines[call]
        if not (isinstance(first, events.Effect) and isinstance(line, events.Effect)):
            continue
        if harm.rule == "key-collision":
            first.args, line.args = dict(subject.call.fields), dict(call.fields)
        else:
            _make_twin(line, first)
            line.cause = events.Cause(why=said.why, reworded=not said.is_certain)
    yield from lines.values()


def _declarations(made: list[Application], rule: str, subject: Application) -> Iterator[Event]:
    undos = {each.call.name: each.undos[0].call.name for each in made if each.undos}
    if rule == "missing-compensation":
        undos.setdefault(subject.call.name, f"the undo of {subject.call.name}")
    elif rule == "orphaned-effect":
        undos.pop(subject.call.name, None)
    for effect in dict.fromkeys([*(each.call.name for each in made), *undos.values()]):
        kind = EffectClass.COMPENSABLE if effect in undos else EffectClass.IDEMPOTENT
        yield events.Register(effect=effect, effect_class=kind, compensator=undos.get(effect))


def _lines(made: list[Application], subject: Application) -> dict[Call, Event]:
    """A line for each attempt, in order. Each application has an intent of its own."""
    lines: dict[Call, Event] = {}
    receipts = Counter(each.call.receipt for each in made)
    for number, each in enumerate(made, 1):
        first, undone = each.call, each.undoes
        # An id that several applications share, such as a mock's constant, proves nothing.
        receipt = first.receipt if receipts[first.receipt] == 1 else None
        # A second undo of anything else is another finding, with a proof of its own.
        is_aside = undone is not None and undone is not subject and each is not undone.undos[0]
        for call in each.attempts:
            line: Event
            if is_aside or (call is not first and (call.key is None or call.key != first.key)):
                said = "too" if is_aside else "again, and changes nothing more"
                line = events.Note(text=f"{call.target} is sent {said}")
            elif undone is not None:
                line = events.Compensate(of=undone.call.id, key=call.key, receipt=receipt)
            else:
                line = events.Effect(effect=call.name, id=call.id, key=call.key, receipt=receipt)
                line.intent = f"call {number}"
            line.at, line.ts = call.at, call.ts
            if call.struck_by is not None:
                line.origin = f"the call that the fault ({call.struck_by.kind}) struck"
            lines[call] = line
    return dict(sorted(lines.items(), key=lambda item: item[0].position))


def _make_twin(line: events.Effect, first: events.Effect) -> None:
    """A surplus call takes the name and the intent of the call that it repeats."""
    if line.effect != first.effect:
        line.origin = line.origin or f"a call of {line.effect}"
        line.effect, line.key = first.effect, None
    if line.key == first.key and line.receipt is None:
        line.key = None
    line.intent = first.intent


def _aborted_read(read: FileUse[str]) -> Iterator[Event]:
    write = read.source
    assert write is not None
    writer, reader = str(write.actor), str(read.actor)
    yield events.Fork(unit=_UNIT, branches=[writer, reader])
    for line, use in ((events.Write, write), (events.Read, read)):
        yield line(branch=use.actor, resource=use.path, at=use.fact.at, ts=use.fact.ts)
    yield events.Rollback(branch=writer)
    yield events.Merge(unit=_UNIT, winners=[reader])
