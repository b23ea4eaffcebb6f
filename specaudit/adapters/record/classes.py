"""The class of a call that the policy gives none.

It is given the class under which it is a finding only if it was speculated or repeated. A tool is
no effect at all where the record shows everything that it did.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from functools import lru_cache

from specaudit.adapters.common.repeats import differ_in_wording
from specaudit.adapters.common.tools import Tool
from specaudit.adapters.common.transcript import Cause, Transcript
from specaudit.adapters.record.model import RecordedCall
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass
from specaudit.recorder import meaning, updates, words
from specaudit.recorder.facts import Request
from specaudit.recorder.meaning import Exchange
from specaudit.text import series

_STATE_TOOLS = {"write_file", "edit_file", "delete_file", "delete", "write_todos"}  # deepagents'


@lru_cache(maxsize=4096)
def pure(name: str) -> Tool:
    """A request of this name that only reads, whatever the policy says of the name."""
    return Tool(name, Policy(effects={name: EffectPolicy(effect_class=EffectClass.PURE)}))


@lru_cache(maxsize=4096)
def _no_effect(name: str) -> Tool:
    tool = Tool(name, Policy())
    tool.is_effect = tool.matters = False
    return tool


def excuse_tools(tools: list[RecordedCall]) -> None:
    """Stop counting tools as effects where the record shows all that they did."""
    senders = {call.tool for call in tools if call.requests}
    explained = senders | {call.tool for call in tools if call.is_explained}
    explained -= {call.tool for call in tools if call.is_out_of_sight}
    for call in tools:
        tool, end = call.tool, call.frame.end
        is_quiet = not (call.requests or call.is_out_of_sight)
        # A write to the state does not rule out other effects, so the tool must be a known one or
        # have no class but `reads` or `writes`.
        only_writes_state = (
            end and end.in_state and (tool.name in _STATE_TOOLS or not tool.is_effect)
        )
        if (tool in explained and not tool.is_declared) or (is_quiet and only_writes_state):
            call.tool = _no_effect(tool.name)
        elif tool in senders and is_quiet and not call.succeeded:
            call.outcome = "failed"


def assume_for_tools(
    calls: list[RecordedCall], transcript: Transcript, *, shows_requests: bool
) -> None:
    """Take each tool with no class to be irreversible.

    Where a record cannot show requests, a graph's tool stays an `unregistered-effect`.
    """
    tools = {c.tool for c in calls if c.tool.matters and c.tool.entry.effect_class is None}
    if not shows_requests:
        tools -= {c.tool for c in calls if c.frame.task} - {c.tool for c in calls if c.requests}
    for tool in tools:
        transcript.assume(tool, effect_class=EffectClass.IRREVERSIBLE)
    if tools:
        names = series(sorted(tool.name for tool in tools), most=20)
        transcript.add_blind_spot(f"the class of {names}, taken to be irreversible")


def assume_for_request(tool: Tool, request: Request, transcript: Transcript) -> None:
    """Give a request with no class the one that its method promises."""
    if tool.entry.effect_class is not None or not tool.is_effect:
        return
    if meaning.is_idempotent(request):
        transcript.assume(tool, effect_class=EffectClass.IDEMPOTENT, keyless=True)
    else:
        transcript.assume(tool, effect_class=EffectClass.IRREVERSIBLE)


def assume_for_setters(calls: list[RecordedCall], transcript: Transcript) -> None:
    """A route whose every request only sets values may be sent again, as a `PUT` may."""
    by_tool: defaultdict[Tool, list[RecordedCall]] = defaultdict(list)
    for call in calls:
        if call.request and call.tool.is_assumed and not call.tool.entry.keyless:
            by_tool[call.tool].append(call)
    for tool, sent in by_tool.items():
        # A key is a sign that the service needs one.
        if not all(c.request and not c.key and updates.only_sets(c.request) for c in sent):
            continue
        made = {(call.identity, call.receipt) for call in sent if call.receipt}
        if len(made) > len(dict(made)):  # equal requests got different ids
            continue
        transcript.assume(tool, effect_class=EffectClass.IDEMPOTENT, keyless=True)
        applied = [call.identity for call in sent if call.outcome != "failed"]
        if len(applied) > len(set(applied)):
            transcript.add_blind_spot(
                f"{tool.name} was sent again, and counts once because it seems only to set "
                'values; if it does more, give it class = "irreversible"'
            )


def refine_for_requests(
    writes: list[tuple[RecordedCall, Exchange]], transcript: Transcript
) -> None:
    """Once all is read: class requests by the keys that they carry and the undos that name them."""
    keyed = [call for call, _ in writes if call.key and call.tool.is_assumed]
    for tool in {call.tool for call in keyed if call.may_lose}.union(_with_a_shared_key(keyed)):
        transcript.assume(tool, effect_class=EffectClass.IDEMPOTENT)
    pairs = _find_undos(writes, transcript.policy)
    unclassed = [pair for pair in pairs if all(c.exchange and c.tool.is_assumed for c in pair)]
    if unclassed:
        _assume_for_undone(unclassed, [call for call, _ in writes], transcript)
    for undo, target in unclassed:
        if target.tool.entry.compensator:
            undo.undoes = target
    for undo, target in pairs:
        if target.tool.entry.compensator == undo.tool.effect:
            undo.undoes = target


def _with_a_shared_key(keyed: list[RecordedCall]) -> Iterator[Tool]:
    """The requests that ask for something else under a key that an answered one has taken."""
    firsts: dict[tuple[Tool, str | None], RecordedCall] = {}
    for call in keyed:
        tool = call.tool
        first = firsts.get((tool, call.key))
        if first is None:
            if call.outcome == "ok":
                firsts[tool, call.key] = call
            continue
        if first.identity == call.identity or call.receipt not in (None, first.receipt):
            continue
        # Another UUID may be a retry's own. With no sign of a retry, it names another thing.
        may_be_retry = bool(
            call.verdict or call.fact.handling or call.frame.root is not first.frame.root
        ) or first.raised_before(call)
        is_alike = differ_in_wording(first, call, or_in_ids=may_be_retry)
        if not (is_alike or words.threads_by_key(tool.name)):
            yield tool


def _find_undos(
    writes: list[tuple[RecordedCall, Exchange]], policy: Policy
) -> list[tuple[RecordedCall, RecordedCall]]:
    """Each call that looks like an undo or is a declared one, with the call that it names."""
    compensators = {entry.compensator for entry in policy.effects.values()}
    undos, calls = meaning.Undos(), dict[Exchange, RecordedCall]()
    pairs = []
    for request, exchange in writes:
        call = calls[exchange] = request.owner or request
        if call.tool.effect not in compensators and not meaning.is_undo(exchange.request):
            undos.add(exchange)
        elif named := undos.target(exchange.request):
            pairs.append((call, calls[named]))
    return pairs


def _assume_for_undone(
    pairs: list[tuple[RecordedCall, RecordedCall]],
    writes: list[RecordedCall],
    transcript: Transcript,
) -> None:
    """A request is compensable if a loser's or a surplus one was undone."""
    surplus = {one for call in writes if (twin := call.duplicates) for one in (call, twin)}
    made = Counter((call.actor, call.call_key) for call in writes if call.outcome != "failed")
    # Where no branch sent one twice, the undo is safeguard enough, and no key is demanded.
    needs_key = {call.tool for call in writes if call.key or made[call.actor, call.call_key] > 1}
    keyless = {undo.tool for undo, _ in pairs if undo.tool.entry.keyless}
    for undo, target in pairs:
        if target in surplus or target.may_lose:
            transcript.assume(
                target.tool,
                effect_class=EffectClass.COMPENSABLE,
                compensator=undo.tool.name,
                keyless=target.tool not in needs_key,
                once_per=None if target.key else "branch",
            )
            is_keyless = undo.tool in keyless or not (undo.key or undo in surplus)
            transcript.assume(undo.tool, effect_class=EffectClass.IDEMPOTENT, keyless=is_keyless)


def draft_policy_lines(calls: list[RecordedCall]) -> None:
    """Wherever a call with no class may be a finding, say what would clear it."""
    for call in calls:
        if call.tool.is_assumed and (call.rerun_by or call.duplicates or call.may_lose):
            why, remedy = call.cause or call.actor.cause or ("", None)
            draft = f"if it only reads or logs, write {meaning.policy_line(call.tool.name)}"
            call.cause = Cause(why, f"{remedy}; {draft}" if remedy else draft)
