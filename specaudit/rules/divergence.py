"""A rollback must not take away what a kept branch has read or written."""

from bisect import bisect_left
from collections.abc import Iterator

from specaudit.graph.dependencies import (
    dependencies,
)
from specaudit.graph.describe import how_lost, loss_of, who
from specaudit.graph.lineage import Ancestry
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
from specaudit.graph.state import AbortedRead, aborted_reads, is_stale, leaked_writes, lost_writes
from specaudit.journal.events import elapsed
from specaudit.rules.rule import Breach, Family
from specaudit.text import clip

family = Family(
    "divergence", "a rollback must not take away what a kept branch has read or written"
)

# The findings share one budget of edges to follow for their `rederive`. The plan has no such bound.
_EDGE_BUDGET = 100_000
_LEAST_EFFORT, _MOST_EFFORT = 0, 2000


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
    effort = min(max(_EDGE_BUDGET // len(found), _LEAST_EFFORT), _MOST_EFFORT)
    for aborted in found:
        breach = _aborted_read(aborted)
        breach.rederive, breach.rederive_complete = spoiled.caused_by(aborted.read, effort)
        yield breach


@family.rule("harm")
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


@family.rule("harm")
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
            related=[
                (None if wiped else change.write, "the loser's earlier write"),
                (change.rollback, "wiped here" if wiped else "undone here, with no `restored`"),
            ],
            fix="write it again; have a rollback restore only what still holds the loser's write, "
            "and log that in `restored`",
            group=change.rollback,
        )


@family.rule("harm")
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
    ancestry = Ancestry()
    for resource in graph.resources.values():
        if len(resource.writes) == 1:
            continue
        for earlier, later, between, base in _overwrites(resource):
            stale = base is not None and is_stale(base, earlier, ancestry)
            if stale or _raced(earlier, later, between, ancestry):
                yield _lost_update(earlier, later, base if stale else None)


def _aborted_read(aborted: AbortedRead) -> Breach:
    read, source, others = aborted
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
            start = bisect_left(reads, earlier.position, done, key=position_of)
            end = bisect_left(reads, later.position, start, key=position_of)
            for read in reads[done:end]:
                last_read[read.branch] = read
            done = end
            if not same(earlier.version, later.version):
                yield earlier, later, reads[start:end], last_read.get(later.branch)
        earlier = later


def _raced(earlier: Write, later: Write, between: list[Read], ancestry: Ancestry) -> bool:
    if earlier.branch.settled_at < later.position:
        return False
    sides = ancestry.sides(earlier.branch, later.branch)
    if sides is None or sides[0].unit is not sides[1].unit:
        return False
    if any(side.won is not None and side.won.position < later.position for side in sides):
        return False
    return not any(
        (read.source is earlier or same(read.version, earlier.version))
        and ancestry.descends(read.branch, sides[1])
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
