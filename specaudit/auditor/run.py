"""The audit of one history."""

import atexit
import gc
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from itertools import compress, repeat
from operator import is_
from typing import NamedTuple

from specaudit.auditor.findings import Finding
from specaudit.auditor.judge import Judge
from specaudit.auditor.outcome import Audit, summarise
from specaudit.config import Policy
from specaudit.files import OnProgress, display_name
from specaudit.graph import Graph
from specaudit.inputs import Evidence, LoadedHistory, Source, problems_of
from specaudit.inputs.evidence import cut_note
from specaudit.journal.history import History
from specaudit.rules import RULES

_LARGE_GRAPH = 200_000  # objects
_FROZEN_BY_PYTHON = 1000  # 3.12 starts with a few hundred; a program's own freeze makes far more
_holds_a_large_graph = False


class AuditOptions(NamedTuple):
    """How each history is to be audited. It can be sent to another process."""

    policy: Policy
    rules: list[str]
    show_args: bool = False
    any_winner: bool = False
    keep_graphs: bool = False
    evidence: Evidence = Evidence(Policy())


def audit_source(
    source: Source, options: AuditOptions, progress: OnProgress | None = None
) -> Audit:
    with collector_paused():
        return audit_history(source.open(options.policy, progress), options, source)


def audit_history(history: History, options: AuditOptions, source: Source | None = None) -> Audit:
    files = [history.name] if source is None else list(map(display_name, source.files))
    history, graph = options.evidence.read(history, options.policy)
    judge = Judge(graph, history.name, history.locate, show_args=options.show_args)
    findings = judge.findings([RULES[name] for name in options.rules])
    if options.any_winner:
        findings = _with_near_misses(findings, graph, judge, options.rules)
    unfinished = (f.primary.position for f in findings if RULES[f.rule].clean_up)
    is_adapted = source is not None and source.has_digests
    note = None if is_adapted else cut_note(history, graph, unfinished)
    return Audit(
        findings=findings,
        notes=[note] if note else [],
        errors=problems_of(history, graph),
        summary=summarise(graph, len(files)),
        rules=options.rules,
        files=files,
        audited=[LoadedHistory(history, graph)] if options.keep_graphs else [],
    )


def _with_near_misses(
    findings: list[Finding], graph: Graph, judge: Judge, rules: list[str]
) -> list[Finding]:
    """The findings, and what another winner would have caused on other lines."""
    found = {(finding.rule, finding.primary.position) for finding in findings}
    missed = {
        (rule.name, breach.step.position): judge.finding(rule, breach)
        for rule in map(RULES.__getitem__, rules)
        for breach in rule.near_misses(graph)
        if (rule.name, breach.step.position) not in found
    }
    return sorted([*findings, *missed.values()], key=lambda finding: finding.primary.position)


@contextmanager
def collector_paused() -> Iterator[None]:
    """Keeps Python's garbage collector off while a graph is built and used.

    A graph is millions of live objects, and looking for garbage among them doubles the time.
    """
    global _holds_a_large_graph
    if not gc.isenabled():
        yield
        return
    if _holds_a_large_graph:  # the last one may be garbage, and no collection is due for it
        _holds_a_large_graph = False
        gc.collect()
    gc.disable()
    try:
        yield
    finally:
        if gc.get_count()[0] > _LARGE_GRAPH and gc.get_freeze_count() < _FROZEN_BY_PYTHON:
            # This moves the graph to the oldest generation without the passes that lead there.
            gc.freeze()
            gc.unfreeze()
            _holds_a_large_graph = True
        gc.enable()


@atexit.register
def _exit_without_freeing_a_large_graph() -> None:
    """Freeing it at exit would take longer than the audit did, so all objects are frozen.

    A frozen object is never finalised, so the program's own files are flushed first, and its
    modules are kept alive, which makes Python clear their variables one by one.
    """
    if not _holds_a_large_graph:
        return
    objects = gc.get_objects()
    kinds = list(map(type, objects))
    files = {kind for kind in set(kinds) if issubclass(kind, io.IOBase)}
    for file in compress(objects, map(files.__contains__, kinds)):
        with suppress(Exception):
            file.flush()
    kept: list[object] = [*sys.modules.values(), *compress(objects, map(is_, kinds, repeat(Graph)))]
    kept.append(kept)  # a cycle, so that the list outlives this function
    gc.freeze()
