"""The audit of many histories, with the same result in one process, in several, or on Dask."""

import gc
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, TypeVar, cast

from msgspec.structs import replace

from specaudit.auditor.findings import ProofLine, Rederive
from specaudit.auditor.outcome import Audit
from specaudit.auditor.run import AuditOptions, audit_source
from specaudit.errors import Problem, UsageError
from specaudit.files import OnProgress, display_name, is_url
from specaudit.inputs import Source

_TASK_BYTES = 1 << 20  # less is audited sooner than it is handed to another process
_OPENING_BYTES = 16 << 10  # opening a file takes as long as reading this much

Located = TypeVar("Located", ProofLine, Rederive, Problem)


def audit_sources(
    sources: Sequence[Source],
    options: AuditOptions,
    problems: Sequence[Problem] = (),
    *,
    skipped: Sequence[str] = (),
    jobs: int | None = 1,
    scheduler: str | None = None,
    progress: OnProgress | None = None,
    waiting: Callable[[str], None] = lambda _: None,
) -> Audit:
    """Audit each source: here, in `jobs` processes (None: as many as help), or on Dask.

    `problems` and `skipped` are those met in finding the sources. `waiting` is told what holds
    the audit up.
    """
    options.evidence.histories = len(sources)
    # A graph is too large to send back, a ledger is joined with all the histories, and a pipe is
    # this process's alone.
    needs_this_process = (
        options.keep_graphs or options.evidence.files or any(source.is_stream for source in sources)
    )
    if scheduler is not None:
        if needs_this_process:
            raise UsageError("--scheduler cannot be used with a pipe, a ledger or the html format")
        audits = _on_dask(sources, options, scheduler, progress, waiting)
    elif not needs_this_process and (workers := _worker_count(sources, jobs)) > 1:
        audits = _in_processes(sources, options, workers, progress)
    else:
        audits = _in_this_process(sources, options, progress)
    whole = Audit(errors=list(problems), rules=options.rules, skipped=list(skipped))
    whole.notes = [note for source in sources if (note := source.note)]
    for audit in audits:
        whole.add(audit)
    return whole


def _worker_count(sources: Sequence[Source], jobs: int | None) -> int:
    if jobs is None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        jobs = min(cores or 1, sum(map(_weight, sources)) // _TASK_BYTES)
    return min(jobs, len(sources))


def _weight(source: Source) -> int:
    """Roughly how much work a source is, in bytes. A URL is slow enough to be a task."""
    return _TASK_BYTES if is_url(source.files[0]) else source.size + _OPENING_BYTES


def _in_this_process(
    sources: Sequence[Source], options: AuditOptions, progress: OnProgress | None = None
) -> Iterator[Audit]:
    for index, source in enumerate(sources):
        if index and not options.keep_graphs:
            gc.collect(0)  # the last graph, which was built with the collector paused
        yield audit_source(source, options, progress)


def _in_processes(
    sources: Sequence[Source], options: AuditOptions, workers: int, progress: OnProgress | None
) -> Iterator[Audit]:
    pending = _batches(sources, workers)
    while pending:
        finished = 0
        for audits in _until_a_worker_dies(pending, options, workers):
            yield from audits
            if progress:
                progress(sum(source.size for source in pending[finished]))
            finished += 1
        # Any running batch may have killed the pool, so this one's sources are tried one by one.
        for source in pending[finished] if finished < len(pending) else ():
            alone = list(_until_a_worker_dies([[source]], options, 1))
            yield alone[0][0] if alone else _worker_died(source)
        pending = pending[finished + 1 :]


def _on_dask(
    sources: Sequence[Source],
    options: AuditOptions,
    scheduler: str,
    progress: OnProgress | None,
    waiting: Callable[[str], None],
) -> Iterator[Audit]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise UsageError("--scheduler needs specaudit's 'dask' extra") from None
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach the Dask scheduler: {error}") from None
    with client:
        if not client.nthreads():
            waiting(f"the Dask scheduler at {scheduler} has no workers; waiting for one to join")
        task = partial(_audit_on_worker, options=options, folder=os.getcwd())

        def collect(future: Any) -> Audit | None:
            try:
                return cast(Audit, future.result())
            except KilledWorker:
                return None
            finally:
                future.release()

        # Dask runs a dead worker's tasks again. After a few deaths it gives up on the one that
        # kills, but also on those that waited beside it, so each gets one more try alone.
        audits = []
        for source, future in zip(sources, client.map(task, sources, pure=False), strict=True):
            audits.append(collect(future))
            if progress:
                progress(source.size)
        for source, audit in zip(sources, audits, strict=True):
            if audit is None:
                audit = collect(client.submit(task, source, pure=False))
            yield _worker_died(source) if audit is None else audit


def _batches(sources: Sequence[Source], workers: int) -> list[list[Source]]:
    """The sources in order, cut into tasks of about equal work."""
    weights = list(map(_weight, sources))
    full = min(_TASK_BYTES, sum(weights) // workers)
    batches: list[list[Source]] = []
    load = full
    for source, more in zip(sources, weights, strict=True):
        if load >= full:
            batches.append([])
            load = 0
        batches[-1].append(source)
        load += more
    return batches


def _until_a_worker_dies(
    batches: list[list[Source]], options: AuditOptions, workers: int
) -> Iterator[list[Audit]]:
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # On Ctrl-C a worker ends with no traceback, and only the parent reports it.
    quiet = (signal.SIGINT, signal.SIG_DFL)
    pool = ProcessPoolExecutor(workers, initializer=signal.signal, initargs=quiet)
    try:
        yield from pool.map(partial(_audit_batch, options=options), batches)
    except BrokenProcessPool:
        return
    finally:
        pool.shutdown(cancel_futures=True)


def _audit_batch(sources: Sequence[Source], options: AuditOptions) -> list[Audit]:
    gc.collect(0)
    return list(_in_this_process(sources, options))


def _audit_on_worker(source: Source, options: AuditOptions, folder: str) -> Audit:
    """A worker has its own working folder, yet findings must name files as the user did."""
    paths = [file if is_url(file) else os.path.join(folder, file) for file in source.files]
    audit = audit_source(source._replace(files=paths), options)
    names = dict(zip(audit.files, map(display_name, source.files), strict=True))

    def renamed(line: Located) -> Located:
        return replace(line, file=names.get(line.file, line.file))

    audit.files = list(names.values())
    audit.errors = list(map(renamed, audit.errors))
    audit.findings = [
        replace(
            finding,
            history=audit.files[0],
            primary=renamed(finding.primary),
            related=tuple(map(renamed, finding.related)),
            rederive=tuple(map(renamed, finding.rederive)),
        )
        for finding in audit.findings
    ]
    return audit


def _worker_died(source: Source) -> Audit:
    message = "each worker that took this file died, so it has no verdict (out of memory?)"
    return Audit(errors=[Problem(display_name(source.files[0]), None, message)])
