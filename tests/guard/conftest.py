import time

import pytest

from specaudit import SpeculationGuard
from tests.guard.postgres import Postgres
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


@pytest.fixture(scope="session")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture(params=["file", pytest.param("postgresql", marks=pytest.mark.slow)])
def journal(request, tmp_path):
    """A new journal in each storage."""
    if request.param == "file":
        return str(tmp_path / "run.jsonl")
    return request.getfixturevalue("postgres").new_journal()


@pytest.fixture
def new_worker(journal, world):
    """Opens one more guard on that journal. To the storage, each is a worker of its own."""
    opened = []

    def new_worker(**options):
        opened.append(SpeculationGuard(journal, **{"backoff": 0, "sync": False} | options))
        return world.register(opened[-1])

    yield new_worker
    for guard in opened:
        crash(guard)


@pytest.fixture
def set_clock(monkeypatch):
    """Keys expire, so a stored run is recovered at a stated time, and never at today's."""

    def set_clock(seconds):
        now, since = time.time, time.time() - seconds
        monkeypatch.setattr(time, "time", lambda: now() - since)

    return set_clock
