"""`specaudit.audit`."""

import gc
import json
import subprocess
import sys
import weakref

import networkx as nx
import pytest

import specaudit
from specaudit.journal import events
from tests.support import SAMPLES, found, line

INCIDENT = SAMPLES / "incident-stale-override.jsonl"


def test_a_path_events_and_lines_give_the_same_findings():
    with INCIDENT.open() as file:
        sources = [INCIDENT, str(INCIDENT), [INCIDENT], file]
        sources.append(json.loads(text) for text in INCIDENT.read_text().splitlines())
        assert [found(source) for source in sources] == [[(4, "aborted-read")]] * 5


def test_typed_events():
    assert found([events.Fork(unit="u", branches=["A"])]) == [(1, "unresolved-unit")]


def test_nothing_is_no_pass():
    assert specaudit.audit([]).verdict == "error"


def test_an_event_that_is_not_json_is_an_error_at_its_line():
    audit = specaudit.audit([line("note"), line("effect", effect="e", args=object()), None])
    assert [error.line for error in audit.errors] == [2, 3]


def test_asserting_an_audit_asserts_that_it_passed():
    assert specaudit.audit(SAMPLES / "clean-run.jsonl")
    assert not specaudit.audit(INCIDENT)


def test_a_finding_holds_its_proof_and_its_cost():
    [finding] = specaudit.audit(INCIDENT).findings
    assert (finding.family, finding.kind, finding.certain) == ("divergence", "harm", True)
    assert (finding.unit, finding.branch, finding.effect) == ("plan-1", "B", None)
    assert finding.resource == "scratch/config.override"
    assert [related.line for related in finding.related] == [3, 9]
    work = [(r.branch, r.lines, r.seconds, r.cost) for r in finding.rederive]
    assert work == [("B", 3, 15, 1800), ("C", 2, 18, 700)]


def test_the_graph_keeps_forks_and_reads_apart():
    graph = specaudit.audit(INCIDENT).graph
    assert isinstance(graph, nx.MultiDiGraph)
    names = dict(graph.nodes(data="name"))
    fates = {names[node]: fate for node, fate in graph.nodes(data="fate") if fate}
    assert fates == {"trunk": "survivor", "A": "lost", "B": "survivor", "C": "survivor"}
    reads = [(names[a], names[b]) for a, b, kind in graph.edges(data="kind") if kind == "read-from"]
    assert reads == [("A", "B"), ("B", "C")]


def test_the_catalogue_overrides_the_journal(tmp_path):
    journal = [
        line("register", effect="mail.send", class_="irreversible"),
        line("fork", unit="u", branches=["A"]),
        line("effect", branch="A", effect="mail.send", intent="i"),
        line("merge", unit="u", winners=["A"]),
    ]

    def rules(policy):
        (tmp_path / "c.toml").write_text(policy)
        return [rule for _, rule in found(journal, config=tmp_path / "c.toml")]

    assert rules("") == ["irreversible-effect"]
    assert rules('[effects."mail.*"]\nclass = "pure"') == []
    assert rules('[effects."mail.*"]\nonce_per = "history"') == ["irreversible-effect"]
    exact = '[effects."mail.send"]\nclass = "deferred"\n'
    assert rules(exact + '[effects."mail.sen?*"]\nclass = "pure"') == ["early-flush"]
    assert rules('[effects."*"]\nclass = "pure"\n[effects."mail.*"]\nclass = "idempotent"') == [
        "missing-key"
    ]


def test_a_bad_option_raises():
    with pytest.raises(specaudit.UsageError, match="did you mean 'divergence'"):
        specaudit.audit(INCIDENT, select=["divergance"])


def test_an_audit_leaves_the_collector_on_and_can_be_collected():
    audit = specaudit.audit(INCIDENT)
    held_by_every_branch = weakref.ref(audit.audited[0].graph.trunk.packed)
    del audit
    assert gc.isenabled()
    gc.collect()
    assert held_by_every_branch() is None


def test_an_audit_imports_no_framework():
    program = f"import specaudit, sys; specaudit.audit({str(INCIDENT)!r}); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    heavy = {"langgraph", "langchain_core", "temporalio", "opentelemetry", "typer"}
    assert not heavy & set(modules)


def test_a_clean_audit_does_not_wait_for_networkx():
    clean = str(INCIDENT.with_name("clean-run.jsonl"))
    program = f"import specaudit, sys; assert specaudit.audit({clean!r}); print(*sys.modules)"
    assert "networkx" not in subprocess.check_output([sys.executable, "-c", program], text=True)
