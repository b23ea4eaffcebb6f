"""The last lines of a report that people read."""

from collections.abc import Iterator

from specaudit.auditor import Audit
from specaudit.report.layout import STYLES, Layout
from specaudit.report.wording import coverage_sentence, remarks, verdict_sentence


def closing_text(audit: Audit, layout: Layout) -> Iterator[str]:
    """The verdict, and what it rests on."""
    yield layout.labelled(audit.verdict, verdict_sentence(audit), STYLES[audit.verdict])
    yield from grounds_text(audit, layout)


def grounds_text(audit: Audit, layout: Layout) -> Iterator[str]:
    """What was checked, and what was hidden or could not be seen."""
    if audit.summary.events:
        yield layout.labelled("checked", coverage_sentence(audit), "dim")
    for remark in remarks(audit):
        yield layout.labelled(remark.label, remark.text, STYLES.get(remark.label, "dim"))
