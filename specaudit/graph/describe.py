"""Branches, calls and steps in the few words that findings and reports use for them."""

from functools import lru_cache

import msgspec

from specaudit.graph.declarations import Declaration
from specaudit.graph.model import (
    Attempt,
    Branch,
    Call,
    Deferral,
    Fork,
    Listing,
    Merge,
    Note,
    Read,
    Result,
    Rollback,
    Row,
    Step,
    Undo,
    Write,
)
from specaudit.redact import shown
from specaudit.text import clip, series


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
    return _what(call.declaration.name, call.intent.label)


@lru_cache(maxsize=1024)
def _what(effect: str, label: str | None) -> str:
    return clip(effect) if label is None else f"{clip(effect)} ({clip(label)})"


def what_sent(sent: Attempt | Undo) -> str:
    return f"the undo of {what(sent.attempt)}" if isinstance(sent, Undo) else what(sent)


def how_lost(branch: Branch) -> str:
    """How a lost branch was lost, to follow its name."""
    if branch.first_lost_ancestor is not None and branch.first_lost_ancestor is not branch:
        return f"was lost with its ancestor {who(branch.first_lost_ancestor, branch)}"
    if branch.rollback is not None:
        return "was rolled back"
    return "was replaced by a replay" if isinstance(branch.own_loss, Fork) else "lost"


def loss_of(branch: Branch) -> tuple[Step | None, str]:
    """The line by which a branch was lost, with its role."""
    name = who(branch.first_lost_ancestor or branch, branch)
    if isinstance(branch.lost_at, Rollback):
        return branch.lost_at, f"{name} is discarded here"
    if isinstance(branch.lost_at, Fork):
        return branch.lost_at, f"{name} is replaced here"
    return branch.lost_at, f"{name} loses here"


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


ACTIONS: dict[type[Step], str] = {
    Fork: "fork",
    Merge: "merge",
    Rollback: "rollback",
    Attempt: "effect",
    Deferral: "defer",
    Undo: "compensate",
    Result: "result",
    Write: "write",
    Read: "read",
    Listing: "read",
    Note: "note",
    Row: "ledger",
}
_MOST_ARGS = 6


def describe(step: Step, show_args: bool = False) -> str:
    """What a line says, after its actor and its type. Args are named without their values."""
    match step:
        case Call():
            call = what(step) if step.args is None else what(step) + _args(step, show_args)
            return call + _sent(step) if isinstance(step, Attempt) else call
        case Read() | Write():
            name = clip(step.resource.name)
            return name if step.version is None else f"{name} = {clip(step.version)}"
        case Undo():
            return what(step.attempt) + (" by hand" if step.manual else "") + _sent(step)
        case Row():
            status = _outcome(clip(step.status or "applied"), step.receipt)
            return clip(step.effect) + _key(step.key) + status
        case Fork():
            names = series([branch.name for branch in step.branches])
            return f"{clip(step.unit.name)} into {names or 'nothing'}"
        case Merge():
            names = series([branch.name for branch in step.winners])
            return f"{clip(step.unit.name)} keeps {names or 'none'}"
        case Rollback():
            return "" if step.restored is None else f"restores {series(step.restored) or 'nothing'}"
        case Result():
            subject = "undo of " if isinstance(step.of, Undo) else ""
            return subject + what(step.call) + _outcome(step.outcome, step.receipt)
    return clip(resource_of(step) or getattr(step, "text", None) or "")


def resource_of(step: Step) -> str | None:
    """The name of what a step reads, lists or writes."""
    if isinstance(step, (Read, Write)):
        return step.resource.name
    return step.name if isinstance(step, Listing) else None


def _sent(step: Attempt | Undo) -> str:
    if step.outcome == "ok" and not step.receipt:
        return _key(step.key)
    return _key(step.key) + _outcome(step.outcome, step.receipt)


def _key(key: str | None) -> str:
    return "" if key is None else f" key={clip(key)}"


def _outcome(outcome: str, receipt: str | None) -> str:
    return f" → {outcome}" if receipt is None else f" → {outcome}, {clip(receipt)}"


def _args(call: Call, show_args: bool) -> str:
    args = msgspec.json.decode(call.args or b"{}")
    if not isinstance(args, dict):
        return f" {clip(shown(args))}" if show_args else " {…}"
    visible = args if show_args else call.declaration.identity or ()
    names = sorted(args, key=lambda name: name not in visible)
    listed = names if show_args else names[:_MOST_ARGS]
    parts = [f"{clip(n)}={clip(shown(args[n], n))}" if n in visible else clip(n) for n in listed]
    return f" {{{', '.join(parts + ['…'] * (len(listed) < len(names)))}}}"
