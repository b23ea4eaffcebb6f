"""What `provoke` asks of one run, and the notes that the run leaves for it."""

import os
import re
from typing import Literal, Self, TypeVar, cast

import msgspec
from msgspec import Struct

from specaudit.config.policy import Policy
from specaudit.errors import UsageError
from specaudit.recorder.facts import Request, ToolCall, Try
from specaudit.recorder.meaning import effect_of

ORDERS_VARIABLE = "SPECAUDIT_PROVOKE"

Kind = Literal["timeout", "reset", "402", "409", "503", "504", "slow", "crash", "retry", "resume"]
# What each does to a call, in the words of a finding.
KINDS: dict[Kind, str] = {
    "timeout": "the reply to {} is lost",
    "reset": "the connection drops after {} has applied",
    "402": "{} is declined with a 402",
    "409": "{} is turned down with a 409",
    "503": "{} is refused",
    "504": "{} applies but a gateway answers 504",
    "slow": "the reply to {} is slow",
    "crash": "the program crashes after {} and is started again",
    "retry": "the {} is retried",
    "resume": "the {} is resumed",
}

_NAME = re.compile(rf"({'|'.join(KINDS)})(?:\*([1-9]\d?))? (.+?)(?: #([1-9]\d*))?(?: @(main\S*))?")


class Injection(Struct, frozen=True, omit_defaults=True):
    """One fault at one point: the `number`th call of `target`, by `actor` or else by anyone."""

    kind: Kind
    target: str
    number: int = 1
    actor: str | None = None
    times: int = 1  # it also strikes the retries of that call, up to this many attempts in all

    def __str__(self) -> str:
        times = f"*{self.times}" if self.times > 1 else ""
        number = f" #{self.number}" if self.number > 1 else ""
        actor = f" @{self.actor}" if self.actor else ""
        return f"{self.kind}{times} {self.target}{number}{actor}"

    @property
    def is_refusal(self) -> bool:
        """Whether the call that it strikes does not apply."""
        return self.kind in ("402", "409", "503")

    def at_most(self, times: int) -> Self:
        return msgspec.structs.replace(self, times=max(min(self.times, times), 1))

    @classmethod
    def named(cls, name: str) -> Self:
        found = _NAME.fullmatch(name.strip())
        if found is None:
            raise UsageError(
                f"{name!r} is not the name of a fault: write one of {', '.join(KINDS)} and then "
                "the call, as in 'timeout POST 127.0.0.1/charge'"
            )
        kind, times, target, number, actor = found.groups()
        return cls(cast(Kind, kind), target, int(number or 1), actor, int(times or 1))


# One injection, or a first and then a second in the failure path that the first uncovers.
Scenario = tuple[Injection, ...]


def name_of(scenario: Scenario) -> str:
    return " + ".join(map(str, scenario))


def scenario_named(name: str) -> Scenario:
    return tuple(map(Injection.named, name.split(" + ")))


def target_of(fact: Request | ToolCall | Try) -> str:
    """What an injection calls this request, tool or node."""
    if isinstance(fact, Request):
        return effect_of(fact)
    return fact.tool if isinstance(fact, ToolCall) else f"node {fact.node}"


class AboutCall(Struct, tag=True):
    call: str  # its fact's id


class Fired(AboutCall):
    """The scenario's injection at `index` struck this call."""

    index: int


class Cancelled(AboutCall):
    """The task that was waiting for a slow reply was cancelled."""


class Timed(AboutCall):
    """A timer was running beside this call, so a slow reply may set something off."""


class Needed(Struct, tag=True, frozen=True):
    """The program reached for a place that nobody called disposable."""

    place: str
    what: Literal["read", "write", "connection", "program"]
    at: str | None = None


class Owned(Struct, tag=True):
    """A server that the command started listens at this place."""

    place: str


class Started(Struct, tag=True):
    """A Python process of the run."""

    pid: int


Note = Fired | Cancelled | Timed | Needed | Owned | Started
N = TypeVar("N")


class Orders(Struct, frozen=True):
    """All that the processes of one run need to know."""

    stem: str  # of the paths of the orders, and of the notes that the processes append to
    runner: int  # the process that they descend from
    disposable: tuple[str, ...] = ()
    allow_reads: tuple[str, ...] = ()
    policy: Policy = Policy()
    scenario: Scenario = ()
    is_first: bool = True  # only the first run may use what no tap can see into, as any run would
    clean_seconds: float = 0  # from the first call of a clean run to its last
    has_processes: bool = False  # a clean run has more than one

    # The recorder sees both files being used. As logs, they are never taken for the program's work.

    @property
    def notes(self) -> str:
        return f"{self.stem}.notes.log"

    def save(self) -> str:
        """Write them where other processes can read them. Returns the path."""
        path = f"{self.stem}.orders.log"
        with open(path, "wb") as stream:
            stream.write(msgspec.json.encode(self))
        return path

    @classmethod
    def load(cls, path: str) -> Self:
        with open(path, "rb") as stream:
            return msgspec.json.decode(stream.read(), type=cls)

    def needs(self) -> list[Needed]:
        """A program may knock at its own server's port before that server is up: that is none."""
        own = {note.place for note in self.read_notes(Owned)}
        return [note for note in self.read_notes(Needed) if note.place not in own]

    def note(self, note: Note) -> None:
        descriptor = os.open(self.notes, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, msgspec.json.encode(note) + b"\n")
        finally:
            os.close(descriptor)

    def read_notes(self, kind: type[N]) -> list[N]:
        if not os.path.exists(self.notes):
            return []
        with open(self.notes, "rb") as stream:
            notes = msgspec.json.Decoder(Note).decode_lines(stream.read())
        return [note for note in notes if isinstance(note, kind)]
