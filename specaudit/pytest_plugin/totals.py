"""The gate over all of a run's tests: stale entries, requirements, and the baseline's update."""

import os
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import msgspec
import pytest

from specaudit.auditor import Audit
from specaudit.auditor.api import rules_to_run
from specaudit.auditor.gate import Gate
from specaudit.errors import UsageError
from specaudit.pytest_plugin.audits import LAYOUT, PackedAudit, Settings
from specaudit.report.summary import grounds_text
from specaudit.report.text import errors_text, findings_text
from specaudit.report.wording import change_remarks, verdict_sentence

_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def close(
    run: pytest.Config, audits: list[str | None], *, whole: bool, passed: bool
) -> tuple[str, bool]:
    """The run's summary, and whether the run fails. `whole` says that every test was run."""
    lines: list[str] = []
    try:
        settings = Settings(run)
        totals = _Totals(settings, audits, whole=whole and (passed or None not in audits))
        if settings.updating:
            lines += totals.update_baseline(passed=passed)
    except UsageError as error:
        return LAYOUT.labelled("error", str(error)), True
    audit = totals.gated()
    lines += totals.text(audit)
    return "".join(lines), len(audit.errors) > len(totals.found.errors)


class _Totals:
    def __init__(self, settings: Settings, audits: list[str | None], *, whole: bool) -> None:
        config = settings.config
        parts = [
            msgspec.json.decode(audit, type=PackedAudit) for audit in audits if audit is not None
        ]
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
            yield LAYOUT.labelled(remark.label, remark.text)

    def text(self, audit: Audit) -> Iterator[str]:
        # What failed a test has been shown with that test.
        yield from findings_text([f for f in audit.findings if not audit.fails(f)], LAYOUT)
        yield from errors_text(audit.errors[len(self.found.errors) :], LAYOUT)
        if self.found.files:
            yield LAYOUT.labelled("audited", verdict_sentence(audit))
            yield from grounds_text(audit, LAYOUT)
        if self._unchecked:
            text = "the configuration's requirements, because only some of the tests ran"
            yield LAYOUT.labelled("not checked", text)


def asks_for_every_test(run: pytest.Config) -> bool:
    """No option leaves a test out, and each test file is under one of the given paths."""
    if any(run.getoption(name, None) for name in _FILTERS):
        return False
    root = run.rootpath.resolve()
    given = [(run.invocation_params.dir / arg).resolve() for arg in run.args]
    suites = [suite for each in run.getini("testpaths") for suite in _expand(root, each)]
    return not any(True for suite in suites or [root] for _ in _left_out(suite, given, run))


def _expand(root: Path, pattern: str) -> list[Path]:
    return [(root / found).resolve() for found in glob(pattern, root_dir=root, recursive=True)]


def _left_out(path: Path, given: list[Path], run: pytest.Config) -> Iterator[Path]:
    if any(path.is_relative_to(each) for each in given):
        return
    if not os.path.isdir(path):
        if any(map(path.match, run.getini("python_files"))):
            yield path
    elif os.access(path, os.R_OK | os.X_OK) and not (path / "pyvenv.cfg").exists():
        for inner in path.iterdir():
            if not (inner.is_symlink() or any(map(inner.match, run.getini("norecursedirs")))):
                yield from _left_out(inner, given, run)
