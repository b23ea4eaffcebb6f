"""What an aborted read says must be run again."""

import pytest

import specaudit
from tests.shorthand import journal

BAD_READ = "fork u L,A,B,C; L write cfg bad; A read cfg bad;"
END = "; rollback L; merge u A,B,C"


def first_aborted_read(text):
    audit = specaudit.audit(journal(text), select=["aborted-read"])
    assert audit.errors == []
    return audit.findings[0]


@pytest.mark.parametrize(
    ("middle", "tainted"),
    [
        ("A write p; B read p; B write q; C read q", "A B C"),
        ("A write p; C read p; B read p; C read p", "A C B"),
        ("B write q; A write p; B read p; C read q", "A B"),  # B wrote q before it was tainted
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
def test_taint_follows_later_undecided_writes(middle, tainted):
    finding = first_aborted_read(BAD_READ + middle + END)
    assert [branch.branch or "trunk" for branch in finding.rederive] == tainted.split()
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
def test_an_earlier_or_decided_write_taints_nobody(text):
    assert [branch.branch for branch in first_aborted_read(text).rederive] == ["A"]


def test_each_branch_has_its_own_work_and_the_read_that_tainted_it():
    finding = first_aborted_read(
        """fork u L,A,B ts=10; L write cfg bad cost=99; A note cost=1.5 ts=11; A read cfg bad
        fork v x parent=A ts=90 cost=99; merge v x; A write p cost=2 ts=14.5; B read p
        rollback L; merge u A,B"""
    )
    assert finding.rederive == (
        specaudit.auditor.Rederive("u", "A", 3, 4.5, 3.5, None, None),
        specaudit.auditor.Rederive("u", "B", 1, None, None, "A", "p"),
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
