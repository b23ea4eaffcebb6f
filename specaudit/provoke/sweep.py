"""Runs one program cleanly, then under each fault, and confirms what it finds."""

import dataclasses
import os
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import count
from typing import NamedTuple, Protocol

from msgspec.structs import replace

from specaudit.auditor import Audit, Finding
from specaudit.auditor.outcome import Trial
from specaudit.auditor.run import AuditOptions
from specaudit.config import Config, Policy
from specaudit.errors import Problem
from specaudit.provoke.applications import applications
from specaudit.provoke.command import NoVerdictError, run_reset
from specaudit.provoke.compare import Cause, Harm
from specaudit.provoke.explain import permission_request, presumptions
from specaudit.provoke.judge import Judge, is_direct
from specaudit.provoke.points import Plan, Planner
from specaudit.provoke.runs import Exit, Run, RunReader
from specaudit.recorder.faults.orders import Needed, Orders, Scenario, name_of, scenario_named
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

    def run(self, record: str, orders: Orders, limit: float) -> Exit:
        """Run it once, into this record, for at most `limit` seconds."""

    def replay(self, options: list[tuple[str, str]]) -> str:
        """The command that provokes it with these options."""


class Options(NamedTuple):
    """What the command line may say. Under pytest, each name starts with `specaudit`."""

    disposable: Sequence[str] | None = None
    allow_reads: Sequence[str] | None = None
    reset: str | None = None
    config: str | None = None
    run_limit: float | None = None
    fault: str | None = None
    budget: float | None = None


class Settings:
    """The options, with the configuration and the defaults. `prefix` starts an option's name."""

    def __init__(self, given: Options, config: Config, prefix: str) -> None:
        self._given, self.prefix = given, prefix
        self._policy = Policy(effects=config.effects)
        self.disposable = (*config.disposable, *(given.disposable or ()))
        self.allow_reads = (*config.allow_reads, *(given.allow_reads or ()))
        self.reset = config.reset if given.reset is None else given.reset
        self.limit = RUN_SECONDS if given.run_limit is None else given.run_limit
        self.only = () if given.fault is None else scenario_named(given.fault)
        budget = BUDGET_SECONDS if given.budget is None else given.budget
        self.deadline = time.monotonic() + budget

    def orders(self, stem: str) -> Orders:
        return Orders(stem, os.getpid(), self.disposable, self.allow_reads, self._policy)

    def to_replay(self, fault: str) -> list[tuple[str, str]]:
        """The options, each with its value, that try only this fault."""
        given = self._given
        options = [
            *(("disposable", place) for place in given.disposable or ()),
            *(("allow-reads", place) for place in given.allow_reads or ()),
            ("reset", given.reset),
            ("config", given.config),
            ("run-limit", None if self.limit == RUN_SECONDS else f"{self.limit:g}"),
            ("fault", fault),
        ]
        return [(self.prefix + name, value) for name, value in options if value is not None]


class Sweep:
    """`folder` is for the records of the runs."""

    def __init__(
        self, program: Program, settings: Settings, audit: AuditOptions, folder: str
    ) -> None:
        self.needs: list[Needed] = []  # what stopped it, if that was safety
        self.show_progress: Callable[[str, int, int], None] = lambda doing, done, total: None
        self._program, self._settings, self._folder = program, settings, folder
        self._reader = RunReader(audit.policy)
        self._judge = Judge(program.name, audit)
        self._clean = self._judge.clean
        self._numbers = count(1)
        self._appended_by_any_start: set[str] = set()
        self._tried: dict[Run, Plan] = {}
        self._untried: list[Plan] = []
        self._audit = Audit(rules=audit.rules)

    def first_run(self) -> Run:
        """Make the first clean run now, for a caller that may want no others."""
        self._judge.add(self._unchecked_run((), afresh=True))
        return self._clean[0]

    def audit(self) -> Audit:
        """Every finding and trial, before the gate hides any."""
        try:
            no_crash = self._run_cleanly()
            self._audit.add(self._judge.audit_clean_run())
            self._explore(no_crash)
            self._report(self._confirm_all())
        except NoVerdictError as error:
            self._fail(str(error))
        return self._audit

    def _fail(self, message: str) -> None:
        self._audit.errors.append(Problem(self._program.name, None, message))

    # Running

    def _unchecked_run(self, scenario: Scenario, *, afresh: bool) -> Run:
        settings = self._settings
        stem = os.path.join(self._folder, f"run-{next(self._numbers)}")
        record, orders = f"{stem}.jsonl", replace(settings.orders(stem), scenario=scenario)
        if self._clean:
            first = self._clean[0]
            seconds = first.calls[-1].ts - first.calls[0].ts if first.calls else 0
            orders = replace(
                orders, is_first=False, clean_seconds=seconds, has_processes=first.has_processes
            )
        if afresh and settings.reset is not None:
            run_reset(settings.reset, settings.limit)
        run = self._reader.read(record, orders, self._program.run(record, orders, settings.limit))
        if run.has_fired and any(injection.kind == "crash" for injection in scenario):
            exit = self._program.run(record, replace(orders, scenario=()), settings.limit)
            run = self._reader.read(record, orders, exit)
            run.rows = [row for row in run.rows if row.target not in self._appended_by_any_start]
        return run

    def _run(self, scenario: Scenario = (), *, afresh: bool = True) -> Run:
        run = self._unchecked_run(scenario, afresh=afresh)
        if run.needs:
            self.needs = run.needs
            raise NoVerdictError(permission_request(run.needs, self._settings.prefix))
        if run.problems:
            raise NoVerdictError(run.problems[0])
        return run

    # The clean runs

    def _run_cleanly(self) -> str | None:
        """Returns why a crash cannot be judged, if it cannot."""
        self._add_clean_runs(1)
        first = self._clean[0]
        if not (first.effects or first.files):
            raise NoVerdictError(
                "the clean run made no call that changes anything, so there is no point to try; "
                "if one of its reads or tools does, give it a class under [effects.NAME]"
            )
        no_crash = self._program.no_crash or self._try_second_start(first)
        self._add_clean_runs(2)
        # By chance it may do less once or twice. For want of a reset it does so every time.
        while all(len(run.effects) < len(first.effects) for run in self._clean[1:]):
            if len(self._clean) == _CLEAN_RUNS_IF_VARYING:
                raise NoVerdictError(
                    f"the first clean run made {counted(len(first.effects), 'call')} with an "
                    f"effect, and the second only {len(self._clean[1].effects)}; "
                    + self._reset_advice()
                )
            self._add_clean_runs(len(self._clean) + 1)
        return no_crash

    def _add_clean_runs(self, total: int) -> None:
        while len(self._clean) < total:
            self.show_progress("a clean run", len(self._tried), 0)
            run = self._run()
            if run.gave_up:
                which = "a later run with no fault" if self._clean else "the clean run"
                advice = f"; {self._reset_advice()}" if self._clean else ""
                output = f": {run.exit.output}" if run.exit.output else ""
                raise NoVerdictError(f"{which} {run.exit.failure}{output}{advice}")
            self._judge.add(run)

    def _reset_advice(self) -> str:
        option = f"{self._settings.prefix}reset"
        if self._settings.reset:
            return f"{option} does not seem to remove all that a run leaves behind"
        return f"if a run leaves state behind, give {option} COMMAND to remove it before each run"

    def _try_second_start(self, first: Run) -> str | None:
        """Why a crash cannot be judged, if starting the program again repeats its work anyway."""
        second = self._run(afresh=False)
        if not self._settings.reset and not second.gave_up:
            self._judge.add(second)
        self._appended_by_any_start = {row.target for row in second.rows}
        again = dict.fromkeys(call.after_a_restart() for call in second.calls)
        made = applications(dataclasses.replace(first, calls=[*first.calls, *again]))
        # To ask again for what the first start has undone is to repeat the work too.
        if any(a.call in again or (a.undos and a.attempts[-1] in again) for a in made):
            return "a second start repeats the work even with no crash"
        return None

    def _varies(self) -> bool:
        counts = [Counter((c.target, c.stack) for c in run.effects) for run in self._clean]
        return any(each != counts[0] for each in counts)

    # The faulted runs

    def _explore(self, no_crash: str | None) -> None:
        if only := self._settings.only:
            run = self._try(Plan(0, only, None), total=1)
            rolled_back = run and any(each.undos for each in self._judge.made(run))
            if run is None or not rolled_back or self._judge.harms(run):
                return
            # What else it should have undone shows only in other runs.
        planner = Planner(self._clean)
        plans = list(planner.first_plans(no_crash))
        while plans:
            plan = min(plans, key=lambda plan: plan.rank)
            plans.remove(plan)
            if plan.skipped or time.monotonic() > self._settings.deadline:
                self._untried.append(plan._replace(skipped=plan.skipped or _OUT_OF_TIME))
                continue
            run = self._try(plan, len(self._tried) + 1 + sum(not each.skipped for each in plans))
            if run is not None and not self._judge.harms(run):
                plans += planner.next_plans(plan, run)
        if not self._tried and not self._audit.errors:
            reasons = {str(plan.skipped) for plan in self._untried} or {"there is no point to try"}
            raise NoVerdictError(f"no fault was tried: {'; '.join(sorted(reasons))}")
        if only:
            self._tried, self._untried = dict(list(self._tried.items())[:1]), []

    def _try(self, plan: Plan, total: int) -> Run | None:
        name = name_of(plan.scenario)
        self.show_progress(name, len(self._tried), total)
        for _ in range(_TRIES_TO_FIRE):
            run = self._run(plan.scenario)
            if run.has_fired:
                self._tried[run] = plan
                self._judge.add(run)
                return run
            if run.exit.is_cut_short or time.monotonic() > self._settings.deadline:
                break
        if not self._settings.only:
            self._untried.append(plan._replace(skipped="it never fired"))
            # The first clean runs may all have made a call that is made only by chance.
            if not run.exit.is_cut_short:
                self._add_clean_runs(_CLEAN_RUNS_IF_VARYING)
            if self._varies():
                return None
        self._fail(f"the fault {name!r} never fired: the program did not make that call")
        return None

    # Confirming

    def _confirm_all(self) -> set[Run]:
        """Report each harm that holds, under its smallest fault. Returns the runs that show one."""
        suspected = [harm for run in self._tried for harm in self._judge.harms(run).values()]
        if suspected and not self._settings.only:
            # Two clean runs do not show all that a program may do by chance.
            self._add_clean_runs(2 if all(map(is_direct, suspected)) else _CLEAN_RUNS_TO_CONFIRM)
            self._add_clean_runs(_CLEAN_RUNS_IF_VARYING if self._varies() else 0)
        harms = {run: self._judge.harms(run) for run in self._tried}
        confirmed: set[Cause] = set()
        for run in sorted(harms, key=_size):
            for cause, harm in harms[run].items():
                if cause not in confirmed and self._confirm(cause, run, harm):
                    confirmed.add(cause)
        return {run for run in harms if not confirmed.isdisjoint(harms[run])}

    def _confirm(self, cause: Cause, run: Run, harm: Harm | Finding) -> bool:
        if not self._settings.only:
            self.show_progress(f"confirming {name_of(run.scenario)}", 0, 0)
            once = tuple(each.at_most(1) for each in run.scenario)
            if once != run.scenario and cause in self._judge.harms(smaller := self._run(once)):
                run, harm = smaller, self._judge.harms(smaller)[cause]
            if not self._holds(cause, run, is_direct(harm)):
                return False
        replay = self._program.replay(self._settings.to_replay(name_of(run.scenario)))
        self._audit.add(self._judge.prove(run, harm, replay))
        return True

    def _holds(self, cause: Cause, run: Run, is_beyond_chance: bool) -> bool:
        """Run it again. A harm that chance could explain must show in three runs of three."""
        repeats = [cause in self._judge.harms(self._run(run.scenario))]
        if not (is_beyond_chance and repeats[0]):
            repeats.append(cause in self._judge.harms(self._run(run.scenario)))
        if all(repeats):
            return True
        self._add_clean_runs(_CLEAN_RUNS_IF_VARYING)
        holds = is_beyond_chance and cause in self._judge.harms(run)
        self._audit.notes.append(
            f"{self._program.name} is not deterministic: {name_of(run.scenario)!r} gave "
            f"{cause[0]} in {1 + sum(repeats)} of {1 + len(repeats)} runs"
            + ("" if holds else ", so it is not reported")
        )
        return holds

    # Reporting

    def _report(self, harmful: set[Run]) -> None:
        for run, plan in self._tried.items():
            trial = _trial(plan._replace(scenario=run.scenario))
            if run in harmful:
                trial = trial._replace(outcome="harm")
            elif run.gave_up:
                trial = trial._replace(outcome="gave up", why=run.exit.failure)
            self._audit.trials.append(trial)
        self._audit.trials += map(_trial, self._untried)
        self._audit.notes += self._notes()

    def _notes(self) -> Iterator[str]:
        made = [each for run in self._tried for each in self._judge.made(run)]
        yield from dict.fromkeys(presumptions(self._clean[0], made))
        if late := sum(plan.skipped == _OUT_OF_TIME for plan in self._untried):
            option = f"{self._settings.prefix}budget"
            yield f"the time ran out with {counted(late, 'fault')} untried; raise {option}"
        if self._varies():
            yield f"{self._program.name} is not deterministic: its clean runs make different calls"


def _size(run: Run) -> tuple[int, int, bool]:
    """Sorts the smallest fault first, and a crash last since its replay is the least sure."""
    return len(run.scenario), sum(each.times for each in run.scenario), run.first_fault == "crash"


def _trial(plan: Plan) -> Trial:
    last, name = plan.scenario[-1], name_of(plan.scenario)
    trial = Trial(last.target, plan.at, last.kind, name, "survived")
    return trial._replace(outcome="not tried", why=plan.skipped) if plan.skipped else trial
