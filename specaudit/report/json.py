"""The report for programs. Its fields are a contract, so each is spelled out here."""

from collections.abc import Iterable, Iterator
from typing import Any

import orjson
from msgspec.structs import asdict

from specaudit.auditor import Audit, Finding, Hidden, Rederive, Stale
from specaudit.errors import Problem
from specaudit.report.layout import Layout

VERSION = 1


def render(audit: Audit, layout: Layout) -> Iterator[str]:
    yield f'{{"version":{VERSION},"verdict":"{audit.verdict}","fail_on":"{audit.fail_on}",\n'
    yield '"findings":'
    yield from array(map(finding_json, audit.findings))
    yield f',\n"errors":{dumps([error_json(error) for error in audit.errors])},\n'
    yield f'"hidden":{dumps([hidden_json(hidden) for hidden in audit.hidden])},\n'
    yield f'"stale":{dumps([stale_json(stale) for stale in audit.stale])},\n'
    yield f'"skipped":{dumps(audit.skipped)},\n"notes":{dumps(audit.notes)},\n'
    if audit.trials:
        yield f'"trials":{dumps([trial._asdict() for trial in audit.trials])},\n'
    summary = asdict(audit.summary) | {"rules": audit.rules, "hidden": audit.hidden_count}
    yield f'"summary":{dumps(summary)}}}\n'


def array(items: Iterable[object]) -> Iterator[str]:
    """An item a line, so that a million of them never sit in memory as one text."""
    yield "["
    for index, item in enumerate(items):
        yield f"{',' if index else ''}\n{dumps(item)}"
    yield "]"


def dumps(value: object) -> str:
    """JSON that is safe in a CI log too: `##[` would start a log command anywhere on a line."""
    return orjson.dumps(value).decode().replace("##", "#\\u0023")


def finding_json(finding: Finding) -> dict[str, Any]:
    fields: dict[str, Any] = {
        "rule": finding.rule,
        "family": finding.family,
        "kind": finding.kind,
        "certain": finding.certain,
        "file": finding.file,
        "line": finding.line,
        "unit": finding.unit,
        "branch": finding.branch,
        "effect": finding.effect,
        "resource": finding.resource,
        "at": finding.at,
        "origin": finding.origin,
        "message": finding.message,
        "fix": finding.fix,
        "fingerprint": finding.fingerprint,
        "related": [{"file": r.file, "line": r.line, "role": r.role} for r in finding.related],
        "rederive": [rederive_json(branch) for branch in finding.rederive],
        "rederive_complete": finding.rederive_complete,
    }
    if finding.fault is not None:
        fields |= {"fault": finding.fault, "replay": finding.replay}
    return fields


def rederive_json(branch: Rederive) -> dict[str, Any]:
    return {
        "unit": branch.unit,
        "branch": branch.branch,
        "lines": branch.lines,
        "seconds": branch.seconds,
        "cost": branch.cost,
        "file": branch.file,
        "line": branch.line,
        "after": branch.after,
        "group": branch.group,
    }


def error_json(error: Problem) -> dict[str, Any]:
    return {"file": error.file, "line": error.line, "message": error.message}


def hidden_json(hidden: Hidden) -> dict[str, Any]:
    harms = sum(finding.kind == "harm" for finding in hidden.findings)
    return {
        "by": hidden.by,
        "file": hidden.file,
        "entry": hidden.entry,
        "harms": harms,
        "hazards": len(hidden.findings) - harms,
    }


def stale_json(stale: Stale) -> dict[str, Any]:
    return {"by": stale.by, "file": stale.file, "entry": stale.entry, "expired": stale.expired}
