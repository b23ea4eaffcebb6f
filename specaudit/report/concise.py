"""One line a finding, for editors and `grep`."""

from collections.abc import Iterator

from specaudit.auditor import Audit
from specaudit.report.layout import STYLES, Layout
from specaudit.report.summary import closing_text
from specaudit.text import printable


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    for finding in audit.findings:
        label = layout.paint(f"{finding.kind}[{finding.rule}]", STYLES[finding.kind])
        yield f"{printable(finding.file)}:{finding.line}: {label}: {printable(finding.message)}\n"
    for error in audit.errors:
        label = layout.paint("error", STYLES["error"])
        yield f"{printable(error.place)}: {label}: {printable(error.message)}\n"
    yield from closing_text(audit, layout._replace(width=None))
