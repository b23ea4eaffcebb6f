"""One simulated run, from a seed to its journal and the world that it left behind."""

from dataclasses import dataclass

from tests.simulator.harm import ledger_harms, store_harms
from tests.simulator.orchestrator import Orchestrator
from tests.simulator.world import World


@dataclass
class Run:
    """The world stays live: act on `world.services` or `world.store`, then ask `harms()` again."""

    world: World

    @property
    def journal(self):
        return self.world.journal

    def harms(self):
        survivors = [branch for branch in self.world.trunk.family if branch.survives]
        return [
            *ledger_harms(self.world.services.ledger, survivors),
            *store_harms(self.world.store),
        ]


def simulate(seed, bugs=(), winners=None, tag="7"):
    """`winners` maps a unit to the branch that must win it; nothing before that merge changes."""
    world = World(seed, bugs, tag)
    world.clock.start(Orchestrator(world, winners or {}).run())
    world.clock.run()
    return Run(world)
