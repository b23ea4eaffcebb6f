"""Finds the calls that repeat an earlier one, though they are not equal to it.

That is looked for only where the record suggests a repeat: in work that ran again, at a join, and
after a call that got no answer or whose caller raised.
"""

import math
import re
from collections import Counter, defaultdict, deque
from collections.abc import Hashable, Iterable, Iterator
from itertools import pairwise

from specaudit.adapters.common import repeats
from specaudit.adapters.common.repeats import Memory, Repeats, differ_in_wording, judge
from specaudit.adapters.common.transcript import Cause
from specaudit.adapters.record import batches, causes
from specaudit.adapters.record.model import RecordedCall, Task
from specaudit.recorder import updates
from specaudit.recorder.facts import Request, ToolCall
from specaudit.recorder.meaning import Exchange

_SERIES_SEARCHED = 10  # requests on each side of a retry, for a sign that it is a regular one
_BATCHES_KEPT = 10  # of those to one route that got no answer, as when several are in flight
_NO_ANSWER = re.compile(r"Timeout|Connection|Disconnect|^50[24]$")
_SETTLE_FIRST = "ask the service whether the first call arrived, or send both under one key"
_READ_ONCE = "read the value and work out the new one once, outside the retry"


class Reruns:
    """Pairs each call with one that an earlier run of the same work made in other words."""

    def __init__(self, calls: list[RecordedCall]) -> None:
        self._repeats = Repeats[RecordedCall]()
        self._links = Counter(map(causes.client_link, calls))  # how many attempts each client made
        self._beside_others: dict[Hashable, RecordedCall] = {}  # the last from each line of a node

    def judge(self, call: RecordedCall) -> None:
        """Give it each call in turn, once that has been compared with equal ones."""
        fact = call.fact
        line = fact.called_at if isinstance(fact, ToolCall) else fact.at
        for step, run, memory in self._reruns(call, line):
            if twin := self._repeats.reworded(call, call, step, run, memory):
                _judge_in_other_words(call, twin.context, causes.ran_again(twin.context, call))
        if call.frame.task and call.verdict is None:
            self._judge_join(call, call.frame.task, line)

    def _reruns(
        self, call: RecordedCall, line: str | None
    ) -> Iterator[tuple[Hashable, Hashable, Memory | None]]:
        """The work around a call that may run more than once: a node, a retry or a whole graph.

        Each comes as a name for that work, a name for this run of it, and what the run remembered.
        """
        for outer in call.frame.outward():
            if work := outer.try_of if outer.try_of and outer.try_of.tries > 1 else outer.loop:
                yield (work, line), outer, call.memory
        if (job := call.frame.job) and (job.redoes or job.is_redone):
            yield (job.redoes or job, line), job, None
        if call.fact.loop and not call.fact.loop.startswith("queue"):
            loop, _, number = call.fact.loop.partition("/")
            yield (loop, line), number or call, None if number else call.memory
        if (link := causes.client_link(call)) and self._links[link] > 1:
            yield link, call, call.memory

    def _judge_join(self, call: RecordedCall, task: Task, line: str | None) -> None:
        """A node that runs once for each path into it may word its call differently each time."""
        site, entry = (call.frame.job, task.node, call.tool.effect, line), call.tool.entry
        earlier = self._beside_others.pop(site, None)
        if len(task.step.tasks) > 1:
            self._beside_others[site] = call
        if earlier is None or entry.identity is not None or entry.keyless:
            return
        if causes.in_one_step(earlier, call) or not differ_in_wording(
            earlier, call, or_in_ids=False
        ):
            return
        if join := causes.join_of(*causes.apart(earlier, call)):
            _judge_in_other_words(call, earlier, join)


def _judge_in_other_words(call: RecordedCall, earlier: RecordedCall, cause: Cause) -> None:
    judge(call, "reworded", earlier, Cause(f"{cause.why}, in other words", cause.remedy))


def judge_after_failures(calls: list[RecordedCall]) -> None:
    """The call after one that failed may be that one again, though it is not equal."""
    if all(call.outcome != "unknown" and call.raised_at == math.inf for call in calls):
        return
    by_kind: defaultdict[Hashable, list[RecordedCall]] = defaultdict(list)
    by_effect: defaultdict[Hashable, list[RecordedCall]] = defaultdict(list)
    for call in calls:
        by_kind[call.frame.scope, type(call.fact)].append(call)
        if request := call.request:
            by_effect[call.frame.scope, request.effect].append(call)
    for series in by_effect.values():
        for index, (earlier, later) in enumerate(pairwise(series)):
            if _may_be_disguised(earlier, later):
                around = series[max(index - _SERIES_SEARCHED, 0) : index + _SERIES_SEARCHED]
                _judge_next_request(earlier, later, around)
    for earlier, later in (pair for series in by_kind.values() for pair in pairwise(series)):
        if earlier.outcome == "unknown" and _may_be_disguised(earlier, later):
            _judge_next_call(earlier, later)


def judge_batches(calls: list[RecordedCall]) -> None:
    """A batch that got no answer is repeated by a request for any of its items."""
    if all(call.outcome != "unknown" for call in calls):
        return
    by_route: defaultdict[Hashable, list[tuple[RecordedCall, Request]]] = defaultdict(list)
    for call in calls:
        if (request := call.request) and call.outcome != "failed":
            by_route[call.frame.scope, batches.route_of(request)].append((call, request))
    for series in by_route.values():
        lost = deque[tuple[RecordedCall, batches.Batch]](maxlen=_BATCHES_KEPT)
        for index, (call, request) in enumerate(series):
            for pair in tuple(lost):
                earlier, batch = pair
                around = series[max(index - _SERIES_SEARCHED, 0) : index + _SERIES_SEARCHED]
                if call.earlier is earlier or _judge_item(earlier, batch, call, around):
                    lost.remove(pair)
            if call.outcome == "unknown" and (batch := batches.Batch(request)):
                lost.append((call, batch))


def _judge_item(
    earlier: RecordedCall,
    batch: batches.Batch,
    later: RecordedCall,
    around: list[tuple[RecordedCall, Request]],
) -> bool:
    """Judge a request that repeats an item of a lost batch, and say whether it does."""
    if not (later.request and _may_be_disguised(earlier, later)) or later.tool.entry.keyless:
        return False
    when = _as_a_fallback(earlier, later)
    if not ((when or batch.is_named_so) and batch.has_item_in(later.request)):
        return False
    # A program that reports every item's state each time repeats items after a success too.
    if not when and any(
        one.succeeded and batches.Batch(sent).has_item_in(next_sent)
        for (one, sent), (_, next_sent) in pairwise(around)
    ):
        return False
    is_other = later.tool.effect != earlier.tool.effect
    why = "the batch got no answer, and one of its items was sent again"
    why += f", to {later.tool.name}" if is_other else ""
    _judge_stand_in(earlier, later, f"{why}, {when}" if when else why)
    return True


def judge_updates(calls: list[RecordedCall], exchanges: Iterable[Exchange]) -> None:
    """A retry that reads what its first try wrote, and changes it again, applies a change twice."""
    written = [(c, c.request) for c in calls if c.request and c.request.method in updates.METHODS]
    informed = updates.after_a_read(exchanges) if written else ()
    latest: dict[Hashable, RecordedCall] = {}
    for call, request in written:
        if call.outcome == "failed":
            continue
        resource = call.frame.scope, request.effect, request.path
        earlier, latest[resource] = latest.get(resource), call
        if not (earlier and earlier.request and call.exchange in informed):
            continue
        entry = call.tool.entry
        is_declared = entry.identity is not None or (entry.keyless and not call.tool.is_assumed)
        if is_declared or (call.key and call.key == earlier.key) or call.fact.at != earlier.fact.at:
            continue
        is_retry = _is_tried_again(earlier, call)
        is_handling = call.fact.handling is not None and earlier.outcome == "unknown"
        if not (is_retry or is_handling):
            continue
        if updates.sets_more(request, earlier.request, in_states=is_retry):
            why = "the second try read what the first may have written, and changed it again"
            judge(call, "reworded", earlier)
            call.cause = Cause(why, _READ_ONCE)  # `judge` drops the remedy of a keyless call


def _is_tried_again(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether a retry, or a node's next try, came to the same line by the same way."""
    in_one_task = later.frame.task is not None and later.frame.task is earlier.frame.task
    if in_one_task and causes.in_different_tries(earlier, later):
        return earlier.fact.stack == later.fact.stack
    return _is_next_attempt(earlier, later)


def _may_be_disguised(earlier: RecordedCall, later: RecordedCall) -> bool:
    entry = earlier.tool.entry
    if later.verdict is not None or entry.identity is not None or entry.keyless:
        return False
    return earlier.outcome == "unknown" or (earlier.succeeded and earlier.raised_before(later))


def _judge_next_request(
    earlier: RecordedCall, later: RecordedCall, around: list[RecordedCall]
) -> None:
    """Judge the next request to a route, after one that got no answer or whose caller raised."""
    fresh = "with a fresh time, nonce, signature or count"
    if earlier.outcome != "unknown":
        if _is_restamped(earlier, later) and not _is_regular(earlier, later, around):
            why = f"{causes.RAISED}, and it was sent again {fresh}"
            judge(later, "unexplained", earlier, Cause(why, repeats.OUT_OF_THE_RETRY))
        return
    if later.fact.handling and differ_in_wording(earlier, later, in_prose=False):
        why = f"it was sent again with a fresh id, time or count, {causes.while_handling(later)}"
    elif _is_next_attempt(earlier, later) and _differ_in_one_value(earlier, later):
        why = "it got no answer, and its retry differs in one value, such as an id"
    elif _is_restamped(earlier, later) and not _is_regular(earlier, later, around):
        why = f"it got no answer, and was sent again {fresh}"
    else:
        return
    judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))


def _is_restamped(one: RecordedCall, other: RecordedCall) -> bool:
    """Whether two requests differ only in what they say about the attempt."""
    return differ_in_wording(one, other, in_prose=False, or_in_ids=False)


def _is_regular(earlier: RecordedCall, later: RecordedCall, around: list[RecordedCall]) -> bool:
    """Whether one line sent both, and may well have done so had nothing failed.

    A heartbeat shows that by sending its like after a plain success too. Bodies that differ where
    the record has no fields may be for different things.
    """
    stack = earlier.fact.stack
    if later.fact.stack != stack:
        return False
    return earlier.args == later.args or any(
        one.succeeded
        and not one.raised_before(other)
        and one.fact.stack == other.fact.stack == stack
        and _is_restamped(one, other)
        for one, other in pairwise(around)
    )


def _judge_next_call(earlier: RecordedCall, later: RecordedCall) -> None:
    """Judge the very next call after one that got no answer: a fallback, or a model's new try."""
    one, other = earlier.request, later.request
    if one and other and _is_rerouted(one, other) and (when := _as_a_fallback(earlier, later)):
        _judge_stand_in(earlier, later, f"the same body was sent to {other.effect} instead, {when}")
        return
    # An error that the service or the tool raised on purpose makes a model try something else.
    sent, errors = earlier.last_sent, earlier.ending.errors if earlier.ending else ()
    is_lost = (sent.exchange and sent.outcome == "unknown") or any(map(_NO_ANSWER.search, errors))
    by_a_model = (
        earlier.model_calls < later.model_calls or later.frame.asked[0] != earlier.frame.asked[0]
    )
    is_asked_again = is_lost and by_a_model and earlier.tool.effect == later.tool.effect
    if is_asked_again and differ_in_wording(earlier, later, or_in_ids=False):
        why = "it got no answer, and the model asked again in other words"
        judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))


def _judge_stand_in(earlier: RecordedCall, later: RecordedCall, why: str) -> None:
    """Make a request another attempt of the earlier one. A key holds on its own route only."""
    if later.tool.effect != earlier.tool.effect:
        later.tool, later.key = earlier.tool, None
    judge(later, "reworded", earlier, Cause(why, _SETTLE_FIRST))


def _as_a_fallback(earlier: RecordedCall, later: RecordedCall) -> str | None:
    """The words for how the later call came to stand in for the earlier one, if it did."""
    if later.fact.handling:
        return causes.while_handling(later)
    return "by the next turn of a retry" if _is_next_attempt(earlier, later) else None


def _is_rerouted(one: Request, other: Request) -> bool:
    """Whether the same body goes to a route that ends alike."""
    is_same = (one.method, one.last, one.body) == (other.method, other.last, other.body)
    return is_same and one.body is not None


def _is_next_attempt(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether a retry library or a retry loop came to the same line again."""
    if earlier.fact.stack != later.fact.stack or (earlier.fact.loop or "").startswith("queue"):
        return False
    return causes.went_round(earlier, later) or causes.next_attempt(earlier, later) is not None


def _differ_in_one_value(earlier: RecordedCall, later: RecordedCall) -> bool:
    """Whether one field differs, UUIDs and times aside, and the path and some others do not."""
    one, other = earlier.request, later.request
    if not (one and other) or one.path != other.path or one.fields.keys() != other.fields.keys():
        return False
    changed = [value for name, value in other.fields.items() if value != one.fields[name]]
    stable = [value for value in changed if not value.startswith("@")]
    return len(stable) == 1 and len(changed) < len(other.fields)
