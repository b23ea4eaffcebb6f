"""What the policy says of one tool: which calls are the same act, and how a call ended."""

import re
from contextlib import suppress
from fnmatch import fnmatchcase
from typing import Any

from msgspec import Struct, structs

from specaudit.adapters.common.templates import Unreadable, UnresolvedError, fill, look_up, paths
from specaudit.config import EffectPolicy, Policy
from specaudit.journal.events import EffectClass, Outcome
from specaudit.recorder.facts import How
from specaudit.recorder.failures import errors_in
from specaudit.redact import as_text, digest, is_secret

Args = dict[str, Any] | Unreadable

# A key is no part of what a call means: if it were, a fresh key would hide a duplicate.
KEY_NAME = re.compile(r"(?i)idempot|idem_?key|dedup")
_MAY_BE_KEY = re.compile(r"(?i)key$|token$|nonce|uuid|request_?id")
_SHOWN_LENGTH = 60
_DEFAULTS = EffectPolicy()
NO_RESULT = Unreadable("the record holds no result of this call")

# Only the start of a text counts, since a success may go on to quote what was sent.
_ERROR_OPENINGS = (
    r"(I encountered )?(an? )?\w*(error|exception)\b(?!-)",  # TimeoutError: ...
    r"failed\b|traceback \(most",
    r"(the )?((?!as |no)[a-z]+ ){1,2}(failed( to |[:.,]|$)|error:)",  # Payment failed: ...
    r"(the )?([a-z]+ ){0,2}timed out|([a-z]+ )?timeout([:.]|$)",  # The request timed out
    r"(sorry, )?(I )?(could not|couldn't|unable to) ",
    r"(HTTP )?5\d\d:? (internal|bad|service|gateway|server)",
)
_ERROR_TEXT = re.compile(rf"(?i)\W{{0,3}}({'|'.join(_ERROR_OPENINGS)})")
_STATUS_FIELDS = ("status", "status_code", "statusCode")
_ERROR_FIELDS = ("error", "error_type", "error_message", "isError", "is_error")
_FAILED_STATUS = re.compile(r"(?i)error|failed|failure|timeout|timed_out|5\d\d")
_WRAPPERS = ("result", "output", "content", "text")  # what frameworks put a plain result under


class Ending(Struct, frozen=True, gc=False):
    """How a call, or a try of a node, ended."""

    how: How
    result: Any = NO_RESULT
    errors: tuple[str, ...] = ()  # the exception's classes, its own first, and any HTTP status
    unsent: bool = False  # the record proves that nothing left


class Tool:
    """A tool, activity or node, and its entry in the policy."""

    def __init__(self, name: str, policy: Policy) -> None:
        entry = policy.effect(name) or _DEFAULTS
        self.name = name
        self.effect = entry.same_as or name
        if entry.same_as is not None:
            own = {k: v for k, v in structs.asdict(entry).items() if v != getattr(_DEFAULTS, k)}
            shared = structs.replace(policy.effect(self.effect) or _DEFAULTS, node=False)
            entry = structs.replace(shared, **{**own, "same_as": None})
        self.entry = entry
        self.is_declared = entry != _DEFAULTS  # the policy says something of it
        self.is_assumed = False  # its class is not the policy's; see `Transcript.assume`
        self.is_pure = entry.effect_class is EffectClass.PURE
        self.is_effect = entry.effect_class is not None or not (entry.reads or entry.writes)
        self.matters = self.is_effect and not self.is_pure  # a repeat of it could do harm
        # When a call ended matters only to an undo that may race with it, or to what it read.
        self.needs_end_time = entry.compensator is not None or entry.reads is not None
        templates = entry.key, entry.reads, entry.writes, entry.version
        self.has_templates = any(templates) or entry.receipt is not None
        self._refusals = set(map(as_text, entry.failed_on))
        self._reads_status = entry.status is not None or bool(entry.ok_on)
        keys = {name for name in _arg_names(entry.key) if _MAY_BE_KEY.search(name)}
        self._ignored = {*(entry.ignore_args or ()), *keys}
        self._mentioned = {name.partition(".")[0] for name in entry.identity or ()}.union(
            *map(_arg_names, templates)
        )
        self._essential: set[str] = set()  # the names of args that have counted so far

    def name_args(self, args: Args) -> Args:
        """Gives the policy's names to arguments that were recorded by position."""
        if "0" not in args or isinstance(args, Unreadable):
            return args
        names = self.entry.params
        if names is None and len(args) == len(self._mentioned) == 1:
            names = list(self._mentioned)
        named = {str(position): name for position, name in enumerate(names or ())}
        args = {named.get(position, position): value for position, value in args.items()}
        return {name: digest(value) if is_secret(name) else value for name, value in args.items()}

    def essence(self, args: dict[str, Any]) -> dict[str, Any]:
        """The arguments that say what is to be done."""
        if not self._essential.issuperset(args):
            args = {n: v for n, v in args.items() if not (n in self._ignored or KEY_NAME.search(n))}
            self._essential.update(args)
        return args

    def identity(self, args: Args) -> str:
        """A name that equal acts share. It shows only the values that the policy singles out."""
        if self.entry.identity is None:
            if isinstance(args, Unreadable):
                raise UnresolvedError(args)
            return f"args {digest(self.essence(args))}"
        values = [as_text(look_up(f"args.{name}", {"args": args})) for name in self.entry.identity]
        shown = [digest(v) if len(v) > _SHOWN_LENGTH or ", " in v else v for v in values]
        return ", ".join(shown) or self.effect

    def outcome(self, ending: Ending | None) -> Outcome:
        """What can be said of the effect. Only the record or the policy makes a failure certain."""
        if ending is None:
            return "unknown"
        if ending.how == "returned":
            return self._outcome_of(ending.result)
        if ending.how == "interrupted" and self.entry.interrupts is not None:
            return "failed" if self.entry.interrupts == "before" else "ok"
        return "failed" if ending.unsent or any(map(self._refuses, ending.errors)) else "unknown"

    def _outcome_of(self, result: Any) -> Outcome:
        """A call that returned may have returned an error."""
        if result is NO_RESULT:
            return "ok"
        if self._reads_status:
            with suppress(UnresolvedError):
                status = as_text(fill(self.entry.status or "{result}", {"result": result}))
                if any(fnmatchcase(status, as_text(glob)) for glob in self.entry.ok_on):
                    return "ok"
                if self._refuses(status) or any(fnmatchcase(status, g) for g in self._refusals):
                    return "failed"
            if self.entry.ok_on:
                return "unknown"
        # What a read returns is data, even if it is the text of an error.
        error = error_in(result) if self.matters else None
        if error is None:
            return "ok"
        return "failed" if any(map(self._refuses, errors_in(error))) else "unknown"

    def _refuses(self, error: str) -> bool:
        if error.isdecimal():
            return error in self._refusals or f"{error[0]}xx" in self._refusals
        # `httpx.ConnectError` and `ConnectError` name one class, whichever side spells it out.
        name = error.rpartition(".")[2]
        return any(
            refusal.rpartition(".")[2] == name
            and ("." not in refusal or "." not in error or _package(refusal) == _package(error))
            for refusal in self._refusals
        )


def error_in(result: Any) -> str | None:
    """The text of the error that a result reports, if it has one of the usual forms."""
    if isinstance(result, str):
        return result if _ERROR_TEXT.match(result) else None
    if isinstance(result, list):
        return error_in(result[0]) if len(result) == 1 else None
    if not isinstance(result, dict):
        return None
    if errors := [result[name] for name in _ERROR_FIELDS if result.get(name)]:
        return as_text(result if errors[0] is True else errors[0])
    if (
        any(_FAILED_STATUS.fullmatch(str(result[n])) for n in _STATUS_FIELDS if n in result)
        or result.get("ok") is False
        or result.get("success") is False
    ):
        return as_text(result)
    inner = [result[name] for name in _WRAPPERS if name in result]
    is_wrapper = len(result) <= 2 or result.get("type") == "text"  # the second is MCP's
    return error_in(inner[0]) if inner and is_wrapper else None


def by_position(values: list[Any]) -> dict[str, Any]:
    """Arguments that a record lists without names. A lone object's fields are its arguments."""
    if len(values) == 1 and isinstance(values[0], dict):
        return values[0]
    return {str(position): value for position, value in enumerate(values)}


def _arg_names(template: str | None) -> set[str]:
    return {path.split(".")[1] for path in paths(template) if path.startswith("args.")}


def _package(qualified: str) -> str:
    return qualified.partition(".")[0]
