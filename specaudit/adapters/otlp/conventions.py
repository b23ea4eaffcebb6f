"""What a span's attributes mean, under OpenInference's conventions and under GenAI's."""

import ast
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.tools import NO_RESULT, Args, Ending, by_position
from specaudit.adapters.otlp.spans import Span
from specaudit.journal.decoding import mend_escapes
from specaudit.recorder.failures import errors_in
from specaudit.redact import plain

_NO_ARGS = Unreadable(
    "its span holds no arguments; turn on the instrumentation's capture of content "
    "(gen_ai.tool.call.arguments, or input.value)"
)
_HIDDEN = "__REDACTED__"
_ASKED_ID = re.compile(r"(llm\.output_messages\.\d+\.message\.tool_calls\.\d+\.tool_call)\.id")
_INTERRUPTS = ("GraphInterrupt", "ApprovalRequired", "CallDeferred")


class Node(NamedTuple):
    """A LangGraph task, as its span shows it."""

    graph: str  # the namespace of its graph
    task: str
    step: int
    position: int | None  # its place among the `Send`s
    is_addressed: bool  # the run was given a checkpoint to start from
    is_spawned: bool  # it is a `@task`


def tool_name(span: Span) -> str | None:
    """The tool that this span is a call of."""
    given = span.attributes
    kind = str(given.get("openinference.span.kind")).upper()
    is_tool = (
        kind == "TOOL"
        or (kind == "AGENT" and "tool.name" in given)  # any tool with "agent" in its name
        or given.get("gen_ai.operation.name") == "execute_tool"
        or given.get("mcp.method.name") == "tools/call"
    )
    if not is_tool:
        return None
    named = _first(span, "tool.name", "gen_ai.tool.name")
    return str(named or span.name.removeprefix("execute_tool ").removeprefix("tools/call "))


def session_id(span: Span) -> str | None:
    """The conversation that this span says that it belongs to."""
    named = _first(span, "session.id", "gen_ai.conversation.id") or _metadata(span).get("thread_id")
    return None if named is None else str(named)


def call_id(span: Span) -> str | None:
    """The id that the model gave this call."""
    named = _first(span, "gen_ai.tool.call.id", "tool_call.id", "tool.id")
    named = named or _metadata(span).get("lc_tool_call_id") or _answer(span).get("tool_call_id")
    return None if named is None else str(named)


def source_line(span: Span) -> str | None:
    """Where the code is, if the span says."""
    path = _first(span, "code.file.path", "code.filepath")
    line = _first(span, "code.line.number", "code.lineno")
    return f"{path}:{line}" if path and line else None


def given(span: Span) -> Any:
    """What a span's work was given."""
    return _data(_first(span, "gen_ai.tool.call.arguments", "input.value"))


def returned(span: Span) -> Any:
    """What it gave back."""
    return _data(_first(span, "gen_ai.tool.call.result", "output.value"))


def arguments(value: Any, secrets: list[str]) -> Args:
    """A tool's arguments. A lone one may have been recorded without its name."""
    return _NO_ARGS if value is None else by_position([plain(value, secrets)])


def ending(span: Span, secrets: list[str]) -> Ending:
    """How a tool's span ended."""
    if span.errors is not None:
        if any(error.endswith(_INTERRUPTS) for error in span.errors):
            return Ending("interrupted")
        return Ending("raised", errors=span.errors, unsent=span.refused_input)
    answer = _answer(span)
    if answer.get("status") == "error":
        return Ending("raised", errors=errors_in(str(answer.get("content"))))
    result = answer["content"] if answer else returned(span)
    return Ending("returned", NO_RESULT if result is None else plain(result, secrets))


def requests(span: Span) -> Iterator[tuple[str, Any]]:
    """The id and arguments of each call that a model's span asks for."""
    for key, value in span.attributes.items():
        if key.endswith("call.id") and (found := _ASKED_ID.fullmatch(key)):
            yield str(value), _data(span.attributes.get(f"{found[1]}.function.arguments"))
    messages = _data(span.attributes.get("gen_ai.output.messages"))
    for message in messages if isinstance(messages, list) else ():
        match message:
            case {"parts": [*parts]}:
                for part in parts:
                    match part:
                        case {"type": "tool_call", "id": str(asked)}:
                            yield asked, _data(part.get("arguments"))


def node(span: Span) -> Node | None:
    """The task that this span is a try of."""
    match _metadata(span):
        case {
            "langgraph_node": span.name,
            "langgraph_checkpoint_ns": str(namespace),
            "langgraph_step": int(step),
            "langgraph_path": [*path],
        } as metadata if not tool_name(span):
            if span.parent and _metadata(span.parent).get("langgraph_checkpoint_ns") == namespace:
                return None  # something inside the node that has its name
            graph, _, task = namespace.rpartition("|")
            index = next((part for part in path[1:3] if type(part) is int), None)
            is_addressed = bool(metadata.get("checkpoint_id"))
            return Node(
                graph, task, step, index, is_addressed, path[-1:] == [True] and len(path) > 3
            )
    return None


def _first(span: Span, *names: str) -> Any:
    values = (span.attributes.get(name) for name in names)
    return next((value for value in values if value not in (None, _HIDDEN)), None)


def _metadata(span: Span) -> dict[str, Any]:
    if not isinstance(metadata := span.attributes.get("metadata", {}), dict):
        parsed = _data(metadata)
        metadata = span.attributes["metadata"] = parsed if isinstance(parsed, dict) else {}
    return metadata


def _answer(span: Span) -> dict[str, Any]:
    """The LangChain `ToolMessage` that a tool's span returned, if that is what it returned."""
    match returned(span):
        case {"type": "tool", "data": {"content": _} as message}:
            return dict(message)
        case {"type": "tool", "content": _} as message:
            return dict(message)
    return {}


def _data(value: Any) -> Any:
    """JSON text as data. Some instrumentations write a Python dict's `repr` instead."""
    if isinstance(value, str) and value.startswith(("{", "[")):
        with suppress(orjson.JSONDecodeError):
            return orjson.loads(mend_escapes(value))
        if value.startswith("{'") and len(value) < 1 << 16:
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(mend_escapes(value))
    return value
