"""Fixtures that record a test, and audit it when it ends.

pytest loads this module on every run, so it imports the auditor only once a fixture is used.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from specaudit.pytest_plugin.session import FIXTURES, Session, uses_a_fixture

if TYPE_CHECKING:
    from specaudit.journal.writer import JournalWriter


def pytest_addoption(parser: pytest.Parser) -> None:
    add = parser.getgroup("specaudit").addoption
    add("--specaudit-journals", metavar="DIR", help="Keep each test's journal in this folder.")
    add("--specaudit-config", metavar="FILE", help="Use this, not the nearest specaudit.toml.")
    add("--specaudit-baseline", metavar="FILE", help="Let the faults that it lists pass.")
    add("--specaudit-fail-on", choices=("hazard", "harm"), help="The least that fails a test.")
    add(
        "--specaudit-update-baseline",
        action="store_true",
        help="Write this run's faults to the baseline.",
    )


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "specaudit(require_effects, require_fork, fail_on, select, ignore, any_winner, show_args): "
        "how this test's journal is audited.",
    )
    config.pluginmanager.register(Session(config), Session.NAME)


def pytest_runtest_setup(item: pytest.Item) -> None:
    marked = any(marker.name == "specaudit" for marker in item.own_markers)
    if marked and not uses_a_fixture(item):
        message = f"the test is marked `specaudit`, but uses none of {', '.join(FIXTURES)}"
        pytest.fail(message, pytrace=False)


@pytest.fixture
def specaudit_path(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Where the test, or a program that it starts, must write a journal."""
    with _audited(request, None) as path:
        yield path


@pytest.fixture
def specaudit_journal(specaudit_path: Path) -> Iterator[JournalWriter]:
    """A writer for the test's journal."""
    from specaudit.journal.writer import JournalWriter

    with JournalWriter(specaudit_path) as writer:
        yield writer


@pytest.fixture
def specaudit_langgraph(request: pytest.FixtureRequest) -> Iterator[Path]:
    """Records all that LangGraph does during the test. Its value is the record's path."""
    from specaudit.recorder import record

    with _audited(request, "langgraph") as path, record(path):
        yield path


def _audited(
    request: pytest.FixtureRequest, source_format: str | None
) -> AbstractContextManager[Path]:
    from specaudit.pytest_plugin.recording import Recorder

    return Recorder.of(request.config).audited(request, source_format)
