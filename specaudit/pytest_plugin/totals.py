"""The gate over all of a run's tests: stale entries, requirements, and the baseline's update."""

import os
from collections.abc import Iterator
from glob import glob
from pathlib import Path

import msgspec
import pytest

from specaudit.auditor import Audit
from specaudit.auditor.api import options_for
from specaudit.auditor.gate import Gate
from specaudit.errors import Problem, UsageError
from specaudit.pytest_plugin.audits import LAYOUT, PackedAudit, Settings, find_if_any, has_acts
from specaudit.report.summary import change_remarks, grounds_text, verdict_sentence
from specaudit.report.text import errors_text, findings_text

_NO_EFFECTS = (
    "no test sent a request, called a tool or marked a fork, so there was nothing to audit; "
    "a client that is replaced by a mock object sends nothing"
)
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
    return "".join(lines), totals.fails(audit)


class _Totals:
    def __init__(self, settings: Settings, audits: list[str | None], *, whole: bool) -> None:
        config = settings.config
        self._options = options_for(config, None, None, show_args=False, any_winner=False)
        self.found = Audit(rules=list(self._options.rules))
        parts = [msgspec.json.decode(audit, type=PackedAudit) for audit in audits if audit]
        for part in parts:
            self.found.add(self._completed(part))
        self._settled = {file for part in parts if part.is_settled for file in part.files}
        self._shown = {error for part in parts for error in part.errors}  # with their tests
        self._is_idle = bool(parts) and not self.found.files
        self._unchecked = not whole and bool(config.require_effects or config.require_fork)
        self._gate = Gate(
            config, baseline=settings.baseline, fail_on=settings.fail_on, partial=not whole
        )

    def _completed(self, part: PackedAudit) -> Audit:
        """A process that one test starts, such as a session's server, writes on to its record."""
        found = Audit(part.findings, part.errors, part.summary, files=part.files)
        if part.record is not None and os.path.exists(part.record[0]):
            path, size = Path(part.record[0]), part.record[1]
            if not part.is_settled and has_acts(path, size):
                found = find_if_any(path, self._options)
            if not found.files:
                path.unlink()  # `specaudit check` would refuse it
        return found

    def gated(self) -> Audit:
        audit = self._gate.apply(self.found)
        if self._is_idle:
            audit.errors.append(Problem("pytest", None, _NO_EFFECTS))
        return audit

    def fails(self, audit: Audit) -> bool:
        """Whether the run fails for a reason that failed no test."""
        unsettled = (finding for finding in audit.findings if finding.file not in self._settled)
        return any(map(audit.fails, unsettled)) or not self._shown.issuperset(audit.errors)

    def update_baseline(self, *, passed: bool) -> Iterator[str]:
        if not (passed and self.found.files):
            cause = "no test was recorded" if passed else "the tests did not all pass"
            raise UsageError(f"the baseline was not updated, because {cause}")
        for remark in change_remarks(self._gate.update_baseline(self.found)):
            yield LAYOUT.labelled(remark.label, remark.text)

    def text(self, audit: Audit) -> Iterator[str]:
        # What failed a test has been shown with that test.
        findings = [f for f in audit.findings if f.file not in self._settled or not audit.fails(f)]
        yield from findings_text(findings, LAYOUT)
        yield from errors_text([e for e in audit.errors if e not in self._shown], LAYOUT)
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
