"""Reads spans from OTLP/JSON, Jaeger's and Tempo's exports, and the Python SDK's console."""

import base64
import re
from collections.abc import Iterator
from datetime import datetime
from functools import lru_cache
from sys import intern
from typing import Any

import msgspec
from msgspec import Struct

from specaudit.adapters.common.json_files import Document, damage, documents
from specaudit.adapters.otlp.spans import Event, Failure, Span
from specaudit.errors import Problem
from specaudit.files import OnProblem, display_name
from specaudit.journal.events import seconds
from specaudit.recorder.failures import errors_in

_SPAN_ID = re.compile(r'"span(?:Id|ID|_id)"\s*:\s*"([^"]*)"')
_ERROR_CODES = {2, "2", "STATUS_CODE_ERROR", "ERROR", "Error"}
_OK_CODES = {1, "1", "STATUS_CODE_OK", "OK", "Ok"}
_SERVER_KINDS = {2, "2", "SPAN_KIND_SERVER", "SpanKind.SERVER", "server"}
_OTHER_SIGNALS = {"resourceLogs", "resourceMetrics", "resource_logs", "resource_metrics"}
_MILLISECOND = 1_000_000
_DAMAGE = (LookupError, TypeError, AttributeError, ValueError, OverflowError, RecursionError)


# OTLP/JSON, as far as it is read. Other formats are converted to it.


class _Value(Struct, rename="camel", gc=False):
    string_value: Any = None
    int_value: int | None = None
    double_value: float | None = None
    bool_value: bool | None = None
    bytes_value: bytes | None = None
    array_value: "_Array | None" = None
    kvlist_value: "_Map | None" = None


class _Attribute(Struct, gc=False):
    key: str
    value: _Value | None = None


class _Array(Struct, gc=False):
    values: tuple[_Value | None, ...] = ()


class _Map(Struct, gc=False):
    values: tuple[_Attribute, ...] = ()


_Attributes = tuple[_Attribute, ...] | dict[str, Any] | None  # other formats have an object


class _Event(Struct, gc=False):
    name: str = ""
    attributes: _Attributes = None


class _Status(Struct, gc=False):
    code: int | str = 0
    message: str | None = None


_UNSET = _Status()


class _Span(Struct, rename="camel", gc=False):
    trace_id: str
    span_id: str
    start_time_unix_nano: int | float  # a tool such as jq may have rewritten it as 1.8e+18
    end_time_unix_nano: int | float
    name: str = ""
    kind: int | str = 0
    parent_span_id: str | None = None
    attributes: _Attributes = None
    dropped_attributes_count: int = 0
    events: tuple[_Event, ...] = ()
    status: _Status | None = None


class _Scope(Struct, gc=False):
    spans: tuple[_Span, ...] = ()


class _Resource(Struct, rename="camel", gc=False):
    scope_spans: tuple[_Scope, ...]


class _Batch(Struct, rename="camel", gc=False):
    resource_spans: tuple[_Resource, ...]


def spans_in(path: str, report: OnProblem) -> Iterator[Span]:
    """Every span of a file. Batches of logs or metrics among them are passed over."""
    name = display_name(path)
    decoder = msgspec.json.Decoder(_Batch, strict=False)
    for number, document in enumerate(documents(path, report, decoder)):
        try:
            if type(document.value) is _Batch:
                for resource in document.value.resource_spans:
                    for scope in resource.scope_spans:
                        for raw in scope.spans:
                            yield _span(name, document.line, raw)
            else:
                yield from _converted(name, document, report)
        except _DAMAGE:
            message = "this is no batch of spans from OTLP/JSON ('resourceSpans'), Jaeger or Tempo"
            report(Problem(name, document.line, message))
            if number == 0:
                return


def _converted(name: str, document: Document, report: OnProblem) -> Iterator[Span]:
    """The spans of another format, or of OTLP/JSON that is indented or has a damaged span."""
    if reason := _why_incomplete(document.value):
        message = f"the server did not return all the spans ({reason}); export whole traces"
        report(Problem(name, document.line, message))
        return
    lines: dict[str, int] = {}
    for span_id, line in document.find(_SPAN_ID) if "\n" in document.text else ():
        lines.setdefault(span_id, line)
    for raw in _in_otlp_terms(document.value):
        line = lines.get(str(raw.get("spanId")), document.line)
        try:
            yield _span(name, line, msgspec.convert(raw, _Span, strict=False))
        except _DAMAGE as error:
            report(Problem(name, line, f"a span is damaged: {damage(error)}"))


def _why_incomplete(export: Any) -> str | None:
    """Tempo's or Jaeger's own words, if it says that it left spans out."""
    match export:
        case {"trace": _, "status": "PARTIAL" | 1}:
            return str(export.get("message") or "its status is PARTIAL")
        case {"data": _, "errors": [{"msg": message}, *_]}:
            return str(message)
    return None


def _in_otlp_terms(value: Any) -> Iterator[dict[str, Any]]:
    """Each span of an export, with OTLP's fields. Raises one of `_DAMAGE` on an unknown format."""
    match value:
        case [*parts] | {"data": [*parts]}:
            for part in parts:
                yield from _in_otlp_terms({**part})
        case {"trace": dict(inner)} | {"result": dict(inner)} | {"data": dict(inner)}:
            yield from _in_otlp_terms(inner)
        case {"context": _}:
            yield _from_console(value)
        case {"traceID": _, "spans": spans}:
            yield from map(_from_jaeger, spans)
        case {"resource_spans": _}:
            yield from _in_otlp_terms(_in_camel_case(value))
        case {"resourceSpans": resources} | {"batches": resources}:
            for resource in resources:
                older = resource.get("instrumentationLibrarySpans", [])
                for scope in resource.get("scopeSpans", older):
                    yield from ({**raw} for raw in scope.get("spans", []))
        case _ if value.keys() and not value.keys() & _OTHER_SIGNALS:
            raise ValueError


def _from_console(span: dict[str, Any]) -> dict[str, Any]:
    def nanoseconds(time: str) -> int:
        return round(seconds(datetime.fromisoformat(time)) * 1e6) * 1000

    status = span["status"]
    return {
        "traceId": span["context"]["trace_id"],
        "spanId": span["context"]["span_id"],
        "parentSpanId": span["parent_id"],
        "name": span["name"],
        "kind": span.get("kind", 0),
        "startTimeUnixNano": nanoseconds(span["start_time"]),
        "endTimeUnixNano": nanoseconds(span["end_time"]),
        "attributes": span["attributes"],
        "events": span["events"],
        "status": {"code": status["status_code"], "message": status.get("description")},
    }


def _from_jaeger(span: dict[str, Any]) -> dict[str, Any]:
    def by_key(fields: Any) -> dict[str, Any]:
        return {field["key"]: field.get("value") for field in fields or ()}

    tags = by_key(span.get("tags"))
    logs = [by_key(log["fields"]) for log in span.get("logs") or ()]
    # As Jaeger does, take a span that this one follows for its parent if it is no span's child.
    references = sorted(span.get("references") or (), key=lambda one: one["refType"] != "CHILD_OF")
    parents = [r["spanID"] for r in references if r.get("traceID") in (span["traceID"], None)]
    code = "ERROR" if tags.get("error") in (True, "true") else tags.get("otel.status_code", 0)
    return {
        "traceId": span["traceID"],
        "spanId": span["spanID"],
        "parentSpanId": parents[0] if parents else span.get("parentSpanID"),
        "name": span["operationName"],
        "kind": tags.get("span.kind", 0),
        "startTimeUnixNano": int(span["startTime"]) * 1000,
        "endTimeUnixNano": (int(span["startTime"]) + int(span["duration"])) * 1000,
        "attributes": tags,
        "droppedAttributesCount": tags.get("otel.dropped_attributes_count", 0),
        "events": [{"name": log.get("event", ""), "attributes": log} for log in logs],
        "status": {"code": code, "message": tags.get("otel.status_description")},
    }


def _in_camel_case(value: Any) -> Any:
    """OTLP as protobuf prints it when it is told to keep its own field names."""
    if isinstance(value, dict):
        return {
            re.sub("_(.)", lambda found: found[1].upper(), name): _in_camel_case(item)
            for name, item in value.items()
        }
    return list(map(_in_camel_case, value)) if isinstance(value, list) else value


def _span(file: str, line: int, raw: _Span) -> Span:
    start, end = int(raw.start_time_unix_nano), int(raw.end_time_unix_nano)
    if start % _MILLISECOND == 0:
        # JavaScript rounds starts down and not ends, so work done in turn would seem to overlap.
        end -= end % _MILLISECOND
    status, attributes = raw.status or _UNSET, _attributes(raw.attributes)
    span = Span(
        file,
        line,
        _recurring_hex(raw.trace_id),
        _hex(raw.span_id),
        _parent_id(raw.parent_span_id),
        raw.name,
        start,
        end,
        attributes,
        raw.kind in _SERVER_KINDS,
        raw.dropped_attributes_count > 0,
        status.code in _OK_CODES,
    )
    if raw.events:
        span.events = [Event(event.name, _attributes(event.attributes)) for event in raw.events]
    if status.code in _ERROR_CODES or "error.type" in attributes:
        span.failure = _failure(span, status.message)
    return span


def _failure(span: Span, message: str | None) -> Failure:
    exceptions = [event.attributes for event in span.events if event.name == "exception"]
    thrown, own = exceptions[-1] if exceptions else {}, span.attributes
    named = thrown.get("exception.type") or own.get("error.type")
    code = own.get("http.response.status_code") or own.get("http.status_code")
    said = (message, thrown.get("exception.message"), thrown.get("exception.stacktrace"))
    text = "\n".join(str(part) for part in said if part)
    errors = (*(str(one) for one in (named, code) if one), *errors_in(text.partition("\n")[0]))
    return Failure(errors, text)


def _hex(id: str) -> str:
    """OTLP/JSON has ids in hex, but protobuf's own JSON printer writes them in base64."""
    return base64.b64decode(id).hex() if id[-1:] == "=" else id.lower().removeprefix("0x")


_recurring_hex = lru_cache(maxsize=256)(_hex)  # so that siblings share one string


@lru_cache(maxsize=256)
def _parent_id(written: str | None) -> str | None:
    id = _hex(written or "")
    return id if id.strip("0") else None  # some exporters give a root a parent of zeros


def _attributes(attributes: _Attributes) -> dict[str, Any]:
    if not isinstance(attributes, tuple):
        return attributes or {}
    # The same few names recur in every span, and can take more memory than their values.
    return {
        intern(a.key): a.value and (a.value.string_value or _plain(a.value)) for a in attributes
    }


def _plain(value: _Value | None) -> Any:
    if value is None:
        return None
    if value.array_value is not None:
        return list(map(_plain, value.array_value.values))
    if value.kvlist_value is not None:
        return _attributes(value.kvlist_value.values)
    if value.bytes_value is not None:
        return value.bytes_value.decode(errors="replace")
    for scalar in (value.int_value, value.double_value, value.bool_value):
        if scalar is not None:
            return scalar
    return value.string_value
