"""The JSON Schema of one journal line."""

from typing import Any

import msgspec

from specaudit.journal.events import FORMAT_VERSION, Event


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
