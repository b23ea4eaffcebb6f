"""Sentences that several formats share."""

from collections import Counter
from collections.abc import Iterable, Sequence

from specaudit.auditor import Audit, Finding, Rederive
from specaudit.rules import RULES
from specaudit.rules.phrases import clip

_MOST_EFFECTS = 8
_MOST_BRANCHES = 5


def counted(number: int, noun: str, plural: str | None = None) -> str:
    return f"{number:,} {noun if number == 1 else plural or noun + 's'}"


def severity(finding: Finding) -> tuple[bool, bool]:
    """Sorts certain harm first, then possible harm, then hazards."""
    return finding.kind != "harm", not finding.certain


def worst_first(findings: Iterable[Finding]) -> list[Finding]:
    return sorted(findings, key=severity)


def verdict_sentence(audit: Audit) -> str:
    """What was found, in how much."""
    summary = audit.summary
    rules = counted(len(audit.rules), "rule")
    if len(audit.rules) < len(RULES):
        rules = f"{len(audit.rules)} of {len(RULES)} rules"
    kinds = Counter(finding.kind for finding in audit.findings)
    found = " and ".join(counted(kinds[kind], kind) for kind in ("harm", "hazard") if kinds[kind])
    where = f" of {summary.files:,} files" if summary.files > 1 else ""
    sentence = f"{rules} found {found or 'nothing'} in {counted(summary.events, 'event')}{where}"
    if not audit.errors:
        return sentence
    errors = counted(len(audit.errors), "error")
    return (
        f"{errors}, so the audit is incomplete; {sentence}"
        if summary.events
        else (f"{errors}; nothing was audited")
    )


def coverage_sentence(audit: Audit) -> str:
    """What the audit had to go on."""
    summary = audit.summary
    calls = Counter(summary.calls)
    named = [f"{clip(name)} {count:,}" for name, count in calls.most_common(_MOST_EFFECTS)]
    if len(calls) > _MOST_EFFECTS:
        named.append(counted(len(calls) - _MOST_EFFECTS, "more effect"))
    parts = [
        f"{counted(summary.units, 'unit')}, {counted(summary.branches, 'branch', 'branches')}",
        f"{counted(calls.total(), 'call')} ({', '.join(named)})" if calls else "no calls",
        f"{counted(summary.writes, 'write')}, {counted(summary.reads, 'read')}"
        if summary.writes or summary.reads
        else "no reads or writes",
    ]
    if summary.forks_without_reach:
        parts.append(f"{counted(summary.forks_without_reach, 'fork')} without `reach`")
    return "; ".join(parts)


def rederive_sentence(branches: Sequence[Rederive], *, complete: bool = True) -> str:
    """Who must be run again, in order, and what that costs."""
    parts = [rederive_phrase(branch) for branch in branches[:_MOST_BRANCHES]]
    if len(branches) > _MOST_BRANCHES or not complete:
        parts.append("more (`specaudit plan` lists all)")
    return ", then ".join(parts)


def rederive_phrase(branch: Rederive) -> str:
    work = [counted(branch.lines, "line")]
    if branch.seconds is not None:
        work.append(f"{round(branch.seconds, 1):,.10g} s")
    if branch.cost is not None:
        work.append(f"cost {branch.cost:,.10g}")
    phrase = f"{'the trunk' if branch.branch is None else clip(branch.branch)} ({', '.join(work)})"
    if branch.read_from is None or branch.resource is None:
        return phrase
    return f"{phrase}, which read {clip(branch.read_from)}'s {clip(branch.resource)}"
