"""Records each call of a LangChain tool, before it is sent."""

import dis
import re
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from types import CodeType
from typing import Any

from langchain_core.messages import ToolMessage
from langchain_core.tools import BaseTool, base
from langgraph.types import Command, interrupt

from specaudit.recorder.facts import End, ToolCall
from specaudit.recorder.failures import errors_in
from specaudit.recorder.langgraph import frames
from specaudit.recorder.langgraph.frames import Frame
from specaudit.recorder.langgraph.sketch import keep_out
from specaudit.recorder.log import Log
from specaudit.recorder.patches import Patches
from specaudit.recorder.source import defined_at
from specaudit.redact import is_secret, plain, valid

_MESSAGES_SEARCHED = 200
# Bytecode that only moves values about: nothing outside the function can notice it.
_INERT = re.compile(
    r"(LOAD|BUILD|FORMAT|CONVERT|PUSH|POP|LIST|RETURN)_|STORE_FAST|COPY|RESUME|NOP|PRECALL"
    r"|KW_NAMES|MAKE_CELL|EXTENDED_ARG"
)


def tap(patches: Patches, log: Log) -> None:
    """Tap every tool, whoever calls it."""

    def run(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
        with _recorded(log, tool, tool_input, kwargs.get("tool_call_id")) as outputs:
            outputs.append(original(tool, tool_input, *args, **kwargs))
        return outputs[0]

    async def arun(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kw: Any) -> Any:
        with _recorded(log, tool, tool_input, kw.get("tool_call_id")) as outputs:
            outputs.append(await original(tool, tool_input, *args, **kw))
        return outputs[0]

    def handle(original: Any, error: BaseException, *args: Any, **kwargs: Any) -> Any:
        if (frame := frames.current()) is not None:
            frame.error = error
        return original(error, *args, **kwargs)

    patches.around(BaseTool, "run", run)
    patches.around(BaseTool, "arun", arun)
    patches.around(base, "_handle_tool_error", handle)
    patches.around(base, "_handle_validation_error", handle)


@contextmanager
def _recorded(log: Log, tool: BaseTool, given: Any, call_id: str | None) -> Iterator[list[Any]]:
    outer = frames.current()
    frame = Frame(log.new_id(), outer and outer.loop)
    secrets: list[str] = []
    with log.guard(f"a call of {valid(tool.name)}"):
        call = ToolCall(
            id=frame.id,
            tool=valid(tool.name),
            args=plain(_arguments(tool, given), secrets),
            frame=outer.id if outer else None,
            call_id=None if call_id is None else valid(str(call_id)),
            message=_asking_message(frame.loop, call_id),
            at=defined_at(_function(tool)),
            adrift=outer is None and frames.is_adrift(),
        )
        log.write(call)
        keep_out(secrets)
    outputs: list[Any] = []
    with frames.inside(frame, log, lambda error: _end(frame, tool, error, outputs, secrets)):
        yield outputs


def _function(tool: BaseTool) -> Any:
    return getattr(tool, "func", None) or getattr(tool, "coroutine", None) or tool._run


def _arguments(tool: BaseTool, given: Any) -> dict[str, Any]:
    """The caller's arguments with the defaults, and without the state that LangGraph injects."""
    if not isinstance(given, dict):
        given = {next(iter(tool.args), "input"): given}
    schema = tool.args_schema
    if isinstance(schema, dict):
        fields = schema.get("properties", {}).items()
        defaults = {n: f["default"] for n, f in fields if isinstance(f, dict) and "default" in f}
    else:
        fields = getattr(schema, "model_fields", {}).items()
        defaults = {n: f.default for n, f in fields if not (f.is_required() or f.default_factory)}
    return tool._filter_injected_args({**defaults, **given})


def _asking_message(loop: Any, call_id: str | None) -> str | None:
    """Some providers reuse call ids, so an id means one call only together with its message."""
    if loop is None or call_id is None:
        return None
    for name, channel in loop.channels.items():
        if "message" in name and channel.is_available() and isinstance(channel.get(), list | tuple):
            for message in islice(reversed(channel.get()), _MESSAGES_SEARCHED):
                if calls := getattr(message, "tool_calls", None):
                    asked = message.id and any(call["id"] == call_id for call in calls)
                    return valid(message.id) if asked else None
    return None


def _end(
    frame: Frame,
    tool: BaseTool,
    error: BaseException | None,
    outputs: list[Any],
    secrets: list[str],
) -> End:
    end = frames.ending(frame.id, error)
    if error is not None:
        end.unsent = _came_before_sending(error, tool)
        return end
    output = outputs[0]
    if isinstance(output, Command):
        messages = output.update.get("messages") if isinstance(output.update, dict) else None
        output = messages[-1] if isinstance(messages, list) and messages else None
    if isinstance(output, ToolMessage):
        if output.status == "error":
            return End(of=frame.id, how="raised", errors=errors_in(output.text))
        output = output.content
    match output:
        case [{"type": "text", "text": str(only)}]:  # as MCP tools answer
            output = only
    end.result = plain(output, secrets)
    if is_secret(tool.name) and isinstance(end.result, str):
        end.result = plain({tool.name: output}, secrets)[valid(tool.name)]
    keep_out(secrets)
    return end


def _came_before_sending(error: BaseException, tool: BaseTool) -> bool:
    """Whether the arguments were refused, or the tool's very first act was to ask a person."""
    stack = []
    link = error.__traceback__
    while link is not None:
        stack.append(link)
        link = link.tb_next
    codes = [link.tb_frame.f_code for link in stack]
    if codes[-2:] == [getattr(_function(tool), "__code__", None), interrupt.__code__]:
        return _is_first(codes[-2], stack[-2].tb_lasti)
    names = [code.co_name for code in codes]
    # Past `_run`, it is another tool's input that was refused.
    return "_parse_input" in names and not {"_run", "_arun"}.intersection(names)


def _is_first(code: CodeType, offset: int) -> bool:
    """Whether nothing can have happened in this function before the call at `offset`."""
    steps = list(dis.get_instructions(code))
    before = [step for step in steps if step.offset <= offset][:-1]
    loops_back = any("JUMP_BACKWARD" in step.opname and step.argval <= offset for step in steps)
    return not loops_back and all(_INERT.match(step.opname) for step in before)
