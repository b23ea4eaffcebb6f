"""Records what a Python program does to the world, for `specaudit check`.

The core imports no library of the program's. A tap is installed once the program has imported the
library that it watches: `taps/__init__.py` says how one is written.

A request passes through these modules in turn:

1. a module of `taps/` catches it in its client, and begins a `LiveExchange` (`exchange.py`);
2. `messages.py` reduces it to names and digests, as one of the `facts.py`;
3. `actors.py` adds who sent it, `source.py` from which line, and `loops.py` in which retry;
   `marks.py` then watches for an error, in the blocks of `catches.py` and through `lines.py`;
4. `seam.py` lets `provoke` make it fail;
5. `log.py` appends it to the record.

`branches.py` is `specaudit.fork`, inside which `files.py` and `strace.py` follow files.
`children.py` and `startup/` hand the recording on to child processes.
`meaning.py`, `updates.py` and `words.py` say what a request means, to both `check` and `provoke`.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from specaudit.recorder.log import RecordFile

__all__ = ["record"]


@contextmanager
def record(path: str | os.PathLike[str]) -> Iterator["RecordFile"]:
    """Append to the record at `path` what this process and its Python children do."""
    # Not at the top: a program that only marks its branches imports this package too.
    from specaudit.recorder import session

    file = session.start(os.fspath(path))
    try:
        yield file
    except BaseException as error:
        file.failed = not isinstance(error, SystemExit) or bool(error.code)
        raise
    finally:
        session.stop(file)
