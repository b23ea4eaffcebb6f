"""Forks branches, lets them work at random, picks winners and cleans up."""

from tests.simulator.branches import Branch
from tests.simulator.bugs import Bug
from tests.simulator.effects import Effects
from tests.simulator.services import CATALOGUE, Call
from tests.simulator.workspace import Workspace

MAX_DEPTH = 3
_NAMES = ("fast", "cheap", "careful")
_ACTIONS = {"call": 8, "read": 5, "edit": 4, "list": 1, "think": 2, "search": 1, "fork": 1.5}
# Few enough that rivals often want the same one.
_CHOICES = (
    ("charge", "deposit"),
    ("charge", "balance"),
    ("hold_stock", "sku-114"),
    ("hold_stock", "sku-207"),
    ("open_sandbox", "sandbox"),
    ("send_email", "receipt"),
    ("send_email", "apology"),
    ("wire_money", "payout"),
)
# These cannot be undone, so they are safe only where every rival sends them and one rival wins.
_NOTICES = (("notify", "delay-notice"), ("ensure_label", "in-review"))


class Orchestrator:
    def __init__(self, world, forced_winners):
        self._world = world
        self._random = world.random
        self._forced_winners = forced_winners
        self._effects = Effects(world)
        self._workspace = Workspace(world)

    def run(self):
        world = self._world
        for effect, declaration in CATALOGUE.items():
            world.log("register", effect=effect, **declaration)
        for resource in world.store.files:
            if world.chance(0.4):
                self._workspace.edit(world.trunk, resource)
        orders = [f"po-{world.tag}{n}" for n in range(self._random.randint(1, 2))]
        if world.chance(0.25):
            yield from self._fan_out(f"batch-{world.tag}", orders)
        else:
            yield [self._process(world.trunk, order) for order in orders]

    def _fan_out(self, unit, orders):
        names = [f"worker-{n}" for n in range(len(orders))]
        workers = self._fork(self._world.trunk, unit, names, unit, speculative=False)
        yield [self._process(worker, order) for worker, order in zip(workers, orders, strict=True)]
        self._world.log("merge", unit=unit, winners=names)

    def _process(self, parent, order):
        for step in range(self._random.randint(1, 2)):
            unit = f"{order}/s{step}"
            notices = [notice for notice in _NOTICES if self._world.chance(0.4)]
            yield from self._speculate(parent, unit, unit, notices)
            branches = [branch for branch in parent.family if branch.scope == unit]
            yield from self._effects.complete(unit, branches)
            for branch in branches:
                if branch.survives:
                    yield from self._workspace.copy_back(branch)

    def _speculate(self, parent, unit, scope, notices):
        names = _NAMES[: self._random.randint(2, 3)]
        while True:
            rivals = self._fork(parent, unit, names, scope)
            yield [self._work(branch, notices) for branch in rivals]
            if not self._world.chance(0.08):
                break
            # A crash before the merge: recovery discards the branches and replays the fork.
            yield from self._discard(rivals)
        winner = self._choose(unit, names, may_decline=not notices)
        self._world.log("merge", unit=unit, winners=[winner] if winner else [])
        for branch in rivals:
            branch.won = branch.name == winner
        losers = [branch for branch in rivals if not branch.won]
        yield from self._discard(losers)
        if unit != scope and Bug.UNDO_TOO_EARLY in self._world.bugs:
            yield from self._effects.undo(unit, losers, [b for b in rivals if b.won])

    def _fork(self, parent, unit, names, scope, speculative=True):
        files = dict(self._world.store.files)
        branches = [Branch(unit, name, parent, scope, speculative, files) for name in names]
        parent.children += branches
        self._world.log(
            "fork",
            unit=unit,
            branches=list(names),
            parent=parent.name,
            parent_unit=parent.unit,
            speculative=None if speculative else False,
        )
        return branches

    def _choose(self, unit, names, may_decline):
        # Drawn even when forced, so that forcing the same winner gives the same run.
        drawn = None if may_decline and self._world.chance(0.1) else self._random.choice(names)
        return self._forced_winners.get(unit, drawn)

    def _discard(self, branches):
        for branch in self._random.sample(branches, len(branches)):
            yield self._world.moment()
            self._workspace.roll_back(branch)

    def _work(self, branch, notices):
        count = self._random.randint(1, 5)
        steps = [*self._random.choices(list(_ACTIONS), list(_ACTIONS.values()), k=count), *notices]
        if Bug.LONE_NOTICE in self._world.bugs and self._world.chance(0.3):
            steps.append(self._random.choice(_NOTICES))
        self._random.shuffle(steps)
        for number, step in enumerate(steps):
            yield self._world.moment()
            if step == "call" or step in _NOTICES:
                effect, intent = self._random.choice(_CHOICES) if step == "call" else step
                yield from self._effects.ask(branch, _call(branch, effect, intent))
            elif step != "fork":
                self._act(branch, step)
            elif len(branch.lineage) < MAX_DEPTH:
                unit = f"{branch.unit}/{branch.name[:2]}{number}"
                yield from self._speculate(branch, unit, branch.scope, notices)

    def _act(self, branch, action):
        resource = self._random.choice(list(self._world.store.files))
        if action == "read":
            self._workspace.read(branch, resource)
        elif action == "edit":
            self._workspace.edit(branch, resource)
        elif action == "list":
            self._workspace.list_folder(branch)
        elif action == "search":
            self._world.log("effect", **branch.who, effect="search", args={"q": "carrier rates"})
        else:
            self._world.log(
                "note", **branch.who, text="model call", cost=self._random.randint(200, 4000)
            )


def _call(branch, effect, intent):
    owner = repr(branch) if CATALOGUE[effect].get("once_per") == "branch" else branch.scope
    return Call(effect, intent, (("for", owner), ("item", intent)))
