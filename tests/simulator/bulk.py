"""Journals of any length, in linear time and constant memory.

Simulating is too slow for millions of events, so a pool of real runs is simulated once, and each is
then stamped out again and again under fresh names and times.
"""

import json
import random
from datetime import UTC, datetime
from functools import lru_cache
from itertools import count

from tests.simulator.bugs import Bug
from tests.simulator.run import simulate

FAULTY_SHARE = 0.02
_POOL_SIZE = 200
_TAG = "@TAG@"
_START_MS = 1_767_225_600_000
_MILLIS = [f'.{millis:03}Z"}}\n' for millis in range(1000)]


def write_journal(out, events, faulty=False, seed=0):
    """Writes exactly `events` lines. If `faulty`, the first run and a few more did real harm."""
    rng = random.Random(seed)
    runs = [simulate(rng.random(), tag=_TAG) for _ in range(min(_POOL_SIZE, 1 + events // 100))]
    clean = [_template(run) for run in runs]
    harmful = [_template(_harmful_run(rng, bug)) for bug in Bug] if faulty else []
    declarations = [_stencil(line) for line in runs[0].journal if line["type"] == "register"]
    left, now = events, _START_MS
    template = declarations[:events]
    for serial in count(10_000):
        out.write(_stamp(template, now).replace(_TAG, str(serial)))
        left -= len(template)
        if not left:
            return
        now += template[-1][1]
        goes_wrong = faulty and (template == declarations or rng.random() < FAULTY_SHARE)
        template = rng.choice(harmful if goes_wrong else clean)
        if len(template) > left:
            # Half a run would leave its units unresolved.
            template = [_stencil({"type": "note", "text": "idle", "ts": 0})] * left


def _harmful_run(rng, bug):
    while not (run := simulate(rng.random(), [bug], tag=_TAG)).harms():
        pass
    return run


def _template(run):
    return [_stencil(line) for line in run.journal if line["type"] != "register"]


def _stencil(line):
    """The line's text up to the value of its `ts`, and that time in milliseconds."""
    text = json.dumps({**line, "ts": ""}, separators=(",", ":"))
    return text.removesuffix('"}'), round(line["ts"] * 1000)


def _stamp(template, start):
    parts = []
    for text, offset in template:
        second, millis = divmod(start + offset, 1000)
        parts += (text, _iso(second), _MILLIS[millis])
    return "".join(parts)


@lru_cache(maxsize=1)
def _iso(second):
    return datetime.fromtimestamp(second, UTC).isoformat()[:19]
