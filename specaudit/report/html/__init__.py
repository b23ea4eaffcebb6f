"""One offline page: the findings, each with a picture of the branches that it involves."""

import base64
import hashlib
from collections.abc import Iterator
from html import escape
from importlib.resources import files
from string import Template

from specaudit.auditor import Audit
from specaudit.report.html.content import page_content, script_json
from specaudit.report.layout import Layout
from specaudit.report.wording import verdict_sentence
from specaudit.text import printable


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    """Users' text goes in only as JSON, and the script only ever makes text nodes of it."""
    style, script = _asset("page.css"), _asset("picture.js") + _asset("page.js")
    yield Template(_asset("page.html")).substitute(
        verdict=audit.verdict,
        sentence=escape(printable(verdict_sentence(audit))),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        content=script_json(page_content(audit)),
    )


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
