"""One test's journal: where it goes, when it is audited, and how that fails the test."""

import inspect
import re
import sys
from collections.abc import Container, Generator, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
import pytest

from specaudit import recorder, report
from specaudit.adapters.record import NOTHING_TO_AUDIT
from specaudit.auditor import Audit, Finding, Summary
from specaudit.auditor.api import find, options_for
from specaudit.auditor.baseline import open_baseline
from specaudit.auditor.fingerprint import digest
from specaudit.auditor.gate import Gate
from specaudit.auditor.outcome import Trial
from specaudit.auditor.run import AuditOptions
from specaudit.config import Config, FailOn, load_config
from specaudit.errors import Problem, UsageError
from specaudit.pytest_plugin import ATTACHMENT, FIXTURES
from specaudit.recorder.faults.orders import Needed
from specaudit.report.layout import Layout
from specaudit.text import printable

LAYOUT = Layout(width=100)
JOURNALS = pytest.StashKey[Path]()  # on a test, a folder to use in place of the run's
_RECORDING_FIXTURE = "specaudit_langgraph"
_ACT = re.compile(rb'^\{"fact":"(?!opened|closed|actor|listener)', re.MULTILINE)
_SETTINGS = pytest.StashKey["Settings"]()
_FILES = pytest.StashKey[list["AuditedFile"]]()


class Marker(msgspec.Struct, forbid_unknown_fields=True):
    """The arguments of `pytest.mark.specaudit`."""

    require_effects: str | list[str] = []
    require_fork: bool = False
    fail_on: FailOn | None = None
    select: str | list[str] | None = None
    ignore: str | list[str] | None = None
    any_winner: bool = False
    show_args: bool = False

    @classmethod
    def of(cls, item: pytest.Item) -> "Marker":
        given: dict[str, Any] = {}
        for marker in item.iter_markers("specaudit"):
            if marker.args:
                raise UsageError("pytest.mark.specaudit takes only keyword arguments")
            given = {**marker.kwargs, **given}  # the nearest comes first, and wins
        try:
            return msgspec.convert(given, cls)
        except msgspec.ValidationError as error:
            raise UsageError(f"pytest.mark.specaudit: {error}") from None

    def options(self, config: Config) -> AuditOptions:
        return options_for(
            config, self.select, self.ignore, show_args=self.show_args, any_winner=self.any_winner
        )


class Settings:
    """The run's configuration and baseline, found from the folder where pytest started."""

    def __init__(self, run: pytest.Config) -> None:
        started_in = run.invocation_params.dir

        def path(option: str) -> Path | None:
            given: str | None = run.getoption(option)
            return None if given is None else started_in / Path(given).expanduser()

        start = started_in if started_in.is_relative_to(run.rootpath) else run.rootpath
        self.config = load_config(path("specaudit_config"), start)
        self.options = Marker().options(self.config)
        self.updating: bool = run.getoption("specaudit_update_baseline")
        self.journals = path("specaudit_journals")
        baseline = open_baseline(self.config, path("specaudit_baseline"), create=self.updating)
        fail_on = run.getoption("specaudit_fail_on")
        self.gate = partial(Gate, self.config, baseline=baseline, fail_on=fail_on, partial=True)

    @classmethod
    def of(cls, run: pytest.Config) -> "Settings":
        if _SETTINGS not in run.stash:
            run.stash[_SETTINGS] = cls(run)
        return run.stash[_SETTINGS]


class PackedAudit(msgspec.Struct):
    """What the gate over the whole run needs of one test's audit, or of its faulted runs."""

    findings: list[Finding]
    errors: list[Problem]
    files: list[str]  # none, if the test did nothing
    is_settled: bool  # its findings failed the test, or the test's marker lets them pass
    summary: Summary = msgspec.field(default_factory=Summary)
    record: tuple[str, int] | None = None  # its path, and its size when it was audited
    is_provoked: bool = False
    trials: list[Trial] = []
    notes: list[str] = []
    needs: list[Needed] = []

    def as_text(self) -> str:
        """Only text on a test's report is sure to reach the main process under xdist."""
        return msgspec.json.encode(self).decode()

    def unpack(self) -> Audit:
        audit = Audit(self.findings, self.errors, self.summary, files=self.files)
        audit.trials, audit.notes = self.trials, self.notes
        return audit


class AuditedFile:
    """A journal that a test writes, or its record."""

    def __init__(self, item: pytest.Item, *, is_record: bool) -> None:
        settings, marker = Settings.of(item.config), Marker.of(item)
        folder = item.stash.get(JOURNALS, settings.journals)
        self.path = _fresh_path(item, folder, "langgraph" if is_record else "")
        self.found: Audit | None = None  # by the last audit, before the gate
        self.body_passed = False
        self._is_record = is_record
        self._may_be_empty = is_record and not _asks_for_a_record(item)
        self._size = -1
        self._is_settled = marker.fail_on is not None
        self._updating = settings.updating
        self._options = marker.options(settings.config)
        self._gate = settings.gate(
            fail_on=marker.fail_on or item.config.getoption("specaudit_fail_on"),
            require_effects=marker.require_effects,
            require_fork=marker.require_fork,
        )

    def failure(self, *, is_final: bool) -> str:
        """The report of an audit that fails, or nothing. A file that has not grown is not read."""
        size = self.path.stat().st_size if self.path.exists() else 0
        is_idle = self._is_record and self.found is not None and not has_acts(self.path, self._size)
        if size == self._size or is_idle:
            self._size = size
            return ""
        found = (find_if_any if self._may_be_empty else find)(self.path, self._options)
        if found.errors and self._may_be_empty and not is_final:
            return ""  # the test's mocks are still in place, and may be what keeps us from reading
        if self._is_record and not is_final:  # we know why the recording has not ended
            spots = found.summary.blind_spots
            spots[:] = [spot for spot in spots if not spot.startswith("the end of a recording")]
        self.found, self._size = found, size
        audit = self._gate.apply(found)
        if audit.ok or (self._updating and not audit.errors):
            return ""
        self._is_settled = True
        return "".join(report.render("text", audit, LAYOUT))

    def failure_so_far(self) -> str:
        """The same, when the test's body has ended and its fixtures have not."""
        if files := sys.modules.get("specaudit.recorder.files"):
            files.look_again()
        with suppress(Exception) if self._may_be_empty else nullcontext():
            return self.failure(is_final=False)
        return ""

    def pack(self) -> str | None:
        """None stands for a test that was cut short."""
        if (found := self.found) is None:
            return None
        record = (str(self.path), self._size) if self._is_record else None
        return PackedAudit(
            found.findings, found.errors, found.files, self._is_settled, found.summary, record
        ).as_text()


def has_acts(record: Path, start: int = 0) -> bool:
    """Whether a record holds more, from this byte on, than who ran and when."""
    return bool(_ACT.search(record.read_bytes(), start))


def find_if_any(record: Path, options: AuditOptions) -> Audit:
    """Like `find`, but a record with nothing in it gives an audit of no files, and no error."""
    if not has_acts(record):
        return Audit(rules=list(options.rules))
    found = find(record, options)
    errors = [error for error in found.errors if not error.message.startswith(NOTHING_TO_AUDIT)]
    if errors != found.errors:
        found.errors, found.files = errors, found.files if errors else []
    return found


@contextmanager
def audited(item: pytest.Item, *, is_record: bool = False) -> Iterator[Path]:
    """A fresh path. What was written since the test's body ended is audited on the way out."""
    plugins = item.config.pluginmanager
    if not plugins.has_plugin("specaudit-audits"):
        plugins.register(AuditHooks(), "specaudit-audits")
    with _usage_errors():
        file = AuditedFile(item, is_record=is_record)
    item.stash.setdefault(_FILES, []).append(file)
    yield file.path
    if file.body_passed:
        with _usage_errors():
            _fail_if(file.failure(is_final=True))


@contextmanager
def recorded(item: pytest.Item) -> Iterator[Path]:
    """The same, with the recorder writing there."""
    with audited(item, is_record=True) as path, recorder.record(path):
        yield path


class AuditHooks:
    """The hooks that audit tests. They are registered when the first test needs them."""

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_call(self, item: pytest.Item) -> Generator[None, object, object]:
        try:
            result = yield
        except (Exception, pytest.fail.Exception):
            for file in item.stash.get(_FILES, ()):
                # The test's own failure comes first, but the audit may explain it.
                if failure := file.failure_so_far():
                    item.add_report_section("call", "specaudit", failure)
                file.found = None
            raise
        if not _written_in_teardown(item):
            with _usage_errors():
                _fail_if("".join(file.failure_so_far() for file in item.stash.get(_FILES, ())))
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
            setattr(outcome, ATTACHMENT, [each.pack() for each in files])
            del item.stash[_FILES]
        return outcome


class SuiteHooks:
    """`--specaudit`. Unlike a fixture, hooks also see the setup of a module's or a session's."""

    def __init__(self, config: pytest.Config) -> None:
        Settings.of(config)  # so that a bad configuration stops the run, and not each test
        self._recording = ExitStack()
        config.add_cleanup(self._recording.close)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_setup(self, item: pytest.Item) -> Generator[None, None, None]:
        if _RECORDING_FIXTURE not in getattr(item, "fixturenames", ()):
            self._recording.enter_context(recorded(item))
        return (yield)

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_teardown(self) -> Generator[None, None, None]:
        with self._recording:
            return (yield)


def _fresh_path(item: pytest.Item, folder: Path | None, subfolder: str) -> Path:
    folder = folder or vars(item.config)["_tmp_path_factory"].getbasetemp() / "specaudit"
    name = re.sub(r"[^\w.]+", "-", item.nodeid, flags=re.ASCII)[-100:].strip("-.")
    path = Path(folder, subfolder, f"{name}-{digest(item.nodeid)[:8]}.jsonl")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.unlink(missing_ok=True)  # writers append
    return path


def _asks_for_a_record(item: pytest.Item) -> bool:
    """Whether the test itself wants the recorder, and does not just get it with all the others."""
    marked = (name for mark in item.iter_markers("usefixtures") for name in mark.args)
    own = getattr(getattr(item, "_fixtureinfo", None), "argnames", ())
    return any(_needs(item, name, [_RECORDING_FIXTURE]) for name in (*own, *marked))


def _written_in_teardown(item: pytest.Item) -> bool:
    """Whether a fixture of the user's has yet to end a fork, or its work on one of our fixtures."""

    def has_ending(function: Any) -> bool:
        function = inspect.unwrap(function)
        return inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function)

    actors = sys.modules.get("specaudit.recorder.actors")
    return bool(actors and actors.branches.get()) or any(
        name not in FIXTURES and has_ending(definitions[-1].func) and _needs(item, name, FIXTURES)
        for name, definitions in _fixtures(item).items()
    )


def _fixtures(item: pytest.Item) -> dict[str, Any]:
    return getattr(getattr(item, "_fixtureinfo", None), "name2fixturedefs", {})


def _needs(
    item: pytest.Item, name: str, wanted: Container[str], seen: frozenset[str] = frozenset()
) -> bool:
    """Whether a fixture is one of those wanted, or is built on one."""
    fixtures = _fixtures(item)
    needed = fixtures[name][-1].argnames if name in fixtures and name not in seen else ()
    return name in wanted or any(_needs(item, each, wanted, seen | {name}) for each in needed)


@contextmanager
def _usage_errors() -> Iterator[None]:
    try:
        yield
    except UsageError as error:
        _fail_if(f"specaudit: {printable(str(error))}")


def _fail_if(message: str) -> None:
    if message:
        raise pytest.fail.Exception(message, pytrace=False) from None
