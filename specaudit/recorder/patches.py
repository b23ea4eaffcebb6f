"""Replaces attributes of other libraries, and puts them back."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from inspect import iscoroutinefunction
from typing import Any


class Patches(ExitStack):
    """Every patch is undone on exit."""

    active = True

    def __exit__(self, *details: Any) -> bool | None:
        self.active = False
        return super().__exit__(*details)

    def around(self, owner: Any, name: str, tap: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become calls of `tap(original, ...)`."""
        original = getattr(owner, name)

        # Whoever kept a reference to the wrapper gets the original's behaviour after the exit.
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            return tap(original, *args, **kwargs) if self.active else original(*args, **kwargs)

        async def async_wrapper(*args: Any, **kwargs: Any) -> Any:
            return await wrapper(*args, **kwargs)

        chosen = async_wrapper if iscoroutinefunction(original) else wrapper
        self.put(owner, name, wraps(original)(chosen))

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
