"""The last lines of a report that people read."""

from collections.abc import Iterator

from specaudit.auditor import Audit
from specaudit.report.layout import STYLES, Look
from specaudit.report.wording import coverage_sentence, remarks, verdict_sentence


def closing_text(audit: Audit, look: Look) -> Iterator[str]:
    """The verdict, and what it rests on."""
    yield look.labelled(audit.verdict, verdict_sentence(audit), STYLES[audit.verdict])
    yield from grounds_text(audit, look)


def grounds_text(audit: Audit, look: Look) -> Iterator[str]:
    """What was checked, and what was hidden or could not be seen."""
    if audit.summary.events:
        yield look.labelled("checked", coverage_sentence(audit), "dim")
    for remark in remarks(audit):
        yield look.labelled(remark.label, remark.text, STYLES.get(remark.label, "dim"))
