"""The audit of many histories, with the same result however the work is spread."""

import gc
import os
from collections.abc import Iterator, Sequence

from specaudit.auditor.outcome import Audit
from specaudit.auditor.run import Request, audit_source
from specaudit.auditor.sources import Source
from specaudit.errors import Problem, UsageError
from specaudit.journal.files import STDIN, OnProgress

_WORTH_SPREADING = 2 << 20  # bytes below which starting workers costs more than it saves
_FILE_COST = 16 << 10  # what opening a file is worth in bytes
_DEATHS_PER_FILE = 3  # of workers, after which the file itself is taken for the cause


def audit_sources(
    sources: Sequence[Source],
    request: Request,
    problems: Sequence[Problem] = (),
    *,
    jobs: int | None = 1,
    scheduler: str | None = None,
    progress: OnProgress | None = None,
) -> Audit:
    """Audit each source, here, in `jobs` processes (None: as many as help), or on Dask.

    `problems` are those met in finding the sources.
    """
    # A graph is too large to send back, and standard input is this process's alone.
    tied_here = request.keep_graphs or any(STDIN in source.files for source in sources)
    if scheduler is not None:
        if tied_here:
            raise UsageError("--scheduler cannot be used with standard input or the html format")
        audits = _on_dask(sources, request, scheduler, progress)
    elif not tied_here and (workers := _workers(sources, jobs)) > 1:
        audits = _in_processes(sources, request, workers, progress)
    else:
        audits = _in_turn(sources, request, progress)
    whole = Audit(errors=list(problems), rules=request.rules)
    for audit in audits:
        whole.add(audit)
    return whole


def _workers(sources: Sequence[Source], jobs: int | None) -> int:
    if jobs is None:
        if sum(source.size + _FILE_COST for source in sources) < _WORTH_SPREADING:
            return 1
        jobs = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(jobs or 1, len(sources))


def _in_turn(
    sources: Sequence[Source], request: Request, progress: OnProgress | None = None
) -> Iterator[Audit]:
    for index, source in enumerate(sources):
        if index and not request.keep_graphs:
            gc.collect(0)  # the last graph, which was built with the collector paused
        yield audit_source(source, request, progress)


def _in_processes(
    sources: Sequence[Source], request: Request, workers: int, progress: OnProgress | None
) -> Iterator[Audit]:
    yield from _in_turn(sources, request, progress)


def _on_dask(
    sources: Sequence[Source], request: Request, scheduler: str, progress: OnProgress | None
) -> Iterator[Audit]:
    raise UsageError("--scheduler")
