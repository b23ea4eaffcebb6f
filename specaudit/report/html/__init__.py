"""One offline page: as many findings as fit, each with a picture and with what is owed."""

import base64
import hashlib
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from importlib.resources import files
from itertools import chain, islice
from string import Template
from typing import Any

from specaudit.auditor import Audit, Finding, ProofLine, Summary
from specaudit.auditor.fingerprint import digest
from specaudit.plan.repairs import Repair
from specaudit.redact import mask
from specaudit.report.grouping import gathered, in_turns, repeats, within, worst_first
from specaudit.report.html.cards import page_text
from specaudit.report.html.scenes import Scene, Scenes
from specaudit.report.json import dumps
from specaudit.report.layout import Layout
from specaudit.report.summary import (
    chains,
    coverage_sentence,
    rederive_sentence,
    remarks,
    verdict_sentence,
)
from specaudit.report.trials import grid
from specaudit.rules import FAMILIES
from specaudit.text import counted, printable, series

MOST_FINDINGS = 1_000
MOST_BYTES = 4_000_000  # of findings and units; the rest of the page is far below a megabyte
_MOST_UNITS = 40
_MOST_NOTICES = 50  # errors, remarks, and entries of the plan
_MOST_OWED = 6  # beside one finding
_SAMPLE = 2_000  # findings of one rule among which its kinds of fault are looked for

Item = dict[str, Any]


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
        content=_script_json(_content(audit)),
    )


def _asset(name: str) -> str:
    return (files(__name__) / name).read_text(encoding="utf-8")


def _hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _script_json(value: object) -> str:
    """JSON that cannot end the script element that holds it."""
    return dumps(value).replace("<", "\\u003c")


def _content(audit: Audit) -> Item:
    scenes_of = {history.name: Scenes(history, graph) for history, graph in audit.audited}
    findings, scenes = _findings(audit, scenes_of), scenes_of.values()
    units = [] if audit.findings else list(within(MOST_BYTES, _units(scenes), _script_json))
    source = audit.files[0] if len(audit.files) == 1 else counted(len(audit.files), "file")
    return {
        "source": page_text(source),
        "oneFile": len(audit.files) == 1,
        "findings": findings,
        "units": units,
        "tally": _tally(audit, findings, len(units)),
        "errors": _notices(audit.errors),
        "remarks": _notices([*_unchecked(audit.summary), *remarks(audit)]),
        "checked": page_text(coverage_sentence(audit), 1500).split("; "),
        "trials": _trials(audit),
        "families": list(_families(audit)),
        "owed": _owed([repair for each in scenes for repair in each.repairs], _MOST_NOTICES),
    }


def _notices(notices: Sequence[object]) -> list[str]:
    listed = [page_text(str(notice), 800) for notice in notices[:_MOST_NOTICES]]
    if len(notices) > _MOST_NOTICES:
        listed.append(f"{len(notices):,} in all; `--format concise` lists them")
    return listed


def _trials(audit: Audit) -> list[list[str]]:
    header, rows = grid(audit.trials)
    return [[page_text(cell, 120) for cell in row] for row in [header, *rows[:500]]] if rows else []


def _unchecked(summary: Summary) -> Iterator[str]:
    """The invariants that had nothing to go on."""
    if not summary.calls:
        yield "No calls were recorded, so no effect, key or undo was checked."
    if not (summary.reads and summary.writes):
        missing = "reads" if summary.writes else "writes" if summary.reads else "reads or writes"
        yield f"No {missing} were recorded, so a read of a lost branch's write would not show."
    if not summary.forks:
        yield "No forks were recorded, so no work counted as speculative."


def _families(audit: Audit) -> Iterator[Item]:
    found = Counter(finding.rule for finding in audit.findings)
    hidden = Counter(finding.rule for each in audit.hidden for finding in each.findings)
    ran = {*found, *(audit.rules if audit.summary.events else ())}
    for family in FAMILIES.values():
        rules = [
            {
                "name": rule.name,
                "about": rule.manual.summary,
                "ran": rule.name in ran,
                "found": found[rule.name],
                "hidden": hidden[rule.name],
            }
            for rule in family.rules
        ]
        yield {"name": family.name, "invariant": family.invariant, "rules": rules}


def _tally(audit: Audit, findings: list[Item], units: int) -> str:
    if (listed := sum(item["times"] for item in findings)) < len(audit.findings):
        return (
            f"This page has {listed:,} of {len(audit.findings):,} findings, some of every rule. "
            "`--format concise` lists them all."
        )
    if audit.findings:
        return f"{counted(listed, 'finding')} in all."
    if units < audit.summary.units:
        return (
            f"This page draws the first {units:,} of {audit.summary.units:,} units. "
            "`specaudit graph --unit` draws any other."
        )
    return f"{counted(units, 'picture')} of the run."


def _findings(audit: Audit, scenes_of: dict[str, Scenes]) -> list[Item]:
    """The repeats of one finding are one item, drawn from the first of them."""
    chosen = list(islice(_varied(repeats(worst_first(audit.findings))), MOST_FINDINGS))
    pictures = [scenes_of[same[0].history].around(same[0]) for same in chosen]
    histories = {name: number for number, name in enumerate(scenes_of)}

    def item(same: list[Finding], scene: Scene) -> Item:
        first, scenes = same[0], scenes_of[same[0].history]
        return _finding(first) | {
            "times": len(same),
            "block": f"{histories[first.history]}.{first.block}",
            "owed": _owed(scenes.repairs_for(first), _MOST_OWED, is_cut=scenes.has_more_repairs),
            "scene": scene.draw(),
        }

    drawn = within(MOST_BYTES, map(item, chosen, pictures), _script_json)
    order = [(-f.severity, histories[f.history], f.primary.position) for f, *_ in chosen]
    return [each for _, each in sorted(zip(order, drawn, strict=False), key=lambda pair: pair[0])]


def _varied(groups: list[list[Finding]]) -> Iterator[list[Finding]]:
    """In turns, so that a fault made in 10,000 places crowds out no other."""
    faults = (
        gathered(of_rule[:_SAMPLE], lambda same: same[0].fingerprint)
        for of_rule in gathered(groups, lambda same: same[0].rule)
    )
    return in_turns(map(in_turns, faults))


def _anchor(name: str, *parts: object) -> str:
    """Made of the thing alone, so that a link never moves when other files join the report."""
    return f"{name}-{digest(*(mask(str(part)) for part in parts))[:8]}"


def _finding(finding: Finding) -> Item:
    particulars = finding.file, finding.unit, finding.origin, finding.message, finding.fix
    return {
        "id": _anchor(f"{finding.rule}-{finding.line}", *particulars),
        "rule": finding.rule,
        "kind": finding.kind,
        "certain": finding.certain,
        "message": page_text(finding.message, 1500),
        "fix": page_text(finding.fix, 1500),
        "place": f"{page_text(finding.file)}:{finding.line}",
        "unit": finding.unit and page_text(finding.unit),
        "rederive": page_text(rederive_sentence(finding), 1500) if finding.rederive else None,
        "chains": [page_text(chain, 1500) for chain in chains(finding, most=20, shortest=2)],
        "replay": finding.replay and page_text(finding.replay, 4000),
        "proof": [_line(line, finding.file) for line in finding.proof],
    }


def _line(line: ProofLine, beside: str) -> Item:
    return {
        "position": line.position,
        "place": f"line {line.line}"
        if line.file == beside
        else f"{page_text(line.file)}:{line.line}",
        "role": page_text(line.role),
        "actor": page_text(line.actor),
        "type": line.action,
        "detail": page_text(line.detail, 1500),
        "at": line.at and page_text(line.at),
        "origin": line.origin and page_text(line.origin),
    }


def _owed(repairs: list[Repair], most: int, *, is_cut: bool = False) -> Item:
    """The first entries of a plan. Those that read the same are one, with each one's place."""
    places: dict[tuple[str, str, str | None], list[str]] = defaultdict(list)
    for repair in repairs[: 10 * most]:
        subject = repair.subject
        places[repair.task, repair.why, repair.caution].append(f"{subject.file}:{subject.line}")
    entries = [
        {
            "task": page_text(task) + (f" ({len(lines)} times)" if len(lines) > 1 else ""),
            "why": page_text(why),
            "caution": caution and page_text(caution),
            "place": page_text(series(dict.fromkeys(lines))),
        }
        for (task, why, caution), lines in islice(places.items(), most)
    ]
    return {"entries": entries, "more": is_cut or len(places) > most or len(repairs) > 10 * most}


def _units(histories: Iterable[Scenes]) -> Iterator[Item]:
    """The first units, for a run with nothing to find."""
    units = chain.from_iterable(scenes.units() for scenes in histories)
    for name, place, scene in list(islice(units, _MOST_UNITS)):
        yield {
            "id": _anchor("unit", name, place),
            "name": page_text(name),
            "place": page_text(place),
            "scene": scene.draw(),
        }
