"""Sees each call before it is made, and says which fault strikes it."""

import sys
import threading
from collections.abc import Callable
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any

from specaudit.recorder import actors
from specaudit.recorder.facts import Request, ToolCall, Try
from specaudit.recorder.faults import delays
from specaudit.recorder.faults.orders import Cancelled, Fired, Injection, Orders, Timed, target_of
from specaudit.recorder.faults.safety import Safety, family
from specaudit.recorder.meaning import is_read
from specaudit.recorder.patches import Patches
from specaudit.recorder.seam import Fault

Point = Request | ToolCall | Try


@dataclass
class _Armed:
    """An injection, and how far this process has come with it."""

    index: int
    injection: Injection
    seen: int = 0
    fired: int = 0
    struck: object = None  # what the call that it struck has in common with its retries

    def strikes(self, fact: Point, actor: str) -> bool:
        injection = self.injection
        if injection.target != target_of(fact):
            return False
        if self.fired:
            return self.fired < injection.times and self.struck == self._identity(fact)
        if injection.actor not in (None, actor):
            return False
        self.seen += 1
        self.struck = self._identity(fact)
        return self.seen == injection.number

    def _identity(self, fact: Point) -> object:
        if isinstance(fact, Request):
            if self.injection.is_refusal:
                return fact.masked
            # With no key, one lost reply has already done all the harm that it can.
            return fact.key or fact.id
        return fact.args if isinstance(fact, ToolCall) else fact.id


class Injector:
    """The recorder's `seam.injector`, for one run."""

    def __init__(self, orders: Orders, patches: Patches) -> None:
        self._orders = orders
        self._patches = patches
        self._safety = Safety(orders)
        self._safety.guard_early_connections(patches)
        self._armed = [_Armed(*each) for each in enumerate(orders.scenario)]
        self._lock = threading.RLock()
        self._hurried: set[str] = set()  # the actors whose backoff is not waited for
        self._resume: Fired | None = None  # a resume that is due
        if any(injection.times > 1 for injection in orders.scenario):
            delays.skip_sleeps(patches, lambda: actors.name() in self._hurried)
        if any(injection.kind == "resume" for injection in orders.scenario):
            patches.when_imported("langgraph.pregel.main", self._tap_resumes)

    def __call__(self, fact: object) -> Fault | None:
        if not self._safety.allows(fact):
            return Fault("refuse")
        if not isinstance(fact, Point):
            return None
        actor = actors.name()
        with self._lock:
            self._hurried.discard(actor)
            struck = [armed for armed in self._armed if armed.strikes(fact, actor)]
            if struck and not self._fired_elsewhere(struck[0]):
                struck[0].fired += 1
                if struck[0].fired > 1:
                    self._hurried.add(actor)
                return self._fault(struck[0], fact)
        if isinstance(fact, Request) and not is_read(fact, self._orders.policy):
            # With no delay. It has the receipt read, whether or not the program reads it.
            return Fault("slow", then=partial(self._look_for_timers, fact))
        return None

    def _look_for_timers(self, request: Request) -> None:
        """A thread that only waits for a deadline leaves no trace in a clean run's record."""
        if self._orders.is_first and delays.is_timer_running():
            self._orders.note(Timed(request.id))

    def _fired_elsewhere(self, armed: _Armed) -> bool:
        """Whether another process of the run has already injected it."""
        return sum(n.index == armed.index for n in self._orders.read_notes(Fired)) > armed.fired

    def _fault(self, armed: _Armed, fact: Point) -> Fault | None:
        fired = Fired(fact.id, armed.index)
        kind = armed.injection.kind
        if isinstance(fact, Try):
            return self._node_fault(kind, fired)
        if armed.injection.is_refusal:
            self._orders.note(fired)
            return Fault("unavailable", status=int(kind))
        if kind == "slow":  # a call that is cancelled before its reply has been slow enough
            self._orders.note(fired)
            return Fault("slow", then=partial(self._slow, fact))

        def once_applied() -> Fault | None:
            self._orders.note(fired)
            if kind == "crash":
                self._crash()
            return Fault("gateway" if kind == "504" else "reset" if kind == "reset" else "timeout")

        return Fault("slow", then=once_applied)

    def _node_fault(self, kind: str, fired: Fired) -> Fault | None:
        error = sys.exception()
        if kind == "retry" and error is None:
            self._orders.note(fired)
            return Fault("reset")
        if kind == "resume" and "Interrupt" in type(error).__name__:
            self._resume = fired
        return None

    def _slow(self, fact: Point) -> Fault:
        delays.on_cancel(partial(self._orders.note, Cancelled(fact.id)))
        timeout = fact.timeout if isinstance(fact, Request) else None
        is_shared = self._orders.has_processes
        return Fault("slow", delays.hold(timeout, self._orders.clean_seconds, is_shared))

    def _crash(self) -> None:
        import psutil

        this = psutil.Process()
        for process in sorted(family(self._orders.runner), key=lambda each: each == this):
            with suppress(psutil.Error):
                process.kill()

    def _tap_resumes(self, module: Any) -> None:
        """A real resume, since only that knows which `@task` results are saved and reused."""

        def stream(original: Callable[..., Any], graph: Any, *args: Any, **kwargs: Any) -> Any:
            try:
                yield from original(graph, *args, **kwargs)
            finally:
                if again := self._resume_call(graph, *args, **kwargs):
                    for _ in original(graph, **again):
                        pass

        async def astream(original: Callable[..., Any], graph: Any, *args: Any, **kw: Any) -> Any:
            try:
                async with aclosing(original(graph, *args, **kw)) as chunks:
                    async for chunk in chunks:
                        yield chunk
            finally:
                if again := self._resume_call(graph, *args, **kw):
                    async for _ in original(graph, **again):
                        pass

        self._patches.around(module.Pregel, "stream", stream)
        self._patches.around(module.Pregel, "astream", astream)

    def _resume_call(self, graph: Any, input: Any, config: Any = None, **kw: Any) -> Any:
        """The arguments that resume a graph which has just paused. No answer is given to it."""
        if self._resume is None or actors.frames.get() is not None:
            return None  # it is not time yet, or this is a subgraph
        self._orders.note(self._resume)
        self._resume = None
        if not graph.checkpointer or not config:
            return None
        thread = {k: v for k, v in config.get("configurable", {}).items() if k != "checkpoint_id"}
        return {**kw, "input": None, "config": {**config, "configurable": thread}}
