"""Annotations for GitHub Actions, as workflow commands."""

from collections import Counter
from collections.abc import Iterable, Iterator
from functools import lru_cache

from specaudit.auditor import Audit
from specaudit.errors import Problem
from specaudit.report.grouping import LEVELS, ranked
from specaudit.report.layout import Layout
from specaudit.report.source_paths import Place, Places
from specaudit.report.summary import closing_text, remarks, verdict_sentence
from specaudit.report.text import block_text
from specaudit.text import printable

_MOST_ANNOTATIONS = 10  # of one level that a step shows; the rest reach only the log
_LEADING_ERRORS = 3  # so that a flood of bad lines leaves room for harm
_LONGEST_MESSAGE = 4096  # where the runner cuts a message
_PROPERTY_ESCAPES = str.maketrans({"%": "%25", ":": "%3A", ",": "%2C"})


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    places = Places()
    yield from _errors(audit.errors[:_LEADING_ERRORS], places)
    written: Counter[str] = Counter()
    for finding, _, _ in ranked(audit.findings):
        level, title = LEVELS[finding.kind], f"specaudit: {finding.kind}[{finding.rule}]"
        written[level] += 1
        message = f"{printable(finding.message)} ({printable(finding.file)}:{finding.line})"
        if written[level] <= _MOST_ANNOTATIONS:
            _, *proof = block_text([[finding]], Layout())
            message = f"{printable(finding.message)}\n{''.join(proof)}"
        yield _command(level, title, message, places.of(finding.primary))
    yield from _errors(audit.errors[_LEADING_ERRORS:], places)
    if audit.hidden or audit.stale or max(written.values(), default=0) > _MOST_ANNOTATIONS:
        lines = [verdict_sentence(audit), *map(str, remarks(audit))]
        yield _command("notice", f"specaudit: {audit.verdict}", "\n".join(map(printable, lines)))
    yield from closing_text(audit, layout._replace(width=None))


def _errors(errors: Iterable[Problem], places: Places) -> Iterator[str]:
    for error in errors:
        place = places.in_file(error.file, error.line)
        yield _command("error", "specaudit: could not audit", printable(str(error)), place)


def _command(level: str, title: str, message: str, place: Place | None = None) -> str:
    """The message must be printable already, line by line."""
    where = f"file={_property(place.path)},line={place.line}," if place else ""
    text = (
        message.rstrip()[:_LONGEST_MESSAGE]
        .replace("%", "%25")
        .replace("\r", "%0D")
        .replace("\n", "%0A")
    )
    return f"::{level} {where}title={_property(title)}::{text}\n"


@lru_cache(maxsize=1024)
def _property(text: str) -> str:
    return printable(text).translate(_PROPERTY_ESCAPES)
