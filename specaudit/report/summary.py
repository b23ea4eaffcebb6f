"""What every format says beside its findings: the verdict, and what it rests on."""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import groupby, islice
from operator import attrgetter
from typing import NamedTuple

from specaudit import adapters
from specaudit.auditor import Audit, Finding, Rederive, Stale
from specaudit.auditor.gate import BaselineChange
from specaudit.report import trials
from specaudit.report.layout import STYLES, Layout
from specaudit.rules import RULES
from specaudit.text import clip, counted, series, work_phrase

_MOST_EFFECTS = 8
_MOST_BRANCHES = 5
_MOST_LINKS = 8  # of a chain


class Remark(NamedTuple):
    """What a reader must know beside the findings, and the file that it comes from."""

    label: str
    text: str
    file: str

    def __str__(self) -> str:
        return f"{self.label}: {self.text}"


def by_kind(findings: Iterable[Finding]) -> str:
    """`2 harms and 1 hazard`, or nothing for no findings."""
    kinds = Counter(map(attrgetter("kind"), findings))
    return " and ".join(counted(kinds[kind], kind) for kind in ("harm", "hazard") if kinds[kind])


def verdict_sentence(audit: Audit) -> str:
    """What was found, in how much."""
    summary = audit.summary
    rules = counted(len(audit.rules), "rule")
    if len(audit.rules) < len(RULES):
        rules = f"{len(audit.rules)} of {len(RULES)} rules"
    found = by_kind(audit.findings) or ("nothing new" if audit.hidden else "nothing")
    where = f" of {summary.files:,} files" if summary.files > 1 else ""
    extent = f"{counted(summary.events, 'event')}{where}"
    if audit.trials:
        extent = counted(sum(each.outcome != "not tried" for each in audit.trials), "faulted run")
    sentence = f"{rules} found {found} in {extent}"
    if unjudged := summary.unjudged_calls:
        are_all = unjudged == sum(summary.calls.values())
        which = "no call was judged" if are_all else f"{counted(unjudged, 'call')} went unjudged"
        sentence += f"; {which}, for lack of a class"
    if audit.hidden:
        sentence += f"; {audit.hidden_count:,} hidden"
    if audit.fail_on == "harm" and not all(map(audit.fails, audit.findings)):
        sentence += "; only harm fails the gate"
    if not audit.errors:
        return sentence
    errors = counted(len(audit.errors), "error")
    if not summary.events:
        return f"{errors}; nothing was audited"
    return f"{errors}, so the audit is incomplete; {sentence}"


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
    # No adapter can give `reach`, so its absence says nothing of a framework's run.
    if summary.forks_without_reach and set(summary.sources).isdisjoint(adapters.FORMATS):
        parts.append(f"{counted(summary.forks_without_reach, 'fork')} without `reach`")
    return "; ".join(parts)


def remarks(audit: Audit) -> Iterator[Remark]:
    """What was hidden or skipped, which entries hide nothing any more, and the blind spots."""
    first = next(iter(audit.files), "")
    for label, text in trials.remarks(audit.trials):
        yield Remark(label, text, first)
    if skipped := audit.skipped:
        verb = "is" if len(skipped) == 1 else "are"
        yield Remark("skipped", f"{series(skipped)} {verb} no journal or record", skipped[0])
    for note in audit.notes:
        yield Remark("note", note, first)
    for by, file, entry, findings in audit.hidden:
        source = f"the baseline {file}" if by == "baseline" else f"[[ignore]] {entry}"
        yield Remark("hidden", f"{by_kind(findings)}, by {source}", file)
    for stale in audit.stale:
        yield Remark("expired" if stale.expired else "stale", _stale_sentence(stale), stale.file)
    for blind_spot in audit.summary.blind_spots:
        yield Remark("blind spot", blind_spot, first)


def _stale_sentence(stale: Stale) -> str:
    if stale.by == "baseline":
        return f"{stale.entry} no longer occurs; update the baseline {stale.file} to drop it"
    if stale.expired:
        return f"[[ignore]] {stale.entry} ended on {stale.expired}, and hides nothing now"
    return f"[[ignore]] {stale.entry} matches nothing; remove it from {stale.file}"


def change_remarks(change: BaselineChange) -> Iterator[Remark]:
    """What an update did to the baseline."""
    for label, entries in (("added", change.added), ("removed", change.removed)):
        yield from (Remark(label, str(entry), change.name) for entry in entries)
    holds = counted(change.size, "kind of fault", "kinds of fault")
    yield Remark("baseline", f"{change.name} holds {holds}", change.name)


def rederive_sentence(finding: Finding) -> str:
    """Who must be run again, in order, and what that costs."""
    parts = []
    for group, members in groupby(finding.rederive[:_MOST_BRANCHES], attrgetter("group")):
        if group is None:
            parts += [_work(branch) + _reason(branch) for branch in members]
        else:
            parts.append(f"{' and '.join(map(_work, members))} together, as they read each other")
    if len(finding.rederive) > _MOST_BRANCHES or not finding.rederive_complete:
        parts.append("more (`specaudit plan` lists all)")
    return ", then ".join(parts)


def chains(finding: Finding, most: int, shortest: int) -> Iterator[str]:
    """How the lost write reached the last readers, through at least `shortest` branches."""
    passed_on = {branch.after for branch in finding.rederive}
    last = [branch for index, branch in enumerate(finding.rederive) if index not in passed_on]
    long = (chain for chain in map(finding.chain, last) if len(chain) >= shortest)
    for chain in islice(long, most):
        links = [_link(branch, finding) for branch in chain]
        if len(links) > _MOST_LINKS:
            links[3:-3] = [counted(len(links) - 6, "more branch", "more branches")]
        yield " → ".join(["the lost write", *links])


def _link(branch: Rederive, finding: Finding) -> str:
    place = f"line {branch.line}" if branch.file == finding.file else f"{branch.file}:{branch.line}"
    return f"{_name(branch)} read {clip(branch.resource or finding.resource or 'it')} ({place})"


def _name(branch: Rederive) -> str:
    return "the trunk" if branch.branch is None else clip(branch.branch)


def _work(branch: Rederive) -> str:
    return f"{_name(branch)} ({work_phrase(branch.lines, branch.seconds, branch.cost)})"


def _reason(branch: Rederive) -> str:
    if branch.read_from is None or branch.resource is None:
        return ""
    return f", which read {clip(branch.read_from)}'s {clip(branch.resource)}"


def closing_text(audit: Audit, layout: Layout) -> Iterator[str]:
    """The verdict, and what it rests on."""
    yield layout.labelled(audit.verdict, verdict_sentence(audit), STYLES[audit.verdict])
    yield from grounds_text(audit, layout)


def grounds_text(audit: Audit, layout: Layout) -> Iterator[str]:
    """What was checked, and what was hidden or could not be seen."""
    if audit.summary.events:
        yield layout.labelled(
            "clean run" if audit.trials else "checked", coverage_sentence(audit), "dim"
        )
    for remark in remarks(audit):
        yield layout.labelled(remark.label, remark.text, STYLES.get(remark.label, "dim"))
