"""Inputs that crashed a reader under the fuzzer, and others of their kind."""

import json

import pytest

import specaudit
from specaudit import report
from specaudit.report.layout import Layout
from tests.support import ROOT

SPANS = json.loads((ROOT / "tests/adapters/data/otlp/retry.jsonl").read_text())


def audited(tmp_path, content, source_format="otlp"):
    (tmp_path / "export.json").write_bytes(content)
    audit = specaudit.audit(tmp_path / "export.json", source_format=source_format, show_args=True)
    for name in report.FORMATS:
        "".join(report.render(name, audit, Layout())).encode()
    return audit


@pytest.mark.parametrize("indent", [None, 1])
def test_spans_with_bytes_that_are_not_text(tmp_path, indent):
    content = json.dumps(SPANS, indent=indent).encode().replace(b"send_email", b"send\xffemail")
    assert ["UTF-8" in error.message for error in audited(tmp_path, content).errors] == [True]


def test_a_history_whose_missing_child_is_named_in_bytes_that_are_not_text(tmp_path):
    history = (ROOT / "tests/adapters/data/temporal/race.run1.json").read_bytes()
    audit = audited(tmp_path, history.replace(b"cand-A", b"cand-\xff"), "temporal")
    assert ["UTF-8" in error.message for error in audit.errors] == [True]


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("word", [b"send_email", b"body"], ids=["in a name", "in args"])
@pytest.mark.parametrize("half", [rb"\ud83d", rb"\\ud83d"], ids=["outer", "embedded"])
def test_spans_with_text_cut_inside_an_emoji(tmp_path, indent, word, half):
    content = json.dumps(SPANS, indent=indent).encode().replace(word, word + half)
    audit = audited(tmp_path, content)
    assert audit.errors == []
    assert [finding.rule for finding in audit.findings].count("duplicate-effect") == 4
