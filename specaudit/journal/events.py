"""The lines of a journal, defined once: these types decode, validate and give the JSON Schema."""

from datetime import UTC, datetime
from enum import StrEnum
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta, Struct, field

FORMAT_VERSION = 1
GUARD_SOURCE = "specaudit guard"  # in the header of a journal that only its guard may add to

Name = str  # a number stands for its digits; the decoder spells it out before these types see it
Seconds = Annotated[float, Meta(ge=0)]
Time = float | datetime
Outcome = Literal["ok", "failed", "unknown"]
OncePer = Literal["unit", "branch", "history"]


class EffectClass(StrEnum):
    """What makes an effect safe, or unsafe, to send before its branch has won."""

    PURE = "pure"
    DEFERRED = "deferred"
    IDEMPOTENT = "idempotent"
    COMPENSABLE = "compensable"
    IRREVERSIBLE = "irreversible"


class Line(Struct, tag_field="type", kw_only=True, omit_defaults=True, gc=False):
    """What any line may carry: who acted, when, from where, and at what cost."""

    unit: Name | None = None
    branch: Name | None = None
    ts: Time | None = None
    at: Name | None = None
    origin: Name | None = None
    cost: float | None = None


class Header(Line, tag="journal", kw_only=True):
    """The format's version, the writer, and what the writer could not see."""

    version: Annotated[int, Meta(ge=1)]
    source: Name | None = None
    blind_spots: list[str] | None = None


class Register(Line, tag="register", kw_only=True):
    """Declares an effect from this line on."""

    effect: Name
    effect_class: EffectClass = field(name="class")
    compensator: Name | None = None
    keyless: bool | None = None
    key_ttl: Seconds | None = None
    ignore_args: list[Name] | None = None
    fenced: bool | None = None
    once_per: OncePer | None = None
    repeatable: bool | None = None


class Fork(Line, tag="fork", kw_only=True):
    """Opens a merge unit, or adds branches to it."""

    unit: Name
    branches: list[Name]
    parent: Name | None = None
    parent_unit: Name | None = None
    checkpoint: Name | None = None
    reach: list[Name] | None = None
    speculative: bool | None = True
    scope: Name | None = None


class Cause(Struct, kw_only=True, omit_defaults=True, gc=False):
    """What a writer knows of why a call was made, beyond what the other lines show."""

    why: str | None = None  # for the headline of a finding on this line
    remedy: str | None = None  # for its fix
    repeats: Name | None = None  # the `id` of an equal call; nothing shows that this one was meant
    reworded: bool = False  # that it shares its intent with an earlier call is only inferred
    rerun_by: str | None = None  # what would make this call again, such as a resume


class Effect(Line, tag="effect", kw_only=True):
    """One attempt sent to the outside. It needs `intent` or `args`."""

    effect: Name
    intent: Name | None = None
    args: Any = None
    key: Name | None = None
    id: Name | None = None
    outcome: Outcome | None = "ok"
    receipt: Name | None = None
    scope: Name | None = None
    cause: Cause | None = None


class Defer(Line, tag="defer", kw_only=True):
    """An effect that is queued, not sent."""

    effect: Name
    intent: Name
    args: Any = None
    scope: Name | None = None


class Compensate(Line, tag="compensate", kw_only=True):
    """One attempt to undo the effect line whose `id` is `of`."""

    of: Name
    key: Name | None = None
    id: Name | None = None
    outcome: Outcome | None = "ok"
    receipt: Name | None = None
    manual: bool | None = False


class Result(Line, tag="result", kw_only=True):
    """Settles an earlier effect or compensate line."""

    of: Name
    outcome: Outcome
    receipt: Name | None = None


class Write(Line, tag="write", kw_only=True):
    """A write or a delete of shared state. One that `failed` changed nothing."""

    resource: Name
    version: Name | None = None
    outcome: Outcome | None = None


class Read(Line, tag="read", kw_only=True):
    """A read of one resource or, if the name ends in `/`, of everything under it."""

    resource: Name
    version: Name | None = None


class Rollback(Line, tag="rollback", kw_only=True):
    """The branch is discarded and its writes are undone. Its effects are not."""

    branch: Name
    restored: dict[str, Name | None] | None = None


class Merge(Line, tag="merge", kw_only=True):
    """Keeps the winners. The unit's other branches lose, unless they have won before."""

    unit: Name
    winners: list[Name]


class Note(Line, tag="note", kw_only=True):
    """Anything else worth a place on the timeline, such as a model call."""

    text: Name | None = None


# In the order that breaks a tie between files at equal times.
Event = (
    Header
    | Register
    | Fork
    | Write
    | Defer
    | Effect
    | Result
    | Read
    | Note
    | Compensate
    | Rollback
    | Merge
)
EVENT_TYPES: dict[str, type[Event]] = {kind.__struct_config__.tag: kind for kind in get_args(Event)}
# A journal may use these names for fields of its own, so a value of another shape is ignored.
LENIENT_FIELDS: dict[type[Event], str] = {Register: "repeatable", Effect: "cause", Write: "outcome"}


def seconds(ts: Time) -> float:
    """A time in seconds. Epoch milli-, micro- and nanoseconds are told apart by size."""
    if isinstance(ts, datetime):
        return (ts if ts.tzinfo else ts.replace(tzinfo=UTC)).timestamp()
    if ts < 1e11:
        return ts
    return ts / (1e3 if ts < 1e14 else 1e6 if ts < 1e17 else 1e9)


def elapsed(earlier: Time | None, later: Time | None) -> float | None:
    """The seconds between two times, where both are known."""
    if earlier is None or later is None:
        return None
    if (
        isinstance(earlier, datetime)
        and isinstance(later, datetime)
        and earlier.tzinfo is later.tzinfo
    ):
        return (later - earlier).total_seconds()  # the usual case, and much the quicker
    return round(seconds(later) - seconds(earlier), 6)


def json_schema() -> dict[str, Any]:
    """The schema that the event types give, plus what types cannot state."""
    strict = msgspec.json.encode(msgspec.json.schema(Event))
    schema = msgspec.json.decode(strict.replace(b'"type":"string"', b'"type":["string","number"]'))
    definitions = schema["$defs"]
    definitions["Header"]["properties"]["version"]["maximum"] = FORMAT_VERSION
    definitions["Effect"]["anyOf"] = [
        {"required": [name], "properties": {name: {"not": {"type": "null"}}}}
        for name in ("intent", "args")
    ]
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": f"One line of a specaudit journal, format {FORMAT_VERSION}",
        **schema,
    }


EARLIEST_DATE = 1e8  # a smaller time counts from the start of its own run, not from 1970
