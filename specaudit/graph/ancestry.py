"""Questions of descent, in logarithmic time however deep the nesting.

Beside its parent, each fork points to one farther ancestor. The lengths of those jumps are
skew-binary numbers, so any ancestor is a few jumps away.
"""

from specaudit.graph.model import Branch


def depth(branch: Branch) -> int:
    return branch.fork.depth if branch.fork else 0


def jump_from(parent: Branch) -> Branch:
    """The ancestor that a new fork of this parent points to."""
    if (fork := parent.fork) is None or (above := fork.jump.fork) is None:
        return parent
    return above.jump if fork.depth - above.depth == above.depth - depth(above.jump) else parent


def descends(branch: Branch, ancestor: Branch) -> bool:
    """Whether `branch` is `ancestor` or lies under it."""
    return _at_depth(branch, depth(ancestor)) is ancestor


def child_toward(ancestor: Branch, branch: Branch) -> Branch | None:
    """The child of `ancestor` that is `branch` or lies above it, if there is one."""
    child = _at_depth(branch, depth(ancestor) + 1)
    return child if child.parent is ancestor else None


def sides_of(one: Branch, other: Branch) -> tuple[Branch, Branch] | None:
    """The two siblings under which these lie, unless one lies under the other."""
    one, other = _at_depth(one, depth(other)), _at_depth(other, depth(one))
    if one is other:
        return None
    while (left := one.fork) and (right := other.fork) and left.branch is not right.branch:
        is_too_far = left.jump is right.jump
        one, other = (left.branch, right.branch) if is_too_far else (left.jump, right.jump)
    return one, other


def _at_depth(branch: Branch, level: int) -> Branch:
    while (fork := branch.fork) and fork.depth > level:
        branch = fork.jump if depth(fork.jump) >= level else fork.branch
    return branch
