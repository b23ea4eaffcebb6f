"""A step of the graph in a few words, as reports show it."""

import msgspec

from specaudit.graph.model import (
    Attempt,
    Call,
    Deferral,
    Fork,
    Listing,
    Merge,
    Note,
    Read,
    Result,
    Rollback,
    Step,
    Undo,
    Write,
)
from specaudit.rules.phrases import clip, series, what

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
}
_MOST_ARGS = 6


def describe(step: Step, *, show_args: bool = False) -> str:
    """What a line says, after its actor and its type. Args are named without their values."""
    if isinstance(step, Call):
        call = what(step) + _args(step, show_args)
        return call + _sent(step) if isinstance(step, Attempt) else call
    if isinstance(step, (Write, Read)):
        name = clip(step.resource.name)
        return name if step.version is None else f"{name} = {clip(step.version)}"
    if isinstance(step, Undo):
        return what(step.attempt) + (" by hand" if step.manual else "") + _sent(step)
    if isinstance(step, Fork):
        return f"{clip(step.unit.name)} into {series([b.name for b in step.branches]) or 'nothing'}"
    if isinstance(step, Merge):
        return f"{clip(step.unit.name)} keeps {series([b.name for b in step.winners]) or 'none'}"
    if isinstance(step, Rollback):
        return "" if step.restored is None else f"restores {series(step.restored) or 'nothing'}"
    if isinstance(step, Result):
        subject = (
            what(step.of) if isinstance(step.of, Attempt) else f"undo of {what(step.of.attempt)}"
        )
        return subject + _outcome(step.outcome, step.receipt)
    return clip(step.name if isinstance(step, Listing) else getattr(step, "text", None) or "")


def _sent(step: Attempt | Undo) -> str:
    key = "" if step.key is None else f" key={clip(step.key)}"
    return (
        key
        if step.outcome == "ok" and not step.receipt
        else key + _outcome(step.outcome, step.receipt)
    )


def _outcome(outcome: str, receipt: str | None) -> str:
    return f" → {outcome}" if receipt is None else f" → {outcome}, {clip(receipt)}"


def _args(call: Call, show_args: bool) -> str:
    if call.args is None:
        return ""
    args = msgspec.json.decode(call.args)
    if not isinstance(args, dict):
        return f" {_json(args)}" if show_args else " {…}"
    shown = args if show_args else call.declaration.identity or ()
    names = sorted(args, key=lambda name: name not in shown)
    listed = names if show_args else names[:_MOST_ARGS]
    parts = [f"{clip(n)}={_json(args[n])}" if n in shown else clip(n) for n in listed]
    return f" {{{', '.join(parts + ['…'] * (len(listed) < len(names)))}}}"


def _json(value: object) -> str:
    return clip(msgspec.json.encode(value).decode())
