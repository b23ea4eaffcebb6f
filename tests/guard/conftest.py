import pytest

from specaudit import SpeculationGuard
from tests.guard.world import World, crash


@pytest.fixture
def world():
    return World()


@pytest.fixture
def state():
    return {}


@pytest.fixture
def open_guard(tmp_path, world, state):
    opened = []

    def open_guard(state=state):
        opened.append(SpeculationGuard(tmp_path / "run.jsonl", state, backoff=0, sync=False))
        return world.register(opened[-1])

    yield open_guard
    for guard in opened:
        crash(guard)


@pytest.fixture
def guard(open_guard):
    return open_guard()
