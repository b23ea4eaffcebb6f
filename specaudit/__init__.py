"""Audit the journals of speculative agent runs for what a rollback did not take back.

`__init__.pyi` lists the public names. Each is imported on first use, because pytest loads our
plugin, and so this package, on every run. PYTEST_DONT_REWRITE keeps pytest from warning where the
package was imported before it, as under `specaudit record -- pytest`.
"""

import os
from functools import cache
from importlib import import_module

__version__ = "0.3.0"


@cache
def _modules() -> dict[str, str]:
    """The module of each public name, from the stub's `from MODULE import NAME as NAME` lines."""
    with open(os.path.join(__path__[0], "__init__.pyi"), encoding="utf-8") as stub:
        imports = [line.split() for line in stub if line.startswith("from specaudit.")]
    return {words[3]: words[1] for words in imports}


def __getattr__(name: str) -> object:
    if name == "__all__":
        return sorted(_modules())
    if name not in _modules():
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(_modules()[name]), name)
    return value


def __dir__() -> list[str]:
    return list({**globals(), **_modules()})
