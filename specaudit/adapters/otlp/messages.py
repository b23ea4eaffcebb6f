"""What a model was told and what it asked for, in whichever form a framework records messages."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from specaudit.adapters.otlp import attributes
from specaudit.adapters.otlp.attributes import parsed
from specaudit.adapters.otlp.frameworks import FRAMEWORKS
from specaudit.adapters.otlp.spans import Span

_Found = TypeVar("_Found")

_USER_ROLES = ("user", "human")
_MODEL_ROLES = ("assistant", "ai", "model", "tool-call")
_RESULT_PARTS = {"toolResult", "function_response", "functionResponse", "tool_use_id"}
_RETRY_PROMPTS = {re.compile(p): why for one in FRAMEWORKS for p, why in one.retry_prompts.items()}
_REACT_ACTION = re.compile(r"(?m)^Action: *(.+?) *\nAction Input: *(.*)")
_WORD = re.compile(r"[A-Za-z\d]+")


class Request(NamedTuple):
    """A call that a model asked for."""

    id: str | None
    tool: str
    args: Any


class History(NamedTuple):
    """The conversation so far, as a model was given it."""

    prompts: tuple[str, ...]  # what the user said
    retry: str | None  # what it means that the framework, and not the user, spoke last
    replies: list[Any]  # the model's own earlier messages

    @property
    def requests(self) -> list[Request]:
        """The calls that the model had asked for."""
        return _requests(self.replies)

    def times_asked(self, tool: str, args: Any) -> int:
        """How many of the model's messages asked for this call, be it as data, text or code."""
        values = args.values() if isinstance(args, dict) else ()
        plain = [value for value in values if isinstance(value, str | int) and value is not True]
        # Escapes differ between forms, so only the first line of a text is looked for.
        heads = (re.split(r"[^ -~]", str(value or ""))[0] for value in plain)
        words = _WORD.findall(" ".join((tool.lower(), *heads)).lower())
        return sum(
            all(word in said for word in words) for said in (str(r).lower() for r in self.replies)
        )


def history(span: Span, keys: list[str] | None = None) -> History | None:
    """What a model's span was given, if it holds that whole."""
    keys = keys or span.keys.prompt
    if attributes.may_lack_attributes(span):
        keys = [key for key in keys if not key.endswith("*")]
    messages = _find(_content(span, keys), _message)
    prompts, retry = [], None
    for role, message in messages:
        if role in _USER_ROLES and (said := text_of(message)):
            retry = next((why for sign, why in _RETRY_PROMPTS.items() if sign.search(said)), None)
            prompts += [] if retry else [said]
    replies = [message for role, message in messages if role in _MODEL_ROLES]
    return History(tuple(prompts), retry, replies) if prompts or retry else None


def requests(span: Span) -> list[Request] | None:
    """The calls that a model's span asks for. None if it does not hold the model's reply."""
    reply = _content(span, span.keys.reply)
    return _requests(reply) if reply else None


def reply_text(span: Span) -> str:
    """The words of the reply in a model's span."""
    return text_of(_content(span, span.keys.reply))


def text_of(content: Any) -> str:
    """The words of a message. A tool's result may be part of one, and is left out."""
    return "\n".join(filter(None, _find(content, _words)))


def _content(span: Span, keys: list[str]) -> Any:
    for key in keys:
        if "/" in key:  # the event's name may be all that gives a message's role
            events = ((e.name.split("."), parsed(v)) for e, v in attributes.in_events(span, key))
            found = [{"role": n[1], "content": v} if n[-1] == "message" else v for n, v in events]
        elif key.endswith("*"):
            found = _unflattened(attributes.with_prefix(span, key))
        else:
            found = parsed(attributes.first_of(span, [key]))
        if found:
            return found
    return None


def _unflattened(flat: list[tuple[str, Any]]) -> Any:
    """OpenInference's `0.message.role` and the like, as nested objects."""
    tree: dict[str, Any] = {}
    for name, value in flat:
        if value != "__REDACTED__":
            *path, last = name.split(".")
            holder = tree
            for step in path:
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder[last] = value
    return tree


def _find(content: Any, read: Callable[[dict[str, Any]], _Found | None]) -> list[_Found]:
    """What `read` makes of each object, in order. Where it gives None, look inside the object."""
    found, waiting = [], [content]
    while waiting:
        value = waiting.pop()
        if type(value) is list:
            waiting += reversed(value)
        elif type(value) is dict:
            if (item := read(value)) is None:
                waiting += reversed(value.values())
            else:
                found.append(item)
    return found


def _words(part: dict[str, Any]) -> str | None:
    if not _RESULT_PARTS.isdisjoint(part) or "tool" in str(part.get("type")):
        return ""
    return next((part[k] for k in ("content", "text") if isinstance(part.get(k), str)), "") or None


def _message(message: dict[str, Any]) -> tuple[str, dict[str, Any]] | None:
    role = message.get("role") or message.get("type")
    if role == "function_call":  # an item of OpenAI's Responses API
        return "assistant", message
    return (str(role), message) if "role" in message or role in ("human", "ai") else None


def _request(value: dict[str, Any]) -> Request | None:
    inner = value["function"] if type(value.get("function")) is dict else value
    name = inner.get("name") or inner.get("toolName")
    if not isinstance(name, str):
        return None
    args = next((key for key in ("arguments", "args", "input") if key in inner), None)
    id = (
        value.get("call_id") or value.get("toolCallId") or value.get("toolUseId") or value.get("id")
    )
    return Request(str(id) if id else None, name, parsed(inner[args])) if args else None


def _requests(content: Any) -> list[Request]:
    if found := _find(content, _request):
        # LangChain's messages hold each call twice.
        return list({one.id or position: one for position, one in enumerate(found)}.values())
    # A model that has no tool calls of its own writes them as text.
    actions = _REACT_ACTION.findall(text_of(content))
    return [Request(None, tool, parsed(args)) for tool, args in actions]
