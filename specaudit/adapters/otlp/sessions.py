"""Follows spans in time, and lays the transcript of the tool calls among them."""

from collections import Counter
from collections.abc import Iterator

from specaudit.adapters.common import repeat_causes
from specaudit.adapters.common.repeats import Memory, Turn
from specaudit.adapters.common.tools import NO_RESULT, Ending
from specaudit.adapters.common.transcript import MAX_NESTING, TOO_DEEP, Branch, Place, Transcript
from specaudit.adapters.otlp import conventions, traces
from specaudit.adapters.otlp.causes import cause
from specaudit.adapters.otlp.rivals import Rivals
from specaudit.adapters.otlp.scopes import Context, Session
from specaudit.adapters.otlp.spans import Span
from specaudit.adapters.otlp.steps import Steps

_WRAPPER_DEPTH = 8  # spans between a call's outer and inner tool span


class Sessions:
    """Every conversation of one history."""

    def __init__(self, transcript: Transcript) -> None:
        self._transcript = transcript
        self._sessions: dict[str, Session] = {}
        self._session_ids: dict[Span, str] = {}  # by root
        self._scopes: dict[Span, Context] = {}
        self._wrappers: set[Span] = set()
        self._tries: Counter[str] = Counter()  # of each LangGraph task
        self._rivals = Rivals(transcript)
        self._order = 0

    def follow(self, spans: list[Span]) -> None:
        """Take in all the spans."""
        spans = traces.linked(spans, self._transcript)
        self._session_ids = traces.conversations(spans, self._transcript)
        self._tries = Counter(node.task for node in map(conventions.node, spans) if node)
        self._wrappers = set(filter(None, map(_wrapper_of, spans)))
        for self._order, (_, _, is_end, span) in enumerate(sorted(traces.moments(spans))):
            (self._end if is_end else self._start)(span)
            if self._scopes[span].depth > MAX_NESTING:
                self._transcript.complain(self._place(span, ""), TOO_DEEP)
                return
        for span in spans:
            if span not in self._scopes:
                self._transcript.complain(
                    self._place(span, ""), "these spans are each other's parents"
                )
        self._rivals.conclude()

    def _start(self, span: Span) -> None:
        parent = self._scopes[span.parent] if span.parent else None
        session = parent.session if parent else self._session(span)
        memory = (parent.memory if parent else session.root.memory).copy()
        scope = Context(span, session, parent, memory, parent.actor if parent else session.branch)
        self._scopes[span], scope.depth = scope, parent.depth + 1 if parent else 0
        scope.node, scope.task = conventions.node(span), parent and parent.task
        earlier = self._enter_task(scope, scope.node) if scope.node else None
        name = conventions.tool_name(span)
        if earlier is not None:
            scope.actor, scope.fan_out = earlier.actor, earlier.fan_out
        elif scope.node or not scope.task:
            self._rivals.start(
                scope, name or span.name, self._place(span, session.branch.unit.name)
            )
        if name is not None and span not in self._wrappers:
            self._call(scope, name)

    def _enter_task(self, scope: Context, node: conventions.Node) -> Context | None:
        """Returns the task's previous try, if it has one."""
        session, outer = scope.session, scope.task
        scope.task = scope
        earlier, session.tries[node.task] = session.tries.get(node.task), scope
        if node.is_spawned and outer is not None:
            if self._tries[node.task] == 1:
                outer.saved.append(scope)
        else:
            scope.graph = session.root
            if node.graph:
                scope.graph = session.graphs.setdefault(node.graph, Steps(scope.memory))
            scope.memory = scope.graph.before(node, scope.span).copy()
        if earlier is not None:
            earlier.memory.discard()
            scope.saved = earlier.saved
            for spawned in scope.saved:
                scope.memory.absorb(spawned.memory)
        return earlier

    def _call(self, scope: Context, name: str) -> None:
        session, layers = scope.session, list(self._layers(scope.span))
        call_id = next(filter(None, map(conventions.call_id, layers)), None)
        turn, asked_args = session.asked.get(call_id or "", (session.turns[scope.actor], None))
        known = (conventions.given(layer) for layer in layers)
        given = next((value for value in known if value is not None), asked_args)
        if not isinstance(given, dict) and isinstance(asked_args, dict):
            given = asked_args  # the model's request has the name that a lone argument lacks
        args = conventions.arguments(given, scope.secrets)
        ids = {"call_id": call_id, "session_id": session.id, "thread_id": session.id}
        ids["trace_id"] = scope.span.trace
        stand_in = call_id and f"call {call_id}"
        place = self._place(scope.span, session.branch.unit.name, scope.task)
        call = scope.call = self._transcript.call(place, scope.actor, name, args, ids, stand_in)
        if call.identity == stand_in and call.tool.matters:
            self._transcript.add_blind_spot(
                f"repeats of {name} under a new call id: its spans hold no arguments"
            )
        self._caller(scope).number(call, turn, call_id)
        scope.memory = self._caller(scope).inside(call)
        if call.tool.matters:
            earlier = session.seen.get((call.call_key, call.nth))
            if earlier and earlier.call:
                call.cause = repeat_causes.of_repeat(earlier.call, cause(earlier, scope))
            session.seen[call.call_key, call.nth] = scope
        if scope.parent is None and self._session_ids and scope.span not in self._session_ids:
            self._transcript.add_blind_spot(
                f"repeats of {name} in spans that have no parent and no session"
            )
        outer = scope.parent
        while outer and outer.call is None:
            outer = outer.parent
        if outer and outer.call:
            self._transcript.survey.callers.add(outer.call.tool.name)
        self._transcript.acts.append(call)

    def _end(self, span: Span) -> None:
        scope = self._scopes[span]
        session = scope.session
        place = self._place(span, session.branch.unit.name, scope.task)._replace(ts=span.end / 1e9)
        turn = Turn(exact=True)
        session.asked |= {call_id: (turn, args) for call_id, args in conventions.requests(span)}
        succeeded = span.errors is None
        if scope.call is not None:
            self._transcript.end(scope.call, place, self._ending(scope))
            self._caller(scope).settle(scope.call)
            succeeded = scope.call.outcome == "ok"
        self._rivals.end(scope, place, succeeded=succeeded)
        if not succeeded:
            scope.memory.discard()
            return
        if scope.graph is not None:
            scope.graph.memory.absorb(scope.memory)
        if scope.graph is not session.root:
            self._caller(scope).absorb(scope.memory)

    def _ending(self, scope: Context) -> Ending:
        endings = [conventions.ending(layer, scope.secrets) for layer in self._layers(scope.span)]
        ending = endings[0]
        if ending.how != "returned" or ending.result is not NO_RESULT:
            return ending
        # An interrupt leaves the status OK. It shows as a task with no output that runs again.
        task = scope.task
        is_rerun = task and task.node and self._tries[task.node.task] > 1
        if (
            task
            and is_rerun
            and not task.span.errors
            and "output.value" not in task.span.attributes
        ):
            return Ending("interrupted")
        return endings[-1] if endings[-1].how == "returned" else ending

    def _caller(self, scope: Context) -> Memory:
        return scope.parent.memory if scope.parent else scope.session.root.memory

    def _layers(self, span: Span | None) -> Iterator[Span]:
        """A call's own span, and those of the same call around it, as MCP makes."""
        while span is not None:
            yield span
            span = _wrapper_of(span)

    def _session(self, span: Span) -> Session:
        named = self._session_ids.get(span)
        name = f"session {named}" if named else f"trace {span.trace}"
        if name not in self._sessions:
            self._sessions[name] = Session(
                named or span.trace, Branch.kept(self._transcript.unit(name))
            )
        return self._sessions[name]

    def _place(self, span: Span, unit: str, task: Context | None = None) -> Place:
        where = [unit, f"trace {span.trace}", f"span {span.id}"]
        if task is not None:
            where.append(f"node {task.span.name}")
        origin, at = ", ".join(dict.fromkeys(where)), conventions.source_line(span)
        return Place(span.file, span.line, span.start / 1e9, origin, at, self._order)


def _wrapper_of(span: Span) -> Span | None:
    """The nearest tool span around this one, if both are spans of one call."""
    name, outer = conventions.tool_name(span), span.parent
    for _ in range(_WRAPPER_DEPTH if name else 0):
        if outer is None:
            break
        if outer_name := conventions.tool_name(outer):
            # A client may put its server's name in front of the tool's.
            same = outer_name == name or outer_name.endswith((f"_{name}", f".{name}", f"/{name}"))
            is_mcp = "mcp.method.name" in span.attributes
            return outer if outer_name == name or (same and is_mcp) else None
        outer = outer.parent
    return None
