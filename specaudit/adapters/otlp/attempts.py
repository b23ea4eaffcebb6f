"""Which tool spans are attempts at an effect, with what args, and how each ended.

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
from specaudit.adapters.otlp import conventions, messages
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.traces import CRASH, Forest, Tree
from specaudit.recorder.failures import errors_in
from specaudit.recorder.meaning import may_write, outcome_of
from specaudit.redact import comparable

_WRAPPER_DEPTH = 8  # spans between a call's outer and inner tool span
_RETURNED = Ending("returned")
_PAUSE = Ending("interrupted", unsent=True)
_STEP_RETRY = re.compile(r"Step attempt \d+ failed")
_STEP_GAVE_UP = re.compile(r"exceeded its maximum of (\d+) retries")
_NOT_CONNECTED = re.compile(r"Connect(Error|Timeout)$|ConnectionRefused|NewConnection|PoolTimeout")
_RESENT = Cause(
    "its HTTP client sent the request again",
    "turn off the client's retries of this request, or have it send an idempotency key",
)
_STEP_RETRIED = Cause("DBOS retried the step", "set retries_allowed=False on the step")

_RECOVERED = Cause("DBOS recovered the workflow from a crash, which may have come inside this step")


class Attempt(Struct):
    """A tool span that may have reached a service."""

    tool: str
    args: Args
    ending: Ending
    call_id: str | None
    asker: Span | None = None  # the model's span that gave it this id
    retried: tuple[tuple[Span, Ending], ...] = ()  # the tries inside it, before the last
    retry_cause: Cause | None = None


class Attempts:
    """The attempts among a history's tool spans."""

    def __init__(self, forest: Forest) -> None:
        self._forest = forest
        self._transcript = forest.transcript
        self._asked: dict[tuple[str, str | None], tuple[Span, Any]] = {}  # by session and call id
        self._wrappers: dict[Span, Span] = {}  # the next outer span of the same call
        self._paused: set[Span] = set()
        self._resumed: dict[Span, str | None] = {}  # with an id that all resumes of a pause share
        calls = [call for tree in forest.trees.values() for call in tree.calls]
        self._no_calls: set[Span] = set()
        self._recovered: set[Span] = set()  # steps that a crash may have cut short
        if outers := [call for call in calls if call.children]:
            self._wrappers = {call: outer for call in calls if (outer := _wrapper_of(call))}
            self._no_calls.update(self._wrappers.values())
            self._no_calls.update(self._find_delegates(outers))
        if len(forest.trees) > 1 or len(set(forest.runs.values())) > 1:
            self._find_pauses()
            self._find_replays()

    def hear(self, session: str, model: Span) -> None:
        """Note the calls that a model asked for."""
        for request in messages.requests(model) or ():
            if request.id:
                self._asked[session, request.id] = model, request.args

    def is_built_in(self, tool: str) -> bool:
        """Whether this is a framework's own tool, and one that the policy does not name."""
        return conventions.is_built_in(tool) and tool not in self._transcript.policy.effects

    def of(self, span: Span, session: str) -> Attempt | None:
        """The attempt that a tool span stands for, if it stands for one."""
        if span in self._no_calls:
            return None
        # The span around this one, of the same call, may say what this one does not.
        name, outer = span.tool, self._wrappers.get(span)
        call_id, given = conventions.call_id(span), self._given(span)
        layers = [span]
        while outer:
            name = outer.tool if self._transcript.policy.effect(outer.tool) else name
            call_id = call_id or conventions.call_id(outer)
            given = self._given(outer) if given is None else given
            layers.append(outer)
            outer = self._wrappers.get(outer)
        if call_id is None:
            call_id = self._resumed.get(layers[-1]) or (layers[-1].id if layers[1:] else None)
        asker, asked = self._asked.get((session, call_id), (None, None))
        if type(given) is not dict and type(asked) is dict:
            given = asked  # the model's request has the name that a lone argument lacks
        secrets: list[str] = []
        args = conventions.lack_of_args(layers[-1]) if given is None else _as_args(given, secrets)
        ending = _RETURNED
        for layer in layers:
            if (said := self._ending(layer, given, secrets)) is None:
                return None
            ending = said if ending is _RETURNED else ending
        attempt = Attempt(name, args, ending, call_id, asker)
        if span.children or span.events:
            _add_retries(attempt, span)
        if span in self._recovered:
            attempt.retried = ((span, Ending("cancelled")), *attempt.retried)
            attempt.retry_cause = _RECOVERED
        return attempt

    def _given(self, span: Span) -> Any:
        match self._transcript.tool(span.tool).entry.args_from:
            case None:
                return conventions.given(span)
            case str(key):
                return conventions.data(span.attributes.get(key))
            case keys:
                found = [key for key in keys if key in span.attributes]
                return {key.rpartition(".")[2]: span.attributes[key] for key in found} or None

    def _ending(self, span: Span, given: Any, secrets: list[str]) -> Ending | None:
        """How a span says that its call ended. None if the tool never ran."""
        if span in self._paused:
            return _PAUSE
        key = self._transcript.tool(span.tool).entry.result_from
        result = conventions.data(span.attributes.get(key)) if key else conventions.returned(span)
        if status := conventions.status_text(span, result):
            if conventions.says("paused", status):
                return _PAUSE
            if conventions.says("refused", status, span.tool):
                return None
            if conventions.says("raised", status):
                return Ending("raised", errors=("TimeoutError",))
        if span.events and not (span.failure or span.is_marked_ok):
            # The tool caught an error and recorded it, but did not set its span's status.
            if caught := tuple(conventions.exceptions(span)):
                return Ending("raised", errors=caught[-1:])
        if span.failure is None:
            return _RETURNED if result is None else Ending("returned", comparable(result, secrets))
        errors = (*span.failure.errors, *errors_in(error_in(result) or ""))
        return None if _misfit_args(span, given) else Ending("raised", errors=errors)

    def _find_delegates(self, calls: list[Span]) -> set[Span]:
        """The spans of tools that only run a sub-agent.

        A tool that the policy classes is taken at its word, unless its sub-agent has tools too.
        """
        with_agents, with_tools = [], set()
        for call in calls:
            inner = list(_descendants(call))
            if any(span.tool for span in inner) and call not in self._no_calls:
                self._transcript.survey.callers.add(call.tool)
            runs = {self._forest.runs.get(span) for span in inner} - {self._forest.runs[call]}
            if runs and not any(_writes(call)):
                with_agents.append(call)
                with_tools |= {call.tool for span in inner if span.tool}
        delegates = set()
        for call in with_agents:
            tool = self._transcript.tool(call.tool)
            entry = tool.entry
            if entry.key or entry.compensator or entry.reads or entry.writes:
                continue
            if entry.effect_class is None or call.tool in with_tools:
                delegates.add(call)
                if entry.effect_class is not None and tool.matters:
                    self._transcript.add_blind_spot(
                        f"what {call.tool} does beside running a sub-agent, whose calls are audited"
                    )
        return delegates

    def _find_pauses(self) -> None:
        """Find the pauses whose only mark is a span with no result, which a resume runs again."""
        waiting: defaultdict[tuple[str, str], list[Span]] = defaultdict(list)
        last_pause: dict[tuple[str, str], str] = {}
        trees = self._forest.trees.values()
        for tree, call in ((one, span) for one in trees for span in one.calls):
            if call.keys.metadata or call in self._wrappers:
                continue  # LangGraph marks its pauses
            run, call_id = self._forest.runs[call], conventions.call_id(call)
            key = tree.session, call_id or call.tool
            if run.is_before_the_model(call):
                if paused := waiting.pop(key, None):
                    self._paused.update(paused)
                    last_pause[key] = paused[-1].id
                asked = run.history.requests if run.history else []
                ids = (request.id for request in reversed(asked) if request.tool == call.tool)
                self._resumed[call] = last_pause.get(key) or next(ids, None)
            elif not call.failure and not tree.has_failed:
                is_silent = run.is_after_the_model(call) and conventions.returned(call) is None
                # ADK runs a call again only to confirm it, whatever the tool first returned.
                if is_silent or (call_id or "").startswith("adk-"):
                    waiting[key].append(call)
        for call in (calls[-1] for calls in waiting.values()):
            if self._transcript.tool(call.tool).matters and conventions.call_id(call) is None:
                self._transcript.add_blind_spot(
                    f"what followed if {call.tool} paused for approval; OpenAI Agents traces a "
                    "resume only inside `with trace(...)`"
                )

    def _find_replays(self) -> None:
        """A DBOS workflow that is taken up again has spans for the steps that it only replays."""
        done: defaultdict[str | None, Counter[str]] = defaultdict(Counter)  # by workflow id
        crashed: set[str] = set()
        for tree in self._forest.trees.values():
            if tree.root.role != "workflow" and tree.root.failure is not CRASH:
                continue
            seen: Counter[tuple[str | None, str]] = Counter()
            for call in tree.calls:
                workflow = conventions.session_id(call)
                seen[workflow, call.tool] += 1
                if (
                    tree.root.role == "workflow"
                    and seen[workflow, call.tool] <= done[workflow][call.tool]
                ):
                    self._no_calls.add(call)
                    continue
                done[workflow][call.tool] += workflow is not None
                if tree.root.role == "workflow" and tree.session in crashed:
                    crashed.remove(tree.session)
                    self._recovered.add(call)
            if tree.root.failure is CRASH:
                crashed.add(tree.session)


def in_flight(tree: Tree) -> Iterator[Attempt]:
    """The calls that a run may have been making when it crashed: asked for, but with no span."""
    last = tree.last_run.models[-1] if tree.last_run else None
    if last is None:
        return
    made = Counter(call.tool for call in tree.calls if call.start >= last.start)
    ids = set(map(conventions.call_id, tree.calls)) - {None}
    for request in sorted(messages.requests(last) or (), key=lambda one: one.id not in ids):
        made[request.tool] -= 1
        if made[request.tool] < 0 and not conventions.is_built_in(request.tool):
            yield Attempt(request.tool, _as_args(request.args, []), Ending("cancelled"), request.id)


def _as_args(given: Any, secrets: list[str]) -> Args:
    return given if isinstance(given, Unreadable) else by_position([comparable(given, secrets)])


def _misfit_args(span: Span, given: Any) -> bool:
    """Whether a call's args plainly did not fit its schema, where OpenAI Agents hides the error."""
    if span.failure is None or "details are redacted" not in span.failure.text:
        return False
    schema = str(span.attributes.get("tool.parameters"))
    match conventions.data(schema):
        case {"properties": dict(schemas), "required": [*required]} if type(given) is dict:
            plain = {k: v for k, v in schemas.items() if k in required and isinstance(v, dict)}
            return any(_misfits(given.get(name), schema) for name, schema in plain.items())
        case {
            "properties": _
        }:  # a limit that spared the schema cut nothing shorter: it is bad JSON
            return isinstance(given, str) and len(str(span.attributes.get("input.value"))) < len(
                schema
            )
    return False


def _misfits(value: Any, schema: dict[str, Any]) -> bool:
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
            # A client may put its server's name in front of the tool's.
            is_prefixed = outer.tool.endswith(tuple(mark + span.tool for mark in "_./-"))
            is_mcp = "mcp.method.name" in span.attributes
            return outer if outer.tool == span.tool or (is_prefixed and is_mcp) else None
        outer = outer.parent
    return None


def _descendants(call: Span) -> Iterator[Span]:
    """The spans below a call, down to the next calls."""
    waiting = list(call.children)
    while waiting:
        yield (span := waiting.pop())
        waiting += () if span.tool else span.children


def _writes(span: Span) -> Iterator[tuple[str, Span]]:
    """The URL and the span of each request by which a tool itself may have changed something."""
    for child in span.children:
        if child.role not in (None, "request") or child.is_server:
            continue
        inner = list(_writes(child))
        yield from inner
        if child.role == "request" and not inner:
            url = str(conventions.first(child, ["url.full", "http.url"]))
            if may_write("POST " + url.partition("://")[2].partition("?")[0]):
                yield url, child


def _add_retries(attempt: Attempt, span: Span) -> None:
    """Add the tries inside a span, before its last: DBOS's events, and an HTTP client's spans."""
    if failed := [event for event in span.events if _STEP_RETRY.fullmatch(event.name)]:
        if gave_up := span.failure and _STEP_GAVE_UP.search(span.failure.text):
            failed = failed[: int(gave_up[1]) - 1]  # some versions give the last try an event too
        errors = (errors_in(str(event.attributes.get("error"))) for event in failed)
        attempt.retried = tuple((span, Ending("raised", errors=own)) for own in errors)
        attempt.retry_cause = _STEP_RETRIED
        return
    by_url: defaultdict[str, list[Span]] = defaultdict(list)
    for url, request in _writes(span):
        by_url[url].append(request)
    if by_url and attempt.ending is _PAUSE:
        attempt.ending = Ending("interrupted")
    elif by_url and attempt.ending.how == "raised":
        unsent = all(_ending_of(requests[-1]).unsent for requests in by_url.values())
        attempt.ending = Ending("raised", errors=attempt.ending.errors, unsent=unsent)
    # Two requests that both succeed are likely to have had different bodies.
    for requests in by_url.values():
        if resent := tuple((one, _ending_of(one)) for one in requests[:-1] if one.failure):
            attempt.retried, attempt.retry_cause = resent, _RESENT


def _ending_of(request: Span) -> Ending:
    errors = request.failure.errors if request.failure else ()
    status = next((int(error) for error in errors if error.isdecimal()), None)
    is_refused = status is not None and outcome_of(status) == "failed"
    return Ending(
        "raised", errors=errors, unsent=is_refused or any(map(_NOT_CONNECTED.search, errors))
    )
