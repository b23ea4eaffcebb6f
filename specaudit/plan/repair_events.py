"""The keys to make a repair under, and the journal lines that record it."""

import hashlib
from collections import Counter
from datetime import MAXYEAR, MINYEAR, UTC, datetime
from functools import cached_property
from operator import attrgetter
from typing import Any

import msgspec

from specaudit.graph.effects import attempts_of
from specaudit.graph.model import Application, Attempt, Branch, Call, Deferral, Graph, Undo
from specaudit.journal.events import seconds
from specaudit.plan.owed import Restore
from specaudit.redact import masked

Line = dict[str, Any]


class RepairEvents:
    """Writes those lines. Where one needs an id or a name that the journal lacks, there is none."""

    def __init__(self, graph: Graph, *, show_args: bool) -> None:
        self._graph = graph
        self._show_args = show_args

    def undo_key(self, application: Application) -> str | None:
        """An unfinished undo's key, so that it cannot take effect twice; else an unused one."""
        first = application.first
        if first.declaration.undo is None or first.declaration.undo.keyless:
            return None
        spent = {undo.key for undo in application.undos or () if undo.outcome == "ok"}
        for undo in reversed(application.undos or ()):
            if undo.key not in spent and self._can_be_retried(undo):
                return undo.key
        return self._unused(
            f"undo:{first.key or application.receipt or _stem(first)}:{_mark(first)}"
        )

    def may_be_undone(self, application: Application) -> Undo | None:
        """An earlier undo that may have worked after all, and that a new one would add to."""
        key = self.undo_key(application)
        for undo in application.undos or ():
            harmless = undo.outcome == "failed" or undo.keyless or undo.repeats is not None
            if not harmless and (key is None or undo.key != key):
                return undo
        return None

    def new_key(self, call: Call) -> str | None:
        """A key that the service has not seen, if it takes keys."""
        if not call.declaration.keyed:
            return None
        return self._unused(f"{_stem(call)}:redo-{_mark(call)}")

    def flush_key(self, deferral: Deferral) -> str | None:
        """As near as can be to the orchestrator's own, in case that it flushes too."""
        attempts = attempts_of(deferral.intent)
        if not attempts:
            usual = deferral.declaration.keyed and deferral.intent.scope is not None
            return (
                _stem(deferral)
                if usual and _stem(deferral) not in self._keys
                else self.new_key(deferral)
            )
        last, application = attempts[-1], attempts[-1].application
        spent = application is not None and (application.confirmed or application.undos)
        return self.new_key(deferral) if spent or last.branch.lost else last.key

    def result(self, sent: Attempt | Undo) -> list[Line]:
        actor = self._actor_for(sent, self._every_id)
        if actor is None:
            return []
        # An undo that ended ok is asked about only because it seems to have missed.
        outcome = "failed" if sent.outcome == "ok" else "ok"
        return [_line("result", actor, of=sent.id, outcome=outcome)]

    def compensation(self, application: Application, *, manual: bool) -> list[Line]:
        # Aimed at a kept attempt, if there is one, or the audit would take it for a loser's doing.
        kept = application.keeper is not None
        for attempt in sorted(application.attempts, key=lambda a: a.outcome != "ok"):
            usable = attempt.outcome != "failed" and not (kept and attempt.branch.lost)
            if usable and (actor := self._actor_for(attempt, self._attempt_ids)) is not None:
                fields = {"manual": True} if manual else {"key": self.undo_key(application)}
                return [_line("compensate", actor, of=attempt.id, **fields)]
        return []

    def effect(self, call: Call, key: str | None) -> list[Line]:
        args = msgspec.json.decode(call.args) if call.args and self._show_args else None
        scope, actor = call.intent.scope, _names(call.branch)
        # Without `intent`, the same call again would count as another deed.
        if call.label is None or (args is None and call.declaration.keyless):
            return []
        if scope is None and (call.declaration.name, call.label) in self._scoped:
            return []  # the line would borrow another call's scope
        if actor is None and call.declaration.once_per != "branch":
            actor = {"unit": call.unit.name} if call.unit else {}
        if actor is None:
            return []
        implied = self._graph.units[actor["unit"]].scope if actor else None
        stated = scope if isinstance(scope, str) and scope != implied else None
        fields = {"intent": call.label, "args": args, "key": key, "scope": stated}
        return [_line("effect", actor, effect=call.declaration.name, **fields)]

    def write(self, restore: Restore) -> list[Line]:
        # In the trunk's name, an undecided branch's value would outlive the branch.
        writer = restore.write.branch if restore.write else self._graph.trunk
        actor = {} if writer.survivor else _names(writer) or {}
        return [_line("write", actor, resource=restore.resource.name, version=restore.version)]

    def restart(self, branch: Branch, taken_back: list[Restore]) -> list[Line]:
        """The rollback of a branch, and the fork of its successor."""
        actor = _names(branch)
        if not actor or branch.fork is None:
            return []
        unit = branch.fork.unit
        speculative = None if branch.fork.speculative else False
        restored = {restore.resource.name: restore.version for restore in taken_back}
        return [
            _line("rollback", actor, restored=restored),
            _line("fork", {"unit": unit.name}, branches=[branch.name], speculative=speculative),
        ]

    def merge(self, winners: list[Branch]) -> list[Line]:
        """For the successors of these winners, unless it would decide other branches too."""
        unit, names = winners[0].unit, [branch.name for branch in winners if _names(branch)]
        if unit is None or not names or any(not b.lost for b in unit.contenders or ()):
            return []
        return [_line("merge", {"unit": unit.name}, winners=names)]

    def _actor_for(self, sent: Attempt | Undo, among: "_Ids") -> Line | None:
        """In whose name an `of` with this line's id means this line."""
        if sent.id is None:
            return None
        if self._id_uses[sent.id] == 1:
            return _names(sent.branch) or {}
        if among.get((sent.branch, sent.id)) is sent and (names := _names(sent.branch)) is not None:
            return names
        by_trunk = among.get((self._graph.trunk, sent.id)) or among[None, sent.id]
        return {} if by_trunk is sent else None

    def _can_be_retried(self, undo: Undo) -> bool:
        return undo.key is not None and self._undo_targets[undo.key] == 1 and not undo.manual

    def _unused(self, key: str) -> str:
        while key in self._keys:
            key += "+"
        return key

    @cached_property
    def _keys(self) -> set[str | None]:
        return {a.key for a in self._graph.attempts} | {undo.key for undo in self._graph.undos}

    @cached_property
    def _scoped(self) -> set[tuple[str, str | None]]:
        intents = (intent for intent in self._graph.intents if isinstance(intent.scope, str))
        return {(call.declaration.name, call.label) for i in intents for call in i.calls[:1]}

    @cached_property
    def _undo_targets(self) -> Counter[str | None]:
        """For how many applications each undo key was used."""
        return Counter(
            key for key, _ in {(u.key, u.attempt.application) for u in self._graph.undos}
        )

    @cached_property
    def _id_uses(self) -> Counter[str | None]:
        return Counter(map(attrgetter("id"), self._graph.sent))

    @cached_property
    def _reusers(self) -> list[Attempt | Undo]:
        """The lines that share their id with another. Most journals have none."""
        reused = {name for name, uses in self._id_uses.items() if uses > 1 and name is not None}
        return [sent for sent in self._graph.sent if sent.id in reused] if reused else []

    @cached_property
    def _attempt_ids(self) -> "_Ids":
        return _latest_by_id([sent for sent in self._reusers if isinstance(sent, Attempt)])

    @cached_property
    def _every_id(self) -> "_Ids":
        return _latest_by_id(self._reusers)


_Ids = dict[tuple[Branch | None, str | None], Attempt | Undo]  # under None, anybody's


def _latest_by_id(lines: list[Attempt | Undo]) -> _Ids:
    lines.sort(key=lambda sent: sent.position)
    latest: _Ids = {(None, sent.id): sent for sent in lines}
    latest.update(((sent.branch, sent.id), sent) for sent in lines)
    return latest


def _stem(call: Call) -> str:
    scope = call.intent.scope
    parts = [*(scope if isinstance(scope, tuple) else [scope]), call.label or call.declaration.name]
    return ":".join(filter(None, parts))


def _mark(call: Call) -> str:
    """The same in every plan of this journal, and unlike that of another run with like names."""
    sent = (call.id, call.key) if isinstance(call, Attempt) else ()
    ts = call.ts
    if isinstance(ts, datetime) and ts.tzinfo:  # the graph keeps the zone only of its last lines
        ts = ts.astimezone(UTC) if MINYEAR < ts.year < MAXYEAR else seconds(ts)
    shown = masked((call.position, str(ts), *sent))  # or a secret could be guessed from it
    return hashlib.sha256(repr(shown).encode()).hexdigest()[:8]


def _names(branch: Branch) -> Line | None:
    """The fields that mean this branch, unless a replay has taken its name."""
    if branch.unit is None:
        return {}
    if branch.unit.branches[branch.name] is not branch:
        return None
    return {"unit": branch.unit.name, "branch": branch.name}


def _line(kind: str, actor: Line, **fields: object) -> Line:
    return {"type": kind, **actor, **{k: v for k, v in fields.items() if v is not None}}
