"""JUnit XML: a suite a file, a case a finding or error, and a passing case for a file with none."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from html import escape
from typing import NamedTuple

from specaudit.auditor import Audit, Finding
from specaudit.errors import Problem
from specaudit.report.grouping import ranked
from specaudit.report.layout import Layout
from specaudit.report.summary import closing_text
from specaudit.report.text import block_text
from specaudit.text import clip, printable


class _Case(NamedTuple):
    name: str
    outcome: str | None = None  # the element inside it; a passing case has none
    subject: Finding | Problem | None = None


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    suites = _suites(audit)
    totals = _totals([case for cases in suites.values() for case in cases])
    del totals["skipped"]  # which the schema allows only on a suite
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield f"<testsuites{_attributes(name='specaudit', **totals)}>\n"
    names: Counter[str] = Counter()
    for index, (file, cases) in enumerate(suites.items(), 1):
        yield f"  <testsuite{_attributes(name=file, **_totals(cases))}>\n"
        for case in cases:
            name = printable(f"{file}: {case.name}")
            names[name] += 1
            yield _case(case, name if names[name] == 1 else f"{name} #{names[name]}", file)
        if index == len(suites):
            # Jenkins and GitLab would take `[[ATTACHMENT|path]]` here for a file to publish.
            closing = "".join(closing_text(audit, Layout())).replace("[[ATTACH", "[\\[ATTACH")
            yield f"    <system-out>{escape(closing, quote=False)}</system-out>\n"
        yield "  </testsuite>\n"
    yield "</testsuites>\n"


def _suites(audit: Audit) -> dict[str, list[_Case]]:
    suites: dict[str, list[_Case]] = defaultdict(list, {file: [] for file in audit.files})
    for error in audit.errors:
        suites[error.file].append(_Case("could not be audited", "error", error))
    for finding, fault, _ in ranked(audit.findings):
        outcome = "failure" if audit.fails(finding) else "skipped"
        suites[finding.file].append(
            _Case(f"{fault.rule} ({clip(fault.pattern)})", outcome, finding)
        )
    for cases in suites.values():
        if all(case.outcome == "skipped" for case in cases):
            cases.append(_Case("passes"))
    return suites


def _totals(cases: list[_Case]) -> dict[str, int]:
    outcomes = Counter(case.outcome for case in cases)
    return {
        "tests": len(cases),
        "failures": outcomes["failure"],
        "errors": outcomes["error"],
        "skipped": outcomes["skipped"],
    }


def _case(case: _Case, name: str, file: str) -> str:
    head = f"    <testcase{_attributes(name=name, classname=file)}"
    if case.subject is None:
        return f"{head}/>\n"
    if isinstance(case.subject, Problem):
        kind, text = "error", printable(str(case.subject))
    else:
        kind, text = case.subject.kind, "".join(block_text([case.subject], Layout()))
    start = f"<{case.outcome}{_attributes(type=kind, message=case.subject.message)}>"
    return f"{head}>{start}{escape(text, quote=False)}</{case.outcome}></testcase>\n"


def _attributes(**values: object) -> str:
    return "".join(f' {name}="{escape(printable(str(value)))}"' for name, value in values.items())
