"""One module a format. Each has `render(audit, layout)`, which yields the report piece by piece.

A format masks the secrets in whatever it shows, most often through `text.printable`.
"""

from collections.abc import Iterable
from importlib import import_module
from typing import TYPE_CHECKING

from specaudit.report.layout import Layout

if TYPE_CHECKING:  # every command imports this package, and `record` audits nothing
    from specaudit.auditor import Audit

FORMATS = ("text", "concise", "json", "html", "github", "markdown", "sarif", "junit", "gitlab")
NEEDS_GRAPHS = {"html"}


def render(name: str, audit: "Audit", layout: Layout) -> Iterable[str]:
    pieces: Iterable[str] = import_module(f"{__name__}.{name}").render(audit, layout)
    return pieces
