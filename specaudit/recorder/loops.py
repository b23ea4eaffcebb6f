"""Finds the retry loops that a program makes by hand.

A pass that meets no error leaves its loop, so a second pass means that the first one failed. A
worker's loop whose `except` puts the job back in its queue is a retry loop too.

    for attempt in range(3):
        try:
            charge(order)
            return confirm(order)
        except TimeoutError:
            sleep(1)
"""

import ast
from collections import deque
from collections.abc import Iterator
from functools import lru_cache
from types import FrameType, UnionType
from typing import NamedTuple

from specaudit.recorder import lines
from specaudit.recorder.catches import is_for_errors
from specaudit.recorder.marks import Mark, mark_of
from specaudit.recorder.source import lines_of, statements_in, syntax_of

_RESIZING = ("append", "insert", "pop", "popleft", "remove")

_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Loop(NamedTuple):
    """A retry loop."""

    lines: range  # those that only an error can lead back to
    counter: str | None  # the variable that a `for` counts its passes in
    is_queue: bool  # its next pass may be for another job
    items: tuple[str, ...]  # the variables of the plain `for` loops around it
    is_in_a_retry: bool


class _Poll(NamedTuple):
    """A loop that sleeps between its passes, and so comes to a call again with no error."""

    lines: range


_Shape = _Loop | _Poll


def retry_loop(frames: list[FrameType]) -> str | None:
    """`LOOP` or `LOOP/PASS`, for the innermost retry loop around the program's own frames."""
    for depth, frame in enumerate(frames):
        if not frame.f_code.co_exceptiontable:
            continue
        shapes = _shapes_at(frame.f_code.co_filename, frame.f_lineno)
        loop = next((shape for shape in shapes if isinstance(shape, _Loop)), None)
        if loop is None:
            continue
        # Without a pass's number, only coming to one call again shows that a loop went round.
        if "/" in (name := _name(loop, frame)) or not _polls(frames, depth, loop):
            return name
    return None


def _polls(frames: list[FrameType], depth: int, loop: _Loop) -> bool:
    """Whether a poll runs inside a retry loop of the frame at `depth`."""
    return any(
        isinstance(shape, _Poll) and (frame is not frames[depth] or shape.lines[0] > loop.lines[0])
        for frame in frames[: depth + 1]
        for shape in _shapes_at(frame.f_code.co_filename, frame.f_lineno)
    )


def _name(loop: _Loop, frame: FrameType) -> str:
    mark = mark_of(frame)
    if loop.is_queue:
        return f"queue {mark.id}:{loop.lines.start}"
    variables = lines.variables(frame) if loop.counter or loop.items else {}
    counted = variables.get(loop.counter or "")
    number = counted if type(counted) is int else None
    items = [_identity(variables.get(name)) for name in loop.items]
    name = f"{mark.id}:{loop.lines.start}.{_run_of(mark, loop, items, number or 0)}"
    return name if number is None else f"{name}/{number}"


def _run_of(mark: Mark, loop: _Loop, items: list[int], number: int) -> int:
    """How often a retry loop has begun afresh, as it does for each item of a batch."""
    count, last_items, last_number = mark.runs.get(loop, (0, items, number))
    if items != last_items or (number < last_number and not loop.is_in_a_retry):
        count += 1
    mark.runs[loop] = count, items, number
    return count


def _identity(item: object) -> int:
    """Tells a batch's items apart, without keeping them alive or running their code."""
    return hash(item) if type(item) in (int, float, str) else id(item)


@lru_cache(maxsize=4096)
def _shapes_at(path: str, line: int) -> tuple[_Shape, ...]:
    """The loops around a line, inner ones first."""
    return tuple(shape for shape in _shapes_in(path) if line in shape.lines)


@lru_cache(maxsize=4096)
def _shapes_in(path: str) -> tuple[_Shape, ...]:
    module = syntax_of(path)
    try:
        return (*_loops_under(module, (), is_in_a_retry=False), *_polls_under(module))
    except RecursionError:
        return ()


def _loops_under(outer: ast.AST, items: tuple[str, ...], is_in_a_retry: bool) -> Iterator[_Loop]:
    for node in statements_in(outer):
        if isinstance(node, _Function):
            yield from _loops_under(node, (), is_in_a_retry=False)
        elif isinstance(node, ast.For | ast.While) and (
            (retried := _retried_lines(node)) or _requeues(node)
        ):
            yield from _loops_under(node, items, is_in_a_retry=True)
            target = node.target if isinstance(node, ast.For) else None
            counter = target.id if isinstance(target, ast.Name) else None
            yield _Loop(retried or lines_of(node.body), counter, not retried, items, is_in_a_retry)
        elif isinstance(node, ast.For | ast.AsyncFor) and not is_in_a_retry:
            yield from _loops_under(node, (*items, *_names(node.target)), is_in_a_retry)
        else:
            yield from _loops_under(node, items, is_in_a_retry)


def _retried_lines(loop: ast.For | ast.While) -> range | None:
    """The lines from which a loop goes round only by way of an `except`, if it has any.

    It follows a pass that meets no error, with the constants that the pass gives its flags.
    """
    first, steps, catches = loop.body[0].lineno, deque(loop.body), False
    flags: dict[str, object] = {}
    while steps:
        match step := steps.popleft():
            case ast.Return() | ast.Break():
                return range(first, lines_of([step]).stop) if catches else None
            case ast.Try(body, handlers, orelse, finalbody):
                catches |= any(is_for_errors(handler, body) for handler in handlers)
                steps.extendleft(reversed([*body, *orelse, *finalbody]))
            case ast.With([item, *_], body) | ast.AsyncWith([item, *_], body):
                catches |= "suppress(" in ast.unparse(item)
                steps.extendleft(reversed(body))
            case ast.If(test, body, orelse) if (is_true := _truth(test, flags)) is not None:
                steps.extendleft(reversed(body if is_true else orelse))
            case ast.Assign([flag], ast.Constant(value)):
                flags[ast.unparse(flag)] = value
            case _:  # it may call code that sets an attribute
                changed = set(_changes(step))
                flags = {n: v for n, v in flags.items() if n.isidentifier() and n not in changed}
                if _holds(step, ast.Continue):
                    first = lines_of([step]).stop
    has_ended = isinstance(loop, ast.While) and _truth(loop.test, flags) is False
    return range(first, lines_of([step]).stop) if catches and has_ended else None


def _truth(test: ast.expr, flags: dict[str, object]) -> bool | None:
    """What a condition gives, if the flags decide it."""
    match test:
        case ast.UnaryOp(ast.Not(), inner):
            is_true = _truth(inner, flags)
            return None if is_true is None else not is_true
        case ast.BoolOp(ast.And(), parts):
            return False if False in (_truth(part, flags) for part in parts) else None
        case ast.Compare(flag, [ast.Is() | ast.IsNot() as op], [ast.Constant(value)]):
            name = ast.unparse(flag)
            return (flags[name] is value) == isinstance(op, ast.Is) if name in flags else None
    name = ast.unparse(test)
    return bool(flags[name]) if name in flags else None


def _requeues(loop: ast.For | ast.While) -> bool:
    """Whether an `except` adds to what the loop takes its work from."""

    def receivers(node: ast.AST, *methods: str) -> set[str]:
        found = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
        return {ast.unparse(each.value) for each in found if each.attr.startswith(methods)}

    handlers = [each for step in loop.body if isinstance(step, ast.Try) for each in step.handlers]
    added = {name for each in handlers for name in receivers(each, "append", "put", "insert")}
    return bool(added and added & receivers(loop, "pop", "get"))


def _polls_under(module: ast.Module) -> Iterator[_Poll]:
    for node in ast.walk(module):
        match node:
            case ast.While(_, body) | ast.For(ast.Name("_"), _, body):
                if not _holds(node, ast.Try) and "sleep(" in ast.unparse(node):
                    yield _Poll(range(node.lineno, lines_of(body).stop))


def _changes(step: ast.stmt) -> Iterator[str]:
    """The variables that this code assigns, adds to or takes from."""
    for node in ast.walk(step):
        match node:
            case ast.Name(name, ast.Store()):
                yield name
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _RESIZING:
                yield name


def _holds(outer: ast.AST, kind: type | UnionType) -> bool:
    return any(isinstance(node, kind) for node in ast.walk(outer))


def _names(expression: ast.expr) -> list[str]:
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]
