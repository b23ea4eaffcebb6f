"""Records tests, and audits each when it ends: those that use a fixture, or with `--specaudit` all.

pytest loads this module on every run, so it imports the auditor only when it is needed.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Generator, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from _pytest.terminal import TerminalReporter

    from specaudit.journal.writer import JournalWriter

FIXTURES = ("specaudit_journal", "specaudit_langgraph", "specaudit_path")
ATTACHMENT = "specaudit_audits"  # the attribute of a test's last report that holds its audits
_OPTIONS_THAT_NEED_AUDITS = (
    "specaudit",
    "specaudit_journals",
    "specaudit_update_baseline",
    "specaudit_provoke",
)
_PLACES = {"action": "append", "default": [], "metavar": "HOST[:PORT]"}
_PROVOKE_OPTIONS: dict[str, dict[str, Any]] = {
    "--specaudit-disposable": {**_PLACES, "help": "Effects may be repeated here."},
    "--specaudit-allow-reads": {**_PLACES, "help": "Reads and model calls may go here."},
    "--specaudit-reset": {"metavar": "COMMAND", "help": "Run this before each run of a test."},
    "--specaudit-fault": {"metavar": "NAME", "help": "Try only this fault."},
    "--specaudit-run-limit": {"type": float, "metavar": "SECONDS", "help": "Then stop a run."},
    "--specaudit-budget": {"type": float, "metavar": "SECONDS", "help": "Then try no new fault."},
}


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("specaudit").addoption
    add("--specaudit", action="store_true", help="Record and audit every test.")
    add("--specaudit-journals", metavar="DIR", help="Keep each test's journal in this folder.")
    add("--specaudit-config", metavar="FILE", help="Use this, not the nearest specaudit.toml.")
    add("--specaudit-baseline", metavar="FILE", help="Let the faults that it lists pass.")
    add("--specaudit-fail-on", choices=("hazard", "harm"), help="The least that fails a test.")
    add(
        "--specaudit-update-baseline",
        action="store_true",
        help="Write this run's faults to the baseline.",
    )
    add("--specaudit-provoke", action="store_true", help="Run tests again, under faults.")
    for option, settings in _PROVOKE_OPTIONS.items():
        add(option, **settings)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "specaudit(require_effects, require_fork, fail_on, select, ignore, any_winner, show_args): "
        "how this test's journal is audited.",
    )
    config.pluginmanager.register(Session(config), "specaudit-session")
    provokes = config.getoption("specaudit_provoke")
    if not provokes and (given := [each for each in _PROVOKE_OPTIONS if config.getoption(each)]):
        raise pytest.UsageError(f"{given[0]} needs --specaudit-provoke")
    if config.getoption("specaudit"):
        from specaudit.pytest_plugin.audits import SuiteHooks

        _register(SuiteHooks, config, "specaudit-suite")
    if provokes:
        from specaudit.pytest_plugin.provoking import ProvokeHooks

        _register(ProvokeHooks, config, "specaudit-provoke")


def _register(hooks: Callable[[pytest.Config], object], config: pytest.Config, name: str) -> None:
    from specaudit.errors import UsageError

    try:
        config.pluginmanager.register(hooks(config), name)
    except UsageError as error:
        raise pytest.UsageError(f"specaudit: {error}") from None


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Where a whole run is one recording, a test's calls must not pass for repeats of another's."""
    actors = sys.modules.get("specaudit.recorder.actors")
    if actors is None or not actors.log.files:
        return (yield)
    with actors.acting_as("test", item.nodeid):
        return (yield)


def pytest_runtest_setup(item: pytest.Item) -> None:
    marked = any(marker.name == "specaudit" for marker in item.own_markers)
    if marked and not (_uses_a_fixture(item) or item.config.getoption("specaudit")):
        message = (
            f"the test is marked `specaudit`, but uses none of {', '.join(FIXTURES)}, "
            "and --specaudit is not given"
        )
        pytest.fail(message, pytrace=False)


@pytest.fixture
def specaudit_path(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Where the test, or a program that it starts, must write a journal."""
    from specaudit.pytest_plugin.audits import audited

    with audited(request.node) as path:
        yield path


@pytest.fixture
def specaudit_journal(specaudit_path: Path) -> Iterator[JournalWriter]:
    """A writer for the test's journal."""
    from specaudit.journal.writer import JournalWriter

    with JournalWriter(specaudit_path) as writer:
        yield writer


@pytest.fixture
def specaudit_langgraph(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Records all that the test does, with LangGraph or without. Its value is the record's path."""
    from specaudit.pytest_plugin.audits import recorded

    with recorded(request.node) as path:
        yield path


def _uses_a_fixture(item: pytest.Item) -> bool:
    return any(name in FIXTURES for name in getattr(item, "fixturenames", ()))


class Session:
    """Collects the tests' audits, and ends the run with the gate over all of them."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._audits: dict[str, list[str | None]] = {}  # by test, so that a rerun counts once
        self._uses_fixtures = self._deselected = False
        self._closing = ""

    def pytest_itemcollected(self, item: pytest.Item) -> None:
        # If every such test is then skipped, the requirements must still be checked.
        self._uses_fixtures = self._uses_fixtures or _uses_a_fixture(item)

    def pytest_deselected(self) -> None:
        self._deselected = True

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if audits := getattr(report, ATTACHMENT, None):
            self._audits[report.nodeid] = audits

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        config = self._config
        dry_run = any(config.getoption(name, False) for name in ("collectonly", "setuponly"))
        is_asked = self._uses_fixtures or any(map(config.getoption, _OPTIONS_THAT_NEED_AUDITS))
        if not (self._audits or is_asked) or dry_run or hasattr(config, "workerinput"):
            return
        from specaudit.pytest_plugin.totals import close

        audits = [audit for audits in self._audits.values() for audit in audits]
        self._closing = close(
            session, audits, uses_fixtures=self._uses_fixtures, deselected=self._deselected
        )

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._closing:
            terminalreporter.section("specaudit")
            terminalreporter.write(self._closing)
