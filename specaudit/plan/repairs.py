"""A plan as users get it: plain data, each entry with what to do, why, and how to log it."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Literal, TypedDict, get_args

from msgspec import Struct

from specaudit.auditor.findings import ProofLine, Rederive
from specaudit.auditor.judge import Judge, Locate
from specaudit.graph.dependencies import Dependency
from specaudit.graph.describe import how_lost, resource_of, undo_fault, what, who
from specaudit.graph.effects import attempts_of
from specaudit.graph.model import (
    Application,
    Attempt,
    Branch,
    Call,
    Deferral,
    Graph,
    Step,
    Undo,
    Unit,
)
from specaudit.graph.slices import Slice
from specaudit.journal.events import GUARD_SOURCE
from specaudit.plan import Restore, owed
from specaudit.plan.manual_review import ManualReview, manual_reviews, open_decisions
from specaudit.plan.repair_events import Line, RepairEvents
from specaudit.plan.unwanted import Reason
from specaudit.text import clip, series
from specaudit.trace.story import reference

# In the order to work through them.
ListName = Literal[
    "open",
    "settle",
    "compensate",
    "redo",
    "resend",
    "flush",
    "restore",
    "rederive",
    "cannot_undo",
    "review",
]
LISTS: tuple[ListName, ...] = get_args(ListName)
_SETTLE_FIRST = "not before it is settled and you have planned again: it may not have happened"


class Facts(TypedDict, total=False):
    """What a program needs in order to carry out a repair. Each list has its own fields."""

    unit: str | None
    branch: str | None
    branches: list[str]
    effect: str | None
    intent: str | None
    id: str | None
    key: str | None
    receipt: str | None
    unsettled: list[str | None]
    reason: Reason
    compensator: str
    undo_key: str | None
    send_key: str | None
    verify_first: bool
    superseded: bool
    resource: str | None
    version: str | None
    lines: int
    seconds: float | None
    cost: float | None
    group: int | None
    restored: dict[str, str | None]
    rule: str


class Repair(Struct, gc=False):
    """One entry of a plan."""

    subject: ProofLine  # the line that it is about
    facts: Facts
    task: str
    why: str
    caution: str | None = None
    log: list[Line] = []  # what to append to the journal once it is done


Repairs = dict[ListName, list[Repair]]


class Planner:
    """Writes the plan of one history."""

    def __init__(self, graph: Graph, locate: Locate, *, show_args: bool = False) -> None:
        self._graph = graph
        self._locate = locate
        self._subjects: dict[int, Step] = {}
        self._judge = Judge(graph, "", locate, show_args=show_args)
        self._plan = owed(graph)
        self._book = RepairEvents(graph, show_args=show_args)
        self._open = dict(open_decisions(graph))
        self._open_scopes = {unit.scope for unit in self._open}
        self._groups: dict[int | None, list[str]] = {}
        for branch, number in self._plan.groups.items():
            self._groups.setdefault(number, []).append(branch.name)
        self._rerun_winners: dict[Unit | None, list[Branch]] = {}
        for branch in (reader.read.branch for reader in self._plan.rederive):
            if branch.won is not None and self._plan.discarded.get(branch) is branch:
                self._rerun_winners.setdefault(branch.unit, []).append(branch)

    def repairs(self, most: int | None = None) -> Repairs:
        """Each list of the plan, or only its first entries."""
        plan = self._plan
        entries: dict[ListName, Iterator[Repair]] = {
            "open": (self._decide(*waiting) for waiting in self._open.items()),
            "settle": map(self._settle, plan.settle),
            "compensate": map(self._compensate, plan.compensate),
            "redo": map(self._redo, plan.redo),
            "resend": map(self._resend, plan.resend),
            "flush": map(self._flush, plan.flush),
            "restore": map(self._restore, plan.restore),
            "rederive": map(self._rederive, plan.rederive, self._judge.rederive(plan.rederive)),
            "cannot_undo": map(self._cannot_undo, plan.cannot_undo),
            "review": map(self._review, manual_reviews(self._graph, plan)),
        }
        lists = {
            name: list(islice((r for r in entries[name] if self._is_certain(name, r)), most))
            for name in LISTS
        }
        if GUARD_SOURCE in self._graph.sources:
            for repair in chain.from_iterable(lists.values()):
                repair.log, repair.caution = [], _LEAVE_IT_TO_THE_GUARD
        return lists

    def _is_certain(self, name: ListName, repair: Repair) -> bool:
        """Work that a slice cuts off may still repair itself, so to act on it could do harm."""
        if self._graph.live is None or name == "review":
            return True
        if name == "cannot_undo" and repair.facts["reason"] == "duplicate" and not repair.caution:
            return True
        return not self._graph.ask(Slice).cuts_off([self._subjects[repair.subject.position]])

    def _decide(self, unit: Unit, branches: list[Branch]) -> Repair:
        names = [branch.name for branch in branches]
        assert branches[0].fork is not None
        return Repair(
            self._at(branches[0].fork),
            {"unit": unit.name, "branches": names},
            f"decide {clip(unit.name)}",
            f"{series(names)} {'is' if len(names) == 1 else 'are'} undecided, "
            "and counted as kept here; --unit compares the candidates",
        )

    def _settle(self, application: Application) -> Repair:
        first = application.first
        unknown: list[Attempt] | list[Undo]
        if not application.confirmed or application not in self._plan.maybe_undone:
            unknown = [a for a in application.attempts if a.outcome == "unknown"]
            question, why = "happened", f"{who(first.branch)} sent it, and no outcome is known"
        else:
            unknown = [undo for undo in application.undos or () if undo.outcome != "failed"]
            question, undo = "still stands", self._ref(unknown[-1], first)
            why = f"a kept branch relies on it, and the undo at {undo} may have worked"
        return Repair(
            self._at(first),
            _facts(first, application) | {"unsettled": [sent.id for sent in unknown]},
            f"ask whether {what(first)} {question}",
            why,
            log=[line for sent in unknown for line in self._book.result(sent)],
        )

    def _compensate(self, application: Application) -> Repair:
        first, key = application.first, self._book.undo_key(application)
        earlier = self._book.may_be_undone(application)
        caution = None
        if earlier is not None:
            caution = (
                f"first see that it still stands: the undo at {self._ref(earlier, first)} "
                "may have worked"
            )
        elif not application.confirmed:
            caution = _SETTLE_FIRST
        elif application.keeper is None and first.intent.scope in self._open_scopes:
            caution = "wait for the open decision if an undecided branch may still ask for it"
        compensator = first.declaration.compensator or ""
        return Repair(
            self._at(first),
            self._unwanted(application)
            | {"compensator": compensator, "undo_key": key, "verify_first": earlier is not None},
            f"undo {what(first)} with {clip(compensator)}{_under(key)}",
            self._why_unwanted(application),
            caution,
            self._book.compensation(application, manual=False),
        )

    def _cannot_undo(self, application: Application) -> Repair:
        first = application.first
        return Repair(
            self._at(first),
            self._unwanted(application),
            f"put {what(first)} right by hand",
            f"{self._why_unwanted(application)}; "
            f"{clip(first.declaration.name)} {undo_fault(first.declaration.undo)}",
            None if application.confirmed else _SETTLE_FIRST,
            self._book.compensation(application, manual=True),
        )

    def _redo(self, application: Application) -> Repair:
        first, keeper, undo = (
            application.first,
            self._plan.holders[application],
            application.undone_by,
        )
        assert undo is not None
        why = f"{who(keeper.branch)} relies on it, but it was undone at {self._ref(undo, first)}"
        return self._send(keeper, self._book.new_key(keeper), "send {} again", why, application)

    def _resend(self, attempt: Attempt) -> Repair:
        why = f"{who(attempt.branch)} was kept, but its call had no effect: "
        if (undo := self._plan.fences.get(attempt)) is not None:
            why += f"a loser's undo had fenced the key off at {self._ref(undo, attempt)}"
        elif attempt.application is not None:
            first = attempt.application.first
            why += f"{what(first)} had taken the key at {self._ref(first, attempt)}"
        repair = self._send(attempt, self._book.new_key(attempt), "send {} again", why)
        # Calls may reach a service in another order than the journal's.
        repair.facts["verify_first"] = undo is None
        if undo is None and repair.caution is None:
            repair.caution = "see which of the two the service applied; if this, send the other"
        return repair

    def _flush(self, deferral: Deferral) -> Repair:
        tried = [a for a in attempts_of(deferral.intent) if a.outcome != "failed"]
        why = f"{who(deferral.branch)} was kept and had queued it, but "
        if tried and all(attempt.outcome == "unknown" for attempt in tried):
            repair = self._send(deferral, tried[-1].key, "send {}", why + "it may never have gone")
            repair.caution = repair.caution or "only if it turns out not to have happened"
            return repair
        why += "only a loser's was sent" if tried else "it was never sent"
        repair = self._send(deferral, self._book.flush_key(deferral), "send {}", why)
        if not attempts_of(deferral.intent) and repair.facts["send_key"]:
            repair.caution = repair.caution or "if the orchestrator may yet flush it, use its key"
        return repair

    def _send(
        self, call: Call, key: str | None, task: str, why: str, old: Application | None = None
    ) -> Repair:
        spoiled = call.branch in self._plan.discarded
        return Repair(
            self._at(old.first if old else call),
            _facts(old.first if old else call, old) | {"send_key": key, "superseded": spoiled},
            task.replace("{}", what(call)) + _under(key),
            why,
            f"not as it is: {who(call.branch)} is to be re-derived, and must ask for it anew"
            if spoiled
            else None,
            [] if spoiled else self._book.effect(call, key),
        )

    def _restore(self, restore: Restore) -> Repair:
        resource, held = restore.resource, restore.resource.held
        if held is not None and held.branch.lost:
            step, why = (
                held,
                f"it holds a write of {who(held.branch)}, which {how_lost(held.branch)}",
            )
        else:
            step = resource.kept_writes()[-1]
            why = f"a rollback wiped the write of {who(step.branch)}, or may have"
        if restore.version is not None:
            target = clip(restore.version)
        elif restore.write is not None:
            target = f"what was written at {self._ref(restore.write, step)}"
        else:
            target = "what it was before the run"
        return Repair(
            self._at(step),
            {"resource": resource.name, "version": restore.version},
            f"restore {clip(resource.name)} to {target}",
            why,
            log=self._book.write(restore),
        )

    def _rederive(self, reader: Dependency, entry: Rederive) -> Repair:
        read, via, branch = reader.read, reader.via, reader.read.branch
        if via is None:
            why = f"it read a lost branch's write in {clip(resource_of(read) or '')}"
        else:
            writer = who(via.branch, branch)
            why = f"it read {clip(via.resource.name)} from {writer}, which is to be rolled back"
        outermost = self._plan.discarded.get(branch)
        taken_back = self._plan.taken_back.get(branch, [])
        if outermost is None or branch.unit is None:
            task = "redo what the trunk did after this read"
        elif outermost is branch:
            task = f"roll back {who(branch)} of {clip(branch.unit.name)}, and run it again"
        else:
            within = who(outermost, branch)
            task = f"run {who(branch)} of {clip(branch.unit.name)} again, as part of {within}"
        facts = Facts(
            unit=entry.unit,
            branch=entry.branch,
            lines=entry.lines,
            seconds=entry.seconds,
            cost=entry.cost,
            group=entry.group,
        )
        group = self._groups.get(entry.group)
        return Repair(
            self._at(read),
            facts | {"restored": {each.resource.name: each.version for each in taken_back}},
            task,
            why,
            f"run {series(group)} together, since they read each other's writes" if group else None,
            log=self._rerun(branch, taken_back) if outermost is branch else [],
        )

    def _rerun(self, branch: Branch, taken_back: list[Restore]) -> list[Line]:
        lines = self._book.restart(branch, taken_back)
        winners = self._rerun_winners.get(branch.unit, [])
        # One merge for them all: an earlier one would make the others lose.
        return lines + self._book.merge(winners) if winners[-1:] == [branch] else lines

    def _review(self, review: ManualReview) -> Repair:
        step = review.breach.step
        return Repair(
            self._at(step),
            {
                "rule": review.rule.name,
                "effect": step.call.declaration.name if step.call else review.breach.effect,
                "resource": resource_of(step),
            },
            review.rule.advice or "",
            review.breach.message,
        )

    def _unwanted(self, application: Application) -> Facts:
        return _facts(application.first, application) | {"reason": self._plan.reasons[application]}

    def _why_unwanted(self, application: Application) -> str:
        branch = application.first.branch
        match self._plan.reasons[application]:
            case "lost" if branch.lost:
                return f"{who(branch)} sent it and {how_lost(branch)}, and no kept branch shares it"
            case "misflushed":
                return "it was sent from a loser's queue"
            case "cancelled":
                return "it was cancelled, but the undo did not take"
            case "duplicate":
                return "it is a duplicate, and another of the same intent stays"
        return "no kept branch shares it"

    def _at(self, step: Step) -> ProofLine:
        self._subjects[step.position] = step
        return self._judge.proof_line(step, role="")

    def _ref(self, step: Step, beside: Step) -> str:
        return reference(self._locate, step, beside)


def _facts(call: Call, application: Application | None) -> Facts:
    attempt = call if isinstance(call, Attempt) else None
    return {
        "unit": call.unit.name if call.unit else None,
        "branch": call.branch.name if call.branch.unit else None,
        "effect": call.declaration.name,
        "intent": call.label,
        "id": attempt.id if attempt else None,
        "key": attempt.key if attempt else None,
        "receipt": application.receipt if application else None,
    }


def _under(key: str | None) -> str:
    return "" if key is None else f", under the key {key}"


_LEAVE_IT_TO_THE_GUARD = (
    "a guard keeps this journal: have its recover() do this, or tell its resolve() what you did"
)
