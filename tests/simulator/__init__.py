"""A speculative orchestrator with switchable bugs, and a world that knows what really happened.

Nothing here imports the auditor: `Run.harms()` is judged from the ledger and the store alone.
"""

from tests.simulator.bugs import Bug
from tests.simulator.run import Run, simulate

__all__ = ["Bug", "Run", "simulate"]
