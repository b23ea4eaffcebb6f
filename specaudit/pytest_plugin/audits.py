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
from specaudit.auditor import Audit, Finding, Summary
from specaudit.auditor.api import find, options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.fingerprint import digest
from specaudit.auditor.gate import Gate
from specaudit.config import FailOn, load_config
from specaudit.errors import Problem, UsageError
from specaudit.pytest_plugin import ATTACHMENT, FIXTURES
from specaudit.report.layout import Layout
from specaudit.text import printable

LAYOUT = Layout(width=100)
_FILES = pytest.StashKey[list["AuditedFile"]]()


class Settings:
    """The run's configuration and baseline, found from the folder where pytest started."""

    def __init__(self, run: pytest.Config) -> None:
        started_in = run.invocation_params.dir

        def path(option: str) -> Path | None:
            given: str | None = run.getoption(option)
            return None if given is None else started_in / Path(given).expanduser()

        start = started_in if started_in.is_relative_to(run.rootpath) else run.rootpath
        self.config = load_config(path("specaudit_config"), start)
        self.updating: bool = run.getoption("specaudit_update_baseline")
        self.baseline = open_baseline(self.config, path("specaudit_baseline"), create=self.updating)
        self.fail_on: FailOn | None = run.getoption("specaudit_fail_on")
        self.journals = path("specaudit_journals")


class PackedAudit(msgspec.Struct):
    """What the gate over the whole run needs of one test's audit."""

    findings: list[Finding]
    errors: list[Problem]
    summary: Summary
    files: list[str]


def pack(found: Audit | None) -> str | None:
    """An audit as text that any pytest report can carry. None stands for a test cut short."""
    if found is None:
        return None
    packed = PackedAudit(found.findings, found.errors, found.summary, found.files)
    return msgspec.json.encode(packed).decode()


class Marker(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of `pytest.mark.specaudit`."""

    require_effects: str | list[str] = []
    require_fork: bool = False
    fail_on: FailOn | None = None
    select: str | list[str] | None = None
    ignore: str | list[str] | None = None
    any_winner: bool = False
    show_args: bool = False


class AuditedFile:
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
        self._options = options_for(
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

    def failure(self) -> str:
        """The report of an audit that fails, or nothing. A file that has not grown is not read."""
        size = self.path.stat().st_size if self.path.exists() else 0
        if size == self._size:
            return ""
        self._size = size
        self.found = find(self.path, self._options, self._source_format)
        audit = self._gate.apply(self.found)
        if audit.ok or (self._updating and not audit.errors):
            return ""
        return "".join(report.render("text", audit, LAYOUT))


class AuditHooks:
    """The hooks that audit tests. They are registered when the first test needs them."""

    _NAME = "specaudit-audits"

    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    @classmethod
    def of(cls, config: pytest.Config) -> "AuditHooks":
        hooks: AuditHooks | None = config.pluginmanager.get_plugin(cls._NAME)
        if hooks is None:
            with _usage_errors():
                hooks = cls(Settings(config))
            config.pluginmanager.register(hooks, cls._NAME)
        return hooks

    @contextmanager
    def audited(self, request: pytest.FixtureRequest, source_format: str | None) -> Iterator[Path]:
        """A fresh path. What was written since the test's body ended is audited on the way out."""
        path = self._fresh_path(request, source_format)
        with _usage_errors():
            file = AuditedFile(path, source_format, self._settings, _marker(request.node))
        request.node.stash.setdefault(_FILES, []).append(file)
        yield path
        if file.body_passed:
            _judge([file])

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        except (Exception, pytest.fail.Exception):
            for file in item.stash.get(_FILES, ()):
                # The test's own failure comes first, but the audit may explain it.
                if failure := file.failure():
                    item.add_report_section("call", "specaudit", failure)
                file.found = None
            raise
        if not _written_in_teardown(item):
            _judge(item.stash.get(_FILES, []))
        return result

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(
        self, item: pytest.Item
    ) -> Generator[None, pytest.TestReport, pytest.TestReport]:
        outcome = yield
        files = item.stash.get(_FILES, [])
        for file in files if outcome.when == "call" else ():
            file.body_passed = outcome.passed
            if outcome.skipped and not hasattr(outcome, "wasxfail"):
                file.found = None  # unittest's skip is no exception, so it was audited
        if files and outcome.when == "teardown":
            # On the report, because that is what reaches the main process under xdist.
            packed = [pack(each.found) for each in files]
            setattr(outcome, ATTACHMENT, packed)
            del item.stash[_FILES]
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


def _judge(files: list[AuditedFile]) -> None:
    with _usage_errors():
        failures = "".join(file.failure() for file in files)
    if failures:
        _fail(failures)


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
