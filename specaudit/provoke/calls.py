"""One run as `provoke` sees it: requests, tool calls and nodes in one shape, and how it ended."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from specaudit.adapters.common.templates import UnresolvedError, fill
from specaudit.adapters.common.tools import KEY_NAME, Ending
from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.record import reading
from specaudit.adapters.record.files import FileUse, file_uses
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import Outcome
from specaudit.provoke import words
from specaudit.recorder import facts, meaning
from specaudit.recorder.faults import orders
from specaudit.recorder.faults.orders import Injection, Needed, Orders, Scenario, target_of
from specaudit.recorder.faults.safety import names_program, place_name
from specaudit.recorder.messages import fields_of

Role = Literal["effect", "read", "presumed read", "model"]
_NO_ENTRY = EffectPolicy()
_REPLAY = re.compile(r"(?i)already|duplicate(?!\W+false)")
_ID = re.compile(r"\b[A-Za-z]+[-_]\w*\d\w*|\b[0-9a-f-]{8,}\b")


class Exit(NamedTuple):
    """How a run of the program ended."""

    failure: str | None = None  # such as "exited with status 1"
    output: str = ""
    is_cut_short: bool = False  # by the limit on its time
    steps: Mapping[str, int] = {}  # under pytest, the line of the test that led to each call


@dataclass(eq=False, kw_only=True)
class Call:
    """One attempt at a request or a tool, or one try of a node."""

    id: str
    position: int
    ts: float
    target: str
    role: Role
    actor: str
    at: str | None
    stack: str | None = None
    frame: str | None = None
    entry: EffectPolicy = _NO_ENTRY
    content: object = None  # equal for calls that ask for the same, but for UUIDs and times
    fields: Mapping[str, str] = field(default_factory=dict)  # as on `facts.Request`
    key: str | None = None
    receipt: str | None = None
    answer: str | None = None  # a digest of what its reply says beyond an acknowledgement
    outcome: Outcome = "ok"
    exchange: meaning.Exchange | None = None  # a request's
    tool: facts.ToolCall | None = None  # the call of a tool that it is, or was made in
    is_replay: bool = False  # its answer says that it was a repeat
    is_fake: bool = False  # a mock or a tool answered, and may give every call the same id
    dies_with_run: bool = False  # what answered it forgets its keys in a crash
    struck_by: Injection | None = None
    is_cancelled: bool = False

    @property
    def effect(self) -> str:
        return self.entry.same_as or self.target

    @property
    def path(self) -> str | None:
        return self.exchange.request.path if self.exchange else None

    @property
    def method(self) -> str | None:
        return self.exchange.request.method if self.exchange else None

    @property
    def is_unsent(self) -> bool:
        return bool(self.exchange and self.exchange.reply and self.exchange.reply.unsent)

    @property
    def is_unheard(self) -> bool:
        """Whether a fault kept the reply from the program, for good or for a while."""
        return self.struck_by is not None and self.struck_by.kind != "503"


@dataclass(eq=False, kw_only=True)
class Node(Call):
    """A try of a LangGraph node."""

    can_retry: bool = False
    was_interrupted: bool = False
    has_effect: bool = False


@dataclass(eq=False)
class Run:
    """One run of the program. After a crash it includes the start that followed."""

    scenario: Scenario  # as it fired, which may be fewer times than was planned
    exit: Exit
    record: str
    has_fired: bool
    has_forks: bool
    has_processes: bool
    calls: list[Call]
    nodes: list[Node]
    files: list[FileUse[str]]
    needs: list[Needed]
    problems: list[str]  # with its record

    @property
    def gave_up(self) -> bool:
        return self.exit.failure is not None

    @property
    def effects(self) -> list[Call]:
        return [call for call in self.calls if call.role == "effect"]

    @property
    def seconds(self) -> float:
        return self.calls[-1].ts - self.calls[0].ts if self.calls else 0


class RunReader:
    """Reads the runs of one program."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._wrappers: set[str] = set()  # tools whose effects are the calls that they make

    def read(self, record: str, given: Orders, exit: Exit) -> Run:
        transcript = Transcript("record", record, self._policy)
        found = [fact for _, fact in reading.facts(record, transcript)]
        notes = given.read_notes()
        own = {note.place for note in notes if isinstance(note, orders.Owned)}
        index = _Index(found, transcript, self._policy, own)
        self._wrappers |= index.wrappers
        calls = [c for c in index.calls.values() if c.exchange or c.target not in self._wrappers]
        for call in calls:
            for frame in index.frames_around(call.frame if call.role == "effect" else None):
                if frame.id in index.nodes:
                    index.nodes[frame.id].has_effect = True
        times = [0] * len(given.scenario)
        for note in notes:
            if isinstance(note, orders.Fired):
                times[note.index] += 1
                index.mark(note.call, given.scenario[note.index])
            elif isinstance(note, orders.Cancelled) and note.call in index.calls:
                index.calls[note.call].is_cancelled = True
        gaps = [f"the recorder missed {f.what}" for f in found if isinstance(f, facts.Gap)]
        # The injector writes its notes from inside the program, and they are not the program's.
        ours = (given.notes, os.path.realpath(given.notes))
        accesses = [f for f in found if isinstance(f, facts.FileAccess) and f.path not in ours]
        return Run(
            scenario=tuple(i.at_most(n) for i, n in zip(given.scenario, times, strict=True)),
            exit=exit,
            record=record,
            has_fired=all(times),
            has_forks=any(isinstance(fact, facts.ForkBlock) for fact in found),
            has_processes=sum(isinstance(f, facts.Actor) and f.kind == "process" for f in found)
            > 1,
            calls=calls,
            nodes=list(index.nodes.values()),
            files=file_uses(accesses, index.actor_of),
            needs=given.needs() + _unrecorded_children(found, given),
            problems=[each.message for each in transcript.problems] + gaps,
        )


class _Index:
    """The facts of one record, joined up."""

    def __init__(
        self, found: list[facts.Fact], transcript: Transcript, policy: Policy, own: set[str]
    ) -> None:
        self._transcript, self._policy, self._own = transcript, policy, own
        self._actors = {f.id: f.name for f in found if isinstance(f, facts.Actor)}
        self._ends = {f.of: f for f in found if isinstance(f, facts.End)}
        self._read_only = {t for f in found if isinstance(f, facts.Receipt) for t in f.read_only}
        self._frames: dict[str, facts.Run | facts.Try | facts.ToolCall | facts.RetryAttempt] = {}
        self.calls: dict[str, Call] = {}
        self.nodes: dict[str, Node] = {}
        self.wrappers: set[str] = set()
        exchanges = meaning.exchanges(found)
        for position, fact in enumerate(found):
            if isinstance(fact, facts.Run | facts.Try | facts.ToolCall | facts.RetryAttempt):
                self._frames[fact.id] = fact
            if isinstance(fact, facts.Request):
                self.calls[fact.id] = self._request(exchanges[fact.id], position)
            elif isinstance(fact, facts.ToolCall):
                self.calls[fact.id] = self._tool_call(fact, position)
            elif isinstance(fact, facts.Try):
                self._add_node(fact, position)

    def actor_of(self, act: facts.Act) -> str:
        return self._actors.get(act.actor or "", "main")

    def frames_around(self, id: str | None) -> list[Any]:
        around = []
        while (frame := self._frames.get(id or "")) is not None:
            around.append(frame)
            id = frame.run if isinstance(frame, facts.Try) else frame.frame
        return around

    def mark(self, id: str, injection: Injection) -> None:
        for table in (self.calls, self.nodes):
            if id in table:
                table[id].struck_by = injection
                if injection.kind == "503":
                    table[id].outcome = "failed"

    def _common(self, fact: facts.Request | facts.ToolCall, position: int) -> dict[str, Any]:
        tools = [f for f in self.frames_around(fact.frame) if isinstance(f, facts.ToolCall)]
        self.wrappers.update(each.tool for each in tools)
        return {
            "id": fact.id,
            "position": position,
            "ts": fact.ts or 0,
            "target": target_of(fact),
            "actor": self.actor_of(fact),
            "at": getattr(fact, "called_at", None) or fact.at,
            "stack": fact.stack,
            "frame": fact.frame,
            "tool": fact if isinstance(fact, facts.ToolCall) else next(iter(tools), None),
        }

    def _request(self, exchange: meaning.Exchange, position: int) -> Call:
        request = exchange.request
        common = self._common(request, position)
        entry = meaning.entry_of(request, self._policy)
        is_in_pure_tool = common["tool"] and self._transcript.tool(common["tool"].tool).is_pure
        role: Role = "effect"
        if meaning.is_read(request, self._policy, self._read_only):
            role = "model" if meaning.kind_of(request) == "model" else "read"
        elif entry is None and is_in_pure_tool:
            role = "read"
        elif entry is None and request.key is None and words.is_reading_route(common["target"]):
            role = "presumed read"
        return Call(
            **common,
            role=role,
            entry=entry or _NO_ENTRY,
            content=request.masked,
            fields=request.fields or {"body": request.masked or ""},
            key=request.key,
            receipt=exchange.receipt.receipt if exchange.receipt else None,
            answer=exchange.receipt.answer if exchange.receipt else None,
            outcome=exchange.outcome,
            is_replay=exchange.receipt is not None and exchange.receipt.replayed,
            exchange=exchange,
            is_fake=request.mocked and request.protocol != "aws",  # moto keeps real state
            dies_with_run=request.mocked or place_name(request.host, request.port) in self._own,
        )

    def _tool_call(self, call: facts.ToolCall, position: int) -> Call:
        tool, end = self._transcript.tool(call.tool), self._ends.get(call.id)
        role: Role = "effect" if tool.matters else "read"
        if tool.entry == _NO_ENTRY:
            role = "presumed read" if words.is_reading_tool(call.tool) else "effect"
        known = {"args": call.args, "result": end and end.result}
        key = next((value for name, value in call.args.items() if KEY_NAME.search(name)), None)
        fields = fields_of(tool.essence(call.args))
        identity = {n: v for n, v in fields.items() if n in (tool.entry.identity or fields)}
        return Call(
            **self._common(call, position),
            role=role,
            entry=tool.entry,
            content=frozenset((n, v) for n, v in identity.items() if v[:1] != "@"),
            fields=fields,
            key=_filled(tool.entry.key, known) or (str(key) if key else None),
            receipt=_filled(tool.entry.receipt, known) or _new_id(known["result"], call.args),
            outcome=tool.outcome(_ending(end)),
            is_replay=_REPLAY.search(str(known["result"])) is not None,
            is_fake=True,
            dies_with_run=True,
        )

    def _add_node(self, fact: facts.Try, position: int) -> None:
        end = self._ends.get(fact.id)
        node = self.nodes[fact.id] = Node(
            id=fact.id,
            position=position,
            ts=fact.ts or 0,
            target=target_of(fact),
            role="effect",
            actor="main",
            at=fact.at,
            frame=fact.id,
            can_retry=fact.retries and end is not None and end.how == "returned",
            was_interrupted=end is not None and end.how == "interrupted",
        )
        tool = self._transcript.tool(fact.node)
        if tool.entry.node and tool.matters:
            outcome = tool.outcome(_ending(end))
            self.calls[fact.id] = replace(node, entry=tool.entry, outcome=outcome, stack=fact.node)


def _unrecorded_children(found: list[facts.Fact], given: Orders) -> list[Needed]:
    """A Python that is isolated, or lacks specaudit, is as closed to us as any other program."""
    recorded = {fact.child for fact in found if isinstance(fact, facts.Opened)}
    return [
        Needed(child.program, "program", child.at)
        for child in found
        if isinstance(child, facts.Child) and child.python and child.id not in recorded
        if not names_program(given.disposable, child.program)
    ]


def _ending(end: facts.End | None) -> Ending | None:
    return Ending(end.how, end.result, end.errors, end.unsent) if end else None


def _filled(template: str | None, known: Mapping[str, Any]) -> str | None:
    with suppress(UnresolvedError):
        return template and str(fill(template, known))
    return None


def _new_id(result: object, args: object) -> str | None:
    """The first thing in a tool's result that looks like an id, and that it was not given."""
    given = str(args)
    return next((id for id in _ID.findall(str(result)) if id not in given), None)
