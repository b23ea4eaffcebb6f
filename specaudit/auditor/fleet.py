"""The audit of many histories, with the same result in one process, in several, or on Dask."""

import gc
import os
import re
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from specaudit.auditor.outcome import Audit
from specaudit.auditor.run import AuditOptions, audit_source
from specaudit.errors import Problem, UsageError
from specaudit.files import OnProgress, display_name, is_url
from specaudit.inputs import Inputs, Source
from specaudit.redact import map_texts

_TASK_BYTES = 1 << 20  # less is audited sooner than it is handed to another process
_OPENING_BYTES = 16 << 10  # opening a file takes as long as reading this much

# Gives the audits of each batch of sources in turn, and stops early if a worker dies.
Workers = Callable[[list[list[Source]]], Iterator[list[Audit]]]


def audit_inputs(
    inputs: Inputs,
    options: AuditOptions,
    *,
    jobs: int | None = 1,
    scheduler: str | None = None,
    waiting: Callable[[str], None] = lambda _: None,
) -> Audit:
    """Audit each history: here, in `jobs` processes (None: as many as help), or on Dask.

    `waiting` is told what holds the audit up.
    """
    sources, options = inputs.sources, options._replace(evidence=inputs.evidence)
    # A graph is too large to send back, a ledger is joined with all the histories, and a pipe is
    # this process's alone.
    needs_this_process = (
        options.keep_graphs or options.evidence.files or any(source.is_stream for source in sources)
    )
    if scheduler is not None:
        if needs_this_process:
            raise UsageError("--scheduler cannot be used with a pipe, a ledger or the html format")
        audits = _on_dask(inputs, options, scheduler, waiting)
    elif not needs_this_process and (count := _process_count(sources, jobs)) > 1:
        audits = _spread(inputs, partial(_in_processes, options, count), count)
    else:
        audits = _in_this_process(sources, options, inputs.progress)
    whole = Audit(errors=list(inputs.errors), rules=options.rules, skipped=list(inputs.skipped))
    whole.notes = [note for source in sources if (note := source.note)]
    for audit in audits:
        whole.add(audit)
    return whole


def _process_count(sources: Sequence[Source], jobs: int | None) -> int:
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


def _spread(inputs: Inputs, workers: Workers, count: int) -> Iterator[Audit]:
    """Each source's audit, in order. A worker's death costs no verdict but that of its cause."""
    pending = _batches(inputs.sources, count)
    while pending:
        finished = 0
        for audits in workers(pending):
            yield from audits
            if inputs.progress:
                inputs.progress(sum(source.size for source in pending[finished]))
            finished += 1
        # Any running batch may have been the cause, so this one's sources are tried one by one.
        for source in pending[finished] if finished < len(pending) else ():
            alone = list(workers([[source]]))
            message = "each worker that took this file died, so it has no verdict (out of memory?)"
            died = Problem(display_name(source.files[0]), None, message)
            yield from alone[0] if alone else [Audit(errors=[died])]
        pending = pending[finished + 1 :]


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


def _in_processes(
    options: AuditOptions, count: int, batches: list[list[Source]]
) -> Iterator[list[Audit]]:
    from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor

    # On Ctrl-C a worker ends with no traceback, and only the parent reports it.
    quiet = (signal.SIGINT, signal.SIG_DFL)
    pool = ProcessPoolExecutor(min(count, len(batches)), initializer=signal.signal, initargs=quiet)
    try:
        with suppress(BrokenProcessPool):
            yield from pool.map(partial(_audit_batch, options), batches)
    finally:
        pool.shutdown(cancel_futures=True)


def _audit_batch(options: AuditOptions, sources: Sequence[Source]) -> list[Audit]:
    gc.collect(0)
    return list(_in_this_process(sources, options))


def _on_dask(
    inputs: Inputs, options: AuditOptions, scheduler: str, waiting: Callable[[str], None]
) -> Iterator[Audit]:
    try:
        from distributed import Client, KilledWorker
    except ImportError:
        raise UsageError("--scheduler needs specaudit's 'dask' extra") from None
    try:
        client = Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise UsageError(f"cannot reach the Dask scheduler: {error}") from None

    def workers(batches: list[list[Source]]) -> Iterator[list[Audit]]:
        # Dask runs a dead worker's tasks again. After a few deaths it gives up on the one that
        # kills, but also on those that waited beside it.
        futures = client.map(partial(_audit_elsewhere, options, os.getcwd()), batches, pure=False)
        with suppress(KilledWorker):
            for future in futures:
                yield future.result()
                future.release()
        client.cancel(futures)

    with client:
        if not (threads := sum(client.nthreads().values())):
            waiting(f"the Dask scheduler at {scheduler} has no workers; waiting for one to join")
        yield from _spread(inputs, workers, threads or 1)


def _audit_elsewhere(options: AuditOptions, folder: str, sources: list[Source]) -> list[Audit]:
    return [_audit_from(folder, source, options) for source in sources]


def _audit_from(folder: str, source: Source, options: AuditOptions) -> Audit:
    """A worker has its own working folder, yet a report must name files as the user did."""
    paths = [file if is_url(file) else os.path.join(folder, file) for file in source.files]
    audit = audit_source(source._replace(files=paths), options)
    names = dict(zip(audit.files, map(display_name, source.files), strict=True))
    any_path = re.compile("|".join(map(re.escape, names)))
    return map_texts(audit, partial(any_path.sub, lambda path: names[path[0]]))
