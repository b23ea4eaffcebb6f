"""Requests as calls, and what they show about the tools that sent them.

A request with no class in the policy is given the class under which it is a finding only if it was
speculated or repeated. One that a classed tool sent is no call of its own: it settles that call's
outcome, key and receipt.
"""

from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from functools import lru_cache
from typing import Any

from specaudit.adapters.common.repeats import judge
from specaudit.adapters.common.tools import Ending, Tool
from specaudit.adapters.common.transcript import Branch, Call, Cause, Place, Return, Transcript
from specaudit.adapters.record.model import Frame, lineage
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass
from specaudit.recorder import meaning
from specaudit.recorder.facts import Receipt, Request
from specaudit.recorder.meaning import Exchange
from specaudit.text import series

_NO_ENTRY = EffectPolicy()
_RETURNED = Ending("returned")
_STATE_TOOLS = {"write_file", "edit_file", "delete_file", "delete", "write_todos"}  # deepagents'


class Wire:
    """Every request of one history."""

    def __init__(self, transcript: Transcript) -> None:
        self._read_only: set[str] = set()
        self._transcript = transcript
        self._policy = transcript.policy
        # The rules apply a table that matches every name to reads too, so then they are left out.
        self._shows_reads = self._policy.effect("") is None
        entries = self._policy.effects.values()
        self._aliased = {entry.same_as for entry in entries if entry.same_as}
        self._compensators = {entry.compensator for entry in entries if entry.compensator}
        # A request that such a name matches takes the name, so that a glob can be referred to.
        self._named = sorted(self._aliased | self._compensators)
        self._tools: dict[object, Tool] = {}
        self._assumed: set[str] = set()  # the requests that the policy gives no class
        self._assumed_tools: dict[str, Tool] = {}  # the same for tools
        self._numbers: defaultdict[str, dict[object, str]] = defaultdict(dict)
        self._writes: list[tuple[Frame, Call, Exchange]] = []
        self._sent_by: defaultdict[Frame, list[Call]] = defaultdict(list)  # for tools and nodes
        self._owners: dict[Call, Frame] = {}  # requests that their tool's call stands for
        self._readers: set[str] = set()  # the tools that sent reads
        # Shared by a tool's call and its repeats: their latest applied request of each name.
        self._applied: dict[Call | None, dict[str, Call]] = {}

    def request(self, frame: Frame, exchange: Exchange, place: Place, actor: Branch) -> Call:
        """The call for a request. It is added to the transcript unless a tool stands for it."""
        request, owner = exchange.request, _owner(frame)
        frame.client = request.client
        sender = owner.call.tool if owner and owner.call else None
        sort = request.effect, request.operation, meaning.kind_of(request), sender
        tool = self._tools.get(sort) or self._tools.setdefault(sort, self._tool(request, sender))
        if tool.is_pure:
            call = Call(place, actor, tool, {}, {"request": request.id}, "")
            if sender:
                self._readers.add(sender.name)
        else:
            call = self._write(request, tool, place, actor)
            call.receipt = exchange.receipt.receipt if exchange.receipt else None
            self._writes.append((frame, call, exchange))
        call.ending, call.outcome = _ending(exchange), exchange.outcome
        if call.outcome == "unknown" and call.ending:  # the policy may know it for a refusal
            judges = [tool, sender] if sender else [tool]
            if any(one.outcome(call.ending) == "failed" for one in judges):
                call.outcome = "failed"
        frame.is_unanswered = call.outcome == "unknown"
        if owner and sender and tool.matters and not sender.is_pure:
            self._sent_by[owner].append(call)
            owner.client = request.client
            if _is_declared(sender):
                self._owners[call] = owner
        if call not in self._owners and (self._shows_reads or not tool.is_pure):
            self._transcript.acts.append(call)
        return call

    def note_receipt(self, receipt: Receipt) -> None:
        """Learn which tools an MCP server lists as read-only."""
        if not self._read_only.issuperset(receipt.read_only):
            self._read_only.update(receipt.read_only)
            self._tools.clear()

    def _tool(self, request: Request, sender: Tool | None) -> Tool:
        """A request's name and class: the policy's, or else those that it is assumed to have."""
        name, policy = meaning.effect_of(request), self._policy
        if meaning.is_read(request, policy, self._read_only):
            return _pure(name)
        if sender and sender.is_pure and request.method == "POST" and not request.operation:
            self._transcript.add_blind_spot(
                f"{sender.name} sent {name}, which is taken for a read because the tool is pure"
            )
            return _pure(name)
        if policy.effect(name) is None and policy.effect(request.effect) is not None:
            name = request.effect
        name = next((other for other in self._named if fnmatchcase(name, other)), name)
        tool = self._transcript.tool(name)
        if tool.entry.effect_class is not None or not tool.is_effect:
            return tool
        self._assumed.add(name)
        if meaning.is_idempotent(request):
            return self._transcript.assume(name, effect_class=EffectClass.IDEMPOTENT, keyless=True)
        return self._transcript.assume(name, effect_class=EffectClass.IRREVERSIBLE)

    def _write(self, request: Request, tool: Tool, place: Place, actor: Branch) -> Call:
        """The call for a request that may change something."""
        args: dict[str, Any] = dict(request.fields) or {"(all)": request.masked or request.size}
        if request.path_ids:
            args["(path)"] = request.path
        ids = {"request": request.id}
        if tool.entry.identity is not None or tool.entry.ignore_args:
            call = self._transcript.call(place, actor, tool.name, args, ids)
        else:
            # A digest differs from one machine to the next, so requests are named by number.
            numbers = self._numbers[tool.effect]
            content = request.port, request.url, request.body, request.size
            if tool.effect in self._aliased:
                content = None, None, request.body, request.size
            identity = numbers.get(content) or f"request {len(numbers) + 1}"
            numbers[content] = identity
            call = Call(place, actor, tool, args, ids, identity)
        call.key = request.key
        return call

    def is_shown(self, request: Call) -> bool:
        """Whether the end of this request matters to the journal."""
        return request not in self._owners and (
            not request.tool.is_pure or request.tool.entry.reads is not None
        )

    def tool_ended(self, frame: Frame, call: Call) -> None:
        """Overrule a tool's result if none of its requests succeeded, or its last is in doubt."""
        outcomes = [request.outcome for request in self._sent_by.get(frame, ())]
        if outcomes and (outcomes[-1] == "unknown" or "ok" not in outcomes):
            call.outcome = outcomes[-1]
            frame.is_unanswered = call.outcome == "unknown"

    def excuse_tools(self, tools: list[Frame], out_of_sight: set[Frame], hosts: set[Frame]) -> None:
        """Stop counting tools as effects where the record shows all that they did.

        `hosts` are the calls that ran a graph, as a tool for a sub-agent does.
        """
        senders = {frame.call.tool.name for frame in self._sent_by if frame.call}
        opaque = {frame.call.tool.name for frame in out_of_sight if frame.call}
        explained = senders | self._readers
        explained.update(
            frame.call.tool.name
            for frame in tools
            if frame.call and (frame in hosts or (frame.end and frame.end.handoff))
        )
        explained -= opaque
        for frame in tools:
            if (call := frame.call) is None:
                continue
            name, is_declared = call.tool.name, _is_declared(call.tool)
            is_quiet = frame not in self._sent_by and frame not in out_of_sight
            if (name in explained and not is_declared) or (is_quiet and _writes_only_state(frame)):
                call.tool = _no_effect(name)
            elif name in senders and is_quiet and not frame.succeeded:
                call.outcome = "failed"

    def class_tools(self, tools: list[Frame], *, every_one: bool) -> None:
        """Make a tool with no class, like a request, a finding only if speculated or repeated.

        Where a record cannot show requests, a graph's tool stays an `unregistered-effect`.
        """
        senders = {frame.call.tool.name for frame in self._sent_by if frame.call}
        assumed = self._assumed_tools
        for frame in tools:
            call = frame.call
            if call is None or not call.tool.matters or call.tool.entry.effect_class is not None:
                continue
            name = call.tool.name
            if every_one or name in senders or frame.task is None:
                if name not in assumed:
                    assumed[name] = self._transcript.assume(
                        name, effect_class=EffectClass.IRREVERSIBLE
                    )
                call.tool = assumed[name]
        if assumed:
            names = series(sorted(assumed), most=20)
            self._transcript.add_blind_spot(f"the class of {names}, taken to be irreversible")

    def finish(self, tools: list[Frame], out_of_sight: set[Frame]) -> None:
        """Now that repeats are judged: settle the tools' calls, and give requests their classes."""
        self._doubt_receipts()
        self._join_by_key()
        senders = {frame.call.tool.name for frame in self._owners.values() if frame.call}
        keyed = [call for _, call, _ in self._writes if call.key and call not in self._owners]
        for frame in tools:
            if (call := frame.call) and call.tool.name in senders and call.tool.matters:
                self._settle(frame, call, frame in out_of_sight)
                keyed += [call] if call.key else []
        _share_intents(keyed)
        self._class_speculated()
        self._find_undos()

    def draft_policy_lines(self, tools: list[Frame]) -> None:
        """Wherever a call with no class may be a finding, say what would clear it."""
        calls = [call for _, call, _ in self._writes if call.tool.name in self._assumed]
        calls += [f.call for f in tools if f.call and f.call.tool.name in self._assumed_tools]
        for call in calls:
            if call.rerun_by or _applied_before(call) or _may_lose(call.actor):
                why, remedy = call.cause or (call.actor and call.actor.cause) or ("", None)
                draft = f"if it only reads or logs, write {meaning.policy_line(call.tool.name)}"
                call.cause = Cause(why, f"{remedy}; {draft}" if remedy else draft)

    def _doubt_receipts(self) -> None:
        """A mock or a stub may give every request the same id, which shows nothing."""
        first_use: dict[tuple[str, str], Call] = {}
        constant: set[tuple[str, str]] = set()
        joined: dict[tuple[str, str], None] = {}
        for _, call, exchange in self._writes:
            if call.receipt is not None:
                first = first_use.setdefault((call.tool.effect, call.receipt), call)
                if first is call:
                    continue
                if exchange.request.mocked or first.identity != call.identity:
                    constant.add((call.tool.effect, call.receipt))
                elif call.key is None and not call.tool.entry.keyless and _applied_before(call):
                    joined[call.tool.effect, call.receipt] = None
        for effect in dict.fromkeys(one[0] for one in joined if one not in constant):
            self._transcript.add_blind_spot(
                f"{effect} was sent again with no key, and counts once because its reply had the "
                "same id; a stub that always gives one id would hide a duplicate"
            )
        for _, call, _ in self._writes if constant else ():
            if (call.tool.effect, call.receipt) in constant:
                call.receipt = None

    def _join_by_key(self) -> None:
        """Attempts under one key count once, whatever their class, unless their receipts differ."""
        groups: defaultdict[tuple[str, str], list[Call]] = defaultdict(list)
        worlds: dict[str, str] = {}
        for frame, call, exchange in self._writes:
            if call.key is None:
                continue
            world = frame.root.world
            if worlds.setdefault(call.key, world) != world:  # each test has a service of its own
                call.key = f"{call.key} (in {world})"
            if call.outcome != "failed" and self._shown_as(call).tool.entry.key_ttl is None:
                groups[exchange.request.effect, call.key].append(call)
        for (_, key), group in groups.items():
            if len(group) > 1:
                receipt = next((c.receipt for c in group if c.receipt), f"under the key {key}")
                for call in group:
                    receipt = call.receipt = call.receipt or receipt

    def _shown_as(self, request: Call) -> Call:
        """The call that stands for a request in the journal: its own, or its tool's."""
        owner = self._owners.get(request)
        return owner.call if owner and owner.call else request

    def _settle(self, frame: Frame, call: Call, is_out_of_sight: bool) -> None:
        """Give a tool's call the outcome, key and receipt of the requests that it sent."""
        requests = self._sent_by.get(frame, [])
        firsts = []
        for request in requests:
            earlier = _applied_before(request)
            if earlier is not None and self._owners.get(earlier) is frame:
                self._add_attempt(call, request)
            elif request.outcome != "failed":
                firsts.append(request)
        if not firsts and is_out_of_sight:
            call.end(call.ending)
            return
        earlier = _applied_before(call, even_if_failed=True)
        if firsts:
            self._take_from_wire(call, firsts)
        else:  # a repeat that returns with nothing sent has found the work done
            is_done = earlier and frame.succeeded and not requests
            call.outcome = "ok" if is_done else "failed"
        if is_out_of_sight:
            return
        applied = self._applied[call] = self._applied.get(earlier, {})
        if earlier and earlier in self._applied and call.outcome != "failed":
            _compare(call, earlier, firsts, applied)
        kinds = Counter(effect for effect, _ in {(r.tool.effect, r.identity) for r in requests})
        applied.update({r.tool.effect: r for r in firsts if kinds[r.tool.effect] == 1})

    def _take_from_wire(self, call: Call, requests: list[Call]) -> None:
        """`requests` are those of the tool's that may have been applied, without their retries."""
        call.outcome = "ok" if any(r.outcome == "ok" for r in requests) else "unknown"
        names = series(dict.fromkeys(request.tool.name for request in requests))
        call.place = call.place.noting(f", by {names}")
        if len(requests) == 1:
            call.receipt = requests[0].receipt
        if all(request.key for request in requests):
            call.key = requests[0].key
        elif call.tool.entry.key is not None:
            self._transcript.add_blind_spot(
                f"the key of {call.tool.name}: the policy asserts that it is "
                f"{call.tool.entry.key}, and its requests carried no key"
            )

    def _add_attempt(self, call: Call, request: Call) -> None:
        """A request that is sent again inside one call of a tool is another attempt of the tool."""
        attempt = call.again(request.place, call.ending)
        attempt.rerun_by = None
        attempt.outcome, attempt.key = request.outcome, request.key
        attempt.receipt = request.receipt
        if attempt.receipt is None and call.tool.entry.receipt is not None:
            attempt.receipt = f"of line {request.place.line}"  # the tool's result is the call's
        judge(attempt, request.verdict or "unmeant", call, request.cause)
        self._transcript.acts += attempt, Return(attempt.place, attempt)

    def _class_speculated(self) -> None:
        """A speculated request that carries keys is held to the rules for keys."""
        keyed = {
            call.tool.name for _, call, _ in self._writes if call.key and _may_lose(call.actor)
        }
        for name in keyed & self._assumed:
            self._transcript.assume(name, effect_class=EffectClass.IDEMPOTENT)

    def _find_undos(self) -> None:
        """Tie each undo to the call that it names, if that one's class has a compensator."""
        undos, calls = meaning.Undos(), dict[Exchange, Call]()
        pairs = []
        for _, request, exchange in self._writes:
            call = calls[exchange] = self._shown_as(request)
            if call.tool.effect in self._compensators or meaning.is_undo(exchange.request):
                if named := undos.target(exchange.request):
                    pairs.append((call, calls[named]))
            else:
                undos.add(exchange)
        if pairs:
            self._class_undone(pairs)
        for undo, target in pairs:
            compensator = self._transcript.tool(target.tool.name).entry.compensator
            is_assumed = compensator and self._assumed >= {target.tool.name, undo.tool.name}
            if is_assumed or compensator == undo.tool.effect:
                undo.undoes = target
        for _, call, _ in self._writes if self._assumed else ():
            if call.tool.name in self._assumed:
                call.tool = self._transcript.tool(call.tool.name)

    def _class_undone(self, pairs: list[tuple[Call, Call]]) -> None:
        """A request with no class is compensable if a loser's or a surplus one was undone."""
        repeats = {call: _applied_before(call) for _, call, _ in self._writes}
        surplus = {one for pair in repeats.items() if pair[1] for one in pair}
        made = Counter((call.actor, call.call_key) for call in repeats if call.outcome != "failed")
        # Where no branch sent one twice, the undo is safeguard enough, and no key is demanded.
        needs_key = {
            call.tool.name for call in repeats if call.key or made[call.actor, call.call_key] > 1
        }
        for undo, target in pairs:
            if not self._assumed >= {target.tool.name, undo.tool.name}:
                continue
            if target in surplus or _may_lose(target.actor):
                self._transcript.assume(
                    target.tool.name,
                    effect_class=EffectClass.COMPENSABLE,
                    compensator=undo.tool.name,
                    keyless=target.tool.name not in needs_key,
                    once_per=None if target.key else "branch",
                )
                is_keyless = bool(undo.tool.entry.keyless) or not (undo.key or undo in surplus)
                self._transcript.assume(
                    undo.tool.name, effect_class=EffectClass.IDEMPOTENT, keyless=is_keyless
                )


def _compare(call: Call, earlier: Call, requests: list[Call], applied: dict[str, Call]) -> None:
    """Make a tool's repeat a second application only if one of its requests was one."""
    for request in requests:
        twin = _applied_before(request) or applied.get(request.tool.effect)
        if twin is not None and (request.receipt is None or request.receipt != twin.receipt):
            call.key, call.receipt = request.key, request.receipt
            earlier.key, earlier.receipt = twin.key, twin.receipt or earlier.receipt
            return
    call.key = earlier.key
    call.receipt = earlier.receipt = earlier.receipt or f"of line {earlier.place.line}"


def _share_intents(keyed: list[Call]) -> None:
    """Equal calls under one key ask for one thing, even from unrelated threads or requests."""
    firsts: dict[tuple[str, str | None, str], Call] = {}
    for call in keyed:
        first = firsts.setdefault((call.tool.effect, call.key, call.identity), call)
        is_judged = call.verdict == "unmeant"
        if first is not call and not is_judged and not _may_lose(call.actor):
            judge(call, "unmeant", first, Cause("it was sent again under its key"))


def _applied_before(call: Call, *, even_if_failed: bool = False) -> Call | None:
    """The latest call that this one repeats, not on purpose, and that may have been applied."""
    if call.outcome == "failed" and not even_if_failed:
        return None
    while call.earlier is not None and call.verdict != "meant":
        call = call.earlier
        if call.outcome != "failed":
            return call
    return None


def _may_lose(actor: Branch | None) -> bool:
    return any(branch.unit.speculative or branch.lost for branch in lineage(actor))


def _owner(frame: Frame) -> Frame | None:
    """The tool, or node with `node = true`, that sent a request. One with a class comes first."""
    innermost = None
    for outer in frame.in_its_try():
        if outer.call is not None:
            if _is_declared(outer.call.tool) and not outer.call.tool.is_pure:
                return outer
            innermost = innermost or outer
    return innermost


def _is_declared(tool: Tool) -> bool:
    return tool.entry != _NO_ENTRY


def _writes_only_state(frame: Frame) -> bool:
    """Whether a tool only changed the graph's state.

    A write to the state does not rule out other effects, so the tool must be a known one or have
    no class but `reads` or `writes`.
    """
    if frame.call is None or frame.end is None or not frame.end.in_state:
        return False
    return not frame.call.tool.is_effect or frame.call.tool.name in _STATE_TOOLS


def _ending(exchange: Exchange) -> Ending | None:
    if (reply := exchange.reply) is None:
        return None
    if exchange.outcome == "ok":
        return _RETURNED
    if reply.cancelled:
        return Ending("cancelled")
    errors = reply.errors if reply.status is None else (str(reply.status),)
    return Ending("raised", errors=errors, unsent=reply.unsent)


@lru_cache(maxsize=4096)
def _pure(name: str) -> Tool:
    return Tool(name, Policy(effects={name: EffectPolicy(effect_class=EffectClass.PURE)}))


@lru_cache(maxsize=4096)
def _no_effect(name: str) -> Tool:
    tool = Tool(name, Policy())
    tool.is_effect = tool.matters = False
    return tool
