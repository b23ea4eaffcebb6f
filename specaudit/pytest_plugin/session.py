"""Follows a pytest run, so as to close it with what only all its tests together can show."""

from __future__ import annotations

from typing import TYPE_CHECKING

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

FIXTURES = ("specaudit_journal", "specaudit_langgraph", "specaudit_path")
ATTACHMENT = "specaudit_audits"  # of a test's last report
_OPTIONS_THAT_NEED_RECORDS = ("specaudit_journals", "specaudit_update_baseline")


def uses_a_fixture(item: pytest.Item) -> bool:
    return any(name in FIXTURES for name in getattr(item, "fixturenames", ()))


class Session:
    NAME = "specaudit-session"

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._audits: dict[str, list[str | None]] = {}  # by test, so that a rerun counts once
        self._expected = any(map(config.getoption, _OPTIONS_THAT_NEED_RECORDS))
        self._deselected = False
        self._closing = ""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # If every such test is then skipped, the requirements must still be checked.
        self._expected = self._expected or uses_a_fixture(item)

    def pytest_deselected(self) -> None:
        self._deselected = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if audits := getattr(report, ATTACHMENT, None):
            self._audits[report.nodeid] = audits

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        replay = any(config.getoption(name, False) for name in ("collectonly", "setuponly"))
        if not (self._audits or self._expected) or replay or hasattr(config, "workerinput"):
            return
        from specaudit.pytest_plugin.extent import asks_for_every_test
        from specaudit.pytest_plugin.totals import close

        passed = session.exitstatus == pytest.ExitCode.OK
        finished = session.exitstatus <= pytest.ExitCode.TESTS_FAILED and not session.shouldfail
        self._closing, failed = close(
            config,
            [audit for audits in self._audits.values() for audit in audits],
            whole=finished and not self._deselected and asks_for_every_test(config),
            passed=passed,
        )
        if failed and passed:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._closing:
            terminalreporter.section("specaudit")
            terminalreporter.write(self._closing)
