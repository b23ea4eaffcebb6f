"""Python runs this before the program, when a recording has put this folder on PYTHONPATH.

Any Python may find it, also one that is too old for specaudit or lacks it. That one runs as usual.
"""

import os
import sys


def _start() -> None:
    here = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [folder for folder in sys.path if folder != here]
    sys.path_importer_cache.pop(here, None)

    # The environment's own `sitecustomize`, which this one hides, must still run.
    ours = sys.modules.pop("sitecustomize")
    try:
        __import__("sitecustomize")
    except ImportError as error:
        if getattr(error, "name", "sitecustomize") != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", ours)
        if os.environ.get("SPECAUDIT_RECORD"):
            _join()


def _join() -> None:
    try:
        from specaudit.recorder.session import join
    except (ImportError, SyntaxError):
        if os.environ.pop("SPECAUDIT_FAREWELL", None):
            sys.stderr.write(
                "specaudit: not recording; install specaudit for " + sys.executable + "\n"
            )
        return
    join()


_start()
