"""The gate over all of a run's tests: stale entries, requirements, and the baseline's update."""

import os
from collections.abc import Iterator
from glob import glob
from itertools import chain
from pathlib import Path

import msgspec
import pytest

from specaudit.auditor import Audit
from specaudit.auditor.gate import Gate
from specaudit.errors import Problem, UsageError
from specaudit.pytest_plugin.audits import LAYOUT, PackedAudit, Settings, find_if_any, has_acts
from specaudit.report.summary import change_remarks, grounds_text, verdict_sentence
from specaudit.report.text import errors_text, findings_text
from specaudit.report.trials import trials_text

_NO_EFFECTS = (
    "no test sent a request, called a tool or marked a fork, so there was nothing to audit; "
    "a client that is replaced by a mock object sends nothing"
)
_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


def close(
    session: pytest.Session, packed: list[str | None], *, uses_fixtures: bool, deselected: bool
) -> str:
    """Fail the run for any reason that failed no test. Returns its summary."""
    run, passed = session.config, session.exitstatus == pytest.ExitCode.OK
    parts = [msgspec.json.decode(each, type=PackedAudit) for each in packed if each]
    provoking = run.pluginmanager.get_plugin("specaudit-provoke")
    # Provoking alone cannot show that a requirement is met, or that an entry is stale.
    is_auditing = not provoking or uses_fixtures or not all(part.is_provoked for part in parts)
    finished = session.exitstatus <= pytest.ExitCode.TESTS_FAILED and not session.shouldfail
    audited_all = finished and not deselected and (passed or None not in packed)
    whole = is_auditing and audited_all and _asks_for_every_test(run)
    try:
        settings = Settings.of(run)
        gate, found = settings.gate(partial=not whole), _total(parts, settings)
        if provoking:
            provoking.add_errors(session, found, parts)
        lines = list(_update_baseline(gate, found, passed)) if settings.updating else []
    except UsageError as error:
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
        return LAYOUT.labelled("error", str(error))
    audit = gate.apply(found)
    if parts and not (found.files or provoking):
        audit.errors.append(Problem("pytest", None, _NO_EFFECTS))

    # What failed a test has been shown with that test.
    settled = {file for part in parts if part.is_settled for file in part.files}
    shown = {error for part in parts if part.is_settled for error in part.errors}
    findings = [f for f in audit.findings if f.file not in settled or not audit.fails(f)]
    errors = [error for error in audit.errors if error not in shown]
    if errors or any(map(audit.fails, findings)):
        session.exitstatus = session.exitstatus or pytest.ExitCode.TESTS_FAILED
    lines += [*findings_text(findings, LAYOUT), *trials_text(audit, LAYOUT)]
    lines += errors_text(errors, LAYOUT)
    if found.files:
        lines += [LAYOUT.labelled("audited", verdict_sentence(audit)), *grounds_text(audit, LAYOUT)]
    config = settings.config
    if is_auditing and not whole and (config.require_effects or config.require_fork):
        text = "the configuration's requirements, because only some of the tests ran"
        lines.append(LAYOUT.labelled("not checked", text))
    return "".join(lines)


def _total(parts: list[PackedAudit], settings: Settings) -> Audit:
    total = Audit(rules=settings.options.rules)
    for part in parts:
        found = part.unpack()
        # A process that one test starts, such as a session's server, writes on to its record.
        if part.record is not None and os.path.exists(part.record[0]):
            path, size = Path(part.record[0]), part.record[1]
            if not part.is_settled and has_acts(path, size):
                found = find_if_any(path, settings.options)
            if not found.files:
                path.unlink()  # `specaudit check` would refuse it
        total.add(found)
    total.notes = list(dict.fromkeys(total.notes))
    return total


def _update_baseline(gate: Gate, found: Audit, passed: bool) -> Iterator[str]:
    if not (passed and found.files) and not found.errors:  # an error is the better reason
        cause = "no test was recorded" if passed else "the tests did not all pass"
        raise UsageError(f"the baseline was not updated, because {cause}")
    for remark in change_remarks(gate.update_baseline(found)):
        yield LAYOUT.labelled(remark.label, remark.text)


def _asks_for_every_test(run: pytest.Config) -> bool:
    """No option leaves a test out, and each test file is under one of the given paths."""
    if any(run.getoption(name, None) for name in _FILTERS):
        return False
    root = run.rootpath.resolve()
    given = [(run.invocation_params.dir / arg).resolve() for arg in run.args]
    found = (glob(each, root_dir=root, recursive=True) for each in run.getini("testpaths"))
    suites = [(root / suite).resolve() for suite in chain(*found)] or [root]
    return not any(_leaves_out(suite, given, run) for suite in suites)


def _leaves_out(path: Path, given: list[Path], run: pytest.Config) -> bool:
    """Whether this path is, or holds, a test file that is under none of those given."""
    if any(path.is_relative_to(each) for each in given):
        return False
    if not os.path.isdir(path):
        return any(map(path.match, run.getini("python_files")))
    if not os.access(path, os.R_OK | os.X_OK) or (path / "pyvenv.cfg").exists():
        return False
    return any(
        _leaves_out(inner, given, run)
        for inner in path.iterdir()
        if not (inner.is_symlink() or any(map(inner.match, run.getini("norecursedirs"))))
    )
