"""Each export, read back by the tool that it is for."""

import io
import json
import os
import subprocess
from xml.etree import ElementTree

import networkx as nx
import pytest

import specaudit
from tests.incidents import (
    DUPLICATE_NOTICE,
    STALE_OVERRIDE,
    command,
    fork,
    merge,
    read,
    send,
    write,
)
from tests.support import program, write_journal

AWKWARD = [
    'say "hi" \\N \\',
    "<b>x</b> &lt; & <img src=x>",
    "end",
    "a-->b;|c|[d]{e}(f)",
    "**bold** _it_ a_b_c __d__ `code`",
    "#quot; #35; 100%",
    "%%{init: {'theme':'dark'}}%%",
    "fa:fa-car $$x^2$$",
    "1. one",
    "- item",
    "www.example.com",
    "日本語 é 🙂",
]


@pytest.fixture
def awkward(tmp_path):
    journal = [fork(AWKWARD[0], AWKWARD), write("end", AWKWARD[1]), read("1. one", AWKWARD[1])]
    journal += [send("end", AWKWARD[3]), merge(AWKWARD[0], ["1. one"])]
    return write_journal(tmp_path / "run.jsonl", journal)


def assert_all_spelled_out(text):
    drawn = "".join(text.split())  # each tool wraps lines its own way
    expected = [f"aborted read of {AWKWARD[1]}", f"called {AWKWARD[3]}"]
    expected += [f"{name} ({'survivor' if name == '1. one' else 'lost'})" for name in AWKWARD]
    assert [label for label in expected if "".join(label.split()) not in drawn] == []


def graphml(*args):
    status, out, _ = command("graph", *args, "--format", "graphml")
    assert status == 0
    return nx.read_graphml(io.BytesIO(out.encode()), force_multigraph=True)


def test_graphviz_draws_names_as_they_are(awkward):
    dot = command("graph", awkward, "--format", "dot").out
    svg = subprocess.run(
        [program("dot"), "-Tsvg"], input=dot.encode(), capture_output=True, check=True
    ).stdout
    assert_all_spelled_out(
        " ".join(text.text for text in ElementTree.fromstring(svg).findall(".//{*}text"))
    )


RENDER = """async (source) => {
  mermaid.initialize({ startOnLoad: false });
  document.body.innerHTML = (await mermaid.render("drawing", source)).svg;
  document.querySelectorAll("style").forEach((style) => style.remove());
  return document.querySelector("svg").textContent;
}"""


@pytest.mark.skipif(
    "MERMAID_JS" not in os.environ, reason="MERMAID_JS does not name mermaid.min.js"
)
@pytest.mark.slow
def test_mermaid_draws_names_as_they_are(awkward, browser):
    page = browser.new_page()
    page.add_script_tag(path=os.environ["MERMAID_JS"])
    assert_all_spelled_out(page.evaluate(RENDER, command("graph", awkward).out))
    assert page.locator("svg :is(b, strong, em, i, img, a, li, math)").count() == 0


def test_mermaid_is_the_default():
    rows = command("graph", STALE_OVERRIDE).out.splitlines()
    assert rows[0] == "flowchart LR"
    assert '  n2("A (lost)"):::lost' in rows
    assert '  n2 ==>|"aborted read of scratch/config.override"| n3' in rows


def test_graphml_is_the_graph_of_the_api(awkward):
    exported, expected = graphml(awkward), specaudit.audit(awkward).graph
    for _, data in exported.nodes(data=True):
        if "effects" in data:
            data["effects"] = json.loads(data["effects"])
    assert dict(exported.nodes(data=True)) == dict(expected.nodes(data=True))
    assert sorted(exported.edges(data="kind")) == sorted(expected.edges(data="kind"))


def test_graphml_is_xml_whatever_the_names(tmp_path):
    path = write_journal(tmp_path / "run.jsonl", [fork("u", ["\x00\x1b", "a\nb", "\uffff"])])
    names = [name for _, name in graphml(path).nodes(data="name")]
    assert names == ["trunk", "u", "\\x00\\x1b", "a\nb", "\\uffff"]


def test_one_unit_comes_with_what_is_under_it_and_whom_it_read(tmp_path):
    journal = [
        fork("other", "XY"),
        fork("u", "AB"),
        fork("inner", "c", parent="A"),
        write("X", "d/x"),
        read("B", "d/"),
        merge("u", "A"),
    ]
    network = graphml(write_journal(tmp_path / "run.jsonl", journal), "--unit", "u")
    assert {name for _, name in network.nodes(data="name")} == {
        "trunk",
        "u",
        "A",
        "B",
        "inner",
        "c",
        "X",
    }
    assert network.has_edge("branch:other/X", "branch:u/B")


def test_replays_and_look_alike_names_get_nodes_of_their_own():
    journal = [fork("u", ["A"]), fork("u", ["A", "A#2"]), fork("u/A", ["x"]), fork("u", ["A/x"])]
    kinds = [kind for _, kind in specaudit.audit(journal).graph.nodes(data="kind")]
    assert kinds.count("branch") == 5


def test_several_histories_stay_apart_and_the_ending_picks_the_format(tmp_path):
    assert (
        command("graph", STALE_OVERRIDE, DUPLICATE_NOTICE, "-o", tmp_path / "all.graphml").status
        == 0
    )
    assert nx.number_weakly_connected_components(nx.read_graphml(tmp_path / "all.graphml")) == 2


def test_it_warns_of_more_than_mermaid_will_draw(tmp_path):
    path = write_journal(tmp_path / "run.jsonl", [fork("u", map(str, range(600)))])
    assert "--unit" in command("graph", path).err
    assert command("graph", path, "--format", "dot").err == ""
