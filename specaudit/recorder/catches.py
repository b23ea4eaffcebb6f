"""Finds in the program's source the blocks whose errors it may catch, and then go on."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from functools import lru_cache
from importlib.machinery import ModuleSpec
from inspect import getattr_static
from opcode import opmap
from types import FrameType
from typing import NamedTuple

from specaudit.recorder.source import is_own, lines_of, statements_in, syntax_of

_PUSH_EXC_INFO = opmap["PUSH_EXC_INFO"]
# These say that there is no work yet or none left, or that the program is to stop.
_NO_ERROR = re.compile(
    r"(Empty|Stop(Async)?Iteration|KeyboardInterrupt|SystemExit|CancelledError)$"
)
_WAITING = re.compile(r"\b(wait|wait_for|recv|accept)\(")
_SWALLOWING = re.compile(r"(?i)attempt|retry|suppress|swallow|ignor|catch_?(?!_?warn)")
_EXITING = re.compile(r"(\w+\.)?_?(exit|abort|fail)\(")


class Catch(NamedTuple):
    """A `try` that has handlers, or a `with` that may swallow an error."""

    head: int  # the line by which each pass enters
    body: range
    handlers: tuple[range, ...]  # a `with` has none

    def has_caught(self, frame: FrameType) -> bool:
        """Whether the line that a frame has come to shows that the body raised."""
        line = frame.f_lineno
        if self.handlers:
            return any(line in handler for handler in self.handlers)
        is_in_head = self.head <= line <= self.body.start
        return is_in_head and frame.f_code.co_code[frame.f_lasti] == _PUSH_EXC_INFO


def around(frame: FrameType) -> tuple[Catch, ...]:
    """The blocks that a frame is inside, in its own function."""
    code = frame.f_code
    return _around(code.co_filename, code.co_firstlineno, frame.f_lineno)


@lru_cache(maxsize=4096)
def _around(path: str, first_line: int, line: int) -> tuple[Catch, ...]:
    return tuple(c for c in _catches_in(path) if line in c.body and c.head >= first_line)


@lru_cache(maxsize=4096)
def is_an_edge(path: str, line: int) -> bool:
    """Whether a line may enter a block or handle its error."""
    return any(
        catch.head <= line < max(catch.body.start, catch.head + 1)
        or any(line in handler for handler in catch.handlers)
        for catch in _catches_in(path)
    )


@lru_cache(maxsize=4096)
def _catches_in(path: str) -> tuple[Catch, ...]:
    try:
        return tuple(_catches_under(syntax_of(path)))
    except RecursionError:
        return ()


def _catches_under(module: ast.Module) -> Iterator[Catch]:
    nodes: list[ast.AST] = [module]
    for node in nodes:  # it grows, to every depth
        nodes += statements_in(node)
    own = _own_names(nodes)
    for node in nodes:
        match node:
            case ast.Try(body, handlers) | ast.TryStar(body, handlers):
                if going_on := [each for each in handlers if _goes_on_after_an_error(each, body)]:
                    handling = tuple(lines_of(each.body) for each in going_on)
                    yield Catch(node.lineno, lines_of(body), handling)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                if any(_may_swallow(item.context_expr, body, own) for item in items):
                    yield Catch(node.lineno, lines_of(body), ())


def _own_names(nodes: list[ast.AST]) -> set[str]:
    """The names of what the program itself defines, and of what this file makes with those."""
    own = set()
    for node in nodes:
        match node:
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                own.add(name)
            case ast.Import(names):
                own |= {_last(n.asname or n.name) for n in names if _is_own_module(n.name)}
            case ast.ImportFrom(module, names, level) if level or _is_own_module(module or ""):
                own |= {each.asname or each.name for each in names}
    return own | {
        _last(ast.unparse(node.targets[0]))
        for node in nodes
        if isinstance(node, ast.Assign)
        and isinstance(node.value, ast.Call)
        and own.intersection(ast.unparse(node.value.func).split("."))
    }


def _last(dotted: str) -> str:
    return dotted.rpartition(".")[2]


def _is_own_module(name: str) -> bool:
    """A namespace package has no file, but has folders. Asking a lazy module would load it."""
    spec = getattr_static(sys.modules.get(name), "__spec__", None)
    if not isinstance(spec, ModuleSpec):
        return False
    if spec.has_location:
        return is_own(spec.origin or "")
    return any(is_own(os.path.join(each, "")) for each in spec.submodule_search_locations or ())


def _may_swallow(manager: ast.expr, body: list[ast.stmt], own: set[str]) -> bool:
    name = ast.unparse(manager).partition("(")[0]
    if name.endswith("suppress") and isinstance(manager, ast.Call):
        return _are_errors([ast.unparse(kind) for kind in manager.args], body)
    return bool(own.intersection(name.split(".")) or _SWALLOWING.search(name))


def _goes_on_after_an_error(handler: ast.ExceptHandler, body: list[ast.stmt]) -> bool:
    """An error that is always raised again is seen by whoever catches it next."""
    last = handler.body[-1]
    gives_up = isinstance(last, ast.Raise) or _EXITING.match(ast.unparse(last))
    jumps = ast.Continue | ast.Break | ast.Return
    if gives_up and not any(isinstance(node, jumps) for node in ast.walk(handler)):
        return False
    return is_for_errors(handler, body)


def is_for_errors(handler: ast.ExceptHandler, body: list[ast.stmt]) -> bool:
    """Whether a handler of this body catches any exception that says that work failed."""
    kinds = handler.type.elts if isinstance(handler.type, ast.Tuple) else [handler.type]
    return _are_errors([ast.unparse(kind) if kind else "" for kind in kinds], body)


def _are_errors(names: list[str], body: list[ast.stmt]) -> bool:
    """A timeout is none if the block ends by waiting, as a heartbeat does for its stop."""
    only_waits = bool(_WAITING.search(ast.unparse(body[-1])))
    return not all(
        _NO_ERROR.search(name) or (only_waits and "timeout" in name.lower()) for name in names
    )
