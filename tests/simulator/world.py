"""What every part of one simulated run shares."""

import random
from itertools import count

from tests.simulator.branches import Branch
from tests.simulator.scheduler import Scheduler
from tests.simulator.services import Services
from tests.simulator.store import Store

FILES = ("plan.md", "config.yaml", "quote.json", "route.json")


class World:
    """`tag` is part of every name, so that runs with different tags have nothing in common."""

    def __init__(self, seed, bugs, tag):
        self.random = random.Random(seed)
        self.bugs = frozenset(bugs)
        self.tag = tag
        self.folder = f"ws/{tag}/"
        self._serials = count(1)
        self.clock = Scheduler()
        self.services = Services(self.clock, self.new_id)
        self.store = Store([self.folder + name for name in FILES], self.new_id)
        self.trunk = Branch()
        self.journal = []

    def new_id(self, prefix):
        return f"{prefix}{self.tag}.{next(self._serials)}"

    def chance(self, probability):
        return self.random.random() < probability

    def moment(self):
        """A short, random while: these are what interleave the branches."""
        return self.random.expovariate(2)

    def log(self, kind, **fields):
        given = {name: value for name, value in fields.items() if value is not None}
        self.journal.append({"type": kind, **given, "ts": round(self.clock.now, 3)})
