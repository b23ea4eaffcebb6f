"""`--specaudit-provoke`: each test that had an effect runs again, under faults."""

import os
import shlex
import signal
import sys
import tempfile
import threading
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol

from specaudit import recorder
from specaudit.auditor import Audit
from specaudit.errors import Problem, UsageError
from specaudit.provoke import sweep
from specaudit.provoke.command import NoVerdictError
from specaudit.provoke.explain import permission_request
from specaudit.provoke.runs import Exit
from specaudit.pytest_plugin import ATTACHMENT
from specaudit.pytest_plugin.audits import JOURNALS, LAYOUT, Marker, PackedAudit, Settings
from specaudit.recorder import actors, faults, seam
from specaudit.recorder.faults.orders import Needed, Orders
from specaudit.report.text import errors_text, findings_text

_PREFIX = "--specaudit-"
_COULD_NOT_JUDGE = 2


class _Test:
    """A test, as a program that a sweep can run."""

    no_crash: str | None = "pytest would crash with it"

    def __init__(self, item: pytest.Item, next_item: pytest.Item | None) -> None:
        self.name = str(item.nodeid)
        self.reports: list[pytest.TestReport] = []
        self.item, self._next_item = item, next_item

    def replay(self, options: list[tuple[str, str]]) -> str:
        test = f"{os.path.relpath(self.item.path)}::{self.name.partition('::')[2]}"
        return shlex.join(["pytest", test, f"{_PREFIX}provoke", *map("=".join, options)])

    def run(self, record: str, orders: Orders, limit: float) -> Exit:
        item = self.item
        if self.reports and vars(item).pop("_instance", None) is not None:
            vars(item)["_obj"] = None  # so that a method gets a new instance of its class
        self._record, self._orders, self._limit = record, orders, limit
        self._steps, self._is_late = dict[str, int](), False
        self.reports = runtestprotocol(item, log=False, nextitem=self._next_item)
        Path(record).touch()
        if self._is_late:
            return Exit.at_limit(limit)
        failure = None if all(report.passed for report in self.reports) else "failed"
        return Exit(failure, steps=self._steps)

    @contextmanager
    def body(self) -> Iterator[None]:
        """Only the test's body is recorded and faulted: its fixtures are not the program."""
        with recorder.record(self._record), faults.following(self._orders):
            injector: Any = seam.injector

            def offer(fact: object) -> Any:
                self._steps[getattr(fact, "id", "")] = self._line()
                return injector(fact)

            seam.injector = offer
            with actors.acting_as("test", "main"), self._time_limit():
                yield

    def _line(self) -> int:
        """The line of the test that is running."""
        frame: Any = sys._getframe()
        name = getattr(self.item, "originalname", None)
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
        signal.setitimer(signal.ITIMER_REAL, self._limit)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)
            signal.signal(signal.SIGALRM, before)


class ProvokeHooks:
    def __init__(self, config: pytest.Config) -> None:
        self._given = given = Settings.of(config)
        options = (config.getoption(f"specaudit_{name}") for name in sweep.Options._fields)
        self._settings = sweep.Settings(sweep.Options(*options), given.config, _PREFIX)
        self._folder = tempfile.TemporaryDirectory(prefix="specaudit-", ignore_cleanup_errors=True)
        config.add_cleanup(self._folder.cleanup)
        self._test: _Test | None = None
        self._needs: list[Needed] = []  # once there is one, no test of this process runs again

    @contextmanager
    def _guarded(self) -> Iterator[tuple[str, Orders]]:
        """Imports and fixtures get no faults, but the same refusals."""
        folder = tempfile.mkdtemp(dir=self._folder.name)
        orders = self._settings.orders(os.path.join(folder, "fixtures"))
        with recorder.record(f"{orders.stem}.jsonl"), faults.following(orders):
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
        test = self._test = _Test(item, nextitem)
        try:
            with self._guarded() as (folder, orders):
                reports, found = self._provoke(test, folder, orders)
        except (NoVerdictError, UsageError) as error:
            pytest.exit(f"specaudit: {error}", _COULD_NOT_JUDGE)
        audit = self._given.gate().apply(found)
        fails = any(map(audit.fails, audit.findings)) and not self._given.updating
        if fails:
            call = next(report for report in reports if report.when == "call")
            lines = (*findings_text(audit.findings, LAYOUT), *errors_text(audit.errors, LAYOUT))
            call.outcome, call.longrepr = "failed", "".join(lines).rstrip()
        packed = PackedAudit(found.findings, found.errors, found.files, fails, is_provoked=True)
        packed.trials, packed.notes, packed.needs = found.trials, found.notes, self._needs
        setattr(reports[-1], ATTACHMENT, [*getattr(reports[-1], ATTACHMENT, ()), packed.as_text()])
        for report in reports:
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def _provoke(
        self, test: _Test, folder: str, of_fixtures: Orders
    ) -> tuple[list[pytest.TestReport], Audit]:
        """The reports of the test's first run, and what the others found."""
        options = Marker.of(test.item).options(self._given.config)
        runs = sweep.Sweep(test, self._settings, options, folder)
        first = runs.first_run()
        reports, needs = test.reports, first.needs + of_fixtures.needs()
        # A program that a test starts is a risk only if the test runs again. A connection lasts.
        self._needs += [need for need in needs if need.what != "program" or first.effects]
        if self._needs or first.gave_up or not first.effects:
            return reports, Audit()
        # A test that is also audited writes its journal in each run. The first run's must stay.
        test.item.stash[JOURNALS] = Path(folder)
        found = runs.audit()
        self._needs += runs.needs + of_fixtures.needs()
        if self._needs:
            found.errors = []  # one message for all the tests follows
        return reports, found

    @pytest.hookimpl(wrapper=True, trylast=True)
    def pytest_runtest_call(self) -> Generator[None, object, object]:
        assert self._test is not None
        with self._test.body():
            return (yield)

    def add_errors(self, session: pytest.Session, found: Audit, parts: list[PackedAudit]) -> None:
        """When the run ends, add to all that was `found` why there is no verdict, if so."""
        if needs := self._needs + [need for part in parts for need in part.needs]:
            found.errors.append(Problem("pytest", None, permission_request(needs, _PREFIX)))
        elif not found.errors and all(each.outcome == "not tried" for each in found.trials):
            message = "no fault was tried: no test that passed made a call that changes anything"
            found.errors.append(Problem("pytest", None, message))
        if needs or (found.errors and session.exitstatus == pytest.ExitCode.OK):
            session.exitstatus = _COULD_NOT_JUDGE
