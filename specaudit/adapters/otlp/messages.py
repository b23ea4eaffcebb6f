"""What a model was told and what it asked for, in whichever form a framework records messages."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from specaudit.adapters.otlp.attributes import first_of, in_events, may_lack_attributes, parsed
from specaudit.adapters.otlp.frameworks import FRAMEWORKS
from specaudit.adapters.otlp.spans import Span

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
        return list(_requests(self.replies))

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
    if may_lack_attributes(span):
        keys = [key for key in keys or span.keys.prompt if not key.endswith("*")]
    messages = list(_messages(_content(span, span.keys.prompt if keys is None else keys)))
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
    return list(_requests(reply)) if reply else None


def reply_text(span: Span) -> str:
    """The words of the reply in a model's span."""
    return text_of(_content(span, span.keys.reply))


def text_of(content: Any) -> str:
    """The words of a message. A tool's result may be part of one, and is left out."""

    def is_result(part: dict[str, Any]) -> bool:
        return bool(part.keys() & _RESULT_PARTS) or "tool" in str(part.get("type"))

    def words(part: dict[str, Any]) -> str | None:
        return next((part[k] for k in ("content", "text") if isinstance(part.get(k), str)), None)

    parts = _objects(content, lambda part: is_result(part) or words(part))
    return "\n".join(str(words(part)) for part in parts if not is_result(part))


def _content(span: Span, keys: list[str]) -> Any:
    for key in keys:
        if "/" in key:  # the event's name may be all that gives a message's role
            events = ((name.split("."), parsed(value)) for name, value in in_events(span, key))
            found = [{"role": n[1], "content": v} if n[-1] == "message" else v for n, v in events]
        elif key.endswith("*"):
            found = _unflattened(span.attributes, key[:-1])
        else:
            found = parsed(first_of(span, [key]))
        if found:
            return found
    return None


def _unflattened(attributes: dict[str, Any], prefix: str) -> Any:
    """OpenInference's `PREFIX.0.message.role` and the like, as nested objects."""
    tree: dict[str, Any] = {}
    for name, value in attributes.items():
        if name.startswith(prefix) and value != "__REDACTED__":
            *path, last = name[len(prefix) :].split(".")
            holder = tree
            for step in path:
                if not isinstance(holder.get(step), dict):
                    holder[step] = {}
                holder = holder[step]
            holder[last] = value
    return tree


def _objects(value: Any, is_wanted: Any) -> Iterator[dict[str, Any]]:
    """The outermost objects in a value that pass a test, in order."""
    waiting = [value]
    while waiting:
        value = waiting.pop()
        if isinstance(value, dict) and is_wanted(value):
            yield value
        elif isinstance(value, dict | list):
            waiting += reversed(value.values() if isinstance(value, dict) else value)


def _role(message: dict[str, Any]) -> str | None:
    role = message.get("role") or message.get("type")
    if role == "function_call":  # an item of OpenAI's Responses API
        return "assistant"
    return str(role) if "role" in message or role in ("human", "ai") else None


def _messages(content: Any) -> Iterator[tuple[str | None, dict[str, Any]]]:
    return ((_role(message), message) for message in _objects(content, _role))


def _request(value: dict[str, Any]) -> Request | None:
    inner = value["function"] if isinstance(value.get("function"), dict) else value
    name = inner.get("name") or inner.get("toolName")
    args = next((key for key in ("arguments", "args", "input") if key in inner), None)
    if not isinstance(name, str) or args is None:
        return None
    ids = (value.get(key) for key in ("call_id", "toolCallId", "toolUseId", "id"))
    return Request(next((str(one) for one in ids if one), None), name, parsed(inner[args]))


def _requests(content: Any) -> Iterator[Request]:
    seen = set()  # LangChain's messages hold each call twice
    for request in filter(None, map(_request, _objects(content, _request))):
        if request.id is None or request.id not in seen:
            seen.add(request.id)
            yield request
    for message in _objects(content, lambda one: isinstance(one.get("content"), str)):
        for tool, args in _REACT_ACTION.findall(message["content"]):
            yield Request(None, tool, parsed(args))
