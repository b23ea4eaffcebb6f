"""The gate over all of a run's tests: stale entries, requirements, and the baseline's update."""

from collections.abc import Iterator

import msgspec
import pytest

from specaudit.auditor import Audit, Finding, Summary
from specaudit.auditor.api import rules_to_run
from specaudit.auditor.gate import Gate
from specaudit.errors import Problem, UsageError
from specaudit.pytest_plugin.settings import Settings
from specaudit.report.layout import Layout
from specaudit.report.summary import grounds_text
from specaudit.report.text import errors_text, findings_text
from specaudit.report.wording import change_remarks, verdict_sentence

_LOOK = Layout(width=100)


class _Packed(msgspec.Struct):
    findings: list[Finding]
    errors: list[Problem]
    summary: Summary
    files: list[str]


def pack(found: Audit | None) -> str | None:
    """An audit as text that any pytest report can carry. None stands for a test cut short."""
    if found is None:
        return None
    packed = _Packed(found.findings, found.errors, found.summary, found.files)
    return msgspec.json.encode(packed).decode()


def close(
    run: pytest.Config, audits: list[str | None], *, whole: bool, passed: bool
) -> tuple[str, bool]:
    """The run's last words, and whether they fail it. `whole` says that every test was run."""
    lines: list[str] = []
    try:
        settings = Settings(run)
        totals = _Totals(settings, audits, whole=whole and (passed or None not in audits))
        if settings.updating:
            lines += totals.update_baseline(passed=passed)
    except UsageError as error:
        return _LOOK.labelled("error", str(error)), True
    audit = totals.gated()
    lines += totals.text(audit)
    return "".join(lines), len(audit.errors) > len(totals.found.errors)


class _Totals:
    def __init__(self, settings: Settings, audits: list[str | None], *, whole: bool) -> None:
        config = settings.config
        parts = [msgspec.json.decode(audit, type=_Packed) for audit in audits if audit is not None]
        self.found = Audit(rules=rules_to_run(config, None, None))
        for part in parts:
            self.found.add(Audit(part.findings, part.errors, part.summary, files=part.files))
        self._unchecked = not whole and bool(config.require_effects or config.require_fork)
        self._gate = Gate(
            config, baseline=settings.baseline, fail_on=settings.fail_on, partial=not whole
        )

    def gated(self) -> Audit:
        return self._gate.apply(self.found)

    def update_baseline(self, *, passed: bool) -> Iterator[str]:
        if not (passed and self.found.files):
            cause = "no test was recorded" if passed else "the tests did not all pass"
            raise UsageError(f"the baseline was not updated, because {cause}")
        for remark in change_remarks(self._gate.update_baseline(self.found)):
            yield _LOOK.labelled(remark.label, remark.text)

    def text(self, audit: Audit) -> Iterator[str]:
        # What failed a test has been shown with that test.
        yield from findings_text([f for f in audit.findings if not audit.fails(f)], _LOOK)
        yield from errors_text(audit.errors[len(self.found.errors) :], _LOOK)
        if self.found.files:
            yield _LOOK.labelled("audited", verdict_sentence(audit))
            yield from grounds_text(audit, _LOOK)
        if self._unchecked:
            text = "the configuration's requirements, because only some of the tests ran"
            yield _LOOK.labelled("not checked", text)
