"""Every finding's words, proof and certainty, against a file that a person can read.

After changing a message on purpose, run with UPDATE_SNAPSHOTS=1 and review the difference.
"""

import os
from pathlib import Path

import specaudit
from tests.shorthand import journal
from tests.support import CASES

SNAPSHOT = Path(__file__).parent / "wording.txt"
MAIL = "register mail idempotent;"
QUEUE = "register mail deferred; fork u A,B;"
HOLD = "register hold compensable compensator=free; register free idempotent;"
HELD = f"{HOLD} fork u A,B; B effect hold i key=k id=e"

# What the cases do not reach: each further cause, and each reason for doubt.
JOURNALS = [
    'register hold compensable; fork u A reach=["hold","hook"]; merge u A',
    'fork u A; fork v x parent=A speculative=false reach=["hook"]; merge v x; merge u A',
    "register hold compensable compensator=free; effect hold i id=e; compensate e",
    f"{MAIL} fork u A,B; B effect mail i key=k outcome=unknown; merge u A",
    f"{MAIL} fork u A; fork v x parent=A; x effect mail i key=k; fork u A; merge u A",
    f"{MAIL} fork u A; A effect mail i key=k; fork u A; merge u A",
    f"{QUEUE} B defer mail i; merge u A; effect mail i outcome=unknown",
    f"{QUEUE} A defer mail i; merge u A; effect mail i outcome=unknown",
    f"{QUEUE} A defer mail i; merge u A; effect mail i outcome=failed",
    f"{MAIL} fork u A; A effect mail args=1; merge u A",
    f"{MAIL} effect mail i key=k outcome=unknown; effect mail j key=k",
    f"{MAIL} fork u A,B; A effect mail i key=k args=1; B effect mail i key=k args=2; merge u A",
    f"{MAIL} fork u A,B; A effect mail i key=k args=1; B effect mail i key=k args=2",
    f"{MAIL} effect mail i key=k; effect mail i outcome=unknown",
    f"{MAIL} effect mail i outcome=unknown; effect mail i; effect mail i; effect mail i",
    "effect mail i key=k; effect mail i key=k",
    "register pay irreversible; effect pay i key=k receipt=1; effect pay i key=k receipt=2",
    f"{MAIL} effect mail i key=k outcome=unknown ts=0; effect mail i key=k ts=90000",
    "register tag idempotent keyless=true; effect tag i args=1; effect tag i args=2",
    "register mail idempotent key_ttl=5; effect mail i key=k receipt=1 ts=0;"
    "effect mail i key=k receipt=2 ts=6",
    f"{HELD}; A defer hold i; merge u A; B compensate e",
    f"{HELD} outcome=failed; merge u A; B compensate e",
    f"{HELD} outcome=unknown; merge u A",
    f"{HELD}; merge u A; B compensate e outcome=unknown",
    f"{HELD}; B compensate e outcome=failed",
    f"{HELD}; merge u A; B compensate e receipt=1; B compensate e receipt=2",
    f"{HELD}; merge u A; B compensate e receipt=1 outcome=unknown; B compensate e receipt=2",
    f"{HELD}; merge u A; B compensate e outcome=unknown; compensate e manual=true",
    "register pay irreversible; effect pay i id=e; compensate e; compensate e",
    f"{HELD}; A effect hold i key=k; merge u A; B compensate e outcome=unknown",
    f"{HELD}; A effect hold i key=k; rollback B; B compensate e",
    f"{HELD}; rollback B; B compensate e; A effect hold i key=k",
    f"{HELD}; register free idempotent fenced=true; B compensate e;"
    "A effect hold i key=k outcome=failed; merge u A",
    "fork u A,B; A write d/x; A write d/y; read d/; merge u B",
    "fork u A,B; A write x 1; B read x 1; rollback A",
    "fork u A; fork v A; u/A write x 1; v/A read x 1; rollback A unit=u; merge v A",
    "fork u A; A write x 1; fork u A; A read x 1; merge u A",
    "fork u A; fork v x parent=A; x write f; rollback A restored={}",
    'fork u A,B; A write x 1; rollback B restored={"x":null}',
    "fork u A,B; A write x; B write x; merge u A,B",
    "fork u A,B; A write x 1; B write x 2",
    "fork u A; A read x; write x 1; A write x 2; merge u A",
    f"{QUEUE} fork v x parent=A; merge v x; x write f; x defer mail i;"
    "B effect hook i outcome=failed",
    f"fork u {'n' * 130}end,a,b,c,d,e",
]
# Runs that pass only because of who won.
LUCKY = [
    f"{MAIL} fork u A,B; A effect mail i key=k; merge u A",
    "fork u A,B; A write x; B read x; merge u A",
    "fork u A,B; A write x; fork v p,q parent=B; p read x; merge v p; merge u A",
    "fork u A,B; A write x; fork v A parent=B; v/A read x; merge v A; merge u A",
    f"{HELD}; fork u C; C effect hold i key=k; rollback B; B compensate e; C note; merge u A",
    f"{HOLD} fork u A,B; B effect hold i key=k id=e receipt=1;"
    "B effect hold i key=k id=f receipt=2; merge u A; B compensate e; B compensate f",
    'fork u A,B,C; B write x 1; rollback C restored={"x":null}; B note; merge u A; rollback B',
    "fork u A,B; A write x 1; B write x 2; rollback B; merge u A",
    'write y; fork u A,B; B read x 0; write x 1; B write x 2; rollback B restored={"x":"1"};'
    "merge u A",
]


def described(source, **options):
    audit = specaudit.audit(source, **options)
    assert audit.errors == []
    for finding in audit.findings:
        doubt = "" if finding.certain else ", not certain"
        about = finding.effect or finding.resource
        yield f"{finding.line}: {finding.kind}[{finding.rule}]{doubt}: {finding.message}"
        yield f"   of {finding.unit}, {finding.branch}, {about}; group {finding.block}"
        for step in finding.proof:
            yield f"   {step.line} {step.actor} {step.action} {step.detail} <- {step.role}"
        yield f"   fix: {finding.fix}"


def test_wording():
    sources = {case.stem: case for case in sorted(CASES.glob("*.jsonl")) if "-ok" not in case.stem}
    sources |= {text: journal(text) for text in JOURNALS}
    told = {title: described(source) for title, source in sources.items()}
    told |= {f"any winner: {text}": described(journal(text), any_winner=True) for text in LUCKY}
    text = "".join("\n".join([f"# {title}", *lines, "", ""]) for title, lines in told.items())
    if os.environ.get("UPDATE_SNAPSHOTS"):
        SNAPSHOT.write_text(text, encoding="utf-8")
    assert text == SNAPSHOT.read_text(encoding="utf-8")
