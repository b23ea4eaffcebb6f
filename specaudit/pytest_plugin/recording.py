"""One test's journal: where it goes, when it is audited, and how that fails the test."""

import inspect
import re
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NoReturn

import msgspec
import pytest

from specaudit import report
from specaudit.auditor import Audit
from specaudit.auditor.api import find, options_for
from specaudit.auditor.fingerprint import digest
from specaudit.auditor.gate import Gate
from specaudit.config import FailOn
from specaudit.errors import UsageError
from specaudit.pytest_plugin.session import ATTACHMENT, FIXTURES
from specaudit.pytest_plugin.settings import Settings
from specaudit.pytest_plugin.totals import pack
from specaudit.report.layout import Layout
from specaudit.text import printable

_RECORDINGS = pytest.StashKey[list["Recording"]]()


class Marker(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of `pytest.mark.specaudit`."""

    require_effects: str | list[str] = []
    require_fork: bool = False
    fail_on: FailOn | None = None
    select: str | list[str] | None = None
    ignore: str | list[str] | None = None
    any_winner: bool = False
    show_args: bool = False


class Recording:
    """A file that a test writes."""

    def __init__(
        self, path: Path, source_format: str | None, settings: Settings, marker: Marker
    ) -> None:
        self.path = path
        self.found: Audit | None = None  # by the last audit, before the gate
        self.body_passed = False
        self._source_format = source_format
        self._size: int | None = None
        self._updating = settings.updating
        self._request = options_for(
            settings.config,
            marker.select,
            marker.ignore,
            show_args=marker.show_args,
            any_winner=marker.any_winner,
        )
        self._gate = Gate(
            settings.config,
            baseline=settings.baseline,
            fail_on=marker.fail_on or settings.fail_on,
            require_effects=marker.require_effects,
            require_fork=marker.require_fork,
            partial=True,
        )

    def complaint(self) -> str:
        """The report of an audit that fails, or nothing. A file that has not grown is not read."""
        size = self.path.stat().st_size if self.path.exists() else 0
        if size == self._size:
            return ""
        self._size = size
        self.found = find(self.path, self._request, self._source_format)
        audit = self._gate.apply(self.found)
        if audit.ok or (self._updating and not audit.errors):
            return ""
        return "".join(report.render("text", audit, Layout(width=100)))


class Recorder:
    """The hooks that audit tests. They are registered when the first test needs them."""

    _NAME = "specaudit-recorder"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @classmethod
    def of(cls, config: pytest.Config) -> "Recorder":
        recorder: Recorder | None = config.pluginmanager.get_plugin(cls._NAME)
        if recorder is None:
            with _usage_errors():
                recorder = cls(Settings(config))
            config.pluginmanager.register(recorder, cls._NAME)
        return recorder

    @contextmanager
    def audited(self, request: pytest.FixtureRequest, source_format: str | None) -> Iterator[Path]:
        """A fresh path. What was written since the test's body ended is audited on the way out."""
        path = self._fresh_path(request, source_format)
        with _usage_errors():
            recording = Recording(path, source_format, self._settings, _marker(request.node))
        request.node.stash.setdefault(_RECORDINGS, []).append(recording)
        yield path
        if recording.body_passed:
            _judge([recording])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        except (Exception, pytest.fail.Exception):
            for recording in item.stash.get(_RECORDINGS, ()):
                # The test's own failure comes first, but the audit may explain it.
                if complaint := recording.complaint():
                    item.add_report_section("call", "specaudit", complaint)
                recording.found = None
            raise
        if not _written_in_teardown(item):
            _judge(item.stash.get(_RECORDINGS, []))
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        recordings = item.stash.get(_RECORDINGS, [])
        for recording in recordings if outcome.when == "call" else ():
            recording.body_passed = outcome.passed
            if outcome.skipped and not hasattr(outcome, "wasxfail"):
                recording.found = None  # unittest's skip is no exception, so it was audited
        if recordings and outcome.when == "teardown":
            # On the report, because that is what reaches the main process under xdist.
            packed = [pack(each.found) for each in recordings]
            setattr(outcome, ATTACHMENT, packed)
            del item.stash[_RECORDINGS]
        return outcome

    def _fresh_path(self, request: pytest.FixtureRequest, source_format: str | None) -> Path:
        folder = self._settings.journals
        if folder is None:
            folder = request.getfixturevalue("tmp_path_factory").getbasetemp() / "specaudit"
        test = request.node.nodeid
        name = re.sub(r"[^\w.]+", "-", test, flags=re.ASCII)[-100:].strip("-.")
        path = Path(folder, source_format or "", f"{name}-{digest(test)[:8]}.jsonl")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)  # writers append
        return path


def _judge(recordings: list[Recording]) -> None:
    with _usage_errors():
        complaints = "".join(recording.complaint() for recording in recordings)
    if complaints:
        _fail(complaints)


def _written_in_teardown(item: pytest.Item) -> bool:
    """Whether a fixture of the user's, built on one of ours, has yet to run its own ending."""
    fixtures = getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})

    def records(name: str, seen: frozenset[str] = frozenset()) -> bool:
        needs = fixtures[name][-1].argnames if name in fixtures and name not in seen else ()
        return name in FIXTURES or any(records(n, seen | {name}) for n in needs)

    def has_ending(function: Any) -> bool:
        function = inspect.unwrap(function)
        return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)

    return any(
        name not in FIXTURES and has_ending(definitions[-1].func) and records(name)
        for name, definitions in fixtures.items()
    )


def _marker(item: pytest.Item) -> Marker:
    given: dict[str, Any] = {}
    for marker in item.iter_markers("specaudit"):
        if marker.args:
            raise UsageError("pytest.mark.specaudit takes only keyword arguments")
        given = {**marker.kwargs, **given}  # the nearest comes first, and wins
    try:
        return msgspec.convert(given, Marker)
    except msgspec.ValidationError as error:
        raise UsageError(f"pytest.mark.specaudit: {error}") from None


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _fail(f"specaudit: {printable(str(error))}")


def _fail(message: str) -> NoReturn:
    raise pytest.fail.Exception(message, pytrace=False) from None
