"""A rollback must not take away what a kept branch has read or written."""

from collections.abc import Iterator
from itertools import chain

from specaudit.graph.ancestry import descends, sides_of
from specaudit.graph.dependencies import dependencies
from specaudit.graph.describe import how_lost, loss_of, who
from specaudit.graph.listings import listing_sources, while_unsettled
from specaudit.graph.model import (
    Branch,
    Graph,
    Listing,
    Read,
    Resource,
    Rollback,
    Step,
    Write,
    differ,
    position_of,
    same,
)
from specaudit.graph.state import (
    AbortedRead,
    Judging,
    RightfulState,
    aborted_reads,
    is_stale,
    leaked_writes,
    lost_writes,
)
from specaudit.journal.events import elapsed
from specaudit.rules.choices import Choices
from specaudit.rules.rule import Breach, Family, near_miss
from specaudit.text import clip

family = Family(
    "divergence", "a rollback must not take away what a kept branch has read or written"
)

# The findings share one budget of edges to follow for their `rederive`. The plan has no such bound.
_EDGE_BUDGET = 100_000
_MOST_EFFORT = 2000
_MOST_LISTS = 20_000  # findings past which each lists its own reader alone


@family.rule("harm")
def aborted_read(graph: Graph) -> Iterator[Breach]:
    """A kept branch read what a lost branch wrote.

    The rollback took the value back, but not what the reader made of it. Each read is followed to
    its source, so a snapshot read of the old version passes, and a stale read after the rollback
    does not. It is not reported if the writer had won by then and was rewound only later, or wrote
    the version that belongs there anyway, or if the reader forked the unit and read the drafts of
    several candidates in order to choose. The finding lists who must be run again, writers before
    their readers: the reader, and each kept branch that read something which those rollbacks take
    away.

    Roll the reader back and fork it again. To prevent it, keep a branch's writes private until it
    wins.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"A","resource":"config","version":"v2"}
        {"type":"read","branch":"B","resource":"config","version":"v2"}
        {"type":"rollback","branch":"A"}
        {"type":"merge","unit":"u1","winners":["B"]}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"A","resource":"config","version":"v2"}
        {"type":"read","branch":"B","resource":"config","version":"v2"}
        {"type":"rollback","branch":"A"}
        {"type":"rollback","branch":"B"}
        {"type":"fork","unit":"u1","branches":["B"]}
        {"type":"read","branch":"B","resource":"config","version":"v1"}
        {"type":"merge","unit":"u1","winners":["B"]}
    """
    found, spoiled = graph.ask(aborted_reads), graph.ask(dependencies)
    if spoiled is None:
        return
    effort = min(_EDGE_BUDGET // len(found), _MOST_EFFORT) if len(found) <= _MOST_LISTS else 0
    for aborted in found:
        breach = _aborted_read(aborted)
        breach.rederive, breach.rederive_complete = spoiled.caused_by(aborted.read, effort)
        yield breach


@aborted_read.any_winner
def _aborted_reads_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    by_name = (
        (read, (source,))
        for read in graph.foreign_reads
        if (source := read.source) is not None
        and (source.branch.lost or source.branch.settled_at > read.position)
    )
    versions = _Versions()
    for read, sources in chain(by_name, listing_sources(graph, while_unsettled)):
        if choices.to_keep(read) is None:
            continue
        for source in sources:
            writer = source.branch
            trusted = writer.settled_at < read.position and not (
                writer.lost_at and writer.lost_at.position < read.position
            )
            winners = None if trusted else choices.to_part(read, writer)
            if winners and writer.lost and choices.was_replaced(winners[-1]):
                break  # it was derived again, as the rule asks
            if winners and graph.ask(Judging).excuses(read, source):
                continue
            if winners and not versions.belongs_anyway(source, read):
                reader = "it" if winners == (read.branch,) else who(read.branch, writer)
                yield near_miss(
                    read,
                    winners,
                    f"{reader} would have been kept after reading "
                    f"{clip(source.resource.name)}, which a loser, {who(writer, read.branch)}, "
                    "wrote",
                    "seen here",
                    [(source, f"{who(writer, read.branch)} wrote it")],
                    f"buffer {who(writer)}'s writes until it wins",
                )
                break


@family.rule("harm", clean_up=True)
def leaked_write(graph: Graph) -> Iterator[Breach]:
    """A lost branch's write is still there at the end.

    A merge undoes nothing: only a rollback makes writes vanish. The write was never rolled back,
    was missed by the rollback, came after it, or was brought back by another. It is not reported
    if its version is the one that belongs there anyway.

    Restore the resource. Roll back every loser, newest first, and stop a branch before its
    rollback.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"B","resource":"draft.md","version":"d1"}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"B","resource":"draft.md","version":"d1"}
        {"type":"merge","unit":"u1","winners":["A"]}
        {"type":"rollback","branch":"B"}
    """
    for write in leaked_writes(graph):
        writer = write.branch
        rollback = writer.rollback or (
            writer.lost_at if isinstance(writer.lost_at, Rollback) else None
        )
        comeback = [c.rollback for c in write.resource.changes or () if c.write is write][-1:]
        related: list[tuple[Step | None, str]] = [loss_of(writer)]
        if comeback:
            reason, fix = "a later rollback brought it back", "roll branches back newest first"
            related.append((comeback[0], "brought back here"))
        elif rollback is None:
            reason, fix = (
                "it was never rolled back",
                "take back the writes of every branch that loses",
            )
        elif rollback.position < write.position:
            reason, fix = "it was made after the rollback", "stop a branch before rolling it back"
        else:
            reason, fix = "the rollback missed it", "have a rollback restore all that was written"
            related.insert(0, (rollback, "not restored here"))
        yield Breach(
            step=write,
            message=f"{who(writer)} {how_lost(writer)}, but {clip(write.resource.name)} still holds "
            f"its write: {reason}",
            role="written here, and still there",
            related=related,
            fix=f"restore the resource; from now on, {fix}",
            group=writer,
        )


@family.rule("harm", advice="merge the wiped write into what was written since")
def lost_write(graph: Graph) -> Iterator[Breach]:
    """A rollback wipes a kept branch's write.

    Either the engine restored more than the loser's own writes, or it rolled back an earlier write
    to the same resource and logged no `restored`, so the journal cannot show that the later write
    was spared. It is not reported if a later kept write replays the version.

    Write the value again. Restore only what still holds the loser's write, and list what was
    touched in `restored`.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"B","resource":"ws/f","version":"f2"}
        {"type":"write","branch":"A","resource":"ws/g","version":"g2"}
        {"type":"rollback","branch":"B","restored":{"ws/":null}}
        {"type":"merge","unit":"u1","winners":["A"]}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"]}
        {"type":"write","branch":"B","resource":"ws/f","version":"f2"}
        {"type":"write","branch":"A","resource":"ws/g","version":"g2"}
        {"type":"rollback","branch":"B","restored":{"ws/f":null}}
        {"type":"merge","unit":"u1","winners":["A"]}
    """
    for write, change in lost_writes(graph):
        wiped, loser = change.write is write, change.rollback.branch
        certain = wiped and write.branch.survivor
        yield Breach(
            step=write,
            certain=certain,
            message=f"the rollback of {who(loser, write.branch)} "
            f"{'wiped' if certain else 'may have wiped'} {who(write.branch, loser)}'s write to "
            f"{clip(write.resource.name)}, which was meant to be kept",
            role="the kept write",
            in_plan="if its write goes",
            related=[
                (None if wiped else change.write, "the loser's earlier write"),
                (change.rollback, "wiped here" if wiped else "undone here, with no `restored`"),
            ],
            fix="write it again; have a rollback restore only what still holds the loser's write, "
            "and log that in `restored`",
            group=change.rollback,
        )


@lost_write.any_winner
def _wiped_writes_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for resource in graph.resources.values():
        last_of: dict[Branch, Write] = {}
        for change in resource.changes or ():
            write, rollback = change.write, change.rollback
            fall = write.branch.lost_at
            if not change.vanished or fall is None or fall.position <= change.position:
                continue
            winners = choices.to_keep(write)
            if not winners or not choices.worked_after(change.position, winners[0]):
                continue
            last_of = last_of or {w.branch: w for w in resource.writes}
            if last_of[write.branch] is write:
                yield near_miss(
                    write,
                    winners,
                    f"its write to {clip(resource.name)} would be gone, "
                    f"wiped by the rollback of {who(rollback.branch, write.branch)}",
                    "written here",
                    [(rollback, "wiped here")],
                    "have a rollback restore only what still holds the loser's write",
                )


@lost_write.any_winner
def _unspared_writes_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    overwrites = [
        (later, earlier)
        for resource in graph.resources.values()
        if resource.changes
        for later in resource.writes[1:]
        if later.branch.lost
        and later.branch.rollback is not None
        and later.branch.rollback.restored is None
        and (earlier := resource.held_before(later.position)) is not None
        and earlier.branch.settled_at > later.position
    ]
    for later, earlier in sorted(overwrites, key=lambda pair: pair[0].position):
        if winners := choices.to_part(later, earlier.branch):
            yield near_miss(
                later,
                winners,
                f"the rollback of {who(earlier.branch, later.branch)} may have wiped "
                f"{who(later.branch, earlier.branch)}'s write to {clip(later.resource.name)}",
                "written over a rival's write",
                [
                    (earlier, "the rival's write"),
                    (later.branch.rollback, "no `restored` is logged"),
                ],
                "have a rollback restore only what still holds the loser's write, "
                "and log that in `restored`",
            )


@family.rule("harm", advice="merge what was overwritten into the resource")
def lost_update(graph: Graph) -> Iterator[Breach]:
    """One kept write overwrites another that its writer never saw.

    Either two branches of one unit wrote the resource before either had won, and the later side
    had not read the earlier write by name; or the later writer, not the trunk, had last read the
    resource before someone else's write, or from a snapshot older than it. Writes of the same version do not count.

    Read again before writing, write with a compare-and-set on the version, or give each branch a
    resource of its own and combine them after the merge.

    Failing:
        {"type":"fork","unit":"u1","branches":["A","B"],"speculative":false}
        {"type":"write","branch":"A","resource":"notes.md","version":"2"}
        {"type":"write","branch":"B","resource":"notes.md","version":"3"}
        {"type":"merge","unit":"u1","winners":["A","B"]}
    Fixed:
        {"type":"fork","unit":"u1","branches":["A","B"],"speculative":false}
        {"type":"write","branch":"A","resource":"notes.md","version":"2"}
        {"type":"read","branch":"B","resource":"notes.md","version":"2"}
        {"type":"write","branch":"B","resource":"notes.md","version":"3"}
        {"type":"merge","unit":"u1","winners":["A","B"]}
    """
    for resource in graph.resources.values():
        if len(resource.writes) == 1:
            continue
        for earlier, later, between, base in _overwrites(resource):
            stale = base is not None and is_stale(base, earlier)
            if stale or _raced(earlier, later, between):
                yield _lost_update(earlier, later, base if stale else None)


@lost_update.any_winner
def _lost_updates_if_another_won(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for resource in graph.resources.values():
        if len(resource.writes) == 1:
            continue
        for base, earlier, later in _overwrites_by_losers(resource):
            sides = sides_of(later.branch, earlier.branch)
            rivals = sides is not None and choices.are_rivals(*sides)
            if rivals or not is_stale(base, earlier):
                continue
            if winners := choices.to_keep(later):
                victim = who(earlier.branch, later.branch)
                yield near_miss(
                    later,
                    winners,
                    f"it would have overwritten {victim}'s write to {clip(resource.name)} "
                    "without having seen it",
                    "overwritten here",
                    [(base, "its last look"), (earlier, f"{victim} writes it")],
                    "read again just before writing, or write with a compare-and-set",
                )


def _aborted_read(aborted: AbortedRead) -> Breach:
    read, source, others = aborted.read, aborted.source, aborted.others
    reader, writer = who(read.branch, source.branch), who(source.branch, read.branch)
    certain = isinstance(read, Read) and same(read.version, source.version) and read.branch.survivor
    if isinstance(read, Listing):
        more = f" (and {others:,} more by losers)" if others else ""
        seen = f"{clip(source.resource.name)}{more} in a listing, which {writer} wrote,"
    else:
        seen = f"a value that {writer} wrote"
    subject, repair = f"{reader} was kept, but it", f"roll {reader} back and fork it again"
    if read.branch.unit is None:
        subject, repair = reader, "redo what followed this read"
    elif read.branch.won is None or read.branch.won.position > read.position:
        repair += " before the merge"
    wait = elapsed(source.ts, read.ts)
    rollback = source.branch.rollback
    prevention = f"or buffer {writer}'s writes until it wins"
    if rollback is not None and source.position < rollback.position < read.position:
        prevention = "and have a rollback reach every copy and cache of what was written"
    return Breach(
        step=read,
        certain=certain,
        message=f"{subject} {'read' if certain else 'may have read'} {seen} "
        f"and {writer} {how_lost(source.branch)}",
        role="seen here" if wait is None else f"seen here, {wait:,.1f} s later",
        related=[
            (source, f"{writer} wrote it"),
            (rollback, "taken back here") if rollback else loss_of(source.branch),
        ],
        fix=f"{repair}, {prevention}",
        group=source.branch,
    )


def _overwrites(resource: Resource) -> Iterator[tuple[Write, Write, list[Read], Read | None]]:
    """Kept writes that replace another branch's, with the reads between and the writer's last."""
    reads, done = resource.reads, 0
    last_read: dict[Branch, Read] = {}
    earlier = None
    for later in resource.writes:
        if later.branch.lost:
            continue
        if earlier and earlier.branch is not later.branch and later.branch.unit is not None:
            between = []
            while done < len(reads) and (read := reads[done]).position < later.position:
                last_read[read.branch] = read
                if read.position > earlier.position:
                    between.append(read)
                done += 1
            if not same(earlier.version, later.version):
                yield earlier, later, between, last_read.get(later.branch)
        earlier = later


def _raced(earlier: Write, later: Write, between: list[Read]) -> bool:
    if earlier.branch.settled_at < later.position:
        return False
    sides = sides_of(earlier.branch, later.branch)
    if sides is None or sides[0].unit is not sides[1].unit:
        return False
    if any(side.won is not None and side.won.position < later.position for side in sides):
        return False
    return not any(
        (read.source is earlier or same(read.version, earlier.version))
        and descends(read.branch, sides[1])
        for read in between
    )


def _lost_update(earlier: Write, later: Write, base: Read | None) -> Breach:
    versioned = differ(earlier.version, later.version) and not (base and base.version is None)
    certain = versioned and earlier.branch.survivor and later.branch.survivor
    victim = who(earlier.branch, later.branch)
    return Breach(
        step=later,
        certain=certain,
        message=f"{who(later.branch, earlier.branch)} "
        f"{'overwrote' if certain else 'may have overwritten'} "
        f"{victim}'s write to {clip(later.resource.name)} without having seen it, and both were kept",
        role="overwritten here",
        related=[(base, "its last look"), (earlier, f"{victim} writes it")],
        fix="read again just before writing, or write with a compare-and-set on the version",
        group=later.resource,
    )


class _Versions:
    def __init__(self) -> None:
        self._rightful = RightfulState()
        self._written: dict[Resource, dict[tuple[Branch, str | None], Write]] = {}

    def belongs_anyway(self, source: Write, read: Step) -> bool:
        """Whether the reader would have seen that version without the write."""
        resource = source.resource
        if resource not in self._written:
            self._written[resource] = {(w.branch, w.version): w for w in reversed(resource.writes)}
        own = self._written[resource].get((read.branch, source.version))
        if own is not None and own.version is not None and own.position < read.position:
            return True
        before = self._rightful.write(resource, source.position)
        if before is not None and before.branch is source.branch:
            return False
        return self._rightful.agrees_with(source, source.position)


def _overwrites_by_losers(resource: Resource) -> Iterator[tuple[Read, Write, Write]]:
    """A lost branch's last look, the latest kept write, and the branch's own next write."""
    looks: dict[Branch, Read] = {}
    earlier = None
    steps: list[Read | Write] = [*resource.reads, *resource.writes]
    for step in sorted(steps, key=position_of):
        if not step.branch.lost:
            earlier = step if isinstance(step, Write) else earlier
        elif isinstance(step, Read):
            looks[step.branch] = step
        elif (
            (base := looks.pop(step.branch, None))
            and earlier
            and not same(step.version, earlier.version)
        ):
            yield base, earlier, step
