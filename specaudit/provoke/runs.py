"""One run as `provoke` sees it: requests, tool calls and nodes in one shape, and how it ended."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from functools import cached_property
from typing import Any, Literal, NamedTuple

from specaudit.adapters.common.templates import UnresolvedError, fill
from specaudit.adapters.common.tools import KEY_NAME, Ending
from specaudit.adapters.common.transcript import Transcript
from specaudit.adapters.record import reading
from specaudit.adapters.record.files import FileUse, file_uses
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import Outcome
from specaudit.provoke.rows import Tables
from specaudit.recorder import facts, meaning, words
from specaudit.recorder.faults import orders
from specaudit.recorder.faults.orders import Injection, Kind, Needed, Orders, Scenario, target_of
from specaudit.recorder.faults.safety import names_program, place_name
from specaudit.recorder.messages import fields_of

Role = Literal["effect", "read", "presumed read", "model", "node", "row"]
Frame = facts.Run | facts.Try | facts.ToolCall | facts.RetryAttempt
_NO_ENTRY = EffectPolicy()
_REPLAY = re.compile(r"(?i)already|duplicate(?!\W+false)")
_ID = re.compile(r"\b[A-Za-z]+[-_]\w*\d\w*|\b[0-9a-f-]{8,}\b")


class Exit(NamedTuple):
    """How a run of the program ended."""

    failure: str | None = None  # such as "exited with status 1"
    output: str = ""
    is_cut_short: bool = False  # by the limit on its time
    steps: Mapping[str, int] = {}  # under pytest, the line of the test that led to each call

    @classmethod
    def at_limit(cls, seconds: float) -> "Exit":
        return cls(f"was stopped after {seconds:g} s", is_cut_short=True)


@dataclass(eq=False)
class Call:
    """One attempt at a request or a tool, one try of a LangGraph node, or one row of a table."""

    id: str
    position: int
    ts: float
    target: str  # its name in a fault and in the policy
    effect: str  # the same for all calls that the policy ties together with `same_as`
    at: str | None
    role: Role = "effect"
    actor: str = "main"
    stack: str | None = None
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
    is_timed: bool = False  # a timer was running beside it
    rerun: Kind | None = None  # for a node that had an effect, the fault that runs it again

    @property
    def name(self) -> str:
        """Its effect's name in a finding."""
        return self.entry.same_as or self.target

    @property
    def path(self) -> str | None:
        return self.exchange.request.path if self.exchange else None

    @property
    def method(self) -> str | None:
        return self.exchange.request.method if self.exchange else None

    @property
    def steady_fields(self) -> dict[str, str]:
        """Its fields without the UUIDs and times, which are new in each attempt."""
        return {name: value for name, value in self.fields.items() if value[:1] != "@"}

    def after_a_restart(self) -> "Call":
        """A server that died with the program may give out its ids again, as a mock may."""
        return replace(self, is_fake=self.is_fake or self.dies_with_run)

    def is_prose(self, name: str) -> bool:
        return self.fields[name][:1] == "~"

    @property
    def is_answered(self) -> bool:
        reply = self.exchange.reply if self.exchange else None
        return self.outcome != "unknown" and not (reply and reply.unsent)

    @property
    def is_unheard(self) -> bool:
        """Whether a fault kept the reply from the program, for good or for a while."""
        return self.struck_by is not None and not self.struck_by.is_refusal


@dataclass(eq=False)
class Run:
    """One run of the program. After a crash it includes the start that followed."""

    scenario: Scenario  # as it fired, which may be fewer times than was planned
    exit: Exit
    record: str
    has_fired: bool
    has_forks: bool
    has_processes: bool
    calls: list[Call]  # with only those nodes that the policy calls effects
    nodes: list[Call]
    rows: list[Call]
    files: list[FileUse[str]]
    needs: list[Needed]
    problems: list[str]  # with its record

    @property
    def gave_up(self) -> bool:
        return self.exit.failure is not None

    @property
    def first_fault(self) -> Kind | None:
        return self.scenario[0].kind if self.scenario else None

    @cached_property
    def effects(self) -> list[Call]:
        return [call for call in self.calls if call.role == "effect"]

    @cached_property
    def struck(self) -> list[Call]:
        return [call for call in self.calls if call.struck_by is not None]

    def after(self, earlier: Call) -> list[Call]:
        return [call for call in self.calls if call.position > earlier.position]

    def asks_a_model_between(self, one: Call, other: Call) -> bool:
        return any(one.position < call.position < other.position for call in self._model_calls)

    @cached_property
    def _model_calls(self) -> list[Call]:
        return [call for call in self.calls if call.role == "model"]


class RunReader:
    """Reads the runs of one program."""

    def __init__(self, policy: Policy) -> None:
        self._policy = policy
        self._wrappers: set[str] = (
            set()
        )  # tools and nodes whose effects are the calls that they make
        self._tables = Tables()

    def read(self, record: str, given: Orders, exit: Exit) -> Run:
        transcript = Transcript("record", record, self._policy)
        found = [fact for _, fact in reading.facts(record, transcript)]
        index = _Index(found, given, transcript)
        self._wrappers |= index.wrappers
        calls = [call for call in index.calls.values() if call.role != "node"]
        calls = [call for call in calls if call.exchange or call.target not in self._wrappers]
        fired = Counter(note.index for note in given.read_notes(orders.Fired))
        gaps = [f"the recorder missed {f.what}" for f in found if isinstance(f, facts.Gap)]
        accesses = [fact for fact in found if isinstance(fact, facts.FileAccess)]
        files = file_uses(accesses, index.actor_of)
        changed = {use.path for use in files}  # which leaves out logs and caches
        rows = self._tables.new_rows(accesses)
        return Run(
            scenario=tuple(each.at_most(fired[n]) for n, each in enumerate(given.scenario)),
            exit=exit,
            record=record,
            has_fired=len(fired) == len(given.scenario),
            has_forks=any(isinstance(fact, facts.ForkBlock) for fact in found),
            has_processes=sum(each.kind == "process" for each in index.actors.values()) > 1,
            calls=calls,
            nodes=index.nodes(calls),
            rows=index.rows([(fact, row) for fact, row in rows if fact.path in changed]),
            files=files,
            needs=given.needs() + _unrecorded_children(found, given),
            problems=[each.message for each in transcript.problems] + gaps,
        )


class _Index:
    """Joins the facts of one record, and makes a `Call` of each request, tool call and try."""

    def __init__(self, found: list[facts.Fact], given: Orders, transcript: Transcript) -> None:
        self._transcript = transcript
        self._own_servers = {note.place for note in given.read_notes(orders.Owned)}
        self._shared = [e.same_as for e in transcript.policy.effects.values() if e.same_as]
        self._read_only = {t for f in found if isinstance(f, facts.Receipt) for t in f.read_only}
        self._exchanges = meaning.exchanges(found)
        self._ends = {f.of: f for f in found if isinstance(f, facts.End)}
        self._facts = {f.id: f for f in found if isinstance(f, Frame | facts.Request)}
        self.actors = {f.id: f for f in found if isinstance(f, facts.Actor)}
        self.wrappers: set[str] = set()
        self.calls: dict[str, Call] = {}
        for position, fact in enumerate(found):
            if isinstance(fact, facts.Request | facts.ToolCall | facts.Try):
                self.calls[fact.id] = self._call(fact, position)
        for note in given.read_notes(orders.AboutCall):
            if note.call in self.calls:  # a crash can come between a note and its fact
                _mark(self.calls[note.call], note, given.scenario)
        has_crashed = False
        for id, call in self.calls.items():
            if has_crashed:
                self.calls[id] = call.after_a_restart()
            has_crashed |= call.struck_by is not None and call.struck_by.kind == "crash"

    def actor_of(self, act: facts.Act) -> str:
        return self.actors[act.actor].name if act.actor in self.actors else "main"

    def nodes(self, calls: list[Call]) -> list[Call]:
        """Every try of a node. One with an effect among these calls says how to run it again."""
        with_effect = {f.id for c in calls if c.role == "effect" for f in self._outwards(c.id)}
        tries = [fact for fact in self._facts.values() if isinstance(fact, facts.Try)]
        for each in tries:
            end = self._ends.get(each.id) if each.id in with_effect else None
            if end and end.how == "returned" and each.retries:
                self.calls[each.id].rerun = "retry"
            elif end and end.how == "interrupted":
                self.calls[each.id].rerun = "resume"
        return [self.calls[each.id] for each in tries]

    def rows(self, appended: list[tuple[facts.FileAccess, str]]) -> list[Call]:
        rows = []
        for number, (fact, text) in enumerate(appended):
            name = f"append {os.path.basename(fact.path)}"
            row = Call(f"row {number}", number, fact.ts or 0, name, name, fact.at, "row")
            # Rows that differ only in their ids are taken to come from one place in the program.
            row.content, row.stack = text, _ID.sub("*", text)
            tool = self._transcript.tool(name)
            if tool.matters and not tool.entry.repeatable:
                rows.append(row)
        return rows

    def _outwards(self, id: str | None) -> Iterator[Frame | facts.Request]:
        """The fact with this id, and then each frame around it."""
        while fact := self._facts.get(id or ""):
            yield fact
            id = fact.run if isinstance(fact, facts.Try) else fact.frame

    def _call(self, fact: facts.Request | facts.ToolCall | facts.Try, position: int) -> Call:
        target = target_of(fact)
        call = Call(fact.id, position, fact.ts or 0, target, target, fact.at)
        if isinstance(fact, facts.Try):
            self._describe_node(call, fact)
            return call
        around = list(self._outwards(fact.frame))
        call.actor, call.stack = self.actor_of(fact), fact.stack
        if isinstance(fact, facts.Request):
            call.tool = next((each for each in around if isinstance(each, facts.ToolCall)), None)
            self._describe_request(call, self._exchanges[fact.id])
        else:
            call.tool, call.at = fact, fact.called_at or fact.at
            self._describe_tool_call(call, fact)
        for outer in (self.calls[each.id] for each in around if each.id in self.calls):
            # A read does not show all that a tool does, if the policy calls that an effect.
            if call.role == "effect" or outer.entry.effect_class is None:
                self.wrappers.add(outer.target)
        return call

    def _describe_node(self, call: Call, fact: facts.Try) -> None:
        node = self._transcript.tool(fact.node)
        call.role = "effect" if node.entry.node and node.matters else "node"
        call.effect = node.effect if node.effect in self._shared else call.target
        call.entry, call.outcome = node.entry, node.outcome(self._ending(fact.id))
        # Each try of one task starts from the same state, and so makes the same key.
        call.stack, call.content, call.key = fact.node, fact.task, node.entry.key and fact.task

    def _describe_request(self, call: Call, exchange: meaning.Exchange) -> None:
        request, policy = exchange.request, self._transcript.policy
        entry = meaning.entry_of(request, policy)
        if meaning.is_read(request, policy, self._read_only):
            call.role = "model" if meaning.kind_of(request) == "model" else "read"
        elif entry is None and call.tool and self._transcript.tool(call.tool.tool).is_pure:
            call.role = "read"
        elif entry is None and request.key is None and words.is_reading_route(call.target):
            call.role = "presumed read"
        call.entry = entry or _NO_ENTRY
        shared = (name for name in self._shared if fnmatchcase(call.target, name))
        call.effect = call.entry.same_as or next(shared, call.target)
        call.exchange, call.outcome = exchange, exchange.outcome
        call.content, call.key = request.masked, request.key
        call.fields = request.fields or {"body": request.masked or ""}
        if said := exchange.receipt:
            call.receipt, call.answer, call.is_replay = said.receipt, said.answer, said.replayed
        call.is_fake = request.mocked and request.protocol != "aws"  # moto keeps real state
        server = place_name(request.host, request.port)
        call.dies_with_run = request.mocked or server in self._own_servers

    def _describe_tool_call(self, call: Call, fact: facts.ToolCall) -> None:
        tool, ending = self._transcript.tool(fact.tool), self._ending(fact.id)
        if tool.entry == _NO_ENTRY:
            call.role = "presumed read" if words.is_reading_tool(fact.tool) else "effect"
        elif not tool.matters:
            call.role = "read"
        call.entry, call.effect, call.outcome = tool.entry, tool.effect, tool.outcome(ending)
        call.fields = fields_of(tool.essence(fact.args))
        identity = tool.entry.identity or call.fields
        call.content = frozenset(each for each in call.steady_fields.items() if each[0] in identity)
        result = ending and ending.result
        known = {"args": fact.args, "result": result}
        key = next((value for name, value in fact.args.items() if KEY_NAME.search(name)), None)
        call.key = _filled(tool.entry.key, known) or (str(key) if key else None)
        call.receipt = _filled(tool.entry.receipt, known) or _new_id(result, fact.args)
        call.is_replay = _REPLAY.search(str(result)) is not None
        call.is_fake = call.dies_with_run = True

    def _ending(self, id: str) -> Ending | None:
        end = self._ends.get(id)
        return Ending(end.how, end.result, end.errors, end.unsent) if end else None


def _mark(call: Call, note: orders.AboutCall, scenario: Scenario) -> None:
    if isinstance(note, orders.Fired):
        call.struck_by = scenario[note.index]
        if call.struck_by.is_refusal:
            call.outcome = "failed"
        elif call.struck_by.kind == "retry":  # the node failed only once its work was done
            call.outcome = "ok"
    call.is_cancelled |= isinstance(note, orders.Cancelled)
    call.is_timed |= isinstance(note, orders.Timed)


def _unrecorded_children(found: list[facts.Fact], given: Orders) -> list[Needed]:
    """A Python that is isolated, or lacks specaudit, is as closed to us as any other program."""
    recorded = {fact.child for fact in found if isinstance(fact, facts.Opened)}
    return [
        Needed(child.program, "program", child.at)
        for child in found
        if isinstance(child, facts.Child) and child.python and child.id not in recorded
        if not names_program(given.disposable, child.program)
    ]


def _filled(template: str | None, known: Mapping[str, Any]) -> str | None:
    with suppress(UnresolvedError):
        return template and str(fill(template, known))
    return None


def _new_id(result: object, args: object) -> str | None:
    """The first thing in a tool's result that looks like an id, and that it was not given."""
    given = str(args)
    return next((id for id in _ID.findall(str(result)) if id not in given), None)
