"""Temporal: exported histories, one run a file, linked into workflows and their children.

`histories` and `payloads` parse the files, and this module links their runs. `walk` goes through
one run's events, `activities` counts each activity's attempts, and `repeats` judges those that
repeat.
"""

import math
import shlex
from collections import defaultdict
from collections.abc import Sequence

from msgspec.structs import replace

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.templates import Unreadable
from specaudit.adapters.common.transcript import Branch, Cause, Place, Start, Transcript
from specaudit.adapters.temporal.histories import CHILD_CLOSINGS, Event, Run, runs_in
from specaudit.adapters.temporal.payloads import value_in
from specaudit.adapters.temporal.repeats import Lineage, Work, judge_activities
from specaudit.adapters.temporal.walk import Walk
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.files import display_name
from specaudit.redact import digest

MAX_NESTING = 100  # of child workflows
_ENDINGS = {
    "Failed": "failed for good",
    "TimedOut": "timed out",
    "Terminated": "was terminated",
    "Canceled": "was cancelled",
}


def transcribe(files: Sequence[str], policy: Policy) -> Transcript:
    """What the workflows did."""
    transcript = Transcript("temporal", display_name(files[0]), policy)
    runs = [run for file in files for run in runs_in(file, transcript.report)]
    _Workflows(transcript, runs).follow()
    if not (transcript.acts or transcript.problems):
        message = "no worker has run these workflows yet, so there is nothing to audit"
        transcript.report(Problem(transcript.file, None, message))
    return transcript


class _Workflows:
    """All the runs that were given: which follows which, what a reset kept, and what is missing."""

    def __init__(self, transcript: Transcript, runs: list[Run]) -> None:
        self._transcript = transcript
        # The same run may have been exported twice; the later export has more of it.
        self._runs = {run.id: run for run in sorted(runs, key=lambda run: len(run.events))}
        self._chains: defaultdict[str, list[Run]] = defaultdict(list)
        for run in sorted(self._runs.values(), key=lambda run: run.began):
            self._chains[run.first_run_id].append(run)
        self._walks: dict[Run, Walk] = {}
        self._steps: dict[object, int] = {}
        self._failed_children: dict[object, Lineage] = {}  # by parent and input
        self._depth = 0

    def follow(self) -> None:
        """Walk every workflow that no other one started, and its children with it."""
        roots: defaultdict[str, list[Run]] = defaultdict(list)
        for chain in self._chains.values():
            parent = chain[0].started.parent_workflow_execution
            if parent is None or parent.run_id not in self._runs:
                roots[chain[0].workflow_id] += chain
        for runs in roots.values():
            self._walk_root(sorted(runs, key=lambda run: run.began))
        for run in self._runs.values():
            if run not in self._walks:
                parent = run.started.parent_workflow_execution
                self._report_missing(
                    run, run.events[0], "its parent's", parent.workflow_id if parent else None
                )
        if activities := [each for walk in self._walks.values() for each in walk.activities]:
            self._transcript.add_blind_spot(
                "what an activity does inside or goes on with after a timeout, "
                "and how many attempts it had before a `temporal activity reset`"
            )
            judge_activities(self._transcript, activities)

    def _child(self, started: Event, of: Work, memory: Memory) -> Memory | None:
        """Walk the child workflow that this event started. Returns what it learned."""
        execution, parent = started.attributes.workflow_execution, of.lineage
        first = self._runs.get(execution.run_id)
        if first is None:
            self._report_missing(
                parent.run, started, "a child's", execution.workflow_id, execution.run_id
            )
            return None
        chain = self._chains[first.first_run_id]
        if self._depth >= MAX_NESTING:
            message = f"child workflows are nested deeper than the limit of {MAX_NESTING}"
            self._transcript.complain(Place(parent.run.file, started.line), message)
        elif first not in self._walks:
            step = self._step_id(parent.step, of.name, of.ordinal)
            lineage = Lineage(chain[0], parent.root, parent.request, step, parent.begun_by, of)
            request = parent, _request(first)
            if failed := self._failed_children.pop(request, None):
                lineage.step, lineage.begun_by = failed.step, "a new child, after the first failed"
            self._depth += 1
            self._walk(chain, lineage, of.actor, memory)
            self._depth -= 1
            if chain[-1].closing in ("Failed", "TimedOut") and not of.actor.unit.speculative:
                self._failed_children[request] = lineage
        learned = memory.copy()
        for run in self._kept(chain):
            if run in self._walks and (run.closing == "Canceled" or not run.is_unfinished):
                learned.absorb(self._walks[run].memory)
        return learned

    def _walk_root(self, runs: list[Run]) -> None:
        first, transcript = runs[0], self._transcript
        if (parent := first.started.parent_workflow_execution) is not None:
            if transcript.policy.fan_out(first.started.workflow_type.name) is not None:
                self._report_missing(
                    first, first.events[0], "its parent's", parent.workflow_id, parent.run_id
                )
            transcript.add_blind_spot("the parents of child workflows that were given without them")
        actor = Branch.kept(transcript.unit(f"workflow {first.workflow_id}"))
        lineage = Lineage(first, first.workflow_id, _request(first), self._step_id(first.id))
        acts = len(transcript.acts)
        self._walk(runs, lineage, actor, Memory())
        if len(transcript.acts) == acts and any(map(_has_run, runs)):
            transcript.acts.append(Start(self._walks[first].place(first.events[0]), actor))

    def _step_id(self, *key: object) -> int:
        """A number for a piece of work, which is the same for each run that does it over again."""
        return self._steps.setdefault(key, len(self._steps) + 1)

    def _walk(self, runs: list[Run], first: Lineage, actor: Branch, memory: Memory) -> None:
        """Walk runs of one workflow id, oldest first."""
        kept = self._kept(runs)
        actors = self._actors(kept, actor)
        resets = {self._base(run): run.reset for run in runs if run.reset}
        previous = None
        for run in runs:
            self._check_links(run, runs)
            lineage, start = self._start_of(run, previous) or (first, memory)
            lineage = replace(lineage, run=run, errors=[])
            walk = Walk(self._transcript, self._child, lineage, start, actors.get(run, actor))
            self._walks[run] = walk
            reset = resets.get(run)
            why = f"a reset{f' to event {reset.id - 1}' if reset else ''} threw the run away"
            abandoned = Branch(_root_of(actor).unit, f"abandoned run {run.id[-12:]}", Cause(why))
            walk.follow(kept.get(run, 0), abandoned)
            previous = run

    def _start_of(self, run: Run, previous: Run | None) -> tuple[Lineage, Memory] | None:
        """What a run takes over from the one that it follows, and what it remembers."""
        before = self._runs.get(run.started.continued_execution_run_id, previous)
        if run.reset is not None:
            before = self._base(run)
        if before is None or (walk := self._walks.get(before)) is None:
            return None
        lineage = walk.lineage
        if run.reset is not None:
            begun_by = f"a reset to event {run.reset.id - 1}"
        elif "retry" in run.started.initiator.lower():
            begun_by = "a retry of the workflow"
        elif before.is_unfinished and not run.is_cron:
            begun_by = "a new start of the workflow, after one that did not finish"
        else:
            lineage = replace(lineage, step=self._step_id(lineage.step))
            if run.is_cron:
                lineage.request, lineage.begun_by = lineage.step, None
            elif run.first_run_id != before.first_run_id:
                lineage.request, lineage.begun_by = _request(run), None
            return lineage, walk.memory
        return replace(lineage, begun_by=begun_by), walk.start

    def _actors(self, kept: dict[Run, float], actor: Branch) -> dict[Run, Branch]:
        """Each run's branch. It is a lost one if the workflow failed and was not taken up again."""
        if actor.heir or actor.unit.speculative:
            return {}  # its parent's fate, or the race, already decides what must be undone
        actors: dict[Run, Branch] = {}
        later, current = None, actor
        for run in kept:  # the latest first
            is_taken_up = later and (
                later.reset or not (later.is_cron or run.closing == "Completed")
            )
            if not is_taken_up:
                current = actor
                if run.is_unfinished:
                    why = f"workflow {run.workflow_id} {_ENDINGS[run.closing or '']}"
                    cause = Cause(
                        why, "have the workflow undo each step that it took before it ends"
                    )
                    current = self._transcript.given_up(actor, f"run {run.id[-12:]}", cause)
            actors[run], later = current, run
        return actors

    def _kept(self, runs: list[Run]) -> dict[Run, float]:
        """The runs that the latest one stems from, latest first.

        Each has the id of the event from which a reset threw its work away, or else infinity.
        """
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
        """The run that was reset to make this one."""
        return self._runs.get(run.reset.attributes.base_run_id) if run.reset else None

    def _check_links(self, run: Run, runs: list[Run]) -> None:
        """Report each run that this one refers to, and that was not given whole."""
        first, last = run.events[0], run.events[-1]
        links = [
            (first, "the previous run's", first.attributes.continued_execution_run_id),
            (last, "the next run's", last.attributes.new_execution_run_id),
        ]
        if run.reset is not None:
            links.append((run.reset, "the reset run's", run.reset.attributes.base_run_id))
        for event, whose, run_id in links:
            if run_id and run_id not in self._runs:
                self._report_missing(run, event, whose, run.workflow_id, run_id)
        for event in run.events:
            child = self._runs.get(event.attributes.workflow_execution.run_id)
            if child and child.closing is None and event.kind in CHILD_CLOSINGS:
                self._report_missing(run, event, "a child's", child.workflow_id, child.id)
        was_reset = run.closing == "Terminated" and "resetter" in last.attributes.identity
        if was_reset and run is runs[-1]:
            self._report_missing(
                run, last, "a reset ended this run, and the new run's", run.workflow_id
            )

    def _report_missing(
        self, run: Run, event: Event, whose: str, workflow_id: str | None, run_id: str = ""
    ) -> None:
        command = ["temporal", "workflow", "show", "-w", workflow_id or run.workflow_id]
        command += [*(["-r", run_id] if run_id else []), "-o", "json"]
        message = f"{whose} history is missing or incomplete; export it: {shlex.join(command)}"
        self._transcript.complain(Place(run.file, event.line), message)


def _request(run: Run) -> object:
    """Starts of one type with one input are one request, unless a schedule made them."""
    started = run.started
    given = value_in(started.input)
    if "TemporalScheduledById" in str(started.search_attributes):
        return run.id
    if not given or isinstance(given, Unreadable):
        return run.workflow_id
    return started.workflow_type.name, digest(given)


def _has_run(run: Run) -> bool:
    return run.closing == "Completed" or any(e.kind == "workflowTaskCompleted" for e in run.events)


def _root_of(branch: Branch) -> Branch:
    while branch.unit.parent is not None:
        branch = branch.unit.parent
    return branch
