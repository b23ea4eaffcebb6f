"""`--specaudit-provoke`: each test that had an effect runs again, under faults."""

import os
import shlex
import signal
import sys
import tempfile
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec
import pytest
from _pytest.runner import runtestprotocol
from _pytest.terminal import TerminalReporter

from specaudit import recorder
from specaudit.auditor import Audit, Finding
from specaudit.auditor.api import options_for
from specaudit.auditor.gate import Gate
from specaudit.auditor.outcome import Trial
from specaudit.errors import Problem, UsageError
from specaudit.provoke import sweep
from specaudit.provoke.calls import Exit
from specaudit.provoke.command import run_reset
from specaudit.provoke.explain import permission_request
from specaudit.provoke.sweep import NoVerdictError, Sweep
from specaudit.pytest_plugin import ATTACHMENT
from specaudit.pytest_plugin.audits import LAYOUT, PackedAudit, Settings
from specaudit.recorder import actors, faults, seam
from specaudit.recorder.faults.orders import Needed, Orders, scenario_named
from specaudit.report.summary import change_remarks, remarks
from specaudit.report.text import errors_text, findings_text
from specaudit.report.trials import trials_text

_PREFIX = "--specaudit-"
_RESULT = "specaudit_provoked"  # on a report, because that reaches the main process under xdist
_REPEATED = ("disposable", "allow-reads", "reset", "config")  # the options that a replay needs
_COULD_NOT_JUDGE = 2


class _Result(msgspec.Struct):
    """What the end of the session needs of one test's sweep."""

    findings: list[Finding] = []
    errors: list[Problem] = []
    trials: list[Trial] = []
    notes: list[str] = []
    needs: list[Needed] = []


class _Test:
    """A test, as a program that a sweep can run."""

    no_crash: str | None = "pytest would crash with it"

    def __init__(self, item: pytest.Item, next_item: pytest.Item | None, reset: str | None) -> None:
        self.name = str(item.nodeid)
        self.reset = reset
        self.reports: list[pytest.TestReport] = []
        self._item, self._next_item = item, next_item
        self._steps: dict[str, int] = {}

    def replay(self, fault: str) -> str:
        config = self._item.config
        given = {name: config.getoption(f"{_PREFIX}{name}") or [] for name in _REPEATED}
        options = [
            f"{_PREFIX}{name}={value}"
            for name, values in {**given, "fault": fault}.items()
            for value in ([values] if isinstance(values, str) else values)
        ]
        test = f"{os.path.relpath(self._item.path)}::{self.name.partition('::')[2]}"
        return shlex.join(["pytest", test, f"{_PREFIX}provoke", *options])

    def run(self, record: str, orders: Orders, *, afresh: bool) -> Exit:
        item = self._item
        if self.reset is not None:
            run_reset(self.reset, sweep.RUN_SECONDS)
        if self.reports and vars(item).pop("_instance", None) is not None:
            vars(item)["_obj"] = None  # so that a method gets a new instance of its class
        self._record, self._orders, self._steps, self._is_late = record, orders, {}, False
        self.reports = runtestprotocol(item, log=False, nextitem=self._next_item)
        Path(record).touch()
        if self._is_late:
            return Exit(f"was stopped after {sweep.RUN_SECONDS:g} s", is_cut_short=True)
        failure = None if all(report.passed for report in self.reports) else "failed"
        return Exit(failure, steps=self._steps)

    @contextmanager
    def body(self) -> Iterator[None]:
        """Only the test's body is recorded and faulted: its fixtures are not the program."""
        with recorder.record(self._record), faults.following(self._orders) as injector:

            def offer(fact: Any) -> seam.Fault | None:
                self._steps[getattr(fact, "id", "")] = self._line()
                return injector(fact)

            seam.injector = offer
            with actors.acting_as("test", "main"), self._time_limit():
                yield

    def _line(self) -> int:
        """The line of the test that is running."""
        frame: Any = sys._getframe()
        name = getattr(self._item, "originalname", None)
        while frame is not None and frame.f_code.co_name != name:
            frame = frame.f_back
        return frame.f_lineno if frame else 0

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        def stop(*_: object) -> None:
            self._is_late = True
            pytest.fail("specaudit stopped this run at its time limit")

        can_ring = (
            hasattr(signal, "alarm") and threading.current_thread() is threading.main_thread()
        )
        # pytest-timeout, or the test, may have the alarm already.
        if not (can_ring and self._orders.scenario) or signal.getitimer(signal.ITIMER_REAL)[0]:
            yield
            return
        before = signal.signal(signal.SIGALRM, stop)
        signal.setitimer(signal.ITIMER_REAL, sweep.RUN_SECONDS)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


@contextmanager
def _journals_kept(reports: list[pytest.TestReport]) -> Iterator[None]:
    """A test that is also audited writes its journal in each run. The first run's must stay."""
    packed = filter(None, getattr(reports[-1], ATTACHMENT, ()))
    files = (file for each in packed for file in msgspec.json.decode(each, type=PackedAudit).files)
    contents = {path: path.read_bytes() for path in map(Path, files) if path.is_file()}
    try:
        yield
    finally:
        for path, content in contents.items():
            path.write_bytes(content)


class ProvokeHooks:
    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        try:
            given = self._given = Settings(config)
            fault = config.getoption("specaudit_fault")
            budget = config.getoption("specaudit_budget")
            self._settings = sweep.Settings(
                options_for(given.config, None, None, show_args=False, any_winner=False),
                disposable=(*given.config.disposable, *config.getoption("specaudit_disposable")),
                allow_reads=(*given.config.allow_reads, *config.getoption("specaudit_allow_reads")),
                deadline=time.monotonic() + (sweep.BUDGET_SECONDS if budget is None else budget),
                only=scenario_named(fault) if fault else (),
                prefix=_PREFIX,
            )
        except UsageError as error:
            raise pytest.UsageError(str(error)) from None
        self._gate = Gate(
            given.config, baseline=given.baseline, fail_on=given.fail_on, partial=True
        )
        self._folder = tempfile.TemporaryDirectory(prefix="specaudit-", ignore_cleanup_errors=True)
        config.add_cleanup(self._folder.cleanup)
        self._test: _Test | None = None
        self._needs: list[Needed] = []  # once there is one, no test of this process runs again
        self._results: list[_Result] = []
        self._closing = ""

    @contextmanager
    def _guarded(self) -> Iterator[tuple[str, Orders]]:
        """Imports and fixtures get no faults, but the same refusals."""
        folder = tempfile.mkdtemp(dir=self._folder.name)
        orders = self._settings.orders(os.path.join(folder, "fixtures.notes"))
        with recorder.record(os.path.join(folder, "fixtures.jsonl")), faults.following(orders):
            yield folder, orders

    @pytest.hookimpl(wrapper=True)
    def pytest_make_collect_report(self) -> Generator[None, Any, Any]:
        with self._guarded() as (_, orders):
            report = yield
        self._needs += [need for need in orders.needs() if need.what != "program"]
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item: pytest.Item, nextitem: pytest.Item | None) -> bool:
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        reset = self._config.getoption("specaudit_reset") or self._given.config.reset
        test = self._test = _Test(item, nextitem, reset)
        try:
            with self._guarded() as (folder, orders):
                reports, found = self._provoke(test, Sweep(test, self._settings, folder), orders)
        except (NoVerdictError, UsageError) as error:
            pytest.exit(f"specaudit: {error}", _COULD_NOT_JUDGE)
        audit = self._gate.apply(found)
        if any(map(audit.fails, audit.findings)) and not self._given.updating:
            call = next(report for report in reports if report.when == "call")
            call.outcome = "failed"
            call.longrepr = "".join(findings_text(audit.findings, LAYOUT)).rstrip()
        result = _Result(found.findings, found.errors, found.trials, found.notes, self._needs)
        setattr(reports[-1], _RESULT, msgspec.json.encode(result).decode())
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _provoke(
        self, test: _Test, runs: Sweep, of_fixtures: Orders
    ) -> tuple[list[pytest.TestReport], Audit]:
        """The reports of the test's first run, and what the others found."""
        first = runs.first_run()
        reports, needs = test.reports, first.needs + of_fixtures.needs()
        # A program that a test starts is a risk only if the test runs again. A connection lasts.
        self._needs += [need for need in needs if need.what != "program" or first.effects]
        if self._needs or first.gave_up or not first.effects:
            return reports, Audit()
        with _journals_kept(reports):
            found = runs.audit()
        self._needs += runs.needs + of_fixtures.needs()
        return reports, replace(found, errors=[] if self._needs else found.errors)

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        assert self._test is not None
        with self._test.body():
            return (yield)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if packed := getattr(report, _RESULT, None):
            self._results.append(msgspec.json.decode(packed, type=_Result))

    def pytest_sessionfinish(self, session: pytest.Session) -> None:
        if hasattr(self._config, "workerinput") or self._config.getoption("collectonly"):
            return
        found = Audit(rules=self._settings.options.rules)
        for each in self._results:
            found.add(Audit(each.findings, each.errors, trials=each.trials, notes=each.notes))
        found.notes = list(dict.fromkeys(found.notes))
        if needs := self._needs + [need for each in self._results for need in each.needs]:
            found.errors.append(Problem("pytest", None, permission_request(needs, _PREFIX)))
        elif not found.errors and all(each.outcome == "not tried" for each in found.trials):
            message = "no fault was tried: no test that passed made a call that changes anything"
            found.errors.append(Problem("pytest", None, message))
        lines = list(self._update_baseline(found))
        audit = self._gate.apply(found)
        lines += [*trials_text(audit, LAYOUT), *errors_text(audit.errors, LAYOUT)]
        lines += [LAYOUT.labelled(remark.label, remark.text) for remark in remarks(audit)]
        self._closing = "".join(lines)
        if audit.errors and (needs or session.exitstatus == pytest.ExitCode.OK):
            session.exitstatus = _COULD_NOT_JUDGE

    def _update_baseline(self, found: Audit) -> Iterator[str]:
        if self._given.updating:
            try:
                for remark in change_remarks(self._gate.update_baseline(found)):
                    yield LAYOUT.labelled(remark.label, remark.text)
            except UsageError as error:
                found.errors.append(Problem("pytest", None, str(error)))

    def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
        if self._closing:
            terminalreporter.section("specaudit provoke")
            terminalreporter.write(self._closing)
