"""Finds the retries that a program makes by hand.

Python has no cheap hook for an exception that the program catches, so there are two signs. One is
a function that made a call and then raised: see `_Mark`. The other is the shape of a retry
loop: its `try` ends by leaving the loop, so a second pass means that the first one failed.

    for attempt in range(3):
        try:
            charge(order)
            return confirm(order)
        except TimeoutError:
            sleep(1)

A worker's loop whose `except` puts the job back in its queue is one too.
"""

import ast
import sys
import warnings
from collections.abc import Iterator
from functools import lru_cache
from io import FileIO
from opcode import opmap
from types import FrameType
from typing import NamedTuple

from specaudit.recorder.facts import Raised
from specaudit.recorder.log import log

_POP_EXCEPT = opmap["POP_EXCEPT"]


class _Loop(NamedTuple):
    first: int  # the lines of its body
    last: int
    counter: str | None  # the variable that a `for` counts its passes in
    is_queue: bool  # its next pass may be for another job
    items: tuple[str, ...]  # the variables of the plain `for` loops around it
    is_in_a_retry: bool


class _Mark:
    """Marks one call of a function, whose frame has no weak references and no lasting `id`.

    It is kept as the frame's trace function, and so is freed with the frame. A frame is freed as
    its function returns. If the function raised, the traceback keeps it until the `except` ends.
    """

    first_call: str | None = None  # the id of the first recorded call that was made inside it
    recording = 0

    def __init__(self) -> None:
        self.id = log.new_id()
        self._runs: dict[_Loop, tuple[int, list[int], int]] = {}  # its count, items and pass

    def run_of(self, loop: _Loop, items: list[int], number: int) -> int:
        """How often a retry loop has begun afresh, as it does for each item of a batch."""
        count, last_items, last_number = self._runs.get(loop, (0, items, number))
        if items != last_items or (number < last_number and not loop.is_in_a_retry):
            count += 1
        self._runs[loop] = count, items, number
        return count

    def __call__(self, *_: object) -> None:
        """Do nothing, if a debugger takes this for the frame's trace function."""

    def __del__(self) -> None:
        if self.first_call and log and self.recording == log.attached:  # `log` is None at exit
            running = sys._getframe().f_back
            if running and _is_ending_a_handler(running):
                log.write(Raised(since=self.first_call))


def _is_ending_a_handler(frame: FrameType) -> bool:
    """An `except ... as error` lets go of its exception two instructions after `POP_EXCEPT`."""
    return _POP_EXCEPT in frame.f_code.co_code[max(frame.f_lasti - 4, 0) : frame.f_lasti + 1 : 2]


def _mark(frame: FrameType) -> _Mark | None:
    """The frame's mark, unless a debugger or a coverage tool is tracing it."""
    if frame.f_trace is None and sys.gettrace() is None:
        frame.f_trace = _Mark()
    return frame.f_trace if isinstance(frame.f_trace, _Mark) else None


def invocation_of(frame: FrameType) -> str | None:
    """An id for this call of a function."""
    return mark.id if (mark := _mark(frame)) else None


def watch_for_errors(frames: list[FrameType], call: str) -> None:
    """Have it recorded if one of the functions around a call, innermost first, goes on to raise."""
    for frame in frames:
        mark = _mark(frame)
        if mark is None or mark.first_call:  # then those further out are watched already
            return
        mark.first_call, mark.recording = call, log.attached


def retry_loop(frame: FrameType) -> str | None:
    """`LOOP` or `LOOP/PASS`, if this frame of the program's own code is inside a retry loop."""
    if not frame.f_code.co_exceptiontable:
        return None
    for loop in _loops_in(frame.f_code.co_filename):
        if loop.first <= frame.f_lineno <= loop.last:
            return _name(loop, frame)
    return None


def _name(loop: _Loop, frame: FrameType) -> str | None:
    mark = _mark(frame)
    if loop.is_queue:
        return f"queue {mark.id}:{loop.first}" if mark else None
    variables = frame.f_locals if loop.counter or loop.items else {}
    counted = variables.get(loop.counter or "")
    number = counted if type(counted) is int else None
    if mark is None:
        return None if number is None else f"{id(frame)}:{loop.first}/{number}"
    items = [_identity(variables.get(name)) for name in loop.items]
    name = f"{mark.id}:{loop.first}.{mark.run_of(loop, items, number or 0)}"
    return name if number is None else f"{name}/{number}"


def _identity(item: object) -> int:
    """Tells a batch's items apart, without keeping them alive or running their code."""
    return hash(item) if type(item) in (int, str) else id(item)


@lru_cache(maxsize=4096)
def _loops_in(path: str) -> tuple[_Loop, ...]:
    """The retry loops of a file, inner ones first."""
    try:
        # Not `open`, which tools that look for blocking calls watch.
        with FileIO(path) as file, warnings.catch_warnings(action="ignore"):
            return tuple(_loops_under(ast.parse(file.readall()), (), is_in_a_retry=False))
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ()


def _loops_under(outer: ast.AST, items: tuple[str, ...], is_in_a_retry: bool) -> Iterator[_Loop]:
    for node in ast.iter_child_nodes(outer):
        if isinstance(node, ast.expr):
            continue
        if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            yield from _loops_under(node, (), is_in_a_retry=False)
        elif isinstance(node, ast.For | ast.While) and (_retries(node) or _requeues(node)):
            yield from _loops_under(node, items, is_in_a_retry=True)
            target = node.target if isinstance(node, ast.For) else None
            counter = target.id if isinstance(target, ast.Name) else None
            first, last = node.body[0].lineno, node.body[-1].end_lineno or 0
            yield _Loop(first, last, counter, not _retries(node), items, is_in_a_retry)
        elif isinstance(node, ast.For | ast.AsyncFor) and not is_in_a_retry:
            names = (name.id for name in ast.walk(node.target) if isinstance(name, ast.Name))
            yield from _loops_under(node, (*items, *names), is_in_a_retry)
        else:
            yield from _loops_under(node, items, is_in_a_retry)


def _retries(loop: ast.For | ast.While) -> bool:
    """Whether a loop goes round only by way of an `except`."""
    test = ast.walk(loop.test) if isinstance(loop, ast.While) else ()
    flags = [node.id for node in test if isinstance(node, ast.Name)]
    done = {f"{flag} = {value}" for flag in flags for value in (True, False)}
    for position, step in enumerate(loop.body):
        if isinstance(step, ast.With) and "suppress(" in ast.unparse(step.items[0]):
            return _leaves(step.body, done)
        if isinstance(step, ast.Try) and step.handlers:
            return _leaves([*step.body, *step.orelse, *loop.body[position + 1 :]], done)
    return False


def _requeues(loop: ast.For | ast.While) -> bool:
    """Whether an `except` adds to what the loop takes its work from."""

    def receivers(node: ast.AST, *methods: str) -> set[str]:
        found = (each for each in ast.walk(node) if isinstance(each, ast.Attribute))
        return {ast.unparse(each.value) for each in found if each.attr.startswith(methods)}

    handlers = [each for step in loop.body if isinstance(step, ast.Try) for each in step.handlers]
    added = {name for each in handlers for name in receivers(each, "append", "put", "insert")}
    return bool(added and added & receivers(loop, "pop", "get"))


def _leaves(steps: list[ast.stmt], done: set[str]) -> bool:
    for step in steps:
        if isinstance(step, ast.Return | ast.Break):
            return True
        if isinstance(step, ast.Assign) and ast.unparse(step) in done:
            return True
        if isinstance(step, ast.With | ast.AsyncWith) and _leaves(step.body, done):
            return True
        if any(isinstance(inner, ast.Continue) for inner in ast.walk(step)):
            return False
    return False
