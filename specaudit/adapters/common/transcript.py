"""What a run did, in terms that every framework shares. Each adapter lays a transcript of acts."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from specaudit.adapters.common.templates import Unreadable, UnresolvedError
from specaudit.adapters.common.tools import Args, Ending, Tool
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.journal.events import Outcome

MAX_NESTING = 500  # of spans, or of tasks and calls
TOO_DEEP = f"work is nested deeper than the limit of {MAX_NESTING} levels, so reading stopped here"


class Place(NamedTuple):
    """Where in the record something happened, and where that is in the framework's words."""

    file: str
    line: int
    ts: float | None
    origin: str
    at: str | None = None
    order: int = 0  # acts are put in this order; those that tie stay as they were added


@dataclass(eq=False, slots=True)
class Unit:
    """A thread or a workflow, or a speculative fan-out inside one."""

    name: str
    parent: "Branch | None" = None
    winners: list[str] | None = None

    @property
    def scope(self) -> str:
        """The name of the thread or workflow."""
        return self.name if self.parent is None else self.parent.unit.scope


@dataclass(eq=False, slots=True)
class Branch:
    """A timeline or a candidate. A timeline is renamed once it is known to be abandoned."""

    unit: Unit
    name: str

    @classmethod
    def kept(cls, unit: Unit) -> "Branch":
        """The timeline that a thread or a workflow went on with. It bears that one's name."""
        return cls(unit, unit.name)

    @property
    def lost(self) -> bool:
        """Whether it, or a branch that it is part of, did not win."""
        winners, parent = self.unit.winners, self.unit.parent
        return (winners is not None and self.name not in winners) or bool(parent and parent.lost)


class Cause(NamedTuple):
    """Why a call ran again or was left behind, and what would prevent that."""

    why: str
    remedy: str | None = None


@dataclass(eq=False, slots=True)
class Call:
    """One attempt to call a tool."""

    place: Place
    actor: Branch | None
    tool: Tool
    args: Args
    ids: dict[str, Any]  # the framework's own names for it, which templates may use
    identity: str
    nth: int = 0  # how many equal calls were meant before it
    lane: str = ""  # which of several equal calls in one turn it was made inside
    ending: Ending | None = None
    cause: Cause | None = None

    @property
    def call_key(self) -> tuple[str, str, str]:
        """What equal calls have in common."""
        return self.tool.effect, self.identity, self.lane

    @property
    def outcome(self) -> Outcome:
        """What can be said of its effect."""
        return self.tool.outcome(self.ending)


class Return(NamedTuple):
    """The moment at which a call ended."""

    place: Place
    call: Call


class Access(NamedTuple):
    """A read or a write of shared state."""

    place: Place
    actor: Branch | None
    is_write: bool
    resource: str
    version: str | None


class Start(NamedTuple):
    """A candidate began."""

    place: Place
    branch: Branch


class Decision(NamedTuple):
    """A fan-out's winners became known."""

    place: Place
    unit: Unit


Act = Call | Return | Access | Start | Decision


@dataclass
class Survey:
    """What a record shows that a policy could speak of."""

    fan_outs: dict[str, list[str]] = field(default_factory=dict)  # with their inputs' names
    rerun_nodes: dict[str, str | None] = field(default_factory=dict)  # with their source lines
    callers: set[str] = field(default_factory=set)  # tools that call other tools
    declared: set[str] = field(default_factory=set)  # `[speculation]` tables that applied

    def saw_fan_out(self, name: str, given: Any) -> None:
        """Note that several of this node or type ran side by side."""
        self.fan_outs.setdefault(name, list(given) if isinstance(given, dict) else [])


class Transcript:
    """The acts of one history, and what could not be made out."""

    def __init__(self, source: str, file: str, policy: Policy) -> None:
        self.source = source
        self.file = file
        self.policy = policy
        self.acts: list[Act] = []
        self.blind_spots: list[str] = []
        self.survey = Survey()
        self._problems: dict[object, Problem] = {}
        self._tools: dict[str, Tool] = {}
        self._names: Counter[str] = Counter()

    @property
    def problems(self) -> list[Problem]:
        """What could not be audited."""
        return list(self._problems.values())

    def report(self, problem: Problem) -> None:
        """Note input that cannot be audited."""
        self._problems.setdefault(problem, problem)

    def complain(self, place: Place, message: str) -> None:
        """The same, but only at the first place that gives this message."""
        self._problems.setdefault(message, Problem(place.file, place.line, message))

    def add_blind_spot(self, blind_spot: str) -> None:
        """Note something that the record cannot show."""
        if blind_spot not in self.blind_spots:
            self.blind_spots.append(blind_spot)

    def tool(self, name: str) -> Tool:
        """The tool of that name, under the policy."""
        if name not in self._tools:
            self._tools[name] = Tool(name, self.policy)
        return self._tools[name]

    def unit(self, name: str, parent: Branch | None = None) -> Unit:
        """A new unit: a thread or workflow if it has no parent. A repeated name is numbered."""
        self._names[name] += 1
        if self._names[name] > 1:
            return self.unit(f"{name} #{self._names[name]}", parent)
        return Unit(name, parent, None if parent else [name])

    def call(
        self,
        place: Place,
        actor: Branch | None,
        name: str,
        args: Args,
        ids: dict[str, Any],
        stand_in: str | None = None,
    ) -> Call:
        """A call that is not yet added. `stand_in` identifies it if its arguments are unknown."""
        tool = self.tool(name)
        args = tool.name_args(args)
        needs_args = tool.entry.identity is not None or tool.entry.once_per == "history"
        try:
            identity = tool.identity(args)
        except UnresolvedError as error:
            if stand_in is not None and isinstance(args, Unreadable) and not needs_args:
                identity = stand_in
            else:
                identity = f"call {len(self.acts)}"
                if tool.matters:
                    message = f"cannot tell which calls of {name!r} are the same: {error}"
                    self.complain(place, message)
        return Call(place, actor, tool, args, ids, identity)

    def end(self, call: Call, place: Place, ending: Ending) -> None:
        """Note how a call ended."""
        call.ending = ending
        self.acts.append(Return(place, call))
