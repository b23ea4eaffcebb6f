"""One module a format. Each has `render(audit, look)`, which yields the report piece by piece."""

from collections.abc import Iterable
from importlib import import_module

from specaudit.auditor import Audit
from specaudit.report.layout import Look

FORMATS = ("text", "concise", "json", "html", "github", "markdown", "sarif", "junit", "gitlab")
NEEDS_GRAPHS = {"html"}


def render(name: str, audit: Audit, look: Look) -> Iterable[str]:
    pieces: Iterable[str] = import_module(f"{__name__}.{name}").render(audit, look)
    return pieces
