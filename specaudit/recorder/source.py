"""Points at the program's own code, as `path:line`."""

import inspect
import os
import sys
from collections.abc import Container
from contextlib import suppress
from functools import lru_cache, partial
from types import CodeType, FrameType
from typing import Any, NamedTuple

from specaudit.redact import valid

_MOST_LINES = 40
_STANDARD = (os.path.dirname(os.__file__) + os.sep, "<frozen ")
_LAUNCHERS = os.path.join(sys.prefix, "Scripts" if sys.platform == "win32" else "bin", "")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Never the program, even where the program is an installed package itself.
_PLUMBING = frozenset(
    {"aiobotocore", "aiohttp", "anyio", "boto3", "botocore", "httpcore", "httpcore2", "httpx"}
    | {"httpx2", "langchain_core", "langgraph", "requests", "responses", "tenacity", "urllib3"}
)

home = ""  # asked for once, so that `at` means the same after a `chdir`


class Stack(NamedTuple):
    """What the running code's stack shows."""

    lines: tuple[str, ...]  # the program's own, innermost first
    frames: list[FrameType]  # those lines' frames
    installed: str | None  # the nearest line of an installed package that is no client
    callee: FrameType | None  # the library function that the program called


def set_home(folder: str | None) -> None:
    """Name files from this folder, or else from the working folder."""
    global home
    with suppress(OSError):
        home = folder or os.getcwd()
    _classify.cache_clear()


def defined_at(function: Any) -> str | None:
    """Where a function is defined, under any decorators."""
    while isinstance(function, partial):
        function = function.func
    code = getattr(inspect.unwrap(function), "__code__", None) if function else None
    if not isinstance(code, CodeType):
        return None
    return f"{_classify(code.co_filename)[1]}:{code.co_firstlineno}"


def stack(outermost: FrameType | None = None) -> Stack:
    """Read the stack, as far as the frame `outermost`."""
    lines: list[str] = []
    frames = []
    installed = callee = None
    frame: FrameType | None = sys._getframe(1)
    while frame and len(lines) < _MOST_LINES:
        kind, name = _classify(frame.f_code.co_filename)
        if kind == "own":
            lines.append(f"{name}:{frame.f_lineno}")
            frames.append(frame)
        elif not lines and kind != "ours":
            callee = frame
            if kind == "installed" and not installed:
                installed = f"{name}:{frame.f_lineno}"
        frame = None if frame is outermost else frame.f_back
    return Stack(tuple(lines), frames, installed, callee)


def package_of(frame: FrameType) -> str:
    """The top-level package whose code a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_called_by(modules: Container[str]) -> bool:
    """Whether one of these modules is on the stack, nearer than the program's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and _classify(frame.f_code.co_filename)[0] != "own":
        if frame.f_globals.get("__name__") in modules:
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _classify(path: str) -> tuple[str, str]:
    """Whose a file is, and its short name."""
    before, installed, inside = path.rpartition(f"-packages{os.sep}")
    if path.startswith(_OURS):
        return "ours", valid(path)
    if installed and before.endswith(("site", "dist")):
        return "plumbing" if inside.partition(os.sep)[0] in _PLUMBING else "installed", valid(
            inside
        )
    if path.startswith((*_STANDARD, _LAUNCHERS)):
        return "plumbing", valid(path)
    return "own", valid(path.removeprefix(home + os.sep))
