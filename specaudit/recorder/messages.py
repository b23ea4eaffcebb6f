"""Turns a request and its reply into facts that hold names and digests, and no content."""

import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from operator import itemgetter
from time import time
from typing import Any
from urllib.parse import parse_qsl, unquote

import msgspec

from specaudit.recorder import seam
from specaudit.recorder.facts import MOST_FIELDS, Receipt, Request
from specaudit.recorder.log import kept, log
from specaudit.redact import encodable, is_secret, keyed_digest, leaves

MOST_BYTES = 256 << 10  # of a body whose fields are looked at
_LONGEST_NAME = 255
_GZIP = b"\x1f\x8b"
_GZIP_HEADER = 10  # bytes
_RECENT = 600  # seconds within which a time may be "now", and so differ in a retry

Fields = list[tuple[str, str]]
Description = tuple[Request, set[str]]  # a fact, and the values in its request

_VERSION = re.compile(
    r"v?\d+\.\d+|v\d+([a-z]+\d*)?|\d{4}-\d\d-\d\d|oauth\d|saml2|s3|ec2|i18n|a2a|b2[bc]"
)
_WORDS = re.compile(r"[$_.~-]{0,2}[A-Za-z][a-z]{0,19}([_.:-][A-Za-z][a-z]{0,19}|[A-Z][a-z]{1,19})*")
# After one of these, a word is taken for somebody's name unless it is one of the next.
_PEOPLE = re.compile(
    r"(?i)(user|customer|member|patient|employee|student|contact|profile|account|subscriber"
    r"|collaborator|follower|author|guest|tenant|org|organization|repo)s|people|following"
)
_ABOUT_PEOPLE = re.compile(
    r"(?i)me|self|current|all|v\d\w*|_?(search|query|lookup|find|list|get|count|info|validate|batch"
    r"|bulk|create|new|add|update|upsert|edit|merge|import|export|sync|invite|register|sign|log"
    r"|auth|token|password|reset|verify|confirm|notify|send|track|identify|(de)?activate|cancel"
    r"|delete|remove|revoke|refund|release|(un)?subscribe|transfer|charge|balance|settings)"
    r"(s|in|out|up|enticate|(?-i:[A-Z_.-]).*)?"
)
_KEY_HEADER = re.compile(r"(idempoten|dedup).*(key|token|id)$|^(paypal|repeatability)-request-id$")
_KEY_FIELD = re.compile(
    r"(?i:idempoten[a-z]*[_-]?(key|token|id)|dedup[a-z]*[_-]?(key|id))$"
    r"|(^|\.)([Cc]lient(Request)?Token|CallerReference)$"
)
_ID_FIELD = re.compile(
    r"(^|[._-])(?i:id|sid|uuid|guid|gid|ts|arn|key|number|ref|reference|receipt|confirmation)$"
    r"|[a-z](Id|ID|Sid|Arn|Key|Number|Handle)$|(^|\.)(url|self|name|code|token|result)$"
)
_NO_RECEIPT = re.compile(r"(?i)(request|trace|correlation|span)[_-]?id$|^error")
_PRIVATE_ID = re.compile(r"(?i)session|(key|number|handle)$")
_PRIVATE_ROUTE = re.compile(r"(?i)session|token|login|auth|keys?\b|secret|password")
_VOLATILE = re.compile(
    r"\b(?=[0-9a-fA-F]{4})(?:(?P<uuid>[0-9a-fA-F]{8}(?:-?[0-9a-fA-F]{4}){4}[0-9a-fA-F]{8})"
    r"|(?P<iso>\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d(?P<fraction>\.\d*[1-9]\d*)?(?:\.0+)?"
    r"(?:Z|[+-]\d\d:?\d\d)?)"
    r"|(?P<epoch>[12]\d{9})(?:\d{3}){0,3}(?:\.\d+)?)\b"
)
_GRAPHQL = re.compile(
    r"(?:^|\})[ \t]*(query|mutation|subscription)\b\s*(\w*)[^{]*\{\s*(\w*)|\A\s*\{\s*(\w*)", re.M
)
_REPLAY = re.compile(
    r"(?i)(duplicate|deduplicated|replayed|already_?\w+)=true|created=false"
    r"|(status|result|message)=(duplicate|already|exists)"
)
_ACKNOWLEDGING = re.compile(
    r"(?i)(^|[._])(ok|success|status|state|message|msg|detail|code|result|accepted|queued|sent"
    r"|received|delivered|count|warnings?|errors?|jsonrpc|type|object|id|time|timestamp|at|took|ms)"
    r"(\.\d+)?$"
)
_NO_VALUE = frozenset({"", "None", "True", "False", "{}", "[]"})
_PART = re.compile(rb'\bname="([^"]*)"[^\0]*?\r\n\r\n(.*)\r\n', re.S)
_EVENT = re.compile(rb"(?m)^data: ?(\{.*)")
_XML_LEAF = re.compile(r"<(\w+)>([^<]{1,255})</")
_decode = msgspec.json.Decoder().decode


def describe_request(
    method: str, host: str, target: str, headers: Mapping[str, str], body: bytes | None
) -> Description:
    """Describe an HTTP request. `headers` has lower-case names, and a streamed `body` is None."""
    path, _, query = target.partition("?")
    route, segments = _route(method, host, path)
    fact = msgspec.structs.replace(route, id=log.new_id())
    in_query = parse_qsl(query, keep_blank_values=True) if query else []
    in_body = _request_fields(body, headers.get("content-type", "")) if body else []
    fields = dict(in_query + in_body)

    in_body = _name_operation(fact, headers, fields, in_body)
    _read_headers(fact, headers)
    if any(map(_is_key_field, fields)):
        in_query, in_body = _without_keys(fact, in_query), _without_keys(fact, in_body)
    _set_content(fact, f"{path}?{sorted(in_query)}", in_query, in_body)
    if body is None:
        length = headers.get("content-length", "")
        fact.streamed, fact.size = True, int(length) if length.isdecimal() else None
    return fact, {*segments, *fields.values(), fact.key or ""}


def describe_mail(host: str, fields: Fields, **details: Any) -> Description:
    """Describe a mail, whose `fields` are the parts that a second sending would repeat."""
    host = encodable(host.lower())
    fact = Request(id=log.new_id(), effect=f"SMTP {host}", method="SMTP", host=host, **details)
    _set_content(fact, "", [], fields)
    return fact, set()


def fields_of(value: Any) -> dict[str, str]:
    """JSON data in the form of a request's `fields`."""
    return _digests(_leaves(value))


def _leaves(value: Any) -> Fields:
    return [(name, str(leaf)) for name, leaf in leaves(value)]


def _set_content(fact: Request, url: str, in_query: Fields, in_body: Fields) -> None:
    """Fill in the digests by which requests are compared."""
    body = "\0".join(map("=".join, sorted(in_body, key=itemgetter(0))))
    fact.url = _value_digest(url).lstrip("~@")
    fact.body = keyed_digest(body) if in_body else None
    fact.masked = keyed_digest(_VOLATILE.sub(_mask, f"{url}\0{body}"))
    fact.fields = _digests(in_query + in_body)


def _digests(fields: Fields) -> dict[str, str]:
    if len(fields) > MOST_FIELDS:
        fields = sorted(fields, key=lambda field: field[0].count("."))[:MOST_FIELDS]
    return {_field_name(name): _value_digest(value) for name, value in fields}


def _value_digest(value: str) -> str:
    """Most of a request's short values recur in the next, so their digests are remembered."""
    return (_remembered_digest if len(value) <= _LONGEST_NAME else _signed_digest)(value)


def _signed_digest(value: str) -> str:
    """A digest, after `@` if the value is a UUID or a time, and after `~` if it is prose."""
    if len(value) >= 10 and (found := _VOLATILE.fullmatch(value)) and _mask(found) == "*":
        return f"@{keyed_digest(value)}"
    return f"~{keyed_digest(value)}" if " " in value or "\n" in value else keyed_digest(value)


_remembered_digest = lru_cache(maxsize=256)(_signed_digest)


@lru_cache(maxsize=256)
def _route(method: str, host: str, path: str) -> tuple[Request, list[str]]:
    """The part of a fact that all requests to one path share, and the path's segments."""
    host, method = encodable(host.lower()), encodable(method.upper())
    segments = [unquote(segment) for segment in path.split("/")]
    parts = list(map(_route_part, ["", *segments], segments))
    fact = Request(id="", effect=f"{method} {host}{'/'.join(parts)}", method=method, host=host)
    fact.path, fact.last = keyed_digest(path), keyed_digest(segments[-1])
    fact.path_ids = tuple(keyed_digest(s) for s, p in zip(segments, parts, strict=True) if p != s)
    # In `/holds/window/release`, the word `window` may be an id that a reply gave.
    fact.before_last = keyed_digest(segments[-2]) if len(parts) > 3 and parts[-2] != "*" else None
    return fact, segments


def _route_part(before: str, segment: str) -> str:
    """A segment of a path as an effect's name has it: itself, or `*` for an id or a person."""
    is_person = _PEOPLE.fullmatch(before) and segment and not _ABOUT_PEOPLE.fullmatch(segment)
    if _is_word(segment) and not is_person:
        return segment
    _, colon, verb = segment.rpartition(":")  # as in Google's `/jobs/7:cancel`
    return f"*:{verb}" if colon and verb[:1].islower() and _is_word(verb) else "*"


@lru_cache(maxsize=1024)
def _is_word(segment: str) -> bool:
    """Whether this part of a path or of a field's name is the API's, and not an id or a secret."""
    if not segment or _VERSION.fullmatch(segment):
        return True
    # Stripe's ids can be all letters, but their capitals come thicker than those of words.
    capitals = sum(map(str.isupper, segment))
    return bool(_WORDS.fullmatch(segment)) and capitals <= 1 + len(segment) // 5


def _is_plain_name(name: str) -> bool:
    return all(
        _is_word(part) or (len(part) <= 4 and part.isascii() and part.isalnum())
        for part in re.split(r"[.\[\]_]|(?<=[a-z])(?=\d\d?$|ID$|URL$)", name)
    )


@lru_cache(maxsize=1024)
def _field_name(name: str) -> str:
    """A mapping's keys can be data too, such as addresses."""
    return name if len(name) <= _LONGEST_NAME and _is_plain_name(name) else keyed_digest(name)


def _mask(found: re.Match[str]) -> str:
    """Mask a UUID or the time of sending. Another time, such as a meeting's, is content."""
    if found["uuid"] or found["fraction"]:
        return "*"
    moments = []
    with suppress(ValueError, OverflowError):
        if found["epoch"]:
            moments = [float(found["epoch"])]
        else:
            moment = datetime.fromisoformat(found["iso"])
            moments = [moment.timestamp(), moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()]
    return "*" if any(abs(moment - time()) < _RECENT for moment in moments) else found[0]


def _request_fields(body: bytes, content_type: str) -> Fields:
    if "boundary=" in content_type:  # which is drawn afresh for each request
        boundary = content_type.partition("boundary=")[2].partition(";")[0].strip('"')
        parts = filter(None, map(_PART.search, body.split(f"--{boundary}".encode())))
        if fields := [(part[1].decode(errors="replace"), _text(part[2])) for part in parts]:
            return fields
    if body.startswith(_GZIP):  # whose header holds the time of compressing
        return [("", keyed_digest(body[_GZIP_HEADER:]))]
    if len(body) <= MOST_BYTES:
        try:
            if body.lstrip().startswith((b"{", b"[")):
                return _leaves(_decode(body))
            if "urlencoded" in content_type or not content_type:
                return parse_qsl(body.decode(), keep_blank_values=True, strict_parsing=True)
        except (ValueError, RecursionError):
            pass  # it is not what it seems, so it is one value
    return [("", _text(body))]


def _text(content: bytes) -> str:
    is_short = len(content) < 4096
    return content.decode(errors="surrogateescape") if is_short else keyed_digest(content)


def _name_operation(
    fact: Request, headers: Mapping[str, str], fields: dict[str, str], in_body: Fields
) -> Fields:
    """Name what an RPC asks for. Returns the body's fields, less those that only number it."""
    operation = None
    if "x-amz-target" in headers or "amz-sdk-invocation-id" in headers or "x-amz-date" in headers:
        fact.protocol = "aws"
        operation = headers.get("x-amz-target", "").rpartition(".")[2] or fields.get("Action")
    elif "jsonrpc" in fields:
        fact.protocol, operation = "jsonrpc", fields.get("method")
        if operation == "tools/call":
            operation += f" {fields.get('params.name')}"
        in_body = [(n, v) for n, v in in_body if n != "id" and not n.startswith("params._meta")]
    elif "query" in fields and (found := list(_GRAPHQL.finditer(fields["query"]))):
        named = fields.get("operationName")
        chosen = next((match for match in found if match[2] == named), found[0])
        if chosen[3] or chosen[4]:
            fact.protocol = "graphql"
            operation = f"{chosen[1] or 'query'} {chosen[2] or chosen[3] or chosen[4]}"
    fact.operation = kept(operation)[:_LONGEST_NAME] if operation else None
    return in_body


def _read_headers(fact: Request, headers: Mapping[str, str]) -> None:
    for name in filter(_is_key_header, headers):
        fact.key = kept(headers[name])
    if link := headers.get("amz-sdk-invocation-id"):
        fact.retry_of = keyed_digest(link)
        attempt = re.search(r"attempt=(\d{1,6})", headers.get("amz-sdk-request", ""))
        fact.retry_count = int(attempt[1]) - 1 if attempt else 0
    elif (count := headers.get("x-stainless-retry-count", "")).isdecimal():
        fact.retry_count = int(count[:6])


@lru_cache(maxsize=1024)
def _is_key_header(name: str) -> bool:
    return bool(_KEY_HEADER.search(name))


@lru_cache(maxsize=4096)
def _is_key_field(name: str) -> bool:
    return bool(_KEY_FIELD.search(name))


def _without_keys(fact: Request, fields: Fields) -> Fields:
    """A key is no part of what a request means: if it were, a fresh key would hide a duplicate."""
    keys = [field for field in fields if _is_key_field(field[0])]
    if fact.key is None and (given := [value for _, value in keys if value != "None"]):
        name, key = keys[0][0], ",".join(given)
        # Outside AWS, a `clientToken` may as well be a credential.
        may_be_secret = name.lower().endswith("clienttoken") and fact.protocol != "aws"
        fact.key = keyed_digest(key) if may_be_secret or len(key) > _LONGEST_NAME else kept(key)
    return [field for field in fields if not _is_key_field(field[0])]


def describe_reply(request: Request, sent: set[str], location: str | None, body: bytes) -> Receipt:
    """The ids in a reply that its request lacked, and whether it says no."""
    receipt = Receipt(of=request.id)
    try:
        fields = _read(_document(body), request, receipt)
    except RecursionError:
        fields = []
    if location:
        fields.append(("Location", unquote(location.partition("?")[0]).rstrip("/").split("/")[-1]))
    if seam.injector:
        news = _new([field for field in fields if not _ACKNOWLEDGING.search(field[0])], sent)
        said = "\0".join(f"{name}={value}" for name, value in news if name)
        receipt.answer = keyed_digest(said) if said else None
    ids = _new([field for field in fields if _rank(field[0])], sent)
    ids = sorted((id for id in ids if len(id[1]) <= _LONGEST_NAME), key=lambda id: _rank(id[0]))
    receipt.ids = {_field_name(name): keyed_digest(value) for name, value in ids[:MOST_FIELDS]}
    if ids and not _rank(ids[0][0])[0]:
        name, value = ids[0]
        is_private = _is_private(name, request.effect) or "@" in value or len(value) > 64
        receipt.receipt = keyed_digest(value) if is_private else kept(value)
    return receipt


def _new(fields: list[tuple[str, Any]], sent: set[str]) -> Fields:
    """The fields, as text, that have a value which the request did not hold."""
    texts = [(name, str(value)) for name, value in fields]
    return [field for field in texts if field[1] not in sent and field[1] not in _NO_VALUE]


@lru_cache(maxsize=1024)
def _is_private(name: str, effect: str) -> bool:
    """Whether an id may open a door, or be a person's. It is then kept as a digest."""
    return bool(is_secret(name) or _PRIVATE_ID.search(name) or _PRIVATE_ROUTE.search(effect))


@lru_cache(maxsize=4096)
def _rank(name: str) -> tuple[int, ...]:
    """Sorts first the field that most likely names what was made. Empty if it holds no id."""
    if name != "Location" and (not _ID_FIELD.search(name) or _NO_RECEIPT.search(name)):
        return ()
    last = name.rpartition(".")[2].lower()
    is_weak = last in ("url", "self", "name", "code", "token", "result")
    return is_weak, name == "Location", name.count("."), last not in ("id", "sid", "uuid", "ts")


def _document(body: bytes) -> Any:
    """The JSON of a reply or of its last server-sent event, an XML reply's leaves, or None."""
    body = body.lstrip()
    if body.startswith(b"<"):
        return dict(_XML_LEAF.findall(body.decode(errors="replace")))
    if not body.startswith((b"{", b"[")):
        body = b"".join(_EVENT.findall(body)[-1:])
    try:
        return _decode(body)
    except (ValueError, RecursionError):
        return None


def _read(document: Any, request: Request, receipt: Receipt) -> list[tuple[str, Any]]:
    """A reply's fields. What it says of itself goes into the receipt."""
    if not isinstance(document, dict):
        return leaves(document)
    if request.protocol == "jsonrpc":
        result = document.get("result")
        receipt.refused = bool(document.get("error"))
        return _read_mcp(result, receipt) if isinstance(result, dict) else [("result", result)]
    if request.protocol == "graphql":
        receipt.refused = bool(document.get("errors")) and not document.get("data")
    else:
        receipt.refused = document.get("ok") is False or document.get("success") is False
    for name in filter(_may_tell_replay, document):
        receipt.replayed |= bool(_REPLAY.match(f"{name}={document[name]}"))
    return leaves(document)


@lru_cache(maxsize=1024)
def _may_tell_replay(name: str) -> bool:
    return any(_REPLAY.match(f"{name}={value}") for value in ("true", "false", "exists"))


def _read_mcp(result: dict[str, Any], receipt: Receipt) -> list[tuple[str, Any]]:
    values = dict(fields := _leaves(result))
    receipt.read_only = tuple(
        values.get(name.replace("annotations.readOnlyHint", "name"), "")
        for name, value in fields
        if name.endswith(".annotations.readOnlyHint") and value == "True"
    )
    if "tools" in result:
        return []
    return fields + leaves(_document(values.get("content.0.text", "").encode()))
