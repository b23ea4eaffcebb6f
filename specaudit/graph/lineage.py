"""Units and branches: who is meant by a name, who won and who lost."""

from collections.abc import Container, Iterable

from specaudit.errors import BadLineError, RefusedError, UnseenError, did_you_mean
from specaudit.graph.ancestry import jump_from
from specaudit.graph.declarations import Declaration
from specaudit.graph.model import NEVER, Branch, Fork, Graph, Merge, Unit, name_index, shared
from specaudit.journal import events

MAX_FORK_DEPTH = 100_000
UNNAMED_UNIT = "(before the slice)"
_HINT_LIMIT = 200  # names among which a near one is still looked for


class Lineage:
    """Records forks and merges, and resolves the names that lines use."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._units = graph.units
        # By a branch's name; None where several units have it.
        self._unit_of: dict[str, Unit | None] = name_index()

    def actor(self, unit: str | None, branch: str | None) -> Branch:
        """Who made a line with these `unit` and `branch` fields."""
        try:
            if branch is None:
                return self._graph.trunk if unit is None else self._units[unit].parent
            owner = self._unit_of[branch] if unit is None else self._units[unit]
            if owner is not None:
                return owner.branches[branch]
        except KeyError:
            raise UnseenError(self._unknown(unit, branch)) from None
        raise BadLineError(
            f"several units have a branch {branch!r}, so the line must name its unit"
        )

    def fork(self, position: int, line: events.Fork, reach: tuple[Declaration, ...] | None) -> Fork:
        unit = self._units.get(line.unit)
        parent = self._parent(line, unit)
        under_doubt = parent.in_doubt()
        if unit is None:
            scope = line.scope
            if scope is None:
                scope = parent.unit.scope if under_doubt and parent.unit else line.unit
            unit = self._units[line.unit] = Unit(line.unit, parent, scope, {})
        unit.parent = parent
        speculative = line.speculative is not False
        branches: list[Branch] = []
        fork = Fork(
            position,
            parent,
            unit,
            speculative,
            under_doubt,
            reach,
            line.checkpoint,
            branches,
            parent.fork.depth + 1 if parent.fork else 1,
            jump_from(parent),
        )
        named, unit_of = unit.branches, self._unit_of
        for name in map(shared, line.branches):
            if name in named:
                replayed = named[name]
                if replayed.won is None and replayed.own_loss is None:
                    replayed.own_loss = fork
            else:
                unit_of[name] = None if name in unit_of else unit
            branch = named[name] = Branch(name, unit, fork, parent, parent.packed)
            branch.undecided_ancestor = branch if speculative else parent.undecided_ancestor
            branches.append(branch)
        if unit.contenders is None:
            unit.contenders = branches.copy()
        else:
            unit.contenders += branches
        self._graph.forks.append(fork)
        return fork

    def merge(self, position: int, line: events.Merge) -> Merge:
        try:
            unit = self._units[line.unit]
            winners = tuple(map(unit.branches.__getitem__, line.winners))
        except KeyError as error:
            unseen = error.args[0] if line.unit in self._units else None
            raise UnseenError(self._unknown(line.unit, unseen)) from None
        merge = Merge(position, unit.parent, unit, winners)
        for branch in winners:
            if branch.won is None and branch.own_loss is None:
                branch.won = merge
        for branch in unit.contenders or ():
            if branch.won is None and branch.own_loss is None:
                branch.own_loss = merge
        unit.contenders = None
        unit.last_merge = merge
        self._graph.merges.append(merge)
        return merge

    def assume_forked(self, position: int, unit: str | None, names: Iterable[str | None]) -> None:
        """Make the unit and the branches that a line of a slice names, and that came before it."""
        known: Container[str] = self._unit_of
        if unit is not None:
            known = self._units[unit].branches if unit in self._units else ()
        missing = [name for name in names if name is not None and name not in known]
        if not missing and (unit is None or unit in self._units):
            return
        unnamed = self._units.get(UNNAMED_UNIT)
        for name in missing:
            if unnamed is not None and self._unit_of.get(name) is unnamed:
                del self._unit_of[name]  # this line says at last which unit has it
        unit = UNNAMED_UNIT if unit is None else unit
        line = events.Fork(unit=unit, branches=missing, speculative=False)
        self._graph.earlier_units.add(self.fork(position, line, None).unit)

    def _parent(self, line: events.Fork, unit: Unit | None) -> Branch:
        if line.parent is None and line.parent_unit is None:
            return self._graph.trunk if unit is None else unit.parent
        try:
            parent = self.actor(line.parent_unit, line.parent)
        except BadLineError as error:
            raise type(error)(f"parent: {error}".replace("its unit", "its parent_unit")) from None
        moved = unit is not None and parent is not unit.parent
        if unit and moved and not is_lost_now(unit.parent) and not self._may_have_moved(unit):
            owner = repr(unit.parent.name) if unit.parent.unit else "the trunk"
            raise BadLineError(
                f"the unit {unit.name!r} belongs to {owner}, which is not lost; "
                "give this fork a unit of its own"
            )
        if parent.fork and parent.fork.depth >= MAX_FORK_DEPTH:
            raise RefusedError(
                f"forks are nested deeper than the limit of {MAX_FORK_DEPTH:,} levels, "
                "so reading stopped here"
            )
        return parent

    def _may_have_moved(self, unit: Unit) -> bool:
        """Whether the parent's loss, or the parent itself, may lie before the slice."""
        return not self._graph.earlier_units.isdisjoint((unit, unit.parent.unit))

    def _unknown(self, unit: str | None, branch: str | None) -> str:
        if not self._units:
            name = f"the unit {unit!r}" if branch is None else f"a branch {branch!r}"
            return f"no earlier fork made {name}; if another file has the fork, give --together"
        if unit is not None and unit not in self._units:
            hint = did_you_mean(unit, self._units) if len(self._units) < _HINT_LIMIT else ""
            return f"no earlier fork made the unit {unit!r}{hint}"
        known = self._unit_of if unit is None else self._units[unit].branches
        hint = did_you_mean(str(branch), known) if len(known) < _HINT_LIMIT else ""
        where = "" if unit is None else f" in the unit {unit!r}"
        return f"no earlier fork made a branch {branch!r}{where}{hint}"


def is_lost_now(branch: Branch | None) -> bool:
    """As `Branch.lost`, but with no closing of the graph."""
    while branch is not None and branch.own_loss is None:
        branch = branch.parent
    return branch is not None


def settle_fates(graph: Graph) -> None:
    """Work out which branches are lost and which are survivors. A parent precedes its children."""
    for fork in graph.forks:
        parent = fork.branch
        doomed_at = parent.lost_at.position if parent.lost and parent.lost_at else NEVER
        for branch in fork.branches:
            loss, won = branch.own_loss, branch.won
            first = loss is not None and loss.position < doomed_at
            branch.first_lost_ancestor = branch if first else parent.first_lost_ancestor
            lost = branch.lost = first or parent.lost
            branch.survivor = not lost and won is not None and parent.survivor
            branch.settled_at = NEVER if won is None else max(won.position, parent.settled_at)
