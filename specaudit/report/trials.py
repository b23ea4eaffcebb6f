"""What `provoke` tried: each call against each fault, and what came of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator

from specaudit.auditor import Audit
from specaudit.auditor.outcome import Trial
from specaudit.report.layout import Layout, table
from specaudit.text import counted, series

_KINDS = ("timeout", "reset", "402", "409", "503", "504", "slow", "crash", "retry", "resume")
_WORST_FIRST = ("harm", "gave up", "survived", "not tried")


def grid(trials: list[Trial]) -> tuple[list[str], list[list[str]]]:
    """A header, and a row for each call. A cell has the worst outcome of that kind of fault."""
    calls: dict[tuple[str, str | None], dict[str, list[str]]] = defaultdict(dict)
    for trial in trials:
        calls[trial.effect, trial.at].setdefault(trial.kind, []).append(trial.outcome)
    kinds = sorted({trial.kind for trial in trials}, key=_KINDS.index)
    rows = [
        [effect, at or "", *(min(cells.get(k, "-"), key=_rank) for k in kinds)]
        for (effect, at), cells in calls.items()
    ]
    return ["call", "at", *kinds], rows


def remarks(trials: list[Trial]) -> Iterator[tuple[str, str]]:
    """How the runs came out, and why any fault was left out. Each remark has a label."""
    outcomes = Counter[str](trial.outcome for trial in trials if trial.outcome != "not tried")
    if outcomes:
        words = {"harm": "did harm", "gave up": "gave up with no harm", "survived": "survived"}
        parts = [f"{outcomes[each]} {said}" for each, said in words.items() if outcomes[each]]
        yield "provoked", f"{counted(outcomes.total(), 'faulted run')}: {', '.join(parts)}"
    untried: dict[str | None, dict[str, None]] = defaultdict(dict)
    for trial in trials:
        if trial.outcome == "not tried":
            untried[trial.why][trial.kind] = None
    for why, kinds in untried.items():
        yield "not tried", f"{series(kinds, len(kinds))}, because {why}"


def trials_text(audit: Audit, layout: Layout) -> Iterator[str]:
    if audit.trials:
        yield from table(*grid(audit.trials), layout)
        yield "\n"


def _rank(outcome: str) -> int:
    return _WORST_FIRST.index(outcome) if outcome in _WORST_FIRST else len(_WORST_FIRST)
