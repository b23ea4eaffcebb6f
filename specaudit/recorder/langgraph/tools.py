"""Records each call of a LangChain tool, before it is sent."""

import asyncio
import dis
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import islice
from time import sleep
from types import CodeType
from typing import Any

from langchain_core.messages.tool import ToolMessage
from langchain_core.tools.base import BaseTool

from specaudit.recorder import actors, seam
from specaudit.recorder.actors import LiveFrame
from specaudit.recorder.facts import End, ToolCall
from specaudit.recorder.failures import errors_in
from specaudit.recorder.langgraph.sketch import keep_out
from specaudit.recorder.log import log
from specaudit.recorder.source import defined_at
from specaudit.recorder.taps import around, before
from specaudit.redact import encodable, fields_of, is_secret, redacted

_MESSAGES_SEARCHED = 200
# Bytecode that only moves values about: nothing outside the function can notice it.
_INERT = re.compile(
    r"(LOAD|BUILD|FORMAT|CONVERT|PUSH|POP|LIST|RETURN)_|STORE_FAST|COPY|RESUME|NOP|PRECALL"
    r"|KW_NAMES|MAKE_CELL|EXTENDED_ARG"
)


@around("langchain_core.tools.base:BaseTool.run")
def _call(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kwargs: Any) -> Any:
    call = _LiveToolCall(tool, tool_input, kwargs.get("tool_call_id"))
    with call.recorded():
        call.output = original(tool, tool_input, *args, **kwargs)
    if call.fault:
        sleep(call.fault.strike(seam.PLAIN_ERRORS))
    return call.output


@around("langchain_core.tools.base:BaseTool.arun")
async def _acall(original: Any, tool: BaseTool, /, tool_input: Any, *args: Any, **kw: Any) -> Any:
    call = _LiveToolCall(tool, tool_input, kw.get("tool_call_id"))
    with call.recorded():
        call.output = await original(tool, tool_input, *args, **kw)
    if call.fault and (delay := call.fault.strike(seam.PLAIN_ERRORS)):
        await asyncio.sleep(delay)
    return call.output


@before("langchain_core.tools.base:_handle_tool_error")
@before("langchain_core.tools.base:_handle_validation_error")
def _turns_into_text(error: BaseException, *_: Any, **__: Any) -> None:
    if isinstance(frame := actors.frames.get(), LiveFrame):
        frame.error = error


class _LiveToolCall:
    """One call of a tool. It is recorded as it is made."""

    def __init__(self, tool: BaseTool, given: Any, call_id: str | None) -> None:
        self.output: Any = None
        self.fault: seam.Fault | None = None
        self._tool = tool
        self._frame = LiveFrame(log.new_id(), loop=actors.graph_loop())
        self._secrets: list[str] = []
        fact = None
        with log.guard(f"a call of {tool.name}"):
            fact = self._describe(given, call_id)
        if fact:
            self.fault = seam.offer(fact)
            log.write(fact)

    def _describe(self, given: Any, call_id: str | None) -> ToolCall:
        args = redacted(_arguments(self._tool, given), self._secrets)
        keep_out(self._secrets)
        fact = actors.stamp(ToolCall(id=self._frame.id, tool=encodable(self._tool.name), args=args))
        fact.called_at, fact.at = fact.at, defined_at(_function(self._tool))
        fact.adrift = fact.frame is None and actors.is_adrift()
        if call_id is not None:
            fact.call_id = encodable(str(call_id))
            _read_conversation(fact, _messages(self._frame.loop), call_id)
        return fact

    @contextmanager
    def recorded(self) -> Iterator[None]:
        with actors.in_frame(self._frame, self._end):
            if self.fault and self.fault.comes_first:
                raise ConnectionError(f"{self._tool.name} is unavailable")
            yield

    def _end(self, frame: LiveFrame) -> End:
        end = actors.ending(frame.id, frame.error)
        if frame.error is not None:
            is_refused = bool(self.fault and self.fault.comes_first)
            end.unsent = is_refused or _came_before_sending(frame.error, self._tool)
            return end
        output, end.in_state = self.output, frame.wrote_state
        if isinstance(output, _from_langgraph("Command") or ()):
            update = fields_of(output.update) or {}
            end.in_state |= any(name != "messages" for name in update)
            end.handoff = output.graph == output.PARENT
            messages = update.get("messages")
            output = messages[-1] if isinstance(messages, list) and messages else None
        if isinstance(output, ToolMessage):
            if output.status == "error":
                return End(of=frame.id, how="raised", errors=errors_in(output.text))
            output = output.content
        match output:
            case [{"type": "text", "text": str(only)}]:  # as MCP tools answer
                output = only
        name = self._tool.name
        end.result = redacted(output, self._secrets)
        if is_secret(name) and isinstance(end.result, str):
            end.result = redacted({name: output}, self._secrets)[encodable(name)]
        keep_out(self._secrets)
        return end


def _from_langgraph(name: str) -> Any:
    """A program may have tools and no LangGraph."""
    return getattr(sys.modules.get("langgraph.types"), name, None)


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


def _messages(loop: Any) -> Iterator[Sequence[Any]]:
    for name, channel in loop.channels.items() if loop else ():
        if "message" in name and channel.is_available() and isinstance(channel.get(), list | tuple):
            yield channel.get()


def _read_conversation(fact: ToolCall, channels: Iterator[Sequence[Any]], call_id: str) -> None:
    """Note which message asked for a call, and what the model knew when it did."""
    for messages in channels:
        recent = islice(reversed(messages), _MESSAGES_SEARCHED)
        for message in recent:
            if calls := getattr(message, "tool_calls", None):
                # Some providers reuse call ids, so an id means one call only with its message.
                if any(call["id"] == call_id for call in calls):
                    fact.message = encodable(message.id) if message.id else None
                    _read_earlier(fact, list(recent))
                return
            if isinstance(message, ToolMessage) and message.tool_call_id == call_id:
                fact.rejected = message.status == "error"


def _read_earlier(fact: ToolCall, newest_first: list[Any]) -> None:
    asked = {
        call["id"]
        for message in newest_first
        for call in getattr(message, "tool_calls", None) or ()
        if call["name"] == fact.tool
    }
    seen: list[str] = []
    for message in newest_first:
        is_result = isinstance(message, ToolMessage)
        if is_result and (message.tool_call_id in asked or message.name == fact.tool):
            seen.append(encodable(message.tool_call_id))
        elif not seen:
            is_prompt = getattr(message, "type", None) in ("human", "system")
            fact.prompted |= is_prompt or (is_result and message.status == "error")
    fact.seen = tuple(reversed(seen))


def _came_before_sending(error: BaseException, tool: BaseTool) -> bool:
    """Whether the arguments were refused, or the tool's very first act was to ask a person."""
    stack = []
    link = error.__traceback__
    while link is not None:
        stack.append(link)
        link = link.tb_next
    codes = [link.tb_frame.f_code for link in stack]
    callers = (_function(tool), _from_langgraph("interrupt"))
    if codes[-2:] == [getattr(function, "__code__", None) for function in callers]:
        return _is_first(codes[-2], stack[-2].tb_lasti)
    names = [code.co_name for code in codes]
    # Past the tool's own `_run`, it is another tool's input that was refused.
    return "_parse_input" in names and not {"_run", "_arun"}.intersection(names)


def _is_first(code: CodeType, offset: int) -> bool:
    """Whether nothing can have happened in this function before the call at `offset`."""
    steps = list(dis.get_instructions(code))
    before = [step for step in steps if step.offset <= offset][:-1]
    loops_back = any("JUMP_BACKWARD" in step.opname and step.argval <= offset for step in steps)
    return not loops_back and all(_INERT.match(step.opname) for step in before)
