"""Which branches and lines a picture shows. Each picture has a bounded size, whatever the run's."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from functools import cache, cached_property, partial
from itertools import chain, islice
from typing import Any

from specaudit.auditor import Finding, ProofLine
from specaudit.graph.dependencies import Dependency, dependencies
from specaudit.graph.model import (
    NEVER,
    Attempt,
    Branch,
    Call,
    Fork,
    Graph,
    Listing,
    Merge,
    Read,
    Result,
    Rollback,
    Step,
    Undo,
    Unit,
    Write,
    position_of,
)
from specaudit.journal.history import History
from specaudit.plan.repairs import Planner, Repair
from specaudit.redact import mask
from specaudit.report.html.cards import arrows, card, lane, page_text, short_names

_MOST_LANES = 5  # unless the proof itself needs more
_MOST_ROWS = 40  # beyond the proof, the forks and the decisions
_MOST_BESIDE_A_PROOF = 7  # so that the proof fits on a screen
_MOST_REPAIRS = 2000
_MOST_TAINTED = 4  # readers down the chain; the words beside the picture name the others
_MOST_EDGES = 200  # edges of the dependency graph that are followed to find them


class Scenes:
    """The pictures of one history.

    Ask for them all before drawing any, so that one pass over the history finds all their lines.
    """

    def __init__(self, history: History, graph: Graph) -> None:
        self.locate = history.locate
        self.graph = graph
        self.card = cache(partial(card, locate=history.locate))  # many pictures share a wide fork
        self._name = history.name
        self.drawn: set[Branch] = set()  # each picture adds its own

    def around(self, finding: Finding) -> "Scene":
        """The picture of a finding."""
        proof = self._proof(finding)
        readers: list[Dependency] = []
        found = self.graph.ask(dependencies) if finding.rederive else None
        if found and isinstance(read := proof[0], Read | Listing) and read.branch in found.network:
            readers = [each for each in found.caused_by(read, _MOST_EDGES)[0] if each.via]
        return Scene(self, proof, readers[:_MOST_TAINTED], is_finding=True)

    def units(self) -> Iterator[tuple[str, str, "Scene"]]:
        """The name, place and picture of each unit; of the trunk, where there is none."""
        seen: set[Unit] = set()
        for fork in self.graph.forks:
            if fork.unit not in seen:
                seen.add(fork.unit)
                file, line = self.locate(fork.position)
                yield fork.unit.name, f"{file}:{line}", Scene(self, [fork], [], is_finding=False)
        if self.graph.steps and not seen:
            yield "the trunk", self._name, Scene(self, self.graph.steps[:1], [], is_finding=False)

    @cached_property
    def repairs(self) -> list[Repair]:
        """What `specaudit plan` lists, in its order, up to a limit for each of its lists."""
        lists = Planner(self.graph, self.locate).repairs(_MOST_REPAIRS).values()
        return list(chain.from_iterable(lists))

    @property
    def has_more_repairs(self) -> bool:
        return len(self.repairs) >= _MOST_REPAIRS

    @cached_property
    def repairs_at(self) -> dict[Step, list[Repair]]:
        found: dict[Step, list[Repair]] = defaultdict(list)
        for repair in self.repairs:
            found[self._step(repair.subject)].append(repair)
        return found

    def repairs_for(self, finding: Finding) -> list[Repair]:
        """The plan's entries about the calls, resources and branches of a finding."""
        topics = [_subject(step) or step for step in self._proof(finding)]
        topics += [(branch.unit, branch.branch) for branch in finding.rederive]
        found = (self._repairs_about.get(topic, [])[:_MOST_ROWS] for topic in dict.fromkeys(topics))
        return [self.repairs[number] for number in sorted(chain.from_iterable(found))]

    @cached_property
    def _repairs_about(self) -> dict[object, list[int]]:
        found: dict[object, list[int]] = defaultdict(list)
        for number, repair in enumerate(self.repairs):
            step = self._step(repair.subject)
            if isinstance(step, Read | Listing):  # only a branch to re-derive points to a read
                unit = step.branch.unit
                found[unit and unit.name, unit and step.branch.name].append(number)
            else:
                found[_subject(step) or step].append(number)
        return found

    @cached_property
    def steps_of(self) -> dict[Branch | Unit, list[Step]]:
        """By branch; and by unit, the flushes and undos that its parent made for it."""
        found: dict[Branch | Unit, list[Step]] = defaultdict(list)
        drawn = self.drawn
        for step in [step for step in self.graph.steps if step.branch in drawn]:
            if not isinstance(step, Result):  # a call's card has its last outcome
                found[step.branch].append(step)
                if (call := step.call) and call.unit and call.unit is not step.branch.unit:
                    found[call.unit].append(step)
        return found

    def _step(self, line: ProofLine) -> Step:
        return self.graph.steps[bisect_left(self.graph.steps, line.position, key=position_of)]

    def _proof(self, finding: Finding) -> list[Step]:
        """The step at fault, and then the others."""
        proof = [self._step(line) for line in (finding.primary, *finding.related)]
        if isinstance(proof[0], Write) and not proof[0].branch.lost:
            # A finding points to the write that was wiped, but the rollback did the harm.
            proof.sort(key=lambda step: not isinstance(step, Rollback))
        return proof


class Scene:
    """One picture: a lane for each branch, and a row for each line. picture.js draws it.

    `proof` starts with the line at fault. For a unit with no finding, it is the unit's fork.
    """

    def __init__(
        self, scenes: Scenes, proof: list[Step], readers: list[Dependency], *, is_finding: bool
    ) -> None:
        self._scenes = scenes
        self._proof = proof
        self._tainted: dict[Step, Write | None] = {each.read: each.via for each in readers}
        self._is_finding = is_finding
        self._subjects = set(map(_subject, proof)) - {None}
        # The forks whose branches are drawn.
        tainted = [step.branch for pair in self._tainted.items() for step in pair if step]
        actors = dict.fromkeys([*(step.branch for step in proof), *tainted])
        self._forks = dict.fromkeys(
            filter(None, chain(map(_fork_behind, proof), (b.fork for b in tainted)))
        )
        lanes = actors | dict.fromkeys(fork.branch for fork in self._forks)
        for branch in self._rivals():
            if len(lanes) < _MOST_LANES + 1 - len(self._forks):
                lanes[branch] = None
        self.lanes = sorted(lanes, key=_lane_order)
        scenes.drawn.update(lanes)

    def draw(self) -> dict[str, Any]:
        essential = self._essential()
        background = self._background(essential)[
            : _MOST_BESIDE_A_PROOF if self._is_finding else None
        ]
        steps = sorted([*essential, *background[:_MOST_ROWS]], key=position_of)
        rows = {step: number for number, step in enumerate(steps)}
        columns = {branch: number for number, branch in enumerate(self.lanes)}
        several_files = len({self._scenes.locate(step.position)[0] for step in steps}) > 1
        labels = short_names([mask(branch.name) for branch in self.lanes])
        return {
            "fault": self._proof[0].position if self._is_finding else None,
            "lanes": [
                lane(branch, rows, columns) | {"label": label}
                for branch, label in zip(self.lanes, labels, strict=True)
            ],
            "rows": [
                self._scenes.card(step, with_file=several_files)
                | self._marks(step, essential)
                | {"lane": columns[step.branch]}
                for step in steps
            ],
            "arrows": list(arrows(rows, self._proof if self._is_finding else [], self._tainted)),
            "hiddenLines": self._hidden_lines(steps),
            "hiddenBranches": self._hidden_branches(),
        }

    def _marks(self, step: Step, essential: set[Step]) -> dict[str, Any]:
        """How a card stands out, and the cause and the repairs that are written on it."""
        has_notes = step in self._proof or not self._is_finding  # so that a proof fits on a screen
        cause = self._scenes.graph.causes.get(step) if has_notes else None
        repairs = self._scenes.repairs_at.get(step, ()) if has_notes else ()
        return {
            "minor": self._is_finding
            and step not in essential
            and _subject(step) not in self._subjects,
            "tainted": step in self._tainted,
            "cause": cause and cause.why and page_text(cause.why, 200),
            "owed": [page_text(repair.task, 200) for repair in repairs],
        }

    def _rivals(self) -> Iterator[Branch]:
        """The winners first, since they explain why the others lost."""
        for fork in self._forks:
            merge = fork.unit.last_merge
            winners = merge.winners[:_MOST_LANES] if merge else []
            yield from (branch for branch in winners if branch.parent is fork.branch)
        for fork in self._forks:
            others = islice(fork.unit.branches.values(), _MOST_LANES)
            yield from (
                b for b in chain(fork.branches[:_MOST_LANES], others) if b.parent is fork.branch
            )

    def _essential(self) -> set[Step]:
        """The proof, the forks and decisions, and what led to the proof's lines or came of them."""
        steps: list[Step | None] = [*self._proof]
        for branch in self.lanes:
            steps += branch.fork, branch.won, branch.own_loss, branch.rollback, branch.lost_at
        for step in self._proof:
            if isinstance(step, Attempt) and step.application is not None:
                steps += *(step.application.undos or [])[:2], step.application.undone_by
            elif isinstance(step, Undo):
                application = step.attempt.application
                steps += step.attempt, application.undone_by if application else None
        for read, write in self._tainted.items():
            steps += read, write
        lanes = set(self.lanes)
        return {step for step in steps if step is not None and step.branch in lanes}

    def _background(self, essential: set[Step]) -> list[Step]:
        """The other lines of these branches: those on the proof's subject, then the nearest."""
        steps_of, lanes = self._scenes.steps_of, set(self.lanes)
        parents = {fork.branch for fork in self._forks} - {
            step.branch for step in self._proof if not isinstance(step, Fork | Merge)
        }
        if self._forks:
            parents.add(self._scenes.graph.trunk)  # most of its lines are other units' business
        reach = _MOST_BESIDE_A_PROOF if self._is_finding else _MOST_ROWS
        owners: list[Branch | Unit] = [*(lanes - parents), *{fork.unit for fork in self._forks}]
        near = {step for owner in owners for step in self._near(steps_of.get(owner, []), reach)}
        if not self._is_finding and isinstance(fork := self._proof[0], Fork):
            near.update(self._work_around(fork))

        def nearest_first(step: Step) -> tuple[bool, int, int]:
            distance = min(abs(step.position - other.position) for other in self._proof)
            return _subject(step) not in self._subjects, distance, step.position

        return sorted((s for s in near - essential if s.branch in lanes), key=nearest_first)

    def _work_around(self, fork: Fork) -> Iterator[Step]:
        """The parent's own lines up to its next unit, and before this one if it is the first."""
        steps = self._near(self._scenes.steps_of.get(fork.branch, []), _MOST_ROWS)
        others = [s.position for s in steps if isinstance(s, Fork) and s.unit is not fork.unit]
        start = fork.position if others and others[0] < fork.position else 0
        end = next((position for position in others if position > fork.position), NEVER)
        return (step for step in steps if start <= step.position < end)

    def _near(self, steps: list[Step], reach: int) -> list[Step]:
        middle = bisect_left(steps, self._proof[0].position, key=position_of)
        return steps[max(0, middle - reach) : middle + reach]

    def _hidden_lines(self, drawn: Iterable[Step]) -> list[tuple[str, int]]:
        """For each lane that has lines which are not drawn, its name and their number."""
        rows = Counter(step.branch for step in drawn if not isinstance(step, Result))
        hidden = ((b, len(self._scenes.steps_of.get(b, ())) - rows[b]) for b in self.lanes)
        return [(page_text(branch.name, 60), number) for branch, number in hidden if number]

    def _hidden_branches(self) -> int:
        drawn = sum(branch.fork in self._forks for branch in self.lanes)
        return sum(len(fork.branches) for fork in self._forks) - drawn


def _fork_behind(step: Step) -> Fork | None:
    """The fork of the branch that a line is by, or about."""
    if isinstance(step, Fork):
        return step
    step = step.call or step
    unit = step.unit if isinstance(step, Call | Merge) else None
    if unit is None or unit is step.branch.unit or not unit.branches:
        return step.branch.fork
    winners = step.winners if isinstance(step, Merge) else []
    return (winners[0] if winners else next(reversed(unit.branches.values()))).fork


def _subject(step: Step) -> object:
    """The intent or the resource that a line is about, if any."""
    if step.call is not None:
        return step.call.intent
    return step.resource if isinstance(step, Write | Read) else None


def _lane_order(branch: Branch) -> tuple[int, int]:
    """Parents to the left of their children, and siblings as their fork lists them."""
    if branch.fork is None:
        return 0, 0
    first = branch.fork.branches[:_MOST_ROWS]
    return branch.fork.position, first.index(branch) if branch in first else len(first)
