"""Gathers the tools and fan-outs in records, journals and MCP tool lists, for `init`."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from specaudit.adapters import load
from specaudit.adapters.common.json_files import documents
from specaudit.adapters.common.transcript import Call, Survey
from specaudit.config import EffectPolicy, Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.journal.events import Defer, Effect, Fork, Register
from specaudit.journal.reader import Journal


@dataclass
class ToolUse:
    """What was seen of one tool."""

    calls: int = 0
    args: dict[str, None] = field(default_factory=dict)
    lacks_args: bool = False  # the record does not show those of some call
    at: str | None = None
    errors: dict[str, None] = field(default_factory=dict)
    was_interrupted: bool = False
    hints: dict[str, bool] = field(default_factory=dict)  # an MCP server's annotations
    declared: str | None = None  # its class, if a journal registers it
    is_request: bool = False
    has_key: bool = False  # the record shows an idempotency key
    was_repeated: bool = False
    assumed: EffectPolicy | None = None  # with no policy; None if no call of it counts as an effect
    is_adapted: bool = True  # false for a journal's effect, whose lines say what a policy would

    @property
    def needs_table(self) -> bool:
        """False where the record itself shows that each call was no effect."""
        return self.assumed is not None or not (self.calls and self.is_adapted)


@dataclass
class Inventory:
    """Tools and fan-outs, gathered from any number of files."""

    tools: dict[str, ToolUse] = field(default_factory=dict)
    surveys: dict[str, list[Survey]] = field(default_factory=dict)  # by format
    units: dict[str, None] = field(default_factory=dict)  # that journals fork
    problems: list[Problem] = field(default_factory=list)

    def add_record(self, source_format: str, files: Sequence[str]) -> None:
        """Take in one history of another tool."""
        transcript = load(source_format).transcribe(files, Policy())
        self.problems += transcript.problems
        self.surveys.setdefault(source_format, []).append(transcript.survey)
        for call in transcript.acts:
            if isinstance(call, Call):
                self._add_call(call)

    def _add_call(self, call: Call) -> None:
        seen = self._called(call.tool.name, call.args, call.place.at)
        seen.lacks_args |= not isinstance(call.args, dict)
        seen.is_request |= "request" in call.ids
        seen.has_key |= call.key is not None
        seen.was_repeated |= call.verdict == "unexplained"
        if call.tool.matters:
            seen.assumed = call.tool.entry
        if call.ending is not None and not call.ending.unsent:
            seen.was_interrupted |= call.ending.how == "interrupted"
            named = [error for error in call.ending.errors[:1] if " " not in error]
            named += [error for error in call.ending.errors if error.isdecimal()]
            seen.errors |= dict.fromkeys(name.rpartition(".")[2] for name in named)

    def add_journal(self, file: str) -> None:
        """Take in a journal."""
        journal = Journal.from_file(file)
        for _, event in journal:
            if isinstance(event, Effect | Defer):
                self._called(event.effect, event.args, event.at).is_adapted = False
            elif isinstance(event, Register):
                self._tool(event.effect).declared = event.effect_class
            elif isinstance(event, Fork):
                self.units[event.unit] = None
                for name in event.reach or ():
                    self._tool(name).is_adapted = False
        self.problems += journal.problems

    def add_tool_list(self, file: str) -> None:
        """Take in an MCP `tools/list` reply, or several pages of one."""
        for value, _, line in documents(file, self.problems.append):
            match value:
                case {"result": {"tools": [*tools]}} | {"tools": [*tools]} | [*tools]:
                    if not all(map(self._listed, tools)):
                        message = "this is no MCP tools/list reply: a tool has no name"
                        self.problems.append(Problem(display_name(file), line, message))

    def _listed(self, tool: Any) -> bool:
        if not isinstance(tool, dict) or not isinstance(tool.get("name"), str):
            return False
        seen = self._tool(tool["name"])
        match tool.get("inputSchema") or tool.get("input_schema"):
            case {"properties": dict(properties)}:
                seen.args |= dict.fromkeys(properties)
        if isinstance(tool.get("annotations"), dict):
            # Python's SDK spells them `read_only_hint` unless it is asked for the wire's names.
            seen.hints |= {
                re.sub("_(.)", lambda letter: letter[1].upper(), name): hint
                for name, hint in tool["annotations"].items()
                if isinstance(hint, bool)
            }
        return True

    def _called(self, name: str, args: Any, at: str | None) -> ToolUse:
        seen = self._tool(name)
        seen.calls += 1
        seen.at = seen.at or at
        if isinstance(args, dict):
            # A request's body and path stand among its args as `(all)` and `(path)`.
            seen.args |= dict.fromkeys(name for name in args if not name.startswith("("))
        return seen

    def _tool(self, name: str) -> ToolUse:
        return self.tools.setdefault(name, ToolUse())
