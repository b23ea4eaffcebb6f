"""Questions about a branch as it is now, which need no closing of the graph."""

from collections.abc import Iterator
from typing import Any

from specaudit.graph.describe import who
from specaudit.graph.lineage import is_lost_now
from specaudit.graph.model import Branch
from specaudit.guard.errors import BranchLostError


def ancestry(branch: Branch) -> Iterator[Branch]:
    """The branch and those above it, innermost first, short of the trunk."""
    while branch.parent is not None:
        yield branch
        branch = branch.parent


def anchor(branch: Branch) -> Branch:
    """The branch whose fate it shares: a nested winner's work is its parent's."""
    while branch.won is not None and branch.parent is not None:
        branch = branch.parent
    return branch


def outermost(branch: Branch) -> Branch:
    *_, top = ancestry(branch)
    return top


def unit_name(branch: Branch) -> str | None:
    return branch.unit.name if branch.unit else None


def signature(branch: Branch) -> dict[str, Any]:
    """The fields that say who made a line."""
    return {"unit": unit_name(branch), "branch": branch.name if branch.unit else None}


def require_alive(branch: Branch) -> None:
    if is_lost_now(branch):
        fate = "has lost" if branch.own_loss else "was lost with the branch that forked it"
        raise BranchLostError(
            f"{who(branch)} of {unit_name(branch)} {fate}, and can do nothing more"
        )
