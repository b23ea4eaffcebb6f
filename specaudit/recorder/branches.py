"""`specaudit.fork`: marks a program's branches and its winners in the record.

Programs keep these calls in production, so nothing is imported until a recording is on.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

if TYPE_CHECKING:
    from specaudit.recorder import facts

Function = TypeVar("Function", bound=Callable[..., Any])


@contextmanager
def fork(name: object) -> Iterator[MarkedUnit]:
    """Mark a block that tries several branches and keeps some. It runs nothing itself."""
    if not _is_recording():
        yield MarkedUnit(None)
        return
    from specaudit.recorder import facts
    from specaudit.recorder.log import log

    fact = facts.ForkBlock(id=log.new_id(), name=_name(name))
    with _recorded(fact):
        yield MarkedUnit(fact.id)


class MarkedUnit:
    """What `fork` gives. It can be pickled, and so sent to another process."""

    def __init__(self, fork_id: str | None) -> None:
        self._id = fork_id

    def branch(self, name: object) -> _Marker:
        """Mark a block or a function as this branch's work. A name used again is that branch."""
        return _Marker(partial(_branch, self._id, name))

    def keep(self, *names: object) -> None:
        """Name the winners, one by one or as a list. The other branches lose."""
        if self._id is None or not _is_recording():
            return
        from specaudit.recorder import actors, facts, files
        from specaudit.recorder.log import log

        with log.guard("the winners of a fork"):
            files.catch_up()
            winners = [_name(name) for given in names for name in _several(given)]
            log.write(actors.stamp(facts.Keep(fork=self._id, names=winners)))


class _Marker:
    """A context manager that also decorates functions, and unlike contextlib's awaits them."""

    def __init__(self, new_block: Callable[[], AbstractContextManager[None]]) -> None:
        self._new_block = new_block
        self._block = new_block()

    def __enter__(self) -> None:
        self._block.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def __call__(self, function: Function) -> Function:
        import inspect

        from specaudit.recorder.patches import run_inside

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("unit.branch cannot decorate a generator; use it in a with statement")
        return cast(Function, run_inside(lambda *_, **__: self._new_block(), function))


@contextmanager
def _branch(fork_id: str | None, name: object) -> Iterator[None]:
    if fork_id is None or not _is_recording():
        yield
        return
    from specaudit.recorder import facts
    from specaudit.recorder.log import log

    with _recorded(facts.BranchBlock(id=log.new_id(), fork=fork_id, name=_name(name))):
        yield


def _is_recording() -> bool:
    log = getattr(sys.modules.get("specaudit.recorder.log"), "log", None)
    return bool(log and log.files)


def _name(given: object) -> str:
    from specaudit.redact import encodable, mask

    return mask(encodable(str(given)))


def _several(given: object) -> Iterable[object]:
    if given is None:
        return ()
    return given if isinstance(given, list | set | frozenset | Iterator) else [given]


@contextmanager
def _recorded(fact: facts.ForkBlock | facts.BranchBlock) -> Iterator[None]:
    import threading

    from specaudit.recorder import actors, facts, files
    from specaudit.recorder.log import log

    with log.guard("a fork or a branch"):
        files.catch_up()
        log.write(actors.stamp(fact))
    block, end = actors.Block(fact.id), facts.End(of=fact.id, how="raised")
    try:
        with files.watching(fact.id), actors.branches.inside(block):
            yield
        end.how = "returned"
    finally:
        # A daemon may be a worker that serves others next, but any other is still at our work.
        threads = (each for each in threading.enumerate() if not each.daemon)
        if any(actors.branches.of_threads.get(thread) is block for thread in threads):
            end.result = "a thread is still running"
        log.write(end)
