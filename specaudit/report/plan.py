"""A plan as a checklist or as JSON, and a unit's candidates as a table."""

import json
from collections.abc import Iterator, Sequence
from typing import Any

from specaudit.auditor import ProofLine
from specaudit.errors import Problem
from specaudit.plan.api import Candidate, Comparison, RepairPlan, WhatIf
from specaudit.plan.repairs import Repair
from specaudit.report.json import document, dumps, error_json
from specaudit.report.layout import STYLES, Layout, table
from specaudit.report.text import errors_text, whereabouts
from specaudit.text import clip, counted, printable, series, work_phrase

_HEADINGS = {
    "open": ("Open decisions", "the rest may change with them"),
    "settle": ("Settle", "ask the service, log its answer, and plan again"),
    "compensate": ("Compensate", "in this order"),
    "redo": ("Redo", "undone, though a kept branch relies on it"),
    "resend": ("Resend", "kept out by a key that was already used"),
    "flush": ("Flush", "queued by a survivor"),
    "restore": ("Restore", "shared state that is wrong now"),
    "rederive": (
        "Re-derive",
        "roll all back first; log each new run before its merge; then plan again, "
        "for the effects that they no longer ask for",
    ),
    "cannot_undo": ("Cannot be undone", "these need a person"),
    "review": ("Review", "these need a person, and stay listed after their repair"),
}


def plan_text(owed: RepairPlan, layout: Layout) -> Iterator[str]:
    errors = owed.errors
    for what_if in owed.what_ifs:
        yield layout.labelled("what if", _supposed(what_if), "bold cyan") + "\n"
    for name, repairs in owed.repairs.items():
        if repairs:
            yield layout.labelled(
                *_HEADINGS[name], STYLES["harm"] if name == "cannot_undo" else "bold"
            )
            for repair in repairs:
                yield from _checklist_item(repair, layout)
            yield "\n"
    yield from errors_text(errors, layout)
    counts = [f"{len(r):,} {name.replace('_', ' ')}" for name, r in owed.repairs.items() if r]
    if errors:
        incomplete = (
            f"{counted(len(errors), 'error')}, so this plan is incomplete: do not act on it"
        )
        yield layout.labelled("error", incomplete, STYLES["error"])
    elif counts:
        yield layout.labelled("owed", ", ".join(counts), STYLES["fail"])
    elif owed.blind_spots:
        yield layout.labelled("owed", "nothing, outside the blind spots below", STYLES["pass"])
    else:
        yield layout.labelled("owed", "nothing, and no decision is open", STYLES["pass"])
    for blind_spot in owed.blind_spots:
        yield layout.labelled("blind spot", blind_spot, "dim")


def _supposed(what_if: WhatIf) -> str:
    file, line, choice = what_if
    decided = " and ".join(
        f"{series(winners) or 'no branch'} had won {clip(unit)}" for unit, winners in choice.items()
    )
    if line is None:
        return f"{decided}, at the end of {file}; log that merge before anything below"
    return f"{decided}, just before {file}:{line}; that line and all after it are left out"


def _checklist_item(repair: Repair, layout: Layout) -> Iterator[str]:
    task = repair.task
    if (lines := repair.facts.get("lines")) is not None:
        task += f" ({work_phrase(lines, repair.facts['seconds'], repair.facts['cost'])})"
    yield f"  [ ] {layout.paint(printable(task), 'bold')}\n"
    subject = repair.subject
    yield layout.labelled(f"{subject.file}:{subject.line}", _said(subject), "blue", indent=6)
    for label, where in whereabouts(subject):
        yield layout.labelled(label, where, "blue", indent=6)
    yield layout.labelled("why", repair.why, "blue", indent=6)
    if repair.caution is not None:
        yield layout.labelled("caution", repair.caution, STYLES["hazard"], indent=6)
    for line in repair.log:
        yield f"      {layout.paint(f'log: {_one_line_json(line)}', 'dim')}\n"


def _said(line: ProofLine) -> str:
    return f"{line.actor} {line.action} {line.detail}"


def _one_line_json(value: object) -> str:
    """Safe in a terminal, and still JSON, so that it can be pasted."""
    text = dumps(value)
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else json.dumps(c)[1:-1] for c in text)


def plan_json(owed: RepairPlan) -> Iterator[str]:
    what_if = [{"file": f, "line": n, "winners": choice} for f, n, choice in owed.what_ifs]
    return document(
        **{name: map(_repair_json, repairs) for name, repairs in owed.repairs.items()},
        **({"what_if": iter(what_if)} if what_if else {}),
        blind_spots=owed.blind_spots,
        errors=map(error_json, owed.errors),
    )


def _repair_json(repair: Repair) -> dict[str, Any]:
    words = {name: getattr(repair, name) for name in ("task", "why", "caution", "log")}
    subject = repair.subject
    place = {name: getattr(subject, name) for name in ("file", "line", "at", "origin")}
    return place | dict(repair.facts) | {"detail": _said(subject)} | words


def comparison_text(
    comparisons: Sequence[Comparison], errors: Sequence[Problem], layout: Layout
) -> Iterator[str]:
    header = ["winner", "in the journal", "to undo", "cannot undo", "re-derive", "at a cost of"]
    for history, unit, candidates in comparisons:
        yield layout.labelled(history, f"what each winner of {clip(unit)} would leave owed") + "\n"
        usual = candidates[-1]
        rows = [_row(candidate, usual) for candidate in candidates]
        yield from table(header, rows, layout, right={2, 3, 4})
        yield "\n" + layout.labelled("as of", _as_of(usual), "dim")
        if any(candidate.cost is None for candidate in candidates):
            yield layout.labelled("?", "pruned early in a long run; ask with --winner", "dim")
        yield layout.labelled("next", "add --winner NAME, or --no-winner, for its checklist", "dim")
    yield from errors_text(errors, layout)


def _row(candidate: Candidate, usual: Candidate) -> list[str]:
    name = "(none)" if candidate.branch is None else clip(candidate.branch)
    fate = candidate.fate or ""
    if (candidate.file, candidate.line) != (usual.file, usual.line):
        fate += f" (as of {_as_of(candidate)})"
    if candidate.cost is None:
        return [name, fate, "?", "?", "?", ""]
    *counts, work = candidate.cost
    cost = work_phrase(work.lines, work.seconds, work.cost) if candidate.cost.rederive else ""
    return [name, fate, *(f"{count:,}" for count in counts), cost]


def _as_of(candidate: Candidate) -> str:
    if candidate.line is None:
        return "the end of the journal"
    return f"just before {candidate.file}:{candidate.line}"


def comparison_json(comparisons: Sequence[Comparison], errors: Sequence[Problem]) -> Iterator[str]:
    rows = (_candidate_json(c.unit, row) for c in comparisons for row in c.candidates)
    return document(candidates=rows, errors=map(error_json, errors))


def _candidate_json(unit: str, candidate: Candidate) -> dict[str, Any]:
    owed = candidate.cost
    return {
        "unit": unit,
        "branch": candidate.branch,
        "fate": candidate.fate,
        "file": candidate.file,
        "line": candidate.line,
        "compensate": owed and owed.compensate,
        "cannot_undo": owed and owed.cannot_undo,
        "rederive": owed and owed.rederive,
        "lines": owed and owed.work.lines,
        "seconds": owed and owed.work.seconds,
        "cost": owed and owed.work.cost,
    }
