"""The report for programs. Its fields are a contract, so each is spelled out here."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from msgspec.structs import asdict

from specaudit.auditor import Audit, Finding, Hidden, Rederive, Stale
from specaudit.errors import Problem
from specaudit.redact import mask, masked
from specaudit.report.layout import Layout

VERSION = 1


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    rest = {
        "errors": [error_json(error) for error in audit.errors],
        "hidden": [_hidden_json(hidden) for hidden in audit.hidden],
        "stale": [_stale_json(stale) for stale in audit.stale],
        "skipped": audit.skipped,
        "notes": audit.notes,
        **({"trials": [trial._asdict() for trial in audit.trials]} if audit.trials else {}),
        "summary": asdict(audit.summary) | {"rules": audit.rules, "hidden": audit.hidden_count},
    }
    findings = map(_finding_json, audit.findings)
    return document(verdict=audit.verdict, fail_on=audit.fail_on, findings=findings, **masked(rest))


def document(**fields: object) -> Iterator[str]:
    """An object with the format's version and these fields. An iterator becomes an `array`."""
    yield f'{{"version":{VERSION}'
    for name, value in fields.items():
        yield f',"{name}":' if isinstance(value, str) else f',\n"{name}":'
        yield from array(value) if isinstance(value, Iterator) else [dumps(value)]
    yield "}\n"


def array(items: Iterable[object]) -> Iterator[str]:
    """An item a line, so that a million of them never sit in memory as one text."""
    yield "["
    for index, item in enumerate(items):
        yield f"{',' if index else ''}\n{dumps(item)}"
    yield "]"


def dumps(value: object) -> str:
    """JSON that is safe in a CI log too: `##[` would start a log command anywhere on a line."""
    return orjson.dumps(value).decode().replace("##", "#\\u0023")


def _finding_json(finding: Finding) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "rule": finding.rule,
        "family": finding.family,
        "kind": finding.kind,
        "certain": finding.certain,
        "file": mask(finding.file),
        "line": finding.line,
        "unit": finding.unit and mask(finding.unit),
        "branch": finding.branch and mask(finding.branch),
        "effect": finding.effect and mask(finding.effect),
        "resource": finding.resource and mask(finding.resource),
        "at": finding.at and mask(finding.at),
        "origin": finding.origin and mask(finding.origin),
        "message": mask(finding.message),
        "fix": mask(finding.fix),
        "fingerprint": finding.fingerprint,
        "related": [
            {"file": mask(r.file), "line": r.line, "role": mask(r.role)} for r in finding.related
        ],
        "rederive": [_rederive_json(branch) for branch in finding.rederive],
        "rederive_complete": finding.rederive_complete,
    }
    if finding.fault is not None:
        fields |= {"fault": mask(finding.fault), "replay": finding.replay and mask(finding.replay)}
    return fields


def _rederive_json(branch: Rederive) -> dict[str, Any]:
    return {
        "unit": branch.unit and mask(branch.unit),
        "branch": branch.branch and mask(branch.branch),
        "lines": branch.lines,
        "seconds": branch.seconds,
        "cost": branch.cost,
        "file": mask(branch.file),
        "line": branch.line,
        "after": branch.after,
        "group": branch.group,
    }


def error_json(error: Problem) -> dict[str, Any]:
    return {"file": error.file, "line": error.line, "message": error.message}


def _hidden_json(hidden: Hidden) -> dict[str, Any]:
    harms = sum(finding.kind == "harm" for finding in hidden.findings)
    return {
        "by": hidden.by,
        "file": hidden.file,
        "entry": hidden.entry,
        "harms": harms,
        "hazards": len(hidden.findings) - harms,
    }


def _stale_json(stale: Stale) -> dict[str, Any]:
    return {"by": stale.by, "file": stale.file, "entry": stale.entry, "expired": stale.expired}
