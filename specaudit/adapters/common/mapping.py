"""The policy layer: a transcript of acts becomes journal lines."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from specaudit.adapters.common.fan_outs import question_unused_tables
from specaudit.adapters.common.judging import Judging
from specaudit.adapters.common.repeat_causes import told
from specaudit.adapters.common.templates import Unreadable, UnresolvedError, fill, paths
from specaudit.adapters.common.tools import Tool
from specaudit.adapters.common.transcript import (
    Access,
    Act,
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
    Compensate,
    Effect,
    EffectClass,
    Event,
    Fork,
    Header,
    Line,
    Merge,
    Note,
    Read,
    Register,
    Result,
    Write,
)
from specaudit.journal.history import Entry
from specaudit.redact import digest, text


def journal(transcript: Transcript) -> Iterator[Entry | Problem]:
    """The journal of a transcript, after whatever could not be made out."""
    entries = _Mapper(transcript).map()
    yield from transcript.problems
    if entries:
        header = Header(
            version=FORMAT_VERSION, source=transcript.source, blind_spots=transcript.blind_spots
        )
        yield Entry(entries[0].file, 1, header)
        yield from entries


class _Mapper:
    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._entries: list[Entry] = []
        self._registered: set[str] = set()
        self._forked: set[tuple[Unit, str]] = set()
        self._merged: set[Unit] = set()
        self._last_seen: dict[Unit, Place] = {}  # for each thread or workflow
        self._ids: dict[Call, str] = {}
        self._unsettled: set[Call] = set()
        self._intents_by_key: dict[tuple[str | None, str, str, str], str] = {}
        self._undoable: defaultdict[str, Undoable] = defaultdict(Undoable)
        self._judging = Judging()
        self._unmatched: Counter[str] = Counter()

    def map(self) -> list[Entry]:
        for act in sorted(self._transcript.acts, key=lambda act: act.place.order):
            self._act(act)
        for unit, place in self._last_seen.items():
            self._merge(place._replace(origin=f"the end of {unit.name}", at=None), unit)
        for name, count in self._unmatched.items():
            self._transcript.add_blind_spot(
                f"what {count:,} of the calls of {name} undid: no earlier call matches their args"
            )
        question_unused_tables(self._transcript)
        return self._entries

    def _act(self, act: Act) -> None:
        match act:
            case Call():
                self._call(act)
            case Return(place, call):
                self._return(place, call)
            case Access(place, actor, is_write, resource, version):
                self._touch(place, actor, Write if is_write else Read, resource, version)
            case Start(place, branch):
                self._fork(place, branch)
            case Decision(place, unit):
                self._decide(place, unit)

    def _decide(self, place: Place, unit: Unit) -> None:
        for position in self._judging.decided(unit):
            file, line, read = self._entries[position]
            fields = {name: getattr(read, name) for name in Line.__struct_fields__}
            note = Note(text="read a candidate's draft in order to choose", **fields)
            self._entries[position] = Entry(file, line, note)
        for name in unit.winners or ():
            self._fork(place, Branch(unit, name))
        self._merge(place, unit)

    def _call(self, call: Call) -> None:
        tool, place = call.tool, told(call)
        if tool.is_effect:
            self._register(place, tool)
            key = self._name(call, "key")
            undoable = self._undoable.get(tool.effect)
            if undoable and (target := undoable.target(call)):
                self._attempt(place, call, Compensate, of=self._ids[target], key=key)
            else:
                self._effect(place, call, key)
        if tool.entry.writes is not None and call.outcome != "failed":
            if tool.entry.reads is not None:  # an edit reads before it writes
                self._access(place, call, Read, "reads", None)
            self._access(place, call, Write, "writes", self._version(call))

    def _effect(self, place: Place, call: Call, key: str | None) -> None:
        tool = call.tool
        intent = self._intent(call, key)
        args: Any = call.args if tool.matters else None
        if isinstance(args, Unreadable):
            args = intent if tool.entry.keyless else None
        if tool.entry.compensator is not None:
            self._ids[call] = str(len(self._ids) + 1)
            self._undoable[tool.entry.compensator].add(call, self._receipt(call), key)
        if tool.effect in self._undoable:
            self._unmatched[tool.effect] += 1
        self._attempt(place, call, Effect, effect=tool.effect, intent=intent, args=args, key=key)

    def _attempt(self, place: Place, call: Call, kind: type[Event], **fields: Any) -> None:
        # Only a race with an undo makes it matter when an effect landed, and not just whether.
        if call in self._ids and call.outcome == "ok":
            self._unsettled.add(call)
            fields.update(outcome="unknown")
        else:
            fields.update(outcome=call.outcome, receipt=self._receipt(call))
        self._emit(place, call.actor, kind, id=self._ids.get(call), **fields)

    def _return(self, place: Place, call: Call) -> None:
        entry = call.tool.entry
        if call in self._unsettled:
            self._settle(place, call)
        if entry.reads is not None and entry.writes is None and call.outcome == "ok":
            self._access(place, call, Read, "reads", self._version(call))

    def _settle(self, place: Place, call: Call) -> None:
        last, receipt = self._entries[-1].event, self._receipt(call)
        if isinstance(last, Effect) and last.id == self._ids[call]:
            last.outcome, last.receipt = "ok", receipt
        else:
            self._emit(place, call.actor, Result, of=self._ids[call], outcome="ok", receipt=receipt)

    def _intent(self, call: Call, key: str | None) -> str:
        entry = call.tool.entry
        if entry.once_per == "history" or call.tool.is_pure:
            return call.identity
        intent = call.identity + (f" #{call.nth + 1}" if call.nth else "") + call.lane
        if key is None or entry.effect_class in (None, EffectClass.IRREVERSIBLE):
            return intent
        # To repeat a call under its key is to ask for the same thing, not for a second one.
        scope = call.actor.unit.scope if call.actor else None
        return self._intents_by_key.setdefault((scope, *call.call_key[:2], key), intent)

    def _access(
        self, place: Place, call: Call, kind: type[Event], field: str, version: str | None
    ) -> None:
        if (resource := self._name(call, field)) is not None:
            self._touch(place, call.actor, kind, resource, version)

    def _touch(
        self,
        place: Place,
        actor: Branch | None,
        kind: type[Event],
        resource: str,
        version: str | None,
    ) -> None:
        self._emit(place, actor, kind, resource=resource, version=version)
        if kind is Write:
            self._judging.wrote(actor, resource)
        else:
            self._judging.read(actor, resource, len(self._entries) - 1)

    def _receipt(self, call: Call) -> str | None:
        return self._name(call, "receipt") if _returned(call) else None

    def _version(self, call: Call) -> str | None:
        version = self._name(call, "version")
        return version and digest(version)  # reports show it, and it may be the value itself

    def _name(self, call: Call, field: str) -> str | None:
        """What the policy's template of that name gives for this call."""
        template: str | None = getattr(call.tool.entry, field)
        if template is None:
            return None
        roots = {path.partition(".")[0] for path in paths(template)}
        if "result" in roots and not _returned(call):
            return None
        if field == "key" and "args" not in roots:
            self._transcript.add_blind_spot(
                f"the key of {call.tool.name}: the policy asserts that it is {template}, "
                "and the record does not show it"
            )
        known = {
            **call.ids,
            "args": call.args,
            "result": call.ending and call.ending.result,
            "branch": call.actor and call.actor.name,
        }
        try:
            value = fill(template, known)
        except UnresolvedError as error:
            where = f"[effects.{call.tool.name}]: {field} = {template!r}"
            self._transcript.complain(call.place, f"{where} does not resolve: {error}")
            return None
        return None if value in (None, "") and field in ("key", "receipt") else text(value)

    def _register(self, place: Place, tool: Tool) -> None:
        entry = self._transcript.tool(tool.effect).entry
        if tool.effect in self._registered or entry.effect_class is None:
            return
        self._registered.add(tool.effect)
        declared = Register(
            effect=tool.effect,
            effect_class=entry.effect_class,
            compensator=entry.compensator,
            keyless=entry.keyless,
            key_ttl=entry.key_ttl,
            ignore_args=entry.ignore_args,
            fenced=entry.fenced,
            once_per=entry.once_per,
        )
        self._entries.append(Entry(place.file, place.line, declared))
        if entry.compensator is not None:
            self._register(place, self._transcript.tool(entry.compensator))

    def _emit(self, place: Place, actor: Branch | None, kind: type[Event], **fields: Any) -> None:
        if actor is not None:
            self._fork(place, actor)
            fields.update(unit=actor.unit.name, branch=actor.name)
        self._append(place, kind(at=place.at, **fields))

    def _fork(self, place: Place, branch: Branch) -> None:
        """Open a branch, and those that it is part of, unless they are open."""
        unit, parent = branch.unit, branch.unit.parent
        if parent is None:
            self._last_seen[unit] = place
        else:
            self._fork(place, parent)
        if (unit, branch.name) in self._forked:
            return
        names = [branch.name]
        if parent is None and (unit, unit.name) not in self._forked:
            names = list(dict.fromkeys([unit.name, branch.name]))
        self._forked.update((unit, name) for name in names)
        fork = Fork(unit=unit.name, branches=names, speculative=parent is not None)
        if parent is not None:
            fork.parent, fork.parent_unit, fork.scope = parent.name, parent.unit.name, unit.scope
        self._append(place, fork)
        if unit in self._merged:  # it started too late, and lost at once
            self._merge(place, unit)

    def _merge(self, place: Place, unit: Unit) -> None:
        self._merged.add(unit)
        winners = [name for name in unit.winners or () if (unit, name) in self._forked]
        self._append(place, Merge(unit=unit.name, winners=winners))

    def _append(self, place: Place, event: Event) -> None:
        event.ts, event.origin = place.ts, place.origin
        self._entries.append(Entry(place.file, place.line, event))


def _returned(call: Call) -> bool:
    return call.ending is not None and call.ending.how == "returned"
