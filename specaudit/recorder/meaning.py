"""What a recorded request means: whether it only reads, how it ended, and what it undoes.

`check` and `provoke` both judge requests here. It sits beside the recorder because `provoke` must
know a read before it is sent.
"""

import json
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Literal

from msgspec import Struct

from specaudit.config.policy import EffectPolicy, Policy
from specaudit.journal.events import EffectClass, Outcome
from specaudit.recorder.facts import Fact, Receipt, Reply, Request

Kind = Literal["read", "model", "telemetry", "write"]

_SAFE_METHODS = {"GET", "HEAD", "OPTIONS", "TRACE", "CONNECT", "PROPFIND", "REPORT", "QUERY"}
_MODEL = re.compile(
    r"/(chat/)?completions$|/(v\d+|openai|\*)/responses(/(compact|input_tokens))?$"
    r"|/(embeddings?|embed|rerank|moderations|count_tokens|tokenize)$"
    r"|/audio/(speech|transcriptions|translations)$|/images/(generations|edits|variations)$"
    r"|:((stream)?generateContent|(batch)?embedContents?|countTokens|(stream)?(raw)?predict)$"
    r"|/model/.+/(invoke|converse)(-stream|-with-response-stream)?$"
    r"|anthropic.*/messages$|cohere.*/chat$",
    re.IGNORECASE,
)
# These paths are too common to mean a model by themselves: the request must also name one.
_MODEL_IF_NAMED = re.compile(r"/(messages|responses|chat|generate)$")
_TELEMETRY = re.compile(
    r"/v1/(traces|metrics|logs)$|/traces/ingest$|/api/public/(ingestion|otel)|/runs/multipart$"
    r"|/api/[^/]+/(envelope|store)/?$|/api/v2/spans$|/v0\.\d/traces$|/loki/api/"
    r"|[ .](smith\.langchain|posthog|datadoghq|newrelic)\.com/|[ .](sentry\.io|honeycomb\.io)/"
    r"|[ .]telemetry\."
)
_TOKEN = re.compile(r"(?i)/((access_)?token|log[-_]?in|sign[-_]?in|authenticate)/?$")
_READING_VERBS = (
    "get|list|search|query|describe|lookup|find|fetch|read|retrieve|count|validate|preview"
    "|estimate|info|history|mget|msearch"
)
# A method of an RPC, as in `users.list` or `:batchGet`, or one of the few verbs that read even
# at the end of a path. `/list` and `/history` may well be collections.
_READING_PATH = re.compile(
    rf"[:.](?:batch|run)?(?i:{_READING_VERBS}|test|ping|replies|members)(?:[A-Z]\w*)?$"
    r"|/(?:get|list)[A-Z]\w*$"
    r"|/_?(?:m?search|query|lookup|m?get|find|_count)/?$"
)
_CREATING = re.compile(r"(?i)(or|and)_?(create|update|set|add|delete|insert|replace)")
_AWS_READ = re.compile(
    r"(Batch|Transact)?(Get|List|Describe|Head|Query|Scan|Select|Search|Lookup|Receive|Assume"
    r"|Decrypt|Encrypt|Detect|Validate|Estimate|PutMetricData|PutLogEvents)"
)
_JSONRPC_READ = re.compile(
    r"(initialize|ping|notifications/.*|completion/complete|logging/setLevel|server/discover"
    r"|resources/(un)?subscribe|eth_(call|blockNumber|chainId|estimateGas|gasPrice)"
    rf"|(.*[/._])?({_READING_VERBS})([A-Z_]\w*)?)$"
)
_UNDOING = re.compile(
    r"(?i)(?<![a-z])(cancel|refund|void|release|revoke|delete|remove|undo|revers|rollback|abort"
    r"|terminate|unbook)"
)
# 501, 503 and 505 turn a request away, and 301, 307 and 308 ask for it elsewhere.
_NOT_APPLIED = {301, 307, 308, 501, 503, 505}
_CLIENT_LEFT = 499


class Exchange(Struct, eq=False):
    """One attempt at a request, with as much of its reply as was recorded."""

    request: Request
    reply: Reply | None = None
    receipt: Receipt | None = None

    @property
    def outcome(self) -> Outcome:
        """`failed` only where it is certain that nothing was applied."""
        reply = self.reply
        if reply is None or reply.status is None:
            return "failed" if reply and reply.unsent else "unknown"
        if reply.unsent or (self.receipt and self.receipt.refused):
            return "failed"
        return outcome_of(reply.status)


def outcome_of(status: int) -> Outcome:
    """What an HTTP status shows. After a 500, 502 or 504 the request may have been applied."""
    if status in _NOT_APPLIED or 400 <= status < _CLIENT_LEFT:
        return "failed"
    return "ok" if status < 400 else "unknown"


def exchanges(facts: Iterable[Fact]) -> dict[str, Exchange]:
    """Each request with its reply, by the request's id."""
    found: dict[str, Exchange] = {}
    for fact in facts:
        if type(fact) is Request:
            found[fact.id] = Exchange(fact)
        elif type(fact) is Reply and fact.of in found:
            found[fact.of].reply = fact
        elif type(fact) is Receipt and fact.of in found:
            found[fact.of].receipt = fact
    return found


def effect_of(request: Request) -> str:
    """The name that a report and a policy use: `METHOD HOST/PATH`, and any operation."""
    return f"{request.effect} {request.operation}" if request.operation else request.effect


def entry_of(request: Request, policy: Policy) -> EffectPolicy | None:
    """The policy's table for a request. One that matches every name was not written for reads."""
    entry = policy.effect(effect_of(request))
    if kind_of(request) == "write":
        return entry or policy.effect(request.effect)
    return None if entry is policy.effect("") else entry


def kind_of(request: Request) -> Kind:
    """What a request is for, going by its protocol's conventions alone."""
    kind = _kind(request.method, request.effect, request.protocol, request.operation)
    if kind == "write" and request.fields:
        if "model" in request.fields and _MODEL_IF_NAMED.search(request.effect):
            return "model"
        if "grant_type" in request.fields:
            return "read"
    return kind


def may_write(effect: str) -> bool:
    """Whether `METHOD HOST/PATH`, of which nothing else is known, may change something."""
    return _kind(effect.partition(" ")[0], effect, None, None) == "write"


@lru_cache(maxsize=4096)
def _kind(method: str, effect: str, protocol: str | None, operation: str | None) -> Kind:
    if method == "POST" and _MODEL.search(effect):
        return "model"
    if protocol == "jsonrpc":  # with no operation, it is the answer to a server's question
        is_read = not operation or ("call " not in operation and _JSONRPC_READ.match(operation))
        return "read" if is_read else "write"
    if protocol == "aws" and operation:
        return "read" if _AWS_READ.match(operation.rpartition(".")[2]) else "write"
    if protocol == "graphql" and operation:
        return "write" if operation.startswith("mutation") else "read"
    if method in _SAFE_METHODS:
        return "read"
    if _TELEMETRY.search(effect):
        return "telemetry"
    path = effect.partition("/")[2]
    is_read = _TOKEN.search(effect) or (
        _READING_PATH.search(f"/{path}") and not _CREATING.search(path.rpartition("/")[2])
    )
    return "read" if method == "POST" and is_read else "write"


def is_read(request: Request, policy: Policy, read_only: Iterable[str] = ()) -> bool:
    """Whether it is pure. `read_only` has the tools that MCP servers listed with that hint."""
    entry = entry_of(request, policy)
    if entry is not None and (entry.effect_class is not None or entry.same_as is not None):
        return entry.effect_class is EffectClass.PURE
    tool = (request.operation or "").partition("tools/call ")[2]
    return kind_of(request) != "write" or (bool(tool) and tool in read_only)


def is_idempotent(request: Request) -> bool:
    """Whether HTTP promises that sending it again changes nothing more."""
    return request.method in ("PUT", "DELETE")


def is_undo(request: Request) -> bool:
    """Whether it is a DELETE, or its operation or the end of its path is an undoing verb."""
    words = request.operation or request.effect.rstrip("/*").rpartition("/")[2]
    return request.method == "DELETE" or bool(_UNDOING.search(words) and "/" in request.effect)


class Undos:
    """Finds the call that an undo names, by an id that the call returned or by its URL."""

    def __init__(self) -> None:
        self._by_name: dict[tuple[str, str], Exchange] = {}

    def add(self, made: Exchange) -> None:
        """Note a request that may be undone later."""
        request, ids = made.request, made.receipt.ids if made.receipt else {}
        names = [name.lstrip("~@") for name in ids.values()]
        if request.method == "PUT" and request.path:
            names.append(request.path)
        for name in names if made.outcome != "failed" else ():
            self._by_name[request.host, name] = made

    def target(self, undo: Request) -> Exchange | None:
        """The latest request that this one names."""
        values = (value.lstrip("~@") for value in undo.fields.values())
        for name in (undo.path, undo.last, undo.before_last, *reversed(undo.path_ids), *values):
            if name is not None and (undo.host, name) in self._by_name:
                return self._by_name[undo.host, name]
        return None


def policy_line(effect: str, setting: str = 'class = "pure"') -> str:
    """What to add to `specaudit.toml` to give an effect this setting."""
    return f"{setting} under [effects.{json.dumps(effect, ensure_ascii=False)}]"
