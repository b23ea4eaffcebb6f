"""The last lines of a report that people read."""

from collections.abc import Iterator

from specaudit.auditor import Audit
from specaudit.report.look import STYLES, Look
from specaudit.report.wording import coverage_sentence, verdict_sentence


def closing_text(audit: Audit, look: Look) -> Iterator[str]:
    """The verdict, and what it rests on."""
    yield look.labelled(audit.verdict, verdict_sentence(audit), STYLES[audit.verdict])
    if audit.summary.events:
        yield look.labelled("checked", coverage_sentence(audit), "dim")
    for blind_spot in audit.summary.blind_spots:
        yield look.labelled("blind spot", blind_spot, "dim")
