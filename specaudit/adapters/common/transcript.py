"""What a run did, in terms that every framework shares. Each source fills in a transcript."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple, Self

from msgspec import Struct, structs

from specaudit.adapters.common.templates import Unreadable, UnresolvedError, fill
from specaudit.adapters.common.tools import Args, Ending, Tool
from specaudit.config import Policy
from specaudit.errors import Problem
from specaudit.journal.events import Event, Outcome, Read, Write

MAX_NESTING = 500  # of spans, or of tasks and calls
TOO_DEEP = f"work is nested deeper than the limit of {MAX_NESTING} levels, so reading stopped here"


class Place(Struct, frozen=True, gc=False):
    """Where in the record something happened, and where that is in the framework's words."""

    file: str
    line: int
    ts: float | None = None
    origin: str = ""
    at: str | None = None  # the program's own file and line
    order: int = 0  # acts are put in this order; those that tie stay as they were added

    def noting(self, detail: str) -> "Place":
        """The same place, with this added to its origin."""
        return structs.replace(self, origin=self.origin + detail)


class Cause(NamedTuple):
    """Why a call ran again or was left behind, in its framework's words, and how to prevent it."""

    why: str
    remedy: str | None = None


@dataclass(eq=False, slots=True)
class Unit:
    """A thread or a workflow, or a group of branches inside one."""

    name: str
    parent: "Branch | None" = None
    winners: list[str] | None = None
    speculative: bool = False  # its branches compete, and each knows that it may lose
    scope: str = field(init=False)  # the name of the thread or workflow

    def __post_init__(self) -> None:
        self.scope = self.name if self.parent is None else self.parent.unit.scope

    def add_kept(self, name: str) -> "Branch":
        """A new branch that wins, in a unit whose branches do not compete."""
        self.winners = self.winners or []
        self.winners.append(name)
        return Branch(self, name)


@dataclass(eq=False, slots=True)
class Branch:
    """A timeline or a candidate. A timeline is renamed once it is known to be abandoned."""

    unit: Unit
    name: str
    cause: Cause | None = None  # why it lost, for its calls that have no cause of their own
    # Work that failed for good must undo only its compensable calls. The rest count as its heir's.
    heir: "Branch | None" = None

    @classmethod
    def kept(cls, unit: Unit) -> "Branch":
        """The timeline that a thread or a workflow went on with. It has the unit's name."""
        return cls(unit, unit.name)

    @property
    def lost(self) -> bool:
        """Whether it, or a branch that it is part of, did not win."""
        winners, parent = self.unit.winners, self.unit.parent
        return (winners is not None and self.name not in winners) or bool(parent and parent.lost)


Verdict = Literal["meant", "unmeant", "unexplained", "reworded"]


class Call(Struct, eq=False):
    """One attempt to call a tool, or one request."""

    place: Place
    actor: Branch | None
    tool: Tool
    args: Args
    ids: dict[str, Any]  # the framework's own names for it, which templates may use
    identity: str
    nth: int = 0  # how many equal calls its caller knew to have succeeded
    lane: str = ""  # which of several equal calls in one turn it was made inside
    ending: Ending | None = None  # set by `end`
    outcome: Outcome = "unknown"  # the same, but a source may overrule it by what the wire showed
    earlier: "Call | None" = None  # the call that it follows, and may repeat
    verdict: Verdict | None = None  # on that; `repeats.py` explains them
    cause: Cause | None = None
    rerun_by: str | None = None  # what would make it again, such as "a resume of the node pay"
    key: str | None = None  # an idempotency key that the record shows, which needs no template
    receipt: str | None = None  # the same, for the service's id of what it did
    undoes: "Call | None" = None  # the call that it names, where the record shows that
    accessor: Branch | None = None  # the branch of its reads and writes, if not its actor

    @property
    def call_key(self) -> tuple[str, str, str]:
        """What equal calls have in common."""
        return self.tool.effect, self.identity, self.lane

    @property
    def is_incomparable(self) -> bool:
        """Whether the record lacks its args, and the policy has no other way to identify it."""
        return isinstance(self.args, Unreadable) and self.tool.entry.identity is None

    def end(self, ending: Ending | None) -> None:
        """Note how it ended, and so what can be said of its effect."""
        self.ending, self.outcome = ending, self.tool.outcome(ending)

    def again(self, place: Place, ending: Ending | None) -> Self:
        """Another attempt of the same call, on which no verdict has been passed."""
        attempt = structs.replace(self, place=place, earlier=None, verdict=None, cause=None)
        attempt.end(ending)
        return attempt

    def fill(self, template: str) -> Any:
        """What one of the policy's templates gives for this call."""
        result, branch = self.ending and self.ending.result, self.actor and self.actor.name
        return fill(template, {**self.ids, "args": self.args, "result": result, "branch": branch})


class Return(NamedTuple):
    """The moment at which a call ended."""

    place: Place
    call: Call


class Start(NamedTuple):
    """A candidate began."""

    place: Place
    branch: Branch


class Decision(NamedTuple):
    """A fan-out's winners became known."""

    place: Place
    unit: Unit


class Verbatim(NamedTuple):
    """A journal line as it stands. It is only given its actor's names."""

    place: Place
    actor: Branch | None
    event: Event


Act = Call | Return | Start | Decision | Verbatim


@dataclass
class Survey:
    """What a record shows beside calls, from which `init` drafts a policy."""

    fan_outs: dict[str, list[str]] = field(default_factory=dict)  # with their inputs' names
    rerun_nodes: dict[str, str | None] = field(default_factory=dict)  # with their source lines
    callers: set[str] = field(default_factory=set)  # tools that call other tools
    declared: set[str] = field(default_factory=set)  # `[speculation]` tables that applied

    def saw_fan_out(self, name: str, given: Any) -> None:
        """Note that several of this node or type ran side by side."""
        self.fan_outs.setdefault(name, list(given) if isinstance(given, dict) else [])


class Transcript:
    """The acts of one history, with its problems and blind spots."""

    def __init__(self, source: str, file: str, policy: Policy) -> None:
        self.source = source
        self.file = file
        self.policy = policy
        self.acts: list[Act] = []
        self.blind_spots: dict[str, None] = {}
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
        self.blind_spots[blind_spot] = None

    def tool(self, name: str) -> Tool:
        """The tool of that name, under the policy."""
        if name not in self._tools:
            self._tools[name] = Tool(name, self.policy)
        return self._tools[name]

    def assume(self, tool: Tool, **settings: Any) -> None:
        """Give a tool a class that its policy lacks. That holds for all its calls so far too."""
        for one in (tool, self.tool(tool.effect)):
            one.entry, one.is_assumed = structs.replace(one.entry, **settings), True

    def unit(self, name: str, parent: Branch | None = None) -> Unit:
        """A new thread or workflow or, under a parent, a speculative fan-out."""
        name = self._unique(name)
        return Unit(name, parent, None if parent else [name], speculative=parent is not None)

    def side_by_side(self, name: str, parent: Branch) -> Unit:
        """A new unit whose branches do not compete. Add each with `Unit.add_kept`."""
        return Unit(self._unique(f"{parent.unit.scope}/{name}"), parent, [])

    def discarded(self, parent: Branch, name: str, cause: Cause) -> Branch:
        """A lost branch for work that was thrown away, as by a guardrail or a rewind."""
        unit = parent.unit if parent.unit.parent is None else self.side_by_side(name, parent)
        return Branch(unit, name, cause)

    def given_up(self, parent: Branch, name: str, cause: Cause) -> Branch:
        """The same for work that failed for good, which must undo only what it can."""
        branch = self.discarded(parent, name, cause)
        branch.heir = parent
        return branch

    def _unique(self, name: str) -> str:
        self._names[name] += 1
        return name if self._names[name] == 1 else self._unique(f"{name} #{self._names[name]}")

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
        return Call(place, actor, tool, args, ids, self.identify(place, tool, args, stand_in))

    def identify(self, place: Place, tool: Tool, args: Args, stand_in: str | None = None) -> str:
        """The identity of a call. It is an error if an effect's calls cannot be told apart."""
        try:
            return tool.identity(args)
        except UnresolvedError as error:
            needs_args = tool.entry.identity is not None or tool.entry.once_per == "history"
            if stand_in is not None and isinstance(args, Unreadable) and not needs_args:
                return stand_in
            if tool.matters:
                message = f"cannot tell which calls of {tool.name!r} are the same: {error}"
                self.complain(place, message)
            return f"call {len(self.acts)}"

    def lacks_args(self, call: Call, sign_of_repeat: str | None) -> None:
        """A call cannot be compared. That is an error only if something suggests a repeat."""
        name = call.tool.name
        if sign_of_repeat is None:
            self.add_blind_spot(f"whether calls of {name} repeat each other: {call.args}")
        else:
            message = f"{name!r} may have been repeated ({sign_of_repeat}), but {call.args}"
            self.complain(call.place, message)

    def end(self, call: Call, place: Place, ending: Ending) -> None:
        """Note how and where a call ended."""
        call.end(ending)
        if call.tool.needs_end_time:
            self.acts.append(Return(place, call))

    def add_line(self, place: Place, actor: Branch | None, event: Event) -> None:
        """Add a journal line that needs no policy, such as a rollback."""
        self.acts.append(Verbatim(place, actor, event))

    def add_access(
        self, place: Place, actor: Branch | None, resource: str, version: str | None, is_write: bool
    ) -> None:
        """Add a read or a write of shared state."""
        kind = Write if is_write else Read
        self.add_line(place, actor, kind(resource=resource, version=version))
