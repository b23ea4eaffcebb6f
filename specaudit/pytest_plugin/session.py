"""Follows a pytest run, so as to close it with what only all its tests together can show."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

ATTACHMENT = "specaudit_audits"  # of a test's last report
_FILTERS = ("keyword", "markexpr", "deselect", "ignore", "ignore_glob", "lf", "stepwise")


class Session:
    NAME = "specaudit-session"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._audits: dict[str, list[str | None]] = {}  # by test, so that a rerun counts once
        self._deselected = False
        self._closing = ""

    def pytest_deselected(self) -> None:
        self._deselected = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if audits := getattr(report, ATTACHMENT, None):
            self._audits[report.nodeid] = audits

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        wanted = self._audits or self._config.getoption("specaudit_update_baseline")
        if not wanted or hasattr(self._config, "workerinput"):
            return
        from specaudit.pytest_plugin.totals import close

        passed = session.exitstatus == pytest.ExitCode.OK
        finished = session.exitstatus <= pytest.ExitCode.TESTS_FAILED and not session.shouldfail
        self._closing, failed = close(
            self._config,
            [audit for audits in self._audits.values() for audit in audits],
            whole=finished and self._asks_for_every_test(),
            passed=passed,
        )
        if failed and passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._closing:
            terminalreporter.section("specaudit")
            terminalreporter.write(self._closing)

    def _asks_for_every_test(self) -> bool:
        config, root = self._config, self._config.rootpath.resolve()
        if self._deselected or any(config.getoption(name, None) for name in _FILTERS):
            return False
        if getattr(getattr(config, "args_source", None), "name", None) == "TESTPATHS":
            return True
        given = [(config.invocation_params.dir / arg).resolve() for arg in config.args]
        if suites := [root / path for path in config.getini("testpaths")]:
            return all(any(suite.is_relative_to(path) for path in given) for suite in suites)
        return any(
            root.is_relative_to(path) or path in (root / "tests", root / "test") for path in given
        )
