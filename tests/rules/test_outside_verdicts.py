"""The auditor against other people's verdicts on aborted reads (Adya's G1a).

- Hermitage, by Martin Kleppmann (github.com/ept/hermitage, CC BY 4.0): database sessions, parsed
  from its transcripts into `hermitage/scenarios.jsonl`.
- Elle, by the Jepsen project (github.com/jepsen-io/elle, EPL-2.0): the histories in its unit tests,
  with Elle's verdicts, in `elle/unit-histories.jsonl`.

Neither is shipped here: `SPECAUDIT_OUTSIDE_DATA` names the folder that holds them. A transaction is
a unit with one branch; a commit is a merge and an abort is a rollback.
"""

import json
import os
from pathlib import Path

import pytest

import specaudit

_TYPES = {"begin": "fork", "commit": "merge"}


def records(name):
    folder = os.environ.get("SPECAUDIT_OUTSIDE_DATA")
    if not folder or not Path(folder).is_dir():
        pytest.skip("SPECAUDIT_OUTSIDE_DATA names no folder")
    text = Path(folder, name).read_text(encoding="utf-8")
    return [json.loads(line) for line in text.splitlines()]


def event(op, txn, **fields):
    roles = {"begin": {"branches": [txn]}, "commit": {"winners": [txn]}}
    return {"type": _TYPES.get(op, op), "unit": txn, **roles.get(op, {"branch": txn}), **fields}


def aborted_reads(journal):
    audit = specaudit.audit(journal)
    assert not audit.errors
    return [journal[f.line - 1] for f in audit.findings if f.rule == "aborted-read"]


def hermitage_journal(scenario):
    initial = scenario["initial"].items()
    journal = [{"type": "write", "resource": key, "version": value} for key, value in initial]
    for step in scenario["events"]:
        access = {"resource": step["key"], "version": step["value"]} if "key" in step else {}
        journal.append(event(step["op"], step["txn"], **access))
    return journal


def elle_accesses(txn, operation):
    verb, key, value = operation
    origin = json.dumps([txn, operation])
    if verb == "append" or isinstance(value, list):
        # Each element of a list is a resource of its own.
        elements = value if isinstance(value, list) else [value]
        touched = [(f"{key}/{element}", element) for element in elements]
    else:
        touched = [(key, "nil" if value is None else value)]
    op = "read" if verb == "r" else "write"
    return [event(op, txn, resource=name, version=seen, origin=origin) for name, seen in touched]


def elle_journal(history):
    """Elle's histories are not in causal order, so all writes go before all reads."""
    ended = {op["index"]: op for op in history if op["type"] != "invoke"}
    accesses = [
        line for txn, op in ended.items() for mop in op["value"] for line in elle_accesses(txn, mop)
    ]
    decisions = {"ok": "commit", "fail": "rollback"}  # an `info` transaction stays undecided
    return [
        {"type": "write", "resource": "a history may be empty, and a journal may not"},
        *(event("begin", txn) for txn in ended),
        *sorted(accesses, key=lambda line: line["type"] == "read"),
        *(event(decisions[op["type"]], txn) for txn, op in ended.items() if op["type"] != "info"),
    ]


def test_hermitage_verdicts():
    scenarios = records("hermitage/scenarios.jsonl")
    theirs = {s["source"]: s["expected_g1a"] for s in scenarios}
    ours = {s["source"]: len(aborted_reads(hermitage_journal(s))) for s in scenarios}
    assert any(theirs.values())
    assert ours == theirs


def test_elle_verdicts():
    tests = records("elle/unit-histories.jsonl")
    theirs = {t["id"]: {json.dumps([g["reader"], g["mop"]]) for g in t["g1a"]} for t in tests}
    ours = {
        t["id"]: {read["origin"] for read in aborted_reads(elle_journal(t["history"]))}
        for t in tests
    }
    assert any(theirs.values())
    assert ours == theirs
