"""Requests as calls, and what they show about the tools that sent them.

A request that a declared tool sent is no call of its own. It settles that call's outcome, key and
receipt.
"""

from collections import Counter, defaultdict
from fnmatch import fnmatchcase
from typing import Any

from specaudit.adapters.common.repeats import judge
from specaudit.adapters.common.tools import Ending, Tool
from specaudit.adapters.common.transcript import Branch, Cause, Place, Return, Transcript
from specaudit.adapters.record import classes
from specaudit.adapters.record.model import Frame, RecordedCall
from specaudit.recorder import meaning
from specaudit.recorder.facts import Receipt, Request
from specaudit.recorder.meaning import Exchange
from specaudit.text import series

_RETURNED = Ending("returned")


class Wire:
    """Every request of one history."""

    def __init__(self, transcript: Transcript) -> None:
        self.writes: list[tuple[RecordedCall, Exchange]] = []  # the requests that are no reads
        self._transcript = transcript
        self._policy = transcript.policy
        # The rules apply a table that matches every name to reads too, so then they are left out.
        self._shows_reads = self._policy.effect("") is None
        entries = self._policy.effects.values()
        self._aliased = {entry.same_as for entry in entries if entry.same_as}
        # A request that such a name matches takes the name, so that a glob can be referred to.
        self._named = sorted(self._aliased | {e.compensator for e in entries if e.compensator})
        self._read_only: set[str] = set()
        self._tools: dict[object, Tool] = {}
        self._numbers: defaultdict[str, dict[object, str]] = defaultdict(dict)

    def request(
        self, exchange: Exchange, place: Place, frame: Frame, actor: Branch
    ) -> RecordedCall:
        """The call for a request. It is added to the transcript unless a tool stands for it."""
        request, sender = exchange.request, _sender(frame) if frame.fact else None
        by = sender.tool if sender else None
        sort = request.effect, request.operation, meaning.kind_of(request), by
        tool = self._tools.get(sort) or self._tools.setdefault(sort, self._tool(request, by))
        call = RecordedCall(
            place=place,
            actor=actor,
            tool=tool,
            args={},
            ids={"request": request.id},
            identity="",
            ending=_ending(exchange),
            outcome=exchange.outcome,
            fact=request,
            frame=frame,
            memory=frame.memory,
            exchange=exchange,
        )
        if call.outcome == "unknown" and any(
            one.outcome(call.ending) == "failed" for one in (tool, by or tool)
        ):
            call.outcome = "failed"  # the policy knows the error for a refusal
        if not tool.is_pure:
            self._add_write(call, exchange)
        if sender and tool.is_pure:
            sender.is_explained = True
        elif sender and tool.matters and not sender.tool.is_pure:
            sender.requests.append(call)
            call.owner = sender if sender.tool.is_declared else None
        if call.owner is None and (self._shows_reads or not tool.is_pure):
            self._transcript.acts.append(call)
        return call

    def receipt(self, receipt: Receipt, _: Place) -> None:
        """Learn which tools an MCP server lists as read-only."""
        if not self._read_only.issuperset(receipt.read_only):
            self._read_only.update(receipt.read_only)
            self._tools.clear()

    def _tool(self, request: Request, sender: Tool | None) -> Tool:
        """A request's name and class: the policy's, or else those that it is assumed to have."""
        name, policy = meaning.effect_of(request), self._policy
        if meaning.is_read(request, policy, self._read_only):
            return classes.pure(name)
        if sender and sender.is_pure and request.method == "POST" and not request.operation:
            self._transcript.add_blind_spot(
                f"{sender.name} sent {name}, which is taken for a read because the tool is pure"
            )
            return classes.pure(name)
        if policy.effect(name) is None and policy.effect(request.effect) is not None:
            name = request.effect
        name = next((other for other in self._named if fnmatchcase(name, other)), name)
        tool = self._transcript.tool(name)
        classes.assume_for_request(tool, request, self._transcript)
        return tool

    def _add_write(self, call: RecordedCall, exchange: Exchange) -> None:
        """Give a request that may change something its args, identity, key and receipt."""
        request, tool = exchange.request, call.tool
        args: dict[str, Any] = dict(request.fields) or {"(all)": request.masked or request.size}
        if request.path_ids:
            args["(path)"] = request.path
        if tool.entry.identity is not None or tool.entry.ignore_args:
            call.identity = self._transcript.identify(call.place, tool, args)
        else:
            # A digest differs from one machine to the next, so requests are named by number.
            numbers = self._numbers[tool.effect]
            route = None if tool.effect in self._aliased else (request.port, request.url)
            content = route, request.body, request.size
            call.identity = numbers.setdefault(content, f"request {len(numbers) + 1}")
        call.args, call.key = args, request.key
        call.receipt = exchange.receipt.receipt if exchange.receipt else None
        self.writes.append((call, exchange))

    def finish(self, tools: list[RecordedCall]) -> None:
        """Now that repeats are judged: weigh keys and receipts, and settle the tools' calls."""
        self._doubt_receipts()
        self._join_by_key()
        senders = {call.owner.tool for call, _ in self.writes if call.owner}
        tools = [call for call in tools if call.tool in senders and call.tool.matters]
        # Shared by a tool's call and its repeats: their latest applied request of each name.
        applied: dict[RecordedCall | None, dict[str, RecordedCall]] = {}
        for call in tools:
            self._settle(call, applied)
        _share_intents([call for call, _ in self.writes if call.owner is None] + tools)

    def _doubt_receipts(self) -> None:
        """A mock or a stub may give every request the same id, which shows nothing."""
        sharers: defaultdict[tuple[str, str], list[RecordedCall]] = defaultdict(list)
        for call, _ in self.writes:
            if call.receipt is not None:
                sharers[call.tool.effect, call.receipt].append(call)
        for (effect, _), (first, *later) in sharers.items():
            if not later:
                continue
            if any(c.identity != first.identity or (c.request and c.request.mocked) for c in later):
                for call in (first, *later):
                    call.receipt = None
            elif any(c.key is None and not c.tool.entry.keyless and c.duplicates for c in later):
                self._transcript.add_blind_spot(
                    f"{effect} was sent again with no key, and counts once because its reply had "
                    "the same id; a stub that always gives one id would hide a duplicate"
                )

    def _join_by_key(self) -> None:
        """Attempts under one key count once, whatever their class, unless their receipts differ."""
        groups: defaultdict[tuple[str, str], list[RecordedCall]] = defaultdict(list)
        worlds: dict[str, str] = {}
        for call, exchange in self.writes:
            if call.key is None:
                continue
            world = call.frame.root.world
            if worlds.setdefault(call.key, world) != world:  # each test has a service of its own
                call.key = f"{call.key} (in {world})"
            if call.outcome != "failed" and (call.owner or call).tool.entry.key_ttl is None:
                groups[exchange.request.effect, call.key].append(call)
        for (_, key), group in groups.items():
            if len(group) > 1:
                receipt = next((c.receipt for c in group if c.receipt), f"under the key {key}")
                for call in group:
                    receipt = call.receipt = call.receipt or receipt

    def _settle(
        self, call: RecordedCall, applied: dict[RecordedCall | None, dict[str, RecordedCall]]
    ) -> None:
        """Give a tool's call the outcome, key and receipt of the requests that it sent."""
        firsts = []  # the requests that may have been applied, without their retries
        for request in call.requests:
            if (twin := request.duplicates) and twin.owner is call:
                self._add_attempt(call, request)
            elif request.outcome != "failed":
                firsts.append(request)
        earlier = call.applied_before()
        if firsts:
            self._take_from_wire(call, firsts)
        elif call.is_out_of_sight:
            call.end(call.ending)  # it is taken at its word
        else:  # a repeat that returns with nothing sent has found the work done
            call.outcome = "ok" if earlier and call.succeeded and not call.requests else "failed"
        if call.is_out_of_sight:
            return
        latest = applied[call] = applied.get(earlier, {})
        if earlier and earlier in applied and call.outcome != "failed":
            _compare(call, earlier, firsts, latest)
        kinds = Counter(
            effect for effect, _ in {(r.tool.effect, r.identity) for r in call.requests}
        )
        latest.update({r.tool.effect: r for r in firsts if kinds[r.tool.effect] == 1})

    def _take_from_wire(self, call: RecordedCall, requests: list[RecordedCall]) -> None:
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

    def _add_attempt(self, call: RecordedCall, request: RecordedCall) -> None:
        """A request that is sent again inside one call of a tool is another attempt of the tool."""
        attempt = call.again(request.place, call.ending)
        attempt.outcome, attempt.key, attempt.receipt = (
            request.outcome,
            request.key,
            request.receipt,
        )
        if attempt.receipt is None and call.tool.entry.receipt is not None:
            attempt.receipt = f"of line {request.place.line}"  # the tool's result is the call's
        judge(attempt, request.verdict or "unmeant", call, request.cause)
        self._transcript.acts += attempt, Return(attempt.place, attempt)


def _compare(
    call: RecordedCall,
    earlier: RecordedCall,
    requests: list[RecordedCall],
    applied: dict[str, RecordedCall],
) -> None:
    """Make a tool's repeat a second application only if one of its requests was one."""
    for request in requests:
        twin = request.duplicates or applied.get(request.tool.effect)
        if twin is not None and (request.receipt is None or request.receipt != twin.receipt):
            call.key, call.receipt = request.key, request.receipt
            earlier.key, earlier.receipt = twin.key, twin.receipt or earlier.receipt
            return
    call.key = earlier.key
    call.receipt = earlier.receipt = earlier.receipt or f"of line {earlier.place.line}"


def _share_intents(calls: list[RecordedCall]) -> None:
    """Equal calls under one key ask for one thing, even from unrelated threads or requests."""
    firsts: dict[tuple[str, str, str], RecordedCall] = {}
    for call in calls:
        if not call.key:
            continue
        first = firsts.setdefault((call.tool.effect, call.key, call.identity), call)
        if first is not call and call.verdict != "unmeant" and not call.may_lose:
            judge(call, "unmeant", first, Cause("it was sent again under its key"))


def _sender(frame: Frame) -> RecordedCall | None:
    """The tool, or node with `node = true`, that sent a request. A declared one comes first."""
    callers = frame.callers()
    declared = [call for call in callers if call.tool.is_declared and not call.tool.is_pure]
    return next(iter(declared or callers), None)


def _ending(exchange: Exchange) -> Ending | None:
    if (reply := exchange.reply) is None:
        return None
    if exchange.outcome == "ok":
        return _RETURNED
    if reply.cancelled:
        return Ending("cancelled")
    errors = reply.errors if reply.status is None else (str(reply.status),)
    return Ending("raised", errors=errors, unsent=reply.unsent)
