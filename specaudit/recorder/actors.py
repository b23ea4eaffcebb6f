"""Knows who runs the code at hand, and inside what.

The actor is a process, thread, task or job. The frame is the innermost try of a node, call of a
tool or attempt of a retry. The branch is the innermost block of `specaudit.fork`. `stamp` writes
all three on a fact.
"""

import os
import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import lru_cache
from time import time
from typing import Any, NamedTuple, Self, TypeVar
from weakref import WeakKeyDictionary
from zlib import crc32

import msgspec

from specaudit.recorder import loops, marks, source
from specaudit.recorder.facts import (
    Act,
    Actor,
    ActorKind,
    AnyCall,
    Connection,
    End,
    Raised,
    Request,
    RetryAttempt,
)
from specaudit.recorder.failures import errors_of
from specaudit.recorder.log import kept, log

_DEEPEST = 24  # a task that always starts the next must not make an endless line of parents
_MOST_LINES = 60
A = TypeVar("A", bound=Act)


class Block(msgspec.Struct, eq=False):
    """A frame, fork or branch that code can run inside."""

    id: str
    open: bool = True
    outer: "Block | None" = None


class LiveFrame(Block):
    """A try of a task, a call of a tool, or an attempt of a retry loop."""

    loop: Any = None  # LangGraph's loop around it, while it is open
    error: BaseException | None = None  # also one that a tool turned into its result
    wrote_state: bool = False


_UNSET = Block("")


class Blocks:
    """The innermost block of one kind. It follows the program into its threads and children."""

    def __init__(self, name: str) -> None:
        self._variable: ContextVar[Block | None] = ContextVar(name, default=_UNSET)
        self.of_threads: WeakKeyDictionary[threading.Thread, Block | None] = WeakKeyDictionary()
        self.of_process: Block | None = None
        self._was_entered = False  # many programs never open a block

    def get(self) -> Block | None:
        """The block around the running code. A task or job stays in the one that started it."""
        if not (self._was_entered or self.of_process):
            return None
        if (block := self._variable.get()) is not _UNSET:
            return block
        # A thread that outlives the block that started it may be working for another by now.
        block = self.of_threads.get(threading.current_thread(), self.of_process)
        while block and not block.open:
            block = block.outer
        return block

    def get_id(self) -> str | None:
        """That block's id."""
        return block.id if (block := self.get()) else None

    def has_thread_in(self, block: Block) -> bool:
        """A daemon may be a worker that serves others next, but any other is still at its work."""
        threads = (thread for thread in threading.enumerate() if not thread.daemon)
        return any(self.of_threads.get(thread) is block for thread in threads)

    def is_unset(self) -> bool:
        """Whether no block was entered in this context, nor carried into it."""
        return self._variable.get() is _UNSET

    @contextmanager
    def inside(self, block: Block) -> Iterator[None]:
        """Open a block around some code."""
        block.outer = self.get()
        while block.outer and not block.outer.open:  # or a chain of tasks would keep them all
            block.outer = block.outer.outer
        try:
            with self.resumed(block):
                yield
        finally:
            block.open = False

    @contextmanager
    def resumed(self, block: Block | None) -> Iterator[None]:
        """Run code for a block that was opened elsewhere."""
        self._was_entered |= block is not None
        before = self._variable.get()
        self._variable.set(block)
        try:
            yield
        finally:
            self._variable.set(before)  # not `reset`: another context may close a generator


frames = Blocks("specaudit_frame")
branches = Blocks("specaudit_branch")
_in_graphs: set[LiveFrame] = set()


def graph_loop() -> Any:
    """LangGraph's loop around the running code, if any."""
    return getattr(frames.get(), "loop", None)


def is_adrift() -> bool:
    """Whether code with no frame may be working for a node, on a thread that we cannot follow."""
    is_main = threading.current_thread() is threading.main_thread()
    return bool(_in_graphs) and frames.is_unset() and not is_main


@contextmanager
def in_frame(frame: LiveFrame, end: Callable[[LiveFrame], End] | None = None) -> Iterator[None]:
    """Run code inside a frame, and record its end."""
    if frame.loop is not None:
        _in_graphs.add(frame)
    try:
        with frames.inside(frame):
            yield
    except BaseException as error:
        frame.error = error
        raise
    finally:
        _in_graphs.discard(frame)
        with log.guard("the end of a call or a try"):
            log.write(end(frame) if end else ending(frame.id, frame.error))
        frame.error = frame.loop = None  # a thread that it started may keep the frame for long


def ending(of: str, error: BaseException | None) -> End:
    """How something ended. An error's message is left out, since it may quote a secret."""
    kinds = {kind.__name__ for kind in type(error).__mro__}
    if error is None or "ParentCommand" in kinds:
        return End(of=of)
    if "GraphBubbleUp" in kinds:
        return End(of=of, how="interrupted")
    if kinds & {"CancelledError", "Cancelled", "GeneratorExit"}:
        return End(of=of, how="cancelled")
    return End(of=of, how="raised", errors=errors_of(error))


class Origin(msgspec.Struct, frozen=True):
    """Where work in another process came from."""

    name: str = "main"
    parent: str | None = None
    frame: str | None = None
    branch: str | None = None
    child: str | None = None
    lines: tuple[str, ...] = ()

    def as_text(self) -> str:
        """For a variable or a pickle, which a Python that lacks specaudit must be able to load."""
        return msgspec.json.encode(self).decode()

    @classmethod
    def from_text(cls, text: str) -> Self:
        return msgspec.json.decode(text, type=cls)


class Errand(NamedTuple):
    """An item that a graph's node put in a queue. A worker's requests for it are the node's."""

    item: int  # its `id`
    sender: "LiveActor"
    frame: str | None
    recording: int


class LiveActor:
    """An actor. Most never act, so its fact is written only when it is needed."""

    def __init__(
        self, fact: Actor, lines: tuple[str, ...], parent: "LiveActor | None" = None
    ) -> None:
        fact.started, fact.at = time(), lines[0] if lines else None
        self._fact = fact
        self.lines = lines  # of the stack that started it
        self._parent = parent
        self._depth: int = parent._depth + 1 if parent else 0
        self._counts: Counter[str] | None = None
        self._written = 0
        self.first_call: str | None = None
        self.started_in: list[marks.FirstCalls] = []  # the passes that it works for
        self.queue = 0  # the `id` of the queue that it last took an item from
        self.errand: Errand | None = None  # who put that item there, if a graph's node did

    @property
    def name(self) -> str:
        return self._fact.name

    def id(self) -> str:
        """Its id, which every open record can then look up."""
        if self._written != log.attached:
            self._fact.id = self._fact.id or log.new_id()
            if self._parent:
                self._fact.parent = self._parent.id()
            log.write(self._fact)
            self._written = log.attached
        return self._fact.id

    def raised(self) -> None:
        """Record that a job or a task ended in an error, which its future now holds."""
        if self.first_call and self._written == log.attached:
            log.write(Raised(since=self.first_call))

    def descends_from(self, other: "LiveActor") -> bool:
        """Whether the other is this actor, or started it through any number of others."""
        return self is other or bool(self._parent and self._parent.descends_from(other))

    def next_name(self, kind: str) -> str:
        """The name of the next actor of this kind that it starts."""
        counts = self._counts = self._counts or Counter()
        counts[kind] += 1
        return f"{self._fact.name}/{kind}-{counts[kind]}"

    def start(self, kind: ActorKind, lines: tuple[str, ...] = (), name: str = "") -> "LiveActor":
        """An actor that this one starts."""
        parent = self._parent if self._parent and self._depth >= _DEEPEST else self
        fact = Actor(id="", kind=kind, name=name or parent.next_name(kind), frame=frames.get_id())
        return LiveActor(fact, lines, parent)


_process = LiveActor(Actor(id="", kind="process", name="main"), ())
running: WeakKeyDictionary[Any, LiveActor] = WeakKeyDictionary()  # by thread or task


def _task() -> Any:
    events = sys.modules.get("_asyncio")
    loop = events and events._get_running_loop()
    return sys.modules["asyncio.tasks"].current_task(loop) if loop else None


def _who(task: Any) -> LiveActor:
    runner = task or threading.current_thread()
    if (who := running.get(runner)) is None:  # we did not see it start
        parent = _who(None) if task else _process
        who = parent.start("task" if task else "thread", name=parent.next_name("worker"))
        running[runner] = who
    return who


def _look() -> tuple[LiveActor, source.Stack, tuple[str, ...]]:
    """The running actor, its stack, and the program's lines on that and on its parents'."""
    task = _task()
    who = _who(task)
    stack = source.stack(getattr(task.get_coro(), "cr_frame", None) if task else None)
    return who, stack, (stack.lines + who.lines)[:_MOST_LINES]


def current() -> LiveActor:
    """The running actor."""
    return _who(_task())


def name() -> str:
    """The running actor's name, which is the same in each run of the program."""
    return current().name


def spawn(kind: ActorKind) -> LiveActor:
    """An actor that the running code is about to start."""
    who, stack, lines = _look()
    started = who.start(kind, lines)
    started.started_in = (marks.passes_of(stack.frames) + who.started_in)[:_DEEPEST]
    return started


@contextmanager
def _running_as(who: LiveActor) -> Iterator[None]:
    runner, before = _task() or threading.current_thread(), current()
    running[runner] = who
    try:
        yield
    finally:
        running[runner] = before


@contextmanager
def acting_as(kind: ActorKind, name: str = "") -> Iterator[None]:
    """Run code as an actor of its own, such as a test."""
    with _running_as(current().start(kind, name=kept(name))):
        yield


def as_job(function: Callable[..., Any], who: LiveActor) -> Callable[..., Any]:
    """The function, made to run on another thread in the frame and branch that are open here."""
    frame, branch = frames.get(), branches.get()

    def job(*args: Any, **kwargs: Any) -> Any:
        with _running_as(who), frames.resumed(frame), branches.resumed(branch):
            return function(*args, **kwargs)

    return job


def origin(kind: ActorKind, child: str | None = None) -> Origin:
    """What to hand over to a process or a job in one, which the running code is about to start."""
    who, _, lines = _look()
    return Origin(who.next_name(kind), who.id(), frames.get_id(), branches.get_id(), child, lines)


def _actor_and_blocks(
    origin: Origin, kind: ActorKind
) -> tuple[LiveActor, Block | None, Block | None]:
    fact = Actor(id="", kind=kind, name=origin.name, parent=origin.parent, frame=origin.frame)
    frame, branch = (Block(id) if id else None for id in (origin.frame, origin.branch))
    return LiveActor(fact, origin.lines), frame, branch


def become(origin: Origin) -> None:
    """Make this process, and the running thread, the actor that `origin` describes."""
    global _process
    _process, frames.of_process, branches.of_process = _actor_and_blocks(origin, "process")
    running.clear()
    running[threading.current_thread()] = running[threading.main_thread()] = _process


@contextmanager
def working_for(origin: Origin) -> Iterator[None]:
    """Run a job that another process submitted."""
    who, frame, branch = _actor_and_blocks(origin, "job")
    with _running_as(who), frames.resumed(frame), branches.resumed(branch):
        yield


def stamp(act: A) -> A:
    """Fill in who does an act, and where."""
    who, stack, lines = _look()
    act.actor, act.frame, act.branch = who.id(), frames.get_id(), branches.get_id()
    act.at = lines[0] if lines else stack.installed
    if (errand := who.errand) and isinstance(act, (Request, RetryAttempt)):
        act.frame = act.frame or (errand.frame if errand.recording == log.attached else None)
    if isinstance(act, AnyCall):
        act.stack = _stack_digest(lines or (act.at or "",))
        act.handling = type(error).__name__ if (error := sys.exception()) else None
        act.loop = loops.retry_loop(stack.frames)
        marks.watch_for_errors(stack.frames, act.actor, act.id, who.started_in)
        who.first_call = who.first_call or act.id
    if stack.callee and isinstance(act, (Request, Connection)):
        act.client = act.client or source.package_of(stack.callee)
        if isinstance(act, Request):
            act.call = marks.mark_of(stack.callee).id
    return act


@lru_cache(maxsize=1024)
def _stack_digest(lines: tuple[str, ...]) -> str:
    return f"{crc32(' '.join(lines).encode()):08x}"


_forking: Origin | None = None


def _before_fork() -> None:
    global _forking
    _forking = origin("process") if log.files else None


def _after_fork() -> None:
    if _forking:
        become(_forking)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_child=_after_fork)
