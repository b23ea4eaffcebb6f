"""Reads OTLP/JSON, or what the Python SDK prints, into spans."""

import base64
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

import msgspec
from msgspec import Struct

from specaudit.adapters.common.json_files import Document, damage, documents
from specaudit.errors import Problem
from specaudit.files import OnProblem, display_name
from specaudit.journal.events import seconds
from specaudit.recorder.failures import errors_in

_SPAN_ID = re.compile(r'"spanId"\s*:\s*"([^"]*)"')
# Prompts and completions make up most of a trace, and only the calls that they ask for are read.
_UNREAD = ("llm.input_messages", "llm.tools", "gen_ai.input", "gen_ai.prompt", "retrieval.")


class _Attribute(Struct):
    key: str
    value: dict[str, Any] | None = None


class _Event(Struct):
    name: str = ""
    attributes: list[_Attribute] = []


class _Status(Struct):
    code: int | str = 0
    message: str = ""


class _Span(Struct, rename="camel"):
    trace_id: str
    span_id: str
    start_time_unix_nano: int
    end_time_unix_nano: int
    name: str = ""
    parent_span_id: str | None = None
    attributes: list[_Attribute] = []
    events: list[_Event] = []
    status: _Status | None = None


@dataclass(eq=False, slots=True)
class Span:
    """A span. Times are in nanoseconds."""

    file: str
    line: int
    trace: str
    id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    errors: tuple[str, ...] | None  # None unless it failed
    refused_input: bool = False  # its stack trace ends where LangChain validates arguments
    parent: "Span | None" = None
    children: list["Span"] = field(default_factory=list)


def spans_in(path: str, report: OnProblem) -> Iterator[Span]:
    """Every span of a file. Batches of logs or metrics among them are passed over."""
    name = display_name(path)
    for number, document in enumerate(documents(path, report)):
        try:
            raws = list(_raw_spans(document.value))
        except (LookupError, TypeError, AttributeError, ValueError):
            message = "this is no OTLP/JSON batch of spans (an object with 'resourceSpans')"
            report(Problem(name, document.line, message))
            if number == 0:
                return
            continue
        lines = _lines(document)
        for raw in raws:
            line = lines.get(str(raw.get("spanId")), document.line)
            try:
                yield _span(name, line, msgspec.convert(raw, _Span, strict=False))
            except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
                report(Problem(name, line, f"a span is damaged: {damage(error)}"))


def _raw_spans(batch: Any) -> Iterator[dict[str, Any]]:
    if isinstance(batch, list):
        for one in batch:
            yield from _raw_spans({**one})
    elif "context" in batch:
        yield _from_console(batch)
    elif not batch.keys() & {"resourceLogs", "resourceMetrics"} and batch:
        for resource in batch["batches"] if "batches" in batch else batch["resourceSpans"]:
            for scope in resource.get(
                "scopeSpans", resource.get("instrumentationLibrarySpans", [])
            ):
                yield from ({**raw} for raw in scope.get("spans", []))


def _from_console(span: dict[str, Any]) -> dict[str, Any]:
    """A span as the Python SDK's `ConsoleSpanExporter` prints it, in OTLP's terms."""

    def listed(holder: dict[str, Any]) -> list[dict[str, Any]]:
        return [{"key": k, "value": {"": v}} for k, v in (holder["attributes"] or {}).items()]

    def nanoseconds(time: str) -> int:
        return round(seconds(datetime.fromisoformat(time)) * 1e6) * 1000

    status = span["status"]
    return {
        "traceId": span["context"]["trace_id"],
        "spanId": span["context"]["span_id"],
        "parentSpanId": span["parent_id"],
        "name": span["name"],
        "startTimeUnixNano": nanoseconds(span["start_time"]),
        "endTimeUnixNano": nanoseconds(span["end_time"]),
        "attributes": listed(span),
        "events": [{"name": one["name"], "attributes": listed(one)} for one in span["events"]],
        "status": {"code": status["status_code"], "message": status.get("description", "")},
    }


def _lines(document: Document) -> dict[str, int]:
    """The line of each span's id, in a batch that is spread over lines."""
    lines: dict[str, int] = {}
    for span_id, line in document.find(_SPAN_ID) if "\n" in document.text else ():
        lines.setdefault(span_id, line)
    return lines


def _span(file: str, line: int, raw: _Span) -> Span:
    attributes = _attributes(raw.attributes)
    status = raw.status or _Status()
    errors = None
    if (
        str(status.code).upper() in ("2", "STATUS_CODE_ERROR", "ERROR")
        or "error.type" in attributes
    ):
        thrown = [
            _attributes(event.attributes) for event in raw.events if event.name == "exception"
        ]
        named = thrown[-1].get("exception.type") if thrown else attributes.get("error.type")
        code = attributes.get("http.response.status_code")
        errors = (*(str(one) for one in (named, code) if one), *errors_in(status.message))
    start, end = raw.start_time_unix_nano, raw.end_time_unix_nano
    ids = _hex(raw.trace_id), _hex(raw.span_id), _hex(raw.parent_span_id or "") or None
    refused = "in _parse_input" in status.message and not re.search("in _a?run\n", status.message)
    return Span(file, line, *ids, raw.name, start, max(start, end), attributes, errors, refused)


def _hex(id: str) -> str:
    """OTLP/JSON has ids in hex, but protobuf's own JSON printer writes them in base64."""
    return base64.b64decode(id).hex() if id.endswith("=") else id.lower().removeprefix("0x")


def _attributes(attributes: list[_Attribute]) -> dict[str, Any]:
    return {one.key: _value(one.value) for one in attributes if not one.key.startswith(_UNREAD)}


def _value(typed: dict[str, Any] | None) -> Any:
    kind, value = next(iter((typed or {"": None}).items()))
    if kind == "intValue":
        return int(value)
    if kind == "arrayValue":
        return [_value(item) for item in value.get("values", [])]
    if kind == "kvlistValue":
        return {item["key"]: _value(item.get("value")) for item in value.get("values", [])}
    return value
