"""Decides which tool spans are attempts at an effect, with what args, and how each ended.

A span is not always an attempt: a pause for approval, rejected args and a tool that only runs a
sub-agent sent nothing, and the spans of one MCP call count once. An attempt is not always a span:
a client or a step may have retried inside one.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import Args, Ending, by_position, error_in
from specaudit.adapters.common.transcript import Cause
from specaudit.adapters.otlp import attributes, frameworks, messages
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.trees import CRASH, Forest, Tree
from specaudit.config import EffectPolicy
from specaudit.recorder.failures import errors_in
from specaudit.recorder.meaning import may_write, outcome_of
from specaudit.redact import comparable

_WRAPPER_DEPTH = 8  # the most spans that may lie between two tool spans of one call
_RETURNED = Ending("returned")
_PAUSE = Ending("interrupted", unsent=True)
_NOT_CONNECTED = re.compile(r"Connect(Error|Timeout)$|ConnectionRefused|NewConnection|PoolTimeout")
_RESENT = Cause(
    "its HTTP client sent the request again",
    "turn off the client's retries of this request, or have it send an idempotency key",
)
_STEP_RETRIED = Cause("DBOS retried the step", "set retries_allowed=False on the step")
_RECOVERED = Cause("DBOS recovered the workflow from a crash, which may have come inside this step")


class Attempt(Struct, gc=False):
    """A tool span that may have reached a service."""

    tool: str
    args: Args
    ending: Ending
    call_id: str | None
    asked_in: Span | None = None  # the model's span that asked for this call id
    earlier_tries: tuple[tuple[Span, Ending], ...] = ()  # retries that happened inside the span
    retry_cause: Cause | None = None


class Attempts:
    """Reads each tool span as an attempt, in the light of the spans around it."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        self._transcript = forest.transcript
        # By session and call id: the model's span that asked for the call, and the args it gave.
        self._requests: dict[tuple[str, str | None], tuple[Span, Any]] = {}
        self._wrappers: dict[Span, Span] = {}  # the next outer span of the same call
        self._skipped: set[Span] = set()  # wrappers, tools that only delegate, and replayed steps
        self._paused: set[Span] = set()
        self._resume_ids: dict[Span, str | None] = {}  # all resumes of one pause share an id
        self._recovered: set[Span] = set()  # steps that a crash may have cut short

        calls = [call for tree in forest.trees.values() for call in tree.calls]
        if with_children := [call for call in calls if call.children]:
            self._wrappers = {call: outer for call in calls if (outer := _wrapper_of(call))}
            self._skipped.update(self._wrappers.values())
            self._find_delegates(with_children)
        if len(forest.trees) > 1 or len(set(forest.runs.values())) > 1:
            self._find_pauses()
            self._find_replays()

    def note_requests(self, session: str, model: Span) -> None:
        """Remember the calls that a model asked for."""
        for request in messages.requests(model) or ():
            if request.id:
                self._requests[session, request.id] = model, request.args

    def read(self, span: Span, session: str) -> Attempt | None:
        """The attempt that a tool span stands for, or None if it sent nothing of its own."""
        if span in self._skipped:
            return None
        name, call_id, given = span.tool, attributes.call_id(span), self._input(span)
        outermost, wrappers = span, []
        while outermost in self._wrappers:  # a wrapper may say what the inner span does not
            outermost = self._wrappers[outermost]
            wrappers.append(outermost)
            name = outermost.tool if self._transcript.policy.effect(outermost.tool) else name
            call_id = call_id or attributes.call_id(outermost)
            given = self._input(outermost) if given is None else given
        if call_id is None:
            call_id = self._resume_ids.get(outermost) or (outermost.id if wrappers else None)

        asked_in, asked_args = self._requests.get((session, call_id), (None, None))
        if type(asked_args) is dict and type(given) is not dict:
            given = asked_args  # the model's request has the name that a lone argument lacks
        secrets: list[str] = []
        args = attributes.missing_args(outermost) if given is None else _as_args(given, secrets)

        ending = self._ending(span, given, secrets)
        for wrapper in wrappers:
            outer_ending = self._ending(wrapper, given, secrets)
            if outer_ending is None or ending is _RETURNED:
                ending = outer_ending
        if ending is None:
            return None

        attempt = Attempt(name, args, ending, call_id, asked_in)
        if span.children or span.events:
            _add_retries(attempt, span)
        if span in self._recovered:
            attempt.earlier_tries = ((span, Ending("cancelled")), *attempt.earlier_tries)
            attempt.retry_cause = _RECOVERED
        return attempt

    def _entry(self, span: Span) -> EffectPolicy:
        return self._transcript.tool(span.tool).entry

    def _input(self, span: Span) -> Any:
        source = self._entry(span).args_from
        if source is None:
            return attributes.input_of(span)
        if isinstance(source, str):
            return attributes.parsed(span.attributes.get(source))
        present = [key for key in source if key in span.attributes]
        return {key.rpartition(".")[2]: span.attributes[key] for key in present} or None

    def _ending(self, span: Span, given: Any, secrets: list[str]) -> Ending | None:
        """How a span says that its call ended. None if the tool never ran."""
        if span in self._paused:
            return _PAUSE
        key = self._entry(span).result_from
        result = attributes.parsed(span.attributes.get(key)) if key else attributes.output_of(span)
        if status := attributes.status_text(span, result):
            if attributes.matches("paused", status):
                return _PAUSE
            if attributes.matches("refused", status, span.tool):
                return None
            if attributes.matches("timed_out", status):
                return Ending("raised", errors=("TimeoutError",))
        if span.failure:
            if frameworks.OPENAI_REDACTED_ERROR in span.failure.text and _are_invalid(given, span):
                return None
            errors = (*span.failure.errors, *errors_in(error_in(result) or ""))
            return Ending("raised", errors=errors)
        if span.events and not span.is_marked_ok and (caught := attributes.exceptions(span)):
            return Ending("raised", errors=(caught[-1],))  # the tool recorded it, and went on
        if result is not None:
            return Ending("returned", comparable(result, secrets))
        was_cancelled = self._forest.runs[span].span.failure is attributes.CANCELLED
        return Ending("cancelled") if was_cancelled else _RETURNED

    def _find_delegates(self, calls: list[Span]) -> None:
        """Skip the spans of tools that only run a sub-agent, whose own calls are audited.

        A tool that the policy gives a class is taken for an effect, unless its sub-agent has tools.
        """
        runs = self._forest.runs
        with_agents: list[Span] = []
        with_tools: set[str] = set()
        for call in calls:
            inner = list(_descendants(call))
            calls_tools = any(span.tool for span in inner)
            if calls_tools and call not in self._skipped:
                self._transcript.survey.callers.add(call.tool)
            if any(runs[span] is not runs[call] for span in inner) and not any(_writes(call)):
                with_agents.append(call)
                if calls_tools:
                    with_tools.add(call.tool)
        for call in with_agents:
            entry = self._entry(call)
            if entry.key or entry.compensator or entry.reads or entry.writes:
                continue
            if entry.effect_class is None:
                self._skipped.add(call)
            elif call.tool in with_tools:
                self._skipped.add(call)
                if self._transcript.tool(call.tool).matters:
                    self._transcript.add_blind_spot(
                        f"what {call.tool} does beside running a sub-agent, whose calls are audited"
                    )

    def _find_pauses(self) -> None:
        """Find the pauses for approval that no attribute marks.

        Such a pause is a span with no result at the end of a run. It is known for a pause once a
        later run begins with the same call, before it has asked its model anything.
        """
        waiting: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
        last_pause: dict[tuple[str, str], str] = {}
        trees = self._forest.trees.values()
        for tree, call in ((one, span) for one in trees for span in one.calls):
            if call.keys.metadata or call in self._wrappers:
                continue  # LangGraph marks its pauses, and a wrapper answers for its inner span
            run, call_id = self._forest.runs[call], attributes.call_id(call)
            key = tree.session, call_id or call.tool
            if run.is_before_first_turn(call):
                if paused := waiting.pop(key, None):
                    self._paused.update(paused)
                    last_pause[key] = paused[-1].id
                asked = run.history.requests if run.history else []
                ids = (request.id for request in reversed(asked) if request.tool == call.tool)
                self._resume_ids[call] = last_pause.get(key) or next(ids, None)
            elif not call.failure and not tree.has_failed:
                has_no_result = run.is_after_last_turn(call) and attributes.output_of(call) is None
                if has_no_result or (call_id or "").startswith(frameworks.ADK_CALL_ID):
                    waiting[key].append(call)
        for *_, call in waiting.values():
            if self._transcript.tool(call.tool).matters and attributes.call_id(call) is None:
                self._transcript.add_blind_spot(
                    f"what followed if {call.tool} paused for approval; OpenAI Agents traces a "
                    "resume only inside `with trace(...)`"
                )

    def _find_replays(self) -> None:
        """Skip the steps that a recovered DBOS workflow only replays, though they have spans.

        The step that a crash cut short has no span, so the first new step may have run before.
        """
        done: Counter[tuple[str | None, str]] = Counter()  # by workflow id and step
        crashed: set[str] = set()  # sessions
        for tree in self._forest.trees.values():
            is_workflow, has_crashed = tree.root.role == "workflow", tree.root.failure is CRASH
            if not (is_workflow or has_crashed):
                continue
            seen: Counter[tuple[str | None, str]] = Counter()
            for call in tree.calls:
                workflow_id = attributes.session_id(call)
                step = workflow_id, call.tool
                seen[step] += 1
                if is_workflow and seen[step] <= done[step]:
                    self._skipped.add(call)
                    continue
                if workflow_id is not None:
                    done[step] += 1
                if is_workflow and tree.session in crashed:
                    crashed.remove(tree.session)
                    self._recovered.add(call)
            if has_crashed:
                crashed.add(tree.session)


def in_flight(tree: Tree) -> Iterator[Attempt]:
    """The calls that a run may have been making when it crashed: asked for, but with no span."""
    if tree.last_run is None:
        return
    last_turn = tree.last_run.models[-1]
    spans_left = Counter(call.tool for call in tree.calls if call.start >= last_turn.start)
    ids = set(map(attributes.call_id, tree.calls)) - {None}
    for request in sorted(messages.requests(last_turn) or (), key=lambda one: one.id not in ids):
        spans_left[request.tool] -= 1
        if spans_left[request.tool] < 0 and not attributes.is_built_in(request.tool):
            yield Attempt(request.tool, _as_args(request.args, []), Ending("cancelled"), request.id)


def _as_args(given: Any, secrets: list[str]) -> Args:
    return given if isinstance(given, Unreadable) else by_position([comparable(given, secrets)])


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


def _wrapper_of(span: Span) -> Span | None:
    """The nearest tool span around this one, if both are spans of one call."""
    outer = span.parent
    for _ in range(_WRAPPER_DEPTH):
        if outer is None or outer.role in ("agent", "model"):
            break
        if outer.tool:
            # An MCP client may put its server's name in front of the tool's.
            is_prefixed = outer.tool.endswith(tuple(mark + span.tool for mark in "_./-"))
            is_mcp = frameworks.MCP_METHOD in span.attributes
            return outer if outer.tool == span.tool or (is_prefixed and is_mcp) else None
        outer = outer.parent
    return None


def _descendants(call: Span) -> Iterator[Span]:
    """The spans below a call, down to the next calls."""
    waiting = list(call.children)
    while waiting:
        span = waiting.pop()
        yield span
        if not span.tool:
            waiting += span.children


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


def _add_retries(attempt: Attempt, span: Span) -> None:
    """Add the tries inside a span, before its last: DBOS's events, or an HTTP client's spans."""
    if failed := [event for event in span.events if frameworks.DBOS_RETRY.fullmatch(event.name)]:
        if gave_up := span.failure and frameworks.DBOS_GAVE_UP.search(span.failure.text):
            failed = failed[: int(gave_up[1]) - 1]  # some versions give the last try an event too
        errors = (errors_in(str(event.attributes.get("error"))) for event in failed)
        attempt.earlier_tries = tuple((span, Ending("raised", errors=own)) for own in errors)
        attempt.retry_cause = _STEP_RETRIED
        return
    by_url: defaultdict[str, list[Span]] = defaultdict(list)
    for url, request in _writes(span):
        by_url[url].append(request)
    if by_url and attempt.ending is _PAUSE:
        attempt.ending = Ending("interrupted")  # it sent something before it paused
    elif by_url and attempt.ending.how == "raised":
        unsent = all(_request_ending(requests[-1]).unsent for requests in by_url.values())
        attempt.ending = Ending("raised", errors=attempt.ending.errors, unsent=unsent)
    # Only a failed request counts as a try: two that succeed probably had different bodies.
    for requests in by_url.values():
        if resent := tuple((one, _request_ending(one)) for one in requests[:-1] if one.failure):
            attempt.earlier_tries, attempt.retry_cause = resent, _RESENT


def _request_ending(request: Span) -> Ending:
    errors = request.failure.errors if request.failure else ()
    status = next((int(error) for error in errors if error.isdecimal()), None)
    is_refused = status is not None and outcome_of(status) == "failed"
    never_connected = any(map(_NOT_CONNECTED.search, errors))
    return Ending("raised", errors=errors, unsent=is_refused or never_connected)
