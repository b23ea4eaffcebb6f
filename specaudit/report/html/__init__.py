"""One offline page: the findings, each with a picture of the branches that it involves."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from html import escape
from importlib.resources import files
from itertools import chain, islice, zip_longest
from string import Template
from typing import Any, TypeVar

from specaudit.auditor import Audit, Finding
from specaudit.report.grouping import severity
from specaudit.report.html.cards import shown
from specaudit.report.html.scenes import Stage
from specaudit.report.json import dumps
from specaudit.report.layout import Layout
from specaudit.report.summary import rederive_sentence, remarks, verdict_sentence
from specaudit.rules import RULES
from specaudit.text import counted, printable


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    """Users' text goes in only as JSON, and the script only ever makes text nodes of it."""
    style, script = _asset("page.css"), _asset("picture.js") + _asset("page.js")
    yield Template(_asset("page.html")).substitute(
        verdict=audit.verdict,
        sentence=escape(printable(verdict_sentence(audit))),
        style=style,
        style_hash=_hash(style),
        script=script,
        script_hash=_hash(script),
        content=script_json(page_content(audit)),
    )


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


MOST_FINDINGS = 1_000
MOST_BYTES = 4_000_000  # of findings and units; the rest of the page is far below a megabyte
_MOST_UNITS = 40
_MOST_NOTICES = 50  # errors, and remarks
_MOST_EFFECTS = 20
_SAMPLE = 2_000  # findings of one rule among which its kinds of fault are looked for
_COUNTS = (
    "events",
    "units",
    "branches",
    "writes",
    "reads",
    "deferrals",
    "compensations",
    "forks_without_reach",
)

Item = dict[str, Any]
Thing = TypeVar("Thing")


def script_json(value: object) -> str:
    """JSON that cannot end the script element that holds it."""
    return dumps(value).replace("<", "\\u003c")


def page_content(audit: Audit) -> Item:
    findings = _findings(audit)
    units = [] if audit.findings else list(_within_budget(_units(audit)))
    summary = audit.summary
    listed = Counter(item["rule"] for item in findings)
    errors = [str(error) for error in audit.errors[:_MOST_NOTICES]]
    if len(audit.errors) > _MOST_NOTICES:
        errors.append(f"{len(audit.errors):,} in all; --format concise lists them")
    return {
        "source": shown(audit.files[0])
        if len(audit.files) == 1
        else counted(len(audit.files), "file"),
        "findings": findings,
        "units": units,
        "leftOut": _left_out(audit, len(findings), len(units)),
        "errors": [shown(text) for text in errors],
        "remarks": [shown(str(remark)) for remark in islice(remarks(audit), _MOST_NOTICES)],
        "counts": {name.replace("_", " "): getattr(summary, name) for name in _COUNTS},
        "calls": [(shown(n), c) for n, c in Counter(summary.calls).most_common(_MOST_EFFECTS)],
        "rules": [
            {
                "name": name,
                "about": RULES[name].manual.summary,
                "found": count,
                "listed": listed[name],
            }
            for name, count in Counter(finding.rule for finding in audit.findings).most_common()
        ],
    }


def _left_out(audit: Audit, findings: int, units: int) -> str | None:
    if findings < len(audit.findings):
        return (
            f"This page has {findings:,} of {len(audit.findings):,} findings, some of every rule. "
            "`--format concise` lists them all."
        )
    if not audit.findings and units < audit.summary.units:
        return (
            f"This page draws the first {units:,} of {audit.summary.units:,} units. "
            "`specaudit graph --unit` draws any other."
        )
    return None


def _findings(audit: Audit) -> list[Item]:
    chosen = list(islice(_varied(audit.findings), MOST_FINDINGS))
    stages = {history.name: Stage(history, graph) for history, graph in audit.audited}
    scenes = [stages[finding.history].around(finding) for finding in chosen]
    anchors: Counter[str] = Counter()
    items = []
    for finding, scene in zip(chosen, scenes, strict=True):
        anchor = f"{finding.rule}-{finding.line}"
        anchors[anchor] += 1
        items.append(
            (finding, scene, anchor if anchors[anchor] == 1 else f"{anchor}.{anchors[anchor]}")
        )
    histories = {name: number for number, name in enumerate(stages)}
    drawn = _within_budget(
        _finding(finding, f"{histories[finding.history]}.{finding.cause}")
        | {"id": anchor, "scene": scene.draw()}
        for finding, scene, anchor in items
    )
    ranked = sorted(
        zip(chosen, drawn, strict=False),
        key=lambda pair: (severity(pair[0]), histories[pair[0].history], pair[0].primary.position),
    )
    return [item for _, item in ranked]


def _varied(findings: list[Finding]) -> Iterator[Finding]:
    """Worst first, and in turns, so that a fault repeated 10,000 times crowds out no other."""
    by_rule: dict[str, list[Finding]] = defaultdict(list)
    for finding in sorted(findings, key=severity):
        by_rule[finding.rule].append(finding)
    return _in_turns(map(_by_fault, by_rule.values()))


def _by_fault(findings: list[Finding]) -> Iterator[Finding]:
    faults: dict[str, list[Finding]] = defaultdict(list)
    for finding in findings[:_SAMPLE]:
        faults[finding.fingerprint].append(finding)
    return _in_turns(faults.values())


def _in_turns(groups: Iterable[Iterable[Thing]]) -> Iterator[Thing]:
    return (thing for thing in chain.from_iterable(zip_longest(*groups)) if thing is not None)


def _within_budget(items: Iterable[Item]) -> Iterator[Item]:
    size = 0
    for item in items:
        size += len(script_json(item).encode())
        if size > MOST_BYTES:
            return
        yield item


def _finding(finding: Finding, cause: str) -> Item:
    rederive = finding.rederive and rederive_sentence(
        finding.rederive, complete=finding.rederive_complete
    )
    return {
        "rule": finding.rule,
        "kind": finding.kind,
        "certain": finding.certain,
        "message": shown(finding.message, 1500),
        "fix": shown(finding.fix, 1500),
        "place": f"{shown(finding.file)}:{finding.line}",
        "unit": finding.unit and shown(finding.unit),
        "cause": cause,
        "rederive": shown(rederive, 1500) if rederive else None,
        "proof": [
            {
                "position": line.position,
                "place": f"line {line.line}"
                if line.file == finding.file
                else f"{shown(line.file)}:{line.line}",
                "primary": line is finding.primary,
                "role": shown(line.role),
                "actor": shown(line.actor),
                "type": line.action,
                "detail": shown(line.detail, 1500),
                "at": line.at and shown(line.at),
                "origin": line.origin and shown(line.origin),
            }
            for line in finding.proof
        ],
    }


def _units(audit: Audit) -> Iterator[Item]:
    """The first units, for a run with nothing to find."""
    stages = (Stage(history, graph) for history, graph in audit.audited)
    scenes = list(islice(chain.from_iterable(stage.units() for stage in stages), _MOST_UNITS))
    for number, (name, place, scene) in enumerate(scenes, 1):
        yield {
            "id": f"unit-{number}",
            "name": shown(name),
            "place": shown(place),
            "scene": scene.draw(),
        }
