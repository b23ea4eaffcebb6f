"""`check`, `plan` and the guard must agree on who is run again, and in what order."""

import json
import random

import pytest

import specaudit
from specaudit import SpeculationGuard, SpeculativeDivergenceError
from specaudit.config import Policy
from specaudit.graph import GraphBuilder
from specaudit.journal.decoding import decode_plain
from specaudit.plan import owed


def planned(journal):
    builder = GraphBuilder(Policy())
    for position, line in enumerate(journal.read_text().splitlines()):
        builder.add(position, decode_plain(line))
    return [reader.read.branch.name for reader in owed(builder.close()).rederive]


def random_unit(seed, folder):
    """Returns whom the guard would re-derive, and its journal as if it had merged all the same."""
    chance = random.Random(seed)
    with SpeculationGuard(folder / f"{seed}.jsonl", {}, sync=False) as guard:
        unit = guard.fork("u", ["loser", *chance.sample("ABCDEF", 6)])
        unit["loser"].write("loser", "lost")
        written = ["loser"]
        for step in range(chance.randint(5, 30)):
            branch = unit[chance.choice("ABCDEF")]
            if chance.random() < 0.4:
                written.append(f"{branch.name}{step}")
                branch.write(written[-1], step)
            else:
                branch.read(chance.choice(written))
        lines = [json.loads(line) for line in guard.path.read_text().splitlines()]
        try:
            guard.commit(*(unit[name] for name in "ABCDEF"))
            order = []
        except SpeculativeDivergenceError as error:
            order = [each.branch for each in error.tainted]
            unit.abort()
    lines.append({"type": "rollback", "unit": "u", "branch": "loser"})
    lines.append({"type": "merge", "unit": "u", "winners": list("ABCDEF")})
    guard.path.write_text("".join(json.dumps(line) + "\n" for line in lines))
    return order, guard.path


@pytest.mark.slow
def test_check_plan_and_the_guard_give_the_same_branches_in_the_same_order(tmp_path):
    whole_chains = 0
    for seed in range(60):
        order, journal = random_unit(seed, tmp_path)
        assert planned(journal) == order
        chains = [[r.branch for r in f.rederive] for f in specaudit.audit(journal).findings]
        assert {name for chain in chains for name in chain} == set(order)
        for chain in chains:
            assert chain == [name for name in order if name in chain]
        whole_chains += len(order) > 2 and order in chains
    assert whole_chains > 10
