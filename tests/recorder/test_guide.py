import typing
from pathlib import Path

import pytest

import specaudit
from specaudit.recorder.facts import Fact
from tests.guides import follow
from tests.support import ROOT


@pytest.mark.slow
def test_the_guide():
    assert follow("docs/recording.md") == 7


def test_the_guide_lists_every_fact():
    page = (ROOT / "docs" / "recording.md").read_text(encoding="utf-8")
    tags = [kind.__struct_config__.tag for kind in typing.get_args(Fact)]
    assert [tag for tag in tags if f"`{tag}`" not in page] == []


def test_a_stored_record_of_format_2_opens():
    audit = specaudit.audit(Path(__file__).parent / "format-2.jsonl")
    assert (audit.errors, [finding.rule for finding in audit.findings]) == (
        [],
        ["duplicate-effect", "leaked-write"],
    )
