"""Plans of journals held in memory, and commands run without a process of their own."""

import gc
import json
from typing import NamedTuple

from typer.testing import CliRunner

from specaudit.cli.app import build_app
from specaudit.config import Policy
from specaudit.errors import UsageError
from specaudit.inputs import Evidence, Inputs
from specaudit.journal.reader import Journal
from specaudit.plan import api
from specaudit.report.plan import comparison_json, plan_json
from tests.support import SAMPLES, line

STALE_OVERRIDE = SAMPLES / "incident-stale-override.jsonl"
DUPLICATE_NOTICE = SAMPLES / "incident-duplicate-notice.jsonl"

CATALOGUE = [
    line("register", effect="charge", class_="compensable", compensator="refund"),
    line("register", effect="refund", class_="idempotent"),
    line("register", effect="notify", class_="idempotent"),
    line("register", effect="email", class_="deferred"),
]


def fork(unit, branches, **fields):
    return line("fork", unit=unit, branches=list(branches), **fields)


def merge(unit, winners):
    return line("merge", unit=unit, winners=list(winners))


def rollback(branch, **fields):
    return line("rollback", branch=branch, **fields)


def write(branch, resource, version=None, **fields):
    return line("write", branch=branch, resource=resource, version=version, **fields)


def read(branch, resource, version=None, **fields):
    return line("read", branch=branch, resource=resource, version=version, **fields)


def send(branch, effect, key="k", **fields):
    return line("effect", branch=branch, effect=effect, key=key, **{"intent": "i"} | fields)


def load(path):
    return [json.loads(text) for text in path.read_text().splitlines()]


class _InMemory(NamedTuple):
    events: list

    format = "in memory"

    def open(self, policy, progress):
        return Journal.from_events(self.events)


def _inputs(events):
    return Inputs([_InMemory(events)], Policy(), Evidence(Policy()), [])


def plan_of(events, choice=None):
    """As `plan --format json --show-args` gives it."""
    owed = api.plan_of(_inputs(events), choice or {}, show_args=True)
    assert owed.errors == []
    return json.loads("".join(plan_json(owed)))


def candidates_of(events, unit):
    table = api.compare_candidates(_inputs(events), unit)
    return json.loads("".join(comparison_json(table, [])))["candidates"]


def entries(plan):
    """The lists that have any, by name."""
    return {
        name: value for name, value in plan.items() if name not in ("version", "what_if") and value
    }


def lines_of(plan):
    return {name: [entry["line"] for entry in value] for name, value in entries(plan).items()}


class Outcome(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


def command(name, *args):
    try:
        result = CliRunner().invoke(build_app(name), [name, *map(str, args)])
    finally:
        gc.enable()
    if isinstance(result.exception, UsageError):
        return Outcome(2, result.stdout, f"{result.stderr}error: {result.exception}\n")
    if not isinstance(result.exception, SystemExit | None):
        raise result.exception
    return Outcome(result.exit_code, result.stdout, result.stderr)
