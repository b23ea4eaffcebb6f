"""Applies the policy to a transcript, and writes its acts as journal lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from operator import attrgetter

from msgspec.structs import replace

from specaudit.adapters.common.fan_outs import check_unused_tables
from specaudit.adapters.common.templates import Unreadable, UnresolvedError, paths
from specaudit.adapters.common.tools import Tool
from specaudit.adapters.common.transcript import (
    Branch,
    Call,
    Decision,
    Place,
    Return,
    Start,
    Transcript,
    Unit,
)
from specaudit.adapters.common.undoing import Undoable
from specaudit.errors import Problem
from specaudit.journal.events import (
    FORMAT_VERSION,
    Cause,
    Compensate,
    Effect,
    EffectClass,
    Event,
    Fork,
    Header,
    Merge,
    Read,
    Register,
    Result,
    Write,
)
from specaudit.journal.history import Entry
from specaudit.redact import as_text, digest

_ONE_SHOT = (None, EffectClass.IRREVERSIBLE)  # no key or undo makes a second call harmless
_IN_DOUBT = ("unexplained", "reworded")


def journal(transcript: Transcript) -> Iterator[Entry | Problem]:
    """The journal of a transcript, after its problems."""
    entries = _Mapper(transcript).map()
    yield from transcript.problems
    if entries or not transcript.problems or transcript.blind_spots:
        header = Header(
            version=FORMAT_VERSION,
            source=transcript.source,
            blind_spots=list(transcript.blind_spots),
        )
        yield Entry(entries[0].file if entries else transcript.file, 1, header)
        yield from entries


class _Mapper:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._entries: list[Entry] = []
        self._registered: set[str] = set()
        self._forked: set[tuple[Unit, str]] = set()
        self._merged: set[Unit] = set()
        self._last_seen: dict[Unit, Place] = {}  # for each unit that is merged only at the end
        self._lines: dict[Call, Effect] = {}
        self._ids = map(str, count(1))
        self._unsettled: set[Call] = set()
        self._intents_by_key: dict[tuple[str | None, str, str, str], str] = {}
        self._intents: set[tuple[str | None, str, str]] = set()
        self._undoable: defaultdict[str, Undoable] = defaultdict(Undoable)
        self._unmatched: Counter[str] = Counter()

    def map(self) -> list[Entry]:
        for act in sorted(self._transcript.acts, key=attrgetter("place.order")):
            if isinstance(act, Call):
                self._call(act)
            elif isinstance(act, Return):
                self._return(*act)
            elif isinstance(act, Start):
                self._fork(*act)
            elif isinstance(act, Decision):
                self._decide(*act)
            else:
                self._emit(*act)
        for unit, place in self._last_seen.items():
            if unit not in self._merged:
                self._merge(replace(place, origin=f"the end of {unit.name}", at=None), unit)
        for name, calls in self._unmatched.items():
            self._transcript.add_blind_spot(
                f"what {calls:,} of the calls of {name} undid: no earlier call matches their args"
            )
        check_unused_tables(self._transcript)
        return self._entries

    def _decide(self, place: Place, unit: Unit) -> None:
        for name in unit.winners or ():
            self._fork(place, Branch(unit, name))
        self._merge(place, unit)

    def _call(self, call: Call) -> None:
        tool, entry, outcome = call.tool, call.tool.entry, call.outcome
        place = call.place if outcome == "ok" else _with_fate(call)
        if tool.is_effect:
            if tool.effect not in self._registered:
                self._register(place, tool)
            key = call.key or (entry.key and self._name(call, "key"))
            receipt = call.receipt or (entry.receipt and self._name(call, "receipt"))
            undoable = self._undoable.get(tool.effect)
            target = call.undoes if call.undoes in self._lines else None
            if target is None and undoable is not None:
                target = undoable.target(call)
            if target is not None:
                undo = Compensate(of=self._id(target), key=key, outcome=outcome, receipt=receipt)
                self._emit(place, call.actor, undo)
            else:
                line = Effect(effect=tool.effect, key=key, outcome=outcome, receipt=receipt)
                self._effect(place, call, line)
        if entry.writes is not None and outcome != "failed":
            if entry.reads is not None:  # an edit reads before it writes
                self._access(place, call, "reads", None)
            self._access(place, call, "writes", self._version(call))

    def _effect(self, place: Place, call: Call, line: Effect) -> None:
        tool, entry, actor = call.tool, call.tool.entry, call.actor
        line.intent = call.identity
        if tool.matters:
            if entry.once_per != "history":
                self._give_intent(call, line)
            if not isinstance(call.args, Unreadable):
                line.args = call.args
            elif entry.keyless:
                line.args = line.intent
            if call.cause or call.verdict in _IN_DOUBT or call.rerun_by or (actor and actor.cause):
                line.cause = self._cause(call)
        self._lines[call] = line
        if entry.compensator is not None:
            self._id(call)
            self._undoable[entry.compensator].add(call, line.receipt, line.key)
            if line.outcome == "ok":  # a race with its undo makes it matter when it landed
                self._unsettled.add(call)
                line.outcome = "unknown"
        if tool.effect in self._undoable:
            self._unmatched[tool.effect] += 1
        if actor and actor.heir and entry.effect_class is not EffectClass.COMPENSABLE:
            actor = actor.heir
        self._emit(place, actor, line)

    def _give_intent(self, call: Call, line: Effect) -> None:
        """A repeat that nobody meant has the earlier call's intent. Any other has its own."""
        scope, is_same_act = _scope(call), _is_same_act(call)
        if is_same_act and call.earlier and (earlier := self._lines.get(call.earlier)):
            line.intent, shared = earlier.intent, earlier.scope or _scope(call.earlier)
            line.scope = None if shared == scope else shared
            return
        intent = call.identity
        if call.nth or call.lane:
            intent += (f", call {call.nth + 1}" if call.nth else "") + call.lane
        if call.verdict and not is_same_act and (scope, line.effect, intent) in self._intents:
            intent += f" ({len(self._intents)})"
        self._intents.add((scope, line.effect, intent))
        if line.key is not None and call.tool.entry.effect_class not in _ONE_SHOT:
            # To repeat a call under its key is to ask for the same thing, not for a second one.
            same_request = scope, line.effect, call.identity, line.key
            intent = self._intents_by_key.setdefault(same_request, intent)
        line.intent = intent

    def _cause(self, call: Call) -> Cause | None:
        why, remedy = call.cause or (call.actor and call.actor.cause) or (None, None)
        cause = Cause(why=why or None, remedy=remedy, rerun_by=call.rerun_by)
        if call.earlier and call.earlier in self._lines:
            cause.reworded = call.verdict == "reworded" and _is_same_act(call)
            if call.verdict == "unexplained" and call.tool.entry.effect_class in _ONE_SHOT:
                cause.repeats = self._id(call.earlier)
        return None if cause == Cause() else cause

    def _id(self, call: Call) -> str:
        line = self._lines[call]
        if line.id is None:
            line.id = next(self._ids)
        return line.id

    def _return(self, place: Place, call: Call) -> None:
        if call in self._unsettled:
            line = self._lines[call]
            if self._entries[-1].event is line:
                line.outcome = "ok"
            else:
                result = Result(of=self._id(call), outcome="ok", receipt=line.receipt)
                self._emit(place, call.actor, result)
        entry = call.tool.entry
        if entry.reads is not None and entry.writes is None and call.outcome == "ok":
            self._access(place, call, "reads", self._version(call))

    def _access(self, place: Place, call: Call, field: str, version: str | None) -> None:
        """Add the line for what a tool's `reads` or `writes` names."""
        if (resource := self._name(call, field)) is not None:
            actor = call.accessor or (call.actor and (call.actor.heir or call.actor))
            kind = Write if field == "writes" else Read
            self._emit(place, actor, kind(resource=resource, version=version))

    def _version(self, call: Call) -> str | None:
        version = self._name(call, "version")
        return version and digest(version)  # reports show it, and it may be the value itself

    def _name(self, call: Call, field: str) -> str | None:
        """What the policy's template of that name gives for this call."""
        template: str | None = getattr(call.tool.entry, field)
        if template is None:
            return None
        roots = {path.partition(".")[0] for path in paths(template)}
        if ("result" in roots or field == "receipt") and not _has_result(call):
            return None
        if field == "key" and "args" not in roots:
            self._transcript.add_blind_spot(
                f"the key of {call.tool.name}: the policy asserts that it is {template}, "
                "and the record does not show it"
            )
        try:
            value = call.fill(template)
        except UnresolvedError as error:
            where = f"[effects.{call.tool.name}]: {field} = {template!r}"
            self._transcript.complain(call.place, f"{where} does not resolve: {error}")
            return None
        return None if value in (None, "") and field in ("key", "receipt") else as_text(value)

    def _register(self, place: Place, tool: Tool) -> None:
        entry = (tool if tool.name == tool.effect else self._transcript.tool(tool.effect)).entry
        if tool.effect in self._registered:
            return
        self._registered.add(tool.effect)
        if entry.effect_class is None:
            return
        declared = Register(
            effect=tool.effect,
            effect_class=entry.effect_class,
            compensator=entry.compensator,
            keyless=entry.keyless,
            key_ttl=entry.key_ttl,
            ignore_args=entry.ignore_args,
            fenced=entry.fenced,
            once_per=entry.once_per,
            repeatable=entry.repeatable,
        )
        self._entries.append(Entry(place.file, place.line, declared))
        if entry.compensator is not None:
            self._register(place, self._transcript.tool(entry.compensator))

    def _emit(self, place: Place, actor: Branch | None, event: Event) -> None:
        if actor is not None:
            unit = actor.unit
            if unit.parent or (unit, actor.name) not in self._forked:
                self._fork(place, actor)
            elif not unit.speculative:
                self._last_seen[unit] = place
            event.unit, event.branch = unit.name, actor.name
        event.at = place.at
        self._append(place, event)

    def _fork(self, place: Place, branch: Branch) -> None:
        """Open a branch, and those that it is part of, unless they are open."""
        unit, parent = branch.unit, branch.unit.parent
        if parent is not None:
            self._fork(place, parent)
        if not unit.speculative:
            self._last_seen[unit] = place
        if (unit, branch.name) in self._forked:
            return
        names = [branch.name]
        if parent is None and not unit.speculative and (unit, unit.name) not in self._forked:
            names = list(dict.fromkeys([unit.name, branch.name]))
        self._forked.update((unit, name) for name in names)
        fork = Fork(unit=unit.name, branches=names, speculative=unit.speculative)
        if parent is not None:
            fork.parent, fork.parent_unit = parent.name, parent.unit.name
        if unit.scope != unit.name:
            fork.scope = unit.scope
        self._append(place, fork)
        if unit in self._merged:  # it started after the decision, which also settles its fate
            self._merge(place, unit)

    def _merge(self, place: Place, unit: Unit) -> None:
        self._merged.add(unit)
        winners = [name for name in unit.winners or () if (unit, name) in self._forked]
        self._append(place, Merge(unit=unit.name, winners=winners))

    def _append(self, place: Place, event: Event) -> None:
        event.ts, event.origin = place.ts, place.origin
        self._entries.append(Entry(place.file, place.line, event))


def _has_result(call: Call) -> bool:
    has_returned = call.ending is not None and call.ending.how == "returned"
    return has_returned and call.outcome == call.tool.outcome(call.ending) == "ok"


def _is_same_act(call: Call) -> bool:
    if call.verdict == "reworded":
        return not call.tool.entry.repeatable
    return call.verdict == "unmeant"


def _scope(call: Call) -> str | None:
    return call.actor.unit.scope if call.actor else None


def _with_fate(call: Call) -> Place:
    """The place of a call that did not plainly succeed, with what became of it."""
    ending, fate = call.ending, None
    if ending is None:
        fate = "no end is recorded"
    elif ending.how == "interrupted" and call.outcome == "unknown":
        fate = 'it was interrupted; if that comes first, set interrupts = "before"'
    elif ending.how == "raised" and ending.errors:
        error = ending.errors[0].rpartition(".")[2]
        fate = f"its status was {error}" if error.isdecimal() else f"it raised {error}"
    elif ending.how == "cancelled":
        fate = "it was cancelled in flight"
    return call.place.noting(f": {fate}") if fate else call.place
