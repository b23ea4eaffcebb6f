"""Has Python tell a running frame's trace function of the lines that the frame comes to.

From 3.12 on, `sys.monitoring` reports chosen lines and costs nothing for the rest. Python 3.11 can
only trace a whole thread, which makes it about half as fast, so that lasts no longer than needed.
"""

import sys
import weakref
from collections.abc import Callable
from functools import cache, partial
from types import CodeType, FrameType
from typing import Any

from specaudit.recorder.log import log

MOST_EVENTS = 500_000  # calls and lines that 3.11 traces after a recorded call


class Window:
    """Lines are reported for as long as somebody holds this."""


_ALWAYS = Window()

if sys.version_info >= (3, 12):

    def follow(frame: FrameType, on_line: Callable[[FrameType], bool]) -> Window:
        """Report this frame's lines. `on_line` says whether a line can ever matter."""
        if (tool := _tool(on_line)) is not None:
            sys.monitoring.set_local_events(tool, frame.f_code, sys.monitoring.events.LINE)
        return _ALWAYS

    @cache
    def _tool(on_line: Callable[[FrameType], bool]) -> int | None:
        def report(_: CodeType, __: int) -> object:
            return None if on_line(sys._getframe(1)) else sys.monitoring.DISABLE

        # Python reserves the other ids for debuggers, coverage tools, profilers and optimisers.
        tool = next((id for id in (4, 3) if sys.monitoring.get_tool(id) is None), None)
        if tool is not None:
            sys.monitoring.use_tool_id(tool, "specaudit")
            sys.monitoring.register_callback(tool, sys.monitoring.events.LINE, report)
        return tool

    def count_event() -> None:
        """No event costs enough to be counted."""

    def variables(frame: FrameType) -> dict[str, Any]:
        """A frame's variables."""
        return frame.f_locals

else:

    def follow(frame: FrameType, on_line: Callable[[FrameType], bool]) -> Window:
        """Report this frame's lines. They go to its trace function, which calls `on_line`."""
        frame.f_trace_lines = True
        other = sys.gettrace()
        if tracer := _running_tracer():
            if window := tracer.window():
                tracer.events_left = MOST_EVENTS
                return window
            other = tracer.other
        # Any tracer but coverage's in C calls the frames' trace functions by itself.
        if other is not None and type(other).__name__ != "CTracer":
            return _ALWAYS
        window = Window()
        sys.settrace(_Tracer(window, other).on_call)
        return window

    def count_event() -> None:
        """Count a line, so that a long loop with no calls is not traced to its end."""
        if tracer := _running_tracer():
            tracer.goes_on()

    def _running_tracer() -> "_Tracer | None":
        tracer = getattr(sys.gettrace(), "__self__", None)
        return tracer if isinstance(tracer, _Tracer) else None

    class _Tracer:
        """Keeps a thread's tracing on, and passes each call to the tracer that it stands in for."""

        def __init__(self, window: Window, other: Any) -> None:
            self.other, self.events_left = other, MOST_EVENTS
            self.window = weakref.ref(window, lambda _: setattr(self, "events_left", 0))

        def goes_on(self) -> bool:
            self.events_left -= 1
            if self.events_left > 0 and log.files:
                return True
            sys.settrace(self.other)
            return False

        def on_call(self, frame: FrameType, event: str, arg: object) -> Any:
            if self.events_left > 1 and self.other is None:  # this runs for every call
                self.events_left -= 1
                return None
            goes_on = self.goes_on()
            if self.other is None:
                return None
            # coverage's tracer takes the place of the thread's, and of a resumed frame's.
            own, wants_lines = frame.f_trace, frame.f_trace_lines
            others = self.other(frame, event, arg)
            if goes_on:
                sys.settrace(self.on_call)
            if own is None:
                return others
            frame.f_trace_lines = wants_lines
            return own

    def variables(frame: FrameType) -> dict[str, Any]:
        """A frame's variables.

        Python writes this copy back after the frame's next traced event, which could undo another
        thread's change to a `nonlocal`. To write it back at once leaves no time for one.
        """
        if not (frame.f_code.co_cellvars or frame.f_code.co_freevars):
            return frame.f_locals
        from ctypes import py_object, pythonapi

        write_back = partial(pythonapi.PyFrame_LocalsToFast, py_object(frame), 0)
        copy = frame.f_locals
        write_back()
        return copy
