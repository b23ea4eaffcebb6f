"""Marks the calls of the program's functions, and records the errors that follow a recorded call.

Python has no cheap hook for an exception that the program catches. So there are two signs: a
function that had made a call raised, and a block that had made one came to its handler.
"""

import sys
from copy import copy
from inspect import CO_ASYNC_GENERATOR, CO_COROUTINE, CO_GENERATOR
from opcode import opmap
from types import FrameType
from typing import Any, NamedTuple

from specaudit.recorder import catches, lines
from specaudit.recorder.facts import Raised
from specaudit.recorder.log import log

_POP_EXCEPT = opmap["POP_EXCEPT"]
_RESUMES = CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR
_MOST_ACTORS = 1000  # that one pass answers for; a server's never ends

FirstCalls = dict[str, str]  # by actor, the first call that it made for a pass


class _Pass(NamedTuple):
    """A pass through a block that may catch an error, from its first call or task on."""

    calls: FirstCalls
    instruction: int
    window: lines.Window
    recording: int


class Mark:
    """Marks one call of a function, whose frame has no weak references and no lasting `id`.

    It is kept as the frame's trace function, and so is freed with the frame. A frame is freed as
    its function returns. If the function raised, the traceback keeps it until the `except` ends.
    A tracer takes that place again whenever a coroutine resumes, and a copy then takes it back.
    """

    first_call: str | None = None  # the id of the first recorded call that was made inside it
    recording = 0

    def __init__(self, frame: FrameType) -> None:
        self.id = log.new_id()
        self.runs: dict[object, tuple[int, list[int], int]] = {}  # of each retry loop
        self._tracer: Any = frame.f_trace  # a debugger's or a coverage tool's, which this replaces
        self._resumable = id(frame) if frame.f_code.co_flags & _RESUMES else None
        self._passes: dict[catches.Catch, _Pass] = {}

    def pass_through(self, frame: FrameType, block: catches.Catch) -> FirstCalls:
        """The calls of the frame's pass through a block, which begins here if it has not yet."""
        window, begun = lines.follow(frame, _on_line), self._passes.get(block)
        # The end of a pass from another window or recording may have gone unseen.
        if begun is None or begun.window is not window or begun.recording != log.attached:
            begun = self._passes[block] = _Pass({}, frame.f_lasti, window, log.attached)
        return begun.calls

    def on_line(self, frame: FrameType) -> None:
        """End the passes that the frame has left, or is about to begin afresh."""
        line = frame.f_lineno
        for block, begun in list(self._passes.items()):
            if block.has_caught(frame):
                for call in tuple(begun.calls.values()) if begun.recording == log.attached else ():
                    log.write(Raised(since=call))
            elif line == block.head and frame.f_lasti < begun.instruction:
                pass
            elif block.head <= line < block.body.stop or _is_choosing_a_handler(block, line):
                continue
            del self._passes[block]

    def __call__(self, frame: FrameType, event: str, arg: object) -> None:
        if self._tracer:
            self._tracer = self._tracer(frame, event, arg) or self._tracer
        if self._passes and event == "line":
            self.on_line(frame)
        elif event == "return" and not self._resumable:
            self._passes.clear()  # a traceback may keep the frame for long
        lines.count_event()

    def __del__(self) -> None:
        if not (log and (self.first_call or self._resumable)):  # `log` is None at exit
            return
        if (running := sys._getframe().f_back) is None:
            return
        if id(running) == self._resumable:
            heir = copy(self)  # Python finalises an object only once
            heir._tracer, running.f_trace = running.f_trace, heir
            running.f_trace_lines |= bool(self._passes)
        elif self.first_call and self.recording == log.attached and _is_ending_a_handler(running):
            log.write(Raised(since=self.first_call))


def _is_choosing_a_handler(block: catches.Catch, line: int) -> bool:
    return bool(block.handlers) and block.body.stop <= line < block.handlers[-1].start


def _is_ending_a_handler(frame: FrameType) -> bool:
    """An `except ... as error` lets go of its exception two instructions after `POP_EXCEPT`."""
    return _POP_EXCEPT in frame.f_code.co_code[max(frame.f_lasti - 4, 0) : frame.f_lasti + 1 : 2]


def _on_line(frame: FrameType) -> bool:
    if isinstance(frame.f_trace, Mark):
        frame.f_trace.on_line(frame)
    return catches.is_an_edge(frame.f_code.co_filename, frame.f_lineno)


def mark_of(frame: FrameType) -> Mark:
    """The mark of this call of a function."""
    if not isinstance(frame.f_trace, Mark):
        frame.f_trace = Mark(frame)
    return frame.f_trace


def passes_of(frames: list[FrameType]) -> list[FirstCalls]:
    """The passes through the blocks that these frames are inside."""
    return [
        mark_of(frame).pass_through(frame, block)
        for frame in frames
        if frame.f_code.co_exceptiontable
        for block in catches.around(frame)
    ]


def watch_for_errors(
    frames: list[FrameType], actor: str, call: str, started_in: list[FirstCalls]
) -> None:
    """Have it recorded if the code around a call, or around its actor's start, goes on to raise."""
    for calls in (*passes_of(frames), *started_in):
        if len(calls) < _MOST_ACTORS:
            calls.setdefault(actor, call)
    for frame in frames:
        mark = mark_of(frame)
        if mark.first_call is None:
            mark.first_call, mark.recording = call, log.attached
