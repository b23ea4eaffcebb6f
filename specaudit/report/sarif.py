"""SARIF 2.1.0, within what GitHub's code scanning accepts."""

import os
import re
from collections.abc import Iterator
from importlib import metadata
from itertools import islice
from pathlib import Path
from typing import Any
from urllib.parse import quote

from specaudit.auditor import Audit, ProofLine
from specaudit.files import is_url
from specaudit.report.grouping import LEVELS, Ranked, ranked
from specaudit.report.json import dumps
from specaudit.report.layout import Layout
from specaudit.report.manual import page, rule_markdown
from specaudit.report.source_paths import Place, Places
from specaudit.report.summary import rederive_sentence, remarks, verdict_sentence
from specaudit.rules import RULES, Rule
from specaudit.text import counted, printable

MOST_RESULTS = 5000  # all that code scanning shows
_MOST_STEPS = 100  # of a flow, likewise
_LONGEST_DESCRIPTION = 1024
_SCHEMA = "https://json.schemastore.org/sarif-2.1.0.json"

Json = dict[str, Any]


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    places = Places()
    shown = list(islice(ranked(audit.findings), MOST_RESULTS))
    left_out = len(audit.findings) - len(shown)
    rules = list(dict.fromkeys([*audit.rules, *(each.finding.rule for each in shown)]))
    driver = {
        "name": "specaudit",
        "semanticVersion": metadata.version("specaudit"),
        "rules": [_rule(RULES[name]) for name in rules],
    }
    invocation = {
        "executionSuccessful": not audit.errors,
        "toolExecutionNotifications": list(_notifications(audit, left_out, places)),
    }
    run = {
        "tool": {"driver": driver},
        "invocations": [invocation],
        "results": [_result(each, rules.index(each.finding.rule), places) for each in shown],
        "properties": {"verdict": audit.verdict, "hidden": audit.hidden_count, "leftOut": left_out},
    }
    yield dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}) + "\n"


def _rule(rule: Rule) -> Json:
    manual = rule.manual
    first_paragraph = " ".join(manual.body.split("\n\n")[0].split())
    return {
        "id": rule.name,
        "name": rule.name.title().replace("-", ""),
        "shortDescription": {"text": manual.summary},
        "fullDescription": {"text": f"{manual.summary} {first_paragraph}"[:_LONGEST_DESCRIPTION]},
        "help": {"text": "".join(page(rule, Layout())), "markdown": rule_markdown(rule)},
        "defaultConfiguration": {"level": LEVELS[rule.kind]},
        "properties": {"tags": [rule.family, rule.kind], "problem.severity": LEVELS[rule.kind]},
    }


def _result(each: Ranked, rule_index: int, places: Places) -> Json:
    finding = each.finding
    text = f"{finding.message}. Fix: {finding.fix}."
    if finding.rederive:
        text += f" Re-derive: {rederive_sentence(finding)}."
    if finding.replay:
        text += f" Replay: {finding.replay}"
    steps = [{"location": _step(line, places)} for line in finding.proof[:_MOST_STEPS]]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rule_index,
        "level": LEVELS[finding.kind],
        "message": _message(text),
        "locations": [_location(places.of(finding.primary))],
        "codeFlows": [{"threadFlows": [{"locations": steps}]}],
        # GitHub reads only the second, and would else hash a line that each recording changes.
        "partialFingerprints": {
            "specauditFault/v1": each.fingerprint.digest,
            "primaryLocationLineHash": each.identity,
        },
        "properties": {"kind": finding.kind, "certain": finding.certain},
    }


def _step(line: ProofLine, places: Places) -> Json:
    text = f"{line.actor} {line.action} {line.detail}".rstrip()
    message = _message(f"{text}: {line.role} ({line.file}:{line.line})")
    return _location(places.of(line)) | {"message": message}


def _notifications(audit: Audit, left_out: int, places: Places) -> Iterator[Json]:
    yield {"level": "note", "message": _message(f"{audit.verdict}: {verdict_sentence(audit)}")}
    if left_out:
        text = (
            f"Only the worst {MOST_RESULTS:,} results are listed; "
            f"--format json has the {counted(left_out, 'other')} too"
        )
        yield {"level": "warning", "message": _message(text)}
    for error in audit.errors[:MOST_RESULTS]:
        location = _location(places.in_file(error.file, error.line))
        yield {"level": "error", "message": _message(str(error)), "locations": [location]}
    for remark in remarks(audit):
        yield {"level": "note", "message": _message(str(remark))}


def _location(place: Place) -> Json:
    if is_url(place.path):
        # Code scanning refuses a whole upload over one address whose scheme is not `file`.
        uri = quote(place.path.partition("://")[2].lstrip("/"))
    else:
        uri = Path(place.path).as_uri() if os.path.isabs(place.path) else quote(place.path)
    return {
        "physicalLocation": {"artifactLocation": {"uri": uri}, "region": {"startLine": place.line}}
    }


def _message(text: str) -> Json:
    """In a SARIF message `{0}` is a placeholder, and `[text](target)` a link."""
    text = printable(text).replace("{", "{{").replace("}", "}}")
    return {"text": re.sub(r"[\\\[\]]", r"\\\g<0>", text) if "](" in text else text}
