"""The report for programs. Its fields are a contract, so each is spelled out here."""

from collections.abc import Iterator
from typing import Any

import orjson
from msgspec.structs import asdict

from specaudit.auditor import Audit, Finding, Rederive
from specaudit.errors import Problem
from specaudit.report.look import Look

VERSION = 1


def render(audit: Audit, look: Look) -> Iterator[str]:
    # A finding a line, so that a million of them never sit in memory as one text.
    yield f'{{"version":{VERSION},"verdict":"{audit.verdict}",\n"findings":['
    for index, finding in enumerate(audit.findings):
        yield f"{',' if index else ''}\n{dumps(finding_json(finding))}"
    yield f'],\n"errors":{dumps([error_json(error) for error in audit.errors])},\n'
    yield f'"summary":{dumps(asdict(audit.summary) | {"rules": audit.rules})}}}\n'


def dumps(value: object) -> str:
    """JSON that is safe in a CI log too: `##[` would start a log command anywhere on a line."""
    return orjson.dumps(value).decode().replace("##", "#\\u0023")


def finding_json(finding: Finding) -> dict[str, Any]:
    return {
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


def rederive_json(branch: Rederive) -> dict[str, Any]:
    return {
        "unit": branch.unit,
        "branch": branch.branch,
        "lines": branch.lines,
        "seconds": branch.seconds,
        "cost": branch.cost,
    }


def error_json(error: Problem) -> dict[str, Any]:
    return {"file": error.file, "line": error.line, "message": error.message}
