"""Decides which tool spans are attempts at an effect, with what args, and how each ended.

A span is not always an attempt: a pause for approval, rejected args and a tool that only runs a
sub-agent sent nothing, and the spans of one MCP call count once. An attempt is not always a span:
a client or a step may have retried inside one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from typing import Any

from specaudit.adapters.common.repeats import judge
from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, Ending, by_position, error_in
from specaudit.adapters.common.transcript import Call, Cause, Place
from specaudit.adapters.otlp import attributes
from specaudit.adapters.otlp.frameworks import is_built_in, pattern
from specaudit.adapters.otlp.sessions import Session
from specaudit.adapters.otlp.spans import CANCELLED, CRASH, Span
from specaudit.adapters.otlp.trees import Forest, Tree
from specaudit.config import EffectPolicy
from specaudit.recorder.failures import errors_in
from specaudit.recorder.meaning import may_write, outcome_of
from specaudit.redact import comparable

_WRAPPER_DEPTH = 8  # the most spans that may lie between two tool spans of one call
_RETURNED = Ending("returned")
_CUT_OFF = Ending("cancelled")
_PAUSE = Ending("interrupted", unsent=True)
_NOT_CONNECTED = re.compile(r"Connect(Error|Timeout)$|ConnectionRefused|NewConnection|PoolTimeout")
_RESENT = Cause(
    "its HTTP client sent the request again",
    "turn off the client's retries of this request, or have it send an idempotency key",
)
_STEP_RETRIED = Cause("DBOS retried the step", "set retries_allowed=False on the step")
_RECOVERED = Cause("DBOS recovered the workflow from a crash, which may have come inside this step")


class Attempts:
    """Reads each tool span in the light of the spans around it."""

    def __init__(self, forest: Forest) -> None:
        self._transcript = forest.transcript
        self._wrappers: dict[Span, list[Span]] = {}  # a call's outer spans, from the nearest
        self._skipped: set[Span] = set()  # wrappers, tools that only delegate, and replayed steps
        self._paused: set[Span] = set()
        self._recovered: set[Span] = set()  # steps that a crash may have cut short
        self._find_wrappers_and_delegates([span for span in forest.parents if span.tool])
        self._find_pauses(call for tree in forest.trees if tree.has_turns for call in tree.calls)
        self._find_replays(forest.trees)

    def is_call(self, span: Span) -> bool:
        """A framework's own tool is no call, unless the policy names it."""
        return not is_built_in(span.tool) or span.tool in self._transcript.policy.effects

    def made_by(self, span: Span) -> list[Call]:
        """The attempts that a tool span stands for, in order. It may have sent nothing."""
        if span in self._skipped:
            return []
        transcript, tree = self._transcript, span.tree
        name, entry, outermost = span.tool, transcript.tool(span.tool).entry, span
        given, wrappers = _input(span, entry), self._wrappers.get(span, ())
        for outermost in wrappers:  # a wrapper may say what the inner span does not
            name = outermost.tool if transcript.policy.effect(outermost.tool) else name
            span.call_id = span.call_id or outermost.call_id
            given = _input(outermost, self._entry(outermost)) if given is None else given
        if wrappers and span.call_id is None:
            span.call_id = outermost.id

        span.asked_in, asked_args = tree.session.requests.get(span.call_id, (span.turn, None))
        if type(asked_args) is dict and type(given) is not dict:
            given = asked_args  # the model's request has the name that a lone argument lacks
        secrets: list[str] = []
        args = _args(outermost, given, secrets)

        ending = self._ending(span, entry, given, secrets)
        for wrapper in wrappers:
            outer_ending = self._ending(wrapper, self._entry(wrapper), given, secrets)
            if outer_ending is None or ending is _RETURNED:
                ending = outer_ending
        if ending is None:
            return []

        call = transcript.call(span.place(), span.actor, name, args, {}, f"call {span.order}")
        if call.tool.has_templates:
            id = tree.conversation or span.trace
            call.ids.update(call_id=span.call_id, session_id=id, thread_id=id, trace_id=span.trace)
        call.end(ending)
        if span.children or span.events or span in self._recovered:
            return self._with_retries(span, call, ending)
        return [call]

    def _entry(self, span: Span) -> EffectPolicy:
        return self._transcript.tool(span.tool).entry

    def _ending(
        self, span: Span, entry: EffectPolicy, given: Any, secrets: list[str]
    ) -> Ending | None:
        """How a span says that its call ended. None if the tool never ran."""
        if span in self._paused:
            return _PAUSE
        if span.failure is CRASH:
            return _CUT_OFF
        key = entry.result_from
        result = attributes.parsed(span.attributes.get(key)) if key else attributes.output_of(span)
        if status := attributes.status_text(span, result):
            if pattern("paused").search(status):
                return _PAUSE
            if _was_refused(span, status, given):
                return None
            if pattern("timed_out").search(status):
                return Ending("raised", errors=("TimeoutError",))
        if span.failure:
            errors = (*span.failure.errors, *errors_in(error_in(result) or ""))
            return Ending("raised", errors=errors)
        if span.events and not span.is_marked_ok and (caught := attributes.exceptions(span)):
            return Ending("raised", errors=(caught[-1],))  # the tool recorded it, and went on
        if result is not None:
            return Ending("returned", comparable(result, secrets))
        return _CUT_OFF if span.run.span.failure is CANCELLED else _RETURNED

    def _with_retries(self, span: Span, last: Call, ending: Ending) -> list[Call]:
        """Add the tries inside a span before its last: a step's retries, or an HTTP client's."""
        tries: list[tuple[Place, Ending]] = [(last.place, one) for one in _failed_tries(span)]
        cause = _STEP_RETRIED
        by_url: defaultdict[str, list[Span]] = defaultdict(list)
        for url, request in () if tries else _writes(span):
            by_url[url].append(request)
        if by_url and ending is _PAUSE:
            last.end(Ending("interrupted"))  # it sent something before it paused
        elif by_url and ending.how == "raised":
            unsent = all(_request_ending(requests[-1]).unsent for requests in by_url.values())
            last.end(Ending("raised", errors=ending.errors, unsent=unsent))
        # Only a failed request counts as a try: two that succeed probably had different bodies.
        for requests in by_url.values():
            if failed := [request for request in requests[:-1] if request.failure]:
                tries = [(one.place(span.order), _request_ending(one)) for one in failed]
                cause = _RESENT
        if span in self._recovered:
            tries, cause = [(last.place, _CUT_OFF), *tries], _RECOVERED
        calls = [*(last.again(*one) for one in tries), last]
        for earlier, again in pairwise(calls) if last.tool.matters else ():
            judge(again, "unmeant", earlier, cause)
        return calls

    def _find_wrappers_and_delegates(self, calls: list[Span]) -> None:
        """Skip the outer spans of one call, and tools that only run a sub-agent.

        A tool that the policy gives a class is taken for an effect, unless its sub-agent has tools.
        """
        with_agents: list[Span] = []
        with_tools: set[str] = set()
        for call in calls:
            inside = list(call.descendants())
            tools = [span for span in inside if span.tool]
            for inner in tools:
                if _is_same_call(call, inner):
                    self._wrappers[inner] = [call, *self._wrappers.get(call, ())]
                    self._skipped.add(call)
            if tools and call not in self._skipped:
                self._transcript.survey.callers.add(call.tool)
            if any(span.run is not call.run for span in inside) and not any(_writes(call)):
                with_agents.append(call)
                if tools:
                    with_tools.add(call.tool)
        for call in with_agents:
            entry = self._entry(call)
            if entry.key or entry.compensator or entry.reads or entry.writes:
                continue
            if entry.effect_class is None or call.tool in with_tools:
                self._skipped.add(call)
                if entry.effect_class and self._transcript.tool(call.tool).matters:
                    self._transcript.add_blind_spot(
                        f"what {call.tool} does beside running a sub-agent, whose calls are audited"
                    )

    def _find_pauses(self, calls: Iterable[Span]) -> None:
        """Find the pauses for approval that no attribute marks.

        Such a pause is a span with no result at the end of a run. It is known for a pause once a
        later run begins with the same call, before it has asked its model anything.
        """
        waiting: defaultdict[tuple[Session, str], list[Span]] = defaultdict(list)
        last_pause: dict[tuple[Session, str], str] = {}
        for call in calls:
            if call.keys.metadata or call in self._wrappers:
                continue  # LangGraph marks its pauses, and a wrapper answers for its inner span
            run, key = call.run, (call.tree.session, call.call_id or call.tool)
            if run.is_before_first_turn(call):
                if paused := waiting.pop(key, None):
                    self._paused.update(paused)
                    last_pause[key] = paused[-1].id
                # All the resumes of one pause share an id, so that they are known for one call.
                asked = run.history.requests if run.history else []
                ids = (request.id for request in reversed(asked) if request.tool == call.tool)
                call.call_id = call.call_id or last_pause.get(key) or next(ids, None)
            elif not call.failure and not call.tree.has_failed:
                has_no_result = run.is_after_last_turn(call) and attributes.output_of(call) is None
                if has_no_result or pattern("confirmed_id").match(call.call_id or ""):
                    waiting[key].append(call)
        for *_, call in waiting.values():
            has_no_id = call.call_id is None and call.run.span.parent and self.is_call(call)
            if has_no_id and self._transcript.tool(call.tool).matters:
                self._transcript.add_blind_spot(
                    f"what followed if {call.tool} paused for approval; OpenAI Agents traces a "
                    "resume only inside `with trace(...)`"
                )

    def _find_replays(self, trees: list[Tree]) -> None:
        """Skip the steps that a recovered DBOS workflow only replays, though they have spans.

        The step that a crash cut short has no span, so the first new step may have run before.
        """
        done: Counter[tuple[str | None, str]] = Counter()  # by workflow id and step
        crashed: set[Session] = set()
        for tree in trees:
            is_workflow, has_crashed = tree.root.role == "workflow", tree.root.failure is CRASH
            if not (is_workflow or has_crashed):
                continue
            seen: Counter[tuple[str | None, str]] = Counter()
            for call in tree.calls:
                step = call.conversation, call.tool
                seen[step] += 1
                if is_workflow and seen[step] <= done[step]:
                    self._skipped.add(call)
                    continue
                if call.conversation is not None:
                    done[step] += 1
                if is_workflow and tree.session in crashed:
                    crashed.remove(tree.session)
                    self._recovered.add(call)
            if has_crashed:
                crashed.add(tree.session)


def _input(span: Span, entry: EffectPolicy) -> Any:
    source = entry.args_from
    if source is None:
        return attributes.input_of(span)
    if isinstance(source, str):
        return attributes.parsed(span.attributes.get(source))
    present = [key for key in source if key in span.attributes]
    return {key.rpartition(".")[2]: span.attributes[key] for key in present} or None


def _args(span: Span, given: Any, secrets: list[str]) -> Args:
    if given is None:
        switch = attributes.RAISE_LIMIT if span.lost_attributes else span.keys.capture
        return Unreadable(f"its span holds no arguments; {switch}")
    return given if isinstance(given, Unreadable) else by_position([comparable(given, secrets)])


def _was_refused(span: Span, status: str, args: Any) -> bool:
    """Whether the framework turned a call down, and not one that the tool made in its turn."""
    for found in pattern("refused").finditer(status):
        if set(found.groupdict().values()) <= {None, span.tool}:
            return True
    return bool(span.failure and pattern("unclear").search(status)) and _are_invalid(args, span)


def _are_invalid(args: Any, span: Span) -> bool:
    """Whether args plainly do not fit the tool's schema, so that the tool cannot have run."""
    schema = str(span.attributes.get("tool.parameters"))
    match attributes.parsed(schema):
        case {"properties": dict(schemas), "required": [*required]} if type(args) is dict:
            needed = {k: v for k, v in schemas.items() if k in required and isinstance(v, dict)}
            return any(_is_invalid(args.get(name), schema) for name, schema in needed.items())
        case {"properties": _} if isinstance(args, str):
            # They did not parse. A length limit that spared the schema did not cut a shorter text.
            return len(str(span.attributes.get("input.value"))) < len(schema)
    return False


def _is_invalid(value: Any, schema: dict[str, Any]) -> bool:
    if value is None:
        return isinstance(schema.get("type"), str) and "default" not in schema
    is_word = isinstance(value, str) and not re.search(r"\d", value)
    return is_word and schema.get("type") in ("integer", "number")


def _is_same_call(outer: Span, inner: Span) -> bool:
    """Whether a tool span and the nearest one around it are both spans of one call."""
    # An MCP client may put its server's name in front of the tool's.
    is_prefixed = outer.tool.endswith(tuple(mark + inner.tool for mark in "_./-"))
    if outer.tool != inner.tool and not (is_prefixed and inner.keys.is_mcp):
        return False
    around = islice(inner.ancestors(), _WRAPPER_DEPTH)
    return next((one for one in around if one.role in ("tool", "agent", "model")), None) is outer


def _writes(span: Span) -> Iterator[tuple[str, Span]]:
    """The URL and the span of each request by which a tool itself may have changed something."""
    for child in span.children:
        if child.role not in (None, "request") or child.is_server:
            continue
        inner = list(_writes(child))
        yield from inner
        if child.role == "request" and not inner:  # where clients nest, the innermost counts
            url = str(attributes.first_of(child, ["url.full", "http.url"]))
            if may_write("POST " + url.partition("://")[2].partition("?")[0]):
                yield url, child


def _failed_tries(step: Span) -> list[Ending]:
    """How each try of a step ended, but for the last, as the events on its span show."""
    failed = [event for event in step.events if pattern("failed_try").match(event.name)]
    if gave_up := step.failure and pattern("gave_up").search(step.failure.text):
        failed = failed[: int(gave_up[1]) - 1]  # some versions give the last try an event too
    return [Ending("raised", errors=errors_in(str(one.attributes.get("error")))) for one in failed]


def _request_ending(request: Span) -> Ending:
    errors = request.failure.errors if request.failure else ()
    status = next((int(error) for error in errors if error.isdecimal()), None)
    is_refused = status is not None and outcome_of(status) == "failed"
    never_connected = any(map(_NOT_CONNECTED.search, errors))
    return Ending("raised", errors=errors, unsent=is_refused or never_connected)
