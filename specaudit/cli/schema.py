"""`specaudit schema`."""

import orjson

from specaudit.cli import options
from specaudit.cli.output import write_output
from specaudit.journal.events import json_schema


def schema(output: options.Output = None) -> None:
    """Print the JSON Schema of a journal line.

    \b
    Example:
      specaudit schema -o journal.schema.json
    """
    write_output([orjson.dumps(json_schema(), option=orjson.OPT_INDENT_2).decode(), "\n"], output)
