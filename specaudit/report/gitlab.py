"""GitLab's Code Quality report."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

from specaudit.auditor import Audit
from specaudit.auditor.fingerprint import digest
from specaudit.redact import mask
from specaudit.report.grouping import ranked
from specaudit.report.json import array
from specaudit.report.layout import Layout
from specaudit.report.source_paths import Place, Places
from specaudit.report.summary import remarks
from specaudit.text import printable

_SEVERITIES = ("minor", "minor", "major", "critical")  # for each of `Finding.severity`


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    yield from array(_issues(audit))
    yield "\n"


def _issues(audit: Audit) -> Iterator[dict[str, Any]]:
    places = Places()
    seen: Counter[tuple[str, str]] = Counter()

    def issue(check: str, about: str, text: str, severity: str, place: Place) -> dict[str, Any]:
        # GitLab shows issues that share a fingerprint as one, and tells new from old by it.
        about = mask(about)
        seen[check, about] += 1
        return {
            "description": printable(text),
            "check_name": check,
            "fingerprint": digest(check, about, str(seen[check, about])),
            "severity": severity,
            "location": {"path": place.path, "lines": {"begin": place.line}},
        }

    for error in audit.errors:
        place = places.in_file(error.file, error.line)
        yield issue("could-not-audit", error.message, str(error), "blocker", place)
    for finding, fingerprint, _ in ranked(audit.findings):
        text = f"{finding.kind}[{finding.rule}]: {finding.message}. Fix: {finding.fix}."
        text += f" Replay: {finding.replay}" if finding.replay else ""
        about, place = f"{finding.kind} {fingerprint}", places.of(finding.primary)
        yield issue(finding.rule, about, text, _SEVERITIES[finding.severity], place)
    for remark in remarks(audit):
        check = remark.label.replace(" ", "-")
        about = remark.file if remark.label == "hidden" else remark.text  # counts come and go
        yield issue(check, about, str(remark), "info", places.in_file(remark.file))
