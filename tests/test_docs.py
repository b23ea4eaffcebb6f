"""The docs' commands run, and their links lead somewhere.

The guides to the frameworks and to CI need more set up, and are followed in their own folders.
"""

import re
import shutil

import pytest

import specaudit
from tests.guides import follow
from tests.support import ROOT, program

PAGES = ["README.md", *(f"docs/{page.name}" for page in sorted((ROOT / "docs").glob("*.md")))]
FOLLOWED_ELSEWHERE = {"ci", "langgraph", "opentelemetry", "policy", "temporal"}


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


@pytest.mark.slow
@pytest.mark.parametrize(
    "page",
    [
        page
        for page in PAGES
        if re.search("```(console|python)", text_of(page)) and page[5:-3] not in FOLLOWED_ELSEWHERE
    ],
)
def test_the_commands_of_a_page_print_what_it_shows(page, tmp_path, monkeypatch):
    program("jq")
    for folder in ("sample_journals", "examples"):
        shutil.copytree(ROOT / folder, tmp_path / folder)
    monkeypatch.chdir(tmp_path)
    assert follow(page) > (5 if page in ("docs/incident.md", "docs/forensics.md") else 0)


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text_of(page)):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", text_of(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_the_readme_lists_every_page():
    assert [page for page in PAGES[1:] if f"({page})" not in text_of("README.md")] == []


def test_ci_runs_the_readmes_test_command():
    [command] = re.findall(r"^.*bin/pytest.*$", text_of("README.md"), re.MULTILINE)
    assert command in text_of(".ci/run")


def test_each_example_of_the_journal_page_has_the_verdict_that_it_claims():
    examples = re.findall(r"```json\n(.*?)```", text_of("docs/journal.md"), re.DOTALL)
    audits = [specaudit.audit(example.splitlines()) for example in examples]
    assert [audit.errors for audit in audits] == [[]] * len(audits)
    harms = [[f.rule for f in audit.findings if f.kind == "harm"] for audit in audits]
    assert harms == [
        ["aborted-read"],
        [],
        [],
        [],
        ["duplicate-effect"],
        ["missing-compensation"],
        [],
    ]
