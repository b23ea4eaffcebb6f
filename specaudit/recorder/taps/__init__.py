"""One module for each library, or kind of library, that the recorder watches.

A tap is a function under one of the decorators below, which name their targets as
`MODULE:ATTRIBUTE`. It is installed once the program has imported that module, and never imports it
itself. Under `before`, `after` and `inside`, one tap serves both sync and async targets.

    @around   tap(original, *args)   runs in place of the target
    @before   tap(*args)             runs first
    @after    tap(result, *args)     runs once the target has returned
    @inside   tap(*args)             gives a context manager, in which the target runs
"""

from collections import defaultdict
from collections.abc import Callable
from functools import partial, reduce
from inspect import iscoroutinefunction
from types import ModuleType
from typing import Any, TypeVar

from specaudit.recorder.patches import Function, Patches, run_inside

Installer = Callable[[Patches, ModuleType], None]
F = TypeVar("F", bound=Function)

installers: defaultdict[str, list[Installer]] = defaultdict(list)  # by the module to wait for


def on_import(*modules: str) -> Callable[[Installer], Installer]:
    """For a tap that the other decorators cannot express: it makes its own patches."""

    def register(install: Installer) -> Installer:
        for module in modules:
            installers[module].append(install)
        return install

    return register


def _tap(join: Function, *targets: str, optional: bool = False) -> Callable[[F], F]:
    """An `optional` target is one that some releases or systems lack."""

    def install(tap: Function, attribute: str, patches: Patches, module: ModuleType) -> None:
        *path, name = attribute.split(".")
        owner = reduce(getattr, path, module)
        if not optional or hasattr(owner, name):
            patches.around(owner, name, tap, join)

    def register(tap: F) -> F:
        for target in targets:
            module, attribute = target.split(":")
            installers[module].append(partial(install, tap, attribute))
        return tap

    return register


def _run_before(tap: Function, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        tap(*args, **kwargs)
        return function(*args, **kwargs)

    return call


def _run_after(tap: Function, function: Function) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        tap(result := function(*args, **kwargs), *args, **kwargs)
        return result

    async def async_call(*args: Any, **kwargs: Any) -> Any:
        tap(result := await function(*args, **kwargs), *args, **kwargs)
        return result

    return async_call if iscoroutinefunction(function) else call


around = partial(_tap, partial)
before = partial(_tap, _run_before)
after = partial(_tap, _run_after)
inside = partial(_tap, run_inside)
