"""Runs one program cleanly, then under each fault, and confirms what it finds."""

import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Protocol

import msgspec
from msgspec.structs import replace

from specaudit.auditor import Audit
from specaudit.auditor.outcome import Trial
from specaudit.auditor.run import AuditOptions
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.provoke.applications import applications
from specaudit.provoke.calls import Exit, Run, RunReader
from specaudit.provoke.explain import permission_request, presumed_reads
from specaudit.provoke.findings import Cause, Evidence, Judge
from specaudit.provoke.points import Plan, Planner
from specaudit.recorder.faults.orders import Needed, Orders, Scenario, name_of
from specaudit.text import counted

BUDGET_SECONDS = 600.0
RUN_SECONDS = 120.0

_OUT_OF_TIME = "the time ran out"
_TRIES_TO_FIRE = 5
_CLEAN_RUNS_TO_CONFIRM = 4
_CLEAN_RUNS_IF_VARYING = 8


class Program(Protocol):
    """Something that can be run again and again: a command, or a test."""

    name: str
    no_crash: str | None  # why it cannot be crashed
    reset: str | None  # the shell command that runs before each run

    def run(self, record: str, orders: Orders, *, afresh: bool) -> Exit:
        """Run it once, into this record. Unless `afresh`, it finds what the last run left."""

    def replay(self, fault: str) -> str:
        """The command that runs it under just this fault."""


@dataclass(frozen=True)
class Settings:
    options: AuditOptions
    disposable: tuple[str, ...] = ()
    allow_reads: tuple[str, ...] = ()
    deadline: float = float("inf")  # on the monotonic clock
    only: Scenario = ()
    prefix: str = "--"  # of the options that messages name
    show_progress: Callable[[str, int, int], None] = field(default=lambda doing, done, total: None)

    def orders(self, notes: str) -> Orders:
        policy = Policy(effects=self.options.policy.effects)
        return Orders(
            notes=notes,
            runner=os.getpid(),
            disposable=self.disposable,
            allow_reads=self.allow_reads,
            policy=msgspec.Raw(msgspec.json.encode(policy)),
        )


class NoVerdictError(Exception):
    """The sweep cannot go on, and must not pass."""


class Sweep:
    """`folder` is for the records of the runs."""

    def __init__(self, program: Program, settings: Settings, folder: str) -> None:
        self._program, self._settings, self._folder = program, settings, folder
        self._reader = RunReader(settings.options.policy)
        self.needs: list[Needed] = []  # what stopped it, if that was safety
        self._numbers = count(1)
        self._clean: list[Run] = []
        self._tried: list[tuple[Plan, Run]] = []
        self._untried: list[tuple[Plan, str]] = []
        self._audit = Audit(rules=settings.options.rules)
        self._judge = Judge(settings.options, self._clean)

    def first_run(self) -> Run:
        """Make the first clean run now, for a caller that may want no others."""
        self._clean.append(self._unchecked_run((), afresh=True))
        return self._clean[0]

    def audit(self) -> Audit:
        """Every finding and trial, before the gate hides any."""
        try:
            self._run_cleanly()
            self._audit.add(self._judge.audit_clean_run(self._program.name))
            self._explore()
            self._confirm_and_report()
        except NoVerdictError as error:
            self._fail(str(error))
        return self._audit

    def _fail(self, message: str) -> None:
        self._audit.errors.append(Problem(self._program.name, None, message))

    # Running

    def _orders(self, scenario: Scenario) -> tuple[str, Orders]:
        stem = os.path.join(self._folder, f"run-{next(self._numbers)}")
        orders = replace(
            self._settings.orders(f"{stem}.notes"),
            scenario=scenario,
            is_first=not self._clean,
            clean_seconds=self._clean[0].seconds if self._clean else 0,
            has_processes=bool(self._clean) and self._clean[0].has_processes,
        )
        return f"{stem}.jsonl", orders

    def _unchecked_run(self, scenario: Scenario, *, afresh: bool) -> Run:
        record, orders = self._orders(scenario)
        exit = self._program.run(record, orders, afresh=afresh)
        run = self._reader.read(record, orders, exit)
        if run.has_fired and any(injection.kind == "crash" for injection in scenario):
            exit = self._program.run(record, replace(orders, scenario=()), afresh=False)
            run = self._reader.read(record, orders, exit)
        return run

    def _run(self, scenario: Scenario = (), *, afresh: bool = True) -> Run:
        run = self._unchecked_run(scenario, afresh=afresh)
        if run.needs:
            self.needs = run.needs
            raise NoVerdictError(permission_request(run.needs, self._settings.prefix))
        if run.problems:
            raise NoVerdictError(run.problems[0])
        return run

    def _add_clean_run(self) -> None:
        self._settings.show_progress("a clean run", len(self._tried), 0)
        run = self._run()
        if run.gave_up:
            which = "a later run with no fault" if self._clean else "the clean run"
            advice = f"; {self._reset_advice()}" if self._clean else ""
            output = f": {run.exit.output}" if run.exit.output else ""
            raise NoVerdictError(f"{which} {run.exit.failure}{output}{advice}")
        self._clean.append(run)

    def _run_cleanly(self) -> None:
        if not self._clean:
            self._add_clean_run()
        first = self._clean[0]
        if not (first.effects or first.files):
            raise NoVerdictError(
                "the clean run made no call that changes anything, so there is no point to try; "
                "if one of its reads or tools does, give it a class under [effects.NAME]"
            )
        self._no_crash = self._program.no_crash or self._try_second_start(first)
        while len(self._clean) < 2:
            self._add_clean_run()
        if len(self._clean[1].effects) < len(first.effects):
            # By chance it may do less once or twice. For want of a reset it does so every time.
            while len(self._clean) < _CLEAN_RUNS_IF_VARYING and self._does_less_than(first):
                self._add_clean_run()
            if self._does_less_than(first):
                raise NoVerdictError(
                    f"the first clean run made {counted(len(first.effects), 'call')} with an "
                    f"effect, and the second only {len(self._clean[1].effects)}; "
                    + self._reset_advice()
                )

    def _does_less_than(self, first: Run) -> bool:
        return all(len(run.effects) < len(first.effects) for run in self._clean[1:])

    def _reset_advice(self) -> str:
        option = f"{self._settings.prefix}reset"
        if self._program.reset:
            return f"{option} does not seem to remove all that a run leaves behind"
        return f"if a run leaves state behind, give {option} COMMAND to remove it before each run"

    def _try_second_start(self, first: Run) -> str | None:
        """Why a crash cannot be judged, if starting the program again repeats its work anyway."""
        second = self._run(afresh=False)
        if not self._program.reset and not second.gave_up:
            self._clean.append(second)
        both = dataclasses.replace(first, calls=first.calls + second.calls)
        # To ask again for what the first start has undone is to repeat the work too.
        made, again = applications(both), set(second.calls)
        if any(a.call in again or (a.undos and a.attempts[-1] in again) for a in made):
            return "a second start repeats the work even with no crash"
        return None

    def _explore(self) -> None:
        planner = Planner(self._clean)
        plans = planner.first_plans(self._no_crash)
        if only := self._settings.only:
            run = self._try(Plan(0, only, None), total=1)
            if run is None or self._judge.harms(run) or not self._judge.rolled_back(run):
                return
            # What else it should have undone shows only in other runs.
        while plans:
            plan = min(plans, key=lambda plan: plan.rank)
            plans.remove(plan)
            if plan.skipped or time.monotonic() > self._settings.deadline:
                self._untried.append((plan, plan.skipped or _OUT_OF_TIME))
                continue
            total = len(self._tried) + 1 + sum(not each.skipped for each in plans)
            run = self._try(plan, total)
            if run is not None and not self._judge.harms(run):
                plans += planner.next_plans(plan, run)
        if not self._tried and not self._audit.errors:
            reasons = {why for _, why in self._untried} or {"there is no point to try"}
            raise NoVerdictError(f"no fault was tried: {'; '.join(sorted(reasons))}")

    def _try(self, plan: Plan, total: int) -> Run | None:
        name = name_of(plan.scenario)
        self._settings.show_progress(name, len(self._tried), total)
        for _ in range(_TRIES_TO_FIRE):
            run = self._run(plan.scenario)
            if run.has_fired:
                self._tried.append((plan, run))
                self._judge.learn_from(run)
                return run
            if run.exit.is_cut_short or time.monotonic() > self._settings.deadline:
                break
        self._untried.append((plan, "it never fired"))
        self._fail(f"the fault {name!r} never fired: the program did not make that call")
        return None

    # Confirming

    def _confirm_and_report(self) -> None:
        tried = self._tried[:1] if self._settings.only else self._tried
        if any(self._judge.harms(run) for _, run in tried) and not self._settings.only:
            self._add_clean_runs_to_confirm()
        harms = {run: self._judge.harms(run) for _, run in tried}
        outcomes: dict[Cause, bool] = {}
        for run in sorted(harms, key=_size):
            for cause, evidence in harms[run].items():
                if not outcomes.get(cause):
                    outcomes[cause] = self._confirm(cause, run, evidence)
        for plan, run in tried:
            self._audit.trials.append(_trial(plan, run, [outcomes[c] for c in harms[run]]))
        for plan, why in self._untried if not self._settings.only else ():
            last = plan.scenario[-1]
            trial = Trial(last.target, plan.at, last.kind, name_of(plan.scenario), "not tried", why)
            self._audit.trials.append(trial)
        self._add_notes([run for _, run in tried])

    def _add_notes(self, tried: list[Run]) -> None:
        presumed = (note for run in tried for note in self._judge.presumptions(run))
        self._audit.notes += [*presumed_reads(self._clean[0]), *dict.fromkeys(presumed)]
        if late := sum(why == _OUT_OF_TIME for _, why in self._untried):
            self._audit.notes.append(
                f"the time ran out with {counted(late, 'fault')} untried; "
                f"raise {self._settings.prefix}budget"
            )
        if self._varies():
            self._audit.notes.append(
                f"{self._program.name} is not deterministic: its clean runs make different calls"
            )

    def _add_clean_runs_to_confirm(self) -> None:
        """Two clean runs do not show all that a program may do by chance."""
        harms = [e for _, run in self._tried for e in self._judge.harms(run).values()]
        wanted = 2 if all(each.is_direct for each in harms) else _CLEAN_RUNS_TO_CONFIRM
        while len(self._clean) < (_CLEAN_RUNS_IF_VARYING if self._varies() else wanted):
            self._add_clean_run()

    def _varies(self) -> bool:
        counts = [Counter((c.target, c.stack) for c in run.effects) for run in self._clean]
        return any(each != counts[0] for each in counts)

    def _confirm(self, cause: Cause, run: Run, evidence: Evidence) -> bool:
        """Run it again, and report the harm if it holds. Returns whether it does."""
        if not self._settings.only:
            self._settings.show_progress(f"confirming {name_of(run.scenario)}", 0, 0)
            once = tuple(each.at_most(1) for each in run.scenario)
            if once != run.scenario and cause in self._judge.harms(smaller := self._run(once)):
                run, evidence = smaller, self._judge.harms(smaller)[cause]
            repeats = [self._shows(cause, run)]
            if not (evidence.is_direct and repeats[0]):
                repeats.append(self._shows(cause, run))
            if not all(repeats):
                while len(self._clean) < _CLEAN_RUNS_IF_VARYING:
                    self._add_clean_run()
                holds = evidence.is_direct and cause in self._judge.harms(run)
                self._audit.notes.append(
                    f"{self._program.name} is not deterministic: {name_of(run.scenario)!r} gave "
                    f"{cause[0]} in {1 + sum(repeats)} of {1 + len(repeats)} runs"
                    + ("" if holds else ", so it is not reported")
                )
                if not holds:
                    return False
        replay = self._program.replay(name_of(run.scenario))
        self._audit.add(self._judge.prove(run, evidence, self._program.name, replay))
        return True

    def _shows(self, cause: Cause, run: Run) -> bool:
        return cause in self._judge.harms(self._run(run.scenario))


def _size(run: Run) -> tuple[int, int, bool]:
    """Sorts the smallest fault first, and a crash last since its replay is the least sure."""
    times = sum(each.times for each in run.scenario)
    return len(run.scenario), times, run.scenario[0].kind == "crash"


def _trial(plan: Plan, run: Run, confirmed: list[bool]) -> Trial:
    last = run.scenario[-1]
    trial = Trial(last.target, plan.at, last.kind, name_of(run.scenario), "survived")
    if any(confirmed):
        return trial._replace(outcome="harm")
    if run.gave_up:
        return trial._replace(outcome="gave up", why=run.exit.failure)
    return trial
