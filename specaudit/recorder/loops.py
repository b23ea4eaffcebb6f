"""Finds the retries that a program makes by hand.

Python has no cheap hook for an exception that the program catches, so there are three signs:

- A function made a call and then raised: see `_Mark`.
- The variables around a `try` show that it failed: see `_Guarded`.
- A pass that meets no error leaves its loop, so a second pass means that the first one failed. A
  worker's loop whose `except` puts the job back in its queue is such a retry loop too.

      for attempt in range(3):
          try:
              charge(order)
              return confirm(order)
          except TimeoutError:
              sleep(1)
"""

import ast
import re
import sys
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import suppress
from copy import copy
from functools import lru_cache
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from io import FileIO
from opcode import opmap
from types import FrameType, UnionType
from typing import Any, NamedTuple

from specaudit.recorder.facts import Raised
from specaudit.recorder.log import log

_POP_EXCEPT = opmap["POP_EXCEPT"]
_RESUMES = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_RESIZING = ("append", "insert", "pop", "popleft", "remove")
_CONTAINERS = (list, deque, dict, set)

_AnyLoop = ast.For | ast.AsyncFor | ast.While
_Function = ast.FunctionDef | ast.AsyncFunctionDef


class _Loop(NamedTuple):
    """A retry loop."""

    lines: range  # those that only an error can lead back to
    counter: str | None  # the variable that a `for` counts its passes in
    is_queue: bool  # its next pass may be for another job
    items: tuple[str, ...]  # the variables of the plain `for` loops around it
    is_in_a_retry: bool


class _Guarded(NamedTuple):
    """The body of a `try`, and the variables that show how a pass through it went."""

    lines: range
    failures: tuple[str, ...]  # only its handlers change these, as in `tries += 1`
    progress: tuple[str, ...]  # only its last statement does, as in `jobs.pop(0)`


class _Poll(NamedTuple):
    """A loop that sleeps between its passes, and so comes to a call again with no error."""

    lines: range


_Shape = _Loop | _Guarded | _Poll


class _Pass(NamedTuple):
    """The first call of a pass through a `_Guarded`, and the states of its variables then."""

    call: str
    instruction: int
    callee: str | None  # what that instruction had called, if the pass has progress to watch
    failures: list[object]
    progress: list[object]


class _Mark:
    """Marks one call of a function, whose frame has no weak references and no lasting `id`.

    It is kept as the frame's trace function, and so is freed with the frame. A frame is freed as
    its function returns. If the function raised, the traceback keeps it until the `except` ends.
    A tracer takes that place again whenever a coroutine resumes, and a copy then takes it back.
    """

    first_call: str | None = None  # the id of the first recorded call that was made inside it
    recording = 0

    def __init__(self, frame: FrameType) -> None:
        self.id = log.new_id()
        self._tracer: Any = frame.f_trace  # a debugger's or a coverage tool's, which this replaces
        self._resumable = id(frame) if frame.f_code.co_flags & _RESUMES else None
        self._runs: dict[_Loop, tuple[int, list[int], int]] = {}  # its count, items and pass
        self._passes: dict[_Guarded, _Pass] = {}
        self._no_failures: dict[_Guarded, list[object]] = {}  # to which a reset returns

    def run_of(self, loop: _Loop, items: list[int], number: int) -> int:
        """How often a retry loop has begun afresh, as it does for each item of a batch."""
        count, last_items, last_number = self._runs.get(loop, (0, items, number))
        if items != last_items or (number < last_number and not loop.is_in_a_retry):
            count += 1
        self._runs[loop] = count, items, number
        return count

    def check_passes(self, frame: FrameType, call: str) -> None:
        """Record an error if the variables show one since an earlier call in this function."""
        for guarded, begun in list(self._passes.items()):
            has_advanced = _states(frame, guarded.progress) != begun.progress
            is_back = begun.callee and frame.f_lasti == begun.instruction
            has_stalled = is_back and not has_advanced and _callee(frame) != begun.callee
            failures = _states(frame, guarded.failures)
            no_failures = self._no_failures.setdefault(guarded, begun.failures)
            if has_stalled or failures not in (begun.failures, no_failures):
                log.write(Raised(since=begun.call))
            has_left = not begun.callee and frame.f_lineno not in guarded.lines
            if has_stalled or has_advanced or has_left or failures != begun.failures:
                del self._passes[guarded]
        for shape in _shapes_at(frame.f_code.co_filename, frame.f_lineno):
            if isinstance(shape, _Guarded) and shape not in self._passes:
                failures, progress = _states(frame, shape.failures), _states(frame, shape.progress)
                # The progress of a global, or of another class of container, cannot be seen.
                kinds = {type(frame.f_locals.get(name)) for name in shape.progress}
                callee = _callee(frame) if kinds & {int, *_CONTAINERS} else None
                self._passes[shape] = _Pass(call, frame.f_lasti, callee, failures, progress)

    def __call__(self, *event: object) -> None:
        if self._tracer:
            self._tracer = self._tracer(*event) or self._tracer

    def __del__(self) -> None:
        if not (log and (self.first_call or self._resumable)):  # `log` is None at exit
            return
        if (running := sys._getframe().f_back) is None:
            return
        if id(running) == self._resumable:
            heir = copy(self)  # Python finalises an object only once
            heir._tracer, running.f_trace = running.f_trace, heir
        elif self.first_call and self.recording == log.attached and _is_ending_a_handler(running):
            log.write(Raised(since=self.first_call))


def _is_ending_a_handler(frame: FrameType) -> bool:
    """An `except ... as error` lets go of its exception two instructions after `POP_EXCEPT`."""
    return _POP_EXCEPT in frame.f_code.co_code[max(frame.f_lasti - 4, 0) : frame.f_lasti + 1 : 2]


def _mark(frame: FrameType) -> _Mark:
    if not isinstance(frame.f_trace, _Mark):
        frame.f_trace = _Mark(frame)
    return frame.f_trace


def invocation_of(frame: FrameType) -> str:
    """An id for this call of a function."""
    return _mark(frame).id


def watch_for_errors(frames: list[FrameType], call: str) -> None:
    """Have it recorded if the code around a call goes on to raise."""
    for frame in frames:
        mark = _mark(frame)
        if frame.f_code.co_exceptiontable:
            mark.check_passes(frame, call)
        if mark.first_call is None:
            mark.first_call, mark.recording = call, log.attached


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
    mark = _mark(frame)
    if loop.is_queue:
        return f"queue {mark.id}:{loop.lines.start}"
    variables = frame.f_locals if loop.counter or loop.items else {}
    counted = variables.get(loop.counter or "")
    number = counted if type(counted) is int else None
    items = [_identity(variables.get(name)) for name in loop.items]
    name = f"{mark.id}:{loop.lines.start}.{mark.run_of(loop, items, number or 0)}"
    return name if number is None else f"{name}/{number}"


def _identity(item: object) -> int:
    """Tells a batch's items apart, without keeping them alive or running their code."""
    return hash(item) if type(item) in (int, float, str) else id(item)


def _states(frame: FrameType, names: tuple[str, ...]) -> list[object]:
    """Values that change when these variables do."""
    return [_state(frame.f_locals.get(name)) for name in names]


def _state(value: Any) -> object:
    if type(value) in (list, deque):  # a queue can gain a job as it loses one
        with suppress(IndexError):
            return len(value), _identity(value[0]), _identity(value[-1])
    return len(value) if type(value) in _CONTAINERS else _identity(value)


def _callee(frame: FrameType) -> str | None:
    """An id for the call that a frame of the running stack waits for."""
    inner: FrameType | None = sys._getframe()
    while inner is not None and inner.f_back is not frame:
        inner = inner.f_back
    return inner and invocation_of(inner)


@lru_cache(maxsize=4096)
def _shapes_at(path: str, line: int) -> tuple[_Shape, ...]:
    """The loops and `try` blocks around a line, inner ones first."""
    return tuple(shape for shape in _shapes_in(path) if line in shape.lines)


@lru_cache(maxsize=4096)
def _shapes_in(path: str) -> tuple[_Shape, ...]:
    try:
        # Not `open`, which tools that look for blocking calls watch.
        with FileIO(path) as file, warnings.catch_warnings(action="ignore"):
            module = ast.parse(file.readall())
            loops = _loops_under(module, (), is_in_a_retry=False)
            return (*loops, *_guarded_under(module, module, ()), *_polls_under(module))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ()


def _loops_under(outer: ast.AST, items: tuple[str, ...], is_in_a_retry: bool) -> Iterator[_Loop]:
    for node in _statements_in(outer):
        if isinstance(node, _Function):
            yield from _loops_under(node, (), is_in_a_retry=False)
        elif isinstance(node, ast.For | ast.While) and (
            (retried := _retried_lines(node)) or _requeues(node)
        ):
            yield from _loops_under(node, items, is_in_a_retry=True)
            target = node.target if isinstance(node, ast.For) else None
            counter = target.id if isinstance(target, ast.Name) else None
            yield _Loop(retried or _lines(node.body), counter, not retried, items, is_in_a_retry)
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
                return range(first, _lines([step]).stop) if catches else None
            case ast.Try(body, handlers, orelse, finalbody):
                catches |= any(map(_is_for_errors, handlers))
                steps.extendleft(reversed([*body, *orelse, *finalbody]))
            case ast.With([item, *_], body) | ast.AsyncWith([item, *_], body):
                catches |= "suppress(" in ast.unparse(item)
                steps.extendleft(reversed(body))
            case ast.If(test, body, orelse) if (is_true := _truth(test, flags)) is not None:
                steps.extendleft(reversed(body if is_true else orelse))
            case ast.Assign([flag], ast.Constant(value)):
                flags[ast.unparse(flag)] = value
            case _:  # it may call code that sets an attribute
                changed = _changes(step)
                flags = {n: v for n, v in flags.items() if n.isidentifier() and n not in changed}
                if _holds(step, ast.Continue):
                    first = _lines([step]).stop
    has_ended = isinstance(loop, ast.While) and _truth(loop.test, flags) is False
    return range(first, _lines([step]).stop) if catches and has_ended else None


def _is_for_errors(handler: ast.ExceptHandler) -> bool:
    """`queue.Empty` says only that there is no work yet."""
    return not (handler.type and ast.unparse(handler.type).endswith("Empty"))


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
                    yield _Poll(range(node.lineno, _lines(body).stop))


def _guarded_under(
    outer: ast.AST, scope: ast.Module | _Function, loops: tuple[_AnyLoop, ...]
) -> Iterator[_Guarded]:
    """`loops` are those around `outer` in its function or module, outermost first."""
    for node in _statements_in(outer):
        if isinstance(node, _Function):
            yield from _guarded_under(node, node, ())
            continue
        yield from _guarded_under(
            node, scope, (*loops, node) if isinstance(node, _AnyLoop) else loops
        )
        if isinstance(node, ast.Try) and loops:
            by_functions = _changes(*(f for f in _statements_in(scope) if isinstance(f, _Function)))
            in_loop, in_all = (_changes(loop) + by_functions for loop in (loops[-1], loops[0]))
            in_handlers = _changes(*filter(_is_for_errors, node.handlers))
            failures = [name for name, times in in_handlers.items() if times == in_loop[name]]
            progress = [name for name in _progress(node, loops[-1]) if in_all[name] == 1]
            if (failures or progress) and _may_end_at_a_success(loops[-1], node, failures):
                yield _Guarded(_lines(node.body), tuple(failures), tuple(progress))


def _may_end_at_a_success(loop: _AnyLoop, block: ast.Try, failures: list[str]) -> bool:
    """A loop that goes on until it has failed too often, as a batch's does, is no retry."""
    giving_up: list[ast.AST] = [*block.handlers]
    for node in ast.walk(loop):
        match node:
            case ast.If(ast.Compare(count, [ast.Gt() | ast.GtE()]), body):
                giving_up += body if set(_names(count)).intersection(failures) else []
    after_failures = {node for outer in giving_up for node in ast.walk(outer)}
    exits = (n for n in ast.walk(loop) if isinstance(n, ast.Break | ast.Return))
    if any(node.lineno > block.lineno and node not in after_failures for node in exits):
        return True
    return not _changes(*block.body, *block.orelse).keys().isdisjoint(_tested(loop))


def _progress(block: ast.Try, loop: _AnyLoop) -> list[str]:
    """The variable that a `try` ends by advancing, if a pass runs each line before that once."""
    *before, last = *block.body, *block.orelse
    jumps = ast.Continue | ast.Break | ast.comprehension | _AnyLoop
    if any(_holds(step, jumps) or re.search(r"\bmap\(", ast.unparse(step)) for step in before):
        return []
    match last:
        case ast.AugAssign(ast.Name(name), ast.Add() | ast.Sub(), ast.Constant()):
            return [name]
        case ast.Expr(ast.Call(ast.Attribute(ast.Name(name), method))) if method in _RESIZING:
            # A list that grows and does not end the loop may be a buffer that is emptied.
            return [name] if method != "append" or name in _tested(loop) else []
    return []


def _tested(loop: _AnyLoop) -> list[str]:
    return _names(loop.test) if isinstance(loop, ast.While) else []


def _changes(*nodes: ast.AST) -> Counter[str]:
    """In how many places this code assigns each variable, or adds to or takes from it."""
    names: Counter[str] = Counter()
    for node in (inner for outer in nodes for inner in ast.walk(outer)):
        match node:
            case ast.Name(name, ast.Store()):
                names[name] += 1
            case ast.Call(ast.Attribute(ast.Name(name), method)) if method in _RESIZING:
                names[name] += 1
    return names


def _holds(outer: ast.AST, kind: type | UnionType) -> bool:
    return any(isinstance(node, kind) for node in ast.walk(outer))


def _statements_in(outer: ast.AST) -> Iterator[ast.AST]:
    return (node for node in ast.iter_child_nodes(outer) if not isinstance(node, ast.expr))


def _names(expression: ast.expr) -> list[str]:
    return [node.id for node in ast.walk(expression) if isinstance(node, ast.Name)]


def _lines(steps: list[ast.stmt]) -> range:
    return range(steps[0].lineno, (steps[-1].end_lineno or 0) + 1)
