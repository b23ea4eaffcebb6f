"""Drafts a commented policy. A guess that would make an audit more lenient is left as a comment."""

import re
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from specaudit.adapters.common.tools import KEY_NAME
from specaudit.adapters.inventory import Inventory, ToolUse

_MOST_NAMES = 20
_PREAMBLE = """\
# What each tool does to the outside world. A record seldom says, so your own tools start as
# "irreversible", the class that excuses nothing. Change those that you know better:
#
#   pure          changes nothing that anyone relies on (a search, a lookup)
#   idempotent    the service applies one key once; add key = "{args.NAME}", or keyless = true
#   compensable   another tool undoes it; add compensator = "TOOL"
#   deferred      must wait until its branch has won
#   irreversible  cannot be undone, and the service ignores keys
"""
_EXAMPLE = """
# [effects."search_*"]
# class = "pure"
#
# [effects.charge]
# class = "irreversible"
# identity = ["order"]
#
# `specaudit init RECORD -o -` lists the tools of a record, a journal or an MCP tools/list reply.
"""


class _BuiltIn(NamedTuple):
    """A framework's own tool. Its args must match too: `transfer_to_savings` is no handoff."""

    name: str  # a regular expression
    args: str  # all that it may take
    about: str
    lines: tuple[str, ...] = ('class = "pure"',)


_IN_STATE = 'With the default StateBackend, put class = "pure" in place of these lines.'
_READS, _WRITES = 'reads = "{args.file_path}"', 'writes = "{args.file_path}"'
_BUILT_INS = (
    _BuiltIn(
        r"(transfer|transfer_back|handoff)_to_(?!human).+|handoff",
        "agent_name to_agent task_description reason message context state tool_call_id",
        "A handoff, which only passes control to another agent.",
    ),
    _BuiltIn(
        r"task|(?i:delegate.work|ask.question).to.coworker",
        "description subagent_type task question context coworker runtime",
        "It runs a sub-agent, whose own tools are audited.",
    ),
    _BuiltIn(
        r"write_todos|compact_conversation|exit_loop|final_answer",
        "todos answer runtime tool_call_id",
        "It changes only the agent's own state.",
    ),
    _BuiltIn(
        r"ls|glob|grep|glob_search|grep_search",
        "path pattern glob include output_mode max_count runtime",
        "A search of the agent's files.",
    ),
    _BuiltIn("read_file", "file_path offset limit runtime", "As in deepagents.", (_READS,)),
    _BuiltIn(
        "write_file|delete",
        "file_path content runtime",
        f"As in deepagents. {_IN_STATE}",
        (_WRITES,),
    ),
    _BuiltIn(
        "edit_file",
        "file_path old_string new_string replace_all runtime",
        f"As in deepagents. {_IN_STATE}",
        (_READS, _WRITES),
    ),
)


_WINNER_IN_STATE = '"{state.winner}"'
_WINNERS = {
    "temporal": '"first-completed"',
    "otlp": f'"{{result}}"  # the output of their parent span; in LangGraph, {_WINNER_IN_STATE}',
}


def draft(inventory: Inventory) -> Iterator[str]:
    """The text of a `specaudit.toml`."""
    yield _PREAMBLE
    surveys = [(name, one) for name, several in inventory.surveys.items() for one in several]
    callers = {name for _, survey in surveys for name in survey.callers}
    tools = sorted(inventory.tools.items())
    tables = [
        _effect(name, seen, name in callers, _likely_undo(name, inventory))
        for name, seen in tools
        if seen.needs_table
    ]
    if harmless := [name for name, seen in tools if not seen.needs_table]:
        about = "# These only read, or the record shows all that they do, so they need no table:"
        tables.append([about, *(f"#   {_escaped(name)}" for name in harmless)])
    nodes = {name: at for _, survey in surveys for name, at in survey.rerun_nodes.items()}
    tables += (_node(name, at) for name, at in nodes.items() if name not in inventory.tools)
    fan_outs = {
        name: (source, inputs)
        for source, survey in surveys
        for name, inputs in survey.fan_outs.items()
    }
    tables += (_fan_out(name, *about) for name, about in fan_outs.items())
    if inventory.units:
        tables.append([f"# Fork lines already declare these fan-outs: {_names(inventory.units)}"])
    for table in tables:
        yield "".join(f"\n{line}" for line in table) + "\n"
    if not tables:
        yield _EXAMPLE


def _effect(name: str, seen: ToolUse, calls_others: bool, undo: str | None) -> list[str]:
    about = [f"{_escaped(name)}({_names(seen.args)})"]
    if seen.is_request:
        about = [_escaped(name) + (f" with {_names(seen.args)}" if seen.args else "")]
    about += [f"called {seen.calls:,} time{'s' * (seen.calls > 1)}"] if seen.calls else []
    about += [f"at {_escaped(seen.at)}"] if seen.at else []
    lines = [f"# {', '.join(about)}"]
    if seen.declared is not None:
        return [
            *lines,
            f"# The journal registers it as {seen.declared}; a table would override that.",
        ]
    table = f"[effects.{_key(name)}]"
    if built_in := _built_in(name, seen):
        return [*lines, f"# {built_in.about}", table, *built_in.lines]
    if undo is not None:
        lines.append(
            f'# If it can be undone, it is "compensable", with compensator = {_string(undo)}.'
        )
    if calls_others:
        lines.append('# It calls other tools, which are audited too. If that is all, it is "pure".')
    if seen.hints:
        hints = (f"{hint} = {str(value).lower()}" for hint, value in seen.hints.items())
        lines.append(f"# Its server's annotations: {_names(hints)}")
    if seen.hints.get("readOnlyHint") is True:
        lines.append('# Its server hints that it only reads. If you trust that, it is "pure".')
    elif seen.hints.get("idempotentHint") is True:
        lines.append(
            "# Its server hints that equal args are applied once. If you trust that, it is\n"
            '# "idempotent", with keyless = true.'
        )
    if seen.has_key:
        lines.append('# It is sent with a key. If the service honours that, it is "idempotent".')
    suggestions = [f"# {line}  # {why}" for line, why in _suggestions(seen)]
    return [*lines, table, *_settings(seen), *suggestions]


def _likely_undo(name: str, inventory: Inventory) -> str | None:
    """The request that deletes or cancels one of the things that this POST makes."""
    place = name.removeprefix("POST ").rstrip("/")
    undos = (
        f"DELETE {place}/*",
        *(f"POST {place}/*/{verb}" for verb in ("cancel", "void", "refund")),
    )
    return next((undo for undo in undos if undo in inventory.tools), None)


def _built_in(name: str, seen: ToolUse) -> _BuiltIn | None:
    if seen.lacks_args or not seen.is_adapted:
        return None
    for known in _BUILT_INS:
        needed = {"file_path"} & {*known.args.split()}
        if re.fullmatch(known.name, name) and needed <= seen.args.keys() <= {*known.args.split()}:
            return known
    return None


def _settings(seen: ToolUse) -> Iterator[str]:
    """The strictest class, unless a request's protocol or its undo showed another."""
    assumed = seen.assumed if seen.is_request else None
    yield f"class = {_string((assumed and assumed.effect_class) or 'irreversible')}"
    if assumed and assumed.keyless:
        yield "keyless = true"
    if assumed and assumed.compensator:
        yield f"compensator = {_string(assumed.compensator)}"


def _suggestions(seen: ToolUse) -> Iterator[tuple[str, str]]:
    keys = [name for name in seen.args if KEY_NAME.search(name)]
    if seen.is_adapted:
        others = [name for name in seen.args if name not in keys]
        if "0" in seen.args:
            yield f"params = {_list(['NAME'] * len(seen.args))}", "names for the args, in order"
        if len(others) > 1:
            yield f"identity = {_list(others)}", "keep those that make two calls the same act"
        if keys and not seen.has_key:
            yield f"key = {_string(f'{{args.{keys[0]}}}')}", "with a class that honours keys"
        if seen.errors:
            yield f"failed_on = {_list(seen.errors)}", "keep those that mean nothing was applied"
        if seen.was_interrupted:
            yield 'interrupts = "before"', 'if it asks before it sends anything; else "after"'
    yield 'once_per = "history"', 'if even unrelated requests must not repeat it; or "branch"'
    evidence = ", as they were here" if seen.was_repeated else ""
    yield "repeatable = true", f"if equal calls may be made again on purpose{evidence}"


def _node(name: str, at: str | None) -> list[str]:
    return [
        f"# The node {_escaped(name)} ({_escaped(at or 'no source')}) ran more than once.",
        "# If it acts by itself, and not through a tool, audit each try as a call:",
        f"# [effects.{_key(name)}]",
        '# class = "irreversible"',
        "# node = true",
    ]


def _fan_out(name: str, source: str, inputs: list[str]) -> list[str]:
    lines = [
        f"# Several {_escaped(name)} ran side by side. If they are rivals, say how one is chosen:",
        f"# [speculation.{_key(name)}]",
        f"# winner = {_WINNERS.get(source, _WINNER_IN_STATE)}",
    ]
    if inputs:
        branch = _string(f"{{input.{inputs[0]}}}")
        lines.append(f"# branch = {branch}  # what names a rival; its input has {_names(inputs)}")
    return lines


def _names(names: Iterable[str]) -> str:
    shown = [_escaped(name) for name in islice(names, _MOST_NAMES + 1)]
    return ", ".join(shown[:_MOST_NAMES] + ["..."] * (len(shown) > _MOST_NAMES))


def _list(names: Iterable[str]) -> str:
    return f"[{', '.join(map(_string, islice(names, _MOST_NAMES)))}]"


def _key(name: str) -> str:
    is_bare = name.isascii() and name.replace("_", "").replace("-", "").isalnum()
    return name if is_bare else _string(name)


def _string(text: str) -> str:
    return '"' + _escaped(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def _escaped(text: str) -> str:
    """A name from a record must not end a comment or a string, nor drive a terminal."""
    return "".join(c if c.isprintable() else _escape(c) for c in text)


def _escape(character: str) -> str:
    code = 0xFFFD if 0xD800 <= ord(character) <= 0xDFFF else ord(character)
    return f"\\u{code:04X}" if code <= 0xFFFF else f"\\U{code:08X}"
