"""A resource while scopes are using it: what is there for good, and the writes on top of that."""

from dataclasses import dataclass, field

from specaudit.guard.scope import Scope
from specaudit.guard.stores import Stored


@dataclass(eq=False, slots=True)
class Layer:
    """One write."""

    version: str
    value: Stored
    position: int
    turn: int = 0  # the resource's, when it was written
    shared: bool = False  # a sibling wrote the same value, so their versions are the same
    vanished: bool = False

    @property
    def alias(self) -> str:
        """A version that names no write.

        A read's source is the latest write of its version. Where a loser shares the version, and
        other scopes write in between, the auditor would blame the reader for that loser's copy.
        """
        return f"{self.version} (kept)" if self.shared else self.version


@dataclass(eq=False)
class Resource:
    name: str
    base: Layer  # the latest write that no rollback can take back
    shown: Layer  # what the store holds
    stacks: dict[Scope, list[Layer]] = field(default_factory=dict)  # of each scope that uses it
    strays: list[Stored] = field(default_factory=list)  # values of ours that the store may hold
    unsure: bool = False  # a write was cut short, and the store may hold it in any form
    in_vault: bool = False
    epoch: int = 0  # how often a write has become final
    informed_at: int = 0  # the position of the last such write by somebody who had read it
    read_by_trunk: bool = False
    writer: Scope | None = None
    turn: int = 0  # how often the scope that writes to it has changed

    def seen_by(self, scope: Scope | None) -> Layer:
        """A scope sees its own branches' writes at once, and another's only after the merge."""
        stack = self.stacks.get(scope) if scope else None
        while stack and stack[-1].vanished:
            stack.pop()
        return stack[-1] if stack and stack[-1].position > self.base.position else self.base

    def top(self) -> Layer:
        """What the store should hold."""
        return max(map(self.seen_by, [None, *self.stacks]), key=position_of)

    def confirm(self) -> None:
        """The store is known to hold `shown`."""
        self.strays.clear()
        self.unsure = False

    def pass_turn(self, writer: Scope | None) -> None:
        self.turn += writer is not self.writer
        self.writer = writer

    def make_final(self, layer: Layer, *, informed: bool) -> None:
        self.epoch += 1
        if informed:
            self.informed_at = max(self.informed_at, layer.position)
        self.base = max(self.base, layer, key=position_of)


@dataclass(slots=True)
class Touch:
    """What one branch, with its nested winners, has done to one resource."""

    layers: list[Layer] = field(default_factory=list)
    last: Layer | None = None
    read_in: int | None = None  # the epoch that its writes rest on
    untraceable: bool = False  # it read a value that the journal cannot pin on one writer

    def add(self, layer: Layer) -> None:
        self.layers.append(layer)
        self.last = max(self.last or layer, layer, key=position_of)

    def absorb(self, other: "Touch") -> None:
        for layer in other.layers:
            self.add(layer)
        epochs = [epoch for epoch in (self.read_in, other.read_in) if epoch is not None]
        self.read_in = min(epochs, default=None)
        self.untraceable |= other.untraceable

    def is_overtaken(self, resource: Resource) -> bool:
        """Whether a write from outside its scope became final, and one of the two missed the other.

        Two writes by sides that never read the resource do not clash: the later one stands.
        """
        if not self.layers:
            return self.untraceable
        stale = self.read_in not in (None, resource.epoch)
        unseen = min(map(position_of, self.layers)) < resource.informed_at
        return stale or unseen or self.untraceable


def position_of(layer: Layer) -> int:
    return layer.position
