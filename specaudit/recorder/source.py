"""Points at the program's own code, as `path:line`."""

import ast
import inspect
import os
import sys
import warnings
from collections.abc import Container, Iterator
from contextlib import suppress
from functools import lru_cache, partial
from io import FileIO
from types import CodeType, FrameType
from typing import Any, Literal

from msgspec import Struct

from specaudit.redact import encodable

_MOST_LINES = 40
_STANDARD = os.path.dirname(os.__file__) + os.sep
_LAUNCHERS = os.path.join(sys.prefix, "Scripts" if sys.platform == "win32" else "bin", "")
_OURS = os.path.dirname(os.path.dirname(__file__)) + os.sep
# Never the program, even where the program is an installed package itself.
_CLIENTS = frozenset(
    {"aiobotocore", "aiohttp", "boto3", "botocore", "httpcore", "httpcore2", "httpx", "httpx2"}
    | {"requests", "responses", "urllib3", "http", "smtplib.py", "urllib", "xmlrpc"}
)
_FRAMEWORKS = frozenset({"anyio", "backoff", "langchain_core", "langgraph", "tenacity"})
_Kind = Literal["own", "installed", "client", "plumbing"]

home = ""  # asked for once, so that `at` means the same after a `chdir`


class Stack(Struct, gc=False):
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
        elif not lines and kind != "plumbing":
            callee = callee if name.startswith("<") else frame
            if kind == "installed" and not installed:
                installed = f"{name}:{frame.f_lineno}"
        frame = None if frame is outermost else frame.f_back
    return Stack(tuple(lines), frames, installed, callee)


@lru_cache(maxsize=1)
def syntax_of(path: str) -> ast.Module:
    """A file's syntax tree, which is empty if the file cannot be read."""
    try:
        # Not `open`, which tools that look for blocking calls watch.
        with FileIO(path) as file, warnings.catch_warnings(action="ignore"):
            return ast.parse(file.readall())
    except (OSError, SyntaxError, ValueError, RecursionError):
        return ast.Module([], [])


def statements_in(outer: ast.AST) -> Iterator[ast.AST]:
    """A node's children but for its expressions, which hold no statement."""
    return (node for node in ast.iter_child_nodes(outer) if not isinstance(node, ast.expr))


def lines_of(steps: list[ast.stmt]) -> range:
    """The lines that these statements span."""
    return range(steps[0].lineno, (steps[-1].end_lineno or 0) + 1)


def is_own(path: str) -> bool:
    """Whether a file is the program's own, and no library's."""
    return _classify(path)[0] == "own"


def package_of(frame: FrameType) -> str:
    """The top-level package whose code a frame runs."""
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def is_called_by(modules: Container[str]) -> bool:
    """Whether one of these modules is on the stack, nearer than the program's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_own(frame.f_code.co_filename):
        if frame.f_globals.get("__name__") in modules:
            return True
        frame = frame.f_back
    return False


@lru_cache(maxsize=4096)
def _classify(path: str) -> tuple[_Kind, str]:
    """Whose a file is, and its short name."""
    before, _, inside = path.rpartition(f"-packages{os.sep}")
    is_installed = before.endswith(("site", "dist"))
    package = (inside if is_installed else path.removeprefix(_STANDARD)).partition(os.sep)[0]
    kind: _Kind = "own"
    if path.startswith((_OURS, "<frozen ")):
        kind = "plumbing"
    elif is_installed:
        kind = "plumbing" if package in _FRAMEWORKS else "installed"
    elif path.startswith((_STANDARD, _LAUNCHERS)):
        kind = "plumbing"
    elif path.startswith("<") and not path.startswith(("<stdin", "<ipython", "<python-input")):
        return "installed", encodable(path)  # generated code, or that of `python -c`
    if kind != "own" and package in _CLIENTS:
        kind = "client"
    return kind, encodable(
        inside if is_installed else os.path.normpath(path).removeprefix(home + os.sep)
    )
