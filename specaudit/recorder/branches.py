"""`specaudit.fork`: marks a program's branches and its winners in the record.

Programs keep these calls in production, so nothing is imported until a recording is on.
"""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])


@contextmanager
def fork(name: object) -> Iterator["MarkedUnit"]:
    """Mark a block that tries several branches and keeps some. It runs nothing itself."""
    with _recorded(name) if _is_recording() else nullcontext() as fork_id:
        yield MarkedUnit(fork_id)


class MarkedUnit:
    """What `fork` gives. It can be pickled, and so sent to another process."""

    def __init__(self, fork_id: str | None) -> None:
        self._id = fork_id

    def branch(self, name: object) -> "_Marker":
        """Mark a block or a function as this branch's work. A name used again is that branch."""
        return _Marker(partial(self._branch, name))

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

    def _branch(self, name: object, /, *_: Any, **__: Any) -> AbstractContextManager[object]:
        return _recorded(name, self._id) if self._id and _is_recording() else nullcontext()


class _Marker:
    """A context manager that also decorates functions, and unlike contextlib's awaits them."""

    def __init__(self, new_block: Callable[..., AbstractContextManager[object]]) -> None:
        self._new_block = new_block

    def __enter__(self) -> None:
        self._block = self._new_block()
        self._block.__enter__()

    def __exit__(self, *failure: Any) -> None:
        self._block.__exit__(*failure)

    def __call__(self, function: Function) -> Function:
        import inspect

        from specaudit.recorder.patches import run_inside

        if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
            raise TypeError("unit.branch cannot decorate a generator; use it in a with statement")
        return cast(Function, run_inside(self._new_block, function))


def _is_recording() -> bool:
    log = getattr(sys.modules.get("specaudit.recorder.log"), "log", None)
    return bool(log and log.files)


def _name(given: object) -> str:
    from specaudit.recorder.log import kept

    return kept(given)


def _several(given: object) -> Iterable[object]:
    if given is None:
        return ()
    return given if isinstance(given, list | set | frozenset | Iterator) else [given]


@contextmanager
def _recorded(name: object, fork_id: str | None = None) -> Iterator[str]:
    """Record the block of a fork, or of a branch of one. Gives the block's id."""
    from specaudit.recorder import actors, files
    from specaudit.recorder.facts import BranchBlock, End, ForkBlock
    from specaudit.recorder.log import log

    block = actors.Block(log.new_id())
    with log.guard("a fork or a branch"):
        files.catch_up()
        kind = partial(BranchBlock, fork=fork_id) if fork_id else ForkBlock
        log.write(actors.stamp(kind(id=block.id, name=_name(name))))
    end = End(of=block.id, how="raised")
    try:
        with files.watching(block.id), actors.branches.inside(block):
            yield block.id
        end.how = "returned"
    finally:
        if actors.branches.has_thread_in(block):
            end.result = "a thread is still running"
        log.write(end)
