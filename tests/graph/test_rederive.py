"""What an aborted read says must be run again."""

import random

import networkx as nx
import pytest

import specaudit
from tests import reference
from tests.shorthand import journal

BAD_READ = "fork u L,A,B,C; L write cfg bad; A read cfg bad;"
END = "; rollback L; merge u A,B,C"


def first_aborted_read(text):
    audit = specaudit.audit(journal(text), select=["aborted-read"])
    assert audit.errors == []
    return audit.findings[0]


@pytest.mark.parametrize(
    ("middle", "listed"),
    [
        ("A write p; B read p; B write q; C read q", "A B C"),
        ("A write p; C read p; B read p; C read p", "A C B"),
        ("B write q; A write p; B read p; C read q", "A B C"),  # B's rollback takes q too
        ("A write p 2; B read p 1", "A"),
        ("A write p; A read p", "A"),
        ("A write p; B read p; B write q; A read q", "A B"),
        ("A write p; L read p; L write q; B read q", "A"),  # B has a finding of its own
        ("A write p; read p; write q; B read q", "A trunk"),  # the trunk's writes are decided
        ("B read d/; A write d/p; C read d/; B read e/", "A C"),
        ("A write d/p; A write d/e/q; B read d/; B read d/; C read d/e/", "A B C"),
        ("A write d/p; B read d/; write d/p; C read d/", "A B"),
        ("A write d/p; B read d/; A write d/q; write d/p; C read d/", "A B C"),
        ("fork v x parent=A; x write p; merge v x; B read p", "A B"),
        ("fork v x parent=A; fork w y parent=x; y write p; y write q; B read q; C read p", "A B C"),
    ],
)
def test_whoever_read_what_a_rollback_takes_away_is_listed(middle, listed):
    finding = first_aborted_read(BAD_READ + middle + END)
    assert [branch.branch or "trunk" for branch in finding.rederive] == listed.split()
    assert finding.rederive_complete


@pytest.mark.parametrize(
    "text",
    [
        "fork u L,A,B; A write p; L write cfg bad; A read cfg bad; B read p; merge u A,B",
        "fork u L,A,B; L write cfg bad; A read cfg bad; A write p; merge u A,B; B read p",
        "fork u L,A,B; L write cfg bad; A read cfg bad; A write d/p; merge u A,B; B read d/",
        "fork u L,A,B; fork v x parent=A; L write cfg bad; A read cfg bad; x write p; B read p;"
        "rollback L",
    ],
)
def test_a_rollback_takes_earlier_and_decided_writes_too(text):
    assert [branch.branch for branch in first_aborted_read(text).rederive] == ["A", "B"]


def test_each_branch_has_its_own_work_and_the_read_that_spoiled_it():
    finding = first_aborted_read(
        """fork u L,A,B ts=10; L write cfg bad cost=99; A note cost=1.5 ts=11; A read cfg bad
        fork v x parent=A ts=90 cost=99; merge v x; A write p cost=2 ts=14.5; B read p
        rollback L; merge u A,B"""
    )
    assert finding.rederive == (
        specaudit.Rederive("u", "A", 3, 4.5, 3.5, None, None, "<events>", 4, None, None),
        specaudit.Rederive("u", "B", 1, None, None, "A", "p", "<events>", 8, 0, None),
    )


def test_the_trunk_counts_from_its_first_time():
    finding = first_aborted_read("fork u L; L write x; note ts=3; read x ts=7; rollback L")
    [work] = finding.rederive
    assert (work.unit, work.branch, work.lines, work.seconds) == (None, None, 2, 4)


def test_a_very_long_list_says_that_it_is_cut_short():
    names = [f"b{number}" for number in range(3000)]
    chain = ";".join(f"{name} read p; {name} write p" for name in names)
    finding = first_aborted_read(f"fork u L,{','.join(names)}; L write p; {chain}; rollback L")
    listed = [branch.branch for branch in finding.rederive]
    assert 500 < len(listed) < len(names)
    assert listed == names[: len(listed)]
    assert not finding.rederive_complete


def test_a_writer_comes_before_a_reader_that_went_wrong_earlier():
    finding = first_aborted_read(
        "fork u L,A,B; L write cfg bad; A read cfg bad; B read cfg bad; B write p; A read p;"
        "rollback L; merge u A,B"
    )
    assert [branch.branch for branch in finding.rederive] == ["A"]
    audit = specaudit.audit(journal(BAD_READ + "B read cfg bad; B write p; A read p" + END))
    assert [branch.branch for branch in audit.findings[1].rederive] == ["B", "A"]
    assert dict(audit.graph.nodes(data="rederive"))["branch:u/A"] == 2


def test_branches_that_read_each_other_are_a_group():
    finding = first_aborted_read(
        BAD_READ + "A write p; B read p; B write q; A read q; C read q" + END
    )
    assert [(b.branch, b.group) for b in finding.rederive] == [("A", 1), ("B", 1), ("C", None)]


def test_a_finding_gives_the_chain_to_each_branch():
    finding = first_aborted_read(
        BAD_READ + "fork v x parent=A; x write d/p; merge v x; B read d/; B write q; C read q" + END
    )
    chain = finding.chain(finding.rederive[-1])
    assert [(b.read_from, b.resource, b.branch, b.line) for b in chain] == [
        (None, None, "A", 3),
        ("x", "d/p", "B", 7),
        ("B", "q", "C", 9),
    ]


def entangled(seed):
    """Branches, some nested, that write, read and list a few resources. L loses."""
    rng = random.Random(seed)
    names, steps = [*"ABCDEFGH"], []
    for _ in range(rng.randint(5, 40)):
        actor, resource = (
            rng.choice([*names, "L", "x", "y"]),
            rng.choice(["d/p", "d/e/q", "d/r", "s"]),
        )
        act = rng.choice([f"write {resource}", f"read {resource}", "read d/", "read d/e/"])
        steps.append(f"{actor} {act}" if actor != "L" or "write" in act else "L note")
    forks = f"fork u L,{','.join(names)}; fork v x,y parent=A"
    return journal(f"{forks}; {';'.join(steps)}; merge v x,y; merge u {','.join(names)}")


@pytest.mark.parametrize("seeds", [range(start, start + 100) for start in (0, 100, 200)])
def test_the_lists_agree_with_a_graph_of_every_pair(seeds):
    for seed in seeds:
        lines = entangled(seed)
        model = reference.History(lines)
        reads = nx.DiGraph(
            (write.actor.name, read.actor.name)
            for read in model.all("read")
            for write in model.sources(read)
            if write.actor is not read.actor and write.kept
        )
        whole = nx.compose(reads, nx.DiGraph([("A", "x"), ("A", "y")]))
        whole.add_nodes_from("ABCDEFGH")
        for finding in specaudit.audit(lines, select=["aborted-read"]).findings:
            gone = {finding.branch} | nx.descendants(whole, finding.branch)
            listed = {branch.branch: branch for branch in finding.rederive}
            assert listed.keys() == {finding.branch} | {b for a, b in reads.edges if a in gone}, (
                seed
            )
            for place, early in enumerate(listed):
                assert finding.chain(listed[early])[0].branch == finding.branch
                for late in list(listed)[place + 1 :]:
                    together = listed[early].group and listed[early].group == listed[late].group
                    assert bool(together) == nx.has_path(whole, late, early), seed
