"""Harm that only the choice of winners kept from happening.

Each question supposes that the clean-up after the other choice would have been right: what an
undo, a rollback or a flush can mend is no finding. Auditing the run again for each candidate would
take the square of its length, so each asks instead which choice would turn a line into harm.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator
from itertools import chain

from specaudit.graph.describe import what, who
from specaudit.graph.drafts import Judging
from specaudit.graph.effects import attempts_of
from specaudit.graph.lineage import depth
from specaudit.graph.listings import listing_sources, while_unsettled
from specaudit.graph.model import (
    Application,
    Branch,
    Graph,
    Intent,
    Read,
    Resource,
    Step,
    Write,
    position_of,
    same,
)
from specaudit.graph.state import RightfulState, is_stale
from specaudit.rules import RULES, Breach, Rule
from specaudit.rules.choices import MOST_NAMED, Choices, OpenChoice, Winners
from specaudit.text import clip

Related = list[tuple[Step | None, str]]


def near_misses(graph: Graph, rules: Collection[str]) -> Iterator[tuple[Rule, Breach]]:
    """What these rules would have found, had other branches won."""
    choices = Choices(graph)
    for name, question in _QUESTIONS:
        if name in rules and choices.of:
            yield from ((RULES[name], breach) for breach in question(graph, choices))


def _near_miss(
    step: Step, winners: Winners, harm: str, role: str, related: Related, fix: str
) -> Breach:
    choices = " and ".join(
        f"{clip(b.name)}{' alone' if b.won else ''} won {clip(b.unit.name)}"
        for b in winners
        if b.unit
    )
    decision = winners[0].won or winners[0].own_loss
    return Breach(
        step=step,
        certain=False,  # so that harm which did happen is shown first
        message=f"had {choices}, {harm}",
        role=role,
        related=[*related, (decision, "it was decided otherwise here")],
        fix=fix,
    )


def _orphaned_effects(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for application in graph.applications:
        first = application.first
        if not first.speculative or first.intent.fulfilled is not application:
            continue
        if first.declaration.compensable or first.declaration.safely_undone:
            continue
        if winners := _indifferent_winners(application, choices):
            yield _near_miss(
                first,
                winners,
                f"{who(first.branch)}'s {what(first)} would stand, "
                "though no kept branch asked for it",
                "sent while it could still lose",
                [],
                "queue it with `defer`, and send the winner's queue after the merge",
            )


def _indifferent_winners(application: Application, choices: Choices) -> Winners:
    """Winners under which nobody who asked for it is kept, if there are such."""
    sent_at = application.first.position
    # A branch is covered if it asked, or if every candidate of a choice under it is covered.
    covered: dict[OpenChoice, set[Branch]] = defaultdict(set)
    choice_under: dict[Branch | None, OpenChoice] = {}
    for call in application.first.intent.calls:
        branch = choices.pivot(call.branch, sent_at)
        while branch is not None and choices.is_open(branch, sent_at):
            choice = choices.of[branch]
            if branch in covered[choice]:
                break
            covered[choice].add(branch)
            parent = choices.pivot(branch.parent, sent_at)
            if len(covered[choice]) < choice.size_at(sent_at):
                choice_under[parent] = choice
                break
            branch = parent
        if branch is None:
            return ()
    kept = [branch for branches in covered.values() for branch in branches if not branch.lost]
    winners: list[Branch] = []
    next_choice = choices.of[min(kept, key=depth)] if kept else None
    while next_choice is not None and len(winners) < MOST_NAMED:
        winners.append(next_choice.other_than(covered[next_choice]))
        next_choice = choice_under.get(winners[-1])
        if next_choice and len(covered[next_choice]) == next_choice.size_at(sent_at):
            break
    return tuple(winners)


def _duplicate_effects(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for intent in graph.intents:
        if intent.applications is None or len(intent.applications) == 1:
            continue
        standing: dict[Branch, Application] = {}  # until the clean-up after the branch's loss
        for application in intent.applications:
            again, branch = application.first, application.first.branch
            if not (branch.lost and (winners := choices.to_keep(again))):
                continue
            if choices.worked_after(application.undone_at, branch, alone=True):
                continue
            earlier = standing.setdefault(branch, application)
            if earlier is not application and earlier.undone_at > again.position:
                yield _near_miss(
                    again,
                    winners,
                    f"its {what(again)} would have been done twice",
                    "done again",
                    [(earlier.first, "done here")],
                    "send every attempt of one intent under one key, within the key's lifetime",
                )


def _undone_winners(graph: Graph, choices: Choices) -> Iterator[Breach]:
    asked_again: dict[Intent, dict[Branch, Application | None]] = {}
    for application in graph.applications:
        undo, intent = application.undone_by, application.first.intent
        if undo is None or application.first is application.last:
            continue
        for holder in application.attempts:
            branch = holder.branch
            if branch.lost_at is None or branch.lost_at.position < undo.position:
                continue
            winners = choices.to_keep(holder)
            # Where the undo was for its own attempt, or an ancestor's, it cancelled on purpose.
            if not winners or choices.ancestry.descends(branch, undo.attempt.branch):
                continue
            if holder.outcome == "failed" or not choices.worked_after(undo.position, winners[0]):
                continue
            if intent not in asked_again:
                asked_again[intent] = {a.branch: a.application for a in attempts_of(intent)}
            if asked_again[intent].get(branch) is application:
                yield _near_miss(
                    undo,
                    winners,
                    f"{who(branch)} would rely on a {what(holder)} that was already undone",
                    "undone before the merge",
                    [(holder, f"{who(branch)} relies on it")],
                    "compensate after the merge, and only what no winner holds",
                )
                break


def _aborted_reads(graph: Graph, choices: Choices) -> Iterator[Breach]:
    by_name = (
        (read, (source,))
        for read in graph.reads
        if (source := read.source) is not None
        and source.branch is not read.branch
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
                yield _near_miss(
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


def _wiped_writes(graph: Graph, choices: Choices) -> Iterator[Breach]:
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
                yield _near_miss(
                    write,
                    winners,
                    f"its write to {clip(resource.name)} would be gone, "
                    f"wiped by the rollback of {who(rollback.branch, write.branch)}",
                    "written here",
                    [(rollback, "wiped here")],
                    "have a rollback restore only what still holds the loser's write",
                )


def _unspared_writes(graph: Graph, choices: Choices) -> Iterator[Breach]:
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
            yield _near_miss(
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


def _lost_updates(graph: Graph, choices: Choices) -> Iterator[Breach]:
    for resource in graph.resources.values():
        if len(resource.writes) == 1:
            continue
        for base, earlier, later in _overwrites_by_losers(resource):
            sides = choices.ancestry.sides(later.branch, earlier.branch)
            rivals = sides is not None and choices.are_rivals(*sides)
            if rivals or not is_stale(base, earlier, choices.ancestry):
                continue
            if winners := choices.to_keep(later):
                victim = who(earlier.branch, later.branch)
                yield _near_miss(
                    later,
                    winners,
                    f"it would have overwritten {victim}'s write to {clip(resource.name)} "
                    "without having seen it",
                    "overwritten here",
                    [(base, "its last look"), (earlier, f"{victim} writes it")],
                    "read again just before writing, or write with a compare-and-set",
                )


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


_QUESTIONS: list[tuple[str, Callable[[Graph, Choices], Iterator[Breach]]]] = [
    ("orphaned-effect", _orphaned_effects),
    ("duplicate-effect", _duplicate_effects),
    ("undone-winner", _undone_winners),
    ("aborted-read", _aborted_reads),
    ("lost-write", _wiped_writes),
    ("lost-write", _unspared_writes),
    ("lost-update", _lost_updates),
]
