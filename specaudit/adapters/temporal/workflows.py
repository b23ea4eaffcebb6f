"""Links runs into workflows: which run follows which, what a reset kept, and what is missing."""

import math
import shlex
from collections import defaultdict

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import Branch, Place, Transcript
from specaudit.adapters.temporal.histories import CHILD_CLOSINGS, Event, Run
from specaudit.adapters.temporal.walk import Setting, Walk

MAX_NESTING = 100  # of child workflows
_UNFINISHED = ("Failed", "TimedOut", "Terminated")


class Workflows:
    """All the runs that were given."""

    def __init__(self, transcript: Transcript, runs: list[Run]) -> None:
        self._transcript = transcript
        # The same run may have been exported twice; the later export has more of it.
        self._runs = {run.id: run for run in sorted(runs, key=lambda run: len(run.events))}
        self._chains: defaultdict[str, list[Run]] = defaultdict(list)
        for run in sorted(self._runs.values(), key=lambda run: run.began):
            self._chains[_first_run_id(run)].append(run)
        self._walks: dict[Run, Walk] = {}
        self._depth = 0

    def follow(self) -> None:
        """Walk every workflow that no other one started, and its children with it."""
        roots: defaultdict[str, list[Run]] = defaultdict(list)
        for chain in self._chains.values():
            parent = chain[0].started.parent_workflow_execution
            if parent is None or parent.run_id not in self._runs:
                roots[chain[0].workflow_id] += chain
        for runs in roots.values():
            self._root(sorted(runs, key=lambda run: run.began))
        for run in self._runs.values():
            if run not in self._walks:
                parent = run.started.parent_workflow_execution
                self._lacks(
                    run, run.events[0], "its parent's", parent.workflow_id if parent else None
                )

    def child(self, started: Event, parent: Run, setting: Setting, memory: Memory) -> Memory | None:
        """Walk the child workflow that this event started. Returns what it learned."""
        execution = started.attributes.workflow_execution
        first = self._runs.get(execution.run_id)
        if first is None:
            self._lacks(parent, started, "a child's", execution.workflow_id, execution.run_id)
            return None
        chain = self._chains[_first_run_id(first)]
        if self._depth >= MAX_NESTING:
            message = f"child workflows are nested deeper than the limit of {MAX_NESTING}"
            self._transcript.complain(Place(parent.file, started.line, None, ""), message)
        elif first not in self._walks:
            self._depth += 1
            self._walk(chain, setting, memory)
            self._depth -= 1
        learned = memory.copy()
        for run in self._kept(chain):
            if run in self._walks and run.closing not in _UNFINISHED:
                learned.absorb(self._walks[run].memory)
        return learned

    def _root(self, runs: list[Run]) -> None:
        first = runs[0]
        if (parent := first.started.parent_workflow_execution) is not None:
            if self._transcript.policy.fan_out(first.started.workflow_type.name) is not None:
                self._lacks(
                    first, first.events[0], "its parent's", parent.workflow_id, parent.run_id
                )
            self._transcript.add_blind_spot(
                "the parents of child workflows that were given without them"
            )
        unit = self._transcript.unit(f"workflow {first.workflow_id}")
        self._walk(runs, Setting(Branch.kept(unit), unit, {}), Memory())

    def _walk(self, runs: list[Run], setting: Setting, memory: Memory) -> None:
        """Walk runs of one workflow id, oldest first."""
        kept = self._kept(runs)
        previous = None
        for run in runs:
            self._check_links(run, runs)
            start, cause = self._start_of(run, previous, memory)
            walk = Walk(self._transcript, self, run, setting, start, kept.get(run, 0))
            self._walks[run] = walk
            walk.follow(cause)
            previous = run

    def _start_of(self, run: Run, previous: Run | None, first: Memory) -> tuple[Memory, str | None]:
        """What a run remembers at its first event, and why it may repeat what it does not."""
        if run.reset is not None:
            base = self._base(run)
            cause = f"a reset to event {run.reset.id - 1} of run {run.reset.attributes.base_run_id}"
            return self._walks[base].start if base in self._walks else first, cause
        before = self._runs.get(run.started.continued_execution_run_id, previous)
        if before is None or before not in self._walks:
            return first, None
        walk, initiator = self._walks[before], run.started.initiator.lower()
        if "retry" in initiator:
            return walk.start, f"a retry of the workflow, after run {before.id} failed"
        if before.closing in (*_UNFINISHED, "Canceled") and "cron" not in initiator:
            return walk.start, f"a new start of the workflow, after run {before.id} did not finish"
        return walk.memory, walk.cause

    def _kept(self, runs: list[Run]) -> dict[Run, float]:
        """The runs that the latest stems from, each with the id of its first event that is not."""
        kept: dict[Run, float] = {}
        earlier = dict(zip(runs[1:], runs, strict=False))
        run: Run | None = runs[-1]
        limit = math.inf
        while run is not None and run not in kept:
            kept[run] = limit
            if run.reset is not None:
                limit, run = min(limit, run.reset.id), self._base(run)
            else:
                run = self._runs.get(run.started.continued_execution_run_id, earlier.get(run))
                limit = math.inf
        return kept

    def _base(self, run: Run) -> Run | None:
        return self._runs.get(run.reset.attributes.base_run_id) if run.reset else None

    def _check_links(self, run: Run, runs: list[Run]) -> None:
        first, last = run.events[0], run.events[-1]
        links = [
            (first, "the previous run's", first.attributes.continued_execution_run_id),
            (last, "the next run's", last.attributes.new_execution_run_id),
        ]
        if run.reset is not None:
            links.append((run.reset, "the reset run's", run.reset.attributes.base_run_id))
        for event, whose, run_id in links:
            if run_id and run_id not in self._runs:
                self._lacks(run, event, whose, run.workflow_id, run_id)
        for event in run.events:
            child = self._runs.get(event.attributes.workflow_execution.run_id)
            if child and child.closing is None and event.kind in CHILD_CLOSINGS:
                self._lacks(run, event, "a child's", child.workflow_id, child.id)
        was_reset = run.closing == "Terminated" and "resetter" in last.attributes.identity
        if was_reset and run is runs[-1]:
            self._lacks(run, last, "a reset ended this run, and the new run's", run.workflow_id)

    def _lacks(
        self, run: Run, event: Event, whose: str, workflow_id: str | None, run_id: str = ""
    ) -> None:
        command = ["temporal", "workflow", "show", "-w", workflow_id or run.workflow_id]
        command += [*(["-r", run_id] if run_id else []), "-o", "json"]
        message = f"{whose} history is missing or incomplete; export it: {shlex.join(command)}"
        self._transcript.complain(Place(run.file, event.line, None, ""), message)


def _first_run_id(run: Run) -> str:
    return run.started.first_execution_run_id or run.started.original_execution_run_id
