"""The span. Each stage of reading fills in its own group of a span's fields."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from msgspec import Struct

from specaudit.adapters.common.repeats import Memory
from specaudit.adapters.common.transcript import MAX_NESTING, Branch, Call, Place
from specaudit.adapters.otlp.frameworks import Keys, Role

if TYPE_CHECKING:
    from specaudit.adapters.otlp.langgraph import Task
    from specaudit.adapters.otlp.messages import Request
    from specaudit.adapters.otlp.trees import Run, Tree

LATER: Any = None  # stands in a field until a later stage sets it


class Event(NamedTuple):
    """Something that happened during a span."""

    name: str
    attributes: dict[str, Any]


class Failure(NamedTuple):
    """How a span failed."""

    errors: tuple[str, ...]  # what a policy's `failed_on` can name
    text: str = ""


CANCELLED = Failure(("CancelledError",))
CRASH = Failure((), "the process ended before its spans did")


class Span(Struct, eq=False):
    """A span. Times are in nanoseconds."""

    # From `exports`: what the file says.
    file: str
    line: int
    trace: str
    id: str
    parent_id: str | None
    name: str
    start: int
    end: int
    attributes: dict[str, Any]
    is_server: bool = False
    lost_attributes: bool = False  # the SDK dropped some, at its limit
    is_marked_ok: bool = False  # most spans that succeed leave their status unset
    events: Sequence[Event] = ()
    failure: Failure | None = None

    # From `attributes`: what it is.
    keys: Keys = LATER
    role: Role | None = None
    tool: str = ""  # the name of the tool that it calls
    call_id: str | None = None  # the id that a model gave that call
    conversation: str | None = None  # the session id in its attributes
    message: str | None = None  # the id of the queue's message that it handles

    # From `trees`: where it is.
    parent: "Span | None" = None
    children: list["Span"] = []
    tree: "Tree" = LATER
    run: "Run" = LATER
    own_task: "Task | None" = None  # the LangGraph task that it is a try of
    task: "Task | None" = None  # the same, or else the innermost one around it
    requests: "list[Request] | None" = None  # the calls that a model's reply asks for, if recorded

    # From `walk`: how things stood when it ran.
    order: int = 0  # of its start, among all starts and ends
    end_order: int = 0
    actor: Branch = LATER
    memory: Memory = LATER  # the successes that its work knows of
    has_calls: bool = False  # whether an effect was called inside it
    call: Call = LATER  # the last attempt, if it is a call
    numbered: Call | None = None  # what stands for that call in a `Memory`
    turn: "Span | None" = None  # the request to a model that came last before the call
    asked_in: "Span | None" = None  # the request whose reply had the call's id, or else `turn`
    restarts: int = 0  # how often the session's work had been begun again by then

    @property
    def label(self) -> str:
        """What a policy or a report calls it."""
        return self.own_task.node if self.own_task else self.tool or self.name

    def ancestors(self) -> Iterator["Span"]:
        """The spans around it, from its parent outwards."""
        outer = self.parent
        for _ in range(MAX_NESTING):  # in a damaged file, parents may form a loop
            if outer is None:
                return
            yield outer
            outer = outer.parent

    def descendants(self) -> Iterator["Span"]:
        """The spans inside it, down to the nearest tool spans."""
        waiting = list(self.children)
        while waiting:
            yield (span := waiting.pop())
            if not span.tool:
                waiting += span.children

    def tool_around(self) -> "Span | None":
        """The nearest tool span around it."""
        return next((outer for outer in self.ancestors() if outer.tool), None)

    def place(self, order: int = 0, *, at_end: bool = False) -> Place:
        """Where and when it starts or ends. Give an `order` if the walk has not yet reached it."""
        origin, session = f"trace {self.trace}, span {self.id}", self.tree.session.name
        if not origin.startswith(session):
            origin = f"{session}, {origin}"
        if self.task:
            origin += f", node {self.task.node}"
        at = None
        if source := self.keys.source:
            at = ":".join(str(self.attributes[key]) for key in source)
        if at_end:
            return Place(self.file, self.line, self.end / 1e9, origin, at, self.end_order)
        return Place(self.file, self.line, self.start / 1e9, origin, at, order or self.order)
