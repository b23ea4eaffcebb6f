"""Replaces attributes of other libraries, and puts them back."""

import sys
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from functools import partial, wraps
from importlib import _bootstrap
from inspect import getattr_static, isbuiltin, iscoroutinefunction
from types import ModuleType
from typing import Any, Generic, TypeVar

Function = Callable[..., Any]
OnImport = Callable[[ModuleType], object]
W = TypeVar("W")


class Proxy(Generic[W]):
    """Stands in for one object of a library's. What a subclass does not define is passed on."""

    def __init__(self, original: Any, watcher: W) -> None:
        self._original = original
        self._watcher = watcher

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_original"), name)  # a copy lacks it at first


def run_inside(new_block: Callable[..., AbstractContextManager[object]], function: Any) -> Any:
    """The function, sync or async, made to run inside `new_block(*args, **kwargs)`."""

    def call(*args: Any, **kwargs: Any) -> Any:
        with new_block(*args, **kwargs):
            return function(*args, **kwargs)

    async def async_call(*args: Any, **kwargs: Any) -> Any:
        with new_block(*args, **kwargs):
            return await function(*args, **kwargs)

    return wraps(function)(async_call if iscoroutinefunction(function) else call)


class Patches(ExitStack):
    """Every patch is undone on exit."""

    def __init__(self) -> None:
        super().__init__()
        self.active = True
        self._tapped: set[tuple[int, str, object]] = set()
        self._awaited: dict[str, list[OnImport]] = {}

    def __exit__(self, *details: Any) -> bool | None:
        self.active = False
        return super().__exit__(*details)

    def around(self, owner: Any, name: str, tap: Function, join: Function = partial) -> None:
        """Calls of `owner.name` go to `join(tap, original)`: by default, `tap(original, ...)`."""
        # A package that is imported afresh may bring back the classes that are tapped already.
        place = (id(owner), name, getattr(getattr(tap, "func", tap), "__code__", tap))
        if place in self._tapped:
            return
        self._tapped.add(place)
        is_classmethod = isinstance(getattr_static(owner, name, None), classmethod)
        original = getattr(owner, name).__func__ if is_classmethod else getattr(owner, name)
        tapped = join(tap, original)

        # Whoever kept a reference to the wrapper gets the original's behaviour after the exit.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return (tapped if self.active else original)(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await (tapped if self.active else original)(*args, **kwargs)

        chosen: Any = async_wrapper if iscoroutinefunction(original) else wrapper
        chosen = wraps(original)(_Builtin(original, chosen) if isbuiltin(original) else chosen)
        if isinstance(owner, ModuleType):
            chosen.__module__ = owner.__name__  # or `os.system`, say, could not be pickled
        self.put(owner, name, classmethod(chosen) if is_classmethod else chosen)

    def put(self, owner: Any, name: str, value: Any) -> None:
        """Set an attribute of a class or a module."""
        own = vars(owner).get(name)
        setattr(owner, name, value)

        def restore() -> None:
            if vars(owner).get(name) is not value:
                return  # another library has wrapped ours, and must keep its own patch
            if own is None:
                delattr(owner, name)
            else:
                setattr(owner, name, own)

        self.callback(restore)

    def when_imported(self, name: str, then: OnImport) -> None:
        """Call `then` with a module: now if it is loaded, or else as soon as it is."""
        if not self._awaited:
            # A finder on `sys.meta_path` would miss what an earlier one finds, as pytest's does.
            self.around(_bootstrap, "_find_spec", self._find_spec)
        self._awaited.setdefault(name, []).append(then)
        if getattr(sys.modules.get(name), "__spec__", None):  # a test's stand-in has none
            then(sys.modules[name])

    def _find_spec(self, original: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        spec = original(name, *args, **kwargs)
        if name in self._awaited and spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec.loader, self._imported)
        return spec

    def _imported(self, module: ModuleType) -> None:
        for then in self._awaited.get(module.__name__, ()) if self.active else ():
            then(module)


class _Builtin(Proxy[Function]):
    """Like a builtin, and unlike a function, it stays unbound in `class Job: exit = sys.exit`."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._watcher(*args, **kwargs)

    def __reduce__(self) -> str:
        return str(self.__name__)


class _NotifyingLoader(Proxy[OnImport]):
    """Stands in for a module's loader until the module runs, and leaves no trace in it."""

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._original
        self._original.exec_module(module)
        self._watcher(module)
