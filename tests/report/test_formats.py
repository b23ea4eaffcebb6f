"""Each CI format, read back as its owner reads it."""

import json
import os
import re
from pathlib import Path
from xml.etree import ElementTree

import jsonschema
import msgspec
import pytest
import xmlschema
from markdown_it import MarkdownIt

import specaudit
from specaudit import report
from specaudit.auditor.outcome import Trial
from specaudit.report.layout import Layout
from tests.faulty_journals import clean, duplicate, hazard, leak
from tests.support import CASES, line, run, write_journal

pytestmark = pytest.mark.usefixtures("project")

CI_FORMATS = ("github", "markdown", "sarif", "junit", "gitlab")
TEXT_FORMATS = ("text", "concise", "json", *CI_FORMATS)
HOSTILE = (
    "x\n::error::forged\r##[error]forged %0A::stop-commands::t \x1b[31m\x00\u2028\ufffe\u202e"
    '<img src=x> ]]> & "q" ``` | \\| [a](http://example.com) {0} [[ATTACHMENT|/x]]'
)


def render(name, source, **options):
    return "".join(report.render(name, specaudit.audit(source, **options), Layout()))


def annotations(log):
    """As the runner parses them: (level, properties, message)."""

    def unescaped(text):
        return re.sub("%(0A|0D|3A|2C|25)", lambda match: chr(int(match[1], 16)), text)

    return [
        (level, {k: unescaped(v) for k, v in re.findall("(\\w+)=([^,]*)", given)}, unescaped(text))
        for level, given, text in re.findall(r"^\s*::(\S+?)(?: (.*?))?::(.*)", log, re.MULTILINE)
    ]


def sarif_run(source, **options):
    return json.loads(render("sarif", source, **options))["runs"][0]


def schema(name):
    folder = os.getenv("SPECAUDIT_OUTSIDE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPECAUDIT_OUTSIDE_DATA names no folder")
    return Path(folder, "schemas", name)


@pytest.fixture
def hostile():
    """Findings, an error and every remark, each full of text that wants to be more than text."""
    Path("specaudit.toml").write_text(
        f'[[ignore]]\neffect = "none"\nreason = {json.dumps(HOSTILE)}\n'
        f'[[ignore]]\neffect = "search"\nreason = {json.dumps(HOSTILE)}\n'
    )
    events = [
        line("journal", version=1, blind_spots=[HOSTILE]),
        *duplicate(HOSTILE, key=HOSTILE, at=f"{HOSTILE}:3", origin=HOSTILE),
        *leak(HOSTILE),
        *hazard(),
        line("fork", unit=HOSTILE, branches=[HOSTILE], at="a,b:c%0A.py:4"),
    ]
    name = "::error::a,b%0A\n##[error]<`|&.jsonl"
    return [write_journal(Path(name), events), write_journal(Path("b.jsonl"), [line(HOSTILE)])]


@pytest.mark.parametrize("name", TEXT_FORMATS)
def test_journal_text_is_never_a_command_or_a_control_character(name, hostile):
    text = render(name, hostile)
    assert "##[" not in text
    assert all(line.isprintable() for line in text.split("\n")) or name == "json"
    titles = [properties.get("title", "") for _, properties, _ in annotations(text)]
    assert all(title.startswith("specaudit: ") for title in titles)
    assert len(titles) == (5 if name == "github" else 0)


def test_journal_text_is_only_ever_code_in_markdown(hostile):
    tokens = MarkdownIt("commonmark").enable("table").parse(render("markdown", hostile))
    inline = [child for token in tokens for child in token.children or ()]
    assert {child.type for child in inline} == {"text", "code_inline"}
    assert not any("forged" in child.content for child in inline if child.type == "text")
    assert "html_block" not in {token.type for token in tokens}
    assert sum(token.type == "tr_open" for token in tokens) == 4


def test_sarif_fits_its_schema(hostile):
    validator = jsonschema.Draft4Validator(
        json.loads(schema("sarif-schema-2.1.0.json").read_text(encoding="utf-8"))
    )
    for source in (hostile, CASES, clean()):
        validator.validate(json.loads(render("sarif", source)))


def test_junit_fits_its_schema(hostile):
    validator = xmlschema.XMLSchema(schema("junit-10.xsd"))
    for source in (hostile, CASES, clean(), "missing.jsonl"):
        validator.validate(render("junit", source, fail_on="harm"))


@pytest.mark.parametrize(
    ("events", "status"),
    [(clean(), 0), (duplicate(), 1), ([*duplicate(), line("oops")], 2)],
    ids=["pass", "fail", "error"],
)
@pytest.mark.slow
def test_one_run_writes_every_format_as_a_run_of_its_own_would(events, status):
    journal = write_journal(Path("run.jsonl"), events)
    result = run("check", journal, *(f"--format={name}=out.{name}" for name in TEXT_FORMATS))
    assert (result.returncode, result.stdout) == (status, render("text", journal))
    for name in TEXT_FORMATS:
        assert Path(f"out.{name}").read_text(encoding="utf-8") == render(name, journal)


@pytest.mark.parametrize("name", report.FORMATS)
def test_every_report_counts_the_hidden_and_names_the_stale_and_the_blind_spots(name):
    faults = [{"rule": "duplicate-effect", "kind": "harm", "effect": e} for e in ("notify", "gone")]
    Path("baseline.json").write_text(json.dumps({"version": 1, "faults": faults}))
    events = [line("journal", version=1, blind_spots=["raw HTTP"]), *duplicate(), *duplicate()]
    text = render(name, events, baseline="baseline.json")
    assert ('"harms":2' if name == "json" else "2 harms, by the baseline") in text
    assert "duplicate-effect of effect gone" in text
    assert "raw HTTP" in text
    assert name == "html" or "done twice" not in text.split('"results"')[-1]


def test_annotations_lead_with_harm_and_repeats_do_not_crowd_out_a_rarer_fault():
    events = hazard() + [call for _ in range(30) for call in duplicate()] + leak()
    found = annotations(render("github", events))
    assert [level for level, _, _ in found] == ["error"] * 31 + ["warning", "notice"]
    assert found[1][1]["title"] == "specaudit: harm[leaked-write]"
    assert "\n  fix: " in found[1][2]


@pytest.mark.parametrize(
    ("at", "file", "number"),
    [
        ("src/agent.py:12", "src/agent.py", 12),
        ("./src/agent.py:12:5", "src/agent.py", 12),
        ("src\\agent.py:12", "src/agent.py", 12),
        ("{project}/src/agent.py:12", "src/agent.py", 12),
        ("/built/elsewhere/src/agent.py:12", "src/agent.py", 12),
        ("/env/site-packages/src/agent.py:12", "runs/a,b.jsonl", 2),
        ("../outside.py:12", "runs/a,b.jsonl", 2),
        ("<string>:12", "runs/a,b.jsonl", 2),
        ("src/agent.py:0", "runs/a,b.jsonl", 2),
        (None, "runs/a,b.jsonl", 2),
    ],
)
def test_a_finding_is_placed_at_the_projects_own_code(at, file, number, project):
    for folder in (".git", "src", "runs"):
        Path(folder).mkdir()
    Path("src/agent.py").touch()
    journal = write_journal(
        project / "runs/a,b.jsonl", duplicate(at=at and at.format(project=project))
    )
    ((_, properties, _),) = annotations(render("github", journal))
    assert (properties["file"], int(properties["line"])) == (file, number)
    (issue,) = json.loads(render("gitlab", journal))
    assert issue["location"] == {"path": file, "lines": {"begin": number}}
    assert sarif_run(journal)["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": file.replace(",", "%2C")},
        "region": {"startLine": number},
    }


def test_sarif_has_the_manual_as_help_the_proof_as_a_flow_and_errors_as_a_failed_run():
    found = sarif_run([*duplicate(), line("oops")])
    (result,) = found["results"]
    rule = found["tool"]["driver"]["rules"][result["ruleIndex"]]
    assert (rule["id"], "This passes:" in rule["help"]["markdown"]) == (result["ruleId"], True)
    steps = result["codeFlows"][0]["threadFlows"][0]["locations"]
    assert [s["location"]["physicalLocation"]["region"]["startLine"] for s in steps] == [1, 2]
    assert found["invocations"][0]["executionSuccessful"] is False


def test_fingerprints_are_unique_in_a_report_and_the_same_in_a_fresh_recording():
    def fingerprints(events):
        results = sarif_run(events)["results"]
        return {result["partialFingerprints"]["primaryLocationLineHash"] for result in results} | {
            issue["fingerprint"] for issue in json.loads(render("gitlab", events))
        }

    first = fingerprints(duplicate() + duplicate() + leak("orders/1"))
    assert len(first) == 6
    assert fingerprints(clean() + leak("orders/2") + duplicate() + duplicate()) == first


def test_junit_names_are_unique_and_only_what_fails_the_gate_fails(hostile):
    journals = {"clean": clean(), "hazard": hazard("look"), "twice": duplicate() + duplicate()}
    files = [write_journal(Path(name), events) for name, events in journals.items()]
    root = ElementTree.fromstring(render("junit", [*files, *hostile], fail_on="harm"))
    outcomes = {
        suite.get("name"): [[inner.tag for inner in case] for case in suite.iter("testcase")]
        for suite in root
    }
    assert outcomes["clean"] == [[]]
    assert outcomes["hazard"] == [["skipped"], []]
    assert outcomes["twice"] == [["failure"], ["failure"]]
    assert outcomes["b.jsonl"] == [["error"]]
    assert len({case.get("name") for case in root.iter("testcase")}) == int(root.get("tests"))


@pytest.mark.slow
def test_a_flood_stays_within_the_hosts_limits_and_says_what_is_left_out():
    flood = [call for number in range(5100) for call in duplicate(f"{'é' * 200}{number}")]
    header = line("journal", version=1, blind_spots=[f"{n} {'`' * 999}" for n in range(600)])
    audit = specaudit.audit([header, *flood, *leak()])
    summary, sarif = (
        "".join(report.render(name, audit, Layout())) for name in ("markdown", "sarif")
    )
    assert len(summary.encode()) < 1 << 20
    assert "more findings" in summary
    (found,) = json.loads(sarif)["runs"]
    assert (len(found["results"]), found["properties"]["leftOut"]) == (5000, 101)


@pytest.mark.slow
@pytest.mark.parametrize(("calls", "origin"), [(6000, ""), (3000, '"' * 400)])
def test_junit_stays_under_gitlabs_limit_and_a_file_left_out_never_passes(calls, origin):
    wide = {"origin": origin.replace('"', "&"), "at": origin.replace('"', "&"), "key": origin}
    flood = [call for number in range(calls) for call in duplicate(f"e{number}{origin}", **wide)]
    files = [write_journal(Path("flood"), flood), write_journal(Path("hazard"), hazard())]
    audit = specaudit.audit(files)
    xml = "".join(report.render("junit", audit, Layout()))
    assert len(xml.encode()) < 30_000_000
    *_, rest = failures = list(ElementTree.fromstring(xml).iter("failure"))
    assert rest.get("message").startswith(f"{len(audit.findings) - len(failures) + 1:,} more")
    assert "passes" not in xml


@pytest.mark.parametrize("name", sorted({*report.FORMATS} - {"concise"}))
def test_a_provoked_finding_comes_with_its_replay(name):
    audit = specaudit.audit(duplicate())
    command = "specaudit provoke --fault timeout-1 -- app.py"
    audit.findings[0] = msgspec.structs.replace(
        audit.findings[0], fault="timeout-1", replay=command
    )
    assert command in "".join(report.render(name, audit, Layout()))


@pytest.mark.parametrize("name", report.FORMATS)
def test_every_report_names_what_was_skipped(name):
    Path("runs").mkdir()
    write_journal(Path("runs/a.jsonl"), clean())
    Path("runs/notes.json").write_text("{}")
    assert "runs/notes.json" in render(name, "runs")


@pytest.mark.parametrize("name", ["text", "markdown", "html", "json"])
def test_what_provoke_tried_is_listed(name):
    audit = specaudit.audit(clean())
    audit.trials = [
        Trial("POST /charge", "pay.py:4", "timeout", "timeout-1", "gave up"),
        Trial("POST /charge", "pay.py:4", "crash", "crash-1", "not tried", "the time ran out"),
    ]
    text = "".join(report.render(name, audit, Layout()))
    assert re.search(r"POST /charge.*pay\.py:4.*gave up.*not tried", text)
    assert "the time ran out" in text
    assert name == "json" or "found nothing in 1 faulted run" in text
