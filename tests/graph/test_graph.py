"""The graph's indexes and shortcuts, on journals too long for the random ones to reach them."""

import json
import random

import pytest

import specaudit
from benchmarks import shapes
from specaudit.config import Policy
from specaudit.errors import BadLineError
from specaudit.graph import GraphBuilder
from specaudit.graph.ancestry import descends, sides_of
from specaudit.graph.listings import listing_sources, whenever_held, while_unsettled
from specaudit.graph.metadata import Metadata
from specaudit.journal import events
from tests import reference
from tests.shorthand import journal
from tests.support import found


@pytest.mark.parametrize("shape", shapes.SHAPES, ids=lambda shape: shape.__name__)
@pytest.mark.slow
def test_an_awkward_shape_gives_what_the_model_gives(shape):
    lines = list(shape(60))
    plain = [json.loads(json.dumps(line), parse_int=str) for line in lines]
    plain = [line | {"type": line["type"].lower()} for line in plain]
    assert set(found(lines)) == reference.findings(plain)


def test_ancestry_agrees_with_walking_up():
    rng = random.Random(0)
    builder = GraphBuilder(Policy())
    lineages = {builder.graph.trunk: [builder.graph.trunk]}
    for number in range(1, 80):
        parent = rng.choice(list(lineages)[-5:])
        fork = events.Fork(unit=str(number), branches=["A", "B"])
        if parent.unit:
            fork.parent, fork.parent_unit = parent.name, parent.unit.name
        for branch in builder.add(number, fork).branches:
            lineages[branch] = [*lineages[parent], branch]
    for one, other in (rng.sample(list(lineages), 2) for _ in range(500)):
        assert descends(one, other) == (other in lineages[one])
        apart = (
            pair
            for pair in zip(lineages[one], lineages[other], strict=False)
            if pair[0] is not pair[1]
        )
        assert sides_of(one, other) == next(apart, None)


def test_a_read_finds_its_source_among_many_writes():
    before = ";".join(f"write x {number}" for number in range(20))
    text = f"{before}; fork u A; read x 3; A write x 3; rollback A; write x 20; read x 3; read x 4"
    assert found(journal(text)) == [(26, "aborted-read")]


@pytest.mark.parametrize("seed", range(40))
def test_repeated_resets_of_a_folder_agree_with_the_model(seed):
    rng = random.Random(seed)
    lines, branches = [], []
    for number in range(25):
        move = rng.choice(["fork", "write", "write", "reset"]) if branches else "fork"
        if move == "fork":
            branches.append(f"b{number}")
            lines.append(f"fork u b{number}")
        elif move == "write":
            lines.append(f"{rng.choice([*branches, ''])} write d/{rng.randrange(6)} {number}")
        else:
            lines.append(f'rollback {rng.choice(branches)} restored={{"d/":null}}')
    lines = journal(";".join(lines))
    assert set(found(lines)) == reference.findings(lines)


def test_a_graph_can_be_closed_again_and_a_rejected_line_changes_nothing():
    builder = GraphBuilder(Policy())
    assert builder.add(1, events.Header(version=1)) is None
    [branch] = builder.add(2, events.Fork(unit="u", branches=["A"])).branches
    attempt = builder.add(3, events.Effect(branch="A", effect="mail", intent="i", id="e"))
    assert builder.close().applications[0].keeper is attempt
    with pytest.raises(BadLineError):
        builder.add(4, events.Merge(unit="u", winners=["A", "B"]))
    assert branch.won is None
    builder.add(5, events.Result(of="e", outcome="failed"))
    assert builder.close().applications == []
    assert attempt.intent.applications is attempt.intent.fulfilled is None


def test_every_line_keeps_its_own_metadata_however_long_the_journal():
    lines = [{"type": "note", "ts": n, "at": f"app.py:{n}", "cost": n} for n in range(9000)]
    lines[7]["ts"] = "0001-01-01T00:00:00+05:00"
    lines[200]["ts"], lines[201]["ts"] = "0001-01-01T00:00:00Z", "9999-12-31T23:59:59.999999Z"
    steps = specaudit.audit(lines).audited[0].graph.steps
    assert steps[7].ts == -62135614800
    assert (steps[200].ts.year, steps[201].ts.year) == (1, 9999)
    for number in [*range(8, 9000, 61), 8999, 0, 127, 128]:
        assert steps[number].metadata == Metadata(number, f"app.py:{number}", None, number)


def test_metadata_that_only_some_lines_have_is_found_across_blank_lines(tmp_path):
    lines = [json.dumps({"type": "note"} | ({"at": str(n)} if n % 3 else {})) for n in range(600)]
    (tmp_path / "run.jsonl").write_text("\n".join(lines[:300]) + "\n\n" + "\n\n".join(lines[300:]))
    steps = specaudit.audit(tmp_path / "run.jsonl").audited[0].graph.steps
    assert [step.at for step in steps] == [str(n) if n % 3 else None for n in range(600)]


def test_the_summary_counts_what_there_was_to_go_on():
    lines = journal(
        """register find pure; register hold compensable compensator=free
        fork u A,B; fork v x reach=[]; fork w y speculative=false
        A effect find args=1 id=p; compensate p; A defer find i; A effect hold i id=e
        A defer hold j; compensate e; write f; read f; read d/"""
    )
    header = {"type": "journal", "version": 1, "source": "app", "blind_spots": ["raw HTTP"]}
    assert specaudit.audit([header, *lines, header]).summary == specaudit.auditor.Summary(
        files=1,
        histories=1,
        events=16,
        units=3,
        branches=4,
        forks=3,
        forks_without_reach=1,
        calls={"find": 1, "hold": 1},
        deferrals=1,
        compensations=1,
        writes=1,
        reads=2,
        sources=["app"],
        blind_spots=["raw HTTP"],
    )


@pytest.mark.parametrize(
    ("spans", "expected"),
    [
        (whenever_held, {6: [5, 4, 2], 8: [5, 2], 11: [5, 2], 13: [12, 5, 2]}),
        (while_unsettled, {6: [5, 4], 8: [5], 13: [12]}),
    ],
)
def test_each_listing_gives_the_latest_write_of_each_branch_that_it_saw(spans, expected):
    lines = journal(
        """fork u A,B,L; write d/t; A write d/a; B write d/b; A write d/c; L read d/; rollback B
        read d/; read e/; merge u A; read d/; L write d/l; A read d/"""
    )
    graph = specaudit.audit(lines).audited[0].graph
    seen = {
        listing.position: sorted((write.position for write in writes), reverse=True)
        for listing, writes in listing_sources(graph, spans)
    }
    assert seen == expected
