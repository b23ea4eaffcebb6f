"""Points at the app's own code, as `path:line`."""

import inspect
import os
import sys
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any

from specaudit.redact import valid

_PLUMBING = ("specaudit.recorder", "langgraph.", "langchain_core.", "asyncio.", "contextlib")


def defined_at(function: Any) -> str | None:
    """Where a function is defined, under any decorators."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    return _place(code.co_filename, code.co_firstlineno) if isinstance(code, CodeType) else None


def called_from() -> str | None:
    """The nearest line on the stack that is neither ours nor the framework's."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(_PLUMBING):
        frame = frame.f_back
    return frame and _place(frame.f_code.co_filename, frame.f_lineno)


@lru_cache(maxsize=4096)
def _place(path: str, line: int) -> str:
    _, installed, inside = path.rpartition(f"site-packages{os.sep}")
    return valid(f"{inside if installed else path.removeprefix(os.getcwd() + os.sep)}:{line}")
