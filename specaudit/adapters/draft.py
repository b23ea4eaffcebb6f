"""Drafts a commented policy. Whatever would make an audit more lenient is left as a comment."""

from collections.abc import Iterable, Iterator
from itertools import islice

from specaudit.adapters.common.tools import KEY_NAME
from specaudit.adapters.inventory import Inventory, ToolUse

_MOST_NAMES = 20
_PREAMBLE = """\
# What each tool does to the outside world. A record cannot say, so every tool starts as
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


def draft(inventory: Inventory) -> Iterator[str]:
    """The text of a `specaudit.toml`."""
    yield _PREAMBLE
    surveys = [(name, one) for name, several in inventory.surveys.items() for one in several]
    callers = {name for _, survey in surveys for name in survey.callers}
    tables = [
        _effect(name, seen, name in callers) for name, seen in sorted(inventory.tools.items())
    ]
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


def _effect(name: str, seen: ToolUse, calls_others: bool) -> list[str]:
    about = [f"{_escaped(name)}({_names(seen.args)})"]
    about += [f"called {seen.calls:,} time{'s' * (seen.calls > 1)}"] if seen.calls else []
    about += [f"at {_escaped(seen.at)}"] if seen.at else []
    lines = [f"# {', '.join(about)}"]
    if seen.declared is not None:
        return [
            *lines,
            f"# The journal registers it as {seen.declared}; a table would override that.",
        ]
    if calls_others:
        lines.append('# It calls other tools, which are audited too. If that is all, it is "pure".')
    if seen.hints.get("readOnlyHint") is True:
        lines.append('# Its server hints that it only reads. If you trust that, it is "pure".')
    elif seen.hints.get("idempotentHint") is True:
        lines.append(
            "# Its server hints that equal args are applied once. If you trust that, it is\n"
            '# "idempotent", with keyless = true.'
        )
    lines += [f"[effects.{_key(name)}]", 'class = "irreversible"']
    return lines + [f"# {line}  # {why}" for line, why in _suggestions(seen) if seen.is_adapted]


def _suggestions(seen: ToolUse) -> Iterator[tuple[str, str]]:
    keys = [name for name in seen.args if KEY_NAME.search(name)]
    if "0" in seen.args:
        yield f"params = {_list(['NAME'] * len(seen.args))}", "names for the args, in order"
    elif len(others := [name for name in seen.args if name not in keys]) > 1:
        yield f"identity = {_list(others)}", "keep those that make two calls the same act"
    if keys:
        yield f"key = {_string(f'{{args.{keys[0]}}}')}", "with a class that honours keys"
    if seen.errors:
        yield f"failed_on = {_list(seen.errors)}", "keep those that mean that nothing was applied"
    if seen.was_interrupted:
        yield 'interrupts = "before"', 'if it asks before it sends anything; else "after"'


def _node(name: str, at: str | None) -> list[str]:
    return [
        f"# The node {_escaped(name)} ({_escaped(at or 'no source')}) ran more than once.",
        "# If it acts by itself, and not through a tool, audit each try as a call:",
        f"# [effects.{_key(name)}]",
        '# class = "irreversible"',
        "# node = true",
    ]


def _fan_out(name: str, source: str, inputs: list[str]) -> list[str]:
    winner = "first-completed" if source == "temporal" else "{state.winner}"
    lines = [
        f"# Several {_escaped(name)} ran side by side. If they are rivals, say how one is chosen:",
        f"# [speculation.{_key(name)}]",
        f"# winner = {_string(winner)}",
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
