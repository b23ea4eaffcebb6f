"""Random programs, schedules and faults, judged from the services' ledger and the store.

Set GUARD_SEEDS to run more of them.
"""

import asyncio
import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from dataclasses import dataclass, field

import pytest

from specaudit import (
    BranchLostError,
    NotAppliedError,
    OutcomeUnknownError,
    OwedError,
    SpeculationGuard,
    SpeculationInvariantError,
    SpeculativeDivergenceError,
)
from tests.guard.world import CLASSES, Crash, World, crash
from tests.support import found

SEEDS = int(os.environ.get("GUARD_SEEDS", "120"))
FAULTS = ["refused", "lost", "unanswered", "late"]
RESOURCES = ["a", "b", "d/x", "d/e/y"]


@dataclass(eq=False)
class Actor:
    """What a branch, or the trunk, was told and did."""

    handle: object
    scope: str
    parent: "Actor | None" = None
    wants: list = field(default_factory=list)
    may_want: list = field(default_factory=list)
    saw: list = field(default_factory=list)

    @property
    def survived(self):
        return self.parent is None or (self.handle.won and self.parent.survived)

    def is_under(self, branch):
        return bool(self.parent and branch.parent) and (
            self.parent is branch or self.parent.is_under(branch)
        )


class Run:
    """One program. Each rule is a step that the seed may choose."""

    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.journal = folder / "run.jsonl"
        self.state = folder / "state" if seed % 4 == 0 else {}
        self.fault_rate = self.random.choice([0, 0.1, 0.5, 0.8])
        self.crashes = seed % 3 == 0
        self.unique_values = seed % 2 == 0
        self.wanted_by_all = self.random.choice([0.3, 1])
        self.intents = self.random.choice(["i", "ij"])
        self.effects = self.random.sample(sorted(CLASSES), self.random.randint(1, 4))
        self.world = World(self.fault)
        self.writes = []  # of (actor, resource, value)
        self.actors, self.units, self.aborted = [], [], []
        self.named = set()  # the scopes that the guard has raised for
        self.forks = 0
        self.open()

    def open(self):
        self.guard = SpeculationGuard(self.journal, self.state, backoff=0, sync=False)
        self.world.register(self.guard)
        self.trunk = Actor(self.guard, "(trunk)")
        self.live = [self.trunk]
        self.actors.append(self.trunk)
        self.attempt(self.guard.recover)

    def fault(self, request):
        if request.effect == "search" or self.random.random() >= self.fault_rate:
            return None
        return self.random.choice(FAULTS + ["crash"] * self.crashes)

    def attempt(self, action, *args, **options):
        try:
            action(*args, **options)
        except OwedError as error:
            self.named |= {debt.scope for debt in error.debts}
        except (SpeculationInvariantError, SpeculativeDivergenceError, NotAppliedError):
            pass

    def step(self):
        rules = {
            self.act: 24,
            self.fork: 4,
            self.decide: 5,
            self.roll_back: 1,
            self.interfere: 1,
            self.suspend: 1,
        }
        [rule] = self.random.choices(list(rules), list(rules.values()))
        try:
            self.attempt(rule)
        except Crash:
            self.restart()

    def restart(self, resuming=None):
        while True:
            crash(self.guard)
            self.aborted += [unit.name for unit, parent in self.units if parent is self.trunk]
            self.units = []
            with suppress(Crash):
                self.open()
                for name in set(self.guard.suspended()) - {resuming}:  # resumed, and left untouched
                    self.attempt(self.guard.resume(name).abort)
                return

    def somebody(self):
        self.live = [a for a in self.live if a is self.trunk or not a.handle.lost]
        pool = self.live[-8:] if self.random.random() < 0.95 else [self.trunk]
        return self.random.choice(pool)

    def act(self, actor=None):
        actor = actor or self.somebody()
        self.random.choice([self.call, self.call, self.read, self.write])(actor)

    def call(self, actor):
        effect, intent = self.random.choice(self.effects), self.random.choice(self.intents)
        args = {"scope": actor.scope, "intent": intent, "size": self.random.choice([1, 1, 1, 2])}
        if effect == "sandbox" and actor.parent:
            args["owner"] = f"{actor.handle.unit.name}/{actor.handle.name}"
        if effect == "ensure" and self.random.random() < 0.5 and actor.parent:
            del args["intent"]  # two intents may then be one request
        wish = effect, args
        defer = actor.parent and self.random.random() < 0.25
        actor.may_want.append(wish)
        try:
            (actor.handle.defer if defer else actor.handle.call)(effect, intent, args)
        except SpeculationInvariantError:
            actor.may_want.pop()
            raise
        except OutcomeUnknownError:
            if actor.parent and not actor.survived:  # a branch may count on it, and win
                actor.wants.append(wish)
            raise
        actor.wants.append(wish)

    def read(self, actor):
        if self.random.random() < 0.2:
            for name in actor.handle.list("d/"):
                assert actor.handle.read(name)
        name = self.random.choice(RESOURCES)
        actor.saw.append((name, actor.handle.read(name, None)))

    def write(self, actor):
        name, value = self.random.choice(RESOURCES), self.value()
        if self.random.random() < 0.15:
            actor.handle.delete(name)
            value = None
        else:
            actor.handle.write(name, value)
        self.writes.append((actor, name, value))

    def value(self):
        return f"v{len(self.writes)}" if self.unique_values else self.random.choice("pq")

    def fork(self):
        parent = self.trunk if self.random.random() < 0.3 else self.somebody()
        self.forks += 1
        name = self.random.choice([f"u{self.forks}", f"u{self.forks}", *self.aborted[-1:]])
        wanted = ["notify"] * (self.random.random() < self.wanted_by_all)
        unit = parent.handle.fork(name, self.random.randint(1, 3), wanted_by_all=wanted)
        parent = parent if unit.name != name else self.trunk
        self.units.append((unit, parent))
        for branch in unit:
            self.enrol(branch, parent)

    def enrol(self, branch, parent):
        actor = Actor(branch, branch.unit.name.partition(" > ")[0], parent)
        self.actors.append(actor)
        self.live.append(actor)
        return actor

    def decide(self):
        self.units = [(u, p) for u, p in self.units if not all(b.lost or b.won for b in u)]
        if not self.units:
            return
        unit, parent = self.random.choice(self.units[-3:])
        contenders = [branch for branch in unit if not branch.lost]
        count = min(len(contenders), self.random.choice([0, 1, 1, 1, 1, 2, 3]))
        if not count:
            self.aborted += [unit.name] * (parent is self.trunk)
            unit.abort()
            return

        def rederive(branch):
            actor = self.enrol(branch, parent)
            for _ in range(3):
                self.attempt(self.act, actor)

        winners = self.random.sample(contenders, count)
        self.guard.rollback_and_merge(
            *winners, rederive=self.random.choice([rederive] * 3 + [None])
        )

    def roll_back(self):
        actor = self.somebody()
        if actor.parent and self.random.random() < 0.3:
            self.enrol(actor.handle.unit.add(actor.handle.name), actor.parent)
        elif actor.parent:
            self.guard.rollback_branch(actor.handle)

    def suspend(self):
        """Put a unit aside, perhaps across a restart, and carry on with it."""
        outermost = [unit for unit, parent in self.units if parent is self.trunk]
        if not outermost:
            return
        unit = self.random.choice(outermost)
        unit.suspend()
        self.units = [(u, p) for u, p in self.units if u.name.partition(" > ")[0] != unit.name]
        if self.random.random() < 0.7:
            self.restart(resuming=unit.name)
        resumed = self.guard.resume(unit.name)
        self.units.append((resumed, self.trunk))
        self.live = [a for a in self.live if a.scope != unit.name]
        for actor in self.actors:
            if actor.parent and actor.handle.unit is unit and not actor.handle.lost:
                actor.handle = resumed[actor.handle.name]
                self.live.append(actor)

    def interfere(self):
        self.world.land_late_calls()
        if self.crashes and self.random.random() < 0.5:
            raise Crash
        self.guard.recover()

    def finish(self):
        """Decide what is open, and return what the guard says that it owes."""
        self.crashes = False
        for _ in range(10):
            self.attempt(self.decide)
        for unit, _ in self.units:
            self.attempt(unit.abort)
        self.world.land_late_calls()
        return self.guard.owed()

    def put_right(self):
        """Do as a person would: ask the services, and tell the guard."""
        self.fault_rate = 0
        for _ in range(6):
            self.attempt(self.guard.recover)
            for debt in self.guard.owed():
                if debt.action == "undo":
                    self.world.undo_by_hand(debt.key)
                if debt.action != "send":
                    happened = debt.action == "undo" or self.world.knows(debt.key)
                    self.guard.resolve(debt, happened=happened)
        assert self.guard.owed() == []

    def judge_effects(self, debts):
        excused = {(debt.scope, debt.effect) for debt in debts}
        survivors = [actor for actor in self.actors if actor.survived]
        judge_ledger(self.world, survivors, excused)

    def judge_state(self):
        kept = [(name, value) for actor, name, value in self.writes if actor.survived]
        rightful = {name: value for name, value in dict(kept).items() if value is not None}
        assert self.contents() == rightful
        for actor in self.actors:
            drafts = [(name, value) for by, name, value in self.writes if by.is_under(actor)]
            for name, value in actor.saw if actor.survived else ():
                assert value is None or (name, value) in kept + drafts  # it may judge its branches

    def contents(self):
        if isinstance(self.state, dict):
            return self.state
        paths = list(self.state.rglob("*"))
        assert all(path.is_file() or any(path.iterdir()) for path in paths)
        return {p.relative_to(self.state).as_posix(): p.read_text() for p in paths if p.is_file()}


def judge_ledger(world, survivors, excused=frozenset()):
    """All that survivors were promised stands once, and nothing that none of them asked for."""

    def judged(wishes):
        return [
            (effect, tuple(sorted(args.items())))
            for effect, args in wishes
            if effect != "search" and (args["scope"], effect) not in excused
        ]

    standing = Counter(judged(world.standing()))
    assert set(judged(wish for actor in survivors for wish in actor.wants)) <= set(standing)
    assert set(standing) <= set(judged(wish for actor in survivors for wish in actor.may_want))
    assert set(standing.values()) <= {1}
    assert world.abuses == []


class FlakyStore(dict):
    fails = staticmethod(lambda: False)

    def __setitem__(self, name, value):
        if self.fails():
            raise ConnectionError
        super().__setitem__(name, value)


class TroubledRun(Run):
    """The store fails too, and a person resolves debts some steps after asking the service."""

    def __init__(self, seed, folder):
        super().__init__(seed, folder)
        self.guard.close()
        self.state, self.answers = FlakyStore(), []
        self.state.fails = lambda: self.random.random() < min(self.fault_rate, 0.2)
        self.open()

    def attempt(self, action, *args, **options):
        with suppress(ConnectionError):
            super().attempt(action, *args, **options)

    def act(self, actor=None):
        super().act(actor)
        if self.random.random() < 0.3:
            self.work_at_the_desk()

    def work_at_the_desk(self):
        for debt, happened in self.answers:
            self.attempt(self.guard.resolve, debt, happened=happened)
        self.world.land_late_calls()
        # An undo of the other effects needs the result, which this person does not supply.
        askable = {"lease", "notify", "email", "capture"}
        debts = [d for d in self.guard.owed() if d.action == "settle" and d.effect in askable]
        self.answers = [(debt, self.world.knows(debt.key)) for debt in debts]
        if self.random.random() < 0.5:
            self.guard.recover()


@pytest.mark.slow
def test_a_failing_store_and_late_answers_leave_the_world_right(tmp_path):
    for seed in range(SEEDS):
        print("seed", seed)
        run = TroubledRun(seed, tmp_path / str(seed))
        run.guard.note("begin")
        for _ in range(90):
            run.step()
        run.finish()
        run.put_right()
        run.guard.close()
        run.judge_effects([])
        run.judge_state()
        assert found(run.journal) == []


@pytest.mark.slow
@pytest.mark.parametrize("batch", range(4))
def test_the_world_ends_right_or_the_guard_names_what_is_owed(batch, tmp_path):
    endings = Counter()
    for seed in range(batch * SEEDS // 4, (batch + 1) * SEEDS // 4):
        print("seed", seed)
        run = Run(seed, tmp_path / str(seed))
        run.guard.note("begin")
        for _ in range(90):
            run.step()
        debts = run.finish()
        assert {debt.scope for debt in debts} <= run.named
        run.judge_effects(debts)
        run.judge_state()
        assert debts or found(run.journal) == []
        endings[bool(debts)] += 1

        run.put_right()
        run.guard.close()
        run.judge_effects([])
        assert found(run.journal) == []
    assert endings[True]
    assert endings[False]


class Race:
    """Units at once, whose first finisher wins while its rivals are still calling and writing."""

    def __init__(self, seed, folder):
        self.random = random.Random(seed)
        self.world = World(self.fault)
        self.state = {"count": 0}
        self.guard = SpeculationGuard(
            folder / "run.jsonl", self.state, attempts=20, backoff=0, sync=False
        )
        self.actors = []
        self.trunk = Actor(self.guard, "(trunk)")

    def fault(self, request):
        time.sleep(self.random.random() / 2000)
        return self.random.choice(["lost", "unanswered", "late"] + [None] * 9)

    def wishes(self, branch):
        actor = Actor(branch, branch.unit.name, self.trunk)
        self.actors.append(actor)
        for _ in range(4):
            effect, intent = (
                self.random.choice(["hold", "lease", "email"]),
                self.random.choice("ij"),
            )
            wish = effect, {"scope": actor.scope, "intent": intent}
            actor.may_want.append(wish)
            yield effect, intent, wish[1]
            actor.wants.append(wish)
        branch.write("count", branch.read("count") + 1)

    def judge(self, merged):
        self.guard.close()
        self.world.land_late_calls()
        judge_ledger(self.world, [actor for actor in self.actors if actor.survived])
        assert self.state == {"count": merged}
        assert found(self.guard.path) == []


def race_in_threads(race):
    def work(branch):
        for wish in race.wishes(branch):
            branch.call(*wish)
        return branch

    def unit(name):
        with race.guard.fork(name, 3) as unit, ThreadPoolExecutor(3) as pool:
            rivals = [pool.submit(work, branch) for branch in unit]
            race.guard.rollback_and_merge(next(as_completed(rivals)).result(), rederive=work)
        assert all(isinstance(r.exception(), BranchLostError | None) for r in rivals)

    race.world.register(race.guard)
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(unit, "uvw"))


def race_in_tasks(race):
    def awaiting(send):
        async def send_async(request):
            await asyncio.sleep(0)
            result = send(request)
            await asyncio.sleep(0)  # where a cancellation loses the reply
            return result

        return race.random.choice([send, send_async])

    async def work(branch):
        for wish in race.wishes(branch):
            with suppress(OutcomeUnknownError):
                await branch.call_async(*wish)
        return branch

    async def unit(name):
        async with race.guard.fork(name, 3) as unit:
            rivals = [asyncio.create_task(work(branch)) for branch in unit]
            first = await next(iter(asyncio.as_completed(rivals)))
            for rival in rivals:
                rival.cancel()
            await race.guard.rollback_and_merge_async(first, rederive=work)

    async def main():
        await asyncio.gather(*map(unit, "uvw"))

    race.world.register(race.guard, wrap=awaiting)
    asyncio.run(main())


@pytest.mark.slow
@pytest.mark.parametrize("schedule", [race_in_threads, race_in_tasks])
def test_real_races_end_right(schedule, tmp_path):
    for seed in range(SEEDS // 10):
        race = Race(seed, tmp_path / str(seed))
        schedule(race)
        race.judge(merged=3)
