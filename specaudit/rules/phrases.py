"""The few words that every rule needs for branches, calls and fates."""

from collections.abc import Collection
from itertools import islice

from specaudit.graph.declarations import Declaration
from specaudit.graph.model import Branch, Call, Fork, Rollback, Step

_LONGEST = 120


def clip(text: str) -> str:
    """A user's name, cut where it would drown the sentence."""
    return text if len(text) <= _LONGEST else f"{text[: _LONGEST - 21]}…{text[-20:]}"


def who(branch: Branch, beside: Branch | None = None) -> str:
    """A branch's name, with as much as it takes to tell it from another."""
    if branch.unit is None or branch.fork is None:
        return "the trunk"
    name = clip(branch.name)
    if beside is None or beside is branch or beside.fork is None or beside.name != branch.name:
        return name
    if beside.unit is not branch.unit:
        return f"{name} of {clip(branch.unit.name)}"
    return f"the {'earlier' if branch.fork.position < beside.fork.position else 'later'} {name}"


def what(call: Call) -> str:
    """An effect, with its `intent` where it has one."""
    name = clip(call.declaration.name)
    return name if call.label is None else f"{name} ({clip(call.label)})"


def fell(branch: Branch) -> str:
    """How a lost branch was lost, to follow its name."""
    if branch.fallen is not None and branch.fallen is not branch:
        return f"was lost with its ancestor {who(branch.fallen, branch)}"
    if branch.rollback is not None:
        return "was rolled back"
    return "was replaced by a replay" if isinstance(branch.loss, Fork) else "lost"


def fall_of(branch: Branch) -> tuple[Step | None, str]:
    """The line by which a branch was lost, with its role."""
    name = who(branch.fallen or branch, branch)
    if isinstance(branch.fall, Rollback):
        return branch.fall, f"{name} is discarded here"
    if isinstance(branch.fall, Fork):
        return branch.fall, f"{name} is replaced here"
    return branch.fall, f"{name} loses here"


def speculation_of(step: Step) -> tuple[Step | None, str]:
    """The fork that a speculative line acts under, with its role."""
    return step.branch.fork, f"{who(step.branch)} is forked here"


def undo_fault(compensator: Declaration | None) -> str:
    """Why an effect's compensator cannot be relied on, to follow the effect's name."""
    if compensator is None:
        return "has no compensator"
    state = compensator.effect_class
    flaw = "is not registered" if state is None else f"is {state}, not idempotent"
    return f"has a compensator, {clip(compensator.name)}, that {flaw}"


def series(names: Collection[str], most: int = 4) -> str:
    """`a, b and c`, or `a, b, c, d and 9 more`."""
    shown = [clip(name) for name in islice(names, most)]
    if len(names) > most:
        shown.append(f"{len(names) - most:,} more")
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))
