"""The audit of many histories, with the same result however the work is spread."""

import os
from collections.abc import Sequence

from specaudit.auditor.outcome import Audit
from specaudit.auditor.run import AuditOptions
from specaudit.auditor.workers import WORTH_A_TASK, in_processes, in_turn, on_dask, weight
from specaudit.errors import Problem, UsageError
from specaudit.files import OnProgress
from specaudit.inputs import Source


def audit_sources(
    sources: Sequence[Source],
    options: AuditOptions,
    problems: Sequence[Problem] = (),
    *,
    skipped: Sequence[str] = (),
    jobs: int | None = 1,
    scheduler: str | None = None,
    progress: OnProgress | None = None,
) -> Audit:
    """Audit each source: here, in `jobs` processes (None: as many as help), or on Dask.

    `problems` and `skipped` are those met in finding the sources.
    """
    # A graph is too large to send back, and a pipe is this process's alone.
    tied_here = options.keep_graphs or any(source.is_stream for source in sources)
    if scheduler is not None:
        if tied_here:
            raise UsageError("--scheduler cannot be used with a pipe or the html format")
        audits = on_dask(sources, options, scheduler, progress)
    elif not tied_here and (workers := _worker_count(sources, jobs)) > 1:
        audits = in_processes(sources, options, workers, progress)
    else:
        audits = in_turn(sources, options, progress)
    whole = Audit(errors=list(problems), rules=options.rules, skipped=list(skipped))
    whole.notes = [note for source in sources if (note := source.note)]
    for audit in audits:
        whole.add(audit)
    return whole


def _worker_count(sources: Sequence[Source], jobs: int | None) -> int:
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jobs = min(cores or 1, sum(map(weight, sources)) // WORTH_A_TASK)
    return min(jobs, len(sources))
