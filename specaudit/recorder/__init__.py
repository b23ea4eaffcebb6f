"""Records what a Python program does to the world, for `specaudit check`.

The core imports no library of the program's. A tap is installed once the program has imported the
library that it watches: `session.py` has the table.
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
