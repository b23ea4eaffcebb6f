"""JUnit XML: a suite a file, a case a finding or error, and a passing case for a file with none."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from itertools import chain, islice
from typing import NamedTuple

from specaudit.auditor import Audit
from specaudit.redact import mask
from specaudit.report.grouping import ranked, within
from specaudit.report.layout import Layout
from specaudit.report.summary import closing_text
from specaudit.report.text import block_text
from specaudit.text import clip, counted, printable

MOST_FINDINGS = 5000
_MOST_ERRORS = 1000
# GitLab drops a file over 30 MB. With the XML around them, these bytes add up to less.
_CASES_BUDGET = 24_000_000
_LONGEST_TEXT = 100_000  # characters, each of which XML spells in at most six bytes
_SUITE_SIZE = 120  # bytes of a suite's own tags
_LAST_SUITE = "left out of this report"


class _Case(NamedTuple):
    file: str
    outcome: str | None  # the element inside it; a passing case has none
    xml: str

    def with_its_suite(self) -> str:
        """As long as the case would be in a suite of its own."""
        return self.xml + _attributes(name=self.file) + " " * _SUITE_SIZE


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    suites = _suites(audit)
    totals = _totals(chain.from_iterable(suites.values()))
    del totals["skipped"]  # which the schema allows only on a suite
    yield '<?xml version="1.0" encoding="UTF-8"?>\n'
    yield f"<testsuites{_attributes(name='specaudit', **totals)}>\n"
    for index, (file, cases) in enumerate(suites.items(), 1):
        yield f"  <testsuite{_attributes(name=file, **_totals(cases))}>\n"
        yield from (case.xml for case in cases)
        if index == len(suites):
            closing = "".join(closing_text(audit, Layout()))
            yield f"    <system-out>{_text(closing)}</system-out>\n"
        yield "  </testsuite>\n"
    yield "</testsuites>\n"


def _suites(audit: Audit) -> dict[str, list[_Case]]:
    """As many cases as fit, the worst first, and a last suite that counts the others."""
    failing = [finding.file for finding in audit.findings if audit.fails(finding)]
    not_passing = {*failing, *(error.file for error in audit.errors)}
    passing = [file for file in dict.fromkeys(audit.files) if file not in not_passing]
    left_out: Counter[str | None] = Counter({"error": len(audit.errors), "failure": len(failing)})
    left_out.update({"skipped": len(audit.findings) - len(failing), None: len(passing)})
    suites: dict[str, list[_Case]] = defaultdict(list, {file: [] for file in audit.files})
    for case in within(_CASES_BUDGET, _cases(audit, passing), _Case.with_its_suite):
        suites[case.file].append(case)
        left_out[case.outcome] -= 1
    nouns = {"error": "error", "failure": "finding", "skipped": "hazard", None: "passing file"}
    for outcome, number in (+left_out).items():
        message = f"{counted(number, f'more {nouns[outcome]}')}; --format concise lists them all"
        suites[_LAST_SUITE].append(
            _case(_LAST_SUITE, f"{nouns[outcome]}s", outcome, "rest", message, message)
        )
    return {file: cases for file, cases in suites.items() if cases}


def _cases(audit: Audit, passing: list[str]) -> Iterator[_Case]:
    seen: Counter[tuple[str, str]] = Counter()

    def unique(file: str, name: str) -> str:
        seen[file, name] += 1
        return name if seen[file, name] == 1 else f"{name} #{seen[file, name]}"

    for error in audit.errors[:_MOST_ERRORS]:
        name, text = unique(error.file, "could not be audited"), printable(str(error))
        yield _case(error.file, name, "error", "error", mask(error.message)[:1000], text[:2000])
    for finding, fingerprint, _ in islice(ranked(audit.findings), MOST_FINDINGS):
        name = unique(finding.file, f"{finding.rule} ({clip(fingerprint.pattern)})")
        outcome = "failure" if audit.fails(finding) else "skipped"
        proof = "".join(block_text([[finding]], Layout()))
        yield _case(finding.file, name, outcome, finding.kind, finding.message, proof)
    yield from (_case(file, "passes", None) for file in passing)


def _case(
    file: str, name: str, outcome: str | None, kind: str = "", message: str = "", text: str = ""
) -> _Case:
    head = f"    <testcase{_attributes(name=f'{file}: {name}', classname=file)}"
    if outcome is None:
        return _Case(file, None, f"{head}/>\n")
    inner = f"<{outcome}{_attributes(type=kind, message=message)}>{_text(text)}</{outcome}>"
    return _Case(file, outcome, f"{head}>{inner}</testcase>\n")


def _totals(cases: Iterable[_Case]) -> dict[str, int]:
    outcomes = Counter(case.outcome for case in cases)
    return {
        "tests": outcomes.total(),
        "failures": outcomes["failure"],
        "errors": outcomes["error"],
        "skipped": outcomes["skipped"],
    }


def _text(text: str) -> str:
    if len(text) > _LONGEST_TEXT:
        text = f"{text[:_LONGEST_TEXT]}\n… cut short here; --format concise has the rest"
    # Jenkins and GitLab would take `[[ATTACHMENT|path]]` for a file to publish.
    return escape(text.replace("[[ATTACH", "[\\[ATTACH"), quote=False)


def _attributes(**values: object) -> str:
    return "".join(f' {name}="{escape(printable(str(value)))}"' for name, value in values.items())
